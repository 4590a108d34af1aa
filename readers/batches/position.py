"""A position in a stream as a few JSON values, and the conditions under which it can be restored."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from featcache.format.errors import PlanError, brief, whole_number
from featcache.readers.batches.segments import Budget
from featcache.readers.batches.stream import Stream

STATE_FORMAT = 1
SAME = ("global_batch", "seed", "shuffle", "remainder", "bucket_by")


def state_of(stream: Stream, epoch: int = 0, step: int = 0, ended: bool = False) -> dict[str, Any]:
    """The same on every rank. `ended` says that the loop over the epoch has finished."""
    options, examples = stream.options, stream.examples
    blocks = None
    if options.shuffle == "blocks":
        parts = [part for spec in list(examples.header.fetches.values())[:1] for part in spec.parts]
        blocks = [stream.block, *(examples.sources[part.source].snapshot.order[:8] for part in parts)]
    return {
        "format": STATE_FORMAT,
        "epoch": epoch,
        "step": step,
        "ended": ended,
        "plan": examples.header.fingerprint,
        "examples": len(examples),
        "global_batch": options.global_batch,
        "seed": options.seed,
        "shuffle": options.shuffle,
        "remainder": options.remainder,
        "bucket_by": list(options.bucket_by),
        "budget": stream.budget and list(stream.budget),
        "blocks": blocks,
    }


def restored(stream: Stream, state: Mapping[str, Any]) -> tuple[Stream, int, int, bool]:
    """The arguments of `state_of` that continue `state` here; or a refusal that says what differs."""
    saved = _parsed(state, state_of(stream))
    if found := _differences(stream, saved):
        raise PlanError(
            f"This position cannot be restored here: {'; '.join(found)}. Use the plan and options that it was "
            "saved with (batch_size times world_size must stay the same), or start a new epoch without it."
        )
    if saved["budget"] and Budget(*saved["budget"]) != stream.budget:
        stream = _under(stream, Budget(*saved["budget"]))
    if saved["blocks"] and saved["blocks"][0] != stream.block:
        stream = replace(stream, block=saved["blocks"][0])
    if saved["step"] > stream.steps:
        raise PlanError(
            f"The saved step {saved['step']:,} is past the end of an epoch. Give an unchanged state."
        )
    # The epoch of a plan that has gained a stage has not ended.
    return stream, saved["epoch"], saved["step"], bool(saved["ended"]) and saved["step"] == stream.steps


def _parsed(state: Any, own: Mapping[str, Any]) -> dict[str, Any]:
    """`state` with the types that it was saved with: some checkpoint formats return tuples or NumPy integers."""
    malformed = PlanError(f"{brief(state)} is not a position in a stream. Give what state_dict() returned.")
    if not isinstance(state, Mapping) or "format" not in state or not hasattr(state["format"], "__index__"):
        raise malformed
    if state["format"] > STATE_FORMAT:
        raise PlanError("This position was saved by a later release. Upgrade featcache.")
    if not own.keys() <= state.keys():
        raise malformed
    if "worker" in state:
        raise PlanError(
            "This is the position of one worker of a StatefulDataLoader. Restore it through such a loader with "
            "as many workers, or save with featcache.torch.Loader, whose state holds for any number."
        )
    saved = {name: list(value) if isinstance(value, tuple) else value for name, value in state.items()}
    for name in ("epoch", "step"):
        saved[name] = whole_number(saved[name], f"The saved {name}", 0, PlanError)
    match saved["budget"]:
        case [str(column), total, ranks]:
            saved["budget"] = [
                column,
                *(whole_number(n, "The saved budget", 1, PlanError) for n in (total, ranks)),
            ]
        case other if other is not None:
            raise malformed
    match saved["blocks"]:
        case [rows, *orders] if saved["shuffle"] == "blocks":
            saved["blocks"] = [whole_number(rows, "The saved block", 1, PlanError), *orders]
        case other if other is not None or saved["shuffle"] == "blocks":
            raise malformed
    return saved


def _differences(stream: Stream, saved: Mapping[str, Any]) -> list[str]:
    own, options = state_of(stream), stream.options
    found = [
        f"{name} was {brief(saved[name])} and is {own[name]!r}" for name in SAME if saved[name] != own[name]
    ]
    # A plan that begins with the saved one's stages continues it.
    if saved["plan"] not in [stage.fingerprint for stage in stream.examples.header.stages]:
        found.append(
            f"the plan is another: its fingerprint was {brief(saved['plan'])} with {brief(saved['examples'])} "
            f"examples, and is {own['plan']!r} with {own['examples']}"
        )
    elif saved["blocks"] and own["blocks"] and saved["blocks"][1:] != own["blocks"][1 : len(saved["blocks"])]:
        found.append("the rows are stored in another order, on which shuffle='blocks' depends")
    was = saved["budget"] and Budget(*saved["budget"])
    # With another number of ranks the total may differ, as long as the saved steps fit it.
    elastic = was and options.budget and was.column == options.budget[0] and was.ranks != options.world_size
    if (was and was[:2]) != options.budget and not elastic:
        found.append(f"budget was {brief(was and was[:2])} and is {options.budget}")
    return found


def _under(stream: Stream, budget: Budget) -> Stream:
    """The steps of a run that had another world size, if this rank's share of each fits its budget."""
    own = stream.options
    stream = Stream.of(stream.examples, own, budget)
    rows = np.minimum(stream.layout.batch, np.diff(stream.layout.bounds))
    needed = int((-(-rows // own.world_size) * stream.layout.longest).max(initial=0))
    if own.budget and needed > own.budget[1]:
        raise PlanError(
            f"This position was saved with a budget of {budget.total:,} and a world size of {budget.ranks}. With "
            f"{own.world_size}, its steps need a budget of {needed:,}, not {own.budget[1]:,}. Raise it to that."
        )
    return stream
