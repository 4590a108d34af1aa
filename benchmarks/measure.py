"""Clocks, fresh processes, the page cache and memory. The last two need Linux."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import multiprocessing
import os
import re
import resource
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

LIBC = ctypes.CDLL(None)


@dataclass(frozen=True)
class Settings:
    root: Path
    size: float
    """The share of the full number of rows."""
    peers: bool
    rounds: int
    seconds: float
    """A pass that takes longer is cut short, and judged by the examples that it gave."""


def capped(batches: Iterable[Any], seconds: float) -> Iterator[Any]:
    end = time.perf_counter() + seconds
    for batch in batches:
        yield batch
        if time.perf_counter() > end:
            return


def rate(start: Callable[[], Iterable[Any]], seconds: float) -> float:
    """Examples a second, from the call of `start` to the last batch."""
    began, examples = time.perf_counter(), 0
    for batch in start():
        examples += len(batch)
        if (elapsed := time.perf_counter() - began) > seconds:
            break
    return examples / elapsed


def timed(function: Callable[..., Any], *arguments: Any) -> float:
    began = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - began


def in_fresh_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def made(folder: Path, make: Callable[[Path], Any]) -> Path:
    """`folder`, filled by `make` unless an earlier run has finished doing so."""
    done = folder.with_name(folder.name + ".done")
    if not (done.exists() and folder.exists()):
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        make(folder)
        # Pages that are not yet on the disk could not be dropped.
        os.sync()
        done.touch()
    return folder


@contextlib.contextmanager
def emptied(folder: Path) -> Iterator[Path]:
    """A path where nothing is, before and after."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.parent.mkdir(parents=True, exist_ok=True)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        # Or the next measurement's first fsync would pay for this removal.
        descriptor = os.open(folder.parent, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


def files_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file())


def bytes_in(folder: Path) -> int:
    return sum(path.stat().st_size for path in files_in(folder))


def read_through(folder: Path) -> None:
    """A plain sequential read, which leaves the files in the page cache."""
    buffer = bytearray(1 << 20)
    for path in files_in(folder):
        with open(path, "rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def drop_pages(folder: Path) -> None:
    """Take these files out of the page cache. Linux keeps pages that are mapped, so our maps let go of them first."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        if f" {folder}/" in line:
            start, stop = (int(edge, 16) for edge in line.split()[0].split("-"))
            LIBC.madvise(ctypes.c_void_p(start), ctypes.c_size_t(stop - start), mmap.MADV_DONTNEED)
    for path in files_in(folder):
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@contextlib.contextmanager
def all_memory_but(size: int) -> Iterator[None]:
    """Hold all available memory but `size` bytes. The machine must have no swap, to which the rest could go."""
    found = dict(re.findall(r"(\w+): *(\d+)", Path("/proc/meminfo").read_text()))
    if int(found["SwapTotal"]):
        raise OSError("This benchmark needs a machine without swap.")
    flags = mmap.MAP_PRIVATE | mmap.MAP_POPULATE
    with mmap.mmap(-1, max(1, 1024 * int(found["MemAvailable"]) - size), flags):
        yield


def disk_bytes() -> int:
    """How much this process has had read from the disk."""
    return 512 * resource.getrusage(resource.RUSAGE_SELF).ru_inblock


def keep_freed_memory() -> None:
    """Or glibc would return each batch to the system, and those who allocate with NumPy would fault it in again."""
    trim_threshold, mmap_threshold = -1, -3
    LIBC.mallopt(trim_threshold, 256 << 20)
    LIBC.mallopt(mmap_threshold, 32 << 20)


def counter(file: str, name: str) -> int:
    """A number that the kernel keeps for this process."""
    return int(re.findall(rf"^{name}:\s*(\d+)", Path("/proc/self", file).read_text(), re.MULTILINE)[0])


def peak_memory() -> int:
    """Resident bytes, mapped files included."""
    return 1024 * counter("status", "VmHWM")
