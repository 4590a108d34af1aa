"""Reading a dataset's items for something small from each, such as its key or its hash."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

from featcache.format.errors import SchemaError
from featcache.format.memory.prefetch import prefetch
from featcache.writers.cached.dataset import ITEM, DatasetLoader
from featcache.writers.encode.calls import ColumnMismatch
from featcache.writers.encode.faults import is_passing
from featcache.writers.sources.item_hash import Unhashable
from featcache.writers.sources.records import RecordDataset

MOST_ITEMS = 32
"""A worker reads so many items at a time."""


class Scanner:
    """Applies a function to items where they are read. Its workers start with the first read, and stay."""

    def __init__(self, dataset: Any, function: Callable[[Any], Any], workers: int) -> None:
        self.stamp = function
        self.workers = 0 if isinstance(dataset, list | tuple | RecordDataset) else workers
        self._loader = DatasetLoader(dataset, len, self.workers, {}, self)
        self._values: Any = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._loader.__exit__()

    def note(self, indices: list[int], stamps: Any) -> None:
        self._values = stamps

    def read(self, indices: Sequence[int]) -> Iterator[tuple[list[int], list[Any], dict[int, Exception]]]:
        """In pieces: the indices of the items that were read, the function's values, and the others' errors.

        An error that is no fault of its item is raised.
        """
        if not len(indices):
            return
        self._loader.prepare()
        # An even number, so that an item which is asked for twice is read twice by one worker.
        size = min(MOST_ITEMS, 2 * math.ceil(len(indices) / max(2, 2 * self.workers)))
        pieces = (list(indices[at : at + size]) for at in range(0, len(indices), size))
        started = ((piece, self._loader.start([{ITEM: index} for index in piece])) for piece in pieces)
        with contextlib.closing(
            prefetch(started, self._loader.ahead) if self._loader.ahead else started
        ) as loading:
            for piece, items in loading:
                errors = items.errors()
                for error in errors.values():
                    if isinstance(error, ColumnMismatch | Unhashable):
                        raise SchemaError(str(error)) from None
                    if is_passing(error):
                        raise error
                sound = [place for place in range(len(piece)) if place not in errors]
                self._values = []
                if sound:
                    items.part(sound)
                failed = {piece[place]: error.with_traceback(None) for place, error in errors.items()}
                yield [piece[place] for place in sound], self._values, failed
