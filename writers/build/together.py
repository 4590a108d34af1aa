"""Jobs beside the encoding that processes which call together do only once: one does it for all, or each a part."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

import numpy as np
import pyarrow as pa

from featcache.format.errors import StorageError
from featcache.format.manifests.header import CacheHeader
from featcache.format.manifests.lists import write_list
from featcache.format.memory.rows import Ints
from featcache.writers.build.find_work import WORK, Round
from featcache.writers.build.heartbeats import member_name
from featcache.writers.build.rounds import Rounds, pauses


def is_writable(header: CacheHeader) -> bool:
    try:
        # A name for each process, since some object stores allow one write a second to a name.
        header.store.put(probe := f"work/probe-{member_name()}", b"")
        header.store.delete(probe)
    except StorageError:
        return False
    return True


def once(header: CacheHeader, job: str, task: Callable[[], None]) -> None:
    """Run `task`, or wait for a live process that is running it for the same `job`. Look at its effect afterwards."""

    def lead() -> Round:
        task()
        return Round(0)

    rounds = Rounds(header, job, member_name())
    with rounds.attending(dict):
        rounds.begin(lead, wait=True)
    rounds.leave(())


def shared(
    header: CacheHeader, job: str, numbers: Ints, unit: int, task: Callable[[Ints], bytes]
) -> Iterator[bytes]:
    """Deal `numbers` in units to the processes that have the same `job`, and give the results of `task` from all.

    The numbers are those of the process that came first. A unit whose process has died has no result.
    """
    store = header.store
    rounds = Rounds(header, job, member_name())

    def lead() -> Round:
        table = pa.table([numbers, np.ones(len(numbers), bool)], schema=WORK)
        listed = write_list(store, WORK, [table], folder=rounds.folder)
        return Round(0, work=listed, units=[*range(0, len(numbers), unit), len(numbers)])

    def result(name: str) -> bytes:
        with contextlib.suppress(FileNotFoundError):
            return store.read(f"{rounds.folder}/results/{name}")
        return b""

    with rounds.attending(dict):
        found = rounds.begin(lead, wait=True)
        for first, some, _ in rounds.units(found) if found and found.work else ():
            store.publish(f"{rounds.folder}/results/{first}", task(some), durable=False)
    next(True for _ in pauses() if rounds.is_over())
    yield from store.each(result, [name for name in store.names(f"{rounds.folder}/results") if name.isdigit()])
    rounds.leave(())
