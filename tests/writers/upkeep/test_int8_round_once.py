"""int8 values are rounded when they are first written, and whatever moves them afterwards moves their bytes."""

from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from support import run
from varied import rounded

import featcache as fc
from featcache.format.memory import int8

COLUMNS = {"id": int, "label": int, "x": fc.Tensor("float16", ["T", 40], encoding="int8")}


def value(key):
    return np.random.default_rng(key).standard_t(3, (key % 4 + 1, 40)).astype(np.float16)


def filled(path, *commits, columns=COLUMNS):
    cache = fc.Cache(path, key="id", columns=columns)
    for keys in commits:
        with cache.writer() as writer:
            writer.add_batch([{"id": key, "label": key % 2, "x": value(key)} for key in keys])
    return cache


def stored(snapshot):
    table = pq.read_table(snapshot.files, columns=["id", "x"])
    return dict(zip(*table.to_pydict().values(), strict=True))


def test_merging_compacting_absorbing_copying_and_converting_never_call_the_encoder(tmp_path, monkeypatch):
    expected = stored(filled(tmp_path / "whole", range(12)).merge())
    cache, other = filled(tmp_path / "a", range(6), range(4, 9)), filled(tmp_path / "b", range(7, 12))
    monkeypatch.setattr(int8, "encode", lambda *_: pytest.fail("Values were rounded again."))

    def check(snapshot, keys):
        assert stored(snapshot) == {key: expected[key] for key in keys}
        assert fc.Cache(Path(snapshot.files[0]).parents[1]).verify(deep=True).ok

    check(cache.merge(), range(9))
    cache.absorb(other)
    check(fc.open(cache.path), range(12))
    cache.delete([0])
    check(cache.merge(), range(1, 12))
    snapshot = cache.compact(order_by="-T")
    check(snapshot, range(1, 12))
    check(snapshot.copy(tmp_path / "copy"), range(1, 12))
    check(snapshot.copy(tmp_path / "some", columns="x", where="label = 1"), range(1, 12, 2))
    check(fc.convert(cache.path, tmp_path / "converted", tensor_encoding="int8"), range(1, 12))


def test_converting_a_plain_cache_stores_what_a_writer_would(tmp_path):
    direct = filled(tmp_path / "direct", range(8)).merge()
    plain = filled(tmp_path / "plain", range(8), columns=COLUMNS | {"x": fc.Tensor("float16", ["T", 40])})
    plain.merge()
    run("import --tensor-encoding int8", plain.path, tmp_path / "imported")
    converted = fc.convert(plain.path, tmp_path / "converted", tensor_encoding="int8")
    assert stored(fc.open(tmp_path / "imported")) == stored(converted) == stored(direct)


def test_a_recheck_accepts_noise_that_moves_a_level_and_refuses_another_encoder(tmp_path):
    def build(rows, change):
        def encode(keys):
            return {"x": [change(value(key)) for key in keys]}

        return fc.cached(
            range(rows), encode, tmp_path, columns={"x": COLUMNS["x"]}, collate_fn=list, identity=1
        )

    def noisy(x):
        return np.nextafter(x, np.float16(np.inf))

    assert np.array_equal(build(8, lambda x: x).get(3)["x"], rounded(value(3)))
    assert not np.array_equal(rounded(noisy(value(3))), rounded(value(3)))
    assert len(build(9, noisy)) == 9
    with pytest.raises(fc.IdentityError):
        build(10, lambda x: x + 0.5)
