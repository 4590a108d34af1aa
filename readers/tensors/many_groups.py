"""Scalars and layouts of many row groups at once, at some microseconds for each local file.

Only sound files that featcache wrote are read here. Others are left to `FileReader`, which names what is wrong.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from featcache.format.errors import CacheError
from featcache.format.memory import kernel
from featcache.format.memory.rows import Array, Buffer, Ints, bounds_of, counting, pieces_of
from featcache.format.parquet.blocks import RECORD, covered_by
from featcache.format.parquet.footer import MAGIC, MOST_FOOTER_BYTES
from featcache.format.parquet.joined_chunks import Projection
from featcache.format.parquet.layout import check_chunks, layout_columns, layout_of
from featcache.format.storage.local import LocalStore
from featcache.readers.tensors.copier import kept_open
from featcache.readers.tensors.open_files import UNKNOWN, OpenFiles
from featcache.readers.tensors.ranges import InFiles

FEWEST_GROUPS = 4
MOST_FILES = 1024
MOST_CHUNKS = 65_536
"""The most column chunks in the footers that are read at once."""
MOST_BYTES, LEAST_ROW_BYTES = 32 << 20, 256
"""Limits on the scalars that are decoded at once. Stored sizes alone would hide long runs of equal values."""
TROUBLE = (CacheError, OSError, ValueError, pa.ArrowException)


def scalars(open_files: OpenFiles, fields: pa.Schema, groups: Ints) -> Iterator[pa.Table]:
    """These columns of ascending `groups`, in pieces."""
    pieces = _pieces(open_files, groups, fields.names)
    tables = (table.cast(fields) for _, _, table in pieces)
    return _completed(open_files, groups, tables, functools.partial(open_files.scalars, fields.names))


def layouts(open_files: OpenFiles, name: str, ends: Ints, groups: Ints) -> Iterator[pa.Table]:
    """A tensor's layout in ascending `groups`, in pieces. It sets those `ends` of chunks that it learns on the way."""
    tensor = open_files.header.schema.tensors[name]

    def together() -> Iterator[pa.Table]:
        for some, chunks, table in _pieces(open_files, groups, layout_columns(name, tensor), name):
            layout = layout_of(name, tensor, table, bounds_of(chunks["rows"]))
            ends[some] = _checked_ends(open_files, name, chunks, layout)
            yield layout

    return _completed(open_files, groups, together(), functools.partial(open_files.layout, name))


def learn_ends(open_files: OpenFiles, name: str, ends: Ints, files: Ints) -> None:
    """Set the `ends` of a regular tensor's chunks in these ascending files, as far as it can."""
    if len(files) >= FEWEST_GROUPS:
        with contextlib.suppress(*TROUBLE):
            for some, chunks, _ in _pieces(open_files, _groups_in(open_files, files), [], name):
                ends[some] = _checked_ends(open_files, name, chunks, None)


def learn_covered(open_files: OpenFiles, files: Ints) -> None:
    """Find out which of these files have block checksums, unless that is known."""
    if (open_files.covered[files] != UNKNOWN).all():
        return
    files = np.unique(files[open_files.covered[files] == UNKNOWN])
    if len(files) >= FEWEST_GROUPS and kernel.compiled and isinstance(open_files.header.store, LocalStore):
        with contextlib.suppress(*TROUBLE):
            for first in range(0, len(files), MOST_FILES):
                _footers(open_files, files[first : first + MOST_FILES])

    def covered(file: int) -> int:
        blocks = open_files.reader(file).blocks
        return blocks.covered if blocks else 0

    files = files[open_files.covered[files] == UNKNOWN]
    open_files.set_covered(files, np.fromiter(open_files.header.store.each(covered, files.tolist()), np.int64))


def _completed(
    open_files: OpenFiles, groups: Ints, tables: Iterator[pa.Table], alone: Callable[[int], pa.Table]
) -> Iterator[pa.Table]:
    """Give `tables`, and then read one by one the row groups that `tables` did not reach."""
    done = 0
    with contextlib.suppress(*TROUBLE):
        for table in tables:
            done += len(table)
            yield table
    starts = bounds_of(open_files.bounds[groups + 1] - open_files.bounds[groups])[:-1]
    yield from open_files.header.store.each(alone, groups[starts >= done].tolist())


def _checked_ends(open_files: OpenFiles, name: str, chunks: Array, layout: pa.Table | None) -> Ints:
    if not chunks["direct"].all():
        raise ValueError("a chunk is not direct")
    tensor = open_files.header.schema.tensors[name]
    bounds = bounds_of(chunks["rows"])
    check_chunks(name, tensor, layout, bounds, chunks["num_values"], chunks["size"])
    return np.asarray(chunks["start"] + chunks["size"])


def _pieces(
    open_files: OpenFiles, groups: Ints, names: Sequence[str], tensor: str | None = None
) -> Iterator[tuple[Ints, Array, pa.Table]]:
    """Some of the groups at a time, with the chunks of `tensor` and the scalars `names`. It may give nothing."""
    header = open_files.header
    if len(groups) < FEWEST_GROUPS or kernel.compiled is None or not isinstance(header.store, LocalStore):
        return
    projection = Projection(header.schema.stored, [*names, tensor] if tensor else names)
    files, firsts = np.unique(open_files.file_of[groups], return_index=True)
    counts = open_files.first_group[files + 1] - open_files.first_group[files]
    for first, last in pieces_of(counts * projection.leaves, MOST_CHUNKS, len(files)):
        own = groups[firsts[first] : firsts[last] if last < len(files) else None]
        with kept_open(open_files.local_files(files[first:last].tolist())):
            chunks = _chunks(open_files, projection, files[first:last], own)
            yield from _decoded(open_files, projection, own, chunks, names, tensor)


def _chunks(open_files: OpenFiles, projection: Projection, files: Ints, groups: Ints) -> Array:
    """The chunks and scalars of some `groups` of these files."""
    listed = _groups_in(open_files, files)
    counts = open_files.first_group[files + 1] - open_files.first_group[files]
    chunks = projection.chunks(*_footers(open_files, files), counts)
    if (chunks["rows"][:, 0] != open_files.bounds[listed + 1] - open_files.bounds[listed]).any():
        raise ValueError("the row groups are not the ones recorded")
    return chunks[np.searchsorted(listed, groups)]


def _decoded(
    open_files: OpenFiles,
    projection: Projection,
    groups: Ints,
    chunks: Array,
    names: Sequence[str],
    tensor: str | None,
) -> Iterator[tuple[Ints, Array, pa.Table]]:
    values = projection.of(chunks, [tensor])[:, 0] if tensor else chunks[:, 0]
    if not names:
        yield groups, values, None
        return
    chunks = projection.of(chunks, names)
    weights = projection.most_bytes(names, chunks, MOST_BYTES) + LEAST_ROW_BYTES * values["rows"]
    for start, stop in pieces_of(weights, MOST_BYTES, len(groups)):
        some = groups[start:stop]
        piece = chunks[start:stop]
        owners = np.repeat(open_files.file_of[some], piece.shape[1])
        data = _read(open_files, owners, piece["start"].ravel(), piece["size"].ravel())
        yield some, values[start:stop], projection.decode(names, piece, data)


def _groups_in(open_files: OpenFiles, files: Ints) -> Ints:
    firsts = open_files.first_group[files]
    counts = open_files.first_group[files + 1] - firsts
    return np.repeat(firsts, counts) + counting(counts)


def _footers(open_files: OpenFiles, files: Ints) -> tuple[Buffer, Ints, Ints]:
    """The files' footers end to end, each with its recorded checksum; their sizes; and where they lie.

    On the way it learns which of the files have block checksums.
    """
    ends = open_files.sizes[files] - 8
    trailers = _read(open_files, files, ends, np.full(len(files), 8)).view([("size", "<u4"), ("magic", "S4")])
    sizes = trailers["size"].astype(np.int64)
    if (trailers["magic"] != MAGIC).any() or sizes.sum() > MOST_FOOTER_BYTES:
        raise ValueError("a file does not end as a Parquet file does")
    footers = _read(open_files, files, ends - sizes, sizes)
    found = kernel.hashes([footers], np.zeros_like(sizes), bounds_of(sizes)[:-1], sizes)
    recorded = open_files.footer_checksums(files)
    if np.frombuffer(found.tobytes().hex().encode(), "S32").astype(str).tolist() != recorded:
        raise ValueError("a footer's checksum is not the one recorded")
    if (new := open_files.covered[files] == UNKNOWN).any():
        starts = (ends - sizes)[new]
        records = _read(open_files, files[new], starts - RECORD.itemsize, np.full(len(starts), RECORD.itemsize))
        open_files.set_covered(files[new], covered_by(records, starts))
    return footers, sizes, ends - sizes


def _read(open_files: OpenFiles, files: Ints, offsets: Ints, sizes: Ints) -> Buffer:
    """Read ranges of these files, many at once, since a disk or a server may have to be waited for."""
    return InFiles(open_files, files, offsets, sizes).local(cold=1).read()
