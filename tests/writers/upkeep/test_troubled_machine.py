"""A machine in trouble: a lack of memory or descriptors is no damage, and a full disk can be cleared."""

import contextlib
import errno
import os
import resource
import signal
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import assert_holds, encode, todo

import featcache as fc
from featcache.format.errors import StorageError
from featcache.format.parquet.damage import as_corrupt_error

TROUBLES = [
    (MemoryError(), MemoryError),
    (pa.ArrowMemoryError("malloc of size 4096 failed"), MemoryError),
    (OSError("ZSTD decompression failed: Allocation error : not enough memory"), MemoryError),
    (OSError("Couldn't deserialize thrift: std::bad_alloc"), MemoryError),
    (OSError(errno.EMFILE, "Too many open files"), StorageError),
    (OSError(errno.EIO, "Input/output error"), StorageError),
    (TimeoutError("no reply"), StorageError),
    (pa.ArrowException("Failed to launch worker thread: Resource temporarily unavailable"), StorageError),
]


@contextlib.contextmanager
def limited(kind, most):
    before, handler = resource.getrlimit(kind), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(kind, (most, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize(("trouble", "raised"), TROUBLES)
def test_trouble_in_the_decoder_stops_a_check_and_costs_no_row(cache, monkeypatch, trouble, raised):
    version, original = cache.build(todo(3), encode).snapshot.version, pq.ParquetFile.__init__

    def troubled(self, *args, **options):
        original(self, *args, **options)
        if "frames" in self.schema_arrow.names:
            raise trouble

    with monkeypatch.context() as patch:
        patch.setattr(pq.ParquetFile, "__init__", troubled)
        for job in (lambda: cache.verify(deep=True), cache.repair, lambda: fc.open(cache.path).get(1)):
            with pytest.raises(raised):
                job()
    assert fc.open(cache.path).version == version and not Path(cache.path, "work/damaged.json").exists()


def test_a_disk_that_fails_to_read_stops_a_repair(cache, monkeypatch):
    def failing(*_):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    cache.build(todo(3), encode)
    with monkeypatch.context() as patch, pytest.raises(StorageError, match="Input/output"):
        patch.setattr(os, "preadv", failing)
        cache.repair()
    assert_holds(fc.open(cache.path), range(3))


def test_running_out_of_descriptors_stops_a_repair(cache):
    cache.build(todo(3), encode)
    with pytest.raises(StorageError, match="Too many open files"), limited(resource.RLIMIT_NOFILE, 0):
        cache.repair()
    assert_holds(fc.open(cache.path), range(3))


def test_an_engine_s_report_of_trouble_with_a_file_is_not_damage(cache):
    with pytest.raises(StorageError), as_corrupt_error(cache._header.store, "data/a.parquet"):
        raise ValueError('IO Error: Cannot open file "data/a.parquet": Too many open files')


def test_gc_frees_a_disk_on_which_nothing_can_be_written(cache, tmp_path):
    cache.build(todo(9), encode).snapshot.plan().save(tmp_path / "plan")
    cache.compact(order_by="id DESC")
    cache.compact(order_by="id")
    expected = cache.gc(retention_days=0)
    with limited(resource.RLIMIT_FSIZE, 0):
        found = cache.gc(dry_run=False, retention_days=0)
    assert (sorted(found.files), found.size) == (sorted(expected.files), expected.size)
    assert any(path.startswith("data/") for path in found.files) and cache.gc(retention_days=0).files == []
    assert_holds(fc.open(cache.path), range(9))
    assert len(list(fc.Plan.load(tmp_path / "plan"))) == 9


def test_gc_on_a_full_disk_deletes_unannounced_only_until_it_can_write(cache, monkeypatch):
    def used():
        return sum(path.stat().st_size for path in Path(cache.path).rglob("*") if path.is_file())

    def write(descriptor, parts, offset, original=os.pwritev):
        if used() + sum(map(len, parts)) > room:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return original(descriptor, parts, offset)

    cache.build(todo(9), encode)
    version, room = cache.compact(order_by="id DESC").version, used()
    monkeypatch.setattr(os, "pwritev", write)
    assert cache.gc(dry_run=False, retention_days=0).size > 0
    assert cache.status().version == version + 1 and len(list(Path(cache.path).glob("data/*/*"))) == 3


def test_gc_leaves_a_readme_alone(cache):
    cache.build(todo(3), encode)
    Path(cache.path, "README.md").write_text("Ours.")
    cache.gc(dry_run=False, retention_days=0)
    assert Path(cache.path, "README.md").read_text() == "Ours."
