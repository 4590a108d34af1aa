"""`featcache.torch.Examples`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from featcache._as_plan import Source, plan_of
from featcache.format.schema import Names
from featcache.format.storage.locations import Options
from featcache.readers.plans.example_reader import ExampleReader
from featcache.readers.plans.picking import in_key_order
from featcache.readers.snapshot.packing import Packing, check_packing
from featcache.readers.torch.examples import TorchExamples, Unread
from featcache.readers.torch.tensors import torch


class Examples(torch.utils.data.Dataset[dict[str, Any]]):
    """A map-style dataset of single examples, for a trainer that shuffles and batches by itself.

    Give it to `transformers.Trainer` or to a `DataLoader`, together with `collate`. An example is a dict with the
    plan's columns and nothing else, so that it can be passed to a model: tensors as torch tensors in their stored
    dtype, and the other columns as Python values.

    Args:
        source: A plan, a snapshot, or the path of a saved plan or of a cache. Rows for which no order is asked
            come in the order of their keys, or of the dataset that `fc.cached` was given.
        columns: For a snapshot, the columns to read. By default all are.
        where: For a snapshot, a SQL condition that chooses the rows.
        order_by: For a snapshot, a SQL expression that sorts the rows.
        storage_options: Settings for the object store, if `source` is a URL.
        follow_links: Read files that are symbolic links to places outside the cache's or plan's folder.
        masks: Add `<name>_mask` for each tensor whose shape can vary. After `collate` it is false in the padding.
        checksums: Check the bytes of tensors when a process first takes them from a file.
    """

    def __init__(
        self,
        source: Source,
        *,
        columns: Names = None,
        where: str | None = None,
        order_by: str | None = None,
        storage_options: Options = None,
        follow_links: bool = False,
        masks: bool = False,
        checksums: bool = True,
    ) -> None:
        choices = {"columns": columns, "where": where, "order_by": order_by}
        plan = in_key_order(plan_of(source, choices, storage_options, follow_links)._examples)
        check_packing(plan.header, plan.sources, Packing(masks=bool(masks)))
        self._examples = TorchExamples(ExampleReader(plan, bool(checksums)), bool(masks))
        self._plan = plan
        self._length = len(plan)

    def __len__(self) -> int:
        """The number of examples."""
        return self._length

    def __getitem__(self, position: int) -> dict[str, Any]:
        """The example at a position of the plan."""
        return self._examples.example(position)

    def __getitems__(self, positions: Sequence[int]) -> list[dict[str, Any]]:
        """Several examples, as a `DataLoader` asks for them. `collate` reads them as one batch."""
        if type(self).__getitem__ is not Examples.__getitem__:
            # A subclass that changes single examples must not be passed over.
            return [self[position] for position in positions]
        return Unread(self._examples, positions)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """All examples, in the plan's order."""
        for start in range(0, len(self), 64):
            yield from self.__getitems__(range(start, min(start + 64, len(self))))
