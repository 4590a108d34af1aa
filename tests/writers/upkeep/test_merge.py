"""`expect`, `missing`, `merge` and partial views, for people with a loop of their own."""

import os
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import assert_holds, row, todo, write

import featcache as fc
from featcache.sql.engine import Engine


def ids_of(table):
    return table["id"].to_pylist()


def test_a_merge_names_what_is_missing_and_then_what_is_unexpected(cache):
    cache.expect(todo(6))
    write(cache, [0, 1, 3, 5, 9])
    with pytest.raises(
        fc.IncompleteError, match=r"2 of 6 keys are missing \(2, 4\), and 1 stored key"
    ) as error:
        cache.merge()
    assert ids_of(error.value.missing) == [2, 4]
    write(cache, [2, 4])
    with pytest.raises(fc.ConflictError, match=r"1 unexpected key \(9\)"):
        cache.merge()
    cache.delete([9])
    assert_holds(fc.open(cache.path), range(6))


def test_equal_rows_are_one_row_and_only_the_file_that_held_the_second_is_rewritten(cache):
    write(cache, [0, 1, 3])
    write(cache, [2, 3, 6])
    before = set(map(str, Path(cache.path).glob("data/*/*.parquet")))
    snapshot = cache.merge()
    assert_holds(snapshot, [0, 1, 2, 3, 6])
    assert [ids_of(pq.read_table(file)) for file in snapshot.files if file not in before] == [[6]]


@pytest.mark.parametrize("keep", ["first", "last"])
def test_rows_one_bit_apart_are_a_conflict_until_one_is_chosen(cache, keep):
    rows = {"first": row(3), "last": row(3)}
    rows["last"]["frames"].view(np.uint32)[0, 0] ^= 1
    for name, found in rows.items():
        with cache.writer(name=name) as writer:
            writer.add(found)
    with pytest.raises(fc.ConflictError, match=r"1 key \(3\).*'first', 'last'"):
        cache.merge()
    assert cache.merge(on_conflict=keep).get(3)["frames"].tobytes() == rows[keep]["frames"].tobytes()
    assert len(cache.merge()) == 1


def test_with_nothing_declared_a_snapshot_is_what_was_merged(cache, caplog):
    write(cache, range(3))
    cache.delete([2])
    with pytest.raises(fc.IncompleteError, match="not merged yet"):
        fc.open(cache.path)
    cache.merge()
    write(cache, [2])
    assert_holds(fc.open(cache.path), range(2))
    assert "call cache.merge()" in caplog.text and not cache.status().complete
    assert_holds(cache.merge(), range(3))


def test_a_writer_that_began_before_a_delete_cannot_bring_the_row_back(cache):
    write(cache, range(3))
    cache.merge()
    with cache.writer() as late:
        late.add(row(1))
        cache.delete([1])
        cache.expect(todo(3))
    assert ids_of(cache.missing()) == [1]


def test_shards_are_even_keep_groups_whole_and_do_not_shift_as_work_is_done(cache):
    cache.expect([item | {"case": item["id"] // 2} for item in todo(range(4000))], keep_together="case")
    shares = [set(ids_of(cache.missing(shard=(rank, 3)))) for rank in range(3)]
    assert sorted(key for share in shares for key in share) == list(range(4000))
    assert all(1200 < len(share) < 1470 and share == {key ^ 1 for key in share} for share in shares)
    write(cache, range(501))
    assert set(ids_of(cache.missing(shard=(1, 3)))) == shares[1] - set(range(500))
    with pytest.raises(fc.CacheError, match="world size is 3. Give a whole number, 4 or more"):
        cache.missing(shard=(3, 3))


def test_a_partial_view_has_whole_groups_only_and_writes_nothing(cache):
    cache.expect([item | {"case": item["id"] // 3} for item in todo(9)], keep_together="case")
    write(cache, [0, 1, 2, 3, 4])
    write(cache, [0])
    before = sorted(Path(cache.path).rglob("*"))
    view = fc.open(cache.path, partial=True)
    assert sorted(example["id"] for example in view.plan(allow_partial=True)) == [0, 1, 2]
    with pytest.raises(fc.CacheError, match="allow_partial"):
        view.plan()
    with pytest.raises(fc.IncompleteError, match="rows that do not count"):
        _ = view.files
    assert sorted(Path(cache.path).rglob("*")) == before


@pytest.mark.full
def test_a_merge_larger_than_its_memory_limit_spills_to_disk(tmp_path, monkeypatch):
    monkeypatch.setenv("FEATCACHE_MEMORY_LIMIT", "200MB")
    rows, spilled, run = 2_000_000, [], Engine.run

    def run_and_look(engine, *args):
        run(engine, *args)
        spilled.extend(os.listdir(engine._scratch.path))

    monkeypatch.setattr(Engine, "run", run_and_look)
    keys = pa.array([f"speaker-{key % 997}/clip-{key:020d}.flac" for key in range(rows)])
    cache = fc.Cache(tmp_path / "cache", key="clip", columns={"clip": str, "n": int})
    cache.expect(pa.table({"clip": keys}))
    for start, stop in [(0, rows // 2 + 1000), (rows // 2, rows)]:
        with cache.writer() as writer:
            writer.add_batch({"clip": keys[start:stop], "n": np.arange(start, stop)})
    spilled.clear()
    snapshot = cache.merge()
    assert spilled
    assert np.array_equal(np.sort(pq.read_table(snapshot.files)["n"]), np.arange(rows))
    assert snapshot.take(keys[::9973], columns="n")["n"].tolist() == list(range(0, rows, 9973))
