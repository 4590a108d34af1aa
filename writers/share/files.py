"""The data files of a copy. Each is checked against its source and read back, and is then noted as done."""

from __future__ import annotations

import json
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from dataclasses import asdict, dataclass, replace

import numpy as np
import pyarrow as pa
import xxhash

from featcache.format.errors import SchemaError, StorageError, some_rows
from featcache.format.manifests.file_list import FileList, file_from_json
from featcache.format.manifests.header import STAGED_HEADER, CacheHeader
from featcache.format.manifests.lists import ListFile, checksum_of
from featcache.format.memory.arrays import first_not_finite
from featcache.format.memory.int8 import encoded, numbers_of
from featcache.format.memory.rows import Ints, Rows, Values, bounds_of, shapes_of
from featcache.format.parquet.damage import as_corrupt_error
from featcache.format.parquet.data_file import DataFile
from featcache.format.parquet.file_reader import REPAIR
from featcache.format.schema import ORIGIN
from featcache.format.storage.store import Store
from featcache.readers.snapshot.reader import SnapshotReader
from featcache.writers.intake.stamps import without_text
from featcache.writers.progress import Progress
from featcache.writers.upkeep.rewrite import copy_rows

NOTES = STAGED_HEADER.rpartition("/")[0]
FILES_AT_ONCE = 4
PIECE_BYTES = 16 << 20
MOST_IN_A_FOLDER = 10_000
"""The Hugging Face Hub refuses a folder with more entries."""
FILES_IN_A_PART = 1_000
Advance = Callable[[int], None]


@dataclass(frozen=True, slots=True)
class _FileCopy:
    """One file of the source to copy, or only its rows at `addresses`.

    The file `note` in the copy records that the job is done.
    """

    file: DataFile
    note: str
    first_address: int
    addresses: Ints | None
    path: str
    """Where the file goes, if it is copied whole."""

    @property
    def size(self) -> int:
        """About how many bytes are read."""
        rows = self.file.rows if self.addresses is None else len(self.addresses)
        return self.file.size * rows // self.file.rows


def copy_files(source: CacheHeader, files: FileList, addresses: Ints | None, dest: CacheHeader) -> FileList:
    """Copy the rows at these ascending addresses, or all, in their order. What an earlier run finished is kept."""
    jobs = list(_jobs(files, addresses))
    same_columns = source.schema == dest.schema
    done = _finished(dest.store)
    due = [job for job in jobs if job.note not in done]
    _check_room(dest.store, sum(job.size for job in due) if same_columns else 0)
    total = sum(job.size for job in jobs)
    stopped = threading.Event()
    turn = threading.Lock()
    progress = Progress(
        f"Copying to {dest.url}", total, done=total - sum(job.size for job in due), unit="bytes"
    )

    def advance(size: int) -> None:
        if stopped.is_set():
            raise CancelledError
        with turn:
            progress.advance(size)

    def run(job: _FileCopy) -> None:
        if same_columns and job.addresses is None:
            written = [_copy_whole(source.store, job.file, job.path, dest.store, advance)]
        else:
            written = _copy_part(source, job, dest, advance)
        for file in written:
            check_written(dest.store, file)
        dest.store.put(job.note, json.dumps([asdict(file) for file in written]).encode())
        done[job.note] = written

    threads = ThreadPoolExecutor(FILES_AT_ONCE, "featcache-copy")
    with progress:
        try:
            for future in as_completed([threads.submit(run, job) for job in due]):
                future.result()
        finally:
            stopped.set()
            threads.shutdown(cancel_futures=True)
    return FileList.of(file for job in jobs for file in done[job.note])


def check_written(store: Store, file: DataFile | ListFile) -> None:
    try:
        if checksum_of(store, file.path, file.size) == file.checksum:
            return
    except (EOFError, FileNotFoundError):
        pass
    raise StorageError(
        f"{store.url}/{file.path} does not read back as it was written. Check the storage, then copy again."
    )


def notes_in(store: Store) -> list[str]:
    return [f"{NOTES}/{name}" for name in store.names(NOTES) if name[0].isdigit()]


def _jobs(files: FileList, addresses: Ints | None) -> Iterator[_FileCopy]:
    cuts = files.starts if addresses is None else np.searchsorted(addresses, files.starts)
    for number, file in enumerate(files):
        start, stop = cuts[number : number + 2]
        if start < stop:
            some = None if addresses is None or stop - start == file.rows else addresses[start:stop]
            path = file.path
            if len(files) > MOST_IN_A_FOLDER:
                # Folders under data/ mean nothing to a reader, so many files can be spread over several.
                path = path.replace("data/", f"data/{number // FILES_IN_A_PART}/", 1)
            yield _FileCopy(file, f"{NOTES}/{number}.json", int(files.starts[number]), some, path)


def _finished(store: Store) -> dict[str, list[DataFile]]:
    """For each note of an earlier run, the files that it names, if they are all still there."""
    sizes = {entry.path: entry.size for entry in store.entries("data")}
    notes = notes_in(store)

    def read(note: str) -> list[DataFile]:
        try:
            return [file_from_json(file) for file in json.loads(store.read(note))]
        except (FileNotFoundError, LookupError, TypeError, ValueError):
            return []  # A power cut can leave a note empty.

    found = zip(notes, store.each(read, notes), strict=True)
    return {note: files for note, files in found if files and all(sizes.get(f.path) == f.size for f in files)}


def _check_room(store: Store, needed: int) -> None:
    if (free := store.free_bytes()) is not None and free < needed:
        raise StorageError(
            f"The copy needs {needed:,} more bytes, and the disk of {store.url} has {free:,} free. "
            "Free some space, then copy again."
        )


def _copy_whole(source: Store, file: DataFile, path: str, dest: Store, advance: Advance) -> DataFile:
    upload = dest.upload(path)
    digest = xxhash.xxh3_128()
    buffer = memoryview(bytearray(min(file.size, PIECE_BYTES)))
    try:
        for offset in range(0, file.size, PIECE_BYTES):
            with as_corrupt_error(source, file.path, REPAIR):
                source.read_into(file.path, [(offset, [piece := buffer[: file.size - offset]])])
            digest.update(piece)
            upload.write([piece])
            advance(len(piece))
        with as_corrupt_error(source, file.path, REPAIR):
            if digest.hexdigest() != file.checksum:
                raise ValueError("its checksum is not the one recorded")
        upload.finish()
    except BaseException:
        upload.abort()
        raise
    return replace(file, path=path)


def _copy_part(source: CacheHeader, job: _FileCopy, dest: CacheHeader, advance: Advance) -> list[DataFile]:
    """Copy some rows or columns of a file. Only a tensor that becomes int8 is rounded; the rest pass as stored.

    Columns that are left out are read too: only a whole row can be checked, and a new digest would hide damage.
    """
    file = job.file
    addresses = np.arange(file.rows) if job.addresses is None else job.addresses - job.first_address
    names = [*dest.schema.plain.names, *(field.name for field in ORIGIN)]

    def narrowed(rows: Rows, _: int) -> Rows:
        tensors = {name: _values(source, rows, name, dest) for name in dest.schema.tensors}
        return Rows(hiding_stamps(rows.scalars.select(names)), tensors)

    return copy_rows(
        SnapshotReader(source, FileList.of([file])),
        [addresses],
        dest,
        partition={name: file.partition.get(name) for name in dest.schema.partition_by},
        change=None if dest.schema == source.schema else narrowed,
        advance=lambda rows: advance(file.size * rows // file.rows),
    )


def hiding_stamps(table: pa.Table) -> pa.Table:
    """Hash any stamp of release 0.2, which may be the very text of a column that the copy leaves out."""
    at = table.column_names.index("_stamp")
    return table.set_column(at, table.field(at), without_text(table["_stamp"]))


def _values(source: CacheHeader, rows: Rows, name: str, dest: CacheHeader) -> Values:
    """One tensor column of `rows`, in the encoding that it has in `dest`."""
    was = source.schema.tensors[name]
    values = rows.tensors[name]
    if was.encoding == "int8" or dest.schema.tensors[name].encoding != "int8":
        return values
    shapes = shapes_of(was, rows.scalars)
    flat = numbers_of(was, values, shapes)
    if (at := first_not_finite(flat)) is not None:
        sizes = np.where(values.valid, shapes.prod(axis=1), 0)
        row = int(np.searchsorted(bounds_of(sizes), at, "right")) - 1
        raise SchemaError(
            f"Column {name!r} of key {some_rows(rows.scalars.select(source.schema.key).slice(row, 1))} in "
            f"{source.url} holds {flat[at]}, which int8 cannot store. Delete the unfinished {dest.url}. "
            "Then leave that column as it is, or delete that key."
        )
    return encoded(flat, shapes, values.valid)
