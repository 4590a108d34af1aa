"""`fc.Plan`."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, Literal, Self, Unpack

import pyarrow as pa
from numpy.typing import ArrayLike

from featcache.format.errors import count, whole_number
from featcache.format.schema import Names, as_names
from featcache.format.storage.locations import Location, Options, open_store
from featcache.readers.batches.batches import Batches, batches_of
from featcache.readers.batches.options import BatchOptions, Collate, Transform
from featcache.readers.check.report import check
from featcache.readers.check.statistics import statistics
from featcache.readers.display import notebook
from featcache.readers.plans.examples import PlanExamples
from featcache.readers.plans.picking import one_view_of, selected
from featcache.readers.plans.unnesting import unnested
from featcache.writers.upkeep.saved_plans import load_plan, save_plan


class Plan:
    """An ordered list of examples: scalar columns, and references to tensors in fixed snapshots.

    It copies no tensors. Loader workers share its memory, and any other pickle of it stands on its own.
    """

    def __init__(self, examples: PlanExamples) -> None:
        self._examples = examples

    @classmethod
    def load(
        cls,
        path: Location,
        *,
        caches: Mapping[str, Location] | None = None,
        storage_options: Options = None,
        follow_links: bool = False,
    ) -> Self:
        """Open a plan that `save` stored. It takes the same short time for any number of examples.

        Args:
            path: The plan's folder or URL.
            caches: The new path of each cache that has moved without the plan, by its name in the plan.
            storage_options: Settings and credentials for a bucket.
            follow_links: Read files that are symbolic links to places outside the plan's or a cache's folder, as
                in a download cache, DVC or git-annex.
        """
        reach = functools.partial(open_store, options=storage_options, follow_links=follow_links)
        return cls(load_plan(reach(path), caches or {}, reach))

    def save(self, path: Location, *, storage_options: Options = None) -> None:
        """Store the plan in a folder, all or nothing, and keep `gc` from removing the snapshots that it reads.

        A saved plan never changes: saving the same one again does nothing, and another is refused.

        Args:
            path: A folder or URL. The plan finds its caches from there by relative paths.
            storage_options: Settings and credentials for a bucket.
        """
        reach = functools.partial(open_store, options=storage_options)
        save_plan(self._examples, reach(path), reach)

    @property
    def fingerprint(self) -> str:
        """The same for the same examples in the same order, in any process."""
        return self._examples.header.fingerprint

    @functools.cached_property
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
        if isinstance(position, slice):
            raise TypeError(
                "A plan cannot be sliced. For a plan of some examples: plan.select(range(start, stop))."
            )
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

    def one_view(self, epoch: int) -> Plan:
        """As `Snapshot.one_view`, for a plan that has the key columns of a cache with `views`, such as a join."""
        return Plan(one_view_of(self._examples, whole_number(epoch, "epoch"), keeping_order=True))

    def unnest(self, name: str | Sequence[str]) -> Plan:
        """A plan in which each step along the first axis of the tensor `name` is an example of its own.

        A tensor of shape `["T", 768]` gives T examples of shape `[768]`, and a full shuffle mixes the steps of all
        rows. The new column `_index` counts each tensor's steps from 0. Other columns are repeated for each step,
        so leave out those that you do not need. Time and memory follow the number of rows, not of steps.

        Args:
            name: The tensor to unnest. Tensors of the same row that share its named first axis, such as a label
                for each frame, are unnested with it if they are always as long. To unnest others too, such as those
                of another cache, give a list of names. They must be equally long.
        """
        return Plan(unnested(self._examples, as_names(name)))

    def batches(
        self,
        *,
        batch_size: int | None = None,
        shuffle: Literal["none", "blocks", "full"] = "none",
        seed: int = 0,
        block_rows: int | None = None,
        budget: tuple[str, float] | None = None,
        bucket_by: Names = None,
        rank: int = 0,
        world_size: int = 1,
        remainder: Literal["keep", "drop"] = "keep",
        flat: bool = False,
        masks: bool = False,
        pad_to: int = 1,
        transform: Transform | None = None,
        collate: Collate | None = None,
        checksums: bool = True,
    ) -> Batches:
        """One rank's batches, as dicts of NumPy arrays. Their order depends on the plan, seed and epoch alone.

        Args:
            batch_size: The examples in each rank's batch. With a `budget`, it is the most.
            shuffle: "none" keeps the plan's order and "full" is a true shuffle. "blocks" shuffles runs of
                neighbouring rows, which is faster where small reads are slow.
            seed: Together with the epoch, it decides the order.
            block_rows: The rows in one run of "blocks". By default a run is 0.5 to 2 MiB.
            budget: A column of lengths and a total, such as `("T", 16000)`. A batch's rows times its greatest
                length stay within the total; with `flat`, the sum of its lengths does.
            bucket_by: Columns that must be equal within a step, on all ranks.
            rank: The number of this process in data-parallel training, from 0.
            world_size: The number of such processes.
            remainder: "drop" leaves out the short last step of each stage and bucket.
            flat: Join the examples along the axis that varies, without padding, and add `<name>_offsets`.
            masks: Add `<name>_mask`, which is false in the padding.
            pad_to: Round each padded length up to a multiple of this. With `flat`, the joined length is rounded.
            transform: A function `(example, rng)` that returns the example to use. `rng` is a NumPy generator that
                depends only on the seed, the epoch and the example's index in the plan.
            collate: A function that makes a batch from a list of examples, in place of the usual batch.
            checksums: Check the bytes of tensors when this process first takes them from a file, and whenever they
                come from a bucket or a web server.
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
        **options: Unpack[BatchOptions],
    ) -> dict[str, Any]:
        """Read some examples and batches a second way, through pyarrow, compare the two, and time the batches.

        It returns a report, or raises `CorruptError` at the first difference.

        Args:
            report: A JSON file to replace with the report, whether or not the check passes.
            examples: How many random examples to compare, besides the first and the last.
            steps: How many batches to compare from the start of the epoch, besides the last.
            num_workers: Read the batches through this many spawned torch workers.
            storage_options: Settings and credentials, if `report` is in a bucket.
            **options: Those of `batches`. `transform` and `collate` apply only while the batches are timed.
        """
        return check(self._examples, examples, steps, num_workers, report, storage_options, options)

    def stats(self, name: str, *, quantiles: float | Sequence[float] | None = None) -> dict[str, Any]:
        """The `count`, `mean`, `std`, `min` and `max` of a column or tensor over the plan, in bounded memory.

        A tensor of shape `["T", 14]` gets 14 of each, taken over all steps of all examples. Nulls, padding and
        steps outside a row are left out.

        Args:
            name: A column of numbers, or a tensor.
            quantiles: Shares from 0 to 1, such as `[0.01, 0.99]`. The result then has `quantiles`, as
                `np.quantile` would give them, and `quantile_error`, the most by which the share of each can be
                off. That is 0 for small data, and below 0.005 for up to a billion observations.
        """
        return statistics(self._examples, name, quantiles)
