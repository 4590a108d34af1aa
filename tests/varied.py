"""Columns of every type that the format has, with values at their edges, and a form in which to compare values."""

import datetime as dt
import importlib.util
import json
import math
from pathlib import Path

import ml_dtypes
import numpy as np
import pyarrow as pa

import featcache as fc
from featcache.format.tensor import DTYPES, INT8_DTYPES

ROOT = Path(__file__).parents[1]
LISTED = ("float16", "float32", "float64", "int32", "int64", "uint32", "uint64")
TENSORS = [(dtype, how) for dtype in DTYPES for how in ("list", "bytes", "zstd")[dtype not in LISTED :]]
INTEGERS = [np.iinfo(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]
# By name: the type, and two values.
SCALARS = {
    "bool": (pa.bool_(), [True, False]),
    **{str(info.dtype): (pa.from_numpy_dtype(info.dtype), [info.max, info.min]) for info in INTEGERS},
    "float32": (pa.float32(), [-0.0, -math.inf]),
    "float64": (pa.float64(), [0.1, math.nan]),
    "string": (pa.string(), ["é'\n語😀", ""]),
    "binary": (pa.binary(), [b"\0\xff", b""]),
    "date32": (pa.date32(), [dt.date(2001, 2, 3), dt.date(1969, 12, 31)]),
    **{
        f"timestamp[{unit}{', UTC' * bool(zone)}]": (
            pa.timestamp(unit, zone),
            pa.array([10**digits + 1, -1], pa.timestamp(unit, zone)).to_pylist(),
        )
        for unit, digits in [("ms", 12), ("us", 15), ("ns", 18)]
        for zone in (None, "UTC")
    },
    "list": (pa.list_(pa.list_(pa.string())), [[["a", None], None, []], []]),
    "struct": (
        pa.struct([("a", pa.string()), ("b", pa.list_(pa.bool_()))]),
        [{"a": "x", "b": [True]}, {"a": None, "b": None}],
    ),
}


def example(name):
    """A program of examples/, as a module."""
    found = importlib.util.spec_from_file_location(name, ROOT / "examples" / f"{name}.py")
    module = importlib.util.module_from_spec(found)
    found.loader.exec_module(module)
    return module


reader, writer = example("spec_reader"), example("spec_writer")


def joining(cache):
    """A foreign writer for a cache that exists."""
    header = json.loads(Path(cache.path, "cache.json").read_text())
    return writer.Writer(
        cache.path, **{name: header[name] for name in ("columns", "key", "partition_by", "identity")}
    )


def array(dtype, shape, seed):
    """Arbitrary bits, but for NaN and infinity."""
    kind, rng = DTYPES[dtype], np.random.default_rng(seed)
    bits = rng.integers(0, 2 if dtype == "bool" else 256, math.prod(shape) * kind.itemsize, np.uint8)
    values = bits.view(kind).reshape(shape)
    with np.errstate(invalid="ignore"):
        values[~np.isfinite(values)] = 1
    return values


def int8_edges(dtype, *shape, seed=0):
    """Numbers whose lines are ordinary, or zero, or near the least or the greatest that `dtype` has."""
    rng, limits = np.random.default_rng([seed, *shape]), ml_dtypes.finfo(DTYPES[dtype])
    tiny, least = float(limits.smallest_normal), float(limits.smallest_subnormal)
    sizes = [1, float(limits.max), 300 * tiny, 0, 7, 3 * least, tiny, 1e-3, 1000]
    lines = np.resize(np.roll(sizes, seed), (*shape[:-1], 1))
    return (lines * rng.uniform(-1.1, 1.1, shape).clip(-1, 1)).astype(DTYPES[dtype])


def rounded(value):
    """What comes back from an int8 tensor, according to the programs in examples/."""
    assert value.dtype.name in INT8_DTYPES
    tensor = {"dtype": value.dtype.name, "encoding": "int8"}
    return reader.elements(tensor, writer.int8_bytes(value.dtype.name, value), value.shape).view(value.dtype)


def tensor_columns(dtype, encoding):
    """A fixed, a ragged and a nullable tensor."""
    forms = {"fixed": ([2, 2], False), "ragged": (["T", 2], False), "optional": ([3], True)}
    return {
        f"{form}_{dtype}_{encoding}": fc.Tensor(dtype, shape, nullable=nullable, encoding=encoding)
        for form, (shape, nullable) in forms.items()
    }


def row_of(columns, key):
    """A row for columns of `SCALARS`, tensors and `id`. Some keys give nulls, and some give named axes of 0."""
    samples = dict(SCALARS.values())

    def value(place, kind):
        if not isinstance(kind, fc.Tensor):
            return [*samples[kind], None][key % 3]
        shape = [key % 4 if isinstance(axis, str) else axis for axis in kind.shape]
        return None if kind.nullable and key % 3 == 1 else array(kind.dtype, shape, [key, place])

    return {name: key if name == "id" else value(at, kind) for at, (name, kind) in enumerate(columns.items())}


def plain(value):
    """`value` as JSON, exactly: tensors by their bytes, and floats by their text, so that NaN equals NaN."""
    if isinstance(value, dict):
        return {name: plain(item) for name, item in value.items()}
    if isinstance(value, list):
        return [plain(item) for item in value]
    if isinstance(value, np.ndarray):
        return {"shape": list(value.shape), "hex": value.tobytes().hex()}
    if isinstance(value, bytes):
        return {"hex": value.hex()}
    if isinstance(value, dt.date):
        return value.isoformat()
    return repr(value) if isinstance(value, float) else value


def declared(rows):
    """Rows in plain form, without the columns that the format adds."""
    return [
        plain({name: row[name] for name in row if name[0] != "_" and name not in ("T", "U")}) for row in rows
    ]
