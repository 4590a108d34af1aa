"""Time and memory as a cache grows, and for one very large row. Each step has a process of its own."""

from __future__ import annotations

import itertools
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from measure import Settings, counter, emptied, in_fresh_process, made, peak_memory, timed

import featcache as fc

COMMITS = 10_000
ROW_BYTES = 1_200_000_000
STEP_VALUES = 4096


def scale(settings: Settings) -> dict[str, Any]:
    """Seconds and peak bytes by rows and step."""
    return {str(rows): _steps(settings, rows) for rows in sizes(settings, 1, 10)}


def huge(settings: Settings) -> dict[str, Any]:
    return {str(rows): _steps(settings, rows) for rows in sizes(settings, 100)}


def sizes(settings: Settings, *millions: int) -> list[int]:
    return [round(count * 1_000_000 * settings.size) for count in millions]


def committed(settings: Settings, rows: int) -> Path:
    """A work list, and a cache that expects its keys and holds them in unmerged commits."""
    commits = max(2, round(COMMITS * settings.size))
    return made(settings.root / f"scale-{rows}", lambda folder: _commit(folder, rows, commits))


def _commit(folder: Path, rows: int, commits: int) -> None:
    columns = {"id": int, "x": fc.Tensor("uint16", [4])}
    cache = fc.Cache(folder / "cache", key="id", columns=columns)
    pieces = list(itertools.pairwise(np.linspace(0, rows, commits + 1).astype(int).tolist()))
    with pq.ParquetWriter(folder / "todo.parquet", pa.schema({"id": pa.int64()}), compression="zstd") as todo:
        for start in range(0, rows, 1 << 20):
            todo.write_table(pa.table({"id": np.arange(start, min(start + (1 << 20), rows))}))
    cache.expect(folder / "todo.parquet")
    with cache.writer() as writer:
        for start, stop in pieces:
            keys = np.arange(start, stop)
            writer.add_batch({"id": keys, "x": keys.view(np.uint16).reshape(-1, 4)})
            writer.commit()


def _steps(settings: Settings, rows: int) -> dict[str, Any]:
    folder = committed(settings, rows)
    with emptied(folder / "merged") as path:
        # A cache's files never change, so links make a copy that leaves the original unmerged.
        shutil.copytree(folder / "cache", path, copy_function=os.link)
        steps = {"merge": _merge, "build": _build, "verify": _verify}
        found = {name: in_fresh_process(_costs, step, path, rows) for name, step in steps.items()}
        return found | in_fresh_process(_first_batches, path, settings.rounds)


def _costs(step: Callable[[Path, int], bool], path: Path, rows: int) -> dict[str, float]:
    def run() -> None:
        if not step(path, rows):
            raise AssertionError(f"{step.__name__} of {path} gave a wrong result.")

    return {"seconds": timed(run), "bytes": peak_memory()}


def _merge(path: Path, rows: int) -> bool:
    return len(fc.Cache(path).merge()) == rows


def _build(path: Path, rows: int) -> bool:
    report = fc.Cache(path).build(path.with_name("todo.parquet"), lambda items: {})
    return (report.encoded, report.reused) == (0, rows)


def _verify(path: Path, rows: int) -> bool:
    found = fc.Cache(path).verify(deep=True)
    return found.ok and found.rows == rows


def _first_batches(path: Path, rounds: int) -> dict[str, Any]:
    def first(shuffle: str) -> None:
        batch = next(iter(fc.open(path).plan().batches(batch_size=256, shuffle=shuffle)))
        np.testing.assert_array_equal(batch["x"].view(np.int64)[:, 0], batch["id"])

    times = {shuffle: median(timed(first, shuffle) for _ in range(rounds)) for shuffle in ("none", "full")}
    return {f"first_{name}": {"seconds": seconds, "bytes": peak_memory()} for name, seconds in times.items()}


def row(settings: Settings) -> dict[str, float]:
    """The rise in peak memory to write one row and to read a tenth of it, over their sizes. The arrays count."""
    steps = max(10, round(ROW_BYTES * settings.size / STEP_VALUES / 2))
    with emptied(settings.root / "row") as path:
        written = in_fresh_process(_write_row, path, steps)
        return {
            "bytes": 2 * steps * STEP_VALUES,
            "write": written,
            "span": in_fresh_process(_span, path, steps),
        }


def _write_row(path: Path, steps: int) -> float:
    cache = fc.Cache(path, key="id", columns={"id": int, "x": fc.Tensor("float16", ["T", STEP_VALUES])})
    before = 1024 * counter("status", "VmRSS")
    value = np.empty((steps, STEP_VALUES), np.float16)
    value[:] = (np.arange(steps) % 1000).astype(np.float16)[:, None]
    with cache.writer() as writer:
        writer.add({"id": 0, "x": value})
    cache.merge()
    return (peak_memory() - before) / value.nbytes


def _span(path: Path, steps: int) -> float:
    snapshot, span = fc.open(path), (steps // 2, steps // 2 + steps // 10)
    before = 1024 * counter("status", "VmRSS")
    value = snapshot.get(0, span=span)["x"]
    np.testing.assert_array_equal(value[:, -1], np.arange(*span) % 1000)
    return (peak_memory() - before) / value.nbytes
