"""Plans and datasets across processes: start methods, descriptors and memory."""

import gc
import itertools
import multiprocessing
import os
import pickle
import resource
import subprocess
import sys

import numpy as np
import psutil
import pytest
import torch
from support import counting_reads, ids
from torch.utils.data import DataLoader

import featcache as fc
from featcache.format.parquet.file_reader import FileReader
from featcache.torch import Dataset, Loader

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")
COLUMNS = {"id": int, "x": fc.Tensor("uint8", ["T"])}


def numbered(path, rows, commits=1):
    cache = fc.Cache(path, key="id", columns=COLUMNS)
    with cache.writer() as writer:
        for keys in np.array_split(np.arange(rows), commits):
            writer.add_batch({"id": keys, "x": np.repeat(keys.astype(np.uint8)[:, None], 2, axis=1)})
            writer.commit()
    cache.merge()
    return path


@pytest.fixture(scope="module")
def many_files(tmp_path_factory):
    return numbered(tmp_path_factory.mktemp("many") / "cache", 1000, commits=1000)


@pytest.mark.parametrize("method", ["fork", "spawn", pytest.param("forkserver", marks=pytest.mark.full)])
def test_workers_finish_after_the_parent_has_read_and_queried(snapshot, method):
    snapshot.get(5)
    snapshot.to_polars().select("id").collect()
    # Large enough to live in scratch files, which the workers must find.
    plan = fc.plan("SELECT id FROM c, range(30)", tables={"c": snapshot}, fetch={"x": fc.Fetch("c", "frames")})
    options = {"batch_size": 500, "shuffle": "blocks", "bucket_by": "T"}
    batches, dataset = plan.batches(**options), Dataset(plan, **options)
    loader = DataLoader(dataset, None, num_workers=1, multiprocessing_context=method, persistent_workers=True)
    for epoch in range(2):
        batches.set_epoch(epoch)
        dataset.set_epoch(epoch)
        assert ids(loader) == ids(batches)


def test_a_rank_forked_from_another_does_not_move_its_epoch(snapshot):
    loader = DataLoader(Dataset(snapshot, batch_size=50, shuffle="full"), None, num_workers=1)
    for job in lambda: loader.dataset.set_epoch(5), lambda: ids(loader):
        process = multiprocessing.get_context("fork").Process(target=job)
        process.start()
        process.join()
        assert process.exitcode == 0
    assert ids(loader) == ids(snapshot.plan().batches(batch_size=50, shuffle="full"))


def limit_descriptors():
    """Leave 128 descriptors beyond those that the test run has open."""
    highest = max(map(int, os.listdir("/dev/fd")))
    resource.setrlimit(resource.RLIMIT_NOFILE, (highest + 128, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))


@pytest.mark.full
@pytest.mark.parametrize(("io", "workers"), [("mmap", 0), ("pread", 2)])
def test_many_files_need_few_descriptors(many_files, monkeypatch, io, workers):
    monkeypatch.setenv("FEATCACHE_IO", io)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    limit_descriptors()
    try:
        assert len(fc.open(many_files).files) > resource.getrlimit(resource.RLIMIT_NOFILE)[0] + 372
        dataset = Dataset(many_files, where="id < 500", batch_size=250, shuffle="blocks")
        batches = list(Loader(dataset, num_workers=workers))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert sorted(itertools.chain(*ids(batches))) == list(range(500))
    assert all(torch.equal(batch["x"][:, 0], batch["id"].to(torch.uint8)) for batch in batches)


def test_opening_and_closing_leaks_nothing(tmp_path):
    path, process = numbered(tmp_path / "cache", 3000), psutil.Process()

    def held_after(times):
        for _ in range(times):
            next(iter(Loader(Dataset(path, batch_size=4, shuffle="full"))))
        gc.collect()
        maps = sum("featcache-scratch" in m.path or str(path) in m.path for m in process.memory_maps())
        return np.array([process.num_fds(), process.num_threads(), maps])

    before = held_after(3)
    # One reading thread may still be on its way out, with what it holds.
    assert (held_after(60) - before < 20).all()


@pytest.mark.full
def test_opening_a_cache_of_a_thousand_commits_reads_a_few_files(many_files, monkeypatch):
    with counting_reads(monkeypatch) as seen:
        assert len(Dataset(many_files, batch_size=10)) == 100
    assert 0 < len(seen) < 6


def with_private_memory(examples):
    with open("/proc/self/smaps_rollup") as file:
        return next(int(line.split()[1]) << 10 for line in file if line.startswith("Anonymous"))


@pytest.mark.full
def test_a_dataset_and_its_workers_hardly_grow_with_the_rows(tmp_path):
    pickled, grown = [], []
    for rows in (10_000, 1_000_000):
        dataset = Dataset(
            numbered(tmp_path / str(rows), rows), batch_size=50, shuffle="full", collate=with_private_memory
        )
        start = with_private_memory(None)
        grown.append(max(itertools.islice(Loader(dataset, num_workers=1), 100)) - start)
        pickled.append(len(pickle.dumps(dataset)))
    assert pickled[1] < pickled[0] + 10_000 < 40_000
    assert grown[1] - grown[0] < 6 << 20


@pytest.mark.parametrize(("kind", "shuffle"), [(Loader, "blocks"), (Loader, "full"), (DataLoader, "full")])
def test_workers_of_a_shuffled_stream_map_nothing_for_themselves(snapshot, monkeypatch, kind, shuffle):
    parent, original = os.getpid(), FileReader.scalars

    def scalars(*arguments):
        assert os.getpid() == parent
        return original(*arguments)

    monkeypatch.setattr(FileReader, "scalars", scalars)
    dataset = Dataset(os.path.dirname(snapshot.files[0]) + "/../..", batch_size=50, shuffle=shuffle)
    assert len(list(kind(dataset, batch_size=None, num_workers=1))) == 3


LEFT_OPEN = """
import multiprocessing, sys, featcache as fc, torch
from featcache.torch import Dataset, Loader
multiprocessing.set_start_method("fork")
options = {"batch_size": 4, "transform": lambda example, rng: example}
plan = fc.open(sys.argv[1]).plan()
loaders = [plan.batches(**options), Dataset(plan, **options), Loader(Dataset(plan, batch_size=4))]
loaders += [Loader(Dataset(plan, **options), num_workers=n, persistent_workers=n > 1) for n in range(3)]
if sys.argv[2] == "True":
    import accelerate
    loaders.append(accelerate.Accelerator(cpu=True).prepare(Loader(Dataset(plan, **options))))
for loader in loaders:
    for batch in loader:
        break
# As a logger or a trainer would, a module keeps the loops open until the very end.
torch.loops = loops = [iter(loader) for loader in loaders]
print(sum(len(next(loop)["id"]) for loop in loops * 3))
"""


@pytest.mark.parametrize("io", ["mmap", pytest.param("pread", marks=pytest.mark.full)])
def test_loops_that_are_left_early_or_open_at_exit_print_nothing(tmp_path, io, pytestconfig):
    prepared = not pytestconfig.getoption("core")
    command = [sys.executable, "-Wignore::UserWarning", "-c", LEFT_OPEN, numbered(tmp_path / "cache", 500)]
    environment = os.environ | {"FEATCACHE_IO": io}
    done = subprocess.run([*command, str(prepared)], capture_output=True, text=True, env=environment)
    assert (done.returncode, done.stdout, done.stderr) == (0, "84\n" if prepared else "72\n", "")
