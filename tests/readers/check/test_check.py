"""`plan.check` passes on sound plans of every kind, and fails on each kind of wrong result."""

import json
import subprocess
import sys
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
    "empty": lambda c, odd: c.plan(where="id < 0"),
}


@pytest.mark.parametrize("kind", PLANS)
def test_a_sound_plan_passes_on_every_example(snapshot, odd, kind):
    plan = PLANS[kind](snapshot, odd)
    report = plan.check(examples=1000, steps=1000, batch_size=7 if len(plan) < 50 else 50, shuffle="full")
    assert report["ok"]
    assert report["compared"]["examples"] == report["compared"]["batch_rows"] == len(plan)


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
    original = Stream._cut
    monkeypatch.setattr(Stream, "_cut", lambda *given: (spoil(batch) or batch for batch in original(*given)))
    with pytest.raises(fc.CorruptError, match=f"'{name}' .*in the batch of step 0"):
        snapshot.plan().check()


def test_a_wrong_example_is_named(snapshot, monkeypatch):
    original = LocatedExamples.examples
    monkeypatch.setattr(
        LocatedExamples, "examples", lambda *a: [e | {"frames": e["frames"].T} for e in original(*a)]
    )
    with pytest.raises(fc.CorruptError, match="'frames' of example 0 "):
        snapshot.plan().check()
