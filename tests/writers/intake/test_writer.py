"""What a writer refuses, and that nothing is lost or half stored when it does."""

import errno
import itertools
import os
import signal
import threading
import time
import tracemalloc

import ml_dtypes
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import COLUMNS, assert_holds, row, write

import featcache as fc
from featcache.format.tensor import DTYPES, is_float
from featcache.writers.intake import output
from featcache.writers.intake.output import PartitionWriter


def batch(keys=(5, 6), **changes):
    return {name: [row(key)[name] for key in keys] for name in COLUMNS} | changes


REFUSED = {
    "a wider float": (
        batch(pooled=np.ones((2, 4), np.float32)),
        r"'pooled' of key 5 .* float32.* float16.*cast it",
    ),
    "bfloat16 for float16": (batch(pooled=np.ones((2, 4), ml_dtypes.bfloat16)), "is bfloat16"),
    "a Python float that rounds": (batch(pooled=[[1, 2, 3, 4], [0.1, 0, 0, 0]]), "'pooled' of key 6"),
    "text for a tensor": (batch(pooled=["a", "b"]), "not an array of numbers"),
    "uneven lists": (batch(frames=[[[1, 2, 3], [1]]] * 2), "not an array of numbers"),
    "masked values": (batch(pooled=np.ma.masked_equal(np.eye(2, 4, dtype=np.float16), 1)), "masked"),
    "another width": (batch(pooled=np.ones((2, 5), np.float16)), r"shape \[5\], but is declared as \[4\]"),
    "another rank": (batch(frames=np.ones((2, 3), np.float32)), r"shape \[3\], but is declared as \['T', 3\]"),
    "an Arrow list of another length": (batch(frames=pa.array([[1.0, 2, 3], [1, 2]])), r"key 6 .* shape \[2\]"),
    "a null inside an Arrow list": (batch(frames=pa.array([[1.0, 2, 3], [1, None, 2]])), "key 6 .* null among"),
    "too few rows": (batch(pooled=np.ones((1, 4), np.float16)), "'pooled' .* has 1 row, but 'id' has 2"),
    "one value for a column": (batch(domain="read"), "one value for each row"),
    "a null tensor": (batch(pooled=[row(5)["pooled"], None]), "key 6 .* is None.*nullable=True"),
    "a null key": (batch(id=[5, None]), "'id' is null in row 1"),
    "a key as text": (batch(id=["5", "6"]), "'id' .* holds '5'"),
    "a number for text": (batch(domain=[1, 2]), "'domain' of key 5 .* declared as string"),
    "a key twice": (batch(id=[5, 5]), "key 5 is given twice"),
    "a key of an earlier batch": (batch(id=[5, 1]), "key 1 is given twice"),
    "an undeclared column": (batch(poolde=[1, 2]), "'poolde'.* does not declare.*Did you mean 'pooled'"),
    "an axis as a column": (batch(T=[1, 2]), "It is an axis"),
    "an absent column": (
        {"id": [5], "domain": ["read"], "pooled": [row(5)["pooled"]]},
        "lacks the column 'frames'",
    ),
    "a row without a scalar": ([row(5), {"id": 6}], "Row 1 .* lacks 'domain'"),
    "not a batch": (np.ones((2, 4)), "dict of columns or a list of row dicts"),
    "over the size limit": (
        batch([5], frames=np.broadcast_to(np.float32(0), (1, 200_000_000, 3))),
        "2,400,000,000 bytes, over the limit of 2,000,000,000",
    ),
}


def test_a_refused_batch_says_why_and_changes_nothing(cache):
    write(cache, [0])
    with cache.writer() as writer:
        writer.add(row(1))
        for columns, message in REFUSED.values():
            with pytest.raises(fc.SchemaError, match=message):
                writer.add_batch(columns)
        writer.add_batch(batch())
    assert_holds(cache.merge(), [0, 1, 5, 6])


@pytest.mark.parametrize("dtype", [name for name, dtype in DTYPES.items() if is_float(dtype)])
def test_exactly_the_values_that_are_not_finite_are_refused(tmp_path, dtype):
    kind, info = DTYPES[dtype], ml_dtypes.finfo(DTYPES[dtype])
    if kind.itemsize <= 2:
        values = np.arange(256**kind.itemsize).astype(f"u{kind.itemsize}").view(kind)
    else:
        values = np.array([0, -0.0, info.max, info.min, info.tiny, np.inf, -np.inf, np.nan, -np.nan], kind)
    with np.errstate(invalid="ignore"):
        finite = np.isfinite(values.astype(np.float64))
    cache = fc.Cache(tmp_path, key="id", columns={"id": str, "x": fc.Tensor(dtype, ["T"])})
    with cache.writer() as writer:
        writer.add({"id": "good", "x": values[finite]})
        bad = values[~finite]
        for at in {0, len(bad) // 2 - 1, len(bad) // 2, len(bad) - 1}:
            with pytest.raises(fc.SchemaError, match="'x' of key 'bad' .* holds -?(nan|inf)"):
                writer.add_batch({"id": ["fine", "bad"], "x": [values[:1], np.append(values[:1], bad[at])]})


def test_tensors_that_share_an_axis_must_agree_unless_one_is_null(tmp_path):
    columns = {
        "id": int,
        "a": fc.Tensor("int32", ["T"], nullable=True),
        "b": fc.Tensor("uint8", [2, "T"], nullable=True),
    }
    cache = fc.Cache(tmp_path, key="id", columns=columns)
    with cache.writer() as writer:
        with pytest.raises(fc.SchemaError, match="'b' of key 0 .* T = 2, but 'a' has T = 3"):
            writer.add({"id": 0, "a": [1, 2, 3], "b": [[1, 2], [3, 4]]})
        with pytest.raises(fc.SchemaError, match="'b' of key 0 .* uint8"):
            writer.add({"id": 0, "b": np.array([[1], [-1]])})
        writer.add_batch([{"id": 0, "b": np.array([[1, 2], [3, 255]])}, {"id": 1, "a": [7]}, {"id": 2}])
    assert fc.query("SELECT T FROM c ORDER BY id", tables={"c": cache.merge()})["T"].to_pylist() == [2, 1, None]


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (
            lambda: {"a": fc.Tensor("int32", ["T"]), "b": fc.Tensor("int32", ["t"])},
            "axis 't' clashes with the axis 'T'",
        ),
        (lambda: {"T": int, "a": fc.Tensor("int32", ["T"])}, "axis 'T' clashes with the column 'T'"),
        (lambda: {"ID": str}, "column 'ID' clashes"),
        (lambda: {"_base": int}, "underscore"),
        (lambda: {"a": fc.Tensor("int32", ["T"]), "a_shape": str}, "shapes of 'a' as 'a_shape'"),
        (lambda: {"a": dict}, "Column 'a': .* is not a column type"),
        (lambda: {"id": float}, "key names 'id', which is double"),
        (lambda: {"a": fc.Tensor("float17", [1])}, "Did you mean 'float16'"),
        (lambda: {"a": fc.Tensor("int32", [0])}, "1 or more"),
        (lambda: {"a": fc.Tensor("int32", [None])}, 'a name such as "T"'),
        (lambda: {"a": fc.Tensor("bfloat16", [1], encoding="list")}, "no list of bfloat16"),
        (lambda: {"a": fc.Tensor("float32", [1 << 20, 1 << 10])}, "over the limit"),
    ],
)
def test_a_wrong_declaration_creates_nothing(tmp_path, declare, message):
    with pytest.raises(fc.SchemaError, match=message):
        fc.Cache(tmp_path / "cache", key="id", columns={"id": int} | declare())
    assert not os.listdir(tmp_path)


def test_a_second_writer_with_another_width_or_dtype_is_refused(cache):
    for other in (fc.Tensor("float16", [5]), fc.Tensor("bfloat16", [4])):
        with pytest.raises(fc.SchemaError, match="column 'pooled': stored .*float16.*, given"):
            fc.Cache(cache.path, key="id", columns=COLUMNS | {"pooled": other}, partition_by="domain")


def test_metadata_that_json_cannot_hold_creates_nothing(tmp_path):
    with pytest.raises(fc.SchemaError, match="metadata.*hook"):
        fc.Cache(tmp_path / "cache", key="id", columns={"id": int}, metadata={"hook": object()})
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize(("sent", "raised"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)])
@pytest.mark.parametrize("in_a_write", [False, True])
def test_ctrl_c_and_sigterm_commit_the_rows_before_them(cache, monkeypatch, sent, raised, in_a_write):
    add, handler = PartitionWriter.add, signal.getsignal(sent)
    if in_a_write:
        monkeypatch.setattr("featcache.writers.intake.writer.WAITING_BYTES", 0)
    with pytest.raises(raised), cache.writer() as writer:
        writer.add(row(0))
        if in_a_write:
            monkeypatch.setattr(PartitionWriter, "add", lambda *given: signal.raise_signal(sent) or add(*given))
        writer.add(row(1))
        signal.raise_signal(sent)
    monkeypatch.undo()
    assert_holds(cache.merge(), [0, 1])
    assert signal.getsignal(sent) == handler


def test_a_refused_row_that_ends_the_block_does_not_cost_the_rows_before_it(cache):
    with pytest.raises(fc.SchemaError, match="has committed the 2 rows"), cache.writer() as writer:
        for each in [row(0), row(1), row(2) | {"pooled": np.full(4, np.nan, np.float16)}]:
            writer.add(each)
    assert_holds(cache.merge(), [0, 1])


def test_another_exception_drops_only_what_was_not_committed_and_says_so(cache, caplog):
    with pytest.raises(ZeroDivisionError), cache.writer() as writer:
        writer.add(row(0))
        writer.commit()
        writer.add(row(1))
        raise ZeroDivisionError
    with pytest.raises(fc.CacheError, match="Open another"):
        writer.add(row(2))
    assert_holds(cache.merge(), [0])
    assert "has dropped 1 row" in caplog.text


def test_a_full_disk_is_named_and_the_writer_commits_nothing_more(cache, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with pytest.raises(fc.CacheError, match="failed, and dropped the rows"), cache.writer() as writer:
        writer.add(row(0))
        writer.commit()
        writer.add_batch([row(1), row(2)])
        with (
            monkeypatch.context() as patch,
            pytest.raises(fc.CacheError, match="No space left.*Free some space"),
        ):
            patch.setattr(os, "pwritev", full)
            writer.commit()
    assert_holds(cache.merge(), [0])
    assert not [name for _, _, names in os.walk(cache.path) for name in names if name.endswith(".tmp")]


def test_memory_does_not_grow_with_the_partitions_that_are_open(tmp_path, monkeypatch):
    monkeypatch.setattr(output, "MOST_HELD_BYTES", 1 << 20)
    cache = fc.Cache(
        tmp_path,
        key="id",
        columns={"id": int, "part": int, "x": fc.Tensor("uint8", [100_000])},
        partition_by="part",
    )
    values = np.zeros((10, 100_000), np.uint8)
    with cache.writer() as writer:
        for start in range(0, 400, 10):
            # The first batches import what writing needs, which is no memory of the writer's.
            if start == 20:
                tracemalloc.start()
            writer.add_batch(
                {"id": np.arange(start, start + 10), "part": np.arange(start, start + 10) % 40, "x": values}
            )
        held = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
    assert held < 400 * 100_000 / 4
    assert len(cache.merge().files) == 40


def test_row_groups_and_files_are_sized_in_bytes(tmp_path, monkeypatch):
    for name, size in {"GROUP_BYTES": 10_000, "MOST_GROUP_BYTES": 40_000, "FILE_BYTES": 150_000}.items():
        monkeypatch.setattr(output, name, size)
    cache = fc.Cache(tmp_path, key="id", columns={"id": int, "x": fc.Tensor("uint8", ["T"])})
    sizes = [3_000] * 50 + [90_000] + [3_000] * 50
    with cache.writer() as writer:
        writer.add_batch([{"id": key, "x": np.zeros(size, np.uint8)} for key, size in enumerate(sizes)])
    files = [pq.ParquetFile(path) for path in cache.merge().files]
    groups = [file.read_row_group(at)["T"].to_pylist() for file in files for at in range(file.num_row_groups)]
    assert [size for group in groups for size in group] == sizes
    assert all(sum(group) <= 40_000 or group == [90_000] for group in groups)
    assert len(files) == 3


@pytest.mark.parametrize("nested", [False, True])
def test_nanoseconds_are_kept_or_refused_but_never_dropped(tmp_path, nested):
    def stored(unit):
        kind = pa.list_(pa.struct([("at", pa.timestamp(unit))])) if nested else pa.timestamp(unit)
        cache = fc.Cache(tmp_path / unit, key="id", columns={"id": int, "time": kind})
        with cache.writer() as writer:
            writer.add({"id": 0, "time": value})
        return cache.merge().get(0)["time"]

    moment = pa.scalar(10**18 + 1, pa.timestamp("ns")).as_py()
    value = [{"at": moment}] if nested else moment
    assert stored("ns") == value
    with pytest.raises(fc.SchemaError, match="time"):
        stored("us")


@pytest.mark.parametrize("given_as", ["dicts", "list", "large list", "fixed list"])
def test_the_fields_of_a_struct_are_matched_by_name_at_any_depth(tmp_path, given_as):
    point = pa.struct([("y", pa.int8()), ("x", pa.int8())])
    kind = pa.struct([("w", pa.int8()), ("unsaid", pa.string()), ("at", pa.list_(point)), ("h", pa.int8())])
    values = [{"at": [{"x": k, "y": -k}, None], "h": k, "w": 2 * k} for k in range(6)]
    values[3], values[4]["at"] = None, None
    column = values[2:]
    if given_as != "dicts":
        other = pa.struct([("x", pa.int64()), ("y", pa.int64())])
        lists = {"list": pa.list_(other), "large list": pa.large_list(other), "fixed list": pa.list_(other, 2)}
        whole = pa.array(values, pa.struct([("at", lists[given_as]), ("h", pa.int64()), ("w", pa.int64())]))
        column = pa.chunked_array([whole[2:3], whole[3:]])
    cache = fc.Cache(tmp_path / "cache", key="id", columns={"id": int, "box": kind})
    with cache.writer() as writer:
        writer.add_batch({"id": [2, 3, 4, 5], "box": column})
        with pytest.raises(fc.SchemaError, match="box"):
            writer.add({"id": 6, "box": {"h": 1, "w": 1, "undeclared": 1}})
        with pytest.raises(fc.SchemaError, match="box"):
            writer.add({"id": 6, "box": {"h": 1, "w": 300}})
    snapshot = cache.merge()
    assert [snapshot.get(k)["box"] for k in range(2, 6)] == [v and v | {"unsaid": None} for v in values[2:]]


def test_rows_written_behind_the_caller_keep_their_values_and_report_their_errors(tmp_path, monkeypatch):
    monkeypatch.setattr(output, "GROUP_BYTES", 5000)
    monkeypatch.setattr(output, "LEAST_BEHIND_BYTES", 0)
    monkeypatch.setattr("featcache.writers.intake.writer.WAITING_BYTES", 5000)
    cache = fc.Cache(tmp_path, key="id", columns={"id": int, "x": fc.Tensor("int32", [100])})
    buffer, write_at = np.empty((40, 100), np.int32), os.pwritev

    def add(writer, keys):
        buffer[: len(keys)] = np.array(keys)[:, None]
        writer.add_batch({"id": list(keys), "x": buffer[: len(keys)]})
        buffer[:] = -1

    def slowly(*arguments):
        time.sleep(0.005)
        return write_at(*arguments)

    def failing_behind(*arguments):
        if threading.current_thread() is not threading.main_thread():
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write_at(*arguments)

    monkeypatch.setattr(os, "pwritev", slowly)
    with cache.writer() as writer:
        for start, stop in itertools.pairwise([0, 8, 16, 56, 64, 72, 75]):
            add(writer, range(start, stop))
    files = set(tmp_path.glob("data/[1-9]*"))
    monkeypatch.setattr(os, "pwritev", failing_behind)
    with pytest.raises(fc.CacheError, match="Free some space"), cache.writer() as writer:
        add(writer, range(100, 108))
        add(writer, range(108, 116))
    assert set(tmp_path.glob("data/[1-9]*")) == files
    snapshot = cache.merge()
    assert len(snapshot) == 75 and (np.arange(75) == snapshot.take(list(range(75)))["x"].T).all()
    assert cache.verify(deep=True).ok
