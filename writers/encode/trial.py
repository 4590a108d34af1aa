"""Encoding a few items in several ways, to tell the encoder's own noise from a fault or a change."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from featcache.format.errors import IdentityError, SchemaError, brief, some_rows
from featcache.format.manifests.imported import import_only_columns
from featcache.format.memory.arrays import row_values, to_numpy
from featcache.format.memory.rows import Ints, runs_of
from featcache.format.schema import as_names
from featcache.writers.encode.calls import Caller, ColumnMismatch, Failed
from featcache.writers.encode.difference import Results, Yardstick
from featcache.writers.encode.encoder import checked_rows, returned_columns
from featcache.writers.encode.options import Settings
from featcache.writers.encode.watching import uncompiled, with_other_rounding
from featcache.writers.intake.batch import scalar_column
from featcache.writers.intake.work_list import WorkList

TRIAL_ROWS = 8
ROWS_ALONE = 4
POOL_ROWS = 256
"""Long and short items are looked for among this many."""
ROUNDING_ATTEMPTS = 6
LEAST_FAILURES = 4
NOTHING_DROPPED = "No row was dropped."
MEANT = "If that is meant, pass recheck=0. Nothing was stored."
STORED_PADDING = (
    "Padding would be stored as if it were data. Return fc.unpad(tensor, mask) for that column, with a mask that is "
    "true at each position to keep, and not at the padding."
)
SEEN_PADDING = (
    "The likely causes are padding that the model or a mean over positions sees (give both the mask), and "
    "statistics of the batch (call model.eval()). A model that takes no mask needs batch_size=1, or bucket_by= "
    "with the items' length."
)
Row = dict[str, Any]
Sizes = Callable[[Ints], Sequence[float]]
"""Gives the sizes of the items at some ordinals of a work list."""


@dataclass(frozen=True, slots=True)
class Sample:
    """Whole groups of a work list. A key outside any group is a group of its own."""

    work: WorkList
    caller: Caller
    ordinals: Ints
    groups: Ints

    def encode(self, advice: str = "") -> Iterator[dict[int, Row] | Failed]:
        """The results of each call of the encoder by ordinal, in memory of their own."""
        for start, stop in self.caller.sizes.spans(self.ordinals, self.groups):
            batch = self.caller.batch(self.ordinals[start:stop], self.groups[start:stop])
            for result in self.caller.results(batch, self._rows, advice):
                yield result if isinstance(result, Failed) else result.value

    def results(self) -> dict[int, Row]:
        """The results of the items that succeed. An error is ignored, since a build never makes these batches."""
        found: dict[int, Row] = {}
        try:
            for result in self.encode():
                found |= {} if isinstance(result, Failed) else result
        except IdentityError:
            raise
        except Exception:
            return {}
        return found

    def part(self, places: Any) -> Sample:
        return Sample(self.work, self.caller, self.ordinals[places], self.groups[places])

    def _rows(self, result: Any, ordinals: Ints) -> dict[int, Row]:
        header = self.work.header
        rows = {ordinal: Row() for ordinal in ordinals.tolist()}
        for name, given in returned_columns(header.schema, result, len(ordinals)).items():
            if name in header.schema.tensors:
                values = [None if each is None else to_numpy(each).copy() for each in row_values(given)]
            elif name in header.schema.scalars:
                values = scalar_column(header, name, given).to_pylist()
            else:
                values = [None] * len(ordinals)
            for row, value in zip(rows.values(), values, strict=True):
                row[name] = value
        return rows


class Trial:
    """A sample's `base` results. The encoder is called again only as far as a difference needs explaining."""

    def __init__(self, sample: Sample, base: Results, peers: Results) -> None:
        self._sample = sample.part(np.isin(sample.ordinals, list(base)))
        self._base = base
        self.yardstick = Yardstick(sample.work.header.schema, base, peers)
        self._attempts = 0
        self._repeats = False
        """Whether the encoder is known to give the same results for the same batch."""

    def unexplained(self, other: Results, *, batched: bool = False) -> tuple[int, str] | None:
        """A difference between the base and `other` that is more than rounding does to this encoder."""
        yardstick = self.yardstick
        while found := yardstick.difference(other, batched=batched):
            # Randomness would pass for the effect of rounding.
            if not self._repeats:
                self._check_repeat()
            elif self._can_round_again():
                with with_other_rounding(self._attempts, yardstick.computed):
                    yardstick.add_noise(self._sample.results())
                self._attempts += 1
            else:
                break
        return found

    def check_alone(self) -> bool:
        """Raise `IdentityError` unless items give nearly the same results alone, and take the difference for noise.

        Returns whether the batch moves the results by more than their dtype explains.
        """
        sample = self._sample
        alone: dict[int, Row] = {}
        # The smallest results, or else the last, are those of the items that had the most padding.
        runs = runs_of(sample.groups)[::-1]
        runs.sort(key=lambda run: _bytes(self._base[int(sample.ordinals[run[0]])]))
        for start, stop in sorted(runs[:ROWS_ALONE]):
            alone |= sample.part(slice(start, stop)).results()
        if found := self.unexplained(alone, batched=True):
            raise IdentityError(
                f"The results for {sample.work.header.url} depend on the batch: when {self._key(found[0])} is encoded "
                f"with other items and not alone, {found[1]}. "
                f"{STORED_PADDING if 'has the shape' in found[1] else SEEN_PADDING} {MEANT}"
            )
        moves = self.yardstick.difference(alone) is not None
        self.yardstick.add_noise(alone)
        return moves

    def check_order(self) -> None:
        """Encode a batch in reverse. Only the same values in the wrong places count, so rounding does not."""
        sample = self._sample
        ordinals = sample.ordinals[slice(*next(sample.caller.sizes.spans(sample.ordinals, sample.groups)))]
        if len(ordinals) < 2:
            return
        reverse = Sample(sample.work, sample.caller, ordinals[::-1].copy(), ordinals[::-1].copy()).results()
        for name in self._base[int(ordinals[0])]:
            first, again = (
                [_exactly(results.get(at, {}).get(name)) for at in ordinals.tolist()]
                for results in (self._base, reverse)
            )
            if again != first and sorted(again) == sorted(first):
                raise SchemaError(
                    f"The rows of the column {brief(name)} do not come in the order of the batch's items, so they "
                    "would be stored under the wrong keys. Do not sort in collate_fn or encode, or undo the sort: "
                    "budget= forms batches of similar length, and pack_padded_sequence takes enforce_sorted=False. "
                    "If the column is random on purpose, pass recheck=0."
                )

    def _can_round_again(self) -> bool:
        """Whether another attempt can help, which it cannot if the first saw no torch products."""
        if not sys.modules.get("torch") or self._attempts == ROUNDING_ATTEMPTS:
            return False
        return not self._attempts or bool(self.yardstick.computed)

    def _check_repeat(self) -> None:
        again = self._sample.results()
        if found := self.yardstick.difference(again, batched=True):
            raise IdentityError(
                f"The results for {self._sample.work.header.url} are random: when {self._key(found[0])} is encoded "
                f"twice in the same batch, {found[1]}. A cache would keep one draw for ever. The likely causes are "
                f"dropout (call model.eval()), random augmentation, and sampling. {MEANT}"
            )
        self.yardstick.add_noise(again)
        self._repeats = True

    def _key(self, ordinal: int) -> str:
        return f"the key {some_rows(self._sample.work.keys(np.array([ordinal])))}"


def try_encoder(work: WorkList, settings: Settings, caller: Caller, sizes: Sizes | None = None) -> None:
    """Refuse an encoder whose rows a later recheck could not make again. It is tried once in a call."""
    if not settings.recheck or "tried" in settings.said:
        return
    settings.said.add("tried")
    sample = Sample(work, caller, *_trial_rows(work, settings, caller, sizes))
    with uncompiled():
        # The largest and the smallest item are the likeliest to be bad ones.
        if not (base := sample.results()) and sizes:
            sample = Sample(work, caller, *_trial_rows(work, settings, caller))
            base = sample.results()
        if base:
            trial = Trial(sample, base, base)
            trial.check_order()
            # An encoder may carry state from chunk to chunk, and drop it only when another group begins.
            if not work.keep_together or sample.groups[0] != sample.groups[-1]:
                trial.check_alone()


def try_columns(work: WorkList, settings: Settings, caller: Caller) -> None:
    """Refuse an encoder whose results do not fit the cache, before `force` drops the rows that they should replace."""
    if "columns" in settings.said:
        return
    settings.said.add("columns")
    schema = work.header.schema
    unreturned = (*work.table.column_names, *import_only_columns(work.header))
    misfits: list[SchemaError] = []

    def check(result: Any, ordinals: Ints) -> None:
        columns = returned_columns(schema, result, len(ordinals))
        needed = [name for name in schema.columns if not getattr(schema.columns[name], "nullable", False)]
        gained = [f"returns the column {brief(name)}" for name in columns if name not in schema.columns]
        lost = [f"does not return {name!r}" for name in needed if name not in (*columns, *unreturned)]
        if gained or lost:
            raise ColumnMismatch(
                f"force cannot change the columns of {work.header.url}, and encode {' and '.join(gained + lost)}. "
                f"Build into a new folder. {NOTHING_DROPPED}"
            )
        try:
            checked_rows(work, columns, ordinals)
        except SchemaError as error:
            misfits.append(error)
            raise

    ordinals, groups = _trial_rows(work, settings, caller)
    first = slice(*next(caller.sizes.spans(ordinals, groups)))
    try:
        results = list(caller.results(caller.batch(ordinals[first], groups[first]), check, NOTHING_DROPPED))
    except (IdentityError, SchemaError):
        raise
    except Exception:
        return  # That says nothing of the columns, and the build deals with it as on_error says.
    if misfits and len(results) >= LEAST_FAILURES and all(isinstance(result, Failed) for result in results):
        raise SchemaError(f"{misfits[0]} Every item that was tried fails like that. {NOTHING_DROPPED}")


def _trial_rows(
    work: WorkList, settings: Settings, caller: Caller, sizes: Sizes | None = None
) -> tuple[Ints, Ints]:
    """Ordinals and groups of items that the build could put into one batch. Every process takes the same."""
    random = np.random.default_rng(0)
    if work.keep_together:
        groups = work.codes(work.keep_together)
        chosen = [groups[0], *groups[groups != groups[0]][-1:]]
        ordinals = np.concatenate([np.flatnonzero(groups == group) for group in chosen])
        return ordinals, groups[ordinals]
    count = min(len(work), TRIAL_ROWS, settings.batch_size)
    ordinals = random.choice(len(work), count, replace=False)
    pool = random.choice(len(work), min(len(work), POOL_ROWS), replace=False)
    if not caller.sizes.sorts:
        if sizes and np.ptp(known := np.array(sizes(pool))):
            # From the largest item to the smallest, which then has the most padding.
            ordinals = pool[np.argsort(-known, kind="stable")][np.linspace(0, len(pool) - 1, count).astype(int)]
        return ordinals, ordinals
    zeros = np.zeros_like(pool)
    lengths = work.table[settings.budget[0]].take(pool).to_numpy().astype(float) if settings.budget else zeros
    buckets = work.codes(names)[pool] if (names := as_names(settings.bucket_by)) else zeros
    order = np.lexsort([-lengths, buckets])
    pool = pool[order]
    lengths = lengths[order]
    start, stop = max(
        caller.sizes.spans(pool, pool), key=lambda span: (len(set(lengths[slice(*span)])), span[1] - span[0])
    )
    places = np.unique(np.linspace(start, stop - 1, TRIAL_ROWS).round().astype(np.int64))
    return pool[places], pool[places]


def _bytes(row: Any) -> int:
    return sum(getattr(value, "nbytes", 0) for value in row.values())


def _exactly(value: Any) -> bytes:
    return value.tobytes() if isinstance(value, np.ndarray) else ascii(value).encode()
