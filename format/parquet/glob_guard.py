"""A file that no Parquet reader accepts, in each data folder that may hold other rows than the newest.

Nothing in a data file shows that its rows were replaced or deleted, so a glob of `data/` would give them silently.
The guard makes that glob fail, with the remedy in the name that the error shows.
"""

from __future__ import annotations

import posixpath

from featcache.format.storage.store import Store

# Readers skip names that start with "_" or ".". With a zero it sorts before every id, so even LIMIT 1 opens it.
GUARD = "0-DO-NOT-GLOB-see-README-or-run-featcache-copy.parquet"
_TEXT = b"""\
This file is not Parquet. It is here to stop a glob, because the files beside it may hold rows that were replaced,
deleted or written twice. README.md in the cache's folder has SQL that reads exactly the newest rows, and
`featcache copy CACHE NEW_FOLDER` writes a copy that is safe to glob.
"""


def is_guard(path: str) -> bool:
    return posixpath.basename(path) == GUARD


def guard_folder(store: Store, folder: str) -> None:
    """Call this before a data file appears in `folder`."""
    if not _is_guarded(store, folder):
        store.put(f"{folder}/{GUARD}", _TEXT)


def guard_all_folders(store: Store) -> None:
    """Call this before rows can go out of date. A copy has no guards yet, nor has a cache of an earlier release."""
    if _is_guarded(store, "data"):
        return
    if folders := {posixpath.dirname(entry.path) for entry in store.entries("data")}:
        for _ in store.each(lambda folder: guard_folder(store, folder), folders - {"data"}):
            pass
        # This guard is written last, so where it exists, all the others do too.
        guard_folder(store, "data")


def _is_guarded(store: Store, folder: str) -> bool:
    try:
        store.stat(f"{folder}/{GUARD}")
    except FileNotFoundError:
        return False
    return True
