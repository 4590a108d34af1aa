"""How far a cache is, as any process can see it. Nothing is written."""

from __future__ import annotations

import json
import time
from collections import Counter
from dataclasses import dataclass, fields
from typing import Any

import pyarrow as pa

from featcache.format.errors import some_rows
from featcache.format.manifests.header import CacheHeader
from featcache.format.manifests.state import State, from_state
from featcache.readers.display import notebook
from featcache.readers.state.heartbeats import HeartbeatMonitor
from featcache.sql.ledger.focus import focus_on
from featcache.sql.ledger.ledger import Ledger, open_ledger


@dataclass(frozen=True, slots=True)
class Status:
    """How far a cache is. Each wanted key is `done` (it has a committed row), `skipped` or `missing`.

    `failed` counts the missing keys that a build has tried, and `unexpected` the stored keys that are not wanted.
    """

    version: int
    complete: bool
    """Whether every wanted key has a row or is skipped, and `fc.open` serves those rows."""
    done: int
    missing: int
    failed: int
    unexpected: int
    partitions: list[dict[str, Any]]
    """`partition` (its values, or None where they are not known yet), `done`, `missing` and `failed`."""
    writers: list[dict[str, Any]]
    """`writer`, `committed` rows, whether it is `active` in a build, and then its `rate` and `seconds_left`."""
    failures: pa.Table
    """The key columns, `_error` and `_writer`."""
    skipped: int = 0
    skips: pa.Table = None
    """The skipped keys: the key columns and `_reason`."""

    def __repr__(self) -> str:
        """Tables are shown by their first rows, since pyarrow would print control characters in keys and reasons."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        shown = (
            f"{n}=[{some_rows(v)}]" if isinstance(v, pa.Table) else f"{n}={v!r}" for n, v in values.items()
        )
        return f"Status({', '.join(shown)})"

    def _repr_html_(self) -> str:
        return notebook.status_html({field.name: getattr(self, field.name) for field in fields(self)})


def status(header: CacheHeader) -> Status:
    return from_state(header, _status_of)


def _status_of(state: State) -> Status:
    header = state.header
    with open_ledger(state, focus_on(state)) as ledger:
        missing = ledger.find_missing()
        ledger.run("choose", prefer="error")
        ledger.run("chosen")
        counts = ledger.row("counts")
        partitions = ledger.table("by_partition").to_pylist()
        failures = ledger.keys("failed", ("_error", pa.string()), ("_writer", pa.string()))
        skips = ledger.skips().drop_columns("_base")
    names = header.schema.partition_by
    for at, row in enumerate(partitions):
        text = row.pop("_partition")
        values = dict(zip(names, json.loads(text), strict=True)) if text else None if names else {}
        partitions[at] = {"partition": values, **row}
    complete = state.head.complete and not missing and not counts["unexpected"]
    complete &= state.head.closed or not state.unmerged
    writers = _writers(ledger, missing - counts["failed"])
    return Status(
        state.head.version,
        complete,
        missing=missing,
        partitions=partitions,
        writers=writers,
        failures=failures,
        skips=skips,
        **counts,
    )


def outstanding(header: CacheHeader, rank: int, ranks: int) -> pa.Table:
    """One rank's share of the missing keys and the rest of their groups."""

    def keys(state: State) -> pa.Table:
        with open_ledger(state, focus_on(state)) as ledger:
            ledger.find_missing()
            return ledger.keys("outstanding", rank=rank, ranks=ranks)

    return from_state(header, keys)


def _writers(ledger: Ledger, left: int) -> list[dict[str, Any]]:
    """The entries of `Status.writers`. `left` is the number of rows that are still to be committed."""
    store = ledger.header.store
    files = ledger.files.table
    committed = Counter[str]()
    for writer, rows in zip(files["writer"].to_pylist(), files["rows"].to_pylist(), strict=True):
        if writer is not None:
            committed[writer] += rows
    watch = HeartbeatMonitor(store)
    active: dict[str, dict[str, Any]] = {}
    for job in store.names("work") if store.listable else []:
        for number in filter(str.isdigit, store.names(f"work/{job}")):
            active |= watch.busy(f"work/{job}/{number}/members", now=time.time())
    # Work is shared out as it goes, so all writers finish together.
    rate = sum(report.get("rate", 0) for report in active.values())
    left = max(0, left - sum(report.get("uncommitted", 0) for report in active.values()))
    return [
        {
            "writer": name,
            "committed": committed[name],
            "active": name in active,
            "rate": active[name].get("rate") if name in active else None,
            "seconds_left": left / rate if rate and name in active else None,
        }
        for name in sorted({*committed, *active})
    ]
