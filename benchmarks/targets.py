"""What featcache aims for, each as a ratio within one run, and what was measured."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

OF_MEMMAP = {"pooled": 0.4, "clips": 0.9, "patches": 0.8, "tokens": 0.5, "episodes": 0.8}
OF_BEST_PEER = {"pooled": 4, "clips": 1.7, "patches": 1}
OF_RAW_WRITE = {"pooled": 0.5, "clips": 0.7, "patches": 0.7}
FILE_SIZE = {"pooled": 1.03, "clips": 1.01, "patches": 1.01}
STEPS = {"merge": "merge", "build": "build with nothing to do", "verify": "deep verify"}
FIRST_BATCHES = {"first_none": "open and first batch", "first_full": "open and first shuffled batch"}


@dataclass(frozen=True)
class Target:
    what: str
    measured: float
    sign: str
    bound: float

    @property
    def met(self) -> bool:
        return (operator.ge if self.sign == "≥" else operator.le)(self.measured, self.bound)


def is_peer(name: str) -> bool:
    return not name.startswith(("featcache", "memmap"))


def scales(results: dict[str, Any]) -> dict[int, Any]:
    return {int(rows): steps for rows, steps in (results.get("scale", {}) | results.get("huge", {})).items()}


def targets(results: dict[str, Any]) -> Iterator[Target]:
    for name, found in results.get("warm", {}).items():
        ours = found["featcache"]["rate"]
        yield Target(f"Warm {name} / memmap", ours / found["memmap"]["rate"], "≥", OF_MEMMAP[name])
        yield from _against_peers(f"Warm {name}", found, OF_BEST_PEER.get(name, 1))
        many = found["featcache, 1,000 files"]["rate"]
        yield Target(f"Warm {name}, 1,000 files / 16 files", many / ours, "≥", 0.7)
    for name, found in results.get("cold", {}).items():
        blocks = found["featcache, blocks"]
        yield Target(f"Cold {name}, blocks / sequential read", blocks["rate"] / blocks["sequential"], "≥", 0.8)
        if name == "pooled":
            yield Target(f"Cold {name} / memmap", found["featcache"]["rate"] / found["memmap"]["rate"], "≥", 2)
        yield from _against_peers(f"Cold {name}", found, 1)
    for workers, by_workload in sorted(results.get("loaders", {}).items()):
        for name, found in by_workload.items():
            yield from _against_peers(f"Loader, {workers} workers, {name}", found, 1)
    for name, found in results.get("writing", {}).items():
        yield Target(f"Writing {name} / raw write", found["featcache"] / found["raw"], "≥", OF_RAW_WRITE[name])
        yield Target(f"Data files of {name} / tensor bytes", found["files"], "≤", FILE_SIZE[name])
    if found := results.get("pushdown"):
        yield Target("Bytes read by a 1% filter / all bytes", found["filter"], "≤", 0.03)
        yield Target("Bytes read by `get` of a span / its own", found["get"], "≤", 1.1)
        yield Target("Bytes read by a plan of spans / their own", found["windows"], "≤", 1.1)
    if found := results.get("row"):
        yield Target(
            f"Memory to write one row of {found['bytes'] / 1e9:.2g} GB / its size", found["write"], "≤", 1.5
        )
        yield Target("Memory to read a tenth of it / that span's size", found["span"], "≤", 2)
    yield from _growth(scales(results))


def _against_peers(what: str, found: dict[str, Any], bound: float) -> Iterator[Target]:
    if peers := [figures["rate"] for name, figures in found.items() if is_peer(name)]:
        yield Target(f"{what} / best peer", found["featcache"]["rate"] / max(peers), "≥", bound)


def _growth(by_rows: dict[int, Any]) -> Iterator[Target]:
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
