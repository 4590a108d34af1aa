"""How two snapshots differ, from their headers and key indexes. No tensor is read."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from featcache._snapshot import Snapshot
from featcache.format.schema import DIGEST
from featcache.sql.engine import Engine
from featcache.sql.ledger.ledger import KeyedEngine
from featcache.writers.identity.as_json import differences
from featcache.writers.identity.create import schema_differences

CHANGES = ("added", "removed", "changed")
_FROM_TO = "{} -> {}"


@dataclass(frozen=True, slots=True)
class SnapshotDiff:
    fields: dict[str, list[str]]
    """A phrase for each difference in `identity`, `schema` and `metadata`."""
    keys: pa.Table | None
    """The key columns and `_change`: added, removed or changed. None if the keys are of different types."""
    rows_compared: bool
    """Whether rows were compared. Their digests can be only if both have the same columns in the same order."""

    def changes(self) -> dict[str, pa.Table]:
        """The keys for each of `CHANGES` that was looked for."""
        if (keys := self.keys) is None:
            return {}
        sought = CHANGES if self.rows_compared else CHANGES[:2]
        return {name: keys.filter(pc.equal(keys["_change"], name)).drop_columns("_change") for name in sought}


def compare(before: Snapshot, after: Snapshot) -> SnapshotDiff:
    sources = {"before": before._source, "after": after._source}
    old, new = (source.header for source in sources.values())
    fields = {
        "identity": differences(old.identity, new.identity, _FROM_TO),
        "schema": list(schema_differences(old.schema, new.schema, _FROM_TO)),
        "metadata": differences(_unstamped(old.metadata), _unstamped(new.metadata), _FROM_TO),
    }
    alike = _digested(before) == _digested(after)
    if not alike and not fields["schema"]:
        fields["schema"] = ["the columns are in another order"]
    if old.schema.key_fields.types != new.schema.key_fields.types:
        return SnapshotDiff(fields, None, False)
    with Engine() as engine:
        keyed = KeyedEngine(engine, old)
        for name, source in sources.items():
            schema = source.header.schema.key_fields.append(DIGEST)
            keyed.load(name, schema, (table.select(schema.names).cast(schema) for table in source.index.scan()))
        return SnapshotDiff(fields, keyed.keys("changes", ("_change", pa.string()), rows=alike), alike)


def _digested(snapshot: Snapshot) -> list[tuple[str, str]]:
    """What a row's digest depends on besides its values: the columns' names, types and order."""
    schema = snapshot._source.header.schema
    return [
        (name, f"{tensor.dtype} {len(tensor.shape)}" if (tensor := schema.tensors.get(name)) else str(kind))
        for name, kind in schema.columns.items()
    ]


def _unstamped(metadata: Any) -> Any:
    """`metadata` without an import's stamp, which says only where the import's source was."""
    if isinstance(metadata, dict) and isinstance(metadata.get("import"), dict):
        return metadata | {"import": metadata["import"] | {"stamp": None}}
    return metadata
