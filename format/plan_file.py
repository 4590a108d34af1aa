"""What a plan is, apart from its examples, and the folder in which it is saved."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import pyarrow as pa

from featcache.format import documents
from featcache.format.documents import typed
from featcache.format.errors import PlanError
from featcache.format.lists import ListFile, ListReader, write_list
from featcache.format.rows import Ints
from featcache.format.scalars import type_from_json, type_to_json
from featcache.format.storage import Store
from featcache.format.tensor import dtype_name

MANIFEST = "plan.json"
GROUP_ROWS = 32_768
AGAIN = "Restore it from a copy, or make and save the plan again."


@dataclass(frozen=True, slots=True)
class Part:
    """A tensor column of one of the plan's sources."""

    source: int
    column: str
    stride: int = 1


@dataclass(frozen=True, slots=True)
class Reading:
    """How one output is fetched. Its references count rows through the sources of its parts, in order."""

    parts: tuple[Part, ...]
    dtype: str
    pad: int | float = 0
    ragged: bool = False
    """Whether shapes can differ between examples, so that batches carry them."""
    spanned: bool = False
    listed: bool = False
    concat: bool = False

    @property
    def cut(self) -> bool:
        """Whether the first axis can have another size than is stored."""
        return self.spanned or self.concat or any(part.stride > 1 for part in self.parts)


@dataclass(frozen=True, slots=True)
class Stage:
    name: str | None
    rows: int
    fingerprint: str
    """Of the plan up to the end of this stage."""


@dataclass(frozen=True, slots=True)
class Drawn:
    """How far a mixture has gone through one of its plans."""

    rows: int
    seed: int
    fingerprint: str


@dataclass(frozen=True, slots=True)
class Outline:
    scalars: pa.Schema
    readings: dict[str, Reading]
    stages: list[Stage]
    drawn: dict[str, Drawn] = field(default_factory=dict)
    sql: str | None = None
    """For information. It is never run."""

    @property
    def fingerprint(self) -> str:
        return self.stages[-1].fingerprint

    @property
    def stored(self) -> pa.Schema:
        """The columns of the table of examples."""
        hidden = [
            (column, pa.list_(pa.int64()) if reading.listed else pa.int64())
            for name, reading in self.readings.items()
            for column in reference_columns(name, reading)
        ]
        return pa.schema([*self.scalars, *hidden])


@dataclass(frozen=True, slots=True)
class Named:
    """A snapshot, as a saved plan names it."""

    name: str
    path: str
    uuid: str
    version: int
    content: str
    order: str


def reference_columns(name: str, reading: Reading) -> list[str]:
    return [f"_{role}:{name}" for role in (("row", "start", "stop") if reading.spanned else ("row",))]


def reference_array(flat: Ints, bounds: Ints | None = None, absent: pa.Array = None) -> pa.Array:
    """A hidden column, in which -1 becomes null. With `bounds` it holds a list for each example."""
    values = pa.array(flat, mask=flat < 0 if flat.min(initial=0) < 0 else None)
    return values if bounds is None else pa.LargeListArray.from_arrays(bounds, values, mask=absent)


def write_plan(store: Store, outline: Outline, sources: Sequence[Named], tables: Iterable[pa.Table]) -> bool:
    """Examples first, manifest last. False if the folder already has a plan."""
    examples = write_list(store, outline.stored, tables, folder="examples", group_rows=GROUP_ROWS)
    fetches = [
        {
            "name": name,
            **asdict(reading),
            "pad": reading.pad if math.isfinite(reading.pad) else str(reading.pad),
        }
        for name, reading in outline.readings.items()
    ]
    document = {
        "format": "featcache-plan",
        "format_version": documents.FORMAT_VERSION,
        "features": [],
        "examples": asdict(examples),
        "columns": [{"name": column.name, "type": type_to_json(column.type)} for column in outline.scalars],
        "sources": [asdict(source) for source in sources],
        "fetches": fetches,
        "stages": [asdict(stage) for stage in outline.stages],
        "drawn": {name: asdict(drawn) for name, drawn in outline.drawn.items()},
        "sql": outline.sql,
    }
    if store.publish(MANIFEST, documents.dump(document)):
        return True
    store.delete(examples.path)
    return False


def read_plan(store: Store) -> tuple[Outline, list[Named], ListReader]:
    try:
        document = documents.load(store, MANIFEST, AGAIN)
    except FileNotFoundError:
        raise PlanError(
            f"{store.url} is not a saved plan: it has no {MANIFEST}. Check the path; if plan.save was "
            "interrupted, call it again."
        ) from None
    with documents.parsing(store, MANIFEST, AGAIN):
        if document.get("format") != "featcache-plan":
            raise PlanError(f"{store.url} is not a saved plan: its {MANIFEST} is another program's.")
        sources = [_fields(Named, source, version=int) for source in document["sources"]]
        if any("\0" in source.path for source in sources):
            raise ValueError("the path of a source holds a NUL")
        outline = Outline(
            pa.schema([(typed(c["name"], str), type_from_json(c["type"])) for c in document["columns"]]),
            {typed(fetch["name"], str): _reading(fetch, len(sources)) for fetch in document["fetches"]},
            [_stage(stage) for stage in document["stages"]],
            {name: _fields(Drawn, drawn, rows=int, seed=int) for name, drawn in document["drawn"].items()},
            document.get("sql"),
        )
        examples = ListFile.from_json(document["examples"], "examples")
        if not outline.stages or sum(stage.rows for stage in outline.stages) != examples.rows:
            raise ValueError("its stages do not add up to its examples")
        if not outline.stored.names or len(outline.readings) < len(document["fetches"]):
            raise ValueError("it has no columns, or two fetches of one name")
    return outline, sources, ListReader(store, examples, outline.stored, AGAIN)


def _fields(kind: Any, document: Any, **types: type) -> Any:
    """A dataclass whose fields are text unless `types` says otherwise."""
    return kind(*(typed(document[name], types.get(name, str)) for name in kind.__dataclass_fields__))


def _stage(document: Any) -> Stage:
    name = None if document["name"] is None else typed(document["name"], str)
    return Stage(name, typed(document["rows"], int), typed(document["fingerprint"], str))


def _reading(document: Any, sources: int) -> Reading:
    parts = tuple(_fields(Part, part, source=int, stride=int) for part in document["parts"])
    flags = {name: typed(document[name], bool) for name in ("ragged", "spanned", "listed", "concat")}
    if (
        not parts
        or any(p.source >= sources or not p.stride for p in parts)
        or flags["concat"] > flags["listed"]
    ):
        raise ValueError(f"its fetch {document['name']!r} is impossible")
    pad = document["pad"]
    return Reading(parts, dtype_name(document["dtype"]), pad if isinstance(pad, int) else float(pad), **flags)
