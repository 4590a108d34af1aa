"""Training caches as plain Parquet: complete after any crash, ordered by SQL, read at memory-map speed."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from featcache._cache import Cache
    from featcache._convert import convert
    from featcache._fetch import Fetch
    from featcache._mixing import mix, stages
    from featcache._plan import Plan
    from featcache._queries import plan, query
    from featcache._snapshot import Snapshot, open
    from featcache.format.errors import (
        CacheError,
        ConflictError,
        CorruptError,
        IdentityError,
        IncompleteError,
        PlanError,
        SchemaError,
    )
    from featcache.format.tensor import Tensor
    from featcache.writers.fingerprint import fingerprint

__all__ = [
    "Cache",
    "CacheError",
    "ConflictError",
    "CorruptError",
    "Fetch",
    "IdentityError",
    "IncompleteError",
    "Plan",
    "PlanError",
    "SchemaError",
    "Snapshot",
    "Tensor",
    "convert",
    "fingerprint",
    "mix",
    "open",
    "plan",
    "query",
    "stages",
]

# Names are loaded when they are first used, so that the command line's help needs neither NumPy nor pyarrow.
_HOMES = {
    "Cache": "_cache",
    "Fetch": "_fetch",
    "Plan": "_plan",
    "Snapshot": "_snapshot",
    "Tensor": "format.tensor",
    "convert": "_convert",
    "fingerprint": "writers.fingerprint",
    "mix": "_mixing",
    "open": "_snapshot",
    "plan": "_queries",
    "query": "_queries",
    "stages": "_mixing",
} | {name: "format.errors" for name in __all__ if name.endswith("Error")}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'featcache' has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(f"featcache.{_HOMES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return list(__all__)
