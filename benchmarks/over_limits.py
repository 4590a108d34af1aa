"""How long featcache takes to refuse input that is far past a stated limit. The target is a second.

Each text file is gzipped, and is read in a process of its own whose memory is capped at 1 GB.

python benchmarks/over_limits.py
"""

import functools
import gzip
import logging
import os
import resource
import subprocess
import sys
import tempfile
import time

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import featcache as fc

MEMORY_CAP = 10**9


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


def texts():
    """What is given, the file's suffix, and its text as a start, a middle, how often the middle repeats, and an end."""
    emoji = "😊" * 1_000_000
    keys = ",".join(f'"k{n}":1' for n in range(1_000_000))
    words = "".join(f'{{"counts":{{"word{n}":1}}}}\n' for n in range(100_000))
    return {
        "a CSV row of 5 GB": ("csv", "id,text\n1,", "word " * 200_000, 5_000, "\n"),
        "a TSV row of 80 million emoji": ("tsv", "id\ttext\n1\t", emoji, 80, "\n"),
        "a CSV quote that stays open for 1 GB": ("csv", 'id,text\n1,"', "2,some words\n" * 80_000, 1_000, ""),
        "a CSV row of 60 million commas": ("csv", "a,b\n1,2\n", "," * 1_000_000, 60, "x\n"),
        "a JSON line of 80 million emoji": ("jsonl", '{"a":"', emoji, 80, '"}\n'),
        "an item of a JSON array with 27 million lists": ("json", '[{"a":[', "[]," * 1_000_000, 27, "[]]}]"),
        "JSON 230 levels deep": ("jsonl", "", '{"a":', 230, "1" + "}" * 230),
        "JSON 60 million levels deep": ("jsonl", '{"a":', "[" * 1_000_000, 60, "\n"),
        "a JSON object with a million keys": ("jsonl", '{"id":1,"v":{', keys, 1, "}}\n"),
        "100,000 JSON lines, each with a key of its own": ("jsonl", "", words, 1, ""),
    }


def refuse_texts(folder):
    for what, (suffix, start, middle, times, end) in texts().items():
        path = f"{folder}/table.{suffix}.gz"
        with open(path, "wb") as file:
            file.write(gzip.compress(start.encode()))
            file.write(gzip.compress(middle.encode(), 1) * times)
            file.write(gzip.compress(end.encode()))
        subprocess.run([sys.executable, __file__, what, path], check=True)


def report(what, call):
    began = time.perf_counter()
    try:
        call()
    except fc.CacheError:
        print(f"{time.perf_counter() - began:5.2f} s  {what}", flush=True)
    else:
        raise AssertionError(f"{what} was not refused.")


if __name__ == "__main__":
    os.environ["FEATCACHE_PROGRESS"] = "0"
    logging.disable()
    if len(sys.argv) == 3:
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
        report(sys.argv[1], functools.partial(fc.read_table, sys.argv[2]))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            for what, call in cases(scratch).items():
                report(what, call)
            refuse_texts(scratch)
