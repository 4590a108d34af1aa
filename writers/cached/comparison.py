"""A dataset's items held against a cache's rows: which are the same, which have moved, and which have changed."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from featcache.format.errors import IdentityError, count, some_rows
from featcache.format.memory.rows import Flags, Ints, codes_of, counting
from featcache.sql.ledger.key_order import flags_of
from featcache.writers.cached.dataset import ITEM
from featcache.writers.intake.stamps import WHOLE_ITEM
from featcache.writers.upkeep.holdings import Holdings
from featcache.writers.upkeep.revision import Copies, Revision, entries_of

FEWEST_FOREIGN = 5
"""So few changed items are an edit, however small the dataset is."""


@dataclass(frozen=True)
class Comparison:
    """All flags are by ordinal. An item whose stamp is not known is neither the same nor changed."""

    held: Holdings
    scheme: str
    stamps: pa.Array
    """The stamp of each item as it is now, or null where that is not known."""
    counted: Flags
    """The keys that have a row or a skip which no `force` replaces."""
    floor: int
    """The `_base` below which `force` replaces a row."""
    restamped: Flags
    """The items that are the same as their rows by the scheme that those rows were stamped in."""
    doubted: Flags
    """The skips and rows that have no stamp, and may stand for an earlier state of their item."""

    @cached_property
    def known(self) -> Flags:
        return self.counted & flags_of(self.stamps.is_valid())

    @cached_property
    def unstamped(self) -> Flags:
        """The rows and skips that take on their items' stamps."""
        return self.known & flags_of(self.held.stamps.is_null()) & ~self.doubted

    @cached_property
    def changed(self) -> Flags:
        differ = flags_of(pc.not_equal(self.held.stamps, self.stamps)) | self.doubted
        return self.known & differ & ~self.restamped

    @cached_property
    def same(self) -> Flags:
        return self.known & ~self.changed

    @cached_property
    def spare(self) -> Ints:
        """The rows that an item under another key may take over.

        A row of another dataset is left out if it is older than all of this dataset's rows, since a `force` may have
        renewed only those.
        """
        held = self.held
        if self.scheme != WHOLE_ITEM or held.work.keep_together:
            return np.empty(0, np.int64)
        own = held.bases[self.counted & (held.rows >= 0)]
        floor = max([self.floor, *held.head.forced.values(), own.min() if len(own) else 0])
        others = held.others[held.index["_base"].to_numpy()[held.others] >= floor]
        rows = np.concatenate([held.rows[self.changed & (held.rows >= 0)], others])
        return rows[flags_of(held.of_rows("_group").take(rows).is_null())]

    @cached_property
    def moves(self) -> tuple[Ints, Ints]:
        """The ordinals of the items that have moved, ascending, and the rows that they had. No row is used twice."""
        wanting = np.flatnonzero(self.changed | (~self.held.held & flags_of(self.stamps.is_valid())))
        if not len(wanting) or not len(self.spare):
            return wanting[:0], wanting[:0]
        both = pa.concat_arrays([self.stamps.take(wanting), self.held.row_stamps.take(self.spare)])
        codes = codes_of(pa.table([both], ["stamp"]))
        wanted = _numbered(codes[: len(wanting)])
        offered = _numbered(codes[len(wanting) :])
        _, items, rows = np.intersect1d(wanted, offered, assume_unique=True, return_indices=True)
        order = np.argsort(items)
        return wanting[items[order]], self.spare[rows[order]]

    def kept_rows(self) -> tuple[Ints, Ints]:
        """The ordinals, ascending, whose stored rows will be used, and the addresses of those rows."""
        rows = np.where(self.same & ~self._in_groups_of(self.changed | ~self.counted), self.held.rows, -1)
        rows[self.moves[0]] = self.moves[1]
        ordinals = np.flatnonzero(rows >= 0)
        return ordinals, self.held.addresses[rows[ordinals]]

    def check_same_dataset(self) -> None:
        """Raise if most stored items are gone and others stand in their places. Moves and insertions never count."""
        held = self.held
        changed = np.flatnonzero(self.changed & (held.rows >= 0))
        compared = int((self.counted & (held.rows >= 0)).sum())
        if len(changed) < FEWEST_FOREIGN or 2 * len(changed) <= compared:
            return
        new = changed[~flags_of(pc.is_in(self.stamps.take(changed), held.row_stamps))]
        gone = (~flags_of(pc.is_in(held.stamps.take(changed), self.stamps))).sum()
        if (fewer := min(len(new), gone)) >= FEWEST_FOREIGN and 2 * fewer > compared:
            raise IdentityError(
                f"{len(new):,} of the {count(compared, 'item')} that {held.work.header.url} has rows for are other "
                f"items now ({some_rows(held.work.keys(new[:10]), len(new))}). That is no edit, but another dataset, "
                "other preprocessing or another stamp=. Give each dataset its own path, or keys that differ with key=. "
                'If the change is meant, pass force="a name for the change" to encode all again here. If only the last '
                "bits differ, as between machines, name what the items are made from with stamp=. Nothing was changed."
            )

    def revision(self, retrying: Flags) -> Revision | None:
        """The change after which the cache lacks exactly the items that are to be encoded. None if none is needed.

        A new row has its own stamp, so the key list keeps none for a key that is to get a row.
        """
        held = self.held
        work = self.held.work
        moved, origins = self.moves
        ended = self._in_groups_of(self.changed)
        restamped = self.restamped & self.known & (held.rows >= 0) & ~ended
        copied = np.flatnonzero(self._in_groups_of(restamped) & self.known & (held.rows >= 0))
        ended[moved] = ended[copied] = True
        ended |= self.restamped & self.known & held.skipped
        adopted = self.unstamped & ~ended & ~retrying
        cleared = (~self.counted | retrying) & flags_of(held.declared("_stamp").is_valid())
        if not len(named := np.flatnonzero(ended | adopted | cleared)):
            return None
        stamps = pc.if_else(adopted[named], self.stamps.take(named), None)
        ordinals = np.concatenate([moved, copied])
        rows = np.concatenate([origins, held.rows[copied]])
        order = np.argsort(ordinals)
        copies = Copies(rows[order], work.keys(ordinals[order]), self.stamps.take(ordinals[order]))
        entries = entries_of(work.keys(named), stamps, ended[named])
        if len(vacated := self._vacated()):
            dropped = entries_of(vacated, pa.nulls(len(vacated)), ended=True, dropped=True)
            entries = pa.concat_tables([entries, dropped.cast(entries.schema)])
        return Revision(entries, [copies])

    def _vacated(self) -> pa.Table:
        """The keys past the dataset's end whose items have moved up, if keys are only places.

        Their rows would otherwise be in the cache twice. Under keys of their own, they may be another split's.
        """
        held = self.held
        table = self.held.work.table
        key = list(held.work.header.schema.key)
        rows = np.intersect1d(self.moves[1], held.others)
        by_place = key == ["index"] and table["index"].equals(table[ITEM])
        return held.index.select(key).take(rows if by_place else rows[:0])

    def _in_groups_of(self, flags: Flags) -> Flags:
        work = self.held.work
        if not work.keep_together or not flags.any():
            return flags.copy()
        groups = work.codes(work.keep_together)
        return np.isin(groups, groups[flags])


def _numbered(codes: Ints) -> Ints:
    """Each code together with the number of times that it has occurred before."""
    order = np.argsort(codes, kind="stable")
    before = np.empty(len(codes), np.int64)
    before[order] = counting(np.bincount(codes))
    return codes << 31 | before
