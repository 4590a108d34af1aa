"""What the adapter must know about the loaders and trainers that call it.

None of them tells a dataset how it is being used, and each has a use that loses rows in silence. So a few methods
look at who called them. The tests run every case against the real library.
"""

from __future__ import annotations

import importlib
import sys
import traceback
from collections.abc import Iterator
from types import FrameType

from featcache.format.errors import PlanError

FOR_A_TRAINER = (
    "For a trainer that makes its own loader, such as transformers.Trainer, use featcache.torch.Examples with "
    "featcache.torch.collate."
)


def callers() -> Iterator[FrameType]:
    """Whoever called the method that asks, then whoever called that, and so on."""
    return (frame for frame, _ in traceback.walk_stack(sys._getframe(3)))


def is_in(frame: FrameType, module: str) -> bool:
    return f"{frame.f_globals.get('__name__')}.".startswith(f"{module}.")


def _outside(frames: Iterator[FrameType], owner: object) -> FrameType:
    """The first frame that is not a method of `owner`, as those of a subclass are."""
    for frame in frames:
        if frame.f_locals.get("self") is not owner:
            break
    return frame


def called_by_torchdata(dataset: object) -> bool:
    return is_in(_outside(callers(), dataset), "torchdata")


def starting_workers() -> bool:
    return any(is_in(frame, "torch.utils.data") or is_in(frame, "torchdata") for frame in callers())


def refuse_batching() -> None:
    """A subclass with an `__iter__` of its own is let be, since it may yield single examples."""
    frame = next(callers())
    if is_in(frame, "torch.utils.data") and frame.f_locals.get("auto_collation"):
        raise PlanError(
            "This Dataset yields whole batches, and the DataLoader would batch them again. Pass batch_size=None "
            f"to the DataLoader, or use featcache.torch.Loader. {FOR_A_TRAINER}"
        )


def refuse_sharding(dataset: object) -> None:
    by_accelerate = is_in(_outside(callers(), dataset), "accelerate.data_loader")
    if by_accelerate and importlib.import_module("accelerate").PartialState().num_processes > 1:
        raise PlanError(
            "This Dataset gives each rank its own rows, and Accelerate would divide them again, which loses some. "
            f"Give accelerator.prepare a featcache.torch.Loader in place of the DataLoader. {FOR_A_TRAINER}"
        )


def refuse_rebuilding() -> None:
    if is_in(next(callers()), "accelerate.data_loader"):
        raise PlanError(
            "Accelerate would replace this Loader with one that has lost its position. Iterate the Loader itself: "
            "after accelerator.prepare and accelerator.load_state it resumes without skip_first_batches. "
            f"{FOR_A_TRAINER}"
        )
