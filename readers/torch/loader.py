"""`featcache.torch.Loader`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from featcache.format.errors import PlanError, brief
from featcache.readers.batches.cursor import Cursor
from featcache.readers.prefetch import prefetch
from featcache.readers.torch import guards
from featcache.readers.torch.dataset import AHEAD, READER, StreamDataset
from featcache.readers.torch.tensors import torch

# DataLoader's options that would change which batch comes when: the value that each must keep, and what to do.
FIXED = {
    "batch_size": (None, "Give batch_size= to the Dataset."),
    "shuffle": (False, "Give shuffle='full' to the Dataset."),
    "drop_last": (False, "Give remainder='drop' to the Dataset."),
    "sampler": (None, "The plan and the Dataset's options decide the order."),
    "batch_sampler": (None, "The plan and the Dataset's options decide the order."),
    "in_order": (True, "A position counts batches, so they must arrive in order."),
}
PASSED_ON = (
    *("num_workers", "collate_fn", "pin_memory", "timeout", "worker_init_fn", "multiprocessing_context"),
    *("prefetch_factor", "persistent_workers"),
)


class Loader(torch.utils.data.DataLoader[Any]):
    """A DataLoader that knows its position. `options` are DataLoader's, other than those that choose batches.

    After a complete pass it goes on to the next epoch, unless `set_epoch` is called before the next pass.
    """

    sampler: Any
    use_stateful_dataloader = True
    """Has `accelerator.save_state` include the position."""

    def __init__(self, dataset: StreamDataset, **options: Any) -> None:
        if not isinstance(dataset, StreamDataset):
            raise PlanError(f"Loader was given {brief(dataset)}. Give it a featcache.torch.Dataset.")
        for name, (fixed, remedy) in FIXED.items():
            if (value := options.pop(name, None)) is not None and value is not fixed:
                raise PlanError(f"Loader cannot take {name}={brief(value)}. {remedy}")
        collate = options.pop("collate_fn", None) or _unchanged
        super().__init__(dataset, batch_size=None, collate_fn=collate, **options)
        # Lightning announces epochs to the sampler, which DataLoader does not let a subclass set.
        vars(self)["sampler"] = _Position(dataset)
        self._persistent: torch.utils.data.DataLoader[Any] | None = None
        self._passes, self._accelerated = 0, False

    def __len__(self) -> int:
        """The steps of a whole epoch, the same on every rank."""
        return int(self.sampler.cursor.stream.steps)

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of `epoch`. A position just restored in that epoch is kept."""
        self.sampler.cursor.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """A few JSON values, the same on every rank. It counts the batches that have been handed out."""
        cursor: Cursor = self.sampler.cursor
        return cursor.state()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Have the next pass continue from `state`, with any workers and any world size at the same global batch."""
        self.sampler.cursor.restore(state)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        # Nothing starts before the first batch is asked for: Lightning calls iter() first and set_epoch() second.
        cursor: Cursor = self.sampler.cursor
        if cursor.ended:
            cursor.set_epoch(cursor.epoch + 1)
        steps = cursor.begin()
        self.sampler.dataset._shared[READER] = 1
        batches = self._batches(replace(cursor, resuming=True)) if steps else iter(())
        if self._accelerated:
            batches = guards.accelerated(batches, len(steps))
        yield from cursor.counted(batches, cursor.epoch, steps)

    def _batches(self, start: Cursor) -> Iterator[Any]:
        loader = self._loader_at(start)
        if not self.num_workers:
            pinning = self.pin_memory and torch.accelerator.is_available()
            device = torch.accelerator.current_device_index() if pinning else None
            yield from prefetch(_on_device(loader, device), AHEAD)
            return
        this_pass = self._passes = self._passes + 1
        for batch in loader:
            yield batch
            if self.persistent_workers and this_pass != self._passes:
                raise PlanError(
                    "Another loop over this Loader has taken its persistent workers. Give that loop its own Loader."
                )

    def _loader_at(self, start: Cursor) -> torch.utils.data.DataLoader[Any]:
        """A plain DataLoader over a private copy of the dataset, set to read from `start`."""
        served: Any = self._persistent.dataset if self._persistent is not None else None
        if self._persistent is not None and served._cursor.stream is start.stream:
            served._cursor = start
            served._publish()
            return self._persistent
        if self.num_workers:
            self.sampler.dataset._prepare()
        # Seeding workers from torch's global generator would put a resumed run's dropout one draw out of step.
        seed = hash((torch.initial_seed(), start.epoch, start.step, start.stream.options.rank))
        loader = torch.utils.data.DataLoader(
            self.sampler.dataset._serve(start),
            batch_size=None,
            generator=self.generator or torch.Generator().manual_seed(seed),
            **{name: getattr(self, name) for name in PASSED_ON},
        )
        self._persistent = loader if self.persistent_workers else None
        return loader

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_persistent": None}

    @property
    def _is_accelerate_prepared(self) -> bool:
        """Has `accelerator.prepare` return this loader as it is. It then sets the flag, which tells us of it."""
        return True

    @_is_accelerate_prepared.setter
    def _is_accelerate_prepared(self, value: bool) -> None:
        self._accelerated = value

    @property
    def drop_last(self) -> bool:
        """Always false. Accelerate reads it when it copies a loader's options into one of its own."""
        guards.refuse_rebuilding()
        return False

    @drop_last.setter
    def drop_last(self, value: bool) -> None:
        pass


class _Position:
    """A Loader's own cursor, which also obeys calls to the dataset's `set_epoch` and `load_state_dict`."""

    def __init__(self, dataset: StreamDataset) -> None:
        theirs = dataset._current()
        self.dataset = dataset
        self._cursor = replace(theirs) if theirs.resuming else Cursor(theirs.stream, theirs.epoch)
        self._stream, self._moves = dataset._stream, dataset._moves

    @property
    def cursor(self) -> Cursor:
        dataset, theirs = self.dataset, self.dataset._current()
        if self._stream is not dataset._stream:
            self._cursor.move_to(dataset._stream)
            self._stream = dataset._stream
        if self._moves != dataset._moves:
            self._moves = dataset._moves
            if theirs.resuming:
                self._cursor.restore(theirs.state())
            else:
                self._cursor.set_epoch(theirs.epoch)
        return self._cursor

    def set_epoch(self, epoch: int) -> None:
        self.cursor.set_epoch(epoch)


def _on_device(batches: Iterable[Any], device: int | None) -> Iterator[Any]:
    """A new thread would pin memory through device 0, and so make a context there for every rank."""
    if device is not None:
        torch.accelerator.set_device_index(device)
    yield from batches


def _unchanged(batch: Any) -> Any:
    return batch
