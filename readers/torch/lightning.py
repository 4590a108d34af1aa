"""What Lightning needs of a loader. Its one hook for loaders is a sampler's `set_epoch`, which gets no trainer.

So the trainer is found among the callers. Two of its values are changed, and only where epochs differ in length:
`reload_dataloaders_every_n_epochs`, and the count of batches in a checkpoint from an epoch's last batch.
"""

from __future__ import annotations

from typing import Any

from featcache.format.errors import PlanError
from featcache.readers.batches.cursor import Cursor, Position
from featcache.readers.batches.epochs import LAP
from featcache.readers.batches.shared_cursor import SharedCursor
from featcache.readers.torch.callers import callers_in, private, unsupported
from featcache.readers.torch.ranks import Ranks

LOOPS = ("lightning.pytorch.loops", "pytorch_lightning.loops")
FABRIC = ("lightning.fabric.wrappers", "lightning_fabric.wrappers")
USE_A_LOADER = "Give the trainer a featcache.torch.Loader, or a DataLoader over featcache.torch.Examples."


class EpochSampler:
    """A Loader's `sampler`. It holds the Loader's cursor, and obeys the `set_epoch` of whoever calls it."""

    def __init__(self, shared: SharedCursor) -> None:
        self._shared = shared
        self.cursor = shared.follower()
        self._measured: int | None = None
        """The length that Lightning found when it last set the Loader up."""

    def before_len(self) -> None:
        """Where epochs differ in length, have Lightning set the Loader up in each, and give it that epoch's length."""
        loop, method = _running_loop()
        if method == "setup_data" and self._needs_measuring(loop):
            loop.trainer.reload_dataloaders_every_n_epochs = loop.trainer.reload_dataloaders_every_n_epochs or 1
            self._enter(loop, loop.trainer.current_epoch)
            self._measured = self.cursor.steps

    def set_epoch(self, epoch: int) -> None:
        loop, _ = _running_loop()
        at = self.cursor.placed().loop.settled
        if any(callers_in(*FABRIC)):
            # Fabric only counts its own loops, from 0 even after a restore. All its ranks leave an epoch together.
            if at.step and not at.restored:
                self.cursor.set_epoch(at.epoch + 1)
        elif loop is None:
            self.cursor.set_epoch(epoch)
        else:
            # Under `max_steps`, the number that Lightning passes skips one after a restart at the end of an epoch.
            if epoch == loop.trainer.fit_loop.epoch_progress.current.processed:
                epoch = loop.trainer.current_epoch
            self._enter(loop, epoch)
            if self._needs_measuring(loop):
                self._check_length(epoch)
                _end_restored_epoch(loop)

    def _needs_measuring(self, loop: Any) -> bool:
        """Outside `fit`, Lightning sets the epoch before it measures a loader."""
        return self.cursor.varies and loop.trainer.state.fn == "fit" and any(map(self._samples, _loaders(loop)))

    def _samples(self, loader: object) -> bool:
        return getattr(loader, "sampler", None) is self

    def _enter(self, loop: Any, epoch: int) -> None:
        """Move the cursor to where it belongs in Lightning's `epoch`."""
        trainer = loop.trainer
        cursor = self.cursor.placed()
        after_last_batch = trainer.fit_loop.epoch_loop.batch_progress.is_last_batch
        if loop is trainer.fit_loop:
            for loader, state in _states_not_loaded(loop):
                if self._samples(loader):
                    loader.load_state_dict(state)
            # A short loader beside a long one is read several times in an epoch, each time in a new order.
            cursor.stride = LAP if len(_loaders(loop)) > 1 else 1
            at = cursor.loop.settled
            within = at.epoch > epoch and loop.restarting and not after_last_batch
            if at.restored and (at.epoch % LAP == epoch or within):
                epoch = at.epoch
        if trainer.overfit_batches and trainer.state.fn == "fit":
            epoch = 0
            if cursor.loop.settled.restored and after_last_batch:
                cursor.jump(Position())
        cursor.set_epoch(epoch)

    def _check_length(self, epoch: int) -> None:
        steps = self.cursor.steps
        if self._measured != steps:
            raise PlanError(
                f"Epoch {epoch} has {steps} steps, but Lightning has not measured the Loader since its length changed. "
                "Give the Trainer reload_dataloaders_every_n_epochs=1."
            )

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._shared.followers.add(self.cursor)


def place(ranks: Ranks) -> None:
    """Take the rank and world size that Lightning would give a DistributedSampler. Tensor-parallel ranks share one."""
    loop, _ = _running_loop()
    if given := loop and loop.trainer.distributed_sampler_kwargs:
        ranks.data_parallel = given["rank"], given["num_replicas"]


def check_dataset(dataset: object, cursor: Cursor, *, starting: bool) -> None:
    """Refuse what goes wrong if Lightning trains on a Dataset without a Loader.

    The program's hooks have had their chance to call `set_epoch` when a loop is `starting`, or workers have started.
    """
    loop, _ = _running_loop()
    if loop is None or not loop.trainer.training:
        return
    trainer = loop.trainer
    own = [one for one in _loaders(trainer.fit_loop) if getattr(one, "dataset", one) is dataset]
    if not any(starting or getattr(one, "num_workers", 0) for one in own):
        return
    if cursor.shuffles and not cursor.told and trainer.current_epoch:
        raise PlanError(
            "Lightning does not tell a Dataset of its epoch, so after a restart this one would repeat the batches of "
            f"earlier epochs. {USE_A_LOADER}"
        )
    if starting and any(loader in own for loader, _ in _states_not_loaded(trainer.fit_loop)):
        raise PlanError(
            f"After estimated_stepping_batches, Lightning does not restore a Dataset. {USE_A_LOADER}"
        )
    unlimited = isinstance(trainer.limit_train_batches, float) and trainer.limit_train_batches == 1
    if starting and cursor.varies and unlimited and cursor.steps > trainer.num_training_batches:
        raise PlanError(
            f"Lightning measured a shorter epoch of this Dataset, and would cut this one. {USE_A_LOADER}"
        )


def _end_restored_epoch(loop: Any) -> None:
    """After a checkpoint from an epoch's last batch, Lightning counts from 0 only if the next epoch is no longer."""
    if loop is loop.trainer.fit_loop and loop.epoch_loop.restarted_on_train_batch_end:
        progress = loop.epoch_loop.batch_progress
        if progress.is_last_batch:
            progress.current.completed = max(progress.current.completed, loop.trainer.num_training_batches - 1)


def _running_loop() -> tuple[Any, str]:
    """The innermost of Lightning's loops that is running, and the name of its running method; or None and ""."""
    frames = list(callers_in(*LOOPS))
    for frame in frames:
        if hasattr(owner := frame.f_locals.get("self"), "trainer"):
            return owner, frame.f_code.co_name
    if frames:
        raise unsupported("Lightning", "loop that holds its trainer")
    return None, ""


def _loaders(loop: Any) -> list[Any]:
    combined = private("Lightning", loop, "_combined_loader")
    return [] if combined is None else list(combined.flattened)


def _states_not_loaded(fit_loop: Any) -> list[tuple[Any, Any]]:
    """Each loader with its state in the checkpoint, if Lightning has not handed those out.

    It does so only after it has measured the loaders, and not at all if `estimated_stepping_batches` set them up early.
    """
    if not fit_loop.restarting:
        return []
    stateful = [
        one for one in _loaders(fit_loop) if hasattr(one, "state_dict") and hasattr(one, "load_state_dict")
    ]
    return list(zip(stateful, private("Lightning", fit_loop, "_combined_loader_states_to_load"), strict=False))
