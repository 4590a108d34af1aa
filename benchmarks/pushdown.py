"""How many bytes a filter and a span read, as the kernel counts them. Maps are off, so that it sees all."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from contenders import PREAD, contenders
from measure import Settings, bytes_in, counter
from workloads import workloads

import featcache as fc


def pushdown(settings: Settings) -> dict[str, float]:
    """The filter's bytes as a share of the data files, and spans' bytes over their own. Opening is included."""
    pooled, *_, episodes = workloads(settings.root, settings.size)
    for workload in (pooled, episodes):
        contenders(workload, [PREAD], with_peers=False)
    first, kept = pooled.rows // 3, max(1, pooled.rows // 100)

    def filtered() -> None:
        plan = fc.open(PREAD.folder(pooled)).plan(where=f"id >= {first} AND id < {first + kept}")
        if sum(len(batch["x"]) for batch in plan.batches(batch_size=pooled.batch)) != kept:
            raise AssertionError("The filter kept other rows than it should.")

    def looked_up() -> None:
        snapshot = fc.open(PREAD.folder(episodes))
        episodes.check(
            snapshot.get(key, columns=["x"], span=(0, episodes.window))["x"][None]
            for key in range(episodes.rows)
        )

    span_bytes = episodes.window * episodes.step_bytes
    return {
        "filter": _bytes_read(filtered) / bytes_in(PREAD.folder(pooled) / "data"),
        "get": _bytes_read(looked_up) / (episodes.rows * span_bytes),
        "windows": _bytes_read(lambda: episodes.check(PREAD.open(episodes)(0, 0, 1)))
        / (episodes.examples * span_bytes),
    }


def _bytes_read(function: Callable[[], Any]) -> int:
    # The first call also reads the modules that it imports.
    function()
    before = counter("io", "rchar")
    function()
    return counter("io", "rchar") - before
