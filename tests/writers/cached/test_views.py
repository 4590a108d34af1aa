"""`views=`: several draws of each item of a random dataset."""

import itertools
import random

import numpy as np
import pytest
import torch

import featcache as fc
from featcache.torch import Dataset, Loader


class Augmented:
    def __init__(self, numbers=range(12)):
        self.numbers = list(numbers)

    def __len__(self):
        return len(self.numbers)

    def __getitem__(self, index):
        noise = [random.random(), np.random.rand(), torch.rand(()).item()]
        return {"id": f"k{index}", "x": torch.tensor([self.numbers[index], *noise])}


class Encoder:
    def __init__(self):
        self.items = 0

    def __call__(self, batch):
        self.items += len(batch["x"])
        return {"x": batch["x"]}


def rows(snapshot):
    return {tuple(row[name] for name in snapshot.key): row["x"].tolist() for row in snapshot.plan()}


def generators():
    return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()


def test_views_differ_from_each_other_and_not_between_builds(tmp_path, forking):
    before = generators()
    found = rows(fc.cached(Augmented(), Encoder(), tmp_path / "a", views=3))
    assert generators() == before and list(found) == [(n, view) for view in range(3) for n in range(12)]
    assert len({value for row in found.values() for value in row[1:]}) == 3 * 36
    assert (
        rows(fc.cached(Augmented(), Encoder(), tmp_path / "b", views=3, num_workers=2, batch_size=5)) == found
    )


def test_more_views_and_an_edit_encode_only_their_own_rows(tmp_path):
    def encoded(dataset, views):
        fc.cached(dataset, encoder := Encoder(), tmp_path, key="id", views=views, recheck=0)
        return encoder.items

    encoded(Augmented(), 2)
    assert [encoded(Augmented(), 3), encoded(Augmented([50, *range(1, 12)]), 3), encoded(Augmented(), 1)] == [
        12,
        3,
        1,
    ]


def test_epochs_go_through_the_views_of_each_item_and_resume(tmp_path):
    def encode(batch):
        if ((batch["x"][:, 0] == 5) & (batch["x"][:, 1] == unwanted)).any():
            raise fc.Skip("a bad crop")
        return {"x": batch["x"]}

    unwanted = -1
    unwanted = fc.cached(Augmented(), encode, tmp_path / "all", views=4).get((5, 0))["x"][1]
    snapshot = fc.cached(Augmented(), encode, tmp_path / "some", views=4)
    epochs = [[(row["index"], row["view"]) for row in snapshot.one_view(epoch)] for epoch in range(4)]
    assert all(sorted(index for index, _ in epoch) == list(range(12)) for epoch in epochs)
    assert set(itertools.chain(*epochs)) == set(snapshot.keys()) and len(snapshot) == 47
    plan = snapshot.one_view(1, columns=["index"], where="index < 3", order_by="-index")
    assert [row["index"] for row in plan] == [2, 1, 0]

    def loader():
        return Loader(Dataset(snapshot.one_view, batch_size=4, shuffle="full"))

    first, second = loader(), loader()
    first.set_epoch(2)
    next(batches := iter(first))
    second.load_state_dict(first.state_dict())
    assert [batch["x"].tolist() for batch in second] == [batch["x"].tolist() for batch in batches]


def test_the_errors_name_views(tmp_path):
    with pytest.raises(fc.IdentityError, match="views=4"):
        fc.cached(Augmented(), Encoder(), tmp_path / "random")
    with pytest.raises(fc.PlanError, match="has no views"):
        fc.cached([1], None, tmp_path / "plain").one_view(0)
    with pytest.raises(fc.CacheError, match="views is 0"):
        fc.cached(Augmented(), Encoder(), tmp_path / "none", views=0)


def test_a_join_of_views_and_their_child_has_one_view_of_each_item_in_an_epoch(tmp_path):
    views = fc.cached(Augmented(), Encoder(), tmp_path / "views", views=3)
    child = fc.cached(views, lambda batch: {"y": 2 * batch["x"]}, tmp_path / "child")
    for epoch in range(4):
        joined = list(views.join(child).one_view(epoch))
        assert [(row["index"], row["view"]) for row in joined] == [(n, epoch % 3) for n in range(12)]
        assert all((row["y"] == 2 * row["x"]).all() for row in joined)
    with pytest.raises(TypeError, match=r"Examples\(snapshot\)"):
        list(views)
