"""Searching, comparing and splicing tables that are sorted by key, without hashing or sorting them.

Each table starts with its `width` key columns, and holds a key at most once.
"""

from __future__ import annotations

import bisect
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from featcache.format.memory.prefetch import prefetch
from featcache.format.memory.rows import Flags, Ints, one_array

Keys = Sequence[pa.Array]
"""The key columns of some rows."""
PIVOT_STEP = 64


def keys_of(table: pa.Table, width: int) -> Keys:
    return [one_array(column) for column in table.columns[:width]]


def flags_of(column: pa.Array | pa.ChunkedArray) -> Flags:
    """Null counts as false."""
    return np.asarray(one_array(column).fill_null(False).to_numpy(zero_copy_only=False))


def _taken(keys: Keys, places: Ints) -> Keys:
    return [column.take(places) for column in keys]


def _less(left: Keys, right: Keys) -> Flags:
    less = pc.less(left[-1], right[-1])
    for ours, theirs in zip(left[-2::-1], right[-2::-1], strict=True):
        less = pc.if_else(pc.equal(ours, theirs), less, pc.less(ours, theirs))
    return flags_of(less)


def _equal(left: Keys, right: Keys) -> Flags:
    return flags_of(functools.reduce(pc.and_, map(pc.equal, left, right)))


def is_sorted(keys: Keys) -> bool:
    return bool(_less([column[:-1] for column in keys], [column[1:] for column in keys]).all())


def order_of(keys: pa.Table) -> pa.Array:
    """The rows of a table that has only key columns, in key order. Equal keys keep their order."""
    # Sorting by name would take a name with a dot for a path.
    names = list(map(str, range(keys.num_columns)))
    return pc.sort_indices(keys.rename_columns(names), [(name, "ascending") for name in names])


def distinct(keys: pa.Table) -> pa.Table:
    """Sort a table that has only key columns, and drop its repeats."""
    keys = keys.take(order_of(keys))
    columns = keys_of(keys, keys.num_columns)
    repeated = _equal([column[1:] for column in columns], [column[:-1] for column in columns])
    return keys.filter(np.append(True, ~repeated)[: len(keys)]).combine_chunks()


def rows_before(size: int, take: Callable[[Ints], Keys], sought: Keys) -> Ints:
    """For each sought key, how many of `size` sorted rows are less. `take` gives the keys at some places."""
    low, high = np.zeros(len(sought[0]), np.int64), np.full(len(sought[0]), size)
    while (undecided := low < high).any():
        middle = np.minimum((low + high) // 2, size - 1)
        less = _less(take(middle), sought)
        low, high = np.where(undecided & less, middle + 1, low), np.where(undecided & ~less, middle, high)
    return low


def search(size: int, take: Callable[[Ints], Keys], sought: Keys) -> Ints:
    """The place of each key among `size` sorted rows, or -1."""
    if not size:
        return np.full(len(sought[0]), -1)
    places = np.minimum(rows_before(size, take, sought), size - 1)
    return np.where(_equal(take(places), sought), places, -1)


def places_in(keys: Keys, sought: Keys) -> Ints:
    """The place in `keys` of each of the sorted keys `sought`, or -1. It is fastest if both hold nearly the same."""
    size = len(keys[0])
    count = len(sought[0])
    take = functools.partial(_taken, keys)
    if not size or count <= PIVOT_STEP:
        return search(size, take, sought)
    # Only every 64th key is searched for. The keys after it are guessed to follow it without a gap, and are searched
    # for only if that guess is wrong.
    pivots = np.arange(0, count, PIVOT_STEP)
    shifts = rows_before(size, take, _taken(sought, pivots)) - pivots
    places = np.minimum(np.arange(count) + np.repeat(shifts, PIVOT_STEP)[:count], size - 1)
    wrong = np.flatnonzero(~_equal(take(places), sought))
    places[wrong] = search(size, take, _taken(sought, wrong))
    return places


def side_by_side(
    streams: Sequence[Iterable[pa.Table]], schemas: Sequence[pa.Schema], width: int
) -> Iterator[list[pa.Table]]:
    """Cut sorted streams at the same keys, and give a piece of each for one range of keys after another.

    The streams are read ahead in threads, so none of them may use a DuckDB connection.
    """
    sources = [prefetch((table.combine_chunks() for table in stream if len(table)), 2) for stream in streams]
    held = [schema.empty_table() for schema in schemas]
    while True:
        held = [
            table if len(table) else next(source, table) for table, source in zip(held, sources, strict=True)
        ]
        # Python orders text by code point, which is the order of its UTF-8 bytes.
        lasts = [_key_at(table, width, len(table) - 1) for table in held if len(table)]
        if not lasts:
            return
        cuts = [_rows_up_to(table, width, min(lasts)) for table in held]
        yield [table[:cut] for table, cut in zip(held, cuts, strict=True)]
        held = [table[cut:] for table, cut in zip(held, cuts, strict=True)]


def _key_at(table: pa.Table, width: int, at: int) -> tuple[object, ...]:
    return tuple(table.column(column)[at].as_py() for column in range(width))


def _rows_up_to(table: pa.Table, width: int, key: tuple[object, ...]) -> int:
    if not len(table) or _key_at(table, width, len(table) - 1) == key:
        return len(table)
    return bisect.bisect_right(range(len(table)), key, key=functools.partial(_key_at, table, width))


def spliced(
    old: Iterable[pa.Table], dropped: Ints, new: Iterable[pa.Table], schema: pa.Schema, width: int
) -> Iterator[pa.Table]:
    """The sorted stream `old` without its rows at the ascending places `dropped`, and with the sorted rows `new`."""
    return prefetch(_spliced(old, dropped, list(new), schema, width), 2)


def _spliced(
    old: Iterable[pa.Table], dropped: Ints, new: list[pa.Table], schema: pa.Schema, width: int
) -> Iterator[pa.Table]:
    start = 0
    for rows, added in side_by_side([old, new], [schema, schema], width):
        size = len(rows)
        low, high = np.searchsorted(dropped, [start, start + len(rows)])
        gone = dropped[low:high] - start
        start += size
        if not size or not (len(gone) or len(added)):
            yield rows if size else added
            continue
        before = rows_before(size, functools.partial(_taken, keys_of(rows, width)), keys_of(added, width))
        order = np.insert(np.arange(size), before, size + np.arange(len(added)))
        order = np.delete(order, gone + np.searchsorted(before, gone, "right"))
        yield pa.concat_tables([rows, added]).take(order)
