"""Which stream an epoch has. That changes with a plan for each epoch, and with a flat budget under a shuffle."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Protocol

from featcache.format.errors import PlanError, count
from featcache.format.warning import warn
from featcache.readers.batches.begun import BegunDigests
from featcache.readers.batches.stream import Stream
from featcache.readers.plans.examples import PlanExamples

PlanOfEpoch = Callable[[int], PlanExamples]
LAP = 1 << 40
"""Epochs that differ by a multiple of this have one plan, and each a shuffle of its own."""


class Peers(Protocol):
    """This rank's place among the others."""

    def stream(self) -> Stream:
        """The stream of epoch 0, for the rank and world size that this process now has."""

    def compare(self, name: str, stream: Stream) -> None:
        """Refuse a stream that differs from the one that other ranks have under this name."""

    def report_end(self, epoch: int) -> None:
        """Let the others know that this rank has had the whole epoch."""

    def await_end(self, epoch: int) -> None:
        """Refuse to go on if this rank alone has had the whole epoch."""


@dataclass
class Epochs:
    """Shared by all cursors over one dataset, so that an epoch's plan is asked for once."""

    plan_of: PlanOfEpoch | None = None
    peers: Peers | None = None
    last: Stream | None = None
    """The stream that was made last."""
    calls: Counter[int] = field(default_factory=Counter)
    """How often each epoch's plan has been asked for. Ranks compare the results of the same call."""
    begun: BegunDigests = field(default_factory=BegunDigests)

    def vary(self, stream: Stream) -> bool:
        return self.plan_of is not None or stream.repacks

    def stream(self, like: Stream, epoch: int) -> Stream:
        """The stream of `epoch` with the options of `like`, and with its budget as far as that fits."""
        if like.epoch == epoch or not self.vary(like):
            return like
        last = self.last if self.last and self.last.epoch == epoch else None
        if last and (last.options, last.budget) == (like.options, like.budget):
            return last
        if self.plan_of is None:
            stream = replace(like, epoch=epoch)
        else:
            if last is None:
                self.calls[epoch] += 1
            examples = last.examples if last else self.plan_of(epoch % LAP)
            stream = Stream.of(examples, like.options, like.budget, epoch)
        if stream.budget_needed():
            stream = Stream.of(stream.examples, like.options, None, epoch)
        if self.plan_of and self.peers:
            self.peers.compare(f"{epoch}/{self.calls[epoch]}", stream)
        self.last = announced(stream)
        return stream

    def for_a_worker(self, stream: Stream) -> Epochs:
        """A copy that knows `stream`, and never calls the user's function."""
        return Epochs(self.plan_of and _only_in_the_main_process, last=stream)


def announced(stream: Stream) -> Stream:
    """Return `stream`, after a warning if its short steps repeat examples. Refuse one that drops every example."""
    if repeated := stream.order(stream.epoch).repeated(stream.options.world_size):
        warn(
            f"Short steps leave some ranks without an example, so an epoch repeats {count(repeated, 'example')}. "
            "Mask the loss with batch['_repeat'], or pass remainder='drop'."
        )
    if len(stream.examples) and not stream.steps:
        raise PlanError(
            f"remainder='drop' drops all {count(len(stream.examples), 'example')}: no stage or bucket fills "
            "a step. Lower batch_size, or keep the remainder."
        )
    return stream


def _only_in_the_main_process(epoch: int) -> PlanExamples:
    raise PlanError(
        f"A worker needs the plan of epoch {epoch}, which only the main process can make. Call "
        f"dataset.set_epoch({epoch}) before the loop, or use featcache.torch.Loader."
    )
