"""The paths and URLs of the command line: what they hold, and results written to them."""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import click
import pyarrow as pa
import pyarrow.parquet as pq

from featcache import _snapshot
from featcache._cache import Cache
from featcache._plan import Plan
from featcache._snapshot import Snapshot
from featcache.format.errors import CacheError, SchemaError, brief
from featcache.format.manifests.header import HEADER, CacheHeader, read_header
from featcache.format.manifests.plan_file import MANIFEST
from featcache.format.memory.json_values import json_values
from featcache.format.storage.locations import open_store
from featcache.format.storage.store import Store
from featcache.readers.plans.examples import PlanExamples
from featcache.sql.query.run import create_view
from featcache.writers.convert import export as exporting
from featcache.writers.intake.work_list import given_keys, read_keys
from featcache.writers.tables.folders import names_several
from featcache.writers.tables.inputs import Input, find_inputs

BLOCK_ROWS = 1_024


def split_version(argument: str) -> tuple[str, int | None]:
    """`caches/speech@3` is version 3, and `@complete` the newest complete one, unless a folder has that very name."""
    match = re.fullmatch(r"(.+)@([0-9]{1,18}|complete)", argument)
    if not match or kind_of(argument):
        return argument, None
    if match[2] == "complete":
        return match[1], _snapshot.open(match[1], version="complete", follow_links=_follow_links()).version
    return match[1], int(match[2])


def kind_of(path: str) -> str | None:
    """Whether `path` is a "cache", a "plan" or neither."""
    if not os.path.isfile(os.path.expanduser(path)):
        for kind, name in ("cache", HEADER), ("plan", MANIFEST):
            if store_of(path).has(name):
                return kind
    return None


def _follow_links() -> bool:
    return bool(click.get_current_context().meta["follow_links"])


def store_of(path: str) -> Store:
    return open_store(path, None, _follow_links())


def header_of(path: str) -> CacheHeader:
    return read_header(store_of(path))


def open_cache(path: str) -> Cache:
    return Cache(path, follow_links=_follow_links())


def keys_of(cache: Cache, given: str | Sequence[str]) -> pa.Table:
    """The keys in a table's file, or those that were typed."""
    fields = cache._header.schema.key_fields
    if isinstance(given, str):
        return read_keys(cache._header, given, "the keys").select(fields.names)
    if len(fields) > 1:
        raise SchemaError(
            f"A key of {cache.path} has the columns {fields.names}. Give a table of them with --keys."
        )
    kind = fields[0].type
    parse: Callable[[str], Any] = str if kind == pa.string() else bytes.fromhex if kind == pa.binary() else int
    try:
        return given_keys(cache._header, list(dict.fromkeys(map(parse, given))))
    except ValueError as error:
        form = "bytes, written in hexadecimal" if kind == pa.binary() else "whole numbers"
        raise SchemaError(f"The keys of {cache.path} are {form}: {error}. Correct that key.") from None


def open_snapshot(argument: str, partial: bool = False) -> Snapshot:
    path, version = split_version(argument)
    return _snapshot.open(
        path, version=version, partial=partial and version is None, follow_links=_follow_links()
    )


def open_either(argument: str, partial: bool = False) -> Snapshot | Plan:
    if kind_of(argument) == "plan":
        return Plan.load(argument, follow_links=_follow_links())
    return open_snapshot(argument, partial)


def examples_of(argument: str, partial: bool, columns: Sequence[str]) -> PlanExamples:
    opened = open_either(argument, partial)
    if isinstance(opened, Snapshot):
        opened = opened.plan(columns=columns or list(opened.columns), allow_partial=True)
    return opened._examples


@contextlib.contextmanager
def open_tables(arguments: Mapping[str, str], partial: bool) -> Iterator[dict[str, Any]]:
    """Snapshots, plans and local paths, as `fc.query` takes them."""
    with contextlib.ExitStack() as downloads:
        tables: dict[str, Any] = {}
        for name, path in arguments.items():
            if kind_of(split_version(path)[0]):
                tables[name] = open_either(path, partial)
            elif names_several(os.path.expanduser(path)):
                tables[name] = path
            else:
                tables[name] = downloads.enter_context(_one_file(path).on_disk())
        yield tables


def _one_file(path: str) -> Input:
    found = find_inputs(path, "", None)
    if len(found) > 1 or found[0].found:
        raise CacheError(f"{brief(path, 300)} is not one file. Name a single file.")
    return found[0]


def read_text(path: str) -> str:
    """A text file in any of Unicode's encodings."""
    content = _one_file(path).read()
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeError as error:
        raise CacheError(f"{path} is not valid text ({error}). Save it in UTF-8.") from None


def write_file(path: str, content: bytes) -> None:
    if "://" in path:
        folder, _, name = path.rpartition("/")
        open_store(folder).put(name, content)
    else:
        with open(os.path.expanduser(path), "wb") as file:
            file.write(content)


def as_parquet(table: pa.Table) -> bytes:
    try:
        pq.write_table(table, sink := pa.BufferOutputStream(), compression="zstd")
    except pa.ArrowNotImplementedError as error:
        raise CacheError(
            f"Parquet cannot hold the result ({error}). CAST that column to a number or text."
        ) from None
    return bytes(sink.getvalue())


def rows_of(table: pa.Table) -> Iterator[tuple[Any, ...]]:
    """A table's rows, as values that JSON can hold."""
    for start in range(0, len(table), BLOCK_ROWS):
        yield from zip(*map(json_values, table.slice(start, BLOCK_ROWS).columns), strict=True)


def records_of(table: pa.Table) -> list[dict[str, Any]]:
    return [dict(zip(table.column_names, row, strict=True)) for row in rows_of(table)]


def view_of(snapshot: Snapshot, name: str, macros: bool) -> str:
    return create_view(name, snapshot._source.header.schema, snapshot.files, macros=macros)


def export(snapshot: Snapshot, destination: str, format: str, file_bytes: int) -> list[str]:
    store = open_store(destination)
    return [store.location(name) for name in exporting.export(snapshot._source, store, format, file_bytes)]
