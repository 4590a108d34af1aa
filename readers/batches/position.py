"""A position in a stream as a few JSON values, and the conditions under which it can be restored."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from featcache.format.errors import PlanError, brief, whole_number
from featcache.readers.batches.begun import Begun, BegunDigests
from featcache.readers.batches.columns import MOST_IN_A_STEP, Budget
from featcache.readers.batches.options import checked_total
from featcache.readers.batches.order import Earlier, Order
from featcache.readers.batches.segments import sorts_by_what_follows
from featcache.readers.batches.stream import Stream
from featcache.readers.plans.dataset_rows import DatasetRows
from featcache.readers.plans.picking import in_storage_order

STATE_FORMAT = 1
SAME = ("seed", "shuffle", "remainder", "bucket_by")
FLOATS = "float_lengths"
"""A state has this only if its budget's column holds floats."""
BEGUN = "begun"
"""A `Begun`, as a list. A state lacks it before the first step, and if a worker or an earlier release saved it."""


class Restored(NamedTuple):
    """Where a saved position goes on."""

    stream: Stream
    step: int
    ended: bool
    earlier: Earlier
    accepted: list[str]


class Mismatch(NamedTuple):
    text: str
    acceptable: bool = False
    """Whether the epoch can still go on with exactly the examples that it has not had."""


def state_of(
    stream: Stream, epoch: int = 0, step: int = 0, ended: bool = False, earlier: Earlier = ()
) -> dict[str, Any]:
    """A position as JSON values, the same on every rank. `ended` says that the loop over the epoch has finished."""
    options = stream.options
    examples = stream.examples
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
        # A release that cannot change the global batch refuses the list.
        "global_batch": [*map(list, earlier), options.global_batch] if earlier else options.global_batch,
        "seed": options.seed,
        "shuffle": options.shuffle,
        "remainder": options.remainder,
        "bucket_by": list(options.bucket_by),
        "budget": stream.budget and _listed(stream.budget),
        "blocks": blocks,
    } | ({FLOATS: True} if isinstance(stream.layout.unit, float) else {})


def restored(stream: Stream, saved: Mapping[str, Any], digests: BegunDigests, strict: bool) -> Restored:
    """Where a parsed state goes on in this stream; or a refusal that says why it cannot."""
    stream = _with_saved_order(stream, saved)
    *history, global_batch = (
        saved["global_batch"] if isinstance(saved["global_batch"], list) else [saved["global_batch"]]
    )
    earlier: Earlier = tuple(map(tuple, history))
    step = saved["step"]
    own = stream.options
    found = _other_options(stream, saved)
    comparable = not found and (global_batch == own.global_batch or not own.budget)
    if comparable:
        stream = _with_saved_sizes(stream, saved)
    old = stream.order(saved["epoch"]).after(earlier if comparable else ())
    if comparable and global_batch != own.global_batch:
        old = old.with_batch(global_batch)
    found += _other_plan(stream, saved, old if comparable else None, digests)
    if global_batch != own.global_batch:
        acceptable = comparable and (own.shuffle != "blocks" or step in (0, len(old)))
        found.append(Mismatch(f"global_batch was {global_batch} and is {own.global_batch}", acceptable))
    _refuse(found, strict)
    if not old.first <= step <= len(old):
        raise PlanError(f"The saved step {step:,} is past the end of an epoch. Give an unchanged state.")
    if step and saved["plan"] != stream.examples.header.fingerprint:
        _check_other_stages(stream, saved, old)
    # The epoch of a plan that has gained a stage has not ended.
    ended = saved["ended"] and step == len(old)
    if global_batch != own.global_batch and step == len(old):
        step = stream.steps
        earlier = ()
    elif global_batch != own.global_batch and step > old.first:
        earlier += ((global_batch, step),)
    return Restored(stream, step, ended, earlier, [mismatch.text for mismatch in found])


def _refuse(found: list[Mismatch], strict: bool) -> None:
    acceptable = all(mismatch.acceptable for mismatch in found)
    if not found or (acceptable and not strict):
        return
    remedy = "Use the plan and options that it was saved with (batch_size times world_size must stay the same)"
    if acceptable:
        remedy = (
            "To go on with the examples that the epoch has not had, call load_state_dict(state, strict=False)"
        )
    raise PlanError(
        f"This position cannot be restored here: {'; '.join(mismatch.text for mismatch in found)}. {remedy}, "
        "or start a new epoch without it."
    )


def _with_saved_order(stream: Stream, saved: Mapping[str, Any]) -> Stream:
    """A position that was saved over a cached dataset's rows in their storage order goes on in that order."""
    if saved["plan"] != stream.examples.header.fingerprint:
        stored = in_storage_order(stream.examples)
        if saved["plan"] == stored.header.fingerprint:
            return Stream.of(stored, stream.options, stream.budget, stream.epoch)
    return stream


def _with_saved_sizes(stream: Stream, saved: Mapping[str, Any]) -> Stream:
    """The stream with the budget and the blocks that the run began with."""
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
    return stream


def _other_plan(
    stream: Stream, saved: Mapping[str, Any], order: Order | None, digests: BegunDigests
) -> list[Mismatch]:
    """How the stages that have begun differ. `order` is the saved one over this plan, if the options allow that."""
    own = state_of(stream)
    fingerprints = [stage.fingerprint for stage in stream.examples.header.stages]
    another = (
        f"the plan is another: its fingerprint was {brief(saved['plan'])} with {brief(saved['examples'])} "
        f"examples, and is {own['plan']!r} with {own['examples']}"
    )
    moved = Mismatch("the rows are stored in another order, on which shuffle='blocks' depends")
    if saved["plan"] in fingerprints:
        stored_alike = not (saved["blocks"] and own["blocks"]) or (
            saved["blocks"][1:] == own["blocks"][1 : len(saved["blocks"])]
        )
        return [] if stored_alike else [moved]
    if BEGUN not in saved:
        if any(isinstance(source, DatasetRows) for source in stream.examples.sources):
            another += (
                ". If release 0.2.0 or an earlier one saved the position, make the plan from fc.open(path) and not "
                "from what fc.cached returns, which has its rows in another order now"
            )
        return [Mismatch(another, acceptable=saved["step"] == 0)]
    was = Begun(*saved[BEGUN])
    if order is None:
        return [] if was.fingerprint in fingerprints else [Mismatch(another)]
    now = digests.of(stream.examples, order, saved["step"])
    found = []
    if was.fingerprint not in fingerprints:
        if was.keys is None or now.keys != was.keys:
            return [Mismatch(another, acceptable=saved["step"] == 0)]
        found.append(
            Mismatch(f"{another}, but the stages that have begun have the same keys in the same order", True)
        )
    if (now.stages, now.layout) != (was.stages, was.layout) and saved["step"]:
        regrouped = Mismatch("the stages that have begun now fall into other buckets or batches")
        found.append(moved if saved["blocks"] and not (saved["budget"] or saved["bucket_by"]) else regrouped)
    return found


def _check_other_stages(stream: Stream, saved: Mapping[str, Any], order: Order) -> None:
    """Refuse the two ways in which later stages change the batches of earlier ones."""
    if (FLOATS in saved) != (FLOATS in state_of(stream)):
        raise PlanError(
            f"This position cannot be restored here: the new stages turn {saved['budget'][0]!r} from whole numbers "
            "into floats, which changes the earlier stages' batches. Round that column to integers in the new stages."
        )
    rows = 0
    for number, stage in enumerate(stream.examples.header.stages):
        rows += stage.rows
        under_way = saved["blocks"] and saved["step"] < order.steps_through(number)
        if (
            stage.fingerprint == saved["plan"]
            and under_way
            and sorts_by_what_follows(stream.examples, rows - 1)
        ):
            raise PlanError(
                "This position cannot be restored here: its plan ends in an example that fetches an empty list, "
                "which shuffle='blocks' orders by the example after it. Finish the epoch with that plan, and restore "
                "a position from its end into the plan that has more stages."
            )


def at_the_start(stream: Stream, saved: Mapping[str, Any]) -> dict[str, Any]:
    """A parsed state's options, at the start of this stream's plan."""
    own = state_of(stream)
    start = {**saved, **{name: own[name] for name in ("plan", "step", "blocks")}}
    if isinstance(start["global_batch"], list):
        start["global_batch"] = start["global_batch"][-1]
    return start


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
    match saved.get(BEGUN):
        case [stages, str(fingerprint), str() | None as keys, str(layout)]:
            saved[BEGUN] = [whole_number(stages, "The saved stage", 1, PlanError), fingerprint, keys, layout]
        case _ if BEGUN in saved:
            raise malformed
    match saved["global_batch"]:
        case [*earlier, last] if all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in earlier):
            saved["global_batch"] = [*([_size(size), _size(step)] for size, step in earlier), _size(last)]
        case size if size is not None or not saved["budget"]:
            saved["global_batch"] = _size(size)
    return saved


def _size(value: Any) -> int:
    return min(whole_number(value, "The saved global_batch", 1, PlanError), MOST_IN_A_STEP)


def _other_options(stream: Stream, saved: Mapping[str, Any]) -> list[Mismatch]:
    """The changes of options that no restore accepts."""
    own = state_of(stream)
    options = stream.options
    found = [
        f"{name} was {brief(saved[name])} and is {own[name]!r}" for name in SAME if saved[name] != own[name]
    ]
    if saved["blocks"] and options.block_rows not in (None, saved["blocks"][0]):
        found.append(f"block_rows was {saved['blocks'][0]} and is {options.block_rows}")
    was = saved["budget"] and Budget(*saved["budget"])
    # With another number of ranks the total may differ, as long as the saved steps fit it.
    elastic = was and options.budget and was.column == options.budget[0] and was.ranks != options.world_size
    if (was and was[:2]) != options.budget and not elastic:
        found.append(f"budget was {brief(was and was[:2])} and is {options.budget}")
    elif was and (was.flat, was.pad_to) != (options.flat, options.pad_to):
        found.append(f"under the budget, flat and pad_to were {was[3:]} and are {options.flat, options.pad_to}")
    return list(map(Mismatch, found))


def _listed(budget: Budget) -> list[Any]:
    """The budget's first three values; or all five under `flat` or `pad_to`, so that older releases refuse it."""
    return list(budget if budget.flat or budget.pad_to > 1 else budget[:3])
