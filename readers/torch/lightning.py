"""Lightning tells only a sampler of a new epoch, and measures a loader only once. Its tests run the real library."""

from __future__ import annotations

from types import FrameType
from typing import Any

from featcache.format.errors import PlanError
from featcache.readers.torch.guards import callers, is_in


def _is_loop(frame: FrameType) -> bool:
    return is_in(frame, "lightning.pytorch.loops") or is_in(frame, "pytorch_lightning.loops")


class ReplayGuard:
    """For a Dataset whose epochs differ, and whose `set_epoch` has never been called."""

    def __init__(self) -> None:
        self._first: int | None = None

    def check(self) -> None:
        """Lightning asks for the length as it starts each epoch, after the hooks that could have set that."""
        loops = (frame.f_locals.get("self") for frame in callers() if _is_loop(frame))
        loop: Any = next((one for one in loops if hasattr(one, "trainer")), None)
        if type(loop).__name__ not in ("_FitLoop", "_TrainingEpochLoop"):
            return
        if self._first is None:
            self._first = loop.trainer.current_epoch
        if loop.trainer.current_epoch != self._first and type(loop).__name__ == "_TrainingEpochLoop":
            raise PlanError(
                "Lightning does not tell a Dataset of a new epoch, so this one would repeat the batches of the last. "
                "Give the trainer a featcache.torch.Loader, or a DataLoader over featcache.torch.Examples."
            )


def measure_again(sampler: object) -> None:
    """Have the loop that is setting this sampler's epoch take the new length, or it would cut longer epochs short."""
    frames = callers()
    if next(frames).f_code.co_name != "_set_sampler_epoch" or not _is_loop(frame := next(frames)):
        return
    loop = frame.f_locals["self"]
    trainer, loaders, training = loop.trainer, loop._combined_loader, hasattr(loop, "epoch_loop")
    stage = trainer.state.stage
    share = getattr(trainer, f"limit_{'train' if training else stage.dataloader_prefix}_batches")
    limits = loaders.limits if training else getattr(loop, "_max_batches", loop.max_batches)
    for at, loader in enumerate(loaders.flattened):
        if getattr(loader, "sampler", None) is sampler:
            limits[at] = frame.f_globals["_parse_num_batches"](stage, len(loader), share)
    if training and loop._data_fetcher.length is not None:
        loop.max_batches = loop._data_fetcher.length = len(loaders)
        progress = loop.epoch_loop.batch_progress
        if progress.is_last_batch and getattr(loop.epoch_loop, "restarted_on_train_batch_end", False):
            # The checkpoint ended the epoch before. Lightning counts from 0 again only if that was as long as this.
            progress.current.completed = loop.max_batches - 1
        if trainer.val_check_batch is not None and isinstance(trainer.val_check_interval, float):
            trainer.val_check_batch = max(1, int(loop.max_batches * trainer.val_check_interval))
