"""Random schemas and rows come back bit for bit, from our reader and from other engines."""

import datetime
import tempfile

import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

import featcache as fc
from featcache.format.tensor import DTYPES, LIST_DTYPES
from featcache.writers.intake import output

TEXT = st.text(max_size=6)
SCALARS = [
    (str, TEXT),
    (int, st.integers(-(2**63), 2**63 - 1)),
    (float, st.floats()),
    (bool, st.booleans()),
    (bytes, st.binary(max_size=6)),
    (pa.uint64(), st.integers(0, 2**64 - 1)),
    (pa.float32(), st.floats(width=32)),
    (datetime.date, st.dates(datetime.date(1900, 1, 1))),
    (datetime.datetime, st.datetimes(datetime.datetime(1900, 1, 1)).map(lambda t: t.replace(fold=0))),
    (list[str], st.lists(st.none() | TEXT, max_size=3)),
    (
        pa.struct({"a": pa.int8(), "b": pa.list_(pa.bool_())}),
        st.builds(dict, a=st.integers(0, 9), b=st.lists(st.booleans(), max_size=2)),
    ),
]


@st.composite
def tensors(draw):
    dtype = draw(st.sampled_from(list(DTYPES)))
    encoding = draw(st.sampled_from(["bytes", "zstd"] + ["list"] * 3 * (dtype in LIST_DTYPES)))
    shape = draw(st.lists(st.sampled_from([1, 2, 5, "T", "U"]), max_size=3))
    return fc.Tensor(dtype, shape, nullable=draw(st.booleans()), finite=False, encoding=encoding)


def any_bits(rng, tensor, sizes):
    shape, dtype = [sizes.get(axis, axis) for axis in tensor.shape], DTYPES[tensor.dtype]
    bits = rng.integers(0, 2 if dtype.kind == "b" else 256, int(np.prod(shape)) * dtype.itemsize, np.uint8)
    return bits.view(dtype).reshape(shape)


@st.composite
def caches(draw):
    scalars = {f"s.{at}": kind for at, kind in enumerate(draw(st.lists(st.sampled_from(SCALARS), max_size=3)))}
    declared = {
        f"t {at}": tensor for at, tensor in enumerate(draw(st.lists(tensors(), min_size=1, max_size=4)))
    }
    rng, rows = np.random.default_rng(draw(st.integers(0, 2**32))), []
    for key in range(draw(st.integers(1, 12))):
        sizes = {"T": int(rng.integers(0, 5)), "U": int(rng.integers(0, 3))}
        row = {"id": key, "part": [None, "a", "b"][rng.integers(3)]}
        row |= {name: draw(st.none() | values) for name, (_, values) in scalars.items()}
        for name, tensor in declared.items():
            row[name] = None if tensor.nullable and rng.random() < 0.3 else any_bits(rng, tensor, sizes)
        rows.append(row)
    return {"id": int, "part": str} | {name: kind for name, (kind, _) in scalars.items()} | declared, rows


def bits(value):
    """Comparable with ==, and different for NaNs and zeros that differ."""
    return (value.dtype.name, value.shape, value.tobytes()) if isinstance(value, np.ndarray) else repr(value)


def engine_value(scalar, tensor, shape):
    if not scalar.is_valid:
        return None
    dtype = DTYPES[tensor.dtype]
    if tensor.encoding == "list":
        return scalar.values.to_numpy(zero_copy_only=False).reshape(shape)
    data = scalar.as_py()
    return np.frombuffer(zstandard.decompress(data) if tensor.encoding == "zstd" else data, dtype).reshape(
        shape
    )


@settings(max_examples=40)
@given(caches(), st.integers(1, 5), st.sampled_from([1, 3, 1000]), st.sampled_from(["mmap", "pread"]))
def test_rows_come_back_bit_for_bit_in_every_engine(case, batch_size, group_rows, io):
    columns, rows = case
    with (
        tempfile.TemporaryDirectory() as folder,
        pytest.MonkeyPatch.context() as patch,
        duckdb.connect() as sql,
    ):
        patch.setattr(output, "MOST_GROUP_ROWS", group_rows)
        patch.setenv("FEATCACHE_IO", io)
        cache = fc.Cache(folder, key="id", columns=columns, partition_by="part")
        with cache.writer() as writer:
            for start in range(0, len(rows), batch_size):
                writer.add_batch(rows[start : start + batch_size])
        snapshot = cache.merge()
        assert cache.verify(deep=True).ok
        streamed = {example["id"]: example for example in snapshot.plan()}
        for row in rows:
            for found in (snapshot.get(row["id"]), streamed[row["id"]]):
                assert {name: bits(found[name]) for name in row} == {name: bits(row[name]) for name in row}
        engines = {
            "pyarrow": pq.read_table(snapshot.files),
            "duckdb": sql.read_parquet(snapshot.files).to_arrow_table(),
        }
        # Polars 1 misreads some valid list columns.
        if not pl.__version__.startswith("1."):
            engines["polars"] = pl.read_parquet(snapshot.files).to_arrow()
    for engine, table in engines.items():
        for at, key in enumerate(table["id"].to_pylist()):
            for name, expected in rows[key].items():
                if not isinstance(columns[name], fc.Tensor):
                    assert repr(table[name][at].as_py()) == repr(expected), engine
                    continue
                found = engine_value(table[name][at], columns[name], np.shape(expected))
                if engine == "duckdb" and found is not None and found.dtype != expected.dtype:
                    # DuckDB widens float16.
                    np.testing.assert_array_equal(found, expected.astype(np.float32))
                else:
                    assert bits(found) == bits(expected), engine
        assert len(table) == len(rows)


def every_pattern(dtype):
    """All values of a narrow dtype; of a wide one, those around zero, the sign and the largest exponent."""
    width = dtype.itemsize
    if width <= 2:
        return np.arange(2 if dtype.kind == "b" else 256**width).astype(f"u{width}").view(dtype)
    edges = [edge << (8 * width - 16) for edge in (0, 0x0010, 0x0080, 0x7F80, 0x7FF0, 0x8000, 0xFF80, 0xFFF0)]
    return np.array([(edge + step) % 256**width for edge in edges for step in (-1, 0, 1)], f"u{width}").view(
        dtype
    )


def test_every_dtype_keeps_its_zeros_subnormals_and_extremes_from_numpy_and_torch(tmp_path):
    columns = {name: fc.Tensor(name, [f"n_{name}"], finite=False) for name in DTYPES}
    cache = fc.Cache(tmp_path, key="id", columns={"id": str} | columns)
    arrays = {name: every_pattern(dtype) for name, dtype in DTYPES.items()}
    tensors = {
        name: torch.from_numpy(a.view(np.uint8).copy()).view(getattr(torch, name)) for name, a in arrays.items()
    }
    with cache.writer() as writer:
        writer.add({"id": "numpy"} | arrays)
        writer.add_batch({"id": ["torch"]} | {name: tensor[None] for name, tensor in tensors.items()})
    snapshot = cache.merge()
    for key in ("numpy", "torch"):
        assert {n: bits(snapshot.get(key)[n]) for n in arrays} == {
            n: bits(array) for n, array in arrays.items()
        }


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("rows", [2, 3000], ids=["held", "written at once"])
def test_the_values_at_the_time_of_the_call_are_stored_whatever_their_strides(tmp_path, dtype, rows):
    cache = fc.Cache(tmp_path, key="id", columns={"id": int, "score": float, "x": fc.Tensor(dtype, [40, 40])})
    buffer, keys, scores = (
        torch.zeros(rows, 40, 40, dtype=getattr(torch, dtype)),
        np.arange(rows),
        np.zeros(rows),
    )
    views = [
        lambda: buffer,
        lambda: buffer.transpose(1, 2),
        lambda: list(buffer),
        lambda: buffer[:, :1].expand(rows, 40, 40),
        lambda: buffer.clone().requires_grad_() * 1,
    ]
    expected = []
    with cache.writer() as writer:
        for number, view in enumerate(views):
            buffer.copy_(torch.randn(40, 40))
            scores[:] = number
            writer.add_batch({"id": keys, "score": scores, "x": view()})
            expected.append(view()[-1].detach().float().numpy().copy())
            buffer.zero_()
            keys += rows
        scores[:] = -1
    found = cache.merge().take([rows * (number + 1) - 1 for number in range(len(views))])
    np.testing.assert_array_equal(found["x"].astype(np.float32), expected)
    assert found["score"].tolist() == list(range(len(views)))


def test_tensors_may_come_as_arrow_lists_python_lists_or_another_byte_order(tmp_path):
    cache = fc.Cache(
        tmp_path, key="id", columns={"id": int, "x": fc.Tensor("float32", ["T", 2], nullable=True)}
    )
    values = [[[1, 2], [3, 4.5]], None, []]
    forms = [
        values,
        pa.array(values),
        pa.array([[0], [1, 2, 3, 4.5], None, []], pa.list_(pa.float32()))[1:],
        [np.array(values[0], ">f4"), None, np.empty((0, 2), np.float16)],
    ]
    with cache.writer() as writer:
        for number, form in enumerate(forms):
            writer.add_batch({"id": range(3 * number, 3 * number + 3), "x": form})
    found = [example["x"] for example in cache.merge().plan()]
    assert [None if x is None else x.tolist() for x in found] == values * len(forms)
    assert {x.shape for x in found if x is not None} == {(2, 2), (0, 2)}


def test_odd_partition_values_and_names_stay_values_inside_the_cache(tmp_path):
    values = ["a/b", "a_b", "..", "../../x", "007", "", None, "null", "Привет", "a=b", "*", "it's", "x" * 300]
    folder, part, name = tmp_path / "run=1" / 'it\'s "a" [c]ache*', "../p'a\"rt", "x'); DROP TABLE c; --"
    cache = fc.Cache(
        folder, key="k0", columns={"k0": int, part: str, name: fc.Tensor("int32", ['"T'])}, partition_by=part
    )
    with cache.writer() as writer:
        writer.add_batch([{"k0": key, part: value, name: [key]} for key, value in enumerate(values)])
    snapshot = cache.merge()
    assert all(folder in path.parents for path in tmp_path.rglob("*") if path.is_file())
    assert len(snapshot.files) == len(values)
    expected = {
        "k0": list(range(len(values))),
        part: values,
        name: [[key] for key in range(len(values))],
        '"T': [1] * len(values),
    }
    assert fc.query("FROM c ORDER BY k0", tables={"c": snapshot}).to_pydict() == expected
    assert snapshot.to_polars().sort("k0").collect().to_dict(as_series=False) == expected
    plan = snapshot.plan(where='"../p\'a""rt" = $value', params={"value": "007"})
    assert [(example[part], example[name].tolist()) for example in plan] == [("007", [4])]
