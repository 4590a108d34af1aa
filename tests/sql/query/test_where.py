"""`snapshot.plan(where=, order_by=)`: skipping files, row groups and columns never changes the rows."""

import math
import random

import duckdb
import numpy as np
import pyarrow as pa
import pytest
from support import counting_reads, length, write

import featcache as fc
from featcache.writers.intake import output

TEXTS = ["", "007", "7", "A", "a", "a'b", "ab", "z" * 200, "z" * 200 + "a", "é", "я", "\uffff", "😀"]
POOLS = {
    "n": (pa.int64(), [-(2**63), -3, 0, 1, 2, 2**53, 2**53 + 1, 2**63 - 1]),
    "u": (pa.uint64(), [0, 1, 2**63, 2**64 - 1]),
    "d": (pa.float64(), [-math.inf, -1.5, -0.0, 0.0, 5e-324, 0.1, 1.0, 2.0**53, math.inf, math.nan]),
    "f": (pa.float32(), [-1.5, 0.0, *np.float32([0.1, 0.3, 16777217]).tolist(), math.nan]),
    "s": (pa.string(), TEXTS),
    "b": (pa.bool_(), [False, True]),
    "part": (pa.string(), ["", "007", "a", "a'b"]),
}
NUMBERS = [-3, -1.5, 0, -0.0, 0.1, 0.3, 1, 1.0, 2, 16777216, 16777217, 2**53, 2**53 + 1, 2**63, 1e39]
COMPARISONS = ["=", "<>", "<", "<=", ">", ">="]


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """A snapshot whose small row groups hold narrow ranges, and its rows in a plain DuckDB table."""
    rng, columns = random.Random(0), {"id": int} | {name: kind for name, (kind, _) in POOLS.items()}
    cache = fc.Cache(tmp_path_factory.mktemp("where") / "c", key="id", columns=columns, partition_by="part")
    rows = []
    with pytest.MonkeyPatch.context() as patch, cache.writer() as writer:
        patch.setattr(output, "MOST_GROUP_ROWS", 2)
        for _ in range(24):
            near = {name: rng.choices([*pool, None], k=2) for name, (_, pool) in POOLS.items()}
            near["part"] = near["part"][:1]
            some = [{"id": len(rows) + at} | {n: rng.choice(v) for n, v in near.items()} for at in range(5)]
            writer.add_batch(some)
            writer.commit()
            rows += some
    schema = pa.schema({"id": pa.int64()} | {name: kind for name, (kind, _) in POOLS.items()})
    with duckdb.connect() as plain:
        plain.register("given", pa.Table.from_pylist(rows, schema))
        plain.execute("CREATE TABLE plain AS FROM given")
        yield cache.merge(), plain


def constant(rng, column, params):
    pool = TEXTS if column in ("s", "part") else [False, True] if column == "b" else NUMBERS
    value = rng.choice([*pool, *POOLS[column][1], None])
    if value is None or rng.random() < 0.3 or (isinstance(value, float) and not math.isfinite(value)):
        params[name := f"p{len(params)}"] = value
        return f"${name}"
    return "'" + value.replace("'", "''") + "'" if isinstance(value, str) else repr(value)


def condition(rng, params, depth=0):
    column, roll = rng.choice(list(POOLS)), rng.random()
    if roll < 0.25 and depth < 2:
        left, right = condition(rng, params, depth + 1), condition(rng, params, depth + 1)
        return f"{rng.choice(['', '', 'NOT '])}({left} {rng.choice(['AND', 'OR'])} {right})"
    if roll < 0.4:
        form = rng.choice(["BETWEEN {} AND {}", "NOT BETWEEN {} AND {}", "IN ({}, {})", "NOT IN ({}, {})"])
        return f"{column} {form.format(constant(rng, column, params), constant(rng, column, params))}"
    if roll < 0.45:
        return f"{column} IS {rng.choice(['', 'NOT '])}NULL"
    sides = rng.sample([rng.choice([column, column.upper()]), constant(rng, column, params)], 2)
    return f" {rng.choice(COMPARISONS)} ".join(sides)


def ids(plan):
    return [key for batch in plan.batches(batch_size=1000) for key in batch["id"].tolist()]


def assert_as_a_full_scan(mixed, where, params=None):
    snapshot, plain = mixed
    try:
        verdicts = plain.execute(f"SELECT id, {where} FROM plain", params).fetchall()
    except duckdb.ConversionException:
        return
    found = ids(snapshot.plan(columns="id", where=where, params=params))
    assert sorted(found) == [key for key, holds in verdicts if holds], (where, params)


@pytest.mark.parametrize("seed", range(2))
def test_pruning_gives_the_rows_of_a_full_scan(mixed, seed):
    rng = random.Random(seed)
    for _ in range(20):
        params = {}
        assert_as_a_full_scan(mixed, condition(rng, params), params)


@pytest.mark.parametrize("comparison", COMPARISONS)
def test_nan_null_and_float32_compare_as_in_a_full_scan(mixed, comparison):
    for column, value in ("d", "1.0"), ("d", "'NaN'::DOUBLE"), ("f", "0.1"), ("f", "16777217"):
        assert_as_a_full_scan(mixed, f"{column} {comparison} {value}")


def test_a_bound_of_another_type_decides_how_between_compares(mixed):
    assert_as_a_full_scan(mixed, f"n BETWEEN {2**53 + 1} AND 1e18")


def test_only_files_and_row_groups_that_can_match_are_read(tmp_path, monkeypatch):
    monkeypatch.setattr(output, "MOST_GROUP_ROWS", 1000)
    columns = {"id": int, "part": str, "x": float, "other": float}
    cache, keys = fc.Cache(tmp_path, key="id", columns=columns, partition_by="part"), np.arange(40_000)
    with cache.writer() as writer:
        noise = np.random.default_rng(0).random(len(keys))
        writer.add_batch({"id": keys, "part": ["a", "b"] * 20_000, "x": keys + noise, "other": noise})
    snapshot = cache.merge()

    def read(where):
        with counting_reads(monkeypatch) as seen:
            rows = len(snapshot.plan(where=where))
        return rows, {path.split("/")[1]: size for path, size in seen.items() if path.startswith("data/")}

    assert read("x < 0") == read("part = 'c'") == (0, {})
    everything, some, wide = read("x + 0 < 100"), read("x < 100 AND part = 'a'"), read("x + other < 0")
    assert (everything[0], some[0], list(some[1])) == (100, 50, ["part-a"])
    assert some[1]["part-a"] < everything[1]["part-a"] * 0.75 < wide[1]["part-a"] * 0.75


@pytest.mark.parametrize(
    ("where", "holds"),
    [
        ("domain.upper() = 'READ'", lambda key: key % 3 == 0),
        ("rows.T > 15 -- long ones", lambda key: length(key) > 15),
        ("id < 10 AND id > (SELECT max(id) - 95 FROM rows)", lambda key: 5 < key < 10),
        ("rows::VARCHAR LIKE '%song%'", lambda key: key % 3 == 2),
        ("COLUMNS('^(id|T)$') > 15", lambda key: key > 15 and length(key) > 15),
        ("frames IS NOT NULL", lambda key: True),
        ("false", lambda key: False),
    ],
)
def test_where_takes_any_expression_and_keeps_storage_order(snapshot, where, holds):
    assert ids(snapshot.plan(where=where)) == list(filter(holds, ids(snapshot.plan())))


@pytest.mark.parametrize(
    ("order_by", "key"),
    [
        ("T", length),
        ("T DESC -- longest first", lambda key: -length(key)),
        (["domain", "id % 2"], lambda key: ([0, 2, 1][key % 3], key % 2)),
        ("count(*) OVER (PARTITION BY domain)", lambda key: key % 3 != 2),
        ([], lambda key: 0),
    ],
)
def test_order_by_breaks_ties_by_key(snapshot, order_by, key):
    assert ids(snapshot.plan(order_by=order_by)) == sorted(range(101), key=key)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"where": "id < 0 AND lenght > 3"}, r"(?s)lenght.*available.*'domain'.*'T'"),
        ({"where": "true) UNION ALL SELECT 1000 AS _address WHERE (true"}, "syntax error"),
        ({"where": "true; SELECT 1"}, "one SELECT"),
        ({"where": "random() < 0.5"}, r"rand\(seed, key\)"),
        ({"where": "list_sum(frames) > 0"}, "not computed with"),
        ({"where": "id < $n"}, "n"),
        ({"where": 5}, "where is 5"),
        ({"order_by": ["T", None]}, "order_by is None"),
        ({"where": "true", "params": [1]}, "Give a dict"),
    ],
)
def test_mistakes_are_explained(snapshot, options, message):
    with pytest.raises(fc.PlanError, match=message):
        snapshot.plan(**options)


def test_compaction_orders_each_partition_by_the_same_expressions(cache):
    write(cache, range(12))
    cache.merge()
    assert ids(cache.compact(order_by="T DESC").plan(where="domain = 'read'")) == [9, 6, 3, 0]
