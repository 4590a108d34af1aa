"""What a round's leader does: compare the work list with the cache, then deal out what is left, or merge."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa

from featcache.format.manifests.lists import ListFile, write_list
from featcache.format.manifests.skips import publish_skips, read_skips
from featcache.format.manifests.state import state_at
from featcache.format.manifests.versions import Version, advance
from featcache.readers.state.open_snapshot import is_settled
from featcache.sql.ledger.focus import focus_on
from featcache.sql.ledger.ledger import Ledger, open_ledger
from featcache.writers.build.first_build import first_merge, lacks_every_key
from featcache.writers.intake.work_list import WorkList
from featcache.writers.upkeep.merge import merged
from featcache.writers.upkeep.repair import repairing
from featcache.writers.upkeep.rewrite import ThinnedFiles
from featcache.writers.upkeep.wanted_keys import pieces_in

WORK = pa.schema([("_at", pa.int64()), ("_first", pa.bool_())])
"""A key by its rank in the work list, and whether it is the first of its group."""
UNITS = 2_048
MOST_UNIT_ROWS = 16_384


@dataclass(frozen=True, slots=True)
class Round:
    """With no `work`, the build is over, and `version` is complete unless keys failed or are other builds'."""

    version: int
    unnamed: int = 0
    failed: int = 0
    complete: bool = False
    work: ListFile | None = None
    fresh: int = 0
    """How many rows of `work` have not failed before. Those rows come first."""
    units: list[int] = field(default_factory=list)
    """Unit i is rows `units[i]` to `units[i + 1]` of `work`."""
    company: list[str] = field(default_factory=list)
    """The writers of this build's earlier rounds, whose failures are not tried again."""
    declared: int = -1
    """The version at which this build last made sure that its keys are wanted."""
    skipped: int = 0
    """How many keys of the work list are skipped. They are neither in `work` nor among the `failed`."""


def find_work(
    work: WorkList, folder: str, batch_size: int, company: Collection[str], most_failed: int = 0
) -> Round:
    """Damage that is known, or that is met on the way, is repaired first.

    The keys that `company` failed on become skips when no other work is left, if they are at most `most_failed`
    and the cache has a row. Until then they are only failures, so a build that stops early leaves no such skip.
    """
    header = work.header
    found: list[Round] = []
    copies = ThinnedFiles()

    def change(head: Version) -> Version:
        state = state_at(header, head)
        if lacks_every_key(state, work):
            everything = Round(head.version, fresh=len(work), company=sorted(company))
            found.append(_with_units(everything, work, _all_of(work), len(work), folder, batch_size))
            return head
        following = first_merge(state, work) or head
        if following is head and not is_settled(state):
            with open_ledger(state, focus_on(state)) as ledger:
                if ledger.find_missing():
                    found.append(dealt := _dealt(ledger, work, folder, batch_size, company))
                    if dealt.work or not 0 < dealt.failed <= most_failed or not ledger.row("any_row")["found"]:
                        return head
                    publish_skips(header, min(company), ledger.skips("given_up"))
                else:
                    following = merged(ledger, "error", copies)
            if following is head:
                return change(head)
        found.append(completed(following, work))
        return following

    repairing(header, lambda: advance(header, change))
    return found[-1]


def completed(version: Version, work: WorkList) -> Round:
    header = work.header
    rows = version.snapshot.index.rows if version.snapshot else 0
    skips = read_skips(header, version.snapshot)
    key = list(header.schema.key)
    named = 0
    if len(skips):
        keys = work.table.select(key).cast(header.schema.key_fields)
        named = len(keys.join(skips.select(key), key, join_type="left semi", use_threads=False))
    return Round(version.version, unnamed=max(0, rows + len(skips) - len(work)), complete=True, skipped=named)


def _dealt(ledger: Ledger, work: WorkList, folder: str, batch_size: int, company: Collection[str]) -> Round:
    fields = pa.schema(
        [*work.header.schema.key_fields, ("_stamp", pa.string()), ("_at", pa.int64()), ("_place", pa.int64())]
    )
    todo = (
        pa.table([*work.keys(at).columns, work.stamps_at(at), ranks, at], fields.names)
        for ranks, at in pieces_in(work, ledger.focus)
    )
    ledger.load("todo", fields, todo)
    ledger.run("find_work", company=sorted(company))
    counts = ledger.row("work_counts", rows=len(work))
    head = ledger.state.head
    found = Round(
        head.version, counts["unnamed"], counts["failed"], company=sorted(company), skipped=counts["skipped"]
    )
    if not counts["rows"]:
        return found
    found = replace(found, fresh=counts["fresh"])
    return _with_units(found, work, ledger.stream("work", WORK), counts["rows"], folder, batch_size)


def _all_of(work: WorkList) -> Iterator[pa.Table]:
    """Rows of `WORK` for a work list without groups, in its own order."""
    ranks = None if work.by_key is None else np.argsort(work.by_key)
    for some, _ in work.pieces():
        yield pa.table([some if ranks is None else ranks[some], np.ones(len(some), bool)], schema=WORK)


def _with_units(
    found: Round, work: WorkList, tables: Iterable[pa.Table], rows: int, folder: str, batch_size: int
) -> Round:
    """Write the `rows` rows of `WORK` that are in `tables`, and cut them into units."""
    size = batch_size * max(1, min(rows // UNITS, MOST_UNIT_ROWS) // batch_size)
    units = [0]
    listed = write_list(work.header.store, WORK, _cut(tables, size, units), folder=folder)
    return replace(found, work=listed, units=[*units, listed.rows])


def _cut(tables: Iterable[pa.Table], size: int, units: list[int]) -> Iterator[pa.Table]:
    """Pass `tables` on, and add to `units` where each begins: whole groups, of at most `size` rows if they allow."""
    rows = newest = 0
    for table in tables:
        # Where groups begin. The last group of the tables before may go on in this one.
        starts = np.append(newest, rows + np.flatnonzero(np.array(table["_first"])))
        rows += len(table)
        newest = int(starts[-1])
        while rows - units[-1] > size and newest > units[-1]:
            following, farthest = np.searchsorted(starts, [units[-1], units[-1] + size], "right") - [0, 1]
            units.append(int(starts[max(following, farthest)]))
        yield table
