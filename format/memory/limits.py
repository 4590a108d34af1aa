"""The CPUs and memory that this job may use, which in a container or under a scheduler are not the machine's."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

CGROUPS = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")
MEMORY_INFO = Path("/proc/meminfo")
LOCAL_RANKS = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_STEP_TASKS_PER_NODE")
"""How torchrun, Open MPI and Slurm say how many ranks run on this host."""


def usable_cpus() -> int:
    """This process's share of the job's CPUs, among the ranks on its host. At least 1."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # Ranks may each be bound to CPUs of their own, or all to the same. Only Slurm says how many they have in all.
    granted = os.environ.get("SLURM_CPUS_ON_NODE", "")
    shared = max(allowed, int(granted)) if granted.isdecimal() else allowed
    return max(1, min(allowed, int(min(shared, _cpu_quota()) // _local_ranks())))


def usable_memory() -> int:
    """The bytes that the page cache can have: within the job's limit, and beside what programs on this host hold."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    with contextlib.suppress(OSError):
        limits += [1024 * int(found) for found in re.findall(r"MemAvailable: *(\d+)", MEMORY_INFO.read_text())]
    for folder in _cgroups("memory"):
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            limits += _numbers(folder / name)
    return min(limits)


def _local_ranks() -> int:
    for name in LOCAL_RANKS:
        # Slurm writes 8(x2),4 for three hosts.
        counts = [part.partition("(")[0] for part in os.environ.get(name, "").split(",")]
        if all(count.isdecimal() for count in counts):
            return max(1, *map(int, counts))
    return 1


@functools.cache
def _cpu_quota() -> float:
    shares = [
        _numbers(folder / "cpu.max")
        or _numbers(folder / "cpu.cfs_quota_us") + _numbers(folder / "cpu.cfs_period_us")
        for folder in _cgroups("cpu")
    ]
    return min((share[0] / share[1] for share in shares if len(share) == 2), default=math.inf)


def _cgroups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and of all above it, in either version of cgroups."""
    with contextlib.suppress(OSError):
        for line in OWN_CGROUPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                own = Path(path.lstrip("/"))
                yield from (CGROUPS / controllers / folder for folder in (own, *own.parents))


def _numbers(path: Path) -> list[int]:
    """No limit is written as "max" or -1."""
    try:
        return [int(word) for word in path.read_text().split() if word.isdecimal()]
    except OSError:
        return []
