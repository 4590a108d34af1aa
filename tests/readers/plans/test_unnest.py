"""`Plan.unnest`."""

import itertools
import json
import pickle
import tracemalloc

import numpy as np
import pyarrow.parquet as pq
import pytest
from support import length, row

import featcache as fc

SIZES = [3, 0, 1, 1, 1, 1, 1, 40, None, 2, 0]


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    """Step s of clip c holds 100 * c + s everywhere. Clip 2 has no labels."""
    columns = {
        "id": int,
        "x": fc.Tensor("int32", ["T", 2], nullable=True),
        "label": fc.Tensor("int32", ["T"], nullable=True),
        "words": fc.Tensor("int32", ["N"]),
    }
    cache = fc.Cache(tmp_path_factory.mktemp("clips") / "clips", key="id", columns=columns)
    with cache.writer() as writer:
        for key, size in enumerate(SIZES):
            steps = None if size is None else 100 * key + np.arange(size, dtype=np.int32)
            x, label = None if size is None else np.stack([steps, steps], 1), None if key == 2 else steps
            writer.add({"id": key, "x": x, "label": label, "words": np.arange(size or 0, dtype=np.int32)})
    return cache.merge()


ALL = [100 * key + step for key, size in enumerate(SIZES) for step in range(size or 0)]


def values(plan, name="x", **options):
    return [int(x) for batch in plan.batches(batch_size=16, **options) for x in batch[name][:, 0]]


def test_each_step_is_an_example_with_the_columns_of_its_row(snapshot):
    steps = snapshot.plan(where="id < 30", order_by="id").unnest("frames")
    expected = [(key, step) for key in range(30) for step in range(length(key))]
    assert [(example["id"], example["_index"]) for example in steps] == expected
    batch = steps.batches(batch_size=64, shuffle="full")[1]
    assert set(batch) == {"id", "domain", "pooled", "frames", "_index", "_position", "_repeat"}
    for at, (key, step) in enumerate(zip(batch["id"], batch["_index"], strict=True)):
        assert expected[batch["_position"][at]] == (key, step)
        np.testing.assert_array_equal(batch["frames"][at], row(key)["frames"][step])
        np.testing.assert_array_equal(batch["pooled"][at], row(key)["pooled"])
    assert len(set(batch["id"])) > 15
    assert [float(e["pooled"]) for e in snapshot.plan(where="id = 7").unnest("pooled")] == [7, 0, 0, 1]


@pytest.mark.parametrize("shuffle", ["none", "blocks", "full"])
def test_an_epoch_has_each_step_once_and_resumes_on_other_ranks(clips, shuffle):
    steps = clips.plan(columns=["x"]).unnest("x")
    whole = values(steps, shuffle=shuffle)
    assert sorted(whole) == ALL and (whole == ALL) == (shuffle == "none")
    first = steps.batches(batch_size=16, shuffle=shuffle)
    next(iter(first))
    ranks = [steps.batches(batch_size=8, shuffle=shuffle, rank=rank, world_size=2) for rank in range(2)]
    for batches in ranks:
        batches.load_state_dict(first.state_dict())
    rest = [batch["x"][:, 0].tolist() for step in zip(*ranks, strict=True) for batch in step]
    assert list(itertools.chain(*rest)) == whole[16:]


def test_tensors_that_share_the_axis_go_along_and_others_when_named(clips):
    for example in clips.plan().unnest("x"):
        key, step = example["id"], example["_index"]
        assert example["label"] == (None if key == 2 else 100 * key + step)
        assert example["words"].shape == (SIZES[key],)
    assert [(e["words"], e["words"].shape) for e in clips.plan().unnest(["x", "words"])] == [
        (n % 100, ()) for n in ALL
    ]
    other_rows = fc.plan(
        "SELECT x, lag(x) OVER (ORDER BY id) AS before FROM c WHERE id IN (3, 4)", tables={"c": clips}
    )
    assert other_rows.unnest("x")[1]["before"].tolist() == [[300, 300]]


def spanned(clips, stride, start=1):
    fetch = {"x": fc.Fetch("c", "x", span=(start, "T"), stride=stride)}
    return fc.plan("SELECT id, T FROM c WHERE T > 2", tables={"c": clips}, fetch=fetch)


def test_spans_and_strides_are_kept_through_stages_and_saving(clips, tmp_path):
    whole = fc.plan("SELECT id, T, x FROM c WHERE id = 9", tables={"c": clips})
    parts = {
        "a": spanned(clips, 1, 2).select([0]),
        "none": whole.select([]),
        "b": spanned(clips, 16),
        "c": whole,
    }
    plans = [fc.stages(parts).unnest("x"), fc.stages({name: part.unnest("x") for name, part in parts.items()})]
    for at, plan in enumerate(plans):
        plan.save(tmp_path / str(at))
        for found in plan, fc.Plan.load(tmp_path / str(at)), pickle.loads(pickle.dumps(plan)):
            batches = [(batch["_stage"][0], batch["x"][:, 0].tolist()) for batch in found.batches(batch_size=9)]
            assert batches == [("a", [2]), ("b", [1, 701, 717, 733]), ("c", [900, 901])]
            assert ([e["_index"] for e in found], found.fingerprint) == (
                [0, 0, 0, 1, 2, 0, 1],
                plan.fingerprint,
            )
        assert pq.read_table(tmp_path / str(at) / "examples")["_steps"].to_pylist() == [1, 1, 3, 2]
        assert json.loads((tmp_path / str(at) / "plan.json").read_text())["features"] == ["unnest"]


def test_it_composes_with_select_mix_sql_and_stats(clips, tmp_path):
    plan = clips.plan(columns=["id", "x"])
    steps = plan.unnest("x")
    assert values(plan.select([9, 0, 9]).unnest("x")) == [900, 901, 0, 1, 2, 900, 901]
    picked = steps.select([49, 0, 1, 10])
    assert values(picked) == [901, 0, 1, 702]
    assert steps.unused["clips"]["id"].to_pylist() == [1, 8, 10]
    assert picked.unused["clips"]["id"].to_pylist() == [1, 2, 3, 4, 5, 6, 8, 10]
    mixture = fc.mix({"all": (steps, 50), "few": (picked, 4)}, rows=54)
    fc.stages({"mixture": mixture, "steps": steps}).save(tmp_path)
    found = values(fc.Plan.load(tmp_path))
    assert (sorted(found[:54]), found[54:]) == (sorted([*ALL, 901, 0, 1, 702]), ALL)
    assert (
        fc.query("SELECT list(100 * id + _index ORDER BY _position) FROM s", tables={"s": steps})[0][0].as_py()
        == ALL
    )
    stats = steps.stats("x", quantiles=0.5)
    assert (stats["count"], stats["max"].tolist(), stats["quantiles"][0]) == (50, [901, 901], np.median(ALL))
    assert (
        len(
            {
                p.fingerprint
                for p in (plan, steps, clips.plan().unnest("x"), clips.plan().unnest(["x", "words"]))
            }
        )
        == 4
    )
    assert list(plan.select([1, 8]).unnest("x")) == list(plan.select([]).unnest("x")) == []


def test_billions_of_steps_take_the_memory_of_their_rows(tmp_path):
    cache = fc.Cache(tmp_path / "c", key="id", columns={"id": int, "x": fc.Tensor("int32", ["T"])})
    with cache.writer() as writer:
        writer.add_batch([{"id": key, "x": np.arange(1_000_000 + key, dtype=np.int32)} for key in range(2)])
    # The small case comes first, so that a fault fails the test before it exhausts the machine.
    for rows in 20, 5000:
        tracemalloc.start()
        try:
            fc.stages({"all": cache.merge().plan().select(np.arange(rows) % 2).unnest("x")}).save(
                tmp_path / str(rows)
            )
            steps = fc.Plan.load(tmp_path / str(rows))
            for plan, shuffle in itertools.product(
                [steps, steps.select(range(7, len(steps)))], ["full", "blocks"]
            ):
                plan._examples.prepare()
                batch = plan.batches(batch_size=64, shuffle=shuffle)[-2]
                assert (batch["x"] == batch["_index"]).all() and len(set(batch["x"])) == 64
            assert tracemalloc.get_traced_memory()[1] < 15 << 20
        finally:
            tracemalloc.stop()
    assert (len(steps), steps[-1]["x"]) == (5_000_002_500, 1_000_000)


def test_what_cannot_be_unnested_is_refused(clips):
    def fetching(**options):
        fetch = {"y": fc.Fetch("c", "x", **options)}
        return fc.plan("SELECT id, [id] AS ids, x FROM c WHERE id = 7", tables={"c": clips}, fetch=fetch)

    for plan, names, message in [
        (clips.plan(), ["id"], "no tensor 'id'.*'x'"),
        (clips.plan(), [], "needs the name"),
        (clips.plan().unnest("x"), ["words"], "unnested already"),
        (fetching(on="ids"), ["y"], "a list"),
        (fetching(span=(-1, 2), edge="pad"), ["y"], "edge="),
        (fetching(stride=2), ["x", "y"], "'x' has 40 steps in example 0, and 'y' has 20"),
        (fc.plan("SELECT x, 1 AS _index FROM c", tables={"c": clips}), ["x"], "'_index'"),
    ]:
        with pytest.raises(fc.PlanError, match=message):
            plan.unnest(names)
    with pytest.raises(fc.PlanError, match="differ in '_index'"):
        fc.stages({"rows": clips.plan(), "steps": clips.plan().unnest("x")})


@pytest.mark.parametrize(("index", "expected"), [("NULL", None), ("1.5::DOUBLE", 1.5), ("7::BIGINT", 7)])
def test_a_stage_beside_steps_keeps_an_index_of_its_own(clips, tmp_path, index, expected):
    steps = fc.plan("SELECT id, x FROM c", tables={"c": clips}).unnest("x")
    other = fc.plan(f"SELECT id, NULL AS x, {index} AS _index FROM c", tables={"c": clips})
    (plan := fc.stages({"steps": steps, "other": other})).save(tmp_path)
    assert plan[-1]["_index"] == fc.Plan.load(tmp_path)[-1]["_index"] == expected
