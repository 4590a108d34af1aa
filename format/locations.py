"""From a path or URL to its store."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import Any

from featcache.format.bucket import CLIENTS
from featcache.format.errors import CacheError, brief
from featcache.format.local import LocalStore
from featcache.format.objects import ObjectStore
from featcache.format.storage import Store

Location = str | os.PathLike[str]
Options = Mapping[str, Any] | None


def open_store(location: Location | Store, options: Options = None) -> Store:
    """The store for a folder. Nothing is read or created. A local folder ignores `options`."""
    if isinstance(location, Store):
        return location
    if not isinstance(location, str | os.PathLike) or not os.fspath(location):
        raise CacheError(f"{brief(location)} is not a path. Give the path of a folder.")
    path = os.fspath(location)
    if options is not None and not isinstance(options, Mapping):
        raise CacheError(f"storage_options is a {type(options).__name__}. Give a dict.")
    # `pathlib` turns s3://bucket into s3:/bucket, which would quietly become a local folder named "s3:".
    if "://" not in path and not re.match(rf"({'|'.join(CLIENTS)}):/", path):
        return LocalStore(os.path.expanduser(path))
    if not re.fullmatch(rf"({'|'.join(CLIENTS)})://[\w.$-]+(/[^?]*)?", path):
        # Not shown, since what is wrong with it may be a password or a signature.
        raise CacheError(
            "This URL is not that of a folder in a bucket. Give s3://, gs:// or az://, the bucket and the "
            "folder, as a string (not a Path), with credentials and other settings in storage_options."
        )
    return ObjectStore(path, options or {})
