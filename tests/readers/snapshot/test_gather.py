"""Whatever is fetched, and however it is stored, it equals plain NumPy slicing."""

import math
import random
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pytest
from support import counting_reads

import featcache as fc
from featcache.format.tensor import DTYPES, LIST_DTYPES, widens
from featcache.writers.intake import output

KEYS = 12


@dataclass
class Stored:
    snapshot: fc.Snapshot
    tensor: fc.Tensor
    values: list


def random_tensor(rng, dtype, axes):
    shape = [rng.choice([1, 2, 5, f"A{at}", f"A{at}"]) for at in range(axes)]
    encoding = rng.choice(["bytes", "zstd", *["list"] * 2 * (dtype in LIST_DTYPES)])
    return fc.Tensor(dtype, shape, nullable=rng.random() < 0.4, encoding=encoding)


def random_value(rng, tensor):
    if tensor.nullable and rng.random() < 0.25:
        return None
    sizes = [[0, 1, 4, 7], *[[0, 2, 2, 2, 3]] * 2]
    shape = [rng.choice(sizes[at]) if isinstance(axis, str) else axis for at, axis in enumerate(tensor.shape)]
    numbers = [rng.randrange(2 if tensor.dtype == "bool" else 100) for _ in range(math.prod(shape))]
    return np.array(numbers, np.float64).astype(DTYPES[tensor.dtype]).reshape(shape)


def store(rng, path, tensor):
    cache = fc.Cache(path, key="id", columns={"id": int, "part": int, "x": tensor}, partition_by="part")
    values = [random_value(rng, tensor) for _ in range(KEYS)]
    with cache.writer() as writer:
        writer.add_batch([{"id": k, "part": k % 2, "x": values[k]} for k in rng.sample(range(KEYS), KEYS)])
    return Stored(cache.merge(), tensor, values)


def random_item(rng, stored, optional):
    """A key and a span that fits it."""
    key = None if optional and rng.random() < 0.2 else rng.randrange(KEYS)
    value = None if key is None else stored.values[key]
    length = len(value) if value is not None and value.ndim else 0
    start = rng.choice([0, rng.randint(0, length)])
    return key, start, rng.choice([length, rng.randint(start, length)])


def random_plan(rng, stored, form, dtype, pad):
    """A plan, and by the name of each of its examples, the list of its items or None."""
    cut = bool(stored.tensor.shape)
    spanned, stride = cut and rng.random() < 0.6, rng.choice([1, 1, 2, 3]) if cut else 1
    optional, rows, expected = rng.random() < 0.5, [], {}
    for _ in range(14):
        name, items, arrays = str(rng.random()), [], []
        for _ in range(1 if form == "one" else rng.choice([0, 1, 2, 4])):
            key, start, stop = item = random_item(rng, stored, optional)
            value = None if key is None else stored.values[key]
            if value is not None and cut:
                value = value[start:stop:stride] if spanned else value[::stride]
            known = [array.shape[1:] for array in arrays if array is not None]
            if form != "concat" or value is None or not known or known[0] == value.shape[1:]:
                items.append(item)
                arrays.append(value if value is None else value.astype(DTYPES[dtype]))
        columns = items[0] if form == "one" else [[item[at] for item in items] for at in range(3)]
        if form != "one" and optional and rng.random() < 0.15:
            columns, arrays = [None] * 3, None
        rows.append(dict(zip(("name", "key", "start", "stop"), (name, *columns), strict=True)))
        expected[name] = arrays
    kind = pa.int64() if form == "one" else pa.list_(pa.int64())
    schema = pa.schema({"name": pa.string(), "key": kind, "start": kind, "stop": kind})
    span = ("start", "stop") if spanned else None
    fetch = fc.Fetch(
        "c", "x", on="key", span=span, stride=stride, concat=form == "concat", dtype=dtype, pad=pad
    )
    tables = {"c": stored.snapshot, "t": pa.Table.from_pylist(rows, schema)}
    return fc.plan("FROM t", tables=tables, fetch={"x": fetch}), expected


def expected_value(items, form, empty):
    if items is None or form == "list":
        return items
    present = [item for item in items if item is not None]
    return items[0] if form == "one" else np.concatenate(present) if present else empty


def lengths_of(items):
    return [0 if item is None else len(item) if item.ndim else 1 for item in items or []]


def assert_same(found, expected):
    if isinstance(expected, list):
        assert isinstance(found, list)
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    elif expected is None:
        assert found is None
    else:
        assert (found.dtype, found.shape, found.tobytes()) == (
            expected.dtype,
            expected.shape,
            expected.tobytes(),
        )


def stacked(arrays, least, dtype, pad):
    shapes = [[0] * len(least) if array is None else list(array.shape) for array in arrays]
    out = np.full([len(arrays), *map(max, zip(least, least, *shapes, strict=True))], pad, dtype)
    for at, array in enumerate(arrays):
        if array is not None:
            out[(at, *map(slice, array.shape))] = array
    return out, shapes


def assert_batch(batch, expected, form, least, dtype, pad):
    items = [expected[name] for name in batch["name"]]
    if form == "list":
        flat, _ = stacked([item for some in items for item in some or []], least, dtype, pad)
        cuts = np.cumsum([len(some or []) for some in items])[:-1]
        values, _ = stacked(np.split(flat, cuts), [0, *flat.shape[1:]], dtype, pad)
        own = [stacked(some or [], [0] * len(least), dtype, pad)[0] for some in items]
        shapes = [list(array.shape) for array in own]
    else:
        arrays = [expected_value(some, form, np.empty(least, dtype)) for some in items]
        values, shapes = stacked(arrays, least, dtype, pad)
        shapes = [shape or [int(array is not None)] for shape, array in zip(shapes, arrays, strict=True)]
        if "x_shape" not in batch:
            assert all(array is not None and array.shape == values.shape[1:] for array in arrays)
    assert_same(batch["x"], values)
    assert batch["x"].flags.writeable
    assert "x_shape" not in batch or batch["x_shape"].tolist() == shapes
    if form != "one":
        lengths = [np.array(lengths_of(some), np.int64) for some in items]
        assert_same(batch["x_lengths"], stacked(lengths, [0], np.int64, 0)[0])


@pytest.mark.parametrize("seed", range(17))
def test_every_fetch_equals_plain_slicing(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(output, "MOST_GROUP_ROWS", rng.choice([1, 2, 5]))
    monkeypatch.setattr(output, "MOST_FILE_GROUPS", rng.choice([2, 100]))
    monkeypatch.setenv("FEATCACHE_IO", ["mmap", "pread"][seed % 2])
    axes, own = rng.choice([0, 1, 1, 2, 2, 2, 3]), list(DTYPES)[seed % len(DTYPES)]
    dtype = rng.choice([own, rng.choice([name for name in DTYPES if widens(DTYPES[own], DTYPES[name])])])
    other = rng.choice([own, *(name for name in DTYPES if widens(DTYPES[name], DTYPES[dtype]))])
    caches = [
        store(rng, tmp_path / str(at), random_tensor(rng, kind, axes)) for at, kind in enumerate([own, other])
    ]
    for form in ["one", "list", "concat"][: 3 if axes else 2]:
        pad = rng.choice([0, 1] if dtype == "bool" else [0, 112])
        used = [caches[0], *rng.choice([[], caches[:1], caches[1:], caches[1:]])]
        plans, expected = {}, {}
        for at, stored in enumerate(used):
            plans[str(at)], some = random_plan(rng, stored, form, dtype, pad)
            expected |= some
        mixture = fc.mix({name: (plan, 1) for name, plan in plans.items()}, rows=len(expected))
        plan = rng.choice([mixture, fc.stages(plans)]) if len(plans) > 1 else plans["0"]
        if rng.random() < 0.3:
            plan.save(tmp_path / form)
            plan = fc.Plan.load(tmp_path / form)

        declared = [[axis if isinstance(axis, int) else 0 for axis in stored.tensor.shape] for stored in used]
        least = [min(sizes) for sizes in zip(*declared, strict=True)]
        if plan._examples.header.fetches["x"].cut:
            least[0] = 0
        examples = list(plan)
        assert sorted(example["name"] for example in examples) == sorted(expected)
        for example in [*examples, *(plan[at] for at in range(0, len(plan), 4))]:
            items = expected[example["name"]]
            assert_same(example["x"], expected_value(items, form, np.empty(least, DTYPES[dtype])))
            assert form != "concat" or example["x_lengths"].tolist() == lengths_of(items)
        for shuffle, size in ("none", 1), ("full", 3), ("blocks", 5):
            batches = plan.batches(batch_size=size, shuffle=shuffle)
            for batch in (seen := [*batches, batches[-1]]):
                assert_batch(batch, expected, form, least, DTYPES[dtype], pad)
            assert len({tuple(batch) for batch in seen}) == 1


def episodes(path, tensor, rows=4, steps=200):
    shape = [steps if isinstance(axis, str) else axis for axis in tensor.shape]
    values = np.random.default_rng(0).integers(0, 200, (rows, *shape)).astype(DTYPES[tensor.dtype])
    cache = fc.Cache(path, key="id", columns={"id": int, "x": tensor})
    with cache.writer() as writer:
        writer.add_batch({"id": range(rows), "x": values})
    return cache.merge(), values


@pytest.mark.parametrize("tensor", [fc.Tensor("float32", ["T", 256]), fc.Tensor("uint8", [200, 1024])], ids=str)
@pytest.mark.parametrize(("stride", "steps"), [(1, 12), (4, 3)])
def test_only_the_bytes_of_a_span_are_read(tmp_path, monkeypatch, tensor, stride, steps):
    snapshot, values = episodes(tmp_path, tensor)
    with counting_reads(monkeypatch) as seen:
        fetch = {"x": fc.Fetch("e", "x", span=(50, 62), stride=stride)}
        plan = fc.plan("SELECT id FROM e", tables={"e": fc.open(tmp_path)}, fetch=fetch)
        assert sum(size for path, size in seen.items() if path.startswith("data/")) < values.nbytes / 10
        plan[0]  # The footer and the shapes.
        seen.clear()
        np.testing.assert_array_equal(plan[2]["x"], values[2, 50:62:stride])
        assert sum(seen.values()) == steps * 1024
        batches = plan.batches(batch_size=len(snapshot), shuffle="full")
        seen.clear()
        (batch,) = batches
        np.testing.assert_array_equal(batch["x"], values[batch["id"], 50:62:stride])
        assert sum(seen.values()) == len(snapshot) * steps * 1024


@pytest.mark.parametrize("io", ["mmap", "pread"])
def test_large_values_from_mapped_and_decompressed_caches_share_a_batch(tmp_path, monkeypatch, io):
    monkeypatch.setenv("FEATCACHE_IO", io)
    plans = {}
    for encoding in "list", "zstd":
        snapshot, values = episodes(tmp_path / encoding, fc.Tensor("float32", [200, 512], encoding=encoding))
        plans[encoding] = snapshot.plan(), 1
    for batch in fc.mix(plans, rows=8).batches(batch_size=4):
        np.testing.assert_array_equal(batch["x"], values[batch["id"]])


def test_a_batch_of_empty_lists_has_the_same_shape_however_it_is_reached(snapshot):
    lists = {"ids": [[], [20], [40]]}
    plan = fc.plan("FROM t", tables={"t": lists, "c": snapshot}, fetch={"x": fc.Fetch("c", "frames", on="ids")})
    batches = plan.batches(batch_size=1)
    assert next(iter(batches))["x"].shape == batches[0]["x"].shape == (1, 0, 0, 3)
