"""Any iterable as shards. Another library's stream is split only where its parts, in order, give the same items."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import itertools
import os
import pickle
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Set
from dataclasses import replace
from typing import IO, Any
from weakref import WeakSet

from featcache.format.errors import CacheError
from featcache.writers.cached.dataset import copied
from featcache.writers.identity.as_json import is_a
from featcache.writers.sources.item_hash import item_hash
from featcache.writers.streams.shards import ShardedStream, Shards

WHOLE = "stream"
"""The name of the only shard of a stream that cannot be split."""
ITEMWISE = {"Mapped", "Filtered", "Formatted", "RebatchedArrow", "SelectColumnsIterable"}
"""The steps of a Hugging Face stream that keep its order, without the suffix `ExamplesIterable`."""
TRIED_ITEMS = 16
TRIED_BATCH = 3
SPLITTERS = {"single_node_only", "split_by_node", "split_by_worker", "check_empty"}
"""The stages of a WebDataset that deal shards to ranks and workers, or check the result of that."""
ACROSS_SHARDS = {"islice", "_batched"}
_USED_GENERATORS: WeakSet[Iterator[Any]] = WeakSet()


def is_stream(dataset: Any) -> bool:
    if is_a(dataset, "torch.utils.data", "IterableDataset") or is_a(dataset, "datasets", "IterableDataset"):
        return True
    if is_a(dataset, "torch.utils.data", "DataLoader") or hasattr(dataset, "__arrow_c_stream__"):
        return False
    by_index = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    return isinstance(dataset, Iterable) and not by_index and not isinstance(dataset, Set | Mapping)


def sharded(stream: Any, closing: contextlib.ExitStack) -> ShardedStream:
    if isinstance(stream, Shards):
        return ShardedStream.of(stream)
    if is_a(stream, "featcache.torch", "Dataset"):
        raise CacheError("dataset is a featcache Dataset, whose items are batches. Give its snapshot or plan.")
    if is_a(stream, "datasets", "IterableDataset") and _splits(stream):
        return _hub_shards(stream)
    if is_a(stream, "webdataset", "DataPipeline") and _lists_tars(stream):
        return _tar_shards(stream)
    if isinstance(stream, Iterator):
        stream = Replay(stream, closing.enter_context(tempfile.TemporaryFile()))  # noqa: SIM115
    return ShardedStream([WHOLE], iter, [stream], [None], [])


class Replay:
    """Reads an iterator any number of times, by keeping the items that it has given in a temporary file."""

    def __init__(self, iterator: Iterator[Any], file: IO[bytes]) -> None:
        if inspect.isgenerator(iterator):
            if iterator in _USED_GENERATORS:
                raise CacheError(
                    "An earlier call was given this generator, which can be read only once, and a call reads ahead. "
                    "Make a new generator. To begin it at a later item, use itertools.islice."
                )
            _USED_GENERATORS.add(iterator)
        self._iterator = iter(iterator)
        self._file = file
        self._kept = 0
        self._error: BaseException | None = None

    def __iter__(self) -> Iterator[Any]:
        self._file.seek(0)
        for _ in range(self._kept):
            yield pickle.load(self._file)
        # A generator that has raised looks as if it had ended.
        if self._error:
            raise self._error
        while True:
            try:
                item = next(self._iterator)
                pickle.dump(copied(item), self._file, pickle.HIGHEST_PROTOCOL)
            except StopIteration:
                return
            except BaseException as error:
                self._error = error
                raise
            self._kept += 1
            yield item


# Hugging Face


def _steps(stream: Any) -> list[Any]:
    """From the last step to the one that reads the sources."""
    steps = [stream._ex_iterable]
    while hasattr(steps[-1], "ex_iterable"):
        steps.append(steps[-1].ex_iterable)
    return steps


def _splits(stream: Any) -> bool:
    if stream._distributed:
        raise CacheError(
            "The stream is split by node, so this process would cache only a part of it. Leave out "
            "split_dataset_by_node and give every process the whole stream, since they share the work by themselves."
        )
    *steps, first = _steps(stream)
    if stream.epoch or type(first).__name__ not in ("ExamplesIterable", "ArrowExamplesIterable"):
        return False
    for step in steps:
        counts = getattr(step, "with_indices", False) or getattr(step, "drop_last_batch", False)
        if counts or type(step).__name__.removesuffix("ExamplesIterable") not in ITEMWISE:
            return False
    return not any(getattr(step, "batched", False) for step in steps) or _ignores_batches(stream)


def _ignores_batches(stream: Any) -> bool:
    """Whether batched steps give the same items in other batches. Those that pack or pad do not."""
    usual = _hub_shard(stream, 0)
    small = _hub_shard(stream, 0)
    for step in _steps(small):
        if getattr(step, "batch_size", 1) != 1:
            step.batch_size = TRIED_BATCH
    return len({item_hash(list(itertools.islice(each, TRIED_ITEMS)), None) for each in (usual, small)}) == 1


def _hub_shard(stream: Any, number: int) -> Any:
    return stream.shard(stream.num_shards, number)


def _hub_shards(stream: Any) -> ShardedStream:
    """The shards are named by their files where the stream lists those, and otherwise by number."""
    *steps, first = _steps(stream)
    lists = [values for values in first.kwargs.values() if isinstance(values, list) and values]
    # The library's own objects, such as its iterators of files, repeat what a list of names says.
    lists = [values for values in lists if not type(values[0]).__module__.startswith("datasets.")]
    texts = (values for values in lists if all(isinstance(each, str | os.PathLike) for each in values))
    numbers = list(range(stream.num_shards))
    names = next((values for values in texts if len(set(values)) == len(numbers)), numbers)
    named = ShardedStream.of(Shards(names, functools.partial(_hub_shard, stream)))
    generate = getattr(first, "generate_examples_fn", None) or first.generate_tables_fn
    config = getattr(getattr(generate, "__self__", None), "config", None)
    return replace(
        named,
        # A commit on the Hub that leaves a file as it is must not make that file another shard.
        names=[re.sub(r"^(hf://[^@]+)@[0-9a-f]{40}/", r"\1/", name) for name in named.names],
        arguments=numbers,
        sources=[named.sources[shard] and [values[shard] for values in lists] for shard in numbers],
        # A list of files, and a name that is made from the list, would make every shard new when one is added.
        code=[
            _fields(config, "data_files", "gen_kwargs", "name") if config else generate,
            {name: value for name, value in first.kwargs.items() if not isinstance(value, list)},
            [stream._formatting, stream.features],
            *(_fields(step, "ex_iterable", "_state_dict") for step in steps),
        ],
    )


def _fields(value: Any, *left_out: str) -> dict[str, Any]:
    return {name: field for name, field in vars(value).items() if name not in left_out}


# WebDataset


def _stage_name(stage: Any) -> str:
    return getattr(getattr(stage, "f", stage), "__name__", "")


def _lists_tars(stream: Any) -> bool:
    first, *stages = stream.pipeline
    once = stream.repetitions == 1 and ACROSS_SHARDS.isdisjoint(map(_stage_name, stages))
    return once and is_a(first, "webdataset", "SimpleShardList") and len(set(first.urls)) == len(first.urls)


def _tar_shards(stream: Any) -> ShardedStream:
    stages = [stage for stage in stream.pipeline[1:] if _stage_name(stage) not in SPLITTERS]
    # A first shuffle only orders the tar files. Its seed differs in each process, and would count as changed code.
    if stages and _stage_name(stages[0]) == "_shuffle":
        del stages[0]
    shards = Shards(stream.pipeline[0].urls, functools.partial(_tar_shard, stream, stages))
    return replace(ShardedStream.of(shards), code=stages, items_name_shard=True)


def _tar_shard(stream: Any, stages: list[Any], url: str) -> Any:
    part = copy.copy(stream)
    part.pipeline = [[{"url": url}], *stages]
    return part
