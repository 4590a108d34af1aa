"""Files that could pass for another table: each is refused, and the option that the message names reads it."""

import json
import re
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import featcache as fc
from featcache.writers.tables import json_rows


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(content, name="t.csv", **options):
    Path(name).write_text(content)
    return fc.read_table(name, **options).to_pydict()


CLIPS = 'c1, 1.5, "a,b"\nc2, 2.5, "a,b,c"\n'
ROWS = [{"a": 1, "b": "x"}, {"a": 2, "b": "]}"}]
SETTLED = [
    ("a\tb\nx\t4,2\ny\t7\n", {"decimal": ","}, "b", [4.2, 7]),
    ("a\tb\nx\t4,2\ny\t7\n", {"types": {"b": str}}, "b", ["4,2", "7"]),
    ("a;b\nx;1,234\n", {"decimal": ","}, "b", [1.234]),
    ("a;b\nx;1.200\ny;3\n", {"decimal": "."}, "b", [1.2, 3]),
    ('a,b\nx,"1,000"\ny,12\n', {"types": {"b": str}}, "b", ["1,000", "12"]),
    ("id,b\na,unknown\nb,3\nc,4\nd,5\n", {"header": True}, "b", ["unknown", "3", "4", "5"]),
    ("word,n\na,1\nb,2\ntotal,3\n", {"header": True}, "n", [1, 2, 3]),
    ("p,q\nx,1\np,q\n", {"header": False}, "column0", ["p", "x", "p"]),
    ("# made, on, Monday\nid,n,m\na,1,2\n# it's \"over\nb,3,4\n", {"comment": "#"}, "n", [1, 3]),
    (
        "# one\n# clip, start, tags\n" + CLIPS,
        {"comment": "#", "header": ["c", "s", "t"]},
        "t",
        ["a,b", "a,b,c"],
    ),
    ("#id,n\na,1\n", {"header": True}, "#id", ["a"]),
    (json.dumps({"version": 1, "other": [[0]], "data": ROWS}), {"records": "data"}, "b", ["x", "]}"]),
    (json.dumps({"data": ROWS, "info": {"n": 2}}, indent=2), {"records": "data"}, "a", [1, 2]),
    (json.dumps({"a": [1, 2], "b": [3, 4]}), {"records": False}, "a", [[1, 2]]),
    ('{"a": 1}\n{"a": "x"}\n', {"types": {"a": str}}, "a", ["1", "x"]),
]


@pytest.mark.parametrize(("content", "options", "column", "values"), SETTLED)
def test_a_refusal_names_the_option_that_settles_it(content, options, column, values):
    with pytest.raises(fc.SchemaError, match=f"{next(iter(options))}="):
        read(content)
    assert read(content, **options)[column] == values


@pytest.mark.parametrize("separator", ";\t")
def test_pairs_of_labels_are_text(separator):
    labels = ["9", "4,2", "4,20", "0,15"]
    assert read("".join(f"p{separator}{x}\n" for x in ["labels", *labels]))["labels"] == labels


def test_a_comment_is_no_row_of_a_file_without_a_header():
    with pytest.raises(fc.SchemaError, match='comment="#".*comment=""'):
        read("# a,b\nx,y\n", header=False)
    assert read("# a,b\nx,y\n", header=False, comment="")["column0"] == ["# a", "x"]
    assert read('#,t\n1,"one\n# two"\n')["#"] == [1]
    assert read('n,t\n1,"one\n# two"\n#3,x\n', comment="#", quote='"')["t"] == ["one\n# two"]


@pytest.mark.parametrize("orient", ["columns", "index", "split", "table"])
def test_a_data_frame_in_one_object_is_not_one_row(orient):
    for name in ["t.json", "t.jsonl"][: 2 if orient in ("columns", "index") else 1]:
        pd.DataFrame(ROWS).to_json(name, orient=orient)
        with pytest.raises(fc.SchemaError, match="orient=|records='data'"):
            fc.read_table(name)


def test_one_line_of_json_lines_is_one_row():
    assert read('{"messages": [{"role": "user"}]}\n', "t.jsonl") == {"messages": [[{"role": "user"}]]}
    assert read('{\n "a": 1,\n "v": [2]\n}', "t.json") == {"a": [1], "v": [[2]]}


@pytest.mark.parametrize("step", [1, 7, 50])
def test_a_json_document_reads_wherever_its_pieces_end(monkeypatch, step):
    monkeypatch.setattr(json_rows, "READ_AHEAD", step)
    rows = [{"a": n / 7, "b": 'é"\\' * n, "c": [True, None] * n} for n in range(1, 12)]
    document = json.dumps({"n": -1.25e-7, "data": rows, "last": 123456})
    assert read(document, "t.json", records="data") == pa.Table.from_pylist(rows).to_pydict()
    with pytest.raises(fc.SchemaError, match="Did you mean 'data'"):
        read(document, "t.json", records="dat")


def test_types_are_checked_against_the_table():
    assert read("a,b\n007,1\n", types={"a": int, "B": pa.float32()}, header=True) == {"a": [7], "b": [1.0]}
    with pytest.raises(fc.SchemaError, match="types names 'bb'"):
        read("a,b\nx,1\n", types={"bb": str})


def test_a_month_is_text_and_other_periods_are_refused():
    months = pd.DataFrame({"m": pd.PeriodIndex(["1969-12", None, "2020-01"], freq="M")})
    months.to_parquet("p.parquet")
    wanted = ["1969-12", None, "2020-01"]
    assert fc.read_table("p.parquet")["m"].to_pylist() == fc.read_table(months)["m"].to_pylist() == wanted
    assert [fc.convert("p.parquet", "c").get(n)["m"] for n in range(3)] == wanted
    with pytest.raises(fc.SchemaError, match=re.escape("'q' of the table holds pandas periods")):
        fc.read_table(pd.DataFrame({"q": pd.period_range("2020", periods=2, freq="W")}))


def test_a_folder_or_pattern_of_parquet_files_is_a_table(cache):
    for name, values in ("t/lang=de/part-10", [3]), ("t/lang=de/part-9", [1, 2]), ("t/_temporary/part-0", [9]):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table({"id": values}), f"{name}.parquet")
    Path("t/_SUCCESS").touch()
    for source in "t", "t/**/*.parquet":
        assert fc.read_table(source).to_pydict() == {"id": [1, 2, 3], "lang": ["de"] * 3}
    cache.expect("t")
    assert cache.missing()["id"].to_pylist() == [1, 2, 3]
    with pytest.raises(fc.CacheError, match="is a cache already.*fc.open"):
        fc.read_table(cache.path)
    pq.write_table(pa.table({"id": [4]}), "t/a-00000-of-00002.parquet")
    with pytest.raises(fc.SchemaError, match="lacks 1 shard of 2: 'a-00001-of-00002'"):
        fc.read_table("t")
