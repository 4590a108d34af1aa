"""A new cache's schema, from what the encoder returns for a few items. Every process tries the same ones."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa

from featcache.format.errors import CacheError, SchemaError, brief, log
from featcache.format.memory.arrays import is_array
from featcache.format.memory.rows import Ints
from featcache.format.scalars import scalar_type, with_leaves
from featcache.format.schema import Schema, as_names, check_width, declare
from featcache.format.tensor import DTYPES, Tensor
from featcache.writers.build.failure_limit import MOST_FAILURES_IN_A_ROW, most_failed, too_many
from featcache.writers.cached.kinds import NULL, Kind, as_code, joined, kinds_of, with_names
from featcache.writers.cached.unpad import Unpadded
from featcache.writers.encode.calls import Caller, ColumnMismatch, Failed
from featcache.writers.encode.encoder import checked_rows, returned_columns
from featcache.writers.encode.loading import ItemLoader
from featcache.writers.encode.options import Encode, Settings
from featcache.writers.encode.trial import Sizes, try_encoder
from featcache.writers.encode.watching import refusing_training_mode
from featcache.writers.intake.work_list import WorkList

MOST_FIRST_ITEMS = 8
LEAST_ITEMS = 4
NOTHING_STORED = 'No cache was made. If only some items are bad, on_error="skip" goes on without them.'
PADDED = (
    "If its shape changed because this batch was padded to another length, return fc.unpad(tensor, mask), or the "
    "padding is stored as if it were data. "
)


def inferred(
    work: WorkList,
    settings: Settings,
    loader: ItemLoader,
    declared: Mapping[str, Any],
    sizes: Sizes | None = None,
) -> dict[str, Any]:
    """All columns. `work` has a header with only the key columns, which is not stored.

    An encoder whose rows a later recheck could not make again is refused.
    """
    url = work.header.url
    seen = _Seen(work, declared)
    settings = refusing_training_mode(settings, url)
    caller = Caller(work, settings, loader)
    most = most_failed(settings, len(work))
    most_tried = most if settings.max_failed is not None else min(most, MOST_FAILURES_IN_A_ROW - 1)
    failed = 0
    reasons: dict[bool, str] = {}
    samples = (
        _group_samples(work) if work.keep_together else ((some, some) for some in _samples(work, settings))
    )
    for number, (sample, groups) in enumerate(samples, 1):
        for start, stop in caller.sizes.spans(sample, groups):
            batch = caller.batch(sample[start:stop], groups[start:stop])
            for result in caller.results(batch, seen.observe, NOTHING_STORED):
                if isinstance(result, Failed):
                    reasons[result.skip] = result.reason
                    failed += 0 if result.skip else 1
        if number >= 2 and (seen.rows >= LEAST_ITEMS or failed > most_tried):
            break
    if failed and not seen.rows:
        raise too_many(url, failed, len(work), most, reasons[False])
    if not seen.rows:
        raise CacheError(
            f"Every item for {url} was skipped, the last with {brief(reasons[True], 400)}, so there is "
            "nothing to store. Check what raises fc.Skip."
        )
    columns = seen.columns()
    typed = _with_columns(work, columns)
    try_encoder(typed, settings, Caller(typed, settings, loader), sizes)
    for name, shapes in seen.stacked.items():
        if len(shapes) > 1 and not settings.recheck and not as_names(settings.bucket_by):
            log.warning(
                "%s: the column %r changes its shape from batch to batch. If that is padding, it will be stored as "
                "if it were data: return fc.unpad(tensor, mask) instead.",
                *(url, name),
            )
    return columns


@dataclass(slots=True)
class _Seen:
    """What the results so far say of each column."""

    work: WorkList
    declared: Mapping[str, Any]
    rows: int = 0
    kinds: dict[str, list[Kind]] = field(default_factory=lambda: defaultdict(list))
    stacked: dict[str, set[tuple[int, ...]]] = field(default_factory=lambda: defaultdict(set))
    """The shapes of a row in the columns that came as one array for a batch."""
    masks: dict[str, list[bytes]] = field(default_factory=lambda: defaultdict(list))
    lengths: dict[str, set[int]] = field(default_factory=lambda: defaultdict(set))
    """The masks' digests and the rows' lengths, of the columns that `fc.unpad` cut."""

    def observe(self, result: Any, ordinals: Ints) -> None:
        work = self.work
        columns = _columns(work.header.schema, result, len(ordinals))
        with _stopping():
            check_width(len(columns))
        if "index" in columns and work.header.schema.key == ("index",):
            _check_index(work, columns["index"], ordinals)
        kinds = {name: kinds_of(name, values) for name, values in columns.items() if name not in self.declared}
        # A column that is all None so far may have any type.
        filled = {name: _filled(joined(found)) for name, found in kinds.items()}
        with _stopping():
            typed = _with_columns(work, _declaration(work, filled, self.declared))
        checked_rows(typed, columns, ordinals)
        self.rows += len(ordinals)
        for name, found in kinds.items():
            self.kinds[name] += found
        for name, values in columns.items():
            if isinstance(values, Unpadded) and values.mask is not None:
                self.masks[name].append(values.mask)
                self.lengths[name].update(map(len, values))
            elif is_array(values) and len(ordinals) > 1:
                self.stacked[name].add(tuple(values.shape[1:]))

    def columns(self) -> dict[str, Any]:
        kinds = {name: joined(found) for name, found in self.kinds.items()}
        for name, kind in kinds.items():
            _check_kind(name, kind, self.rows)
            if self.lengths.get(name) == {0}:
                raise SchemaError(
                    f"fc.unpad left nothing of the column {brief(name)} in any of the {self.rows} items that were "
                    "tried. Give a mask that is true at each position to keep, and not at the padding. If most rows "
                    "are meant to be empty, declare the column in columns=."
                )
        columns = _declaration(self.work, kinds, self.declared)
        axes: dict[tuple[bytes, ...], int | str] = {}
        # Two masks that keep everything are equal by chance, as those of two texts that were both cut to a limit.
        for name in (name for name in kinds if len(self.lengths.get(name, ())) > 1):
            first, *others = columns[name].shape
            axis = axes.setdefault(tuple(self.masks[name]), first)
            columns[name] = replace(columns[name], shape=(axis, *others))
        return columns


def explain(url: str, schema: Schema, declared: Mapping[str, Any], result: Any, items: int) -> None:
    """For a result that was refused: if an inferred type is too narrow for it, say which would do."""
    for name, values in _columns(schema, result, items).items():
        if name in declared or name in schema.key:
            continue
        kinds = kinds_of(name, values)
        if name not in schema.columns:
            needed = with_names(name, _filled(joined(kinds)), schema.columns)
            raise ColumnMismatch(
                f"encode returned the column {brief(name)}, which {url} does not have. Leave it out, or build into "
                f"a new folder with {as_code(name, needed)} and return it for every item."
            )
        stored = schema.columns[name]
        needed = with_names(name, joined([stored, *kinds], first_decides=True), [*schema.columns, *schema.axes])
        if needed != stored and as_code(name, needed) != as_code(name, stored):
            padded = is_array(values) and getattr(needed, "shape", None) != getattr(stored, "shape", None)
            raise ColumnMismatch(
                f"The column {name!r} of {url} was inferred from the first results, and these items do not fit it. "
                f"{PADDED if padded else ''}"
                f"A cache's columns cannot change, so build into a new folder with {as_code(name, needed)}. Or, "
                f'to go on here and have on_error="skip" treat such items as bad, declare {as_code(name, stored)}.'
            )


def noticing_dtypes(encode: Encode, url: str, schema: Schema, declared: Mapping[str, Any]) -> Encode:
    """`encode`, with a warning if its first result has another dtype than the cache's column, which keeps its own."""
    unseen = {name: tensor.dtype for name, tensor in schema.tensors.items() if name not in declared}

    def watched(batch: Any) -> Any:
        result = encode(batch)
        first = result[0] if isinstance(result, list) and result else result
        for name in unseen.keys() & first.keys() if isinstance(first, Mapping) else ():
            value = first[name][0] if isinstance(first[name], list) and first[name] else first[name]
            stored = unseen.pop(name, None)
            given = str(getattr(value, "dtype", "")).removeprefix("torch.")
            if stored and given in DTYPES and given != stored:
                log.warning(
                    "%s stores %r as %s, but encode now returns %s. A column's dtype cannot change, so build into "
                    "a new folder. If the conversion is meant, declare the column: %s.",
                    *(url, name, stored, given, as_code(name, schema.columns[name])),
                )
        return result

    return watched


def _samples(work: WorkList, settings: Settings) -> Iterator[Ints]:
    """The first items, then some from all over, then the rest in case too few of those succeed.

    The first two differ in size, so that an axis that only happens to be as long as a batch is not taken for one.
    """
    size = min(MOST_FIRST_ITEMS, max(LEAST_ITEMS, settings.batch_size))
    first = np.arange(min(size, len(work) // 2 + 1))
    spread = [np.linspace(0, len(work) - 1, size).round().astype(np.int64)]
    if names := as_names(settings.bucket_by):
        spread.append(np.unique(work.codes(names), return_index=True)[1][:size])
    yield first
    yield (second := np.setdiff1d(np.concatenate(spread), first))
    rest = np.random.default_rng(0).permutation(np.setdiff1d(np.arange(len(first), len(work)), second))
    yield from (rest[at : at + settings.batch_size] for at in range(0, len(rest), settings.batch_size))


def _group_samples(work: WorkList) -> Iterator[tuple[Ints, Ints]]:
    """The first group, the last and then others, each whole, since an encoder may carry state through a group."""
    groups = work.codes(work.keep_together)
    others = np.random.default_rng(0).permutation(np.setdiff1d(groups, groups[[0, -1]]))
    for group in dict.fromkeys([groups[0], groups[-1], *others]):
        ordinals = np.flatnonzero(groups == group)
        yield ordinals, groups[ordinals]


def _columns(schema: Schema, result: Any, items: int) -> dict[str, Any]:
    try:
        return returned_columns(schema, result, items)
    except SchemaError as error:
        raise ColumnMismatch(
            f"{error} The first axis of a tensor must be the batch, also for a batch of one. torch's "
            "default_collate turns items' Python lists sideways, so make those tensors, or pass collate_fn."
        ) from None


def _check_index(work: WorkList, values: Any, ordinals: Ints) -> None:
    with contextlib.suppress(TypeError, ValueError):
        if [int(value) for value in values] == work.keys(ordinals)["index"].to_pylist():
            return
    if work.table["index"].equals(work.table.column(0)):
        raise ColumnMismatch(
            "encode returned a column 'index', but that is the name of the default key, which is each item's place "
            "in the dataset. Rename the column, or pass key='index' to make the items' own field the key."
        )


def _filled(kind: Kind) -> Kind:
    return (
        kind
        if isinstance(kind, Tensor)
        else with_leaves(kind, lambda leaf: pa.string() if leaf == NULL else leaf)
    )


def _check_kind(name: str, kind: Kind, rows: int) -> None:
    if not isinstance(kind, Tensor):
        try:
            scalar_type(kind)
        except SchemaError:
            raise SchemaError(
                f"The type of the column {brief(name)} cannot be inferred, since it is None or empty in the {rows} "
                f"items that were tried. Declare it, as in {as_code(name, _filled(kind))}, or for a tensor with "
                "fc.Tensor(dtype, shape, nullable=True)."
            ) from None


def _declaration(work: WorkList, kinds: Mapping[str, Kind], declared: Mapping[str, Any]) -> dict[str, Any]:
    keys = work.header.schema.columns
    columns = {**keys, **kinds, **keys, **declared}
    taken = [name for name in columns if isinstance(name, str)]
    return {name: with_names(name, kind, taken) for name, kind in columns.items()}


def _with_columns(work: WorkList, columns: Mapping[str, Any]) -> WorkList:
    return replace(work, header=replace(work.header, schema=declare(columns, work.header.schema.key)))


@contextlib.contextmanager
def _stopping() -> Iterator[None]:
    """For a fault of the columns, which must not be taken for one of an item and skipped."""
    try:
        yield
    except SchemaError as error:
        raise ColumnMismatch(str(error)) from None
