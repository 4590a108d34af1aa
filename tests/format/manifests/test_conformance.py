"""The frozen cases of format version 1, run against featcache and against the reader in examples/."""

import json
import re
import shutil

import numpy as np
import pytest
import xxhash
from varied import ROOT, declared, joining, plain, reader

import featcache as fc
from featcache.format.tensor import DTYPES

CASES = ROOT / "tests/conformance"
CASE = {
    str(path.parent.relative_to(CASES)): json.loads(path.read_text())
    for path in sorted(CASES.glob("*/*/case.json"))
}


def having(field):
    return pytest.mark.parametrize("name", [name for name, case in CASE.items() if field in case])


@pytest.fixture(scope="module")
def copy(tmp_path_factory):
    return shutil.copytree(CASES, tmp_path_factory.mktemp("conformance") / "cases")


def fingerprints():
    def of(folder):
        files = sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())
        return xxhash.xxh3_128_hexdigest(
            b"".join(path.encode() + (folder / path).read_bytes() for path in files)
        )

    return {f"{folder.parent.name}/{folder.name}": of(folder) for folder in sorted(CASES.glob("*/*/"))}


def test_no_case_has_changed():
    assert fingerprints() == json.loads((CASES / "frozen.json").read_text())


def both_read(path, version=None):
    """The rows in storage order, on which the two readers must agree."""
    snapshot, found = fc.open(path, version=version), reader.Cache(path).snapshot(version)
    found.check()
    rows = declared(snapshot.plan())
    assert declared(found) == rows
    key = found.cache.manifest["key"][0]
    queried = fc.query("FROM c", tables={"c": snapshot})[key].to_pylist()
    assert sorted(queried) == sorted(snapshot.to_polars().collect()[key]) == sorted(row[key] for row in found)
    return rows


@having("missing")
def test_a_valid_cache_gives_its_rows_and_missing_keys(name, copy):
    case, path = CASE[name], copy / name / "cache"
    assert [list(key) for key in reader.Cache(path).missing()] == case["missing"]
    assert [list(key.values()) for key in fc.Cache(path).missing().to_pylist()] == case["missing"]
    for version, rows in case.get("versions", {}).items():
        assert both_read(path, int(version)) == rows
    if "rows" in case:
        assert both_read(path) == case["rows"]
        assert fc.Cache(path).verify(deep=True).ok
    else:
        with pytest.raises(fc.IncompleteError):
            fc.open(path)
        with pytest.raises(reader.Refused, match="rule 5.3"):
            reader.Cache(path).snapshot()


@having("skipped")
def test_a_snapshot_lists_its_skipped_keys(name, copy):
    path, expected = copy / name / "cache", CASE[name]["skipped"]
    assert [list(key) for key in reader.Cache(path).snapshot().skipped] == expected
    assert [[key] for key in fc.open(path).skipped["id"].to_pylist()] == expected


@having("given")
def test_writing_the_given_rows_gives_the_same_digests(name, tmp_path):
    frozen = reader.Cache(CASES / name / "cache")
    shutil.copy(frozen.folder / "cache.json", tmp_path)

    def value(column, given):
        if column not in frozen.tensors or given is None:
            return given
        return np.frombuffer(bytes.fromhex(given["hex"]), DTYPES[frozen.tensors[column]["dtype"]]).reshape(
            given["shape"]
        )

    rows, cache = (
        [{c: value(c, given) for c, given in row.items()} for row in CASE[name]["given"]],
        fc.Cache(tmp_path),
    )
    with cache.writer() as writer:
        writer.add_batch(rows)
    joining(cache).commit(rows)
    cache.merge()
    assert reader.Cache(tmp_path).snapshot().entry["content"] == frozen.snapshot().entry["content"]


@having("merged")
def test_a_merge_gives_its_rows_and_keeps_unknown_fields(name, tmp_path):
    path = shutil.copytree(CASES / name / "cache", tmp_path / "cache")
    cache = reader.Cache(path)
    before = cache.version(cache.head())
    fc.Cache(path).merge()
    assert sorted(both_read(path), key=lambda row: row["id"]) == CASE[name]["merged"]
    assert cache.version(cache.head()).get("later") == before.get("later")


@having("examples")
def test_a_saved_plan_gives_its_examples_and_epochs(name, copy):
    case, path = CASE[name], copy / name / "plan"
    plan, found = fc.Plan.load(path), reader.Plan(path)
    assert plain(list(found)) == case["examples"]
    assert (
        plain([{field: example[field] for field in case["examples"][0]} for example in plan])
        == case["examples"]
    )
    for epoch in case.get("epochs", []):
        options = {field: epoch[field] for field in ("batch_size", "seed", "rank")}
        assert list(found.epoch(**options, epoch=epoch["epoch"], ranks=epoch["ranks"])) == epoch["steps"]
        with pytest.warns(UserWarning, match="repeat"):
            batches = plan.batches(**options, shuffle="full", world_size=epoch["ranks"])
            batches.set_epoch(epoch["epoch"])
            assert [batch["_position"].tolist() for batch in batches] == epoch["steps"]


def curriculum(folder):
    """The plan that is saved in valid/plan."""
    sql = "SELECT id, T // 2 AS start, T, [id, id // 2 * 2] AS ids FROM c ORDER BY rand(0, id)"
    fetch = {
        "cut": fc.Fetch("c", "x", span=("start", "T"), dtype="float32"),
        "joined": fc.Fetch("c", "x", on="ids", concat=True, stride=2, dtype="float32"),
    }
    a, b = (fc.plan(sql, tables={"c": fc.open(folder / name)}, fetch=fetch) for name in ("cache", "other"))
    first = fc.mix({"a": (a, 0.7), "b": (b, 0.3)}, rows=10, seed=3)
    return fc.stages({"S1": first, "S2": fc.mix({"a": (a, 1), "b": (b, 2)}, rows=13, seed=3, after=first)})


@pytest.mark.filterwarnings("ignore:Short steps")
def test_a_stored_loader_state_continues_in_the_saved_plan_and_in_one_made_again(copy):
    for plan in (fc.Plan.load(copy / "valid/plan/plan"), curriculum(copy / "valid/plan")):
        for resume in CASE["valid/plan"]["resumes"]:
            batches = plan.batches(**resume["options"])
            batches.load_state_dict(resume["state"])
            assert [batch["_position"].tolist() for batch in batches] == resume["steps"]


def objection(folder):
    """What featcache has against a cache or plan."""
    try:
        if (folder / "plan").exists():
            list(fc.Plan.load(folder / "plan"))
            return ""
        cache = fc.Cache(folder / "cache")
        cache.missing()
        list(fc.open(cache.path).plan())
        return " ".join(damage.problem for damage in cache.verify(deep=True).damage)
    except fc.CacheError as error:
        return str(error).replace(str(folder), "")


# By rule, words of featcache's message that show that it refuses for that reason and not for another.
REASONS = {
    "1.2": "not a file under",
    "1.5": r"0000000001\.json is damaged",
    "2.3": "axis",
    "2.4": "bfloat16|not float64",
    "2.5": "'x'",
    "2.6": "'ID'",
    "2.7": "key names 'id'",
    "3.1": "partition",
    "3.3": "shape",
    "3.9": "NaN",
    "4.1": "digest",
    "5.1": "number",
    "5.7": r"\.parquet is (missing|damaged)",
    "6.2": "range",
    "11.2": "made from",
    "11.3": "outside",
    "11.6": "stages",
    "11.7": "The span 4 to 3|none to repeat",
    "11.8": "not single steps",
    "11.9": "steps do not add up",
    "14.2": "Upgrade",
}


@having("rule")
def test_an_invalid_case_is_refused_for_the_rule_that_it_breaks(name, copy):
    folder = copy / name
    with pytest.raises(reader.Refused) as refusal:
        if (folder / "plan").exists():
            list(reader.Plan(folder / "plan"))
        else:
            cache = reader.Cache(folder / "cache")
            cache.missing()
            cache.snapshot().check()
    assert refusal.value.rule == CASE[name]["rule"]
    assert re.search(REASONS[refusal.value.rule], objection(folder))
