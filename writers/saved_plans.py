"""Saving a plan, with pins on its snapshots, and finding those again when it is loaded."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Mapping
from dataclasses import replace

from featcache.format.documents import parsing
from featcache.format.errors import CacheError, PlanError, brief, choices, log, some
from featcache.format.header import read_home
from featcache.format.locations import Location, Options, open_store
from featcache.format.plan_file import AGAIN, MANIFEST, Named, Outline, read_plan, write_plan
from featcache.format.storage import StorageError, Store
from featcache.format.versions import Merged, read_version
from featcache.readers.examples import Examples
from featcache.readers.grouped import GroupedTable
from featcache.readers.readings import check_names, with_dtype
from featcache.readers.source import Source
from featcache.writers.collecting import pin

CACHE_FOLDERS = ("commits", "data", "lists", "versions", "work")


def save_plan(examples: Examples, store: Store) -> None:
    named, snapshots = [], []
    for name, source in zip(examples.names, examples.sources, strict=True):
        home, snapshot = source.home, source.snapshot
        if not isinstance(snapshot, Merged):
            raise PlanError(
                f"This plan reads a partial view of {home.url}, which cannot be pinned. Finish its build."
            )
        path = _relative(store.url, home.url)
        if _relative(home.url, store.url).partition("/")[0] in CACHE_FOLDERS:
            raise PlanError(
                f"{store.url} is among the files that {home.url} keeps up. Save the plan elsewhere."
            )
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
    if not isinstance(caches, Mapping):
        raise PlanError(f"caches is {brief(caches)}. Give a dict of paths, by these names: {some(names)}.")
    for name in caches:
        if name not in names:
            raise PlanError(f"{store.url} reads no cache called {brief(name)}. {choices(name, names)}")
    sources = [_source(store, source, caches.get(source.name), options) for source in named]
    with parsing(store, MANIFEST, AGAIN):
        _check_outline(outline, sources)
    return Examples(outline, sources, names, GroupedTable.of_list(store, reader))


def _root(url: str) -> tuple[str, str]:
    """The bucket, or "" for a local folder, and the absolute path there."""
    scheme, marker, rest = url.partition("://")
    if not marker:
        return "", os.path.realpath(url)
    bucket, _, path = rest.partition("/")
    return f"{scheme}://{bucket}", f"/{path}"


def _relative(origin: str, target: str) -> str:
    """The way from one folder to another. It is absolute if they lie in different stores."""
    (origin_root, start), (target_root, path) = _root(origin), _root(target)
    return posixpath.relpath(path, start) if origin_root == target_root else target_root + path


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


def _check_outline(outline: Outline, sources: list[Source]) -> None:
    """What was checked when the plan was made, in case its manifest has been edited since."""
    try:
        check_names(outline.scalars.names, outline.readings)
        for name, reading in outline.readings.items():
            tensors = [sources[part.source].home.schema.tensors.get(part.column) for part in reading.parts]
            axes = {tensor and len(tensor.shape) for tensor in tensors}
            if None in axes or len(axes) > 1 or (reading.cut and axes == {0}):
                raise ValueError(f"its fetch {name!r} does not fit the tensors that it names")
            for tensor in filter(None, tensors):
                with_dtype(name, replace(reading, dtype=tensor.dtype), reading.dtype, reading.pad)
    except PlanError as error:
        raise ValueError(str(error).partition(". ")[0]) from None
