"""Notes of the keys whose batch broke the device, by which later processes find the one item that does it."""

from __future__ import annotations

import contextlib
import json
from dataclasses import dataclass

import xxhash

from featcache.format.errors import StorageError
from featcache.format.memory.rows import Ints
from featcache.format.storage.store import new_id
from featcache.writers.encode.options import Settings
from featcache.writers.intake.batch import key_values
from featcache.writers.intake.work_list import WorkList

FOLDER = ".suspects"
"""A hidden name, since the first items are tried before the cache exists, and a new cache needs an empty folder."""


@dataclass(frozen=True, slots=True)
class Suspicion:
    reason: str
    certain: bool
    """Whether the key broke the device for a second time, alone, in a process in which other items worked."""
    stamp: str | None
    """The stamp that the item had then, if it is known."""


class Suspects:
    """The notes are advisory. Losing one costs another restart."""

    def __init__(self, work: WorkList, settings: Settings) -> None:
        self._work = work
        self._store = work.header.store
        # A run that adds `retry` or `force` says that something was corrected, and so ignores earlier runs' notes.
        self._options = bool(settings.retry), settings.token
        self._known: dict[str, Suspicion] | None = None

    def refresh(self) -> None:
        self._known = None

    def among(self, ordinals: Ints) -> dict[int, Suspicion]:
        """The suspicions of these rows of the work list, by ordinal."""
        if self._known is None:
            self._known = self._read()
        if not self._known:
            return {}
        marks = zip(ordinals.tolist(), self._marks(ordinals), strict=True)
        return {ordinal: self._known[mark] for ordinal, mark in marks if mark in self._known}

    def note(self, ordinals: Ints, suspicion: Suspicion) -> None:
        document = {"keys": self._marks(ordinals), "reason": suspicion.reason}
        content = json.dumps(document | {"certain": suspicion.certain, "stamp": suspicion.stamp})
        with contextlib.suppress(StorageError):
            self._store.put(f"{FOLDER}/{new_id()}.json", content.encode())

    def clear(self) -> None:
        if self._known:
            self._store.clear(FOLDER)

    def _marks(self, ordinals: Ints) -> list[str]:
        keys = key_values(self._work.keys(ordinals))
        return [xxhash.xxh3_64_hexdigest(ascii((key, self._options)).encode()) for key in keys]

    def _read(self) -> dict[str, Suspicion]:
        known: dict[str, Suspicion] = {}
        for name in sorted(self._store.names(FOLDER)) if self._store.listable else []:
            with contextlib.suppress(FileNotFoundError, StorageError, KeyError, TypeError, ValueError):
                note = json.loads(self._store.read(f"{FOLDER}/{name}"))
                suspicion = Suspicion(str(note["reason"]), note["certain"] is True, note["stamp"])
                known |= dict.fromkeys(note["keys"], suspicion)
        return known
