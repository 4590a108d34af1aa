"""How the processes of a build share its work, with no rank and no collective call.

A build goes in rounds, each a folder under `work/`. One process leads: it surveys the cache and publishes
units. All claim units by create-if-absent. A round is over when no live process is busy in it; what the dead
and the stuck left undone, the next survey finds. Losing any of these files only costs work done twice.
"""

from __future__ import annotations

import contextlib
import json
import random
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict
from typing import Any

import numpy as np

from featcache.format.errors import CorruptError
from featcache.format.header import Home
from featcache.format.lists import ListFile, ListReader
from featcache.format.rows import Flags, Ints, ints_of
from featcache.format.storage import StorageError
from featcache.format.versions import Version
from featcache.readers.grouped import GroupedTable
from featcache.writers.survey import WORK, Round
from featcache.writers.team import Watch, heartbeat

CHECK_SECONDS = 0.5
LONGEST_PAUSE = 2.0


def pauses() -> Iterator[None]:
    """Wait a little between looks, and longer the longer it has taken."""
    started = time.monotonic()
    while True:
        yield
        time.sleep(min(LONGEST_PAUSE, 0.01 + (time.monotonic() - started) / 10))


class Rounds:
    """One process's view of the rounds of one job."""

    def __init__(self, home: Home, job: str, name: str, head: Version) -> None:
        self._store, self._job, self._name, self._watch = home.store, f"work/{job}", name, Watch(home.store)
        self._random = random.Random(name)
        self._led = False
        self.number = self._newest() or 1
        found = self._published()
        if found and not (found.work and found.invalidated == head.invalidated and self._is_alive()):
            self.number += 1

    @property
    def folder(self) -> str:
        return f"{self._job}/{self.number}"

    def attending(self, report: Callable[[], dict[str, Any]]) -> contextlib.AbstractContextManager[None]:
        return heartbeat(self._store, f"{self.folder}/members/{self._name}.json", report)

    def members(self) -> list[str]:
        return [
            name.removesuffix(".json") for name in self._store.names(f"{self.folder}/members") if name[0] != "."
        ]

    def encoded_by_others(self) -> int:
        paths = [f"{self.folder}/members/{name}.json" for name in self.members() if name != self._name]
        return sum(report.get("in_round", 0) for report in self._store.each(self._watch.report, paths))

    def begin(self, lead: Callable[[], Round], *, wait: bool) -> Round | None:
        """The round, made by this process or another. None if a later one has begun, or unless `wait`."""
        self._led = False
        for _ in pauses():
            names = self._store.names(self.folder)
            if "round.json" in names:
                return self._published()
            if self._newest() > self.number:
                break
            attempts = sum(name.startswith("lead-") for name in names)
            leader = self._watch.report(f"{self.folder}/lead-{attempts - 1}").get("name") if attempts else None
            if leader and leader != self._name and any(self._watch.busy(f"{self.folder}/members", leader)):
                if wait:
                    continue
                break
            if self._claim(f"lead-{attempts}") and "round.json" not in self._store.names(self.folder):
                found, self._led = lead(), True
                with contextlib.suppress(StorageError):
                    self._store.publish(
                        f"{self.folder}/round.json", json.dumps(asdict(found)).encode(), durable=False
                    )
                for name in self._store.names(self._job):
                    if name.isdigit() and int(name) < self.number - bool(found.work):
                        self._store.clear(f"{self._job}/{name}")
                return self._published() or found
        return None

    def units(self, found: Round) -> Iterator[tuple[int, Ints, Flags]]:
        """Claim units while there are any: each one's first row, its keys' ranks, and where its groups begin."""
        assert found.work is not None
        total, checked = len(found.units) - 1, time.monotonic()
        unit = 0 if self._led else self._random.randrange(total)
        with contextlib.suppress(CorruptError, FileNotFoundError):
            table = GroupedTable.of_list(self._store, ListReader(self._store, found.work, WORK))
            while True:
                if time.monotonic() - checked > CHECK_SECONDS:
                    self._store.stat(found.work.path)
                    if self._newest() > self.number:
                        return
                    checked = time.monotonic()
                if unit < total and self._claim(f"units/{unit}"):
                    rows = table.take(np.arange(*found.units[unit : unit + 2]))
                    yield found.units[unit], ints_of(rows["_at"]), np.array(rows["_first"])
                    unit += 1
                    continue
                free = np.ones(total, bool)
                free[
                    [
                        int(n)
                        for n in self._store.names(f"{self.folder}/units")
                        if n.isdigit() and int(n) < total
                    ]
                ] = False
                if not free.any():
                    return
                unit, checked = int(self._random.choice(np.flatnonzero(free))), 0

    def is_over(self) -> bool:
        return self._newest() > self.number or not any(self._watch.busy(f"{self.folder}/members"))

    def go_on(self) -> None:
        self.number = max(self.number + 1, self._newest())

    def leave(self) -> None:
        """After the last round. Its outcome stays for as long as anyone else may look for it."""
        if set(self.members()) <= {self._name}:
            self._store.clear(self._job)

    def _newest(self) -> int:
        return max((int(name) for name in self._store.names(self._job) if name.isdigit()), default=0)

    def _is_alive(self) -> bool:
        path = f"{self.folder}/clock-{self._name}"
        with contextlib.suppress(FileNotFoundError, StorageError):
            self._store.put(path, b"")
            return any(self._watch.busy(f"{self.folder}/members", now=self._store.stat(path).modified))
        return False

    def _claim(self, name: str) -> bool:
        return self._store.publish(
            f"{self.folder}/{name}", json.dumps({"name": self._name}).encode(), durable=False
        )

    def _published(self) -> Round | None:
        """None if there is none. One that a crash has emptied counts as the outcome of a build long ago."""
        try:
            document = json.loads(self._store.read(f"{self.folder}/round.json"))
            return Round(
                **document | {"work": document["work"] and ListFile.from_json(document["work"], "work")}
            )
        except FileNotFoundError:
            return None
        except (KeyError, TypeError, ValueError):
            return Round(-1, -1, 0)
