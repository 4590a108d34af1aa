"""`fc.Plan`."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, Literal, Self

import pyarrow as pa
from numpy.typing import ArrayLike

from featcache.format.errors import count
from featcache.format.schema import Names
from featcache.format.storage.locations import Location, Options, open_store
from featcache.readers.batches.batches import Batches, batches_of
from featcache.readers.batches.options import Collate, Transform
from featcache.readers.check.report import check
from featcache.readers.check.statistics import statistics
from featcache.readers.display import notebook
from featcache.readers.plans.examples import PlanExamples
from featcache.readers.plans.picking import selected
from featcache.writers.upkeep.saved_plans import load_plan, save_plan


class Plan:
    """An ordered list of examples: scalar columns, and references to tensors in fixed snapshots.

    It copies no tensors, and pickles small: worker processes on the same machine share its memory.
    """

    def __init__(self, examples: PlanExamples) -> None:
        self._examples = examples

    @classmethod
    def load(
        cls, path: Location, *, caches: Mapping[str, Location] | None = None, storage_options: Options = None
    ) -> Self:
        """A saved plan, in constant time. `caches` gives the paths of those that have moved, by their names in it."""
        return cls(load_plan(open_store(path, storage_options), caches or {}, storage_options))

    def save(self, path: Location, *, storage_options: Options = None) -> None:
        """Store the plan in a folder, all or nothing, and pin its snapshots against gc.

        A saved plan never changes: saving the same one again does nothing, and another is refused.
        """
        save_plan(self._examples, open_store(path, storage_options))

    @property
    def fingerprint(self) -> str:
        """The same for the same examples in the same order, in any process."""
        return self._examples.header.fingerprint

    @cached_property
    def unused(self) -> dict[str, pa.Table]:
        """For each snapshot that tensors are fetched from, the keys that no example fetches."""
        return self._examples.unused()

    def __len__(self) -> int:
        return len(self._examples)

    def __repr__(self) -> str:
        header = self._examples.header
        names = ", ".join(map(repr, [*header.scalars.names, *header.fetches]))
        return f"<Plan of {count(len(self), 'example')}: {names}>"

    def _repr_html_(self) -> str:
        return notebook.plan_html(self._examples)

    def __getitem__(self, position: int) -> dict[str, Any]:
        """One example: scalars as Python values, tensors as NumPy arrays, and `_position`."""
        return self.__getitems__([position])[0]

    def __getitems__(self, positions: Sequence[int]) -> list[dict[str, Any]]:
        """Several examples with one read, as torch's DataLoader asks for them."""
        return self._examples.at(positions)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for examples in self.batches(batch_size=1, collate=list):
            yield {name: value for name, value in examples[0].items() if name != "_repeat"}

    def select(self, positions: Collection[int] | ArrayLike) -> Plan:
        """A plan of this one's examples at `positions`, in that order, with any repeats.

        `positions` is a list, a range, an array or a torch sampler of whole numbers from 0. No SQL runs, and no
        column or tensor is copied. In the new plan `_position` counts from 0 again, and all is one stage.
        """
        return Plan(selected(self._examples, positions))

    def batches(
        self,
        *,
        batch_size: int | None = None,
        shuffle: Literal["none", "blocks", "full"] = "none",
        seed: int = 0,
        budget: tuple[str, int] | None = None,
        bucket_by: Names = None,
        rank: int = 0,
        world_size: int = 1,
        remainder: Literal["keep", "drop"] = "keep",
        transform: Transform | None = None,
        collate: Collate | None = None,
        checksums: bool = False,
    ) -> Batches:
        """One rank's batches, as dicts of NumPy arrays. Their order depends on the plan, seed and epoch alone.

        `batch_size` is for each rank. `budget=(column, total)` groups examples of like length so that rows times
        the longest stays within `total`. `bucket_by` columns are equal within a step, on all ranks.
        `transform(example, rng)` maps each example, and `collate(examples)` replaces the usual batch.
        `checksums` reads each whole row too, and checks its digest.
        """
        options = {name: value for name, value in locals().items() if name != "self"}
        return batches_of(self._examples, **options)

    def check(
        self,
        *,
        report: Location | None = None,
        examples: int = 32,
        steps: int = 4,
        num_workers: int = 0,
        storage_options: Options = None,
        **options: Any,
    ) -> dict[str, Any]:
        """Compare examples and batches with what pyarrow decodes from the caches, and time the batches.

        It takes the first, the last and `examples` random examples, then the first `steps` batches and the last.
        `options` are those of `batches`; `transform` and `collate` apply only to the timed pass. `num_workers`
        spawns that many torch workers. It returns a report, or raises `CorruptError` at a difference; either way
        it replaces the JSON file `report`.
        """
        return check(self._examples, examples, steps, num_workers, report, storage_options, options)

    def stats(self, name: str) -> dict[str, Any]:
        """`count`, `mean`, `std`, `min` and `max` of a column or fetch, over the plan's examples, in one pass.

        Axes of fixed size are features; named axes, and one that is cut or joined, count as observations.
        """
        return statistics(self._examples, name)
