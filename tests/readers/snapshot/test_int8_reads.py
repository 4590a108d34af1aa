"""An int8 tensor gives the same values in every reader. `rounded` says which, from the spec alone."""

import json
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from polars.testing import assert_frame_equal
from support import counting_reads, run
from varied import declared, int8_edges, joining, plain, reader, rounded

import featcache as fc
import featcache.torch
from featcache.format.errors import SchemaError
from featcache.format.tensor import INT8_DTYPES

ROWS = 12
SHAPES = {
    "steps": ["T", 64],
    "narrow": ["T", 3, 5],
    "odd": ["T", 45],
    "wave": ["S"],
    "square": ["T", "W"],
    "vector": [70],
    "grid": [4, 32],
}
NULLABLE = ("odd", "wave")


def columns(dtype, encoding):
    tensors = {n: fc.Tensor(dtype, s, nullable=n in NULLABLE, encoding=encoding) for n, s in SHAPES.items()}
    return {"id": int, **tensors}


def row(dtype, key):
    axes = {"T": key % 6, "S": key * 13, "W": key * 11 % 44}
    values = {n: int8_edges(dtype, *(axes.get(a, a) for a in s), seed=key) for n, s in SHAPES.items()}
    return {"id": key, **values, **dict.fromkeys(NULLABLE if key % 5 == 3 else ())}


def as_read(given):
    return {name: rounded(value) if isinstance(value, np.ndarray) else value for name, value in given.items()}


def filled(path, dtype, encoding, rows, **options):
    cache = fc.Cache(path, key="id", columns=columns(dtype, encoding), **options)
    for some in rows[:5], rows[5:]:
        with cache.writer() as writer:
            writer.add_batch(some)
    return cache.merge()


@pytest.fixture(scope="module", params=INT8_DTYPES)
def pair(request, tmp_path_factory):
    """An int8 snapshot, and a plain one that holds the values that it must give."""
    folder, dtype = tmp_path_factory.mktemp("int8"), request.param
    rows = [row(dtype, key) for key in range(ROWS)]
    return filled(folder / "int8", dtype, "int8", rows), filled(
        folder / "plain", dtype, None, [*map(as_read, rows)]
    )


def exact(value):
    if isinstance(value, dict):
        return {name: exact(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(exact, value))
    return (value.dtype.name, plain(value)) if isinstance(value, np.ndarray) else value


def assert_alike(pair, read):
    found, expected = (exact(read(snapshot)) for snapshot in pair)
    assert found == expected and expected


def test_whole_rows(pair):
    assert_alike(pair, lambda snapshot: [snapshot.get(key) for key in range(ROWS)])
    assert_alike(pair, lambda snapshot: [snapshot.take(keys) for keys in ([7, 0, 3, 7], [3], [0], [])])


@pytest.mark.parametrize("name", SHAPES)
def test_spans_and_chosen_steps(pair, name):
    n = len(pair[1].get(11)[name])
    spans = [(0, n), (n, n), (1, 1), (1, 3), (n // 2, n - 1), (n - 1, n), (n // 4, n // 2 + 1)]
    assert_alike(pair, lambda snapshot: [snapshot.get(11, columns=name, span=span) for span in spans])
    assert_alike(pair, lambda snapshot: snapshot.get(11, columns=name, rows=[n - 1, 0, n // 2, 0]))


@pytest.mark.parametrize("io", ["mmap", "pread"])
def test_batches(pair, io, monkeypatch):
    monkeypatch.setenv("FEATCACHE_IO", io)
    for options in {"shuffle": "none"}, {"shuffle": "full", "checksums": True}:
        assert_alike(pair, lambda snapshot: list(snapshot.plan().batches(batch_size=5, **options)))  # noqa: B023


def fetching(snapshot):
    sql = """SELECT id, T // 2 AS start, T, ifnull(S, 0) // 3 AS first, ifnull(S, 0) AS last,
                    nullif(id, 4) AS other, [id, NULL, 11 - id][:id % 4] AS ids FROM c"""
    fetch = {
        "cut": fc.Fetch("c", "steps", span=("start", "T"), pad=-1),
        "wide": fc.Fetch("c", "odd", on="other", stride=2, dtype="float64", pad=np.nan),
        "inner": fc.Fetch("c", "square", span=("start", "T"), stride=2, pad=3),
        "samples": fc.Fetch("c", "wave", span=("first", "last"), stride=7),
        "listed": fc.Fetch("c", "vector", on="ids", span=(30, 67)),
        "joined": fc.Fetch("c", "narrow", on="ids", concat=True, pad=np.inf),
        "absent": fc.Fetch("c", "grid", on="other"),
    }
    return fc.plan(sql, tables={"c": snapshot}, fetch=fetch)


def test_fetches(pair):
    plans = [fetching(snapshot) for snapshot in pair]
    assert_alike(plans, list)
    assert_alike(plans, lambda plan: list(plan.batches(batch_size=5, shuffle="full")))
    plans[0].check()


def test_spans_over_an_edge(pair):
    fetch = {
        "padded": fc.Fetch("c", "odd", span=(-2, 4), edge="pad", pad=-1),
        "repeated": fc.Fetch("c", "vector", span=(-3, 75), edge="repeat", stride=2),
    }
    plans = [fc.plan("SELECT id FROM c", tables={"c": snapshot}, fetch=fetch) for snapshot in pair]
    assert_alike(plans, lambda plan: [*plan, *plan.batches(batch_size=5, shuffle="full")])


@pytest.mark.parametrize("name", ["steps", "wave"])
def test_unnested_steps(pair, name):
    plans = [snapshot.plan(columns=name).unnest(name) for snapshot in pair]
    assert_alike(plans, lambda plan: [plan[7], *plan.batches(batch_size=64, shuffle="full")])


@pytest.mark.parametrize("options", [{"flat": True}, {"masks": True, "pad_to": 4}])
def test_flat_and_masked_batches(pair, options):
    plans = [snapshot.plan(columns=["steps", "odd", "wave", "grid"]) for snapshot in pair]
    assert_alike(plans, lambda plan: list(plan.batches(batch_size=5, shuffle="full", **options)))


def test_a_mixture_of_an_int8_and_a_plain_cache(pair):
    def mixed(first):
        plans = {"a": (first.plan(), 1), "b": (pair[1].plan(), 1)}
        return list(fc.mix(plans, rows=16).batches(batch_size=6, shuffle="none"))

    assert_alike(pair, mixed)


def test_torch(pair):
    found, expected = (list(fc.torch.Dataset(s.plan(), batch_size=5, shuffle="none")) for s in pair)
    for ours, theirs in zip(found, expected, strict=True):
        assert all(ours[n].dtype == theirs[n].dtype and torch.equal(ours[n], theirs[n]) for n in SHAPES)


def test_polars(pair):
    found, expected = (snapshot.to_polars() for snapshot in pair)
    assert_frame_equal(found.collect(), expected.collect(), check_exact=True)
    found, expected = (frame.filter(pl.col("T") > 2).select("odd").collect() for frame in (found, expected))
    assert_frame_equal(found, expected, check_exact=True)


@pytest.mark.parametrize("format", ["parquet", "webdataset"])
def test_export(pair, format, tmp_path):
    def exported(snapshot):
        source = Path(snapshot.files[0]).parents[1]
        run(f"export --format {format}", source, tmp_path / source.name)
        return [path.read_bytes() for path in (tmp_path / source.name).glob("part-*")]

    assert_alike(pair, exported)


def test_head(pair):
    assert_alike(pair, lambda snapshot: run("head", Path(snapshot.files[0]).parents[1]).stdout)


def test_a_bucket(remote):
    rows = [row("float16", key) for key in range(ROWS)]
    snapshot = filled(f"{remote.url}/c", "float16", "int8", rows, storage_options=remote.options)
    assert declared(snapshot.plan()) == declared(map(as_read, rows))
    batch = next(iter(snapshot.plan(where="id = 11").batches(batch_size=1)))
    assert plain({name: batch[name][0] for name in SHAPES}) == plain({n: rounded(rows[11][n]) for n in SHAPES})
    assert (
        snapshot.to_polars().select("vector").collect()["vector"][7].to_list()
        == rounded(rows[7]["vector"]).tolist()
    )


@pytest.mark.parametrize(("shape", "span"), [([5000, 64], (900, 910)), ([300_000], (70_010, 70_600))])
@pytest.mark.parametrize("named", [False, True])
def test_a_span_reads_only_its_own_bytes(tmp_path, monkeypatch, shape, span, named):
    tensor = fc.Tensor("float32", ["T", "W"][: len(shape)] if named else shape, encoding="int8")
    cache = fc.Cache(tmp_path, key="id", columns={"id": int, "x": tensor})
    with cache.writer() as writer:
        writer.add({"id": 0, "x": np.random.default_rng(0).standard_normal(shape, np.float32)})
    snapshot = cache.merge()
    whole = snapshot.get(0)["x"]
    with counting_reads(monkeypatch) as read:
        assert np.array_equal(snapshot.get(0, span=span)["x"], whole[slice(*span)])
    assert 600 < sum(size for path, size in read.items() if path.startswith("data/")) < 700


@pytest.mark.parametrize("dtype", INT8_DTYPES)
def test_both_writers_store_the_same_rows_and_upkeep_copies_them_unchanged(tmp_path, dtype):
    def stored(snapshot):
        return pq.read_table(snapshot.files, columns=["id", "_digest", *SHAPES]).sort_by("id")

    rows = [row(dtype, key) for key in range(ROWS)]
    own = stored(filled(tmp_path / "own", dtype, "int8", rows))
    cache = fc.Cache(tmp_path / "mixed", key="id", columns=columns(dtype, "int8"))
    with cache.writer() as writer:
        writer.add_batch(rows[:6])
    joining(cache).commit(rows[3:9], group_rows=4)
    joining(cache).commit(rows[9:], options={})
    for step in cache.merge, lambda: cache.compact(order_by="-id"):
        snapshot, found = step(), reader.Cache(cache.path).snapshot()
        found.check()
        assert stored(snapshot).equals(own) and cache.verify(deep=True).ok
        assert declared(snapshot.plan()) == declared(as_read(rows[each["id"]]) for each in found)
        assert plain(snapshot.get(11, columns="wave", span=(40, 99))["wave"]) == plain(
            rounded(rows[11]["wave"])[40:99]
        )
    with cache.writer() as writer:
        writer.add(rows[1] | {"vector": np.ones_like(rows[1]["vector"])})
    with pytest.raises(fc.ConflictError):
        cache.merge()


def test_only_a_cache_with_an_int8_tensor_declares_the_feature(pair):
    headers = (Path(snapshot.files[0]).parents[1] / "cache.json" for snapshot in pair)
    assert [json.loads(header.read_text())["features"] for header in headers] == [["int8"], []]


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_nan_and_infinity_are_refused_with_the_key(tmp_path, bad):
    cache = fc.Cache(tmp_path, key="id", columns={"id": str, "x": fc.Tensor("float32", [2], encoding="int8")})
    values = np.array([[1, 2], [3, bad]], np.float32)
    for given in values, list(values), pa.array(list(values)):
        with pytest.raises(SchemaError, match=f"'second'.* holds {bad}"), cache.writer() as writer:
            writer.add_batch({"id": ["first", "second"], "x": given})


@pytest.mark.parametrize(
    ("dtype", "shape", "options", "message"),
    [
        ("float64", [4], {}, "not float64"),
        ("int8", [4], {}, "not int8"),
        ("float16", [], {}, "at least one axis"),
        ("float16", [4], {"finite": False}, "NaN"),
        ("float16", [900_000_000, 1], {}, "over the limit"),
    ],
)
def test_what_int8_cannot_hold_cannot_be_declared(dtype, shape, options, message):
    with pytest.raises(SchemaError, match=message):
        fc.Tensor(dtype, shape, encoding="int8", **options)
