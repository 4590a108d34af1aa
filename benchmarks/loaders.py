"""Batches of torch tensors through a DataLoader, with no workers and with two persistent ones."""

from __future__ import annotations

import itertools
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from statistics import median
from typing import Any

import torch
from contenders import MEMMAP, MMAP, Contender, Featcache, contenders
from measure import Settings, capped, rate, read_through
from workloads import Workload, workloads

from featcache.torch import Dataset, Loader

WORKERS = (2, 0)
warnings.filterwarnings("ignore", "The given NumPy array is not writable|lance is not fork-safe")


def loaders(settings: Settings) -> dict[str, Any]:
    """Examples a second by number of workers, workload and contender."""
    pairs = [
        (w, contenders(w, [MEMMAP, MMAP], settings.peers)) for w in workloads(settings.root, settings.size)
    ]
    # Workers come first: some peers do not work in a fork of a process that has used them.
    return {
        str(workers): {
            workload.name: {one.name: _rate(one, workload, workers, settings) for one in everyone}
            for workload, everyone in pairs
        }
        for workers in WORKERS
    }


def busy(settings: Settings) -> dict[str, Any]:
    """The share of its time that a trainer waits, if its step holds the GIL and takes half the warm rate."""
    results = {}
    for workload in workloads(settings.root, settings.size):
        contenders(workload, [MMAP], with_peers=False)
        read_through(MMAP.folder(workload))
        batches = itertools.chain.from_iterable(iter(_epochs(MMAP, workload, 0), None))
        rate(lambda batches=batches: batches, settings.seconds)
        step = 2 * workload.batch / rate(lambda batches=batches: batches, settings.seconds)
        began, working = time.perf_counter(), 0.0
        for _ in capped(batches, 2 * settings.seconds):
            start = time.perf_counter()
            while (now := time.perf_counter()) < start + step:
                pass
            working += now - start
        results[workload.name] = {"step": step, "waiting": 1 - working / (time.perf_counter() - began)}
    return results


def _rate(contender: Contender, workload: Workload, workers: int, settings: Settings) -> dict[str, Any]:
    read_through(contender.folder(workload))
    epoch = _epochs(contender, workload, workers)
    workload.check(capped(epoch(), settings.seconds / 2))
    # A new pass waits for the batches that an unfinished one had asked for, so the passes run on unbroken.
    endless = itertools.chain.from_iterable(iter(epoch, None))
    rate(lambda: endless, settings.seconds / 4)
    runs = [rate(lambda: endless, settings.seconds / 2) for _ in range(3)]
    return {"rate": median(runs), "runs": runs}


def _epochs(contender: Contender, workload: Workload, workers: int) -> Callable[[], Iterable[torch.Tensor]]:
    options = {"num_workers": workers, "persistent_workers": bool(workers)}
    options |= {"multiprocessing_context": "fork"} if workers else {}
    if isinstance(contender, Featcache):
        ours = Loader(Dataset(contender.plan(workload), batch_size=workload.batch, shuffle="full"), **options)
        return lambda: (batch["x"] for batch in ours)
    theirs = torch.utils.data.DataLoader(_Batches(contender, workload), batch_size=None, **options)
    return lambda: iter(theirs)


class _Batches(torch.utils.data.IterableDataset):
    """Whole batches, so that torch collates nothing. Each worker opens the data for itself."""

    def __init__(self, contender: Contender, workload: Workload) -> None:
        self.contender, self.workload, self.reader, self.epoch = contender, workload, None, 0

    def __iter__(self) -> Iterator[torch.Tensor]:
        worker = torch.utils.data.get_worker_info()
        self.reader, self.epoch = self.reader or self.contender.open(self.workload), self.epoch + 1
        return map(
            torch.from_numpy, self.reader(self.epoch, *(worker.id, worker.num_workers) if worker else (0, 1))
        )
