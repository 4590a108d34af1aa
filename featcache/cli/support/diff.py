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
class Difference:
    fields: dict[str, list[str]]
    """A phrase for each difference in `identity`, `schema` and `metadata`."""
    keys: pa.Table | None
    """The key columns and `_change`: added, removed or changed. None if the keys are of different types."""
    rows_compared: bool
    """Digests can be compared only if the columns are alike, and in the same order."""

    def changes(self) -> dict[str, pa.Table]:
        """The keys for each of `CHANGES` that was looked for."""
        if (keys := self.keys) is None:
            return {}
        sought = CHANGES if self.rows_compared else CHANGES[:2]
        return {name: keys.filter(pc.equal(keys["_change"], name)).drop_columns("_change") for name in sought}


def compare(before: Snapshot, after: Snapshot) -> Difference:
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
        return Difference(fields, None, False)
    with Engine() as engine:
        keyed = KeyedEngine(engine, old)
        for name, source in sources.items():
            schema = source.header.schema.key_fields.append(DIGEST)
            keyed.load(name, schema, (table.select(schema.names).cast(schema) for table in source.index.scan()))
        return Difference(fields, keyed.keys("changes", ("_change", pa.string()), rows=alike), alike)


def _digested(snapshot: Snapshot) -> list[tuple[str, str]]:
    schema = snapshot._source.header.schema
    return [
        (name, f"{tensor.dtype} {len(tensor.shape)}" if (tensor := schema.tensors.get(name)) else str(kind))
        for name, kind in schema.columns.items()
    ]


def _unstamped(metadata: Any) -> Any:
    """An import's stamp says only where its source lay."""
    if isinstance(metadata, dict) and isinstance(metadata.get("import"), dict):
        return metadata | {"import": metadata["import"] | {"stamp": None}}
    return metadata
