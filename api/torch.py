"""The torch adapter. Order and reading are featcache's own; this only deals steps to workers and wraps arrays."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from featcache._plan import Plan
from featcache._snapshot import Snapshot
from featcache._sources import plan_of
from featcache.format.errors import PlanError, import_extra, whole_number
from featcache.format.locations import Location, Options
from featcache.format.schema import Names
from featcache.format.tensor import EXTENDED_DTYPES
from featcache.readers.position import restored, state_of

if TYPE_CHECKING:
    import torch
else:
    torch = import_extra("torch", "torch")

__all__ = ["Dataset", "Loader"]


class Dataset(torch.utils.data.IterableDataset[Any]):
    """Whole batches of a plan, a snapshot or a path, as torch tensors. `options` are those of `Plan.batches`."""

    def __init__(
        self,
        source: Plan | Snapshot | Location,
        *,
        columns: Names = None,
        where: str | None = None,
        order_by: str | None = None,
        storage_options: Options = None,
        **options: Any,
    ) -> None:
        plan = plan_of(source, {"columns": columns, "where": where, "order_by": order_by}, storage_options)
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            options = {
                "rank": torch.distributed.get_rank(),
                "world_size": torch.distributed.get_world_size(),
            } | options
        self._stream = plan.batches(**options)._stream
        # Shared, so that persistent workers see each new epoch and a restored step.
        self._start = torch.zeros(2, dtype=torch.int64).share_memory_()  # type: ignore[no-untyped-call]

    def __len__(self) -> int:
        return len(self._stream.order(0))

    def set_epoch(self, epoch: int) -> None:
        self._start[0], self._start[1] = whole_number(epoch, "epoch", 0, PlanError), 0

    def __iter__(self) -> Iterator[Any]:
        (epoch, step), worker = self._start.tolist(), torch.utils.data.get_worker_info()
        order = self._stream.order(epoch)
        steps = range(step, len(order))[slice(worker.id, None, worker.num_workers) if worker else slice(None)]
        return map(_tensors, self._stream.batches(order, steps))


class Loader(torch.utils.data.DataLoader[Any]):
    """A DataLoader that knows its position. `options` are DataLoader's."""

    def __init__(self, dataset: Dataset, **options: Any) -> None:
        super().__init__(dataset, batch_size=None, collate_fn=_unchanged, **options)
        self._data, self._epoch, self._step, self._restored = dataset, 0, 0, False

    def set_epoch(self, epoch: int) -> None:
        if not (self._restored and epoch == self._epoch):
            self._epoch, self._step, self._restored = epoch, 0, False

    def state_dict(self) -> dict[str, Any]:
        return state_of(self._data._stream, self._epoch, self._step)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._data._stream, self._epoch, self._step = restored(self._data._stream, state)
        self._restored = True

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        self._step, self._restored = self._step if self._restored else 0, False
        self._data._start[0], self._data._start[1] = self._epoch, self._step
        for batch in super().__iter__():
            self._step += 1
            yield batch


def _unchanged(batch: Any) -> Any:
    return batch


def _tensors(batch: Any) -> Any:
    return (
        {name: _tensor(value) for name, value in batch.items()} if isinstance(batch, dict) else _tensor(batch)
    )


def _tensor(value: Any) -> Any:
    if not isinstance(value, np.ndarray):
        return value
    if value.dtype.name not in EXTENDED_DTYPES:
        return torch.from_numpy(value)
    return torch.from_numpy(value.view(f"i{value.itemsize}")).view(getattr(torch, value.dtype.name))
