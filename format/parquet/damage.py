"""Which failures to read a Parquet file mean that it is damaged, and which only that the machine is in trouble."""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Iterator

import pyarrow as pa

from featcache.format.errors import RESTORE, CorruptError, StorageError
from featcache.format.storage.store import Store

# Arrow, Zstandard and DuckDB report some of these with the class that they use for bad bytes, and with no errno.
NO_MEMORY = ("out of memory", "not enough memory", "bad_alloc", "malloc of size", os.strerror(errno.ENOMEM))
SYSTEM_ERRORS = ("EACCES", "EAGAIN", "EIO", "EMFILE", "ENFILE", "ENOSPC", "ENOTCONN", "ESTALE", "ETIMEDOUT")
SYSTEM_TROUBLE = tuple(os.strerror(getattr(errno, name)) for name in SYSTEM_ERRORS)


@contextlib.contextmanager
def as_corrupt_error(store: Store, path: str, remedy: str = RESTORE) -> Iterator[None]:
    """Turn an absent, short or undecodable Parquet file into a `CorruptError` that names it.

    Repair drops the rows of a corrupt file, so a lack of memory stays a `MemoryError`, and any other failure of the
    system becomes a `StorageError`.
    """
    try:
        yield
    except MemoryError:
        raise
    except FileNotFoundError:
        raise CorruptError(
            f"{store.url}/{path} is missing. {remedy}", path=store.location(path), cause="it is missing"
        ) from None
    except (EOFError, LookupError, OSError, OverflowError, ValueError, pa.ArrowException) as error:
        cause = " ".join("".join(c if c.isprintable() else " " for c in str(error)).split())[:200].rstrip(".")
        failed = f"Cannot read {store.url}/{path}: {cause}. This does not mean that the file is damaged."
        if _mentions(error, NO_MEMORY):
            raise MemoryError(f"{failed} Free some memory, then try again.") from error
        if _is_the_systems(error):
            raise StorageError(
                f"{failed} Check the machine and its storage, then try again.",
                path=store.location(path),
                cause=cause,
            ) from error
        raise CorruptError(
            f"{store.url}/{path} is damaged: {cause}. {remedy}", path=store.location(path), cause=cause
        ) from error


def _is_the_systems(error: Exception) -> bool:
    # pyarrow reports bad bytes as a plain OSError without a number.
    numbered = isinstance(error, OSError) and (error.errno is not None or type(error) is not OSError)
    return numbered or isinstance(error, pa.ArrowCancelled) or _mentions(error, SYSTEM_TROUBLE)


def _mentions(error: Exception, phrases: tuple[str, ...]) -> bool:
    return any(phrase.lower() in str(error).lower() for phrase in phrases)
