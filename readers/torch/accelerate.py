"""What Accelerate does to a loader that it prepares, done for a `Loader`, which it must not rebuild or divide."""

from __future__ import annotations

import importlib
import math
import sys
from collections.abc import Iterator
from typing import Any

from featcache.format.errors import PlanError
from featcache.readers.torch.callers import caller_in, callers_in, private, unsupported
from featcache.readers.torch.ranks import Ranks

FOR_A_TRAINER = (
    "For a trainer that makes its own loader, such as transformers.Trainer, use featcache.torch.Examples with "
    "featcache.torch.collate."
)


class Preparable:
    """The attributes of a loader that Accelerate reads. It has no hook that would hand over its settings."""

    dataset: Any
    sampler: Any
    use_stateful_dataloader = True
    """Has `accelerator.save_state` include the position."""
    _prepared: Prepared | None = None

    @property
    def _is_accelerate_prepared(self) -> bool:
        """True has Accelerate keep this loader as it is. That it asks is the only sign that it is preparing it."""
        for frame in callers_in("accelerate.accelerator"):
            if frame.f_code.co_name == "prepare_data_loader":
                accelerator = private("Accelerate", frame, "self")
                if not (self._prepared and self._prepared.accelerator is accelerator):
                    to_device = private("Accelerate", frame, "device_placement")
                    self._prepared = Prepared(accelerator, to_device, self.dataset._ranks)
                    self._prepared.check_length(self.sampler.cursor.placed().steps)
        return True

    @_is_accelerate_prepared.setter
    def _is_accelerate_prepared(self, value: bool) -> None:
        if self._prepared is None:
            raise unsupported("Accelerate", "Accelerator.prepare_data_loader that shows a loader its settings")

    @property
    def drop_last(self) -> bool:
        """Always false. Accelerate reads it when it copies a loader's options into one of its own."""
        if caller_in("accelerate.data_loader"):
            raise PlanError(
                "Accelerate would replace this Loader with one that has lost its position. Iterate the Loader itself: "
                "after accelerator.prepare and accelerator.load_state it resumes without skip_first_batches. "
                f"{FOR_A_TRAINER}"
            )
        return False

    @drop_last.setter
    def drop_last(self, value: bool) -> None:
        pass


class Prepared:
    """The accelerator's settings for one Loader."""

    def __init__(self, accelerator: Any, to_device: bool | None, ranks: Ranks) -> None:
        if accelerator.distributed_type == "MEGATRON_LM":
            raise PlanError(f"Under Megatron-LM, Accelerate makes a loader of its own. {FOR_A_TRAINER}")
        self.accelerator = accelerator
        self._to_device = accelerator.device_placement if to_device is None else to_device
        self._early_length = ranks.early_length
        # Ranks that share a model's tensors or a sequence get one batch. With `split_batches`, all ranks share one.
        mesh = getattr(accelerator.state, "ds_device_mesh", None) or accelerator.torch_device_mesh
        sharing = math.prod(mesh[axis].size() for axis in ("tp", "cp") if mesh and axis in mesh.mesh_dim_names)
        if sharing > 1:
            ranks.data_parallel = accelerator.process_index // sharing, accelerator.num_processes // sharing
        ranks.split = accelerator.split_batches
        ranks.prepared = True

    def check_length(self, steps: int) -> None:
        """A schedule may rest on a length that `prepare` has changed, even if its scheduler is never prepared."""
        if self._early_length not in (None, steps):
            raise self._too_early(f"it is {steps} afterwards", "len(loader)")

    def batches(self, batches: Iterator[Any], steps: int) -> Iterator[Any]:
        """On the accelerator's device, and with gradient accumulation ending at the last."""
        accelerator = self.accelerator
        send = importlib.import_module("accelerate.utils").send_to_device
        device = accelerator.device
        gradients = accelerator.gradient_state
        # Accelerate advances a prepared scheduler once for each process in every step.
        hurried = accelerator.step_scheduler_with_optimizer and not accelerator.split_batches
        schedules = self._schedules() if hurried and self._early_length is not None else None
        # A loop that is open at exit is closed when modules have lost their names, this one's too.
        exiting = sys.is_finalizing
        progress = _LoaderInUse()
        gradients.dataloader_references += [progress]
        try:
            for done, batch in enumerate(batches, 1):
                progress.end_of_dataloader = done == steps
                yield send(batch, device, non_blocking=device.type == "cuda") if self._to_device else batch
                # Only the program knows what it made of the length, so a correction would break the right ones.
                if schedules and schedules != self._schedules():
                    cause = f"each step advances a prepared scheduler {accelerator.num_processes} times"
                    raise self._too_early(cause, "len(loader) * accelerator.num_processes")
        finally:
            if not exiting():
                others = [one for one in gradients.dataloader_references if one is not progress]
                gradients.dataloader_references = others

    def _schedules(self) -> list[str]:
        """Text that changes when a prepared scheduler advances."""
        return [repr(one.state_dict()) for one in private("Accelerate", self.accelerator, "_schedulers")]

    def _too_early(self, cause: str, total: str) -> PlanError:
        return PlanError(
            f"len(loader) was {self._early_length} before accelerator.prepare, but {cause}, so a schedule made from "
            f"that length would end too early. Prepare the Loader first, before you take its length at all, and then "
            f"give the scheduler {total} steps for each epoch."
        )


class _LoaderInUse:
    """What Accelerate asks of the loader in use."""

    end_of_dataloader = False
    remainder = -1


def refuse_sharding(dataset: object) -> None:
    by_accelerate = caller_in("accelerate.data_loader", dataset)
    if by_accelerate and importlib.import_module("accelerate").PartialState().num_processes > 1:
        raise PlanError(
            "This Dataset gives each rank its own rows, and Accelerate would divide them again, which loses some. "
            f"Give accelerator.prepare a featcache.torch.Loader in place of the DataLoader. {FOR_A_TRAINER}"
        )
