"""The options of a stream of batches, checked."""

from __future__ import annotations

import functools
import math
import numbers
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal, TypedDict

import numpy as np

from featcache.format.errors import PlanError, brief, choices, one_of, whole_number
from featcache.format.schema import Names, as_names
from featcache.readers.batches.columns import MOST_IN_A_STEP
from featcache.readers.batches.order import SHUFFLES
from featcache.readers.snapshot.packing import Packing

Transform = Callable[[dict[str, Any], np.random.Generator], Any]
Collate = Callable[[list[Any]], Any]


class SharedOptions(TypedDict, total=False):
    """The options of `Plan.batches` that are the same on every rank."""

    batch_size: int | None
    shuffle: Literal["none", "blocks", "full"]
    seed: int
    block_rows: int | None
    budget: tuple[str, float] | None
    bucket_by: Names
    remainder: Literal["keep", "drop"]
    flat: bool
    masks: bool
    pad_to: int
    transform: Transform | None
    collate: Collate | None
    checksums: bool


class BatchOptions(SharedOptions, total=False):
    """All options of `Plan.batches`."""

    rank: int
    world_size: int


@dataclass(frozen=True, slots=True, kw_only=True)
class StreamOptions:
    """The options of `Plan.batches`, which check themselves and are put into one form."""

    batch_size: int | None = None
    shuffle: str = "none"
    seed: int = 0
    block_rows: int | None = None
    budget: tuple[str, float] | None = None
    bucket_by: tuple[str, ...] = ()
    rank: int = 0
    world_size: int = 1
    remainder: str = "keep"
    flat: bool = False
    masks: bool = False
    pad_to: int = 1
    transform: Transform | None = None
    collate: Collate | None = None
    checksums: bool = True

    def __post_init__(self) -> None:
        keep = functools.partial(object.__setattr__, self)
        for name, least in ("world_size", 1), ("rank", 0), ("seed", 0), ("pad_to", 1):
            keep(name, whole_number(getattr(self, name), name, least, PlanError))
        for name in "flat", "masks", "checksums":
            keep(name, bool(getattr(self, name)))
        keep("shuffle", one_of(self.shuffle, "shuffle", SHUFFLES, PlanError))
        keep("remainder", one_of(self.remainder, "remainder", ("keep", "drop"), PlanError))
        keep("bucket_by", as_names(self.bucket_by))
        if self.batch_size is not None:
            keep("batch_size", whole_number(self.batch_size, "batch_size", 1, PlanError))
        elif self.budget is None:
            raise PlanError("Batches need a size. Pass batch_size=, budget= or both.")
        if (budget := self.budget) is not None:
            if not (isinstance(budget, tuple | list) and len(budget) == 2 and isinstance(budget[0], str)):
                raise PlanError(
                    f'budget is {brief(budget)}. Give a column and a padded total, like ("T", 16000).'
                )
            keep("budget", (budget[0], checked_total(budget[1], "The budget")))
        if self.block_rows is not None:
            if self.shuffle != "blocks":
                raise PlanError(
                    f"block_rows has no effect with shuffle={self.shuffle!r}. Pass shuffle='blocks', or leave it out."
                )
            keep("block_rows", min(whole_number(self.block_rows, "block_rows", 1, PlanError), MOST_IN_A_STEP))
        if self.rank >= self.world_size:
            raise PlanError(f"rank is {self.rank}, but world_size is {self.world_size}. Ranks count from 0.")
        for name, function in ("transform", self.transform), ("collate", self.collate):
            if function is not None and not callable(function):
                raise PlanError(f"{name} is {brief(function)}. Give a function.")
        if self.collate is not None and self.packing != Packing():
            raise PlanError(
                "flat, masks and pad_to shape the usual batch, which collate= replaces. Leave out one or the other."
            )

    @property
    def packing(self) -> Packing:
        return Packing(self.flat, self.masks, self.pad_to)

    @property
    def global_batch(self) -> int | None:
        return self.batch_size and self.batch_size * self.world_size


INSTEAD = {
    "drop_last": 'Pass remainder="drop".',
    "collate_fn": "Pass collate=.",
    "num_workers": "Give it to featcache.torch.Loader.",
    "pin_memory": "Give it to featcache.torch.Loader.",
    "sampler": "Make a plan of it: plan.select(sampler).",
    "params": "Make the plan first: snapshot.plan(where=..., params=...).",
}
"""For names that people know from elsewhere."""


def check_names(options: Iterable[str]) -> None:
    for name in options:
        if name not in (known := BatchOptions.__annotations__):
            raise TypeError(f"Batches have no option {name!r}. {INSTEAD.get(name) or choices(name, known)}")


def checked_total(total: Any, name: str) -> float:
    """A budget's total. It is an int if it is whole, so that 20 and 20.0 are the same in a saved position."""
    if isinstance(total, bool) or not isinstance(total, numbers.Real) or not 0 < float(total) < math.inf:
        raise PlanError(f"{name} is {brief(total)}. Give a number above 0.")
    if isinstance(total, numbers.Integral):
        return int(total)
    value = float(total)
    return int(value) if value.is_integer() else value
