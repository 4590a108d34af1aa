"""What the first pass over a source has seen: the types of its fields, and the values of those that may be its key."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from featcache.format.errors import SchemaError, brief, choices, count, some, some_rows
from featcache.format.manifests.header import CacheHeader
from featcache.format.manifests.imported import import_record
from featcache.format.memory.rows import Ints, bounds_of, one_array
from featcache.format.schema import MOST_COLUMNS
from featcache.format.tensor import Tensor, named_axes
from featcache.sql.ledger.key_order import order_of
from featcache.writers.convert.column_types import ColumnType, Where
from featcache.writers.convert.detect import other_readings
from featcache.writers.convert.index import SourceRows, aligned
from featcache.writers.convert.options import ImportOptions
from featcache.writers.convert.source_files import SourceFiles
from featcache.writers.importers.interface import INDEX, KEY, NAME, VALUE, Format, Request
from featcache.writers.tables.casts import cast
from featcache.writers.tables.cells import parse
from featcache.writers.tables.inputs import Input

MOST_NOTES = 20


class ColumnSurvey:
    """What has been seen of a source so far."""

    def __init__(self, source: SourceFiles, options: ImportOptions, header: CacheHeader | None) -> None:
        self.source = source
        self._options = options
        self._is_new = header is None
        self._json_columns = (header and import_record(header, "json_columns")) or []
        self._notes = [*source.notes]
        self._names = _ColumnNames(source.format, options.rename, self._notes)
        self._key = options.key or (INDEX,)
        source_key = tuple(options.source_names().get(name, name) for name in self._key)
        self.request = Request(source_key, source.options, left_out=[*source.left_out])
        self.seen: dict[str, ColumnType] = {}
        self._candidates: dict[str, _KeyColumn] = {}
        self._sizes = np.zeros(len(source.files), np.int64)
        self.rows = 0

    @functools.cached_property
    def starts(self) -> Ints:
        return bounds_of(self._sizes)

    def read_files(self, begin: Callable[[int], None]) -> None:
        def requests() -> Iterator[tuple[int, Request]]:
            for number in range(len(self.source.files)):
                begin(number)
                yield number, self.request

        for numbers, batch, where in self.source.batches(requests()):
            if self.source.name == "csv":
                self._check_header(numbers[0], batch.fields)
            for field, values in batch.fields.items():
                self._add(field, values, self.rows, where)
                if len(self.seen) >= MOST_COLUMNS:
                    raise SchemaError(
                        f"With {where(batch.rows - 1)} the source has {MOST_COLUMNS:,} columns. Import fewer."
                        + other_readings(self.source.name)
                    )
            self.rows += batch.rows
            self._sizes[numbers] += batch.rows // len(numbers)

    def _check_header(self, number: int, fields: Mapping[str, Any]) -> None:
        own = fields.keys() - self.source.labels[number].keys()
        if self.seen and own.isdisjoint(self.seen) and self.source.options.text.header is None:
            raise SchemaError(
                f"{self.source.files[number].location} shares no column with the files before it. If its first "
                "line is a row, add the header. If that line names its columns, give header=True."
            )

    def _add(self, field: str, values: Any, start: int, where: Where) -> None:
        if field not in self.seen:
            if field != NAME and self.source.options.drops(self._names.original(field)):
                return
            wish = self._names.wish(field)
            as_text = isinstance(kind := self._options.columns.get(wish), pa.DataType) and kind == pa.string()
            self.seen[field] = ColumnType(field, mixed=wish in self._json_columns, as_text=as_text)
            if (
                field == NAME
                or wish.lower() in map(str.lower, self._key)
                or self.request.names(field, field.replace("/", "."))
            ):
                self._candidates[field] = _KeyColumn(self.seen[field])
        try:
            self.seen[field].add(values, where)
        except SchemaError as error:
            hint = other_readings("hdf5") if self.source.name == "hdf5" else ""
            raise SchemaError(f"{error}{hint}") from None
        if field in self._candidates:
            self._candidates[field].add(start, values)

    def spans(self) -> list[int]:
        """For each file, how many rows it has, counting those that were never written."""
        written = self.request.written
        pairs = zip(self.source.files, self._sizes.tolist(), strict=True)
        return [len(written[file.location]) if file.location in written else size for file, size in pairs]

    def _places(self, firsts: Sequence[int]) -> Ints:
        """A number for each row. The rows of each file are counted from that file's entry in `firsts`."""
        places: Ints = np.arange(self.rows) + np.repeat(np.array(firsts) - self.starts[:-1], self._sizes)
        for number, file in enumerate(self.source.files):
            if (written := self.request.written.get(file.location)) is not None:
                places[self.starts[number] : self.starts[number + 1]] = firsts[number] + np.flatnonzero(written)
        return places

    def _file_number(self, index: int) -> int:
        return int(np.searchsorted(self.starts, index, "right")) - 1

    def _file_of(self, index: int) -> Input:
        return self.source.files[self._file_number(index)]

    def _place(self, index: int) -> str:
        row = index - self.starts[self._file_number(index)]
        return self._file_of(index).location + ("" if self.source.file_is_row else f" (row {row:,})")

    def read_index(self, index: pa.Table) -> dict[str, pa.Array]:
        """Take in the index's columns as if the files held them. The rows' names stay only if they are the key."""
        bounds = bounds_of(np.array(self.spans()))
        names = None
        if NAME in self.seen:
            names = list(map(str, self._candidates[NAME].column(KEY, self.rows, self._place).to_pylist()))
        rows = SourceRows(self._places(bounds[:-1].tolist()), int(bounds[-1]), names, self._file_of)
        table = aligned(index, self._options.index_on, rows, self.source.options.on_missing, self._notes)
        is_key = not self._options.key or self._names.wish(NAME) in self._options.key
        if names is not None and (KEY in table.column_names or not is_key):
            del self.seen[NAME], self._candidates[NAME]
            self._key = self._options.key or (self._names.wish(KEY),)
        side = {name: one_array(table[name]) for name in table.column_names}
        for name, values in side.items():
            if name in self.seen:
                raise SchemaError(
                    f"The index and the source both have a column {brief(name)}. Rename the index's."
                )
            self._add(name, values, 0, lambda row: f"the index (for {self._place(row)})")
        return side

    def name_the_array(self, declared: Mapping[str, Any]) -> None:
        """An array that has no name takes that of the one declared tensor which the source does not have."""
        names = {self._names.wish(field) for field in self.seen}
        absent = [name for name, kind in declared.items() if isinstance(kind, Tensor) and name not in names]
        absent = [name for name in absent if not declared[name].nullable] or absent
        if VALUE in self.seen and VALUE not in (*declared, *self._names.rename) and len(absent) == 1:
            self._names.rename[VALUE] = absent[0]

    def columns(self) -> tuple[dict[str, ColumnType], dict[str, pa.DataType | Tensor]]:
        """By column, what has been seen of it, and its type."""
        if NAME in self.seen and self.source.options.drops(KEY):
            del self.seen[NAME], self._candidates[NAME]
        originals = [self._names.original(field) for field in self.seen]
        for name, new in self._options.rename.items():
            if new is not None and name not in originals and self._is_new:
                raise SchemaError(
                    f"rename names {brief(name)}, which the source lacks. {choices(name, originals)}"
                )
        kinds = {field: evidence.kind(self.rows, str) for field, evidence in self.seen.items()}
        padded = [
            f for f, kind in kinds.items() if isinstance(kind, Tensor) and (named_axes(kind) or kind.nullable)
        ]
        renamed = self._names.columns(self.seen, padded)
        for field, name in renamed.items():
            if (wanted := self._options.rename.get(self._names.original(field), name)) not in (name, None):
                raise SchemaError(
                    f"rename gives the name {brief(wanted)}, which is taken or not allowed. Give another."
                )
        fields = {renamed[field]: evidence for field, evidence in self.seen.items()}
        return fields, {n: e.kind(self.rows, functools.partial(self._names.axis, n)) for n, e in fields.items()}

    def keys(
        self, fields: dict[str, ColumnType], declared: Mapping[str, Any], numbers: list[range]
    ) -> pa.Table:
        """The key columns: those that the user named, or else the rows' names, or else the rows' numbers."""
        renamed = {evidence.name: name for name, evidence in fields.items()}
        spellings = {name.lower(): name for name in fields} | renamed | {name: name for name in fields}
        key = tuple(spellings.get(name) or spellings.get(name.lower(), name) for name in self._key)
        if not self._options.key and NAME in renamed:
            key = (renamed[NAME],)
        try:
            return self._checked_keys(key, fields, declared)
        except SchemaError:
            if key != (INDEX,) or (INDEX in fields and self._options.source_names().get(INDEX)):
                raise
        name = self._names.unused(INDEX)
        if name != INDEX:
            self._notes.append(f"The rows are numbered in {name!r}, as the source uses {INDEX!r} otherwise.")
        places = pa.chunked_array([self._places([each.start for each in numbers])])
        if self._options.identity is not None and NAME in self._candidates:
            self._refuse_renumbering(places)
        return pa.table({name: _keys_as_declared(places, declared.get(name, places.type), name, self._place)})

    def _refuse_renumbering(self, numbers: pa.ChunkedArray) -> None:
        """Raises if names such as 3.pt differ from the rows' numbers, which an encoder would take for its items."""
        names = self._candidates[NAME].column(KEY, self.rows, self._place).cast(pa.string())
        if pc.all(pc.match_substring_regex(names, r"^\d{1,18}$")).as_py() and len(names.unique()) == self.rows:
            row = pc.index(pc.equal(names.cast(pa.int64()), numbers), False).as_py()
            if row >= 0:
                raise SchemaError(
                    f"{self._place(row)} is called {names[row]}, but would get the number {numbers[row]}. To use the "
                    'names as numbers, give rename={"key": "index"} and columns={"index": int}. To number the rows '
                    'anew, give rename={"key": None}.'
                )

    def _checked_keys(
        self, key: tuple[str, ...], fields: dict[str, ColumnType], declared: Mapping[str, Any]
    ) -> pa.Table:
        columns = {}
        for name in key:
            if name not in fields or fields[name].name not in self._candidates:
                known = [column for column in fields if column != name]
                named = f" To give the rows' names that name, add rename={{{KEY!r}: {brief(name)}}}."
                raise SchemaError(
                    f"The key {brief(name)} is not a column of the source. {choices(name, known)}"
                    + (named if NAME in self.seen else "")
                )
            values = self._candidates[fields[name].name].column(name, self.rows, self._place)
            columns[name] = _keys_as_declared(values, declared.get(name, values.type), name, self._place)
        keys = pa.table(columns)
        if repeat := _first_repeat(keys):
            remedy = (
                f"Name columns that identify a row as the key, or give the key {INDEX!r} to number the rows."
            )
            by_name = [fields[name].name for name in key] == [NAME]
            if self.source.name == "webdataset" and by_name and len({*map(self._file_number, repeat)}) == 1:
                remedy = (
                    "The files of a sample must be neighbours: make the archive again with `tar --sort=name`."
                )
                remedy += other_readings(self.source.name)
            raise SchemaError(
                f"The key {some(key)} is {some_rows(keys.slice(repeat[0], 1))} in both {self._place(repeat[0])} and "
                f"{self._place(repeat[1])}. {remedy}"
            )
        return keys

    def all_notes(self, fields: dict[str, ColumnType]) -> list[str]:
        read = list(dict.fromkeys(self.request.notes))
        notes = [*self._notes, *read[:MOST_NOTES]]
        if len(read) > MOST_NOTES:
            notes.append(f"There are {len(read) - MOST_NOTES:,} more such notes.")
        notes += [note for name, evidence in fields.items() for note in evidence.notes(name)]
        if left_out := self.request.left_out:
            notes.append(f"Left out {count(len(left_out), 'file')} of other kinds: {some(left_out)}.")
        return notes


class _KeyColumn:
    """The values of a field that may become a key."""

    def __init__(self, evidence: ColumnType) -> None:
        self._evidence = evidence
        self._runs: list[tuple[int, Any]] = []

    def add(self, start: int, values: Any) -> None:
        """Keeps a copy: a view would hold its whole batch in memory."""
        at, last = self._runs[-1] if self._runs else (0, None)
        if self._evidence.sizes:
            self._runs.clear()
        elif isinstance(values, list) and isinstance(last, list) and at + len(last) == start:
            last += values
        else:
            self._runs.append(
                (start, pa.concat_arrays([values]) if isinstance(values, pa.Array) else values.copy())
            )

    def column(self, name: str, rows: int, place: Where) -> pa.ChunkedArray:
        kind = self._evidence.kind(rows, str)
        usable = not isinstance(kind, Tensor) and (
            pa.types.is_integer(kind) or kind in (pa.string(), pa.binary())
        )
        if not usable or self._evidence.mixed:
            raise SchemaError(
                f"Column {brief(name)} of {self._evidence.first or place(0)} cannot be the key, which must "
                "hold only text, only whole numbers or only bytes. Name another column as the key."
            )
        chunks = []
        end = 0
        for start, values in self._runs:
            chunks += [pa.nulls(start - end, kind), self._evidence.conform(values, kind, _from(start, place))]
            end = start + len(values)
        keys = pa.chunked_array([*chunks, pa.nulls(rows - end, kind)], kind)
        if keys.null_count:
            raise SchemaError(
                f"The key {brief(name)} is empty in {count(keys.null_count, 'row')}, first in "
                f"{place(pc.index(keys.is_null(), True).as_py())}. Fill it in, or name another key."
            )
        return keys


def _keys_as_declared(
    keys: pa.ChunkedArray, kind: pa.DataType | Tensor, name: str, place: Where
) -> pa.ChunkedArray:
    """_ColumnNames such as those of `17.pt` can be declared as numbers, and numbers as text."""

    def where(row: int) -> str:
        return f"The key {brief(name)} of {place(row)}"

    if isinstance(kind, Tensor) or kind == keys.type:
        return keys
    if keys.type == pa.string():
        return pa.chunked_array([parse(one_array(keys), kind, where)])
    return keys.cast(kind) if kind == pa.string() and keys.type != pa.binary() else cast(keys, kind, where)


def _from(start: int, place: Where) -> Where:
    return lambda row: place(start + row)


def _first_repeat(keys: pa.Table) -> list[int]:
    """The indexes of two rows with the same key, or nothing."""
    order = order_of(keys)
    same = functools.reduce(pc.and_, [pc.equal(column[1:], column[:-1]) for column in keys.take(order).columns])
    at = pc.index(same, True).as_py()
    return [] if at < 0 else list(order[at : at + 2].to_pylist())


class _ColumnNames:
    """Hands out names that a cache allows, and notes each field that does not get its usual one."""

    def __init__(self, format: Format, rename: Mapping[str, str | None], notes: list[str]) -> None:
        self._format = format
        self._notes = notes
        self._taken = set[str]()
        self.rename = dict(rename)

    def original(self, field: str) -> str:
        """The name that `rename` knows a field by."""
        usual = KEY if field == NAME else self._format.column_name(field)
        return field if field in self.rename else usual

    def usual(self, field: str) -> str:
        return self.rename.get(original := self.original(field)) or original

    def wish(self, field: str) -> str:
        usual = self.usual(field)
        return usual if _allowed(usual) else "".join(c if c.isprintable() else " " for c in usual).strip("_ ")

    def columns(self, fields: Iterable[str], padded: Iterable[str]) -> dict[str, str]:
        """Each field's column. A field whose own name is allowed keeps it before another can take it.

        `padded` are the tensors for which a batch holds `<name>_shape`.
        """
        wishes = {field: self.wish(field) for field in fields}
        times = Counter(wish.lower() for wish in wishes.values())
        shapes = {f"{wishes[field]}_shape".lower() for field in padded}
        self._taken |= shapes
        names = {}
        for field in sorted(wishes, key=lambda field: (wishes[field] != field, field != NAME)):
            usual = self.usual(field)
            wish = wishes[field]
            # `a.npy` and `a.txt` cannot both drop their suffix.
            whole = times[wish.lower()] > 1 and usual != field and _allowed(field)
            names[field] = self.unused(field.replace("/", ".") if whole else wish or "column")
            if names[field] != usual and not whole:
                reason = "another column has that name, and SQL ignores case"
                if not _allowed(usual):
                    reason = "a name is printable text that does not start with an underscore"
                elif wish.lower() in shapes:
                    reason = "batches use that name for a tensor's shapes"
                what = "The rows' names are in" if field == NAME else f"Column {brief(usual)} is called"
                self._notes.append(f"{what} {brief(names[field])}, since {reason}.")
        return {field: names[field] for field in wishes}

    def axis(self, column: str, axis: int) -> str:
        return self.unused(f"{column}_dim{axis}" if axis else f"{column}_len")

    def unused(self, name: str) -> str:
        free = name
        number = 1
        while free.lower() in self._taken:
            number += 1
            free = f"{name}_{number}"
        self._taken.add(free.lower())
        return free


def _allowed(name: str) -> bool:
    return bool(name) and name.isprintable() and not name.startswith("_")
