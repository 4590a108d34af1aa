"""Files that can be read in two ways: the reading that the file settles, or an error and the option that does."""

import csv
import datetime
import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import featcache as fc
from featcache.cli.support.output import Output
from featcache.writers.tables import csv_rows, json_lines, limits


@pytest.fixture
def read(tmp_path, caplog):
    def rows(content, name="t.csv", **options):
        caplog.clear()
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return [tuple(row.values()) for row in fc.read_table(tmp_path / name, **options).to_pylist()]

    return rows


def tsv(rows):
    return "".join("\t".join(row) + "\n" for row in [("path", "sentence"), *rows])


@pytest.mark.parametrize("between", [0, 3, 500])
def test_two_stray_quotes_swallow_no_row_however_far_apart(read, caplog, monkeypatch, between):
    monkeypatch.setattr(csv_rows, "BLOCK", 64)
    monkeypatch.setattr(limits, "LONGEST_ROW", 1000)
    rows = [("a", '"Come in'), *((f"k{n}", "plain") for n in range(between)), ("z", 'and sit."')]
    if between == 500:  # The value in quotes would be past the limit.
        assert read(tsv(rows), "t.tsv") == rows
    else:
        with pytest.raises(fc.SchemaError, match='Line 2 .*quote=""'):
            read(tsv(rows), "t.tsv")
    assert read(tsv(rows), "t.tsv", quote="") == rows and not caplog.text
    assert between == 500 or len(read(tsv(rows), "t.tsv", quote='"')) == 1


def test_no_placing_of_quotes_loses_a_row_of_a_file_that_never_quotes(read):
    rng = random.Random(0)
    for _ in range(150):
        rows = [
            ["".join(rng.choices('ab" ', k=rng.randint(0, 3))) + rng.choice('x"') for _ in "12"] for _ in "123"
        ]
        rows = [(first + "k" * (first.strip('" ') == ""), second) for first, second in rows]
        try:
            assert len(read(tsv(rows), "t.tsv")) == 3, rows
        except fc.SchemaError as error:
            assert "may be text" in str(error) and len(read(tsv(rows), "t.tsv", quote="")) == 3, rows


def test_quotes_that_cannot_enclose_values_are_text(read, caplog):
    rows = [("a", '"Stop" was all he said'), ("b", '"Go"'), ("c", '"never closed')]
    assert read(tsv(rows), "t.tsv") == rows and not caplog.text
    assert read('LJ1|"Stop," he said|x\nLJ2|a, b|y\n', header=False)[0] == ("LJ1", '"Stop," he said', "x")
    with pytest.raises(fc.SchemaError, match='Line 2 .*quote=""'):
        read('a,b\nx,"Stop" he said\n')
    assert read('a,b\nx,"Stop" he said\n', quote=False) == [("x", '"Stop" he said')]


def test_a_spreadsheets_line_breaks_stay_in_their_cell(read, caplog):
    assert read('a\tb\r\nx\t"one\ntwo ""2"""\r\ny\tz\r\n', "t.tsv") == [("x", 'one\ntwo "2"'), ("y", "z")]
    assert not caplog.text
    assert read('"a"\t"b"\n"x"\t"y"\n', "t.tsv") == [("x", "y")] and not caplog.text
    assert read("a,b\nx,'one, ''two'''\n", quote="'") == [("x", "one, 'two'")]


@pytest.mark.parametrize(
    ("content", "as_text", "enclosing"),
    [
        (tsv([("a", '"Go."')]), [("a", '"Go."')], [("a", "Go.")]),
        ('a,b\nx,"one\ny,two"\n', [("x", '"one'), ("y", 'two"')], [("x", "one\ny,two")]),
        ('a\n"one\ntwo"\n', [('"one',), ('two"',)], [("one\ntwo",)]),
    ],
)
def test_quotes_that_may_be_either_are_refused(read, content, as_text, enclosing):
    with pytest.raises(fc.SchemaError, match='Line 2 .*may be text.*quote=""'):
        read(content)
    assert read(content, quote="") == as_text
    assert read(content, quote='"') == enclosing


def test_quotes_that_span_lines_enclose_a_value_if_the_lines_are_no_rows_or_the_header_has_quotes(read, caplog):
    assert read('a\tb\nx\t"one\ttwo\nthree"\n') == [("x", "one\ttwo\nthree")] and not caplog.text
    assert read('"a"\n"one\ntwo"\n') == [("one\ntwo",)] and not caplog.text
    assert read('"a\tb\nc\td\n', header=False) == [('"a', "b"), ("c", "d")] and not caplog.text


@pytest.mark.parametrize(
    "content",
    [
        "cat_01.jpg,cat\ndog_07.jpg,dog\n",
        "ann,yes\nbob,no\ncy,yes\n",
        "3fa9b2\n77c1e0\n",
        "cat,10,20\ndog,3,4\n",
        "a.jpg,cat\n",
        "x,true\ny,false\n",
        "https://example.org/a\nhttps://example.org/b?c=1\n",
        "spam\tWin a free prize now\nham\tSee you at noon\n",
    ],
)
def test_a_first_line_like_the_others_is_not_lost_as_the_header(read, caplog, content):
    lines = content.count("\n")
    with pytest.raises(fc.SchemaError, match="header=False.*header=True"):
        read(content)
    assert len(read(content, header=False)) == lines and not caplog.text
    assert len(read(content, header=True)) == lines - 1 and not caplog.text


def test_numbers_may_name_columns(read, caplog):
    assert read("country,2019,2020\nPeru,1,2\n") == [("Peru", 1, 2)] and not caplog.text
    assert read("x1,x2,Price (USD),user.id\n1,2.5,3,a7\n") == [(1, 2.5, 3, "a7")] and not caplog.text
    assert read("id,0,1,2\na,5,6,7\n") == [("a", 5, 6, 7)]
    assert read("class_name,file_name\ngreat_dane,a_b\n") == [("great_dane", "a_b")]
    for content in "1,2\n3,4\n", "Peru,2019\nChad,2020\n", "id,9,5\na,1,2\n":
        with pytest.raises(fc.SchemaError, match="header=False.*header=True"):
            read(content)
        assert len(read(content, header=True)) == 1


def test_names_and_a_delimiter_can_be_given(tmp_path, read):
    (path := tmp_path / "list.txt").write_text("\ufeff#1 a,b\nu2 c,d\n")
    table = fc.read_table(path, delimiter=" ", header=["id", "text"], encoding="utf-8")
    assert table.to_pydict() == {"id": ["#1", "u2"], "text": ["a,b", "c,d"]}
    assert fc.read_table(path, header=False).column_names == ["column0", "column1"]
    assert read("text\na, b\nc, d\n", delimiter="\t") == [("a, b",), ("c, d",)]
    with pytest.raises(fc.SchemaError, match="2 values.* the header given has 3"):
        fc.read_table(path, header=["a", "b", "c"])


@pytest.mark.parametrize(
    "option",
    [{"delimiter": d} for d in (",,", "", "\n", '"', 1)]
    + [
        {"quote": True},
        {"header": 0},
        {"header": "a"},
        {"header": []},
        {"encoding": "klingon"},
        {"encoding": "hex"},
    ],
    ids=str,
)
def test_a_wrong_option_is_refused_by_name(read, option):
    with pytest.raises(fc.SchemaError, match=f"{next(iter(option))}.* cannot be"):
        read("a\nb\n", **option)


@pytest.mark.parametrize(
    ("word", "encoding"),
    [("café", "cp1252"), ("Muğla", "cp1254"), ("привет", "cp1251"), ("東京、", "shift_jis")],
)
def test_an_encoding_that_no_bytes_can_show_must_be_given(read, word, encoding):
    content = ("id,city\n" + "k,x\n" * 9000 + f"k,{word}\n").encode(encoding)
    with pytest.raises(fc.SchemaError, match="not text in utf-8.*encoding="):
        read(content)
    assert read(content, encoding=encoding)[-1] == ("k", word)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_odd_text_reads_in_any_of_unicodes_encodings(read, caplog, encoding):
    rows = [("k", word) for word in ["é", "“hi”", "\x1b[0m", "charset=koi8-r", "😊😊", "你好", "Ã©", "─┼─"]]
    assert read(("a,b\n" + "".join(f"{a},{b}\n" for a, b in rows)).encode(encoding)) == rows and not caplog.text


@pytest.mark.parametrize("indent", [None, 2])
def test_a_json_array_is_a_table(read, indent):
    rows = [{"id": "a", "v": [1, 2]}, {"id": "],", "v": None}]
    assert read(json.dumps(rows, indent=indent), "t.json") == [("a", [1, 2]), ("],", None)]
    assert read("[ ]", "t.json") == []


@pytest.mark.parametrize(
    "values",
    [[{"c": 0}, {"c": [0, 1]}], [0, [0, 1]], [[0.5], [True]], [[0.5, True], None], [{"a": 1}, "é"]],
    ids=str,
)
@pytest.mark.parametrize("block", [1, 1000])
def test_nested_values_of_no_one_shape_are_kept_as_json_text(read, caplog, monkeypatch, values, block):
    monkeypatch.setattr(json_lines, "BLOCK", block)
    rows = read("".join(json.dumps({"v": value}) + "\n" for value in values), "t.jsonl")
    assert [row[0] for row in rows] == [v if v is None else json.dumps(v, ensure_ascii=False) for v in values]
    assert caplog.text.count("'v' of") == 1


@pytest.mark.parametrize("format", ["csv", "json", "jsonl"])
def test_our_own_output_reads_back_and_is_no_formula(tmp_path, caplog, format):
    rng = random.Random(0)
    texts = ["".join(rng.choices("-=+@'\", \t\r\na", k=rng.randint(1, 4))) for _ in range(400)]
    table = pa.table({"-n": range(-3, len(texts) - 3), "=text": texts})
    Output(format, path := str(tmp_path / f"t.{format}")).write(table)
    assert fc.read_table(path).equals(table) and not caplog.text
    if format == "csv":
        with open(path, newline="") as file:
            assert not any(row[1].lstrip().startswith(tuple("-=+@")) for row in csv.reader(file))


def test_other_peoples_apostrophes_stay(read, caplog):
    assert read("a,b\nk,'tis\nm,\"'so, then\"\n") == [("k", "'tis"), ("m", "'so, then")] and not caplog.text
    assert read("a,b\nk,'-x\n") == [("k", "'-x")] and not caplog.text


@pytest.mark.parametrize(("key", "loss"), [(b"ab", "hexadecimal"), ("", "empty text")])
def test_keys_that_csv_cannot_give_back_are_pointed_out(tmp_path, caplog, key, loss):
    Output("csv", str(tmp_path / "t.csv")).write(pa.table({"id": [key]}))
    assert loss in caplog.text


def test_old_spark_timestamps_keep_their_value_in_a_work_list(tmp_path):
    columns = {"t": [datetime.datetime(9999, 12, 31)], "inner": [{"ts": [datetime.datetime(1, 1, 2)]}]}
    for name, values in columns.items():
        table = pa.table({name: values})
        pq.write_table(
            table, path := tmp_path / "t.parquet", use_deprecated_int96_timestamps=True, store_schema=False
        )
        assert fc.read_table(path)[name].to_pylist() == values
