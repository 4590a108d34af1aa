"""Results as Markdown tables, and their places in docs/benchmarks.md."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from targets import FIRST_BATCHES, STEPS, scales, targets


def blocks(results: dict[str, Any], scripts: Sequence[str]) -> dict[str, str]:
    """By name, for the sections that have results."""
    found = {"machine": results.get("machine", "")}
    if "warm" in results:
        found |= {"warm": _rates(results["warm"], "rate"), "first": _rates(results["warm"], "first")}
    if cold := results.get("cold"):
        plain = {name: {"rate": by["featcache, blocks"]["sequential"]} for name, by in cold.items()}
        found["cold"] = _rates(
            {name: {"sequential read": plain[name]} | by for name, by in cold.items()}, "rate"
        )
        found["start"] = _rates(cold, "start")
    for workers, by_workload in sorted(results.get("loaders", {}).items()):
        found[f"workers-{workers}"] = _rates(by_workload, "rate")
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
    if by_rows := scales(results):
        found["scale"] = _table(
            ["", *(f"{rows:,} rows" for rows in by_rows)],
            (
                [what, *(_costs(at[step]) for at in by_rows.values())]
                for step, what in (STEPS | FIRST_BATCHES).items()
            ),
        )
    found |= {name: f"```text\n{results[name]}\n```" for name in scripts if name in results}
    found["targets"] = _table(
        ["", "measured", "target", ""],
        (
            [
                t.what,
                number(t.measured, 4 if 1 < t.bound < 1.2 else 3),
                f"{t.sign} {t.bound:g}",
                "met" if t.met else "**missed**",
            ]
            for t in targets(results)
        ),
    )
    return found


def publish(found: dict[str, str], page: Path) -> None:
    """Replace what lies between each pair of marks `<!-- NAME -->` and `<!-- end -->`."""

    def filled(match: re.Match[str]) -> str:
        return f"<!-- {match[1]} -->\n{found[match[1]]}\n<!-- end -->" if match[1] in found else match[0]

    text = page.read_text(encoding="utf-8")
    page.write_text(re.sub(r"<!-- (\S+) -->\n.*?<!-- end -->", filled, text, flags=re.DOTALL), encoding="utf-8")


def number(value: float, digits: int = 3) -> str:
    return f"{float(f'{value:.{digits}g}'):,g}"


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
