"""Finding the loader or trainer that is calling. None of them tells a dataset how it is being used."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any

from featcache.format.errors import PlanError


def callers_in(*packages: str) -> Iterator[FrameType]:
    """The calls that are under way in these packages, from the latest to the first."""
    if any(package in sys.modules for package in packages):
        yield from (frame for frame, _ in traceback.walk_stack(sys._getframe(1)) if _is_in(frame, *packages))


def caller_in(package: str, owner: object = None) -> FrameType | None:
    """The call that led into featcache, if `package` made it. A subclass's methods of `owner` count as featcache's."""
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        if not _is_in(frame, "featcache") and (owner is None or frame.f_locals.get("self") is not owner):
            return frame if _is_in(frame, package) else None
    return None


def private(library: str, owner: Any, name: str) -> Any:
    """An attribute, or a frame's variable, that `library` does not promise. A version without it is refused."""
    try:
        return owner.f_locals[name] if isinstance(owner, FrameType) else getattr(owner, name)
    except (KeyError, AttributeError):
        place = owner.f_code.co_qualname if isinstance(owner, FrameType) else type(owner).__name__
        raise unsupported(library, f"{place}.{name}") from None


def unsupported(library: str, lacking: str) -> PlanError:
    return PlanError(
        f"This version of {library} has no {lacking}, which featcache needs to give it the right batches. "
        "Upgrade featcache, or use a DataLoader over featcache.torch.Examples."
    )


def _is_in(frame: FrameType, *packages: str) -> bool:
    module = f"{frame.f_globals.get('__name__')}."
    return any(module.startswith(f"{package}.") for package in packages)
