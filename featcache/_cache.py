"""`fc.Cache`: building a cache and keeping it up."""

from __future__ import annotations

import copy
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self, Unpack

import pyarrow as pa

from featcache._snapshot import Snapshot
from featcache.format.errors import CacheError, brief, one_of, whole_number
from featcache.format.manifests.header import create_header
from featcache.format.manifests.versions import Version, advance, read_head
from featcache.format.schema import Names, declare
from featcache.format.storage.local import ScratchStore
from featcache.format.storage.locations import Location, Options, open_store
from featcache.readers.display import notebook
from featcache.readers.snapshot.reader import SnapshotReader
from featcache.readers.state import status
from featcache.readers.state.open_snapshot import snapshot_at
from featcache.readers.state.status import Status
from featcache.sql.plans.selections import Ordering
from featcache.writers.build import from_work_list
from featcache.writers.encode.loading import RowLoader
from featcache.writers.encode.options import BuildOptions, Encode, Force, Load, OnError, Settings, amount
from featcache.writers.identity.create import folder_under, open_header, plain_identity
from featcache.writers.intake.int8_errors import Int8Errors
from featcache.writers.intake.work_list import Stamp, given_keys, read_work_list, sample_of
from featcache.writers.intake.writer import Writer
from featcache.writers.upkeep import wanted_keys
from featcache.writers.upkeep.absorb import absorb
from featcache.writers.upkeep.compact import compact
from featcache.writers.upkeep.gc import Garbage, collect
from featcache.writers.upkeep.merge import keep_open, merge
from featcache.writers.upkeep.repair import repair
from featcache.writers.upkeep.verify import Verification, verify


@dataclass(frozen=True, slots=True)
class Report:
    """What `build` did."""

    encoded: int
    """Rows that this process committed."""
    reused: int
    """Keys of the work list that had a row before."""
    failed: int
    """Keys of the work list that failed, and that the next build tries again."""
    unnamed: int
    """Keys that the cache keeps although the work list does not name them."""
    snapshot: Snapshot | None
    """The complete cache, or None while any wanted key is missing."""
    skipped: int = 0
    """Keys of the work list that this build or an earlier one has skipped."""
    pruned: int = 0
    """Rows of other keys that `prune` has dropped."""


class Cache:
    """A folder that holds one row for each key, all made by one encoder.

    With `columns` and `key`, the cache is created, or checked against the one that is there. `Cache(path)` alone
    opens an existing cache as it is. To start from a dataset and a model, `fc.cached` is simpler.

    Args:
        path: The cache's folder, or the URL of one in a bucket.
        key: The column, or the columns, that identify a row. Each holds text, integers or bytes.
        columns: Each column's name and type: `str`, `int`, `float`, `bool`, `bytes`, an Arrow type or `fc.Tensor`.
        partition_by: Columns whose values each get files of their own, so that a filter on them reads less.
        identity: Whatever decides the values: a torch module, or a dict of modules, settings and fingerprints.
            A cache that was made with another identity raises `IdentityError`.
        metadata: Anything that JSON can hold, stored once for those who read the cache.
        storage_options: Settings for a bucket, such as its endpoint.
        follow_links: Use files that are symbolic links to places outside the folder, as in a download cache, DVC
            or git-annex.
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
        follow_links: bool = False,
    ) -> None:
        self._header = open_header(
            open_store(path, storage_options, follow_links), columns, key, partition_by, identity, metadata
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
        follow_links: bool = False,
    ) -> Self:
        """Open or create the cache for this identity and these columns, in a subfolder of `root` named after them.

        So each new model gets a cache of its own, where `Cache` would raise `IdentityError`. When a new cache is
        made, a warning says how it differs from the nearest one. The other arguments are those of `Cache`.
        """
        store = open_store(root, storage_options, follow_links)
        identity = plain_identity(identity)
        path = f"{store.url}/{folder_under(store, declare(columns, key, partition_by), identity)}"
        declared = {"key": key, "columns": columns, "partition_by": partition_by}
        return cls(
            path,
            **declared,  # type: ignore[arg-type]
            identity=identity,
            metadata=metadata,
            storage_options=storage_options,
            follow_links=follow_links,
        )

    @property
    def path(self) -> str:
        return self._header.url

    def __repr__(self) -> str:
        return f"Cache({self.path!r})"

    def _repr_html_(self) -> str:
        newest = read_head(self._header).snapshot
        first = Snapshot(SnapshotReader.open(self._header, newest))._every_row() if newest else None
        return notebook.cache_html(self._header, first)

    def build(
        self,
        todo: Any,
        encode: Encode,
        *,
        batch_size: int = 32,
        budget: tuple[str, float] | None = None,
        bucket_by: Names = None,
        load: Load | None = None,
        load_threads: int = 8,
        load_workers: int = 0,
        concurrency: int = 1,
        stamp: Stamp = None,
        keep_together: Names = None,
        commit_seconds: float = 60,
        on_error: OnError = "raise",
        max_failed: float | None = None,
        retry: bool = False,
        recheck: int | None = None,
        prune: bool = False,
        force: Force = False,
        wait: bool = True,
    ) -> Report:
        """Encode the keys of `todo` that have no row yet, and make a snapshot of the result.

        Make the same call in any number of processes, and they share the work. After a crash, make it again.

        Args:
            todo: The work list: a table with one row for each key. It can be a list of dicts, a dict of
                columns, a data frame or the path of a file.
            encode: A function that gets a list of items, and returns a dict of columns or a list of row dicts
                in the same order. An item is a row of `todo` as a dict, or what `load` made of it. A declared
                column that `encode` leaves out is copied from `todo`.
            batch_size: The most items in one call of `encode`. If the encoder runs out of memory, the batch is
                halved and the build goes on.
            budget: A column of `todo` that holds lengths, and a total, such as `("tokens", 8000)`. Items of like
                length are then batched together, so that their number times the longest stays within the total.
            bucket_by: One or more columns of `todo` in which all the items of a batch must agree.
            load: A function that turns one row of `todo` into an item, for example by reading a file. It runs
                ahead of the encoder.
            load_threads: How many threads run `load`.
            load_workers: How many processes run `load` in place of the threads, for decoding that holds the GIL.
            concurrency: How many calls of `encode` are under way at once, for an encoder behind a service.
                `encode` may be `async`.
            stamp: A column of `todo`, several, or a function of a row, whose value changes when the source does.
                A key is encoded again when its stamp has changed. A call without `stamp` uses the columns that
                the cache was stamped with, and `False` uses the stored rows as they are.
            keep_together: Columns of `todo` that define groups, such as the episode of a chunk. A group is
                encoded, committed and replaced as a whole.
            commit_seconds: How often finished rows are made durable, which is the most work that a kill can cost.
            on_error: What happens when an item raises an exception. `"raise"` stops the build. `"skip"` records
                the key with its reason and completes the cache without it. `"record"` goes on too, but leaves
                the key missing for the next build.
            max_failed: How many keys may fail before the build stops: a whole number, or a share of `todo` such
                as `0.05`. With `on_error="skip"` the default is 1%, or 20 keys if that is more, but at most half.
            retry: Whether to try the keys again that earlier builds skipped.
            recheck: How many stored rows to encode again and compare. A difference raises `IdentityError`.
                By default four are, before rows are added to a cache that has some. With a number, every call rechecks,
                and a first call tries the encoder as `fc.cached` does. Give 0 for an encoder that is random on purpose.
            prune: Whether to drop the keys that `todo` does not name. Otherwise they are kept, with a warning.
            force: `True` encodes all of `todo` again. A string does so only once, however many processes pass it
                and however often.
            wait: `False` returns as soon as no work is left for this process, even if others are still busy.
        """
        arguments = locals()
        settings = Settings(encode, **{name: arguments[name] for name in BuildOptions.__annotations__})
        with RowLoader(settings) as loader:
            done, pruned = from_work_list.build(self._header, todo, settings, loader)
        snapshot = self._at(done.complete) if done.complete else None
        return Report(done.encoded, done.reused, done.failed, done.unnamed, snapshot, done.skipped, pruned)

    def smoke(self, todo: Any, encode: Encode, *, rows: int = 4, **options: Unpack[BuildOptions]) -> Snapshot:
        """Try a build on a few keys, and return their rows as they were stored. This cache is not touched.

        The rows go to a scratch folder, which is removed when the snapshot is no longer used. Any error is raised.
        For each tensor with `encoding="int8"`, it logs the space saved and the error of rounding these rows.

        Args:
            todo: The work list, as for `build`.
            encode: The encoder, as for `build`.
            rows: How many keys of each partition to encode.
            **options: Any other arguments of `build`.
        """
        header = self._header
        trial = copy.copy(self)
        trial._header = create_header(
            ScratchStore(), header.schema, header.identity, header.metadata, header.libraries
        )
        sample = sample_of(
            read_work_list(header, todo, options.get("keep_together")), whole_number(rows, "rows", 1)
        )
        options["on_error"] = "raise"
        errors = Int8Errors(header.schema)
        snapshot = trial.build(sample, errors.watching(encode, sample), **options).snapshot or trial.merge()
        errors.report(snapshot._source)
        return snapshot

    def expect(self, table: Any, *, keep_together: Names = None, prune: bool = False) -> None:
        """Add the keys of `table` to those that the cache must hold. `build` does this by itself.

        Args:
            table: A work list, as for `build`.
            keep_together: Columns of `table` that define groups, as for `build`.
            prune: Whether to drop the keys that `table` does not name, with their rows.
        """
        work = read_work_list(self._header, table, keep_together)
        advance(self._header, lambda head: wanted_keys.declared(head, work, prune=bool(prune)))
        keep_open(self._header)

    def missing(self, *, shard: tuple[int, int] = (0, 1)) -> pa.Table:
        """Return a table of the keys that are still to be written: those with no row, and the rest of their groups.

        Args:
            shard: `(rank, world_size)` returns one process's share. Keys are dealt by a hash of the key or group,
                so a share does not depend on what the other processes have done.
        """
        if not (isinstance(shard, tuple | list) and len(shard) == 2):
            raise CacheError(f"shard is {brief(shard)}. Give (rank, world_size).")
        rank = whole_number(shard[0], "The shard's rank")
        return status.outstanding(
            self._header, rank, whole_number(shard[1], "The shard's world size", rank + 1)
        )

    def writer(self, *, name: str | None = None) -> Writer:
        """Return a `Writer`, to add rows from a loop of your own in a `with` block. Call `merge` afterwards.

        Args:
            name: What to store in each row as `_writer`. By default it is the host's name and the process id.
        """
        return Writer(self._header, name, commit_on_error=True)

    def merge(self, *, on_conflict: Literal["error", "first", "last"] = "error") -> Snapshot:
        """Make a snapshot of the committed rows, and return it. `build` does this by itself.

        Args:
            on_conflict: What to do when writers have committed different rows for one key. `"first"` keeps the
                earliest and `"last"` the latest.

        Raises:
            IncompleteError: Some wanted keys have no row.
            ConflictError: Some rows are of keys that are not wanted, or they differ and `on_conflict` is `"error"`.
        """
        return self._at(merge(self._header, one_of(on_conflict, "on_conflict", ("error", "first", "last"))))

    def absorb(
        self, other: Cache | Location, *, on_conflict: Literal["error", "first", "last"] = "error"
    ) -> Snapshot | None:
        """Copy the rows of another cache into this one, and add its wanted keys and its skips.

        The two caches must have the same columns and identity. A row that both have counts once.

        Args:
            other: The other cache, or its path. It is only read.
            on_conflict: What to do when the two have different rows or stamps for a key. `"error"` raises
                `ConflictError` and changes nothing, `"first"` keeps this cache's row, and `"last"` takes the other's.

        Returns:
            The new snapshot, or None if some wanted keys have a row in neither cache.
        """
        theirs = other if isinstance(other, Cache) else Cache(other)
        choice = one_of(on_conflict, "on_conflict", ("error", "first", "last"))
        version = absorb(self._header, theirs._header, choice)
        return self._at(version) if version else None

    def status(self) -> Status:
        """Tell how far the cache is, and who is working on it. This reads keys but no tensors, and writes nothing."""
        return status.status(self._header)

    def verify(self, *, deep: bool = False) -> Verification:
        """Check that every file is there with the right size, and return what is damaged.

        Args:
            deep: Whether to read every byte and compare it with the stored checksums, which finds any changed bit.
        """
        return verify(self._header, bool(deep))

    def repair(self) -> Verification:
        """Check every byte, mark the keys of damaged rows as missing for the next build, and return what was found."""
        found = repair(self._header, deep=True)
        keep_open(self._header)
        return found

    def delete(self, keys: Any) -> int:
        """Stop wanting some keys, and drop their rows. Older snapshots keep the rows until `gc` removes them.

        Args:
            keys: A list of keys, or a table with the key columns. If one is unknown, nothing is deleted. If one
                belongs to a `keep_together` group, the rest of that group becomes missing.

        Returns:
            How many keys were dropped. Those that had been dropped before do not count.
        """
        if not len(table := given_keys(self._header, keys)):
            return 0
        dropped = wanted_keys.delete(self._header, table)
        keep_open(self._header)
        return dropped

    def compact(self, *, order_by: Ordering = None) -> Snapshot:
        """Join small data files into large ones, and return the new snapshot. The old files stay until `gc`.

        Args:
            order_by: SQL by which to sort the rows of each partition, such as `"T"`, or `"rand(0, id)"` to shuffle.
        """
        return self._at(compact(self._header, order_by))

    def gc(self, *, dry_run: bool = True, retention_days: float = 7, unpin: Collection[int] = ()) -> Garbage:
        """List the files that nothing needs any more, and delete them if asked.

        The newest snapshot, those that saved plans have pinned, and commits that are not merged yet are always kept.

        Args:
            dry_run: `False` deletes the files.
            retention_days: Also keep whatever was written, or was the newest snapshot, within this many days.
            unpin: The versions whose pins to release. The saved plans that use them may then stop working.
        """
        retention = amount(retention_days, "retention_days") * 86_400
        versions = [whole_number(version, "A version to unpin") for version in unpin]
        return collect(self._header, dry_run=bool(dry_run), retention=retention, unpin=versions)

    def _at(self, version: Version) -> Snapshot:
        return Snapshot(snapshot_at(self._header, version))
