"""`Cache.build`: bring the stored rows in line with a work list, and encode those that it lacks."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow.compute as pc

from featcache.format.errors import count, log
from featcache.format.manifests.header import CacheHeader
from featcache.format.manifests.versions import Version, read_head
from featcache.format.memory.rows import Flags
from featcache.sql.ledger.key_order import flags_of
from featcache.writers.build.copied_columns import CopiedColumns, Sources, WorkListColumns
from featcache.writers.build.recheck import USUAL_ROWS
from featcache.writers.build.run import Outcome, build_work
from featcache.writers.encode.calls import Caller
from featcache.writers.encode.loading import ItemLoader
from featcache.writers.encode.options import Settings
from featcache.writers.intake.stamps import FUNCTION, PLAIN, fields_of, forgotten, still_count
from featcache.writers.intake.work_list import Stamp, WorkList, read_work_list, scheme_for, stamped
from featcache.writers.progress import say
from featcache.writers.upkeep.holdings import Holdings, declared_scheme, force_floor, stamps_all_keys
from featcache.writers.upkeep.merge import merge
from featcache.writers.upkeep.repair import repairing
from featcache.writers.upkeep.wanted_keys import declaration


def build(header: CacheHeader, todo: Any, settings: Settings, loader: ItemLoader) -> tuple[Outcome, int]:
    """Returns the outcome, and how many rows `prune` has dropped."""
    work = read_work_list(header, todo, settings.keep_together)
    head = read_head(header)
    settings = replace(settings, stamp=_stamp(work, head, settings.stamp))
    work = stamped(work, settings.stamp, tolerant=settings.tolerant)
    adopted = pruned = 0
    restamps = work.stamps is not None and not stamps_all_keys(header, head, scheme_for(settings.stamp))
    if (restamps or settings.prune) and head.work_list != declaration(
        work, bool(settings.prune), settings.token
    ):
        held = repairing(header, lambda: Holdings.of(work))
        pruned = len(held.others) if settings.prune else 0
        if restamps:
            work = _with_plain_stamps(work, held)
            kept = held.bases >= force_floor(held.head, settings.force, settings.token)
            adopted = int((kept & flags_of(held.stamps.is_null())).sum())
    if adopted and settings.recheck is None:
        settings = replace(settings, recheck=USUAL_ROWS)
    outcome = build_work(work, settings, loader)
    if (sources := WorkListColumns(work)).names and outcome.complete:
        outcome = _followed(work, sources, settings, loader, outcome)
    if adopted:
        say_adopted(header.url, adopted)
    if pruned:
        say_pruned(header.url, pruned)
    if outcome.unnamed:
        others = count(outcome.unnamed, "other key")
        log.warning(
            "%s keeps %s that this work list does not name. prune=True would drop them.", header.url, others
        )
    return outcome, pruned


def _followed(
    work: WorkList, sources: Sources, settings: Settings, loader: ItemLoader, outcome: Outcome
) -> Outcome:
    """The outcome of a build after its copied columns have followed the work list."""

    def look() -> tuple[Holdings, Flags, Flags]:
        held = Holdings.of(work)
        current = held.held
        if work.stamps is not None:
            current = current & ~flags_of(pc.not_equal(held.stamps, work.stamps))
        return held, current, np.full(len(work), not outcome.reused)

    copied = CopiedColumns(work, sources, Caller(work, settings, loader), doubting=bool(settings.recheck))
    while outcome.complete and repairing(work.header, lambda: copied.follow(look)):
        if (head := merge(work.header, if_complete=True)).complete:
            outcome = replace(outcome, complete=head)
        else:
            again = build_work(work, replace(settings, force=settings.token, retry=False, recheck=0), loader)
            outcome = replace(
                again, encoded=outcome.encoded + again.encoded, reused=outcome.reused - again.encoded
            )
    return outcome


def say_adopted(url: str, rows: int) -> None:
    say(f"{url}: {count(rows, 'row')} had no stamp, and took on today's without being encoded again")


def say_pruned(url: str, rows: int) -> None:
    log.warning(
        "%s: prune=True dropped %s of other keys. Older versions keep them until gc.", url, count(rows, "row")
    )


def _stamp(work: WorkList, head: Version, given: Stamp) -> Stamp:
    """The stamp that was given, or else the one that the cache remembers."""
    if given is not None:
        return None if given is False else given
    scheme = declared_scheme(work.header, head) or ""
    names = fields_of(scheme)
    if scheme in (FUNCTION, PLAIN) or not set(names) <= set(work.table.column_names):
        raise forgotten(work.header.url, scheme)
    return list(names) or None


def _with_plain_stamps(work: WorkList, held: Holdings) -> WorkList:
    """`work`, in which a key keeps its stamp from release 0.2 for as long as its source still has that text."""
    assert work.plain_stamps is not None
    stored = pc.coalesce(held.declared("_stamp"), held.stamps)
    return replace(work, stamps=pc.if_else(still_count(stored, work.plain_stamps()), stored, work.stamps))
