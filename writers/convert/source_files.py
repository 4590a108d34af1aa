"""The files of a source that hold rows, and their batches with the columns that their paths give."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from featcache.format.errors import brief
from featcache.format.manifests.imported import SOURCE_FILE
from featcache.writers.convert.column_types import Where
from featcache.writers.importers import hdf5
from featcache.writers.importers.interface import (
    NAME,
    Format,
    ReadOptions,
    Request,
    SourceBatch,
    batched,
    decoding,
)
from featcache.writers.importers.megatron import MEGATRON
from featcache.writers.importers.npy import ARRAY, RAW, offsets_file
from featcache.writers.importers.parallel import COLUMNS
from featcache.writers.importers.table_files import ARROW, CSV, JSON_LINES, PARQUET
from featcache.writers.importers.tensor_files import DICT, TENSORS
from featcache.writers.importers.webdataset import WEBDATASET
from featcache.writers.tables.inputs import Input

FORMATS = {
    "webdataset": WEBDATASET,
    "hdf5": hdf5.GROUPS,
    "tensors": TENSORS,
    "array": ARRAY,
    "parquet": PARQUET,
    "arrow": ARROW,
    "megatron": MEGATRON,
    "jsonl": JSON_LINES,
    "csv": CSV,
    "dict": DICT,
    "columns": COLUMNS,
    "raw": RAW,
}


@dataclass(frozen=True, slots=True)
class SourceFiles:
    name: str
    """The name of its format."""
    files: list[Input]
    labels: list[dict[str, str | None]]
    """For each file, the columns that its path gives to all its rows."""
    left_out: list[str]
    options: ReadOptions
    notes: list[str]

    @property
    def format(self) -> Format:
        return FORMATS[self.name]

    @property
    def file_is_row(self) -> bool:
        return self.name == "tensors"

    def inputs(self, number: int) -> list[Input]:
        """All that is read for one of `files`."""
        file = self.files[number]
        offsets = self.options.offsets
        return [file, *self.format.companions(file), *([offsets_file(file, offsets)] if offsets else [])]

    def all_inputs(self) -> list[Input]:
        return [file for number in range(len(self.files)) for file in self.inputs(number)]

    def size(self, numbers: Iterable[int]) -> int:
        return sum(file.size for number in numbers for file in self.inputs(number))

    def part(self, numbers: Sequence[int]) -> SourceFiles:
        return replace(self, files=[self.files[n] for n in numbers], labels=[self.labels[n] for n in numbers])

    def naming_files(self) -> SourceFiles:
        """With a column that says which file each row is from."""
        pairs = zip(self.labels, self.files, strict=True)
        return replace(self, labels=[label | {SOURCE_FILE: file.name} for label, file in pairs])

    def batches(
        self, requests: Iterator[tuple[int, Request]]
    ) -> Iterator[tuple[list[int], SourceBatch, Where]]:
        """Batches with the numbers of their files: one, or one for each row where a file is a row."""
        if not self.file_is_row:
            for number, request in requests:
                for batch in self._read(number, request):
                    yield [number], batch, functools.partial(self._place, [number], batch)
            return
        read: list[int] = []

        def rows() -> Iterator[dict[str, Any]]:
            for number, request in requests:
                for one in self._read(number, request):
                    read.append(number)
                    yield {field: values[0] for field, values in one.fields.items()}

        for batch in batched(rows()):
            numbers = read[: batch.rows]
            del read[: batch.rows]
            yield numbers, replace(batch, start=0), functools.partial(self._place, numbers, batch)

    def _read(self, number: int, request: Request) -> Iterator[SourceBatch]:
        """A file's batches, with the columns that its path gives unless it has its own."""
        file = self.files[number]
        with decoding(file.location):
            for batch in self.format.read(file, request):
                for name, value in self.labels[number].items():
                    label = pa.repeat(pa.scalar(value, pa.string()), batch.rows)
                    own = batch.fields.setdefault(name, label)
                    if own is not label:
                        request.own_labels.add(name)
                    if own is not label and getattr(own, "type", None) == label.type and own != label:
                        request.notes.append(
                            f"{file.location} has its own column {brief(name)}, which is kept in place of the "
                            f"{brief(value)} that its path gives."
                        )
                yield batch

    def _place(self, numbers: list[int], batch: SourceBatch, row: int) -> str:
        if self.file_is_row:
            return self.files[numbers[row]].location
        named = self.name in ("webdataset", "hdf5", "dict")
        inside = f"sample {brief(batch.fields[NAME][row])}" if named else f"row {batch.start + row:,}"
        return f"{self.files[numbers[0]].location} ({inside})"
