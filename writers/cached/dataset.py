"""Reading a map-style dataset in batches, as a torch DataLoader does, but one bad item at a time."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from multiprocessing.reduction import ForkingPickler
from typing import Any, Protocol, TypeVar

import numpy as np
import pyarrow as pa

from featcache.format.errors import CacheError, SchemaError, brief, import_extra
from featcache.format.memory.rows import Ints, ints_of, one_array
from featcache.writers.encode.faults import is_passing, patiently
from featcache.writers.encode.loading import ItemLoader, Loading, Needless, Row, Stamps
from featcache.writers.encode.workers import WorkerDied, ask_parent, portable
from featcache.writers.identity.as_json import is_a
from featcache.writers.sources.item_hash import item_hash
from featcache.writers.sources.tensor_rows import TensorRows

T = TypeVar("T")
Collate = Callable[[list[Any]], Any]
ITEM = "_item"
"""The column of the work list that holds each key's index in the dataset."""
BATCHES_EACH = 2


def checked_length(dataset: Any) -> int:
    kind = type(dataset).__name__
    if is_a(dataset, "torch.utils.data", "DataLoader"):
        raise CacheError(
            "dataset is a DataLoader. Give its .dataset, with batch_size, num_workers and collate_fn."
        )
    if is_a(dataset, "featcache._batches", "Batches"):
        raise CacheError("dataset gives batches, each of which would become one row. Give their plan.")
    if isinstance(dataset, Mapping):
        raise CacheError(
            f"dataset is a {kind} with the keys {brief(list(dataset))}. Give one split, or a list of items."
        )
    if isinstance(dataset, str | bytes | os.PathLike) or hasattr(dataset, "__arrow_c_stream__"):
        raise CacheError(
            f"dataset is a {kind}. Give a list of its items, or use fc.Cache.build, which takes tables. To make a "
            "cache from another cache, give fc.open(path)."
        )
    if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise CacheError(
            f"The items of this {kind} cannot be asked for by index, and it is no iterable in a fixed order. Give "
            "something with len() and [index], such as a list, or a stream: call a generator function, or use "
            "fc.Shards."
        )
    if not (length := len(dataset)):
        raise SchemaError("The dataset is empty. Check the path or filter that made it.")
    return length


def default_collate() -> Collate:
    return functools.partial(_collated, import_extra("torch.utils.data", "torch").default_collate)


def _collated(collate: Collate, items: list[Any]) -> Any:
    try:
        return collate(items)
    except (KeyError, RuntimeError, TypeError, ValueError) as error:
        raise SchemaError(
            f"torch's default_collate cannot make a batch of these items: {str(error)[:300].rstrip('.')}. For items "
            "such as PIL images, or arrays of different sizes, pass collate_fn: your own, or collate_fn=list to "
            "get the items as they are."
        ) from error


def on_copies(collate: Collate, items: Any) -> Any:
    """An item may be read several times, so `collate` and the encoder must not change the dataset's own."""
    try:
        return collate(copied(items))
    except Exception as error:
        first = items[0] if isinstance(items, list) and isinstance(items[0], Mapping) else {}
        if name := next((name for name, value in first.items() if isinstance(value, str)), None):
            error.add_note(
                f"The items have the text field {name!r}, which a collator such as DataCollatorWithPadding cannot "
                f"take. If that is the cause, remove the field from the dataset. It can still be the key: "
                f"key={{{name!r}: values}}."
            )
        raise


def copied(value: Any) -> Any:
    """`copy.deepcopy` would copy the whole of a tensor of which the item is one row."""
    if type(value) is dict:
        return {name: copied(each) for name, each in value.items()}
    if type(value) in (list, tuple):
        plain = set(map(type, value)) <= {int, float, str}
        return type(value)(value if plain else map(copied, value))
    if is_a(value, "torch", "Tensor"):
        return value.detach().clone()
    return value.copy() if type(value) is np.ndarray else value


class StampTaker(Protocol):
    """Stamps the items while they are loaded for the encoder, so that no item is read for its stamp alone."""

    stamp: Callable[[Any], bytes]
    """Runs where the items are read, which may be a worker process."""

    def note(self, indices: list[int], stamps: Stamps) -> None:
        """Runs in the calling process, for the items of each call of the encoder."""


@dataclass(frozen=True, slots=True)
class _Fetched:
    errors: dict[int, Exception]
    """The errors of the items that could not be read, by index."""
    stamps: Stamps
    """Of the items in the batch."""
    passed_over: dict[int, bytes]
    """By index, the stamps of the items that were read but are needless."""
    batch: Any = None
    collate_error: Exception | None = None


def _fetch(
    dataset: Any,
    collate: Collate,
    stamp: Callable[[Any], bytes] | None,
    in_worker: bool,
    request: tuple[list[int], Needless | None],
) -> _Fetched:
    indices, needless = request
    items, errors = read_items(dataset, indices)
    stamps = []
    passed_over = {}
    if stamp:
        # What `__getitems__` gives may be a whole batch, whose items only `__getitem__` can tell.
        each = items if isinstance(items, list) else [dataset[index] for index in indices]
        kept = []
        sound = []
        for index, item in zip([index for index in indices if index not in errors], each, strict=True):
            try:
                stamps.append(stamp(item))
                kept.append(item)
                sound.append(index)
            except Exception as error:
                errors[index] = error
        for at in reversed(needless(stamps) if needless and isinstance(items, list) else []):
            passed_over[sound[at]] = stamps.pop(at)
            del kept[at]
        items = kept if errors or passed_over else items
    errors = {index: portable(error) if in_worker else error for index, error in errors.items()}
    try:
        batch = collate(items) if len(errors) + len(passed_over) < len(indices) else None
    except Exception as error:
        return _Fetched(errors, stamps, passed_over, None, portable(error) if in_worker else error)
    return _Fetched(errors, stamps, passed_over, batch)


def _fetch_rows(rows: TensorRows, stamped: bool, request: tuple[list[int], Needless | None]) -> _Fetched:
    """`_fetch`, with the default `collate_fn` and stamps, for a dataset of which no item can fail."""
    indices, needless = request
    parts = rows.take(indices)
    stamps: Stamps = rows.hashes(parts) if stamped and indices else []
    passed_over = {indices[at]: bytes(stamps[at]) for at in needless(stamps)} if needless else {}
    if passed_over:
        stamps = [stamp for index, stamp in zip(indices, stamps, strict=True) if index not in passed_over]
        parts = rows.take([index for index in indices if index not in passed_over])
    return _Fetched({}, stamps, passed_over, rows.collated(parts))


def read_items(dataset: Any, indices: list[int]) -> tuple[Any, dict[int, Exception]]:
    """The items that can be read, as a DataLoader would give them to its `collate_fn`, and the errors by index."""
    together = _reads_together(dataset)
    if together:
        with contextlib.suppress(Exception):
            items = dataset.__getitems__(indices)
            if not isinstance(items, list) or (
                len(items) == len(indices) and all(i is not None for i in items)
            ):
                return items, {}
    items = []
    errors = {}
    read = functools.partial(_only_item, dataset) if together else dataset.__getitem__
    unreachable = False
    for index in indices:
        try:
            # Once a fault has outlasted the pauses, waiting again for each item would take minutes.
            item = read(index) if unreachable else patiently(read, index)
        except Exception as error:
            errors[index] = error
            unreachable |= is_passing(error)
            continue
        # A collate_fn would drop it or fill its place, and the rows after it would go to other keys.
        if item is None:
            errors[index] = SchemaError("The item is None. To leave an item out on purpose, raise fc.Skip.")
        else:
            items.append(item)
    return items, errors


def _only_item(dataset: Any, index: int) -> Any:
    items = dataset.__getitems__([index])
    if not isinstance(items, list):
        return dataset[index]
    return items[0] if items else None


def _reads_together(dataset: Any) -> bool:
    """Whether `__getitems__` gives the items that `__getitem__` does.

    That is not so where a wrapper forwards the method to the dataset inside, or a subclass inherits the method
    and has a `__getitem__` of its own.
    """
    for kind in type(dataset).__mro__:
        if "__getitems__" in vars(kind):
            if kind.__module__ != "torch.utils.data.dataset":
                return callable(dataset.__getitems__)
            # torch's own wrappers pass the call on to whatever has such an attribute.
            inner = getattr(dataset, "datasets", None) or [dataset.dataset]
            parts = inner.values() if isinstance(inner, dict) else inner
            return all(_reads_together(part) or not hasattr(part, "__getitems__") for part in parts)
        if "__getitem__" in vars(kind):
            return False
    return False


class DatasetLoader(ItemLoader):
    """Without workers, items are read in the caller's thread, since many datasets cannot be shared between threads."""

    step = "the dataset"

    def __init__(
        self,
        dataset: Any,
        collate: Collate,
        workers: int,
        unreadable: Mapping[int, Exception],
        stamping: StampTaker | None = None,
        *,
        encodes_once: bool = False,
    ) -> None:
        """The items that are `unreadable` fail with those errors, and are not read."""
        self.encodes_once = encodes_once
        stamp = None if stamping is None else stamping.stamp
        self._fetch = functools.partial(_fetch, dataset, collate, stamp, bool(workers))
        # A `Scanner` has no use for a batch, and gives `len`.
        by_default = collate is len or getattr(collate, "func", None) is _collated
        if by_default and stamp in (None, item_hash) and (rows := TensorRows.of(dataset)):
            # Taking the rows costs less than receiving them from a worker would.
            self._fetch = functools.partial(_fetch_rows, rows, stamp is not None)
            workers = 0
        # This pickler sends torch tensors through shared memory.
        super().__init__(self._fetch, 1, workers, ForkingPickler.dumps)
        self.ahead = BATCHES_EACH * workers
        self._in_workers = workers > 0
        self._unreadable = unreadable
        self._stamping = stamping

    def start(self, rows: list[Row]) -> Loading:
        return _LoadingItems(self._request, [row[ITEM] for row in rows], self._unreadable, self._stamping, None)

    def start_at(self, table: pa.Table, ordinals: Ints, needless: Needless | None = None) -> Loading:
        indices = ints_of(one_array(table[ITEM]))[ordinals].tolist()
        return _LoadingItems(self._request, indices, self._unreadable, self._stamping, needless)

    def _request(self, indices: list[int], needless: Needless | None) -> Callable[[], _Fetched]:
        if not self._in_workers:
            return functools.partial(self._fetch, (indices, needless))
        # The worker asks before it collates, so that leaving out a needless item costs no second read of the rest.
        return self.submit((indices, needless and ask_parent), needless).result


class _LoadingItems:
    """The items of one batch. A collated batch cannot be taken apart, so the items of a part are read again."""

    def __init__(
        self,
        request: Callable[[list[int], Needless | None], Callable[[], _Fetched]],
        indices: list[int],
        unreadable: Mapping[int, Exception],
        stamping: StampTaker | None,
        needless: Needless | None,
    ) -> None:
        self._request = request
        self._indices = indices
        self._stamping = stamping
        self._errors = (
            {index: unreadable[index] for index in indices if index in unreadable} if unreadable else {}
        )
        self._passed_over: dict[int, bytes] = {}
        self._wait: Callable[[], _Fetched] | None = request(self._sound(), needless)
        self._whole: _Fetched | None = None

    def errors(self) -> dict[int, Exception]:
        wait = self._wait
        self._wait = None
        try:
            if wait:
                self._whole = wait()
                self._errors |= self._whole.errors
                self._passed_over = self._whole.passed_over
        except WorkerDied:
            for index, alone in [(index, self._request([index], None)) for index in self._sound()]:
                try:
                    self._errors |= alone().errors
                except WorkerDied as error:
                    self._errors[index] = error
        if self._passed_over and self._stamping is not None:
            self._stamping.note(list(self._passed_over), list(self._passed_over.values()))
        return self._by_place(self._errors)

    def passed_over(self) -> dict[int, bytes]:
        return self._by_place(self._passed_over)

    def part(self, places: Sequence[int]) -> Any:
        indices = [self._indices[place] for place in places]
        fetched = self._whole
        self._whole = None
        if fetched is None or indices != self._sound():
            fetched = self._request(indices, None)()
            if fetched.errors:
                raise next(iter(fetched.errors.values()))
        if fetched.collate_error:
            raise fetched.collate_error
        if self._stamping is not None:
            self._stamping.note(indices, fetched.stamps)
        return fetched.batch

    def _sound(self) -> list[int]:
        left_out = self._errors.keys() | self._passed_over.keys()
        return [index for index in self._indices if index not in left_out] if left_out else self._indices

    def _by_place(self, by_index: dict[int, T]) -> dict[int, T]:
        if not by_index:
            return {}
        return {place: by_index[index] for place, index in enumerate(self._indices) if index in by_index}
