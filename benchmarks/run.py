"""Run the benchmarks, or some sections of them, and report. `make bench` calls this.

Each section replaces its own part of results.json in the data folder. Data sets are written once and kept there.
"""

from __future__ import annotations

import argparse
import importlib
import json
import os
import platform
import subprocess
import sys
import time
from importlib import metadata
from pathlib import Path
from typing import Any

import report
from measure import Settings, in_fresh_process, keep_freed_memory

from featcache.format.memory.kernel import kernel_in_use

HERE = Path(__file__).resolve().parent
MEASURED = dict.fromkeys(["warm", "checking", "cold", "beyond", "large", "slow"], "reading")
MEASURED |= dict.fromkeys(["loaders", "busy"], "loaders") | dict.fromkeys(["row", "scale", "huge"], "scale")
MEASURED |= dict.fromkeys(["paths", "trainer", "starting"], "paths")
MEASURED |= {name: name for name in ("packing", "writing", "pushdown")}
"""Each section is the function of that name in this module."""
SCRIPTS = ["building", "plans", "stream", "batching", "shuffling", "sampling", "quantized", "object_storage"]
SCRIPTS += ["over_limits", "served", "streams", "repeating", "cached", "small_changes", "soak", "soak_sources"]
"""Programs of their own, whose output is kept as it is."""
ON_REQUEST = [
    "scale",
    "huge",
    "large",
    "cached",
    "small_changes",
    "soak",
    "served",
    "streams",
    "repeating",
    "soak_sources",
]
"""These take long, or concern only some kinds of build."""
PACKAGES = "featcache numpy pyarrow duckdb torch datasets litdata pylance mosaicml-streaming webdataset"
PACKAGES += " tensordict vortex-data array_record"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    sections = [*MEASURED, *SCRIPTS]
    parser.add_argument("--only", nargs="*", choices=sections, help="with no names, only report")
    parser.add_argument("--data", type=Path, default=HERE.parent / ".bench", help="needs 45 GB at size 1")
    parser.add_argument("--size", type=float, default=1, help="the share of the full number of rows")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.5, help="where a slow contender's pass is cut short")
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--no-chart", action="store_true")
    parser.add_argument("--publish", action="store_true", help="put the figures and the chart into docs/")
    given = parser.parse_args()
    settings = Settings(given.data.resolve(), given.size, not given.no_peers, given.rounds, given.seconds)
    settings.root.mkdir(parents=True, exist_ok=True)
    os.environ["FEATCACHE_PROGRESS"] = "0"
    path = settings.root / ("results.json" if given.size == 1 else f"results-{given.size:g}.json")
    results = json.loads(path.read_text()) if path.exists() else {}
    for section in [name for name in sections if name not in ON_REQUEST] if given.only is None else given.only:
        began = time.monotonic()
        found = _script(section) if section in SCRIPTS else in_fresh_process(_measure, section, settings)
        results |= {section: found, "machine": _machine()}
        path.write_text(json.dumps(results, indent=1))
        print(f"{section}: {time.monotonic() - began:.0f} s", file=sys.stderr)
    blocks = report.blocks(results, SCRIPTS)
    print(*(f"## {name}\n\n{text}\n" for name, text in blocks.items()), sep="\n")
    docs = HERE.parent / "docs"
    if given.publish:
        report.publish(blocks, docs / "benchmarks.md")
    if "warm" in results and not given.no_chart:
        importlib.import_module("chart").draw(
            results, (docs if given.publish else settings.root) / "benchmarks.png"
        )


def _measure(section: str, settings: Settings) -> Any:
    keep_freed_memory()
    return getattr(importlib.import_module(MEASURED[section]), section)(settings)


def _script(name: str) -> str:
    done = subprocess.run([sys.executable, HERE / f"{name}.py"], stdout=subprocess.PIPE, text=True, check=False)
    return done.stdout.strip() + (f"\nIt ended with status {done.returncode}." if done.returncode else "")


def _machine() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    model = next(
        (line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.machine()
    )
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    installed = {found.name: found.version for found in metadata.distributions()}
    versions = ", ".join(f"{name} {installed[name]}" for name in PACKAGES.split() if name in installed)
    return (
        f"{os.cpu_count()} cores of {model}, {memory:.0f} GiB. Python {platform.python_version()}, {versions}. "
        f"featcache's kernel: {kernel_in_use()}."
    )


if __name__ == "__main__":
    main()
