"""Opening a cache for writing: creating it, or checking that it is the one declared."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator, Mapping
from typing import Any

from featcache.format.errors import SHOWN, CacheError, IdentityError, SchemaError, brief, log
from featcache.format.manifests.header import HEADER, CacheHeader, create_header, libraries, read_header
from featcache.format.schema import Names, Schema, as_names, declare
from featcache.format.storage.store import Store
from featcache.format.tensor import named_axes
from featcache.writers.identity.as_json import STORED_AND_GIVEN, Fingerprint, differences, plain
from featcache.writers.identity.fingerprint import fingerprint, module_fingerprint

MOST_NEIGHBOURS = 200


def plain_identity(identity: Any) -> Any:
    """An identity as it is stored. A torch module in it stands for its fingerprint."""
    return plain({} if identity is None else identity, "identity", module_fingerprint)


def open_header(
    store: Store,
    columns: Mapping[str, Any] | None,
    key: Names,
    partition_by: Names,
    identity: Any,
    metadata: Any,
) -> CacheHeader:
    """Create the cache that `columns` declares, or check that the existing cache matches what is given.

    Without `columns` the cache must exist.
    """
    given = plain_identity(identity)
    described = plain({} if metadata is None else metadata, "metadata")
    if columns is None:
        header = read_header(store)
        partition_by = header.schema.partition_by if partition_by is None else as_names(partition_by)
        schema = Schema(header.schema.columns, as_names(key) or header.schema.key, partition_by)
    else:
        schema = declare(columns, key, partition_by)
        check_shape_names(schema)
        header = create_header(store, schema, given, described, libraries())
    if (columns is not None or identity is not None) and (found := differences(header.identity, given)):
        hashed = re.fullmatch("[0-9a-f]{32}", str(given))
        what = "another identity (for a model, other weights)" if hashed else "another identity"
        raise IdentityError(
            f"{header.url} was made with {what}: {_listed(found)}. Use another path for this one, or "
            "delete that folder to replace it. If you make the cache with fc.Cache, fc.Cache.under(root, ...) "
            "picks a path for each identity. fc.open(path) reads the cache as it is."
        )
    if found := list(schema_differences(header.schema, schema)):
        raise SchemaError(
            f"{header.url} was declared otherwise: {_listed(found)}. Use another path; to add a column, make a "
            "second cache with the same key and join the two in a plan."
        )
    if metadata is not None and (found := differences(header.metadata, described)):
        log.warning("%s keeps the metadata that it was created with: %s.", header.url, _listed(found))
    return header


def folder_under(root: Store, schema: Schema, identity: Any) -> str:
    """The subfolder for this identity and schema. If it is new, logs how the nearest other one differs."""
    given = plain_identity(identity)
    document = schema.to_json()
    document["columns"] = {column["name"]: column for column in document["columns"]}
    digits = fingerprint({"identity": given, "schema": document})
    present = root.names("")
    name = digits[:16]
    if name not in present and isinstance(digits, Fingerprint) and digits.earlier[:16] in present:
        name = digits.earlier[:16]
    if HEADER in present:
        raise CacheError(
            f"{root.url} is a cache itself. Give fc.Cache.under a folder of caches, or use fc.Cache."
        )
    if name not in present:
        misses = []
        for other in sorted(present)[:MOST_NEIGHBOURS]:
            with contextlib.suppress(CacheError):
                header = read_header(root.at(f"{root.url}/{other}"))
                misses.append(
                    ([*differences(header.identity, given), *schema_differences(header.schema, schema)], other)
                )
        if misses:
            found, other = min(misses, key=lambda miss: len(miss[0]))
            log.warning(
                "%s/%s is a new cache. The nearest, %r, differs: %s.", root.url, name, other, _listed(found)
            )
    return name


def schema_differences(stored: Schema, given: Schema, wording: str = STORED_AND_GIVEN) -> Iterator[str]:
    for role in ("key", "partition_by"):
        if getattr(stored, role) != getattr(given, role):
            yield f"{role}: {wording.format(list(getattr(stored, role)), list(getattr(given, role)))}"
    for name in {**stored.columns, **given.columns}:
        was = stored.columns.get(name, "none")
        now = given.columns.get(name, "none")
        if type(was) is not type(now) or was != now:
            yield f"column {brief(name)}: {wording.format(was, now)}"


def check_shape_names(schema: Schema) -> None:
    taken = {*schema.columns, *schema.axes}
    for name, tensor in schema.tensors.items():
        if (named_axes(tensor) or tensor.nullable) and f"{name}_shape" in taken:
            raise SchemaError(f"A batch holds the shapes of {name!r} as '{name}_shape'. Rename that column.")


def _listed(found: list[str]) -> str:
    most = 4 * SHOWN
    listed = "; ".join(found[:most])
    return f"{listed}; and {len(found) - most:,} more" if len(found) > most else listed
