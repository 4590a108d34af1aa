"""Training caches as plain Parquet: complete after any crash, ordered by SQL, read at memory-map speed."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.3.0"

if TYPE_CHECKING:
    from featcache._batches import batches as batches
    from featcache._cache import Cache as Cache
    from featcache._cache import Report as Report
    from featcache._cached import cached as cached
    from featcache._convert import convert as convert
    from featcache._convert import read_table as read_table
    from featcache._fetch import Fetch as Fetch
    from featcache._mixing import mix as mix
    from featcache._mixing import stages as stages
    from featcache._plan import Plan as Plan
    from featcache._queries import plan as plan
    from featcache._queries import query as query
    from featcache._snapshot import Snapshot as Snapshot
    from featcache._snapshot import open as open
    from featcache.format.errors import CacheError as CacheError
    from featcache.format.errors import ConflictError as ConflictError
    from featcache.format.errors import CorruptError as CorruptError
    from featcache.format.errors import IdentityError as IdentityError
    from featcache.format.errors import IncompleteError as IncompleteError
    from featcache.format.errors import PlanError as PlanError
    from featcache.format.errors import SchemaError as SchemaError
    from featcache.format.errors import StorageError as StorageError
    from featcache.format.errors import UnknownKey as UnknownKey
    from featcache.format.tensor import Tensor as Tensor
    from featcache.readers.batches.batches import Batches as Batches
    from featcache.readers.state.status import Status as Status
    from featcache.writers.cached.unpad import unpad as unpad
    from featcache.writers.encode.calls import Skip as Skip
    from featcache.writers.identity.fingerprint import fingerprint as fingerprint
    from featcache.writers.intake.writer import Writer as Writer
    from featcache.writers.streams.shards import Shards as Shards
    from featcache.writers.upkeep.gc import Garbage as Garbage
    from featcache.writers.upkeep.verify import Damage as Damage
    from featcache.writers.upkeep.verify import Verification as Verification

# Names are loaded when they are first used, so that the command line's help needs neither NumPy nor pyarrow.
_NAMES = {
    "_batches": "batches",
    "_cache": "Cache Report",
    "_cached": "cached",
    "_convert": "convert read_table",
    "_fetch": "Fetch",
    "_mixing": "mix stages",
    "_plan": "Plan",
    "_queries": "plan query",
    "_snapshot": "Snapshot open",
    "format.errors": "CacheError ConflictError CorruptError IdentityError IncompleteError PlanError SchemaError "
    "StorageError UnknownKey",
    "format.tensor": "Tensor",
    "readers.batches.batches": "Batches",
    "readers.state.status": "Status",
    "writers.cached.unpad": "unpad",
    "writers.encode.calls": "Skip",
    "writers.identity.fingerprint": "fingerprint",
    "writers.intake.writer": "Writer",
    "writers.streams.shards": "Shards",
    "writers.upkeep.gc": "Garbage",
    "writers.upkeep.verify": "Damage Verification",
}
_MODULES = {name: module for module, names in _NAMES.items() for name in names.split()}

if not TYPE_CHECKING:
    __all__ = sorted(_MODULES)

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module 'featcache' has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(f"featcache.{_MODULES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return list(__all__)
