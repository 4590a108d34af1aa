"""What a build costs beside its encoder, which here only sleeps: idle time, and rows encoded twice.

python benchmarks/building.py [--batches 1000] [--processes 32] [--folder DIR]
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np

import featcache as fc

BATCH_SIZE = 32
BATCH_SECONDS = 0.1
LOAD_SECONDS = 0.01
BATCHES_EACH = 50


def build(path, batches, shape):
    """This process's rows, and its seconds: in the encoder, in `build`, and from its first batch to its last."""
    cache = fc.Cache(path, key="id", columns={"id": int, "frames": fc.Tensor("float16", shape)})
    frames, sizes, calls = np.ones((BATCH_SIZE, *shape), np.float16), [], []

    def encode(items):
        began = time.perf_counter()
        time.sleep(BATCH_SECONDS)
        sizes.append(len(items))
        calls.append((began, time.perf_counter()))
        return {"frames": frames[: len(items)]}

    keys, began = batches * BATCH_SIZE, time.perf_counter()
    report = cache.build(
        {"id": np.arange(keys)}, encode, batch_size=BATCH_SIZE, load=lambda row: time.sleep(LOAD_SECONDS)
    )
    assert len(report.snapshot) == keys
    seconds, running = time.perf_counter() - began, calls[-1][1] - calls[0][0] if calls else 0
    return sum(sizes), sum(end - start for start, end in calls), seconds, running


def alone(folder, batches):
    rows, busy, seconds, running = build(f"{folder}/alone", batches, shape := (64, 768))
    rate = rows * np.prod(shape) * 2 / seconds / 1e6
    print(f"1 process: encoder busy {busy / seconds:.1%} of {seconds:.1f} s, merge included ({rate:.0f} MB/s)")
    print(
        f"  {busy / running:.1%} between the first batch and the last; {seconds - running:.1f} s before and after"
    )


def together(folder, processes):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["featcache._cache", "duckdb"])
    batches = processes * BATCHES_EACH
    with ProcessPoolExecutor(processes, context) as pool:
        futures = [pool.submit(build, f"{folder}/together", batches, (64,)) for _ in range(processes)]
        rows, _, seconds, _ = np.array([future.result() for future in futures]).T
    keys, twice = batches * BATCH_SIZE, int(rows.sum()) - batches * BATCH_SIZE
    print(
        f"{processes} processes, of which {np.count_nonzero(rows)} got work: {twice:,} of {keys:,} rows "
        f"encoded twice ({twice / keys:.2%}), in {seconds.max():.1f} s"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--batches", type=int, default=1000, help="for the single process")
    parser.add_argument("--processes", type=int, default=32)
    parser.add_argument("--folder", help="where to build; by default the temporary folder")
    options = parser.parse_args()
    os.environ["FEATCACHE_PROGRESS"] = "0"
    with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
        alone(scratch, options.batches)
        together(scratch, options.processes)
