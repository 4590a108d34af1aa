"""`plan.check` passes on sound plans of every kind, and fails on each kind of wrong result."""

import json
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
from support import length, row, write

import featcache as fc
from featcache.readers.batches.stream import Stream
from featcache.readers.snapshot.located import LocatedExamples


@pytest.fixture(scope="module")
def odd(tmp_path_factory):
    """Every encoding, with null, empty and axis-less values, and scalars that do not equal themselves."""
    columns = {
        "id": int,
        "a.b": float,
        "note": str,
        "gain": fc.Tensor("float32", []),
        "codes": fc.Tensor("uint16", ["T"], nullable=True),
        "image": fc.Tensor("bfloat16", ["H", "W"], encoding="zstd"),
    }
    cache = fc.Cache(tmp_path_factory.mktemp("odd") / "cache", key="id", columns=columns)
    bfloat16 = np.dtype("bfloat16")
    with cache.writer() as writer:
        for key in range(12):
            image = np.arange(key % 3 * (1 + key % 4)).astype(bfloat16).reshape(key % 3, 1 + key % 4)
            codes = None if key % 5 == 0 else np.arange(key % 4, dtype=np.uint16) + key
            scalars = {"id": key, "a.b": [float("nan"), None, -0.0][key % 3], "note": f"é{key}"}
            writer.add(scalars | {"gain": np.float32(key), "codes": codes, "image": image})
    return cache.merge()


def fetching(snapshot, sql, column="frames", **fetch):
    return fc.plan(sql, tables={"c": snapshot}, fetch={"x": fc.Fetch("c", column, **fetch)})


LISTS = "SELECT CASE WHEN id != 4 THEN range(id % 4)::BIGINT[] || [id, NULL][:id % 3] END AS ids FROM c"
AROUND = "SELECT id, id % 7 - 4 AS a, a + id % 6 AS b FROM c"
PLANS = {
    "stored": lambda c, odd: c.plan(where="id % 3 > 0"),
    "sorted": lambda c, odd: c.plan(order_by="T"),
    "scalars": lambda c, odd: c.plan(columns=["id"]),
    "odd": lambda c, odd: odd.plan(),
    "windows": lambda c, odd: fetching(
        c,
        "SELECT id, w.start, w.stop FROM c, windows(T, 5, 4, tail := true) w",
        span=("start", "stop"),
        stride=2,
        dtype="float64",
        pad=-100,
    ),
    "null keys": lambda c, odd: fetching(c, "SELECT nullif(id % 3, 1) AS other FROM c", on="other"),
    "lists": lambda c, odd: fetching(c, LISTS, on="ids"),
    "lists of nulls": lambda c, odd: fetching(odd, LISTS, "codes", on="ids"),
    "lists of numbers": lambda c, odd: fetching(odd, LISTS, "gain", on="ids"),
    "packed": lambda c, odd: fetching(c, LISTS, on="ids", concat=True),
    "packed nulls": lambda c, odd: fetching(odd, LISTS, "codes", on="ids", concat=True),
    "two caches": lambda c, odd: fc.mix(
        {
            "a": (fetching(c, "SELECT id FROM c", "pooled", dtype="float32"), 1),
            "b": (fetching(odd, "SELECT id FROM c", "codes", dtype="float32"), 1),
        },
        rows=30,
    ),
    "stages": lambda c, odd: fc.stages({"short": c.plan(where="T < 5"), "long": c.plan(where="T > 17")}),
    "repeated edges": lambda c, odd: fetching(c, AROUND, span=("a", "b"), edge="repeat", stride=2),
    "padded edges": lambda c, odd: fetching(odd, AROUND, "codes", span=("a", "b"), edge="pad", pad=9),
    "listed edges": lambda c, odd: fetching(odd, LISTS, "codes", on="ids", span=(-1, 2), edge="pad"),
    "packed edges": lambda c, odd: fetching(c, LISTS, on="ids", span=(-1, 3), edge="repeat", concat=True),
    "selected": lambda c, odd: c.plan(order_by="T").select([5, 5, 6, 100, 0]),
    "steps": lambda c, odd: c.plan(where="id < 9").unnest("frames"),
    "odd steps": lambda c, odd: odd.plan().unnest("image"),
    "numbers as steps": lambda c, odd: odd.plan().unnest("codes").select([3, 0, 3, 8]),
    "empty": lambda c, odd: c.plan(where="id < 0"),
}


@pytest.mark.parametrize("kind", PLANS)
def test_a_sound_plan_passes_on_every_example(snapshot, odd, kind):
    plan = PLANS[kind](snapshot, odd)
    report = plan.check(examples=1000, steps=1000, batch_size=7 if len(plan) < 50 else 50, shuffle="full")
    assert report["ok"]
    assert report["compared"]["examples"] == report["compared"]["batch_rows"] == len(plan)


TWO_AXES = {"odd", "lists", "lists of nulls", "listed edges", "numbers as steps"}


@pytest.mark.parametrize("kind", PLANS)
@pytest.mark.parametrize("flat", [False, True])
def test_a_sound_plan_passes_flat_or_with_masks_and_rounded(snapshot, odd, kind, flat):
    plan = PLANS[kind](snapshot, odd)
    with pytest.raises(fc.PlanError, match="varies in 2") if flat and kind in TWO_AXES else nullcontext():
        report = plan.check(
            examples=0, steps=2, batch_size=min(12, len(plan) + 1), flat=flat, masks=True, pad_to=4
        )
        assert (report["ok"], report["options"]["flat"]) == (True, flat)


def spoil_batches(monkeypatch, spoil):
    def spoiled(*given):
        for batch in original(*given):
            spoil(batch)
            yield batch

    original = Stream.batches
    monkeypatch.setattr(Stream, "batches", spoiled)


def changed(name, at, value):
    return lambda batch: batch[name].__setitem__(at, value)


@pytest.mark.parametrize(
    ("flat", "spoil"),
    [
        (True, changed("x", -1, 7)),
        (True, changed("x", 0, 7)),
        (True, changed("x_offsets", 2, 0)),
        (True, changed("x_mask", -1, True)),
        (True, changed("x_mask", 0, False)),
        (True, changed("x_valid", 0, True)),
        (True, lambda batch: batch.update(x_offsets=batch["x_offsets"].astype("int64"))),
        (False, changed("x_mask", (0, -1), True)),
        (False, changed("x_valid", (1, 0), True)),
        (False, lambda batch: batch.pop("x_mask")),
        (False, lambda batch: batch.update(x=batch["x"][:, :-1])),
    ],
)
def test_wrong_offsets_masks_and_rounding_are_noticed(snapshot, monkeypatch, flat, spoil):
    plan = PLANS["repeated edges"](snapshot, None)
    spoil_batches(monkeypatch, spoil)
    with pytest.raises(fc.CorruptError, match=r"'x' .*in the batch of step 0"):
        plan.check(examples=0, batch_size=6, flat=flat, masks=True, pad_to=16)


def test_the_report_gives_counts_padding_throughput_and_environment(snapshot, tmp_path):
    plan, path = snapshot.plan(order_by="id"), tmp_path / "reports" / "check.json"
    report = plan.check(report=path, examples=0, steps=1, batch_size=np.int64(10), bucket_by=None)
    assert json.loads(path.read_text()) == report
    assert report["plan"] == {"fingerprint": plan.fingerprint, "examples": 101}
    assert report["epoch"] == {"steps": 11, "dropped": 0, "repeated": 0}
    assert report["compared"] == {"examples": 2, "batches": 2, "batch_rows": 11}
    first = [length(key) for key in range(10)]
    padding = 1 - (sum(first) + length(100)) / (10 * max(first) + length(100))
    assert report["padding"] == {"pooled": 0, "frames": pytest.approx(padding)}
    throughput = report["throughput"]
    rows = min(101, 10 * throughput["batches"])
    assert throughput["examples_per_second"] * throughput["seconds"] == pytest.approx(rows)
    assert report["environment"]["numpy"] == np.__version__


@pytest.mark.full
def test_spawned_workers_are_checked(odd):
    report = odd.plan().check(num_workers=1, batch_size=5, steps=1, shuffle="blocks")
    assert (report["ok"], report["compared"]["batch_rows"], report["options"]["num_workers"]) == (True, 7, 1)


def test_without_workers_it_needs_no_torch(snapshot):
    code = "import sys, featcache as fc; fc.open(sys.argv[1]).plan().check(); print('torch' in sys.modules)"
    folder = Path(snapshot.files[0]).parents[2]
    assert subprocess.check_output([sys.executable, "-c", code, folder], text=True).strip() == "False"


def test_a_flipped_bit_fails_and_replaces_the_report_that_passed(cache, tmp_path):
    write(cache, range(6))
    snapshot, path = cache.merge(), tmp_path / "check.json"
    snapshot.plan().check(report=path)
    for file in map(Path, snapshot.files):
        if (at := (content := bytearray(file.read_bytes())).find(row(4)["frames"].tobytes())) >= 0:
            content[at] ^= 1
            file.write_bytes(content)
    with pytest.raises(fc.CorruptError, match=r"digest is wrong in 1 row \(4\)"):
        snapshot.plan().check(report=path)
    report = json.loads(path.read_text())
    assert not report["ok"]
    assert "digest is wrong" in report["error"]


def test_a_check_that_is_cut_short_leaves_no_report_that_passed(snapshot, tmp_path):
    path, meanwhile = tmp_path / "check.json", []
    snapshot.plan().check(report=path)

    def transform(example, rng):
        meanwhile.append(json.loads(path.read_text())["ok"])
        raise KeyError("label")

    with pytest.raises(KeyError):
        snapshot.plan().check(report=path, transform=transform)
    assert meanwhile == [False]
    assert json.loads(path.read_text())["error"] == "KeyError: 'label'"


def spoil_padding(batch):
    batch["frames"][batch["frames_shape"][:, 0].argmin(), -1] = 7


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("frames", spoil_padding),
        ("frames", lambda batch: batch.update(frames=batch["frames"][:, :-1])),
        ("frames", lambda batch: batch.update(frames_shape=batch["frames_shape"] - 1)),
        ("pooled", lambda batch: batch.update(pooled=batch["pooled"][::-1])),
        ("pooled", lambda batch: batch.update(pooled=batch["pooled"].astype("float32"))),
        ("id", lambda batch: batch.update(id=batch["id"] + 1)),
        ("_position", lambda batch: batch.update(_position=batch["_position"][::-1])),
    ],
)
def test_a_wrong_batch_is_named(snapshot, monkeypatch, name, spoil):
    spoil_batches(monkeypatch, spoil)
    with pytest.raises(fc.CorruptError, match=f"'{name}' .*in the batch of step 0"):
        snapshot.plan().check()


def test_a_wrong_example_is_named(snapshot, monkeypatch):
    original = LocatedExamples.examples
    monkeypatch.setattr(
        LocatedExamples, "examples", lambda *a: [e | {"frames": e["frames"].T} for e in original(*a)]
    )
    with pytest.raises(fc.CorruptError, match="'frames' of example 0 "):
        snapshot.plan().check()
