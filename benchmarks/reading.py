"""Shuffled batches in one process: from the page cache, from the disk, and from a slow file system."""

from __future__ import annotations

import contextlib
import math
import os
import time
from collections.abc import Iterator
from functools import partial
from statistics import median
from typing import Any
from unittest import mock

from contenders import (
    BLOCKS,
    BLOCKS_PREAD,
    MANY_FILES,
    MEMMAP,
    MMAP,
    NUMPY,
    PREAD,
    UNCHECKED,
    Contender,
    Featcache,
    Reader,
    contenders,
)
from limits import C_GATHER, C_PREAD, C_RING, C_THREADS, SEQUENTIAL, compiled
from measure import (
    Settings,
    all_memory_but,
    capped,
    disk_bytes,
    drop_pages,
    in_fresh_process,
    rate,
    read_through,
)
from workloads import Workload, workloads

MEMORY_SHARE = 0.25
LARGE_SIZE = 14
"""Times the usual workload, which makes 8 GiB."""
DELAY_MICROSECONDS = 2000


def warm(settings: Settings) -> dict[str, Any]:
    """Examples a second by workload and contender: in the first epoch, opening included, and in later ones."""
    return {workload.name: _warm(workload, settings) for workload in workloads(settings.root, settings.size)}


def _warm(workload: Workload, settings: Settings) -> dict[str, Any]:
    everyone = contenders(
        workload, [MEMMAP, C_GATHER, C_PREAD, MMAP, MANY_FILES, UNCHECKED, PREAD, NUMPY], settings.peers
    )
    for folder in {contender.folder(workload) for contender in everyone}:
        # Read afresh, since the size of the cached pages depends on how they came there.
        drop_pages(folder)
        read_through(folder)
    readers, first, later = {}, {}, {contender.name: [] for contender in everyone}
    for contender in everyone:

        def start(contender: Contender = contender) -> Any:
            readers[contender.name] = contender.open(workload)
            return readers[contender.name](0, 0, 1)

        # Again, since a virtual machine may have taken idle pages back meanwhile.
        read_through(contender.folder(workload))
        first[contender.name] = rate(start, math.inf if isinstance(contender, Featcache) else settings.seconds)
    # In turns, so that a slow spell of the machine falls on all alike.
    for epoch in range(1, settings.rounds + 1):
        for name, reader in readers.items():
            later[name].append(rate(partial(reader, epoch, 0, 1), settings.seconds))
    for contender in everyone:
        batches = readers[contender.name](0, 0, 1)
        if contender is not MMAP:
            contender.check(workload, capped(batches, settings.seconds / 2))
        elif workload.check(batches) != workload.examples:
            raise AssertionError(f"{contender.name} left out examples of {workload.name}.")
    return {name: {"first": first[name], "rate": median(later[name]), "runs": later[name]} for name in readers}


def checking(settings: Settings) -> dict[str, Any]:
    """Examples a second over a first epoch, opening included, checked and not: from memory and from the disk."""
    results: dict[str, Any] = {"memory": {}, "disk": {}}
    for workload in workloads(settings.root, settings.size):
        folder = contenders(workload, [MMAP], with_peers=False)[0].folder(workload)
        for place, prepare in (("disk", drop_pages), ("memory", read_through)):
            runs: dict[str, list[float]] = {MMAP.name: [], UNCHECKED.name: []}
            for contender in [MMAP, UNCHECKED] * settings.rounds:
                prepare(folder)
                start = partial(lambda one, of: one.open(of)(0, 0, 1), contender, workload)
                runs[contender.name].append(rate(start, math.inf))
            results[place][workload.name] = {name: {"rate": median(rates)} for name, rates in runs.items()}
    return results


def cold(settings: Settings) -> dict[str, Any]:
    """Examples a second over the first epoch of data that fits in memory but is not there yet, opening included."""

    def measured(contender: Contender, workload: Workload) -> float:
        drop_pages(contender.folder(workload))
        return rate(lambda: contender.open(workload)(0, 0, 1), 3 * settings.seconds)

    return _in_turns(settings, [SEQUENTIAL, MEMMAP, MMAP, BLOCKS], measured)


def beyond(settings: Settings) -> dict[str, Any]:
    """Examples a second when the page cache can hold a quarter of the data."""

    def measured(contender: Contender, workload: Workload) -> float:
        memory, folder = int(workload.bytes * MEMORY_SHARE), contender.folder(workload)
        # Only that figure is changed: featcache decides from it, as it would from a cgroup's limit.
        with mock.patch("featcache.readers.tensors.page_cache.usable_memory", return_value=memory):
            reader = contender.open(workload)
            contender.check(workload, capped(reader(0, 0, 1), settings.seconds / 2))
            drop_pages(folder)
            examples, full, began = 0, disk_bytes() + memory, time.perf_counter()
            for batch in capped(_epochs(reader), 3 * settings.seconds):
                examples += len(batch)
                if disk_bytes() >= full:
                    drop_pages(folder)
                    full = disk_bytes() + memory
            return examples / (time.perf_counter() - began)

    return _in_turns(settings, [SEQUENTIAL, C_RING, MEMMAP, MMAP, BLOCKS], measured)


def large(settings: Settings) -> dict[str, Any]:
    """Examples a second over 8 GB of pooled rows, while this process holds all memory but a quarter of that."""
    workload = workloads(settings.root, settings.size * LARGE_SIZE)[0]
    everyone = contenders(workload, [SEQUENTIAL, BLOCKS], with_peers=False)
    runs: dict[str, list[float]] = {contender.name: [] for contender in everyone}
    with all_memory_but(int(workload.bytes * MEMORY_SHARE)):
        for epoch in range(min(3, settings.rounds)):
            for contender in everyone:
                drop_pages(contender.folder(workload))
                start = partial(lambda one, number: one.open(workload)(number, 0, 1), contender, epoch)
                runs[contender.name].append(rate(start, math.inf))
    BLOCKS.check(workload, capped(BLOCKS.open(workload)(0, 0, 1), settings.seconds))
    return {workload.name: {name: {"rate": median(rates), "runs": rates} for name, rates in runs.items()}}


def slow(settings: Settings) -> dict[str, Any]:
    """Examples a second when every read waits 2 ms, as on a distant file system. Maps cannot be delayed so."""
    for workload in workloads(settings.root, settings.size)[:3]:
        contenders(workload, [MEMMAP, C_THREADS, PREAD], with_peers=False)
    library = compiled(settings.root, "delay", f"-DDELAY={DELAY_MICROSECONDS}")
    with mock.patch.dict(os.environ, LD_PRELOAD=str(library)):
        return in_fresh_process(_slow, settings)


def _slow(settings: Settings) -> dict[str, Any]:
    def measured(contender: Contender, workload: Workload) -> float:
        read_through(contender.folder(workload))
        with contextlib.closing(_epochs(contender.open(workload))) as batches:
            contender.check(workload, [next(batches)])
            rate(lambda: batches, settings.seconds)
            return rate(lambda: batches, 2 * settings.seconds)

    return _in_turns(settings, [C_THREADS, PREAD, BLOCKS_PREAD], measured, peers=False)


def _in_turns(
    settings: Settings, ours: list[Contender], measured: Any, *, peers: bool = True
) -> dict[str, Any]:
    """The workloads of whole rows. Peers are measured once, and the others in each of up to three rounds."""
    results = {}
    for workload in workloads(settings.root, settings.size)[:3]:
        runs: dict[str, list[float]] = {}
        for turn in range(min(3, settings.rounds)):
            for contender in contenders(workload, ours, peers and settings.peers and not turn):
                runs.setdefault(contender.name, []).append(measured(contender, workload))
        results[workload.name] = {name: {"rate": median(rates), "runs": rates} for name, rates in runs.items()}
    return results


def _epochs(reader: Reader) -> Iterator[Any]:
    for epoch in range(1, 1 << 30):
        yield from reader(epoch, 0, 1)
