"""Noticing that the user's code reads files which no mark covers, such as labels that lie beside the data."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from pathlib import PurePath
from typing import Any

NOT_DATA = re.compile(r"^/(proc|sys|etc|usr/share)/|/(site|dist)-packages/|\.(egg|dist)-info/|\.pyc?$")
"""The files of the system and of libraries, which any code opens in passing."""
_OPENED: ContextVar[list[Any] | None] = ContextVar("opened", default=None)


@contextlib.contextmanager
def watching_opens() -> Iterator[list[Any]]:
    """Gives a list that collects the paths which this thread opens for reading, from Python, within the block."""
    _add_hook()
    opened: list[Any] = []
    token = _OPENED.set(opened)
    try:
        yield opened
    finally:
        _OPENED.reset(token)


def any_unmarked(opened: Iterable[Any], marked: Iterable[str]) -> bool:
    """Whether one of the `opened` paths is a file of data that is not at or below one of the `marked` real paths."""
    marked = list(marked)
    return any(
        os.path.isfile(path)
        and not NOT_DATA.search(path)
        and not any(map(PurePath(path).is_relative_to, marked))
        for path in map(os.path.realpath, map(os.fsdecode, opened))
    )


@functools.cache
def _add_hook() -> None:
    """An audit hook cannot be removed, so a process gets only one."""

    def note(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and (opened := _OPENED.get()) is not None:
            name, _, flags = arguments
            if not isinstance(name, int) and not flags & os.O_WRONLY:
                opened.append(name)

    sys.addaudithook(note)
