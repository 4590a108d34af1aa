"""A table in row groups gives the rows asked for, whichever of its groups it has read or mapped before."""

import tempfile

import numpy as np
import pyarrow as pa
import pytest

import featcache as fc
from featcache.format.memory.rows import bounds_of
from featcache.format.storage.locations import open_store
from featcache.readers.tensors import row_groups
from featcache.readers.tensors.row_groups import RowGroupTable


@pytest.mark.parametrize("seed", range(12))
def test_any_sequence_of_takes_and_maps_gives_the_rows_at_those_positions(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(row_groups, "HELD_BYTES", 20_000 if seed > 5 else 16 << 20)
    rng = np.random.default_rng(seed)
    bounds = bounds_of(rng.integers(1, [5, 300, 9000][seed % 3], 40))
    whole = pa.table({"n": np.arange(bounds[-1]), "text": np.arange(bounds[-1]).astype(str)})

    def load(group):
        return whole[bounds[group] : bounds[group + 1]]

    load_many = (lambda groups: map(load, groups)) if seed % 2 else None
    table = RowGroupTable(open_store(tmp_path), whole.schema, bounds, load, load_many)
    for _ in range(8):
        scattered = rng.integers(len(whole), size=rng.choice([0, 1, 10, 3000]))
        run = np.arange(*np.sort(rng.integers(len(whole), size=2)))
        mixed_between_its_ends = np.concatenate([run[:1], rng.permutation(run[1:-1]), run[-1:]])
        for index in run, mixed_between_its_ends, run[::2], scattered:
            assert table.take(index).cast(whole.schema).equals(whole.take(index))
        table.mapped(rng.random(40) < rng.choice([0, 0, 0.1, 0.5]))


@pytest.mark.parametrize("held", [50_000, 16 << 20])
def test_rows_that_are_read_once_need_no_temporary_folder(tmp_path, monkeypatch, held):
    cache, rng = (
        fc.Cache(tmp_path / "cache", key="id", columns={"id": int, "text": bytes}),
        np.random.default_rng(0),
    )
    texts = [rng.bytes(1000) for _ in range(400)]
    for first in range(0, 400, 20):
        with cache.writer() as writer:
            writer.add_batch([{"id": k, "text": texts[k]} for k in range(first, first + 20)])
    snapshot = cache.merge()
    monkeypatch.setattr(row_groups, "HELD_BYTES", held)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    batches = snapshot.plan().batches(batch_size=4, shuffle="none")
    assert {k: text for one in batches for k, text in zip(one["id"], one["text"], strict=True)} == dict(
        enumerate(texts)
    )
    table = fc.open(tmp_path / "cache")._source.scalars(["id", "text"])
    assert all(row["text"] == texts[row["id"]] for row in table.take(np.arange(0, 400, 20)).to_pylist())
    assert table._held.table.table.nbytes <= held
