"""Which rank a dataset reads for, and whether all ranks read the same stream."""

from __future__ import annotations

import datetime
import json
import os
import traceback
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import xxhash

from featcache.format.errors import PlanError, brief
from featcache.readers.batches.cursor import Cursor
from featcache.readers.batches.epochs import announced
from featcache.readers.batches.position import state_of
from featcache.readers.batches.stream import Stream
from featcache.readers.torch.callers import private
from featcache.readers.torch.tensors import torch

WAIT = datetime.timedelta(seconds=60)
"""How long after this rank its neighbour may finish an epoch. Ranks that train together are a step apart at most."""

_made: Counter[str] = Counter()


class Ranks:
    """One dataset's rank, and its `Peers`. `stream_of(rank, world_size)` gives the stream of epoch 0."""

    def __init__(
        self, stream_of: Callable[[int, int], Stream], rank: int | None, world_size: int | None
    ) -> None:
        if (rank is None) != (world_size is None) and world_size != 1:
            raise PlanError("Give both rank= and world_size=, or neither to take them from torch.distributed.")
        self._stream_of = stream_of
        self._given = None if world_size is None else (rank or 0, world_size)
        self._name = _name_here()
        self.data_parallel: tuple[int, int] | None = None
        """The rank and world size that a trainer asks for, where several processes share each batch."""
        self.split = False
        """Whether a trainer takes `batch_size` and `budget` to be those of all ranks together."""
        self.prepared = False
        """Whether Accelerate has prepared a Loader of this dataset."""
        self.early_length: int | None = None
        """The length that the program last took before that, on one of several ranks."""
        self._latest: tuple[tuple[int, int], bool, Stream] | None = None

    def stream(self) -> Stream:
        """The stream of epoch 0. It is made anew when a process group starts, or a trainer gives another rank."""
        place = self._given or self.data_parallel or _group() or (self._latest[0] if self._latest else (0, 1))
        if self._latest is None or self._latest[:2] != (place, self.split):
            stream = self._stream_of(*place)
            if self.split:
                stream = _divided(stream)
            self.compare("", stream)
            self._latest = place, self.split, stream
        return self._latest[2]

    def measured(self, cursor: Cursor) -> int:
        """The length of `cursor`'s epoch, for the program."""
        if cursor.latest.options.world_size > 1 and not self.prepared:
            self.early_length = cursor.steps
        return cursor.steps

    def compare(self, name: str, stream: Stream) -> None:
        """Refuse a stream that differs from that of the first rank to report. It waits for no rank."""
        if not (store := self._store()) or stream.options.world_size == 1:
            return
        store.set(f"present/{torch.distributed.get_rank()}", "")
        own = state_of(stream, stream.epoch) | {"rank": stream.options.rank}
        key = f"stream/{stream.options.world_size}/{self.split}/{name}"
        first = json.loads(store.compare_set(key, "", json.dumps(own)))
        found = [
            f"{field} is {brief(value)} here and {brief(first.get(field))} there"
            for field, value in own.items()
            if field != "rank" and value != first.get(field)
        ]
        if found:
            raise PlanError(
                f"Rank {own['rank']} would not read the same stream as rank {first['rank']}: {'; '.join(found)}. "
                "Give all ranks one plan, seed and set of options. For data of this rank's own, pass rank=0, "
                "world_size=1."
            )

    def report_end(self, epoch: int) -> None:
        if store := self._store():
            store.set(f"ended/{epoch}/{torch.distributed.get_rank()}", "")

    def await_end(self, epoch: int) -> None:
        """Wait only for the next rank: if some ranks have had the epoch and some have not, one such pair differs."""
        if not (store := self._store()):
            return
        rank = torch.distributed.get_rank()
        neighbour = (rank + 1) % torch.distributed.get_world_size()
        # An epoch that ended before the process group started was not reported.
        if not store.check([f"present/{neighbour}", f"ended/{epoch}/{rank}"]):
            return
        try:
            store.wait([f"ended/{epoch}/{neighbour}"], WAIT)
        except RuntimeError as error:
            raise PlanError(
                f"This rank has had all of epoch {epoch} and rank {neighbour} has not, so the next loops would be "
                "in different epochs. Call set_epoch on every rank before each loop, or give a loop that only one "
                "rank runs a Dataset of its own, with rank=0, world_size=1."
            ) from error

    def _store(self) -> Any:
        """This dataset's part of the process group's store. None if the ranks cannot be compared."""
        if self._given or not _group() or torch.utils.data.get_worker_info():
            return None
        c10d: Any = torch.distributed.distributed_c10d
        store = innermost = private("torch", c10d, "_get_default_store")()
        while isinstance(innermost, c10d.PrefixStore):
            innermost = innermost.underlying_store
        # The MPI backend has only a placeholder.
        if type(innermost) is c10d.Store:
            return None
        # torchrun's store outlives a restart, after which the plan and the world size may be others.
        restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT")
        return c10d.PrefixStore(f"featcache/{restarts}/{self._name}", store)


def _group() -> tuple[int, int] | None:
    """This process's rank and the world size, once there is a process group."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return None


def _name_here() -> str:
    """A name for the dataset now being made, which its twins on the other ranks get too.

    It stands for the calls that led here, so a dataset that only some ranks make does not shift the others' names.
    """
    calls = [(frame.f_code.co_name, line) for frame, line in traceback.walk_stack(None)]
    place = xxhash.xxh3_64_hexdigest(repr(calls).encode())
    _made[place] += 1
    return f"{place}/{_made[place]}"


def _divided(stream: Stream) -> Stream:
    """The stream in which the ranks share one `batch_size` and one `budget`."""
    options = stream.options
    ranks = options.world_size
    if options.batch_size and options.batch_size % ranks:
        raise PlanError(
            f"split_batches=True divides each batch among {ranks} ranks, but batch_size is {options.batch_size}. "
            f"Make it a multiple of {ranks}."
        )
    batch_size = options.batch_size and options.batch_size // ranks
    budget = options.budget and (options.budget[0], options.budget[1] / ranks)
    return announced(Stream.of(stream.examples, replace(options, batch_size=batch_size, budget=budget)))
