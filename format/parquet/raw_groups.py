"""A data file's row groups as bytes, for copying them into another file without decoding them."""

from __future__ import annotations

from collections.abc import Iterator

import xxhash

from featcache.format.parquet import thrift
from featcache.format.parquet.file_reader import FileReader
from featcache.format.parquet.footer import footer_size, parse_footer
from featcache.format.storage.store import Store

PIECE_BYTES = 16 << 20


class RawGroups:
    """Reads the file once from start to end, so that its checksum can vouch for what was copied."""

    def __init__(self, store: Store, reader: FileReader) -> None:
        self._store = store
        self.reader = reader
        file = reader.file
        with reader.as_corrupt_error():
            size = footer_size(bytes(store.read_range(file.path, file.size - 8, 8)), file.size)
            footer = bytes(store.read_range(file.path, file.size - 8 - size, size))
            self.footer: thrift.Struct = thrift.decode(footer)
            self.spans = [
                (min(chunk.start for chunk in chunks), max(chunk.start + chunk.size for chunk in chunks))
                for chunks in parse_footer(footer, file.size).chunks
            ]
            """Where each row group starts and stops."""
        self._hash = xxhash.xxh3_128()
        self._at = 0
        self._buffer = memoryview(bytearray(min(file.size, PIECE_BYTES)))

    def size(self, group: int) -> int:
        return self.spans[group][1] - self.spans[group][0]

    def pieces(self, group: int) -> Iterator[tuple[int, memoryview]]:
        """A group's bytes with their offsets, each piece valid until the next. Ask for the groups in order."""
        start, stop = self.spans[group]
        self._skip_to(start)
        self._at = start
        return self._read_to(stop)

    def is_sound(self) -> bool:
        """Read the rest of the file, and tell whether its checksum is the one recorded."""
        self._skip_to(self.reader.file.size)
        return self._hash.hexdigest() == self.reader.file.checksum

    def _skip_to(self, offset: int) -> None:
        for _ in self._read_to(offset):
            pass

    def _read_to(self, stop: int) -> Iterator[tuple[int, memoryview]]:
        while (offset := self._at) < stop:
            piece = self._buffer[: stop - offset]
            with self.reader.as_corrupt_error():
                self._store.read_into(self.reader.file.path, [(offset, [piece])])
            self._hash.update(piece)
            self._at += len(piece)
            yield offset, piece
