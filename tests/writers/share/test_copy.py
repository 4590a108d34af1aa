"""A copy holds exactly the snapshot's rows, whatever interrupts it, and is a cache like any other."""

import contextlib
import itertools
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import duckdb
import numpy as np
import pyarrow.parquet as pq
import pytest
from fault_store import Crashes, InterceptedStore, failing, restored
from support import COLUMNS, assert_holds, encode, ids, row, run, run_json, todo, write
from web_servers import WebServer

import featcache as fc
from featcache.format.manifests.commits import Failure, publish_commit
from featcache.format.storage.local import LocalStore
from featcache.writers import progress

KEYS = [key for key in range(24) if key != 3]
GROUPED = {"stamp": "rev", "keep_together": "group", "recheck": 0}


def never(items):
    raise AssertionError(f"{items} were encoded")


def work(keys=KEYS, newer=(6,)):
    return [item | {"rev": "ab"[item["id"] in newer], "group": item["id"] // 2} for item in todo(keys)]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Its folder also holds a deleted row and replaced ones, and its rows come from several versions."""
    cache = fc.Cache(
        tmp_path_factory.mktemp("source") / "cache",
        key="id",
        columns=COLUMNS,
        partition_by="domain",
        identity={"model": "v1"},
        metadata={"rate": 50},
    )
    cache.build(work(range(24), ()), encode, **GROUPED)
    cache.delete([3])
    return cache.build(work(), encode, **GROUPED).snapshot


def folder_of(snapshot):
    return Path(snapshot._source.header.url)


def globbed(folder):
    rows = duckdb.sql("SELECT id FROM read_parquet($1) ORDER BY id", params=[f"{folder}/data/**/*.parquet"])
    return [key for (key,) in rows.fetchall()]


def stored(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_is_copy(folder, keys):
    assert globbed(folder) == list(keys) and len(fc.open(folder)) == len(keys)
    assert not [name for name in stored(folder) if re.match(r"work/|(data|lists)/.*\.tmp", name)]


def test_a_copy_has_the_live_files_unchanged_and_no_others(source, tmp_path):
    before = stored(folder_of(source))
    copy = source.copy(tmp_path / "copy")
    assert len(list(folder_of(source).glob("data/*/[1-9]*"))) > len(source.files)
    assert_is_copy(tmp_path / "copy", KEYS)
    assert_holds(copy, KEYS)
    assert [Path(file).read_bytes() for file in copy.files] == [
        Path(file).read_bytes() for file in source.files
    ]
    assert (copy.identity, copy.metadata, copy.version) == (source.identity, source.metadata, source.version)
    options = {"batch_size": 4, "shuffle": "blocks", "seed": 1}
    assert ids(copy.plan().batches(**options)) == ids(source.plan().batches(**options))
    assert copy.plan().fingerprint == source.plan().fingerprint
    assert stored(folder_of(source)) == before
    cache = fc.Cache(tmp_path / "copy")
    assert cache.verify(deep=True).ok and cache.gc(retention_days=0).files == []


@pytest.mark.parametrize("where", [None, "id < 20"])
def test_a_build_on_the_copy_has_nothing_to_do_until_a_stamp_changes(source, tmp_path, where):
    source.copy(tmp_path / "copy", where=where)
    cache, keys = fc.Cache(tmp_path / "copy"), KEYS if where is None else KEYS[:19]
    assert cache.build(work(keys), never, **GROUPED).snapshot.version == source.version
    # Key 6 was written late in the source's history, and takes key 7, the rest of its group, with it.
    report = cache.build(work(keys, ()), lambda items: [row(i["id"], 1) for i in items], **GROUPED)
    assert report.encoded == 2 and report.snapshot.take([6, 7, 8])["pooled"][:, 2].tolist() == [1, 1, 0]


def test_rows_from_late_versions_can_be_deleted_and_forced_in_the_copy(source, tmp_path):
    source.copy(tmp_path / "copy")
    cache = fc.Cache(tmp_path / "copy")
    cache.delete([6, 7])
    assert len(fc.open(cache.path)) == len(KEYS) - 2
    assert cache.build(work(), encode, force="again", **GROUPED).encoded == len(KEYS)
    fc.open(cache.path).copy(tmp_path / "second")
    assert fc.Cache(tmp_path / "second").build(work(), never, force="again", **GROUPED).encoded == 0


def test_where_rewrites_only_the_files_that_it_cuts_and_leaves_no_trace_of_other_keys(source, tmp_path):
    copy = source.copy(tmp_path / "copy", where="domain = 'talk' OR id = $one", params={"one": 9})
    keys = [key for key in KEYS if key % 3 == 1 or key == 9]
    assert_holds(copy, keys)
    assert globbed(tmp_path / "copy") == keys
    whole = {Path(file).name for file in copy.files} & {Path(file).name for file in source.files}
    assert whole == {Path(file).name for file in source.files if "domain-talk" in file}
    for table in map(pq.read_table, (tmp_path / "copy/lists").iterdir()):
        assert "id" not in table.column_names or table["id"].to_pylist() == keys


def test_columns_keeps_the_key_and_drops_the_rest(source, tmp_path):
    copy = source.copy(tmp_path / "copy", columns=["pooled"], where="T > 5")
    keys = [key for key in KEYS if len(row(key)["frames"]) > 5]
    assert list(copy.columns) == ["id", "pooled"] and globbed(tmp_path / "copy") == keys
    assert copy.take(keys)["pooled"].tolist() == [row(key)["pooled"].tolist() for key in keys]
    assert not [name for name in stored(tmp_path / "copy") if "talk" in name]
    cache = fc.Cache(tmp_path / "copy")
    assert cache.verify(deep=True).ok and cache.build(work(keys), never, **GROUPED).encoded == 0


@pytest.mark.parametrize("encoding", ["int8", "zstd"])
def test_tensors_are_copied_as_stored(tmp_path, encoding):
    tensor = fc.Tensor("float32", ["T", 40], encoding=encoding, nullable=True)
    cache = fc.Cache(tmp_path / "cache", key="id", columns={"id": int, "note": str, "x": tensor})
    values = [None, *np.random.default_rng(0).normal(size=(9, 3, 40)).astype("float32")]
    with cache.writer() as writer:
        writer.add_batch([{"id": key, "note": "n", "x": x} for key, x in enumerate(values)])
    source = cache.merge()
    copy = source.copy(tmp_path / "copy", columns="x", where="id < 8")
    assert pq.read_table(copy.files)["x"].to_pylist() == pq.read_table(source.files)["x"].to_pylist()[:8]
    assert copy.columns["x"] == tensor and fc.Cache(tmp_path / "copy").verify(deep=True).ok


def test_skips_carry_over_unless_rows_are_left_out(cache, tmp_path):
    cache.expect(todo(5))
    write(cache, range(4))
    publish_commit(cache._header, "build", "someone", [], [Failure((4,), "too short", 1, True)])
    copy = cache.merge().copy(tmp_path / "copy")
    assert copy.skipped.to_pylist() == [{"id": 4, "_reason": "too short"}]
    assert fc.Cache(tmp_path / "copy").build(todo(5), never).snapshot.skipped == copy.skipped
    part = fc.open(tmp_path / "copy").copy(tmp_path / "part", where="id < 3")
    assert (part.keys(), len(part.skipped)) == ([0, 1, 2], 0)
    assert fc.Cache(tmp_path / "part").verify(deep=True).ok


def test_partial_open_empty_and_pinned_snapshots_are_copied(cache, tmp_path, caplog):
    write(cache, range(4))
    assert_holds(fc.open(cache.path, partial=True).copy(tmp_path / "open"), range(4))
    write(fc.Cache(tmp_path / "open"), [4])
    assert len(fc.Cache(tmp_path / "open").merge()) == 5
    pinned = cache.build(work(range(6)), encode, **GROUPED).snapshot
    pinned.plan().save(tmp_path / "plan")
    cache.expect(todo(9))
    assert_holds(fc.open(cache.path, partial=True).copy(tmp_path / "partial"), range(6))
    assert (
        "is unfinished" in caplog.text and "an unfinished cache" in (tmp_path / "partial/README.md").read_text()
    )
    assert len(pinned.copy(tmp_path / "empty", where="false")) == len(fc.open(tmp_path / "empty")) == 0
    cache.gc(dry_run=False, retention_days=0)
    pinned.copy(tmp_path / "pinned")
    assert "is gone" in caplog.text
    assert fc.Cache(tmp_path / "pinned").build(work(range(6)), never, **GROUPED).encoded == 0


@pytest.mark.parametrize("options", [{}, {"columns": "pooled"}])
def test_damage_in_the_source_is_not_handed_on(source, tmp_path, options):
    damaged = fc.open(shutil.copytree(folder_of(source), tmp_path / "cache"))
    file = next(file for file in map(Path, damaged.files) if row(10)["frames"].tobytes() in file.read_bytes())
    file.write_bytes(file.read_bytes().replace(row(10)["frames"].tobytes(), row(10, 1)["frames"].tobytes()))
    with pytest.raises(fc.CorruptError, match=f"cache/data/.*{file.name} is damaged"):
        damaged.copy(tmp_path / "copy", **options)
    with pytest.raises(fc.CacheError, match="a copy that has not finished"):
        fc.open(tmp_path / "copy")


@pytest.mark.parametrize("folder", ["data", "lists"])
def test_a_file_that_is_stored_wrongly_is_noticed_and_written_again(source, tmp_path, folder):
    def spoil(verb, path, call):
        result = call()
        if verb == "finish" and path.startswith(folder):
            with open(tmp_path / "copy" / path, "r+b") as file:
                file.write(b"PAR2")
        return result

    with pytest.raises(fc.StorageError, match="does not read back"):
        source.copy(InterceptedStore(tmp_path / "copy", spoil))
    source.copy(tmp_path / "copy")
    assert fc.Cache(tmp_path / "copy").verify(deep=True).ok


@pytest.mark.parametrize("stride", [7, pytest.param(1, marks=pytest.mark.full)])
def test_a_copy_that_fails_at_any_step_is_no_cache_and_then_resumes(source, tmp_path, stride):
    for step in itertools.count(0, stride):
        folder = tmp_path / str(step)
        with contextlib.suppress(fc.StorageError):
            source.copy(failing(folder, step, after=step % 2), where="id < 20")
            break
        if not (folder / "cache.json").exists():
            with pytest.raises(fc.CacheError, match="has not finished|is not a cache"):
                fc.open(folder)
        source.copy(folder, where="id < 20")
        assert_is_copy(folder, KEYS[:19])
    assert step > 20


@pytest.mark.full
def test_a_copy_resumes_from_any_disk_that_a_kill_or_a_power_cut_leaves(cache, tmp_path, monkeypatch):
    source = cache.build(todo([0, 1, 3]), encode).snapshot
    (tmp_path / "copy").mkdir()
    with monkeypatch.context() as patch:
        patch.setattr("featcache.writers.share.files.FILES_AT_ONCE", 1)
        crashes = Crashes(tmp_path / "copy", patch)
        source.copy(crashes.store, where="id < 3")
    crashes.close()
    assert len(crashes.disks) > 15 and "cache.json" in crashes.durable()
    for at, disk in enumerate([*crashes.disks.values(), crashes.durable()]):
        assert_holds(source.copy(restored(disk, tmp_path / str(at)), where="id < 3"), [0, 1])
        assert_is_copy(tmp_path / str(at), [0, 1])


KILLED = """
import os, signal, sys
import featcache as fc
from featcache.writers.share import files
check, seen, files.FILES_AT_ONCE = files.check_written, [], 1
def check_or_die(store, file):
    seen.append(check(store, file))
    if len(seen) == 3:
        os.kill(os.getpid(), signal.SIGKILL)
files.check_written = check_or_die
fc.open(sys.argv[1]).copy(sys.argv[2], columns=["domain", "pooled"])
"""


def test_after_a_kill_finished_files_are_kept_and_the_one_in_hand_is_removed(source, tmp_path):
    killed = subprocess.run([sys.executable, "-c", KILLED, folder_of(source), tmp_path / "copy"])
    left = set((tmp_path / "copy/data").rglob("[1-9]*.parquet"))
    assert killed.returncode == -signal.SIGKILL and len(left) == 3
    assert [(each["name"], each["state"]) for each in run_json("ls", tmp_path)] == [("copy", "copying")]
    for attempt, message in [
        (lambda: fc.Cache(tmp_path / "copy", key="id", columns=COLUMNS), "has not finished"),
        (lambda: source.copy(tmp_path / "copy"), "an unfinished copy of another"),
    ]:
        with pytest.raises(fc.CacheError, match=message):
            attempt()
    copy = source.copy(tmp_path / "copy", columns=["pooled", "domain"])
    assert len(left & set(map(Path, copy.files))) == 2
    assert_is_copy(tmp_path / "copy", KEYS)


@pytest.mark.parametrize("stride", [11, pytest.param(1, marks=pytest.mark.full)])
def test_a_copy_that_another_process_overtakes_at_any_step_ends_as_the_same_copy(cache, tmp_path, stride):
    source = cache.build(todo([0, 1, 3]), encode).snapshot
    for step in itertools.count(0, stride):
        folder, calls, others = tmp_path / str(step), itertools.count(), []

        def overtake(verb, path, call, folder=folder, calls=calls, others=others, step=step):
            if next(calls) == step:
                others.append(source.copy(folder, where="id < 3"))
            return call()

        copy = source.copy(InterceptedStore(folder, overtake), where="id < 3")
        if not others:
            break
        assert_is_copy(folder, [0, 1])
        assert copy._source.header.uuid == others[0]._source.header.uuid and (folder / "README.md").exists()
        assert fc.Cache(folder).gc(retention_days=0).files == []
    assert step > 20


def test_copying_again_changes_nothing_and_other_folders_are_refused(source, tmp_path):
    source.copy(tmp_path / "copy")
    before = stored(tmp_path / "copy")
    assert len(source.copy(tmp_path / "copy")) == len(KEYS)
    (tmp_path / "notes/data").mkdir(parents=True)
    (tmp_path / "notes/data/mine.parquet").write_text("mine")
    (tmp_path / "notes/link").symlink_to(folder_of(source))
    for dest, options, message in [
        (tmp_path / "copy", {"where": "id > 0"}, "holds another cache"),
        (tmp_path / "notes", {}, "holds other files"),
        (folder_of(source), {}, "the cache being copied"),
        (folder_of(source) / "data/copy", {}, "inside it"),
        (tmp_path / "notes/link/data/copy", {}, "inside it"),
        (tmp_path / "notes/data/mine.parquet", {}, "part of this path is a file"),
        (tmp_path / "new", {"columns": "poled"}, "Did you mean 'pooled'"),
        (tmp_path / "new", {"columns": "T"}, "is an axis"),
        (tmp_path / "new", {"where": "nope > 1"}, "nope"),
    ]:
        with pytest.raises(fc.CacheError, match=message):
            source.copy(dest, **options)
    assert stored(tmp_path / "copy") == before and sorted(os.listdir(tmp_path)) == ["copy", "notes"]
    fc.Cache(tmp_path / "copy").delete([0, 1])
    with pytest.raises(fc.CacheError, match="has changed since"):
        source.copy(tmp_path / "copy")


def test_a_disk_that_is_too_small_is_refused_before_any_data_is_written(source, tmp_path, monkeypatch):
    monkeypatch.setattr(LocalStore, "free_bytes", lambda store: 100)
    with pytest.raises(fc.StorageError, match="has 100 free"):
        source.copy(tmp_path / "copy")
    assert not list(tmp_path.rglob("*.parquet"))


def test_progress_counts_the_bytes(source, tmp_path, monkeypatch, capsys):
    monkeypatch.delenv("FEATCACHE_PROGRESS")
    monkeypatch.setattr(progress, "LINE_SECONDS", 0)
    source.copy(tmp_path / "copy")
    size = sum(map(os.path.getsize, source.files))
    assert f"Copying to {tmp_path}/copy: {size:,} of {size:,} bytes" in capsys.readouterr().err


def test_a_copy_goes_through_buckets_and_a_web_server(source, remote, tmp_path):
    first = source.copy(f"{remote.url}/first", storage_options=remote.options)
    first.copy(f"{remote.url}/second", where="id > 0").copy(tmp_path / "site")
    with WebServer(tmp_path) as server:
        served = fc.open(f"{server.url}/site")
        assert_holds(served.copy(tmp_path / "download"), KEYS[1:])
        with pytest.raises(fc.StorageError, match="read-only"):
            served.copy(f"{server.url}/other")
    assert_is_copy(tmp_path / "download", KEYS[1:])


def test_the_command_copies_a_version_some_rows_or_what_there_is(source, remote, tmp_path, monkeypatch):
    for name, value in remote.environment.items():
        monkeypatch.setenv(name, value)
    sent = run_json("copy", folder_of(source), remote.url)
    assert sent == {"path": remote.url, "version": source.version, "rows": 23, "files": len(source.files)}
    assert "4 rows" in run("copy -c pooled --where 'id < 5'", remote.url, tmp_path / "some").stdout
    assert list(fc.open(tmp_path / "some").columns) == ["id", "pooled"]
    assert_is_copy(tmp_path / "some", [0, 1, 2, 4])
    assert "holds another cache" in run("copy", remote.url, tmp_path / "some", code=1).output
    assert run_json("copy", f"{folder_of(source)}@2", tmp_path / "old")["rows"] == 24
    fc.Cache(tmp_path / "old").expect(todo(30))
    run("copy", tmp_path / "old", tmp_path / "partial", code=3)
    run("copy --partial", tmp_path / "old", tmp_path / "partial")
    assert_is_copy(tmp_path / "partial", range(24))


def test_a_cache_that_was_copied_over_another_does_not_serve_the_old_rows(tmp_path):
    old, new = (fc.Cache(tmp_path / name, key="id", columns={"id": int}, identity=name) for name in "ab")
    for cache, rows in ((old, 1), (old, 2), (new, 3)):
        cache.build({"id": range(rows)}, lambda items: items)
    shutil.copytree(new.path, old.path, dirs_exist_ok=True)
    with pytest.raises(fc.IdentityError, match="belongs to another cache"):
        fc.open(old.path)
