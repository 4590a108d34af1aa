"""What a small change costs a large cache, and what upkeep costs under load. The encoder costs nothing.

python benchmarks/small_changes.py [--only keys builds rewrite compact gc] [--size 1] [--folder DIR]
"""

import argparse
import logging
import multiprocessing
import os
import resource
import shutil
import signal
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
from measure import bytes_in, timed

import featcache as fc
from featcache.format.parquet.file_reader import FileReader
from featcache.format.storage.local import LocalStore
from featcache.writers.upkeep import rewrite

KEYS = 3_000_000
FEW = 100
BUILDS = 1_000
KEYS_A_BUILD = 10
DATA_BYTES = 512 << 20
WIDE = 4_096


def cache_of(path, width, key=int):
    """A cache of vectors, and a function that builds a work list into it."""
    cache = fc.Cache(path, key="id", columns={"id": key, "x": fc.Tensor("float32", [width])})

    def build(todo, **options):
        return cache.build(todo, lambda items: {"x": np.ones((len(items), width), np.float32)}, **options)

    return cache, build


def filled(path, size):
    """A cache of wide rows, its `build`, and its number of rows."""
    (cache, build), rows = cache_of(path, WIDE), round(DATA_BYTES * size) // (4 * WIDE)
    build({"id": np.arange(rows)}, batch_size=256)
    return cache, build, rows


def spy(owner, name):
    """From now on, each call of this function adds its seconds and its result to the list returned."""
    calls, original = [], getattr(owner, name)

    def call(*arguments):
        began, result = time.perf_counter(), original(*arguments)
        calls.append((time.perf_counter() - began, result))
        return result

    setattr(owner, name, call)
    return calls


def keys(path, size):
    total, (cache, build) = round(KEYS * size), cache_of(path, 4, str)
    names = pa.array(f"corpus/speaker-{n % 1000}/{n * 2654435761 % 2**32:010}.flac" for n in range(total + FEW))
    few, stamps = np.linspace(0, total - 1, FEW).astype(int), np.zeros(total + FEW, np.int64)

    def build_first(rows, expected):
        todo = pa.table({"id": names[:rows], "stamp": stamps[:rows]})
        report = build(todo, batch_size=1024, stamp="stamp")
        assert (report.encoded, len(report.snapshot)) == (expected, rows)

    def restamp():
        stamps[few] += 1
        build_first(total + FEW, FEW)

    first, rewrites = timed(build_first, total, total), spy(rewrite, "without_rows")
    print(f"First build of {total:,} keys, which are paths with stamps: {first:.1f} s")
    changes = {
        "Adding": lambda: build_first(total + FEW, FEW),
        "Restamping": restamp,
        "Deleting": lambda: cache.delete(names.take(few).to_pylist()),
    }
    for name, change in changes.items():
        rewrites.clear()
        took, copying = timed(change), sum(seconds for seconds, _ in rewrites)
        print(
            f"  {name} {FEW}: {took - copying:.1f} s, {(took - copying) / first:.2f} of that (target: at most 0.25)"
            + f", and {copying:.1f} s to rewrite data files" * bool(rewrites)
        )
    assert len(fc.open(path)) == total


def builds(path, size):
    (_, build), total, found = cache_of(path, 4), round(BUILDS * size), {}
    for done in range(1, total + 1):
        took = timed(build, {"id": np.arange(done * KEYS_A_BUILD)})
        if done in (total // 10, total // 2, total):
            found[done] = bytes_in(path) - bytes_in(path / "data"), took
    assert fc.open(path, version=2).keys() == list(range(KEYS_A_BUILD))
    print(f"Builds that each add {KEYS_A_BUILD} keys, with no gc (target: the same bookkeeping for each):")
    for done, (held, took) in found.items():
        print(
            f"  After {done:,}: {held / 1e6:.1f} MB, {held / done / 1e3:.1f} KB a build. The last took {took:.2f} s"
        )


def one_row(path, size):
    cache, _, rows = filled(path, size)
    file, said = fc.open(path).files[0], []
    with open(file, "rb") as source, open(path.with_name("plain"), "wb") as target:
        plain = timed(lambda: (shutil.copyfileobj(source, target), target.flush(), os.fsync(target.fileno())))
    logger = logging.getLogger("featcache")
    logger.setLevel(logging.INFO)
    logger.addFilter(lambda record: said.append(record.getMessage().removeprefix(f"{cache.path}: ")))
    copies, decoded = spy(os, "copy_file_range"), spy(FileReader, "_decode")
    took = timed(cache.delete, [rows // 3])
    written = os.path.getsize(fc.open(path).files[0])
    print(f"Deleting one row from a file of {os.path.getsize(file) / 1e6:.0f} MB said: {said[0]}")
    print(
        f"  It wrote {written:,} bytes, {sum(size for _, size in copies) / written:.0%} of them with copy_file_range, "
        f"and decoded at most {max(len(table) for _, table in decoded):,} of {rows:,} rows, "
        f"in {took / plain:.1f} times the time of a plain copy"
    )


class Interrupted(LocalStore):
    """Whenever it is about to publish a version, the next of `rivals` comes first."""

    def __init__(self, folder, rivals):
        super().__init__(folder)
        self.rivals = rivals

    def create(self, path, content, **options):
        if path.startswith("versions/") and self.rivals:
            self.rivals.pop()()
        return super().create(path, content, **options)


def compact(path, size):
    _, build, rows = filled(path, size)
    rivals, before = [lambda key=rows + n: build({"id": [key]}) for n in range(5)], bytes_in(path / "data")
    logging.disable()
    snapshot = fc.Cache(Interrupted(path, rivals)).compact(order_by="id DESC")
    assert len(snapshot) == rows + 5
    copies = bytes_in(path / "data") / before - 1
    print(f"A compaction that 5 one-key builds overtook wrote {copies:.2f} copies of the data (target: 1)")


def gc(path, size):
    cache, _, rows = filled(path, size / 8)
    logging.disable()
    cache.compact(order_by="id DESC")
    garbage, before = cache.gc(retention_days=0).size, bytes_in(path)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
    cache.gc(dry_run=False, retention_days=0)
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert cache.verify(deep=True).rows == rows and cache.verify(deep=True).ok
    print(f"gc that could not write a byte freed {(before - bytes_in(path)) / garbage:.0%} of the garbage")


PARTS = {"keys": keys, "builds": builds, "rewrite": one_row, "compact": compact, "gc": gc}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--size", type=float, default=1, help="the share of the full number of rows and builds")
    parser.add_argument("--folder", help="where to build; by default the temporary folder")
    options = parser.parse_args()
    os.environ["FEATCACHE_PROGRESS"] = "0"
    for part in options.only:
        with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
            arguments = Path(scratch, "cache"), options.size
            process = multiprocessing.get_context("spawn").Process(target=PARTS[part], args=arguments)
            process.start()
            process.join()
        if process.exitcode:
            raise SystemExit(process.exitcode)
