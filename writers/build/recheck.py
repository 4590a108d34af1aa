"""`recheck`: encode a few stored rows again, to catch a change of the encoder that its identity does not show."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from featcache.format.errors import CacheError, IdentityError, brief, log, some_rows
from featcache.format.manifests.commits import commit_ids
from featcache.format.manifests.imported import import_only_columns
from featcache.format.manifests.state import read_state
from featcache.format.manifests.versions import Version, read_head
from featcache.format.memory.rows import Flags, Ints
from featcache.readers.snapshot.reader import SnapshotReader
from featcache.readers.snapshot.take import take_rows
from featcache.readers.state.open_snapshot import open_snapshot, snapshot_at
from featcache.sql.ledger.key_order import flags_of
from featcache.writers.encode.calls import Caller, Failed
from featcache.writers.encode.difference import MOST_PEERS, Results
from featcache.writers.encode.options import Settings
from featcache.writers.encode.trial import POOL_ROWS, Row, Sample, Trial, try_columns, try_encoder
from featcache.writers.encode.trial import Sizes as Sizes
from featcache.writers.encode.watching import uncompiled
from featcache.writers.intake.work_list import WorkList
from featcache.writers.upkeep.holdings import Holdings
from featcache.writers.upkeep.wanted_keys import declaration

USUAL_ROWS = 4
POOL_FILES = 16
"""The lengths of stored rows are read from this many files at most."""
UNCHECKED = (
    "It was stored before, and was being encoded again as a check. recheck=0 uses the stored rows unchecked."
)
Stored = tuple[SnapshotReader, Ints, Ints]
"""A snapshot, ascending ordinals of the work list, and the address of the row that stands for each."""


def _no_ints() -> Ints:
    return np.empty(0, np.int64)


@dataclass(frozen=True, slots=True)
class Candidates:
    """Stored rows to encode again, in whole groups, with their ordinals in the work list and their stored stamps."""

    source: SnapshotReader | None = None
    ordinals: Ints = field(default_factory=_no_ints)
    addresses: Ints = field(default_factory=_no_ints)
    groups: Ints = field(default_factory=_no_ints)
    stamps: list[str | None] = field(default_factory=list)
    peers: Ints = field(default_factory=_no_ints)
    """The addresses of other rows, which show how much rows differ from each other."""

    def only(self, keep: Flags | Sequence[bool]) -> Candidates:
        """Without the rows at which `keep` is false, and without the rest of their groups."""
        kept = np.flatnonzero(~np.isin(self.groups, self.groups[~np.asarray(keep, bool)]))
        return replace(
            self,
            ordinals=self.ordinals[kept],
            addresses=self.addresses[kept],
            groups=self.groups[kept],
            stamps=[self.stamps[at] for at in kept],
        )


def recheck(work: WorkList, settings: Settings, caller: Caller) -> int:
    """Raises `IdentityError` for a row that differs, and else gives the number compared. Nothing is written."""
    return compare(work, settings, caller, candidates(work, settings))


def candidates(
    work: WorkList, settings: Settings, sizes: Sizes | None = None, stored: Stored | None = None
) -> Candidates:
    """A few rows, drawn anew on each call from `stored`, or by default from the rows that the build will keep.

    `sizes` gives the size of the items at some ordinals.
    """
    if settings.recheck == 0 or not (stored := stored or _kept_rows(work, settings)):
        return Candidates()
    source, ordinals, addresses = stored
    codes = np.arange(len(ordinals))
    if work.keep_together:
        # The build encodes a group again if any of its rows is missing, and a part would give other results.
        every = work.codes(work.keep_together)
        whole = ~np.isin(every[ordinals], np.delete(every, ordinals))
        ordinals = ordinals[whole]
        addresses = addresses[whole]
        codes = every[ordinals]
    if not len(ordinals):
        return Candidates()
    count = min(settings.recheck or USUAL_ROWS, len(ordinals))
    pool = np.random.default_rng().choice(len(ordinals), min(max(count, POOL_ROWS), len(ordinals)), False)
    # Another length limit shows only in a long item.
    telling = [pool[at] for at in _largest(work, settings, source, ordinals[pool], addresses[pool], sizes)]
    if _stamps(source, addresses[-1:]) == [None]:
        # No stamp would show that an item was put in or taken out, which always moves the last.
        telling.insert(0, len(ordinals) - 1)
    chosen = np.sort(list(dict.fromkeys([*telling[: count // 2], *pool]))[:count])
    if work.keep_together:
        chosen = np.flatnonzero(np.isin(codes, codes[chosen]))
        chosen = chosen[np.argsort(codes[chosen], kind="stable")]
    peers = pool[~np.isin(pool, chosen)][: max(0, MOST_PEERS - len(chosen))]
    stamps = _stamps(source, addresses[chosen])
    return Candidates(source, ordinals[chosen], addresses[chosen], codes[chosen], stamps, addresses[peers])


def compare(
    work: WorkList, settings: Settings, caller: Caller, rows: Candidates, copied: Collection[str] = ()
) -> int:
    """Encode `rows` again, and give the number that were compared. With no rows, the encoder is only tried.

    A difference raises `IdentityError`, but for one in the columns that are `copied` from the items.
    """
    if rows.source is None or not len(rows.ordinals):
        forced = settings.force is True or settings.token is not None
        if forced and _forces(head := read_head(work.header), settings) and _has_rows(work, head):
            try_columns(work, settings, caller)
        try_encoder(work, settings, caller)
        return 0
    addresses = np.concatenate([rows.addresses, rows.peers])
    # Damage must not be blamed on the encoder.
    for _ in rows.source.verified_rows(addresses):
        pass
    examples = take_rows(rows.source, addresses, None, checksums=False).examples(0, len(addresses))
    # The peers are not rows of the work list, so they get negative ordinals.
    stored = dict(zip([*rows.ordinals.tolist(), *range(-len(rows.peers), 0)], examples, strict=True))
    sample = Sample(work, caller, rows.ordinals, rows.groups)
    with uncompiled():
        fresh = _encoded_again(sample)
        trial = Trial(sample, _own_columns(work, fresh, stored, copied), stored)
        if trial.yardstick.difference(stored):
            # The stored rows were made in yet other batches.
            moves_with_batch = trial.check_alone()
            if found := trial.unexplained(stored, batched=moves_with_batch):
                raise _stale(work, *found)
    return len(fresh)


def _kept_rows(work: WorkList, settings: Settings) -> Stored | None:
    """The stored rows that the build will keep. With `recheck=None`, only if the build has rows to add."""
    header = work.header
    head = read_head(work.header)
    if _forces(head, settings) or not _has_rows(work, head):
        return None
    only_to_add = settings.recheck is None
    may_be_built = only_to_add and head.complete and not settings.retry
    if may_be_built and head.work_list == declaration(work, bool(settings.prune), settings.token):
        return None
    source = snapshot_at(header, head) if head.complete else open_snapshot(header, None, partial=True)
    ordinals, addresses = _stored_rows(work, source, head.forced[settings.token] if settings.token else 0)
    if only_to_add and not _has_keys_to_add(work, settings, source, ordinals):
        return None
    return source, ordinals, addresses


def _stored_rows(work: WorkList, source: SnapshotReader, floor: int) -> tuple[Ints, Ints]:
    """The ordinals in the work list, ascending, for which `source` has a row, and those rows' addresses.

    Rows whose stamp has changed are left out, and so are those from before the version `floor`.
    """
    held = Holdings(work, read_state(work.header, strict=False), source)
    kept = held.bases >= floor
    if work.stamps is not None:
        kept &= ~flags_of(pc.not_equal(held.stamps, work.stamps))
    return np.flatnonzero(kept), held.addresses[held.rows[kept]]


def _has_keys_to_add(work: WorkList, settings: Settings, source: SnapshotReader, stored: Ints) -> bool:
    if (missing := len(work) - len(stored)) == 0:
        return False
    if settings.retry or missing > len(skipped := source.skipped):
        return True
    keys = work.keys(np.delete(np.arange(len(work)), stored))
    return bool(
        len(
            keys.join(skipped.select(keys.column_names).cast(keys.schema), keys.column_names, None, "left anti")
        )
    )


def _forces(head: Version, settings: Settings) -> bool:
    """Whether this call will drop the rows of its keys."""
    return settings.force is True or settings.token not in (None, *head.forced)


def _has_rows(work: WorkList, head: Version) -> bool:
    return bool(head.version or commit_ids(work.header))


def _stamps(source: SnapshotReader, addresses: Ints) -> list[str | None]:
    return list(source.scalars(["_stamp"]).take(addresses)["_stamp"].to_pylist())


def _largest(
    work: WorkList,
    settings: Settings,
    source: SnapshotReader,
    ordinals: Ints,
    addresses: Ints,
    sizes: Sizes | None,
) -> list[int]:
    """The places among `ordinals` of the largest item by each measure that is at hand, the best measure first."""
    schema = work.header.schema
    measures: list[Any] = []
    if sizes:
        measures.append(sizes(ordinals))
    if settings.budget:
        measures.append(work.table[settings.budget[0]].take(ordinals).to_numpy())
    if schema.axes:
        files = np.searchsorted(source.files.starts, addresses, "right")
        near = np.isin(files, list(dict.fromkeys(files.tolist()))[:POOL_FILES])
        measures.append(np.zeros(len(addresses)))
        for lengths in source.scalars(list(schema.axes)).take(addresses[near]).columns:
            measures[-1][near] += lengths.fill_null(0).to_numpy()
    texts = [
        pc.binary_length(column.take(ordinals)).fill_null(0).to_numpy()
        for column in work.table.columns
        if column.type in (pa.string(), pa.large_string())
    ]
    # The lengths of names and paths vary a little, and say nothing of the item.
    measures += [lengths for lengths in texts if lengths.max() > 2 * lengths.min()]
    return [int(np.argmax(measure)) for measure in measures if np.ptp(measure)][:1]


def _encoded_again(sample: Sample) -> dict[int, Row]:
    work = sample.work
    fresh: dict[int, Row] = {}
    failed: list[Failed] = []
    for result in sample.encode(UNCHECKED):
        if not isinstance(result, Failed):
            fresh |= result
        elif result.skip:
            raise _stale(work, int(result.ordinals[0]), f"it is now skipped, with {brief(result.reason)}")
        else:
            failed.append(result)
    if failed:
        keys = some_rows(work.keys(np.concatenate([each.ordinals for each in failed])))
        reason = brief(failed[0].reason, 400)
        text = f"{work.header.url} could not recheck the stored keys {keys}, which now raise {reason}."
        if not fresh:
            raise CacheError(f"{text} Correct that, or pass recheck=0 to use the stored rows unchecked.")
        log.warning("%s Their rows are kept.", text)
    return fresh


def _own_columns(work: WorkList, fresh: Results, stored: Results, copied: Collection[str]) -> Results:
    """`fresh` with only what the encoder made itself. A column that it has gained or lost raises `IdentityError`."""
    schema = work.header.schema
    found: dict[int, Row] = {}
    listed = work.table.select([name for name in schema.columns if name in work.table.column_names])
    unreturned = (*listed.column_names, *import_only_columns(work.header))
    for ordinal, row in fresh.items():
        for name in row:
            if name not in schema.columns:
                raise _stale(
                    work, ordinal, f"encode returns the column {brief(name)}, which the cache does not have"
                )
        for name in schema.columns:
            if name not in row and name not in unreturned and stored[ordinal][name] is not None:
                raise _stale(work, ordinal, f"the column {name!r} is no longer returned by encode")
        given = listed.slice(ordinal, 1).to_pylist()[0]
        found[ordinal] = {
            name: value
            for name, value in row.items()
            if name not in (*schema.key, *copied) and not (name in given and _is_copy(value, given[name]))
        }
    return found


def _is_copy(value: Any, given: Any) -> bool:
    """Whether the encoder passed a value of the work list on, at most with its floats rounded to the column's type."""
    try:
        return bool(
            value == given if isinstance(value, str | dict | None) else np.allclose(value, given, 1e-7, 0)
        )
    except (TypeError, ValueError):
        return ascii(value) == ascii(given)


def _stale(work: WorkList, ordinal: int, difference: str) -> IdentityError:
    return IdentityError(
        f"{work.header.url} is stale: when the stored key {some_rows(work.keys(np.array([ordinal])))} is encoded "
        f"again, {difference}. The likely causes are another model, changed preprocessing, code or precision, and "
        "other data under the same key that no stamp shows (as when a dataset that is keyed by index is reordered). "
        "If the change is meant, use another path; or, if the columns and their types stay the same, pass "
        'force="a name for the change" to encode all again here. recheck=0 uses the stored rows unchecked. '
        "Nothing was changed."
    )
