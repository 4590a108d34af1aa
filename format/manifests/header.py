"""`cache.json`: what a cache is, written once."""

from __future__ import annotations

import importlib.metadata
import platform
import sys
import uuid
from dataclasses import dataclass
from typing import Any

from featcache.format import readme
from featcache.format.errors import CacheError, some
from featcache.format.manifests import documents
from featcache.format.manifests.documents import typed
from featcache.format.manifests.plan_file import MANIFEST
from featcache.format.schema import Schema, schema_from_json
from featcache.format.storage.store import Store

HEADER = "cache.json"
STAGED_HEADER = "work/copy/cache.json"
"""Where a copy keeps its header until all else is in place."""
FOLDERS = ("commits", "data", "lists", "versions")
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
    copy_of: Any = None
    """What was copied, in a cache that `Snapshot.copy` made."""

    @property
    def url(self) -> str:
        return self.store.url


def read_header(store: Store, path: str = HEADER) -> CacheHeader:
    try:
        document = documents.load(store, path)
    except FileNotFoundError:
        _refuse_unfinished_copy(store)
        if store.has(MANIFEST):
            raise CacheError(
                f"{store.url} is not a cache, but a saved plan. Open it with fc.Plan.load."
            ) from None
        raise CacheError(
            f"{store.url} is not a cache: it has no {HEADER}. Check the path, or create one with "
            "fc.Cache(path, key=..., columns=...)."
        ) from None
    with documents.parsing(store, path):
        if document.get("format") != "featcache":
            raise CacheError(f"{store.url} is not a cache: its {HEADER} is another program's. Check the path.")
        typed(document["format_version"], int)
        described = document["identity"], document["metadata"], typed(document.get("libraries", {}), dict)
        name = typed(document["uuid"], str)
        schema = schema_from_json(document)
        return CacheHeader(store, name, schema, *described, document.get("copy_of"))


def create_header(
    store: Store, schema: Schema, identity: Any, metadata: Any, libraries: dict[str, str]
) -> CacheHeader:
    """Create the cache unless it exists. Returns the stored header, which another process may have written."""
    if not store.has(HEADER):
        # gc removes what no manifest names, so a cache must not adopt a folder of other things.
        if (others := other_files(store)) and not store.has(HEADER):
            _refuse_unfinished_copy(store)
            raise CacheError(
                f"{store.url} is not a cache, and holds other files ({some(others)}). "
                f"Choose a new or empty folder; if it was a cache, restore its {HEADER}."
            )
        store.check_publishing()
        # The folders come before the header, since NFS remembers for up to a minute that a folder was absent.
        store.make_folders(FOLDERS)
        store.publish(readme.README, readme.TEXT.encode())
        store.publish(HEADER, header_bytes(schema, identity, metadata, libraries))
    return read_header(store)


def header_bytes(
    schema: Schema, identity: Any, metadata: Any, libraries: dict[str, str], copy_of: Any = None
) -> bytes:
    """The `cache.json` of a new cache."""
    document = {"format": "featcache", "format_version": documents.FORMAT_VERSION, "features": schema.features}
    described = {"identity": identity, "metadata": metadata, "libraries": libraries}
    described |= {} if copy_of is None else {"copy_of": copy_of}
    return documents.dump({**document, "uuid": str(uuid.uuid4()), **schema.to_json(), **described})


def other_files(store: Store) -> list[str]:
    """What a folder holds, apart from what an interrupted creation of a cache leaves."""
    shown = [name for name in store.names("") if not name.startswith(".") and name != "lost+found"]
    folders = store.folders("") if shown else []

    def is_leftover(name: str) -> bool:
        if name == readme.README and name not in folders:
            return store.read(name).startswith(readme.TITLE.encode())
        return name in FOLDERS and name in folders and not store.names(name)

    return sorted(name for name in shown if not is_leftover(name))


def _refuse_unfinished_copy(store: Store) -> None:
    if store.has(STAGED_HEADER):
        raise CacheError(
            f"{store.url} is a copy that has not finished. Run the same copy again, and it goes on where it stopped."
        ) from None


def libraries() -> dict[str, str]:
    """The versions of Python, featcache and those of `LIBRARIES` that this process has imported."""
    try:
        ours = importlib.metadata.version("featcache")
    except importlib.metadata.PackageNotFoundError:
        ours = "unknown"
    found = {name: getattr(sys.modules.get(name), "__version__", None) for name in sorted(LIBRARIES)}
    versions = {name: str(version) for name, version in found.items() if version}
    return {"python": platform.python_version(), "featcache": ours, **versions}
