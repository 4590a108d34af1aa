"""Columns whose nulls hide list items are stored as their visible values."""

import pyarrow as pa
import pytest

import featcache as fc

SECOND = pa.array([False, True, False])
MASKED = pa.StructArray.from_arrays([pa.array([[1], [2, 3], [4]])], ["a"], mask=SECOND)
COLUMNS = {
    "list": pa.ListArray.from_arrays([0, 1, 3, 4], [1, 2, 3, 4], mask=SECOND),
    "fixed list": pa.array([[1, 2], None, [3, 4]], pa.list_(pa.int64(), 2)),
    "struct of lists": MASKED,
    "list of structs": pa.ListArray.from_arrays([0, 2, 2, 3], MASKED),
    "slices": pa.chunked_array([MASKED[1:], MASKED[:0], MASKED[:1]]),
}


@pytest.mark.parametrize("name", COLUMNS)
def test_a_cache_holds_the_same_rows_as_from_python_values(tmp_path, name):
    column = COLUMNS[name]
    cache = fc.Cache(tmp_path, key="id", columns={"id": int, "v": column.type})
    for values in column, column.to_pylist():
        with cache.writer() as writer:
            writer.add_batch({"id": range(3), "v": values})
        snapshot = cache.merge()
        assert [snapshot.get(key)["v"] for key in range(3)] == column.to_pylist()


@pytest.mark.parametrize("name", COLUMNS)
def test_a_saved_plan_holds_the_visible_values(tmp_path, name):
    table = pa.table({"id": range(3), "v": COLUMNS[name]})
    fc.plan("FROM t ORDER BY id", tables={"t": table}).save(tmp_path)
    assert [example["v"] for example in fc.Plan.load(tmp_path)] == COLUMNS[name].to_pylist()
