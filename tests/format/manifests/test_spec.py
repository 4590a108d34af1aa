"""SPEC.md's own SQL, schemas, examples and test vectors, held against what featcache does."""

import json
import os
import re
from pathlib import Path

import duckdb
import jsonschema
import numpy as np
import pyarrow.parquet as pq
import pytest
import xxhash
from support import encode, row, todo, write

import featcache as fc
from featcache.readers.permutation import key_of, permute
from featcache.writers.upkeep import fold

SPEC = (Path(__file__).parents[3] / "SPEC.md").read_text(encoding="utf-8")
_, HEAD, CURRENT, MISSING, EXAMPLES = re.findall(r"^```sql\n(.*?)^```", SPEC, re.DOTALL | re.MULTILINE)
*SHOWN, SCHEMA = map(json.loads, re.findall(r"^```json\n(.*?)^```", SPEC, re.DOTALL | re.MULTILINE))


def bare(cache, *scripts, **variables):
    connection = duckdb.connect(config={"autoinstall_known_extensions": False})
    for name, value in {"cache": cache.path, **variables}.items():
        connection.execute(f"SET VARIABLE {name} = $1", [value])
    for script in (HEAD, *scripts):
        connection.execute(script)
    return connection


def column(cache, script, sql):
    with bare(cache, script) as connection:
        return connection.sql(sql).to_arrow_table()[0].to_pylist()


def validate(document, kind):
    jsonschema.validate(document, SCHEMA | {"$ref": f"#/$defs/{kind}"})


def test_bare_duckdb_reads_the_current_rows_and_refuses_stale_ones(cache):
    cache.build(todo(10), encode)
    cache.delete([3])
    found = column(cache, CURRENT, "SELECT frames FROM current_rows ORDER BY id")
    assert found == [row(key)["frames"].ravel().tolist() for key in range(10) if key != 3]
    cache.expect(todo(12))
    with pytest.raises(duckdb.Error, match="incomplete"):
        bare(cache, CURRENT)


def test_bare_duckdb_finds_the_missing_keys_in_every_state(cache, monkeypatch):
    def check(expected):
        assert column(cache, MISSING, "FROM missing_keys ORDER BY id") == expected
        assert cache.missing()["id"].to_pylist() == expected

    cache.expect(todo(6))
    check([0, 1, 2, 3, 4, 5])
    write(cache, [0, 1])
    write(cache, [2, 3])
    check([4, 5])
    os.remove(next(Path(cache.path).glob("data/domain-song/*")))
    check([2, 3, 4, 5])
    monkeypatch.setattr(fold, "FOLD_COMMITS", 1)
    fold.fold_if_due(cache._header, "work/fold")
    check([2, 3, 4, 5])
    snapshot = cache.build(todo(6), encode).snapshot
    check([])
    with cache.writer() as late:
        late.add(row(1))
        cache.delete([1])
        cache.expect(todo(6))
    check([1])
    os.truncate(next(path for path in snapshot.files if "song" in path), 10)
    check([1, 2, 5])


def test_bare_duckdb_follows_a_saved_plan_to_its_rows(cache, tmp_path):
    snapshot = cache.build(todo(20), encode, batch_size=6, commit_seconds=0).snapshot
    plan = fc.plan(
        "SELECT id FROM c ORDER BY rand(0, id)", tables={"c": snapshot}, fetch={"y": fc.Fetch("c", "frames")}
    )
    plan.save(tmp_path / "plan")
    with bare(cache, CURRENT, EXAMPLES, plan=str(tmp_path / "plan")) as connection:
        examples = connection.sql("FROM examples").to_arrow_table().to_pylist()
    stored = [pq.read_table(f"{cache.path}/{e['_path']}")["id"][e["_row"]].as_py() for e in examples]
    assert stored == [example["id"] for example in examples] == [example["id"] for example in plan]


def test_every_manifest_fits_the_schema(cache, tmp_path):
    cache.build(todo(5), lambda items: 1 / 0, on_error="record")
    snapshot = cache.build(todo(5), encode, force="again", stamp="domain").snapshot
    fetch = {"y": fc.Fetch("c", "frames", span=(0, 1), pad=-np.inf)}
    plan = fc.plan("SELECT id, [domain] AS tags FROM c", tables={"c": snapshot}, fetch=fetch)
    fc.stages({"S1": fc.mix({"a": (plan, 1)}, rows=3)}).save(tmp_path / "plan")
    patterns = {
        "cache": "cache/cache.json",
        "version": "cache/versions/*",
        "commit": "cache/commits/*",
        "plan": "plan/*.json",
    }
    for kind, pattern in patterns.items():
        paths = list(tmp_path.glob(pattern))
        assert paths
        for path in paths:
            validate(json.loads(path.read_text()), kind)


@pytest.mark.parametrize(
    ("kind", "example"), list(zip(("cache", "version", "commit", "plan"), SHOWN, strict=True))
)
def test_the_examples_fit_the_schema_and_only_their_own(kind, example):
    validate(example, kind)
    with pytest.raises(jsonschema.ValidationError):
        validate(example, "version" if kind == "commit" else "commit")


def test_the_digest_vectors_are_those_that_are_written(tmp_path):
    (tmp_path / "cache.json").write_text(json.dumps(SHOWN[0]))
    cache = fc.Cache(tmp_path)
    with cache.writer() as writer:
        writer.add({"id": "a", "n": 7, "tags": ["é", None], "x": np.array([[1, -2]], np.float16)})
        writer.add({"id": "b", "n": None, "tags": [], "x": None})
    written = [digest.hex() for digest in pq.read_table(cache.merge().files[0])["_digest"].to_pylist()]
    assert written == re.findall(r'^\| `"[ab]"` .* `(\w{32})` \|$', SPEC, re.MULTILINE)
    records = bytes.fromhex(re.search(r"records are:\n\n```\n(.*?)```", SPEC, re.DOTALL)[1])
    assert xxhash.xxh3_128_hexdigest(records) == written[0]
    snapshot = json.loads((tmp_path / "versions/0000000001.json").read_text())["snapshot"]
    assert [snapshot[name] for name in ("content", "order")] == [
        SHOWN[1]["snapshot"][n] for n in ("content", "order")
    ]


def test_the_order_vectors_are_those_that_are_computed():
    vectors = dict(re.findall(r"^\| `((?:key|permute|rand)\(.*?)`.* \| `(.*)` \|$", SPEC, re.MULTILINE))
    computed = {
        "key(0)": hex(key_of(0)[0]),
        "key(7, 1, 0, 0)": hex(key_of(7, 1, 0, 0)[0]),
        "permute(i, 10, key(7, 1, 0, 0))": " ".join(map(str, permute(np.arange(10), 10, key_of(7, 1, 0, 0)))),
        "permute(i, 1000000000, key(0, 0, 0, 0))": " ".join(
            map(str, permute(np.array([0, 1, 999_999_999]), 10**9, key_of(0, 0, 0, 0)))
        ),
    }
    for call in ("rand(0)", "rand(0, 'a')", "rand(7, 'é', 12, NULL)"):
        computed[call] = str(fc.query(f"SELECT {call}")[0][0].as_py())
    assert vectors == computed
