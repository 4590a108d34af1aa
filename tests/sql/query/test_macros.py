import datetime
import hashlib
import itertools
import random
from importlib import resources

import duckdb
import numpy as np
import pyarrow as pa
import pytest
from varied import int8_edges, rounded, writer

from featcache.format.tensor import DTYPES, INT8_DTYPES


@pytest.fixture
def db():
    with duckdb.connect(config={"threads": 1, "autoinstall_known_extensions": False}) as connection:
        connection.execute(resources.files("featcache.sql.query").joinpath("macros.sql").read_text())
        yield connection


def rows(db, query, *params):
    return db.execute(query, params).fetchall()


def plain_windows(n, size, step, tail):
    spans = [(start, start + size) for start in range(0, n - size + 1, step)]
    covered = spans[-1][1] if spans else 0
    return spans + [(len(spans) * step, n)] * (tail and covered < n and len(spans) * step < n)


@pytest.mark.parametrize("tail", [False, True])
def test_windows_equal_plain_slicing_in_the_order_of_the_input(db, tail):
    cases = list(itertools.product([None, *range(25)], range(1, 12), range(1, 12)))
    random.Random(0).shuffle(cases)
    db.register("e", pa.table(list(zip(*cases, strict=True)), names=["n", "size", "step"]))
    assert rows(db, "SELECT * FROM e, windows(e.n, e.size, e.step, tail := ?) w", tail) == [
        (n, size, step, *span) for n, size, step in cases for span in plain_windows(n or 0, size, step, tail)
    ]


@pytest.mark.parametrize("type", ["UTINYINT", "INTEGER", "UBIGINT", "HUGEINT", "DOUBLE"])
def test_windows_are_bigints_whatever_the_length_is(db, type):
    table = db.sql(f"SELECT w.* FROM (VALUES (2::{type})) e(T), windows(T, 4, 4, tail := true) w")
    assert table.to_arrow_table().equals(pa.table({"start": [0], "stop": [2]}))


def test_windows_take_columns_named_like_their_own(db):
    db.execute("CREATE TABLE e AS SELECT 10 AS start, 15 AS stop, 3 AS n, 2 AS size, 9 AS step, 1 AS value")
    assert rows(db, "SELECT w.* FROM e, windows(stop - start, n, size * value) w") == [(0, 3), (2, 5)]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("windows(9, 0, 1)", "windows: size must be a whole number, 1 or more, not 0"),
        ("windows(9, 4, -1)", "windows: step .* not -1"),
        ("windows(9, 4, NULL)", "windows: step .* not NULL"),
        ("windows(9.5, 4, 1)", "windows: n .* not 9.5"),
        ("d, windows(d.T, 4, 0)", "windows: step .* not 0"),
        ("pack(d, doc, T, 0)", "pack: size .* not 0"),
        ("pack(d, doc, -T, 4)", "pack: n .* not -3"),
        ("(SELECT from_float16('abc'::BLOB))", "cannot have 3 bytes"),
    ],
)
def test_bad_arguments_are_named(db, call, message):
    with pytest.raises(duckdb.Error, match=message):
        rows(db, f"WITH d AS (SELECT 'a' AS doc, 3 AS T) FROM {call}")


def plain_rand(*values):
    texts = [None if value is None else str(value).encode() for value in values]
    message = b"".join(b":" if text is None else b"%d:%s" % (len(text), text) for text in texts)
    return (int.from_bytes(hashlib.md5(message).digest(), "little") >> 75) / 2**53


def test_rand_is_the_documented_function_of_its_arguments(db):
    values = [7, "é:1", None, "", -(2**63), datetime.date(2024, 1, 31), 0.25]
    for number in range(1, 8):
        query = f"SELECT rand({', '.join('?' * number)})"
        assert rows(db, query, *values[:number]) == [(plain_rand(*values[:number]),)]


def test_rand_never_changes(db):
    assert rows(db, "SELECT rand(0), rand(0, 'clip-7'), rand(42, 7, NULL, 'é')") == [
        (0.6592782364173474, 0.9524540605860257, 0.9164970204841029)
    ]


def test_rand_tells_arguments_apart_but_not_their_types(db):
    calls = ["'a', 'bc'", "'ab', 'c'", "'abc'", "'abc', NULL", "'abc', ''", "NULL, 'abc'", "'abc', 'NULL'"]
    assert len(set(rows(db, "SELECT " + ", ".join(f"rand(0, {call})" for call in calls))[0])) == len(calls)
    assert len(set(rows(db, "SELECT rand(0, 7::INTEGER), rand(0::BIGINT, 7::BIGINT), rand(0, '7')")[0])) == 1


def test_rand_splits_by_group_in_the_asked_share(db):
    db.execute("CREATE TABLE t AS SELECT range % 5000 AS seed, rand(0, seed) < 0.1 AS held FROM range(15000)")
    [(groups, held)] = rows(db, "SELECT count(*), sum(held::INT) FROM (SELECT DISTINCT seed, held FROM t)")
    assert groups == 5000
    assert 430 < held < 570


def plain_pack(documents, size, tail):
    elements = [(name, at) for name, n in documents for at in range(n or 0)]
    for sequence, first in enumerate(range(0, len(elements) if tail else len(elements) - size + 1, size)):
        runs = [list(run) for _, run in itertools.groupby(elements[first : first + size], lambda e: e[0])]
        yield sequence, [r[0][0] for r in runs], [r[0][1] for r in runs], [r[-1][1] + 1 for r in runs]


@pytest.mark.parametrize(("size", "tail"), [(1, False), (7, False), (7, True), (64, True), (10**6, False)])
def test_pack_cuts_the_documents_in_the_order_of_its_source(db, size, tail):
    rng = random.Random(size)
    documents = [(f"d{n}", rng.choice([None, 0, 1, 2, 7, 20])) for n in range(4000)]
    db.register("d", pa.table(list(zip(*documents, strict=True)), names=["doc", "T"]))
    query = "WITH mixed AS (FROM d ORDER BY rand(3, doc)) FROM pack(mixed, doc, T, ?, tail := ?)"
    documents.sort(key=lambda document: plain_rand(3, document[0]))
    assert rows(db, query, size, tail) == list(plain_pack(documents, size, tail))


@pytest.mark.parametrize(
    "arguments",
    ["source, id, size", "'source', id, size", "source, n - 6, sequence", "source, id, tail + starts"],
)
def test_pack_takes_columns_named_like_its_own(db, arguments):
    db.execute(
        """CREATE TABLE source AS FROM (VALUES (1, 7, 3, 3, 1, 2, 0), (2, 8, 2, 2, 1, 1, 0))
           t(id, n, size, sequence, tail, starts, source)"""
    )
    result = db.sql(f"FROM pack({arguments}, 4)").to_arrow_table()
    assert result.to_pylist() == [{"sequence": 0, "ids": [1, 2], "starts": [0, 0], "stops": [3, 1]}]
    assert result["sequence"].type == result["stops"].type.value_type == pa.int64()


@pytest.mark.parametrize("name", [name for name, dtype in DTYPES.items() if dtype.itemsize <= 2])
def test_every_bit_pattern_is_decoded_exactly(db, name):
    dtype = DTYPES[name]
    blob = np.arange(256**dtype.itemsize, dtype=f"<u{dtype.itemsize}").tobytes()
    db.register("t", pa.table({"blob": [blob, None, b""]}))
    column = db.sql(f"SELECT from_{name}(blob) FROM t").to_arrow_table()[0]
    assert column[1:].to_pylist() == [None, []]
    decoded, expected = column[0].values.to_numpy(zero_copy_only=False), np.frombuffer(blob, dtype)
    if "float" in name:
        with np.errstate(invalid="ignore"):
            expected = expected.astype(np.float32)
        numbers = ~np.isnan(expected)
        np.testing.assert_array_equal(np.signbit(decoded[numbers]), np.signbit(expected[numbers]))
    np.testing.assert_array_equal(
        decoded, expected.astype(int) != 0 if name == "bool" else expected, strict=True
    )


@pytest.mark.parametrize("dtype", INT8_DTYPES)
def test_scaled_int8_gives_the_values_that_readers_give(db, dtype):
    values = [int8_edges(dtype, 9, width) for width in (0, 1, 31, 32, 33, 64, 100)]
    stored = [writer.int8_bytes(dtype, value) for value in values]
    db.register("c", pa.table({"blob": [*stored, None], "width": [*(v.shape[1] for v in values), None]}))
    found = rows(db, "SELECT from_scaled_int8(blob, width, ?) FROM c", dtype)
    assert found == [*((rounded(value).ravel().tolist(),) for value in values), (None,)]


@pytest.mark.parametrize(
    ("width", "dtype", "message"),
    [
        (5, "float16", "width"),
        (0, "float16", "width"),
        (None, "float16", "width"),
        (4, "int8", "dtype"),
        (4, None, "dtype"),
    ],
)
def test_scaled_int8_refuses_a_width_or_dtype_that_cannot_be_right(db, width, dtype, message):
    with pytest.raises(duckdb.Error, match=f"from_scaled_int8: .*{message}"):
        rows(db, "SELECT from_scaled_int8(?, ?::INT, ?::TEXT)", bytes(12), width, dtype)
