"""A dataset's work list: each item's index and key, and the fields that the options name."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from featcache.format.errors import SchemaError, brief, choices
from featcache.format.memory.arrays import is_array
from featcache.format.schema import as_names
from featcache.writers.build.failure_limit import most_failed, too_many
from featcache.writers.cached.dataset import ITEM
from featcache.writers.cached.scan import Scanner
from featcache.writers.encode.calls import ColumnMismatch, Skip, reason_of
from featcache.writers.encode.options import Settings
from featcache.writers.identity.as_json import is_a
from featcache.writers.progress import Progress
from featcache.writers.sources.parents import ParentRows
from featcache.writers.sources.views import Views

Key = str | Sequence[str] | Callable[[Any], Any] | Mapping[str, Sequence[Any]] | None
Getter = Callable[[Any], Any]


@dataclass(frozen=True, slots=True)
class Listing:
    table: pa.Table
    key: tuple[str, ...]
    unreadable: dict[int, Exception]
    """By index, the items whose fields could not be read."""


@dataclass(frozen=True, slots=True)
class Beside:
    """Something more to learn from each item while the items are read for their fields."""

    getter: Getter
    note: Callable[[list[int], list[Any]], None]
    """Gets some items' indices and the getter's results."""
    needed: bool
    """Whether the items must be read for the getter even if no field is needed."""


class Lister:
    def __init__(self, dataset: Any, key: Key, settings: Settings, workers: int, url: str) -> None:
        self._dataset = dataset
        self._settings = settings
        self._workers = workers
        self._url = url
        self._length = length = len(dataset)
        self._columns: dict[str, Any] = {ITEM: np.arange(length)}
        self._getters: dict[str, Getter] = {}
        if key is None:
            self._key: tuple[str, ...] = ("index",)
            self._columns["index"] = self._columns[ITEM]
        elif isinstance(key, Mapping):
            self._key = tuple(key)
            self._columns |= {name: _given(name, values, length) for name, values in key.items()}
        elif callable(key):
            self._key = ("key",)
            self._getters["key"] = key
        else:
            self._key = _key_names(key, length)
        self.add([*self._key, *as_names(settings.keep_together)])

    @property
    def reads_items(self) -> bool:
        """Whether a field is needed that neither `key` nor a table of the dataset has."""
        return bool(self._getters)

    def add(self, names: Sequence[str], getter: Getter | None = None) -> None:
        """List these fields too, or under these names what `getter` gives."""
        for name in (name for name in names if name not in self._columns and name not in self._getters):
            if getter is None and (column := _column_of(self._dataset, name)) is not None:
                self._columns[name] = column
            else:
                self._getters[name] = getter or functools.partial(field_of, name)

    def listing(self, beside: Beside | None = None) -> Listing:
        """Read the fields that have been added since the last listing."""
        unreadable: dict[int, Exception] = {}
        budget = self._settings.budget
        if self._getters or (beside and beside.needed):
            values, unreadable = self._scan(beside)
            self._getters = {}
            for name, column in values.items():
                if name in self._key:
                    _fill_keys(column, unreadable)
                elif budget and name == budget[0]:
                    column = [0 if index in unreadable else value for index, value in enumerate(column)]
                self._columns[name] = _array(name, column)
        return Listing(pa.table(self._columns), self._key, unreadable)

    def _scan(self, beside: Beside | None) -> tuple[dict[str, list[Any]], dict[int, Exception]]:
        length = self._length
        settings = self._settings
        values: dict[str, list[Any]] = {name: [None] * length for name in self._getters}
        unreadable: dict[int, Exception] = {}
        failed = 0
        most = most_failed(settings, length)
        getter = functools.partial(_fields_of, list(self._getters.values()), beside.getter if beside else None)
        with (
            Scanner(self._dataset, getter, self._workers) as scanner,
            Progress("Reading the items' keys and fields", length, unit="items") as progress,
        ):
            for indices, found, errors in scanner.read(range(length)):
                for index, error in errors.items():
                    if not settings.tolerant and not isinstance(error, Skip):
                        error.add_note(
                            f'This happened in item {index} of the dataset. on_error="skip" goes on.'
                        )
                        raise error
                    failed += not isinstance(error, Skip)
                    # With prune=True, going on past a dead mount would drop every row.
                    if failed > most or len(unreadable) + 1 == length:
                        raise too_many(self._url, failed or length, length, most, reason_of(error))
                    unreadable[index] = error
                for index, (fields, _) in zip(indices, found, strict=True):
                    for column, value in zip(values.values(), fields, strict=True):
                        column[index] = value
                if beside:
                    beside.note(indices, [more for _, more in found])
                progress.advance(len(indices) + len(errors))
        return values, unreadable


def _column_of(dataset: Any, name: str) -> pa.Array | pa.ChunkedArray | None:
    """A field of all items, if the dataset has it in a table."""
    if isinstance(dataset, ParentRows):
        return dataset.column(name)
    if isinstance(dataset, Views):
        column = _column_of(dataset.dataset, name)
        return None if column is None else column.take(dataset.items)
    if is_a(dataset, "datasets", "Dataset") and name in dataset.column_names:
        return dataset.select_columns(name).with_format("arrow")[:][name]
    return None


def batch_fields(settings: Settings) -> list[str]:
    """The fields that decide which items share a batch."""
    return [*as_names(settings.bucket_by), *([settings.budget[0]] if settings.budget else [])]


def _key_names(key: Any, length: int) -> tuple[str, ...]:
    with contextlib.suppress(SchemaError):
        if 0 < len(names := as_names(key)) < max(length, 4):
            return names
    raise SchemaError(
        f"key is {brief(key)}. Give the name of a field, a function of an item, or the keys themselves under a "
        'name, as in key={"path": paths}.'
    )


def _given(name: str, values: Any, length: int) -> pa.Array:
    if not hasattr(values, "__len__") or isinstance(values, str | set | frozenset) or len(values) != length:
        raise SchemaError(
            f"key gives {brief(values)} as {name!r}. Give a list of {length:,} keys, one for each item."
        )
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    plain = values.tolist() if is_array(values) and hasattr(values, "tolist") else values
    return _array(name, [_plain(value) for value in plain])


def _array(name: str, values: list[Any]) -> pa.Array:
    try:
        return pa.array(values)
    except (pa.ArrowException, OverflowError, UnicodeError) as error:
        raise SchemaError(
            f"The items' values of {name!r} do not make a column: {str(error)[:200]}. "
            "Give them all one type, such as str or int."
        ) from None


def _fields_of(getters: list[Getter], beside: Getter | None, item: Any) -> tuple[list[Any], Any]:
    return [_plain(getter(item)) for getter in getters], beside and beside(item)


def field_of(name: str, item: Any) -> Any:
    if isinstance(item, Mapping):
        if name in item:
            return item[name]
        raise ColumnMismatch(f"An item of the dataset has no field {name!r}. {choices(name, map(str, item))}")
    if hasattr(item, name) and not callable(value := getattr(item, name)):
        return value
    raise ColumnMismatch(
        f"An item of the dataset is a {type(item).__name__} with no field {name!r}. Make the items dicts. A key or "
        "a stamp can also be a function, as in key=lambda item: item[2]."
    )


def _plain(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.tolist() if is_array(value) else value


def _fill_keys(keys: list[Any], unreadable: Mapping[int, Exception]) -> None:
    """An item that cannot be read has no key, so its skip is recorded under one that is made from its index."""
    usual = next((key for key in keys if key is not None), 0)
    for index in unreadable:
        text = f"unreadable item {index}"
        keys[index] = (
            text if isinstance(usual, str) else text.encode() if isinstance(usual, bytes) else -1 - index
        )
