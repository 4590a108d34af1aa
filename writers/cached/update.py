"""Making a cache hold what encoding a dataset now would give: compare, recheck, revise, build, and look again."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from featcache.format.errors import ConflictError, CorruptError, count, some_rows
from featcache.format.manifests.versions import Parent, read_head
from featcache.format.memory.digest import hashed
from featcache.format.memory.rows import Flags, Ints, one_array
from featcache.readers.plans.dataset_rows import DatasetRows
from featcache.readers.snapshot.reader import SnapshotReader
from featcache.readers.state.open_snapshot import open_snapshot
from featcache.sql.ledger.key_order import flags_of
from featcache.writers.build.copied_columns import CopiedColumns, Sources
from featcache.writers.build.failure_limit import most_failed, too_many
from featcache.writers.build.from_work_list import say_adopted, say_pruned
from featcache.writers.build.recheck import Sizes, candidates, compare
from featcache.writers.build.run import Outcome, report_nothing_to_do
from featcache.writers.build.together import is_writable, once
from featcache.writers.cached.comparison import Comparison
from featcache.writers.cached.item_stamps import ItemStamps, spread
from featcache.writers.encode.calls import Caller, Skip, reason_of
from featcache.writers.encode.options import Settings
from featcache.writers.intake.stamps import WHOLE_ITEM, scheme_of, still_count
from featcache.writers.intake.work_list import WorkList
from featcache.writers.progress import say
from featcache.writers.upkeep.holdings import Holdings, force_floor, taken
from featcache.writers.upkeep.lineage import record_parents
from featcache.writers.upkeep.merge import merge
from featcache.writers.upkeep.repair import repairing
from featcache.writers.upkeep.revision import revise
from featcache.writers.upkeep.wanted_keys import cut_group

MOST_LOOKS = 16
RESUMING_ITEMS = 32
"""After a kill, so many stored items are compared before the missing ones are encoded."""


@dataclass(frozen=True, slots=True)
class PreparedCall:
    """What one call of `fc.cached` has at hand."""

    work: WorkList
    settings: Settings
    caller: Caller
    build: Callable[[Settings], Outcome]
    stamps: ItemStamps | None
    """None for `stamp=False`."""
    stamps_by: Callable[[str], ItemStamps | None]
    """Gives the items' stamps in another scheme, if it can be repeated."""
    plain_stamps: pa.Array
    """The stamps that release 0.2 would give the items, or None if the cache has none of those."""
    fields: Sources | None
    """What stored columns may be copies of."""
    sizes: Sizes | None
    """Gives the sizes of the items at some ordinals, if those are known without reading the items."""
    created: bool
    """Whether this call has just made the cache, and so has tried the dataset and the encoder."""
    parents: list[Parent]
    """The caches that the items are rows of."""


def updated(call: PreparedCall) -> SnapshotReader:
    return _Update(call).run()


class _Update:
    def __init__(self, call: PreparedCall) -> None:
        self._call = call
        self._work = call.work
        self._settings = call.settings
        self._stamps = call.stamps
        self._header = call.work.header
        self._built = False
        self._restamped = np.zeros(len(call.work), bool)
        self._failed = 0
        self._look()
        self._old = self._counted.copy()
        """The rows and skips from before this call, until they are ended."""
        self._trusts_skips = not call.created and self._held.settled and not self._stamped_rows().any()
        """Whether the cache was made without stamps, so that a skip is not doubted for lacking one."""
        self._copied = None
        if call.fields and call.stamps and (call.stamps.scheme != WHOLE_ITEM or self._has_unstamped_rows()):
            self._copied = CopiedColumns(
                call.work, call.fields, call.caller, doubting=bool(call.settings.recheck)
            )

    def run(self) -> SnapshotReader:
        self._check_groups()
        pruned = len(self._held.others) if self._settings.prune else 0
        if self._stamps:
            self._compare_first(self._stamps)
        repairing(self._header, self._recheck)
        if self._call.parents and not self._has_these_parents():
            record_parents(self._header, self._call.parents)
            self._look()
        for _ in range(MOST_LOOKS):
            if not self._step():
                break
            self._look()
        else:
            raise ConflictError(
                f"{self._header.url} keeps changing under this call, so another process must be building other items "
                "under the same keys. Give each dataset its own path."
            )
        if self._stamps:
            self._stamps.keep()
        if pruned:
            say_pruned(self._header.url, pruned)
        if not self._built:
            report_nothing_to_do(self._header.url, len(self._work), int(self._held.skipped.sum()))
        return _dataset_rows(self._held)

    def _look(self) -> None:
        held = self._held = repairing(self._header, lambda: Holdings.of(self._work))
        floor = self._floor = force_floor(held.head, self._settings.force, self._settings.token)
        self._counted: Flags = (held.bases >= floor) | (held.skipped & (floor <= held.head.version))

    def _step(self) -> bool:
        """Make the next change that the cache needs, if there is one."""
        if self._stamps:
            if self._built:
                self._compare_rest(self._stamps)
            if self._revise(self._stamps):
                return True
        if self._needs_build():
            outcome = self._call.build(replace(self._settings, recheck=0))
            self._built = True
            self._settings = replace(self._settings, retry=False, force=self._settings.token)
            if outcome.failed:
                open_snapshot(self._header, None, partial=False)
            return True
        if (
            not self._held.settled
            and is_writable(self._header)
            and merge(self._header, if_complete=True).complete
        ):
            return True
        return self._copied is not None and self._copied.follow(self._for_copies)

    def _needs_build(self) -> bool:
        held = self._held
        work = self._work
        if not self._counted.all():
            return True
        if self._built:
            return False
        others = len(held.others) + len(held.source.skipped) - held.skipped.sum()
        if (self._settings.retry and held.skipped.any()) or (
            self._settings.prune and (others or not held.settled)
        ):
            return True
        groups = one_array(work.groups(np.arange(len(work)))) if work.keep_together else None
        return groups is not None and not groups.equals(held.declared("_group"))

    # Comparing

    def _comparison(self, stamps: ItemStamps) -> Comparison:
        held = self._held
        unstamped = flags_of(held.stamps.is_null())
        # A row without a stamp cannot stand for an item that can no longer be read.
        doubted = unstamped & (held.rows >= 0) & stamps.unreadable
        if not self._trusts_skips:
            doubted |= unstamped & held.skipped & self._old & ~stamps.unreadable
        return Comparison(
            held,
            stamps.scheme,
            stamps.texts(),
            self._counted,
            self._floor,
            self._restamped & self._old,
            doubted,
        )

    def _compare_first(self, stamps: ItemStamps) -> None:
        """Compare all that is stored, unless a build was cut off and a sample shows that its items are the same."""
        held = self._held
        missing = np.flatnonzero(~self._counted)
        if self._call.plain_stamps is not None:
            stamps.kept = pc.if_else(still_count(held.stamps, self._call.plain_stamps), held.stamps, None)
        if not self._call.created:
            stamps.check_repeatable(missing)
        if len(missing) and not held.head.complete and self._stamped_rows().sum() == (held.rows >= 0).sum():
            stamps.read(spread(np.flatnonzero(self._old & (held.rows >= 0)), RESUMING_ITEMS), self._unreadable)
            undeclared = held.declared("_stamp").null_count == len(self._work)
            if undeclared and not self._comparison(stamps).changed.any():
                return
        self._compare_all(stamps)

    def _compare_all(self, stamps: ItemStamps) -> None:
        held = self._held
        missing = np.flatnonzero(~self._held.held)
        stamps.learn(self._header, np.flatnonzero(self._old | held.skipped), self._unreadable)
        self._compare_other_schemes(stamps)
        found = self._comparison(stamps)
        if found.changed.any() or len(found.moves[0]):
            stamps.check_repeatable(np.flatnonzero(found.changed & self._old))
            stamps.learn(self._header, missing)
        if not stamps.known[self._old].all():
            # A recalled hash has turned out wrong, and the others have been dropped.
            return self._compare_all(stamps)
        # A child of the same parents is the same dataset, however many of the parents' rows have changed.
        return None if self._has_these_parents() else self._comparison(stamps).check_same_dataset()

    def _has_these_parents(self) -> bool:
        uuids = [parent.uuid for parent in self._call.parents]
        return bool(uuids) and uuids == [parent.uuid for parent in self._held.head.made_from]

    def _compare_other_schemes(self, stamps: ItemStamps) -> None:
        """After `stamp=` has changed, an item is the same if it has its row's stamp in that stamp's own scheme."""
        stored = self._held.stamps
        changed = self._comparison(stamps).changed & self._old & flags_of(stored.is_valid())
        ordinals = np.flatnonzero(changed & ~flags_of(pc.starts_with(stored, f"{stamps.scheme}#")))
        for scheme in set(map(scheme_of, stored.take(ordinals).to_pylist())):
            if other := self._call.stamps_by(scheme):
                other.learn(self._header, ordinals, self._unreadable)
                self._restamped[ordinals] |= flags_of(pc.equal(other.texts(ordinals), stored.take(ordinals)))

    def _compare_rest(self, stamps: ItemStamps) -> None:
        """After a build, compare the old rows that `_compare_first` put off, and a sample of other processes' rows."""
        held = self._held
        if not stamps.known[self._old | held.skipped].all():
            self._compare_all(stamps)
        theirs = (held.rows >= 0) & ~self._old
        stamps.read(spread(np.flatnonzero(theirs & ~stamps.known)))
        if len(others := np.flatnonzero(self._comparison(stamps).changed & theirs & ~stamps.unreadable)):
            raise ConflictError(
                f"Another process has just stored other items in {self._header.url} under {count(len(others), 'key')} "
                f"of this dataset ({some_rows(self._work.keys(others))}). Give every process the whole dataset, in the "
                "same order, since they share the work by themselves, and give another dataset another path."
            )

    def _unreadable(self, index: int, error: Exception) -> None:
        """An item that has a row fails as it would in a build, before its row is given up."""
        if self._held.rows[index] < 0 or isinstance(error, Skip):
            return
        if not self._settings.tolerant:
            error.add_note(
                f"This happened in item {index} of the dataset, which {self._header.url} has a row for. Nothing was "
                'changed. on_error="skip" leaves such items out, and stamp=False uses the stored rows as they are.'
            )
            raise error
        self._failed += 1
        if self._failed > (most := most_failed(self._settings, len(self._work))):
            raise too_many(self._header.url, self._failed, len(self._work), most, reason_of(error))

    def _stamped_rows(self) -> Flags:
        return flags_of(self._held.stamps.is_valid()) & (self._held.rows >= 0)

    def _has_unstamped_rows(self) -> bool:
        return bool((self._counted & (self._held.rows >= 0) & ~self._stamped_rows()).any())

    def _check_groups(self) -> None:
        """A group's rows were made with all its keys, so a dataset that lacks some of them cannot use the rows."""
        held = self._held
        work = self._work
        if not work.keep_together or self._settings.prune or not len(held.entries):
            return
        others = np.ones(len(held.entries) + 1, bool)
        others[held.places(held.entries)] = False
        theirs = one_array(held.entries["_group"]).filter(others[:-1]).drop_null()
        if len(cut := np.flatnonzero(flags_of(pc.is_in(work.groups(np.arange(len(work))), theirs)))):
            raise cut_group(work, work.keys(cut))

    # Rechecking

    def _recheck(self) -> None:
        """Encode a few of the rows again that are to be used. Their items are read first, whatever their marks say."""
        call = self._call
        stamps = self._stamps
        if call.created and not self._old.any():
            return
        if self._held.head.version != read_head(self._header).version:
            self._look()
        while True:
            rows = candidates(self._work, self._settings, call.sizes, (self._held.source, *self._kept_rows()))
            if stamps is None or stamps.scheme != WHOLE_ITEM:
                break
            before = stamps.texts(rows.ordinals)
            stamps.read(rows.ordinals, self._unreadable)
            if stamps.texts(rows.ordinals).equals(before):
                break
            self._compare_all(stamps)
        copied: list[str] = []
        if self._copied and not self._copied.agree(self._held.head):
            edits = self._copied.edits(*self._for_copies(self._held))
            copied = list(edits.copied)
            rows = rows.only(~np.isin(rows.ordinals, edits.computed))
        if len(rows.ordinals) or self._needs_build() or (stamps and self._comparison(stamps).changed.any()):
            compare(self._work, self._settings, call.caller, rows, copied)

    def _kept_rows(self) -> tuple[Ints, Ints]:
        held = self._held
        if self._stamps:
            return self._comparison(self._stamps).kept_rows()
        ordinals = np.flatnonzero(self._counted & (held.rows >= 0))
        return ordinals, held.addresses[held.rows[ordinals]]

    # Revising

    def _revise(self, stamps: ItemStamps) -> bool:
        retrying = self._held.skipped & bool(self._settings.retry)
        found = self._comparison(stamps)
        if found.revision(retrying) is None:
            return False
        only_stamps = not (found.changed.any() or self._restamped.any() or self._needs_build())
        if only_stamps and not is_writable(self._header):
            return False

        def task() -> None:
            # Another process may have done it since this one looked.
            if read_head(self._header).version != self._held.head.version:
                self._look()
            now = self._comparison(stamps)
            if revision := now.revision(retrying & self._held.skipped):
                repairing(self._header, lambda: revise(self._held, revision))
                self._say_revised(now)

        once(self._header, hashed("revise", self._work.header.uuid, len(self._work)), task)
        before = self._held
        self._look()
        self._old &= self._held.held & (self._held.bases == before.bases) & ~(found.changed & before.skipped)
        return True

    def _say_revised(self, found: Comparison) -> None:
        url = self._header.url
        has_row = found.held.rows >= 0
        if adopted := int((found.unstamped & has_row).sum()):
            say_adopted(url, adopted)
        if moved := len(found.moves[0]):
            say(f"{url}: {count(moved, 'item')} moved to another key, and kept the row")
        if changed := int(found.changed.sum() - found.changed[found.moves[0]].sum()):
            say(f"{url}: {count(changed, 'item')} changed")

    def _for_copies(self, held: Holdings | None = None) -> tuple[Holdings, Flags, Flags]:
        """The arguments of `CopiedColumns.edits`."""
        assert self._stamps is not None
        if held is None:
            self._look()
        return self._held, ~self._comparison(self._stamps).changed & self._counted, ~self._old


def _dataset_rows(held: Holdings) -> DatasetRows:
    """Every key of the work list must have a row or a skip."""
    held = _merged_if_same(held)
    skipped = held.source.skipped
    ours = skipped.take(np.sort(held.places(skipped)[held.skipped]))
    return DatasetRows(held.source, held.addresses[held.rows[held.rows >= 0]], ours)


def _merged_if_same(held: Holdings) -> Holdings:
    """While a build of other keys is unfinished, use the last snapshot if it has the same rows: a plan can pin that."""
    if held.settled or held.head.snapshot is None:
        return held
    with contextlib.suppress(CorruptError):
        merged = Holdings(held.work, held.state, SnapshotReader.open(held.work.header, held.head.snapshot))
        ours, theirs = (taken(each.index["_digest"], each.rows) for each in (held, merged))
        if ours.equals(theirs) and merged.held.all() and not held.state.lost(merged.source.files):
            return merged
    return held
