import csv
import glob
import io
import json
import os
import shutil
import subprocess
import sys

import duckdb
import numpy as np
import pyarrow.parquet as pq
import pytest
from support import COLUMNS, DOMAINS, assert_holds, encode, length, row, run, run_json, todo, write

import featcache as fc
from featcache.cli.main import main
from featcache.format.storage.locations import open_store
from featcache.readers.batches.options import BatchOptions

NASTY = "=cmd\x1b[2J\x9b\u202e\x7f\nx"


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    path = tmp_path_factory.mktemp("cli") / "c"
    cache = fc.Cache(path, key="id", columns=COLUMNS, partition_by="domain", identity={"model": {"layer": 3}})
    cache.expect(todo(12))
    write(cache, range(6))
    write(cache, range(6, 12))
    cache.merge()
    return path


@pytest.fixture(autouse=True)
def here(built, tmp_path, monkeypatch):
    """A folder that holds `c`, a cache of 12 rows in 6 files, complete at version 2."""
    shutil.copytree(built, tmp_path / "c")
    monkeypatch.chdir(tmp_path)


def lines(line, **options):
    return [" ".join(each.split()) for each in run(line, **options).stdout.splitlines()]


def save(name, text, encoding="utf-8"):
    with open(name, "w", encoding=encoding, newline="") as file:
        file.write(text)


def test_help_has_examples_and_loads_no_heavy_library():
    for name in main.commands:
        assert f"Examples:\n  featcache {name} " in run(f"{name} --help").stdout
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "featcache", "--help"], capture_output=True
    )
    assert all(f"\n  {name} ".encode() in done.stdout for name in main.commands)
    loaded = {line.split("|")[-1].strip() for line in done.stderr.decode().splitlines()}
    assert "click" in loaded and not loaded & {"numpy", "pyarrow", "duckdb", "torch", "tqdm"}


def test_info_shows_schema_identity_sizes_and_versions():
    shown = lines("info c")
    assert shown[1].startswith("Version 2 is complete: 12 rows, ")
    assert {"id int64 key", "frames float32[T, 3] finite, as list", "T int64 axis", "model.layer 3"} <= {*shown}
    found = run_json("info c")
    assert found["bytes"] == sum(map(os.path.getsize, fc.open("c").files))
    assert [(p["partition"]["domain"], p["rows"]) for p in found["partitions"]] == [
        (d, 4) for d in sorted(DOMAINS)
    ]
    assert [(v["operation"], v["rows"]) for v in found["versions"]] == [("expect", None), ("merge", 12)]
    assert not run_json("info c@1")["complete"]


def test_info_on_a_plan_shows_stages_and_shares_even_without_its_cache():
    even, odd = (fc.open("c").plan(where=f"id % 2 = {n}") for n in (0, 1))
    mixed = fc.mix({"even": (even, 3), "odd": (odd, 1)}, rows=40, seed=0)
    fc.stages({"warm": even, "main": mixed}).save("p")
    assert run_json("head p -n 1 -c _stage,id") == [{"_stage": "warm", "id": even[0]["id"]}]
    shutil.rmtree("c")
    assert {"warm 0 6", "main 6 40 even 75.0%, odd 25.0%"} <= {*lines("info p")}


def test_an_unfinished_cache_is_reported_listed_and_refused_until_merged():
    def fails_on_14(items):
        return encode(items) if items[0]["id"] != 14 else 1 / 0

    cache = fc.Cache("c")
    cache.build(todo(15), fails_on_14, batch_size=1, on_error="record")
    assert "has 14 of 15 keys (93.3%): 1 missing, of which 1 failed" in lines("status c")[0]
    assert "domain=song 4 1 1" in lines("status c")
    assert lines("status c --missing --format csv") == ["id", "14"]
    assert "ZeroDivisionError" in run_json("status c --failed")[0]["_error"]
    for command in "merge c", "head c", "view c", "export c out", "sql c 'FROM c'":
        assert "1 of 15 keys is missing (14)" in run(command, code=3).stderr
    assert len(run_json("head c -n 99 --partial")) == 14
    assert run_json("sql c@2 'SELECT count(*) AS n FROM c'") == [{"n": 12}]
    write(cache, [14])
    assert "is not merged" in lines("status c")[0]
    assert run_json("merge c")["rows"] == 15


def test_watch_follows_a_build_until_it_is_complete(monkeypatch):
    cache = fc.Cache("c")
    cache.expect(todo(13))
    monkeypatch.setattr("featcache.cli.status.sleep", lambda _: (write(cache, [12]), cache.merge()))
    assert [json.loads(line)["missing"] for line in lines("status c --watch --json")] == [1, 0]


def test_merge_names_a_conflict_and_settles_it_when_told_how():
    write(fc.Cache("c"), range(12), salt=1)
    assert "differing rows for 12 keys" in run("merge c", code=1).stderr
    run("merge c --on-conflict last")
    assert_holds(fc.open("c"), range(12), salt=1)


def test_head_shows_tensors_in_short():
    assert lines("head c -n 2 -c id,frames") == [
        "id frames",
        "-- " + "-" * len("float32[2, 3] 300 301 302 ..."),
        "0 float32[1, 3] 0 1 2",
        "3 float32[2, 3] 300 301 302 ...",
    ]


def test_sql_gives_the_same_rows_in_every_format():
    save("labels.csv", "\ufeffid;label\r\n1;a,b\r\n2;\r\n")
    save("q.sql", "SELECT id, label, pooled FROM c JOIN l USING (id) WHERE id < $n ORDER BY id;", "utf-16")
    command = "sql c q.sql -t l=labels.csv -p n=5"
    wanted = [
        {"id": n, "label": label, "pooled": row(n)["pooled"].tolist()} for n, label in [(1, "a,b"), (2, None)]
    ]
    assert run_json(command) == list(map(json.loads, lines(f"{command} --format jsonl"))) == wanted
    assert lines(command)[2:] == ["1 a,b [1, 0, 0, 1]", "2 NULL [2, 0, 0, 1]"]
    assert lines(f"{command} --format csv")[1:] == [
        '1,"a,b","[1.0, 0.0, 0.0, 1.0]"',
        '2,,"[2.0, 0.0, 0.0, 1.0]"',
    ]
    run(f"{command} -o out.parquet")
    assert pq.read_table("out.parquet").to_pylist() == wanted


def test_values_that_json_lacks_keep_their_meaning():
    query = "SELECT sum(1) a, 0.5 b, ['nan'::DOUBLE] c, 'ab'::BLOB d, '2024-01-31 00:00:00.000000001'::TIMESTAMP_NS e"
    found = json.loads(
        run("sql - --json -p f=007 -p g=1.5 -p \"h='7'\"", input=f"{query}, $f f, $g g, $h h").stdout
    )
    assert [*found[0].values()] == [1, 0.5, ["NaN"], "6162", "2024-01-31 00:00:00.000000001", "007", 1.5, "7"]
    assert run_json("sql 'SELECT 1 WHERE false'") == []
    assert run_json("sql 'SELECT INTERVAL 3 DAY AS x'")[0]["x"]["days"] == 3


def test_stored_text_stays_text_in_terminals_and_spreadsheets():
    described = {"identity": {NASTY: NASTY}, "metadata": [NASTY]}
    cache = fc.Cache("n", key="=k", columns={"=k": str, "p": str, "x": int}, partition_by="p", **described)
    with cache.writer(name=NASTY) as writer:
        writer.add({"=k": NASTY, "p": NASTY, "x": -1})
    cache.merge()
    for command in "info n", "status n", "head n", "sql n 'FROM c'":
        for shown in run(command).stdout, run(f"{command} --json").stdout:
            assert shown.replace("\n", "").isprintable() and "[2J" in shown
    assert run("sql n 'SELECT p::INT FROM c'", code=1).stderr.replace("\n", "").isprintable()
    assert run_json("head n")[0]["p"] == NASTY
    cells = list(csv.reader(io.StringIO(run("sql n 'FROM c' --format csv").stdout)))
    assert cells == [["'=k", "p", "x"], [f"'{NASTY}", f"'{NASTY}", "-1"]]


def test_a_view_gives_bare_duckdb_the_rows_whatever_the_folder_is_called():
    os.rename("c", folder := "id=7 it's [a]*\x1b")
    statement = run("view --macros --name 'my \"view'", folder).stdout
    with duckdb.connect() as bare:
        found = bare.execute(
            f'{statement} SELECT id, T, rand(0, id) < 1 FROM "my ""view" ORDER BY id'
        ).fetchall()
    assert found == [(key, length(key), True) for key in range(12)]


def test_a_sql_file_becomes_a_saved_plan():
    save("w.sql", "SELECT id AS clip, w.start, w.stop FROM c, windows(T, $size, 8) w ORDER BY id DESC, start")
    command = (
        "plan w.sql p -t c=c -p size=8 --fetch 'x=c.frames on=clip span=start,stop stride=2 dtype=float64'"
    )
    assert "clip < 11" in run(f"{command} --require 'clip < 11'", code=1).stderr and not os.path.exists("p")
    found, plan = run_json(command), fc.Plan.load("p")
    assert found["examples"] == len(plan) == sum(length(key) // 8 for key in range(12))
    assert found["unused"] == {"c": sum(length(key) < 8 for key in range(12))}
    np.testing.assert_array_equal(plan[1]["x"], row(11)["frames"][8:16:2].astype("float64"), strict=True)
    assert run_json("sql p 'SELECT max(_position) + 1 AS n FROM c'") == [{"n": len(plan)}]


def test_check_reports_on_a_plan_and_a_failure_replaces_the_report():
    fc.open("c").plan().save("p")
    shown = run("check p --batch-size 5 --shuffle full --report r.json").stdout
    with open("r.json") as file:
        report = json.load(file)
    assert report["ok"] and report["epoch"]["steps"] == 3 and "3 steps" in shown
    assert run_json("check c --budget T 40")["options"]["budget"] == ["T", 40]
    shutil.rmtree("c")
    run("check p --report r.json", code=1)
    with open("r.json") as file:
        assert json.load(file)["ok"] is False


def test_check_takes_every_option_of_batches_that_is_not_a_function():
    flags = {param.name for param in main.get_command(None, "check").params}
    assert set(BatchOptions.__annotations__) - flags == {"transform", "collate"}
    found = run_json(
        "check c --batch-size 5 --shuffle blocks --block-rows 4 --remainder drop --rank 1 --world-size 2 --checksums"
    )
    assert found["epoch"]["steps"] == 1
    assert found["options"].items() >= {"block_rows": 4, "rank": 1, "checksums": True}.items()


def test_damage_is_named_with_its_keys_and_repaired():
    assert run_json("verify c --deep")["ok"]
    with open(path := fc.open("c").files[0], "r+b") as file:
        file.seek(file.read().index(row(3)["frames"].tobytes()))
        file.write(b"\1")
    run("verify c")
    assert run_json("verify c --deep", code=4)["damage"][0]["keys"] == [{"id": 3}]
    assert os.path.basename(path) in run("export c out", code=4).stderr and not glob.glob("out/*")
    assert "1 key (3)" in run("repair c").stdout
    assert run_json("status c --missing") == [{"id": 3}]


def test_compact_then_gc_deletes_only_when_told_to():
    old = fc.open("c").files
    assert run_json("compact c --order-by 'id DESC'")["files"] == 3
    assert run_json("head c -n 1")[0]["id"] == 9
    assert run_json("diff c@2 c")["different"] is False
    assert "dry run" in run("gc c --retention-days 0").stdout and all(map(os.path.exists, old))
    assert run_json("gc c --retention-days 0 --yes")["deleted"] and not any(map(os.path.exists, old))
    assert_holds(fc.open("c"), range(12))


def test_diff_names_identity_fields_and_keys():
    other = fc.Cache("d", key="id", columns=COLUMNS, partition_by="domain", identity={"model": {"layer": 6}})
    write(other, [*range(1, 11), 20])
    write(other, [11], salt=1)
    other.merge()
    wanted = ["identity: model.layer: 3 -> 6", "added: 1 key (20)", "removed: 1 key (0)", "changed: 1 key (11)"]
    assert lines("diff c d", code=5) == wanted
    assert lines("diff c d --keys --format csv", code=5) == [
        "id,_change",
        "0,removed",
        "11,changed",
        "20,added",
    ]
    save("ids.csv", "id\n0\n")
    run("import ids.csv e --key id")
    run("import --key id", shutil.copy("ids.csv", "copy.csv"), "f")
    run("diff e f")
    found = run_json("diff c e", code=5)
    assert (found["removed"], found["changed"]) == (11, None)


def test_import_shows_the_schema_and_its_notes():
    save("a.jsonl", '{"_id": "x", "v": [1.5]}\n{"_id": "y", "v": []}\n')
    done = run("import a.jsonl out --key _id")
    assert "Found 2 rows in the format jsonl." in done.stdout and "float64[v_len]" in done.stdout
    assert "Note: Column '_id' is called 'id'" in done.stderr
    assert run_json("import a.jsonl out --key _id")["rows"] == 2


@pytest.mark.parametrize(
    ("command", "code", "message"),
    [
        *[
            (f"{name} nowhere", 1, "is not a cache")
            for name in ("info", "status", "head", "merge", "verify", "gc")
        ],
        ("info c/cache.json", 1, "cache.json"),
        ("info c@9", 1, "has no version 9"),
        ("head c -c frame", 1, "Did you mean 'frames'"),
        ("sql c 'SELECT nope FROM c'", 1, "columns available"),
        ("sql c 'SELECT 1 a, 2 a' --json", 1, "2 columns named 'a'"),
        ("sql c absent.sql", 1, "absent.sql"),
        ("sql 'FROM l' -t l=absent.csv", 1, "absent.csv"),
        ("sql 'FROM l' -t labels.csv", 2, "NAME=PATH"),
        ("sql 'SELECT 1' -o no/where.csv", 1, "no/where.csv"),
        ("sql 'SELECT 1' -o out.xlsx", 2, "Give --format"),
        ("plan q.sql p --fetch 'x=c.frames step=2'", 2, "stride=N"),
        ("sql 'SELECT INTERVAL 1 DAY' -o out.parquet", 1, "CAST that column"),
        ("import c c", 1, "both the source and the destination"),
        ("import absent out", 1, "no files"),
        ("import c out", 1, "is a cache already"),
        ("export c c", 1, "holds other files"),
        ("info ftp://nowhere.invalid/c", 1, "Give s3://"),
    ],
)
def test_a_mistake_gets_a_message_and_an_exit_code(command, code, message):
    done = run(command, code=code)
    assert message in done.stderr and not done.stdout
    assert sorted(os.listdir()) == ["c"]


def test_a_closed_pipe_ends_the_command_quietly():
    command = [sys.executable, "-m", "featcache", "sql", "FROM range(200000)"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline().strip() == b"range"
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)


@pytest.mark.full
def test_every_path_can_be_a_url(remote, monkeypatch):
    for name, value in remote.options.items():
        monkeypatch.setenv(f"AWS_{name.upper()}", value)
    url, store = remote.url, open_store(remote.url, remote.options)
    store.put("labels.csv", b"id,label\n1,a\n")
    store.put("q.sql", b"SELECT label, frames FROM c JOIN l USING (id)")
    for format, source in ("parquet", "parquet"), ("webdataset", "webdataset/*.tar"):
        run(f"export c {url}/{format} --format {format}")
        assert run_json(f"import {url}/{source} {url}/from-{format} --key id")["rows"] == 12
    cache = f"{url}/from-parquet"
    run(f"plan {url}/q.sql {url}/p -t c={cache}@2 -t l={url}/labels.csv")
    assert run_json(f"head {url}/p") == [{"label": "a", "frames": "float32[8, 3] 100 101 102 ..."}]
    run(f"sql {cache} 'SELECT sum(T) AS n FROM c' -o {url}/n.csv")
    assert store.read("n.csv") == b"n\n%d\n" % sum(map(length, range(12)))
    assert run_json(f"info {cache}")["pins"] == [2]


def test_a_cache_of_links_is_read_with_the_flag_that_the_error_names():
    shutil.copytree("c", "links", copy_function=lambda source, link: os.symlink(os.path.abspath(source), link))
    for line in "info links", "head links", "verify links --deep", "sql links 'FROM c'", "status links":
        assert "--follow-links" in run(line, code=4).stderr
        run(line, "--follow-links")
    assert run_json("ls links --follow-links")[0]["rows"] == 12


def test_the_newest_complete_version_is_read_while_keys_are_missing():
    fc.Cache("c").expect(todo(13))
    run("head c", code=3)
    assert run_json("sql c@complete 'SELECT count(*) AS n FROM c'") == [{"n": 12}]


def test_status_counts_and_lists_skipped_keys():
    def picky(items):
        if any(item["id"] == 12 for item in items):
            raise fc.Skip("too short")
        return encode(items)

    fc.Cache("c").build(todo(14), picky)
    assert "Left out: 1 key (--skipped says why)." in lines("status c")
    assert run_json("status c --skipped") == [{"id": 12, "_reason": "too short"}]
