"""Noticing that a column was edited in the work list after it had been stored, such as a caption or a label.

A build that has nothing to do calls no encoder and should read no data file. So empty files in `notes/` tell
it what earlier builds saw. They are advisory: without them, only a warning or a little time is lost.

    copied-<column>     the column has been stored as it was in a work list
    rewritten-<column>  the encoder has returned other values for it, so a difference means nothing
    same-<hash>         the snapshot and the work list that have this hash were found to agree
"""

from __future__ import annotations

import contextlib
from collections.abc import Collection

import numpy as np
import pyarrow as pa
import xxhash

from featcache.format.errors import SchemaError, StorageError, count, log, some_rows
from featcache.format.manifests.versions import Version
from featcache.format.memory.rows import Flags, Ints, Rows, Values, one_array
from featcache.readers.snapshot.fetches import hashed
from featcache.readers.snapshot.reader import PIECE_ROWS, SnapshotReader
from featcache.writers.build.stored_rows import stored_rows
from featcache.writers.encode.encoder import EncodedRows
from featcache.writers.intake.batch import scalar_column
from featcache.writers.intake.tensors import tensor_column
from featcache.writers.intake.work_list import WorkList
from featcache.writers.upkeep.open_snapshot import snapshot_at

NOTES = "notes"


class Edits:
    def __init__(self, work: WorkList) -> None:
        schema = work.header.schema
        self._work, self._store = work, work.header.store
        self._shared = [n for n in schema.columns if n in work.table.column_names and n not in schema.key]
        self._notes = set(self._store.names(NOTES)) if self._shared else set()

    def observe(self, finished: EncodedRows, returned: Collection[str]) -> None:
        """Note what the encoder did with each column, before these rows are committed."""
        for name in self._watched():
            for rows, positions in zip(finished.rows, finished.positions, strict=True):
                rewritten = name in returned and self._differ(name, positions, _column(rows, name)).any()
                self._note(f"{'rewritten' if rewritten else 'copied'}-{hashed(name)}")

    def check(self, version: Version, *, all_new: bool) -> None:
        """Warn of each edited column of a complete version. If its rows are `all_new`, there can be none."""
        if not self._watched() or version.snapshot is None:
            return
        self._notes |= set(self._store.names(NOTES))
        agreed = f"same-{hashed(version.snapshot.content, self._work.fingerprint, self._digest())}"
        if agreed in self._notes or not (all_new or self._agree(snapshot_at(self._work.header, version))):
            return
        with contextlib.suppress(StorageError):
            for name in [name for name in self._notes if name.startswith("same-")]:
                self._store.delete(f"{NOTES}/{name}")
        self._note(agreed)

    def _agree(self, source: SnapshotReader) -> bool:
        work, agree = self._work, True
        positions, addresses = stored_rows(work, source)
        order = np.argsort(addresses)
        positions, addresses = positions[order], addresses[order]
        for name in self._watched():
            differ = np.zeros(len(positions), bool)
            for start in range(0, len(positions), PIECE_ROWS):
                some = slice(start, start + PIECE_ROWS)
                differ[some] = self._differ(name, positions[some], _stored(source, name, addresses[some]))
            if not differ.any():
                self._note(f"copied-{hashed(name)}")
            elif f"copied-{hashed(name)}" in self._notes:
                agree, edited = False, np.sort(positions[differ])
                log.warning(
                    "%s keeps the old %r of %s (%s): the work list now has other values there. To encode a row "
                    "again whenever it is edited, pass stamp=%r, or add that column to your stamp; a new stamp "
                    "encodes every row once more. To encode only these, cache.delete() their keys and build again.",
                    *(work.header.url, name, count(len(edited), "key"), some_rows(work.keys(edited)), name),
                )
        return agree

    def _differ(self, name: str, positions: Ints, stored: pa.Array | Values) -> Flags:
        header, given = self._work.header, self._work.table[name].take(positions)
        try:
            if isinstance(stored, Values):
                values, _ = tensor_column(header.schema.tensors[name], given, str)
                pairs = zip(values.views(), stored.views(), strict=True)
                differ: Flags = np.array([new != old for new, old in pairs], bool)
                differ |= values.valid != stored.valid
                return differ
            given, stored = scalar_column(header, name, given), stored.cast(header.schema.scalars[name])
        except SchemaError:
            return np.ones(len(positions), bool)
        if given.equals(stored):
            return np.zeros(len(positions), bool)
        # As text, since NaN does not equal itself, and Arrow cannot compare lists.
        return np.array(
            [repr(a) != repr(b) for a, b in zip(given.to_pylist(), stored.to_pylist(), strict=True)]
        )

    def _digest(self) -> str:
        digest, table = xxhash.xxh3_128(), self._work.table.select(self._watched())
        for _, positions in self._work.pieces():
            with pa.ipc.new_stream(sink := pa.BufferOutputStream(), table.schema) as stream:
                stream.write_table(table.take(positions))
            digest.update(sink.getvalue())
        return digest.hexdigest()

    def _watched(self) -> list[str]:
        return [name for name in self._shared if f"rewritten-{hashed(name)}" not in self._notes]

    def _note(self, name: str) -> None:
        if name not in self._notes:
            self._notes.add(name)
            with contextlib.suppress(StorageError):
                self._store.create(f"{NOTES}/{name}", b"")


def _column(rows: Rows, name: str) -> pa.Array | Values:
    return rows.tensors[name] if name in rows.tensors else one_array(rows.scalars[name])


def _stored(source: SnapshotReader, name: str, addresses: Ints) -> pa.Array | Values:
    if name in source.header.schema.tensors:
        return source.column(name).values(addresses)
    return one_array(source.scalars([name]).take(addresses)[name])
