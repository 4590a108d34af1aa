"""The examples of a saved plan (section 11)."""

import bisect
import itertools
from pathlib import Path

import numpy as np

from . import order
from .caches import Cache
from .declaration import DTYPES
from .manifests import Refused, read_list, read_manifest, require
from .tensors import convert, rounded


class Plan:
    """A sequence of examples, so that `plan[position]` is a dict of columns and fetched tensors."""

    def __init__(self, folder):
        folder = Path(folder)
        self.manifest = read_manifest(
            folder / "plan.json", "format", "examples", "sources", "fetches", "stages"
        )
        require(self.manifest["format"] == "featcache-plan", "15", "plan.json is of another format")
        for fetch in self.manifest["fetches"]:
            check_fetch(fetch, self.manifest.get("features", []))
        self.examples = read_list(folder, self.manifest["examples"], "examples")
        self.counted = self.manifest.get("counted", False)
        counts = self.examples["_steps"].to_pylist() if self.counted else [1] * len(self.examples)
        require(all((count or 0) >= 1 for count in counts), "11.9", "A _steps is null or below 1")
        # The position of the first example of each row, and the number of examples.
        self.starts = [0, *itertools.accumulate(counts)]
        self.stage_rows = [stage["rows"] for stage in self.manifest["stages"]]
        require(sum(self.stage_rows) == len(self), "11.9" if self.counted else "11.6", "Stages do not add up")
        self.sources = [open_source(folder, source) for source in self.manifest["sources"]]

    def __len__(self):
        return self.starts[-1]

    def __getitem__(self, position):
        if not 0 <= position < len(self):
            raise IndexError(position)
        row = self.row(position)
        example = {column["name"]: row[column["name"]] for column in self.manifest["columns"]}
        for fetch in self.manifest["fetches"]:
            name = fetch["name"]
            reference = [row[f"{field}:{name}"] for field in ["_row", *["_start", "_stop"] * fetch["spanned"]]]
            if reference[0] is None or not fetch["listed"]:
                value, valid = self.follow(fetch, *reference)
            else:
                found = [self.follow(fetch, *item) for item in zip(*reference, strict=True)]
                value, valid = [pair[0] for pair in found], [pair[1] for pair in found]
                if fetch["concat"]:
                    value, valid = joined(value, self.nothing(fetch)), joined(valid, np.empty(0, bool))
            example |= {name: value, f"{name}_valid": valid} if fetch.get("edge") else {name: value}
        return example

    def row(self, position):
        """The row of `examples` that describes a position, moved on to its step if the plan is counted (11.9)."""
        at = bisect.bisect_right(self.starts, position) - 1
        [row], j = self.examples.slice(at, 1).to_pylist(), position - self.starts[at]
        if self.counted:
            row["_index"] = (row["_index"] or 0) + j
            for fetch in self.manifest["fetches"]:
                name = fetch["name"]
                if fetch.get("single") and row[f"_row:{name}"] is not None:
                    part, _ = self.locate(fetch, row[f"_row:{name}"])
                    start = (row[f"_start:{name}"] or 0) + j * part["stride"]
                    row |= {f"_start:{name}": start, f"_stop:{name}": start + 1}
        return row

    def locate(self, fetch, row):
        """The part that a `_row` falls in, and its address there (11.3)."""
        for part in fetch["parts"]:
            if 0 <= row < len(self.sources[part["source"]]):
                return part, row
            row -= len(self.sources[part["source"]])
        raise Refused("11.3", f"A _row of {fetch['name']} is out of range")

    def follow(self, fetch, row, start=0, stop=None):
        """The value of one reference, and which of its steps lie inside the stored tensor."""
        if row is None:
            return None, None
        part, address = self.locate(fetch, row)
        snapshot = self.sources[part["source"]]
        value = snapshot[address][part["column"]]
        if value is None:
            return None, None
        value = convert(value, snapshot.cache.tensors[part["column"]]["dtype"], fetch["dtype"])
        return cut(fetch, value, start, stop, part["stride"]) if value.ndim else (value, None)

    def nothing(self, fetch):
        """What joining no values gives (11.4)."""
        tensors = [self.sources[part["source"]].cache.tensors[part["column"]] for part in fetch["parts"]]
        sizes = [[0 if isinstance(axis, str) else axis for axis in tensor["shape"][1:]] for tensor in tensors]
        return np.empty([0, *map(min, zip(*sizes, strict=True))], DTYPES[fetch["dtype"]])

    def epoch(self, **options):
        """The positions that one rank takes at each step. The options are those of `order.steps`."""
        return order.steps(self.stage_rows, **options)


def check_fetch(fetch, features):
    if fetch.get("edge") is not None:
        allowed = fetch["edge"] in ("repeat", "pad") and fetch["spanned"] and "edge" in features
        require(allowed, "11.7", f"{fetch['name']} cannot have this edge")
    if fetch.get("single"):
        allowed = fetch["spanned"] and not fetch["listed"] and not fetch.get("edge") and "unnest" in features
        require(allowed, "11.8", f"{fetch['name']} cannot be single")


def open_source(folder, source):
    """11.2"""
    cache = Cache(folder / source["path"])
    require(cache.manifest["uuid"] == source["uuid"], "11.2", f"{cache.folder} is another cache")
    snapshot = cache.snapshot(source["version"])
    same = all(snapshot.entry[field] == source[field] for field in ("content", "order"))
    require(same, "11.2", f"Version {source['version']} of {cache.folder} is another snapshot")
    return snapshot


def cut(fetch, value, start, stop, stride):
    """The steps of a span (11.4, 11.7 and 11.8), and whether each lies inside `value`."""
    edge, n, span = fetch.get("edge"), len(value), f"A span of {fetch['name']}"
    stop = n if stop is None else stop
    require(start is not None, "11.1", f"{span} has no start")
    require(edge or 0 <= start <= stop <= n, "11.3", f"{span} is out of range")
    require(start <= stop, "11.7", f"{span} stops before it starts")
    steps = np.arange(start, stop, stride)
    inside = (steps >= 0) & (steps < n)
    if edge == "pad":
        pad = float(fetch["pad"]) if isinstance(fetch["pad"], str) else fetch["pad"]  # 11.5
        taken = np.full((len(steps), *value.shape[1:]), rounded(np.array(pad), fetch["dtype"]))
        taken[inside] = value[steps[inside]]
    else:
        require(n or inside.all(), "11.7", f"{span} has no step to repeat")
        taken = value[steps.clip(0, n - 1)]
    if fetch.get("single"):
        require(len(steps) == 1, "11.8", f"{span} is not one step")
        return taken[0, ...], inside
    return taken, inside


def joined(values, nothing):
    return np.concatenate([value for value in values if value is not None] or [nothing])
