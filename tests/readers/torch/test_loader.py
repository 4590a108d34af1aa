"""When a Loader starts worker processes."""

import multiprocessing

import numpy as np
import pytest

import featcache as fc
from featcache.format.memory import kernel
from featcache.torch import Dataset, Loader


class OwnLoop(Dataset):
    def __iter__(self):
        yield from super().__iter__()


@pytest.fixture
def real_workers():
    """Here the Loader decides."""


@pytest.fixture(scope="module")
def snapshot(tmp_path_factory):
    cache = fc.Cache(
        tmp_path_factory.mktemp("loader") / "c", key="id", columns={"id": int, "x": fc.Tensor("int64", [3])}
    )
    with cache.writer() as writer:
        writer.add_batch({"id": range(40), "x": np.arange(120).reshape(40, 3)})
    return cache.merge()


@pytest.mark.filterwarnings("ignore:.*pin_memory")
@pytest.mark.parametrize(
    ("kind", "given", "options", "started"),
    [
        (Dataset, {}, {}, 0),
        (Dataset, {}, {"pin_memory": True, "persistent_workers": True, "prefetch_factor": 3, "timeout": 60}, 0),
        (Dataset, {"transform": lambda example, rng: example}, {}, 2),
        (Dataset, {}, {"collate_fn": dict}, 2),
        (Dataset, {}, {"worker_init_fn": int}, 2),
        (Dataset, {}, {"multiprocessing_context": "fork"}, 2),
        (OwnLoop, {}, {}, 2),
    ],
)
@pytest.mark.usefixtures("forking")
def test_workers_start_only_if_they_have_more_to_do_than_read(snapshot, kind, given, options, started):
    before, order = set(multiprocessing.active_children()), {"batch_size": 4, "shuffle": "full"}
    batches = iter(Loader(kind(snapshot, **order, **given), num_workers=2, **options))
    found = [next(batches)]
    assert len(set(multiprocessing.active_children()) - before) == (started if kernel.compiled else 2)
    found += batches
    assert [one["x"].tolist() for one in found] == [
        one["x"].tolist() for one in snapshot.plan().batches(**order)
    ]
