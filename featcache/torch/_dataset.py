"""`featcache.torch.Dataset`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Unpack

from featcache._as_plan import Source
from featcache._batches import plans_of
from featcache.format.schema import Names
from featcache.format.storage.locations import Options
from featcache.readers.batches.batches import stream_of
from featcache.readers.batches.options import SharedOptions, check_names
from featcache.readers.torch.dataset import StreamDataset


class Dataset(StreamDataset):
    """Whole batches as torch tensors. Read it through a `Loader`, or a DataLoader with `batch_size=None`.

    For a trainer that batches by itself, such as `transformers.Trainer`, use `Examples` instead.

    Args:
        source: A plan, a snapshot, the path of a saved plan or of a cache, or a function from the epoch's number to
            one of these. The function is called in each rank's main process: now for epoch 0, and then as each
            other epoch is entered. It must give the same plan on every rank.
        columns: For a snapshot, the columns to read. By default all are.
        where: For a snapshot, a SQL condition that chooses the rows.
        order_by: For a snapshot, a SQL expression that sorts the rows.
        storage_options: Settings for the object store, if the source is a URL.
        follow_links: Read files that are symbolic links to places outside the cache's or plan's folder.
        rank: The number of this process in data-parallel training. Give it together with `world_size`, or leave
            both out to take them from torch.distributed, even if its process group starts later.
        world_size: The number of such processes.
        **options: The other options of `Plan.batches`, such as `batch_size` and `shuffle`.
    """

    def __init__(
        self,
        source: Source | Callable[[int], Source],
        *,
        columns: Names = None,
        where: str | None = None,
        order_by: str | None = None,
        storage_options: Options = None,
        follow_links: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
        **options: Unpack[SharedOptions],
    ) -> None:
        check_names(options)
        choices = {"columns": columns, "where": where, "order_by": order_by}
        first, later = plans_of(source, choices, storage_options, follow_links)
        super().__init__(functools.partial(stream_of, first, options), rank, world_size, later)
