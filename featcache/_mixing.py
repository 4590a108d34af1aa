"""`fc.mix` and `fc.stages`."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

from featcache._plan import Plan
from featcache.format.errors import PlanError, brief, choices, some, whole_number
from featcache.format.manifests.plan_file import MixProgress
from featcache.readers.plans.examples import PlanExamples
from featcache.readers.plans.mixing import mixed, staged
from featcache.readers.plans.union import Union


def mix(
    plans: Mapping[str, tuple[Plan, float]],
    *,
    rows: int | None = None,
    budget: tuple[str, float] | None = None,
    seed: int = 0,
    start: Plan | Mapping[str, int] | None = None,
    after: Plan | None = None,
    allow_mixed_identity: bool = False,
) -> Plan:
    """A plan that draws from several plans by weight, and interleaves them evenly.

    Each plan is drawn in a shuffled order, and in a new one when it runs out. The column `_source` says which
    plan an example came from. Give either `rows` or `budget`.

    Args:
        plans: A plan and its weight for each name, as in `{"web": (web, 0.7), "code": (code, 0.3)}`.
        rows: How many examples to draw. The weights are then shares of the examples.
        budget: A column and a total, such as `("T", 100_000)`. The weights are then shares of that total. Each
            plan comes within one example of its share, and the total is never exceeded.
        seed: Chooses the order in which each plan is drawn.
        start: An earlier mixture. A plan of the same name goes on where it stopped there, under the seed that it
            began with. Or, for each name, how many examples have been drawn so far under this `seed`.
        after: An older spelling of `start`.
        allow_mixed_identity: Say that it is meant if one tensor comes from caches of different identities.
            Otherwise that is refused, since the features of two encoders are rarely comparable.
    """
    sources = {}
    weights = {}
    for name, pair in _named(plans, '{"a": (plan, 0.7), ...}').items():
        plan, weight = pair if isinstance(pair, tuple | list) and len(pair) == 2 else (pair, None)
        if (exact := _amount(weight)) is None:
            raise PlanError(
                f"The weight of {name!r} is {brief(weight)}. Give (plan, weight), with a weight of 0 or more."
            )
        sources[name] = _examples(plan, repr(name))
        weights[name] = exact
    if not any(weights.values()):
        raise PlanError("All weights are 0. Give some plan a weight above 0.")
    column, total = _size(rows, budget)
    seed = whole_number(seed, "seed", 0, PlanError)
    before = _progress(start, after, sources, seed)
    _refuse_renamed(sources, before)
    return Plan(mixed(_union(sources, "_source", allow_mixed_identity), weights, column, total, seed, before))


def stages(plans: Mapping[str, Plan], *, allow_mixed_identity: bool = False) -> Plan:
    """A plan of several plans, one after the other. Shuffles and batches stay inside a stage.

    Appending a stage leaves the steps of the earlier ones, and positions saved in them, as they were.

    Args:
        plans: The plan of each stage, by the name that its examples get in the column `_stage`.
        allow_mixed_identity: Say that it is meant if one tensor comes from caches of different identities.
    """
    sources = {name: _examples(plan, repr(name)) for name, plan in _named(plans, '{"S1": plan, ...}').items()}
    return Plan(staged(_union(sources, "_stage", allow_mixed_identity)))


def _union(plans: Mapping[str, PlanExamples], label: str, allow_mixed_identity: bool) -> Union:
    union = Union(plans, label)
    if not allow_mixed_identity and (found := union.mixed_identities()):
        name, caches = next(iter(found.items()))
        identities = "; ".join(f"{cache.url} has {brief(cache.identity, 300)}" for cache in caches[:3])
        raise PlanError(
            f"The tensor {name!r} comes from caches of different identities, so different encoders may have made "
            f"it: {identities}. If that is meant, pass allow_mixed_identity=True."
        )
    return union


def _refuse_renamed(plans: Mapping[str, PlanExamples], before: Mapping[str, MixProgress]) -> None:
    """Refuse a plan that returns under a new name. Each name has its own shuffle, so examples would repeat."""
    gone = {drawn.fingerprint: name for name, drawn in before.items() if drawn.rows and name not in plans}
    for name, plan in plans.items():
        if name not in before and (old := gone.get(plan.header.fingerprint)) is not None:
            raise PlanError(
                f"{name!r} is the plan that an earlier mixture drew from as {old!r}, and would start afresh under "
                f"its new name. Call it {old!r}. If a fresh start is meant, also list {old!r} with a weight of 0."
            )


def _amount(value: Any) -> Fraction | None:
    """A finite number of 0 or more as an exact fraction of its decimal text, so that 0.1 is a tenth. Else None."""
    real = isinstance(value, numbers.Real)
    return Fraction(str(value + 0)) if real and 0 <= value < math.inf else None


def _size(rows: Any, budget: Any) -> tuple[str | None, Fraction]:
    """The column that the mixture's size counts, or None if it counts examples, and the size."""
    if (rows is None) == (budget is None):
        raise PlanError('A mixture needs one size. Pass either rows=1000 or budget=("T", 100_000).')
    if budget is None:
        return None, Fraction(whole_number(rows, "rows", 0, PlanError))
    match budget:
        case [str(column), total] if column and (exact := _amount(total)) is not None:
            return column, exact
    raise PlanError(f'budget is {brief(budget)}. Give a column and a total of 0 or more, like ("T", 100_000).')


def _progress(
    start: Any, after: Any, plans: Mapping[str, PlanExamples], seed: int
) -> Mapping[str, MixProgress]:
    """How far earlier mixtures have drawn from each plan."""
    if start is None:
        return {} if after is None else _examples(after, "after").header.drawn
    if after is not None:
        raise PlanError("after= is an older spelling of start=. Pass only one of them.")
    if isinstance(start, Plan) and start._examples.header.drawn:
        return start._examples.header.drawn
    if not isinstance(start, Mapping):
        raise PlanError(
            f"start is {brief(start)}, which is not a whole mixture. Give what fc.mix returned, or a dict of how "
            "many examples each plan has given so far."
        )
    if unknown := [name for name in start if name not in plans]:
        raise PlanError(
            f"start names {some(unknown)}, which this mixture lacks; to pause a plan, give it a weight of 0. "
            f"{choices(unknown[0], plans)}"
        )
    return {
        name: MixProgress(
            whole_number(rows, f"start[{name!r}]", 0, PlanError), seed, plans[name].header.fingerprint
        )
        for name, rows in start.items()
    }


def _named(plans: Any, form: str) -> Mapping[str, Any]:
    if not isinstance(plans, Mapping) or not plans or not all(isinstance(name, str) for name in plans):
        raise PlanError(f"Expected one or more plans by name, like {form}, not {brief(plans)}.")
    return plans


def _examples(plan: Any, what: str) -> PlanExamples:
    if not isinstance(plan, Plan):
        raise PlanError(f"{what} is {brief(plan)}, not a plan. Make one with snapshot.plan() or fc.plan().")
    return plan._examples
