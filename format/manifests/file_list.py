"""What manifests record about data files."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import fields
from functools import cached_property
from typing import Any

import pyarrow as pa

from featcache.format.manifests.documents import inner_path, parsing, typed
from featcache.format.manifests.lists import ListFile, read_list, write_list
from featcache.format.memory.rows import Ints, bounds_of, ints_of, one_array
from featcache.format.parquet.data_file import DataFile
from featcache.format.storage.store import Store

JSON_FIELDS = ("partition", "ranges")
COMMIT_FIELDS = ("commit", "kind", "writer")
FILE_LIST = pa.schema(
    [("path", pa.string()), ("size", pa.int64()), ("checksum", pa.string()), ("footer_checksum", pa.string())]
    + [("rows", pa.int64()), ("groups", pa.list_(pa.int64()))]
    + [(name, pa.string()) for name in (*JSON_FIELDS, *COMMIT_FIELDS)]
)


def file_from_json(document: Mapping[str, Any]) -> DataFile:
    groups = [typed(rows, int) for rows in typed(document["groups"], list)]
    if not groups or not all(groups) or sum(groups) != document["rows"]:
        raise ValueError(f"the row groups of {document['path']!r} do not add up to its rows")
    return DataFile(
        inner_path(document["path"], "data"),
        typed(document["size"], int),
        typed(document["checksum"], str),
        document.get("footer_checksum") and typed(document["footer_checksum"], str),
        sum(groups),
        groups,
        typed(document["partition"], dict),
        typed(document.get("ranges", {}), dict),
        *(document.get(name) for name in COMMIT_FIELDS),
    )


def file_to_json(file: DataFile) -> dict[str, Any]:
    """A file's entry in a commit."""
    return {field.name: getattr(file, field.name) for field in fields(file) if field.name not in COMMIT_FIELDS}


class FileList:
    """Data files in storage order. A row's address is the number of rows before it. Entries are parsed on demand."""

    def __init__(self, table: pa.Table) -> None:
        self.table = table.combine_chunks()
        self.starts: Ints = bounds_of(ints_of(table["rows"]))

    @staticmethod
    def of(files: Iterable[DataFile]) -> FileList:
        listed = list(files)
        columns = {name: [getattr(file, name) for file in listed] for name in FILE_LIST.names}
        columns |= {name: [json.dumps(value) for value in columns[name]] for name in JSON_FIELDS}
        return FileList(pa.table(columns, schema=FILE_LIST))

    @staticmethod
    def read(store: Store, file: ListFile | None) -> FileList:
        if file is None:
            return FileList.of([])
        table = read_list(store, file, FILE_LIST)
        with parsing(store, file.path):
            for path in table["path"].to_pylist():
                inner_path(path, "data")
            groups = one_array(table["groups"])
            files = FileList(table)
            sizes = ints_of(groups.flatten())
            if (sizes < 1).any() or (
                bounds_of(sizes)[bounds_of(ints_of(groups.value_lengths()))] != files.starts
            ).any():
                raise ValueError("its row groups do not add up to its rows")
        return files

    def write(self, store: Store) -> ListFile:
        return write_list(store, FILE_LIST, [self.table])

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, at: int) -> DataFile:
        return _parse({name: column[at].as_py() for name, column in self._columns.items()})

    @cached_property
    def _columns(self) -> dict[str, pa.Array]:
        return {name: one_array(self.table[name]) for name in self.table.column_names}

    def __iter__(self) -> Iterator[DataFile]:
        return map(_parse, self.table.to_pylist())

    def __add__(self, other: FileList) -> FileList:
        return FileList(pa.concat_tables([self.table, other.table]))

    @property
    def rows(self) -> int:
        return int(self.starts[-1])

    @property
    def size(self) -> int:
        """The bytes of all files."""
        return int(ints_of(self.table["size"]).sum())

    @property
    def row_bytes(self) -> int:
        """The mean number of stored bytes in a row."""
        return max(1, self.size // max(1, self.rows))

    @property
    def paths(self) -> list[str]:
        return list(self.table["path"].to_pylist())


def _parse(entry: dict[str, Any]) -> DataFile:
    return DataFile(**entry | {name: json.loads(entry[name]) for name in JSON_FIELDS})
