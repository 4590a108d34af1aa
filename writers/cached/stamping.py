"""What `stamp=` means for a dataset: the scheme of its stamps, and what is read to learn them."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import xxhash

from featcache.format.errors import SchemaError, brief
from featcache.format.manifests.header import CacheHeader
from featcache.format.manifests.state import file_rows, index_rows, read_state
from featcache.format.storage.store import Store
from featcache.writers.cached.fields import field_of
from featcache.writers.cached.item_stamps import ItemStamps
from featcache.writers.cached.scan import Scanner
from featcache.writers.identity.as_json import is_a
from featcache.writers.intake.stamps import (
    FUNCTION,
    PLAIN,
    VALUES,
    WHOLE_ITEM,
    fields_of,
    fields_scheme,
    forgotten,
    scheme_of,
)
from featcache.writers.intake.work_list import stamp_names, stamp_text
from featcache.writers.sources.item_hash import item_hash, values_hash
from featcache.writers.sources.memo import Memo
from featcache.writers.sources.records import (
    RecordDataset,
    only_fields,
    opens_other_files,
    records_of,
    records_of_columns,
)
from featcache.writers.sources.views import Views
from featcache.writers.upkeep.holdings import declared_scheme, has_plain_stamps

DatasetStamp = bool | str | Sequence[str] | Callable[[Any], Any] | Mapping[str, Sequence[Any]] | None


@dataclass(frozen=True)
class Stamping:
    """One way to stamp a dataset."""

    dataset: Any
    given: DatasetStamp
    """`True` for whole items, names, a function or values."""

    @cached_property
    def scheme(self) -> str:
        if self.given is True:
            return WHOLE_ITEM
        if isinstance(self.given, Mapping):
            return VALUES
        return FUNCTION if callable(self.given) else fields_scheme(stamp_names(self.given))

    @cached_property
    def records(self) -> RecordDataset | None:
        """The records from which the dataset makes its items, if the dataset is of a known kind."""
        return records_of(self.dataset)

    @cached_property
    def table(self) -> RecordDataset | None:
        """The rows that are hashed in place of the items, where the stamps need no item."""
        if isinstance(self.given, Mapping):
            views = self.dataset if isinstance(self.dataset, Views) else None
            length = len(self.dataset if views is None else views.dataset)
            columns = {name: _values(name, some, length) for name, some in self.given.items()}
            return records_of_columns(columns, np.arange(length) if views is None else views.items)
        names = fields_of(self.scheme)
        return only_fields(self.records, names) if names and self.records else None

    @cached_property
    def marked(self) -> RecordDataset | None:
        """The records whose marks can stand in for the stamps."""
        if self.given is not True:
            return self.table
        records = self.records
        if records is None or not all(part.whole for part in records.parts):
            return None
        return None if opens_other_files(self.dataset, records) else records

    @cached_property
    def function(self) -> Callable[[Any], bytes]:
        """The hash of an item, or of a row of `table`."""
        if callable(self.given):
            return functools.partial(_hash_of_result, self.given)
        if isinstance(self.given, Mapping):
            return values_hash
        if self.given is True or self.table is not None:
            return item_hash
        return functools.partial(_hash_of_fields, fields_of(self.scheme))

    def stamps(self, store: Store, workers: int, closing: contextlib.ExitStack) -> ItemStamps:
        items = self.dataset if self.table is None else self.table
        scanner = closing.enter_context(Scanner(items, self.function, workers))
        return ItemStamps(
            store.url, self.scheme, len(self.dataset), scanner, Memo.of(store, self.scheme, self.marked)
        )


def stamping_for(
    dataset: Any, given: DatasetStamp, stored: str | None, url: str, forcing: bool
) -> Stamping | None:
    """None for `stamp=False`. A call with no `stamp` goes on in the `stored` scheme of the cache."""
    if given is False:
        return None
    if isinstance(given, Mapping) and not given:
        raise SchemaError('stamp is an empty dict. Give values under a name, as in stamp={"file": paths}.')
    if given is not None:
        return Stamping(dataset, given)
    if stored in (FUNCTION, VALUES, PLAIN) and not forcing:
        raise forgotten(url, stored or "")
    return repeated(dataset, stored or WHOLE_ITEM) or Stamping(dataset, True)


def repeated(dataset: Any, scheme: str) -> Stamping | None:
    """The stamping that has this scheme. None if it would need a function or values that the scheme does not hold."""
    if scheme == WHOLE_ITEM:
        return Stamping(dataset, True)
    return Stamping(dataset, list(names)) if (names := fields_of(scheme)) else None


def stored_scheme(header: CacheHeader) -> str | None:
    """How a cache has been stamped of late, as far as a few of its rows tell. Any stamp of release 0.2 decides."""
    state = read_state(header, strict=False)
    if has_plain_stamps(header, state.head):
        return PLAIN
    newest = file_rows(header, state.sound_unmerged[-1:])
    for rows in itertools.chain(newest, itertools.islice(index_rows(header, state.head), 1)):
        if len(stamped := rows.select(["_stamp", "_base"]).drop_null()):
            return scheme_of(stamped["_stamp"][int(np.argmax(stamped["_base"]))].as_py())
    return declared_scheme(header, state.head)


def _values(name: str, values: Any, length: int) -> Any:
    if (
        not hasattr(values, "__len__")
        or isinstance(values, str | bytes | set | frozenset)
        or len(values) != length
    ):
        raise SchemaError(
            f"stamp gives {brief(values)} as {name!r}. Give a list of {length:,} values, one for each item."
        )
    if is_a(values, "torch", "Tensor") or hasattr(values, "tolist"):
        return values.tolist()
    return values.to_pylist() if hasattr(values, "to_pylist") else list(values)


def _hash_of_result(function: Callable[[Any], Any], item: Any) -> bytes:
    return xxhash.xxh3_128_hexdigest(stamp_text(function(item)).encode()).encode()


def _hash_of_fields(names: Sequence[str], item: Any) -> bytes:
    return item_hash({name: field_of(name, item) for name in names})
