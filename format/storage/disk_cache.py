"""Blocks of immutable remote files, kept on a local disk within a size limit for all processes of a node.

A block is written as `<name>.part`, made durable and renamed, so a block under its own name is whole after any crash.
The process that locks the part fetches the block, and the others wait. The file `ledger` counts bytes before they
are written, so a kill can only make the count too high, which the next eviction corrects.

A block's file holds its bytes in slices, each after a checksum, so a read checks little more than it uses.
A block that fails the check counts as absent, and is fetched again.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from featcache.format.errors import CacheError, brief
from featcache.format.storage.fork_safety import process
from featcache.format.warning import warn

BLOCK_BYTES = 2 << 20
SLICE_BYTES = 32 << 10
CHECKSUM_BYTES = 8
STORED_SLICE_BYTES = CHECKSUM_BYTES + SLICE_BYTES
DISK_UNIT = 4096
KEPT_SHARE = 0.9
WAIT_SECONDS = 20
POLL_SECONDS = 0.005
SETTINGS = {"disk_cache": "FEATCACHE_DISK_CACHE", "disk_cache_size": "FEATCACHE_DISK_CACHE_SIZE"}
UNITS = {"": 1} | {
    f"{letter}{infix}b": base**power
    for power, letter in enumerate("kmgt", 1)
    for infix, base in (("", 1000), ("i", 1024))
}


@dataclass(frozen=True, slots=True)
class DiskCache:
    folder: str
    limit: int

    def read_or_fetch(
        self, key: str, pieces: Sequence[tuple[int, memoryview]], fetch: Callable[[], memoryview]
    ) -> memoryview | None:
        """Fill `pieces` from the block named `key` and return None, or else return `fetch()` and keep it."""
        path = self._path(key)
        if _read(path, pieces):
            return None
        with contextlib.ExitStack() as stack:
            part = None
            with self._optional():
                part = stack.enter_context(self._turn(f"{path}.part"))
            if _read(path, pieces):
                return None
            block = fetch()
            if part is not None:
                with self._optional():
                    self._keep(part, _with_checksums(block, path), path)
            return block

    def forget(self, key: str) -> None:
        """Drop the block named `key`, if it is kept."""
        with self._optional():
            os.unlink(self._path(key))

    def _path(self, key: str) -> str:
        # Earlier releases may share the folder. They store bare bytes, under a name without the suffix.
        name = xxhash.xxh3_128_hexdigest(key.encode())
        return f"{self.folder}/{name[:2]}/{name}.checked"

    @contextlib.contextmanager
    def _optional(self) -> Iterator[None]:
        """A failure to write to the disk cache is only a warning."""
        try:
            yield
        except FileNotFoundError:
            pass  # Evicted, or the folder was emptied, in mid-write.
        except OSError as error:
            warn(
                f"Cannot add to the disk cache in {self.folder}: {error.strerror}. Reading goes on without it."
            )

    @contextlib.contextmanager
    def _turn(self, part: str) -> Iterator[int | None]:
        """Lock the part file and give its descriptor, or None if another process holds the lock for too long."""
        os.makedirs(self.folder, 0o700, exist_ok=True)
        if os.stat(self.folder).st_uid != os.getuid():
            raise PermissionError(0, "it belongs to another user")
        os.makedirs(os.path.dirname(part), exist_ok=True)
        deadline = time.monotonic() + WAIT_SECONDS
        while time.monotonic() < deadline:
            with open(os.open(part, os.O_RDWR | os.O_CREAT, 0o600), "rb", 0) as file:
                while not _locked(file.fileno()) and time.monotonic() < deadline:
                    time.sleep(POLL_SECONDS)
                if not _locked(file.fileno()):
                    break
                try:
                    if _is_named(file.fileno(), part):
                        yield file.fileno()
                        return
                finally:
                    if _is_named(file.fileno(), part):
                        Path(part).unlink(missing_ok=True)
                    # Closing the file would not release the lock if a child was forked meanwhile.
                    fcntl.flock(file, fcntl.LOCK_UN)
        yield None

    def _keep(self, part: int, block: bytes, path: str) -> None:
        with process().ledger, open(os.open(f"{self.folder}/ledger", os.O_RDWR | os.O_CREAT), "rb", 0) as file:
            # A forked child does not inherit a `lockf` lock. Threads share it, so they take `process().ledger` too.
            fcntl.lockf(file, fcntl.LOCK_EX)
            counted = file.read(8)
            used = int.from_bytes(counted) if len(counted) == 8 else self.limit
            if used + _on_disk(len(block)) > self.limit:
                used = self._evict(int(self.limit * KEPT_SHARE) - len(block))
            os.pwrite(file.fileno(), (used + _on_disk(len(block))).to_bytes(8), 0)
            # The part gets its full size while the ledger is locked, so that an eviction counts it.
            os.ftruncate(part, len(block))
        with open(part, "wb", closefd=False) as out:
            out.write(block)
        os.fsync(part)
        if _is_named(part, f"{path}.part"):
            os.rename(f"{path}.part", path)

    def _evict(self, target: int) -> int:
        """Remove the blocks that were read longest ago. Return the bytes that stay."""
        found: dict[int, tuple[float, int, str]] = {}
        # Twice, since a listing can miss a part that is being renamed.
        for _ in range(2):
            for path in Path(self.folder).glob("??/*"):
                with contextlib.suppress(FileNotFoundError):
                    status = path.stat()
                    found[status.st_ino] = status.st_mtime, _on_disk(status.st_size), str(path)
        used = sum(size for _, size, _ in found.values())
        for _, size, name in sorted(found.values()):
            if used > target and size:
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(name)
                    used -= size
        return used


def disk_cache_from(options: Mapping[str, Any]) -> tuple[DiskCache | None, dict[str, Any]]:
    """The disk cache that the options, or else the environment, ask for; and the other options."""
    folder, size = (options.get(name, os.environ.get(variable)) for name, variable in SETTINGS.items())
    others = {name: value for name, value in options.items() if name not in SETTINGS}
    if not folder:
        return None, others
    if not isinstance(folder, str | os.PathLike) or "://" in str(folder):
        raise CacheError("disk_cache (or FEATCACHE_DISK_CACHE) must be the path of a local folder.")
    match = re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]+)?) *([a-z]*)", str(size).strip().lower())
    limit = int(float(match[1]) * UNITS.get(match[2], 0)) if match else 0
    if limit < 2 * BLOCK_BYTES:
        raise CacheError(
            f"The disk cache needs a limit of at least {2 * BLOCK_BYTES >> 20}MiB, and has {brief(size)}. "
            "Set disk_cache_size (or FEATCACHE_DISK_CACHE_SIZE) to bytes, or to a size such as '200GB'."
        )
    # A subfolder is used since eviction deletes files, and one for each user since the bucket may be private.
    return DiskCache(f"{os.path.abspath(os.path.expanduser(folder))}/featcache-{os.getuid()}", limit), others


def _with_checksums(block: memoryview, path: str) -> bytes:
    parts: list[bytes | memoryview] = []
    for number, start in enumerate(range(0, len(block), SLICE_BYTES)):
        content = block[start : start + SLICE_BYTES]
        parts += [xxhash.xxh3_64_digest(content, _seed(path) + number), content]
    return b"".join(parts)


def _seed(path: str) -> int:
    """The checksums' seed, from the block's name, so that a sound slice of another block fails its check."""
    return int(path.rpartition("/")[2][:15], 16)


def _read(path: str, pieces: Sequence[tuple[int, memoryview]]) -> bool:
    """Whether the block is there, and has sound bytes for all `pieces`."""
    try:
        with open(path, "rb", 0) as file:
            if os.fstat(file.fileno()).st_uid != os.getuid():
                return False
            with contextlib.suppress(OSError):
                os.utime(file.fileno())
            _fill(file.fileno(), _seed(path), pieces)
    except (EOFError, OSError, ValueError):
        return False
    return True


def _fill(descriptor: int, seed: int, pieces: Sequence[tuple[int, memoryview]]) -> None:
    checked: dict[int, memoryview] = {}
    for offset, view in pieces:
        while len(view):
            number, within = divmod(offset, SLICE_BYTES)
            if number not in checked:
                checked = _slices(descriptor, seed, range(number, -(-(offset + len(view)) // SLICE_BYTES)))
            if not (content := checked[number][within : within + len(view)]):
                raise EOFError
            view[: len(content)] = content
            view = view[len(content) :]
            offset += len(content)


def _slices(descriptor: int, seed: int, numbers: range) -> dict[int, memoryview]:
    """Consecutive slices, with one read. Raises `ValueError` if one is damaged."""
    stored = memoryview(
        os.pread(descriptor, len(numbers) * STORED_SLICE_BYTES, numbers.start * STORED_SLICE_BYTES)
    )
    found = {}
    for number in numbers:
        checksum = stored[:CHECKSUM_BYTES]
        content = stored[CHECKSUM_BYTES:STORED_SLICE_BYTES]
        if xxhash.xxh3_64_digest(content, seed + number) != checksum:
            raise ValueError
        found[number] = content
        stored = stored[STORED_SLICE_BYTES:]
    return found


def _locked(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _is_named(descriptor: int, path: str) -> bool:
    """Whether `path` still names the open file."""
    try:
        return os.path.samestat(os.fstat(descriptor), os.stat(path))
    except FileNotFoundError:
        return False


def _on_disk(size: int) -> int:
    return -(-size // DISK_UNIT) * DISK_UNIT
