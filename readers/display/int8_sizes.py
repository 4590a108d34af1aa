"""How much space the int8 encoding saves in a cache."""

from __future__ import annotations

from typing import Any

import numpy as np

from featcache.format.errors import CorruptError
from featcache.format.manifests.file_list import FileList
from featcache.format.manifests.header import CacheHeader
from featcache.format.memory.rows import Ints, bounds_of, ints_of
from featcache.format.tensor import DTYPES, Tensor, is_regular, stored_bytes
from featcache.readers.display.text import size
from featcache.readers.snapshot.reader import SnapshotReader

SAMPLED_FILES = 16


def int8_sizes(header: CacheHeader, files: FileList) -> list[dict[str, Any]]:
    """For each int8 tensor, its bytes in these files, as stored and as they would be without the encoding.

    Where sizes vary from row to row, it reads the axes in a few files, and scales them up if there are more.
    A tensor is left out if one of those files is damaged, so that a damaged cache can still be described.
    """
    tensors = {name: tensor for name, tensor in header.schema.tensors.items() if tensor.encoding == "int8"}
    if not tensors or not files.rows:
        return []
    source = SnapshotReader(header, files)
    sizes = ints_of(files.table["size"])
    # Sample the files that lie at evenly spaced bytes of the cache. Each hit stands for an equal share of all bytes.
    marks = (np.arange(SAMPLED_FILES) + 0.5) * files.size / SAMPLED_FILES
    chosen, hits = np.unique(np.searchsorted(bounds_of(sizes), marks, "right") - 1, return_counts=True)
    weights = hits * files.size / SAMPLED_FILES / sizes[chosen]
    if len(files) <= SAMPLED_FILES:
        chosen = np.arange(len(files))
        weights = np.ones(len(files))
    found = []
    for name, tensor in tensors.items():
        if is_regular(tensor):
            totals = _sizes_of(tensor, np.array([tensor.shape])) * files.rows
        else:
            shapes = (source.column(name).shapes(np.arange(*files.starts[at : at + 2]))[0] for at in chosen)
            try:
                totals = weights @ np.array([_sizes_of(tensor, some) for some in shapes])
            except CorruptError:
                continue
        stored, plain = map(round, totals)
        exact = is_regular(tensor) or len(chosen) == len(files) <= SAMPLED_FILES
        found.append(
            {"column": name, "dtype": tensor.dtype, "bytes": stored, "plain_bytes": plain, "exact": exact}
        )
    return found


def _sizes_of(tensor: Tensor, shapes: Ints) -> Ints:
    """The bytes of all values of these shapes: as stored, and in the declared dtype."""
    return np.array(
        [stored_bytes(tensor, shapes).sum(), shapes.prod(axis=1).sum() * DTYPES[tensor.dtype].itemsize]
    )


def saving(found: dict[str, Any]) -> str:
    """An entry of `int8_sizes`, as a sentence."""
    stored = found["bytes"]
    plain = found["plain_bytes"]
    about = "about " if not found["exact"] else ""
    change = f"saves {size(plain - stored)}" if stored <= plain else f"costs {size(stored - plain)} more"
    return (
        f"Column {found['column']!r} takes {about}{size(stored)} as int8, {stored / plain if plain else 1:.0%} of "
        f"its {size(plain)} as {found['dtype']}, which {change}."
    )
