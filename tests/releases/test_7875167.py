"""What commit 7875167 stored opens whole, and a program written against it gives the results that it gave."""

import json
import shutil
from pathlib import Path

import program_7875167 as program
import pytest

import featcache as fc
from featcache.torch import Dataset, Loader

STORED = Path(__file__).parent / "7875167"
EXPECTED = json.loads((STORED / "expected.json").read_text())


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(STORED, tmp_path / "stored")


def test_stored_caches_and_plans_give_the_same_fingerprints_orders_and_bytes(folder):
    assert program.observe(folder) == EXPECTED["seen"]


def test_the_program_builds_the_same_caches_today(tmp_path):
    program.main(tmp_path)
    assert json.loads((tmp_path / "expected.json").read_text())["seen"] == EXPECTED["seen"]


def test_stored_loader_states_continue_where_they_stopped(folder):
    for name, plan, options in program.streams(folder):
        loader = Loader(Dataset(plan, **options))
        loader.load_state_dict(EXPECTED["states"][name]["state"])
        assert program.positions(loader) == EXPECTED["states"][name]["rest"], name


def test_a_stored_cache_is_a_hit_and_can_be_extended_and_kept_up(folder):
    assert program.build(folder / "first", range(45)).encoded == 0
    assert program.build(folder / "first", range(50)).encoded == 5
    cache = fc.Cache(folder / "first")
    cache.delete([3])
    cache.compact()
    cache.gc(dry_run=False, retention_days=0)
    assert cache.verify(deep=True).ok
    assert sorted(example["id"] for example in fc.open(folder / "first").plan()) == [0, 1, 2, *range(4, 50)]
    saved = fc.Plan.load(folder / "windows")
    assert [saved.fingerprint, program.digest(saved.batches(batch_size=16))] == EXPECTED["seen"][
        "saved windows"
    ]
