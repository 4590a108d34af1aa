"""`seals/<id>.json`: how many items a shard has, their hash, and which rows were made of them."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

import xxhash

from featcache.format.errors import CorruptError, StorageError
from featcache.format.manifests import documents
from featcache.format.manifests.documents import typed
from featcache.format.storage.store import Store, new_id
from featcache.writers.sources.code_marks import code_marks
from featcache.writers.streams.shards import ShardedStream

FOLDER = "seals"
CODE_FOLDER = "notes/readers"


@dataclass(frozen=True, slots=True)
class Seal:
    """A seal counts only while the cache has exactly the rows that it describes, so it may precede their commit."""

    shard: str
    items: int
    ended: bool
    """Whether these are all the shard's items, and not only its first."""
    hash: str
    rows: str
    """A hash of the number, the count of rows and the stamp of each of these items that has rows."""
    skips: list[tuple[int, str, bool]]
    """Each skipped item's number and reason, and whether the item failed, as against raising `Skip`."""
    base: int
    """The cache's version when the shard was read."""
    mark: str | None = None
    """The shard's mark from before it was read. None if the mark does not vouch for the items."""
    code: str | None = None
    """The name of the note about the code that read the shard."""


class Seals:
    """The seals of a stream's cache. A seal that is lost or damaged only costs another read of its shard."""

    def __init__(self, store: Store, stream: ShardedStream) -> None:
        self._store = store
        self._known: dict[str, Seal | None] = {}
        self._published: dict[str, list[str]] = {}
        """By shard, the ids of this process's seals."""
        self.marks = dict(zip(stream.names, stream.marks(), strict=True))
        self._code = stream.code if any(self.marks.values()) else []
        self._code_marks = code_marks(self._code)
        self._same_code: dict[str, bool] = {}

    def read(self) -> dict[str, Seal]:
        """By id. Each file is read once."""
        names = self._store.names(FOLDER) if self._store.listable else []
        ids = sorted(name.removesuffix(".json") for name in names if name.endswith(".json") and name[0] != ".")
        new = [name for name in ids if name not in self._known]
        self._known |= zip(new, self._store.each(self._load, new), strict=True)
        return {name: seal for name in ids if (seal := self._known[name])}

    def publish(self, seal: Seal, with_mark: bool) -> None:
        mark = self.marks[seal.shard] if with_mark else None
        name = new_id()
        seal = self._known[name] = replace(seal, mark=mark, code=mark and self._code_note)
        self._store.publish(f"{FOLDER}/{name}.json", documents.dump(asdict(seal)))
        own = self._published.setdefault(seal.shard, [])
        own.append(name)
        # The rows of the newest seal may not be committed yet, so a few earlier seals stay.
        self.delete(own[:-3])
        del own[:-3]

    def is_current(self, seal: Seal | None) -> bool:
        """Whether the shard's files and the reading code are still those from which the seal was made."""
        if not (seal and seal.mark and seal.code and seal.mark == self.marks[seal.shard]):
            return False
        if seal.code not in self._same_code:
            self._same_code[seal.code] = False
            with contextlib.suppress(AttributeError, FileNotFoundError, ValueError):
                if seal.code.isalnum():
                    noted = json.loads(self._store.read(f"{CODE_FOLDER}/{seal.code}"))
                    self._same_code[seal.code] = noted.items() <= self._code_marks.items()
        return self._same_code[seal.code]

    def unseal(self, shards: set[str]) -> None:
        self.delete(name for name, seal in self.read().items() if seal.shard in shards)

    def delete(self, ids: Iterable[str]) -> None:
        for _ in self._store.each(self._store.delete, [f"{FOLDER}/{name}.json" for name in ids]):
            pass

    def _load(self, name: str) -> Seal | None:
        path = f"{FOLDER}/{name}.json"
        with contextlib.suppress(CorruptError, FileNotFoundError), documents.parsing(self._store, path):
            found = documents.load(self._store, path)
            kinds = {"shard": str, "items": int, "ended": bool, "hash": str, "rows": str, "base": int}
            fields: dict[str, Any] = {field: typed(found[field], kind) for field, kind in kinds.items()}
            skips = [
                (typed(at, int), typed(why, str), typed(failed, bool)) for at, why, failed in found["skips"]
            ]
            code = None if found.get("code") is None else typed(found["code"], str)
            return Seal(**fields, skips=skips, mark=found.get("mark"), code=code)
        return None

    @cached_property
    def _code_note(self) -> str:
        """The name of a note of the reading code. A value that has changed during this call is state, and left out."""
        now = code_marks(self._code)
        settings = {way: mark for way, mark in self._code_marks.items() if now.get(way) == mark}
        content = json.dumps(settings).encode()
        name = xxhash.xxh3_128_hexdigest(content)
        with contextlib.suppress(StorageError):
            self._store.publish(f"{CODE_FOLDER}/{name}", content)
        return name
