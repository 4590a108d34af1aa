"""A program written against commit 7875167, through public names only. It is never edited to suit a later release.

Run as a script with that commit installed, it wrote the folder `7875167/`: two caches, two saved plans, and in
`expected.json` the loader states and all that `observe` saw.
"""

import hashlib
import itertools
import json
import sys
from pathlib import Path

import numpy as np

import featcache as fc
from featcache.torch import Dataset, Loader

COLUMNS = {
    "id": int,
    "domain": str,
    "pooled": fc.Tensor("bfloat16", [4]),
    "frames": fc.Tensor("float32", ["T", 2]),
    "codes": fc.Tensor("int16", ["N"], nullable=True, encoding="zstd"),
}
IDENTITY = {"encoder": "v1", "rates": {8000, 16000}, "weights": np.arange(4.0), "out": COLUMNS["frames"]}
WINDOWS = "SELECT id, s AS start, least(s + 5, T) AS stop FROM c, unnest(range(0, T, 5)) AS _(s) ORDER BY id, s"
STREAMS = {
    "none": {"batch_size": 8},
    "full": {"batch_size": 8, "shuffle": "full", "seed": 3},
    "blocks": {"batch_size": 8, "shuffle": "blocks", "seed": 4},
    "drop": {"batch_size": 8, "shuffle": "full", "remainder": "drop"},
}
BY_COLUMN = {
    "budget": {"budget": ("T", 60), "shuffle": "full", "seed": 5},
    "buckets": {"batch_size": 8, "bucket_by": "domain", "shuffle": "blocks"},
}


def encode(items):
    keys = [item["id"] for item in items]
    return {
        "pooled": [np.array([key, 1, 2, 3]).astype("bfloat16") for key in keys],
        "frames": [np.arange(2 + key * 7 % 20 * 2, dtype=np.float32).reshape(-1, 2) + key for key in keys],
        "codes": [np.arange(key % 6, dtype=np.int16) if key % 5 else None for key in keys],
    }


def build(path, keys):
    cache = fc.Cache(path, key="id", columns=COLUMNS, partition_by="domain", identity=IDENTITY)
    todo = [{"id": key, "domain": ("read", "talk")[key % 2], "edit": 0} for key in keys]
    return cache.build(todo, encode, stamp="edit")


def plans(folder):
    first, second = fc.open(folder / "first"), fc.open(folder / "second")
    mixed = fc.mix({"a": (first.plan(), 0.7), "b": (second.plan(), 0.3)}, rows=50, seed=2)
    fetch = {"x": fc.Fetch("c", "frames", span=("start", "stop"), dtype="float64", pad=-1)}
    return {
        "sorted": first.plan(where="T > 2", order_by="T"),
        "windows": fc.plan(WINDOWS, tables={"c": first}, fetch=fetch),
        "stages": fc.stages({"easy": first.plan(where="T < 9"), "mixed": mixed}),
    }


def streams(folder):
    for name, plan in plans(folder).items():
        for kind, options in (STREAMS | BY_COLUMN if name == "sorted" else STREAMS).items():
            yield f"{name} {kind}", plan, options


def digest(batches):
    found = hashlib.sha256()
    for batch in batches:
        for name, value in sorted(batch.items()):
            described = (value.dtype.name, value.shape, value.tobytes()) if hasattr(value, "dtype") else value
            found.update(repr((name, described)).encode())
    return found.hexdigest()[:24]


def positions(batches):
    return " | ".join(" ".join(map(str, batch["_position"].tolist())) for batch in batches)


def observe(folder):
    seen = {"identity": fc.fingerprint(IDENTITY), "take": digest([fc.open(folder / "first").take([7, 0, 5])])}
    for name, plan in plans(folder).items():
        seen[name] = plan.fingerprint
    for name in ("windows", "stages"):
        loaded = fc.Plan.load(folder / name)
        seen[f"saved {name}"] = [loaded.fingerprint, digest(loaded.batches(batch_size=16))]
    for name, plan, options in streams(folder):
        batches = plan.batches(**options)
        batches.set_epoch(1)
        seen[name] = [positions(batches), digest(batches)]
    return seen


def main(folder):
    build(folder / "first", range(45))
    build(folder / "second", range(100, 112))
    for name in ("windows", "stages"):
        plans(folder)[name].save(folder / name)
    states = {}
    for name, plan, options in streams(folder):
        loader = Loader(Dataset(plan, **options))
        loader.set_epoch(2)
        batches = iter(loader)
        list(itertools.islice(batches, 2))
        states[name] = {"state": loader.state_dict(), "rest": positions(batches)}
    (folder / "expected.json").write_text(json.dumps({"seen": observe(folder), "states": states}) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
