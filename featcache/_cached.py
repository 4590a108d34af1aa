"""`fc.cached`: from a dataset and a model to a snapshot, in one call."""

from __future__ import annotations

import functools
import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Unpack

from featcache._plan import Plan
from featcache._snapshot import Snapshot
from featcache.format.errors import CacheError, brief, choices, whole_number
from featcache.format.manifests.header import HEADER, read_header
from featcache.format.manifests.versions import read_head
from featcache.format.schema import Names, as_names
from featcache.format.storage.locations import Location, Options, open_store
from featcache.format.storage.store import Store
from featcache.readers.plans.picking import in_key_order
from featcache.writers.cached import run
from featcache.writers.cached.dataset import Collate, default_collate, on_copies
from featcache.writers.cached.fields import Key
from featcache.writers.cached.results import as_rows, encoded
from featcache.writers.cached.stamping import DatasetStamp
from featcache.writers.encode.options import CachedOptions, Encode, Settings
from featcache.writers.identity.as_json import is_a
from featcache.writers.sources.parents import ParentRows
from featcache.writers.streams import run as streams
from featcache.writers.streams.kinds import is_stream
from featcache.writers.streams.options import GivenLimit


def cached(
    dataset: Any,
    encode: Encode | None,
    path: Location,
    *,
    key: Key = None,
    columns: Mapping[str, Any] | None = None,
    stamp: DatasetStamp = None,
    views: int | None = None,
    limit: GivenLimit = None,
    identity: Any = None,
    batch_size: int = 32,
    num_workers: int = 0,
    collate_fn: Collate | None = None,
    recheck: int = 4,
    partition_by: Names = None,
    metadata: Any = None,
    storage_options: Options = None,
    follow_links: bool = False,
    **build_options: Unpack[CachedOptions],
) -> Snapshot:
    """Run `encode` over `dataset` once, keep the results at `path`, and return them as a snapshot.

    The snapshot has this dataset's items as they are now, in their order, and no others. A later call encodes only
    the items that are new or have changed, so a run that was killed goes on where it stopped. Any number of
    processes can make the same call at the same time, and they share the work.

    Args:
        dataset: Anything with a length and items by index: a torch or Hugging Face dataset, or a list.
            It may also be a snapshot, a plan with one example for each key, or `Examples` of either. The new cache
            then has the same keys, and `encode` gets a batch as a `Loader` gives it, with masks.
            Or it may be a stream: a torch or Hugging Face `IterableDataset`, a WebDataset, `Shards`, or any iterable.
        encode: A function that gets a batch as a torch `DataLoader` would make it, and runs without gradients.
            It returns a dict of columns, each a tensor or a list with one value for each item. A bare tensor
            becomes the column `features`. With `None`, the items themselves are stored. For a stream it may give
            an item several rows or none, with a column `item` that holds the place in the batch of each row's item.
        path: The cache's folder, or the URL of one in a bucket.
        key: What identifies an item. By default that is its place in the dataset, stored as the column `index`.
            Otherwise give the name of a field (or several), a function of an item, or all the keys under a name, as
            in `{"path": paths}`. To learn a field or a function's value, each call reads every item, except for a
            column of a Hugging Face dataset.
        columns: The types of some or all columns, such as `{"x": fc.Tensor("float16", ["T", 768])}`. The others
            are inferred from the results for a few items.
        stamp: What shows that an item has changed. By default that is the whole item, with the files that it names.
            To compare less, give the name of a field (or several), a function of an item, or a value for each item
            under a name, as in `{"file": paths}`, where a `Path` stands for its file. `False` says that the data
            never changes. A call without `stamp` goes on as the cache was stamped, and `True` returns to whole items.
        views: How many results to store for each item of a dataset that is random, as with augmentation. The key
            gains the column `view`, and `Snapshot.one_view` gives one view of each item for an epoch.
        limit: Where a stream is cut off: after a number of rows, or at the row with which a column or an axis reaches
            a sum, as in `("T", 10**9)`. A higher limit later encodes only the rest.
        identity: Whatever decides the results: the model, or a dict of models and settings. A cache that was
            made with another identity raises `IdentityError`.
        batch_size: The most items in one call of `encode`. It is halved if the encoder runs out of memory.
        num_workers: How many processes read and collate the items. With 0, this process does.
        collate_fn: A function that makes a batch from a list of items. The default is torch's. With `list`,
            `encode` gets the items as they are.
        recheck: How many stored rows to encode again and compare, to catch a change that `identity` does not
            show. Give 0 for an encoder that is random on purpose.
        partition_by: Columns whose values each get files of their own, so that a filter on them reads less.
        metadata: Anything that JSON can hold, stored once for those who read the cache.
        storage_options: Settings for a bucket, such as its endpoint.
        follow_links: Use files of the cache that are symbolic links to places outside its folder.
        **build_options: These arguments of `Cache.build`: `on_error`, `max_failed`, `retry`, `prune`, `force`,
            `commit_seconds`, `concurrency`, `budget`, `bucket_by` and `keep_together`. Where `build` names a column of
            its work list, name a field of the items, which is then read as one for `key` is.
    """
    for name in build_options.keys() - (known := CachedOptions.__annotations__.keys()):
        raise TypeError(f"cached() has no argument {name!r}. {choices(name, [*cached.__kwdefaults__, *known])}")  # type: ignore[misc]
    for name, function in (("encode", encode), ("collate_fn", collate_fn)):
        if function is not None and not callable(function):
            raise CacheError(f"{name} is {brief(function)}. Give a function, or None.")
    encoder = functools.partial(encoded, as_rows if encode is None else encode, declared=columns or ())
    settings = Settings(encoder, batch_size=batch_size, recheck=recheck, **build_options)
    store = open_store(path, storage_options, follow_links)
    workers = whole_number(num_workers, "num_workers")
    views = None if views is None else whole_number(views, "views", 1)
    given = run.Declaration(
        key, {} if columns is None else columns, partition_by, identity, metadata, stamp, views
    )
    collate: Collate | None = None if collate_fn is None else functools.partial(on_copies, collate_fn)
    if (parent := _parent_rows(dataset)) is not None and not _is_keyed_by_index(store, key, parent):
        given = _as_child(given, parent)
        if isinstance(dataset, Snapshot | Plan) or (collate is None and not _reads_its_own_way(dataset)):
            dataset = parent
            collate = _collate_of(parent, collate_fn, encode)
        elif stamp is None and _reads_its_own_way(dataset):
            given = replace(given, stamp=True)
    if collate is None:
        collate = list if encode is None else default_collate()
    if parent is None and is_stream(dataset):
        return Snapshot(streams.cached(store, dataset, collate, workers, given, settings, limit))
    if limit is not None:
        raise CacheError(
            "limit stops a stream, and this dataset has a length. Give only the items that you want, as in "
            "torch.utils.data.Subset(dataset, range(1000))."
        )
    return Snapshot(run.cached(store, dataset, collate, workers, given, settings))


def _parent_rows(dataset: Any) -> ParentRows | None:
    if isinstance(dataset, Snapshot):
        return ParentRows(in_key_order(dataset.plan()._examples))
    if isinstance(dataset, Plan):
        return ParentRows(dataset._examples)
    return ParentRows(dataset._plan) if is_a(dataset, "featcache.torch", "Examples") else None


def _is_keyed_by_index(store: Store, key: Key, parent: ParentRows) -> bool:
    """Whether release 0.2 has made the cache, and so has keyed it by the places of the parent's examples."""
    if key is not None or parent.key == ("index",) or not store.has(HEADER):
        return False
    header = read_header(store)
    return header.schema.key == ("index",) and not read_head(header).made_from


def _as_child(given: run.Declaration, parent: ParentRows) -> run.Declaration:
    if given.views is not None:
        raise CacheError(
            "The rows of a cache are not random, so all their views would be equal. Leave out views."
        )
    if callable(given.key) or given.stamp not in (None, False):
        raise CacheError(
            "A cache that is made from another has that one's keys, or columns of it that key names, and follows its "
            "rows by itself. Leave out stamp, and give no function as key."
        )
    if isinstance(given.key, Mapping):
        return replace(given, parent=parent)
    names = as_names(given.key) or parent.key
    return replace(given, parent=parent, key={name: parent.column(name) for name in names})


def _reads_its_own_way(examples: Any) -> bool:
    """Whether these are `Examples` of a subclass that changes them, so that the parent's rows do not say all."""
    return bool(type(examples).__getitem__ is not sys.modules["featcache.torch"].Examples.__getitem__)


def _collate_of(parent: ParentRows, collate_fn: Collate | None, encode: Encode | None) -> Collate:
    if collate_fn is None and encode is not None:
        return parent.batch
    return functools.partial(_collated, parent, collate_fn or list)


def _collated(parent: ParentRows, collate_fn: Collate, indices: list[int]) -> Any:
    return collate_fn(parent.examples(indices))
