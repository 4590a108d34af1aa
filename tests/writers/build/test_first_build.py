"""The first build of a cache needs no DuckDB, and stores what the ledger would."""

import numpy as np
import pyarrow.parquet as pq
import pytest
from support import assert_holds, encode, row, todo

import featcache as fc
from featcache.format.manifests.versions import read_head, read_version
from featcache.sql.engine import Engine
from featcache.writers.build import first_build

WORDS = ["b", "é", "", "Z", "aa", "a", "\U0001f600", "\uffff"]
CASES = {
    "sorted": ({"key": "n"}, {"n": list(range(8))}, {}),
    "stamped": ({"key": "n"}, {"n": [3, -1, 7, 0, 5, 2, 9, 8], "w": WORDS}, {"stamp": "w", "prune": True}),
    "two keys": ({"key": ["w", "n"], "partition_by": "n"}, {"w": WORDS, "n": [1, 0] * 4}, {}),
}


def history(path, declaration, work, options):
    """The order of the encoder's items, and each version with its lists, without the names that are random."""
    columns = {name: type(values[0]) for name, values in work.items()} | {"x": fc.Tensor("int64", [1])}
    cache = fc.Cache(path, columns=columns, **declaration)
    seen = []

    def numbered(items):
        seen.append(items)
        return {"x": np.full((len(items), 1), len(seen))}

    cache.build(work, numbered, batch_size=3, commit_seconds=0, **options)
    head = read_head(cache._header)
    versions = [read_version(cache._header, number) for number in range(1, head.version + 1)]
    facts = [
        (v.operation, v.closed, v.work_list, v.invalidated, v.forced, v.complete, v.pending) for v in versions
    ]
    snapshot = head.snapshot
    lists = [pq.read_table(path / each.path).to_pylist() for each in (head.keys, snapshot.index)]
    return seen, facts, lists, snapshot.content, snapshot.order, snapshot.skipped, snapshot.extends


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_a_first_build_stores_what_the_ledger_would(tmp_path, monkeypatch, case):
    with monkeypatch.context() as patch:
        patch.setattr(Engine, "__init__", lambda *_: pytest.fail("DuckDB was started."))
        quick = history(tmp_path / "quick", *case)
    monkeypatch.setattr(first_build, "MOST_KEYS", 0)
    assert quick == history(tmp_path / "ledger", *case)


@pytest.mark.parametrize("written", [[0, 1, 9], [0, 1]], ids=["an unexpected key", "a key twice"])
def test_the_right_number_of_wrong_rows_is_no_snapshot(cache, written):
    cache.expect(todo(3))
    for keys in (written, [1] if len(written) == 2 else []):
        with cache.writer() as writer:
            writer.add_batch([row(key) for key in keys])
    report = cache.build(todo(3), encode, prune=True)
    assert report.encoded == 1
    assert_holds(report.snapshot, [0, 1, 2])
