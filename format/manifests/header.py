"""`cache.json`: what a cache is, written once."""

from __future__ import annotations

import importlib.metadata
import platform
import sys
import uuid
from dataclasses import dataclass
from typing import Any

from featcache.format.errors import CacheError, some
from featcache.format.manifests import documents
from featcache.format.manifests.documents import typed
from featcache.format.schema import Schema, schema_from_json
from featcache.format.storage.store import Store

HEADER = "cache.json"
LIBRARIES = (
    *("duckdb", "ml_dtypes", "numpy", "pyarrow"),
    *("diffusers", "jax", "sentence_transformers", "tensorflow", "timm", "tokenizers", "transformers"),
    *("torch", "torchaudio", "torchvision"),
)


@dataclass(frozen=True)
class CacheHeader:
    """A cache's folder and its header: all that never changes."""

    store: Store
    uuid: str
    schema: Schema
    identity: Any
    metadata: Any
    libraries: dict[str, str]

    @property
    def url(self) -> str:
        return self.store.url


def read_header(store: Store) -> CacheHeader:
    try:
        document = documents.load(store, HEADER)
    except FileNotFoundError:
        raise CacheError(
            f"{store.url} is not a cache: it has no {HEADER}. Check the path, or create one with "
            "fc.Cache(path, key=..., columns=...)."
        ) from None
    with documents.parsing(store, HEADER):
        if document.get("format") != "featcache":
            raise CacheError(f"{store.url} is not a cache: its {HEADER} is another program's. Check the path.")
        typed(document["format_version"], int)
        described = document["identity"], document["metadata"], typed(document.get("libraries", {}), dict)
        return CacheHeader(store, typed(document["uuid"], str), schema_from_json(document), *described)


def create_header(
    store: Store, schema: Schema, identity: Any, metadata: Any, libraries: dict[str, str]
) -> CacheHeader:
    """Create the cache unless it exists. Returns what is stored, which may be another process's."""
    present = [name for name in store.names("") if not name.startswith(".") and name != "lost+found"]
    if HEADER not in present:
        # gc removes what no manifest names, so a cache must not adopt a folder of other things.
        if present and HEADER not in store.names(""):
            raise CacheError(
                f"{store.url} is not a cache, and holds other files ({some(sorted(present))}). "
                f"Choose a new or empty folder; if it was a cache, restore its {HEADER}."
            )
        store.check_publishing()
        document = {
            "format": "featcache",
            "format_version": documents.FORMAT_VERSION,
            "features": schema.features,
        }
        described = {"identity": identity, "metadata": metadata, "libraries": libraries}
        store.publish(
            HEADER, documents.dump({**document, "uuid": str(uuid.uuid4()), **schema.to_json(), **described})
        )
    return read_header(store)


def libraries() -> dict[str, str]:
    """The versions of Python, featcache and those of `LIBRARIES` that this process has imported."""
    try:
        ours = importlib.metadata.version("featcache")
    except importlib.metadata.PackageNotFoundError:
        ours = "unknown"
    found = {name: getattr(sys.modules.get(name), "__version__", None) for name in sorted(LIBRARIES)}
    versions = {name: str(version) for name, version in found.items() if version}
    return {"python": platform.python_version(), "featcache": ours, **versions}
