import datetime
import io
import json
import os
import tarfile

import ml_dtypes
import numpy as np
import pyarrow.parquet as pq
import pytest
from support import run, run_json

import featcache as fc

COLUMNS = {
    "name": str,
    "day": datetime.date,
    "png": bytes,
    "fixed": fc.Tensor("bfloat16", [2, 2], finite=False),
    "ragged": fc.Tensor("uint16", ["T", "W"], nullable=True, encoding="zstd"),
}
RAGGED = [np.uint16([[1, 2, 3], [4, 5, 65535]]), None, np.zeros((2, 0), "uint16")]
FIXED = np.array([[[n, np.inf], [-0.0, 1e30]] for n in range(3)], ml_dtypes.bfloat16)


def made(path, names):
    cache = fc.Cache(path, key="name", columns=COLUMNS, metadata={"pad": 0})
    with cache.writer() as writer:
        days, images = [datetime.date(2024, 1, 31)] * 3, [b"\x89", b"", None]
        writer.add_batch({"name": names, "day": days, "png": images, "fixed": FIXED, "ragged": RAGGED})
    cache.merge()
    return path


@pytest.mark.parametrize("format", ["parquet", "webdataset"])
def test_an_export_imports_back_to_the_same_values(format, tmp_path):
    names = ["a", "б/c", "d"]
    done = run(f"export --format {format} --file-mb 0.000001", made(tmp_path / "c", names), tmp_path / "out")
    assert "'fixed' is written as float32" in done.stderr and "3 rows to 3 files" in done.stdout
    back = fc.convert(tmp_path / "out", tmp_path / "back", key="name")
    for name, fixed, ragged, png in zip(names, FIXED, RAGGED, [b"\x89", b"", None], strict=True):
        found = back.get(name)
        assert (found["fixed"].tobytes(), found["png"]) == (fixed.astype("float32").tobytes(), png)
        np.testing.assert_array_equal(found["ragged"], ragged, strict=True)
        assert str(found["day"]) == "2024-01-31"


def test_parquet_is_a_flat_folder_of_nested_lists_with_nothing_internal(tmp_path):
    run("export", made(tmp_path / "c", ["a", "b", "c"]), tmp_path / "out")
    assert os.listdir(tmp_path / "out") == ["part-00000-of-00001.parquet"]
    table = pq.read_table(tmp_path / "out")
    assert table.column_names == [*COLUMNS, "T", "W"]
    assert table["ragged"].to_pylist() == [RAGGED[0].tolist(), None, [[], []]]
    assert json.loads(table.schema.metadata[b"featcache"])["metadata"] == {"pad": 0}


@pytest.mark.parametrize("odd", ["../up", "/root", "a.b", "", "x\n"])
def test_keys_that_cannot_name_files_are_kept_inside_numbered_samples(odd, tmp_path):
    (path,) = run_json("export --format webdataset", made(tmp_path / "c", [odd, "b", "c"]), tmp_path / "out")[
        "files"
    ]
    with tarfile.open(path) as archive:
        first = {name: archive.extractfile(name).read() for name in archive.getnames()[:4]}
    assert list(first) == [f"0000000000.{suffix}" for suffix in ("png", "fixed.npy", "ragged.npy", "json")]
    assert json.loads(first["0000000000.json"])["name"] == odd
    np.testing.assert_array_equal(np.load(io.BytesIO(first["0000000000.ragged.npy"])), RAGGED[0], strict=True)
