"""A position in a stream as a few JSON values, and the conditions under which it can be restored."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from featcache.format.errors import PlanError, brief, whole_number
from featcache.readers.batches.columns import Budget
from featcache.readers.batches.options import checked_total
from featcache.readers.batches.segments import sorts_by_what_follows
from featcache.readers.batches.stream import Stream

STATE_FORMAT = 1
SAME = ("global_batch", "seed", "shuffle", "remainder", "bucket_by")
FLOATS = "float_lengths"
"""A state has this only if its budget's column holds floats."""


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
        "budget": stream.budget and _listed(stream.budget),
        "blocks": blocks,
    } | ({FLOATS: True} if isinstance(stream.layout.unit, float) else {})


def restored(stream: Stream, saved: Mapping[str, Any]) -> tuple[Stream, bool]:
    """The stream in which a parsed state goes on, and whether its loop had ended; or a refusal that says why not."""
    if found := _differences(stream, saved):
        raise PlanError(
            f"This position cannot be restored here: {'; '.join(found)}. Use the plan and options that it was "
            "saved with (batch_size times world_size must stay the same), or start a new epoch without it."
        )
    own = stream.options
    if saved["budget"] and Budget(*saved["budget"]) != stream.budget:
        stream = Stream.of(stream.examples, own, Budget(*saved["budget"]), stream.epoch)
    if saved["blocks"] and saved["blocks"][0] != stream.block:
        stream = replace(stream, block=saved["blocks"][0])
    if stream.budget and own.budget and (needed := stream.budget_needed()):
        raise PlanError(
            f"This position was saved with a budget of {stream.budget.total:,} and a world size of "
            f"{stream.budget.ranks}. With {own.world_size}, its steps need a budget of {needed:,}, not "
            f"{own.budget[1]:,}. Raise it to that."
        )
    if saved["step"] > stream.steps:
        raise PlanError(
            f"The saved step {saved['step']:,} is past the end of an epoch. Give an unchanged state."
        )
    if saved["step"] and saved["plan"] != stream.examples.header.fingerprint:
        _check_gained_stages(stream, saved)
    # The epoch of a plan that has gained a stage has not ended.
    return stream, saved["ended"] and saved["step"] == stream.steps


def _check_gained_stages(stream: Stream, saved: Mapping[str, Any]) -> None:
    """Refuse the two ways in which later stages change the batches of earlier ones."""
    if (FLOATS in saved) != (FLOATS in state_of(stream)):
        raise PlanError(
            f"This position cannot be restored here: the new stages turn {saved['budget'][0]!r} from whole numbers "
            "into floats, which changes the earlier stages' batches. Round that column to integers in the new stages."
        )
    stages = stream.examples.header.stages
    last = [stage.fingerprint for stage in stages].index(saved["plan"])
    rows = sum(stage.rows for stage in stages[: last + 1])
    under_way = saved["blocks"] and saved["step"] < stream.order(stream.epoch).steps_through(last)
    if under_way and sorts_by_what_follows(stream.examples, rows - 1):
        raise PlanError(
            "This position cannot be restored here: its plan ends in an example that fetches an empty list, which "
            "shuffle='blocks' orders by the example after it. Finish the epoch with that plan, and restore a "
            "position from its end into the plan that has more stages."
        )


def at_the_start(stream: Stream, saved: Mapping[str, Any]) -> dict[str, Any]:
    """A parsed state's options, at the start of this stream's plan."""
    own = state_of(stream)
    return {**saved, **{name: own[name] for name in ("plan", "step", "blocks")}}


def parsed(state: Any, stream: Stream) -> dict[str, Any]:
    """`state` with the types that it was saved with: some checkpoint formats return tuples or NumPy integers."""
    malformed = PlanError(f"{brief(state)} is not a position in a stream. Give what state_dict() returned.")
    if not isinstance(state, Mapping) or "format" not in state or not hasattr(state["format"], "__index__"):
        raise malformed
    if state["format"] > STATE_FORMAT:
        raise PlanError("This position was saved by a later release. Upgrade featcache.")
    if not state_of(stream).keys() <= {*state, FLOATS}:
        raise malformed
    if "worker" in state:
        raise PlanError(
            "This is the position of one worker of a StatefulDataLoader. Restore it through such a loader with "
            "as many workers, or save with featcache.torch.Loader, whose state holds for any number."
        )
    saved = {name: list(value) if isinstance(value, tuple) else value for name, value in state.items()}
    saved["ended"] = bool(saved["ended"])
    for name in saved.keys() & {"epoch", "step", "steps"}:
        saved[name] = whole_number(saved[name], f"The saved {name}", 0, PlanError)
    match saved["budget"]:
        case [str(column), total, ranks, *packing] if len(packing) in (0, 2):
            flat, pad_to = packing or (False, 1)
            ranks, pad_to = (whole_number(n, "The saved budget", 1, PlanError) for n in (ranks, pad_to))
            budget = Budget(column, checked_total(total, "The saved budget"), ranks, bool(flat), pad_to)
            saved["budget"] = _listed(budget)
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
    if saved["blocks"] and options.block_rows not in (None, saved["blocks"][0]):
        found.append(f"block_rows was {saved['blocks'][0]} and is {options.block_rows}")
    was = saved["budget"] and Budget(*saved["budget"])
    # With another number of ranks the total may differ, as long as the saved steps fit it.
    elastic = was and options.budget and was.column == options.budget[0] and was.ranks != options.world_size
    if (was and was[:2]) != options.budget and not elastic:
        found.append(f"budget was {brief(was and was[:2])} and is {options.budget}")
    elif was and (was.flat, was.pad_to) != (options.flat, options.pad_to):
        found.append(f"under the budget, flat and pad_to were {was[3:]} and are {options.flat, options.pad_to}")
    return found


def _listed(budget: Budget) -> list[Any]:
    """Three values, unless `flat` or `pad_to` is in use. A release that lacks those then refuses the state."""
    return list(budget if budget.flat or budget.pad_to > 1 else budget[:3])
