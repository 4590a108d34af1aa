"""A cache of the most recently used values."""

from __future__ import annotations

import contextlib
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

V = TypeVar("V")


class LruCache(Generic[V]):
    """Pickles empty. It takes no lock, which a fork could inherit held: racing threads may load twice."""

    def __init__(self, room: int) -> None:
        self._room = room
        self._values: OrderedDict[Hashable, tuple[V, int]] = OrderedDict()
        self._weight = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return LruCache, (self._room,)

    def items(self) -> list[tuple[Any, V]]:
        return [(key, value) for key, (value, _) in self._values.copy().items()]

    def get(self, key: Hashable, load: Callable[[], V], weigh: Callable[[V], int] = lambda _: 1) -> V:
        with contextlib.suppress(KeyError):
            self._values.move_to_end(key)
            return self._values[key][0]
        value = load()
        entry = value, weigh(value)
        if self._values.setdefault(key, entry) is entry:
            self._weight += entry[1]
        with contextlib.suppress(KeyError):
            while self._weight > self._room and len(self._values) > 1:
                self._weight -= self._values.popitem(last=False)[1][1]
        return value
