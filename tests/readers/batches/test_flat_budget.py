"""Batches without padding, packed into a budget; and budgets of floats and of rounded lengths."""

import itertools
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import length, row

import featcache as fc
from featcache.readers.batches.best_fit import bins_of
from featcache.readers.batches.columns import sorted_indexes
from featcache.readers.batches.order import SHUFFLES

pytestmark = pytest.mark.filterwarnings("ignore:Short steps")
each_shuffle = pytest.mark.parametrize("shuffle", SHUFFLES)
rng = np.random.default_rng(0)


def plan_of(lengths):
    return fc.plan("SELECT T, T::INT % 3 AS kind FROM t", tables={"t": {"T": lengths}})


@pytest.fixture(scope="module")
def short():
    return plan_of(np.random.default_rng(1).integers(1, 40, 700))


def ranks_of(plan, world_size, state=None, epoch=None, **options):
    ranks = [plan.batches(**options, rank=rank, world_size=world_size) for rank in range(world_size)]
    for batches in ranks:
        if state:
            batches.load_state_dict(json.loads(json.dumps(state)))
        if epoch is not None:
            batches.set_epoch(epoch)
    return ranks


def global_batches(ranks):
    steps = zip(*ranks, strict=True)
    return [[at for batch in step for at in batch["_position"][~batch["_repeat"]].tolist()] for step in steps]


@settings(max_examples=150)
@given(
    st.lists(st.integers(1, 30), min_size=1, max_size=80),
    st.integers(30, 99),
    st.integers(1, 9),
    st.integers(0, 9),
)
def test_every_length_gets_a_bin_and_no_bin_is_empty_or_too_full(lengths, room, most, window):
    bins = bins_of(np.array(lengths, np.uint8), room, most, window)
    assert 1 <= np.bincount(bins).min() <= np.bincount(bins).max() <= most
    assert np.bincount(bins, lengths).max() <= room
    assert window or (np.diff(bins) >= 0).all()


@pytest.mark.parametrize("widest", [1, 3, 64, 2**14, 2**15, 2**40, 2**62])
def test_keys_of_any_width_sort_as_lexsort_does(widest):
    keys = np.random.default_rng(widest).integers(0, [[4], [widest]], (2, 300_000))
    np.testing.assert_array_equal(sorted_indexes(*keys), np.lexsort(keys[::-1]))


@pytest.mark.parametrize("shuffle", ["blocks", "full"])
@pytest.mark.parametrize(
    ("lengths", "total"),
    [
        (rng.integers(50, 751, 6000), 16_000),
        (rng.integers(50, 751, 6000), 1000),
        (rng.integers(400, 601, 6000), 4096),
        (rng.integers(1, 2049, 6000), 2048),
        (rng.lognormal(6, 1, 6000).clip(1, 4096).astype(int), 4096),
        (rng.uniform(0.5, 30, 6000), 75.3),
    ],
)
def test_shuffled_batches_are_over_98_percent_full(shuffle, lengths, total):
    table = plan_of(lengths).batches(budget=("T", total), flat=True, shuffle=shuffle).table()
    sums = np.bincount(table["_step"], table["T"])
    assert sorted(table["_position"].to_pylist()) == list(range(len(lengths)))
    assert 0.98 * total < sums.mean() <= sums.max() <= total


def test_each_epoch_has_new_batches_with_no_drift_in_length():
    batches = plan_of(np.random.default_rng(0).integers(50, 751, 20_000)).batches(
        budget=("T", 4000), flat=True, shuffle="full"
    )
    first = list(batches)
    assert abs(np.corrcoef([batch["T"].mean() for batch in first], range(len(first)))[0, 1]) < 0.1
    batches.set_epoch(1)
    assert not {frozenset(b["_position"]) for b in first} & {frozenset(b["_position"]) for b in batches}


def test_without_a_shuffle_the_order_is_kept(short):
    steps = global_batches(ranks_of(short, 2, budget=("T", 100), flat=True))
    assert list(itertools.chain(*steps)) == list(range(700))


@each_shuffle
@pytest.mark.parametrize("ranks", [1, 3, 8])
@pytest.mark.parametrize("extra", [{}, {"batch_size": 4}, {"bucket_by": "kind"}, {"remainder": "drop"}])
def test_each_example_comes_once_within_the_budget_and_the_rest_is_counted(short, shuffle, ranks, extra):
    own = ranks_of(short, ranks, epoch=1, budget=("T", 100), flat=True, shuffle=shuffle, **extra)
    steps = list(zip(*own, strict=True))
    seen = list(itertools.chain(*global_batches(own)))
    assert len(steps) == len(own[0])
    assert len(set(seen)) == len(seen) == 700 - own[0].dropped
    assert own[0].dropped < 30 * ranks * ("remainder" in extra) + 1
    assert sum(batch["_repeat"].sum() for step in steps for batch in step) == own[0].repeated
    for step in steps:
        assert all(0 < b["T"].sum() <= 100 and len(b["T"]) <= extra.get("batch_size", 100) for b in step)
        assert len({kind for batch in step for kind in batch["kind"]}) == 1 or "bucket_by" not in extra


@each_shuffle
@pytest.mark.parametrize(("ranks", "total"), [(4, 100), (2, 200), (1, 400), (3, 200), (8, 100)])
def test_other_ranks_resume_with_the_same_global_batches(short, shuffle, ranks, total):
    options = {"flat": True, "shuffle": shuffle, "seed": 5}
    whole = [global_batches(ranks_of(short, 4, epoch=epoch, budget=("T", 100), **options)) for epoch in (1, 2)]
    first = ranks_of(short, 4, epoch=1, budget=("T", 100), **options)[0]
    list(itertools.islice(first, 7))
    for epoch, expected in [(1, whole[0][7:]), (2, whole[1])]:
        resumed = ranks_of(short, ranks, first.state_dict(), epoch, budget=("T", total), **options)
        assert global_batches(resumed) == expected
        assert max(batch["T"].sum() for batch in resumed[-1]) <= total


def test_a_position_that_does_not_fit_is_refused(short):
    options = {"flat": True, "shuffle": "full", "budget": ("T", 100)}
    state = short.batches(**options, world_size=2).state_dict()
    with pytest.raises(fc.PlanError, match="need a budget of 200, not 100"):
        ranks_of(short, 1, state, **options)
    with pytest.raises(fc.PlanError, match=r"flat and pad_to were \(True, 1\) and are \(False, 1\)"):
        ranks_of(short, 2, state, **options | {"flat": False})


def test_steps_stay_inside_their_stage(snapshot):
    plan = fc.stages({"late": snapshot.plan(where="id >= 60"), "early": snapshot.plan(where="id < 60")})
    stages = [frozenset(batch["_stage"]) for batch in plan.batches(budget=("T", 50), flat=True, shuffle="full")]
    assert [stage for stage, _ in itertools.groupby(stages)] == [{"late"}, {"early"}]


@pytest.mark.parametrize(
    "packing", [{"flat": True}, {"masks": True, "pad_to": 8}, {"flat": True, "masks": True, "pad_to": 16}]
)
def test_a_transform_that_changes_nothing_gives_the_same_flat_or_masked_batches(snapshot, packing):
    options = {"budget": ("T", 70), "shuffle": "full"} | packing
    usual, mapped = (snapshot.plan().batches(**options, transform=how) for how in (None, lambda e, rng: e))
    for batch, other in zip(usual, mapped, strict=True):
        assert batch.keys() == other.keys()
        for name, value in batch.items():
            np.testing.assert_array_equal(other[name], value, strict=True)
        assert batch["frames"].size // 3 <= 70
        assert batch["frames"].shape[-2] % packing.get("pad_to", 1) == 0
        steps = batch["frames"][batch["frames_mask"]] if "masks" in packing else batch["frames"]
        np.testing.assert_array_equal(
            steps, np.concatenate([row(key)["frames"] for key in batch["id"].tolist()])
        )


@pytest.mark.parametrize(("before", "after"), [(4, 3), (3, 4), (4, 6), (4, 2), (2, 6), (12, 1)])
def test_batch_size_still_limits_flat_batches_on_other_ranks(short, before, after):
    options = {"budget": ("T", 500), "flat": True, "shuffle": "full"}
    old = ranks_of(short, before, batch_size=12 // before, **options)
    new = ranks_of(short, after, old[0].state_dict(), batch_size=12 // after, **options)
    assert global_batches(new) == global_batches(old)
    assert max(len(batch["T"]) for batches in new for batch in batches) == 12 // after
    assert new[0].repeated == sum(batch["_repeat"].sum() for batches in new for batch in batches)


def test_an_array_that_a_transform_makes_is_joined_along_its_first_axis(snapshot):
    plan = snapshot.plan(order_by="id")
    batch = plan.batches(batch_size=3, flat=True, transform=lambda e, rng: {"x": e["frames"][:, :2]})[0]
    assert batch["x_offsets"].tolist() == [0, *itertools.accumulate(map(length, range(3)))]
    assert batch["x"].shape == (batch["x_offsets"][-1], 2)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("total", [30, 61.7])
def test_a_budget_of_seconds_holds_and_resumes_on_other_ranks(dtype, total):
    seconds = np.r_[0, 30, np.random.default_rng(0).uniform(0.1, 30, 900)].astype(dtype)
    plan = plan_of(seconds)
    pair = ranks_of(plan, 2, budget=("T", total), shuffle="full")
    one = ranks_of(plan, 1, pair[0].state_dict(), budget=("T", 2 * total), shuffle="full")
    assert global_batches(one) == global_batches(pair)
    assert sorted(itertools.chain(*global_batches(pair))) == list(range(902))
    used = [len(batch["T"]) * float(batch["T"].max()) for batch in pair[0]]
    assert 0.7 * total < np.mean(used) <= max(used) <= total


@pytest.mark.parametrize(
    ("lengths", "options", "message"),
    [
        ([1.5, 2.5], {"budget": ("T", 2.4)}, "cannot hold 1 example: 'T' goes up to 2.5"),
        ([1.5, np.inf], {"budget": ("T", 9)}, "goes up to inf"),
        ([1.5, np.nan], {"budget": ("T", 9)}, "holds NaN"),
        ([1.5], {"budget": ("T", np.nan)}, "Give a number above 0"),
        ([20], {"budget": ("T", 30), "pad_to": 16}, "goes up to 20, before pad_to=16"),
        ([1], {"batch_size": 1, "pad_to": 0}, "pad_to is 0"),
        ([1], {"batch_size": 1, "flat": True, "collate": list}, "which collate= replaces"),
    ],
)
def test_what_no_batch_can_hold_is_explained(lengths, options, message):
    with pytest.raises(fc.PlanError, match=message):
        fc.plan("SELECT T FROM t", tables={"t": {"T": np.array(lengths)}}).batches(**options)


def test_the_packed_order_never_changes(short):
    batches = short.batches(budget=("T", 100), flat=True, shuffle="full", seed=7)
    batches.set_epoch(1)
    assert len(batches) == 141
    assert batches[3]["_position"].tolist() == [87, 645, 193, 299, 301, 353]
    assert batches[-2]["_position"].tolist() == [45, 521, 368, 177, 152]
