"""`fc.mix` and `fc.stages`."""

from collections import Counter

import numpy as np
import pytest
from support import ids, row

import featcache as fc
from featcache.readers.plans import mixing


@pytest.fixture(scope="module")
def three(snapshot):
    return snapshot.plan(where="id < 3")


def drawn(plan, source=None):
    return [example["id"] for example in plan if source in (None, example["_source"])]


def test_counts_are_exact_and_a_small_source_repeats_in_new_orders(three):
    plan = fc.mix({"a": (three, 0.999), "b": (three, 0.001), "c": (three, 0)}, rows=3000)
    (batch,) = plan.batches(batch_size=3000)
    assert Counter(batch["_source"]) == {"a": 2997, "b": 3}
    laps = batch["id"][np.array(batch["_source"]) == "a"].reshape(-1, 3)
    assert (np.sort(laps) == [0, 1, 2]).all() and len(np.unique(laps, axis=0)) == 6


def test_a_source_listed_twice_has_independent_orders(snapshot):
    plan = fc.mix({"a": (snapshot.plan(), 1), "b": (snapshot.plan(), 1)}, rows=202)
    a, b = drawn(plan, "a"), drawn(plan, "b")
    assert a != b and sorted(a) == sorted(b) == list(range(101))
    assert list(plan.unused) == ["cache"]


def test_every_prefix_has_the_shares_however_the_work_is_cut(three, monkeypatch):
    weights = {"a": 0.7, "b": 0.2, "c": 0.1}

    def examples():
        plan = fc.mix({name: (three, weight) for name, weight in weights.items()}, rows=200, seed=5)
        return [(example["_source"], example["id"]) for example in plan]

    whole = examples()
    monkeypatch.setattr(mixing, "CHUNK_ROWS", 7)
    assert examples() == whole
    for name, weight in weights.items():
        so_far = np.cumsum([source == name for source, _ in whole])
        assert np.abs(so_far - weight * np.arange(1, 201)).max() <= 1


def test_a_later_mixture_goes_on_where_a_saved_one_left_off(snapshot, three, tmp_path):
    big = snapshot.plan()
    fc.stages({"S1": fc.mix({"big": (big, 3), "small": (three, 1)}, rows=80, seed=1)}).save(tmp_path)
    first = fc.Plan.load(tmp_path)
    second = fc.mix({"small": (three, 1)}, rows=5, after=first)
    third = fc.mix({"big": (big, 1)}, rows=90, after=second)
    assert drawn(first, "big") + drawn(third) == drawn(fc.mix({"big": (big, 1)}, rows=150, seed=1))
    with pytest.raises(fc.PlanError, match="'big' is another plan"):
        fc.mix({"big": (three, 1)}, rows=1, after=first)


def test_appending_a_stage_leaves_the_earlier_steps_and_positions(snapshot, three):
    plans = {"S1": snapshot.plan(where="id >= 90"), "none": snapshot.plan(where="false"), "S2": three}
    longer = fc.stages(plans | {"S3": fc.mix({"a": (three, 1)}, rows=9)})
    before, after = (plan.batches(batch_size=4, shuffle="full") for plan in (fc.stages(plans), longer))
    assert ids(after)[: len(before)] == ids(before)
    assert [set(batch["_stage"]) for batch in after] == [{"S1"}] * 3 + [{"S2"}] + [{"S3"}] * 3
    after.load_state_dict(before.state_dict())
    assert [batch["_source"][0] for batch in after] == ["a"] * 3


def test_a_column_of_nulls_takes_the_type_or_the_fetch_of_the_other_plans(snapshot):
    full = (
        "SELECT id, domain, domain::BLOB AS raw, {t: T} AS about, frames, [pooled] AS some FROM c WHERE id = 1"
    )
    bare = 'SELECT 2::INT AS id, NULL AS domain, NULL AS raw, NULL AS about, NULL AS frames, NULL AS "some"'
    plans = {
        "bare": fc.plan(bare),
        "full": fc.plan(full.replace("AS some", 'AS "some"'), tables={"c": snapshot}),
    }
    (batch,) = fc.mix({name: (plan, 1) for name, plan in plans.items()}, rows=2).batches(batch_size=2)
    assert (batch["domain"], batch["raw"], batch["about"]) == (
        [None, "talk"],
        [None, b"talk"],
        [None, {"t": 8}],
    )
    assert (batch["frames_shape"].tolist(), batch["some_shape"].tolist()) == (
        [[0, 0], [8, 3]],
        [[0, 0], [1, 4]],
    )
    np.testing.assert_array_equal(batch["frames"][1], row(1)["frames"])


def test_strides_that_differ_give_shapes(snapshot):
    fetches = {name: {"x": fc.Fetch("c", "pooled", stride=n)} for name, n in (("a", 1), ("b", 2))}
    plans = {n: (fc.plan("SELECT 1 AS id", tables={"c": snapshot}, fetch=f), 1) for n, f in fetches.items()}
    assert fc.mix(plans, rows=2).batches(batch_size=2)[0]["x_shape"].tolist() == [[4], [2]]


@pytest.mark.parametrize(
    ("a", "b", "message"),
    [
        ("id", "T", "differ in 'T', 'id'"),
        ("id", "domain AS id", "'id' in several types: 'int64', 'string'"),
        ("id + (1::BIGINT << 60) AS x", "0.5 AS x", "'x' of the plan 'a' does not fit double"),
        ("frames AS x", "pooled AS x", "several dtypes.*dtype="),
        ("frames AS x", "[frames] AS x", "several forms"),
        ("frames AS x", "id AS x", "a tensor in the plan 'a' and a scalar in 'b'"),
    ],
)
def test_plans_that_do_not_fit_together_are_refused(snapshot, a, b, message):
    plans = {n: fc.plan(f"SELECT {sql} FROM c", tables={"c": snapshot}) for n, sql in (("a", a), ("b", b))}
    with pytest.raises(fc.PlanError, match=message):
        fc.stages(plans)


def test_bad_weights_and_empty_sources_are_refused(snapshot, three):
    for weight in -1, float("nan"), float("inf"), "1", 0:
        with pytest.raises(fc.PlanError, match="weight"):
            fc.mix({"a": (three, weight)}, rows=1)
    with pytest.raises(fc.PlanError, match="no examples to draw"):
        fc.mix({"a": (snapshot.plan(where="false"), 1)}, rows=1)
    assert list(fc.mix({"a": (three, 1)}, rows=0)) == []
