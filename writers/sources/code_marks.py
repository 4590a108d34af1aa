"""Marks of the code that turns a dataset's records into items, such as a transform, and of its settings."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import sys
import types
from collections.abc import Iterator, Mapping, Set
from typing import Any

import numpy as np

from featcache.writers.identity.as_json import is_a
from featcache.writers.sources.item_hash import item_hash

MOST_DEPTH = 10
MOST_PARTS = 256
"""A larger container, such as a table of labels, is hashed as one value."""
PLAIN = (bool, int, float, str, bytes, type(None))


def code_marks(code: list[Any]) -> dict[str, str]:
    """A hash of each function and value that `code` reaches, by the way to it. A library's code counts by its name."""
    return dict(_Walk().leaves(code, "", 0))


class _Walk:
    def __init__(self) -> None:
        self._seen: dict[int, Any] = {}

    def leaves(self, value: Any, way: str, depth: int) -> Iterator[tuple[str, str]]:
        if isinstance(value, (*PLAIN, np.ndarray, np.generic)) or is_a(value, "torch", "Tensor"):
            yield way, _hash(value)
        elif id(value) not in self._seen and depth < MOST_DEPTH:
            self._seen[id(value)] = value
            own, inner = _opened(value)
            yield way, _hash(own)
            for name, each in inner.items():
                yield from self.leaves(each, f"{way}/{name}", depth + 1)


def _opened(value: Any) -> tuple[Any, Mapping[Any, Any]]:
    """What stands for a value itself, and the values that it holds."""
    if isinstance(value, Mapping | list | tuple | Set):
        held = value.values() if isinstance(value, Mapping) else value
        if len(value) > MOST_PARTS or all(isinstance(each, PLAIN) for each in held):
            return value, {}
        if isinstance(value, Set):
            return len(value), {}
        return len(value), value if isinstance(value, Mapping) else dict(enumerate(value))
    if isinstance(value, functools.partial):
        return "partial", {"function": value.func, "args": value.args, "keywords": value.keywords}
    if inspect.ismethod(value):
        return "method", {"function": value.__func__, "self": value.__self__}
    if inspect.isfunction(value) and not _is_library(value.__module__):
        codes = list(_codes(value.__code__))
        used = {
            name: value.__globals__[name]
            for code in codes
            for name in code.co_names
            if name in value.__globals__
        }
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):
                used[name] = cell.cell_contents
        constants = [[c for c in code.co_consts if not isinstance(c, types.CodeType)] for code in codes]
        used |= _reached_by_name(codes, list(filter(inspect.ismodule, used.values())))
        own = [[code.co_code, code.co_names] for code in codes], constants
        return own, used | {"defaults": [value.__defaults__, value.__kwdefaults__]}
    if inspect.isroutine(value) or inspect.ismodule(value):
        return getattr(value, "__name__", ""), {}
    kind = value if inspect.isclass(value) else type(value)
    if kind.__module__.partition(".")[0] in sys.stdlib_module_names and not hasattr(value, "__wrapped__"):
        # The attributes of a logger, for example, lead to all others in the process.
        return value, {}
    ours = [base for base in reversed(kind.__mro__) if not _is_library(base.__module__)]
    members = {
        name: getattr(each, "__func__", each)
        for base in ours
        for name, each in vars(base).items()
        if inspect.isfunction(each) or not name.startswith(("__", "_abc_"))
    }
    return kind.__qualname__, members | ({} if kind is value else dict(getattr(value, "__dict__", {})))


def _reached_by_name(codes: list[types.CodeType], modules: list[types.ModuleType]) -> dict[str, Any]:
    """The attributes of the user's own modules, and the environment variables, that a function's code names."""
    names = {name for code in codes for name in code.co_names}
    found = {
        f"{module.__name__}.{name}": vars(module)[name]
        for module in modules
        if not _is_library(module.__name__)
        for name in sorted(names & vars(module).keys())
    }
    if names & {"environ", "getenv"}:
        texts = [text for code in codes for text in code.co_consts if isinstance(text, str)]
        found |= {f"${text}": os.environ.get(text) for text in texts if text.isidentifier()}
    return found


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes(constant)


def _is_library(module: str | None) -> bool:
    file = getattr(sys.modules.get(module or ""), "__file__", None) or ""
    return (module or "").partition(".")[0] in sys.stdlib_module_names or "-packages" in file


def _hash(value: Any) -> str:
    try:
        return item_hash(value, None).decode()
    except Exception:
        return type(value).__name__
