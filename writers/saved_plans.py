"""Saving a plan, with pins on its snapshots, and finding those again when it is loaded."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Mapping

from featcache.format.documents import parsing
from featcache.format.errors import CacheError, PlanError, brief, choices, log
from featcache.format.header import read_home
from featcache.format.locations import Location, Options, open_store
from featcache.format.plan_file import AGAIN, MANIFEST, Named, Outline, read_plan, write_plan
from featcache.format.storage import StorageError, Store
from featcache.format.versions import Merged, read_version
from featcache.readers.examples import Examples
from featcache.readers.grouped import GroupedTable
from featcache.readers.source import Source
from featcache.writers.collecting import pin


def save_plan(examples: Examples, store: Store) -> None:
    named, snapshots = [], []
    for name, source in zip(examples.names, examples.sources, strict=True):
        home, snapshot = source.home, source.snapshot
        if not isinstance(snapshot, Merged):
            raise PlanError(
                f"This plan reads a partial view of {home.url}, which cannot be pinned. Finish its build."
            )
        if f"{store.url}/".startswith(tuple(f"{home.url}/{folder}/" for folder in ("data", "lists", "work"))):
            raise PlanError(f"{store.url} is where gc of {home.url} deletes files. Save the plan elsewhere.")
        path = _relative(store.url, home.url)
        named.append(Named(name, path, home.uuid, snapshot.version, snapshot.content, snapshot.order))
        snapshots.append((home, snapshot))
    if MANIFEST not in store.names(""):
        for home, snapshot in snapshots:
            try:
                pin(home, snapshot)
            except StorageError as error:
                log.warning(
                    "Version %s of %s is not pinned, so gc may remove it: %s", snapshot.version, home.url, error
                )
        if write_plan(store, examples.outline, named, examples.table.scan()):
            return
    if (other := read_plan(store)[0].fingerprint) != examples.outline.fingerprint:
        raise PlanError(
            f"{store.url} holds another plan ({other}, not {examples.outline.fingerprint}), and a saved plan never "
            "changes. Save this one to a new folder."
        )


def load_plan(store: Store, caches: Mapping[str, Location], options: Options) -> Examples:
    outline, named, reader = read_plan(store)
    names = [source.name for source in named]
    for name in caches:
        if name not in names:
            raise PlanError(f"{store.url} reads no cache called {brief(name)}. {choices(name, names)}")
    sources = [_source(store, source, caches.get(source.name), options) for source in named]
    with parsing(store, MANIFEST, AGAIN):
        _check_readings(outline, sources)
    return Examples(outline, sources, names, GroupedTable.of_list(store, reader))


def _root(url: str) -> tuple[str, str]:
    """The bucket, or "" for a local folder, and the absolute path there."""
    scheme, marker, rest = url.partition("://")
    if not marker:
        return "", os.path.realpath(url)
    bucket, _, path = rest.partition("/")
    return f"{scheme}://{bucket}", f"/{path}"


def _relative(plan: str, cache: str) -> str:
    (plan_root, start), (cache_root, path) = _root(plan), _root(cache)
    return posixpath.relpath(path, start) if plan_root == cache_root else cache_root + path


def _source(store: Store, named: Named, moved: Location | None, options: Options) -> Source:
    root, start = _root(store.url)
    absolute = "://" in named.path or named.path.startswith("/")
    location = moved or (
        named.path if absolute else root + posixpath.normpath(posixpath.join(start, named.path))
    )
    remedy = f"If it has moved, say where to: fc.Plan.load(path, caches={{{named.name!r}: ...}})."
    found = open_store(location, options)
    if "cache.json" not in found.names(""):
        raise PlanError(
            f"{store.url} reads the cache {named.name!r}, which is not at {brief(found.url, 400)}. {remedy}"
        )
    home = read_home(found)
    try:
        snapshot = read_version(home, named.version).snapshot if home.uuid == named.uuid else None
    except CacheError as error:
        if type(error) is not CacheError:
            raise
        snapshot = None
    if snapshot is None or (snapshot.content, snapshot.order) != (named.content, named.order):
        other = "does not have the version" if home.uuid == named.uuid else "is another cache than the one"
        raise PlanError(
            f"{home.url} {other} that {store.url} was made from (version {named.version}). {remedy}"
        )
    return Source.open(home, snapshot)


def _check_readings(outline: Outline, sources: list[Source]) -> None:
    for name, reading in outline.readings.items():
        axes = {len(sources[part.source].home.schema.tensors[part.column].shape) for part in reading.parts}
        cut = reading.spanned or reading.concat or any(part.stride > 1 for part in reading.parts)
        if len(axes) > 1 or (cut and axes == {0}):
            raise ValueError(f"its fetch {name!r} does not fit the tensors that it names")
