"""A plan's scratch files: who shares them, and what outlives them."""

import copy
import multiprocessing
import os
import pickle
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import psutil
import pytest

import featcache as fc
from featcache.format.memory.mapped_table import for_workers

ROWS = 5000


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    cache = fc.Cache(
        tmp_path_factory.mktemp("c"), key="id", columns={"id": int, "x": fc.Tensor("int32", ["T"])}
    )
    with cache.writer() as writer:
        writer.add_batch({"id": np.arange(ROWS), "x": np.arange(2 * ROWS, dtype=np.int32).reshape(-1, 2)})
    cache.merge()
    return cache.path


def plans_of(path):
    """Plans of each kind, too large to be held in memory, and ready for a shuffle."""
    stored = fc.open(path).plan()
    query = fc.plan("SELECT id, x FROM c ORDER BY id DESC", tables={"c": fc.open(path)})
    backwards = np.arange(ROWS)[::-1]
    steps = query.unnest("x")
    plans = [stored, query, stored.select(backwards), query.select(backwards), steps, steps.select(backwards)]
    plans.append(fc.mix({"a": (steps, 1)}, rows=ROWS))
    for plan in plans:
        plan._examples.prepare()
    return plans


def summary(plans):
    return [(plan.fingerprint, plan.batches(batch_size=9, shuffle="full")[3]["x"].tolist()) for plan in plans]


def test_a_pickled_plan_outlives_the_process_that_made_it(path, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    code = (
        "import pickle, sys, test_pickling as t; sys.stdout.buffer.write(pickle.dumps(t.plans_of(sys.argv[1])))"
    )
    pickled = subprocess.check_output([sys.executable, "-c", code, path], cwd=os.path.dirname(__file__))
    assert not os.listdir(tmp_path)
    assert summary(pickle.loads(pickled)) == summary(plans_of(path))


def test_workers_are_sent_paths_and_a_whole_snapshot_pickles_small_for_anyone(path):
    plans = plans_of(path)
    with for_workers():
        sent = [pickle.dumps(plan) for plan in plans]
    assert max(map(len, sent)) < 8 * ROWS / 2 and len(pickle.dumps(plans[0])) < 8 * ROWS / 2
    assert copy.deepcopy(plans[1])._examples.table is plans[1]._examples.table
    expected, received = summary(plans), [pickle.loads(each) for each in sent]
    del plans
    # Their files are gone now, so workers of this worker get copies.
    with for_workers():
        assert summary(received) == summary(pickle.loads(pickle.dumps(received))) == expected


def keep(plans):
    global KEPT
    KEPT = plans


def look(folder):
    return (
        summary(KEPT),
        [area.path for area in psutil.Process().memory_maps() if area.path.startswith(folder)],
        KEPT[1],
    )


@pytest.mark.skipif(sys.platform != "linux", reason="It reads a process's maps.")
def test_a_spawned_child_maps_its_parents_files_and_can_send_a_plan_back(path, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.syspath_prepend(os.path.dirname(__file__))
    plans = plans_of(path)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), keep, [plans]) as pool:
        found, maps, returned = pool.submit(look, str(tmp_path.resolve())).result()
    assert found == summary(plans) and len(maps) > len(plans) and summary([returned]) == found[1:2]


def test_many_plans_share_one_descriptor_and_each_frees_its_files(path, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    stored, before = fc.open(path).plan(), psutil.Process().num_fds()
    plans = [stored.select(np.arange(ROWS)[::-1]) for _ in range(30)]
    assert psutil.Process().num_fds() <= before + 1
    assert len(list(tmp_path.glob("*/*"))) == 30
    del plans[1:]
    assert len(list(tmp_path.glob("*/*"))) == 1
    del plans
    assert not os.listdir(tmp_path)
