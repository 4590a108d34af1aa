"""DuckDB's threads, signals during its work, and running out of room."""

import signal
import sys
import threading

import pytest

import featcache as fc
from featcache.sql.engine import Engine

ENDLESS = "SELECT n FROM range(10_000_000_000_000) t(n) WHERE n < 600_000 OR md5(n::VARCHAR) = ''"


def test_no_more_threads_than_the_job_was_given(monkeypatch):
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "1")
    for bounded in True, False:
        with Engine(bounded=bounded) as engine:
            assert engine.value("SELECT current_setting('threads')") == 1


@pytest.mark.parametrize("run", [fc.query, fc.plan, lambda sql: fc.plan(f"SELECT max(n) FROM ({sql})")])
@pytest.mark.parametrize(
    ("handler", "raised"),
    [(signal.default_int_handler, KeyboardInterrupt), (lambda *_: sys.exit(99), SystemExit)],
)
def test_what_a_signal_handler_raises_ends_an_endless_query_and_comes_out_as_it_is(run, handler, raised):
    run("SELECT 1 AS n")
    before = signal.signal(signal.SIGUSR1, handler)
    timer = threading.Timer(0.3, signal.pthread_kill, [threading.main_thread().ident, signal.SIGUSR1])
    try:
        with pytest.raises(raised) as caught:
            timer.start()
            run(ENDLESS)
    finally:
        timer.join()
        signal.signal(signal.SIGUSR1, before)
    assert getattr(caught.value, "code", 99) == 99
    assert "featcache-duckdb" not in [thread.name for thread in threading.enumerate()]


def test_running_out_of_room_names_the_remedy_and_a_query_that_only_says_so_does_not(monkeypatch):
    for rows in 1, 600_000:
        with pytest.raises(fc.PlanError, match="Out of Memory"):
            fc.plan(f"SELECT if(n = {rows}, error('Out of Memory Error'), 0) AS x FROM range({rows} + 1) t(n)")
    monkeypatch.setenv("FEATCACHE_MEMORY_LIMIT", "20MB")
    for run in fc.query, fc.plan:
        with pytest.raises(fc.CacheError, match="ran out of room.*FEATCACHE_MEMORY_LIMIT"):
            run("SELECT list(n) AS x FROM range(30_000_000) t(n)")


@pytest.mark.skipif(sys.platform != "linux", reason="It needs /dev/full.")
def test_a_full_disk_is_running_out_of_room():
    with pytest.raises(fc.CacheError, match="ran out of room"), Engine() as engine:
        engine.run("COPY (FROM range(10)) TO '/dev/full' (FORMAT csv, USE_TMP_FILE false)")
