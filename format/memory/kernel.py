"""The kernel moves tensors' bytes. It is compiled from kernel/*.c, or else is its twin in NumPy.

Both give the same bytes. The compiled one also works on threads of its own, without the GIL.
"""

from __future__ import annotations

import functools
import importlib
import os
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from featcache.format.errors import CacheError
from featcache.format.memory import numpy_kernel
from featcache.format.memory.limits import usable_cpus
from featcache.format.memory.rows import Buffer, Ints

INTERFACE = 8
"""Raised here and in kernel/module.c when what they say to each other changes. A checkout can hold an old build."""
MOST_THREADS = 8
"""More copy no faster, since memory is then the limit."""


def _load() -> tuple[Any, str]:
    """The compiled module, or None and why."""
    choice = os.environ.get("FEATCACHE_KERNEL") or "auto"
    if choice not in ("auto", "compiled", "numpy"):
        raise CacheError(f"FEATCACHE_KERNEL is {choice!r}. Set it to auto, compiled or numpy.")
    if choice == "numpy":
        return None, "FEATCACHE_KERNEL=numpy"
    if "t" in sys.abiflags and choice == "auto":
        return None, "a free-threaded Python cannot load the C extension"
    try:
        module = importlib.import_module("featcache.format.memory._kernel")
        if getattr(module, "INTERFACE", None) == INTERFACE:
            return module, ""
        why = "the C extension was built from older sources"
    except ImportError as error:
        why = "the C extension was not built" if isinstance(error, ModuleNotFoundError) else str(error)
    remedy = "featcache again where there is a C compiler"
    if choice == "compiled":
        raise CacheError(f"FEATCACHE_KERNEL is 'compiled', but {why}. Install {remedy}.")
    return None, f"{why}; for faster reads, install {remedy}"


compiled, _why_not = _load()


def active() -> Any:
    """The module that has `File` and `Copier`."""
    return compiled or numpy_kernel


@functools.cache
def threads() -> int:
    """How many threads copy in the background. The one that waits for them copies too, so it counts as well."""
    return max(1, min(MOST_THREADS, usable_cpus()) - 1)


os.register_at_fork(after_in_child=threads.cache_clear)


def intervals_of(bounds: Ints, values: Ints) -> Ints:
    """For each value, the index of the last of the ascending `bounds` that is not above it, or -1."""
    if compiled is None:
        return np.searchsorted(bounds, values, "right") - 1
    out = np.empty(len(values), np.int64)
    compiled.last_not_above(out, np.ascontiguousarray(bounds, np.int64), np.ascontiguousarray(values, np.int64))
    return out


def hashes(sources: Sequence[Any], which: Ints, offsets: Ints, sizes: Ints) -> Buffer:
    """A row of 16 bytes for each range of these buffers: its XXH3-128."""
    out = np.empty(16 * len(sizes), np.uint8)
    columns = (which, offsets, sizes, np.zeros(1))
    ranges = (np.ascontiguousarray(column, np.int64) for column in columns)
    copier = active().Copier(tuple(sources), *ranges, b"\0", False, False, False, 0, 0, threads())
    if failure := copier.hash(out).wait():
        raise OSError(failure[1], os.strerror(failure[1]))
    return out.reshape(-1, 16)


def kernel_in_use() -> str:
    """One line for people, such as "compiled (2 threads, io_uring)"."""
    if compiled is None:
        return f"NumPy ({_why_not})"
    rings = os.environ.get("FEATCACHE_IO") != "pread" and compiled.has_io_uring()
    return f"compiled ({threads() + 1} threads, {'io_uring' if rings else 'no io_uring'})"
