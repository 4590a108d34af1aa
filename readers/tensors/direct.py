"""Values of a tensor column with a microsecond of work for each, once it is known where all of them lie.

`Column.locate` takes some hundred microseconds for any number of values, and serves every kind of column and fetch.
What is here serves the usual kinds on a file system, and raises `NotDirect` for everything else, errors included.
"""

from __future__ import annotations

import math
from bisect import bisect
from collections.abc import Callable
from typing import Any

import numpy as np

from featcache.format.memory import kernel
from featcache.format.memory.numpy_kernel import DECODED_DTYPES, MOST_ROWS
from featcache.format.memory.rows import Array, Ints
from featcache.format.storage.local import LocalStore
from featcache.format.tensor import DTYPES, fixed_bytes, prefix_bytes
from featcache.readers.tensors import many_groups
from featcache.readers.tensors.column import INDIRECT, UNKNOWN, Column, lines_of
from featcache.readers.tensors.copier import RangeCopier, Ranges

END_OF_ROW = -1
FEW_BYTES = 256 << 10
"""Up to here, reading values at once takes less time than starting a job of the kernel."""


class NotDirect(Exception):
    """These values must be read in the general way, which also raises any error that is due."""


class DirectColumn:
    """The values of a `Column` in the row groups for which it has been prepared.

    With `check_rows` they are checked: by the kernel, or by that function in files that have no block checksums.
    """

    def __init__(self, column: Column, check_rows: Callable[[Ints], None] | None) -> None:
        open_files = column.open_files
        tensor = column.tensor
        self._lines = lines_of(tensor, cut=False) if tensor.encoding == "int8" else None
        copied = tensor.encoding in ("list", "bytes") or self._lines
        if not (copied and isinstance(open_files.header.store, LocalStore)) or INDIRECT in column.ends:
            raise NotDirect
        self._open_files = open_files
        self._read_rows = kernel.active().read_rows
        self._shape: tuple[Any, ...] = tensor.shape
        self._dtype = DTYPES[tensor.dtype]
        self._size = fixed_bytes(tensor)
        self._cuts = bool(tensor.shape) and (not self._lines or len(tensor.shape) > 1)
        """Whether a step of the first axis is a range of bytes."""
        self._cold = int(not open_files.fits_memory)
        self._checked = check_rows is not None
        decoding = (self._lines.width, DECODED_DTYPES.index(tensor.dtype)) if self._lines else (0, 0)
        self._route = (self._cold, self._checked, *decoding)
        """The last arguments of the kernel's `read_rows`."""

        known = np.flatnonzero(column.ends != UNKNOWN)
        files, numbers = np.unique(open_files.file_of[known], return_inverse=True)
        if check_rows:
            many_groups.learn_covered(open_files, files)
        self._check_rows = check_rows if (open_files.covered[files] == 0).any() else None
        self._files = open_files.local_files(files.tolist())
        self._numbers = np.zeros(len(column.ends), np.int64)
        """For each row group, the place of its file in `_files`."""
        self._numbers[known] = numbers

        # A value lies at its group's base, plus its offset or else its address times the pitch.
        self._bases = column.ends.copy()
        self._shifts = np.zeros_like(self._bases)
        self._pitch = 0
        self._layout: dict[str, Ints] = {}
        if column.layout is None:
            self._pitch = self._size + prefix_bytes(tensor)
            self._bases += prefix_bytes(tensor) - open_files.bounds[1:] * self._pitch
        else:
            table, self._shifts = column.layout.held()
            self._layout = {name: table.ints(name) for name in table.schema.names}
        self._few = 0
        if self._pitch and tensor.shape and kernel.compiled and open_files.mappable and not self._cold:
            self._few = min(MOST_ROWS, FEW_BYTES // self._size)

        # The same as Python's own objects, which are several times quicker to index with one number.
        self._bounds = open_files.bounds[1:].tolist()
        files_by_group = [self._files[number] for number in self._numbers.tolist()] if len(files) else []
        self._groups = list(zip(files_by_group, self._bases.tolist(), self._shifts.tolist(), strict=False))
        self._cells = {name: values.data for name, values in self._layout.items()}

    def value(self, address: int, start: int | None = None, stop: int = END_OF_ROW) -> Array | None:
        """One value, or its steps from `start` to `stop`."""
        file, offset, shift = self._groups[bisect(self._bounds, address)]
        shape: Any = self._shape
        if self._pitch:
            offset += address * self._pitch
            size = self._size
        else:
            cells = self._cells
            row = address - shift
            if (size := cells["_size"][row]) < 0:
                return None
            offset += cells["_offset"][row]
            shape = [cells[axis][row] if axis in cells else axis for axis in shape]
        if start is not None:
            stop = shape[0] if stop == END_OF_ROW else stop
            if not (self._cuts and 0 <= start <= stop <= shape[0]):
                raise NotDirect
            step = size // max(1, shape[0])
            offset += start * step
            size = (stop - start) * step
            shape = [stop - start, *shape[1:]]
        if self._check_rows and not self._open_files.sound_rows[address]:
            self._check_rows(np.array([address]))
        out = np.empty(shape, self._dtype)
        cold, checked, width, dtype = self._route
        if self._read_rows(out, [file.handle], [offset], size, cold, checked, width, dtype):
            raise NotDirect
        return out

    def padded(self, addresses: Ints, edges: list[Ints], fill: bytes) -> tuple[Array, Ints | None]:
        """Values, or their steps between two `edges`, padded with `fill`; and their lengths if those can differ.

        None of them may be null, and only their first axis may be named.
        """
        if len(addresses) <= self._few and not edges:
            return self._few_values(addresses), None
        groups = kernel.intervals_of(self._open_files.bounds, addresses)
        offsets = self._bases[groups]
        lengths = None
        if self._pitch:
            offsets += addresses * self._pitch
            sizes = np.full(len(addresses), self._size)
        else:
            rows = addresses - self._shifts[groups]
            offsets += self._layout["_offset"][rows]
            sizes = self._layout["_size"][rows]
            if any(axis in self._layout for axis in self._shape[1:]) or sizes.min() < 0:
                raise NotDirect
            if self._shape and self._shape[0] in self._layout:
                lengths = self._layout[self._shape[0]][rows]
        if edges:
            stored = self._shape[0] if lengths is None else lengths
            starts, stops = edges[0], np.where(edges[1] == END_OF_ROW, stored, edges[1])
            if not self._cuts or ((starts < 0) | (starts > stops) | (stops > stored)).any():
                raise NotDirect
            lengths = stops - starts
            offsets += starts * (step := sizes // np.maximum(stored, 1))
            sizes = lengths * step
        if self._check_rows:
            self._check_rows(addresses)
        shape = self._shape if lengths is None else (int(lengths.max()), *self._shape[1:])
        slot = math.prod(shape) * self._dtype.itemsize
        data = self._copier(groups, offsets, sizes, fill).copy(0, len(sizes), slot * len(sizes), slot, None)
        return np.ndarray((len(sizes), *shape), self._dtype, data), lengths

    def _few_values(self, addresses: Ints) -> Array:
        """For so few, Python's arithmetic is quicker than NumPy's."""
        if self._check_rows:
            self._check_rows(addresses)
        files = []
        offsets = []
        for address in addresses.tolist():
            file, base, _ = self._groups[bisect(self._bounds, address)]
            files.append(file.handle)
            offsets.append(base + address * self._pitch)
        values = np.empty((len(files), *self._shape), self._dtype)
        if self._read_rows(values, files, offsets, self._size, *self._route):
            raise NotDirect
        return values

    def _copier(self, groups: Ints, offsets: Ints, sizes: Ints, fill: bytes) -> RangeCopier:
        files = self._files
        which = self._numbers[groups]
        bounds = np.arange(len(groups) + 1)
        if len(files) > len(which):
            files = [files[number] for number in which.tolist()]
            which = bounds[:-1]
        return RangeCopier(
            Ranges(files, which, offsets, sizes, self._cold, [], self._checked), bounds, fill, self._lines
        )
