"""`fc.open` and the snapshot that it returns.

The methods that plan, copy or cast keys import what they need, so that opening loads nothing from `writers/`.
"""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, NoReturn

import numpy as np
import pyarrow as pa

from featcache.format.errors import (
    CacheError,
    IncompleteError,
    PlanError,
    SchemaError,
    UnknownKey,
    one_of,
    whole_number,
)
from featcache.format.manifests.header import read_header
from featcache.format.memory.rows import Ints
from featcache.format.schema import Names, as_names
from featcache.format.storage.locations import Location, Options, open_store
from featcache.format.tensor import Tensor
from featcache.readers.display import notebook
from featcache.readers.plans.dataset_rows import DatasetRows
from featcache.readers.plans.examples import PlanExamples
from featcache.readers.plans.picking import one_view_of
from featcache.readers.snapshot.direct_rows import DirectRows
from featcache.readers.snapshot.lookup import Lookup
from featcache.readers.snapshot.polars_scan import polars_scan
from featcache.readers.snapshot.reader import PartialView, SnapshotReader
from featcache.readers.snapshot.take import take_batch, take_rows
from featcache.readers.state.open_snapshot import open_snapshot

if TYPE_CHECKING:
    import polars as pl

    from featcache._plan import Plan
    from featcache.sql.plans.selections import Ordering


def open(
    path: Location,
    *,
    version: int | Literal["complete"] | None = None,
    partial: bool = False,
    storage_options: Options = None,
    follow_links: bool = False,
) -> Snapshot:
    """The newest snapshot, or the one of `version`. It needs no encoder, sources or write access.

    While keys are missing it raises `IncompleteError`. `version="complete"` then opens the newest snapshot that was
    complete, such as the one from before a running build. `partial=True` gives what there is, in whole groups.

    `path` is a folder, a bucket's URL, an https:// or http:// URL, or hf://datasets/owner/name. `follow_links=True`
    reads files that are symbolic links to places outside the folder, as in a download cache, DVC or git-annex.
    """
    if isinstance(version, str):
        one_of(version, "version", ["complete"])
    elif version is not None:
        version = whole_number(version, "version")
    header = read_header(open_store(path, storage_options, follow_links))
    return Snapshot(open_snapshot(header, version, bool(partial)))


class Snapshot:
    """Rows that never change, each key once. It holds no open file, and pickles small."""

    def __init__(self, source: SnapshotReader) -> None:
        self._source = source

    def __len__(self) -> int:
        return len(self._source)

    def __getitem__(self, key: Any) -> NoReturn:
        """Always raises, since a number could be a key or a place. Use `get`, or index a plan."""
        raise TypeError(
            "A snapshot cannot be indexed or looped over. Use snapshot.get(key) for one row, snapshot.plan() for its "
            "examples in order, and featcache.torch.Examples(snapshot) or Dataset(snapshot, ...) to train on it."
        )

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        partial = ", partial" if isinstance(self._source.snapshot, PartialView) else ""
        return f"<Snapshot of {self._source.header.url!r}, version {self.version}, {len(self):,} rows{partial}>"

    def _repr_html_(self) -> str:
        return notebook.snapshot_html(self._source, self._every_row())

    def _every_row(self) -> PlanExamples:
        return self.plan(columns=list(self.columns), allow_partial=True)._examples

    def __contains__(self, key: Any) -> bool:
        """Whether `get(key)` has a row to give. Something that cannot be a key is not in the snapshot."""
        try:
            self._addresses([key])
        except (SchemaError, UnknownKey):
            return False
        return True

    @property
    def columns(self) -> dict[str, pa.DataType | Tensor]:
        """The type of each declared column, in the form that `Cache(columns=...)` takes."""
        return dict(self._source.header.schema.columns)

    @property
    def key(self) -> tuple[str, ...]:
        """The names of the columns that identify a row."""
        return tuple(self._source.header.schema.key)

    def keys(self) -> list[Any]:
        """Every key, in ascending order and as `get` takes it: a value, or a tuple for several key columns.

        The list is held in memory. For a very large cache, select the key columns with `fc.query`.
        """
        return self._lookup.keys()

    def head(self, n: int = 5, *, columns: Names = None) -> dict[str, Any]:
        """The first `n` rows of `plan()`, as a batch like that of `take`."""
        source = self._source
        first = np.arange(min(whole_number(n, "n"), len(self)))
        if isinstance(source, DatasetRows):
            first = source.addresses(first)
        elif source.kept is not None:
            first = source.kept[first]
        return take_batch(source, first, columns)

    @property
    def version(self) -> int:
        """The number of the cache's version that holds these rows. `fc.open(path, version=...)` opens it again."""
        return self._source.snapshot.version

    @property
    def files(self) -> list[str]:
        """Parquet files that hold exactly these rows, as paths or URLs that any engine can open."""
        source = self._source
        if isinstance(source, DatasetRows) and source.kept is not None:
            counts = np.diff(np.searchsorted(source.kept, source.files.starts))
            if ((counts > 0) & (counts < np.diff(source.files.starts))).any():
                raise CacheError(
                    f"The files of {source.header.url} that hold this dataset's rows also hold others. Read them with "
                    "fc.query or to_polars, write them to a new folder with copy(), or drop the others with prune=True."
                )
            return source.header.store.locations([source.files.paths[at] for at in np.flatnonzero(counts)])
        if len(source) != source.files.rows:
            raise IncompleteError(
                f"The files of this partial view of {source.header.url} also hold rows that do not count. "
                "Read it with fc.query or to_polars, or finish the build.",
                source.header.schema.key_fields.empty_table(),
            )
        return source.header.store.locations(source.files.paths)

    @property
    def skipped(self) -> pa.Table:
        """The wanted keys that have no row because a build skipped them: the key columns, and `_reason`."""
        return self._source.skipped

    @property
    def identity(self) -> Any:
        """What the cache was declared to be made from, as JSON values. A model appears as its fingerprint."""
        return copy.deepcopy(self._source.header.identity)

    @property
    def metadata(self) -> Any:
        """What was given as `metadata` when the cache was created."""
        return copy.deepcopy(self._source.header.metadata)

    def get(
        self,
        key: Any,
        *,
        columns: Names = None,
        span: tuple[int, int] | None = None,
        rows: Sequence[int] | None = None,
    ) -> dict[str, Any]:
        """One row, as NumPy arrays and scalars. An absent key raises an error that is also a `KeyError`.

        `span=(start, stop)` or `rows=[...]` reads only that much of the first axis of each tensor.
        """
        if rows is None and (row := self._direct.get(key, columns, span)):
            return row
        row = take_rows(self._source, self._addresses([key]), columns, span, rows).examples(0, 1)[0]
        return {name: row[name] for name in as_names(columns) or self._source.header.schema.columns}

    def take(self, keys: Any, *, columns: Names = None) -> dict[str, Any]:
        """The rows of a list or table of keys, in that order, as a batch."""
        return take_batch(self._source, self._addresses(keys), columns)

    def plan(
        self,
        *,
        columns: Names = None,
        where: str | None = None,
        order_by: Ordering = None,
        params: Mapping[str, Any] | None = None,
        allow_partial: bool = False,
    ) -> Plan:
        """The rows for which the SQL `where` holds, sorted by the SQL `order_by` and by key.

        With no `order_by`, they are in the order of the dataset if `fc.cached` made this snapshot, or else as stored.
        Only the columns named are read, and only from the files and row groups that can match.
        """
        from featcache._plan import Plan
        from featcache._planning import plan_of_snapshot

        return Plan(plan_of_snapshot(self._source, columns, where, order_by, params, allow_partial))

    def join(self, *others: Snapshot) -> Plan:
        """A plan of these rows with the columns of the `others` too, matched by key.

        The rows are in the order of the dataset if `fc.cached` made this snapshot, or else by key. A key that another
        snapshot lacks raises `PlanError`, unless its build skipped the key: that row is left out, with a warning.
        A cache that is behind the one that it was made from is refused.
        """
        from featcache._joining import joined
        from featcache._plan import Plan

        if not all(isinstance(other, Snapshot) for other in others):
            raise PlanError("join takes snapshots, such as those that fc.cached and fc.open return.")
        return Plan(joined(self._source, [other._source for other in others]))

    def one_view(
        self,
        epoch: int,
        *,
        columns: Names = None,
        where: str | None = None,
        order_by: Ordering = None,
        params: Mapping[str, Any] | None = None,
        allow_partial: bool = False,
    ) -> Plan:
        """For a cache with `views`, a plan with one view of each item. Consecutive epochs go through them in turn.

        Give the method itself to a `Dataset`, which calls it for each epoch. The options are those of `plan`.
        """
        from featcache._plan import Plan

        plan = self.plan(
            columns=columns, where=where, order_by=order_by, params=params, allow_partial=allow_partial
        )
        return Plan(
            one_view_of(plan._examples, whole_number(epoch, "epoch"), keeping_order=order_by is not None)
        )

    def copy(
        self,
        dest: Location,
        *,
        columns: Names = None,
        where: str | None = None,
        params: Mapping[str, Any] | None = None,
        storage_options: Options = None,
    ) -> Snapshot:
        """Write these rows as a new, complete cache with a README card, and return its snapshot.

        The copy holds no replaced or deleted rows, so any tool can glob its `data/`. Stamps and groups are kept,
        so a build on it has nothing to do, and so are skips unless `where` leaves rows out. Every file is read back and
        checked. After a kill or an error, the same call goes on where it stopped.

        Args:
            dest: A new or empty folder, as a path or a bucket's URL.
            columns: The columns to keep besides the key. By default all are kept.
            where: A SQL condition that chooses the rows. By default all are copied.
            params: Values for the `$names` in `where`.
            storage_options: Settings for the bucket of `dest`. By default they are this snapshot's, if its URL has
                the same scheme.
        """
        from featcache.writers.share.copy import copy_snapshot

        return Snapshot(copy_snapshot(self._source, dest, columns, where, params, storage_options))

    def to_polars(self) -> pl.LazyFrame:
        """The declared columns and the axes, scanned lazily. Tensors are flat lists, or bytes."""
        return polars_scan(self._source)

    def _addresses(self, keys: Any) -> Ints:
        from featcache.writers.intake.work_list import given_keys

        return self._lookup.found(given_keys(self._source.header, keys))

    @cached_property
    def _lookup(self) -> Lookup:
        return Lookup(self._source)

    @cached_property
    def _direct(self) -> DirectRows:
        return DirectRows(self._source, self._lookup)
