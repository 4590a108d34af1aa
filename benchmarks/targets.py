"""What featcache aims for, each as a ratio within one run, and what was measured."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

OF_RAW_WRITE = {"pooled": 0.8, "clips": 0.7, "patches": 0.7}
FILE_SIZE = {"pooled": 1.03, "clips": 1.01, "patches": 1.01}
STEPS = {"merge": "merge", "build": "build with nothing to do", "verify": "deep verify"}
PATHS = {
    "pooled 8": ("`Examples` and `collate`, pooled, batches of 8", 1),
    "pooled 256": ("`Examples` and `collate`, pooled, batches of 256", 3),
    "clips 32": ("`Examples` and `collate`, clips, batches of 32", 2),
    "one": ("`Examples[i]`, pooled", 0.5),
    "get": ("`Snapshot.get`, pooled", 0.5),
    "crop": ("A `Loader` whose `transform` crops clips", 1),
    "trainer": ("`Trainer` with a linear head, batches of 32", 1),
    "cached": ("`fc.cached` with a linear encoder", 0.8),
    "process": ("New processes, up to a first batch", 0.35),
}
"""What each path is called, and its least ratio to what is written by hand."""
FIRST_BATCHES = {"first_none": "open and first batch", "first_full": "open and first shuffled batch"}


@dataclass(frozen=True)
class Target:
    what: str
    measured: float
    sign: str
    bound: float
    workload: str = ""

    @property
    def met(self) -> bool:
        return (operator.ge if self.sign == "≥" else operator.le)(self.measured, self.bound)


def is_peer(name: str) -> bool:
    return not name.startswith(("featcache", "memmap", "C ", "sequential"))


def scales(results: dict[str, Any]) -> dict[int, Any]:
    return {int(rows): steps for rows, steps in (results.get("scale", {}) | results.get("huge", {})).items()}


def targets(results: dict[str, Any]) -> Iterator[Target]:
    warm, beyond, loaders = results.get("warm", {}), results.get("beyond", {}), results.get("loaders", {})
    yield from _ratios("Warm, full shuffle / memmap", warm, "featcache", "memmap", 1.3)
    yield from _ratios("Warm, full shuffle / C gather", warm, "featcache", "C gather, 2 threads", 0.75)
    yield from _ratios("Warm, `Loader` / memmap", loaders, "featcache", "memmap", 1)
    yield from _ratios("`pread` / C pread", warm, "featcache, pread", "C pread", 0.8)
    for place, bound in (("memory", 0.6), ("disk", 0.9)):
        first = results.get("checking", {}).get(place, {})
        what = f"First epoch from {place}, checked / unchecked"
        yield from _ratios(what, first, "featcache", "featcache, unchecked", bound)
    yield from _ratios("Beyond memory, `full` / C io_uring", beyond, "featcache", "C io_uring", 0.85)
    yield from _ratios(
        "Beyond memory, `blocks` / sequential read", beyond, "featcache, blocks", "sequential read", 0.85
    )
    what = "8 GB with 2 GB free, `blocks` / sequential read"
    yield from _ratios(what, results.get("large", {}), "featcache, blocks", "sequential read", 0.8)
    yield from _ratios(
        "2 ms a read / threaded C", results.get("slow", {}), "featcache, pread", "C pread, 64 threads", 0.7
    )
    for name, found in results.get("busy", {}).items():
        yield Target("Share of time waiting, beside a step of 2 ms", found["waiting"], "≤", 0.02, name)
    yield from _ratios("Warm, 1,000 files / 16 files", warm, "featcache, 1,000 files", "featcache", 0.7)
    for name, found in warm.items():
        many = found["featcache, 1,000 files"]
        yield Target("1,000 files, first epoch / later ones", many["first"] / many["rate"], "≥", 0.5, name)
    if found := results.get("packing"):
        clips, steps = found["clips"], found["steps"]
        yield Target("`flat` / padded", clips["flat"]["rate"] / clips["padded"]["rate"], "≥", 1, "clips")
        yield Target(
            "`unnest` / memmap of the steps", steps["unnest"]["rate"] / steps["memmap"]["rate"], "≥", 0.8
        )
    for name, found in results.get("writing", {}).items():
        yield Target(
            "Writing / raw write and fsync", found["featcache"] / found["raw"], "≥", OF_RAW_WRITE[name], name
        )
        yield Target("Data files / tensor bytes", found["files"], "≤", FILE_SIZE[name], name)
    if found := results.get("pushdown"):
        yield Target("Bytes read by a 1% filter / all bytes", found["filter"], "≤", 0.03)
        yield Target("Bytes read by `get` of a span / its own", found["get"], "≤", 1.1)
        yield Target("Bytes read by a plan of spans / their own", found["windows"], "≤", 1.1)
    if found := results.get("row"):
        yield Target(
            f"Memory to write one row of {found['bytes'] / 1e9:.2g} GB / its size", found["write"], "≤", 1.5
        )
        yield Target("Memory to read a tenth of it / that span's size", found["span"], "≤", 2)


def peer_targets(results: dict[str, Any]) -> Iterator[Target]:
    against = {"Warm": "warm", "Cold": "cold", "Beyond memory": "beyond"}
    for what, section in against.items():
        for name, found in results.get(section, {}).items():
            if peers := [figures["rate"] for peer, figures in found.items() if is_peer(peer)]:
                yield Target(
                    f"{what}, full shuffle / best peer", found["featcache"]["rate"] / max(peers), "≥", 1, name
                )


def _ratios(what: str, by_workload: dict[str, Any], ours: str, theirs: str, bound: float) -> Iterator[Target]:
    for name, found in by_workload.items():
        if theirs in found:
            yield Target(what, found[ours]["rate"] / found[theirs]["rate"], "≥", bound, name)


def growth_targets(results: dict[str, Any]) -> Iterator[Target]:
    by_rows = scales(results)
    for few, many in itertools.pairwise(by_rows):
        n_log_n = round(many * math.log(many) / (few * math.log(few)), 1)
        for step, what in (STEPS | FIRST_BATCHES).items():
            growth = by_rows[many][step]["seconds"] / by_rows[few][step]["seconds"]
            label = f"Time of {what}, {many / 1e6:g} / {few / 1e6:g} million rows"
            yield Target(label, growth, "≤", n_log_n if step in STEPS else 2)
    for step, what in STEPS.items() if by_rows else ():
        yield Target(
            f"Peak GB of {what}", max(steps[step]["bytes"] for steps in by_rows.values()) / 1e9, "≤", 2
        )
