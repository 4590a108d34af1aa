"""`fc.Cache`: building a cache and keeping it up."""

from __future__ import annotations

import copy
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

import pyarrow as pa

from featcache._snapshot import Snapshot
from featcache.format.errors import CacheError, brief, one_of, whole_number
from featcache.format.manifests.header import create_header
from featcache.format.manifests.versions import Version, advance
from featcache.format.schema import Names, declare
from featcache.format.storage.local import ScratchStore
from featcache.format.storage.locations import Location, Options, open_store
from featcache.sql.plans.selections import Ordering
from featcache.writers.build import run, status
from featcache.writers.build.encoder import Encode, Load
from featcache.writers.build.status import Status
from featcache.writers.identity.create import folder_under, open_header
from featcache.writers.intake.work_list import Stamp, given_keys, read_work_list, sample_of, stamped
from featcache.writers.intake.writer import Writer
from featcache.writers.upkeep import wanted_keys
from featcache.writers.upkeep.compact import compact
from featcache.writers.upkeep.gc import Garbage, collect
from featcache.writers.upkeep.merge import keep_open, merge
from featcache.writers.upkeep.open_snapshot import snapshot_at
from featcache.writers.upkeep.repair import repair
from featcache.writers.upkeep.verify import Verification, verify


@dataclass(frozen=True, slots=True)
class Report:
    """What `build` did. `snapshot` is None while any wanted key is missing."""

    encoded: int
    """Rows that this process committed."""
    reused: int
    """Keys of the work list that had a row before."""
    failed: int
    unnamed: int
    """Keys that the cache keeps although the work list does not name them."""
    snapshot: Snapshot | None


class Cache:
    """A folder of rows, one for each key, from one encoder.

    With `columns` it is created, or checked against the stored declaration and identity. `Cache(path)` opens it
    as it is. `identity` is whatever decides the values; `metadata` is stored once, for readers.
    """

    def __init__(
        self,
        path: Location,
        *,
        key: Names = None,
        columns: Mapping[str, Any] | None = None,
        partition_by: Names = None,
        identity: Any = None,
        metadata: Any = None,
        storage_options: Options = None,
    ) -> None:
        self._header = open_header(
            open_store(path, storage_options), columns, key, partition_by, identity, metadata
        )

    @classmethod
    def under(
        cls,
        root: Location,
        *,
        key: Names,
        columns: Mapping[str, Any],
        partition_by: Names = None,
        identity: Any = None,
        metadata: Any = None,
        storage_options: Options = None,
    ) -> Self:
        """The cache in the subfolder of `root` that is named by the identity and schema. A miss logs why."""
        store = open_store(root, storage_options)
        path = f"{store.url}/{folder_under(store, declare(columns, key, partition_by), identity)}"
        declared = {"key": key, "columns": columns, "partition_by": partition_by}
        return cls(path, **declared, identity=identity, metadata=metadata, storage_options=storage_options)  # type: ignore[arg-type]

    @property
    def path(self) -> str:
        return self._header.url

    def __repr__(self) -> str:
        return f"Cache({self.path!r})"

    def build(
        self,
        todo: Any,
        encode: Encode,
        *,
        batch_size: int = 32,
        load: Load | None = None,
        load_threads: int = 8,
        stamp: Stamp = None,
        keep_together: Names = None,
        commit_seconds: float = 60,
        on_error: Literal["raise", "record"] = "raise",
        prune: bool = False,
        force: bool | str | int | None = False,
        wait: bool = True,
    ) -> Report:
        """Encode the keys of the table `todo` that have no row, then merge. Call it in any number of processes.

        `encode(items)` gets up to `batch_size` rows of `todo` as dicts, or what `load` made of each, and returns
        a dict of columns or a list of row dicts. A declared column that it omits comes from `todo`.
        A key is encoded again when its `stamp` changes: a column of `todo`, or a function of a row.
        Keys that agree in the `keep_together` columns are committed and invalidated together.
        `force=True` encodes all of `todo` again; a token does so once, however many processes pass it.
        Without `wait`, a process returns as soon as no work is left for it to take.
        """
        for name, function in (("encode", encode), ("load", load or encode)):
            if not callable(function):
                raise CacheError(f"{name} is {brief(function)}. Give a function.")
        if not isinstance(force, bool | str | int | None):
            raise CacheError(f"force is {brief(force)}. Give True, or a string that names this rebuild.")
        settings = run.Settings(
            encode=encode,
            batch_size=whole_number(batch_size, "batch_size", 1),
            load=load,
            load_threads=whole_number(load_threads, "load_threads", 1),
            stamp=stamp,
            commit_seconds=_amount(commit_seconds, "commit_seconds"),
            record=one_of(on_error, "on_error", ("raise", "record")) == "record",
            prune=bool(prune),
            force=force is True,
            token=None if isinstance(force, bool | None) or force == "" else str(force),
            wait=bool(wait),
        )
        work = stamped(read_work_list(self._header, todo, keep_together), stamp, tolerant=settings.record)
        done = run.build(work, settings)
        snapshot = self._at(done.complete) if done.complete else None
        return Report(done.encoded, done.reused, done.failed, done.unnamed, snapshot)

    def smoke(self, todo: Any, encode: Encode, *, rows: int = 4, **options: Any) -> Snapshot:
        """Build `rows` keys of each partition in a scratch folder, and return them as they were stored.

        `options` are those of `build`. This cache is not touched, and the folder goes when the snapshot does.
        """
        header, trial = self._header, copy.copy(self)
        trial._header = create_header(
            ScratchStore(), header.schema, header.identity, header.metadata, header.libraries
        )
        sample = sample_of(
            read_work_list(header, todo, options.get("keep_together")), whole_number(rows, "rows", 1)
        )
        options["on_error"] = "raise"
        return trial.build(sample, encode, **options).snapshot or trial.merge()

    def expect(self, table: Any, *, keep_together: Names = None, prune: bool = False) -> None:
        """Add the keys of `table` to those that the cache must hold; with `prune`, make them all that it holds."""
        work = read_work_list(self._header, table, keep_together)
        advance(self._header, lambda head: wanted_keys.declared(head, work, prune=bool(prune)))
        keep_open(self._header)

    def missing(self, *, shard: tuple[int, int] = (0, 1)) -> pa.Table:
        """The keys to write: those with no row, and the rest of their groups.

        `shard=(rank, world_size)` deals them by a hash of key or group, so a share does not depend on timing.
        """
        if not (isinstance(shard, tuple | list) and len(shard) == 2):
            raise CacheError(f"shard is {brief(shard)}. Give (rank, world_size).")
        rank = whole_number(shard[0], "The shard's rank")
        return status.outstanding(
            self._header, rank, whole_number(shard[1], "The shard's world size", rank + 1)
        )

    def writer(self, *, name: str | None = None) -> Writer:
        """For a `with` block. `name` is stored in each row as `_writer`; by default it is the host and process."""
        return Writer(self._header, name)

    def merge(self, *, on_conflict: Literal["error", "first", "last"] = "error") -> Snapshot:
        """Make a snapshot of what is committed, or say which keys are missing, unexpected or in conflict."""
        return self._at(merge(self._header, one_of(on_conflict, "on_conflict", ("error", "first", "last"))))

    def status(self) -> Status:
        """Keys done, missing and failed by partition, and rates by writer. It reads keys, but no tensors."""
        return status.status(self._header)

    def verify(self, *, deep: bool = False) -> Verification:
        """Check that every file is there with its size; if `deep`, read it all against checksums and digests."""
        return verify(self._header, bool(deep))

    def repair(self) -> Verification:
        """Read every byte, mark the keys of damaged rows as missing, and return what was found."""
        found = repair(self._header, deep=True)
        keep_open(self._header)
        return found

    def delete(self, keys: Any) -> None:
        """Stop wanting these keys (a list or a table), and drop their rows. The rest of a group becomes missing."""
        if len(table := given_keys(self._header, keys)):
            wanted_keys.delete(self._header, table)
            keep_open(self._header)

    def compact(self, *, order_by: Ordering = None) -> Snapshot:
        """Join small files. `order_by` is SQL that sorts each partition: `"T"`, or `"rand(0, id)"` to shuffle."""
        return self._at(compact(self._header, order_by))

    def gc(self, *, dry_run: bool = True, retention_days: float = 7, unpin: Collection[int] = ()) -> Garbage:
        """List the files that nothing needs, or with `dry_run=False` delete them.

        It keeps the newest snapshot, pinned ones but for the versions in `unpin`, unmerged commits, and all that
        was written or current within the retention period.
        """
        retention = _amount(retention_days, "retention_days") * 86_400
        versions = [whole_number(version, "A version to unpin") for version in unpin]
        return collect(self._header, dry_run=bool(dry_run), retention=retention, unpin=versions)

    def _at(self, version: Version) -> Snapshot:
        return Snapshot(snapshot_at(self._header, version))


def _amount(value: Any, name: str) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not value >= 0:
        raise CacheError(f"{name} is {brief(value)}. Give a number, 0 or more.")
    return float(value)
