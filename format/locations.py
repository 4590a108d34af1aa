"""From a path or URL to its store."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from featcache.format.errors import CacheError, brief
from featcache.format.local import LocalStore
from featcache.format.storage import Store

Location = str | os.PathLike[str]
Options = Mapping[str, Any] | None


def open_store(location: Location | Store, options: Options = None) -> Store:
    """The store for a folder. Nothing is read or created."""
    if isinstance(location, Store):
        return location
    if not isinstance(location, str | os.PathLike) or not os.fspath(location):
        raise CacheError(f"{brief(location)} is not a path. Give the path of a folder.")
    path = os.fspath(location)
    if "://" in path:
        raise CacheError(f"{brief(path)} is a URL. Give the path of a folder.")
    return LocalStore(os.path.expanduser(path))
