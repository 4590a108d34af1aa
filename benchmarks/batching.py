"""The wait for the first batch of a large cache under a budget or buckets, against a plain full shuffle.

    python benchmarks/batching.py [--rows 10000000] [--rounds 15] [--data FOLDER]

Each measurement opens the cache in a process of its own, so that its peak memory is its own.
"""

from __future__ import annotations

import argparse
import os
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from measure import in_fresh_process, made, peak_memory

import featcache as fc

LONGEST, CHUNK, LANGUAGES = 40, 500_000, np.array([f"language-{number}" for number in range(20)], object)
MOST_TIME, MOST_MEMORY = 3, 1.5
CASES: dict[str, dict[str, Any]] = {
    "plain": {"batch_size": 256},
    "budget": {"budget": ("T", 5000)},
    "bucket_by an axis": {"batch_size": 256, "bucket_by": "T"},
    "bucket_by text": {"batch_size": 256, "bucket_by": "language"},
    "budget, flat": {"budget": ("T", 5000), "flat": True},
}


def write(rows: int, folder: Path) -> None:
    rng = np.random.default_rng(0)
    cache = fc.Cache(folder, key="id", columns={"id": int, "language": str, "x": fc.Tensor("uint8", ["T"])})
    values = [np.full(length, length, np.uint8) for length in range(LONGEST + 1)]
    with cache.writer() as writer:
        for start in range(0, rows, CHUNK):
            keys = np.arange(start, min(start + CHUNK, rows))
            x = [values[length] for length in rng.integers(1, LONGEST + 1, len(keys)).tolist()]
            writer.add_batch({"id": keys, "language": rng.choice(LANGUAGES, len(keys)).tolist(), "x": x})
    cache.merge()


def first_batch(path: Path, options: dict[str, Any]) -> tuple[float, float]:
    """Seconds, and the peak of resident memory in MB, which counts mapped files."""
    opened = fc.open
    began = time.perf_counter()
    batch = next(iter(opened(path).plan().batches(shuffle="full", **options)))
    seconds = time.perf_counter() - began
    if batch["x"].sum() != (batch["x_shape"] ** 2).sum():
        raise AssertionError("The batch does not hold the stored values.")
    return seconds, peak_memory() / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--data", type=Path, help="keeps the cache for the next run")
    given = parser.parse_args()
    os.environ["FEATCACHE_PROGRESS"] = "0"
    with tempfile.TemporaryDirectory() as scratch:
        path = made(Path(given.data or scratch, f"batching-{given.rows}"), partial(write, given.rows))
        runs = [
            [in_fresh_process(first_batch, path, case) for case in CASES.values()] for _ in range(given.rounds)
        ]
    costs = np.median(runs, axis=0)
    print(f"Open and first shuffled batch of {given.rows:,} rows, median of {given.rounds}")
    print(f"Goal: at most {MOST_TIME} times the time and {MOST_MEMORY} times the memory of the plain shuffle")
    for name, (seconds, peak), (slower, larger) in zip(CASES, costs, costs / costs[0], strict=True):
        missed = "  missed" * bool(slower > MOST_TIME or larger > MOST_MEMORY)
        print(f"  {name:20}{seconds:6.2f} s {slower:5.2f} times {peak:7,.0f} MB {larger:5.2f} times{missed}")


if __name__ == "__main__":
    main()
