"""What a snapshot, a notebook, `ls` and `plot` show of a cache."""

import os
from collections import Counter
from html.parser import HTMLParser

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image
from support import COLUMNS, encode, length, row, run, run_json, todo, write

import featcache as fc

MARKUP = '<img src=x onerror="alert(1)"></td><script>$x$\x1b'
SPELLED = MARKUP.replace("\x1b", "\\x1b")


def rendered(value):
    """The pieces of text that a browser would show. Only our own tags may be there."""
    texts = []

    class Reader(HTMLParser):
        def handle_starttag(self, tag, attributes):
            assert tag in ("div", "p", "b", "br", "table", "tr", "th", "td")

        def handle_data(self, data):
            texts.append(data)

    Reader().feed(value._repr_html_())
    return texts


def test_a_snapshot_tells_its_keys_and_columns(snapshot, tmp_path):
    assert snapshot.key == ("id",) and snapshot.keys() == list(range(101))
    assert snapshot.columns == COLUMNS | {"id": pa.int64(), "domain": pa.string()}
    assert 100 in snapshot and np.int32(0) in snapshot
    assert not any(key in snapshot for key in (101, -1, 2**70, "x", None, 0.5, (1, 2), object()))
    twin = fc.Cache(tmp_path, key=snapshot.key, columns=snapshot.columns).build(todo(3), encode).snapshot
    assert twin.columns == snapshot.columns


def test_keys_of_several_columns_are_tuples(tmp_path):
    cache = fc.Cache(tmp_path, key=["a", "b"], columns={"a": str, "b": int})
    snapshot = cache.build({"a": ["y", "x"], "b": [1, 2]}, list).snapshot
    assert snapshot.keys() == [("x", 2), ("y", 1)]
    assert ("x", 2) in snapshot and ("x", 1) not in snapshot and "x" not in snapshot
    assert snapshot.take(snapshot.keys())["a"] == ["x", "y"]


@pytest.mark.parametrize("n", [0, 3, 1000])
def test_head_is_the_start_of_the_storage_order(snapshot, n):
    first = snapshot.head(n)
    assert first["id"].tolist() == [example["id"] for example in snapshot.plan(columns="id")][:n]
    assert first["pooled"].tolist() == [row(key)["pooled"].tolist() for key in first["id"]]


def test_a_partial_view_shows_only_the_rows_that_count(cache):
    cache.expect(todo(9))
    write(cache, range(6))
    cache.delete([0, 1])
    view = fc.open(cache.path, partial=True)
    assert view.keys() == sorted(view.head(9)["id"]) == [2, 3, 4, 5] and 0 not in view
    assert dict(run_json("plot", cache.path)["lengths"]["T"]) == Counter(map(length, range(2, 6)))
    assert any("partial: 4 rows" in text for text in rendered(view))


def test_a_notebook_shows_schema_counts_and_first_rows(snapshot):
    cache, key = fc.Cache(snapshot._source.header.url), int(snapshot.head(1)["id"][0])
    for value in cache, snapshot, snapshot.plan():
        texts = rendered(value)
        assert {"frames", "int64", str(key)} <= {*texts}
        assert any(text.startswith(f"float32[{length(key)}, 3] ") for text in texts)
        assert any("101 rows" in text or "101 examples" in text for text in texts)
        assert any(text.endswith(" kB") or " kB in " in text for text in texts)
    assert any("101 done" in text for text in rendered(cache.status()))


def test_stored_text_is_never_markup(tmp_path):
    cache = fc.Cache(tmp_path / "<i>", key="id", columns={"id": str}, identity={MARKUP: MARKUP})
    assert any("not complete" in text for text in rendered(cache))
    snapshot = cache.build({"id": [MARKUP]}, list).snapshot
    for value in cache, snapshot, fc.stages({MARKUP: snapshot.plan()}):
        assert rendered(value).count(SPELLED) >= 2
    cache.build({"id": [MARKUP + "!"]}, lambda items: 1 / 0, on_error="record")
    assert SPELLED + "!" in rendered(cache.status())


def test_ls_finds_caches_and_plans_and_goes_on_past_a_damaged_one(tmp_path):
    def make(name):
        return fc.Cache(tmp_path / name, key="id", columns=COLUMNS, identity={"model": {"layer": 3}})

    snapshot = make("a/whole").build(todo(7), encode).snapshot
    snapshot.plan(where="id < 4").save(tmp_path / "plan")
    make("begun").expect(todo(3))
    make("broken"), make("1/2/3/4/deep")
    (tmp_path / "broken/cache.json").write_text("{")
    (tmp_path / "notes.txt").write_text("")
    found = run_json("ls", tmp_path)
    assert [(each["name"], each["kind"], each["rows"], each["state"]) for each in found] == [
        ("a/whole", "cache", 7, "complete"),
        ("begun", "cache", 0, "incomplete"),
        ("broken", "cache", None, "unreadable"),
        ("plan", "plan", 4, "saved"),
    ]
    assert found[0]["bytes"] == sum(map(os.path.getsize, snapshot.files))
    shown = run("ls", tmp_path)
    assert "model.layer=3" in shown.stdout and "broken/cache.json" in shown.stderr
    assert run_json("ls --depth 5", tmp_path)[0]["name"] == "1/2/3/4/deep"
    assert [each["name"] for each in run_json("ls", tmp_path / "begun")] == ["."]
    assert "does not exist" in run("ls", tmp_path / "absent").stderr


@pytest.mark.parametrize("width", [30, 50, 80])
def test_tables_fit_the_terminal_and_keep_numbers_whole(tmp_path, monkeypatch, width):
    columns = {"id": int, "wide": str, "long": str, "last": int}
    rows = [{"id": 10**15, "wide": "漢字" * 40, "long": "word " * 40, "last": 7}]
    fc.Cache(tmp_path, key="id", columns=columns).build(rows, list)
    monkeypatch.setenv("COLUMNS", str(width))
    lines = run("head", tmp_path).stdout.splitlines()
    assert max(len(line) + line.count("漢") + line.count("字") for line in lines) <= width
    assert lines[2].split()[0] == str(10**15)
    assert lines[-1].endswith("7" if width > 30 else "2 more columns in --json")


def test_plot_draws_a_caches_lengths_and_progress(snapshot, tmp_path):
    found = run_json("plot", snapshot._source.header.url, "-o", tmp_path / "x.png")
    assert dict(found["lengths"]["T"]) == Counter(map(length, range(101)))
    assert found["committed"] == sorted(found["committed"]) and found["committed"][-1][1] == 101
    assert Image.open(tmp_path / "x.png").size == (960, 648)
    assert ".png, .svg or .pdf" in run("plot c -o x.txt", code=2).stderr


def test_plot_counts_the_rows_of_commits_that_upkeep_has_removed(tmp_path):
    cache = fc.Cache(tmp_path / "c", key="id", columns=COLUMNS)
    cache.build(todo(6), encode, batch_size=2, commit_seconds=0)
    cache.gc(dry_run=False, retention_days=0)
    assert [rows for _, rows in run_json("plot", cache.path)["committed"]] == [2, 4, 6]


def test_plot_draws_a_plans_sources_and_lengths_in_order(tmp_path):
    snapshot = fc.Cache(tmp_path / "c", key="id", columns=COLUMNS).build(todo(40), encode).snapshot
    short, long = snapshot.plan(where="T <= 10"), snapshot.plan(where="T > 10")
    odd = r"_$\frac{$"
    stages = {
        "first": fc.mix({odd: (short, 1)}, rows=13),
        "then": fc.mix({odd: (short, 1), "long": (long, 3)}, rows=20),
    }
    fc.stages(stages).save(tmp_path / "p")
    found = run_json("plot", tmp_path / "p", "-o", tmp_path / "x.svg")
    assert found["shares"] == {odd: [1, 0.25], "long": [0, 0.75]}
    assert found["stages"] == {"first": 0, "then": 13} and found["edges"] == [0, 13, 33]
    assert found["lengths"]["frames"][0][::2] == [1, 10] and found["lengths"]["frames"][1][1] > 10
    assert odd in (tmp_path / "x.svg").read_text()
    windows = fc.Fetch("c", "frames", span=(0, "T"), stride=4)
    fc.plan("SELECT id, T FROM c WHERE T = 9", tables={"c": snapshot}, fetch={"w": windows}).save(
        tmp_path / "w"
    )
    assert run_json("plot", tmp_path / "w")["lengths"] == {"w": [[3, 3, 3]]}


def test_delete_takes_typed_keys_or_a_table(cache, tmp_path):
    cache.build(todo(6), encode)
    assert run_json("delete", cache.path, 1, 2, 2)["deleted"] == 2
    assert run_json("delete", cache.path, 1)["deleted"] == 0
    assert "already dropped 1 key (2)" in run("delete", cache.path, 2).stdout
    (tmp_path / "keys.csv").write_text("id\n5\n")
    assert "Deleted 1 key (5)" in run("delete", cache.path, "--keys", tmp_path / "keys.csv").stdout
    assert "nothing was deleted" in run("delete", cache.path, 0, 99, code=1).stderr
    assert "whole numbers" in run("delete", cache.path, 0, "x", code=1).stderr
    run("delete", cache.path, code=2)
    assert fc.open(cache.path).keys() == [0, 3, 4]


def test_delete_counts_only_the_keys_that_it_drops(cache):
    cache.build(todo(6), encode)
    assert cache.delete([0, 0, 1]) == 2 and cache.delete([]) == 0
    assert run_json("delete", cache.path, 0, 1, 2)["deleted"] == 1
    assert "Deleted 1 of 2 keys (2, 3)" in run("delete", cache.path, 2, 3).stdout
    cache.expect(todo(7)[4:])
    assert cache.delete([3, 6]) == 1
    assert fc.open(cache.path).keys() == [4, 5]
