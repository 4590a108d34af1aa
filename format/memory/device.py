"""The state that torch keeps for each thread and each device. Nothing here imports torch."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

AUTOCAST_DEVICES = ("cpu", "cuda", "mps", "xpu")


def finish_device_work() -> None:
    """Wait for all that is queued on the GPUs that this process uses.

    Until then a tensor from a side stream, or from `.to("cpu", non_blocking=True)`, holds arbitrary values.
    """
    if (torch := sys.modules.get("torch")) is None:
        return
    if torch.cuda.is_initialized() and torch.cuda.is_available():
        # Waiting for a device that this process has not used would take memory on that device.
        used = [index for index in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(index)]
        for index in used:
            torch.cuda.synchronize(index)
        if not used:
            torch.cuda.synchronize()
    elif torch.xpu.is_initialized():
        torch.xpu.synchronize()
    elif torch.backends.mps.is_available() and torch.mps.current_allocated_memory():
        torch.mps.synchronize()


def callers_device() -> Callable[[], None]:
    """A function that gives another thread the current and the default device of this thread.

    A new thread has device 0, so `.cuda()` there would put every rank's tensors on one GPU.
    """
    if (torch := sys.modules.get("torch")) is None:
        return lambda: None
    current = [(kind, kind.current_device()) for kind in (torch.cuda, torch.xpu) if kind.is_initialized()]
    # In torch 2.6, get_default_device fails once set_default_device(None) has been called.
    default = torch.empty(0).device

    def adopt() -> None:
        for kind, index in current:
            kind.set_device(index)
        if default != torch.empty(0).device:
            torch.set_default_device(default)

    return adopt


def callers_modes() -> Callable[[], AbstractContextManager[Any]]:
    """A context in which another thread runs a model as this thread would: its devices, gradients and autocast."""
    if (torch := sys.modules.get("torch")) is None:
        return contextlib.nullcontext
    adopt_device = callers_device()
    gradients = torch.is_grad_enabled()
    casts = {
        kind: torch.get_autocast_dtype(kind) for kind in AUTOCAST_DEVICES if torch.is_autocast_enabled(kind)
    }

    @contextlib.contextmanager
    def modes() -> Iterator[None]:
        adopt_device()
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(gradients))
            for kind, dtype in casts.items():
                stack.enter_context(torch.autocast(kind, dtype))
            yield

    return modes
