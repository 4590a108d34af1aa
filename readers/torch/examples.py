"""Single examples as torch tensors, and `featcache.torch.collate`, which makes a batch of them."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from featcache.format.tensor import EXTENDED_DTYPES
from featcache.readers.batches.collate import (
    arrays_of,
    checked_pad,
    columns_of,
    holds_arrays,
    is_number,
    pads_of,
    with_masks,
)
from featcache.readers.plans.example_reader import ExampleReader
from featcache.readers.snapshot.packing import padded
from featcache.readers.snapshot.padding import LABELS, padding_of
from featcache.readers.torch import transformers
from featcache.readers.torch.tensors import PaddedTensor, as_tensors, torch

Example = dict[str, Any]
INT64 = np.dtype(np.int64)
NARROW_INTEGERS = {torch.int8, torch.int16, torch.int32, torch.uint8, torch.uint16, torch.uint32, torch.uint64}


class TorchExamples:
    """A reader's examples and batches, with tensors in place of arrays."""

    def __init__(self, reader: ExampleReader, masks: bool) -> None:
        self._reader = reader
        self._masks = masks
        header = reader.plan.header
        self._pads = pads_of(reader.plan)
        self._tensors = list(header.fetches)
        self._plain = not (masks or self._pads) and not any(
            spec.listed or spec.edge or spec.dtype in EXTENDED_DTYPES for spec in header.fetches.values()
        )
        """Whether each tensor needs only `torch.from_numpy`."""
        self._scalars = header.scalars.names
        self._shapes = [f"{name}_shape" for name, spec in header.fetches.items() if spec.ragged]

    def example(self, index: int) -> Example:
        return self._wrapped(self._reader.example(index))

    def examples(self, indexes: Sequence[int]) -> list[Example]:
        return list(map(self._wrapped, self._reader.examples(indexes)))

    def _wrapped(self, example: Example) -> Example:
        if self._plain:
            for name in self._tensors:
                if (value := example[name]) is not None:
                    example[name] = torch.from_numpy(value)
            return example
        if self._masks:
            with_masks(self._reader.plan, [example])
        example |= as_tensors(example)
        for name, pad in self._pads.items():
            if isinstance(example[name], torch.Tensor):
                example[name] = PaddedTensor.of(example[name], pad)
        return example

    def batch(self, indexes: Sequence[int]) -> Example | None:
        """What `collate` makes of these examples, if it can be read as one batch."""
        if (batch := self._reader.batch(indexes, self._masks)) is None:
            return None
        for name in self._shapes:
            del batch[name]
        for name in self._scalars:
            if type(values := batch[name]) is np.ndarray:
                batch[name] = torch.from_numpy(values) if values.dtype is INT64 else _numbers(values.tolist())
        if self._plain:
            return self._wrapped(batch)
        batch |= as_tensors(batch)
        return batch


class Unread(list[Example]):
    """Examples that are read when they are first used. `collate` reads them as one batch, which is much faster."""

    __slots__ = ("indexes", "source")

    def __init__(self, source: TorchExamples, indexes: Sequence[int]) -> None:
        self.source: TorchExamples | None = source
        self.indexes = list(indexes)

    def read(self) -> None:
        if self.source is not None:
            list.extend(self, self.source.examples(self.indexes))
            self.source = None

    def __radd__(self, other: list[Any]) -> list[Any]:
        return [*other, *self]

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return list, ([*self],)


def _reading_first(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def read_and_call(*arguments: Any, **options: Any) -> Any:
        for argument in arguments:
            if type(argument) is Unread:
                argument.read()
        return method(*arguments, **options)

    return read_and_call


for _name, _method in vars(list).items():
    if callable(_method) and _name not in ("__new__", "__init__", "__getattribute__", "__class_getitem__"):
        setattr(Unread, _name, _reading_first(_method))


def collate(examples: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """One batch from examples such as those of `Examples`. It has their names and no others, so a model can take it.

    Tensors are padded at the end of each axis and stacked. The padding is 0, or the `pad` of the tensor's `Fetch`,
    which stays with the tensor when you cast, slice or copy it. Integer `labels`, `label` and `label_ids` are padded
    with -100, which torch's losses ignore. For a `Trainer` whose model takes `labels`, the last two get that name.
    Python numbers become a tensor of int64, bool or torch's default float dtype. Any other column stays a list.
    """
    batch = examples.source.batch(examples.indexes) if type(examples) is Unread and examples.source else None
    if batch is None:
        pads = getattr(examples, "pads", {})
        columns = columns_of(examples, "The dataset")
        batch = {name: _column(name, values, pads.get(name, 0)) for name, values in columns.items()}
    if "labels" not in batch:
        target = next((name for name in LABELS if name in batch), None)
        if target and transformers.wants_labels():
            batch["labels"] = _targets(batch.pop(target))
    if getattr(batch.get("labels"), "dtype", None) in NARROW_INTEGERS:
        batch["labels"] = batch["labels"].long()
    return batch


def _targets(column: Any) -> Any:
    """The Trainer's own collator also makes a tensor of lists of numbers."""
    if type(column) is list and all(type(value) is list and all(map(is_number, value)) for value in column):
        return _column("labels", [_numbers(value) for value in column], 0)
    return column


def _column(name: str, values: list[Any], pad: Any) -> Any:
    kinds = set(map(type, values))
    if kinds == {torch.Tensor} and len({one.dtype for one in values}) == 1:
        # Asking each tensor for its shape and device would take longer than stacking does.
        with contextlib.suppress(RuntimeError):
            return torch.stack(values).detach().cpu()
    if kinds <= {int, float, bool} or all(map(is_number, values)):
        return _numbers(values)
    if not holds_arrays(values):
        return values
    if PaddedTensor in kinds:
        pad = next(value.pad for value in values if type(value) is PaddedTensor)
        values = [value.plain() if type(value) is PaddedTensor else value for value in values]
    arrays, shapes, dtype = arrays_of(name, values, "The dataset")
    needed = (shapes != shapes[0]).any() or any(array is None for array in arrays)
    if needed:
        dtype, pad = padding_of(name, dtype, pad)
    if name == "labels" and dtype.kind in "iu":
        dtype = INT64
    return as_tensors(padded(arrays, shapes.max(axis=0).tolist(), dtype, checked_pad(name, pad, dtype, needed)))


def _numbers(values: Sequence[Any]) -> Any:
    kinds = set(map(type, values))
    if any(issubclass(kind, np.generic) for kind in kinds):
        return as_tensors(np.array(values))
    if kinds == {int}:
        # A column of hashes can pass the range of int64.
        return torch.from_numpy(np.array(values, np.uint64 if max(values) >= 1 << 63 else np.int64))
    return torch.tensor(values, device="cpu")
