"""`views=`: a random dataset as a fixed one, in which each item stands several times, each with a seed of its own."""

from __future__ import annotations

import contextlib
import random
import sys
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from featcache.format.errors import SchemaError
from featcache.format.memory.digest import records
from featcache.format.memory.rows import one_array
from featcache.format.schema import VIEW
from featcache.writers.intake.stamps import hashes_of

MOST_VIEWS = 1_000
_reading = threading.Lock()


class Views:
    """All items in view 0, then all in view 1, and so on, so that the rows of one epoch are stored together."""

    def __init__(self, dataset: Any, keys: pa.Table, views: int) -> None:
        if views > MOST_VIEWS:
            raise SchemaError(f"views is {views:,}, over the limit of {MOST_VIEWS:,}. Give fewer.")
        if VIEW in keys.column_names:
            raise SchemaError(
                f"views adds the key column {VIEW!r}, which the key has already. Rename that one."
            )
        self.dataset = dataset
        self.items = np.tile(np.arange(len(keys)), views)
        """For each index, that of its item in `dataset`."""
        self.keys = keys.take(self.items).append_column(VIEW, [np.repeat(np.arange(views), len(keys))])
        # Stored stamps depend on these seeds, so the way they are made can never change.
        texts = [one_array(c if pa.types.is_binary(c.type) else c.cast(pa.string())) for c in self.keys.columns]
        self.seeds = hashes_of(records(pa.StructArray.from_arrays(texts, self.keys.column_names)))
        """16 bytes for each index."""

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int) -> Any:
        with _reading, _seeded(int.from_bytes(self.seeds[index, :8].tobytes(), "little")):
            return self.dataset[int(self.items[index])]


@contextlib.contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Seed the global generators of Python, NumPy and torch, and put them back afterwards."""
    torch = sys.modules.get("torch")
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    torch_state = torch.get_rng_state() if torch else None
    try:
        random.seed(seed)
        # Python and NumPy would draw the same numbers from one seed.
        np.random.seed([seed >> 32, seed & 0xFFFFFFFF, 1])
        if torch:
            torch.default_generator.manual_seed(seed)
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        if torch:
            torch.set_rng_state(torch_state)
