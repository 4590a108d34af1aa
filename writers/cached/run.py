"""`fc.cached`: open or create the cache for a dataset, and build it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa
import xxhash

from featcache.format.errors import SchemaError, brief
from featcache.format.manifests.header import HEADER, CacheHeader, create_header, libraries, read_header
from featcache.format.manifests.versions import read_head
from featcache.format.memory.digest import hashed, record_bytes
from featcache.format.memory.rows import ints_of, one_array
from featcache.format.schema import VIEW, Names, as_names, declare
from featcache.format.storage.store import Store
from featcache.readers.snapshot.reader import SnapshotReader
from featcache.writers.build.run import Outcome, build_work
from featcache.writers.cached.dataset import ITEM, Collate, DatasetLoader, checked_length
from featcache.writers.cached.fields import Beside, Key, Lister, Listing, batch_fields
from featcache.writers.cached.infer import explain, inferred, noticing_dtypes
from featcache.writers.cached.item_fields import Hashes, ItemFields, add_hashes, field_hashes, no_hashes
from featcache.writers.cached.item_stamps import GivenStamps, ItemStamps
from featcache.writers.cached.stamping import DatasetStamp, Stamping, repeated, stamping_for, stored_scheme
from featcache.writers.cached.update import PreparedCall, updated
from featcache.writers.encode.calls import Caller
from featcache.writers.encode.loading import ItemLoader
from featcache.writers.encode.options import Settings
from featcache.writers.encode.trial import Sizes
from featcache.writers.encode.watching import refusing_training_mode
from featcache.writers.identity.as_json import plain
from featcache.writers.identity.create import check_shape_names, open_header, plain_identity
from featcache.writers.intake.stamps import PARENTS, PLAIN, VALUES, WHOLE_ITEM, fields_of
from featcache.writers.intake.work_list import WorkList, plain_stamps, read_work_list, stamp_text
from featcache.writers.sources.memo import Memo
from featcache.writers.sources.parents import ParentRows
from featcache.writers.sources.records import item_sizes
from featcache.writers.sources.views import Views
from featcache.writers.upkeep.holdings import force_floor
from featcache.writers.upkeep.repair import repairing

PLAIN_STAMP = "_plain_stamp"


@dataclass(frozen=True, slots=True)
class Declaration:
    """What the caller has said of the cache. The rest is inferred, or taken from the cache if it exists."""

    key: Key
    columns: Mapping[str, Any]
    partition_by: Names
    identity: Any
    metadata: Any
    stamp: DatasetStamp
    views: int | None = None
    parent: ParentRows | None = None
    """The plan whose examples the dataset's items are."""


def cached(
    store: Store, dataset: Any, collate: Collate, workers: int, given: Declaration, settings: Settings
) -> SnapshotReader:
    if not isinstance(given.columns, Mapping):
        raise SchemaError(
            f"columns is {brief(given.columns)}. Give a dict from some columns' names to their types."
        )
    checked_length(dataset)
    # The weights are hashed once, and before the encoder can change them.
    metadata = given.metadata and plain(given.metadata, "metadata")
    given = replace(given, identity=plain_identity(given.identity), metadata=metadata)
    if given.views is not None:
        listing = Lister(
            dataset, given.key, replace(settings, keep_together=None), workers, store.url
        ).listing()
        dataset = Views(dataset, listing.table.select(listing.key), given.views)
        given = replace(given, key=dict(zip(dataset.keys.column_names, dataset.keys.columns, strict=True)))
        if settings.keep_together:
            settings = replace(settings, keep_together=[*as_names(settings.keep_together), VIEW])
    with contextlib.ExitStack() as closing:
        return updated(_Preparation(store, dataset, workers, given, settings, closing).call(collate))


class _Preparation:
    """Lists the items, and opens the cache for them or creates it."""

    def __init__(
        self,
        store: Store,
        dataset: Any,
        workers: int,
        given: Declaration,
        settings: Settings,
        closing: contextlib.ExitStack,
    ) -> None:
        self._store = store
        self._dataset = dataset
        self._workers = workers
        self._given = given
        self._settings = settings
        self._closing = closing
        self._lister = Lister(dataset, given.key, settings, workers, store.url)
        self._scheme: str | None = None
        """How the cache has been stamped so far."""
        forcing = False
        # Lengths and buckets are not worth reading every item for until there is something to encode.
        self._batching_later = False
        if HEADER in store.names(""):
            header = read_header(store)
            self._scheme = repairing(header, lambda: stored_scheme(header))
            head = read_head(header)
            forcing = force_floor(head, settings.force, settings.token) > head.version
            stores_them = bool(header.schema.columns.keys() & batch_fields(settings))
            self._batching_later = head.complete and not forcing and not stores_them
        self._parent = given.parent if given.stamp is None else None
        stamp = False if self._parent else given.stamp
        self._stamping = stamping_for(dataset, stamp, self._scheme, store.url, forcing)
        self._stamps = self._stamping.stamps(store, workers, closing) if self._stamping else None
        self._hashes: Hashes | None = None

    def call(self, collate: Collate) -> PreparedCall:
        settings = self._settings
        stamps = self._stamps
        listing = self._listed()
        parents = self._parent.parents(self._store.url, listing.key) if self._parent else []
        if self._parent:
            stamps = self._stamps = GivenStamps(
                self._store.url, PARENTS, self._parent.stamps(listing.table.select(listing.key))
            )
        at_load = stamps if stamps and stamps.scheme == WHOLE_ITEM else None
        once = bool(at_load and settings.recheck)
        loader = DatasetLoader(
            self._dataset, collate, self._workers, listing.unreadable, at_load, encodes_once=once
        )
        self._closing.enter_context(loader)
        # Another process may create the cache first, and then its columns count.
        created = HEADER not in self._store.names("")
        header = self._opened(self._create(listing, loader) if created else read_header(self._store), listing)
        encode = noticing_dtypes(settings.encode, header.url, header.schema, self._given.columns)
        settings = replace(settings, encode=encode)
        work = self._work_list(header, listing)
        if stamps:
            stamps.order_marks = work.order_marks()

        def build(now: Settings) -> Outcome:
            listed = work
            if self._batching_later:
                self._lister.add(batch_fields(settings))
                listed = self._work_list(header, self._lister.listing())
                now = replace(
                    now, budget=settings.budget, bucket_by=settings.bucket_by, batch_size=settings.batch_size
                )
            explaining = functools.partial(explain, header.url, header.schema, self._given.columns)
            return build_work(listed, now, loader, explaining)

        first = (
            replace(settings, budget=None, bucket_by=None, batch_size=1) if self._batching_later else settings
        )
        caller = Caller(work, refusing_training_mode(first, header.url), loader)
        fields = self._fields(listing)
        return PreparedCall(
            work,
            first,
            caller,
            build,
            stamps,
            self._stamps_by,
            self._plain_stamps(listing),
            fields,
            self._sizes(),
            created,
            parents,
        )

    def _sizes(self) -> Sizes | None:
        records = self._stamping.records if self._stamping else None
        return None if records is None else functools.partial(item_sizes, records)

    def _listed(self) -> Listing:
        """List the keys and fields. Stamps for which every item must be read are taken in the same pass."""
        lister = self._lister
        stamping = self._stamping
        stamps = self._stamps
        beside = None
        if stamping and stamps:
            if self._scheme == PLAIN and callable(stamping.given):
                lister.add([PLAIN_STAMP], functools.partial(_plain_stamp, stamping.given))
            elif self._scheme == PLAIN:
                lister.add(fields_of(stamping.scheme))
            beside = self._beside(stamping, stamps)
        scans = lister.reads_items or bool(beside and beside.needed)
        self._batching_later &= bool(batch_fields(self._settings)) and not scans
        if not self._batching_later:
            lister.add(batch_fields(self._settings))
        listing = lister.listing(beside)
        if stamping and stamps:
            stamps.note_unreadable(listing.unreadable)
            if stamping.table is not None:
                stamps.learn(None, ints_of(listing.table[ITEM]))
        return listing

    def _beside(self, stamping: Stamping, stamps: ItemStamps) -> Beside | None:
        if stamping.scheme == WHOLE_ITEM:
            return None if stamping.marked is not None else Beside(stamping.function, stamps.note, needed=False)
        if stamping.table is not None:
            return None
        hashes = self._hashes = no_hashes(len(self._dataset))

        def note(indices: list[int], found: list[Any]) -> None:
            stamps.note(indices, [stamp for stamp, _ in found])
            add_hashes(hashes, indices, [fields for _, fields in found])

        return Beside(functools.partial(_stamp_and_fields, stamping.function), note, needed=True)

    def _create(self, listing: Listing, loader: ItemLoader) -> CacheHeader:
        given = self._given
        settings = self._settings
        stamps = self._stamps
        keys = {name: given.columns.get(name, kind) for name, kind in _key_columns(listing).items()}
        bare = CacheHeader(self._store, "", declare(keys, listing.key), given.identity, {}, {})
        work = read_work_list(bare, listing.table, settings.keep_together)
        if stamps:
            stamps.check_repeatable(ints_of(listing.table[ITEM]))
        columns = inferred(work, settings, loader, given.columns, self._sizes())
        if stamps:
            stamps.check_repeatable(ints_of(listing.table[ITEM][:0]))
        schema = declare(columns, listing.key, as_names(given.partition_by))
        check_shape_names(schema)
        metadata = {} if given.metadata is None else given.metadata
        return create_header(self._store, schema, given.identity, metadata, libraries())

    def _opened(self, stored: CacheHeader, listing: Listing) -> CacheHeader:
        given = self._given
        columns = {**_key_columns(listing), **stored.schema.columns, **given.columns}
        partition_by = stored.schema.partition_by if given.partition_by is None else given.partition_by
        return open_header(self._store, columns, listing.key, partition_by, given.identity, given.metadata)

    def _work_list(self, header: CacheHeader, listing: Listing) -> WorkList:
        work = read_work_list(header, listing.table, self._settings.keep_together)
        stamps = self._stamps
        return (
            replace(work, stamps_as_read=lambda rows: stamps.for_rows(ints_of(rows[ITEM]))) if stamps else work
        )

    def _stamps_by(self, scheme: str) -> ItemStamps | None:
        stamping = repeated(self._dataset, scheme)
        return stamping.stamps(self._store, self._workers, self._closing) if stamping else None

    def _plain_stamps(self, listing: Listing) -> pa.Array:
        if self._scheme != PLAIN or self._stamping is None or self._stamping.scheme in (WHOLE_ITEM, VALUES):
            return None
        return plain_stamps(listing.table, fields_of(self._stamping.scheme) or [PLAIN_STAMP])

    def _fields(self, listing: Listing) -> ItemFields | None:
        """None where the fields could only be had by reading every item, which `stamp` is there to spare."""
        stamping = self._stamping
        dataset = self._dataset
        if stamping is None:
            return None

        def fingerprint(hashes: Callable[[], Hashes]) -> str:
            digest = xxhash.xxh3_128(record_bytes([one_array(listing.table[name]) for name in listing.key]))
            if self._hashes is None and (memo := Memo.of(self._store, "", stamping.records)):
                return hashed(digest.hexdigest(), memo.name)
            return hashed(
                digest.hexdigest(),
                [[name, xxhash.xxh3_128_hexdigest(each.data)] for name, each in sorted(hashes().items())],
            )

        if self._hashes is not None or stamping.scheme == WHOLE_ITEM:
            return ItemFields(dataset, self._workers, self._hashes, fingerprint)
        return None if stamping.records is None else ItemFields(stamping.records, 0, None, fingerprint)


def _key_columns(listing: Listing) -> dict[str, Any]:
    return {name: listing.table[name].type for name in listing.key}


def _stamp_and_fields(stamp: Callable[[Any], bytes], item: Any) -> tuple[bytes, dict[str, int]]:
    return stamp(item), field_hashes(item)


def _plain_stamp(stamp: Callable[[Any], Any], item: Any) -> str:
    return stamp_text(stamp(item))
