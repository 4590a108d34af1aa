"""`fc.mix` and `fc.stages`."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

from featcache._plan import Plan
from featcache.format.errors import PlanError, brief, whole_number
from featcache.readers.plans.examples import PlanExamples
from featcache.readers.plans.mixing import mixed, staged


def mix(
    plans: Mapping[str, tuple[Plan, float]], *, rows: int, seed: int = 0, after: Plan | None = None
) -> Plan:
    """`rows` examples drawn from the plans by weight, with exact counts and evenly interleaved.

    Each plan is drawn in a shuffled order, and in a new one when it runs out. With `after`, an earlier mixture,
    a plan of the same name goes on where it left off there. The column `_source` holds the names.
    """
    weighted = {}
    for name, pair in _named(plans, '{"a": (plan, 0.7), ...}').items():
        plan, weight = pair if isinstance(pair, tuple | list) and len(pair) == 2 else (pair, None)
        if not isinstance(weight, numbers.Real) or not 0 <= float(weight) < math.inf:
            raise PlanError(
                f"The weight of {name!r} is {brief(weight)}. Give (plan, weight), with a weight of 0 or more."
            )
        # As written: 0.1 is a tenth.
        weighted[name] = _examples(plan, repr(name)), Fraction(str(weight + 0))
    if not any(weight for _, weight in weighted.values()):
        raise PlanError("All weights are 0. Give some plan a weight above 0.")
    before = {} if after is None else _examples(after, "after").header.drawn
    return Plan(
        mixed(
            weighted, whole_number(rows, "rows", 0, PlanError), whole_number(seed, "seed", 0, PlanError), before
        )
    )


def stages(plans: Mapping[str, Plan]) -> Plan:
    """The plans one after the other, named in the column `_stage`. Shuffles and batches stay inside a stage.

    Appending a stage leaves the steps of the earlier ones, and positions saved in them, as they were.
    """
    return Plan(
        staged({name: _examples(plan, repr(name)) for name, plan in _named(plans, '{"S1": plan, ...}').items()})
    )


def _named(plans: Any, form: str) -> Mapping[str, Any]:
    if not isinstance(plans, Mapping) or not plans or not all(isinstance(name, str) for name in plans):
        raise PlanError(f"Expected one or more plans by name, like {form}, not {brief(plans)}.")
    return plans


def _examples(plan: Any, what: str) -> PlanExamples:
    if not isinstance(plan, Plan):
        raise PlanError(f"{what} is {brief(plan)}, not a plan. Make one with snapshot.plan() or fc.plan().")
    return plan._examples
