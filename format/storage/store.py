"""The small interface through which every byte of a cache is read and written."""

from __future__ import annotations

import io
import secrets
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from featcache.format.errors import StorageError

Bytes = bytes | bytearray | memoryview
Read = tuple[int, Sequence[memoryview]]
T = TypeVar("T")
R = TypeVar("R")
CREATE_ATTEMPTS = 3

_clock = threading.Lock()
_latest = 0


def new_id() -> str:
    """A unique name. Names sort by the time at which they were made, strictly so within a process."""
    global _latest
    with _clock:
        _latest = moment = max(_latest + 1, time.time_ns() // 1000)
    return f"{moment:016d}-{secrets.token_hex(8)}"


class UploadGone(StorageError):
    """A file was removed while it was being written, as gc with a short retention period does."""


@dataclass(frozen=True, slots=True)
class Entry:
    """A stored file. `modified` is in seconds since 1970, on the store's own clock."""

    path: str
    size: int
    modified: float


class Upload(ABC):
    """A file being written. It holds no descriptor or buffer between calls, so any number can be open."""

    @abstractmethod
    def write(self, parts: Sequence[Bytes]) -> None:
        """Append `parts`, which the caller may change once this returns."""

    def write_copy(self, path: str, offset: int, content: Bytes) -> None:
        """Append `content`, which the store's file `path` holds at `offset`.

        A file system may copy it without a write.
        """
        self.write([content])

    @abstractmethod
    def finish(self) -> None:
        """Make the file durable and visible under its name."""

    @abstractmethod
    def abort(self) -> None:
        """Drop what was written. Never raises."""


class Store(ABC):
    """A folder. Paths are relative to it and use `/`. A store pickles, and is safe to share between threads.

    Reading an absent file raises `FileNotFoundError`; any other failure raises `StorageError`.
    """

    url: str
    """Where the folder is: an absolute path or a URL, without credentials."""

    remote = False
    """Whether each request waits on a network, so that readers should ask for much at once, and early."""

    listable = True
    """Whether `names` and `entries` work. On a web server a file can only be asked for by its name."""

    @abstractmethod
    def read(self, path: str) -> bytes:
        """The whole file."""

    @abstractmethod
    def read_into(self, path: str, reads: Sequence[Read]) -> None:
        """Fill each read's buffers with consecutive bytes from its offset. `EOFError` if the file is short."""

    @abstractmethod
    def stat(self, path: str) -> Entry:
        """One file's size and time."""

    @abstractmethod
    def entries(self, folder: str) -> list[Entry]:
        """Every file at any depth under `folder`, in any order, unfinished temporary files included."""

    @abstractmethod
    def names(self, folder: str) -> list[str]:
        """The names of the files and folders directly in `folder`, in any order; none if it is absent."""

    @abstractmethod
    def create(self, path: str, content: bytes, *, durable: bool = True) -> bool:
        """Create `path` atomically unless it exists.

        The file may have been created even if this returns False or raises, so use `publish`.
        """

    @abstractmethod
    def put(self, path: str, content: bytes) -> None:
        """Create or replace an advisory file: atomic, not necessarily durable."""

    @abstractmethod
    def upload(self, path: str) -> Upload:
        """Begin a large file under a name that no one else will use."""

    @abstractmethod
    def delete(self, path: str) -> None:
        """Remove a file, if it exists."""

    @abstractmethod
    def clear(self, folder: str) -> None:
        """Remove an advisory folder and everything in it, as far as possible."""

    @abstractmethod
    def at(self, url: str) -> Store:
        """The store of another folder, with the same options."""

    def has(self, path: str) -> bool:
        """Whether a file exists. It works on every store, and lists the file's folder where it can."""
        folder, _, name = path.rpartition("/")
        # NFS remembers for a while that a name was absent, but not what a folder held.
        return name in self.names(folder)

    def sizes(self, folder: str, paths: Iterable[str]) -> dict[str, int]:
        """The size of each file under `folder`; where nothing can be listed, of those of `paths` that exist."""
        return {entry.path: entry.size for entry in self.entries(folder)}

    def folders(self, folder: str) -> list[str]:
        """The names directly in `folder` that may be folders."""
        return self.names(folder)

    def location(self, path: str) -> str:
        """The path or URL by which another engine opens `path`."""
        return f"{self.url}/{path}"

    def locations(self, paths: Sequence[str]) -> list[str]:
        """The `location` of each of many data files."""
        return [self.location(path) for path in paths]

    def free_bytes(self) -> int | None:
        """How much more can be stored, or None if there is no known limit."""
        return None

    def uncached(self) -> Store:
        """This folder without any local copies, for checks of what is really stored."""
        return self

    def forget(self, path: str, size: int) -> None:  # noqa: B027
        """Drop any local copy of a file of `size` bytes, so that the next read asks for what is really stored."""

    def mappable(self) -> bool:
        """Whether `location` gives local paths on which memory maps are fast."""
        return False

    def each(self, job: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        """`map`, for jobs that wait on this store. A store with latency runs a bounded number at once."""
        return map(job, items)

    def publish(self, path: str, content: bytes, *, durable: bool = True) -> bool:
        """Create `path` unless it exists. Return whether it now holds `content`, which must carry a nonce."""
        failure = None
        for _ in range(CREATE_ATTEMPTS):
            try:
                if self.create(path, content, durable=durable):
                    return True
            except StorageError as error:
                failure = error
            # A retried request can collide with its own first attempt, and a reply can be lost.
            try:
                found = self.read(path)
            except FileNotFoundError:
                continue
            if found == content and failure is not None and durable:
                self.settle(path)
            return found == content
        raise failure or StorageError(
            f"{self.location(path)} can be neither created nor read. Check the storage, then try again."
        )

    def check_publishing(self) -> None:  # noqa: B027
        """Raise `StorageError` if `create` would overwrite here. Called before a cache is created."""

    def make_folders(self, folders: Iterable[str]) -> None:  # noqa: B027
        """Create empty folders, where the storage has such a thing."""

    def settle(self, path: str) -> None:  # noqa: B027
        """Make durable a file that is visible although its creation reported an error."""

    def read_range(self, path: str, offset: int, size: int) -> bytearray:
        """`size` bytes at `offset`."""
        out = bytearray(size)
        self.read_into(path, [(offset, [memoryview(out)])])
        return out

    def read_ranges(self, path: str, ranges: Sequence[tuple[int, int]]) -> list[memoryview]:
        """The bytes of each (offset, size) range. The store provides the memory, which can save a copy."""
        views = [memoryview(bytearray(size)) for _, size in ranges]
        self.read_into(path, [(offset, [view]) for (offset, _), view in zip(ranges, views, strict=True)])
        return views


class StoredFile(io.RawIOBase):
    """A stored file of known size as a seekable file object, for pyarrow."""

    def __init__(self, store: Store, path: str, size: int) -> None:
        self._store = store
        self._path = path
        self._size = size
        self._at = 0
        self._held: list[tuple[int, memoryview]] = []

    def preload(self, ranges: Iterable[tuple[int, int]]) -> None:
        """Read these (offset, size) ranges now, joining neighbours, and serve later reads from them."""
        joined: list[list[int]] = []
        for offset, size in sorted(ranges):
            if not 0 <= offset <= offset + size <= self._size:
                raise EOFError("a column chunk lies outside the file")
            if joined and offset <= joined[-1][1]:
                joined[-1][1] = max(joined[-1][1], offset + size)
            else:
                joined.append([offset, offset + size])
        self._held = [(start, memoryview(bytearray(stop - start))) for start, stop in joined]
        self._store.read_into(self._path, [(start, [view]) for start, view in self._held])

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._at

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def read(self, size: int = -1) -> Any:
        # Clamping first keeps a damaged length from becoming a huge allocation.
        left = max(0, self._size - self._at)
        size = left if size < 0 else min(size, left)
        at = self._at
        self._at += size
        for start, view in self._held:
            if start <= at and at + size <= start + len(view):
                return view[at - start : at - start + size]
        return self._store.read_range(self._path, at, size) if size else b""
