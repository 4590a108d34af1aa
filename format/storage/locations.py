"""From a path or URL to its store."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from featcache.format.errors import CacheError, SchemaError, brief
from featcache.format.storage.bucket import CLIENTS
from featcache.format.storage.bucket_store import BucketStore
from featcache.format.storage.local import LocalStore
from featcache.format.storage.scratch import Scratch, no_room
from featcache.format.storage.store import Store
from featcache.format.storage.web_store import SCHEMES, WebStore

Location = str | os.PathLike[str]
Options = Mapping[str, Any] | None
DOWNLOAD_BYTES = 64 << 20


def is_url(location: Location) -> bool:
    # `pathlib` turns s3://bucket into s3:/bucket, which would quietly become a local folder named "s3:".
    return bool(re.search(rf"://|^({'|'.join([*CLIENTS, *SCHEMES])}):/", os.fsdecode(location)))


def open_store(location: Location | Store, options: Options = None, follow_links: bool = False) -> Store:
    """The store for a folder. Nothing is read or created. `options` are for URLs, `follow_links` for paths."""
    if isinstance(location, Store):
        return location
    if not isinstance(location, str | os.PathLike) or not os.fspath(location):
        raise CacheError(f"{brief(location)} is not a path. Give the path of a folder.")
    path = os.fspath(location)
    if options is not None and not isinstance(options, Mapping):
        raise CacheError(f"storage_options is a {type(options).__name__}. Give a dict.")
    if not is_url(path):
        return LocalStore(os.path.expanduser(path), bool(follow_links))
    return (WebStore if path.partition(":")[0] in SCHEMES else BucketStore)(_checked(path), options or {})


def open_store_near(location: Location, options: Options, near: Iterable[Store]) -> Store:
    """As `open_store`. Without `options`, a URL gets the options of the first store in `near` with its scheme."""
    if options is None and isinstance(location, str) and is_url(location):
        scheme = _checked(location).partition("://")[0]
        if alike := next((store for store in near if store.url.startswith(f"{scheme}://")), None):
            return alike.at(location)
    return open_store(location, options)


def downloaded(url: str, near: Iterable[Store]) -> contextlib.AbstractContextManager[str]:
    """A temporary copy of the file at a URL, reached with the options of a store `near` it, if there is one."""
    scheme, _, rest = _checked(url).partition("://")
    folder, _, name = rest.rpartition("/")
    try:
        if not (folder and name):
            raise FileNotFoundError
        store = open_store_near(f"{scheme}://{folder}", None, near).uncached()
        size = store.stat(name).size
    except FileNotFoundError:
        raise SchemaError(f"There is no file {brief(url, 400)}. Give the URL of one file.") from None
    return temporary_copy(store, name, size)


@contextlib.contextmanager
def temporary_copy(store: Store, path: str, size: int) -> Iterator[str]:
    with contextlib.closing(Scratch()) as scratch:
        try:
            with open(f"{scratch.path}/{path.rpartition('/')[2]}", "wb") as file:
                for offset in range(0, size, DOWNLOAD_BYTES):
                    file.write(store.read_range(path, offset, min(DOWNLOAD_BYTES, size - offset)))
        except (FileNotFoundError, EOFError):
            raise CacheError(f"{store.location(path)} changed while it was being read. Try again.") from None
        except OSError as error:
            raise no_room(error) from error
        yield file.name


def _checked(url: str) -> str:
    in_bucket = rf"({'|'.join(CLIENTS)})://[\w.$-]+(/[^?]*)?"
    on_web = rf"({'|'.join(SCHEMES)})://([\w.-]+|\[[0-9A-Fa-f:.]+\])(:[0-9]{{1,5}})?(/[^?#]*)?"
    if not re.fullmatch(f"{in_bucket}|{on_web}", url):
        # The URL is not shown, since it may hold a password or a signature.
        raise CacheError(
            "This URL is not that of a place in a bucket or on a web server. Give s3://, gs://, az://, https://, "
            "http:// or hf:// and the path, as a string (not a Path), without a password or a query. A bucket's "
            "credentials go in storage_options, and a web server's in ~/.netrc."
        )
    return url
