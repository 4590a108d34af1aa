"""The tables that a user's SQL can name, and its mistakes explained."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from featcache.format.errors import PlanError, brief
from featcache.format.manifests.file_list import FileList
from featcache.format.manifests.header import CacheHeader
from featcache.format.memory.rows import Ints
from featcache.format.parquet.data_file import DataFile
from featcache.format.parquet.file_reader import FileReader
from featcache.format.scalars import is_list, is_text
from featcache.format.schema import DIGEST, ORIGIN, size_column
from featcache.sql.engine import Engine, quoted, script
from featcache.sql.query.pruning import Filter

HANDLE = "_tensor:"
TENSOR_HINT = (
    "\nIn a plan a tensor can be selected or tested for NULL, but not computed with: use its axis columns for "
    "sizes, fc.Fetch(span=...) for slices, and fc.query for its values."
)
NUMBER = r"^\s*-?\d+([.,]\d+)?\s*$"
MACROS = re.compile(r"windows|rand|pack|from_", re.IGNORECASE)
UNKNOWN = re.compile(r'(?:Referenced column|column named) "([^"]+)"')
INTERNAL = [
    # DuckDB sees only the columns that the SQL names, and featcache's own, so its suggestions would mislead.
    (re.compile(r'\s*(Candidate bindings:.*|Did you mean "(pg_|duckdb_|sqlite_|_).*)'), ""),
    (re.compile(rf'(?s)(.*STRUCT\("{HANDLE}.*?)\s*Candidate functions:.*'), r"\1"),
    (re.compile(rf'STRUCT\("{HANDLE}[^)]*\)'), "TENSOR"),
]
"""What to take out of DuckDB's messages."""


@dataclass(frozen=True, slots=True)
class SnapshotTable:
    """A snapshot, as SQL sees it. `kept` are the addresses that count in a partial one."""

    header: CacheHeader
    files: FileList
    kept: Ints | None

    def used_files(self) -> Ints:
        """The numbers of the files that have a row which counts. The other files may be damaged or gone."""
        if self.kept is None:
            return np.arange(len(self.files))
        return np.flatnonzero(np.diff(np.searchsorted(self.kept, self.files.starts)))

    def visible(self, sql: str) -> list[str]:
        """The declared columns and axes, and each of featcache's own columns that `sql` names."""
        schema = self.header.schema
        own = [field.name for field in (*ORIGIN, DIGEST) if re.search(rf"\b{field.name}\b", sql, re.IGNORECASE)]
        return [*schema.columns, *schema.axes, *own]

    def needed(self, names: Iterable[str]) -> pa.Schema:
        """The stored scalars that must be read to show the columns `names`, and `_address`."""
        schema = self.header.schema
        wanted = set(names)
        for name in wanted & schema.tensors.keys():
            wanted |= {*schema.key, *([size_column(name)] if schema.tensors[name].nullable else [])}
        return pa.schema([*(f for f in schema.stored_scalars if f.name in wanted), ("_address", pa.int64())])

    def scan(self, schema: pa.Schema, where: Filter | None = None) -> Iterator[pa.Table]:
        """Columns from `needed`, in storage order, from the row groups that `where` does not rule out."""

        def read(numbered: tuple[int, DataFile]) -> list[pa.Table]:
            number, file = numbered
            reader = FileReader(self.header.store, self.header.schema, file)
            tables = []
            starts = np.cumsum([self.files.starts[number], *file.groups])
            for group in where.groups(reader) if where else range(len(file.groups)):
                columns = reader.scalars(group, schema.names[:-1]).columns if len(schema) > 1 else []
                table = pa.table([*columns, np.arange(starts[group], starts[group + 1])], schema=schema)
                if self.kept is not None:
                    low, high = np.searchsorted(self.kept, starts[group : group + 2])
                    table = table.take(self.kept[low:high] - starts[group])
                tables.append(table)
            return tables

        used = set(self.used_files().tolist())
        files = (
            (at, file) for at, file in enumerate(self.files) if at in used and (not where or where.admits(file))
        )
        return (table for tables in self.header.store.each(read, files) for table in tables)

    def selecting(self, names: Sequence[str], number: int) -> str:
        """A select list over `needed(names)`. A tensor stands as a handle: its key, tagged with its column."""
        schema = self.header.schema
        items = []
        for name in names:
            if name not in schema.tensors:
                items.append(quoted(name))
                continue
            tag = f"{HANDLE}{number}:{list(schema.tensors).index(name)}"
            handle = "{" + ", ".join(f"'{tag}:{at}': {quoted(key)}" for at, key in enumerate(schema.key)) + "}"
            if schema.tensors[name].nullable:
                handle = f"CASE WHEN {quoted(size_column(name))} IS NOT NULL THEN {handle} END"
            items.append(f"{handle} AS {quoted(name)}")
        return ", ".join(items)


class Scope:
    """The tables and parameters that a user's SQL can name."""

    def __init__(self, engine: Engine, sql: str, params: Mapping[str, Any] | None, unnamed: str = "") -> None:
        """`sql` is all the user's text that will be run. Messages do not name the table `unnamed`."""
        if params is not None and not (isinstance(params, Mapping) and all(isinstance(n, str) for n in params)):
            raise PlanError(f"params is {brief(params)}. Give a dict, and write its names as $name in the SQL.")
        self.engine = engine
        self._columns: dict[str, Sequence[str]] = {}
        self._unnamed = unnamed
        self.params = {n: v.item() if isinstance(v, np.generic) else v for n, v in (params or {}).items()}
        self._hint = ""
        self._sql = sql.lower()
        self._added: dict[str, pa.Table] = {}
        if MACROS.search(sql):
            engine.run(script("query/macros"))

    def describe(self, name: str, columns: Sequence[str], tensors: Iterable[str] = ()) -> None:
        """Note what a table has, for messages. `tensors` are those that stand as handles."""
        if not isinstance(name, str) or not name or name.lower() in map(str.lower, self._columns):
            raise PlanError(f"{brief(name)} cannot name a table. Use names that differ in more than case.")
        if name.startswith("_"):
            raise PlanError(f"{brief(name)} cannot name a table. Names that start with _ are featcache's own.")
        self._columns[name] = columns
        if tensors:
            self._hint = TENSOR_HINT

    def describe_result(self, columns: Sequence[str]) -> None:
        """From now on, messages list these columns of the query's result, which is all that a rule can name."""
        self._columns = {self._unnamed: columns}

    def add(self, name: str, table: pa.Table) -> None:
        self.describe(name, table.column_names)
        if not table.num_columns:
            raise PlanError(f"The table {name!r} has no columns. Give it at least a header.")
        fields = [(field.name, _without_float16(field.type)) for field in table.schema]
        self.engine.connection.register(name, table.cast(pa.schema(fields)))
        self._added[name] = table

    def bound(self, sql: str) -> dict[str, Any]:
        """The parameters that `sql` uses, since DuckDB refuses any others."""
        found = self.engine.connection.extract_statements(sql)
        used = {name.lower() for statement in found for name in statement.named_parameters}
        return {name: value for name, value in self.params.items() if name.lower() in used}

    def reader(self, sql: str) -> pa.RecordBatchReader:
        return self.engine.reader(sql, self.bound(sql))

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        """Turn DuckDB's errors into a `PlanError` that also lists the available columns."""
        try:
            yield
        except (self.engine.errors.Error, OSError, pa.ArrowException) as error:
            if self.engine.is_exhaustion(error):
                raise
            message = "".join(c if c.isprintable() or c in "\n\t" else repr(c)[1:-1] for c in str(error))
            hint = self._hint if HANDLE in message or "STRUCT" in message.upper() else ""
            hint += "".join(self._text_for_numbers()) if "VARCHAR" in message else ""
            for pattern, replacement in INTERNAL:
                message = pattern.sub(replacement, message)
            raise PlanError(f"{message.rstrip()}{self._known(message)}{hint}", cause=message) from None

    def _known(self, message: str) -> str:
        """Lines that list the available columns, and suggest one for a name that DuckDB did not find."""
        lines = []
        if unknown := UNKNOWN.search(message):
            columns = [column for names in self._columns.values() for column in names]
            lines += [f"Did you mean {brief(name)}?" for name in get_close_matches(unknown[1], columns, n=1)]
        for name, names in self._columns.items():
            table = "" if name == self._unnamed else f" in {brief(name)}"
            lines.append(f"The columns available{table} are: {', '.join(map(brief, names))}.")
        return "".join(f"\n{line}" for line in lines)

    def _text_for_numbers(self) -> Iterator[str]:
        """For each text column that the SQL names and that looks like numbers, a line that says why it is text."""
        for name, table in self._added.items():
            for field, column in zip(table.schema, table.columns, strict=True):
                if not is_text(field.type) or field.name.lower() not in self._sql:
                    continue
                numeric = pc.match_substring_regex(column, NUMBER)
                place = f"\nColumn {brief(field.name)} of {brief(name)} is text because it"
                if column.null_count == len(column):
                    yield f"{place} has no values. CAST it."
                elif pc.any(numeric).as_py() and (row := pc.index(numeric, False).as_py()) >= 0:
                    yield f"{place} holds {brief(column[row].as_py())} at row {row:,}. Correct that, or use TRY_CAST."


def _without_float16(kind: pa.DataType) -> pa.DataType:
    """DuckDB reads float16 from Parquet, but not from Arrow."""
    if is_list(kind) and (inner := _without_float16(kind.value_type)) != kind.value_type:
        return pa.large_list(inner)
    return pa.float32() if kind == pa.float16() else kind
