"""Which examples come in which step, for every shuffle, bucket, budget and world size."""

import itertools
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ids, length, row

import featcache as fc
from featcache.format.memory.rows import bounds_of
from featcache.readers.batches.order import SHUFFLES, Order, block_rows
from featcache.readers.batches.segments import Segments
from featcache.readers.permutation import key_of, permute
from featcache.readers.snapshot.located import LocatedExamples

pytestmark = pytest.mark.filterwarnings("ignore:Short steps")
each_shuffle = pytest.mark.parametrize("shuffle", SHUFFLES)
words = st.integers(0, 2**63 - 1)


@pytest.fixture(scope="module")
def plan(snapshot):
    return snapshot.plan(order_by="id")


def order_of(sizes, batch, shuffle, *, keep=True, block=4, seed=0, epoch=0):
    """The order of one stage with segments of these sizes."""
    zeros = np.zeros(len(sizes), np.int64)
    return Order(
        Segments(bounds_of(sizes), zeros + batch, zeros, zeros, None), shuffle, keep, block, seed, epoch
    )


def positions_of(order, rank=0, ranks=1):
    return order.deal(np.arange(len(order)), rank, ranks).indexes


def steps_of(plan, world_size, epoch=0, **options):
    """For each step, every rank's batch."""
    ranks = [plan.batches(**options, rank=rank, world_size=world_size) for rank in range(world_size)]
    for batches in ranks:
        batches.set_epoch(epoch)
    steps = list(zip(*ranks, strict=True))
    assert {len(batches) for batches in ranks} == {len(steps)}
    return steps, ranks[0]


def own_keys(step):
    return [key for batch in step for key in batch["id"][~batch["_repeat"]].tolist()]


def test_the_permutation_is_a_bijection_for_every_small_size():
    sizes = np.repeat(np.arange(1, 600), np.arange(1, 600))
    index = np.concatenate([np.arange(size) for size in range(1, 600)])
    moved = permute(index, sizes, key_of(1, sizes))
    np.testing.assert_array_equal(moved[np.lexsort((moved, sizes))], index)


@settings(max_examples=30)
@given(st.integers(1, 200_000), words)
def test_the_permutation_is_a_bijection_for_any_size_and_key(size, seed):
    np.testing.assert_array_equal(np.sort(permute(np.arange(size), size, key_of(seed))), np.arange(size))


@given(st.integers(1000, 2**62), words)
def test_a_huge_permutation_stays_in_range_and_apart(size, seed):
    moved = permute(np.r_[0:500, size - 500 : size], size, key_of(seed))
    assert len(set(moved.tolist())) == 1000
    assert 0 <= moved.min() <= moved.max() < size


@pytest.mark.parametrize("size", [2, 3, 4, 5])
def test_all_orders_of_a_few_examples_are_about_as_likely(size):
    trials, orders = 24_000, list(itertools.permutations(range(size)))
    moved = permute(np.tile(np.arange(size), trials), size, key_of(np.repeat(np.arange(trials), size)))
    counts = Counter(map(tuple, moved.reshape(trials, size).tolist()))
    assert all(0.6 < counts[order] * len(orders) / trials < 1.4 for order in orders)


def mixing(indexes, batch=50, labels=20):
    """For rows sorted by label: the unevenness of labels in batches, and the likeness of neighbours. Both near 1."""
    label = indexes * labels // len(indexes)
    counts = (label.reshape(-1, batch, 1) == np.arange(labels)).sum(axis=1)
    return counts.var() / (batch / labels * (1 - 1 / labels)), (label[1:] == label[:-1]).mean() * labels


@pytest.mark.parametrize("size", [10_000, 31_450])
def test_a_full_shuffle_mixes_sorted_labels_as_well_as_numpy(size):
    ours = np.array([mixing(positions_of(order_of([size], 50, "full", seed=seed))) for seed in range(40)])
    theirs = np.array([mixing(np.random.default_rng(seed).permutation(size)) for seed in range(40)])
    error = np.sqrt((ours.var(axis=0) + theirs.var(axis=0)) / 40)
    assert (abs(ours.mean(axis=0) - theirs.mean(axis=0)) < 3.5 * error).all()
    assert (abs(np.log(ours.std(axis=0) / theirs.std(axis=0))) < 0.5).all()


def test_a_block_shuffle_mixes_sorted_labels_within_a_batch():
    found = [
        mixing(positions_of(order_of([100_000], 50, "blocks", block=100, seed=seed))) for seed in range(10)
    ]
    np.testing.assert_allclose(np.mean(found, axis=0), 1, atol=0.15)


def test_under_a_block_shuffle_a_rank_reads_long_runs_of_its_own():
    order = order_of([64_000], 8, "blocks", block=100)
    rows = np.sort(order.deal(np.arange(order.window()), 1, 2).indexes)
    assert len(rows) == 3200
    assert (np.diff(rows) > 1).sum() <= 32


@settings(max_examples=150)
@given(
    sizes=st.lists(st.integers(1, 900), min_size=1, max_size=4),
    batch=st.integers(1, 80),
    ranks=st.integers(1, 5),
    shuffle=st.sampled_from(SHUFFLES),
    options=st.fixed_dictionaries(
        {"keep": st.booleans(), "block": st.integers(1, 9), "seed": words, "epoch": words}
    ),
)
def test_each_example_comes_once_and_the_rest_is_counted(sizes, batch, ranks, shuffle, options):
    order = order_of(sizes, batch, shuffle, **options)
    shares = [order.deal(np.arange(len(order)), rank, ranks) for rank in range(ranks)]
    assert all(np.diff(share.bounds).all() for share in shares)
    own = np.concatenate([s.indexes[~np.repeat(s.repeats, np.diff(s.bounds))] for s in shares])
    assert len(set(own.tolist()) & set(range(sum(sizes)))) == len(own) == sum(sizes) - order.dropped()
    assert sum(len(share.indexes) for share in shares) - len(own) == order.repeated(ranks)


@each_shuffle
@pytest.mark.parametrize("extra", [{}, {"bucket_by": "domain"}, {"remainder": "drop"}])
def test_global_batches_are_the_same_for_any_world_size(plan, shuffle, extra):
    runs = [
        steps_of(plan, ranks, 1, batch_size=12 // ranks, shuffle=shuffle, **extra) for ranks in (1, 2, 3, 12)
    ]
    keys = [list(map(own_keys, steps)) for steps, _ in runs]
    assert keys[1:] == keys[:1] * 3
    for steps, batches in runs:
        assert sum(batch["_repeat"].sum() for step in steps for batch in step) == batches.repeated
        assert len(set(itertools.chain(*keys[0]))) == 101 - batches.dropped


@each_shuffle
def test_indexing_and_the_table_agree_with_iteration(plan, shuffle):
    steps, batches = steps_of(plan, 3, 2, batch_size=11, shuffle=shuffle, bucket_by="domain")
    assert (
        ids(batches[step] for step in range(-len(batches), len(batches))) == ids(step[0] for step in steps) * 2
    )
    expected = [
        (step, rank, key, repeat)
        for step in range(1, len(steps))
        for rank, batch in enumerate(steps[step])
        for key, repeat in zip(batch["id"].tolist(), batch["_repeat"].tolist(), strict=True)
    ]
    table = batches.table(1).select(["_step", "_rank", "id", "_repeat"])
    assert list(zip(*table.to_pydict().values(), strict=True)) == expected
    assert len(batches.table(3, 3)) == 0
    with pytest.raises(IndexError, match="no step 5"):
        batches[5]


@pytest.mark.parametrize("shuffle", ["blocks", "full"])
def test_seeds_and_epochs_never_stand_in_for_each_other(plan, shuffle):
    orders = [
        own_keys(steps_of(plan, 1, epoch, batch_size=101, shuffle=shuffle, seed=seed)[0][0])
        for seed in range(3)
        for epoch in range(3)
    ]
    assert len(set(map(tuple, orders))) == 9


@pytest.mark.parametrize("shuffle", ["blocks", "full"])
def test_other_examples_are_dropped_in_each_epoch(plan, shuffle):
    epochs = [steps_of(plan, 1, epoch, batch_size=32, shuffle=shuffle, remainder="drop") for epoch in range(4)]
    assert {batches.dropped for _, batches in epochs} == {5}
    assert len({key for steps, _ in epochs for step in steps for key in own_keys(step)}) == 101


def test_repeats_are_warned_of(plan):
    with pytest.warns(UserWarning, match="repeats 3 examples"):
        plan.batches(batch_size=25, world_size=4)


@each_shuffle
@pytest.mark.parametrize(
    ("value", "buckets"),
    [("T", 20), ("[1.5, NULL, 'nan'::DOUBLE][id % 3 + 1]", 3), ("id % 2 = 0", 2), ("domain", 3)],
)
def test_a_bucket_column_is_equal_within_a_step_on_all_ranks(snapshot, shuffle, value, buckets):
    plan = fc.plan(f"SELECT id, {value} AS b FROM c", tables={"c": snapshot})
    steps, _ = steps_of(plan, 2, batch_size=2, shuffle=shuffle, bucket_by="b")
    values = [{str(value) for batch in step for value in batch["b"]} for step in steps]
    assert {len(found) for found in values} == {1}
    assert len(set.union(*values)) == buckets
    assert sorted(itertools.chain(*map(own_keys, steps))) == list(range(101))


def test_buckets_by_an_axis_need_no_padding_though_it_is_not_selected(snapshot):
    for batch in snapshot.plan(columns=["frames"]).batches(batch_size=4, bucket_by="T", shuffle="full"):
        assert (batch["frames_shape"] == batch["frames"].shape[1:]).all()


@each_shuffle
@pytest.mark.parametrize("extra", [{}, {"batch_size": 4}, {"bucket_by": "domain"}])
@pytest.mark.parametrize("ranks", [1, 3])
def test_a_budget_holds_on_every_rank(plan, shuffle, extra, ranks):
    steps, _ = steps_of(plan, ranks, budget=("T", 45), shuffle=shuffle, **extra)
    assert sorted(itertools.chain(*map(own_keys, steps))) == list(range(101))
    for batch in itertools.chain(*steps):
        rows, longest, _ = batch["frames"].shape
        assert rows * longest <= 45
        assert rows <= extra.get("batch_size", 45)
        assert len(set(batch["domain"])) == 1 or "bucket_by" not in extra


def test_a_budget_pads_little_and_makes_new_batches_each_epoch():
    lengths = np.random.default_rng(0).integers(50, 751, 20_000)
    plan = fc.plan("SELECT T FROM t", tables={"t": {"T": lengths}})
    batches = plan.batches(budget=("T", 16_000), shuffle="full")
    first = list(batches)
    assert lengths.sum() / sum(len(batch["T"]) * batch["T"].max() for batch in first) > 0.9
    assert lengths.sum() / (16_000 * len(first)) > 0.9
    assert abs(np.corrcoef([batch["T"].max() for batch in first], range(len(first)))[0, 1]) < 0.1
    batches.set_epoch(1)
    again = {frozenset(b["_position"]) for b in first} & {frozenset(b["_position"]) for b in batches}
    assert len(again) < len(first) / 20


@each_shuffle
@pytest.mark.parametrize(
    "extra", [{"batch_size": 7}, {"batch_size": 7, "bucket_by": "domain"}, {"budget": ("T", 40)}]
)
def test_steps_stay_inside_their_stage(snapshot, shuffle, extra):
    plan = fc.stages({"late": snapshot.plan(where="id >= 60"), "early": snapshot.plan(where="id < 60")})
    stages = [frozenset(batch["_stage"]) for batch in plan.batches(shuffle=shuffle, **extra)]
    assert [stage for stage, _ in itertools.groupby(stages)] == [{"late"}, {"early"}]


def test_an_empty_plan_has_no_steps(snapshot):
    for shuffle, extra in itertools.product(SHUFFLES, [{}, {"bucket_by": "domain"}, {"budget": ("T", 40)}]):
        batches = snapshot.plan(where="id < 0").batches(batch_size=4, shuffle=shuffle, **extra)
        batches.load_state_dict(batches.state_dict())
        assert (len(batches), list(batches), batches.repeated, len(batches.table())) == (0, [], 0, 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": None}, "Batches need a size"),
        ({"batch_size": 0}, "batch_size is 0"),
        ({"batch_size": 2.0}, "batch_size is 2.0"),
        ({"batch_size": 2**62, "world_size": 4}, "too large"),
        ({"shuffle": True}, "shuffle cannot be True"),
        ({"seed": -1}, "seed is -1"),
        ({"rank": 2, "world_size": 2}, "Ranks count from 0"),
        ({"budget": 100}, "Give a column and a padded total"),
        ({"budget": ("T", 2**62)}, "too large"),
        ({"budget": ("T", 19)}, "cannot hold 5 examples: 'T' goes up to 20"),
        ({"budget": ("domain", 100)}, "column of whole numbers or floats"),
        ({"bucket_by": "domian"}, "Did you mean 'domain'"),
        ({"bucket_by": "frames"}, "no scalar column 'frames'"),
        ({"batch_size": 200, "remainder": "drop"}, "drops all 101 examples"),
        ({"transform": "flip"}, "Give a function"),
    ],
)
def test_bad_options_are_explained(plan, options, message):
    with pytest.raises(fc.PlanError, match=message):
        plan.batches(**{"batch_size": 4} | options)


def test_a_transforms_generator_depends_on_seed_epoch_and_position_alone(plan):
    def draws(ranks=1, epoch=0, **options):
        steps, _ = steps_of(plan, ranks, epoch, transform=lambda e, rng: {"draw": rng.random()}, **options)
        return dict(p for b in itertools.chain(*steps) for p in zip(b["_position"], b["draw"], strict=True))

    first = draws(batch_size=8)
    assert draws(3, batch_size=5, shuffle="full") == first
    assert (
        len({*first.values(), *draws(1, 1, batch_size=8).values(), *draws(batch_size=8, seed=1).values()})
        == 303
    )


def test_a_transform_that_changes_nothing_gives_the_usual_batch(snapshot):
    sql = "SELECT id, domain, id::SMALLINT AS small, (id / 3)::FLOAT AS third, id > 4 AS late FROM c"
    fetch = {"frames": fc.Fetch("c", "frames", pad=-1), "pooled": fc.Fetch("c", "pooled")}
    plan = fc.plan(sql, tables={"c": snapshot}, fetch=fetch)
    usual, mapped = (
        plan.batches(batch_size=9, transform=how)[1] for how in (None, lambda example, rng: example)
    )
    assert mapped.keys() == usual.keys()
    for name, value in usual.items():
        np.testing.assert_array_equal(mapped[name], value, strict=True)


def test_without_a_transform_no_example_becomes_a_python_object(plan, monkeypatch):
    monkeypatch.delattr(LocatedExamples, "examples")
    assert (
        sum(len(batch["id"]) for batch in plan.batches(budget=("T", 99), shuffle="full", checksums=True)) == 101
    )


def test_arrays_that_a_transform_makes_are_padded(plan):
    batch = plan.batches(batch_size=3, transform=lambda e, rng: {"x": e["frames"][:, 0] if e["id"] else None})[
        0
    ]
    assert batch["x_shape"].tolist() == [[0], [length(1)], [length(2)]]
    np.testing.assert_array_equal(batch["x"][1], np.pad(row(1)["frames"][:, 0], (0, length(2) - length(1))))


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda e, rng: None, "returned None"),
        (lambda e, rng: {"odd": 1} if e["id"] % 2 else {}, "'odd' for only some"),
        (lambda e, rng: {"x": e["frames" if e["id"] else "pooled"]}, "float16 with 1 axes and float32 with 2"),
    ],
)
def test_what_a_transform_returns_is_checked(plan, transform, message):
    with pytest.raises(fc.PlanError, match=message):
        plan.batches(batch_size=4, transform=transform)[0]


@pytest.mark.parametrize("pad", [-1, np.nan])
def test_a_pad_that_a_transforms_dtype_cannot_hold_is_refused_where_it_is_needed(snapshot, pad):
    fetch = {"x": fc.Fetch("c", "frames", pad=pad)}
    plan = fc.plan("SELECT id FROM c ORDER BY id", tables={"c": snapshot}, fetch=fetch)
    options = {"transform": lambda e, rng: {"x": np.ones(e["x"].shape, np.uint8)}}
    assert plan.batches(batch_size=1, **options)[0]["x"].all()
    with pytest.raises(fc.PlanError, match="'x' was made uint8, which cannot hold its pad"):
        plan.batches(batch_size=4, **options)[0]


def test_a_table_of_steps_does_not_show_a_plans_column_in_place_of_its_own():
    with pytest.raises(fc.PlanError, match="needs the name '_step'"):
        fc.plan("SELECT 77 AS _step").batches(batch_size=1).table()


# Stored positions count steps in these orders, so no later release may change them.
PINNED = [
    ({"batch_size": 3}, 2, [12, 13, 14, 15, 16, 17]),
    ({"batch_size": 3, "shuffle": "full"}, 2, [16, 70, 73, 38, 88, 100]),
    ({"batch_size": 3, "shuffle": "full"}, 16, [57, 27, 39, 21, 32]),
    ({"batch_size": 3, "bucket_by": "domain"}, 4, [19, 22, 25, 28, 31, 34]),
    ({"batch_size": 3, "bucket_by": "domain", "shuffle": "full"}, 4, [15, 12, 69, 84, 90, 36]),
    ({"budget": ("T", 40)}, 3, [4, 7, 24, 27, 44, 47]),
    ({"budget": ("T", 40), "shuffle": "full"}, 3, [37, 34, 77, 94]),
]


@pytest.mark.parametrize(("options", "step", "keys"), PINNED)
def test_orders_never_change(plan, options, step, keys):
    assert own_keys(steps_of(plan, 2, 1, seed=7, **options)[0][step]) == keys


def test_the_order_of_large_blocks_never_changes():
    order = order_of([10_000_019], 6, "blocks", block=block_rows(1536, 6), seed=7, epoch=1)
    assert [block_rows(1536, 6), block_rows(1536, 4096), block_rows(20 << 20, 8)] == [1365, 341, 1]
    dealt = order.deal(np.array([0, 1_000_000, len(order) - 1]), 1, 2)
    assert dealt.indexes.tolist() == [1081503, 7496962, 4163493, 9138255, 1562429, 7630775, 3975161, 3975162]


def test_a_transforms_generator_never_changes(plan):
    batches = plan.batches(
        batch_size=2, seed=7, transform=lambda e, rng: {"word": rng.bit_generator.random_raw() >> 1}
    )
    batches.set_epoch(1)
    assert batches[1]["word"].tolist() == [2301015927830752957, 7450938781635288428]


def test_smaller_blocks_bring_more_of_a_sorted_plan_into_a_stretch_of_steps():
    plan = fc.plan("SELECT range // 500 AS label FROM range(100000)")
    usual, small = (plan.batches(batch_size=32, shuffle="blocks", block_rows=rows) for rows in (None, 8))
    assert len(set(usual.table(0, 300)["label"].to_pylist())) < 160
    assert len(set(small.table(0, 300)["label"].to_pylist())) > 190
    assert sorted(small.table()["_position"].to_pylist()) == list(range(100_000))
    with pytest.raises(fc.PlanError, match=r"block_rows was \d+ and is 8"):
        small.load_state_dict(usual.state_dict())
    with pytest.raises(fc.PlanError, match="block_rows has no effect with shuffle='full'"):
        fc.batches(plan, batch_size=32, shuffle="full", block_rows=8)
