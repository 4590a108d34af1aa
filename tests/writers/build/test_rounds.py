"""Claims of units, one by one and in runs."""

import itertools
import math

import numpy as np
import pyarrow as pa
import pytest

from featcache.format.manifests.lists import write_list
from featcache.writers.build.find_work import WORK, Round
from featcache.writers.build.rounds import RUN_UNITS, Rounds

UNITS = 5 * RUN_UNITS + 3


def claimers(cache, rates):
    members = [Rounds(cache._header, "job", f"member-{number}") for number in range(len(rates))]
    table = pa.table([np.arange(2 * UNITS), np.ones(2 * UNITS, bool)], schema=WORK)
    work = write_list(cache._header.store, WORK, [table], folder=members[0].folder)
    found = members[0].begin(lambda: Round(1, work=work, units=list(range(0, 2 * UNITS + 1, 2))), wait=True)
    return [member.units(found, lambda rate=rate: rate) for member, rate in zip(members, rates, strict=True)]


@pytest.mark.parametrize("rates", [(0, 0), (math.inf, 0), (0, math.inf, 0), (math.inf, math.inf)])
def test_quick_and_slow_processes_get_each_unit_once(cache, rates):
    turns = list(itertools.zip_longest(*claimers(cache, rates)))
    assert all(turns[0])
    claimed = sorted((first, ranks.tolist()) for turn in turns for first, ranks, _ in filter(None, turn))
    assert claimed == [(first, [first, first + 1]) for first in range(0, 2 * UNITS, 2)]


@pytest.mark.parametrize(("rate", "files"), [(math.inf, 0), (0, UNITS)])
def test_only_a_slow_process_makes_a_file_for_each_unit(cache, rate, files):
    (units,) = claimers(cache, [rate])
    assert len(list(units)) == UNITS
    assert len(cache._header.store.names("work/job/1/units")) == files


def test_a_run_whose_file_a_crash_has_emptied_is_left_to_the_next_round(cache):
    (units,) = claimers(cache, [0])
    for name in ("runs/1", f"units/{RUN_UNITS}"):
        cache._header.store.put(f"work/job/1/{name}", b"")
    assert len(list(units)) == UNITS - RUN_UNITS
