"""A stream over a damaged file raises an error that names it. It never crashes, and with checksums never lies."""

import os
import random
from pathlib import Path

import numpy as np
import pytest

import featcache as fc
from featcache.format.memory import kernel
from featcache.readers.tensors.page_cache import PageCacheMonitor

ROWS = 600


@pytest.fixture(params=["mmap", "pread", "direct", "numpy"])
def snapshot(request, tmp_path, monkeypatch):
    if request.param == "numpy":
        monkeypatch.setattr(kernel, "compiled", None)
    elif request.param == "direct":
        monkeypatch.setattr(PageCacheMonitor, "access", lambda _: "direct")
    else:
        monkeypatch.setenv("FEATCACHE_IO", request.param)
    tensors = {"x": fc.Tensor("int32", ["T", 64]), "y": fc.Tensor("int16", [40])}
    cache = fc.Cache(tmp_path, key="id", columns={"id": int, **tensors})
    with cache.writer() as writer:
        writer.add_batch(
            [{"id": k, "x": np.full((1 + k % 5, 64), k + 1), "y": np.full(40, k + 1)} for k in range(ROWS)]
        )
    return cache.merge()


def check(batch):
    for key, x, y, (length, _) in zip(batch["id"], batch["x"], batch["y"], batch["x_shape"], strict=True):
        assert length == 1 + key % 5 and (x[:length] == key + 1).all() and (y == key + 1).all()


@pytest.mark.parametrize("share", [0, 0.3, 0.9])
def test_a_file_cut_short_in_mid_epoch_is_an_error(snapshot, share):
    (path,), batches = snapshot.files, iter(snapshot.plan().batches(batch_size=4, shuffle="full"))
    for _ in range(20):
        check(next(batches))
    os.truncate(path, int(share * os.path.getsize(path)))
    with pytest.raises(fc.CorruptError, match="is damaged: it ends before") as raised:
        for batch in batches:
            check(batch)
    assert raised.value.path == path


def test_flipped_bytes_give_an_error_or_the_stored_values(snapshot, tmp_path):
    path, rng, refused = Path(snapshot.files[0]), random.Random(0), 0
    sound = path.read_bytes()
    for at in [*rng.sample(range(len(sound)), 4), *rng.sample(range(600), 4), *rng.sample(range(-900, 0), 4)]:
        damaged = bytearray(sound)
        damaged[at] ^= 1 << rng.randrange(8)
        path.write_bytes(damaged)
        try:
            for batch in fc.open(tmp_path).plan().batches(batch_size=100, shuffle="full", checksums=True):
                check(batch)
        except fc.CorruptError:
            refused += 1
    assert refused >= 8


def test_each_pass_over_spans_checks_their_rows_again(snapshot):
    sql = "SELECT id, w.start, w.stop FROM c, windows(c.T, 1, 1) w ORDER BY ALL"
    plan = fc.plan(sql, tables={"c": snapshot}, fetch={"x": fc.Fetch("c", "x", span=("start", "stop"))})
    batches, path = plan.batches(batch_size=50, shuffle="full", checksums=True), Path(snapshot.files[0])
    assert sum(len(batch["x"]) for batch in batches) == 3 * ROWS
    with path.open("r+b") as file:
        file.seek(path.read_bytes().index(np.full(64, 300, np.int32).tobytes()))
        file.write(b"?")
    with pytest.raises(fc.CorruptError, match=r"digest is wrong in 1 row \(299\)"):
        list(batches)
