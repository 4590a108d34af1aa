"""How long featcache takes to refuse input that is far past a stated limit. The target is a second.

python benchmarks/over_limits.py
"""

import functools
import logging
import os
import tempfile
import time

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import featcache as fc


def cases(folder):
    """What is given, and a call that gives it. Large arrays are zeros, which take no memory until they are copied."""

    def create(columns=None, **options):
        return lambda: fc.Cache(f"{folder}/new", key="id", columns={"id": int, **(columns or {})}, **options)

    def add(value):
        return lambda: cache.writer().add({"id": 1, "x": value})

    cache = fc.Cache(f"{folder}/cache", key="id", columns={"id": int, "x": fc.Tensor("float32", ["T"])})
    plan = cache.build({"id": [0]}, lambda items: {"x": np.ones((1, 4), np.float32)}).snapshot.plan()
    huge, names = np.zeros(750_000_000, np.float32), [f"c{n}" for n in range(1_000_000)]
    pq.write_table(
        pa.table(dict.fromkeys(["id", *names[:20_000]], pa.array([0]))), wide := f"{folder}/wide.parquet"
    )
    return {
        "a million columns": create(dict.fromkeys(names, int)),
        "20,000 columns to import": lambda: fc.convert(wide, f"{folder}/imported", key="id"),
        "20,000 columns from an encoder": lambda: fc.cached(
            [0],
            lambda batch: dict.fromkeys(names[:20_000], huge[None, :1]),
            f"{folder}/inferred",
            collate_fn=list,
        ),
        "a million axes": lambda: fc.Tensor("float32", [1] * 1_000_000),
        "a declared shape of 4 TB": lambda: fc.Tensor("float32", [1_000_000, 1_000_000]),
        "a value of 3 GB": add(huge),
        "a value of 3 GB that is not contiguous": add(np.broadcast_to(np.float32(0), huge.shape)),
        "a value of 3 GB that needs a cast": add(huge.view(np.int32)),
        "a value of 3 GB from an encoder": lambda: cache.build({"id": [1]}, lambda items: {"x": huge[None]}),
        "an identity with an array of 3 GB": create(identity={"table": huge}),
        "an identity 100,000 levels deep": create(
            identity=functools.reduce(lambda v, _: [v], names[:100_000], 0)
        ),
        "a mixture of 10 trillion examples": lambda: fc.mix({"a": (plan, 1)}, rows=10**13),
        "a pattern of a trillion files": lambda: fc.convert(
            f"{folder}/{{000000..999999}}/{{000000..999999}}.tar", f"{folder}/imported"
        ),
    }


def seconds_to_refuse(call):
    began = time.perf_counter()
    try:
        call()
    except fc.CacheError as error:
        return time.perf_counter() - began, error
    raise AssertionError("It was not refused.")


if __name__ == "__main__":
    os.environ["FEATCACHE_PROGRESS"] = "0"
    logging.disable()
    with tempfile.TemporaryDirectory() as scratch:
        for what, call in cases(scratch).items():
            seconds, error = seconds_to_refuse(call)
            print(f"{seconds:5.2f} s  {what}: {type(error).__name__}")
