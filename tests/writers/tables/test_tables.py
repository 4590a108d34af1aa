import csv
import datetime
import gzip
import random
import subprocess
import sys
import zipfile
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from featcache.format.errors import SchemaError
from featcache.writers.tables import csv_rows, json_lines
from featcache.writers.tables.read import read_table, stream_text
from featcache.writers.tables.text_file import TextOptions

TABLE = pa.table({"id": ["007", "1.10"], "n": [1, None], "x": [0.5, 12.25], "note": ["café", "NA"]})
CLEAN = "id,n,x,note\n007,1,0.5,café\n1.10,,12.25,NA\n"
KEY = {"id": pa.string()}


@pytest.fixture
def saved(tmp_path):
    def save(content, name="labels.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return save


SOURCES = {
    "table": lambda: TABLE,
    "batch": lambda: TABLE.to_batches()[0],
    "reader": TABLE.to_reader,
    "polars": lambda: pl.from_arrow(TABLE),
    "lazy": lambda: pl.from_arrow(TABLE).lazy(),
    "categorical": lambda: pl.from_arrow(TABLE).cast({"note": pl.Categorical}),
    "pandas": lambda: TABLE.to_pandas().set_axis([7, 3]),
    "named index": lambda: TABLE.to_pandas().set_index("id"),
    "duckdb": lambda: duckdb.connect().from_arrow(TABLE),
    "rows": TABLE.to_pylist,
    "generator": lambda: iter(TABLE.to_pylist()),
    "columns": lambda: {**TABLE.to_pydict(), "id": np.array(["007", "1.10"]), "x": pd.Series([0.5, 12.25])},
}


@pytest.mark.parametrize("source", SOURCES)
def test_every_form_of_table_gives_the_same_plain_table(source):
    assert read_table(SOURCES[source](), {"n": pa.int64(), "absent": pa.int8()}).equals(TABLE)


def test_parquet_is_known_by_its_content(tmp_path):
    pq.write_table(TABLE, tmp_path / "labels")
    assert read_table(tmp_path / "labels").equals(TABLE)


def test_python_values_become_columns():
    assert read_table([]).num_columns == 0
    assert read_table([{"a": 1}, {"b": Path("x/y")}]).to_pydict() == {"a": [1, None], "b": [None, "x/y"]}
    columns = {"a": range(2), "m": np.arange(4).reshape(2, 2).T, "big": [2**64 - 1, 0]}
    assert read_table(columns).to_pydict() == {"a": [0, 1], "m": [[0, 2], [1, 3]], "big": [2**64 - 1, 0]}
    assert read_table(pl.DataFrame({"a": [["x"]]})).schema.types == [pa.list_(pa.string())]
    assert read_table({"id": []}, KEY).schema == pa.schema(KEY)


@pytest.mark.parametrize(
    ("source", "type", "message"),
    [
        ({"id": [None, 7]}, pa.string(), r"'id' of todo, at row 1, holds 7 \(int64\).*Convert the column"),
        ({"id": ["7"]}, pa.int64(), "holds '7'"),
        ({"id": [1.0, 2.0, 2.5]}, pa.int64(), "row 2, holds 2.5"),
        ({"id": [1, 300]}, pa.int8(), "holds 300"),
        ({"id": [0.5, 0.1]}, pa.float32(), "holds 0.1"),
        ({"id": [[0.5], [0.1]]}, pa.list_(pa.float32()), r"holds \[0.1\]"),
        ({"id": [2**53 + 1]}, pa.float64(), "holds 9007199254740993"),
        ({"id": [True]}, pa.int64(), "holds True"),
        ({"id": [datetime.datetime(2024, 1, 1)]}, pa.timestamp("us", "UTC"), "declared as timestamp"),
        ({"id": [0.5, True]}, None, "both True and 0.5"),
        ({"id": [1, "a"]}, None, "both 'a' and 1"),
        ({"id": [10**30]}, None, "beyond 64 bits"),
        ({"id": "abc"}, None, "Give a list"),
        ({"id": [1], "b": [1, 2]}, None, "'b' of todo has 2 values, but 'id' has 1"),
        (["a"], None, "Row 0 of todo is 'a', not a dict"),
        (None, None, "not a table"),
        (pl.Series([1]), None, "cannot be read as a table"),
        (pa.table([[1], [2]], names=["a", "a"]), None, "2 columns named 'a'"),
        ("absent.csv", None, "does not exist"),
    ],
)
def test_what_would_change_a_value_is_refused(source, type, message):
    with pytest.raises(SchemaError, match=message):
        read_table(source, {"id": type} if type else None, what="todo")


def test_lossless_casts_are_made():
    types = {"a": pa.int32(), "b": pa.float32(), "c": pa.float64(), "d": pa.list_(pa.int8())}
    table = read_table(duckdb.connect().sql("SELECT 2::DOUBLE a, 0.5::DOUBLE b, 0.3 c, [1] d"), types)
    assert table.equals(pa.table({"a": [2], "b": [0.5], "c": [0.3], "d": [[1]]}, pa.schema(types)))


SAVED = {
    "clean": CLEAN,
    "no last newline": CLEAN.strip(),
    "gzip": gzip.compress(CLEAN.encode()),
    **{name: CLEAN.encode(name) for name in ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"]},
    **{repr(new): CLEAN.replace(",", new) for new in [";", "\t", "|", ", "]},
    **{repr(new): CLEAN.replace("\n", new) for new in ["\r\n", "\r", "\n\n \n", "\n,,,\n,\n", ",,\n"]},
    "sep": "sep=;\n" + CLEAN.replace(",", ";"),
    "title": "Labels, second try\n" + CLEAN,
    "padded title": "Labels,,,\n,,,\n" + CLEAN,
    "padded names": CLEAN.replace("id,n,", " id ,n ,"),
    "decimal commas": "id;n;x;note\n007;1;0,5;café\n1.10;;12,25;NA\n",
    "all quoted": '"id","n","x","note"\n"007","1","0.5","café"\n"1.10","","12.25","NA"\n',
    "json": '{"id":"007","n":1,"x":0.5,"note":"café"}\r\n\n{"note":"NA","id":1.10,"x":12.25}',
}


@pytest.mark.parametrize("form", SAVED)
def test_files_as_people_save_them_give_the_clean_result(saved, form):
    assert read_table(saved(SAVED[form]), KEY).equals(TABLE)


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["007", "8"], None),
        (["+4930", "8"], None),
        (["12345678901234567890", "8"], None),
        (["9999999999999999999", "8"], None),
        (["9007199254740993", "0.5"], None),
        (["12e3", "0x10"], None),
        (["NA", "null", "None", "en"], None),
        (["nan", "NA"], None),
        (["2024-01-02"], None),
        (["9007199254740993", "-1"], [9007199254740993, -1]),
        (["1", "NA", " 2 "], [1, None, 2]),
        (["1", "1e-05", "-inf"], [1.0, 1e-05, -np.inf]),
        (["1,234", "0,5"], [1.234, 0.5]),
        (["TRUE", "false"], [True, False]),
    ],
)
def test_inference_never_changes_an_identifier(saved, cells, values):
    column = read_table(saved("k;v\n" + "".join(f"k1;{cell}\n" for cell in cells)))["v"]
    assert column.equals(pa.chunked_array([values or cells]))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ('a,n\n"x\ny",1\n\nz,one\n', "Line 5 of .*labels.csv, column 'n', holds 'one'.*int64"),
        ("a,n\nx,0x10\n", "Line 2 .*'0x10'"),
        ("a,n\nx,5.000\n", "Line 2 .*'5.000'"),
        ("a,b\nx,1\ny,2,3\nz,4\n", "Line 3 .* has 3 values, 'y,2,3', but the header on line 1 has 2"),
        ("a,b\nx,1\ny\nz,4\n", "Line 3 .* has 1 value,"),
        ('a,b\nx,"one\ny,two\n', "Line 2 .* quote that does not close"),
        ('a,b\nx,"one\ny,"two\n', "Line 2 .* quote that does not close"),
        ("a,b,a\n1,2,3\n", "Line 1 .* 2 columns named 'a'"),
        ("a,b\nx,1\na,b\ny,2\n", "Line 3 .* repeats the header"),
        ("a,b,\nx,1,\ny,2,oops\n", "Line 3 .*'oops'.* no name"),
        ("Labels\na;b\nx;1\n", "Line 1 .*'Labels'.* title"),
        ("x,1\ny,2\n", "Line 1 .* names the columns"),
        ("a;b\nx;1,234\n", "Line 2 .*'1,234'.* decimals or thousands"),
        ("a\tb\nx\t1,200\n", "Line 2 .*'1,200'.* thousands separators. For decimals"),
        ("a;b\nx;1.200\ny;3\n", "Line 2 .*'1.200'.* decimals or thousands"),
        ('a,b\nx,3\ny,"1,200"\n', "Line 3 .*'1,200' among numbers"),
        ("a;b\nx;0,5\ny;1.234,25\n", "Line 3 .*'1.234,25' among numbers"),
        ("a,b\nx,0.5\ny,−2.75\n", "Line 3 .*'−2.75' among numbers"),
        ("a,b\nx,0.1\ny,0.2\nTotal,0.3\n", "Line 4 .* total of the rows above"),
        (b"\x93NUMPY\x01\x00v\x00{'descr': '<f4', 'fortran_order': False}\n", "not a text file"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\0\0\0\1\0\0\0\1", "not a text file"),
        ('{"a": "n/a"}\n{"a": 2}\n', "Line 2 .*line 1 has 'n/a'"),
        ("a,b\nx,#DIV/0!\ny,2\n", "Line 2 .*'#DIV/0!' among numbers"),
        ("a;b\n0,5;1.234\n", "Line 2 .*'1.234'.* decimals or thousands"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-9], "cannot be read"),
        ('[{"a": 1},\n{"a": 2}', "Line 2 .* not valid JSON"),
        ('[{"a": 1}]\n[{"a": 2}]', "Line 2 .* not valid JSON"),
        ('[{"a": 1}, 2]', "Line 1 .* bare value"),
        ('{"a": 1}\n{"a": 2', "Line 2 .* not a JSON object"),
        ('{"a": 1, "a": 2}', "'a' occurs twice"),
        ('{"a": 1}\n{"a": 2}\n{"a": "x"}', "Line 3 .* 'x' for 'a'"),
        ('{"n": 1}\n{"n": 2.5}', "Line 2 .*2.5"),
    ],
)
def test_a_doubtful_file_is_refused_with_its_line(saved, content, message):
    with pytest.raises(SchemaError, match=message):
        read_table(saved(content), {"n": pa.int64()})


def test_a_key_stays_text_under_a_header_in_another_case(saved):
    assert read_table(saved("ID\n1.10\n"), KEY).to_pydict() == {"ID": ["1.10"]}


def test_a_stray_nul_and_the_word_total_are_values(saved):
    table = read_table(saved("word,n\na\0,1\nb,2\ntotal,9\n"))
    assert table.to_pydict() == {"word": ["a\0", "b", "total"], "n": [1, 2, 9]}


def test_a_workbook_is_named_as_one(tmp_path):
    with zipfile.ZipFile(tmp_path / "labels.xlsx", "w") as book:
        book.writestr("xl/workbook.xml", "")
    with pytest.raises(SchemaError, match="Excel workbook.*Save it as CSV"):
        read_table(tmp_path / "labels.xlsx")


def test_a_header_alone_and_a_single_column_are_tables(saved):
    assert read_table(saved("id,n"), {"n": pa.int8()}).schema == pa.schema({"id": pa.string(), "n": pa.int8()})
    assert read_table(saved("id\na;b\nc;d\n"), KEY).to_pydict() == {"id": ["a;b", "c;d"]}
    assert read_table(saved(",a\n0,x\n")).to_pydict() == {"column0": [0], "a": ["x"]}


def test_the_last_row_has_its_say_in_the_schema_of_the_first_batch(saved, monkeypatch):
    monkeypatch.setattr(csv_rows, "BLOCK", 64)
    monkeypatch.setattr(json_lines, "BLOCK", 64)
    for content in (
        "a,b,c\n" + "1,2,\n" * 50 + "0.5,007,3\n",
        '{"a": 1, "b": "2"}\n' * 50 + '{"a": 0.5, "b": "007", "c": 3}',
    ):
        batches = list(stream_text(str(saved(content)), {}, TextOptions(), []))
        assert len(batches) > 3
        assert {tuple(batch.schema.types) for batch in batches} == {(pa.float64(), pa.string(), pa.int64())}
        assert pa.Table.from_batches(batches).to_pylist()[-1] == {"a": 0.5, "b": "007", "c": 3}


@pytest.mark.parametrize("separator", ",;\t")
def test_any_text_survives_any_block_boundary(tmp_path, monkeypatch, separator):
    monkeypatch.setattr(csv_rows, "BLOCK", 50)
    rng = random.Random(0)
    rows = [[f"k{n}", "".join(rng.choices('a,;\t"\r\n é', k=rng.randint(1, 9)))] for n in range(150)]
    with open(tmp_path / "t.csv", "w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=separator).writerows([["id", "text"], *rows])
    assert [list(row.values()) for row in read_table(tmp_path / "t.csv").to_pylist()] == rows


def test_reading_imports_no_engine(saved):
    code = (
        "import sys; from featcache.writers.tables.read import read_table; read_table(sys.argv[1]);"
        "read_table([{'a': 1}]); assert not {'duckdb', 'polars'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, saved(CLEAN)], check=True)


def test_a_line_of_units_is_refused_rather_than_turning_numbers_into_text(tmp_path):
    path = tmp_path / "clips.csv"
    path.write_text("clip,seconds\n,(s)\na,9.5\nb,10\nc,100\n")
    with pytest.raises(SchemaError, match=r"Line 2 .* '\(s\)' above numbers"):
        read_table(path)
    path.write_text("n,answer\n1,none\n2,7\n3,8\n4,9\n")
    assert read_table(path)["answer"].to_pylist() == ["none", "7", "8", "9"]
