"""Other shapes of batch, from the page cache: flat against padded, and single steps against a memory map of them."""

from __future__ import annotations

from functools import partial
from statistics import median
from typing import Any

import numpy as np
from contenders import MEMMAP, MMAP, contenders
from measure import Settings, rate, read_through
from workloads import Workload, workloads

STEPS_BATCH = 4096


def packing(settings: Settings) -> dict[str, Any]:
    """Examples a second, by case and contender."""
    clips = workloads(settings.root, settings.size)[1]
    frames = Workload(
        "frames", max(4, round(2000 * settings.size)), "float16", 100, 300, (768,), 32, root=settings.root
    )
    for workload in clips, frames:
        for contender in contenders(workload, [MEMMAP, MMAP], with_peers=False):
            read_through(contender.folder(workload))
    plan, steps, raw = MMAP.plan(clips), MMAP.plan(frames).unnest("x"), frames.steps()
    for position in 0, len(raw) // 2, len(raw) - 1:
        if steps[position]["x"].tobytes() != raw[position].tobytes():
            raise AssertionError("unnest does not give the stored steps.")

    def mapped(epoch: int) -> Any:
        order = np.random.default_rng(epoch).permutation(len(raw))
        return (raw.take(order[at : at + STEPS_BATCH], axis=0) for at in range(0, len(raw), STEPS_BATCH))

    def streamed(batches: Any, epoch: int) -> Any:
        batches.set_epoch(epoch)
        return (batch["_position"] for batch in batches)

    readers = {
        ("clips", "padded"): partial(streamed, plan.batches(batch_size=clips.batch, shuffle="full")),
        ("clips", "flat"): partial(streamed, plan.batches(batch_size=clips.batch, shuffle="full", flat=True)),
        ("steps", "memmap"): mapped,
        ("steps", "unnest"): partial(streamed, steps.batches(batch_size=STEPS_BATCH, shuffle="full")),
    }
    runs = [
        {name: rate(partial(reader, epoch), settings.seconds) for name, reader in readers.items()}
        for epoch in range(settings.rounds + 1)
    ]
    results: dict[str, Any] = {"clips": {}, "steps": {}}
    for case, name in readers:
        results[case][name] = {"rate": median(run[case, name] for run in runs[1:])}
    return results
