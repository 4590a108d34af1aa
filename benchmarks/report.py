"""Results as Markdown tables, and their places in docs/benchmarks.md."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from targets import FIRST_BATCHES, PATHS, STEPS, Target, growth_targets, is_peer, peer_targets, targets


def blocks(results: dict[str, Any], scripts: Sequence[str]) -> dict[str, str]:
    """By name, for the sections that have results."""
    found = {"machine": results.get("machine", "")}
    for name in [name for name in ("warm", "cold", "beyond", "large", "slow", "loaders") if name in results]:
        found[name] = _rates(_only(results[name], lambda one: not is_peer(one)), "rate")
        if any(map(is_peer, itertools.chain(*results[name].values()))):
            peers = _only(results[name], lambda one: is_peer(one) or one in ("featcache", "memmap"))
            found[f"{name}-peers"] = _rates(peers, "rate")
    if warm := results.get("warm"):
        shown = ("memmap", "featcache", "featcache, 1,000 files")
        found["first"] = _rates(_only(warm, shown.__contains__), "first")
    if paths := results.get("paths", {}) | results.get("trainer", {}) | results.get("starting", {}):
        found["paths"] = _paths(paths)
    if packing := results.get("packing"):
        found["packing"] = _rates(packing, "rate")
    if writing := results.get("writing"):
        found["writing"] = _table(
            [
                "",
                "raw write, MB/s",
                "featcache, MB/s",
                "data files / tensor bytes",
                "whole cache / tensor bytes",
            ],
            (
                [
                    name,
                    number(w["raw"] / 1e6),
                    number(w["featcache"] / 1e6),
                    f"{w['files']:.3f}",
                    f"{w['cache']:.3f}",
                ]
                for name, w in writing.items()
            ),
        )
    for name in ("scale", "huge"):
        if by_rows := results.get(name):
            found[name] = _table(
                ["", *(f"{int(rows):,} rows" for rows in by_rows)],
                (
                    [what, *(_costs(at[step]) for at in by_rows.values())]
                    for step, what in (STEPS | FIRST_BATCHES).items()
                ),
            )
    printed = {name: results[name] for name in scripts if name in results}
    found |= {name: text if text.startswith("|") else f"```text\n{text}\n```" for name, text in printed.items()}
    every = list(targets(results))
    if by_workload := [target for target in every if target.workload]:
        found["targets"] = _targets(by_workload)
    if others := [target for target in every if not target.workload]:
        found["other-targets"] = _targets(others)
    if against_peers := list(peer_targets(results)):
        found["peer-targets"] = _targets(against_peers)
    if growth := list(growth_targets(results)):
        found["growth"] = _targets(growth)
    return found


def _only(by_workload: dict[str, Any], shown: Callable[[str], bool]) -> dict[str, Any]:
    return {name: {one: by[one] for one in by if shown(one)} for name, by in by_workload.items()}


def _paths(by_path: dict[str, Any]) -> str:
    names, rows = ["featcache", "by hand", "Hugging Face datasets"], []
    for path, found in by_path.items():
        what, bound = PATHS[path]
        target = Target(what, found["featcache"]["rate"] / found["by hand"]["rate"], "≥", bound)
        rates = [number(found[name]["rate"]) if name in found else "" for name in names]
        rows.append([what, *rates, _judged(target), f"≥ {bound:g}"])
    return _table(["", *names, "featcache / by hand", "target"], rows)


def _judged(target: Target) -> str:
    """A miss is in bold, and says so."""
    figure = number(target.measured, 4 if 1 < target.bound < 1.1 else 3)
    return figure if target.met else f"**{figure}, missed**"


def _targets(every: list[Target]) -> str:
    """A row for each target, and a column for each workload."""
    columns = list(dict.fromkeys(target.workload for target in every))
    rows: dict[tuple[str, str], dict[str, str]] = {}
    for target in every:
        row = rows.setdefault((target.what, f"{target.sign} {target.bound:g}"), {})
        row[target.workload] = _judged(target)
    head = ["", "target", *(name or "measured" for name in columns)]
    return _table(head, ([*label, *(row.get(name, "") for name in columns)] for label, row in rows.items()))


def publish(found: dict[str, str], page: Path) -> None:
    """Replace what lies between each pair of marks `<!-- NAME -->` and `<!-- end -->`."""

    def filled(match: re.Match[str]) -> str:
        return f"<!-- {match[1]} -->\n{found[match[1]]}\n<!-- end -->" if match[1] in found else match[0]

    text = page.read_text(encoding="utf-8")
    page.write_text(re.sub(r"<!-- (\S+) -->\n.*?<!-- end -->", filled, text, flags=re.DOTALL), encoding="utf-8")


def number(value: float, digits: int = 3) -> str:
    return f"{float(f'{value:.{digits}g}'):,.10g}"


def _costs(step: dict[str, float]) -> str:
    return f"{number(step['seconds'])} s, {number(step['bytes'] / 1e6)} MB"


def _rates(by_workload: dict[str, Any], figure: str) -> str:
    """Thousands of examples a second."""
    names = dict.fromkeys(name for found in by_workload.values() for name in found)
    return _table(
        ["", *by_workload],
        (
            [name, *(number(by[name][figure] / 1e3) if name in by else "" for by in by_workload.values())]
            for name in names
        ),
    )


def _table(head: list[str], rows: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (head, ["---", *["--:"] * (len(head) - 1)], *rows))
