"""`featcache.torch.Loader`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from multiprocessing.context import BaseContext
from typing import Any, TypedDict, Unpack

from featcache.format.errors import PlanError, brief
from featcache.readers.batches.cursor import Cursor
from featcache.readers.torch import accelerate, lightning, repeats
from featcache.readers.torch.dataset import StreamDataset, ahead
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


class Loader(accelerate.Preparable, torch.utils.data.DataLoader[Any]):
    """A DataLoader that knows its position, so that a run can resume with any number of workers and ranks.

    Each loop goes on to the next epoch, unless `set_epoch` is called before it. A look at the first batch is no loop.

    Workers are started only if they have something to do. Plain batches from a file system come several times faster
    from threads in this process, so `num_workers` takes effect with a `transform`, `collate`, `collate_fn`,
    `worker_init_fn` or `multiprocessing_context`, for remote caches, and for tensors that Python decodes.

    Args:
        dataset: A `Dataset`, which decides the size and the order of the batches.
        **options: DataLoader's `num_workers`, `persistent_workers`, `prefetch_factor`, `pin_memory`, `timeout`,
            `worker_init_fn`, `multiprocessing_context`, `generator` and `collate_fn`, which gets a whole batch.
            Those that would change which batch comes when, such as `batch_size` and `shuffle`, are refused.
    """

    dataset: StreamDataset
    sampler: lightning.EpochSampler  # type: ignore[assignment]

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
        vars(self)["sampler"] = lightning.EpochSampler(dataset._shared)
        self._persistent: torch.utils.data.DataLoader[Any] | None = None
        self._loops = 0

    @property
    def _cursor(self) -> Cursor:
        return self.sampler.cursor.placed()

    def __len__(self) -> int:
        """The steps of the whole of this epoch, the same on every rank."""
        lightning.place(self.dataset._ranks)
        self.sampler.before_len()
        return self.dataset._ranks.measured(self._cursor)

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of `epoch`. A position just restored in that epoch is kept."""
        self._cursor.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """A few JSON values, the same on every rank. It counts the batches that have been handed out."""
        return self._cursor.state()

    def load_state_dict(self, state: Mapping[str, Any], *, strict: bool = True) -> list[str]:
        """Have the next loop continue from `state`, with any workers and any world size at the same global batch.

        Stages that had not begun may have changed. It returns what `strict=False` accepted, and logs that too.

        Args:
            state: What `state_dict` returned.
            strict: If false, also accept corrected values under the same keys in the same order; and, without a
                budget or `shuffle="blocks"`, another global batch. The epoch goes on with the examples that it
                has not had.
        """
        return self._cursor.restore(state, strict)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        # Nothing starts before the first batch is asked for: Lightning calls iter() first and set_epoch() second.
        self.dataset._shared.lent = True
        with contextlib.closing(repeats.OpenLoop(self._cursor)):
            yield from self._cursor.walk(self._read)

    def _read(self, source: Cursor, steps: range) -> Iterator[Any]:
        dataset = self.dataset._serving(source)
        only_reads = source.stream.reads_ahead and self.collate_fn is _unchanged
        if self.num_workers and (self._wants_processes() or not only_reads):
            batches = self._from_workers(dataset)
        elif self.collate_fn is _unchanged and not self.pin_memory:
            batches = iter(dataset) if only_reads else ahead(dataset)
        else:
            pinning = self.pin_memory and torch.accelerator.is_available()
            device = torch.accelerator.current_device_index() if pinning else None
            batches = ahead(_pinning_through(device, self._plain(dataset, IN_PROCESS)))
        return self._prepared.batches(batches, len(steps)) if self._prepared else batches

    def _wants_processes(self) -> bool:
        """Whether workers are asked for more than reading, which the kernel's threads do several times faster."""
        own_loop = type(self.dataset).__iter__ is not StreamDataset.__iter__
        return own_loop or self.worker_init_fn is not None or self.multiprocessing_context is not None

    def _from_workers(self, dataset: StreamDataset) -> Iterator[Any]:
        cursor = dataset._shared.cursor
        cursor.stream.prepare()
        if (loader := self._persistent) is None:
            loader = self._plain(dataset, LoaderOptions.__annotations__)
        else:
            running: Any = loader.dataset
            running._shared.cursor = cursor
            running._shared.board.post(cursor)
        self._persistent = loader if self.persistent_workers else None
        this_loop = self._loops = self._loops + 1
        for batch in _started(loader):
            yield batch
            if self.persistent_workers and this_loop != self._loops:
                raise PlanError(
                    "Another loop over this Loader has taken its persistent workers. Give that loop its own Loader."
                )

    def _plain(self, dataset: StreamDataset, options: Iterable[str]) -> torch.utils.data.DataLoader[Any]:
        """A plain DataLoader with some of this one's options."""
        cursor = dataset._shared.cursor
        # Seeding workers from torch's global generator would put a resumed run's dropout one draw out of step.
        seed = hash(
            (torch.initial_seed(), cursor.loop.start.epoch, cursor.loop.start.step, cursor.latest.options.rank)
        )
        chosen = {name: getattr(self, name) for name in options}
        chosen["generator"] = self.generator or torch.Generator().manual_seed(seed)
        return torch.utils.data.DataLoader(dataset, batch_size=None, **chosen)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_persistent": None}


def _started(loader: Iterable[Any]) -> Iterator[Any]:
    """A DataLoader draws its seed on the default device, where a generator of the CPU is refused."""
    with torch.device("cpu"):
        return iter(loader)


def _pinning_through(device: int | None, loader: Iterable[Any]) -> Iterator[Any]:
    """A new thread would pin memory through device 0, and so make a context there for every rank."""
    if device is not None:
        torch.accelerator.set_device_index(device)
    yield from _started(loader)


def _unchanged(batch: Any) -> Any:
    return batch
