"""From the keys and spans in a plan's result to checked addresses in a snapshot."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from featcache.format.casts import kind as family
from featcache.format.errors import SHOWN, PlanError, count, some
from featcache.format.mapped import CHUNK_ROWS, Mapped, scratch_ints
from featcache.format.plan_file import reference_array
from featcache.format.rows import Flags, Ints, bounds_of, ints_of, whole
from featcache.format.scalars import is_list
from featcache.format.schema import size_column
from featcache.sql.engine import Engine, quoted
from featcache.sql.scope import Stored

NO_TENSOR = -1


@dataclass(frozen=True, slots=True)
class Wanted:
    """One fetch. `values` gives its key columns and then its span, if any, from some rows of the result."""

    name: str
    table: str
    column: str
    values: Callable[[pa.Table], list[pa.Array]]
    spanned: bool


@dataclass(frozen=True, slots=True)
class Resolved:
    columns: Mapped
    listed: bool
    optional: bool


def resolve(engine: Engine, wanted: Wanted, result: Mapped, stored: Stored, loaded: str) -> Resolved:
    """`loaded` names the temporary table of the snapshot's scalars. Memory does not grow with the result."""
    key_types, name = stored.home.schema.key_fields.types, wanted.name
    given = wanted.values(result.table)
    listed = any(is_list(column.type) for column in given)
    types = _checked_types(wanted, given, key_types)
    aliases = [*(f"k{at}" for at in range(len(key_types))), "_start", "_stop"][: len(types)]
    schema = pa.schema([*zip(aliases, types, strict=True), ("_item", pa.int64())])

    def flattened() -> Iterator[pa.Table]:
        first = 0
        for position, table in zip(range(0, len(result), CHUNK_ROWS), result.scan(), strict=True):
            columns = _zipped(name, wanted.values(table), position)[0]
            yield pa.table([*columns, np.arange(first, first := first + len(columns[0]))], schema.names)

    items = Mapped.of(schema, flattened())
    addresses, lengths = scratch_ints(len(items), -1), scratch_ints(len(items) * wanted.spanned, NO_TENSOR)
    with engine.seeing("_items", items.table):
        for batch in engine.reader(_join(stored, wanted, loaded)):
            at = ints_of(batch.column(0))
            addresses[at] = ints_of(batch.column(1))
            if wanted.spanned:
                lengths[at] = ints_of(batch.column(2), null=NO_TENSOR)
    keys = items.table.select(aliases[: len(key_types)])
    optional = _check(wanted, stored, items, keys, addresses, lengths)

    def hidden() -> Iterator[pa.Table]:
        first = 0
        for position, table in zip(range(0, len(result), CHUNK_ROWS), result.scan(), strict=True):
            columns, bounds, absent = _zipped(name, wanted.values(table), position)
            found = addresses[first : (first := first + len(columns[0]))]
            flats = [found, *(np.where(found < 0, 0, ints_of(c)) for c in columns[len(key_types) :])]
            yield pa.table([reference_array(flat, bounds, absent) for flat in flats], names)

    names = [f"_{role}:{name}" for role in ("row", "start", "stop")[: 1 + 2 * wanted.spanned]]
    kind = pa.list_(pa.int64()) if listed else pa.int64()
    return Resolved(Mapped.of(pa.schema([(column, kind) for column in names]), hidden()), listed, optional)


def _join(stored: Stored, wanted: Wanted, loaded: str) -> str:
    schema, length = stored.home.schema, ""
    if wanted.spanned:
        tensor = schema.tensors[wanted.column]
        length = quoted(axis) if isinstance(axis := tensor.shape[0], str) else str(axis)
        present = f"{quoted(size_column(wanted.column))} IS NOT NULL" if tensor.nullable else "true"
        length = f", CASE WHEN {present} THEN {'s.' * isinstance(axis, str)}{length} END"
    same = " AND ".join(f"i.k{at} = s.{quoted(key)}" for at, key in enumerate(schema.key))
    return f"SELECT i._item, s._address{length} FROM _items AS i JOIN {loaded} AS s ON {same}"


def _checked_types(
    wanted: Wanted, given: Sequence[pa.Array], key_types: list[pa.DataType]
) -> list[pa.DataType]:
    """DuckDB would match the text '007' with the number 7."""
    types = []
    for at, (column, kind) in enumerate(zip(given, [*key_types, pa.int64(), pa.int64()], strict=False)):
        values = column.flatten() if is_list(column.type) else column
        integers = pa.types.is_integer(values.type) == pa.types.is_integer(kind)
        if values.null_count < len(values) and not (integers and family(values.type) == family(kind)):
            role = f"the key of {wanted.table!r}" if at < len(key_types) else "a span"
            raise PlanError(
                f"The fetch {wanted.name!r} is given {str(values.type).removeprefix('large_')} for {role}, which "
                f"is {kind}. CAST it in the query, or name other columns."
            )
        types.append(values.type if values.null_count < len(values) else kind)
    return types


def _zipped(name: str, columns: list[pa.Array], position: int) -> tuple[list[pa.Array], Ints | None, pa.Array]:
    """Lists flattened side by side and scalars repeated; each example's bounds; and which have no list."""
    lists = [column for column in columns if is_list(column.type)]
    if not lists:
        return columns, None, None
    lengths = ints_of(pc.list_value_length(lists[0]))
    for other in lists[1:]:
        if (uneven := lengths != ints_of(pc.list_value_length(other))).any():
            raise PlanError(
                f"The lists that the fetch {name!r} zips differ in length in {count(int(uneven.sum()), 'example')} "
                f"(at {some((np.flatnonzero(uneven)[: SHOWN + 1] + position).tolist())}). Give them one length."
            )
    owners = np.repeat(np.arange(len(lengths)), lengths)
    flat = [column.flatten() if is_list(column.type) else column.take(owners) for column in columns]
    return flat, bounds_of(lengths), lists[0].is_null()


def _check(
    wanted: Wanted, stored: Stored, items: Mapped, keys: pa.Table, addresses: Ints, lengths: Ints
) -> bool:
    """Refuse dangling references and spans out of range. Return whether any reference is null."""
    dangling, outside, optional = _Offenders(), _Offenders(), False
    for first in range(0, len(items), CHUNK_ROWS):
        piece, found = items.table.slice(first, CHUNK_ROWS), addresses[first : first + CHUNK_ROWS] >= 0
        if not found.all():
            named = np.logical_and.reduce([np.array(piece[name].is_valid()) for name in keys.column_names])
            optional |= not named.all()
            dangling.add(named & ~found, first)
        if wanted.spanned:
            start, stop, length = (
                ints_of(piece["_start"], -1),
                ints_of(piece["_stop"], -1),
                lengths[first:][:CHUNK_ROWS],
            )
            outside.add((length != NO_TENSOR) & ((start < 0) | (start > stop) | (stop > length)), first)

    def key(at: int) -> object:
        values = tuple(whole(column)[at].as_py() for column in keys.columns)
        return values if len(values) > 1 else values[0]

    if dangling.total:
        raise PlanError(
            f"The fetch {wanted.name!r} has {count(dangling.total, 'reference')} to keys that {wanted.table!r} "
            f"({stored.home.url}) lacks: {some([key(at) for at in dangling.first], dangling.total)}. Build those "
            "keys, leave the examples out with a join, or give NULL for an optional reference."
        )
    if outside.total:
        spans = [
            f"{items.table['_start'][at]} to {items.table['_stop'][at]} of {lengths[at]} in {key(at)!r}"
            for at in outside.first
        ]
        raise PlanError(
            f"The fetch {wanted.name!r} has {count(outside.total, 'span')} out of range: {'; '.join(spans)}"
            f"{'; ...' * (outside.total > len(spans))}. A span is half-open, with 0 <= start <= stop <= the length "
            f"of the first axis of {wanted.column!r}."
        )
    return optional


class _Offenders:
    def __init__(self) -> None:
        self.total, self.first = 0, list[int]()

    def add(self, flags: Flags, offset: int) -> None:
        found = np.flatnonzero(flags)
        self.total += len(found)
        self.first += (found[: SHOWN - len(self.first)] + offset).tolist()
