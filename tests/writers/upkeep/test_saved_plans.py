"""Saved plans, and the fingerprints that they and saved positions hold."""

import json
import os
import random
import shutil
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import COLUMNS, length, row, todo, write
from varied import plain, reader

import featcache as fc


def built(path, *commits):
    cache = fc.Cache(path, key="id", columns=COLUMNS)
    for keys in commits:
        write(cache, keys)
    return cache.merge()


def query_plan(snapshot, **options):
    return fc.plan(
        """SELECT id, T, domain, T / 4 AS f, T > 5 AS long, nullif(id, 2) AS n, [id, 0] AS ids, frames
           FROM c ORDER BY domain, id""",
        tables={"c": snapshot},
        fetch={
            "x": fc.Fetch("c", "frames", on="ids", span=(0, 1), **{"concat": True, "pad": -np.inf} | options)
        },
    )


def as_lists(plan):
    return [{name: np.asarray(value).tolist() for name, value in example.items()} for example in plan]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    root = tmp_path_factory.mktemp("original")
    plan = query_plan(built(root / "c", range(9)))
    plan.save(root / "plan")
    return root, plan


@pytest.fixture
def root(original, tmp_path):
    """A copy of a cache and its plan."""
    return shutil.copytree(original[0], tmp_path / "moved")


def test_fingerprints_never_change(original):
    """Saved positions hold these. If one differs, the code is wrong, not the value."""
    snapshot, query = fc.open(original[0] / "c"), original[1]
    where, ordered = snapshot.plan(where="T > 5"), snapshot.plan(order_by="T DESC")
    mix = fc.mix({"a": (where, 0.7), "b": (ordered, 0.3)}, rows=12, seed=3)
    plans = [query, snapshot.plan(), where, ordered, mix, fc.stages({"S1": ordered, "S2": mix})]
    assert [plan.fingerprint for plan in plans] == [
        "4c95a7b90e22edeb25e31f7fb5bd4d72",
        "27e865407aca14136addbcb44626c6db",
        "17ed58eaaae2afd52b8b41a2c0279ad6",
        "4d40fba77a6caf2138be021eea98723a",
        "a35301312ab38a52b861e9120c94219c",
        "a63d3d22699eab1a763de88978e60b86",
    ]
    assert [example["id"] for example in mix] == [8, 7, 7, 2, 1, 5, 4, 6, 1, 2, 3, 7]


def test_a_fingerprint_is_the_same_in_another_process_and_for_another_order_of_building(original, tmp_path):
    def fingerprints(snapshot):
        plans = [fc.plan(sql, tables={"c": snapshot}), snapshot.plan(order_by="domain")]
        return [plan.fingerprint for plan in plans]

    sql = "SELECT domain, list(id) AS ids, list(frames) AS f, sum(T / 7) AS s FROM c GROUP BY 1"
    expected = fingerprints(fc.open(original[0] / "c"))
    assert fingerprints(built(tmp_path, [8, 2, 5], [7, 0], [4, 6, 3, 1])) == expected
    code = "import sys, featcache as fc; print(fc.plan(sys.argv[1], tables={'c': fc.open(sys.argv[2])}).fingerprint)"
    child = subprocess.check_output(
        [sys.executable, "-c", code, sql, tmp_path], env=os.environ | {"PYTHONHASHSEED": "9"}
    )
    assert child.decode().strip() == expected[0]


def test_a_fingerprint_does_not_depend_on_the_chunks_of_a_side_table():
    whole = pa.table({"k": np.arange(6000) % 50, "v": np.arange(6000)})
    sql, few = "SELECT a.v, b.v AS w FROM a JOIN b USING (k)", whole.slice(0, 150)
    chunked = pa.Table.from_batches(whole.to_batches(700))
    assert len({fc.plan(sql, tables={"a": a, "b": few}).fingerprint for a in (whole, chunked)}) == 1


def test_whatever_changes_the_examples_changes_the_fingerprint(original, tmp_path):
    snapshot = fc.open(original[0] / "c")
    changes = [{}, {"stride": 2}, {"concat": False}, {"pad": 0}, {"dtype": "float64"}]
    plans = [query_plan(snapshot, **change) for change in changes]
    write(other := fc.Cache(tmp_path, key="id", columns=COLUMNS), range(9), salt=1)
    plans += [query_plan(other.merge()), fc.plan("SELECT 1::INT AS a"), fc.plan("SELECT 1::UINTEGER AS a")]
    assert len({plan.fingerprint for plan in plans}) == len(plans)


def test_a_plan_moves_with_its_caches_or_is_told_where_they_are(original, root, tmp_path):
    loaded = fc.Plan.load(root / "plan")
    assert (as_lists(loaded), loaded.fingerprint) == (as_lists(original[1]), original[1].fingerprint)
    os.rename(root / "c", tmp_path / "elsewhere")
    with pytest.raises(fc.PlanError, match="caches={'c': "):
        fc.Plan.load(root / "plan")
    assert as_lists(fc.Plan.load(root / "plan", caches={"c": tmp_path / "elsewhere"})) == as_lists(original[1])
    built(root / "c", range(9))
    with pytest.raises(fc.PlanError, match="another cache"):
        fc.Plan.load(root / "plan")


def test_a_saved_plan_outlives_changes_to_its_cache(original, root):
    cache = fc.Cache(root / "c")
    cache.delete([0, 1])
    cache.merge()
    cache.compact()
    cache.gc(dry_run=False, retention_days=0)
    assert as_lists(fc.Plan.load(root / "plan")) == as_lists(original[1])


def test_a_saved_plan_never_changes(root):
    snapshot, before = fc.open(root / "c"), (root / "plan/plan.json").read_bytes()
    query_plan(snapshot).save(root / "plan")
    with pytest.raises(fc.PlanError, match="holds another plan"):
        snapshot.plan().save(root / "plan")
    with pytest.raises(fc.PlanError, match="elsewhere"):
        snapshot.plan().save(root / "c/commits")
    assert (root / "plan/plan.json").read_bytes() == before and len(os.listdir(root / "plan/examples")) == 1


def test_saving_over_a_plan_whose_cache_was_rebuilt_is_refused_and_one_that_still_loads_is_kept(root):
    query_plan(built(root / "copy", range(9))).save(root / "plan")
    assert len(fc.Plan.load(root / "plan")) == 9
    shutil.rmtree(root / "c")
    again = query_plan(built(root / "c", range(9)))
    with pytest.raises(fc.PlanError, match=r"since been rebuilt.*Delete that folder"):
        again.save(root / "plan")
    shutil.rmtree(root / "plan")
    again.save(root / "plan")
    assert as_lists(fc.Plan.load(root / "plan")) == as_lists(again)


def test_a_plan_declares_the_skips_of_its_cache_and_passes_on_an_unknown_feature_there(cache, tmp_path):
    def encode(items):
        if any(item["id"] == 2 for item in items):
            raise fc.Skip("too short")
        return [row(item["id"]) for item in items]

    snapshot = cache.build(todo(4), encode).snapshot
    snapshot.plan().save(tmp_path / "p")
    assert json.loads((tmp_path / "p/plan.json").read_text())["features"] == ["skips"]
    assert len(fc.Plan.load(tmp_path / "p")) == 3
    version = tmp_path / f"cache/versions/{snapshot.version:010}.json"
    version.write_text(json.dumps(json.loads(version.read_text()) | {"features": ["later"]}))
    with pytest.raises(fc.CacheError, match="Upgrade featcache"):
        fc.Plan.load(tmp_path / "p")


def test_an_interrupted_save_is_no_plan_and_can_be_repeated(root):
    os.remove(root / "plan/plan.json")
    with pytest.raises(fc.PlanError, match="interrupted"):
        fc.Plan.load(root / "plan")
    fc.open(root / "c").plan().save(root / "plan")
    np.testing.assert_array_equal(fc.Plan.load(root / "plan")[-1]["frames"], row(8)["frames"])


def read_all(path):
    plan = fc.Plan.load(path)
    assert sum(len(batch["_position"]) for batch in plan.batches(batch_size=4, shuffle="full")) == len(plan)
    return as_lists(plan)


def test_damaged_examples_are_refused_or_read_right(original, root):
    (path,) = (root / "plan/examples").iterdir()
    content, expected, refused = path.read_bytes(), as_lists(original[1]), 0
    flips = random.Random(0).sample(range(len(content)), 60)
    for damaged in [
        content[:-1],
        b"",
        *(content[:at] + bytes([content[at] ^ 4]) + content[at + 1 :] for at in flips),
    ]:
        path.write_bytes(damaged)
        try:
            assert read_all(root / "plan") == expected
        except fc.CorruptError as error:
            refused += path.name in str(error)
    assert refused > 10


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        ("_row:frames", 9, "outside its snapshots"),
        ("_row:frames", -2, "outside its snapshots"),
        ("_row:x", [0, 1 << 62], "outside its snapshots"),
        ("_row:x", [0], "do not match"),
        ("_start:x", [-5, 0], "span -5 to 1 is outside"),
        ("_start:x", [None, 0], "is outside"),
        ("_stop:x", [1, length(0) + 1], "is outside"),
        ("_stop:x", [(1 << 63) - 1, 1], "is outside"),
    ],
)
def test_edited_references_never_reach_other_memory(root, monkeypatch, column, value, message):
    monkeypatch.setenv("FEATCACHE_IO", "mmap")
    (path,), manifest = (root / "plan/examples").iterdir(), root / "plan/plan.json"
    table, document = pq.read_table(path), json.loads(manifest.read_text())
    rows = table.to_pylist()
    rows[4][column] = value
    pq.write_table(pa.Table.from_pylist(rows, table.schema), path)
    document["examples"]["size"] = path.stat().st_size
    manifest.write_text(json.dumps(document))
    with pytest.raises(fc.CacheError, match=message):
        read_all(root / "plan")


def places(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


def edited(manifest, document):
    """Writes each edit of one field in turn, and gives the field's name."""
    for parent, key in places(document):
        kept = parent[key]
        edits = {bool: [not kept], int: [-1, int(kept == 0), 2, 1 << 61], str: ["\0", "pooled", "float64", "x"]}
        for parent[key] in [None, *edits.get(type(kept), [type(kept)()])]:
            manifest.write_text(json.dumps(document))
            yield key
        parent[key] = kept


@pytest.mark.parametrize("unnested", [False, True])
def test_any_edit_of_the_manifest_gives_a_clear_error_or_the_same_examples(root, unnested):
    plan = fc.plan(
        "SELECT id, frames FROM c WHERE id < 2",
        tables={"c": fc.open(root / "c")},
        fetch={"x": fc.Fetch("c", "frames", span=(-1, 2), edge="pad", pad=7)},
    )
    (plan := plan.unnest("frames") if unnested else fc.mix({"a": (plan, 1)}, rows=3)).save(root / "edited")
    manifest, expected, harmless = root / "edited/plan.json", [plain(example) for example in plan], set()
    for field in edited(manifest, json.loads(manifest.read_text())):
        try:
            loaded = fc.Plan.load(root / "edited")
            found = [plain(example) for example in loaded]
        except fc.CacheError as error:
            assert str(root) in str(error), field
        else:
            assert (found, loaded.fingerprint) == (expected, plan.fingerprint), field
            harmless.add(field)
    assert {"sql", "time", "name"} <= harmless


def test_without_a_seal_an_edit_gives_a_clear_error_or_what_the_spec_says(root):
    """Other writers need not seal a plan. The independent reader says what their manifests mean."""
    manifest, read = root / "plan/plan.json", 0
    document = json.loads(manifest.read_text())
    del document["seal"], document["columns"][1:]  # Edits of the other columns would be alike.
    for field in edited(manifest, document):
        try:
            found = read_all(root / "plan")
        except fc.CacheError:
            continue
        if field not in ("checksum", "nonce", "uuid", "format_version"):
            theirs = as_lists(reader.Plan(root / "plan"))
            assert [{name: ours[name] for name in theirs[0]} for ours in found] == theirs, field
            read += 1
    assert read > 20


@pytest.mark.parametrize(
    "edit",
    [{"dtype": "float16"}, {"pad": 1e300}, {"name": "id"}, {"parts": []}, {"edge": "wrap"}, {"single": True}],
)
def test_a_fetch_that_could_not_have_been_planned_is_refused_at_loading(root, edit):
    document = json.loads((root / "plan/plan.json").read_text())
    del document["seal"]
    document["fetches"][0] |= edit
    (root / "plan/plan.json").write_text(json.dumps(document))
    with pytest.raises(fc.CorruptError, match=r"plan\.json is damaged"):
        fc.Plan.load(root / "plan")


def test_opening_a_saved_plan_as_a_cache_names_the_right_call(snapshot, tmp_path):
    snapshot.plan().save(tmp_path / "plan")
    with pytest.raises(fc.CacheError, match="a saved plan. Open it with fc.Plan.load"):
        fc.open(tmp_path / "plan")
