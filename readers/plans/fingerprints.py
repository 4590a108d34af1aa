"""What names a plan. Saved plans and positions hold these values, so the way they are computed can never change."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import pyarrow as pa
import xxhash

from featcache.format.manifests.plan_file import FetchSpec, MixProgress
from featcache.format.memory.digest import hashed, record_bytes
from featcache.format.memory.mapped_table import MappedTable
from featcache.format.memory.rows import one_array
from featcache.format.scalars import type_to_json
from featcache.readers.plans.selection import Selection
from featcache.readers.snapshot.reader import SnapshotReader


def selection_fingerprint(table: Selection, *, by_key: bool) -> str:
    """By key, it is the same for a cache that was built in another order. Otherwise no key is read."""
    source = table.source
    if not by_key:
        return ordered_fingerprint(source.content, source.snapshot.order, table.runs, table)
    digest = xxhash.xxh3_128()
    for keys in table.showing(source.header.schema.key).scan():
        digest.update(record_bytes([one_array(column) for column in keys.columns]))
    return hashed("rows", source.content, digest.hexdigest(), len(table), table.schema.names)


def ordered_fingerprint(content: str, order: str, runs: MappedTable, table: Selection) -> str:
    """For a selection whose `runs` count through rows with this hash of their content and of their order."""
    _hash_runs(digest := xxhash.xxh3_128(order.encode()), runs)
    return hashed("rows", content, digest.hexdigest(), len(table), table.schema.names)


def pick_fingerprint(base: str, runs: MappedTable, length: int) -> str:
    _hash_runs(digest := xxhash.xxh3_128(), runs)
    return hashed("select", base, digest.hexdigest(), length)


def _hash_runs(digest: xxhash.xxh3_128, runs: MappedTable) -> None:
    for name in ("position", "address"):
        digest.update(runs.ints(name).data)


def fetch_terms(
    name: str, source: SnapshotReader, spec: FetchSpec, on: Sequence[str], span: Sequence[str | int]
) -> list[Any]:
    """All that decides what a fetch gives, apart from the rows of the query."""
    (part,) = spec.parts
    pad = float(spec.pad) if "float" in spec.dtype else spec.pad
    return [
        name,
        source.content,
        part.column,
        spec.dtype,
        pad,
        on,
        span,
        part.stride,
        spec.concat,
        *([spec.edge] if spec.edge else []),
    ]


def query_fingerprint(scalars: pa.Schema, rows: int, content: str, fetches: Sequence[list[Any]]) -> str:
    """It does not depend on the text of the SQL, on the names of tables, or on where rows are stored."""
    columns = [[column.name, type_to_json(column.type)] for column in scalars]
    return hashed("query", columns, rows, content, sorted(fetches, key=lambda terms: terms[0]))


def mixture_fingerprint(starts: dict[str, MixProgress], counts: dict[str, int], column: str | None) -> str:
    drawn = [[name, s.fingerprint, s.seed, s.rows, counts[name]] for name, s in starts.items()]
    return hashed("mix", drawn, *([column] if column else []))


def unnest_fingerprint(base: str, name: str, unnested: Sequence[str]) -> str:
    return hashed("unnest", base, name, unnested)


def stage_fingerprint(before: str, label: str, own: str) -> str:
    return hashed("stage", before, label, own)
