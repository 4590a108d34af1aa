"""`recheck`: encode a few stored rows again, to catch a change that neither identity nor stamp shows."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np

from featcache.format.errors import CacheError, IdentityError, brief, log, some_rows
from featcache.format.manifests.commits import commit_ids
from featcache.format.manifests.versions import read_head
from featcache.format.memory.arrays import is_array, row_values
from featcache.format.memory.rows import Ints
from featcache.format.tensor import named_axes
from featcache.readers.snapshot.reader import SnapshotReader
from featcache.readers.snapshot.take import take_rows
from featcache.writers.build.stored_rows import stored_rows
from featcache.writers.encode.calls import Caller, Failed
from featcache.writers.encode.difference import scalar_difference, tensor_difference, watching_precision
from featcache.writers.encode.encoder import returned_columns
from featcache.writers.encode.options import Settings
from featcache.writers.intake.batch import scalar_column
from featcache.writers.intake.work_list import WorkList
from featcache.writers.upkeep.open_snapshot import open_snapshot, snapshot_at

UNCHECKED = (
    "It was stored before, and was being encoded again as a check. recheck=0 uses the stored rows unchecked."
)


def recheck(work: WorkList, settings: Settings, caller: Caller) -> None:
    """Raises `IdentityError` for the first row that differs. Nothing is written."""
    header, head = work.header, read_head(work.header)
    if settings.force is True or settings.token not in (None, *head.forced):
        return
    if not head.version and not commit_ids(header):
        return
    source = snapshot_at(header, head) if head.complete else open_snapshot(header, None, partial=True)
    positions, addresses = stored_rows(work, source, head.forced[settings.token] if settings.token else 0)
    if not len(positions):
        return
    chosen, groups = _chosen(work, positions, settings.recheck)
    positions, addresses = positions[chosen], addresses[chosen]
    address_of = dict(zip(positions.tolist(), addresses.tolist(), strict=True))
    # Damage must not be blamed on the encoder.
    for _ in source.verified_rows(addresses):
        pass

    def first_difference(computed: Collection[str] = ()) -> tuple[int, str] | None:
        def compare(result: Any, some: Ints) -> tuple[int, str] | None:
            columns = returned_columns(header.schema, result, len(some))
            stored = np.array([address_of[at] for at in some.tolist()])
            found = _differences(work, columns, source, stored, computed)
            return next(((int(some[row]), text) for row, text in found), None)

        return _encode_again(work, caller, positions, groups, compare)

    # Watching a model changes how it runs, so that is done only to explain a difference.
    if (difference := first_difference()) and "torch" in sys.modules:
        with watching_precision() as computed:
            again = first_difference(computed)
        # An encoder that is random gets no second chance.
        difference = again if computed & {"bfloat16", "float16"} else difference
    if difference:
        raise _stale(work, *difference)


def _encode_again(
    work: WorkList,
    caller: Caller,
    positions: Ints,
    groups: Ints,
    compare: Callable[[Any, Ints], tuple[int, str] | None],
) -> tuple[int, str] | None:
    """The position of the first row that differs, and how it does."""
    failed, compared = list[Failed](), 0
    for start, stop in caller.sizes.spans(positions, groups):
        batch = caller.batch(positions[start:stop], groups[start:stop])
        for result in caller.results(batch, compare, UNCHECKED):
            if not isinstance(result, Failed):
                compared += 1
                if result.value:
                    return result.value
            elif result.skip:
                return int(result.positions[0]), f"it is now skipped, with {brief(result.reason)}"
            else:
                failed.append(result)
    if failed:
        keys, reason = (
            some_rows(work.keys(np.concatenate([each.positions for each in failed]))),
            failed[0].reason,
        )
        text = (
            f"{work.header.url} could not recheck the stored keys {keys}, which now raise {brief(reason, 400)}."
        )
        if not compared:
            raise CacheError(f"{text} Correct that, or pass recheck=0 to use the stored rows unchecked.")
        log.warning("%s Their rows are kept.", text)
    return None


def _chosen(work: WorkList, positions: Ints, count: int) -> tuple[Ints, Ints]:
    """Evenly spread places in `positions`, with the rest of their groups, and the group of each.

    The last is always among them, since an item that is put in or taken out anywhere moves it.
    """
    chosen = np.unique(np.linspace(len(positions) - 1, 0, min(count, len(positions))).round().astype(np.int64))
    if not work.keep_together:
        return chosen, chosen
    groups = work.codes(work.keep_together)[positions]
    chosen = np.flatnonzero(np.isin(groups, groups[chosen]))
    chosen = chosen[np.argsort(groups[chosen], kind="stable")]
    return chosen, groups[chosen]


def _differences(
    work: WorkList, columns: dict[str, Any], source: SnapshotReader, addresses: Ints, computed: Collection[str]
) -> Iterator[tuple[int, str]]:
    """The rows, by their place among `addresses`, in which the encoder's `columns` are not what is stored."""
    header, schema = work.header, work.header.schema
    for name in columns:
        if name not in schema.columns:
            yield 0, f"encode returns the column {brief(name)}, which the cache does not have"
    stored = take_rows(source, addresses, None).examples(0, len(addresses))
    for name in schema.columns:
        if name not in columns and name in work.table.column_names:
            continue
        given, before = columns.get(name), [row[name] for row in stored]
        if given is None:
            found = [None if value is None else "is no longer returned by encode" for value in before]
        elif tensor := schema.tensors.get(name):
            values = row_values(given)
            padded = is_array(values) and bool(named_axes(tensor))
            found = [
                tensor_difference(tensor, *pair, padded, computed) for pair in zip(before, values, strict=True)
            ]
        else:
            found = list(scalar_difference(before, scalar_column(header, name, given).to_pylist(), computed))
        yield from ((row, f"the column {name!r} {text}") for row, text in enumerate(found) if text)


def _stale(work: WorkList, position: int, difference: str) -> IdentityError:
    return IdentityError(
        f"{work.header.url} is stale: when the stored key {some_rows(work.keys(np.array([position])))} is encoded "
        f"again, {difference}. The likely causes are changed preprocessing, code or precision, other data under "
        "the same key (as when a dataset that is keyed by index is reordered), random augmentation, and dropout "
        "(call model.eval()). If the change is meant, use another path; or, if the columns and their types stay the "
        'same, pass force="a name for the change" to encode all again here. '
        "If the encoder is random on purpose, pass recheck=0. Nothing was changed."
    )
