"""A source's rows: as its files give them, as the writer takes them, and compared with those that a cache has."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from featcache.format.errors import IdentityError, SchemaError, some_rows
from featcache.format.manifests.header import CacheHeader
from featcache.format.manifests.imported import import_record
from featcache.format.manifests.versions import head_number
from featcache.format.memory.digest import digests
from featcache.format.memory.rows import Flags, Ints, ints_of, one_array
from featcache.readers.state.open_snapshot import open_snapshot
from featcache.writers.convert.scan import SourceScan
from featcache.writers.importers.interface import Request
from featcache.writers.intake.batch import rows_of
from featcache.writers.progress import Progress


def stream(found: SourceScan, wanted: Flags) -> Iterator[tuple[list[int], Ints, dict[str, Any]]]:
    """The `wanted` rows, as the numbers of their files, their indexes, and columns for the writer."""
    starts = found.starts
    parts = (wanted[first:last] for first, last in itertools.pairwise(starts))
    requests = (
        (number, Request(found.source_key, found.source.options, part))
        for number, part in enumerate(parts)
        if part.any()
    )
    for numbers, batch, where in found.source.batches(requests):
        indexes = starts[numbers] + (batch.start + np.arange(batch.rows) if len(numbers) == 1 else 0)
        if not len(at := np.flatnonzero(wanted[indexes])):
            continue
        fields = batch.fields | {name: values.take(indexes) for name, values in found.index.items()}
        columns: dict[str, Any] = {}
        for name in found.schema.columns:
            if name in found.schema.key:
                columns[name] = found.keys[name].take(indexes[at])
            elif (evidence := found.fields.get(name)) is None:
                columns[name] = [None] * len(at)
            else:
                values = evidence.conform(
                    fields.get(evidence.name, [None] * batch.rows), found.kinds[name], where
                )
                columns[name] = values if len(at) == batch.rows else _take(values, at)
        yield numbers, indexes[at], columns


def _take(values: Any, at: Ints) -> Any:
    if isinstance(values, list):
        return [values[row] for row in at]
    return values[at] if isinstance(values, np.ndarray) else values.take(at)


def places_among(keys: pa.Table, others: pa.Table) -> Ints:
    """For each of `keys` its row in `others`, whose first columns are keys, or -1."""
    places = np.full(len(keys), -1)
    theirs = others.select(range(keys.num_columns))
    if keys.schema.types == [pa.int64()] and len(keys) and (np.diff(numbers := ints_of(keys[0])) > 0).all():
        # Numbered rows may be hundreds of millions, for which a join's table would not fit in memory.
        wanted = ints_of(theirs[0])
        at = np.searchsorted(numbers, wanted).clip(max=len(numbers) - 1)
        there = numbers[at] == wanted
        places[at[there]] = np.flatnonzero(there)
        return places
    names = [f"k{at}" for at in range(keys.num_columns)]
    left = pa.table([*keys.columns, np.arange(len(keys))], [*names, "ours"])
    right = pa.table([*theirs.cast(keys.schema).columns, np.arange(len(theirs))], [*names, "theirs"])
    both = left.join(right, names, join_type="inner")
    places[ints_of(both["ours"])] = ints_of(both["theirs"])
    return places


def check_rows(found: SourceScan, header: CacheHeader, wanted: Flags, *, alone: bool) -> None:
    """Raises unless the `wanted` rows fit the declared columns, and equal any that the cache has under their keys.

    If `alone`, nothing else shows that this is the cache's source, so it must also have the rows that were imported.
    """
    stored = _stored_digests(header) if wanted.any() else None
    places = np.full(len(wanted), -1) if stored is None else places_among(found.keys, stored)
    if (
        alone
        and stored is not None
        and (places >= 0).sum() < min(len(stored), import_record(header, "rows") or 0)
    ):
        raise IdentityError(
            f"{header.url} was imported from a different source, or this one has changed since. To add files, give "
            "them together with the earlier ones, or give the cache's identity=. Otherwise import into a new folder."
        )
    with Progress("Checking the rows", int(wanted.sum())) as progress:
        for numbers, indexes, columns in stream(found, wanted):
            file = found.source.files[numbers[0]].location
            try:
                rows = rows_of(header, columns, file)
            except SchemaError as error:
                fixed = (
                    " A cache's columns are fixed when it is created, by columns= or else by the first files."
                )
                where = "" if found.source.file_is_row else f" That is in {file}."
                raise SchemaError(f"{error}{where}{fixed if header.uuid else ''}") from None
            if stored is not None and (there := places[indexes] >= 0).any():
                before = one_array(stored["_digest"]).take(places[indexes][there])
                same = pc.equal(digests(header.schema, [rows]).filter(there), before)
                if len(differing := indexes[there][~same.to_numpy(zero_copy_only=False)]):
                    raise _conflict(header, found, differing)
            progress.advance(len(indexes))


def _stored_digests(header: CacheHeader) -> pa.Table | None:
    """The keys and digests of the rows that the cache has now, if it exists and has any."""
    if not header.uuid or not (head_number(header) or header.store.names("commits")):
        return None
    pieces = open_snapshot(header, None, partial=True).index.scan()
    tables = [piece.select([*header.schema.key, "_digest"]) for piece in pieces if len(piece)]
    return pa.concat_tables(tables).combine_chunks() if tables else None


def _conflict(header: CacheHeader, found: SourceScan, indexes: Ints) -> IdentityError:
    file = found.source.files[int(np.searchsorted(found.starts, indexes[0], "right")) - 1]
    return IdentityError(
        f"{header.url} has other rows than {file.location} gives for the keys {some_rows(found.keys.take(indexes))}. "
        "Nothing was changed. Leave that file out, delete those keys from the cache first, or import into a new folder."
    )
