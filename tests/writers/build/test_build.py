"""`cache.build` and its options, within one process."""

import itertools
import logging
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import COLUMNS, assert_holds, encode, row, todo, write

import featcache as fc
from featcache.format.errors import StorageError
from featcache.format.storage.local import LocalStore
from featcache.writers import progress
from featcache.writers.build import committer
from featcache.writers.build.find_work import _cut
from featcache.writers.encode.batching import BatchSizes
from featcache.writers.encode.options import BuildOptions, Settings
from featcache.writers.upkeep import fold

PATIENCE = 120


class Recorder:
    """An encoder that remembers its batches, and raises for any that holds a `bad` key."""

    def __init__(self, bad=(), salt=0):
        self.batches, self.bad, self.salt = [], set(bad), salt

    def __call__(self, items):
        self.batches.append(keys := [item["id"] for item in items])
        if found := self.bad.intersection(keys):
            raise ValueError(f"cannot decode {min(found)}")
        return [row(key, self.salt) for key in keys]

    @property
    def keys(self):
        return sorted(key for batch in self.batches for key in batch)


class Watched(LocalStore):
    """Calls `before` with the path of each file that is about to be created or begun."""

    def __init__(self, cache, before):
        super().__init__(cache.path)
        self.before = before

    def create(self, path, content, **options):
        self.before(path)
        return super().create(path, content, **options)

    def upload(self, path):
        self.before(path)
        return super().upload(path)


def never(_):
    pytest.fail("A hit calls nothing.")


def grouped(keys, size):
    return [item | {"group": item["id"] // size} for item in todo(keys)]


def counts(report):
    return report.encoded, report.reused, report.failed


def commits(cache):
    return len(os.listdir(f"{cache.path}/commits"))


def test_a_longer_list_costs_only_its_new_keys_and_a_hit_calls_nothing(cache):
    assert counts(cache.build(todo(10), encode)) == (10, 0, 0)
    assert counts(cache.build(todo(13), more := Recorder(), recheck=0)) == (3, 10, 0)
    assert more.keys == [10, 11, 12]
    report = cache.build(todo(13)[::-1], never, load=never)
    assert counts(report) == (0, 13, 0)
    assert_holds(report.snapshot, range(13))
    assert os.listdir(f"{cache.path}/work") == []


def test_a_copy_that_cannot_be_written_to_is_a_hit_for_any_of_its_keys(cache, tmp_path):
    class ReadOnly(LocalStore):
        def refuse(self, path, *_, **__):
            raise StorageError(f"Cannot write {path}: Read-only file system.")

        create = put = upload = delete = refuse

    cache.build(todo(10), encode)
    shutil.copytree(cache.path, tmp_path / "copy")
    shutil.rmtree(cache.path)
    copy = fc.Cache(ReadOnly(tmp_path / "copy"), key="id", columns=COLUMNS, partition_by="domain")
    assert_holds(copy.build(todo(10), never).snapshot, range(10))
    assert copy.build(todo(4), never).unnamed == 6
    assert copy.status().complete and copy.verify(deep=True).ok
    with pytest.raises(fc.CacheError, match="Read-only"):
        copy.build(todo(11), never, recheck=0)


@pytest.mark.parametrize(
    ("keys", "options", "message"),
    [
        ([], {}, "work list .* is empty"),
        (todo([3, 1, 3]), {}, r"names 1 key more than once \(3\)"),
        ([{"name": 1}], {}, "lacks 'id', a key column"),
        ([{"id": None}], {}, "'id' is null"),
        (todo(2), {"stamp": "mtime"}, "stamp names 'mtime'"),
        (todo(2), {"keep_together": "case"}, "keep_together names 'case'"),
        (todo(2), {"batch_size": 0}, "batch_size is 0"),
        (todo(2), {"commit_seconds": float("nan")}, "commit_seconds is nan"),
        (todo(2), {"on_error": "drop"}, "on_error cannot be 'drop'"),
        (todo(2), {"load": "path"}, "load is 'path'"),
        (todo(2), {"force": 1.5}, "force is 1.5"),
    ],
)
def test_a_bad_work_list_or_option_is_explained_and_changes_nothing(cache, keys, options, message):
    with pytest.raises(fc.CacheError, match=message):
        cache.build(keys, never, **options)
    assert not list(Path(cache.path).glob("*/*"))


def test_a_work_list_may_spell_the_key_in_another_case(tmp_path):
    (file := tmp_path / "clips.csv").write_text("ID,seconds\n007,1\n7,2\n")
    cache = fc.Cache(tmp_path / "cache", key="id", columns={"id": str, "seconds": int})
    snapshot = cache.build(file, list).snapshot
    assert [(row["id"], row["seconds"]) for row in snapshot.plan()] == [("007", 1), ("7", 2)]


def test_keys_outside_the_list_are_kept_and_counted_until_they_are_pruned(cache, caplog):
    cache.build(todo(10), encode)
    report = cache.build(todo(range(4, 12)), encode)
    assert (report.unnamed, len(report.snapshot)) == (4, 12) and "keeps 4 other keys" in caplog.text
    assert_holds(cache.build(todo(range(4, 12)), never, prune=True).snapshot, range(4, 12))
    assert cache.build(todo(12), encode).encoded == 4


def test_prune_drops_stray_rows_also_when_the_list_is_the_same_as_before(cache):
    cache.build(todo(4), encode, prune=True)
    write(cache, [7])
    with pytest.raises(fc.ConflictError, match="1 unexpected key .7.*prune=True"):
        cache.merge()
    cache.build(todo(4), never, prune=True)
    assert_holds(cache.merge(), range(4))


def test_force_encodes_again_each_time_and_a_token_only_once(cache):
    cache.build(todo(6), encode)
    assert_holds(cache.build(todo(6), Recorder(salt=1), force=True).snapshot, range(6), 1)
    with pytest.raises(ValueError, match="cannot decode 4"):
        cache.build(todo(6), Recorder([4], 2), force="new weights", batch_size=2)
    with pytest.raises(fc.IncompleteError, match="(?s)2 of 6 keys.*last complete version is 4"):
        fc.open(cache.path)
    assert counts(cache.build(todo(6), Recorder(salt=2), force="new weights")) == (2, 4, 0)
    assert_holds(cache.build(todo(6), never, force="new weights").snapshot, range(6), 2)
    assert cache.build(todo(3), encode, force="newer").encoded == 3
    assert cache.build(todo(6), never, force="new weights").encoded == 0


def test_builds_of_different_lists_go_on_side_by_side_and_the_last_one_merges(cache):
    reports = []

    def encode_around_another_build(items):
        reports.append(cache.build(todo(range(4, 8)), encode))
        return encode(items)

    assert_holds(cache.build(todo(4), encode_around_another_build).snapshot, range(8))
    assert [(report.encoded, report.snapshot) for report in reports] == [(4, None)]


def test_a_build_that_joins_after_a_delete_wants_its_keys_again(cache):
    """The first is held just before it publishes a round that knows nothing of the delete."""
    held, joined = threading.Event(), threading.Event()

    def hold(path):
        if path.endswith("round.json") and not held.is_set():
            held.set()
            assert joined.wait(PATIENCE)

    class Joining(LocalStore):
        def put(self, path, content):
            super().put(path, content)
            if "/members/" in path:
                joined.set()

    with ThreadPoolExecutor() as pool:
        first = pool.submit(fc.Cache(Watched(cache, hold)).build, todo(8), encode)
        assert held.wait(PATIENCE)
        cache.delete([5])
        assert_holds(fc.Cache(Joining(cache.path)).build(todo(8), encode).snapshot, range(8))
        first.result()


def test_a_build_whose_files_keep_vanishing_stops_and_says_so(cache):
    def remove_data(path):
        if path.startswith("commits/"):
            shutil.rmtree(f"{cache.path}/data")

    with pytest.raises(fc.CacheError, match="keep disappearing"):
        fc.Cache(Watched(cache, remove_data)).build(todo(1), encode)


def test_removing_the_work_folder_in_mid_build_loses_nothing(cache):
    def encode_and_remove(items):
        if items[0]["id"] == 8:
            shutil.rmtree(f"{cache.path}/work", ignore_errors=True)
        return encode(items)

    assert_holds(cache.build(todo(20), encode_and_remove, batch_size=4).snapshot, range(20))


# Loading and committing


def test_load_runs_in_threads_ahead_of_the_encoder_but_not_far(cache):
    loaded, ahead, leads = [], threading.Event(), []

    def load(item):
        assert threading.current_thread() is not threading.main_thread()
        loaded.append(item["id"])
        if len(loaded) >= 12:
            ahead.set()
        return item["id"]

    def encode_loaded(keys):
        assert ahead.wait(PATIENCE)
        leads.append(len(loaded) - keys[0])
        return [row(key) for key in keys]

    assert_holds(
        cache.build(todo(200), encode_loaded, load=load, load_threads=4, batch_size=4).snapshot, range(200)
    )
    assert max(leads) == 12


@pytest.mark.parametrize(("limit", "value"), [("QUEUED_BATCHES", 4), ("QUEUED_BYTES", 2_000)])
def test_the_encoder_runs_ahead_of_slow_storage_but_not_far(cache, monkeypatch, limit, value):
    monkeypatch.setattr(committer, limit, value)
    monkeypatch.setattr(committer, "COMMIT_BYTES", 1)
    recorder, seen, second = Recorder(), [], threading.Event()

    def encode_and_tell(items):
        if recorder.batches:
            second.set()
        return recorder(items)

    def stall(path):
        if path.startswith("commits/") and not seen:
            assert second.wait(PATIENCE)
            threading.Event().wait(0.3)
            seen.append(len(recorder.batches))

    fc.Cache(Watched(cache, stall)).build(todo(range(0, 180, 3)), encode_and_tell, batch_size=3)
    assert 2 <= seen[0] <= 5 and commits(cache) == len(recorder.batches) == 20


def test_rows_are_committed_on_time_while_the_encoder_is_busy(cache):
    committed = threading.Event()

    def encode_slowly(items):
        assert items[0]["id"] == 0 or committed.wait(PATIENCE)
        return encode(items)

    watched = Watched(cache, lambda path: path.startswith("commits/") and committed.set())
    fc.Cache(watched).build(todo(8), encode_slowly, batch_size=4, commit_seconds=0.01)
    assert commits(cache) == 2
    cache.build(todo(80), encode, batch_size=4)
    assert commits(cache) == 1


def test_a_long_build_folds_its_commits_and_loses_neither_rows_nor_failures(cache, monkeypatch):
    monkeypatch.setattr(fold, "FOLD_COMMITS", 4)
    most = []
    watched = fc.Cache(Watched(cache, lambda path: most.append(len(LocalStore(cache.path).names("commits")))))
    watched.build(todo(30), Recorder([1]), batch_size=1, commit_seconds=0, on_error="record")
    assert max(most) == 8
    status = cache.status()
    assert (status.done, status.failures["id"].to_pylist()) == (29, [1])
    assert sum(writer["committed"] for writer in status.writers) == 29
    assert not [path for path in cache.gc(dry_run=False, retention_days=0).files if path.startswith("data/")]
    assert_holds(cache.build(todo(30), last := Recorder(), recheck=0).snapshot, range(30))
    assert last.keys == [1]


def test_a_log_gets_plain_lines(cache, monkeypatch, capsys):
    cache.build(todo(4), encode)
    monkeypatch.setenv("FEATCACHE_PROGRESS", "1")
    monkeypatch.setattr(progress, "LINE_SECONDS", 0)
    cache.build(todo(12), encode, batch_size=4)
    log = capsys.readouterr().err
    assert "/cache: 8 of 12 rows, " in log and " left\n" in log and "\r" not in log and "\x1b" not in log
    assert "encoded 8 rows in " in log and log.endswith("reused 4, failed 0\n")


# Errors


@pytest.mark.parametrize("step", ["load", "encode"])
def test_an_error_is_raised_with_its_keys_after_what_was_finished_is_committed(cache, step):
    def load(item):
        return item if item["id"] != 9 or step == "encode" else 1 / 0

    keys = "key 9" if step == "load" else "keys 8, 9, 10, 11"
    with pytest.raises((ValueError, ZeroDivisionError), match=f"happened in {step}, for the {keys} of"):
        cache.build(todo(20), Recorder([9]), load=load, batch_size=4)
    assert cache.missing()["id"].to_pylist() == list(range(8, 20))


def test_a_recorded_failure_costs_only_its_key_and_the_next_build_tries_it_again(cache):
    def load(item):
        return item if item["id"] != 2 else open("/no such \udcff file")

    report = cache.build(todo(12), Recorder([5]), load=load, batch_size=4, on_error="record")
    assert counts(report) == (10, 0, 2) and report.snapshot is None
    status = cache.status()
    assert status.failures["id"].to_pylist() == [2, 5]
    assert status.failures["_error"][0].as_py().startswith("FileNotFoundError")
    assert status.failures["_error"][1].as_py() == "ValueError: cannot decode 5"
    assert {"partition": {"domain": "song"}, "done": 2, "missing": 2, "failed": 2} in status.partitions
    with pytest.raises(fc.IncompleteError, match="of which 2 failed"):
        fc.open(cache.path)
    assert counts(cache.build(todo(12), Recorder([5]), on_error="record")) == (1, 10, 1)
    cache.delete([5])
    assert_holds(fc.open(cache.path), set(range(12)) - {5})


def test_a_run_in_which_all_fails_stops_early_and_the_next_goes_past_those_keys(cache):
    with pytest.raises(fc.CacheError, match="64 keys in a row failed.*cannot decode 63"):
        cache.build(todo(100), broken := Recorder(range(100)), on_error="record")
    assert max(broken.keys) == 63
    assert counts(cache.build(todo(100), Recorder(range(70)), on_error="record")) == (30, 0, 70)


def test_each_failure_is_tried_once_however_many_build_together(cache):
    recorder, together = Recorder(range(0, 60, 5)), threading.Barrier(3)

    def build(_):
        first = itertools.count()

        def encode_together(items):
            if not next(first):
                together.wait(PATIENCE)
            return recorder(items)

        return cache.build(todo(60), encode_together, batch_size=1, on_error="record")

    with ThreadPoolExecutor(3) as pool:
        assert [report.failed for report in pool.map(build, range(3))] == [12] * 3
    assert recorder.keys == list(range(60))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda rows: rows[:-1], "has 3 rows, but it was given 4"),
        (lambda rows: [], "returned no rows"),
        (lambda rows: None, "What encode returned is None"),
        (lambda rows: rows[::-1], "in the order of the items"),
        (lambda rows: [r | {"pooled": np.zeros(5, np.float16)} for r in rows], "'pooled'"),
        (lambda rows: [r | {"pooled": np.full(4, 0.1)} for r in rows], "float64"),
    ],
)
def test_what_the_encoder_gets_wrong_is_refused_and_nothing_is_committed(cache, change, message):
    with pytest.raises(fc.SchemaError, match=message):
        cache.build(todo(4), lambda items: change(encode(items)))
    assert {path.parent.name for path in Path(cache.path).glob("*/*")} <= {"lists", "versions", "work"}


def test_nan_and_infinity_fail_with_their_key_and_column_and_other_bits_are_exact(tmp_path):
    kinds = {"half": np.float16, "brain": ml_dtypes.bfloat16, "tiny": ml_dtypes.float8_e5m2}
    columns = {"id": int} | {name: fc.Tensor(np.dtype(kind).name, ["T"]) for name, kind in kinds.items()}
    spoilt = dict(enumerate(itertools.product(kinds, [np.nan, np.inf]), 1))

    def values(key, name):
        limits = ml_dtypes.finfo(kinds[name])
        last = spoilt[key][1] if key in spoilt and spoilt[key][0] == name else limits.max
        return np.array([-0.0, limits.smallest_subnormal, limits.min, last], kinds[name])[: 4 if key < 7 else 0]

    cache = fc.Cache(tmp_path / "cache", key="id", columns=columns)
    cache.build(
        {"id": range(8)},
        lambda items: {name: [values(item["id"], name) for item in items] for name in kinds},
        on_error="record",
    )
    failures = cache.status().failures.to_pylist()
    assert [failure["id"] for failure in failures] == list(spoilt)
    assert all(f"'{spoilt[f['id']][0]}' of key {f['id']} " in f["_error"] for f in failures)
    for key, name in itertools.product([0, 7], kinds):
        assert fc.open(cache.path, partial=True).get(key)[name].tobytes() == values(key, name).tobytes()


@pytest.mark.parametrize(
    "options", [{}, {"commit_seconds": 0}, {"keep_together": "group"}, {"on_error": "record"}]
)
def test_an_encoder_may_return_views_of_a_buffer_that_it_reuses(cache, options):
    pooled, frames = np.zeros((4, 4), np.float16), np.zeros((4, 3, 20), np.float32)

    def encode_in_place(items):
        if "on_error" in options and len(items) > 1:
            raise MemoryError
        rows = encode(items)
        for at, found in enumerate(rows):
            pooled[at], frames[at, :, : len(found["frames"])] = found["pooled"], found["frames"].T
        views = [frames[at].T[: len(found["frames"])] for at, found in enumerate(rows)]
        return {"pooled": pooled[: len(rows)], "frames": views}

    assert_holds(cache.build(grouped(30, 10), encode_in_place, batch_size=4, **options).snapshot, range(30))


def test_odd_names_and_partition_values_stay_values_inside_the_cache(tmp_path):
    values = ["a/b", "..", "007", "", None, "чтение", "it's"]
    columns = {"k 'ey\"": str, 'pa"rt': str, "x": int}
    cache = fc.Cache(tmp_path / "o'd\"d" / "cache", key=("k 'ey\"", "x"), columns=columns, partition_by='pa"rt')
    items = [{"k 'ey\"": str(value), 'pa"rt': value, "x": at} for at, value in enumerate(values)]
    snapshot = cache.build(items, lambda items: {}).snapshot
    assert [snapshot.get((str(value), at)) for at, value in enumerate(values)] == items
    assert {Path(file).resolve().parents[2] for file in snapshot.files} == {Path(cache.path).resolve()}
    assert {found["partition"]['pa"rt'] for found in cache.status().partitions} == set(values)


# Stamps


def test_one_edited_one_added_and_one_removed_source_cost_two_encodes(cache, tmp_path):
    def build(keys, encode):
        return cache.build(
            todo(keys),
            encode,
            stamp=lambda item: fc.fingerprint(tmp_path / f"{item['id']}.wav"),
            prune=True,
            recheck=0,
        )

    for key in range(7):
        (tmp_path / f"{key}.wav").write_text("sound")
    build(range(6), encode)
    (tmp_path / "2.wav").write_text("another sound")
    snapshot = build(range(1, 7), again := Recorder(salt=1)).snapshot
    assert again.keys == [2, 6]
    assert snapshot.take(range(1, 7))["pooled"][:, 2].tolist() == [0, 1, 0, 0, 0, 1] and len(snapshot) == 6
    assert build(range(1, 7), never).reused == 6


def test_a_stamp_that_returns_to_an_old_value_does_not_bring_the_old_row_back(cache):
    for salt, stamp in enumerate([1.5, 2.5, 1.5]):
        report = cache.build([item | {"mtime": stamp} for item in todo(2)], Recorder(salt=salt), stamp="mtime")
        assert_holds(report.snapshot, range(2), salt)


@pytest.mark.parametrize("change", ["edited", "removed"])
def test_a_source_that_changes_while_it_is_encoded_is_not_published_nor_is_its_group(cache, tmp_path, change):
    def stamp(item):
        return fc.fingerprint(tmp_path / str(item["id"]))

    def encode_and_change(items):
        (tmp_path / "3").write_text("new") if change == "edited" else (tmp_path / "3").unlink()
        return encode(items)

    for key in range(8):
        (tmp_path / str(key)).touch()
    report = cache.build(grouped(8, 2), encode_and_change, stamp=stamp, keep_together="group")
    assert counts(report) == (6, 0, 2) and report.snapshot is None
    assert "source changed" in cache.status().failures["_error"][1].as_py()
    (tmp_path / "3").touch()
    assert_holds(
        cache.build(grouped(8, 2), again := Recorder(), stamp=stamp, keep_together="group", recheck=0).snapshot,
        range(8),
    )
    assert again.keys == [2, 3]


def test_a_stamp_that_fails_for_every_row_is_raised_and_invalidates_nothing(cache, caplog):
    cache.build(todo(4), encode, stamp=lambda item: 1)
    with pytest.raises(KeyError, match="happened in stamp"):
        cache.build(todo(4), never, stamp=lambda item: item["path"], on_error="record")
    assert_holds(fc.open(cache.path), range(4))
    report = cache.build(
        todo(4), Recorder([2]), stamp=lambda item: {0: 1, 1: 1, 3: 1}[item["id"]], on_error="record"
    )
    assert counts(report) == (0, 3, 1) and "stamp failed for 1 key (2)" in caplog.text


# Groups


@given(st.lists(st.integers(1, 9), min_size=1, max_size=12), st.integers(1, 7), st.integers(1, 20))
def test_units_and_batches_hold_as_many_whole_groups_as_fit(sizes, size, piece):
    begins, edges = np.concatenate([np.arange(n) == 0 for n in sizes]), [0, *itertools.accumulate(sizes)]
    packed = [0]
    for start, stop in itertools.pairwise(edges):
        if stop - packed[-1] > size and start > packed[-1]:
            packed.append(start)
    units, tables = [0], [pa.table({"_first": begins[at : at + piece]}) for at in range(0, len(begins), piece)]
    assert list(_cut(tables, size, units)) == tables and units == packed
    ranges = itertools.pairwise([*packed, len(begins)])
    cutter = BatchSizes(None, Settings(encode, batch_size=size))
    assert list(cutter.spans(np.arange(len(begins)), begins.cumsum())) == [
        (at, min(at + size, b)) for a, b in ranges for at in range(a, b, size)
    ]


@pytest.mark.parametrize("size", [3, 10])
def test_a_group_is_committed_and_fails_as_a_whole_whatever_its_size(cache, size):
    scattered = sorted(grouped(30, size), key=lambda item: item["id"] % 7)
    options = {"keep_together": "group", "batch_size": 7, "commit_seconds": 0}
    group = [key for key in range(30) if key // size == 13 // size]
    report = cache.build(scattered, first := Recorder([13]), on_error="record", **options)
    assert counts(report) == (30 - size, 0, size) and max(map(len, first.batches)) <= 7
    assert cache.status().failures["id"].to_pylist() == cache.missing()["id"].to_pylist() == group
    assert_holds(cache.build(scattered, second := Recorder(), recheck=0, **options).snapshot, range(30))
    assert second.keys == group


def test_one_bad_item_in_a_large_group_does_not_stop_the_build(cache):
    report = cache.build(
        grouped(200, 100), Recorder([0]), keep_together="group", batch_size=80, on_error="record"
    )
    assert counts(report) == (100, 0, 100)


def test_a_changed_a_new_or_a_deleted_member_costs_its_whole_group(cache):
    def build(keys, salt, edited=None):
        items = [item | {"edited": item["id"] == edited} for item in grouped(keys, 3)]
        report = cache.build(
            items, recorder := Recorder(salt=salt), keep_together="group", stamp="edited", recheck=0
        )
        return recorder.keys, report.snapshot.take(keys)["pooled"][:, 2].tolist()

    build(range(8), 0)
    assert build(range(8), 1, 4) == ([3, 4, 5], [0, 0, 0, 1, 1, 1, 0, 0])
    assert build(range(9), 2, 4) == ([6, 7, 8], [0, 0, 0, 1, 1, 1, 2, 2, 2])
    cache.delete([0])
    assert build(range(1, 9), 3, 4) == ([1, 2], [3, 3, 1, 1, 1, 2, 2, 2])


def test_a_group_that_grows_fails_once_if_an_old_member_cannot_be_loaded_and_is_then_replaced_whole(cache):
    cache.build(grouped(2, 3), encode, keep_together="group")
    options = {"keep_together": "group", "on_error": "record"}
    assert cache.build(grouped(3, 3), never, load=lambda item: 1 / item["id"], **options).failed == 3
    assert_holds(cache.build(grouped(3, 3), Recorder(salt=1), **options).snapshot, range(3), 1)


# Smoke runs and identities


def test_smoke_reads_back_a_few_rows_of_each_partition_and_leaves_the_cache_alone(cache):
    snapshot = cache.smoke(
        todo(100), lambda keys: [row(key) for key in keys], rows=2, load=lambda item: item["id"]
    )
    assert_holds(snapshot, range(6))
    assert_holds(cache.smoke(grouped(100, 5), encode, rows=1, keep_together="group"), range(5))
    with pytest.raises(ValueError, match="cannot decode"):
        cache.smoke(todo(100), Recorder([1]), on_error="record")
    assert not list(Path(cache.path).glob("*/*"))


def identity(weight=0.0, rate=16000, function=encode):
    return {
        "weights": fc.fingerprint(np.array([1, weight])),
        "audio": {"rate": rate},
        "code": fc.fingerprint(function),
    }


@pytest.mark.parametrize(
    ("change", "field"),
    [({"weight": 1e-9}, "weights"), ({"rate": 8000}, "rate"), ({"function": never}, "code")],
)
def test_another_identity_is_refused_by_name_or_kept_beside_the_first(tmp_path, caplog, change, field):
    declared = {"key": "id", "columns": COLUMNS}
    first = fc.Cache.under(tmp_path, **declared, identity=identity())
    with pytest.raises(fc.IdentityError) as refusal:
        fc.Cache(first.path, **declared, identity=identity(**change))
    listed = str(refusal.value).partition("another identity")[2]
    assert [name for name in ("weights", "rate", "code") if name in listed] == [field]
    with caplog.at_level(logging.WARNING):
        assert fc.Cache.under(tmp_path, **declared, identity=identity()).path == first.path and not caplog.text
        assert fc.Cache.under(tmp_path, **declared, identity=identity(**change)).path != first.path
    assert field in caplog.text.partition("differs")[2]


@pytest.mark.parametrize("pooled", [fc.Tensor("float16", [5]), fc.Tensor("float32", [4])])
def test_another_width_or_dtype_is_refused(cache, pooled):
    with pytest.raises(fc.SchemaError, match="column 'pooled': stored"):
        fc.Cache(cache.path, key="id", columns=COLUMNS | {"pooled": pooled}, partition_by="domain")


def test_metadata_that_cannot_be_stored_is_refused_before_anything_is_written(tmp_path):
    with pytest.raises(fc.SchemaError, match="metadata.*lock"):
        fc.Cache(tmp_path / "cache", key="id", columns=COLUMNS, metadata={"lock": threading.Lock()})
    assert not (tmp_path / "cache").exists()


# The storage's limits


def test_no_two_builds_write_the_same_probe(cache):
    """Some object stores allow one write a second to a name."""
    probes = []

    class Counting(LocalStore):
        def put(self, path, content):
            probes.extend([path] * ("probe" in path))
            super().put(path, content)

    for keys in (1, 2, 3):
        fc.Cache(Counting(cache.path)).build(todo(keys), encode)
    assert len(probes) == len(set(probes)) >= 2


@pytest.mark.parametrize("deletes", [True, False])
def test_after_a_full_disk_the_next_build_does_not_wait_for_the_last(cache, monkeypatch, deletes):
    full = threading.Event()

    def unless_full(method):
        def write(store, path, *arguments, **options):
            if full.is_set():
                raise StorageError(f"Cannot write {path}: No space left on device.")
            return method(store, path, *arguments, **options)

        return write

    for name in ("create", "put", "upload", *["delete"] * (not deletes)):
        monkeypatch.setattr(LocalStore, name, unless_full(getattr(LocalStore, name)))
    with pytest.raises(StorageError, match="No space"):
        cache.build(todo(4), lambda items: full.set() or encode(items))
    assert not any(writer["active"] for writer in cache.status().writers)
    assert bool(list(Path(cache.path).glob("work/*/*/members/*.json"))) != deletes
    full.clear()
    assert cache.build(todo(4), encode).encoded == 4


def test_every_option_of_build_reaches_the_settings_and_has_the_same_default_there():
    defaults = fc.Cache.build.__kwdefaults__
    assert defaults.keys() == BuildOptions.__annotations__.keys()
    assert Settings(encode, **defaults) == Settings(encode)
