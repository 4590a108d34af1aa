"""What Accelerate expects of a loader that it has prepared, other than sharding."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Iterator
from typing import Any

from featcache.format.warning import warn
from featcache.readers.torch.guards import callers


class Accelerated:
    """Made when `accelerator.prepare` marks a Loader. `measured` says that its length was asked for before."""

    def __init__(self, measured: bool) -> None:
        owners: Iterator[Any] = (frame.f_locals.get("self") for frame in callers())
        found = (one._schedulers for one in owners if measured and hasattr(one, "_schedulers"))
        self._schedulers: list[Any] = next(found, [])
        """The accelerator's own list, which also gets the schedulers that are prepared later."""
        self._check_schedulers()

    def batches(self, batches: Iterator[Any], steps: int) -> Iterator[Any]:
        self._check_schedulers()
        accelerate, progress = importlib.import_module("accelerate"), _Progress()
        device, gradients = accelerate.PartialState().device, accelerate.state.GradientState()
        # A loop that is open at exit is closed when modules have lost their names, this one's too.
        exiting = sys.is_finalizing
        gradients._add_dataloader(progress)
        try:
            for done, batch in enumerate(batches, 1):
                progress.end_of_dataloader = done == steps
                yield accelerate.utils.send_to_device(batch, device, non_blocking=device.type == "cuda")
        finally:
            if not exiting():
                gradients._remove_dataloader(progress)

    def _check_schedulers(self) -> None:
        """Only the program knows what it made of the length, so a correction here would break the right ones."""
        if any(
            one.step_with_optimizer and not one.split_batches
            for one in self._schedulers
            if hasattr(one, "split_batches")
        ):
            self._schedulers, ranks = [], importlib.import_module("accelerate").PartialState().num_processes
            warn(
                f"Accelerate advances a prepared scheduler {ranks} times in each step, but len(loader) counts the "
                f"steps of one rank even before prepare. A schedule made from it would end after 1/{ranks} of the "
                "run. Prepare the Loader first, and give the scheduler len(loader) * accelerator.num_processes steps "
                "for each epoch; or pass step_scheduler_with_optimizer=False to the Accelerator."
            )

    def __reduce__(self) -> tuple[Any, ...]:
        return Accelerated, (False,)


class _Progress:
    """What Accelerate asks of the loader in use, to end gradient accumulation with the epoch."""

    end_of_dataloader = False
    remainder = -1
