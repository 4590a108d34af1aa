"""What the adapters accept as a plan."""

from __future__ import annotations

import os
from typing import Any

from featcache._plan import Plan
from featcache._snapshot import Snapshot, open
from featcache.format.errors import PlanError, brief
from featcache.format.manifests.plan_file import MANIFEST
from featcache.format.storage.locations import Location, Options, open_store

Source = Plan | Snapshot | Location


def plan_of(source: Any, choices: dict[str, Any], options: Options, follow_links: bool = False) -> Plan:
    """The plan for a plan, a snapshot or the path of either. `choices` are arguments for `Snapshot.plan`."""
    if isinstance(source, str | os.PathLike):
        saved = open_store(source, options, follow_links=follow_links).has(MANIFEST)
        source = (Plan.load if saved else open)(source, storage_options=options, follow_links=follow_links)
    if isinstance(source, Snapshot):
        return source.plan(**choices)
    if not isinstance(source, Plan):
        raise PlanError(f"{brief(source)} is not a plan, a snapshot or the path of one.")
    if given := [name for name, value in choices.items() if value is not None]:
        raise PlanError(
            f"A plan has chosen its rows and columns already. Leave out {given[0]}=, or make another plan."
        )
    return source
