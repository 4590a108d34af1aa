"""Sources that are not what they seem: with gaps, with dead rows, or with values that are easily changed."""

import datetime
import errno
import json
import os
import pickle
import re
import subprocess
import sys
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import run
from test_import import column, here, npy, parquet, same, tar, write  # noqa: F401

import featcache as fc
from featcache.writers.importers.arrow_tensors import plain
from featcache.writers.tables.folders import shard_gaps
from featcache.writers.tables.inputs import Input


@pytest.mark.parametrize(
    ("names", "missing"),
    [
        ([f"train-0000{n}-of-00004.parquet" for n in (0, 1, 3)], "1 shard of 4: 'train-00002-of-00004'"),
        ([f"train-0000{n}-of-00004-{n}f3a.parquet" for n in (0, 1, 2)], "'train-00003-of-00004'"),
        ([f"m-0000{n}-of-00003.pt" for n in (1, 3)], "'m-00002-of-00003'"),
        (
            [f"m-0000{n}-of-00003.pt" for n in (1, 2)],
            "'m-00000-of-00003' .if they count from 1, the last, 00003",
        ),
        (["a/0-of-2.tar", "a/1-of-2.tar", "b/0-of-2.tar"], "'b/1-of-2'"),
        (["00000.tar", "00001.tar", "00003.tar"], "'00002'"),
        (["00002.tar.gz", "00099.tar.gz"], "96 shards"),
        (["rank0/data.parquet", "rank2/data.parquet"], "'rank1/data'"),
        (["label=0/data.parquet", "label=2/data.parquet"], None),
        (["s-9.tar", "s-11.tar"], "'s-10'"),
        (["0-of-999999999.tar"], "999,999,998 shards"),
        ([f"m-0000{n}-of-00003.pt" for n in (1, 2, 3)], None),
        (["2024-01-05.csv", "2024-01-08.csv", "20240131.csv", "20240201.csv", "2019.csv", "2021.csv"], None),
        (["train-0.tar", "train-1.tar", "test-0.tar", "user17.tar", "user9041.tar"], None),
    ],
)
def test_a_gap_among_numbered_shards_is_named(names, missing):
    files = [Input(name, 0, 0, name, found=True) for name in names]
    notes = [gap.text for gap in shard_gaps(files, numbered=True)]
    assert len(notes) == bool(missing)
    assert not missing or re.search(missing, notes[0])


def test_a_gap_is_warned_of_and_recorded_but_numbered_samples_are_no_shards(caplog):
    for n in 0, 2:
        write(f"in/files/{n:05}.npy", npy(np.ones(2)))
        write(f"in/shards/{n:05}.parquet", parquet(x=[n]))
    fc.convert("in/files", "files")
    assert not caplog.text
    assert "'00001'" in fc.convert("in/shards", "shards").metadata["import"]["notes"][0] in caplog.text


@pytest.mark.parametrize(
    ("format", "mark"),
    [
        ("Lance", "_versions/1.manifest"),
        ("Delta", "_delta_log/0.json"),
        ("Iceberg", "metadata/v1.metadata.json"),
        ("Hudi", ".hoodie/hoodie.properties"),
    ],
)
def test_a_table_formats_folder_is_refused_by_name_with_the_way_to_convert_it(format, mark, caplog):
    write(f"in/t/{mark}", "{}")
    write("in/t/data/a.parquet", parquet(x=[1]))
    for source in "in", "in/t", "in/t/data":
        with pytest.raises(fc.CacheError, match=f"in/t is a table in the {format} format.*parquet"):
            fc.convert(source, "out")
    if format != "Lance":
        assert len(fc.convert("in/t/data/*.parquet", "out")) == 1 and format in caplog.text


@pytest.mark.parametrize(
    ("names", "folded"),
    [
        (["day1.001.jpg", "day1.002.jpg", "day2.003.jpg"], True),
        (["cat.0.jpg", "cat.1.jpg", "dog.0.jpg", "dog.1.jpg"], True),
        (["ann.lee.jpg", "ann.roy.jpg", "bob.jpg"], True),
        (["www.a.com.html", "www.b.org.html"], True),
        (["x_0.5.jpg", "x_1.7.jpg"], True),
        (["a.left.jpg", "a.right.jpg", "b.left.jpg", "b.right.jpg", "b.seg.png"], False),
    ],
)
def test_dots_that_fold_samples_together_are_noticed(names, folded):
    path = write("in/s.tar", tar(*((name, b"x") for name in names)))
    if folded:
        with pytest.raises(fc.SchemaError, match='first dot.*format="webdataset"'):
            fc.convert(path, "out")
    assert len(fc.convert(path, "out", format="webdataset" if folded else None)) <= 2


def int96(name, values):
    pq.write_table(
        pa.table({"t": values}), f"in/{name}", use_deprecated_int96_timestamps=True, store_schema=False
    )


def test_times_far_from_today_keep_their_value_beside_files_of_nanoseconds():
    near, far = (
        [datetime.datetime(2020, 1, 1, 0, 0, 0, 1)],
        [datetime.datetime(9999, 12, 31), datetime.datetime(1, 1, 1)],
    )
    int96("0.parquet", near), int96("1.parquet", far), int96("2.parquet", near)
    write("in/3.parquet", parquet(t=pa.array(far, pa.timestamp("ms"))))
    snapshot = fc.convert("in", "out")
    assert [snapshot.get(n)["t"] for n in range(6)] == near + far + near + far
    int96("4.parquet", fine := pa.array([1_600_000_000_000_000_001], pa.timestamp("ns")))
    assert pq.read_table(fc.convert("in/4.parquet", "fine").files[0])["t"].chunk(0).equals(fine)
    with pytest.raises(fc.SchemaError, match="nanoseconds in .*4.parquet"):
        fc.convert("in", "both")
    int96("5.parquet", pa.StructArray.from_arrays([pa.array(far[:1]), fine], ["far", "fine"]))
    with pytest.raises(fc.SchemaError, match="'t.fine' of .*5.parquet has nanoseconds"):
        fc.convert("in/5.parquet", "one")
    int96("6.parquet", pa.array([[("k", far[0])]], pa.map_(pa.string(), pa.timestamp("us"))))
    assert fc.read_table("in/6.parquet")["t"].to_pylist() == [[("k", far[0])]]


def test_an_object_that_is_always_empty_is_kept_as_json_text(caplog):
    snapshot = fc.convert(write("in/a.jsonl", '{"m": {"custom": {}, "n": 1}}\n{"m": null}\n'), "out")
    assert column(snapshot, "m") == ['{"custom": {}, "n": 1}', None] and "JSON text" in caplog.text


def test_decimals_become_numbers_where_that_keeps_their_digits_and_else_text(caplog):
    long = Decimal("12345678901234567.89")
    columns = {
        "id": pa.array([Decimal(2**60 + 1), Decimal(-1)], pa.decimal128(38, 0)),
        "price": pa.array([Decimal("19.99"), None], pa.decimal128(38, 18)),
        "long": [long, Decimal("0.10")],
        "inner": [{"p": [Decimal("0.0000003")], "x": float("nan")}, None],
    }
    snapshot = fc.convert(write("in/a.parquet", parquet(**columns)), "out", key="id")
    row = snapshot.get(2**60 + 1)
    assert (row["price"], row["long"], row["inner"]["p"]) == (19.99, str(long), [3e-7])
    assert (snapshot.get(-1)["price"], snapshot.get(-1)["long"]) == (None, "0.10")
    assert caplog.text.count("holds decimals") == 4


def test_class_names_are_kept_and_must_agree_between_files():
    datasets = pytest.importorskip("datasets")

    def save(path, names):
        label = datasets.ClassLabel(names=names)
        features = datasets.Features({"y": label, "tags": [label], "box": {"kind": label}})
        datasets.Dataset.from_dict({"y": [1], "tags": [[0, 1]], "box": [{"kind": 0}]}, features).to_parquet(
            path
        )

    write("in/0.parquet", parquet(y=[0]))
    save("in/1.parquet", ["cat", "dog"])
    names = fc.convert("in", "out").metadata["class_names"]
    assert names == {name: ["cat", "dog"] for name in ("y", "tags", "box.kind")}
    save("in/2.parquet", ["dog", "cat"])
    with pytest.raises(fc.SchemaError, match="'y' of .*2.parquet numbers the classes 'dog', 'cat'"):
        fc.convert("in", "other")


FIXED = np.arange(12, dtype="f4").reshape(2, 2, 3)
RAGGED = [np.arange(6, dtype="i2").reshape(2, 3), np.arange(4, dtype="i2").reshape(4, 1)]


def as_ray_writes(about):
    """Without Ray, whose extension types are only the metadata of a field to whoever has not imported it."""

    def field(name, values, kind, about):
        metadata = {"ARROW:extension:name": f"ray.data.{kind}", "ARROW:extension:metadata": about}
        return pa.field(name, values.type, metadata=metadata)

    fixed = pa.array([*FIXED.reshape(2, 6), None], pa.large_list(pa.float32()))
    ragged = pa.array([*({"data": each.ravel(), "shape": list(each.shape)} for each in RAGGED), None])
    return [fixed, ragged], [
        field("f", fixed, "arrow_tensor_v2", about),
        field("r", ragged, "arrow_variable_shaped_tensor", "2"),
    ]


class RunsCode:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize("about", [json.dumps([2, 3]), pickle.dumps((2, 3)), pickle.dumps(RunsCode())])
def test_rays_tensors_keep_their_shapes_and_run_no_code(about):

    (fixed, ragged), fields = as_ray_writes(about)
    assert plain(fields[1], ragged, "x").to_pylist() == [*(each.tolist() for each in RAGGED), None]
    if len(about) < 25:
        assert plain(fields[0], fixed, "x").to_pylist() == [*FIXED.tolist(), None]
    else:
        with pytest.raises(fc.SchemaError, match="shape of Column 'f'"):
            plain(fields[0], fixed, "x")
    assert not os.path.exists("ran")


@pytest.mark.full
def test_files_with_rays_own_types_import_whether_or_not_ray_is_loaded():

    tensors = pytest.importorskip("ray.data.extensions").ArrowTensorArray
    pq.write_table(pa.table({"f": tensors.from_numpy(FIXED), "r": tensors.from_numpy(RAGGED)}), "in/a.parquet")
    subprocess.run([sys.executable, "-m", "featcache", "import", "in", "without"], check=True)
    for snapshot in fc.open("without"), fc.convert("in", "with"):
        for n in 0, 1:
            same(snapshot.get(n)["f"], FIXED[n])
            same(snapshot.get(n)["r"], RAGGED[n])


def test_text_options_reach_the_files_and_belong_to_the_identity(caplog):
    path = write("in/a.csv", 'a "x\nb ü"\n'.encode("cp850"))
    options = {"delimiter": " ", "quote": "", "header": ("id", "text"), "encoding": "cp850"}
    for _ in range(2):
        assert column(fc.convert(path, "out", key="id", **options), "text") == ['"x', 'ü"']
    assert not caplog.text
    with pytest.raises(fc.IdentityError, match="imported with the options"):
        fc.convert(path, "out", key="id", **options | {"encoding": "cp1252"})
    with pytest.raises(fc.CacheError, match="header is an option for csv files, but the source is parquet"):
        fc.convert(write("in/a.parquet", parquet(x=[1])), "other", header=False)


def test_a_note_about_a_file_is_reported_once_and_recorded(caplog):
    snapshot = fc.convert(write("in/a.jsonl", '{"id": 1.10, "v": [1]}\n{"id": 1.1, "v": 2}\n'), "out", key="id")
    assert len(snapshot) == 2 and caplog.text.count("a.jsonl has no one type") == 1
    assert sum("a.jsonl" in note for note in snapshot.metadata["import"]["notes"]) == 1


def test_the_command_takes_the_options_for_text_and_raw_arrays():
    write("in/a.csv", 'a\t"x\nb\tü"\n'.encode("cp850"))
    text = r"--delimiter '\t' --quote '' --encoding cp850"
    for out, header, name in ("named", "'id, text'", "text"), ("numbered", "False", "column1"):
        assert not run(f"import in/a.csv {out} {text} --header {header}").stderr
        assert column(fc.open(out), name) == ['"x', 'ü"']
    run("import --header true", write("in/b.csv", "9,5\n1,2\n"), "headed")
    assert column(fc.open("headed"), "5") == [2]
    run("import --dtype uint8 --shape=-1,2", write("in/c.bin", b"abcd"), "raw")
    assert fc.open("raw").get(1)["value"].tobytes() == b"cd"
    assert "--header" in run("import in/b.csv unsaid", code=1).stderr


@pytest.mark.parametrize(
    ("trouble", "raised"),
    [
        (pa.ArrowMemoryError("malloc failed"), MemoryError),
        (OSError(errno.EMFILE, "Too many open files"), fc.StorageError),
        (OSError("Couldn't deserialize thrift"), fc.CorruptError),
    ],
)
def test_only_damage_to_a_source_is_called_damage(monkeypatch, trouble, raised):
    def fail(*arguments, **options):
        raise trouble

    path = write("in/a.parquet", parquet(x=[1]))
    monkeypatch.setattr(pq.ParquetFile, "iter_batches", fail)
    with pytest.raises(raised) as caught:
        fc.convert(path, "out")
    assert raised is MemoryError or (caught.value.path, caught.value.cause) == (
        os.path.abspath(path),
        str(trouble),
    )
