"""`Dataset` and `Loader` on one rank, with real worker processes."""

import copy
import functools
import importlib
import itertools
import json
import multiprocessing
import os
import pickle
import threading
import time

import ml_dtypes
import numpy as np
import pytest
import torch
from support import ids, row
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import featcache as fc
from featcache.torch import Dataset, Loader

pytestmark = pytest.mark.filterwarnings(
    "ignore:This DataLoader will create", "ignore:'set_vital' is deprecated"
)
OPTIONS = {"batch_size": 8, "shuffle": "full", "seed": 3}
STEPS = 13
WORKERS = [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}]
each_kind_of_workers = pytest.mark.parametrize("workers", WORKERS, ids=["none", "fresh", "persistent"])


@pytest.fixture(scope="module")
def plan(snapshot):
    return snapshot.plan()


@pytest.fixture(scope="module")
def epochs(plan):
    """The keys of each step of four epochs, as read without torch."""
    batches = plan.batches(**OPTIONS)
    return [batches.set_epoch(epoch) or ids(batches) for epoch in range(4)]


def loader_of(plan, **workers):
    return Loader(Dataset(plan, **OPTIONS), **workers)


def take(batches, steps):
    return ids(itertools.islice(batches, steps))


def saved(loader):
    return json.loads(json.dumps(loader.state_dict()))


def state_at(plan, epoch, step):
    return plan.batches(**OPTIONS).state_dict() | {"epoch": epoch, "step": step}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", [Loader, DataLoader])
def test_batches_are_plain_dicts_of_tensors_with_the_stored_values(plan, kind, workers):
    loader = kind(Dataset(plan, **OPTIONS), batch_size=None, num_workers=workers)
    assert len(loader) == STEPS
    for batch, expected in zip(loader, plan.batches(**OPTIONS), strict=True):
        assert type(batch) is dict
        assert list(batch) == list(expected)
        assert batch.pop("domain") == expected["domain"]
        for name, tensor in batch.items():
            np.testing.assert_array_equal(tensor.numpy(), expected[name], strict=True)
            tensor.zero_()


@pytest.mark.parametrize("workers", [0, 1])
def test_every_dtype_arrives_as_itself_whether_small_or_large(tmp_path, workers):
    names = ["bfloat16", "float8_e4m3fn", "float8_e5m2", "float16", "uint16", "uint64", "int8", "bool"]
    values = {name: (np.arange(8) % 4).astype(getattr(ml_dtypes, name, name)).reshape(4, 2) for name in names}
    values["large"] = np.resize(values["bfloat16"], (4, 100_000))
    columns = {name: fc.Tensor(array.dtype.name, array.shape[1:]) for name, array in values.items()}
    cache = fc.Cache(tmp_path / "cache", key="id", columns={"id": int, **columns})
    with cache.writer() as writer:
        writer.add_batch({"id": [0, 1, 2, 3], **values})
    (batch,) = Loader(Dataset(cache.merge(), batch_size=4), num_workers=workers)
    for name, array in values.items():
        assert batch[name].dtype == getattr(torch, array.dtype.name)
        np.testing.assert_array_equal(batch[name].float().numpy(), array.astype(np.float32))


def test_arrays_that_collate_returns_become_tensors_wherever_they_are(plan):
    def collate(examples):
        frames = examples[0]["frames"]
        return frames[::-1], {"all": [frames, "text"]}, np.array(["a"])

    flipped, nested, text = next(iter(Loader(Dataset(plan, batch_size=2, collate=collate))))
    assert torch.equal(flipped.flip(0), nested["all"][0])
    assert (nested["all"][1], text.tolist()) == ("text", ["a"])


def test_a_source_is_a_plan_a_snapshot_or_the_path_of_either(cache, tmp_path):
    with cache.writer() as writer:
        writer.add_batch([row(key) for key in range(6)])
    snapshot = cache.merge()
    snapshot.plan(where="id < 3", order_by="id").save(tmp_path / "plan")
    for source in (snapshot, cache.path):
        assert ids(Dataset(source, where="id < 3", order_by="id", batch_size=4)) == [[0, 1, 2]]
    assert ids(Dataset(tmp_path / "plan", batch_size=4)) == [[0, 1, 2]]
    with pytest.raises(fc.PlanError, match="Leave out where="):
        Dataset(tmp_path / "plan", where="id < 2", batch_size=4)
    with pytest.raises(fc.PlanError, match="not a plan"):
        Dataset(cache, batch_size=4)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_plan_is_a_map_style_dataset(snapshot, workers):
    loader = DataLoader(
        snapshot.plan(columns=["id", "pooled"]), batch_size=16, shuffle=True, num_workers=workers
    )
    batches = list(loader)
    assert sorted(itertools.chain(*ids(batches))) == list(range(101))
    assert all(batch["pooled"][:, 0].tolist() == batch["id"].tolist() for batch in batches)


@pytest.mark.filterwarnings("ignore:Short steps")
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("rows", [101, 97, 2])
def test_three_ranks_see_each_row_once_apart_from_flagged_repeats(snapshot, rows, workers):
    plan, seen = snapshot.plan(where=f"id < {rows}"), []
    for rank in range(3):
        loader = Loader(Dataset(plan, **OPTIONS, rank=rank, world_size=3), num_workers=workers)
        batches = list(loader)
        assert len(batches) == len(loader) == -(-rows // 24)
        seen += [key for batch in batches for key in batch["id"][~batch["_repeat"]].tolist()]
    assert sorted(seen) == list(range(rows))


@each_kind_of_workers
def test_a_loader_moves_to_the_next_epoch_after_each_loop_but_not_after_a_look(plan, epochs, workers):
    loader = loader_of(plan, **workers)
    assert [take(loader, 1), take(loader, 2)] == [epochs[0][:1], epochs[0][:2]]
    assert [ids(loader), take(loader, 1), ids(loader)] == [epochs[1], epochs[2][:1], epochs[2]]
    loader.set_epoch(2)
    assert ids(loader) == epochs[2]
    loader.dataset.set_epoch(1)
    assert [ids(loader), ids(loader)] == epochs[1:3]


@each_kind_of_workers
@pytest.mark.parametrize("copied", [lambda d: d, copy.deepcopy, lambda d: pickle.loads(pickle.dumps(d))])
def test_a_dataset_and_its_copies_each_go_through_their_own_epochs(plan, epochs, workers, copied):
    original = Dataset(plan, **OPTIONS)
    original.set_epoch(1)
    dataset = copied(original)
    loader = DataLoader(dataset, batch_size=None, **workers)
    assert [ids(loader), ids(loader)] == epochs[1:3]
    dataset.set_epoch(2)
    assert ids(loader) == epochs[2]
    assert ids(original) == epochs[3 if dataset is original else 1]


def test_loaders_over_one_dataset_keep_their_own_positions(plan, epochs):
    dataset = Dataset(plan, **OPTIONS)
    assert ids(Loader(dataset)) == ids(Loader(dataset, num_workers=1)) == ids(dataset) == epochs[0]


def test_a_loader_in_use_can_be_copied(plan, epochs):
    loader = loader_of(plan, **WORKERS[2])
    ids(loader)
    assert ids(copy.deepcopy(loader)) == ids(pickle.loads(pickle.dumps(loader))) == ids(loader) == epochs[1]


def test_a_position_counts_batches_consumed_and_later_epochs_are_full(plan, epochs):
    first = loader_of(plan, num_workers=3, prefetch_factor=4)
    first.set_epoch(1)
    states = [saved(first), *(saved(first) for _ in first)]
    assert [state["step"] for state in states] == list(range(STEPS + 1))
    for workers in WORKERS:
        second = loader_of(plan, **workers)
        for step in 0, 3, STEPS - 1, STEPS:
            second.load_state_dict(states[step])
            assert [ids(second), ids(second)] == [epochs[1][step:], epochs[2]]


@each_kind_of_workers
def test_three_restores_one_with_no_step_between_equal_an_unbroken_run(plan, epochs, workers):
    loader, seen = loader_of(plan, **workers), []
    for steps in (3, 0, 4):
        seen += take(loader, steps)
        state, loader = saved(loader), loader_of(plan, **workers)
        loader.load_state_dict(state)
        loader.set_epoch(0)
    assert seen + ids(loader) == epochs[0]


@each_kind_of_workers
def test_running_workers_can_be_sent_back_to_an_earlier_position(plan, epochs, workers):
    loader = loader_of(plan, **workers)
    take(loader, 1)
    loader.load_state_dict(state_at(plan, 2, 5))
    assert [ids(loader), ids(loader)] == [epochs[2][5:], epochs[3]]


def test_a_state_saved_after_the_loop_resumes_with_the_next_epoch_unless_its_own_is_named(plan, epochs):
    first = loader_of(plan)
    ids(first)
    for named, expected in [(None, epochs[1:3]), (1, epochs[1:3]), (0, [[], epochs[1]])]:
        second = loader_of(plan)
        second.load_state_dict(saved(first))
        assert saved(second) == saved(first)
        if named is not None:
            second.set_epoch(named)
        assert [ids(second), ids(second)] == expected


def test_persistent_workers_follow_a_restored_budget_of_another_world_size(plan):
    options = {"budget": ("T", 60), "shuffle": "full"}
    pair = plan.batches(**options, world_size=2)
    loader = Loader(Dataset(plan, **options | {"budget": ("T", 130)}), **WORKERS[2])
    ids(loader)
    loader.load_state_dict(pair.state_dict() | {"step": 2})
    assert len(loader) == len(pair)
    assert list(itertools.chain(*ids(loader))) == pair.table(2)["id"].to_pylist()


def test_a_look_at_the_first_batch_inside_the_loop_does_not_disturb_it(plan, epochs):
    loader, seen = loader_of(plan), []
    for batch in loader:
        seen += ids([batch])
        assert saved(loader)["step"] == len(seen)
        assert take(loader, 1) == epochs[0][:1]
    assert seen == epochs[0]


def test_two_loops_cannot_share_persistent_workers(plan):
    loader = loader_of(plan, **WORKERS[2])
    with pytest.raises(fc.PlanError, match="Another loop"):
        for _ in loader:
            take(loader, 1)


@each_kind_of_workers
def test_a_dataset_restored_under_a_plain_dataloader_resumes_once(plan, epochs, workers):
    dataset = Dataset(plan, **OPTIONS)
    loader = DataLoader(dataset, batch_size=None, **workers)
    for _ in range(2):
        dataset.load_state_dict(state_at(plan, 1, STEPS - 3))
        dataset.set_epoch(1)
        assert [ids(loader), ids(loader)] == [epochs[1][-3:], epochs[2]]
    dataset.set_epoch(1)
    assert ids(loader) == epochs[1]


def test_a_loader_obeys_a_state_given_to_its_dataset(plan, epochs):
    loader = loader_of(plan)
    ids(loader)
    loader.dataset.load_state_dict(state_at(plan, 2, 4))
    assert [ids(loader), ids(loader)] == [epochs[2][4:], epochs[3]]


@pytest.mark.parametrize("kind", [Loader, DataLoader])
def test_a_dataset_does_not_guess_the_position_of_its_loader(plan, kind):
    dataset = Dataset(plan, **OPTIONS)
    take(kind(dataset, batch_size=None, num_workers=1), 3)
    with pytest.raises(fc.PlanError, match="cannot tell how many"):
        dataset.state_dict()


class Wrapping(Dataset):
    """Its generator starts only when the first batch is asked for, and it stands between us and our callers."""

    def __iter__(self):
        yield from super().__iter__()

    def load_state_dict(self, state):
        super().load_state_dict(state)


class Grandchild(Wrapping):
    pass


@pytest.fixture(scope="module")
def torchdata_states(plan):
    """A StatefulDataLoader's pickled state after each number of steps in epoch 1, and under None after the loop."""

    @functools.cache
    def states_of(kind, **workers):
        loader = StatefulDataLoader(kind(plan, **OPTIONS), batch_size=None, **workers)
        loader.dataset.set_epoch(1)
        batches = iter(loader)
        states = {0: pickle.dumps(loader.state_dict())}
        states |= {steps: pickle.dumps(loader.state_dict()) for steps, _ in enumerate(batches, 1)}
        return states | {None: pickle.dumps(loader.state_dict())}

    return states_of


@pytest.mark.parametrize(
    ("kind", "workers"),
    [(Dataset, WORKERS[0]), (Grandchild, WORKERS[0]), (Dataset, WORKERS[1]), (Grandchild, WORKERS[2])],
)
@pytest.mark.parametrize(
    ("steps", "named"),
    [(0, 1), (3, None), (STEPS - 1, 1), (STEPS, 1), (STEPS, 2), (None, None), (None, 1), (None, 2)],
)
def test_torchdata_resumes_a_dataset_and_a_subclass_alike(
    plan, epochs, torchdata_states, kind, workers, steps, named
):
    second = StatefulDataLoader(kind(plan, **OPTIONS), batch_size=None, **workers)
    second.load_state_dict(pickle.loads(torchdata_states(kind, **workers)[steps]))
    if named:
        second.dataset.set_epoch(named)
    if named == 2 or (steps, named) == (None, None):
        # torchdata goes on with the worker whose turn it was, unless the loop had ended.
        assert sorted(ids(second)) == sorted(epochs[2])
        assert ids(second) == epochs[3]
    else:
        assert ids(second) == epochs[1][STEPS if steps is None else steps :]
        if named:
            second.dataset.set_epoch(2)
        assert ids(second) == epochs[2]


@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
@each_kind_of_workers
def test_under_another_loader_a_look_changes_nothing_and_each_loop_has_a_new_order(plan, epochs, kind, workers):
    loader = kind(Dataset(plan, **OPTIONS), batch_size=None, **workers)
    for epoch in range(2):
        assert take(loader, 1) == epochs[epoch][:1]
        # The same seed for each loop's workers must not make one pass of the loops.
        torch.manual_seed(0)
        assert ids(loader) == epochs[epoch]


@pytest.mark.parametrize("wrap", [lambda dataset: dataset, Loader, lambda dataset: DataLoader(dataset, None)])
def test_epochs_that_are_cut_short_have_new_orders_and_a_look_keeps_a_restored_position(plan, epochs, wrap):
    source = wrap(dataset := Dataset(plan, **OPTIONS))
    assert [take(source, 4) for _ in range(3)] == [epoch[:4] for epoch in epochs[:3]]
    dataset.load_state_dict(state_at(plan, 1, 5))
    assert take(source, 1) == take(source, 1) == epochs[1][5:6]
    dataset.set_epoch(1)
    assert [ids(source), ids(source)] == [epochs[1][5:], epochs[2]]
    unshuffled = wrap(Dataset(plan, batch_size=8, rank=1, world_size=2))
    assert take(unshuffled, 3) == take(unshuffled, 3)


def slowly(example, rng):
    time.sleep(0.02)
    return example


@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
def test_fresh_workers_tell_a_short_loop_from_a_look_however_far_they_lag_or_lead(plan, epochs, kind):
    lagging = kind(Dataset(plan, **OPTIONS | {"batch_size": 1}, transform=slowly), None, num_workers=2)
    firsts = [[[key] for key in epoch[0][:2]] for epoch in epochs]
    assert [take(lagging, steps) for steps in (2, 1, 2)] == [firsts[0], firsts[1][:1], firsts[1]]
    leading = kind(Dataset(plan, **OPTIONS), None, num_workers=1, prefetch_factor=STEPS)
    take(look := iter(leading), 1)
    time.sleep(0.2)
    del look
    assert ids(leading) == epochs[0]


@pytest.mark.parametrize("transform", [None, slowly])
def test_persistent_workers_never_repeat_a_short_loop(plan, epochs, transform):
    dataset = Dataset(plan, **OPTIONS | {"batch_size": 1}, transform=transform)
    loader = DataLoader(dataset, None, **WORKERS[2])
    assert take(loader, 1) == take(loader, 2)[:1] == [epochs[0][0][:1]]
    # Which of the two it is depends on whether a worker that lags reports before the other opens the next loop.
    found = refusal_or(lambda: take(loader, 2))
    assert found == [[key] for key in epochs[1][0][:2]] or "Call dataset.set_epoch before each loop" in found
    dataset.set_epoch(2)
    assert take(loader, 1) == [epochs[2][0][:1]]


def refusal_or(job):
    try:
        return job()
    except fc.PlanError as error:
        return str(error)


def test_workers_end_with_their_loop(plan):
    before = set(multiprocessing.active_children())
    take(DataLoader(Dataset(plan, **OPTIONS), None, num_workers=1), 2)
    assert set(multiprocessing.active_children()) <= before


def trained(batches, optimizer):
    return [optimizer.step() or batch["id"].tolist() for batch in batches]


def new_optimizer():
    return torch.optim.SGD([torch.zeros(1, requires_grad=True)])


@pytest.mark.parametrize(
    "anew",
    [
        lambda plan, dataset: Loader(dataset),
        lambda plan, dataset: loader_of(plan),
        lambda plan, dataset: Dataset(plan, **OPTIONS),
        lambda plan, dataset: DataLoader(Dataset(plan, **OPTIONS), None, num_workers=1),
    ],
    ids=["Loader", "both", "Dataset", "Dataset under workers"],
)
def test_a_model_is_not_trained_on_one_order_twice_by_a_loader_made_in_each_epoch(plan, epochs, anew):
    dataset = Dataset(plan, **OPTIONS)
    dataset.set_epoch(0)
    optimizer = new_optimizer()
    assert trained(anew(plan, dataset), optimizer) == epochs[0]
    with pytest.raises(fc.PlanError, match="Make it once, outside the loop over epochs"):
        trained(anew(plan, dataset), optimizer)
    # Reading it again, as a validation does, and training another model on it are right.
    assert ids(anew(plan, dataset)) == epochs[0]
    optimizer.step()
    assert trained(anew(plan, dataset), new_optimizer()) == epochs[0]


def test_new_loaders_may_train_one_model_side_by_side_unshuffled_or_in_named_epochs(plan, epochs):
    optimizer, dataset = new_optimizer(), Dataset(plan, **OPTIONS)
    pair = loader_of(plan), loader_of(plan)
    for epoch in range(2):
        assert trained((first for first, _ in zip(*pair, strict=True)), optimizer) == epochs[epoch]
        assert len(trained(Dataset(plan, batch_size=8), optimizer)) == STEPS
        dataset.set_epoch(epoch)
        assert trained(Loader(dataset), optimizer) == epochs[epoch]


def test_a_look_stays_a_look_however_far_workers_read_ahead(plan):
    dataset = Dataset(plan, batch_size=1, shuffle="full")
    batches = iter(loader := DataLoader(dataset, batch_size=None, num_workers=1, prefetch_factor=40))
    first = take(batches, 1)
    time.sleep(0.3)
    del batches
    assert take(loader, 1) == first


def test_training_on_looks_or_inside_an_open_loop_is_refused(plan):
    loader = loader_of(plan)
    with pytest.raises(fc.PlanError, match="100 loops in a row"):
        for _ in range(101):
            next(iter(loader))
    loader.set_epoch(0)
    take(held := iter(loader), 4)
    with pytest.raises(fc.PlanError, match="Another loop over epoch 0 is still open"):
        take(loader, 4)
    assert len(list(held)) == STEPS - 4


@pytest.mark.parametrize(
    ("kind", "workers", "steps"), [(Loader, 0, 2), (DataLoader, 0, 2), (DataLoader, 1, None)]
)
def test_a_rank_does_not_go_on_where_the_others_might_not(plan, kind, workers, steps):
    loader = kind(Dataset(plan, **OPTIONS, rank=0, world_size=2), batch_size=None, num_workers=workers)
    assert take(loader, 1) == take(loader, steps)[:1]
    with pytest.raises(fc.PlanError, match="set_epoch on every rank"):
        take(loader, 1)
    loader.dataset.set_epoch(1)
    assert len(ids(loader)) == 7


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.usefixtures("forking")
def test_a_subclass_may_set_its_epoch_as_its_loop_starts(plan, epochs, workers):
    class Counting(Dataset):
        def __iter__(self):
            self.set_epoch(self.wanted)
            yield from super().__iter__()

    loader = DataLoader(Counting(plan, **OPTIONS), batch_size=None, num_workers=workers)
    loader.dataset.wanted = 2
    assert ids(loader) == epochs[2]
    if not workers:
        loader.dataset.load_state_dict(state_at(plan, 2, 5))
        assert ids(loader) == epochs[2][5:]


def test_a_loader_resumes_a_subclass(plan, epochs):
    loader = Loader(Grandchild(plan, **OPTIONS), **WORKERS[2])
    loader.load_state_dict(state_at(plan, 1, 5))
    assert [ids(loader), ids(loader)] == [epochs[1][5:], epochs[2]]


def test_warnings_point_at_the_users_line(plan):
    uneven = {"batch_size": 25, "rank": 0, "world_size": 4}
    with pytest.warns(UserWarning) as caught:
        Dataset(plan, **uneven)
        for own in (plan.batches(**OPTIONS), Dataset(plan, **OPTIONS), loader_of(plan)):
            own.load_state_dict(state_at(plan, 2, 1))
            own.set_epoch(0)
        plan.batches(**uneven)
    assert [warning.filename for warning in caught] == [__file__] * 5


@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
@pytest.mark.parametrize("options", [{}, {"batch_size": 4, "collate_fn": list}, {"num_workers": 1}])
def test_a_forgotten_batch_size_none_is_caught(plan, kind, options):
    with pytest.raises(fc.PlanError, match="batch_size=None"):
        next(iter(kind(Dataset(plan, **OPTIONS), **options)))


@pytest.mark.parametrize(
    "option",
    [
        {"in_order": False},
        {"batch_size": 4},
        {"shuffle": True},
        {"drop_last": True},
        {"sampler": [0]},
        {"batch_sampler": [[0]]},
    ],
)
def test_options_that_would_break_the_position_are_refused(plan, option):
    with pytest.raises(fc.PlanError, match=f"cannot take {next(iter(option))}="):
        loader_of(plan, **option)


@pytest.mark.parametrize("option", [{"rank": 1}, {"world_size": 2}])
def test_a_rank_needs_its_world_size(plan, option):
    with pytest.raises(fc.PlanError, match="both rank= and world_size="):
        Dataset(plan, **OPTIONS, **option)


@pytest.mark.parametrize("kind", [Loader, DataLoader])
def test_without_workers_a_thread_reads_ahead_and_ends_with_the_loop(plan, kind):
    readers, third = [], threading.Event()

    def collate(examples):
        readers.append(threading.current_thread())
        if len(readers) == 3:
            third.set()

    batches = iter(kind(Dataset(plan, batch_size=8, collate=collate), batch_size=None))
    next(batches)
    assert third.wait(60)
    del batches
    readers[0].join(60)
    assert not readers[0].is_alive()
    assert len(readers) == 3


def test_memory_is_pinned_by_the_reading_thread_through_the_callers_device(plan, monkeypatch):
    """With a stand-in for the accelerator, so that it runs anywhere."""
    devices, pinned = {}, []
    # An older DataLoader asks CUDA.
    for module in torch.accelerator, torch.cuda:
        monkeypatch.setattr(module, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 5)
    monkeypatch.setattr(
        torch.accelerator, "set_device_index", lambda n: devices.update({threading.get_ident(): n})
    )
    monkeypatch.setattr(
        torch.Tensor, "pin_memory", lambda t, *_: pinned.append(devices[threading.get_ident()]) or t
    )
    tensors = sum(
        torch.is_tensor(value) for batch in loader_of(plan, pin_memory=True) for value in batch.values()
    )
    assert pinned == [5] * tensors
    assert threading.get_ident() not in devices


@pytest.mark.parametrize("workers", [0, 1])
def test_batches_stay_on_the_cpu_and_users_functions_have_the_callers_default_device(plan, epochs, workers):
    torch.set_default_device("meta")
    try:
        batches = list(Loader(Dataset(plan, **OPTIONS), num_workers=workers))
        made = next(iter(Loader(Dataset(plan, **OPTIONS), collate_fn=lambda batch: torch.ones(1))))
        bare = next(iter(Dataset(plan, **OPTIONS, collate=lambda examples: torch.ones(1))))
    finally:
        torch.set_default_device(None)
    assert (ids(batches), made.device.type, bare.device.type) == (epochs[0], "meta", "meta")


def test_ranks_whose_backend_has_only_a_placeholder_for_a_store_are_not_compared(plan):
    """As under MPI, which this torch may lack."""
    importlib.import_module("torch.testing._internal.distributed.fake_pg")
    torch.distributed.init_process_group("fake", store=torch.distributed.Store(), rank=1, world_size=2)
    try:
        loader = loader_of(plan)
        assert [len(ids(loader)), len(ids(loader))] == [7, 7]
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.usefixtures("forking")
def test_a_failure_arrives_at_its_step_and_leaves_the_position_there(plan, epochs, workers):
    def transform(example, rng):
        if example["id"] == epochs[0][4][0]:
            raise ValueError("bad example")
        return example

    loader = Loader(Dataset(plan, **OPTIONS, transform=transform), num_workers=workers)
    with pytest.raises(ValueError, match="bad example"):
        ids(loader)
    assert saved(loader)["step"] == 4


@pytest.mark.usefixtures("forking")
def test_a_transforms_generator_is_the_same_for_any_workers(plan):
    def transform(example, rng):
        return {"draw": rng.random(), "process": os.getpid()}

    dataset = Dataset(plan, **OPTIONS, transform=transform)
    alone, shared = (list(Loader(dataset, num_workers=workers)) for workers in (0, 2))
    assert [batch["draw"].tolist() for batch in alone] == [batch["draw"].tolist() for batch in shared]
    assert len({int(batch["process"][0]) for batch in alone + shared}) == 3


def test_a_pass_draws_nothing_from_torchs_global_generator(plan):
    before = torch.get_rng_state()
    ids(loader_of(plan, num_workers=1))
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("kind", [Loader, DataLoader])
def test_workers_go_on_with_another_batch_size_and_then_give_whole_epochs(plan, epochs, kind):
    loader = kind(Dataset(plan, **OPTIONS | {"batch_size": 5}), batch_size=None, **WORKERS[2])
    loader.dataset.load_state_dict(state_at(plan, 1, 3), strict=False)
    for expected in epochs[1][3:], epochs[2]:
        assert list(itertools.chain(*ids(loader))) == list(itertools.chain(*expected))
