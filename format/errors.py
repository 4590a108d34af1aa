"""The exceptions, and the phrases that their messages share."""

from __future__ import annotations

import difflib
import importlib
import logging
import operator
from collections.abc import Iterable, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pyarrow as pa

SHOWN = 5
RESTORE = "Restore it from a copy of the cache."
log = logging.getLogger("featcache")


class CacheError(Exception):
    """Base of every error that featcache raises.

    Where one file is at fault, `path` is its path or URL. Where the error has it, `cause` says what is wrong in a
    few words, without the place and the remedy that the message adds.
    """

    def __init__(self, *args: object, path: str | None = None, cause: str | None = None) -> None:
        super().__init__(*args)
        self.path = path
        self.cause = cause


class SchemaError(CacheError):
    """A declaration, a table or a value does not fit."""


class IdentityError(CacheError):
    """The cache was made by another encoder or configuration."""


class IncompleteError(CacheError):
    """The cache has no snapshot of all its wanted keys. `missing` is a table of those that have no row."""

    def __init__(self, message: str, missing: pa.Table = None) -> None:
        super().__init__(message)
        self.missing = missing


class ConflictError(CacheError):
    """Committed rows disagree with each other, or with the expected keys."""


class CorruptError(CacheError):
    """Stored bytes are absent or damaged."""


class StorageError(CacheError):
    """The file system or object store refused or failed a request."""


class UnknownKey(CacheError, KeyError):
    """A snapshot has no row with this key."""

    __str__ = CacheError.__str__


class PlanError(CacheError):
    """A query, a plan, a batch option or a saved position cannot be used."""


def brief(value: Any, width: int = 80) -> str:
    """`repr`, cut to `width`. It escapes control characters, so stored text is safe in a terminal."""
    text = repr(value)
    return text if len(text) <= width else text[: width - 3] + "..."


def some(values: Sequence[Any], total: int | None = None) -> str:
    """The first few of `values` as text. `total` is their full number, if `values` holds only the first."""
    more = (len(values) if total is None else total) > min(SHOWN, len(values))
    return ", ".join([brief(value) for value in values[:SHOWN]] + (["..."] if more else []))


def some_rows(table: pa.Table, total: int | None = None) -> str:
    """The first few rows of a table of keys: bare values for one column, tuples for several."""
    columns = [column.to_pylist() for column in table.slice(0, SHOWN).columns]
    rows = columns[0] if len(columns) == 1 else list(zip(*columns, strict=True))
    return some(rows, len(table) if total is None else total)


def choices(name: object, known: Iterable[str]) -> str:
    """A sentence that lists what could have been meant in place of `name`."""
    names = list(known)
    close = difflib.get_close_matches(str(name), names, n=1)
    hint = f"Did you mean {close[0]!r}? " if close else ""
    return f"{hint}Choose from: {', '.join(map(brief, names))}."


def count(number: int, noun: str) -> str:
    """A number with its noun: `1 key`, `1,024 keys`."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def whole_number(value: Any, name: str, least: int = 0, error: type[CacheError] = CacheError) -> int:
    """An option that must be an integer, checked."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or not least <= value < 1 << 63:
        raise error(f"{name} is {brief(value)}. Give a whole number, {least} or more.")
    return operator.index(value)


def one_of(value: Any, name: str, allowed: Sequence[str], error: type[CacheError] = CacheError) -> str:
    """An option that must be one of some words, checked."""
    if not isinstance(value, str) or value not in allowed:
        raise error(f"{name} cannot be {brief(value)}. {choices(value, allowed)}")
    return value


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != module.partition(".")[0]:
            raise
        raise ModuleNotFoundError(
            f"This part of featcache needs {module}. Install it with `pip install 'featcache[{extra}]'`.",
            name=error.name,
        ) from None
