"""Each operation, stopped at each storage call: the last snapshot stays whole, and running it again finishes."""

import contextlib
import functools
import random
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import pytest
from fault_store import Crashes, failing, lying, restored
from support import COLUMNS, assert_holds, encode, row, todo, write

import featcache as fc
from featcache.format.errors import StorageError
from featcache.format.manifests import versions
from featcache.writers.upkeep import fold

SAMPLE = 2


@dataclass
class Operation:
    """`prepare` and `run` take a cache that holds keys 0 to 5. Afterwards it must hold `keys`."""

    run: Callable
    keys: object = range(6)
    prepare: Callable = lambda cache: None


def extend(cache):
    cache.build(todo(range(1, 9)), encode, batch_size=1, commit_seconds=0, prune=True)


def commit_and_merge(cache):
    write(cache, [5, 6, 7])
    cache.merge()


def leave_garbage(cache):
    cache.merge().plan().save(f"{cache.path}-plan")
    cache.delete([0])
    cache.compact()


def flip_a_bit(cache):
    for file in map(Path, cache.merge().files):
        frames = row(3)["frames"].tobytes()
        file.write_bytes(file.read_bytes().replace(frames, bytes([frames[0] ^ 1]) + frames[1:]))


def repair_and_build(cache):
    cache.repair()
    cache.build(todo(6), encode)


def absorb_another(cache):
    with tempfile.TemporaryDirectory() as folder:
        cache.absorb(restored(another(), Path(folder)))


@functools.cache
def another():
    """The files of a cache with the keys 4 to 8."""
    with tempfile.TemporaryDirectory() as folder:
        fc.Cache(folder, key="id", columns=COLUMNS, partition_by="domain").build(todo(range(4, 9)), encode)
        return {
            path.relative_to(folder): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()
        }


OPERATIONS = {
    "build": Operation(extend, range(1, 9)),
    "merge": Operation(commit_and_merge, range(8), lambda cache: cache.expect(todo(8))),
    "absorb": Operation(absorb_another, range(9), lambda cache: another()),
    "delete": Operation(lambda cache: cache.delete([0, 4]), [1, 2, 3, 5]),
    "compact": Operation(lambda cache: cache.compact(order_by="id DESC")),
    "gc": Operation(lambda cache: cache.gc(dry_run=False, retention_days=0), range(1, 6), leave_garbage),
    "repair": Operation(repair_and_build, prepare=flip_a_bit),
}


class Case:
    """An operation, the cache before it, and what was seen while it ran once without a fault."""

    def __init__(self, name, folder):
        self.name, self.operation, self.before = name, OPERATIONS[name], folder / "before"
        cache = fc.Cache(self.before, key="id", columns=COLUMNS, partition_by="domain")
        self.version = cache.build(todo(6), encode, batch_size=4, commit_seconds=0).snapshot.version
        self.operation.prepare(cache)
        with pytest.MonkeyPatch.context() as patch:
            self.crashes = Crashes(self.copy(folder / "watched"), patch)
            self.operation.run(fc.Cache(self.crashes.store))
        self.crashes.stop("returning")
        self.crashes.close()

    def copy(self, folder):
        return shutil.copytree(self.before, folder)

    def check_whole(self, folder):
        if self.name != "repair":
            assert_holds(fc.open(folder, version=self.version), range(6))
            assert fc.Cache(folder).verify(deep=True).damage == []

    def check_finished(self, folder):
        assert_holds(fc.open(folder), self.operation.keys)
        assert fc.Cache(folder).verify(deep=True).damage == []

    def check_recovery(self, folder, fault):
        try:
            self.check_whole(folder)
            # The heartbeats that were left behind name this very process, so they are waited out.
            with pytest.MonkeyPatch.context() as patch:
                patch.setenv("FEATCACHE_TAKEOVER_SECONDS", "0.2")
                self.operation.run(fc.Cache(folder))
            self.check_finished(folder)
        except BaseException as error:
            error.add_note(f"This was {self.name}, after {fault}.")
            raise


@pytest.fixture(scope="module", params=OPERATIONS)
def case(request, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fold, "FOLD_COMMITS", 2)
        patch.setattr(versions, "UNTRIMMED_VERSIONS", 2)
        yield Case(request.param, tmp_path_factory.mktemp(request.param))


@pytest.fixture(params=["sample", pytest.param("all", marks=pytest.mark.full)])
def chosen(request):
    return lambda points: points if request.param == "all" else random.Random(0).sample(points, SAMPLE)


def test_a_kill_or_a_power_cut_at_any_point_is_recovered_from(case, chosen, tmp_path):
    for at, (fault, disk) in enumerate(chosen(list(case.crashes.disks.items()))):
        case.check_recovery(restored(disk, tmp_path / str(at)), fault)


def test_what_has_returned_survives_a_power_cut(case, tmp_path):
    case.check_finished(restored(case.crashes.durable(), tmp_path))


def test_storage_that_fails_from_any_point_on_gives_its_error_and_is_recovered_from(case, chosen, tmp_path):
    for step in chosen(range(case.crashes.changes)):
        folder = case.copy(tmp_path / str(step))
        # It may succeed all the same, if only advisory files were left to write.
        with contextlib.suppress(StorageError):
            case.operation.run(fc.Cache(failing(folder, step, after=step % 2)))
            case.check_finished(folder)
        case.check_recovery(folder, f"a failure at change {step}")


@pytest.mark.parametrize("raises", [True, pytest.param(False, marks=pytest.mark.full)])
def test_creates_that_succeed_but_report_failure_change_nothing(case, raises, tmp_path):
    folder = case.copy(tmp_path / "cache")
    case.operation.run(fc.Cache(lying(folder, raises=raises)))
    case.check_finished(folder)
    for kind in ("versions", "commits"):
        assert len(list((folder / kind).iterdir())) == len(list((case.crashes.folder / kind).iterdir()))


def test_a_cache_is_created_whole_or_not_at_all(tmp_path, monkeypatch):
    (tmp_path / "cache").mkdir()
    with monkeypatch.context() as patch:
        crashes = Crashes(tmp_path / "cache", patch)
        fc.Cache(crashes.store, key="id", columns=COLUMNS)
    crashes.close()
    assert crashes.durable()["cache.json"] == (tmp_path / "cache/cache.json").read_bytes()
    for at, disk in enumerate(crashes.disks.values()):
        fc.Cache(restored(disk | {".left.tmp": b"{"}, tmp_path / str(at)), key="id", columns=COLUMNS)
