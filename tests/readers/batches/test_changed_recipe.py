"""Restoring a position after the plan or the batch size has changed."""

import itertools
import json

import pytest
from support import ids, write

import featcache as fc
from featcache.readers.batches import begun
from featcache.readers.plans.selection import Selection

pytestmark = pytest.mark.filterwarnings("ignore:Short steps")
KINDS = [
    {"batch_size": 6},
    {"batch_size": 6, "shuffle": "full", "remainder": "drop"},
    {"batch_size": 6, "shuffle": "blocks"},
    {"batch_size": 6, "shuffle": "full", "bucket_by": "domain"},
    {"budget": ("T", 90), "shuffle": "full"},
    {"budget": ("T", 90), "shuffle": "full", "flat": True},
]


def stages(snapshot, *ranges):
    plans = [snapshot.plan(where=f"id BETWEEN {first} AND {last}", order_by="id") for first, last in ranges]
    return fc.stages({f"s{number}": plan for number, plan in enumerate(plans)})


def stopped(batches, steps):
    """The keys of some steps, and the position after them."""
    return ids(itertools.islice(batches, steps)), json.loads(json.dumps(batches.state_dict()))


def flat(steps):
    return list(itertools.chain(*steps))


def corrected(cache, key):
    keys = cache.merge().keys()
    cache.delete([key])
    cache.expect([{"id": one} for one in keys])
    write(cache, [key], salt=1)
    return cache.merge()


@pytest.mark.parametrize("options", KINDS)
def test_stages_that_have_not_begun_may_change_and_those_that_have_may_not(snapshot, options):
    old = stages(snapshot, (0, 19), (20, 49), (50, 70))
    first, second = (
        len(stages(snapshot, *kept).batches(**options)) for kept in ([(0, 19)], [(0, 19), (20, 49)])
    )
    for new, last_step in (
        (stages(snapshot, (0, 19), (20, 49), (60, 99), (0, 9)), second),
        (stages(snapshot, (0, 19), (20, 49)), second),
        (stages(snapshot, (0, 19), (21, 50), (50, 70)), first),
    ):
        for step in 1, last_step:
            before, state = stopped(old.batches(**options), step)
            batches = new.batches(**options)
            assert batches.load_state_dict(state) == []
            assert before + ids(batches) == ids(new.batches(**options))
        for strict in True, False:
            with pytest.raises(fc.PlanError, match="the plan is another.*Use the plan"):
                batches.load_state_dict(stopped(old.batches(**options), last_step + 1)[1], strict=strict)


def test_blocks_go_on_when_a_later_stage_reads_another_cache(snapshot, cache):
    write(cache, range(200, 220))
    first, options = snapshot.plan(where="id < 50"), KINDS[2]
    before, state = stopped(fc.stages({"a": first, "b": cache.merge().plan()}).batches(**options), 3)
    new = fc.stages({"a": first, "b": corrected(cache, 203).plan()}).batches(**options)
    new.load_state_dict(state)
    assert before + ids(new) == ids(new)


PLANS = {
    "sorted": lambda snapshot: snapshot.plan(order_by="id"),
    "scalars": lambda snapshot: fc.stages({"a": snapshot.plan(order_by="id", columns=["id", "domain"])}),
    "mixed": lambda snapshot: fc.mix({"a": (snapshot.plan(order_by="id"), 1)}, rows=40),
    "steps": lambda snapshot: snapshot.plan(order_by="id", columns=["id", "frames"]).unnest("frames"),
}


@pytest.mark.parametrize("plan_of", PLANS.values(), ids=PLANS)
def test_corrected_values_are_accepted_only_when_asked_and_other_keys_never(cache, plan_of, caplog):
    write(cache, range(30))
    old = plan_of(cache.merge()).batches(**KINDS[1])
    state = stopped(old, 2)[1]
    new = plan_of(corrected(cache, 7)).batches(**KINDS[1])
    with pytest.raises(fc.PlanError, match=r"same keys.*load_state_dict\(state, strict=False\)"):
        new.load_state_dict(state)
    (accepted,) = new.load_state_dict(state, strict=False)
    assert "same keys in the same order" in accepted and accepted in caplog.text
    assert ids(new) == ids(old)[2:]

    cache.delete([29])
    cache.expect([{"id": 30}])
    write(cache, [30])
    with pytest.raises(fc.PlanError, match="the plan is another.*Use the plan"):
        plan_of(cache.merge()).batches(**KINDS[1]).load_state_dict(state, strict=False)


def test_a_correction_that_moves_examples_to_other_batches_is_refused(cache):
    write(cache, range(30))
    snapshot = cache.merge()
    state = stopped(snapshot.plan(order_by="id").batches(**KINDS[2]), 2)[1]
    with pytest.raises(fc.PlanError, match="stored in another order"):
        corrected(cache, 7).plan(order_by="id").batches(**KINDS[2]).load_state_dict(state, strict=False)
    old, new = (
        fc.plan(f"SELECT id, {group} AS g FROM c ORDER BY id", tables={"c": snapshot}).batches(
            batch_size=4, bucket_by="g"
        )
        for group in ("id % 2", "if(id = 20, 1, id % 2)")
    )
    with pytest.raises(fc.PlanError, match="other buckets"):
        new.load_state_dict(stopped(old, 2)[1], strict=False)


def test_the_keys_of_a_long_stage_are_read_in_a_few_runs_from_end_to_end(snapshot, monkeypatch):
    monkeypatch.setattr(begun, "RUN_ROWS", 4)
    monkeypatch.setattr(begun, "MOST_RUNS", 3)
    plan = snapshot.plan(order_by="id")
    state = stopped(plan.select(range(40)).batches(batch_size=4), 2)[1]
    for changed in 0, 19, 39:
        other = plan.select([99 if at == changed else at for at in range(40)]).batches(batch_size=4)
        with pytest.raises(fc.PlanError, match="Use the plan"):
            other.load_state_dict(state, strict=False)


@pytest.mark.parametrize("shuffle", ["none", "full"])
@pytest.mark.parametrize("bucket_by", [None, "domain"])
def test_other_batch_sizes_give_exactly_the_examples_that_the_epoch_has_not_had(snapshot, shuffle, bucket_by):
    plan, options = stages(snapshot, (0, 19), (20, 60)), {"shuffle": shuffle, "bucket_by": bucket_by}
    whole = plan.batches(batch_size=7, **options)
    whole.set_epoch(1)
    for step in range(len(whole) + 1):
        whole.set_epoch(1)
        first, state = stopped(whole, step)
        second = plan.batches(batch_size=3, **options)
        with pytest.raises(fc.PlanError, match="global_batch was 7 and is 3.*strict=False"):
            second.load_state_dict(state)
        assert second.load_state_dict(state, strict=False) == ["global_batch was 7 and is 3"]
        then, state = stopped(second, 2)
        again = plan.batches(batch_size=3, **options)
        again.load_state_dict(state)
        ranks = [plan.batches(batch_size=4, rank=rank, world_size=2, **options) for rank in range(2)]
        for batches in ranks:
            batches.load_state_dict(state, strict=False)
        rest = [key for one in zip(*ranks, strict=True) for b in one for key in b["id"][~b["_repeat"]].tolist()]
        assert sorted(flat(first + then) + rest) == list(range(61))
        if bucket_by is None:
            assert flat(first + then) + rest == flat(ids(whole))
        assert sorted(flat(ids(again))) == sorted(rest)
        assert len(flat(ids(again))) == 61


def test_a_smaller_batch_does_not_go_back_for_what_a_finished_stage_dropped(snapshot):
    plan = stages(snapshot, (0, 19), (20, 39))
    batches = plan.batches(batch_size=2, remainder="drop")
    batches.load_state_dict(stopped(plan.batches(batch_size=8, remainder="drop"), 3)[1], strict=False)
    assert (len(batches), batches.table()["id"].to_pylist()) == (9, list(range(28, 40)))
    with pytest.raises(IndexError, match="another global batch"):
        batches[2]
    assert flat(ids(batches)) == list(range(28, 40))


def test_blocks_take_another_batch_size_only_between_epochs(snapshot):
    old, new = (snapshot.plan().batches(batch_size=size, shuffle="blocks") for size in (8, 5))
    with pytest.raises(fc.PlanError, match="global_batch was 8 and is 5. Use the plan"):
        new.load_state_dict(stopped(old, 2)[1], strict=False)
    new.load_state_dict(stopped(old, None)[1], strict=False)
    assert (new.state_dict()["ended"], ids(new)) == (True, [])


def test_a_position_over_the_storage_order_goes_on_in_a_plan_that_has_the_datasets_order(snapshot):
    stored, plan = snapshot.plan(), snapshot.plan(order_by="id")
    assert isinstance(plan._examples.table, Selection)
    plan._examples.table.order = "dataset"
    old, new = stored.batches(**KINDS[1]), plan.batches(**KINDS[1])
    new.load_state_dict(stopped(old, 3)[1])
    assert ids(new) == ids(old)[3:]
    old.set_epoch(1), new.set_epoch(1)
    assert ids(new) == ids(old)


def test_an_old_position_over_stages_of_a_reordered_dataset_names_the_way_on(tmp_path):
    """Release 0.2.0 gave a cached dataset's rows in storage order, and kept no record of the stages."""
    items = [{"name": f"n{n}", "y": n} for n in range(12)]
    fc.cached(items, None, tmp_path / "c", key="name")
    reordered = fc.cached(items[::-1], None, tmp_path / "c", key="name")

    def batches_of(snapshot):
        return fc.stages({"a": snapshot.plan(), "b": snapshot.plan(where="y < 6")}).batches(batch_size=3)

    old = batches_of(fc.open(tmp_path / "c"))
    state = old.state_dict() | {"step": 2}
    assert "begun" not in state
    with pytest.raises(fc.PlanError, match=r"make the plan from fc.open\(path\)"):
        batches_of(reordered).load_state_dict(state)
    resumed = batches_of(fc.open(tmp_path / "c"))
    resumed.load_state_dict(state)
    assert [batch["name"] for batch in resumed] == [batch["name"] for batch in old][2:]
