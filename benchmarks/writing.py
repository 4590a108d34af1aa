"""`add_batch` with digests and finite checks, made durable, against a raw write and fsync of the same bytes."""

from __future__ import annotations

import itertools
import os
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from contenders import MEMMAP, columns_of, new_cache
from measure import Settings, bytes_in, emptied, timed
from workloads import Workload, workloads

import featcache as fc


def writing(settings: Settings) -> dict[str, Any]:
    """Bytes a second by workload, and the size of the data files and of the merged cache over the tensors'."""
    return {w.name: _writing(w, settings.rounds) for w in workloads(settings.root, settings.size)[:3]}


def _writing(workload: Workload, rounds: int) -> dict[str, Any]:
    MEMMAP.folder(workload)
    steps, edges = workload.steps().copy(), [*range(0, workload.rows, workload.batch), workload.rows]
    batches = [columns_of(workload, steps, *pair) for pair in itertools.pairwise(edges)]
    pieces = [steps[a:b] for a, b in itertools.pairwise(workload.bounds[edges].tolist())]
    raw, ours, sizes = [], [], {}
    for turn in range(rounds):
        with emptied(workload.folder / "written") as folder:
            raw.append(workload.bytes / timed(_write_raw, folder, pieces))
        with emptied(workload.folder / "written") as folder:
            cache = new_cache(workload, folder)
            ours.append(workload.bytes / timed(_write_cache, cache, batches))
            if not turn:
                read = cache.merge().plan(columns=["x"]).batches(batch_size=workload.batch)
                if workload.check(batch["x"] for batch in read) != workload.rows:
                    raise AssertionError(f"Rows of {workload.name} were lost.")
                sizes = {"files": bytes_in(folder / "data"), "cache": bytes_in(folder)}
    rates = {"raw": median(raw), "featcache": median(ours), "raw_runs": raw, "runs": ours}
    return rates | {name: size / workload.bytes for name, size in sizes.items()}


def _write_raw(folder: Path, pieces: list[np.ndarray]) -> None:
    folder.mkdir()
    with open(folder / "values", "wb") as file:
        for piece in pieces:
            file.write(piece)
        file.flush()
        os.fsync(file.fileno())


def _write_cache(cache: fc.Cache, batches: list[dict[str, Any]]) -> None:
    with cache.writer() as writer:
        for batch in batches:
            writer.add_batch(batch)
