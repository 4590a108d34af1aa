"""A table of keys that the user gave, checked, with each key's stamp, group and partition."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from featcache.format.errors import SchemaError, brief, choices, count, log, some_rows
from featcache.format.manifests.header import CacheHeader
from featcache.format.memory.digest import record_bytes
from featcache.format.memory.mapped_table import CHUNK_ROWS
from featcache.format.memory.prefetch import prefetch
from featcache.format.memory.rows import Flags, Ints, codes_of, counting, one_array, places_of
from featcache.format.schema import Names, as_names
from featcache.sql.ledger.key_order import order_of
from featcache.sql.ledger.ledger import partition_text
from featcache.writers.identity.fingerprint import fingerprint
from featcache.writers.intake.batch import check_keys, key_values
from featcache.writers.intake.stamps import (
    FUNCTION,
    digits_of,
    fields_scheme,
    hashes_of,
    stamps_with,
    still_count,
    with_marks,
)
from featcache.writers.tables.read import is_text_file, read_table

Stamp = Names | Callable[[dict[str, Any]], Any] | Literal[False]
LONGEST_STAMP = 64
UNREADABLE = "?"
ANNOTATIONS = [(name, pa.string()) for name in ("_stamp", "_group", "_partition")]


@dataclass(frozen=True)
class WorkList:
    """The keys to build, with their sources. An *ordinal* is the number of a row of `table`."""

    header: CacheHeader
    table: pa.Table
    by_key: Ints | None
    """The ordinals of the rows in key order; None if they are in that order."""
    keep_together: tuple[str, ...] = ()
    stamps: pa.Array = None
    """The stamps that are declared with the keys."""
    plain_stamps: Callable[[], pa.Array] | None = None
    """Gives the stamps that release 0.2 would have stored, for the rows as they were given."""
    stamps_as_read: Callable[[pa.Table], pa.Array] | None = None
    """Where items are stamped while they are loaded: gives the stamps of some rows of `table`, once loaded."""

    def __len__(self) -> int:
        return len(self.table)

    @property
    def fields(self) -> pa.Schema:
        return pa.schema([*self.header.schema.key_fields, *ANNOTATIONS])

    def ordinals(self, ranks: Ints) -> Ints:
        return ranks if self.by_key is None else self.by_key[ranks]

    def keys(self, ordinals: Ints) -> pa.Table:
        return self.table.select(self.header.schema.key).take(ordinals).cast(self.header.schema.key_fields)

    def pieces(self) -> Iterator[tuple[Ints, Ints]]:
        """All ranks in key order with their ordinals, some at a time."""
        for start in range(0, len(self), CHUNK_ROWS):
            ranks = np.arange(start, min(start + CHUNK_ROWS, len(self)))
            yield ranks, self.ordinals(ranks)

    def stamps_at(self, ordinals: Ints) -> pa.Array:
        return (
            pa.nulls(len(ordinals), pa.string())
            if self.stamps is None
            else self.stamps.take(ordinals).cast(pa.string())
        )

    def row_stamps(self, ordinals: Ints) -> pa.Array:
        """The stamps to store in the rows that the encoder has just made."""
        if self.stamps_as_read:
            return self.stamps_as_read(rows_at(self.table, ordinals))
        return self.stamps_at(ordinals)

    def declared(self) -> Iterator[pa.Table]:
        """Rows of `fields`, in key order."""
        for _, ordinals in self.pieces():
            more = [self.stamps_at(ordinals), self.groups(ordinals), self._partitions(ordinals)]
            yield pa.table([*self.keys(ordinals).columns, *more], schema=self.fields)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the declaration, which does not depend on the order in which the rows were given."""
        digest = xxhash.xxh3_128()
        for table in prefetch(self.declared(), 1):
            present = [column.null_count < len(column) for column in table.columns]
            digest.update(bytes(present))
            digest.update(
                record_bytes([one_array(c) for c, used in zip(table.columns, present, strict=True) if used])
            )
        return digest.hexdigest()

    def groups(self, ordinals: Ints) -> pa.Array:
        if not self.keep_together:
            return pa.nulls(len(ordinals), pa.string())
        return _joined([_texts(self.table[name].take(ordinals)) for name in self.keep_together])

    def order_marks(self) -> pa.Array | None:
        """What to append to each stamp, so that a group whose keys change their order counts as changed.

        That is a key's place in its group, unless the order of the keys gives the same. None if it does for all.
        """
        if not self.keep_together or self.by_key is None:
            return None
        groups = self.codes(self.keep_together)
        counts = counting(np.bincount(groups))
        listed = np.empty_like(counts)
        by_key = np.empty_like(counts)
        listed[np.argsort(groups, kind="stable")] = counts
        by_key[self.by_key[np.argsort(groups[self.by_key], kind="stable")]] = counts
        if np.array_equal(listed, by_key):
            return None
        marks = np.where(listed == by_key, "", np.char.mod("/%x", listed))
        return pa.array(marks.tolist(), pa.large_string())

    def codes(self, names: Sequence[str]) -> Ints:
        """A number for each row, equal where the rows agree in these columns."""
        return codes_of(pa.table([_texts(self.table[name]) for name in names], list(names)))

    def _partitions(self, ordinals: Ints) -> pa.Array:
        names = self.header.schema.partition_by
        if not names or not set(names) <= set(self.table.column_names):
            return pa.nulls(len(ordinals), pa.string())
        table = self.table.select(names).take(ordinals)
        _, firsts, codes = np.unique(codes_of(table), return_index=True, return_inverse=True)
        return pa.array([partition_text(self.header, row) for row in table.take(firsts).to_pylist()]).take(
            codes
        )


def rows_at(table: pa.Table | pa.ChunkedArray | pa.Array, places: Ints) -> Any:
    """`table.take(places)`. A batch's rows usually follow each other, and a slice is ten times quicker."""
    if len(places) and places[-1] - places[0] == len(places) - 1 and (places[1:] > places[:-1]).all():
        return table.slice(int(places[0]), len(places))
    return table.take(places)


def read_keys(header: CacheHeader, source: Any, what: str) -> pa.Table:
    """A table that has the key columns, none null, with their declared types."""
    schema = header.schema
    names = [*schema.key, *schema.partition_by]
    if is_text_file(source):
        names += [name for name, kind in schema.scalars.items() if kind == pa.string()]
    table = read_table(source, {name: schema.scalars[name] for name in names}, what=what, near=[header.store])
    if not table.num_columns:
        return schema.key_fields.empty_table()
    for name in schema.key:
        # SQL ignores case, and so a header may spell a key in another.
        if len(spelled := [given for given in table.column_names if given.lower() == name.lower()]) == 1:
            table = table.rename_columns([name if given in spelled else given for given in table.column_names])
        if name not in table.column_names:
            raise SchemaError(
                f"{what.capitalize()} lacks {name!r}, a key column of {header.url}. Add it, or rename the column "
                f"that holds it. It has: {', '.join(map(brief, table.column_names))}."
            )
    check_keys(table.select(schema.key), f"{what} for {header.url}")
    return table


def given_keys(header: CacheHeader, keys: Any) -> pa.Table:
    """The key columns from a table, or from a list of keys: bare values, or tuples for several columns."""
    names = header.schema.key
    if isinstance(keys, np.ndarray) or hasattr(keys, "detach"):
        keys = keys.tolist()
    elif isinstance(keys, pa.Array | pa.ChunkedArray):
        keys = keys.to_pylist()
    elif getattr(keys, "ndim", None) == 1 or type(keys).__name__ == "Series":
        keys = keys.to_list()
    if isinstance(keys, str | bytes | int):
        raise SchemaError(f"Expected a list or a table of keys, not {brief(keys)}. For one key, give [key].")
    if isinstance(keys, list | tuple | set | range | Iterator):
        keys = list(keys)
        if not all(isinstance(key, dict) for key in keys):
            rows = [key if isinstance(key, tuple | list) else (key,) for key in keys]
            if odd := [key for key, row in zip(keys, rows, strict=True) if len(row) != len(names)]:
                raise SchemaError(
                    f"A key of {header.url} is {names if len(names) > 1 else names[0]!r}, not {brief(odd[0])}."
                )
            keys = dict(zip(names, map(list, zip(*rows, strict=True)), strict=True))
    return read_keys(header, keys, "the keys").select(names).cast(header.schema.key_fields)


def read_work_list(header: CacheHeader, source: Any, keep_together: Names) -> WorkList:
    table = read_keys(header, source, "the work list")
    if not len(table):
        raise SchemaError(f"The work list for {header.url} is empty. Check the path or filter that made it.")
    # Taking rows from a column in several chunks joins the chunks each time.
    table = table.combine_chunks()
    work = WorkList(header, table, None, as_names(keep_together))
    for name in work.keep_together:
        check_column(work, "keep_together", name)
        if table[name].null_count:
            raise SchemaError(f"keep_together names {name!r}, which is null for some keys. Give each a group.")
    keys = table.select(header.schema.key)
    first = keys.column(0)
    if len(keys) == 1 or pc.all(pc.less(first[:-1], first[1:])).as_py():
        return work
    work = replace(work, by_key=order_of(keys).to_numpy().view(np.int64))
    repeated = []
    for ranks, _ in work.pieces():
        piece = work.keys(work.ordinals(np.arange(max(0, ranks[0] - 1), ranks[-1] + 1)))
        same = np.logical_and.reduce([np.array(pc.equal(column[1:], column[:-1])) for column in piece.columns])
        repeated += list(key_values(piece.take(np.flatnonzero(same))))
    if repeated := list(dict.fromkeys(repeated)):
        shown = some_rows(given_keys(header, repeated[:10]), len(repeated))
        raise SchemaError(
            f"The work list for {header.url} names {count(len(repeated), 'key')} more than once ({shown}). "
            "Remove the repeats, or make the key longer so that it tells these rows apart."
        )
    return work


def sample_of(work: WorkList, rows: int) -> pa.Table:
    """The first `rows` of each partition that the work list tells of, and the rest of their groups."""
    table = work.table
    partitions = codes_of(table.select([n for n in work.header.schema.partition_by if n in table.column_names]))
    chosen = np.sort(np.concatenate([at[:rows] for _, at in places_of(partitions)]))
    if work.keep_together:
        groups = work.codes(work.keep_together)
        chosen = np.flatnonzero(np.isin(groups, groups[chosen]))
    return table.take(chosen)


def stamped(work: WorkList, stamp: Stamp, *, tolerant: bool) -> WorkList:
    """If `tolerant`, a source that cannot be stamped is left for `load` or `encode` to fail on."""
    if stamp is None:
        return work
    if callable(stamp):
        texts = _results(work, stamp, tolerant)
        return replace(
            work, stamps=with_marks(_hashed(FUNCTION, texts), work.order_marks()), plain_stamps=lambda: texts
        )
    for name in (names := stamp_names(stamp)):
        check_column(work, "stamp", name)
    stamps = _hashed(fields_scheme(names), _row_texts([_texts(work.table[name], alone=True) for name in names]))
    return replace(
        work,
        stamps=with_marks(stamps, work.order_marks()),
        plain_stamps=lambda: plain_stamps(work.table, names),
    )


def scheme_for(stamp: Stamp) -> str:
    return FUNCTION if callable(stamp) else fields_scheme(stamp_names(stamp))


def plain_stamps(table: pa.Table, names: Sequence[str]) -> pa.Array:
    """The stamps that release 0.2 made of these columns."""
    return _row_texts([_texts(table[name]) for name in names])


def _row_texts(columns: Sequence[pa.ChunkedArray]) -> pa.Array:
    texts = [column.fill_null(UNREADABLE) for column in columns]
    return one_array((texts[0] if len(texts) == 1 else _joined(texts)).cast(pa.large_string()))


def _hashed(scheme: str, texts: pa.Array) -> pa.Array:
    return stamps_with(scheme, digits_of(hashes_of(texts)))


def _results(work: WorkList, stamp: Callable[[dict[str, Any]], Any], tolerant: bool) -> pa.Array:
    texts = stamps_of(stamp, work.table, tolerant=tolerant)
    if unreadable := texts.count(UNREADABLE):
        # If no row can be stamped, the function or the mount is at fault, and going on would invalidate every row.
        if unreadable == len(work) > 1:
            stamps_of(stamp, work.table[:1], tolerant=False)
        keys = some_rows(work.keys(np.array([texts.index(UNREADABLE)])), unreadable)
        log.warning("%s: stamp failed for %s (%s).", work.header.url, count(unreadable, "key"), keys)
    return pa.array(texts, pa.large_string())


def stamp_names(stamp: Any) -> tuple[str, ...]:
    """The columns that a stamp names, sorted, so that their order changes no stamp."""
    if stamp is None or callable(stamp):
        return ()
    if isinstance(stamp, str) or (isinstance(stamp, list | tuple) and stamp):
        return tuple(sorted(as_names(stamp)))
    raise SchemaError(f"stamp is {brief(stamp)}. Give a name, a list of names, or a function.")


def stamps_of(stamp: Callable[[dict[str, Any]], Any], table: pa.Table, *, tolerant: bool) -> list[str]:
    return [_stamp_of(stamp, row, tolerant) for batch in table.to_batches(4096) for row in batch.to_pylist()]


def restamped(work: WorkList, stamp: Callable[[dict[str, Any]], Any], ordinals: Ints) -> Flags:
    """Which of these rows' sources no longer have the stamp that they had when the work list was read."""
    texts = pa.array(stamps_of(stamp, work.table.take(ordinals), tolerant=True), pa.large_string())
    before = work.stamps.take(ordinals)
    changed: Flags = np.asarray(
        pc.not_equal(_hashed(FUNCTION, texts), pc.replace_substring_regex(before, "/[0-9a-f]+$", ""))
    ) & ~still_count(before, texts)
    return changed


def stamp_text(value: Any) -> str:
    """What a stamp function returned, as the text that is hashed."""
    if type(value) in (int, float):
        return json.dumps(value)
    short = isinstance(value, str) and len(value) <= LONGEST_STAMP and value.isprintable()
    return str(value) if short else fingerprint(value)


def _stamp_of(stamp: Callable[[dict[str, Any]], Any], row: dict[str, Any], tolerant: bool) -> str:
    try:
        return stamp_text(stamp(row))
    except Exception as error:
        if tolerant:
            return UNREADABLE
        error.add_note(f"This happened in stamp, for the row {brief(row, 200)}.")
        raise


def _texts(column: pa.ChunkedArray, *, alone: bool = False) -> pa.ChunkedArray:
    """Equal values as equal text. With `alone`, a value's text does not depend on the other rows of its column."""
    kind = column.type
    if pa.types.is_nested(kind) or "binary" in str(kind):
        values = map(_without_nulls, column.to_pylist()) if alone else column.to_pylist()
        return pa.chunked_array([list(map(fingerprint, values))], pa.string())
    if alone and pa.types.is_timestamp(kind):
        # One row with a fraction of a second gives the whole column a finer unit.
        return pc.replace_substring_regex(column.cast(pa.string()), r"(\.\d*[1-9])0*|\.0+", r"\1")
    return column.cast(pa.string())


def _without_nulls(value: Any) -> Any:
    """A field that one row of a column has is null in all the others."""
    if isinstance(value, dict):
        return {name: _without_nulls(field) for name, field in value.items() if field is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _joined(texts: Sequence[pa.ChunkedArray]) -> pa.ChunkedArray:
    """Each text follows its length, so that no two different rows give the same result."""
    parts = [pc.binary_join_element_wise(pc.binary_length(text).cast(pa.string()), text, ":") for text in texts]
    return pc.binary_join_element_wise(*parts, "")


def check_column(work: WorkList, option: str, name: Any) -> None:
    if name not in work.table.column_names:
        raise SchemaError(
            f"{option} names {brief(name)}, which the work list lacks. {choices(name, work.table.column_names)}"
        )
