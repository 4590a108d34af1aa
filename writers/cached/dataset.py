"""Reading a map-style dataset in batches, as a torch DataLoader does, but one bad item at a time."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np

from featcache.format.errors import CacheError, SchemaError, brief, import_extra
from featcache.writers.encode.loading import Loader, Loading, Row
from featcache.writers.encode.workers import WorkerDied, portable
from featcache.writers.identity.as_json import is_a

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
    if isinstance(dataset, Mapping):
        raise CacheError(
            f"dataset is a {kind} with the keys {brief(list(dataset))}. Give one split, or a list of items."
        )
    if isinstance(dataset, str | bytes | os.PathLike) or hasattr(dataset, "__arrow_c_stream__"):
        raise CacheError(
            f"dataset is a {kind}. Give a list of its items, or use fc.Cache.build, which takes tables."
        )
    streams = is_a(dataset, "torch.utils.data", "IterableDataset") or is_a(
        dataset, "datasets", "IterableDataset"
    )
    if streams or not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise CacheError(
            f"The items of this {kind} cannot be asked for by index, so a build could not resume. As dataset, give "
            "something with len() and [index], such as a list; or write a stream with fc.Cache.writer."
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
    return collate(_copied(items))


def _copied(value: Any) -> Any:
    """`copy.deepcopy` would copy the whole of a tensor of which the item is one row."""
    if type(value) is dict:
        return {name: _copied(each) for name, each in value.items()}
    if type(value) in (list, tuple):
        plain = set(map(type, value)) <= {int, float, str}
        return type(value)(value if plain else map(_copied, value))
    if is_a(value, "torch", "Tensor"):
        return value.detach().clone()
    return value.copy() if type(value) is np.ndarray else value


@dataclass(frozen=True, slots=True)
class _Fetched:
    errors: dict[int, Exception]
    """By index."""
    batch: Any = None
    """Of the other items."""
    collate_error: Exception | None = None


def _fetch(dataset: Any, collate: Collate, in_worker: bool, indices: list[int]) -> _Fetched:
    items, errors = _items(dataset, indices)
    errors = {index: portable(error) if in_worker else error for index, error in errors.items()}
    try:
        return _Fetched(errors, collate(items) if len(errors) < len(indices) else None)
    except Exception as error:
        return _Fetched(errors, None, portable(error) if in_worker else error)


def _items(dataset: Any, indices: list[int]) -> tuple[Any, dict[int, Exception]]:
    items, errors, several = list[Any](), {}, getattr(dataset, "__getitems__", None)
    if several and len(indices) > 1:
        try:
            return several(indices), {}
        except Exception:
            pass  # The loop finds which items are at fault.
    for index in indices:
        try:
            items += several([index]) if several else [dataset[index]]
        except Exception as error:
            errors[index] = error
    return items, errors


class DatasetLoader(Loader):
    """Without workers it reads in the caller's thread, since many datasets cannot be shared between threads."""

    step = "the dataset"

    def __init__(
        self, dataset: Any, collate: Collate, workers: int, unreadable: Mapping[int, Exception]
    ) -> None:
        """The items that are `unreadable` fail with those errors, and are not read."""
        self._fetch = functools.partial(_fetch, dataset, collate, bool(workers))
        # This pickler sends torch tensors through shared memory.
        super().__init__(self._fetch, 1, workers, ForkingPickler.dumps)
        self.ahead, self._in_workers, self._unreadable = max(1, BATCHES_EACH * workers), workers > 0, unreadable

    def start(self, rows: list[Row]) -> Loading:
        return _Batch(self._request, [row[ITEM] for row in rows], self._unreadable)

    def _request(self, indices: list[int]) -> Callable[[], _Fetched]:
        return self.submit(indices).result if self._in_workers else functools.partial(self._fetch, indices)


class _Batch:
    """A collated batch cannot be taken apart, so for any other part than the whole its items are read again."""

    def __init__(
        self,
        request: Callable[[list[int]], Callable[[], _Fetched]],
        indices: list[int],
        unreadable: Mapping[int, Exception],
    ) -> None:
        self._request, self._indices = request, indices
        self._errors = {index: unreadable[index] for index in indices if index in unreadable}
        self._wait: Callable[[], _Fetched] | None = request(self._sound())
        self._whole: _Fetched | None = None

    def errors(self) -> dict[int, Exception]:
        wait, self._wait = self._wait, None
        try:
            self._whole = wait() if wait else self._whole
            self._errors |= self._whole.errors if self._whole else {}
        except WorkerDied:
            for index, alone in [(index, self._request([index])) for index in self._sound()]:
                try:
                    self._errors |= alone().errors
                except WorkerDied as error:
                    self._errors[index] = error
        return {
            place: self._errors[index] for place, index in enumerate(self._indices) if index in self._errors
        }

    def part(self, places: Sequence[int]) -> Any:
        indices, fetched, self._whole = [self._indices[place] for place in places], self._whole, None
        if fetched is None or indices != self._sound():
            fetched = self._request(indices)()
            if fetched.errors:
                raise next(iter(fetched.errors.values()))
        if fetched.collate_error:
            raise fetched.collate_error
        return fetched.batch

    def _sound(self) -> list[int]:
        return [index for index in self._indices if index not in self._errors]
