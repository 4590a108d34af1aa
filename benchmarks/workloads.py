"""The data that every contender stores, and the check of the batches that it gives back."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

STAMP_BASE = 1 << 14
"""An example's first two values spell its number in this base. As float16 bits, such digits are finite."""


@dataclass(frozen=True)
class Workload:
    """Rows of `shortest` to `longest` steps. An example is a whole row, or `window` steps of one."""

    name: str
    rows: int
    dtype: str
    shortest: int
    longest: int
    step_shape: tuple[int, ...]
    batch: int
    window: int = 0
    hop: int = 0
    root: Path = Path()

    @property
    def folder(self) -> Path:
        return self.root / f"{self.name}-{self.rows}"

    @property
    def ragged(self) -> bool:
        return self.shortest != self.longest

    @property
    def padded(self) -> bool:
        return self.ragged and not self.window

    @cached_property
    def bounds(self) -> np.ndarray:
        """The step at which each row starts, and the end."""
        lengths = np.random.default_rng(0).integers(self.shortest, self.longest + 1, self.rows)
        return np.concatenate([[0], np.cumsum(lengths)])

    @cached_property
    def spans(self) -> tuple[np.ndarray, np.ndarray]:
        """Each example's first step and length."""
        if not self.window:
            return self.bounds[:-1], np.diff(self.bounds)
        rows = itertools.pairwise(self.bounds.tolist())
        starts = np.concatenate([np.arange(a, b - self.window + 1, self.hop) for a, b in rows])
        return starts, np.full(len(starts), self.window)

    @property
    def examples(self) -> int:
        return len(self.spans[0])

    @property
    def step_bytes(self) -> int:
        return 2 * int(np.prod(self.step_shape))

    @property
    def bytes(self) -> int:
        return int(self.bounds[-1]) * self.step_bytes

    def generate(self, path: Path) -> None:
        """Random bits, which nothing can compress, as one raw file."""
        values = np.random.default_rng(1).integers(0, 0x7C00, self.bytes // 2, np.uint16)
        firsts = self.spans[0] * (self.step_bytes // 2)
        values[firsts], values[firsts + 1] = np.divmod(np.arange(self.examples), STAMP_BASE)
        values.tofile(path)

    def steps(self) -> np.ndarray:
        """All rows end to end, mapped from the raw file."""
        raw = np.memmap(self.folder / "memmap" / "values", self.dtype, "r")
        return np.asarray(raw).reshape(-1, *self.step_shape)

    def pieces(self, count: int) -> Iterator[tuple[int, int]]:
        edges = np.linspace(0, self.rows, min(count, self.rows) + 1).astype(int)
        return itertools.pairwise(edges.tolist())

    def column(self, steps: np.ndarray, start: int, stop: int) -> np.ndarray | list[np.ndarray]:
        """Some rows as an encoder returns them: one array, or a list where their lengths vary."""
        edges = self.bounds[start : stop + 1]
        if self.ragged:
            return [steps[a:b] for a, b in itertools.pairwise(edges.tolist())]
        return steps[edges[0] : edges[-1]].reshape(stop - start, -1, *self.step_shape)

    def shuffled(self, epoch: int, worker: int, workers: int) -> Iterator[np.ndarray]:
        """The examples of one worker's batches, in a true shuffle."""
        order = np.random.default_rng(epoch).permutation(self.examples)
        return (order[at : at + self.batch] for at in range(0, len(order), self.batch)[worker::workers])

    def check(self, batches: Iterable[np.ndarray]) -> int:
        """Raise unless each example is bit for bit the stored one, padded with zeros, and comes once."""
        steps, (starts, lengths) = self.steps().view(np.uint16), self.spans
        seen = np.zeros(self.examples, int)
        for batch in map(np.asarray, batches):
            bits = batch.view(np.uint16)
            numbers = bits.reshape(len(bits), -1)[:, :2].astype(int) @ [STAMP_BASE, 1]
            np.add.at(seen, numbers, 1)
            expected = padded(steps, starts[numbers], lengths[numbers])
            if batch.dtype != self.dtype or len(batch) > self.batch or not np.array_equal(bits, expected):
                raise AssertionError(f"A batch of {self.name} does not hold the stored values.")
        if seen.max() != 1:
            raise AssertionError(f"An example of {self.name} came {seen.max()} times.")
        return int(seen.sum())


def padded(steps: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """One batch. Every byte of it is written once."""
    out = np.empty((len(starts), lengths.max(), *steps.shape[1:]), steps.dtype)
    for slot, start, length in zip(out, starts.tolist(), lengths.tolist(), strict=True):
        slot[:length] = steps[start : start + length]
        slot[length:] = 0
    return out


def workloads(root: Path, size: float) -> list[Workload]:
    """About 600 MB each at size 1."""

    def rows(full: int) -> int:
        return max(4, round(full * size))

    return [
        Workload("pooled", rows(400_000), "float16", 768, 768, (), 256, root=root),
        Workload("clips", rows(10_000), "float16", 50, 750, (64,), 32, root=root),
        Workload("patches", rows(3_000), "float16", 256, 256, (384,), 32, root=root),
        Workload("tokens", rows(100_000), "uint16", 1024, 5000, (), 64, window=1024, hop=1024, root=root),
        Workload("episodes", rows(1_000), "float16", 100, 300, (4, 384), 32, window=16, hop=16, root=root),
    ]
