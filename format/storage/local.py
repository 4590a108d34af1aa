"""Storage on a POSIX file system, local or shared."""

from __future__ import annotations

import contextlib
import copy
import errno
import functools
import os
import secrets
import shutil
import stat
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future

from featcache.format.errors import CacheError, CorruptError, StorageError
from featcache.format.storage.behind import in_background
from featcache.format.storage.scratch import SHORTAGES, Scratch
from featcache.format.storage.store import Bytes, Entry, Read, Store, Upload, UploadGone

MOST_BUFFERS = 1024
SYNC_BYTES = 32 << 20
"""A growing file is synced in the background each time it grows by this much, so that the last sync is short."""
LOCAL_FILE_SYSTEMS = {"btrfs", "ext2", "ext3", "ext4", "f2fs", "overlay", "ramfs", "tmpfs", "xfs", "zfs"}
ABSENT = (errno.ENOENT, errno.ENOTDIR)
NO_ROOM = "Free some space, then try again; what was committed is intact."
NO_RIGHT = "Check the folder's permissions; only reading works without write access."
REMEDIES = {errno.ENOSPC: NO_ROOM, errno.EDQUOT: NO_ROOM, errno.EFBIG: NO_ROOM}
REMEDIES |= {errno.EACCES: NO_RIGHT, errno.EROFS: NO_RIGHT} | SHORTAGES
REMEDIES |= {errno.ENOTDIR: "A part of this path is a file. Give the path of a folder."}


class LocalStore(Store):
    """Publishes with `link()`, which is atomic on local file systems and on NFS."""

    def __init__(self, folder: str, follow_links: bool = False) -> None:
        self.url = os.path.abspath(folder)
        self._follow_links = follow_links
        self._link_error: type[CacheError] = CorruptError
        self._inside: set[str] = set()
        self._durable: set[str] = set()

    def at(self, url: str) -> Store:
        return LocalStore(url, self._follow_links)

    def uncached(self) -> Store:
        # A refused link must not count as damage here, or a repair would drop the sound file behind it.
        checking = copy.copy(self)
        checking._link_error = StorageError
        return checking

    def location(self, path: str) -> str:
        full = f"{self.url}/{path}"
        if not self._follow_links and path not in self._inside:
            if not self._leads_inside(full):
                raise self._link_error(
                    f"{full} is a symbolic link that leads outside {self.url}. If you trust the folder, pass "
                    "follow_links=True (on the command line, --follow-links).",
                    path=full,
                    cause="it is a link that leads outside its folder",
                )
            if path.endswith(".parquet"):
                self._inside.add(path)
        return full

    def locations(self, paths: Sequence[str]) -> list[str]:
        """Each folder is checked for links once, so a file that is no link costs one system call."""
        folders: dict[str, bool] = {}
        for path in () if self._follow_links else set(paths) - self._inside:
            if (folder := path.rpartition("/")[0]) not in folders:
                folders[folder] = self._leads_inside(f"{self.url}/{folder}")
            if folders[folder] and not os.path.islink(f"{self.url}/{path}"):
                self._inside.add(path)
        return super().locations(paths)

    def _leads_inside(self, full: str) -> bool:
        return (os.path.realpath(full) + "/").startswith(self._real)

    @functools.cached_property
    def _real(self) -> str:
        return os.path.realpath(self.url).rstrip("/") + "/"

    def mappable(self) -> bool:
        choice = os.environ.get("FEATCACHE_IO") or "auto"
        if choice not in ("auto", "mmap", "pread"):
            raise CacheError(f"FEATCACHE_IO is {choice!r}. Set it to auto, mmap or pread.")
        return choice == "mmap" or (choice == "auto" and _file_system(self._real) in LOCAL_FILE_SYSTEMS)

    def free_bytes(self) -> int | None:
        with self._doing("measure", "") as full:
            usage = shutil.disk_usage(full)
        # Some mounts of network storage report a size of nothing.
        return usage.free if usage.total else None

    def read(self, path: str) -> bytes:
        with self._doing("read", path, absent=True) as full, open(full, "rb") as file:
            return file.read()

    def read_into(self, path: str, reads: Sequence[Read]) -> None:
        with self._doing("read", path, absent=True) as full, _opened(full, os.O_RDONLY) as descriptor:
            end = 0
            for offset, parts in reads:
                if len(parts) == 1 and os.preadv(descriptor, parts, offset) == len(parts[0]):
                    end = max(end, offset + len(parts[0]))
                else:
                    end = max(end, move_all(os.preadv, descriptor, parts, offset))
            confirm_reads(descriptor, end)

    def stat(self, path: str) -> Entry:
        with self._doing("read", path, absent=True) as full:
            found = os.stat(full)
        return Entry(path, found.st_size, found.st_mtime)

    def entries(self, folder: str) -> list[Entry]:
        return list(self._entries(folder, frozenset()))

    def _entries(self, folder: str, above: frozenset[str]) -> Iterator[Entry]:
        base = self.location(folder)
        # A link can lead back to a folder that is being listed.
        if (real := os.path.realpath(base)) in above:
            return
        for name in self.names(folder):
            path = f"{folder}/{name}"
            try:
                with self._explaining("read", path, absent=True):
                    status = os.lstat(f"{base}/{name}")
                    if stat.S_ISLNK(status.st_mode):
                        status = os.stat(self.location(path))
            except FileNotFoundError:
                continue
            if stat.S_ISDIR(status.st_mode):
                yield from self._entries(path, above | {real})
            else:
                yield Entry(path, status.st_size, status.st_mtime)

    def names(self, folder: str) -> list[str]:
        with contextlib.suppress(FileNotFoundError), self._doing("list", folder, absent=True) as full:
            return os.listdir(full)
        return []

    def folders(self, folder: str) -> list[str]:
        return [name for name in self.names(folder) if os.path.isdir(f"{self.location(folder)}/{name}")]

    def create(self, path: str, content: bytes, *, durable: bool = True) -> bool:
        with self._doing("create", path) as full, self._temporary(full, content, durable) as temporary:
            try:
                os.link(temporary, full)
            except FileExistsError:
                return False
            except OSError as error:
                if error.errno not in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS):
                    raise
                raise StorageError(
                    f"{self.url} is on a file system without hard links, so files cannot be published safely. "
                    "Build on another file system and copy the cache here, or give the bucket's own URL."
                ) from error
            if durable:
                self.sync_folder(os.path.dirname(full))
        return True

    def make_folders(self, folders: Iterable[str]) -> None:
        for folder in folders:
            with self._doing("create", folder) as full:
                os.makedirs(full, exist_ok=True)

    def settle(self, path: str) -> None:
        with self._doing("create", path) as full:
            self.sync_folder(os.path.dirname(full))

    def put(self, path: str, content: bytes) -> None:
        with self._doing("write", path) as full, self._temporary(full, content, False) as temporary:
            os.replace(temporary, full)

    def upload(self, path: str) -> Upload:
        return _LocalUpload(self, path)

    def delete(self, path: str) -> None:
        with self._doing("delete", path) as full, contextlib.suppress(FileNotFoundError):
            os.unlink(full)

    def clear(self, folder: str) -> None:
        shutil.rmtree(self.location(folder), ignore_errors=True)

    def sync_folder(self, folder: str) -> None:
        """Make a folder's entries durable, and the folder's own entry in each parent up to the store's."""
        _sync_folder(folder)
        while folder not in self._durable and len(folder) >= len(self.url) > 1:
            parent = os.path.dirname(folder)
            with contextlib.suppress(PermissionError):
                _sync_folder(parent)
            self._durable.add(folder)
            folder = parent

    @contextlib.contextmanager
    def _temporary(self, full: str, content: bytes, durable: bool) -> Iterator[str]:
        temporary = _temporary_name(full)
        os.makedirs(os.path.dirname(full), exist_ok=True)
        try:
            with _opened(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL) as descriptor:
                move_all(os.pwritev, descriptor, [content], 0)
                if durable:
                    os.fsync(descriptor)
            yield temporary
        finally:
            with contextlib.suppress(OSError):
                os.unlink(temporary)

    @contextlib.contextmanager
    def _doing(self, verb: str, path: str, *, absent: bool = False) -> Iterator[str]:
        with self._explaining(verb, path, absent=absent):
            yield self.location(path)

    @contextlib.contextmanager
    def _explaining(self, verb: str, path: str, *, absent: bool) -> Iterator[None]:
        """Turn an `OSError` into a `StorageError` with a remedy.

        With `absent`, a missing file stays `FileNotFoundError`.
        """
        try:
            yield
        except OSError as error:
            if absent and (error.errno in ABSENT or (error.errno == errno.ESTALE and self._is_gone(path))):
                self._check_links(path)
                raise FileNotFoundError(errno.ENOENT, "No such file", f"{self.url}/{path}") from None
            if verb == "write" and error.errno in (errno.ENOENT, errno.ESTALE):
                raise UploadGone(
                    f"{self.url}/{path} was removed while it was being written. Write its rows again, and give "
                    "gc a retention period longer than any writer takes between commits."
                ) from error
            remedy = REMEDIES.get(error.errno or 0, "Check the storage, then try again.")
            raise StorageError(f"Cannot {verb} {self.url}/{path}: {error.strerror}. {remedy}") from error

    def _is_gone(self, path: str) -> bool:
        """Whether a file is gone after a stale NFS handle.

        Another host's delete causes one, and so does a failing server.
        """
        try:
            os.lstat(f"{self.url}/{path}")
        except OSError as error:
            return error.errno in ABSENT
        # Advisory files are replaced all the time, and missing one does no harm.
        return path.startswith("work/")

    def _check_links(self, path: str) -> None:
        """Raise for a symbolic link whose target has not been fetched, so that it does not pass for a lost file."""
        while path:
            if os.path.islink(full := f"{self.url}/{path}") and not os.path.exists(full):
                raise StorageError(
                    f"{full} is a symbolic link to something that is not there. Fetch it (`dvc pull`, "
                    "`git annex get`) or mount its disk. If it is lost for good, delete the link."
                ) from None
            path = path.rpartition("/")[0]


class ScratchStore(LocalStore):
    """A temporary folder that lasts as long as the store does."""

    def __init__(self) -> None:
        self._scratch = Scratch()
        super().__init__(self._scratch.path)


class _LocalUpload(Upload):
    def __init__(self, store: LocalStore, path: str) -> None:
        self._store = store
        self._path = path
        self._size = 0
        self._temporary = _temporary_name(store.location(path))
        self._syncing: Future[object] = Future()
        self._syncing.set_result(None)
        self._synced = 0

    def write(self, parts: Sequence[Bytes]) -> None:
        with self._store._doing("write", self._path) as full:
            if not self._size:
                os.makedirs(os.path.dirname(full), exist_ok=True)
            # Only the first write creates, so that a file removed by gc cannot come back with a hole.
            with _opened(self._temporary, os.O_WRONLY | (0 if self._size else os.O_CREAT)) as descriptor:
                start = self._size
                self._size = move_all(os.pwritev, descriptor, parts, self._size)
                if hasattr(os, "posix_fadvise"):
                    # On dirty pages this starts write-back.
                    os.posix_fadvise(descriptor, start, self._size - start, os.POSIX_FADV_DONTNEED)
            if self._size >= self._synced + SYNC_BYTES and self._syncing.done():
                # The system reports a failed write to only one sync, so the last sync's error must be raised first.
                self._syncing.result()
                self._syncing = in_background(functools.partial(_sync, self._temporary))
                self._synced = self._size

    def write_copy(self, path: str, offset: int, content: Bytes) -> None:
        copied = 0
        # The bytes that the system does not copy are written below, which also reports any real error.
        with (
            contextlib.suppress(AttributeError, OSError),
            _opened(self._store.location(path), os.O_RDONLY) as source,
            _opened(self._temporary, os.O_WRONLY) as target,
        ):
            copied = os.copy_file_range(source, target, len(content), offset, self._size)
        self._size += copied
        if copied < len(content):
            self.write([memoryview(content)[copied:]])

    def finish(self) -> None:
        with self._store._doing("write", self._path) as full:
            self._syncing.result()
            _sync(self._temporary)
            os.rename(self._temporary, full)
            self._store.sync_folder(os.path.dirname(full))

    def abort(self) -> None:
        with contextlib.suppress(OSError):
            self._syncing.result()
        with contextlib.suppress(OSError):
            os.unlink(self._temporary)


def _temporary_name(full: str) -> str:
    return f"{os.path.dirname(full)}/.{secrets.token_hex(8)}.tmp"


@contextlib.contextmanager
def _opened(full: str, flags: int) -> Iterator[int]:
    descriptor = os.open(full, flags, 0o666)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _sync(full: str) -> None:
    with _opened(full, os.O_RDONLY) as descriptor:
        os.fsync(descriptor)


def _sync_folder(full: str) -> None:
    try:
        _sync(full)
    except OSError as error:
        # Some file systems cannot sync a folder, and offer nothing in its place.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise


def move_all(
    call: Callable[[int, list[memoryview], int], int], descriptor: int, parts: Sequence[Bytes], offset: int
) -> int:
    """Repeat `preadv` or `pwritev`, which may move less than asked. Return the offset after the last byte."""
    views = [memoryview(part) for part in parts if len(part)]
    done = 0
    while done < len(views):
        moved = call(descriptor, views[done : done + MOST_BUFFERS], offset)
        if not moved:
            raise EOFError(f"it ends before byte {offset + 1:,}")
        offset += moved
        while done < len(views) and moved >= len(views[done]):
            moved -= len(views[done])
            done += 1
        if moved:
            views[done] = views[done][moved:]
    return offset


def confirm_reads(descriptor: int, end: int) -> None:
    """Raise `EOFError` if the file ends before `end`.

    A read can give zeros for bytes that are cut off while it runs.
    """
    if os.fstat(descriptor).st_size < end:
        raise EOFError(f"it ends before byte {end:,}")


def _file_system(folder: str) -> str:
    """The type of the file system that holds `folder`, or "" where the system does not say."""
    try:
        with open("/proc/self/mounts", errors="replace") as file:
            mounts = [line.split() for line in file]
    except OSError:
        return ""
    kinds = {point.replace("\\040", " ").rstrip("/") + "/": kind for _, point, kind, *_ in mounts}
    return kinds.get(max((point for point in kinds if folder.startswith(point)), key=len, default=""), "")
