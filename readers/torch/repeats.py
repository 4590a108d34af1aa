"""Refusing to train on one shuffle twice, as a program does that makes its Loader or Dataset anew in each epoch.

To read the same order again is right in a test, or for a second model. So only an optimizer's step is refused.
"""

from __future__ import annotations

import functools
import weakref
from typing import Any

from torch.optim.optimizer import register_optimizer_step_pre_hook

from featcache.format.errors import PlanError
from featcache.readers.batches.cursor import Cursor
from featcache.readers.batches.position import state_of
from featcache.readers.torch.tensors import torch

_unchecked: set[OpenLoop] = set()
"""The open loops during which no optimizer has taken a step yet."""
_trained: weakref.WeakKeyDictionary[Any, dict[str, weakref.WeakSet[Cursor]]] = weakref.WeakKeyDictionary()
"""For each optimizer and each order that it has trained on, the cursors that gave it that order."""


class OpenLoop:
    """Until it is closed, an optimizer's step is taken to be on `cursor`'s batches."""

    def __init__(self, cursor: Cursor) -> None:
        self.cursor = cursor
        # A loop that is open at exit is closed when this module has lost its names.
        self._unchecked = _unchecked
        if cursor.shuffles:
            _watch_optimizers()
            _unchecked.add(self)

    def close(self) -> None:
        self._unchecked.discard(self)


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_a_step)


def _before_a_step(optimizer: Any, args: Any, kwargs: Any) -> None:
    if torch.compiler.is_compiling() or not _unchecked:
        return
    orders = {loop.cursor: _order_of(loop.cursor) for loop in list(_unchecked)}
    _unchecked.clear()
    trained = _trained.setdefault(optimizer, {})
    if any(
        order in trained and cursor not in trained[order] and not cursor.told
        for cursor, order in orders.items()
    ):
        raise PlanError(
            "This optimizer has trained on these batches in this order before, because a new Loader or Dataset "
            "starts at the same epoch as the last. Make it once, outside the loop over epochs, or call its set_epoch "
            "before the loop."
        )
    for cursor, order in orders.items():
        trained.setdefault(order, weakref.WeakSet()).add(cursor)


def _order_of(cursor: Cursor) -> str:
    return repr([state_of(cursor.latest, cursor.loop.start.epoch), cursor.latest.options.rank])
