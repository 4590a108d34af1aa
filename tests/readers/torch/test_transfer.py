"""How batches travel from real worker processes."""

import contextlib
import copy
import os
import pickle
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch

import featcache as fc
from featcache.readers.torch import transfer
from featcache.torch import Dataset, Loader

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")
ROWS = 200


def value(key):
    return np.arange(key, key + 10_000 + key % 7 * 3_000, dtype=np.int32)


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    columns = {"id": int, "x": fc.Tensor("int32", ["T"]), "y": fc.Tensor("int32", [9_000])}
    cache = fc.Cache(tmp_path_factory.mktemp("parcels") / "c", key="id", columns=columns)
    with cache.writer() as writer:
        writer.add_batch([{"id": key, "x": value(key), "y": -value(key)[:9_000]} for key in range(ROWS)])
    return Dataset(cache.merge(), batch_size=2, shuffle="full")


def assert_whole(batches):
    for batch in batches:
        for key, x, y, (length,) in zip(
            batch["id"].tolist(), batch["x"], batch["y"], batch["x_shape"], strict=True
        ):
            assert np.array_equal(x[:length], value(key)) and not x[length:].any()
            assert np.array_equal(y, -value(key)[:9_000])
    assert sorted(key for batch in batches for key in batch["id"].tolist()) == list(range(ROWS))


def with_open_files(batch):
    batch["files"] = 0
    for number in os.listdir("/proc/self/fd"):
        # Other threads close descriptors meanwhile.
        with contextlib.suppress(FileNotFoundError):
            batch["files"] += "featcache-batch" in os.readlink(f"/proc/self/fd/{number}")
    return batch


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_batches_that_are_kept_stay_whole_while_a_few_files_are_reused(dataset, start):
    batches = list(Loader(dataset, num_workers=1, multiprocessing_context=start, collate_fn=with_open_files))
    assert_whole(batches)
    assert not any(batch["x"].is_shared() for batch in batches)
    assert 1 <= batches[-1]["files"] <= 3


@pytest.mark.parametrize(("limit", "shared"), [("COPIED_BYTES", True), ("MOST_FILES", False)])
def test_past_a_limit_batches_go_another_way(dataset, monkeypatch, limit, shared):
    monkeypatch.setattr(transfer, limit, 0)
    options = {"num_workers": 2, "multiprocessing_context": "fork", "collate_fn": with_open_files}
    assert_whole(batches := list(Loader(dataset, **options)))
    assert {(batch["x"].is_shared(), batch["files"]) for batch in batches} == {(shared, 0)}


def test_what_a_worker_does_to_a_batch_arrives(dataset):
    def change(batch):
        batch["copied"] = [copy.deepcopy(batch)["y"], pickle.loads(pickle.dumps(batch))["y"]]
        batch["y"] = batch["y"].neg_().T
        return batch

    batch = next(iter(Loader(dataset, num_workers=1, multiprocessing_context="fork", collate_fn=change)))
    expected = torch.from_numpy(np.stack([value(key)[:9_000] for key in batch["id"].tolist()]))
    assert torch.equal(batch["y"], expected.T)
    assert all(torch.equal(one, -expected) for one in batch["copied"])


def test_a_message_never_gets_the_values_of_a_later_batch():
    first = bytes(ForkingPickler.dumps(transfer.for_sending({"x": torch.zeros(100_000)})))
    assert not pickle.loads(first)["x"].any()
    second = bytes(ForkingPickler.dumps(transfer.for_sending({"x": torch.ones(100_000)})))
    with pytest.raises(ConnectionError, match="received before"):
        pickle.loads(first)
    assert pickle.loads(second)["x"].all()
