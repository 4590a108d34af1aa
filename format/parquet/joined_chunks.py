"""Chunks of many data files, found and decoded with one call each. It needs the compiled kernel.

Errors here name no file. After an error, the caller reads the same files with `FileReader`, which names the file.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from featcache.format.memory import kernel
from featcache.format.memory.rows import Array, Buffer, Ints, bounds_of
from featcache.format.parquet import thrift
from featcache.format.parquet.footer import MAGIC, leaves_of, trailer
from featcache.format.parquet.scalar_chunks import empty_footer
from featcache.format.parquet.thrift import I32, I64, LIST, STRUCT

CHUNK = np.dtype(
    [(name, np.int64) for name in ("start", "size", "decoded_size", "num_values", "codec", "direct", "rows")]
)
"""`Chunk` of kernel/kernel.h."""
BLANK = (1 << 62) - 1
"""A placeholder in an encoded struct. Thrift spells it in nine bytes, in which any smaller number fits too."""


class Projection:
    """Some columns of files that have the schema `stored`, spelled as featcache spells it."""

    def __init__(self, stored: pa.Schema, names: Sequence[str]) -> None:
        elements = empty_footer(stored)[2]
        self._schema = thrift.encode({2: elements})[1:-1]
        leaves = leaves_of(elements[1][1])
        self._stored = stored
        self._wanted = np.zeros(sum(map(len, leaves.values())), bool)
        self._wanted[[leaf for name in names for leaf in leaves[name]]] = True
        self._places = {name: np.cumsum(self._wanted)[leaves[name]] - 1 for name in names}
        self.leaves = len(self._wanted)
        """The number of leaf columns in the whole schema."""

    def chunks(self, footers: Buffer, sizes: Ints, starts: Ints, groups: Ints) -> Array:
        """A row of `CHUNK` for each row group. Footer i has `sizes[i]` bytes, and lies at `starts[i]` of its file."""
        out = np.empty((groups.sum(), self._wanted.sum()), CHUNK)
        files = np.stack([sizes, starts, groups], axis=1).astype(np.int64)
        kernel.compiled.read_footers(out.view(np.int64), footers, files, self._schema, self._wanted)
        return out

    def of(self, chunks: Array, names: Sequence[str]) -> Array:
        """The entries of `chunks` for the columns `names`, in that order."""
        return chunks[:, np.concatenate([self._places[name] for name in names])]

    def most_bytes(self, names: Sequence[str], chunks: Array, cap: int) -> Ints:
        """For each row group, what these columns' `chunks` can decode to, with none counted above `cap`."""
        texts = [self._stored.field(name).type == pa.string() for name in names for _ in self._places[name]]
        # Text has a dictionary, whose one long value may be that of every row.
        copies = np.where(texts, np.minimum(chunks["rows"], cap), 1)
        return np.asarray(np.minimum(np.minimum(chunks["decoded_size"], cap) * copies, cap).sum(axis=1))

    def decode(self, names: Sequence[str], chunks: Array, data: Buffer) -> pa.Table:
        """The rows of these columns' `chunks`, which lie end to end in `data`. They become one file in memory."""
        footer = empty_footer(pa.schema([self._stored.field(name) for name in names]))
        blank = (I64, BLANK)
        entries = []
        for entry in footer[4][1][1][0][1][1][1]:
            kept = {field: entry[3][1][field] for field in (1, 2, 3)}
            numbers = {4: (I32, BLANK), 5: blank, 6: blank, 7: blank, 9: blank}
            entries.append({2: (I64, 0), 3: (STRUCT, kept | numbers)})
        # pyarrow stops when it has as many rows as the chunks claim. A last, empty group claims one more, so that
        # a page with too many rows shows in the total. It would otherwise move all the rows after it.
        rows = chunks["rows"][:, 0].sum()
        chunks = np.concatenate([chunks, chunks[-1:]])
        chunks["size"][-1] = 0
        chunks["num_values"][-1] = 1
        chunks["rows"][-1] = 1
        starts = len(MAGIC) + bounds_of(chunks["size"].ravel())[:-1].reshape(chunks.shape)
        fields = np.dstack(
            [*(chunks[name] for name in ("codec", "num_values", "decoded_size", "size")), starts]
        )
        values = np.hstack([fields.reshape(len(chunks), -1), chunks["rows"][:, :1]])
        groups = _filled({1: (LIST, (STRUCT, entries)), 2: (I64, 0), 3: blank}, values)
        end = trailer(thrift.encode(footer | {3: (I64, int(rows) + 1), 4: (LIST, (STRUCT, groups))}))
        source = pa.BufferReader(b"".join([MAGIC, data.data, end]))
        table = pq.ParquetFile(source, pre_buffer=False, page_checksum_verification=True).read(
            use_threads=False
        )
        table.validate(full=True)
        if len(table) != rows:
            raise ValueError("a row group has too few or too many rows")
        return table


def _filled(struct: thrift.Struct, values: Ints) -> list[bytes]:
    """`struct` encoded once for each row of `values`, which take the places of its `BLANK`s."""
    encoded = thrift.encode(struct)
    between = np.array([len(piece) + 9 for piece in encoded.split(thrift.varint(BLANK << 1))[:-1]])
    if len(between) != values.shape[1]:
        raise ValueError("a column's name looks like a number")
    out = np.tile(np.frombuffer(encoded, np.uint8), (len(values), 1))
    digits = (values[:, :, None] << 1 >> np.arange(0, 63, 7)).astype(np.uint8) | 0x80
    digits[:, :, -1] &= 0x7F
    out[:, np.cumsum(between)[:, None] + np.arange(-9, 0)] = digits
    return list(out.view(f"V{len(encoded)}").ravel().tolist())
