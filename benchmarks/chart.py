"""The chart of docs/benchmarks.md."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from report import number
from targets import is_peer

COLOURS = {"featcache": "#1f6fb5", "featcache, blocks": "#8dbbe3", "memmap": "#444444"}
PEER_COLOUR = "#b9b9b9"
WORKLOADS = ("pooled", "clips", "patches")


def draw(results: dict[str, Any], path: Path) -> None:
    rows = {"In memory": results["warm"], "4 times memory": results.get("beyond")}
    rows = {title: found for title, found in rows.items() if found}
    figure = Figure((11, 0.5 + 3.3 * len(rows)), layout="constrained")
    figure.suptitle("Shuffled, collated batches: thousands of examples a second")
    grid = figure.subplots(len(rows), len(WORKLOADS), sharey="row", squeeze=False)
    for line, (title, by_workload) in zip(grid, rows.items(), strict=True):
        for axes, workload in zip(line, WORKLOADS, strict=True):
            found = by_workload[workload]
            names = [name for name in by_workload[WORKLOADS[0]] if name in COLOURS or is_peer(name)][::-1]
            rates = [found[name]["rate"] / 1e3 if name in found else 0 for name in names]
            bars = axes.barh(names, rates, color=[COLOURS.get(name, PEER_COLOUR) for name in names])
            axes.bar_label(
                bars, [number(rate) if rate else "not applicable" for rate in rates], padding=3, fontsize=9
            )
            axes.set(xticks=[], xlim=(0, 1.2 * max(rates)))
            axes.set_title(f"{title}: {workload}", loc="left", fontsize=10, fontweight="bold")
            axes.tick_params(length=0)
            axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=110)
