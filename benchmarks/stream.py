"""The training stream against its three limits: the time to resume, a worker's memory, and padding.

    python benchmarks/stream.py [--rows 10000000]

It needs Linux, and about 1 GB in the temporary folder. The exit status is 1 if a limit is passed.
"""

import argparse
import itertools
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np

import featcache as fc
from featcache.torch import Dataset, Loader

BATCH = 256
FEW_ROWS = 10_000
PIECE_ROWS = 500_000
REPEATS = 51
WORKER_STEPS = 2_000


def write_piece(path, start, stop):
    with fc.Cache(path).writer() as writer:
        writer.add_batch({"id": np.arange(start, stop), "x": np.ones((stop - start, 16), np.uint8)})


def make_cache(path, rows, pool):
    """Rows with a named axis, for which a reader needs each row's offset."""
    cache = fc.Cache(path, key="id", columns={"id": int, "x": fc.Tensor("uint8", ["T"])})
    bounds = [*range(0, rows, PIECE_ROWS), rows]
    list(pool.map(write_piece, itertools.repeat(path), bounds, bounds[1:]))
    cache.merge()
    return path


def resume_seconds(plan, shuffle):
    """The median time from restoring a position to holding its first batch, at 1% and at 99% of an epoch."""
    loader, seconds = Loader(Dataset(plan, batch_size=BATCH, shuffle=shuffle)), {0.01: [], 0.99: []}
    for epoch, share in itertools.product(range(REPEATS), seconds):
        state = loader.state_dict() | {"epoch": epoch, "step": int(share * len(loader))}
        start = time.perf_counter()
        loader.load_state_dict(state)
        next(batches := iter(loader))
        seconds[share].append(time.perf_counter() - start)
        batches.close()
    return [statistics.median(found) for found in seconds.values()]


def private_bytes(batch):
    with open("/proc/self/status") as file:
        return next(int(line.split()[1]) << 10 for line in file if line.startswith("RssAnon"))


def worker_bytes(source):
    """The most private memory that a worker holds after any batch. It is spawned, so it inherits none."""
    dataset = Dataset(source, batch_size=BATCH, shuffle="full")
    loader = Loader(dataset, num_workers=1, multiprocessing_context="spawn", collate_fn=private_bytes)
    return max(itertools.islice(loader, WORKER_STEPS))


def padding_share(**options):
    lengths = np.random.default_rng(0).integers(50, 751, 100_000)
    batches = fc.plan("SELECT T FROM t", tables={"t": {"T": lengths}}).batches(shuffle="full", **options)
    return 1 - lengths.sum() / sum(len(batch["T"]) * batch["T"].max() for batch in batches)


def measure(folder, rows):
    """Each figure's description, and whether it is within its limit."""
    with ProcessPoolExecutor(2, get_context("spawn")) as pool:
        few, many = make_cache(f"{folder}/few", FEW_ROWS, pool), make_cache(f"{folder}/many", rows, pool)
    start = time.perf_counter()
    plan = fc.open(many).plan()
    Dataset(plan, batch_size=BATCH, shuffle="full")
    print(f"Opening {rows:,} rows for a shuffle, once before any restore: {time.perf_counter() - start:.2f} s")
    for shuffle in ("none", "blocks", "full"):
        early, late = resume_seconds(plan, shuffle)
        times = f"{early * 1e3:.1f} ms at 1%, {late * 1e3:.1f} ms at 99%"
        yield (
            f"First batch after a restore, {shuffle}: {times}, {late / early:.2f}x (limit 1.5x)",
            late <= 1.5 * early,
        )
    small, large = (worker_bytes(source) / 1e6 for source in (few, plan))
    sizes = f"{small:.0f} MB at {FEW_ROWS:,} rows, {large:.0f} MB at {rows:,}"
    yield f"A worker's private memory: {sizes}, {large - small:+.0f} MB (limit 50 MB)", large - small < 50
    budget, fixed = padding_share(budget=("T", 16_000)), padding_share(batch_size=32)
    shares = f"{budget:.1%} under a budget (limit 10%), {fixed:.1%} in batches of 32"
    yield f"Padding of lengths 50 to 750: {shares}", budget < 0.1


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=10_000_000)
    rows, passed = parser.parse_args().rows, True
    os.environ.setdefault("FEATCACHE_PROGRESS", "0")
    with tempfile.TemporaryDirectory() as folder:
        for figure, within in measure(folder, rows):
            print(figure + ("" if within else "  OVER THE LIMIT"), flush=True)
            passed &= within
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
