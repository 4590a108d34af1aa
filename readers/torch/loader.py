"""`featcache.torch.Loader`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from multiprocessing.context import BaseContext
from typing import Any, TypedDict, Unpack

from featcache.format.errors import PlanError, brief
from featcache.format.memory.prefetch import prefetch
from featcache.readers.batches.cursor import Cursor
from featcache.readers.torch import guards, lightning
from featcache.readers.torch.accelerate import Accelerated
from featcache.readers.torch.dataset import AHEAD, StreamDataset
from featcache.readers.torch.shared import READER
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
IN_PROCESS = ("collate_fn", "pin_memory")
"""The options that apply without workers."""


class LoaderOptions(TypedDict, total=False):
    """The options of DataLoader that a Loader takes."""

    num_workers: int
    collate_fn: Callable[[Any], Any] | None
    pin_memory: bool
    timeout: float
    worker_init_fn: Callable[[int], None] | None
    multiprocessing_context: BaseContext | str | None
    prefetch_factor: int | None
    persistent_workers: bool
    generator: torch.Generator | None


class Loader(torch.utils.data.DataLoader[Any]):
    """A DataLoader that knows its position, so that a run can resume with any number of workers and ranks.

    After a complete loop it goes on to the next epoch, unless `set_epoch` is called before the next loop.

    Workers are started only if they have something to do. Plain batches from a file system come several times faster
    from threads in this process, so `num_workers` takes effect with a `transform`, `collate`, `collate_fn`,
    `checksums`, `worker_init_fn` or `multiprocessing_context`, for remote caches, and for tensors that Python decodes.

    Args:
        dataset: A `Dataset`, which decides the size and the order of the batches.
        **options: DataLoader's `num_workers`, `persistent_workers`, `prefetch_factor`, `pin_memory`, `timeout`,
            `worker_init_fn`, `multiprocessing_context`, `generator` and `collate_fn`, which gets a whole batch.
            Those that would change which batch comes when, such as `batch_size` and `shuffle`, are refused.
    """

    sampler: Any
    use_stateful_dataloader = True
    """Has `accelerator.save_state` include the position."""

    def __init__(self, dataset: StreamDataset, **options: Unpack[LoaderOptions]) -> None:
        if not isinstance(dataset, StreamDataset):
            raise PlanError(
                f"Loader was given {brief(dataset)}. Give it a featcache.torch.Dataset. Examples go in a DataLoader."
            )
        given: dict[str, Any] = dict(options)
        for name, (fixed, remedy) in FIXED.items():
            if (value := given.pop(name, None)) is not None and value is not fixed:
                raise PlanError(f"Loader cannot take {name}={brief(value)}. {remedy}")
        collate = given.pop("collate_fn", None) or _unchanged
        super().__init__(dataset, batch_size=None, collate_fn=collate, **given)
        # Lightning announces epochs to the sampler, which DataLoader does not let a subclass set.
        vars(self)["sampler"] = _Position(dataset)
        self._persistent: torch.utils.data.DataLoader[Any] | None = None
        self._accelerated: Accelerated | None = None
        self._passes, self._measured = 0, False

    def __len__(self) -> int:
        """The steps of the whole of this epoch, the same on every rank."""
        cursor: Cursor = self.sampler.cursor
        self._measured |= cursor.stream.options.world_size > 1
        return cursor.steps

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
        self.sampler.dataset._shared.numbers[READER] = 1
        batches = self._batches(replace(cursor, resuming=True)) if steps else iter(())
        if self._accelerated:
            batches = self._accelerated.batches(batches, len(steps))
        yield from cursor.counted(batches, cursor.epoch, steps)

    def _batches(self, start: Cursor) -> Iterator[Any]:
        only_reads = start.stream.reads_ahead and self.collate_fn is _unchanged
        workers = self.num_workers if self._wants_processes() or not only_reads else 0
        if only_reads and not (workers or self.pin_memory):
            yield from self.sampler.dataset._serve(start)
            return
        loader = self._loader_at(start, workers)
        if not workers:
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

    def _wants_processes(self) -> bool:
        """Whether workers are asked for more than reading, which the kernel's threads do several times faster."""
        own_loop = type(self.sampler.dataset).__iter__ is not StreamDataset.__iter__
        return own_loop or self.worker_init_fn is not None or self.multiprocessing_context is not None

    def _loader_at(self, start: Cursor, workers: int) -> torch.utils.data.DataLoader[Any]:
        """A plain DataLoader over a private copy of the dataset, set to read from `start`."""
        served: Any = self._persistent.dataset if self._persistent is not None else None
        if (
            workers
            and self._persistent is not None
            and (served._cursor.stream is start.stream or start.epochs.vary(start.stream))
        ):
            served._cursor = start
            served._publish()
            return self._persistent
        if workers:
            start.stream.prepare()
        # Seeding workers from torch's global generator would put a resumed run's dropout one draw out of step.
        seed = hash((torch.initial_seed(), start.epoch, start.step, start.stream.options.rank))
        options = {
            name: getattr(self, name) for name in (LoaderOptions.__annotations__ if workers else IN_PROCESS)
        }
        options["generator"] = self.generator or torch.Generator().manual_seed(seed)
        loader = torch.utils.data.DataLoader(self.sampler.dataset._serve(start), batch_size=None, **options)
        self._persistent = loader if loader.persistent_workers else None
        return loader

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_persistent": None}

    @property
    def _is_accelerate_prepared(self) -> bool:
        """Has `accelerator.prepare` return this loader as it is. It then sets the flag, which tells us of it."""
        return True

    @_is_accelerate_prepared.setter
    def _is_accelerate_prepared(self, value: bool) -> None:
        self._accelerated = (self._accelerated or Accelerated(self._measured)) if value else None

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
        self._cursor = (
            replace(theirs) if theirs.resuming else Cursor(theirs.stream, theirs.epochs, theirs.epoch)
        )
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
        cursor = self.cursor
        cursor.set_epoch(epoch)
        if cursor.epochs.vary(cursor.stream):
            lightning.measure_again(self)


def _on_device(batches: Iterable[Any], device: int | None) -> Iterator[Any]:
    """A new thread would pin memory through device 0, and so make a context there for every rank."""
    if device is not None:
        torch.accelerator.set_device_index(device)
    yield from batches


def _unchanged(batch: Any) -> Any:
    return batch
