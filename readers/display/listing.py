"""Finding the caches and plans under a folder."""

from __future__ import annotations

import functools
from typing import Any

from featcache.format.errors import CacheError
from featcache.format.manifests.header import HEADER, STAGED_HEADER, read_header
from featcache.format.manifests.plan_file import MANIFEST, read_plan
from featcache.format.manifests.state import read_state
from featcache.format.storage.store import Store
from featcache.readers.display.describe import summarize


def list_stored(store: Store, depth: int) -> list[dict[str, Any]]:
    """One entry for each cache or plan, at most `depth` folders down. It reads manifests only."""
    level, found = [""], list[dict[str, Any]]()
    for _ in range(depth + 1):
        visits = list(store.each(functools.partial(_visit, store), level))
        found += [entry for entry, _ in visits if entry]
        level = [folder for _, folders in visits for folder in folders]
    return sorted(found, key=lambda entry: entry["name"])


def _visit(root: Store, folder: str) -> tuple[dict[str, Any] | None, list[str]]:
    """What the folder is, or else the folders in it. One that cannot be read does not hide the others."""
    store = root.at(root.location(folder)) if folder else root
    entry: dict[str, Any] = dict.fromkeys(["kind", "rows", "bytes", "state", "version", "identity", "problem"])
    entry = {"name": folder or ".", "path": store.url, **entry}
    try:
        names = store.names("")
        if HEADER in names:
            entry["kind"] = "cache"
            return entry | _cache(store), []
        if MANIFEST in names:
            entry["kind"] = "plan"
            return entry | _plan(store), []
        if "work" in names and store.has(STAGED_HEADER):
            return entry | {"kind": "cache", "state": "copying"}, []
    except CacheError as error:
        return entry | {"state": "unreadable", "problem": str(error)}, []
    inner = [f"{folder}/{name}" if folder else name for name in store.folders("") if not name.startswith(".")]
    return None, inner


def _cache(store: Store) -> dict[str, Any]:
    header = read_header(store)
    found = summarize(read_state(header))
    state = "complete" if found["complete"] else "incomplete"
    if found["complete"] and found["unmerged_rows"]:
        state = "unmerged"
    return {name: found[name] for name in ("rows", "bytes", "version")} | {
        "identity": header.identity,
        "state": state,
    }


def _plan(store: Store) -> dict[str, Any]:
    header = read_plan(store)[0]
    stored = store.stat(MANIFEST).size + sum(entry.size for entry in store.entries("examples"))
    rows = sum(stage.rows for stage in header.stages)
    return {"rows": rows, "bytes": stored, "state": "saved", "identity": header.fingerprint}
