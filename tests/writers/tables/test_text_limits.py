"""Text that is past a limit is refused before it takes much memory, in every format."""

import gzip
import io
import json
import tarfile
import tracemalloc

import pytest

import featcache as fc
from featcache.writers.tables import csv_rows, json_rows, limits, text_file

LONG = {
    "t.csv": ("id,text\n1,a\n2,", "\n", 3),
    "quoted.csv": ('id,text\n1,a\n2,"', '"\n', 3),
    "first.csv": ("", "\n", 1),
    "t.tsv": ("id\ttext\n1\t", "\n", 2),
    "t.jsonl": ('{"a": "b"}\n{"a": "', '"}\n', 2),
    "t.json": ('[{"a": "b"},\n{"a": "', '"}]', 2),
}


def saved(folder, name, text):
    (folder / name).write_text(text)
    return folder / name


def nested(depth):
    return '{"id":1,"v":' + '{"a":' * (depth - 1) + "1" + "}" * depth + "\n"


@pytest.mark.parametrize("name", LONG)
def test_a_row_past_the_limit_is_refused_before_it_is_read_whole(tmp_path, monkeypatch, name):
    monkeypatch.setattr(limits, "LONGEST_ROW", 600_000)
    monkeypatch.setattr(csv_rows, "BLOCK", 1000)
    monkeypatch.setattr(json_rows, "READ_AHEAD", 1000)
    monkeypatch.setattr(text_file, "PIECE", 1000)
    before, after, line = LONG[name]
    pieces = [
        gzip.compress(before.encode()),
        gzip.compress(b"word " * 200_000) * 100,
        gzip.compress(after.encode()),
    ]
    (path := tmp_path / f"{name}.gz").write_bytes(b"".join(pieces))
    fc.read_table(saved(tmp_path, "warm.csv", "a\n1\n"))
    tracemalloc.start()
    try:
        with pytest.raises(fc.SchemaError, match=f"Line {line} .* over 600,000 bytes"):
            fc.read_table(path)
        assert tracemalloc.get_traced_memory()[1] < 20_000_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", [name for name in LONG if name != "first.csv"])
def test_the_length_of_a_row_is_counted_in_bytes(tmp_path, monkeypatch, name):
    monkeypatch.setattr(limits, "LONGEST_ROW", 4000)
    monkeypatch.setattr(csv_rows, "BLOCK", 100)
    monkeypatch.setattr(json_rows, "READ_AHEAD", 100)
    monkeypatch.setattr(text_file, "PIECE", 100)
    before, after, line = LONG[name]
    assert fc.read_table(saved(tmp_path, name, before + "😊" * 990 + after))[-1][-1].as_py() == "😊" * 990
    with pytest.raises(fc.SchemaError, match=f"Line {line} .* over 4,000 bytes"):
        fc.read_table(saved(tmp_path, name, before + "😊" * 1200 + after))


def in_a_tar(folder, text):
    with tarfile.open(folder / "a.tar", "w") as archive:
        member = tarfile.TarInfo("k.json")
        member.size = len(text)
        archive.addfile(member, io.BytesIO(text.encode()))
    return folder / "a.tar"


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({f'"{n}],': [{"a": "{"}] for n in range(1000)}, "more than 50 distinct"),
        (["x" * 500, *[json.loads("[" * 40 + "]" * 40)] * 300], "nested more than 32 deep"),
    ],
    ids=["wide", "deep"],
)
def test_a_long_json_row_is_refused_before_all_of_it_is_parsed(tmp_path, monkeypatch, value, message):
    """The rows are not valid at their ends, which a parser of whole rows would report first."""
    monkeypatch.setattr(limits, "LONG_JSON", 1000)
    monkeypatch.setattr(limits, "MOST_FIELDS", 50)
    monkeypatch.setattr(json_rows, "READ_AHEAD", 1000)
    row = json.dumps({"id": 1, "v": value})
    broken = row[:-1] + ", oops}"
    for path in (
        saved(tmp_path, "t.jsonl", broken),
        saved(tmp_path, "t.json", f"[{broken}]"),
        in_a_tar(tmp_path, broken),
    ):
        with pytest.raises(fc.SchemaError, match=f"'v' .*{message}"):
            fc.convert(path, tmp_path / "out")
    assert fc.read_table(saved(tmp_path, "t.json", f"[{row}]"), types={"v": str})["v"][0].as_py() == json.dumps(
        value
    )


def test_a_long_json_file_in_a_tar_can_be_kept_as_text(tmp_path):
    value = {f"{n}": 0 for n in range(50_000)}
    snapshot = fc.convert(in_a_tar(tmp_path, json.dumps({"v": value})), tmp_path / "out", columns={"v": str})
    assert json.loads(snapshot.get("k")["v"]) == value


def test_an_array_on_one_line_may_be_longer_than_a_row(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "LONGEST_ROW", 100)
    monkeypatch.setattr(json_rows, "READ_AHEAD", 30)
    assert len(fc.read_table(saved(tmp_path, "t.json", json.dumps([{"a": n} for n in range(99)])))) == 99


def test_a_long_first_value_is_read_once_the_names_are_given(tmp_path):
    path = saved(tmp_path, "t.csv", "x" * 200_000 + ",1\n")
    with pytest.raises(fc.SchemaError, match="too long for a column's name.*header="):
        fc.read_table(path)
    assert fc.read_table(path, header=["text", "n"])["n"].to_pylist() == [1]


@pytest.mark.parametrize("depth", [33, 230, 100_000])
def test_deep_json_is_refused_in_a_table_and_in_a_tar(tmp_path, depth):
    assert len(fc.read_table(saved(tmp_path, "t.jsonl", nested(32)))) == 1
    for name, text in ("t.jsonl", nested(depth)), ("t.json", f"[{nested(depth)}]"):
        with pytest.raises(fc.SchemaError, match="nested more than 32 deep"):
            fc.read_table(saved(tmp_path, name, text))
    with pytest.raises(fc.SchemaError, match="nested more than 32 deep"):
        fc.convert(in_a_tar(tmp_path, nested(depth)), tmp_path / "out")


@pytest.mark.parametrize(
    ("rows", "message"), [(1500, "fewer than 1 in 200"), (10_001, "more than 10,000 distinct")]
)
def test_objects_that_are_used_as_maps_are_refused_or_kept_as_text(tmp_path, rows, message):
    lines = [json.dumps({"id": n, "counts": {f"word{n}": 1}}) for n in range(rows)]
    path = saved(tmp_path, "t.jsonl", "\n".join(lines))
    with pytest.raises(fc.SchemaError, match=f"'counts' .*{message}.*types=.'counts': str"):
        fc.read_table(path)
    assert fc.read_table(path, types={"counts": str})["counts"][7].as_py() == '{"word7": 1}'
    assert fc.convert(path, tmp_path / "out", columns={"counts": str}).get(7)["counts"] == '{"word7": 1}'
    with pytest.raises(fc.SchemaError, match=message):
        fc.read_table(saved(tmp_path, "t.jsonl", "\n".join(f'{{"word{n}": 1}}' for n in range(rows))))


def test_too_many_values_in_a_line_are_refused(tmp_path, monkeypatch):
    wide = ",".join(f"c{n}" for n in range(10_001))
    with pytest.raises(fc.SchemaError, match="more than 10,000 columns"):
        fc.read_table(saved(tmp_path, "t.csv", wide))
    with pytest.raises(fc.SchemaError, match="Line 3 .* 10,001 values or more"):
        fc.read_table(saved(tmp_path, "t.csv", f"a,b\nx,y\n{wide},{wide}\nx,y\nx,y\n"))
    monkeypatch.setattr(csv_rows, "BLOCK", 40_000)
    with pytest.raises(fc.SchemaError, match="Line 3 .* more than 10,000 values"):
        fc.read_table(saved(tmp_path, "t.csv", f"a,b\nx,y\n{wide * 2}\nx,y\nx,y\n"))
    for value in wide * 2, f"{wide}\n{wide * 2}":
        assert fc.read_table(saved(tmp_path, "t.csv", f'a,b\nx,y\nx,"{value}"\nx,y\n'))["b"][1].as_py() == value
