"""featcache, and the reference: a raw file under `numpy.memmap`."""

from __future__ import annotations

import importlib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
from measure import made
from numpy.lib.stride_tricks import as_strided
from workloads import Workload, padded

import featcache as fc

Reader = Callable[[int, int, int], Iterator[np.ndarray]]
"""From an epoch, a worker's number and the number of workers to that worker's collated batches."""
FILES = 16


class Contender:
    name: str
    modules: tuple[str, ...] = ()

    @property
    def stored_as(self) -> str:
        return self.name

    def load_modules(self) -> None:
        """Before a clock starts."""
        for module in self.modules:
            importlib.import_module(module)

    def folder(self, workload: Workload) -> Path:
        return made(workload.folder / self.stored_as, lambda folder: self.write(workload, folder))

    def write(self, workload: Workload, folder: Path) -> None:
        raise NotImplementedError

    def open(self, workload: Workload) -> Reader:
        raise NotImplementedError


class Memmap(Contender):
    """One file with no header, index or checks. Examples of one size take a single NumPy call a batch."""

    name = "memmap"

    def write(self, workload: Workload, folder: Path) -> None:
        workload.generate(folder / "values")

    def open(self, workload: Workload) -> Reader:
        steps, (starts, lengths) = workload.steps(), workload.spans
        if workload.padded:
            return lambda *share: (padded(steps, starts[at], lengths[at]) for at in workload.shuffled(*share))
        if not workload.window:
            rows = workload.column(steps, 0, workload.rows)
            return lambda *share: (rows.take(at, axis=0) for at in workload.shuffled(*share))
        shape = (len(steps) - workload.window + 1, workload.window, *workload.step_shape)
        windows = as_strided(steps, shape, (steps.strides[0], *steps.strides))
        return lambda *share: (windows[starts[at]] for at in workload.shuffled(*share))


@dataclass(frozen=True)
class Featcache(Contender):
    name: str
    io: str = "mmap"
    files: int = FILES
    shuffle: str = "full"
    scalars: tuple[str, ...] = ()

    def load_modules(self) -> None:
        """featcache imports on first use, and so does pyarrow with pandas."""
        _ = fc.open, fc.Plan, pa.array([0])

    @property
    def stored_as(self) -> str:
        return f"featcache-{self.files}"

    def write(self, workload: Workload, folder: Path) -> None:
        cache, steps = new_cache(workload, folder), workload.steps()
        with cache.writer() as writer:
            for start, stop in workload.pieces(self.files):
                for at in range(start, stop, workload.batch):
                    writer.add_batch(columns_of(workload, steps, at, min(at + workload.batch, stop)))
                writer.commit()
        cache.merge()

    def plan(self, workload: Workload) -> fc.Plan:
        """A plan of windows is compiled once and saved, as for a real run."""
        os.environ["FEATCACHE_IO"] = self.io
        folder = self.folder(workload)
        if not workload.window:
            return fc.open(folder).plan(columns=[*self.scalars, "x"])
        saved = made(Path(f"{folder}-plan"), lambda path: windows_of(workload, fc.open(folder)).save(path))
        return fc.Plan.load(saved)

    def open(self, workload: Workload) -> Reader:
        batches = self.plan(workload).batches(batch_size=workload.batch, shuffle=self.shuffle)

        def read(epoch: int, worker: int, workers: int) -> Iterator[np.ndarray]:
            os.environ["FEATCACHE_IO"] = self.io
            batches.set_epoch(epoch)
            return (batch["x"] for batch in batches)

        return read


def new_cache(workload: Workload, folder: Path) -> fc.Cache:
    shape = ["T" if workload.ragged else workload.longest, *workload.step_shape]
    return fc.Cache(folder, key="id", columns={"id": int, "x": fc.Tensor(workload.dtype, shape)})


def columns_of(workload: Workload, steps: np.ndarray, start: int, stop: int) -> dict[str, object]:
    return {"id": np.arange(start, stop), "x": workload.column(steps, start, stop)}


def windows_of(workload: Workload, snapshot: fc.Snapshot) -> fc.Plan:
    return fc.plan(
        f"SELECT c.id, w.start, w.stop FROM c, windows(c.T, {workload.window}, {workload.hop}) w ORDER BY ALL",
        tables={"c": snapshot},
        fetch={"x": fc.Fetch("c", "x", span=("start", "stop"))},
    )


MEMMAP, MMAP, PREAD = Memmap(), Featcache("featcache"), Featcache("featcache, pread", io="pread")
MANY_FILES = Featcache("featcache, 1,000 files", files=1000)
WITH_KEY = Featcache("featcache, with the key", scalars=("id",))
BLOCKS = Featcache("featcache, blocks", shuffle="blocks")
BLOCKS_PREAD = Featcache("featcache, blocks, pread", io="pread", shuffle="blocks")


def contenders(workload: Workload, ours: list[Contender], with_peers: bool) -> list[Contender]:
    """With their data written. Peers store whole examples, so they sit out the workloads of windows."""
    found = [MEMMAP, *ours]
    if with_peers and not workload.window:
        from peers import PEERS

        found += PEERS
    for contender in found:
        contender.folder(workload)
        if isinstance(contender, Featcache):
            contender.plan(workload)
    return found
