"""JSON manifests: naming, writing, and reading with every field checked."""

from __future__ import annotations

import contextlib
import json
import re
import secrets
import time
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import xxhash

from featcache.format.errors import RESTORE, CacheError, CorruptError, SchemaError, brief, some
from featcache.format.storage.store import Store

T = TypeVar("T")
FORMAT_VERSION = 1
SKIPS = "skips"
FEATURES = frozenset({"edge", "int8", SKIPS, "unnest"})
SEGMENT = r"[A-Za-z0-9_][A-Za-z0-9_.-]*"
CHECKSUM = re.compile(rb',"checksum":"([^"]{32})"}\s*\Z')
"""The end of a manifest: a checksum of all the bytes before it. Manifests of release 0.2 and before have none."""


def dump(document: Mapping[str, Any]) -> bytes:
    """The bytes to publish. The nonce lets a publisher recognise its own file."""
    stamped = {**document, "nonce": secrets.token_hex(16), "time": round(time.time(), 3)}
    body = json.dumps(stamped, allow_nan=False, separators=(",", ":")).encode().removesuffix(b"}")
    return body + f',"checksum":"{xxhash.xxh3_128_hexdigest(body)}"}}\n'.encode()


@contextlib.contextmanager
def parsing(store: Store, path: str, remedy: str = RESTORE) -> Iterator[None]:
    """Turn whatever goes wrong while a stored file is interpreted into a `CorruptError` that names it."""
    try:
        yield
    except (
        AttributeError,
        LookupError,
        OverflowError,
        RecursionError,
        SchemaError,
        TypeError,
        ValueError,
    ) as error:
        cause = (
            f"it lacks {error}"
            if isinstance(error, KeyError)
            else getattr(error, "cause", None) or str(error).rstrip(".")
        )
        raise CorruptError(
            f"{store.url}/{path} is damaged: {cause}. {remedy}", path=store.location(path), cause=cause
        ) from error


def load(store: Store, path: str, remedy: str = RESTORE) -> dict[str, Any]:
    """Read a manifest, refusing changed bytes, a newer format, and required features that this release lacks."""
    content = store.read(path)
    with parsing(store, path, remedy):
        document: dict[str, Any] = typed(json.loads(content), dict)
        document.pop("checksum", None)
        end = CHECKSUM.search(content)
        if end and end[1] != xxhash.xxh3_128_hexdigest(content[: end.start()]).encode():
            raise ValueError("its checksum is not the one recorded")
        version = typed(document.get("format_version", FORMAT_VERSION), int)
        unknown = [name for name in typed(document.get("features", []), list) if name not in FEATURES]
    if version > FORMAT_VERSION or unknown:
        needs = f"format version {version}" if version > FORMAT_VERSION else f"the features {some(unknown)}"
        raise CacheError(
            f"{store.url}/{path} needs {needs}, and this release reads format version {FORMAT_VERSION}. "
            "Upgrade featcache."
        )
    return document


def has_checksum(content: bytes) -> bool:
    return CHECKSUM.search(content) is not None


def typed(value: Any, kind: type[T]) -> T:
    """`value`, or a `ValueError` if it is not of this kind. An `int` must be a count: no bool, and not negative."""
    if not isinstance(value, kind) or (kind is int and (isinstance(value, bool) or not 0 <= value < 1 << 62)):  # type: ignore[operator]
        raise ValueError(f"{brief(value)} stands where {'a count' if kind is int else kind.__name__} belongs")
    return value


def inner_path(path: Any, folder: str) -> str:
    """Check that a manifest's `path` is a Parquet file under `folder`, so that it cannot lead elsewhere."""
    if not re.fullmatch(rf"{folder}(/{SEGMENT})+\.parquet", typed(path, str)):
        raise ValueError(f"it names {brief(path)}, which is not a file under {folder}/")
    return str(path)
