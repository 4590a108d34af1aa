"""What the adapter must know about the loaders and trainers that call it.

None of them tells a dataset how it is being used, and each has a use that loses rows in silence. So a few methods
look at who called them. The tests run every case against the real library.
"""

from __future__ import annotations

import importlib
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from featcache.format.errors import PlanError

FOR_A_TRAINER = (
    "For a trainer that makes its own loader, such as transformers.Trainer, use featcache.torch.Examples with "
    "featcache.torch.collate."
)


def _caller() -> FrameType:
    """Whoever called the method that asks."""
    return sys._getframe(3)


def _is_in(frame: FrameType, module: str) -> bool:
    return f"{frame.f_globals.get('__name__')}.".startswith(f"{module}.")


def called_by_torchdata() -> bool:
    return _is_in(_caller(), "torchdata")


def refuse_batching() -> None:
    frame = _caller()
    if _is_in(frame, "torch.utils.data") and frame.f_locals.get("auto_collation"):
        raise PlanError(
            "This Dataset yields whole batches, and the DataLoader would batch them again. Pass batch_size=None "
            f"to the DataLoader, or use featcache.torch.Loader. {FOR_A_TRAINER}"
        )


def refuse_sharding() -> None:
    if _is_in(_caller(), "accelerate.data_loader") and _accelerate().PartialState().num_processes > 1:
        raise PlanError(
            "This Dataset gives each rank its own rows, and Accelerate would divide them again, which loses some. "
            f"Give accelerator.prepare a featcache.torch.Loader in place of the DataLoader. {FOR_A_TRAINER}"
        )


def refuse_rebuilding() -> None:
    if _is_in(_caller(), "accelerate.data_loader"):
        raise PlanError(
            "Accelerate would replace this Loader with one that has lost its position. Iterate the Loader itself: "
            "after accelerator.prepare and accelerator.load_state it resumes without skip_first_batches."
        )


class _Progress:
    """What Accelerate asks of the loader in use, to end gradient accumulation with the epoch."""

    end_of_dataloader = False
    remainder = -1


def accelerated(batches: Iterator[Any], steps: int) -> Iterator[Any]:
    """Do for these batches what a loader of Accelerate's own would, other than sharding."""
    accelerate, progress = _accelerate(), _Progress()
    device, gradients = accelerate.PartialState().device, accelerate.state.GradientState()
    gradients._add_dataloader(progress)
    try:
        for done, batch in enumerate(batches, 1):
            progress.end_of_dataloader = done == steps
            yield accelerate.utils.send_to_device(batch, device, non_blocking=device.type == "cuda")
    finally:
        gradients._remove_dataloader(progress)


def _accelerate() -> Any:
    return importlib.import_module("accelerate")
