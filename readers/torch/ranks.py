"""What torch.distributed says about ranks, and whether they all read the same stream."""

from __future__ import annotations

import json
import os
import traceback
from collections import Counter

import xxhash

from featcache.format.errors import PlanError, brief
from featcache.readers.batches.position import state_of
from featcache.readers.batches.stream import Stream
from featcache.readers.torch.tensors import torch

_made: Counter[str] = Counter()


def group() -> tuple[int, int] | None:
    """This process's rank and the world size, once there is a process group."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return None


def name_here() -> str:
    """A name for the dataset now being made, which its twins on the other ranks get too.

    It stands for the calls that led here, so a dataset that only some ranks make does not shift the others' names.
    """
    calls = [(frame.f_code.co_name, line) for frame, line in traceback.walk_stack(None)]
    place = xxhash.xxh3_64_hexdigest(repr(calls).encode())
    _made[place] += 1
    return f"{place}/{_made[place]}"


def compare(name: str, epoch: str, stream: Stream) -> None:
    """Refuse a stream that differs from that of the first rank to report. It waits for no rank."""
    own = state_of(stream, stream.epoch) | {"rank": stream.options.rank}
    store = torch.distributed.distributed_c10d._get_default_store()
    # torchrun's store outlives a restart, after which the plan and the world size may be others.
    key = f"featcache/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{stream.options.world_size}/{name}/{epoch}"
    first = json.loads(store.compare_set(key, "", json.dumps(own)))
    found = [
        f"{field} is {brief(value)} here and {brief(first.get(field))} there"
        for field, value in own.items()
        if field != "rank" and value != first.get(field)
    ]
    if found:
        raise PlanError(
            f"Rank {own['rank']} would not read the same stream as rank {first['rank']}: {'; '.join(found)}. Give "
            "all ranks one plan, seed and set of options. For data of this rank's own, pass rank=0, world_size=1."
        )
