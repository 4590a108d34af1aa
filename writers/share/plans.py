"""Copying a saved plan together with the snapshots that it reads, into one folder."""

from __future__ import annotations

import functools
import re
from dataclasses import replace

from featcache.format.errors import CacheError, some
from featcache.format.manifests.plan_file import MANIFEST, read_plan
from featcache.format.storage.locations import Location, Options, open_store_near
from featcache.format.storage.store import Store
from featcache.readers.plans.examples import PlanExamples
from featcache.readers.snapshot.reader import SnapshotReader
from featcache.writers.share.copy import copy_as
from featcache.writers.upkeep.saved_plans import save_plan

CACHES = "caches"
LONGEST_NAME = 40


def copy_plan(examples: PlanExamples, destination: Location, options: Options) -> Store:
    """Whole snapshots are copied in their order, so the plan keeps its fingerprint and saved positions resume.

    The plan is saved last, and the same call goes on where an earlier one stopped.
    """
    near = [source.header.store for source in examples.sources]
    store = open_store_near(destination, options, near)
    _check_destination(store, examples)
    copies: dict[tuple[str, int], SnapshotReader] = {}
    for name, source in zip(examples.names, examples.sources, strict=True):
        if (which := _which(source)) not in copies:
            # The number keeps two folders apart if their names become equal once odd characters are replaced.
            folder = f"{len(copies)}-{re.sub(r'[^A-Za-z0-9_-]', '_', name)[:LONGEST_NAME]}"
            copies[which] = copy_as(
                source, f"{store.url}/{CACHES}/{folder}", source.header.schema, None, options
            )
    sources = [copies[_which(source)] for source in examples.sources]
    save_plan(
        replace(examples, sources=sources),
        store,
        functools.partial(open_store_near, options=options, near=near),
    )
    return store


def _which(source: SnapshotReader) -> tuple[str, int]:
    return source.header.uuid, source.snapshot.version


def _check_destination(store: Store, examples: PlanExamples) -> None:
    names = [name for name in store.names("") if not name.startswith(".") and name != "lost+found"]
    if others := sorted(set(names) - {CACHES, "examples", MANIFEST}):
        raise CacheError(f"{store.url} holds other files ({some(others)}). Copy to a new or empty folder.")
    if MANIFEST in names:
        saved, sources, _ = read_plan(store)
        inside = all(source.path.startswith(f"{CACHES}/") for source in sources)
        if saved.fingerprint != examples.header.fingerprint or not inside:
            raise CacheError(
                f"{store.url} holds a saved plan that is not this copy. Copy to a new or empty folder."
            )
