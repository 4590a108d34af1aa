"""How well each shuffle mixes a corpus that is stored sorted by class.

    python benchmarks/shuffling.py [--rows 500000] [--classes 250] [--seeds 3]

Rows have the size of a pooled feature, since that decides the size of a block. The first few values of a row are its
class's centre plus Gaussian noise, and a linear probe learns from those. No figure here depends on the machine.
"""

from __future__ import annotations

import argparse
import os
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

import featcache as fc

WIDTH, SIGNAL, NOISE = 768, 32, 1.3
BATCH_SIZES = [32, 256]
HELD_OUT, CHUNK = 20_000, 20_000
RATE_FOR_EACH_EXAMPLE = 0.001
CASES: dict[str, tuple[str, dict[str, Any]]] = {
    "none": ("sorted", {}),
    "blocks": ("sorted", {"shuffle": "blocks"}),
    "blocks of 64 rows": ("sorted", {"shuffle": "blocks", "block_rows": 64}),
    "blocks, stored unsorted": ("shuffled", {"shuffle": "blocks"}),
    "full": ("sorted", {"shuffle": "full"}),
}
"""The order in which the rows are stored, and the options."""


def noisy(centres: np.ndarray, labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return centres[labels] + NOISE * rng.standard_normal((len(labels), SIGNAL), np.float32)


def stored(path: Path, features: np.ndarray, labels: np.ndarray, order: np.ndarray) -> fc.Plan:
    cache = fc.Cache(path, key="id", columns={"id": int, "label": int, "x": fc.Tensor("float16", [WIDTH])})
    with cache.writer() as writer:
        for start in range(0, len(order), CHUNK):
            ids = order[start : start + CHUNK]
            wide = np.pad(features[ids].astype(np.float16), [(0, 0), (0, WIDTH - SIGNAL)])
            writer.add_batch({"id": ids, "label": labels[ids], "x": wide})
    return cache.merge().plan()


def trained(batches: fc.Batches, classes: int) -> tuple[float, np.ndarray]:
    """The mean number of classes in a batch, and a softmax probe after an epoch of SGD whose rate falls to 0."""
    weights, distinct, steps = np.zeros((SIGNAL + 1, classes), np.float32), 0, len(batches)
    for step, batch in enumerate(batches):
        x, labels = with_bias(batch["x"][:, :SIGNAL]), batch["label"]
        logits = x @ weights
        errors = np.exp(logits - logits.max(axis=1, keepdims=True))
        errors /= errors.sum(axis=1, keepdims=True)
        errors[np.arange(len(labels)), labels] -= 1
        weights -= RATE_FOR_EACH_EXAMPLE * (1 - step / steps) * (x.T @ errors)
        distinct += len(set(labels.tolist()))
    return distinct / steps, weights


def with_bias(features: np.ndarray) -> np.ndarray:
    return np.concatenate([features, np.ones((len(features), 1))], axis=1, dtype=np.float32)


def spread(shares: Iterable[float]) -> str:
    percent = 100 * np.array(list(shares))
    return f"{percent.mean():.1f}% ({percent.min():.1f} to {percent.max():.1f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name, default in ("rows", 500_000), ("classes", 250), ("seeds", 3):
        parser.add_argument(f"--{name}", type=int, default=default)
    given, rng = parser.parse_args(), np.random.default_rng(0)
    os.environ["FEATCACHE_PROGRESS"] = "0"
    centres = rng.standard_normal((given.classes, SIGNAL), np.float32)
    labels, truth = np.arange(given.rows) * given.classes // given.rows, np.arange(HELD_OUT) % given.classes
    features, held_out = noisy(centres, labels, rng), with_bias(noisy(centres, truth, rng))
    print(f"{given.rows:,} rows of {2 * WIDTH:,} bytes in {given.classes:,} classes, {given.seeds} seeds")
    print(f"{'batch':>5}  {'shuffle':24}{'classes in a batch':>18}  accuracy after one epoch")
    with tempfile.TemporaryDirectory() as folder:
        orders = {"sorted": np.arange(given.rows), "shuffled": rng.permutation(given.rows)}
        plans = {name: stored(Path(folder, name), features, labels, order) for name, order in orders.items()}
        for size in BATCH_SIZES:
            for name, (order, options) in CASES.items():
                runs = [
                    trained(plans[order].batches(batch_size=size, seed=seed, **options), given.classes)
                    for seed in range(given.seeds if options else 1)
                ]
                distinct = np.mean([distinct for distinct, _ in runs])
                accuracy = spread(((held_out @ weights).argmax(axis=1) == truth).mean() for _, weights in runs)
                print(f"{size:5}  {name:24}{distinct:18.1f}  {accuracy}")


if __name__ == "__main__":
    main()
