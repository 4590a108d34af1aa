"""Warnings that point at the user's own line, however deep they are raised."""

from __future__ import annotations

import sys
import traceback
import warnings

LIBRARIES = ("featcache", "torch", "torchdata", "accelerate", "lightning", "pytorch_lightning")


class CacheWarning(UserWarning):
    """The category of featcache's warnings, so that a filter can name them."""


def warn(message: str) -> None:
    modules = (str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(sys._getframe()))
    levels = (level for level, module in enumerate(modules, 1) if module.partition(".")[0] not in LIBRARIES)
    warnings.warn(message, CacheWarning, stacklevel=next(levels, 2))
