"""Selecting, unnesting and wide plans: what sampling anew in each epoch costs.

python benchmarks/sampling.py [--size 1]
"""

from __future__ import annotations

import argparse
import itertools
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from statistics import median

import numpy as np
from measure import counter, in_fresh_process, keep_freed_memory, timed

import featcache as fc

WIDTH, BATCH, ROUNDS = 768, 4096, 5


def stored(path: Path, rows: int, columns: dict[str, fc.Tensor], values: Callable[[int], np.ndarray]) -> None:
    cache = fc.Cache(path, key="id", columns={"id": int, **columns})
    with cache.writer() as writer:
        for key in range(rows):
            writer.add({"id": key} | dict.fromkeys(columns, values(key)))
    cache.merge()


def select(root: Path, size: float) -> str:
    rows = int(1_000_000 * size)
    cache = fc.Cache(root / "select", key="id", columns={"id": int, "x": fc.Tensor("float32", [4])})
    with cache.writer() as writer:
        writer.add_batch({"id": np.arange(rows), "x": np.zeros((rows, 4), np.float32)})
    cache.merge()
    snapshot, positions = fc.open(cache.path), np.random.default_rng(0).integers(0, rows, rows)
    plans = {
        "a shuffled snapshot": snapshot.plan(order_by="hash(id)"),
        "a query": fc.plan("SELECT id, x FROM c", tables={"c": snapshot}),
    }
    seconds = {name: median(timed(plan.select, positions) for _ in range(3)) for name, plan in plans.items()}
    found = ", ".join(f"{value:.2f} s from {name}" for name, value in seconds.items())
    return f"select of {rows:,} random positions: {found} (goal: well under 1 s)"


def many_steps(root: Path, size: float) -> str:
    """Each stored row is shown many times, so that a billion steps need no more than 10 MB of disk."""
    rows, shown = int(100_000 * size), fc.open(root / "steps").plan()
    plan = shown.select(np.arange(rows) % len(shown))
    before, found = counter("status", "VmHWM"), []

    def start() -> None:
        found.append(steps := plan.unnest("x"))
        batch = steps.batches(batch_size=BATCH, shuffle="full")[0]
        if (batch["x"] != (batch["id"] + batch["_index"]) % 251).any():
            raise AssertionError("A step has another value than was stored.")

    seconds = timed(start)
    return (
        f"unnest of {rows:,} rows into {len(found[0]):,} steps, and the first shuffled batch: {seconds:.2f} s, "
        f"and {(counter('status', 'VmHWM') - before) / 1e3:,.0f} MB more at peak"
    )


def shuffled_steps(root: Path, size: float) -> str:
    keep_freed_memory()
    rng = np.random.default_rng(0)
    bounds = np.cumsum([0, *rng.integers(100, 900, int(1000 * size))])
    raw = np.memmap(root / "raw", np.float16, "w+", shape=(bounds[-1], WIDTH))
    raw[:] = (np.arange(len(raw)) % 2048).astype(np.float16)[:, None]
    columns = {"x": fc.Tensor("float16", ["T", WIDTH])}
    stored(
        root / "frames", len(bounds) - 1, columns, lambda key: np.asarray(raw[bounds[key] : bounds[key + 1]])
    )
    raw.flush()
    steps = fc.open(root / "frames").plan(columns="x", order_by="id").unnest("x")
    batches, mapped = steps.batches(batch_size=BATCH, shuffle="full"), np.asarray(raw)
    if any((batch["x"] != mapped[batch["_position"]]).any() for batch in itertools.islice(batches, 3)):
        raise AssertionError("A step has another value than was stored.")

    def ours(epoch: int) -> None:
        batches.set_epoch(epoch)
        for _ in batches:
            pass

    def theirs(epoch: int) -> None:
        order = np.random.default_rng(epoch).permutation(len(mapped))
        for at in range(0, len(order), BATCH):
            mapped[order[at : at + BATCH]]

    # The first round warms both, and is left out.
    rounds = [(timed(ours, epoch), timed(theirs, epoch)) for epoch in range(1, ROUNDS + 2)][1:]
    own, other = len(steps) / np.median(rounds, axis=0)
    return (
        f"a full shuffle of {len(steps):,} unnested steps of [T, {WIDTH}] float16: {own:,.0f} a second, "
        f"and {other:,.0f} from a memmap\n  ratio {own / other:.2f} (goal: at least 0.8)"
    )


def wide(root: Path, size: float) -> str:
    def seconds(tensors: int) -> float:
        columns = {f"x{number}": fc.Tensor("float32", [4]) for number in range(tensors)}
        stored(root / f"wide-{tensors}", int(1000 * size), columns, lambda key: np.zeros(4, np.float32))
        tables = {"c": fc.open(root / f"wide-{tensors}")}
        return median(timed(lambda: fc.plan("SELECT * FROM c", tables=tables)) for _ in range(3))

    few, many = seconds(20), seconds(500)
    return (
        f"fc.plan of SELECT *: {few:.2f} s over 20 tensor columns, {many:.2f} s over 500\n"
        f"  ratio {many / few:.1f} (goal: at most 30)"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", type=float, default=1, help="the share of the full number of rows")
    size = parser.parse_args().size
    os.environ["FEATCACHE_PROGRESS"] = "0"
    with tempfile.TemporaryDirectory() as folder:
        root, columns = Path(folder), {"x": fc.Tensor("uint8", ["T"])}
        stored(root / "steps", 1000, columns, lambda key: ((key + np.arange(10_000)) % 251).astype(np.uint8))
        for measure in select, many_steps, shuffled_steps, wide:
            print(in_fresh_process(measure, root, size), flush=True)


if __name__ == "__main__":
    main()
