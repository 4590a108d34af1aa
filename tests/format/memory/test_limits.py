"""A job's CPUs and memory are what its cgroups and its launcher leave it."""

import os

import pytest

from featcache.format.memory import limits

FIRST = (
    "4:memory:/job/step\n2:cpu,cpuacct:/job/step\n0::/",
    {
        "memory/job/memory.limit_in_bytes": "3000",
        "memory/job/step/memory.limit_in_bytes": "9223372036854771712",
        "cpu,cpuacct/cpu.cfs_quota_us": "-1",
        "cpu,cpuacct/cpu.cfs_period_us": "100000",
        "cpu,cpuacct/job/cpu.cfs_quota_us": "1250000",
        "cpu,cpuacct/job/cpu.cfs_period_us": "100000",
    },
)
SECOND = (
    "0::/job/step",
    {
        "job/memory.max": "4000",
        "job/step/memory.max": "max",
        "job/step/memory.high": "3000",
        "job/cpu.max": "max 100000",
        "job/step/cpu.max": "1250000 100000",
    },
)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Of its CPUs, 32 are allowed."""
    monkeypatch.setattr(limits, "CGROUPS", tmp_path)
    monkeypatch.setattr(limits, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(32)), raising=False)
    for name in (*limits.LOCAL_RANKS, "SLURM_CPUS_ON_NODE"):
        monkeypatch.delenv(name, raising=False)
    limits._cpu_quota.cache_clear()
    yield tmp_path
    limits._cpu_quota.cache_clear()


@pytest.mark.parametrize(("own", "files"), [FIRST, SECOND], ids=["v1", "v2"])
def test_the_tightest_cgroup_counts(machine, own, files):
    for name, text in (files | {"own": own}).items():
        (machine / name).parent.mkdir(parents=True, exist_ok=True)
        (machine / name).write_text(text + "\n")
    assert (limits.usable_cpus(), limits.usable_memory()) == (12, 3000)


def test_memory_that_programs_hold_is_not_counted(machine, monkeypatch):
    (machine / "meminfo").write_text("MemTotal:  9000 kB\nMemFree:  100 kB\nMemAvailable:   2000 kB\n")
    monkeypatch.setattr(limits, "MEMORY_INFO", machine / "meminfo")
    assert limits.usable_memory() == 2000 * 1024


@pytest.mark.parametrize(
    ("name", "ranks", "cpus"),
    [
        *[("LOCAL_WORLD_SIZE", *case) for case in (("8", 4), ("64", 1), ("0", 32), ("many", 32))],
        ("SLURM_STEP_TASKS_PER_NODE", "2,4(x3)", 8),
    ],
)
def test_the_ranks_on_a_host_share_its_cpus(machine, monkeypatch, name, ranks, cpus):
    monkeypatch.setenv(name, ranks)
    assert limits.usable_cpus() == cpus


@pytest.mark.parametrize(("granted", "cpus"), [("256", 32), ("128", 16), ("32", 4), ("512", 32)])
def test_slurm_tasks_that_are_bound_to_their_own_cpus_use_them_all(machine, monkeypatch, granted, cpus):
    monkeypatch.setenv("SLURM_STEP_TASKS_PER_NODE", "8")
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", granted)
    assert limits.usable_cpus() == cpus
