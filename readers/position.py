"""A position in a stream as a few JSON values, and the conditions under which it can be restored."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from featcache.format.errors import PlanError, brief, whole_number
from featcache.readers.stream import Stream

STATE_FORMAT = 1
SAME = ("global_batch", "seed", "shuffle", "remainder", "bucket_by")


def state_of(stream: Stream, epoch: int, step: int) -> dict[str, Any]:
    """The same on every rank."""
    options, examples = stream.options, stream.examples
    blocks = None
    if options.shuffle == "blocks":
        parts = [part for reading in list(examples.outline.readings.values())[:1] for part in reading.parts]
        blocks = [stream.block, *(examples.sources[part.source].snapshot.order[:8] for part in parts)]
    return {
        "format": STATE_FORMAT,
        "epoch": epoch,
        "step": step,
        "plan": examples.outline.fingerprint,
        "examples": len(examples),
        "global_batch": options.global_batch,
        "seed": options.seed,
        "shuffle": options.shuffle,
        "remainder": options.remainder,
        "bucket_by": list(options.bucket_by),
        "budget": stream.budget and list(stream.budget),
        "blocks": blocks,
    }


def restored(stream: Stream, state: Mapping[str, Any]) -> tuple[Stream, int, int]:
    """The stream that continues `state`, its epoch and its step; or a refusal that says what differs."""
    own, options = state_of(stream, 0, 0), stream.options
    if isinstance(state, Mapping) and isinstance(state.get("format"), int) and state["format"] > STATE_FORMAT:
        raise PlanError("This position was saved by a later release. Upgrade featcache.")
    if not isinstance(state, Mapping) or not own.keys() <= state.keys():
        raise PlanError(f"{brief(state)} is not a position in a stream. Give what state_dict() returned.")
    saved = {name: list(value) if isinstance(value, tuple) else value for name, value in state.items()}
    found = [
        f"{name} was {brief(saved[name])} and is {own[name]!r}" for name in SAME if saved[name] != own[name]
    ]
    was, now = saved["blocks"], own["blocks"]
    if saved["plan"] not in [stage.fingerprint for stage in stream.examples.outline.stages]:
        found.append(
            f"the plan is another: its fingerprint was {brief(saved['plan'])} with {brief(saved['examples'])} "
            f"examples, and is {own['plan']!r} with {own['examples']}"
        )
    elif was and now and was[1:] != now[1 : len(was)]:
        found.append("the rows are stored in another order, on which shuffle='blocks' depends")
    was, now = saved["budget"], options.budget and [*options.budget, options.world_size]
    if was != now and not (was and now and was[0] == now[0] and was[2] != now[2]):
        found.append(f"budget was {brief(was and tuple(was[:2]))} and is {options.budget}")
    if found:
        raise PlanError(
            f"This position cannot be restored here: {'; '.join(found)}. Use the plan and options that it was "
            "saved with (batch_size times world_size must stay the same), or start a new epoch without it."
        )
    if was != own["budget"]:
        stream = _under(stream, was)
    if saved["blocks"]:
        stream = replace(stream, block=whole_number(saved["blocks"][0], "The saved block", 1, PlanError))
    epoch, step = (whole_number(saved[name], f"The saved {name}", 0, PlanError) for name in ("epoch", "step"))
    if step > len(stream.order(epoch)):
        raise PlanError(f"The saved step {step:,} is past the end of an epoch. Give an unchanged state.")
    return stream, epoch, step


def _under(stream: Stream, budget: list[Any]) -> Stream:
    """The steps of a run that had another world size, if this rank's share of each fits its budget."""
    total, ranks = (whole_number(value, "The saved budget", 1, PlanError) for value in budget[1:])
    own = stream.options
    stream = Stream.of(stream.examples, own, (budget[0], total, ranks))
    rows = np.minimum(stream.layout.batch, np.diff(stream.layout.bounds))
    needed = int((-(-rows // own.world_size) * stream.layout.longest).max(initial=0))
    if own.budget and needed > own.budget[1]:
        raise PlanError(
            f"This position was saved with a budget of {total:,} on each of {ranks} ranks. Its steps need a "
            f"budget of {needed:,} on each of {own.world_size}, not {own.budget[1]:,}. Raise the budget to that."
        )
    return stream
