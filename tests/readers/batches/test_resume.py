"""Saving and restoring the position of `plan.batches`."""

import itertools
import json

import numpy as np
import pytest
from support import counting_reads, ids, write

import featcache as fc

pytestmark = pytest.mark.filterwarnings("ignore:Short steps")
KINDS = [
    {"batch_size": 12},
    {"batch_size": 12, "shuffle": "full", "seed": 5, "remainder": "drop"},
    {"batch_size": 12, "shuffle": "blocks"},
    {"batch_size": 12, "shuffle": "full", "bucket_by": "domain"},
    {"budget": ("T", 120), "shuffle": "blocks"},
]


@pytest.fixture(scope="module")
def plan(snapshot):
    return snapshot.plan(where="id % 7 != 3", order_by="id")


def state_after(batches, steps):
    list(itertools.islice(batches, steps))
    return json.loads(json.dumps(batches.state_dict()))


def resumed(plan, state, **options):
    batches = plan.batches(**options)
    batches.load_state_dict(state)
    return batches


def global_batches(ranks):
    steps = zip(*ranks, strict=True)
    return [[key for batch in step for key in batch["id"][~batch["_repeat"]].tolist()] for step in steps]


@pytest.mark.parametrize("options", KINDS)
def test_resume_at_any_step_continues_the_same_batches(plan, options):
    batches = plan.batches(**options)
    batches.set_epoch(2)
    whole = ids(batches)
    for stop in [*range(len(whole) + 1), None]:
        batches.set_epoch(2)
        again = resumed(plan, state_after(batches, stop), **options)
        assert ids(again) == (whole[stop:] if stop is not None else [])
    assert ids(again) == whole


@pytest.mark.parametrize("options", KINDS[:4])
def test_a_position_saved_on_two_ranks_gives_the_same_global_batches_on_three(plan, options):
    two = [plan.batches(**options | {"batch_size": 6}, rank=rank, world_size=2) for rank in range(2)]
    whole, (state, other) = global_batches(two), [state_after(batches, 3) for batches in two]
    assert state == other
    three = [resumed(plan, state, **options | {"batch_size": 4}, rank=rank, world_size=3) for rank in range(3)]
    assert global_batches(three) == whole[3:]


def test_a_budgets_steps_survive_changes_of_world_size_where_they_fit(plan):
    def ranks(size, total):
        return [plan.batches(budget=("T", total), shuffle="full", rank=r, world_size=size) for r in range(size)]

    whole, state = global_batches(ranks(2, 20)), state_after(ranks(2, 20)[0], 2)
    with pytest.raises(fc.PlanError, match="need a budget of 40, not 39"):
        ranks(1, 39)[0].load_state_dict(state)
    for size, total in [(1, 40), (3, 20), (2, 20)]:
        now = ranks(size, total)
        for batches in now:
            batches.load_state_dict(state)
        state = now[0].state_dict()
        assert global_batches(now) == whole[2:]
        batches = list(itertools.chain(*now))
        assert max(batch["frames"][..., 0].size for batch in batches) <= total
        assert sum(batch["_repeat"].sum() for batch in batches) == now[0].repeated


def test_set_epoch_keeps_a_restored_position_only_in_its_own_epoch(plan):
    state = plan.batches(batch_size=12).state_dict() | {"epoch": 2, "step": 5}
    batches = resumed(plan, state, batch_size=12)
    iter(batches)
    batches.set_epoch(2)
    assert (batches.state_dict(), len(list(batches))) == (state, len(batches) - 5)
    batches.load_state_dict(state)
    batches.set_epoch(3)
    assert len(list(batches)) == len(batches)
    batches.load_state_dict(state)
    with pytest.warns(UserWarning, match="discards the position just restored, which is in epoch 2"):
        batches.set_epoch(0)


def test_a_loop_left_running_does_not_move_a_position_set_since(plan):
    batches = plan.batches(batch_size=12)
    next(running := iter(batches))
    batches.set_epoch(1)
    list(running)
    assert [batches.state_dict()[name] for name in ("epoch", "step", "ended")] == [1, 0, False]


@pytest.mark.parametrize("options", KINDS)
def test_a_plan_that_has_gained_a_stage_continues_a_position(snapshot, options):
    first, second = snapshot.plan(where="id < 50"), snapshot.plan(where="id >= 50")
    short, long = fc.stages({"a": first}), fc.stages({"a": first, "b": second})
    for steps in (2, None):
        batches = short.batches(**options)
        before = ids(itertools.islice(batches, steps))
        after = resumed(long, batches.state_dict(), **options)
        assert not after.state_dict()["ended"]
        assert before + ids(after) == ids(long.batches(**options))


def of_lengths(expression, rows):
    return fc.plan(f"SELECT {expression} AS n FROM range({rows}) t(i)")


def positions(batches):
    return [batch["_position"].tolist() for batch in batches]


@pytest.mark.parametrize("shuffle", ["none", "blocks", "full"])
@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize(
    ("first", "rows", "second"),
    [("1 + i % 7", 400, "1 + i % 29"), ("0.1 * (1 + i % 9)::DOUBLE", 400, "i % 30 / 1")],
)
def test_a_gained_stage_changes_no_earlier_batch_under_a_budget(first, rows, second, flat, shuffle):
    stages = {"a": of_lengths(first, rows), "b": of_lengths(second, 300)}
    for remainder in ("keep", "drop"):
        options = {"budget": ("n", 30), "flat": flat, "shuffle": shuffle, "remainder": remainder}
        long = positions(fc.stages(stages).batches(**options))
        short = positions(fc.stages({"a": stages["a"]}).batches(**options))
        assert short == [batch for batch in long if batch[0] < rows]


def test_a_short_flat_batch_is_dropped_even_if_it_holds_the_whole_plan():
    with pytest.raises(fc.PlanError, match="drops all 3"):
        of_lengths("1", 3).batches(budget=("n", 30), flat=True, remainder="drop")


def test_a_gained_stage_that_turns_lengths_into_floats_is_refused():
    first, options = of_lengths("1 + i % 9", 200), {"budget": ("n", 30), "flat": True, "shuffle": "full"}
    long = fc.stages({"a": first, "b": of_lengths("i % 9 / 2", 50)})
    with pytest.raises(fc.PlanError, match="turn 'n' from whole numbers into floats"):
        resumed(long, state_after(fc.stages({"a": first}).batches(**options), 3), **options)


def of_lists(snapshot, rows, other):
    sql = f"SELECT if(i % 3 = 0, [i * 7 % 50], {other}) AS k FROM range({rows}) t(i)"
    return fc.plan(sql, tables={"c": snapshot}, fetch={"x": fc.Fetch("c", "pooled", on="k")})


@pytest.mark.parametrize("other", ["[]", "NULL"])
def test_empty_lists_take_the_same_places_in_blocks_after_a_plan_is_saved(cache, tmp_path, other):
    write(cache, range(50))
    plan = of_lists(cache.merge(), 70_001, other)
    plan.save(tmp_path / "plan")
    made, loaded = (
        each.batches(batch_size=1000, shuffle="blocks").table()["_position"]
        for each in (plan, fc.Plan.load(tmp_path / "plan"))
    )
    assert made == loaded


@pytest.mark.parametrize(("rows", "steps"), [(40, 5), (41, 5), (41, 11), (41, 0)])
def test_blocks_that_end_in_an_empty_list_continue_into_a_stage_exactly_or_not_at_all(snapshot, rows, steps):
    first, options = of_lists(snapshot, rows, "[]"), {"batch_size": 4, "shuffle": "blocks"}
    long = fc.stages({"a": first, "b": of_lists(snapshot, 9, "[49]").select(range(1, 9))})
    batches = fc.stages({"a": first}).batches(**options)
    before = positions(itertools.islice(batches, steps))
    if (rows, steps) == (41, 5):
        with pytest.raises(fc.PlanError, match="fetches an empty list"):
            resumed(long, batches.state_dict(), **options)
    else:
        after = positions(resumed(long, batches.state_dict(), **options))
        assert sorted(itertools.chain(*before, *after)) == list(range(len(long)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"batch_size": 6}, "global_batch was 12 and is 6"),
        ({"world_size": 2}, "global_batch was 12 and is 24"),
        ({"seed": 1, "shuffle": "full"}, "seed was 0 and is 1; shuffle was 'blocks' and is 'full'"),
        ({"remainder": "drop"}, "remainder was 'keep' and is 'drop'"),
        ({"bucket_by": "domain"}, r"bucket_by was \[\] and is \['domain'\]"),
        ({"budget": ("T", 100)}, r"budget was None and is \('T', 100\)"),
    ],
)
def test_other_options_are_refused_with_the_difference(plan, change, message):
    with pytest.raises(fc.PlanError, match=message):
        resumed(plan, plan.batches(**KINDS[2]).state_dict(), **KINDS[2] | change)


def test_other_data_is_refused_and_the_position_stays(cache):
    write(cache, range(9))
    state = state_after(cache.merge().plan().batches(batch_size=2), 1)
    cache.delete([4])
    cache.expect([{"id": key} for key in range(9)])
    write(cache, [4], salt=1)
    batches = cache.merge().plan().batches(batch_size=2)
    with pytest.raises(
        fc.PlanError, match=f"the plan is another: its fingerprint was '{state['plan']}' with 9"
    ):
        batches.load_state_dict(state)
    assert batches.state_dict()["step"] == 0


def test_a_new_storage_order_is_refused_only_by_the_block_shuffle(cache):
    write(cache, range(30))
    before = cache.merge().plan(order_by="id")
    cache.compact(order_by="T")
    after = fc.open(cache.path).plan(order_by="id")
    full = before.batches(**KINDS[1])
    assert ids(resumed(after, state_after(full, 1), **KINDS[1])) == ids(full)[1:]
    with pytest.raises(fc.PlanError, match="stored in another order"):
        resumed(after, before.batches(**KINDS[2]).state_dict(), **KINDS[2])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 2}, "later release"),
        ({"format": "1"}, "not a position"),
        ({"step": 1000}, "past the end"),
        ({"step": -1}, "saved step is -1"),
        ({"epoch": None}, "saved epoch is None"),
        ({"budget": 7}, "not a position"),
        ({"budget": ["T", 120]}, "not a position"),
        ({"budget": ["T", 120, 0]}, "saved budget is 0"),
        ({"budget": ["T", 2**62, 4]}, "too large"),
        ({"blocks": None}, "not a position"),
        ({"blocks": [0]}, "saved block is 0"),
        ({"worker": [0, 2]}, "one worker of a StatefulDataLoader"),
    ],
)
def test_a_changed_state_is_explained(plan, change, message):
    with pytest.raises(fc.PlanError, match=message):
        resumed(plan, plan.batches(**KINDS[4]).state_dict() | change, **KINDS[4])


@pytest.mark.parametrize("state", [None, {}, [1], {"loader": {"step": 1}}])
def test_something_else_is_not_taken_for_a_state(plan, state):
    with pytest.raises(fc.PlanError, match="not a position"):
        resumed(plan, state, batch_size=2)


def test_a_state_may_come_back_with_tuples_and_numpy_integers(plan):
    state = state_after(plan.batches(**KINDS[4]), 2)
    kinds = {list: tuple, int: np.int64}
    changed = {name: kinds.get(type(value), lambda same: same)(value) for name, value in state.items()}
    assert json.dumps(resumed(plan, changed, **KINDS[4]).state_dict()) == json.dumps(state)


@pytest.mark.parametrize("shuffle", ["none", "blocks", "full"])
def test_restoring_late_reads_no_more_than_restoring_early(tmp_path, monkeypatch, shuffle):
    cache = fc.Cache(tmp_path / "cache", key="id", columns={"id": int, "x": fc.Tensor("float32", [64])})
    with cache.writer() as writer:
        writer.add_batch({"id": np.arange(1600), "x": np.zeros((1600, 64), np.float32)})
    cache.merge()

    def bytes_read(step):
        with counting_reads(monkeypatch) as seen:
            batches = fc.open(cache.path).plan().batches(batch_size=16, shuffle=shuffle)
            batches.load_state_dict(batches.state_dict() | {"step": step})
            seen.clear()
            next(iter(batches))
            return sum(seen.values())

    assert 16 * 256 <= bytes_read(99) == bytes_read(1) < 1600 * 256 / 10


def test_a_state_of_the_first_release_keeps_working(plan):
    state = {
        "format": 1,
        "epoch": 1,
        "step": 9,
        "ended": False,
        "plan": "5fcdcc652446e54f1f838eb14a50ada0",
        "examples": 87,
        "global_batch": None,
        "seed": 7,
        "shuffle": "full",
        "remainder": "keep",
        "bucket_by": ["domain"],
        "budget": ["T", 60, 2],
        "blocks": None,
    }
    options = {"budget": ("T", 60), "shuffle": "full", "seed": 7, "bucket_by": "domain", "world_size": 2}
    batches = resumed(plan, state, **options)
    assert batches.state_dict() == state
    assert ids(batches) == [[47, 44, 50, 41, 98], [11, 8, 74], [54, 57, 39]]
