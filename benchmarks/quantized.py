"""What encoding="int8" saves and costs. It fails if a target is missed.

    python benchmarks/quantized.py [--megabytes 400] [--rounds 3]    # the speed of reading, as in `make bench`
    python benchmarks/quantized.py --quality                         # size, error and a probe, for docs/int8.md

Measuring speed needs Linux, a `--data` folder on a real disk, and SeaweedFS, which `make bench` installs.
`--quality` downloads two small models.
"""

from __future__ import annotations

import argparse
import ast
import importlib
import inspect
import math
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

import numpy as np
from measure import bytes_in, drop_pages, files_in, keep_freed_memory, rate, read_through
from targets import Target

import featcache as fc
from featcache.format.storage.locations import open_store
from featcache.format.tensor import DTYPES

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from object_servers import BUCKET, options_for, seaweed_server

MODELS = ["sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilgpt2"]
LAYERS = [2, 3, 4]
"""Of six."""
MODULES = [
    "_pydecimal",
    "mailbox",
    "tarfile",
    "turtle",
    "ipaddress",
    "logging",
    "threading",
    "pdb",
    "inspect",
    "typing",
    "imaplib",
    "doctest",
]
TEXTS_EACH, MOST_TOKENS = 50, 32
WORKLOADS = {"pooled": ("float16", [768], 256), "hidden": ("bfloat16", ["T", 768], 32)}
"""The dtype, shape and batch size."""
ENCODINGS = [None, "int8"]


def docstrings() -> Iterator[tuple[int, str]]:
    """Real text with real labels that every machine has: Python's own docstrings, and the module of each."""
    for label, name in enumerate(MODULES):
        nodes = ast.walk(ast.parse(inspect.getsource(importlib.import_module(name))))
        texts = (ast.get_docstring(node) for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef))
        distinct = dict.fromkeys(" ".join(text.split()) for text in texts if text)
        yield from ((label, text) for text in list(distinct)[:TEXTS_EACH])


def hidden_states(name: str, texts: list[str]) -> dict[int, list[np.ndarray]]:
    torch, transformers = map(importlib.import_module, ("torch", "transformers"))
    tokenizer, model = (
        transformers.AutoTokenizer.from_pretrained(name),
        transformers.AutoModel.from_pretrained(name),
    )
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    found: dict[int, list[np.ndarray]] = {layer: [] for layer in LAYERS}
    for start in range(0, len(texts), TEXTS_EACH):
        tokens = tokenizer(
            texts[start : start + TEXTS_EACH],
            padding=True,
            truncation=True,
            max_length=MOST_TOKENS,
            return_tensors="pt",
        )
        with torch.inference_mode():
            states = model(**tokens, output_hidden_states=True).hidden_states
        for layer, rows in found.items():
            pairs = zip(states[layer], tokens["attention_mask"].bool(), strict=True)
            rows += [state[mask].numpy().astype(DTYPES["bfloat16"]) for state, mask in pairs]
    return found


def probe(steps: np.ndarray, labels: np.ndarray, folds: np.ndarray) -> float:
    """The cross-validated accuracy of a ridge classifier. It sees single tokens, so no error is averaged away."""
    right = 0
    for fold in np.unique(folds):
        train = folds != fold
        x = np.hstack([(steps - steps[train].mean(0)) / steps[train].std(0), np.ones((len(steps), 1), "f4")])
        gram = x[train].T @ x[train] + 100 * np.eye(x.shape[1])
        weights = np.linalg.solve(gram, x[train].T @ np.eye(len(MODULES), dtype="f4")[labels[train]])
        right += ((x[~train] @ weights).argmax(1) == labels[~train]).sum()
    return right / len(steps)


def stored(folder: Path, tensor: fc.Tensor, commits: list) -> Path:
    cache, rows = fc.Cache(folder, key="id", columns={"id": int, "x": tensor}), 0
    with cache.writer() as writer:
        for values in commits:
            writer.add_batch({"id": np.arange(rows, rows := rows + len(values)), "x": values})
            writer.commit()
    cache.merge()
    return folder


def quality(root: Path) -> Iterator[Target]:
    labels, texts = zip(*docstrings(), strict=True)
    print("| Model | Layer | Size | Median error | 99th percentile | Probe, bfloat16 | Probe, int8 |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for name in MODELS:
        for layer, rows in hidden_states(name, list(texts)).items():
            sizes, steps, short = [], [], name.partition("/")[2]
            for encoding in ENCODINGS:
                tensor = fc.Tensor("bfloat16", ["T", rows[0].shape[1]], encoding=encoding)
                folder = stored(root / f"{short}-{layer}-{encoding}", tensor, [rows])
                sizes.append(bytes_in(folder / "data"))
                steps.append(np.concatenate([row["x"] for row in fc.open(folder).plan()]).astype(np.float32))
            errors = np.linalg.norm(steps[1] - steps[0], axis=1) / np.linalg.norm(steps[0], axis=1)
            owners = np.repeat(np.arange(len(rows)), list(map(len, rows)))
            plain, rounded = (probe(some, np.array(labels)[owners], owners % 4) for some in steps)
            size, middle, high = sizes[1] / sizes[0], *np.percentile(errors, [50, 99])
            print(
                f"| {short} | {layer} | {size:.3f} | {middle:.2%} | {high:.2%} | {plain:.1%} | {rounded:.1%} |"
            )
            yield Target(f"Size of {short}, layer {layer} / bfloat16", size, "≤", 0.55)
            yield Target(f"Median error of {short}, layer {layer}", middle, "≤", 0.012)
    print(f"\n{len(texts)} docstrings of {len(MODULES)} modules.\n")


def speed(root: Path, megabytes: int, rounds: int) -> Iterator[Target]:
    print("| Rows a second | From | Plain | int8 | Ratio |\n|---|---|--:|--:|--:|")
    for name, (dtype, shape, batch) in WORKLOADS.items():
        rng = np.random.default_rng(0)
        steps = rng.standard_normal((max(512, megabytes * 10**6 // (8 * 2 * 768)), 768), "f4").astype(
            DTYPES[dtype]
        )
        edges = np.cumsum(rng.integers(32, 257, len(steps)))
        rows = steps if len(shape) == 1 else np.split(steps, edges[edges < len(steps)])
        folders = [
            stored(root / f"{name}-{how}", fc.Tensor(dtype, shape, encoding=how), [rows] * 8)
            for how in ENCODINGS
        ]
        for source, measure, bound in ("memory", warm, 0.7), ("disk", beyond, 1.5), ("bucket", remote, 1.5):
            plain, rounded = measure(folders, batch, rounds)
            print(
                f"| {name}, {dtype} {shape} | {source} | {plain:,.0f} | {rounded:,.0f} | {rounded / plain:.2f} |"
            )
            yield Target(f"Reading {name} from {source} / plain", rounded / plain, "≥", bound)
    print()


def epoch(plan: fc.Plan, batch: int, shuffle: str, seed: int) -> Iterator[np.ndarray]:
    return (each["x"] for each in plan.batches(batch_size=batch, shuffle=shuffle, seed=seed))


def in_turns(once: Callable[[Any, int], float], caches: list, rounds: int) -> list[float]:
    """The median for each cache. They take turns, so that a slow spell of the machine falls on both alike."""
    runs = [[once(cache, seed) for cache in caches] for seed in range(rounds)]
    return list(map(median, zip(*runs, strict=True)))


def warm(folders: list[Path], batch: int, rounds: int) -> list[float]:
    """A full shuffle, after a first epoch."""

    def once(plan: fc.Plan, seed: int) -> float:
        return rate(lambda: epoch(plan, batch, "full", seed), math.inf)

    for folder in folders:
        drop_pages(folder)
        read_through(folder)
    plans = [fc.open(folder).plan(columns="x") for folder in folders]
    in_turns(once, plans, 1)
    return in_turns(once, plans, 3 * rounds)


def beyond(folders: list[Path], batch: int, rounds: int) -> list[float]:
    """A block shuffle of caches that are both four times the memory or more, so every epoch comes from the disk."""

    def once(opened: tuple[Path, fc.Plan], seed: int) -> float:
        drop_pages(opened[0])
        return rate(lambda: epoch(opened[1], batch, "blocks", seed), math.inf)

    # featcache decides from this figure, as it would from a cgroup's limit.
    memory = min(map(bytes_in, folders)) // 4
    with mock.patch("featcache.readers.tensors.page_cache.usable_memory", return_value=memory):
        return in_turns(once, [(folder, fc.open(folder).plan(columns="x")) for folder in folders], 2 * rounds)


def remote(folders: list[Path], batch: int, rounds: int) -> list[float]:
    """A block shuffle from a real S3 server on this machine, which shares the cores. Opening is included."""
    with seaweed_server() as endpoint:
        options, urls = options_for(endpoint), [f"s3://{BUCKET}/{folder.name}" for folder in folders]
        for folder, url in zip(folders, urls, strict=True):
            store = open_store(url, options)
            for path in files_in(folder):
                store.put(str(path.relative_to(folder)), path.read_bytes())

        def once(url: str, seed: int) -> float:
            return rate(
                lambda: epoch(fc.open(url, storage_options=options).plan(columns="x"), batch, "blocks", seed),
                math.inf,
            )

        return in_turns(once, urls, rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--quality", action="store_true")
    parser.add_argument("--megabytes", type=int, default=400, help="of each plain cache")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--data", type=Path, default=Path(__file__).parents[1] / ".bench")
    given = parser.parse_args()
    keep_freed_memory()
    given.data.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=given.data) as root:
        targets = list(
            quality(Path(root)) if given.quality else speed(Path(root), given.megabytes, given.rounds)
        )
    missed = [f"Missed: {t.what} is {t.measured:.4g}, not {t.sign} {t.bound}." for t in targets if not t.met]
    print(*missed or ["All targets are met."], sep="\n")
    sys.exit(bool(missed))


if __name__ == "__main__":
    main()
