"""`featcache plot`: the numbers behind its charts, and the charts. No tensor is read."""

from __future__ import annotations

import io
import itertools
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from featcache.format.errors import import_extra
from featcache.format.memory.rows import Ints
from featcache.readers.display.text import safe
from featcache.readers.plans.examples import PlanExamples
from featcache.readers.snapshot.gather import references, split
from featcache.readers.snapshot.reader import SnapshotReader

PARTS = 100
PART_EXAMPLES = 1_000
DATED_ID = re.compile(r"([0-9]{16})-")
"""An id from `new_id`, which starts with the microseconds since 1970."""
MOST_PANELS = 6
MOST_SOURCES = 10
BINS = 50
STYLE = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False, "font.size": 9}


def cache_series(source: SnapshotReader) -> dict[str, Any]:
    """For each named axis, how many rows have each length; and when the rows were written."""
    lengths = {axis: Counter[int]() for axis in source.header.schema.axes}
    kept = source.kept
    start = 0
    for table in source.scalars(list(lengths)).scan() if lengths else ():
        stop = start + len(table)
        if kept is not None:
            table = table.take(kept[np.searchsorted(kept, start) : np.searchsorted(kept, stop)] - start)
        for axis, counter in lengths.items():
            for found in table[axis].drop_null().value_counts().to_pylist():
                counter[found["values"]] += found["counts"]
        start = stop
    return {
        "lengths": {axis: sorted(counter.items()) for axis, counter in lengths.items()},
        "committed": _rows_over_time(source),
    }


def _rows_over_time(source: SnapshotReader) -> list[list[float]]:
    """Pairs of [seconds since 1970, rows so far], from the file list, since upkeep removes commit manifests.

    A file's time is in the id of its commit, or after a compaction in its own name. Other programs' ids may hold none.
    """
    starts = source.files.starts
    counts = np.diff(starts if source.kept is None else np.searchsorted(source.kept, starts)).tolist()
    written = Counter[float]()
    undated = 0
    for file, rows in zip(source.files, counts, strict=True):
        if dated := DATED_ID.match(file.commit or "") or DATED_ID.match(file.path.rpartition("/")[2]):
            written[int(dated[1]) / 1e6] += rows
        else:
            undated += rows
    times = sorted(written)
    totals = itertools.accumulate(written[time] for time in times)
    return [[time, undated + total] for time, total in zip(times, totals, strict=True)]


def plan_series(examples: PlanExamples) -> dict[str, Any]:
    """For consecutive parts of a plan, each source's share and the lengths of each tensor that varies.

    The lengths are the least, the median and the greatest. A long part is represented by a random sample of its
    examples.
    """
    header = examples.header
    rng = np.random.default_rng(0)
    stages: dict[str, int] = {}
    edges = [0]
    longest = max(20, -(-len(examples) // PARTS))
    # No part lies across two stages, or it would show a mixture that neither has.
    for stage in header.stages:
        start = edges[-1]
        parts = -(-stage.rows // longest)
        if stage.name is not None:
            stages[stage.name] = start
        edges += [start + stage.rows * (at + 1) // parts for at in range(parts)]
    shares: dict[str, list[float]] = {}
    lengths: dict[str, list[Any]] = {name: [] for name, spec in header.fetches.items() if spec.ragged}
    for at, (start, stop) in enumerate(itertools.pairwise(edges)):
        indices = start + np.sort(rng.choice(stop - start, min(stop - start, PART_EXAMPLES), replace=False))
        table = examples.table.take(indices)
        if "_source" in header.scalars.names:
            for name, rows in Counter(table["_source"].drop_null().to_pylist()).items():
                shares.setdefault(name, [0.0] * (len(edges) - 1))[at] = rows / len(table)
        for name, found in lengths.items():
            found.append(np.percentile(_fetched_lengths(examples, name, table), [0, 50, 100]).tolist())
    return {"edges": edges, "stages": stages, "shares": shares, "lengths": lengths}


def _fetched_lengths(examples: PlanExamples, name: str, table: Any) -> Ints:
    """The steps that each example fetches along the first axis that can vary."""
    spec = examples.header.fetches[name]
    addresses, spans, bounds = references(name, spec, table)
    steps = np.zeros(len(addresses), np.int64)
    for number, at, own in split(spec, examples.sources, addresses):
        part = spec.parts[number]
        column = examples.sources[part.source].column(part.column)
        named = [place for place, axis in enumerate(column.tensor.shape) if isinstance(axis, str)]
        if spans is not None:
            steps[at] = spans[1][at] - spans[0][at]
        elif column.tensor.shape:
            shapes, present = column.shapes(own)
            axis = named[0] if named and not spec.cut else 0
            steps[at] = np.where(present, shapes[:, axis], 0)
        else:
            steps[at] = 1
        steps[at] = -(-steps[at] // part.stride)
    lengths: Ints = np.diff(np.concatenate([[0], np.cumsum(steps)])[bounds])
    return lengths


def draw(title: str, series: Mapping[str, Any], format: str) -> bytes:
    """One panel for each thing that `cache_series` or `plan_series` found, as the bytes of an image."""
    panels: list[partial[None]]
    lengths = list(series["lengths"].items())[: MOST_PANELS - 1]
    if "committed" in series:
        panels = [partial(_histogram, *item) for item in lengths] + [partial(_progress, series["committed"])]
    else:
        panels = [partial(_shares, series)] if series["shares"] or not lengths else []
        panels += [partial(_lengths, series, *item) for item in lengths]
    with import_extra("matplotlib", "plot").rc_context(STYLE):
        height = 0.4 + 2.5 * len(panels)
        figure = import_extra("matplotlib.figure", "plot").Figure((8, height), dpi=120, layout="constrained")
        figure.suptitle(_label(title, 90))
        for panel, axes in zip(panels, figure.subplots(len(panels), squeeze=False)[:, 0], strict=True):
            panel(axes)
        figure.savefig(image := io.BytesIO(), format=format)
    return image.getvalue()


def _histogram(axis: str, counts: Sequence[tuple[int, int]], axes: Any) -> None:
    if not counts:
        return _note(axes, f"No row has the axis {_label(axis)}.")
    lengths, rows = np.array(counts).T
    # Each bar covers the same number of whole lengths, or some would be taller for no reason.
    step = -(-(lengths[-1] - lengths[0] + 1) // BINS)
    axes.hist(lengths, np.arange(lengths[0], lengths[-1] + step + 1, step) - 0.5, weights=rows)
    median = lengths[np.searchsorted(np.cumsum(rows), rows.sum() / 2)]
    axes.set_title(
        f"Lengths of {_label(axis)}: {lengths[0]:,} to {lengths[-1]:,}, median {median:,}", loc="left"
    )
    axes.set(xlabel=_label(axis), ylabel="rows")
    return _whole(axes.xaxis, axes.yaxis)


def _progress(committed: Sequence[tuple[float, int]], axes: Any) -> None:
    if not committed:
        return _note(axes, "No row has a known time of writing.")
    times, rows = np.array(committed).T
    span = times[-1] - times[0]
    unit, seconds = ("hours", 3600) if span > 7200 else ("minutes", 60) if span > 120 else ("seconds", 1)
    axes.step((times - times[0]) / seconds, rows, where="post", marker=("." if len(rows) <= BINS else ""))
    began = np.datetime64(int(times[0]), "s")
    axes.set_title("When the current rows were written", loc="left")
    axes.set(xlabel=f"{unit} since the first commit, at {began} UTC", ylabel="rows", ylim=(0, None))
    axes.set_xlim(np.array([-0.02, 1.02]) * (span / seconds or 1))
    return _whole(axes.yaxis)


def _shares(series: Mapping[str, Any], axes: Any) -> None:
    ranked = sorted(series["shares"].items(), key=lambda item: -sum(item[1]))
    if not ranked:
        return _note(axes, "This plan mixes no sources, and its examples do not vary in length.")
    if rest := [shares for _, shares in ranked[MOST_SOURCES - 1 :] if len(ranked) > MOST_SOURCES]:
        ranked[MOST_SOURCES - 1 :] = [(f"{len(rest)} others", np.sum(rest, axis=0))]
    below = np.zeros(len(series["edges"]) - 1)
    areas = []
    for _, shares in ranked:
        areas.append(axes.stairs(below + shares, series["edges"], baseline=below, fill=True))
        below = below + shares
    # Before 3.10, matplotlib leaves out a label that starts with an underscore.
    labels = [f" {_label(name)}" for name, _ in ranked]
    axes.legend(areas, labels, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    axes.set(ylabel="share of examples", ylim=(0, 1))
    return _along(series, "Sources", axes)


def _lengths(series: Mapping[str, Any], name: str, found: Sequence[Sequence[float]], axes: Any) -> None:
    if not found:
        return _note(axes, "This plan has no examples.")
    least, median, greatest = np.array(found).T
    axes.stairs(greatest, series["edges"], baseline=least, fill=True, alpha=0.25, color="C0", label="range")
    axes.stairs(median, series["edges"], baseline=None, color="C0", linewidth=1.5, label="median")
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    axes.set(ylabel="steps", ylim=(0, greatest.max() * 1.05 + 0.1))
    return _along(series, f"Length of {_label(name)}", axes)


def _along(series: Mapping[str, Any], title: str, axes: Any) -> None:
    axes.set_title(f"{title} along the plan's order", loc="left")
    axes.set(xlabel="position", xlim=(0, series["edges"][-1]))
    _whole(axes.xaxis)
    for name, start in list(series["stages"].items())[:BINS]:
        axes.axvline(start, color="black", linewidth=0.8, linestyle=":")
        place = {"xycoords": ("data", "axes fraction"), "xytext": (4, -4), "textcoords": "offset points"}
        axes.annotate(
            _label(name), (start, 1), va="top", bbox={"color": "white", "alpha": 0.7, "pad": 1}, **place
        )


def _whole(*scales: Any) -> None:
    for scale in scales:
        scale.get_major_locator().set_params(integer=True)
        scale.set_major_formatter("{x:,.0f}")


def _note(axes: Any, text: str) -> None:
    axes.text(0.5, 0.5, text, ha="center", transform=axes.transAxes)
    axes.set_axis_off()


def _label(text: str, widest: int = 30) -> str:
    text = safe(text)
    return text if len(text) <= widest else "..." + text[3 - widest :]
