"""`plan.check`."""

from __future__ import annotations

import functools
import itertools
import json
import os
import platform
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

import numpy as np

from featcache.format.errors import PlanError, whole_number
from featcache.format.manifests.header import libraries
from featcache.format.storage.locations import Location, Options, open_store
from featcache.readers.batches.batches import batches_of, stream_of
from featcache.readers.check.compare import ReferenceCheck
from featcache.readers.plans.examples import PlanExamples

TIMED_STEPS = 1_000
TIMED_SECONDS = 2.0
EXAMPLES_AT_ONCE = 64


def check(
    plan: PlanExamples,
    examples: int,
    steps: int,
    workers: int,
    path: Location | None,
    storage: Options,
    options: Any,
) -> dict[str, Any]:
    report: dict[str, Any] = {
        "ok": False,
        "error": "The check did not finish.",
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "plan": {"fingerprint": plan.header.fingerprint, "examples": len(plan)},
    }
    # Written first, so that not even a kill leaves an earlier success in place.
    _write(report, path, storage)
    try:
        for name, value in (("examples", examples), ("steps", steps), ("num_workers", workers)):
            whole_number(value, name, 0, PlanError)
        _fill(report, plan, int(examples), int(steps), int(workers), options)
        report |= {"ok": True, "error": None}
    except Exception as error:
        report["error"] = f"{type(error).__name__}: {error}"
        raise
    finally:
        report["environment"] = _environment()
        _write(report, path, storage)
    return report


def _fill(
    report: dict[str, Any], plan: PlanExamples, examples: int, steps: int, workers: int, options: Any
) -> None:
    options = {"rank": 0, "world_size": 1} | ({} if options.get("budget") else {"batch_size": 32}) | options
    hooks = {name: hook for name in ("transform", "collate") if (hook := options.pop(name, None)) is not None}
    batches = batches_of(plan, **options)
    own = batches._stream.options
    comparison = ReferenceCheck(plan, own.packing)
    named = {name: getattr(hook, "__qualname__", type(hook).__name__) for name, hook in hooks.items()}
    used = {name: getattr(own, name) for name in options} | named | {"num_workers": workers}
    report["options"] = json.loads(json.dumps(used))
    report["epoch"] = {"steps": len(batches), "dropped": batches.dropped, "repeated": batches.repeated}

    drawn = np.random.default_rng(own.seed).choice(len(plan), min(examples, len(plan)), replace=False)
    indices = sorted({0, len(plan) - 1, *drawn.tolist()}) if len(plan) else []
    for at in range(0, len(indices), EXAMPLES_AT_ONCE):
        some = indices[at : at + EXAMPLES_AT_ONCE]
        comparison.example_by_example(some, plan.at(some))

    loader = _loader(plan, workers, options)
    for step, batch in _first_and_last(loader, steps):
        dealt = batches._order.deal(np.array([step]), own.rank, own.world_size)
        comparison.batch(step, dealt.indexes.tolist(), batch)
    report |= {"compared": dict(comparison.counts), "padding": comparison.padding()}

    if hooks:
        loader = _loader(plan, workers, options | hooks)
        # Take a batch from each worker, so that all have started before the clock does.
        list(itertools.islice(loader, workers))
    loader.set_epoch(1)
    timed, seconds = _timed(loader)
    batches.set_epoch(1)
    rows = len(batches._order.deal(np.arange(timed), own.rank, own.world_size).indexes) if timed else 0
    report["throughput"] = {"batches": timed, "seconds": seconds, "examples_per_second": rows / seconds}


def _loader(plan: PlanExamples, workers: int, options: Any) -> Any:
    if not workers:
        return batches_of(plan, **options)
    # Late, since only workers need torch.
    from featcache.readers.torch.dataset import StreamDataset
    from featcache.readers.torch.loader import Loader

    others = {name: value for name, value in options.items() if name not in ("rank", "world_size")}
    dataset = StreamDataset(functools.partial(stream_of, plan, others), options["rank"], options["world_size"])
    return Loader(dataset, num_workers=workers, multiprocessing_context="spawn", persistent_workers=True)


def _first_and_last(loader: Any, steps: int) -> Iterator[tuple[int, Any]]:
    """The first batches, and then the last, which is reached by restoring a position."""
    first = min(steps, len(loader))
    yield from zip(range(first), itertools.islice(loader, first), strict=True)
    if first < len(loader):
        loader.load_state_dict(loader.state_dict() | {"step": len(loader) - 1})
        yield from zip([len(loader) - 1], loader, strict=True)


def _timed(loader: Any) -> tuple[int, float]:
    start = time.perf_counter()
    steps = 0
    for _ in itertools.islice(loader, TIMED_STEPS):
        steps += 1
        if time.perf_counter() - start > TIMED_SECONDS:
            break
    return steps, max(time.perf_counter() - start, 1e-9)


def _environment() -> dict[str, Any]:
    return {"platform": platform.platform(), "cpus": os.cpu_count(), **libraries()}


def _write(report: dict[str, Any], path: Location | None, storage: Options) -> None:
    if path is not None:
        folder, name = os.path.split(os.fspath(path))
        open_store(folder or ".", storage).put(name, json.dumps(report, indent=2).encode() + b"\n")
