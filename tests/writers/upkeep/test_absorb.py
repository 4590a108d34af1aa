"""One cache takes in another, which is only read."""

import contextlib
from pathlib import Path

import numpy as np
import pytest
from support import COLUMNS, assert_holds, encode, row, run, run_json, todo, write
from web_servers import WebServer

import featcache as fc
from featcache.format.errors import StorageError
from featcache.format.storage.local import LocalStore
from featcache.writers.upkeep import absorb


@pytest.fixture
def other(tmp_path):
    return fc.Cache(tmp_path / "other", key="id", columns=COLUMNS, partition_by="domain")


def contents(cache):
    return {path: path.read_bytes() for path in Path(cache.path).rglob("*") if path.is_file()}


def salted(salt):
    return lambda items: [row(item["id"], salt) for item in items]


def salts(snapshot):
    return {example["id"]: int(example["pooled"][2]) for example in snapshot.plan()}


def fill(cache, keys, declared, salt=0):
    if declared:
        cache.build(todo(keys), salted(salt))
    else:
        write(cache, keys, salt)


@pytest.mark.parametrize("ours_declared", [True, False])
@pytest.mark.parametrize("theirs_declared", [True, False])
def test_each_key_of_either_cache_has_one_row(cache, other, ours_declared, theirs_declared):
    fill(cache, range(6), ours_declared)
    fill(other, range(4, 9), theirs_declared)
    before = contents(other)
    snapshot = cache.absorb(other.path)
    assert_holds(snapshot, range(9))
    assert contents(other) == before and cache.verify(deep=True).ok
    assert cache.absorb(other).version == snapshot.version


def test_a_bucket_absorbs_a_cache_from_a_web_server(remote, other):
    cache = fc.Cache(
        remote.url, key="id", columns=COLUMNS, partition_by="domain", storage_options=remote.options
    )
    fill(other, range(5), True)
    with WebServer(Path(other.path)) as server:
        assert_holds(cache.absorb(server.url), range(5))


def test_absorbed_rows_are_reused_and_replaced_like_any_others(cache, other):
    for _ in range(2):
        other.build(todo(4), encode, force=True, stamp="domain")
    other.delete([3])
    cache.absorb(other)
    assert cache.build(todo(3), encode, stamp="domain").encoded == 0
    assert salts(cache.build(todo([1]), salted(7), force=True).snapshot) == {0: 0, 1: 7, 2: 0}


def test_keys_that_neither_has_stay_missing_until_a_third_brings_them(cache, other, tmp_path, caplog):
    third = fc.Cache(tmp_path / "third", key="id", columns=COLUMNS, partition_by="domain")
    for at, part in enumerate([cache, other, third]):
        part.expect(todo(6))
        write(part, [2 * at, 2 * at + 1])
    assert cache.absorb(other) is None and "still lacks 2 keys" in caplog.text
    assert cache.missing()["id"].to_pylist() == [4, 5]
    assert_holds(cache.absorb(third), range(6))


@pytest.mark.parametrize(("keep", "declared"), [("first", True), ("last", True), ("last", False)])
def test_differing_rows_change_nothing_until_one_is_chosen(cache, other, keep, declared):
    fill(cache, [0, 1], declared)
    fill(other, [1, 2], declared, salt=5)
    before = contents(cache)
    with pytest.raises(fc.ConflictError, match=r"differing rows, groups or stamps for 1 key \(1\)"):
        cache.absorb(other)
    assert contents(cache) == before
    assert salts(cache.absorb(other, on_conflict=keep)) == {0: 0, 1: 5 * (keep == "last"), 2: 5}


@pytest.mark.parametrize(("keep", "missing"), [("first", [0]), ("last", [])])
def test_a_row_of_another_stamp_does_not_pass_for_the_one_that_is_wanted(cache, other, keep, missing):
    with pytest.raises(ZeroDivisionError):
        cache.build(todo(1), lambda items: 1 / 0, stamp=lambda item: "new")
    other.build(todo(1), encode, stamp=lambda item: "old")
    with pytest.raises(fc.ConflictError):
        cache.absorb(other)
    cache.absorb(other, on_conflict=keep)
    assert cache.missing()["id"].to_pylist() == missing


def test_a_group_is_taken_whole_or_not_at_all(cache, other):
    other.expect([item | {"pair": item["id"] // 2} for item in todo(4)], keep_together="pair")
    write(other, [0, 1, 2])
    cache.absorb(other)
    assert cache.missing()["id"].to_pylist() == [2, 3]
    cache.delete([0, 2, 3])
    assert cache.missing()["id"].to_pylist() == [1]


def test_a_skip_is_taken_unless_there_is_a_row(cache, other):
    def skipping(*keys):
        def encode_some(items):
            if any(item["id"] in keys for item in items):
                raise fc.Skip("too short")
            return encode(items)

        return encode_some

    cache.build(todo(3), skipping(0))
    other.build(todo(4), skipping(1, 3))
    snapshot = cache.absorb(other)
    assert_holds(snapshot, range(3))
    assert snapshot.skipped.to_pylist() == [{"id": 3, "_reason": "too short"}]


@pytest.mark.parametrize("encoding", ["zstd", "int8"])
def test_stored_values_are_not_encoded_again(tmp_path, encoding):
    columns = {"name": str, "x": fc.Tensor("float32", [40], encoding=encoding)}
    ours, theirs = (fc.Cache(tmp_path / name, key="name", columns=columns) for name in ("ours", "theirs"))
    values = np.random.default_rng(0).normal(size=(2, 40)).astype(np.float32)
    expected = theirs.build({"name": ["a", "é"]}, lambda items: {"x": values}).snapshot.get("é")["x"]
    np.testing.assert_array_equal(ours.absorb(theirs).get("é")["x"], expected)
    assert ours.verify(deep=True).ok


@pytest.mark.parametrize(
    ("change", "error", "named"),
    [
        ({"identity": {"model": 2}}, fc.IdentityError, "model"),
        ({"columns": COLUMNS | {"more": int}}, fc.SchemaError, "more"),
        ({"columns": dict(reversed(COLUMNS.items()))}, fc.SchemaError, "different orders"),
        ({"partition_by": None}, fc.SchemaError, "partition_by"),
    ],
)
def test_a_cache_of_another_kind_is_refused(cache, tmp_path, change, error, named):
    unlike = fc.Cache(
        tmp_path / "unlike", **{"key": "id", "columns": COLUMNS, "partition_by": "domain"} | change
    )
    with pytest.raises(error, match=named):
        cache.absorb(unlike)


def test_a_cache_cannot_absorb_itself(cache):
    with pytest.raises(fc.CacheError, match="itself"):
        cache.absorb(cache.path)


def test_a_lack_of_room_is_found_before_any_change(cache, other, monkeypatch):
    fill(cache, [0], True), fill(other, [1], True)
    before = contents(cache)
    monkeypatch.setattr(LocalStore, "free_bytes", lambda self: 10)
    with pytest.raises(StorageError, match="to take in 1 row"):
        cache.absorb(other)
    assert contents(cache) == before


def test_a_damaged_row_is_not_taken(cache, other):
    path, frames = Path(other.build(todo(1), encode).snapshot.files[0]), row(0)["frames"].tobytes()
    path.write_bytes(path.read_bytes().replace(frames, b"\1" + frames[1:]))
    with pytest.raises(fc.CorruptError, match=path.name):
        cache.absorb(other)
    assert cache.status().done == 0


def test_the_command_mirrors_the_method(cache, other):
    fill(cache, [0, 1], True), fill(other, [1, 2], True, salt=5)
    assert "differing rows" in run("absorb", cache.path, other.path, code=1).output
    found = run_json("absorb --on-conflict last", cache.path, other.path)
    assert (found["absorbed"], found["complete"], found["done"]) == (other.path, True, 3)
    assert "has 3 keys" in run("absorb", cache.path, other.path).output


def stop(items):
    raise KeyboardInterrupt


@pytest.mark.parametrize("held", [True, False])
@pytest.mark.parametrize("on_conflict", ["first", "last"])
def test_a_row_with_no_stamp_does_not_pass_for_one_with_ours(cache, other, held, on_conflict):
    other.build(todo(2), salted(1))
    with contextlib.suppress(KeyboardInterrupt):
        cache.build(todo(2), salted(2) if held else stop, stamp="domain")
    with pytest.raises(fc.ConflictError, match="stamps for 2 keys"):
        cache.absorb(other)
    snapshot = cache.absorb(other, on_conflict=on_conflict)
    assert on_conflict == "first" or salts(snapshot) == {0: 1, 1: 1}
    if on_conflict == "last":
        # Their rows take on our stamps only if the recheck passes.
        with pytest.raises(fc.IdentityError):
            cache.build(todo(2), salted(2), stamp="domain", recheck=2)
    else:
        assert salts(cache.build(todo(2), salted(2), stamp="domain").snapshot) == {0: 2, 1: 2}


def episodes(keys):
    return [item | {"episode": item["id"] // 3} for item in todo(keys)]


@pytest.mark.parametrize(("ours", "theirs"), [([0, 1], [0, 1, 2]), ([0], [1, 2]), ([0, 1, 2], [1])])
@pytest.mark.parametrize("on_conflict", ["first", "last"])
def test_no_group_ends_up_with_rows_of_both_caches(cache, other, ours, theirs, on_conflict):
    cache.build(episodes(ours), salted(1), keep_together="episode")
    other.build(episodes([*theirs, 3, 4]), salted(2), keep_together="episode")
    with pytest.raises(fc.ConflictError):
        cache.absorb(other)
    cache.absorb(other, on_conflict=on_conflict)
    found = salts(cache.build(episodes(range(5)), salted(3), keep_together="episode", recheck=0).snapshot)
    chosen, salt = (ours, 1) if on_conflict == "first" else (theirs, 2)
    assert found == dict.fromkeys(range(3), salt if len(chosen) == 3 else 3) | {3: 2, 4: 2}


@pytest.mark.parametrize(("forced_there", "warned"), [([], "2 rows"), ([2], "1 row "), ([2, 3], None)])
def test_rows_that_a_force_has_not_reached_are_pointed_out(cache, other, caplog, forced_there, warned):
    cache.build(todo(2), encode, force="fix")
    other.build(todo([2, 3]), encode)
    if forced_there:
        other.build(todo(forced_there), encode, force="fix")
    cache.absorb(other)
    assert f"force='fix', but takes in {warned}" in caplog.text if warned else "force=" not in caplog.text


def test_caches_that_group_a_key_differently_are_refused(cache, other):
    cache.expect(episodes(range(2)), keep_together="episode")
    other.build([item | {"episode": item["id"]} for item in todo(2)], encode, keep_together="episode")
    with pytest.raises(fc.ConflictError, match=r"1 key \(1\) in different groups"):
        cache.absorb(other, on_conflict="last")


def test_a_restamped_group_is_taken_though_one_of_its_rows_is_the_same(cache, other):
    cache.build(episodes(range(2)), salted(0), stamp=lambda item: "old", keep_together="episode")
    other.build(
        episodes(range(2)),
        lambda items: [row(item["id"], item["id"]) for item in items],
        stamp=lambda item: "new",
        keep_together="episode",
    )
    assert salts(cache.absorb(other, on_conflict="last")) == {0: 0, 1: 1}


@pytest.mark.parametrize("moment", ["open_ledger", "_take"])
def test_files_that_gc_takes_from_the_other_meanwhile_are_no_damage(cache, other, monkeypatch, caplog, moment):
    other.build(todo(6), encode, batch_size=2, commit_seconds=0)
    original = getattr(absorb, moment)

    def overtaken(*arguments):
        monkeypatch.setattr(absorb, moment, original)
        other.compact()
        other.gc(dry_run=False, retention_days=0)
        return original(*arguments)

    monkeypatch.setattr(absorb, moment, overtaken)
    assert_holds(cache.absorb(other), range(6))
    assert "has lost" not in caplog.text


def test_a_file_that_the_other_has_lost_is_named(cache, other, caplog):
    [path] = other.build(todo(1), encode).snapshot.files
    Path(path).unlink()
    assert cache.absorb(other) is None
    assert "has lost 'data/" in caplog.text
