"""What a round's leader does: compare the work list with the cache, then deal out what is left, or merge."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa

from featcache.format.lists import ListFile, write_list
from featcache.format.state import state_at
from featcache.format.versions import Version, advance
from featcache.sql.ledger import Ledger, open_ledger
from featcache.writers.merging import is_settled, merged
from featcache.writers.repairing import repairing
from featcache.writers.work_list import WorkList

WORK = pa.schema([("_at", pa.int64()), ("_first", pa.bool_())])
"""A key by its rank in the work list, and whether it is the first of its group."""
UNITS = 2_048
MOST_UNIT_ROWS = 16_384


@dataclass(frozen=True, slots=True)
class Round:
    """With no `work`, the build is over, and `version` is complete unless keys failed or are other builds'."""

    version: int
    invalidated: int
    unnamed: int
    failed: int = 0
    complete: bool = False
    work: ListFile | None = None
    fresh: int = 0
    """So many rows of `work` have not failed before. They come first."""
    units: list[int] = field(default_factory=list)
    """Unit i is rows `units[i]` to `units[i + 1]` of `work`."""
    company: list[str] = field(default_factory=list)
    """The writers of this build's earlier rounds, whose failures are not tried again."""


def survey(work: WorkList, folder: str, batch_size: int, company: Collection[str]) -> Round:
    """Damage that is known, or that is met on the way, is repaired first."""
    home, found = work.home, list[Round]()

    def change(head: Version) -> Version:
        state = state_at(home, head)
        if is_settled(state) and head.snapshot:
            found.append(
                Round(head.version, head.invalidated, max(0, head.snapshot.index.rows - len(work)), 0, True)
            )
            return head
        with open_ledger(state) as ledger:
            if ledger.find_missing():
                found.append(_dealt(ledger, work, folder, batch_size, company))
                return head
            following = merged(ledger, "error")
        rows = following.snapshot.index.rows if following.snapshot else 0
        found.append(Round(following.version, following.invalidated, max(0, rows - len(work)), 0, True))
        return following

    repairing(home, lambda: advance(home, change))
    return found[-1]


def _dealt(ledger: Ledger, work: WorkList, folder: str, batch_size: int, company: Collection[str]) -> Round:
    fields = pa.schema(
        [*work.home.schema.key_fields, ("_stamp", pa.string()), ("_at", pa.int64()), ("_place", pa.int64())]
    )
    todo = (
        pa.table([*work.keys(at).columns, work.stamps_at(at), ranks, at], fields.names)
        for ranks, at in work.pieces()
    )
    ledger.load("todo", fields, todo)
    ledger.run("find_work", company=sorted(company))
    counts, head = ledger.row("work_counts"), ledger.state.head
    found = Round(head.version, head.invalidated, counts["unnamed"], counts["failed"], company=sorted(company))
    if not counts["rows"]:
        return found
    size = batch_size * max(1, min(counts["rows"] // UNITS, MOST_UNIT_ROWS) // batch_size)
    units = [0]
    listed = write_list(work.home.store, WORK, _cut(ledger.stream("work", WORK), size, units), folder=folder)
    return replace(found, work=listed, fresh=counts["fresh"], units=[*units, listed.rows])


def _cut(tables: Iterable[pa.Table], size: int, units: list[int]) -> Iterator[pa.Table]:
    """Pass `tables` on, and add to `units` where each begins: whole groups, of at most `size` rows if they allow."""
    offset, previous = 0, 0
    for table in tables:
        starts = np.append(previous, np.flatnonzero(np.array(table["_first"])) + offset)
        offset, previous = offset + len(table), int(starts[-1])
        while units[-1] + size < offset and previous > units[-1]:
            at = int(np.searchsorted(starts, units[-1] + size, "right")) - 1
            units.append(int(starts[at] if at >= 0 and starts[at] > units[-1] else starts[at + 1]))
        yield table
