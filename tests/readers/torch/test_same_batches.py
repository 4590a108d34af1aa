"""The same plans go down every path into training, with and without a resume, and give the same batches."""

import itertools
import json

import numpy as np
import pytest
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import featcache as fc
from featcache.torch import Dataset, Examples, Loader, collate

pytestmark = pytest.mark.filterwarnings(
    "ignore:This DataLoader will create", "ignore:'set_vital' is deprecated"
)
ROWS, EPOCHS = 22, 2
OPTIONS = {"batch_size": 4, "shuffle": "full", "seed": 5}


def stored(key):
    steps = 1 + key * 5 % 7
    return {
        "id": key,
        "x": np.full((steps, 2), key + 1, np.float16),
        "labels": np.arange(steps, dtype=np.uint8) + key,
    }


@pytest.fixture(scope="module")
def plans(tmp_path_factory):
    """Each plan, and the pad of its `x`."""
    columns = {"id": int, "x": fc.Tensor("float16", ["T", 2]), "labels": fc.Tensor("uint8", ["T"])}
    folder = tmp_path_factory.mktemp("same")
    cache = fc.Cache(folder / "cache", key="id", columns=columns)
    with cache.writer() as writer:
        writer.add_batch([stored(key) for key in range(ROWS)])
    snapshot = cache.merge()
    fetch = {"x": fc.Fetch("c", "x", pad=-7, dtype="float32")}
    query = fc.plan("SELECT id, labels FROM c ORDER BY id DESC", tables={"c": snapshot}, fetch=fetch)
    mixed = fc.mix({"a": (query, 1), "b": (query.select(range(5)), 1)}, rows=13)
    fc.stages({"first": query.select(range(9)), "then": mixed}).save(folder / "plan")
    return {
        "sorted": (snapshot.plan(order_by="id"), 0),
        "query": (query, -7),
        "stages": (fc.Plan.load(folder / "plan"), -7),
    }


def seen(batch):
    return {name: (str(np.asarray(batch[name]).dtype), batch[name].tolist()) for name in ("id", "x", "labels")}


def by_hand(keys, pad):
    rows = [stored(key) for key in keys]
    longest = max(len(row["x"]) for row in rows)
    x = np.full((len(rows), longest, 2), pad, np.float32 if pad else np.float16)
    labels = np.full((len(rows), longest), -100, np.int64)
    for at, row in enumerate(rows):
        x[at, : len(row["x"])], labels[at, : len(row["x"])] = row["x"], row["labels"]
    return seen({"id": np.array(keys), "x": x, "labels": labels})


def unchanged(example, rng):
    return example


class Cast(Examples):
    def __getitem__(self, position):
        example = super().__getitem__(position)
        return {
            "id": example["id"],
            "x": example["x"].double().to(example["x"].dtype),
            "labels": example["labels"].int(),
        }


def steps_of(plan, epoch):
    batches = plan.batches(**OPTIONS)
    batches.set_epoch(epoch)
    return [batch["_position"].tolist() for batch in batches]


STREAMS = {
    "batches": lambda plan: plan.batches(**OPTIONS),
    "Dataset": lambda plan: Dataset(plan, **OPTIONS),
    "Dataset of a function": lambda plan: Dataset(lambda epoch: plan, **OPTIONS),
    "transform": lambda plan: Dataset(plan, **OPTIONS, transform=unchanged),
    "collate": lambda plan: Dataset(plan, **OPTIONS, collate=collate),
    "Loader": lambda plan: Loader(Dataset(plan, **OPTIONS)),
    "Loader with workers": lambda plan: Loader(
        Dataset(plan, **OPTIONS), num_workers=2, persistent_workers=True
    ),
    "DataLoader": lambda plan: DataLoader(Dataset(plan, **OPTIONS), None),
    "StatefulDataLoader": lambda plan: StatefulDataLoader(Dataset(plan, **OPTIONS), None),
    "StatefulDataLoader with workers": lambda plan: StatefulDataLoader(
        Dataset(plan, **OPTIONS), None, num_workers=2, persistent_workers=True
    ),
}


def keeper(stream):
    return stream.dataset if type(stream) is DataLoader else stream


def run(stream, first_epoch=0):
    for epoch in range(first_epoch, EPOCHS):
        # Only NumPy's batches have to be told of an epoch.
        if isinstance(stream, fc.Batches):
            stream.set_epoch(epoch)
        yield from map(seen, stream)


@pytest.mark.parametrize("name", ["sorted", "query", "stages"])
def test_every_path_gives_the_batches_that_padding_by_hand_does(plans, name):
    plan, pad = plans[name]
    steps = [step for epoch in range(EPOCHS) for step in steps_of(plan, epoch)]
    keys = [example["id"] for example in plan]
    expected = [by_hand([keys[at] for at in step], pad) for step in steps]
    in_an_epoch = len(steps) // EPOCHS
    assert expected[:in_an_epoch] != expected[in_an_epoch:]

    for path, stream_of in STREAMS.items():
        stream, found, states = stream_of(plan), [], {}
        for batch in run(stream):
            found.append(batch)
            states[len(found)] = json.dumps(keeper(stream).state_dict())
        assert found == expected, path
        for stop in (in_an_epoch + 1,) if "workers" in path else (1, 3, in_an_epoch, in_an_epoch + 2):
            resumed = stream_of(plan)
            keeper(resumed).load_state_dict(json.loads(states[stop]))
            assert list(run(resumed, (stop - 1) // in_an_epoch)) == expected[stop:], (path, stop)

    for examples, collator in itertools.product((Examples, Cast), (collate, lambda some: collate([*some]))):
        assert list(map(seen, DataLoader(examples(plan), batch_sampler=steps, collate_fn=collator))) == expected


def test_labels_are_not_padded_with_another_number_than_their_fetch_asks_for(tmp_path):
    snapshot = fc.cached([{"y": np.arange(1, 2 + n)} for n in range(2)], None, tmp_path / "cache")

    def first_row(name, **options):
        fetch = {name: fc.Fetch("c", "y", **options)}
        plan = fc.plan("SELECT index FROM c ORDER BY index", tables={"c": snapshot}, fetch=fetch)
        return plan.batches(batch_size=2)[0][name][0].tolist()

    assert [first_row("labels"), first_row("labels", pad=3), first_row("y", pad=0)] == [
        [1, -100],
        [1, 3],
        [1, 0],
    ]
    with pytest.raises(fc.PlanError, match="has pad=0.*under another name"):
        first_row("labels", pad=0)


def test_a_budget_refuses_an_axis_that_two_tensors_use_differently(snapshot):
    fetch = {"x": fc.Fetch("c", "frames"), "y": fc.Fetch("c", "frames", on="other")}
    alike, unlike = (
        fc.plan(f"SELECT id, {other} AS other FROM c", tables={"c": snapshot}, fetch=fetch)
        for other in ("id", "(id + 1) % 101")
    )
    assert max(batch["y"][..., 0].size for batch in alike.batches(budget=("T", 40))) <= 40
    with pytest.raises(fc.PlanError, match="'x' and 'y' differ in 'T'"):
        unlike.batches(budget=("T", 40))


def test_a_mask_is_not_read_as_the_steps_0_and_1(snapshot):
    with pytest.raises(fc.PlanError, match="flatnonzero"):
        snapshot.get(3, columns=["frames"], rows=np.array([False, True]))
