"""`to_polars` gives the stored values, with every version of Polars that is supported."""

import numpy as np
import polars as pl
import pyarrow.parquet as pq
import pytest
from varied import SCALARS, TENSORS, plain, row_of, tensor_columns

import featcache as fc

TENSOR_COLUMNS = {
    name: tensor
    for kind in TENSORS
    if kind[1] == "list" or kind[0] == "bfloat16"
    for name, tensor in tensor_columns(*kind).items()
}
SCALAR_COLUMNS = {name: kind for name, (kind, _) in SCALARS.items() if "[ns" not in name}


@pytest.fixture(scope="module")
def varied(tmp_path_factory):
    columns = {"id": int, **SCALAR_COLUMNS, **TENSOR_COLUMNS}
    cache = fc.Cache(tmp_path_factory.mktemp("polars"), key="id", columns=columns)
    for keys in range(1), range(1, 9), range(9, 20):
        with cache.writer() as writer:
            writer.add_batch([row_of(columns, key) for key in keys])
    return cache.merge()


def test_every_type_arrives_with_its_values(varied):
    frame, table = varied.to_polars().collect(), pq.read_table(varied.files)
    for name in frame.columns:
        expected = table[name].to_pylist()
        if "float16_list" in name:
            expected = [value and np.array(value, float).tolist() for value in expected]
        assert plain(frame[name].to_list()) == plain(expected), name


@pytest.mark.parametrize(
    "query",
    [
        lambda frame: frame.filter(pl.col("id") % 3 == 2).select("ragged_float16_list", "struct"),
        lambda frame: frame.filter(pl.col("T") > 1, pl.col("bool")).select("string", "id"),
        lambda frame: frame.filter(pl.col("id") > 4).head(6).select("id"),
        lambda frame: frame.head(11).filter(pl.col("id") > 4).select("id"),
        lambda frame: frame.filter(pl.col("id") > 99).select("id", "fixed_int64_list"),
        lambda frame: frame.filter(pl.col("id").map_batches(lambda ids: ids > 7, pl.Boolean)).select("T"),
        lambda frame: frame.slice(7, 5).select("T", "id"),
        lambda frame: frame.select(pl.len()),
    ],
)
def test_a_lazy_query_gives_what_an_eager_one_does(varied, query):
    found, expected = query(varied.to_polars()).collect(), query(varied.to_polars().collect())
    assert found.schema == expected.schema and found.rows() == expected.rows()
