"""Making a stored column that is a copy of a source's field, such as a label, follow edits of that field.

A column is a copy if it has equalled the field in every row. A note remembers that, and which snapshot was last found
to agree with the sources, so a call with nothing to do reads no data file. Where the note is missing or does not
cover a row that differs, the encoder is asked about a few such rows.
"""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from featcache.format.errors import SchemaError, StorageError, count
from featcache.format.manifests.header import CacheHeader
from featcache.format.manifests.versions import Version, read_head
from featcache.format.memory.digest import hashed, records
from featcache.format.memory.rows import Flags, Ints, Values, one_array
from featcache.readers.snapshot.reader import PIECE_BYTES, PIECE_ROWS, SnapshotReader
from featcache.writers.build.together import is_writable, once
from featcache.writers.encode.calls import Caller, Encoded
from featcache.writers.encode.encoder import returned_columns
from featcache.writers.intake.batch import scalar_column
from featcache.writers.intake.tensors import tensor_column
from featcache.writers.intake.work_list import WorkList
from featcache.writers.progress import say
from featcache.writers.upkeep.holdings import Holdings, taken
from featcache.writers.upkeep.revision import Copies, Revision, entries_of, revise

NOTE = "notes/copied.json"
ASKED_ROWS = 4
MOST_AGREEMENTS = 8
ASKING = "It was stored before, and was being encoded again to learn whether a column is a copy of its source."


class Sources(Protocol):
    """The fields of a work list's rows or of a dataset's items, by ordinal."""

    @property
    def fingerprint(self) -> str:
        """A hash that changes when any field does."""

    def fields_for(self, column: str, source: SnapshotReader, ordinals: Ints, addresses: Ints) -> list[str]:
        """The fields that a column may be a copy of."""

    def differ(self, column: str, name: str, ordinals: Ints, source: SnapshotReader, addresses: Ints) -> Flags:
        """Which stored values of a column are not those of the field `name`."""

    def are(self, column: str, name: str, ordinals: Ints, values: Any) -> bool:
        """Whether the `values` that the encoder returned as a column are those of the field `name`."""

    def values(self, name: str, ordinals: Ints) -> Any: ...


@dataclass(slots=True)
class _Note:
    version: int = 0
    """Rows whose `_base` is below this have been compared."""
    fields: dict[str, list[str]] = field(default_factory=dict)
    """For each column, the fields that it has equalled in all those rows."""
    agreements: list[str] = field(default_factory=list)


@dataclass(slots=True)
class Edits:
    """What one comparison of the stored columns with their sources has found."""

    note: _Note
    copied: dict[str, tuple[str, Ints]] = field(default_factory=dict)
    """For each column that is behind, its field and the ordinals at which the two differ."""
    computed: Ints = field(default_factory=lambda: np.empty(0, np.int64))
    """Ordinals to encode again, since a column that had looked like a copy is computed from an edited field."""


class CopiedColumns:
    def __init__(self, work: WorkList, sources: Sources, caller: Caller, *, doubting: bool) -> None:
        """If `doubting`, the encoder is asked before any column follows its source."""
        self._work = work
        self._sources = sources
        self._caller = caller
        self._doubting = doubting
        self._header = work.header
        self._last: tuple[int, Edits] | None = None
        """The version that was last compared whole, and the result."""

    def agree(self, head: Version) -> bool:
        """Whether the note says that this version's snapshot has nothing to follow."""
        return head.complete and self._agreement(head) in _read_note(self._header).agreements

    def edits(self, held: Holdings, current: Flags, new: Flags) -> Edits:
        """Compare the rows at the `current` ordinals. Those that are `new` were made from the sources as they are."""
        if self._last and self._last[0] == held.head.version:
            return self._last[1]
        note = _read_note(self._header)
        schema = self._header.schema
        ordinals = np.flatnonzero(current & (held.rows >= 0))
        ordinals = ordinals[np.argsort(held.addresses[held.rows[ordinals]])]
        addresses = held.addresses[held.rows[ordinals]]
        found = Edits(note)
        for column in (name for name in schema.columns if name not in schema.key and len(ordinals)):
            known = note.fields.get(column)
            names = (
                self._sources.fields_for(column, held.source, ordinals, addresses) if known is None else known
            )
            differing = {
                name: self._differing(column, name, ordinals, held.source, addresses) for name in names
            }
            differing = {name: some for name, some in differing.items() if not new[some].any()}
            behind = np.unique(np.concatenate([ordinals[:0], *differing.values()]))
            vouched = known is not None and len(differing) == 1 and (held.bases[behind] < note.version).all()
            if len(behind) and (self._doubting or not vouched):
                differing = {name: differing[name] for name in self._confirmed(column, list(differing), behind)}
                if vouched and not differing:
                    found.computed = np.union1d(found.computed, behind)
            if differing and all(map(len, differing.values())):
                found.copied[column] = next(iter(differing.items()))
            if names or known is not None:
                note.fields[column] = list(differing)
        self._last = (held.head.version, found) if held.settled and current.all() else None
        return found

    def follow(self, look: Callable[[], tuple[Holdings, Flags, Flags]]) -> bool:
        """Bring the copied columns up to date, and tell whether the cache has changed and needs a merge.

        `look` gives the arguments of `edits`. Of the processes that call together, one reads the columns.
        """
        head = read_head(self._header)
        done = False

        def task() -> None:
            nonlocal done
            self._apply(*look())
            done = True

        while not done and not self.agree(head) and read_head(self._header).version == head.version:
            if is_writable(self._header):
                once(self._header, self._agreement(head), task)
            else:
                task()
        return read_head(self._header).version != head.version

    def _apply(self, held: Holdings, current: Flags, new: Flags) -> None:
        edits = self.edits(held, current, new)
        note = edits.note
        if edits.copied or len(edits.computed):
            revise(held, self._revision(held, edits))
            for column, (_, ordinals) in edits.copied.items():
                say(f"{self._header.url}: copied the new {column!r} of {count(len(ordinals), 'row')}")
        elif current.all() and held.head.complete:
            note.agreements = [*note.agreements, self._agreement(held.head)][-MOST_AGREEMENTS:]
        note.version = held.head.version
        with contextlib.suppress(StorageError):
            self._header.store.put(NOTE, json.dumps(asdict(note)).encode())

    def _revision(self, held: Holdings, edits: Edits) -> Revision:
        """A group is replaced as a whole, so the rest of an edited row's group is copied too."""
        key = self._header.schema.key
        ended = held.rows_in_groups_of(held.rows[edits.computed])
        edited = np.unique(np.concatenate([held.rows[:0], *(some for _, some in edits.copied.values())]))
        edited = edited[~np.isin(held.rows[edited], ended)]
        mates = np.setdiff1d(held.rows_in_groups_of(held.rows[edited]), held.rows[edited])

        def columns(numbers: Ints) -> dict[str, Any]:
            return {
                name: self._sources.values(field, edited[numbers]) for name, (field, _) in edits.copied.items()
            }

        def copies(rows: Ints, changed: Callable[[Ints], Mapping[str, Any]] | None = None) -> Copies:
            return Copies(rows, held.index.select(key).take(rows), held.row_stamps.take(rows), changed)

        rows = np.concatenate([ended, held.rows[edited]])
        entries = entries_of(held.index.select(key).take(rows), taken(held.of_rows("_stamp"), rows), True)
        return Revision(entries, [copies(held.rows[edited], columns), copies(mates)])

    def _differing(
        self, column: str, name: str, ordinals: Ints, source: SnapshotReader, addresses: Ints
    ) -> Ints:
        step = PIECE_ROWS
        if column in self._header.schema.tensors:
            step = min(step, max(1, PIECE_BYTES // source.files.row_bytes))
        pieces = [slice(start, start + step) for start in range(0, len(ordinals), step)]
        flags = [self._sources.differ(column, name, ordinals[some], source, addresses[some]) for some in pieces]
        return ordinals[np.concatenate(flags)]

    def _confirmed(self, column: str, names: list[str], ordinals: Ints) -> list[str]:
        """The fields that the encoder returns as `column`, or leaves to be copied, for a few of these ordinals."""

        def fields(result: Any, some: Ints) -> set[str]:
            returned = returned_columns(self._header.schema, result, len(some))
            if column not in returned:
                return {column}
            return {name for name in names if self._sources.are(column, name, some, returned[column])}

        answers = list(self._asked(ordinals[:ASKED_ROWS], fields))
        return [name for name in names if answers and all(name in answer for answer in answers)]

    def _asked(self, ordinals: Ints, convert: Callable[[Any, Ints], set[str]]) -> Iterator[set[str]]:
        work = self._work
        groups = ordinals
        if work.keep_together:
            codes = work.codes(work.keep_together)
            ordinals = np.flatnonzero(codes == codes[ordinals[0]])
            groups = codes[ordinals]
        for start, stop in self._caller.sizes.spans(ordinals, groups):
            batch = self._caller.batch(ordinals[start:stop], groups[start:stop])
            yield from (r.value for r in self._caller.results(batch, convert, ASKING) if isinstance(r, Encoded))

    def _agreement(self, head: Version) -> str:
        return hashed(head.snapshot and head.snapshot.content, self._sources.fingerprint)


class WorkListColumns:
    """`Sources` for a build: a stored column can be a copy of the work list's column of the same name."""

    def __init__(self, work: WorkList) -> None:
        schema = work.header.schema
        self._work = work
        self.names = [
            name for name in schema.columns if name in work.table.column_names and name not in schema.key
        ]
        digest = xxhash.xxh3_128()
        table = work.table.select([*schema.key, *self.names])
        for _, ordinals in work.pieces() if self.names else ():
            with pa.ipc.new_stream(sink := pa.BufferOutputStream(), table.schema) as stream:
                stream.write_table(table.take(ordinals))
            digest.update(sink.getvalue())
        self.fingerprint = digest.hexdigest()

    def fields_for(self, column: str, source: SnapshotReader, ordinals: Ints, addresses: Ints) -> list[str]:
        return [column] if column in self.names else []

    def differ(self, column: str, name: str, ordinals: Ints, source: SnapshotReader, addresses: Ints) -> Flags:
        if name not in self.names:
            return np.zeros(len(ordinals), bool)
        if column in source.header.schema.tensors:
            return self._unequal(column, ordinals, source.column(column).values(addresses))
        return self._unequal(column, ordinals, one_array(source.scalars([column]).take(addresses)[column]))

    def are(self, column: str, name: str, ordinals: Ints, values: Any) -> bool:
        return not self._unequal(column, ordinals, self._as_stored(column, values)).any()

    def values(self, name: str, ordinals: Ints) -> Any:
        return self._work.table[name].take(ordinals)

    def _as_stored(self, column: str, values: Any) -> pa.Array | Values:
        header = self._work.header
        if tensor := header.schema.tensors.get(column):
            return tensor_column(tensor, values, str)[0]
        return scalar_column(header, column, values)

    def _unequal(self, column: str, ordinals: Ints, stored: Any) -> Flags:
        try:
            given = self._as_stored(column, self.values(column, ordinals))
        except SchemaError:
            return np.ones(len(ordinals), bool)
        if isinstance(given, Values):
            pairs = zip(given.views(), stored.views(), strict=True)
            unequal: Flags = np.array([new != old for new, old in pairs], bool) | (given.valid != stored.valid)
            return unequal
        return ~np.asarray(pc.equal(records(given), records(stored.cast(given.type))))


def _read_note(header: CacheHeader) -> _Note:
    try:
        stored = json.loads(header.store.read(NOTE))
        fields = {str(column): list(map(str, names)) for column, names in stored["fields"].items()}
        return _Note(int(stored["version"]), fields, list(stored["agreements"]))
    except (AttributeError, FileNotFoundError, KeyError, TypeError, ValueError):
        return _Note()
