"""The stored side of skips: each wanted key is a row or a recorded skip, through every kind of upkeep."""

import json
from pathlib import Path

import pytest
from support import COLUMNS, assert_holds, encode, todo, write

import featcache as fc
from featcache.format.manifests.commits import Failure, publish_commit
from featcache.format.manifests.versions import head_number, read_head
from featcache.writers.build.find_work import find_work
from featcache.writers.intake.work_list import read_work_list
from featcache.writers.upkeep import fold
from featcache.writers.upkeep.wanted_keys import retry_skipped


def record(cache, keys, *, skip=True, base=None, writer="someone"):
    base = head_number(cache._header) if base is None else base
    publish_commit(
        cache._header, "build", writer, [], [Failure((key,), f"bad {key}", base, skip) for key in keys]
    )


def skips(cache):
    return cache.status().skips["id"].to_pylist()


def newest(cache):
    return json.loads(max(Path(cache.path, "versions").iterdir()).read_text())


@pytest.fixture
def empty(tmp_path):
    return fc.Cache(tmp_path / "cache", key="id", columns=COLUMNS, partition_by="domain")


@pytest.fixture
def cache(empty):
    """Keys 0 to 3 have rows, and 4 and 5 are skipped."""
    empty.expect(todo(6))
    write(empty, range(4))
    record(empty, [4, 5])
    empty.merge()
    return empty


def test_a_cache_is_complete_when_each_key_is_a_row_or_a_skip(cache):
    status = cache.status()
    assert (status.complete, status.done, status.skipped, status.missing, status.failed) == (True, 4, 2, 0, 0)
    assert status.skips.to_pylist() == [{"id": 4, "_reason": "bad 4"}, {"id": 5, "_reason": "bad 5"}]
    assert_holds(fc.open(cache.path), range(4))
    report = cache.build(todo(7), encode)
    assert (report.encoded, report.unnamed, skips(cache)) == (1, 0, [4, 5])


def test_only_a_snapshot_with_skips_declares_the_feature(cache):
    assert newest(cache)["features"] == ["skips"]
    cache.delete([4, 5])
    assert "features" not in newest(cache) and "skipped" not in newest(cache)["snapshot"]


def test_a_failure_is_no_skip(empty):
    empty.expect(todo(2))
    write(empty, [0])
    record(empty, [1], skip=False)
    with pytest.raises(fc.IncompleteError, match="1 of 2 keys"):
        empty.merge()


def test_a_row_overrules_a_skip_in_either_order(cache):
    write(cache, [4])
    record(cache, [0, 4])
    assert_holds(cache.merge(), range(5))
    assert skips(cache) == [5]


@pytest.mark.parametrize("options", [{"force": True, "stamp": "domain"}, {"stamp": "id"}])
def test_force_and_a_new_stamp_end_a_skip(cache, options):
    assert cache.build(todo([4]), encode, stamp="domain").encoded == 0
    assert cache.build(todo([4]), encode, **options).encoded == 1
    assert skips(cache) == [5]


@pytest.mark.parametrize(
    "drop", [lambda c: c.delete([4]), lambda c: c.expect(todo([0, 1, 2, 3, 5]), prune=True)]
)
def test_a_dropped_key_is_tried_when_it_is_wanted_again_even_after_a_late_skip(cache, drop):
    before = head_number(cache._header)
    drop(cache)
    assert skips(cache) == [5] and cache.status().complete
    cache.expect(todo(6))
    record(cache, [4], base=before)
    assert cache.missing()["id"].to_pylist() == [4]


def test_a_retry_makes_failures_of_the_named_skips_only(cache):
    retry_skipped(work := read_work_list(cache._header, todo(5), None))
    status = cache.status()
    assert (status.failures["id"].to_pylist(), status.failures["_error"].to_pylist()) == ([4], ["bad 4"])
    assert skips(cache) == [5] and not status.complete
    retry_skipped(work)
    assert cache.status().version == status.version
    assert_holds(cache.build(todo(6), encode).snapshot, range(5))


def in_one_group(keys):
    return [item | {"group": 0} for item in todo(keys)]


def skipping_key_2(items):
    if any(item["id"] == 2 for item in items):
        raise fc.Skip("too short")
    return encode(items)


def test_a_group_that_expect_has_grown_is_skipped_as_a_whole(empty):
    empty.build(in_one_group(2), encode, keep_together="group")
    empty.expect(in_one_group(3), keep_together="group")
    snapshot = empty.build(in_one_group(3), skipping_key_2, keep_together="group").snapshot
    assert (len(snapshot), skips(empty)) == (0, [0, 1, 2])


def test_grouping_a_skipped_key_with_rows_makes_the_group_missing(empty):
    empty.build(todo(3), skipping_key_2, batch_size=1)
    empty.expect(in_one_group(3), keep_together="group")
    assert (empty.missing()["id"].to_pylist(), skips(empty)) == ([0, 1, 2], [])


@pytest.mark.parametrize("ours_is_skipped", [True, False])
def test_absorbing_leaves_no_group_half_skipped(empty, tmp_path, ours_is_skipped):
    other = fc.Cache(tmp_path / "other", key="id", columns=COLUMNS, partition_by="domain")
    skipped, encoded = (empty, other) if ours_is_skipped else (other, empty)
    skipped.build(in_one_group(3), skipping_key_2, keep_together="group")
    encoded.build(in_one_group(2), encode, keep_together="group")
    empty.absorb(other)
    if ours_is_skipped:
        assert (empty.status().done, skips(empty)) == (0, [0, 1, 2])
    else:
        assert (empty.missing()["id"].to_pylist(), skips(empty)) == ([0, 1, 2], [])


def test_a_new_key_brings_its_skipped_group_back(empty):
    grouped = [item | {"pair": item["id"] // 3} for item in todo(6)]
    empty.expect(grouped[:5], keep_together="pair")
    write(empty, range(3))
    record(empty, [3, 4])
    assert len(empty.merge()) == 3
    assert empty.build(grouped, encode, keep_together="pair").encoded == 3 and skips(empty) == []


@pytest.mark.parametrize(
    ("rows", "company", "most", "complete"),
    [(4, "us", 2, True), (4, "us", 1, False), (4, "earlier", 2, False), (0, "us", 6, False)],
)
def test_failures_become_skips_only_at_the_end_of_a_build_within_its_limit(
    empty, rows, company, most, complete
):
    empty.expect(todo(6))
    if rows:
        write(empty, range(rows))
    record(empty, range(rows, 6), skip=False, writer=company)
    found = find_work(read_work_list(empty._header, todo(6), None), "work/x", 4, {"us"}, most)
    assert (found.complete, found.skipped) == (complete, 2 * complete)
    assert (empty.status().complete, skips(empty)) == (complete, [4, 5] * complete)


def test_skips_outlast_folding_compaction_and_gc(cache, monkeypatch):
    monkeypatch.setattr(fold, "FOLD_COMMITS", 1)
    cache.expect(todo(8))
    record(cache, [6])
    fold.fold_if_due(cache._header, "work/x")
    assert read_head(cache._header).operation == "fold"
    write(cache, [7])
    cache.compact(order_by="id DESC")
    cache.gc(dry_run=False, retention_days=0)
    assert skips(cache) == [4, 5, 6] and cache.status().complete and cache.verify(deep=True).ok


@pytest.mark.parametrize(("damaged", "left"), [("index", [4, 5]), ("skipped", [])])
def test_repair_keeps_the_skips_unless_their_own_list_is_damaged(cache, damaged, left):
    Path(cache.path, newest(cache)["snapshot"][damaged]["path"]).write_bytes(b"damage")
    assert not cache.verify().ok and not cache.repair().ok
    assert skips(cache) == left and cache.status().complete == bool(left)
    assert cache.build(todo(6), encode).encoded == 2 - len(left)


@pytest.mark.parametrize(("key", "warned"), [(4, True), (0, False)])
def test_open_points_out_an_unmerged_row_for_a_skipped_key(cache, caplog, key, warned):
    cache.merge()
    write(cache, [key])
    assert len(fc.open(cache.path)) == 4
    assert ("call cache.merge()" in caplog.text) == warned
