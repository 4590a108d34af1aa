"""`notes/marks/`: the stamps that go with some marks, so that an item is read only when its mark is new.

A note is a checksum, a line of JSON with the marks of the code, and then 16 bytes of mark and of hash for each item.
Notes are advisory. Without them the items are read once more.
"""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from featcache.format.errors import StorageError
from featcache.format.memory.rows import Array, Buffer, ints_of
from featcache.format.storage.store import Store, new_id
from featcache.writers.intake.stamps import DIGITS, digits_of
from featcache.writers.sources.code_marks import code_marks
from featcache.writers.sources.marks import marks_of
from featcache.writers.sources.records import RecordDataset

FOLDER = "notes/marks"
MOST_DATASETS = 4
"""Notes are kept for this many different datasets, such as the splits that share a folder."""


class Memo:
    def __init__(self, store: Store, scheme: str, records: RecordDataset, marks: Buffer) -> None:
        self._store = store
        self._marks = marks
        self._code = [scheme, *(part.code for part in records.parts if part.code)]
        self._code_marks = code_marks(self._code)
        self.name = xxhash.xxh3_128_hexdigest(marks.data, xxhash.xxh3_64_intdigest(scheme.encode()))
        """A hash that changes when any mark does."""
        self._read: list[str] = []
        """The notes about these very marks that have been read."""
        self._recalled = np.zeros(len(marks), DIGITS)

    @staticmethod
    def of(store: Store, scheme: str, records: RecordDataset | None) -> Memo | None:
        marks = None if records is None else marks_of(records)
        return None if records is None or marks is None else Memo(store, scheme, records, marks)

    def recall(self) -> Array:
        """Each item's hash as `DIGITS`, or empty."""
        names = self._names()
        self._read = [name for name in names if self.name in name]
        digits = np.zeros(len(self._marks), DIGITS)
        for marks, hashes in self._notes([*self._read, *(name for name in names if self.name not in name)]):
            if np.array_equal(marks, self._marks):
                digits = digits_of(hashes).copy()
                break
            lacking = np.flatnonzero(digits == b"")
            places = ints_of(pc.index_in(_as_arrow(self._marks[lacking]), _as_arrow(marks)), -1)
            digits[lacking[places >= 0]] = digits_of(hashes[places[places >= 0]])
            if (places >= 0).all():
                break
        self._recalled = digits.copy()
        return digits

    def keep(self, digits: Array) -> None:
        """Note the hashes that are not empty. What changed in the code during the call is state, and is left out."""
        if len(self._read) == 1 and np.array_equal(digits, self._recalled):
            return
        now = code_marks(self._code)
        known = digits != b""
        code = {way: mark for way, mark in self._code_marks.items() if now.get(way) == mark}
        hashes = bytes.fromhex(digits[known].tobytes().decode())
        content = b"".join([json.dumps(code).encode(), b"\n", self._marks[known].tobytes(), hashes])
        with contextlib.suppress(StorageError):
            self._store.put(f"{FOLDER}/{new_id()}-{self.name}", xxhash.xxh3_128_digest(content) + content)
            names = self._names()
            newest = list(dict.fromkeys(name.rpartition("-")[2] for name in names))[:MOST_DATASETS]
            for name in names:
                if name in self._read or name.rpartition("-")[2] not in newest:
                    self._store.delete(f"{FOLDER}/{name}")

    def discard(self) -> None:
        """Delete all notes, since an item has turned out to differ although its mark did not."""
        self._read = []
        with contextlib.suppress(StorageError):
            self._store.clear(FOLDER)

    def _names(self) -> list[str]:
        """The names of the notes, the newest first."""
        names = self._store.names(FOLDER) if self._store.listable else []
        return sorted((name for name in names if not name.startswith(".")), reverse=True)

    def _notes(self, names: list[str]) -> Iterator[tuple[Buffer, Buffer]]:
        """The marks and hashes of those notes that are sound, and were made with the same code."""
        for name in names:
            with contextlib.suppress(AttributeError, FileNotFoundError, ValueError):
                note = self._store.read(f"{FOLDER}/{name}")
                end = note.index(b"\n", 16)
                sound = xxhash.xxh3_128_digest(memoryview(note)[16:]) == note[:16]
                if sound and json.loads(note[16:end]).items() <= self._code_marks.items():
                    marks, hashes = np.frombuffer(note, np.uint8, offset=end + 1).reshape(2, -1, 16)
                    yield marks, hashes


def _as_arrow(marks: Buffer) -> pa.Array:
    return pa.Array.from_buffers(pa.binary(16), len(marks), [None, pa.py_buffer(np.ascontiguousarray(marks))])
