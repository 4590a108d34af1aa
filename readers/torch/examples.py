"""Single examples as torch tensors, and `featcache.torch.collate`, which makes a batch of them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from featcache.readers.batches.collate import (
    arrays_of,
    checked_pad,
    columns_of,
    holds_arrays,
    is_number,
    pads_of,
    with_masks,
)
from featcache.readers.plans.examples import PlanExamples
from featcache.readers.snapshot.packing import padded
from featcache.readers.torch.tensors import as_tensors, torch

IGNORED_LABEL = -100
"""What torch's and transformers' losses leave out."""


def examples_at(plan: PlanExamples, positions: Sequence[int], masks: bool) -> list[dict[str, Any]]:
    read = plan.at(positions)
    examples: list[dict[str, Any]] = as_tensors(with_masks(plan, read) if masks else read)
    pads = pads_of(plan)
    for example in examples:
        del example["_position"]
        for name, pad in pads.items():
            # `collate` knows no plan, and a trainer drops every entry that the model does not take.
            if isinstance(example[name], torch.Tensor):
                example[name].featcache_pad = pad
    return examples


def collate(examples: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """One batch from examples such as those of `Examples`. It has their names and no others, so a model can take it.

    Tensors are padded at the end of each axis and stacked. The padding is 0, or the `pad` of the tensor's `Fetch`;
    a tensor that you compute from one of `Examples`, even by `.long()`, has no `Fetch`.
    A tensor of integers named `labels` becomes int64 and is padded with -100, which torch's losses ignore. Python
    numbers become a tensor of int64, bool or torch's default float dtype. Any other column stays a list.
    """
    batch: dict[str, Any] = {}
    for name, values in columns_of(examples, "The dataset").items():
        if all(map(is_number, values)):
            batch[name] = _numbers(values)
        elif holds_arrays(values):
            arrays, shapes, dtype = arrays_of(name, values, "The dataset")
            marked = (value.featcache_pad for value in values if hasattr(value, "featcache_pad"))
            pad = next(marked, getattr(examples, "pads", {}).get(name, 0))
            if name == "labels" and dtype.kind in "iu":
                dtype, pad = np.dtype(np.int64), pad or IGNORED_LABEL
            pad = checked_pad(name, pad, dtype, (shapes != shapes[0]).any())
            batch[name] = as_tensors(padded(arrays, shapes.max(axis=0).tolist(), dtype, pad))
        else:
            batch[name] = values
    return batch


def _numbers(values: Sequence[Any]) -> Any:
    if any(isinstance(value, np.generic) for value in values):
        return as_tensors(np.array(values))
    # A column of hashes can pass the range of int64.
    wide = all(type(value) is int for value in values) and max(values) >= 1 << 63
    return as_tensors(np.array(values, np.uint64)) if wide else torch.tensor(values)
