"""Shuffled batches in one process, from the page cache and from the disk."""

from __future__ import annotations

import math
import time
from functools import partial
from statistics import median
from typing import Any

from contenders import BLOCKS, BLOCKS_PREAD, MANY_FILES, MEMMAP, MMAP, PREAD, WITH_KEY, Contender, contenders
from measure import Settings, capped, drop_pages, in_fresh_process, rate, read_through, timed
from workloads import Workload, workloads

WARM = [MMAP, MANY_FILES, WITH_KEY, PREAD]
COLD = [MMAP, PREAD, BLOCKS, BLOCKS_PREAD]
START = 0.05
"""The share of an epoch that counts as its start, when little of what is read is in memory yet."""


def warm(settings: Settings) -> dict[str, Any]:
    """Examples a second by workload and contender: in the first epoch, opening included, and in later ones."""
    return {workload.name: _warm(workload, settings) for workload in workloads(settings.root, settings.size)}


def _warm(workload: Workload, settings: Settings) -> dict[str, Any]:
    ours = [one for one in WARM if not (workload.window and one is WITH_KEY)]
    everyone = contenders(workload, ours, settings.peers)
    for folder in {contender.folder(workload) for contender in everyone}:
        # Read afresh, since the size of the cached pages depends on how they came there.
        drop_pages(folder)
        read_through(folder)
    readers, first, later = {}, {}, {contender.name: [] for contender in everyone}
    for contender in everyone:
        contender.load_modules()

        def start(contender: Contender = contender) -> Any:
            readers[contender.name] = contender.open(workload)
            return readers[contender.name](0, 0, 1)

        first[contender.name] = rate(start, math.inf if contender in ours else settings.seconds)
    # In turns, so that a slow spell of the machine falls on all alike.
    for epoch in range(1, settings.rounds + 1):
        for name, reader in readers.items():
            later[name].append(rate(partial(reader, epoch, 0, 1), settings.seconds))
    for contender in everyone:
        batches = readers[contender.name](0, 0, 1)
        if contender not in (MEMMAP, *ours):
            workload.check(capped(batches, settings.seconds))
        elif workload.check(batches) != workload.examples:
            raise AssertionError(f"{contender.name} left out examples of {workload.name}.")
    return {name: {"first": first[name], "rate": median(later[name]), "runs": later[name]} for name in readers}


def cold(settings: Settings) -> dict[str, Any]:
    """Examples a second, opening included, over an epoch and over its start. Each contender has a process."""
    results = {}
    for workload in workloads(settings.root, settings.size)[:3]:
        found = results[workload.name] = {}
        for contender in contenders(workload, COLD, settings.peers):
            rounds = settings.rounds if contender in (MEMMAP, *COLD) else 1
            runs = [in_fresh_process(_cold, contender, workload, settings.seconds) for _ in range(rounds)]
            found[contender.name] = {name: median(run[name] for run in runs) for name in runs[0]}
            found[contender.name]["runs"] = [run["rate"] for run in runs]
    return results


def _cold(contender: Contender, workload: Workload, seconds: float) -> dict[str, float]:
    contender.load_modules()
    folder, found = contender.folder(workload), {}
    if contender in COLD:
        drop_pages(folder / "data")
        found["sequential"] = workload.examples / timed(read_through, folder / "data")
    drop_pages(folder)
    examples, start = 0, START * workload.examples
    began = time.perf_counter()
    for batch in capped(contender.open(workload)(0, 0, 1), 2 * seconds):
        early, examples = examples < start, examples + len(batch)
        found["rate"] = examples / (time.perf_counter() - began)
        if early:
            found["start"] = found["rate"]
    workload.check([batch])
    return found
