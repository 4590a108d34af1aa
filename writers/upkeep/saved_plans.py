"""Saving a plan and pinning its snapshots, and finding those snapshots again when the plan is loaded."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Callable, Mapping
from dataclasses import replace

from featcache.format.errors import CorruptError, PlanError, StorageError, brief, choices, log, some
from featcache.format.manifests.documents import parsing
from featcache.format.manifests.header import CacheHeader, read_header
from featcache.format.manifests.plan_file import AGAIN, MANIFEST, PlanHeader, SnapshotRef, read_plan, write_plan
from featcache.format.manifests.versions import SnapshotRecord, head_number, read_version
from featcache.format.storage.locations import Location
from featcache.format.storage.store import Store
from featcache.readers.plans.examples import PlanExamples
from featcache.readers.plans.steps import Steps, counted_rows
from featcache.readers.snapshot.fetches import check_names, with_dtype
from featcache.readers.snapshot.reader import SnapshotReader
from featcache.readers.tensors.row_groups import RowGroupTable
from featcache.writers.upkeep.gc import pin

CACHE_FOLDERS = ("commits", "data", "lists", "versions", "work")


def save_plan(examples: PlanExamples, store: Store, reach: Callable[[Location], Store]) -> None:
    """`reach` opens the store of a path or URL. Saving the same plan to the same folder again does nothing."""
    named = []
    snapshots = []
    for name, source in zip(examples.names, examples.sources, strict=True):
        header = source.header
        snapshot = source.snapshot
        if not isinstance(snapshot, SnapshotRecord):
            raise PlanError(
                f"This plan reads a partial view of {header.url}, which cannot be pinned. Finish its build."
            )
        path = _relative(store.url, header.url)
        if _relative(header.url, store.url).partition("/")[0] in CACHE_FOLDERS:
            raise PlanError(
                f"{store.url} is among the files that {header.url} keeps up. Save the plan elsewhere."
            )
        named.append(SnapshotRef(name, path, header.uuid, snapshot.version, snapshot.content, snapshot.order))
        snapshots.append((header, snapshot))
    if MANIFEST not in store.names(""):
        for header, snapshot in snapshots:
            try:
                pin(header, snapshot)
            except StorageError as error:
                log.warning(
                    "Version %s of %s is not pinned, so gc may remove it: %s",
                    snapshot.version,
                    header.url,
                    error,
                )
        table = examples.table
        counted = isinstance(examples.table, Steps)
        rows = counted_rows(table) if counted else table.scan()
        skips = any(s.skipped for _, s in snapshots)
        if write_plan(store, examples.header, named, rows, counted=counted, skips=skips):
            return
    saved, sources, _ = read_plan(store)
    if saved.fingerprint != examples.header.fingerprint:
        raise PlanError(
            f"{store.url} holds another plan ({saved.fingerprint}, not {examples.header.fingerprint}), and a saved "
            "plan never changes. Save this one to a new folder."
        )
    # Equal rows give an equal fingerprint, even in a cache that has been built anew.
    if [replace(source, name="") for source in sources] != [replace(source, name="") for source in named]:
        try:
            load_plan(store, {}, reach)
        except (PlanError, CorruptError) as error:
            raise PlanError(
                f"{store.url} holds this plan as it was made from a cache that has since been rebuilt, moved or "
                f"cleaned up, and a saved plan never changes. Delete that folder, or save to a new one. {error}"
            ) from error


def load_plan(store: Store, caches: Mapping[str, Location], reach: Callable[[Location], Store]) -> PlanExamples:
    plan_header, named, reader = read_plan(store)
    names = [source.name for source in named]
    if not isinstance(caches, Mapping):
        raise PlanError(f"caches is {brief(caches)}. Give a dict of paths, by these names: {some(names)}.")
    for name in caches:
        if name not in names:
            raise PlanError(f"{store.url} reads no cache called {brief(name)}. {choices(name, names)}")
    sources = [_source(store, source, caches.get(source.name), reach) for source in named]
    with parsing(store, MANIFEST, AGAIN):
        _check_header(plan_header, sources)
    rows = RowGroupTable.of_list(store, reader)
    counted = reader.schema != plan_header.stored
    return PlanExamples(plan_header, sources, names, Steps(plan_header, sources, rows) if counted else rows)


def _root(url: str) -> tuple[str, str]:
    """The bucket, or "" for a local folder, and the absolute path there."""
    scheme, marker, rest = url.partition("://")
    if not marker:
        return "", os.path.realpath(url)
    bucket, _, path = rest.partition("/")
    return f"{scheme}://{bucket}", f"/{path}"


def _relative(origin: str, target: str) -> str:
    """The relative path from one folder to another, or the target's whole path if they are in different stores."""
    origin_root, start = _root(origin)
    target_root, path = _root(target)
    return posixpath.relpath(path, start) if origin_root == target_root else target_root + path


def _source(
    store: Store, named: SnapshotRef, moved: Location | None, reach: Callable[[Location], Store]
) -> SnapshotReader:
    """The snapshot that a saved plan names: where the plan says, or at `moved`. A whole copy of it is accepted too."""
    root, start = _root(store.url)
    absolute = "://" in named.path or named.path.startswith("/")
    location = moved or (
        named.path if absolute else root + posixpath.normpath(posixpath.join(start, named.path))
    )
    remedy = f"If it has moved, say where to: fc.Plan.load(path, caches={{{named.name!r}: ...}})."
    found = reach(location)
    if not found.has("cache.json"):
        raise PlanError(
            f"{store.url} reads the cache {named.name!r}, which is not at {brief(found.url, 400)}. {remedy}"
        )
    header = read_header(found)
    version = named.version if header.uuid == named.uuid else _copied_version(header)
    snapshot = read_version(header, version).snapshot if 0 < version <= head_number(header) else None
    if snapshot is None or (snapshot.content, snapshot.order) != (named.content, named.order):
        if header.uuid == named.uuid:
            other = "does not have the version"
        elif header.copy_of:
            other = "is a copy of other rows, or of the same in another order, than those"
            remedy = "`featcache copy PLAN DESTINATION` copies a plan with exactly the rows that it reads."
        else:
            other = "is another cache than the one"
        raise PlanError(
            f"{header.url} {other} that {store.url} was made from (version {named.version}). {remedy}"
        )
    return SnapshotReader.open(header, snapshot)


def _copied_version(header: CacheHeader) -> int:
    """The version of a copy's first snapshot, or 0 for a cache that is no copy."""
    version = header.copy_of.get("version") if isinstance(header.copy_of, dict) else None
    return max(1, version) if isinstance(version, int) else 0


def _check_header(plan_header: PlanHeader, sources: list[SnapshotReader]) -> None:
    """Repeat the checks that were made with the plan, in case its manifest has been edited since."""
    try:
        check_names(plan_header.scalars.names, plan_header.fetches)
        for name, spec in plan_header.fetches.items():
            tensors = [sources[part.source].header.schema.tensors.get(part.column) for part in spec.parts]
            axes = {tensor and len(tensor.shape) for tensor in tensors}
            if None in axes or len(axes) > 1 or (spec.cut and axes == {0}):
                raise ValueError(f"its fetch {name!r} does not fit the tensors that it names")
            for tensor in filter(None, tensors):
                with_dtype(name, replace(spec, dtype=tensor.dtype), spec.dtype, spec.pad)
    except PlanError as error:
        raise ValueError(error.cause) from None
