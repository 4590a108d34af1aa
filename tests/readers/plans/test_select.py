"""`Plan.select`."""

import itertools

import numpy as np
import pyarrow as pa
import pytest
from support import counting_reads, ids, row

import featcache as fc


@pytest.fixture(scope="module", params=["snapshot", "query", "mixture", "loaded"])
def plan(request, snapshot, tmp_path_factory):
    if request.param == "snapshot":
        return snapshot.plan(where="id % 5 > 0")
    query = fc.plan("SELECT id, frames FROM c ORDER BY T, id", tables={"c": snapshot})
    if request.param == "loaded":
        query.save(path := tmp_path_factory.mktemp("plan"))
        return fc.Plan.load(path)
    return query if request.param == "query" else fc.mix({"a": (query, 1), "b": (query, 3)}, rows=80)


def keys(plan):
    return [key for batch in ids(plan.batches(batch_size=50)) for key in batch]


def test_the_examples_are_those_at_the_positions_with_repeats(plan, tmp_path):
    positions = [7, 7, 8, 9, 0, 79, 7]
    picked, expected = plan.select(positions), [keys(plan)[at] for at in positions]
    picked.save(tmp_path)
    for found in picked, fc.Plan.load(tmp_path):
        assert [(example["id"], example["_position"]) for example in found] == list(
            zip(expected, range(7), strict=True)
        )
        for example in found:
            np.testing.assert_array_equal(example["frames"], row(example["id"])["frames"])
    assert keys(picked.select([5, 0])) == [expected[5], expected[0]]
    assert fc.query("SELECT id FROM p ORDER BY _position", tables={"p": picked})["id"].to_pylist() == expected
    (unused,) = picked.unused.values()
    assert set(unused["id"].to_pylist()) == set(range(101)) - set(expected)
    assert picked.stats("frames")["count"] == sum(len(row(key)["frames"]) for key in expected)
    for options in {"budget": ("T", 40), "shuffle": "full"}, {"batch_size": 2, "shuffle": "blocks"}:
        assert sorted(itertools.chain(*ids(picked.batches(**options)))) == sorted(expected)
    assert len(plan.select([])) == len(list(plan.select(range(0)))) == 0


def test_slices_of_slices(plan):
    assert keys(plan.select(range(10, 60)).select(range(5, 20))) == keys(plan)[15:30]
    assert keys(plan.select(range(60, 9, -2)).select(range(1, 3))) == [keys(plan)[58], keys(plan)[56]]


def test_every_spelling_of_the_positions_gives_one_fingerprint(snapshot):
    import torch

    plan, numbers = snapshot.plan(), [0, 1, 2]
    arrays = [
        np.array(numbers, "u1"),
        np.array(numbers, "u8"),
        pa.chunked_array([[0], [1, 2]]),
        torch.arange(3),
    ]
    sampler = torch.utils.data.SequentialSampler("abc")
    same = [numbers, tuple(numbers), range(3), list(torch.arange(3)), sampler, *arrays]
    assert len({plan.select(positions).fingerprint for positions in same}) == 1
    others = [[0, 1, 2], [0, 1], [0, 2, 1], [1, 2, 3], [0, 1, 2, 2], []]
    plans = [base.select(positions) for base in (plan, snapshot.plan(order_by="id")) for positions in others]
    assert len({plan.fingerprint for plan in plans}) == len(plans)
    # Saved positions hold this value.
    assert fc.plan("SELECT * FROM range(9)").select([4, 5, 1]).fingerprint == "af09b47841c6257286afe1d1e789ef0e"


def test_selecting_reads_nothing_and_keeps_no_reference_to_the_array(snapshot, monkeypatch):
    plan, positions = snapshot.plan(), np.array([3, 1])
    with counting_reads(monkeypatch) as seen:
        picked = plan.select(positions)
    positions[:] = 0
    assert not seen and keys(picked) == [keys(plan)[3], keys(plan)[1]]


@pytest.mark.parametrize(
    ("positions", "message"),
    [
        ([0, 101], "holds 101, but the plan has 101 examples"),
        ([-1], "holds -1"),
        (range(10**15), "holds 999999999999999"),
        (np.array([1 << 63], "u8"), "holds 9223372036854775808"),
        ([True, False], "flatnonzero"),
        ([1.0], "not float64"),
        ([[1], [2]], r"shape \[2, 1\]"),
        ([[1], 2], "one-dimensional"),
        (pa.array([1, None]), "whole numbers"),
        *((odd, "Give a list") for odd in (3, np.array(3), "id", {1, 2}, None, slice(2), itertools.cycle([1]))),
    ],
)
def test_what_is_not_positions_is_refused(snapshot, positions, message):
    with pytest.raises(fc.PlanError, match=message):
        snapshot.plan().select(positions)
