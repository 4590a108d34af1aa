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
from featcache.format.memory.prefetch import prefetch
from featcache.format.schema import as_names
from featcache.writers.build.failure_limit import most_failed, too_many
from featcache.writers.cached.dataset import ITEM, DatasetLoader
from featcache.writers.encode.calls import Skip, reason_of
from featcache.writers.encode.options import Settings
from featcache.writers.identity.as_json import is_a
from featcache.writers.intake.work_list import stamp_names, stamp_text
from featcache.writers.progress import Progress

Key = str | Sequence[str] | Callable[[Any], Any] | Mapping[str, Sequence[Any]] | None
Getter = Callable[[Any], Any]
STAMP = "_item_stamp"
SCANNED_ITEMS = 32


@dataclass(frozen=True, slots=True)
class Listing:
    table: pa.Table
    key: tuple[str, ...]
    unreadable: dict[int, Exception]
    """By index, the items whose fields could not be read."""


def list_items(dataset: Any, length: int, key: Key, settings: Settings, workers: int, url: str) -> Listing:
    """Items are read only if a field is needed that neither `key` nor a Hugging Face dataset's table has."""
    columns: dict[str, Any] = {ITEM: np.arange(length)}
    getters: dict[str, Getter] = (
        {STAMP: functools.partial(_stamp, settings.stamp)} if callable(settings.stamp) else {}
    )
    if key is None or isinstance(key, Mapping):
        given = {"index": columns[ITEM]} if key is None else key
        columns |= {name: _given(name, values, length) for name, values in given.items()}
        names = tuple(given)
    elif callable(key):
        names, getters["key"] = ("key",), key
    else:
        names = _key_names(key, length)
    fields = [*names, *batch_fields(settings), *as_names(settings.keep_together)]
    fields += stamp_names(settings.stamp)
    for name in dict.fromkeys(name for name in fields if name not in columns and name not in getters):
        if is_a(dataset, "datasets", "Dataset") and name in dataset.column_names:
            columns[name] = dataset.select_columns(name).with_format("arrow")[:][name]
        else:
            getters[name] = functools.partial(_field, name)
    unreadable: dict[int, Exception] = {}
    if getters:
        workers = 0 if isinstance(dataset, list | tuple) else workers
        values, unreadable = _scan(dataset, length, getters, settings, workers, url)
        for name, column in values.items():
            if name in names:
                _fill_keys(column, unreadable)
            elif settings.budget and name == settings.budget[0]:
                column = [0 if index in unreadable else value for index, value in enumerate(column)]
            columns[name] = _array(name, column)
    return Listing(pa.table(columns), names, unreadable)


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


def _scan(
    dataset: Any, length: int, getters: dict[str, Getter], settings: Settings, workers: int, url: str
) -> tuple[dict[str, list[Any]], dict[int, Exception]]:
    values: dict[str, list[Any]] = {name: [None] * length for name in getters}
    unreadable, failed, most = dict[int, Exception](), 0, most_failed(settings, length)
    chunks = (range(at, min(at + SCANNED_ITEMS, length)) for at in range(0, length, SCANNED_ITEMS))
    with DatasetLoader(dataset, functools.partial(_fields_of, getters), workers, {}) as loader:
        loader.prepare()
        started = ((chunk, loader.start([{ITEM: index} for index in chunk])) for chunk in chunks)
        with (
            Progress("Reading the items' keys and fields", length, unit="items") as progress,
            contextlib.closing(prefetch(started, loader.ahead)) as loading,
        ):
            for chunk, items in loading:
                for place, error in (errors := items.errors()).items():
                    if not settings.tolerant and not isinstance(error, Skip):
                        error.add_note(
                            f'This happened in item {chunk[place]} of the dataset. on_error="skip" goes on.'
                        )
                        raise error
                    failed += not isinstance(error, Skip)
                    # With prune=True, going on past a dead mount would drop every row.
                    if failed > most or len(unreadable) + 1 == length:
                        raise too_many(url, failed or length, length, most, reason_of(error))
                    unreadable[chunk[place]] = error.with_traceback(None)
                sound = [place for place in range(len(chunk)) if place not in errors]
                for name, found in (items.part(sound) if sound else {}).items():
                    for place, value in zip(sound, found, strict=True):
                        values[name][chunk[place]] = value
                progress.advance(len(chunk))
    return values, unreadable


def _fields_of(getters: dict[str, Getter], items: list[Any]) -> dict[str, list[Any]]:
    return {name: [_plain(getter(item)) for item in items] for name, getter in getters.items()}


def _field(name: str, item: Any) -> Any:
    if isinstance(item, Mapping):
        if name in item:
            return item[name]
        raise SchemaError(f"An item of the dataset has no field {name!r}. {choices(name, map(str, item))}")
    if hasattr(item, name) and not callable(value := getattr(item, name)):
        return value
    raise SchemaError(
        f"An item of the dataset is a {type(item).__name__} with no field {name!r}. Make the items dicts. A key or "
        "a stamp can also be a function, as in key=lambda item: item[2]."
    )


def _stamp(stamp: Getter, item: Any) -> str:
    return stamp_text(stamp(item))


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
