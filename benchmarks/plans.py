"""Compiling a large plan against the bare query, and loading a large saved plan against a small one.

    python benchmarks/plans.py [--rows 10000000]

Each measurement runs in a process of its own, so that its peak memory is its own.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import featcache as fc

SQL = """SELECT p.clip, p.family, c.seconds, c.T FROM p JOIN c USING (clip) ORDER BY p.difficulty"""
MEMORY_LIMIT = "2GB"
SMALL_ROWS = 10_000


def prepare(root: Path, rows: int) -> None:
    """A cache of clips, and a table that presents each about 50 times."""
    rng, clips = np.random.default_rng(0), max(100, rows // 50)
    columns = {"clip": int, "seconds": float, "codes": fc.Tensor("int16", ["T", 4])}
    cache = fc.Cache(root / "cache", key="clip", columns=columns)
    with cache.writer() as writer:
        codes = np.zeros((clips, 8, 4), np.int16)
        writer.add_batch({"clip": rng.permutation(clips), "seconds": rng.random(clips), "codes": codes})
    cache.merge()
    table = {
        "clip": rng.integers(0, clips, rows),
        "family": rng.integers(0, 7, rows),
        "difficulty": rng.random(rows),
    }
    pq.write_table(pa.table(table), root / "presentations.parquet")


def bare(root: Path) -> None:
    with duckdb.connect(
        config={"threads": 1, "memory_limit": MEMORY_LIMIT, "temp_directory": str(root / "spill")}
    ) as db:
        db.execute("SET enable_progress_bar = false")
        db.read_parquet(fc.open(root / "cache").files).create_view("c")
        db.read_parquet(str(root / "presentations.parquet")).create_view("p")
        db.sql(SQL).write_parquet(str(root / "bare.parquet"))


def compiled(root: Path, name: str = "large", limit: str = "") -> None:
    """With the references resolved and checked, and saved."""
    tables = {"c": fc.open(root / "cache"), "p": root / "presentations.parquet"}
    fc.plan(SQL + limit, tables=tables, fetch={"codes": fc.Fetch("c", "codes")}).save(root / name)


def measured(function: Callable[..., None], *arguments: object) -> tuple[float, float, float]:
    """Seconds, CPU seconds, and the peak of resident memory in MB, which counts mapped scratch files."""
    start, cpu = time.perf_counter(), time.process_time()
    function(*arguments)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return time.perf_counter() - start, time.process_time() - cpu, peak / 1e6


def alone(function: Callable[..., None], *arguments: object) -> tuple[float, float, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measured, function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=10_000_000)
    rows = parser.parse_args().rows
    os.environ |= {"FEATCACHE_MEMORY_LIMIT": MEMORY_LIMIT, "FEATCACHE_PROGRESS": "0"}
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        alone(prepare, root, rows)
        theirs, ours = alone(bare, root), alone(compiled, root)
        print(f"{rows:,} presentations, one join and an ORDER BY, memory limit {MEMORY_LIMIT}")
        for name, (seconds, cpu, peak) in ("DuckDB to Parquet, one thread", theirs), ("fc.plan and save", ours):
            print(f"  {name:32}{seconds:7.2f} s {cpu:7.2f} s of CPU {peak:7,.0f} MB at peak")
        print(f"  ratio {ours[0] / theirs[0]:.2f}, of CPU {ours[1] / theirs[1]:.2f} (goal: at most 3)")

        alone(compiled, root, "small", f" LIMIT {SMALL_ROWS}")
        runs = [[measured(first_example, root / name) for name in ("small", "large")] for _ in range(15)]
        (small, small_cpu, _), (large, large_cpu, _) = np.median(runs, axis=0)
        print("Plan.load and the first example, median of 15")
        print(f"  {SMALL_ROWS:,} rows {small * 1e3:.1f} ms, {rows:,} rows {large * 1e3:.1f} ms")
        print(f"  ratio {large / small:.2f}, of CPU {large_cpu / small_cpu:.2f} (goal: about 1)")


def first_example(path: Path) -> None:
    fc.Plan.load(path)[0]


if __name__ == "__main__":
    main()
