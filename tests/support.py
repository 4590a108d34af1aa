"""Rows that are a function of their key, so that any process can write them and any test can check them."""

import contextlib
import json
import shlex

import numpy as np
from click.testing import CliRunner

import featcache as fc
from featcache.cli.main import main
from featcache.format.storage.local import LocalStore
from featcache.readers.tensors.ranges import InFiles

COLUMNS = {
    "id": int,
    "domain": str,
    "pooled": fc.Tensor("float16", [4]),
    "frames": fc.Tensor("float32", ["T", 3]),
}
DOMAINS = ("read", "talk", "song")


def length(key):
    return 1 + key * 7 % 20


def row(key, salt=0):
    frames = np.arange(3 * length(key), dtype=np.float32).reshape(-1, 3) + np.float32(100 * key) + salt
    pooled = np.array([key % 1000, key // 1000, salt, 1], np.float16)
    return {"id": key, "domain": DOMAINS[key % 3], "pooled": pooled, "frames": frames}


def todo(keys):
    return [{"id": key, "domain": DOMAINS[key % 3]} for key in (range(keys) if isinstance(keys, int) else keys)]


def encode(items):
    return [row(item["id"]) for item in items]


def write(cache, keys, salt=0):
    with cache.writer() as writer:
        writer.add_batch([row(key, salt) for key in keys])


def assert_holds(snapshot, keys, salt=0):
    """The snapshot has exactly these keys, once each, with the right values."""
    examples = list(snapshot.plan())
    assert sorted(example["id"] for example in examples) == sorted(keys)
    for example in examples:
        for name, value in row(example["id"], salt).items():
            np.testing.assert_array_equal(example[name], value)


def run(line, *more, code=0, input=None):
    """A `featcache` command line, in this process. An exception that escapes it fails the test."""
    result = CliRunner().invoke(
        main, [*shlex.split(line), *map(str, more)], input=input, catch_exceptions=False
    )
    assert result.exit_code == code, result.output
    return result


def run_json(line, *more, code=0):
    return json.loads(run(line, *more, "--json", code=code).stdout)


def ids(batches):
    return [batch["id"].tolist() for batch in batches]


@contextlib.contextmanager
def counting_reads(monkeypatch):
    """The bytes read from each file, by its path in the cache. Memory maps are off, so that all reads are seen."""
    seen, read, read_into, for_kernel = {}, LocalStore.read, LocalStore.read_into, InFiles._for_kernel

    def counted_read(store, path):
        content = read(store, path)
        seen[path] = seen.get(path, 0) + len(content)
        return content

    def counted_read_into(store, path, reads):
        seen[path] = seen.get(path, 0) + sum(len(part) for _, parts in reads for part in parts)
        read_into(store, path, reads)

    def counted_for_kernel(ranges, cold):
        for file, size in zip(ranges.files.tolist(), ranges.sizes.tolist(), strict=True):
            path = ranges.open_files.paths[file]
            seen[path] = seen.get(path, 0) + size
        return for_kernel(ranges, cold)

    with monkeypatch.context() as patch:
        patch.setenv("FEATCACHE_IO", "pread")
        patch.setattr(InFiles, "_for_kernel", counted_for_kernel)
        patch.setattr(LocalStore, "read", counted_read)
        patch.setattr(LocalStore, "read_into", counted_read_into)
        yield seen
