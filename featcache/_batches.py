"""`fc.batches`."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any, Unpack

from featcache._as_plan import Source, plan_of
from featcache._plan import Plan
from featcache._snapshot import Snapshot
from featcache.format.errors import PlanError, brief
from featcache.format.schema import Names
from featcache.format.storage.locations import Options
from featcache.readers.batches.batches import Batches, stream_of
from featcache.readers.batches.epochs import PlanOfEpoch
from featcache.readers.batches.options import BatchOptions, check_names
from featcache.readers.plans.examples import PlanExamples


def batches(
    source: Source | Callable[[int], Source],
    *,
    columns: Names = None,
    where: str | None = None,
    order_by: str | None = None,
    storage_options: Options = None,
    follow_links: bool = False,
    **options: Unpack[BatchOptions],
) -> Batches:
    """Batches of NumPy arrays, from a source that may be another plan in each epoch. It needs no torch.

    Args:
        source: A plan, a snapshot, the path of a saved plan or of a cache, or a function from the epoch's number to
            one of these. The function is called now for epoch 0, and then whenever `set_epoch` or
            `load_state_dict` goes to another epoch.
        columns: For a snapshot, the columns to read. By default all are.
        where: For a snapshot, a SQL condition that chooses the rows.
        order_by: For a snapshot, a SQL expression that sorts the rows.
        storage_options: Settings for the object store, if the source is a URL.
        follow_links: Read files that are symbolic links to places outside the cache's or plan's folder.
        **options: Those of `Plan.batches`.
    """
    check_names(options)
    choices = {"columns": columns, "where": where, "order_by": order_by}
    first, later = plans_of(source, choices, storage_options, follow_links)
    return Batches(stream_of(first, options, options.get("rank", 0), options.get("world_size", 1)), later)


def plans_of(
    source: Any, choices: dict[str, Any], options: Options, follow_links: bool
) -> tuple[PlanExamples, PlanOfEpoch | None]:
    """The plan of epoch 0; and if `source` is a function of the epoch, what gives the others."""
    as_plan = functools.partial(plan_of, choices=choices, options=options, follow_links=follow_links)
    if not callable(source):
        return as_plan(source)._examples, None
    later = functools.partial(_plan_of_epoch, source, as_plan)
    return later(0), later


def _plan_of_epoch(function: Callable[[int], Any], as_plan: Callable[[Any], Plan], epoch: int) -> PlanExamples:
    source = function(epoch)
    if not isinstance(source, Plan | Snapshot | str | os.PathLike):
        raise PlanError(
            f"The function returned {brief(source)} for epoch {epoch}. Return a plan, such as plan.select(positions)."
        )
    return as_plan(source)._examples
