"""`featcache.torch.Dataset`."""

from __future__ import annotations

import functools
from typing import Unpack

from featcache._as_plan import plan_of
from featcache._plan import Plan
from featcache._snapshot import Snapshot
from featcache.format.schema import Names
from featcache.format.storage.locations import Location, Options
from featcache.readers.batches.batches import stream_of
from featcache.readers.batches.options import SharedOptions
from featcache.readers.torch.dataset import StreamDataset


class Dataset(StreamDataset):
    """Whole batches of a plan, a snapshot or a path, as torch tensors. `options` are those of `Plan.batches`.

    `rank` and `world_size` come from torch.distributed unless given, even if its process group starts later.
    Read it through a `Loader`, or a DataLoader with `batch_size=None`.
    """

    def __init__(
        self,
        source: Plan | Snapshot | Location,
        *,
        columns: Names = None,
        where: str | None = None,
        order_by: str | None = None,
        storage_options: Options = None,
        rank: int | None = None,
        world_size: int | None = None,
        **options: Unpack[SharedOptions],
    ) -> None:
        plan = plan_of(source, {"columns": columns, "where": where, "order_by": order_by}, storage_options)
        super().__init__(functools.partial(stream_of, plan._examples, options), rank, world_size)
