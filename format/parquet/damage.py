"""Which failures to read a Parquet file mean that it is damaged."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import pyarrow as pa

from featcache.format.errors import RESTORE, CorruptError
from featcache.format.storage.store import Store


@contextlib.contextmanager
def as_corrupt_error(store: Store, path: str, remedy: str = RESTORE) -> Iterator[None]:
    """Turn an absent, short or undecodable Parquet file into a `CorruptError` that names it."""
    try:
        yield
    except FileNotFoundError:
        raise CorruptError(
            f"{store.url}/{path} is missing. {remedy}", path=store.location(path), cause="it is missing"
        ) from None
    except (EOFError, LookupError, OSError, OverflowError, ValueError, pa.ArrowException) as error:
        cause = " ".join("".join(c if c.isprintable() else " " for c in str(error)).split())[:200].rstrip(".")
        raise CorruptError(
            f"{store.url}/{path} is damaged: {cause}. {remedy}", path=store.location(path), cause=cause
        ) from error
