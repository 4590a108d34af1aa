"""From the keys and spans in a plan's result to checked addresses in a snapshot.

An item is one reference: an example has one, or one for each member of its lists.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from featcache.format.errors import SHOWN, PlanError, brief, choices, count, some
from featcache.format.manifests.plan_file import MOST_STEPS_OUTSIDE, reference_array
from featcache.format.memory.mapped_table import MappedTable, large_type, scratch_ints
from featcache.format.memory.rows import Flags, Ints, bounds_of, ints_of, one_array
from featcache.format.scalars import is_list
from featcache.format.scalars import sort_of as family
from featcache.format.schema import size_column
from featcache.format.tensor import DTYPES, MOST_VALUE_BYTES
from featcache.sql.engine import Engine, quoted
from featcache.sql.plans.results import Result
from featcache.sql.query.scope import SnapshotTable

NOTHING = -1
"""The address of a key that is null or absent, and the length of a tensor that is."""


@dataclass(frozen=True, slots=True)
class FetchRequest:
    """One fetch. Without `on`, it reads the rows of the selected tensor of its name, or else by the key's columns."""

    name: str
    table: str
    column: str
    on: tuple[str, ...] = ()
    span: tuple[str | int, ...] = ()
    concat: bool = False
    edge: str | None = None


@dataclass(frozen=True, slots=True)
class ResolvedFetch:
    wanted: FetchRequest
    columns: MappedTable
    """The hidden columns of the plan's table: `row`, and with a span `start` and `stop`."""
    listed: bool
    optional: bool


@dataclass(frozen=True, slots=True)
class _ReferenceItems:
    """The items of consecutive examples. With lists, example i has the items from `bounds[i]` to `bounds[i + 1]`."""

    first_example: int
    numbers: slice
    """The places of these items among all the items of the fetch."""
    keys: list[pa.Array]
    span: list[pa.Array]
    bounds: Ints | None
    absent: pa.Array | None
    """Which examples have a null list."""


def resolve(
    engine: Engine,
    wanted: FetchRequest,
    result: Result,
    stored: SnapshotTable,
    loaded: str,
    before: ResolvedFetch | None,
) -> ResolvedFetch:
    """Find and check the addresses of one fetch. Memory does not grow with the result.

    `loaded` names the temporary table of the snapshot's scalars. If the fetch `before` reads the same whole rows, its
    addresses are reused.
    """
    wanted = _completed(wanted, result, stored)
    key_types = stored.header.schema.key_fields.types
    if before and _same_rows(wanted, before.wanted, result):
        return replace(before, wanted=wanted)
    no_rows = _columns(wanted, result.rows.table.slice(0, 0))
    listed = any(is_list(column.type) for column in no_rows)
    if wanted.concat and not listed:
        raise PlanError(
            f"The fetch {wanted.name!r} has concat=True, but its `on` and `span` hold no lists to join."
        )
    aliases = [f"_key{at}" for at in range(len(key_types))]
    keys = MappedTable.of(
        pa.schema([*zip(aliases, key_types, strict=True), ("_item", pa.int64())]),
        (
            pa.table([*items.keys, np.arange(items.numbers.start, items.numbers.stop)], [*aliases, "_item"])
            for items in _items(wanted, result, key_types)
        ),
    )
    found = _looked_up(engine, keys, aliases, _facts(wanted, stored), stored, loaded)
    check = _Check(wanted, stored)
    names = ["row", "start", "stop"][: 1 + len(wanted.span)]

    def hidden() -> Iterator[pa.Table]:
        for items in _items(wanted, result, key_types):
            facts = {fact: values[items.numbers] for fact, values in found.items()}
            check.add(items, facts)
            addresses = facts["address"]
            spans = [np.where(addresses == NOTHING, 0, ints_of(end)) for end in items.span]
            columns = [reference_array(flat, items.bounds, items.absent, signed=True) for flat in spans]
            yield pa.table([reference_array(addresses, items.bounds, items.absent), *columns], names)

    kind = pa.list_(pa.int64()) if listed else pa.int64()
    columns = MappedTable.of(pa.schema([(name, kind) for name in names]), hidden())
    check.finish()
    return ResolvedFetch(wanted, columns, listed, check.optional)


def _same_rows(one: FetchRequest, other: FetchRequest, result: Result) -> bool:
    if one.table != other.table or one.span or other.span or one.concat:
        return False
    pieces = [result.rows.table.slice(0, 0), *result.rows.scan()]
    return all(_columns(one, rows) == _columns(other, rows) for rows in pieces)


def _completed(wanted: FetchRequest, result: Result, stored: SnapshotTable) -> FetchRequest:
    """`wanted` with its `on` filled in. Raises if it names a column that the query does not select."""
    name = wanted.name
    key = stored.header.schema.key
    known = result.scalars.names
    selected = not wanted.on and name in result.handles
    on = () if selected else wanted.on or key
    if not selected and len(on) != len(key):
        raise PlanError(
            f"The fetch {name!r} has on={on!r}, but the key of {wanted.table!r} is {key}. Name a column for each."
        )
    for column in (*on, *wanted.span):
        if isinstance(column, str) and column not in known:
            raise PlanError(
                f"The fetch {name!r} needs {column!r}, which the query does not select. {choices(column, known)}"
            )
    return replace(wanted, on=on)


def _columns(wanted: FetchRequest, rows: pa.Table) -> list[pa.Array]:
    """The fetch's key columns in these rows of the result, and then the start and stop of its span, if any."""
    keys = [one_array(rows[name]) for name in wanted.on] or _inside(one_array(rows[wanted.name]))
    return keys + [one_array(rows[e]) if isinstance(e, str) else pa.repeat(e, len(rows)) for e in wanted.span]


def _inside(handles: pa.Array) -> list[pa.Array]:
    """The key columns inside a column of handles, or of lists of handles."""
    if not is_list(handles.type):
        return list(handles.flatten())
    bounds = bounds_of(ints_of(pc.list_value_length(handles)))
    return [
        pa.LargeListArray.from_arrays(bounds, keys, mask=handles.is_null())
        for keys in handles.flatten().flatten()
    ]


def _items(wanted: FetchRequest, result: Result, key_types: list[pa.DataType]) -> Iterator[_ReferenceItems]:
    """The fetch's items, a piece of the result at a time. A scalar beside a list is repeated for each member."""
    first_example = 0
    first_item = 0
    for rows in result.rows.scan():
        columns = _columns(wanted, rows)
        bounds = None
        absent = None
        if lists := [column for column in columns if is_list(column.type)]:
            lengths = _common_lengths(wanted, lists, first_example)
            bounds = bounds_of(lengths)
            absent = lists[0].is_null()
            owners = np.repeat(np.arange(len(rows)), lengths)
            columns = [column.flatten() if is_list(column.type) else column.take(owners) for column in columns]
        role = f"the key of {wanted.table!r}"
        keys = [_as_type(wanted, column, kind, role) for column, kind in zip(columns, key_types, strict=False)]
        span = [_as_type(wanted, column, pa.int64(), "a span") for column in columns[len(keys) :]]
        yield _ReferenceItems(
            first_example, slice(first_item, first_item + len(keys[0])), keys, span, bounds, absent
        )
        first_example += len(rows)
        first_item += len(keys[0])


def _common_lengths(wanted: FetchRequest, lists: list[pa.Array], first_example: int) -> Ints:
    lengths = ints_of(pc.list_value_length(lists[0]))
    for other in lists[1:]:
        if len(uneven := np.flatnonzero(lengths != ints_of(pc.list_value_length(other)))):
            raise PlanError(
                f"The lists that the fetch {wanted.name!r} zips differ in length, in the examples at "
                f"{some((uneven[: SHOWN + 1] + first_example).tolist())}. Give them one length."
            )
    return lengths


def _as_type(wanted: FetchRequest, column: pa.Array, kind: pa.DataType, role: str) -> pa.Array:
    """Cast only within one sort of value, since DuckDB would match the text '007' with the number 7."""
    if column.null_count == len(column):
        return pa.nulls(len(column), kind)
    given = str(column.type).replace("large_", "")
    if family(column.type) == family(kind) and pa.types.is_integer(column.type) == pa.types.is_integer(kind):
        try:
            return column.cast(large_type(kind))
        except pa.ArrowInvalid as error:
            given += f" ({error})"
    raise PlanError(
        f"The fetch {wanted.name!r} is given {given} for {role}, which is {kind}. "
        "CAST it in the query, or name other columns."
    )


def _facts(wanted: FetchRequest, stored: SnapshotTable) -> dict[str, str]:
    """The SQL for each fact that the checks need about a referenced row."""
    tensor = stored.header.schema.tensors[wanted.column]
    facts = {"address": "_address"}
    sizes = [quoted(axis) if isinstance(axis, str) else str(axis) for axis in tensor.shape]
    present = f"{quoted(size_column(wanted.column))} IS NOT NULL" if tensor.nullable else "true"
    if wanted.span:
        facts["length"] = f"CASE WHEN {present} THEN {sizes[0]} END"
    if wanted.concat and any(isinstance(axis, str) for axis in tensor.shape[1:]):
        facts["other axes"] = (
            f"CASE WHEN {present} THEN dense_rank() OVER (ORDER BY [{', '.join(sizes[1:])}]) END"
        )
    return facts


def _looked_up(
    engine: Engine,
    keys: MappedTable,
    aliases: list[str],
    facts: dict[str, str],
    stored: SnapshotTable,
    loaded: str,
) -> dict[str, Ints]:
    """The facts of every item, in the items' order, which the join does not keep."""
    found = {fact: scratch_ints(len(keys), NOTHING) for fact in facts}
    key = zip(aliases, stored.header.schema.key, strict=True)
    same = " AND ".join(f"{alias} = {quoted(name)}" for alias, name in key)
    with engine.seeing("_items", keys.table):
        for batch in engine.reader(
            f"SELECT _item, {', '.join(facts.values())} FROM _items JOIN {loaded} ON {same}"
        ):
            at, *columns = (ints_of(column, NOTHING) for column in batch.columns)
            for values, column in zip(found.values(), columns, strict=True):
                values[at] = column
    return found


class _Check:
    """Counts the items that cannot be fetched, and keeps the first few."""

    def __init__(self, wanted: FetchRequest, stored: SnapshotTable) -> None:
        self._wanted = wanted
        self._url = stored.header.url
        self.optional = False
        self._dangling = _Offenders()
        self._outside = _Offenders()
        self._unlike = _Offenders()
        tensor = stored.header.schema.tensors[wanted.column]
        step = (
            math.prod(axis for axis in tensor.shape[1:] if isinstance(axis, int))
            * DTYPES[tensor.dtype].itemsize
        )
        self._most_outside = min(MOST_STEPS_OUTSIDE, MOST_VALUE_BYTES // step)

    def add(self, items: _ReferenceItems, facts: dict[str, Ints]) -> None:
        def key(at: int) -> object:
            values = tuple(column[at].as_py() for column in items.keys)
            return values if len(values) > 1 else values[0]

        if (missing := facts["address"] == NOTHING).any():
            named = np.logical_and.reduce([np.array(column.is_valid()) for column in items.keys])
            self.optional |= not named.all()
            self._dangling.add(missing & named, lambda at: brief(key(at)))
        if items.span:
            start, stop = (ints_of(end, null=-(1 << 62)) for end in items.span)
            length = facts["length"]
            self._outside.add(
                (length != NOTHING) & ((start > stop) | self._out_of_reach(start, stop, length)),
                lambda at: f"{items.span[0][at]} to {items.span[1][at]} of {length[at]} in {brief(key(at))}",
            )
        if "other axes" in facts and items.bounds is not None:
            present = facts["other axes"] != NOTHING
            examples = len(items.bounds) - 1
            owners = np.repeat(np.arange(examples), np.diff(items.bounds))[present]
            ranks = facts["other axes"][present]
            unlike = np.zeros(examples, bool)
            unlike[owners[1:][(np.diff(owners) == 0) & (np.diff(ranks) != 0)]] = True
            self._unlike.add(unlike, lambda at: f"{items.first_example + at:,}")

    def _out_of_reach(self, start: Ints, stop: Ints, length: Ints) -> Flags:
        if not self._wanted.edge:
            return (start < 0) | (stop > length)
        nothing_to_repeat = (self._wanted.edge == "repeat") & (length == 0) & (start < stop)
        most = self._most_outside
        outside = np.maximum(-np.maximum(start, -most - 1), 0) + np.clip(stop - length, 0, most + 1)
        return np.asarray((outside > most) | nothing_to_repeat)

    def _rule(self) -> str:
        if not self._wanted.edge:
            return (
                f"0 <= start <= stop <= the length of the first axis of {self._wanted.column!r}. To reach past "
                'the ends of a row, pass edge="repeat" or edge="pad"'
            )
        repeating = ', and edge="repeat" needs a row that has a step' if self._wanted.edge == "repeat" else ""
        return f"start <= stop and at most {count(self._most_outside, 'step')} outside its row{repeating}"

    def finish(self) -> None:
        wanted = self._wanted
        if self._dangling.total:
            raise PlanError(
                f"The fetch {wanted.name!r} has {count(self._dangling.total, 'reference')} to keys that "
                f"{wanted.table!r} ({self._url}) lacks: {self._dangling}. Build those keys, leave the examples "
                "out with a join, or give NULL for an optional reference."
            )
        if self._outside.total:
            raise PlanError(
                f"The fetch {wanted.name!r} has {count(self._outside.total, 'span')} out of range: {self._outside}. "
                f"A span is half-open, with {self._rule()}."
            )
        if self._unlike.total:
            raise PlanError(
                f"The fetch {wanted.name!r} would join tensors that differ after their first axis, in "
                f"{count(self._unlike.total, 'example')} (at {self._unlike}). Leave out concat=True to get a list."
            )


class _Offenders:
    """The number of items that break one rule, and the first few in words."""

    def __init__(self) -> None:
        self.total = 0
        self._first: list[str] = []

    def add(self, flags: Flags, describe: Callable[[int], str]) -> None:
        found = np.flatnonzero(flags)
        self.total += len(found)
        self._first += map(describe, found[: SHOWN - len(self._first)].tolist())

    def __str__(self) -> str:
        return ", ".join(self._first + (["..."] if self.total > len(self._first) else []))
