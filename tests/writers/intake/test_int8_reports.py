"""What `smoke` and `featcache info` say of int8 tensors, and what a recheck allows them."""

import os
import re

import numpy as np
import pytest
from support import counting_reads, run, run_json
from varied import rounded

import featcache as fc
from featcache.format.errors import SchemaError
from featcache.format.tensor import DTYPES, INT8_DTYPES
from featcache.writers.intake.int8_errors import without_rounding

COLUMNS = {
    "id": int,
    "hidden": fc.Tensor("float16", ["T", 64], nullable=True, encoding="int8"),
    "pooled": fc.Tensor("float32", [40], encoding="int8"),
    "plain": fc.Tensor("float32", [3]),
}


def row(key):
    rng = np.random.default_rng(key)
    hidden = rng.standard_t(3, (key * 10, 64)).astype(np.float16)
    hidden[:2] = 0
    others = {"pooled": rng.standard_normal(40, np.float32), "plain": np.ones(3, np.float32)}
    return {"id": key, "hidden": None if key == 2 else hidden, **others}


@pytest.fixture
def cache(tmp_path):
    return fc.Cache(tmp_path / "c", key="id", columns=COLUMNS)


def test_smoke_reports_the_size_and_the_error_of_the_rows_that_it_built(cache, caplog):
    todo = [{"id": key} for key in range(9)]
    cache.smoke(todo, lambda items: [row(item["id"]) for item in items], rows=5, batch_size=2)
    hidden, pooled = (message for message in caplog.messages if "int8" in message)
    given = np.concatenate([row(key)["hidden"][2:] for key in (1, 3, 4)])
    errors = np.linalg.norm(rounded(given) - given.astype(float), axis=1) / np.linalg.norm(
        given.astype(float), axis=1
    )
    assert "'hidden' takes 5.4 kB as int8, 53% of its 10.2 kB as float16, which saves 4.8 kB." in hidden
    assert re.findall(r"[\d.]+%", hidden)[1:] == [f"{np.median(errors):.2%}", f"{errors.max():.2%}"]
    assert "over 74 measured" in hidden and "220 B as int8, 28% of its 800 B" in pooled


def test_smoke_measures_a_tensor_that_comes_from_the_work_list(cache, caplog):
    todo = [{"id": key, "pooled": row(key)["pooled"]} for key in range(3)]
    cache.smoke(todo, lambda items: {"plain": np.ones((len(items), 3), np.float32)}, batch_size=1)
    assert "no numbers but zeros" in caplog.messages[-2] and "over 3 measured" in caplog.messages[-1]


def test_smoke_still_names_the_key_of_a_bad_row(cache):
    with pytest.raises(SchemaError, match="key 7 .* holds nan"):
        cache.smoke([{"id": 7}], lambda _: [row(7) | {"pooled": np.full(40, np.nan, np.float32)}])


@pytest.mark.parametrize("files", [3, 30])
def test_info_reports_the_size_saved(tmp_path, files):
    cache = fc.Cache(tmp_path / "c", key="id", columns=COLUMNS, partition_by="id")
    with cache.writer() as writer:
        writer.add_batch([row(key * 3) for key in range(files)])
    snapshot, steps = cache.merge(), 30 * sum(range(files))
    hidden, pooled = run_json("info", cache.path)["int8"]
    assert pooled == {
        "column": "pooled",
        "dtype": "float32",
        "bytes": 44 * files,
        "plain_bytes": 160 * files,
        "exact": True,
    }
    assert hidden["exact"] == (files == 3)
    assert [hidden["bytes"], hidden["plain_bytes"]] == pytest.approx(
        [68 * steps, 128 * steps], rel=0.03 * (files > 3)
    )
    assert f"'hidden' takes {'about ' * (files > 3)}" in run("info", cache.path).stdout
    for path in snapshot.files:
        os.remove(path)
    assert run_json("info", cache.path)["int8"] == [pooled]


def test_ls_opens_no_data_file_for_the_sizes(cache, tmp_path, monkeypatch):
    with cache.writer() as writer:
        writer.add(row(1))
    cache.merge()
    for command, folder in ("ls", tmp_path), ("info", cache.path):
        with counting_reads(monkeypatch) as read:
            run(command, folder)
        assert any(path.startswith("data/") for path in read) == (command == "info")


@pytest.mark.parametrize("dtype", INT8_DTYPES)
def test_a_recheck_sees_no_more_than_the_encoder_changed(dtype):
    rng = np.random.default_rng(0)
    first = rng.standard_t(3, (300, 70))
    noisy, other = first * rng.normal(1, 0.002, first.shape), first + 0.2
    first, noisy, other = (values.astype(DTYPES[dtype]) for values in (first, noisy, other))
    stored, changed = rounded(first).astype(float), abs(noisy.astype(float) - first.astype(float))
    assert (abs(rounded(noisy).astype(float) - stored) > changed).any()
    assert (abs(without_rounding(rounded(first), rounded(noisy)) - stored) <= changed + 1e-12).all()
    assert abs(without_rounding(rounded(first), rounded(other)) - stored).mean() > 0.1
