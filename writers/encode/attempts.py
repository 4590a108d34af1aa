"""One call of the encoder with its retries, and the check that an item which worked before still works."""

from __future__ import annotations

import functools
import itertools
import sys
from collections.abc import Callable, Generator
from typing import Any, TypeVar

import numpy as np

from featcache.format.errors import CacheError, IdentityError
from featcache.format.memory.device import finish_device_work
from featcache.format.memory.rows import Ints
from featcache.writers.encode.batching import WorkBatch
from featcache.writers.encode.faults import Fault, pause_after
from featcache.writers.encode.lanes import Call, Pause
from featcache.writers.encode.loading import ItemLoader
from featcache.writers.encode.options import Encode
from featcache.writers.event_loop import awaited
from featcache.writers.intake.work_list import WorkList

T = TypeVar("T")
Convert = Callable[[Any, Ints], T]
Calling = Generator[Call, None, T]
"""Work that yields its calls of the encoder for someone else to make, and then returns a `T`."""
COUNTING_BACKENDS = ("gloo", "nccl", "ucc", "xccl")
MOST_SEARCHED = 4_096
MOST_SEARCH_ERRORS = 64
MOST_SEARCH_OUTAGES = 3


class SharedEncoder(CacheError):
    """The encoder exchanges tensors with other ranks. That always stops the build."""


class Attempts:
    """Calls the encoder, and remembers a *witness*: items that have worked in this process."""

    def __init__(self, work: WorkList, encode: Encode, loader: ItemLoader) -> None:
        self._work = work
        self._loader = loader
        self._encode = functools.partial(_called, encode)
        self._searched = False
        self.witness: Ints = np.empty(0, np.int64)
        """The ordinals of the largest call that has worked."""
        self.worked = False
        self.flaky = False
        """Whether something has failed and then worked, so that a few failures prove little."""

    def batch(self, ordinals: Ints, groups: Ints | None = None) -> WorkBatch:
        self._loader.prepare()
        items = self._loader.start_at(self._work.table, ordinals)
        return WorkBatch(ordinals, ordinals if groups is None else groups, items)

    def once(self, batch: WorkBatch, places: Ints, convert: Convert[T]) -> Calling[T | Fault]:
        try:
            yield (call := Call(self._encode, batch.items.part(places.tolist())))
            value = convert(call.result(), batch.ordinals[places])
        except (IdentityError, SharedEncoder):
            raise
        except Exception as error:
            return Fault.of(error)
        self.worked = True
        return value

    def with_retries(
        self, batch: WorkBatch, places: Ints, convert: Convert[T], patient: bool
    ) -> Calling[T | Fault]:
        pauses = 0
        while isinstance(outcome := (yield from self.once(batch, places, convert)), Fault) and outcome.passing:
            if (seconds := pause_after(outcome.error, pauses, patient=patient)) is None:
                break
            outcome.release()
            yield Pause(seconds)
            pauses += 1
        return outcome

    def remember(self, ordinals: Ints) -> None:
        """Take these items as the witness, unless a larger one is known. Their groups must be finished."""
        if len(ordinals) >= len(self.witness):
            self.witness = ordinals

    def outage(self, after: Fault, check: Convert[Any] | None) -> Calling[Fault | None]:
        """Try the witness, with pauses, until it works. Returns its fault if it never does.

        Without a `check` of the result, the witness is only loaded.
        """
        # One small item may fit on a GPU that another program has nearly filled.
        some = self._starts(self.witness[: max(1, len(self.witness) // 2) if after.out_of_memory else 1])
        for pauses in itertools.count():
            if (fault := (yield from self._fault_of(some, check))) is None:
                break
            self.flaky = True
            if (
                fault.breaks_device
                or (seconds := pause_after(fault.error, pauses, patient=fault.passing)) is None
            ):
                return fault
            fault.release()
            yield Pause(seconds)
        return None

    def search(self, avoid: Callable[[Ints], bool], check: Convert[Any]) -> Calling[None]:
        """Look once, all over the work list, for an item that works, since none has in this process."""
        if self._searched:
            return
        self._searched = True
        errors = outages = 0
        drawn = np.random.default_rng(0).choice(
            len(self._work), min(len(self._work), MOST_SEARCHED), replace=False
        )
        for some in self._starts(drawn).reshape(-1, 1):
            if avoid(some):
                continue
            if (fault := (yield from self._fault_of(some, check))) is None:
                self.remember(some)
                return
            fault.release()
            errors += not fault.on_purpose
            outages += fault.passing
            if fault.breaks_device or errors >= MOST_SEARCH_ERRORS or outages >= MOST_SEARCH_OUTAGES:
                return

    def _fault_of(self, ordinals: Ints, check: Convert[Any] | None) -> Calling[Fault | None]:
        batch = self.batch(ordinals)
        for error in batch.items.errors().values():
            return Fault.of(error, loading=True)
        if check is None:
            return None
        outcome = yield from self.once(batch, np.arange(len(ordinals)), check)
        return outcome if isinstance(outcome, Fault) else None

    def _starts(self, ordinals: Ints) -> Ints:
        """The first item of each one's group, since an encoder that carries state cannot begin in the middle."""
        if not self._work.keep_together:
            return ordinals
        return np.array(list(dict.fromkeys(self._group_starts[ordinals].tolist())), np.int64)

    @functools.cached_property
    def _group_starts(self) -> Ints:
        codes = self._work.codes(self._work.keep_together)
        _, firsts, groups = np.unique(codes, return_index=True, return_inverse=True)
        starts: Ints = firsts[groups]
        return starts


def _called(encode: Encode, argument: Any) -> Any:
    before = _collective_calls()
    try:
        result = awaited(encode(argument))
    except Exception:
        _check_alone(before)
        raise
    _check_alone(before)
    finish_device_work()
    return result


def _collective_calls() -> int:
    """A number that grows with each call that this process makes to other ranks."""
    c10d = sys.modules.get("torch.distributed.distributed_c10d")
    if c10d is None or not c10d.is_initialized():
        return 0
    groups = [group for group in list(c10d._world.pg_map) if group.size() > 1]
    backends = [group._get_backend(device) for group in groups for device in group._device_types]
    return sum(each._get_sequence_number_for_group() for each in backends if each.name() in COUNTING_BACKENDS)


def _check_alone(collective_calls: int) -> None:
    if _collective_calls() != collective_calls:
        raise SharedEncoder(
            "encode talks to other ranks, as a tensor-parallel, FSDP, ZeRO-3 or DistributedDataParallel model does. "
            "A build gives each process other items, so the results would mix them. Nothing of this call was stored. "
            "Give each process a whole model: for DistributedDataParallel, call its .module. Run a model that needs "
            'several GPUs in one process, as with device_map="auto", or serve it and have encode call the service.'
        )
