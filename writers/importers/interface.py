"""What every format's reader is given and gives back."""

from __future__ import annotations

import contextlib
import errno
import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, fields
from typing import Any

import pyarrow as pa
import zstandard

from featcache.format.errors import CorruptError, SchemaError, StorageError, brief
from featcache.format.memory.rows import Flags
from featcache.format.parquet.damage import SYSTEM_ERRORS
from featcache.writers.tables.casts import Types
from featcache.writers.tables.inputs import Input
from featcache.writers.tables.text_file import TextOptions

BATCH_BYTES = 16 << 20
BATCH_ROWS = 65_536
SAMPLE_ROWS = 1_024
NAME = "__key__"
"""The field that holds a row's name, in the formats whose rows have one."""
KEY = "key"
"""The column that holds the rows' names."""
INDEX = "index"
"""The column that numbers the rows."""
VALUE = "value"
"""The field of an array that has no name."""
ON_MISSING = ("error", "skip", "fill")
GO_ON = 'To import the rest, give on_missing="skip" (--on-missing skip).'

_DAMAGE = (
    *(EOFError, LookupError, OverflowError, RecursionError, ValueError, OSError),
    *(lzma.LZMAError, pa.ArrowException, tarfile.TarError, zipfile.BadZipFile, zlib.error, zstandard.ZstdError),
)


@dataclass(frozen=True, slots=True)
class SourceBatch:
    """Rows `start` to `start + rows` of one file.

    A field is an Arrow array, a NumPy array with one entry for each row, or a list of NumPy arrays or plain
    values, with None for a missing one.
    """

    start: int
    rows: int
    fields: dict[str, Any]


@dataclass(frozen=True, slots=True)
class Parallel:
    """One of several arrays that have an entry for each row."""

    rows: int
    row_bytes: float
    read: Callable[[str, int, int], dict[str, Any]]
    """From the array's name, a first row and a count, the fields of a batch."""
    written: Flags | None = None
    """The rows that hold data, unless all do."""


@dataclass(frozen=True, slots=True)
class ReadOptions:
    """What the user has said about the files, where they do not say it themselves."""

    text: TextOptions = field(default_factory=TextOptions)
    dtype: str | None = None
    shape: tuple[int, ...] | None = None
    offsets: Input | str | None = None
    """The file of offsets, or the suffix of one beside each file."""
    on_missing: str = "error"
    dropped: tuple[str, ...] = ()
    """The columns to leave out."""
    stored_types: Types = field(default_factory=dict)
    """The types that the cache has already, for files whose values have none of their own."""

    def given(self) -> dict[str, Any]:
        """Those that are set and that only some formats take, as JSON values."""
        named = {each.name: getattr(self.text, each.name) for each in fields(self.text) if each.name != "types"}
        named |= {"dtype": self.dtype, "shape": self.shape, "offsets": True if self.offsets else None}
        return {n: list(v) if isinstance(v, tuple) else v for n, v in named.items() if v is not None}

    def drops(self, name: str) -> bool:
        """Whether a column is left out, by itself or with the dict that holds it."""
        return any(name == dropped or name.startswith(f"{dropped}.") for dropped in self.dropped)


@dataclass(slots=True)
class Request:
    """What is asked of a reader, and what it has to say besides the rows."""

    key: tuple[str, ...]
    options: ReadOptions
    wanted: Flags | None = None
    """The rows of the file that must be read. None asks for all, but of tensors only the dtype and shape."""
    left_out: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    metadata: dict[str, Any] = field(default_factory=dict)
    own_labels: set[str] = field(default_factory=set)
    """The columns that a file had itself, although its path would have given them."""
    written: dict[str, Flags] = field(default_factory=dict)
    """By its location, which rows a file has, if it left some out. The others keep their numbers in the cache."""

    def names(self, *spellings: str) -> bool:
        """Whether a column with one of these names is in the key. As in SQL, case does not count."""
        return not {*map(str.lower, spellings)}.isdisjoint(map(str.lower, self.key))

    def skips(self, start: int, rows: int) -> bool:
        return self.wanted is not None and not self.wanted[start : start + rows].any()


@dataclass(frozen=True, slots=True)
class Format:
    suffixes: tuple[str, ...]
    read: Callable[[Input, Request], Iterator[SourceBatch]]
    """A file's rows in order, in batches of bounded size. It may leave out those that the request skips."""
    column_name: Callable[[str], str] = str
    """The name that a field should get, unless another would get it too."""
    companions: Callable[[Input], list[Input]] = lambda file: []
    """The other files that `read` opens."""
    options: tuple[str, ...] = ()
    """Which of the `ReadOptions` it takes."""


def rows_per_batch(row_bytes: float) -> int:
    return max(1, min(BATCH_ROWS, int(BATCH_BYTES / max(row_bytes, 1))))


def named_row(name: Any, fields: dict[str, Any], place: str) -> dict[str, Any]:
    if NAME in fields:
        raise SchemaError(f"{place} has an entry called {NAME!r}, which is reserved. Rename it.")
    return {NAME: name, **fields}


def batched(samples: Iterable[dict[str, Any]]) -> Iterator[SourceBatch]:
    """Batches of rows that come one by one."""
    start = 0
    held = list[dict[str, Any]]()
    size = 0

    def batch() -> SourceBatch:
        names = {name: None for row in held for name in row}
        return SourceBatch(start, len(held), {name: [row.get(name) for row in held] for name in names})

    for row in samples:
        held.append(row)
        size += weight(row)
        if size >= BATCH_BYTES or len(held) >= SAMPLE_ROWS:
            yield batch()
            start = start + len(held)
            held = []
            size = 0
    if held:
        yield batch()


def weight(value: Any) -> int:
    """About how many bytes a value takes in memory."""
    if isinstance(value, dict):
        return sum(map(weight, value.values()))
    if isinstance(value, list | tuple):
        return 32 * len(value) if value and isinstance(value[0], int | float) else sum(map(weight, value))
    return len(value) if isinstance(value, str | bytes) else getattr(value, "nbytes", 32)


@contextlib.contextmanager
def decoding(place: str) -> Iterator[None]:
    """Turn a decoder's complaint into a `CorruptError` that names `place`. The machine's troubles are no damage."""
    try:
        yield
    except MemoryError:
        raise
    except NotImplementedError as error:
        raise SchemaError(
            f"{place} uses something that its reader lacks ({brief(str(error), 300)}). Write it again without that."
        ) from None
    except _DAMAGE as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error) or type(error).__name__
        cause = cause if cause.isprintable() and len(cause) < 300 else brief(cause, 300)
        problem = f"{place} cannot be read: {cause.rstrip('.')}."
        facts = {"path": place, "cause": cause}
        if isinstance(error, OSError) and errno.errorcode.get(error.errno or 0) in SYSTEM_ERRORS:
            raise StorageError(
                f"{problem} Check the machine and its storage, then try again.", **facts
            ) from error
        raise CorruptError(
            f"{problem} Restore it, or move it out of the source. If it is in another format, give format=.",
            **facts,
        ) from error
