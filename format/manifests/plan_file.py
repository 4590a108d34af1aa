"""What a plan is, apart from its examples, and the folder in which it is saved."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import pyarrow as pa
import xxhash

from featcache.format.errors import PlanError
from featcache.format.manifests import documents
from featcache.format.manifests.documents import typed
from featcache.format.manifests.lists import ListFile, ListReader, write_list
from featcache.format.memory.rows import Ints
from featcache.format.scalars import type_from_json, type_to_json
from featcache.format.storage.store import Store
from featcache.format.tensor import dtype_name

MANIFEST = "plan.json"
GROUP_ROWS = 32_768
EDGES = ("repeat", "pad")
MOST_STEPS_OUTSIDE = 1_000_000
"""How far a span with an edge may reach outside its row."""
INDEX = "_index"
"""In an unnested plan, the column that counts the steps of each tensor from 0."""
STEPS = "_steps"
AGAIN = "Restore it from a copy, or make and save the plan again."


@dataclass(frozen=True, slots=True)
class FetchColumn:
    """A tensor column of one of the plan's sources."""

    source: int
    column: str
    stride: int = 1


@dataclass(frozen=True, slots=True)
class FetchSpec:
    """How one tensor of an example is fetched.

    Its references number the rows of all its parts, one part's source after the other.
    """

    parts: tuple[FetchColumn, ...]
    dtype: str
    pad: int | float = 0
    ragged: bool = False
    """Whether shapes can differ between examples, so that batches carry them."""
    spanned: bool = False
    listed: bool = False
    concat: bool = False
    edge: str | None = None
    """One of `EDGES` if a span may reach outside its row."""
    single: bool = False
    """Whether the span is one step, whose axis is dropped."""

    @property
    def cut(self) -> bool:
        """Whether the first axis can have another size than is stored."""
        return self.spanned or self.concat or any(part.stride > 1 for part in self.parts)


@dataclass(frozen=True, slots=True)
class Stage:
    name: str | None
    rows: int
    fingerprint: str
    """The fingerprint of the plan up to the end of this stage."""


@dataclass(frozen=True, slots=True)
class MixProgress:
    """How far a mixture has gone through one of its plans."""

    rows: int
    seed: int
    fingerprint: str


@dataclass(frozen=True, slots=True)
class PlanHeader:
    scalars: pa.Schema
    fetches: dict[str, FetchSpec]
    stages: list[Stage]
    drawn: dict[str, MixProgress] = field(default_factory=dict)
    sql: str | None = None
    """The query that made the plan. It is only shown, and never run again."""

    @property
    def fingerprint(self) -> str:
        return self.stages[-1].fingerprint

    @property
    def stored(self) -> pa.Schema:
        """The columns of the table of examples."""
        hidden = [
            (column, pa.list_(pa.int64()) if spec.listed else pa.int64())
            for name, spec in self.fetches.items()
            for column in reference_columns(name, spec)
        ]
        return pa.schema([*self.scalars, *hidden])

    @property
    def counted(self) -> pa.Schema:
        """The columns of a table in which each row stands for several consecutive steps."""
        return self.stored.append(pa.field(STEPS, pa.int64()))


@dataclass(frozen=True, slots=True)
class SnapshotRef:
    """A snapshot, as a saved plan names it."""

    name: str
    path: str
    uuid: str
    version: int
    content: str
    order: str


def reference_columns(name: str, spec: FetchSpec) -> list[str]:
    return [f"_{role}:{name}" for role in (("row", "start", "stop") if spec.spanned else ("row",))]


def reference_array(
    flat: Ints, bounds: Ints | None = None, absent: pa.Array = None, *, signed: bool = False
) -> pa.Array:
    """A hidden column, in which -1 becomes null unless it is `signed`. With `bounds` it holds lists."""
    values = pa.array(flat, mask=flat < 0 if not signed and flat.min(initial=0) < 0 else None)
    return values if bounds is None else pa.LargeListArray.from_arrays(bounds, values, mask=absent)


def write_plan(
    store: Store,
    header: PlanHeader,
    sources: Sequence[SnapshotRef],
    tables: Iterable[pa.Table],
    *,
    counted: bool,
    skips: bool,
) -> bool:
    """Write the examples and then the manifest. Returns False if the folder already has a plan.

    `counted` says that the tables have the column `_steps`, and `skips` that a source has skipped keys.
    """
    schema = header.counted if counted else header.stored
    specs = header.fetches.values()
    examples = write_list(store, schema, tables, folder="examples", group_rows=GROUP_ROWS)
    features = {"edge": any(spec.edge for spec in specs), "unnest": any(spec.single for spec in specs)}
    features[documents.SKIPS] = skips
    document = {
        "format": "featcache-plan",
        "format_version": documents.FORMAT_VERSION,
        "features": [name for name, used in features.items() if used],
        "examples": asdict(examples),
        "sources": [asdict(source) for source in sources],
        **_described(header, counted),
        "seal": _seal(header, sources, counted),
        "sql": header.sql,
    }
    if store.publish(MANIFEST, documents.dump(document)):
        return True
    store.delete(examples.path)
    return False


def _described(header: PlanHeader, counted: bool) -> dict[str, Any]:
    """The manifest's fields that say how to read the examples. The fields of an unused feature are left out."""
    fetches = [
        {
            "name": name,
            **{key: value for key, value in asdict(spec).items() if value or key not in ("edge", "single")},
            "pad": spec.pad if math.isfinite(spec.pad) else str(spec.pad),
        }
        for name, spec in header.fetches.items()
    ]
    return {
        "columns": [{"name": column.name, "type": type_to_json(column.type)} for column in header.scalars],
        "fetches": fetches,
        "stages": [asdict(stage) for stage in header.stages],
        "drawn": {name: asdict(drawn) for name, drawn in header.drawn.items()},
    } | ({"counted": True} if counted else {})


def _seal(header: PlanHeader, sources: Sequence[SnapshotRef], counted: bool) -> str:
    """A hash that shows an edit of the manifest, such as of a stride, which would change examples but no fingerprint.

    The sources' paths may be edited. Saved plans hold this value, so the way it is computed can never change.
    """
    # Tools that rewrite JSON may turn 0.0 into 0.
    fetches = {name: replace(spec, pad=float(spec.pad)) for name, spec in header.fetches.items()}
    sealed = [_described(replace(header, fetches=fetches), counted), [[s.content, s.order] for s in sources]]
    return xxhash.xxh3_128_hexdigest(json.dumps(sealed, sort_keys=True).encode())


def read_plan(store: Store) -> tuple[PlanHeader, list[SnapshotRef], ListReader]:
    """A saved plan's header, sources and examples. The examples' schema is the header's `stored` or `counted`."""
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
        sources = [_fields(SnapshotRef, source, version=int) for source in document["sources"]]
        if any("\0" in source.path for source in sources):
            raise ValueError("the path of a source holds a NUL")
        header = PlanHeader(
            pa.schema([(typed(c["name"], str), type_from_json(c["type"])) for c in document["columns"]]),
            {typed(fetch["name"], str): _spec(fetch, len(sources)) for fetch in document["fetches"]},
            [_stage(stage) for stage in document["stages"]],
            {
                name: _fields(MixProgress, drawn, rows=int, seed=int)
                for name, drawn in document["drawn"].items()
            },
            document.get("sql"),
        )
        examples = ListFile.from_json(document["examples"], "examples")
        counted = typed(document.get("counted", False), bool)
        length = sum(stage.rows for stage in header.stages)
        if not header.stages or length < examples.rows or (length > examples.rows and not counted):
            raise ValueError("its stages do not add up to its examples")
        if counted and (INDEX, pa.int64()) not in zip(header.scalars.names, header.scalars.types, strict=True):
            raise ValueError(f"it counts steps, but has no column {INDEX}")
        if not header.stored.names or len(header.fetches) < len(document["fetches"]):
            raise ValueError("it has no columns, or two fetches of one name")
        if document.get("seal") not in (None, _seal(header, sources, counted)):
            raise ValueError("it has been changed since it was saved")
    return header, sources, ListReader(store, examples, header.counted if counted else header.stored, AGAIN)


def _fields(kind: Any, document: Any, **types: type) -> Any:
    """A dataclass whose fields are text unless `types` says otherwise."""
    return kind(*(typed(document[name], types.get(name, str)) for name in kind.__dataclass_fields__))


def _stage(document: Any) -> Stage:
    name = None if document["name"] is None else typed(document["name"], str)
    return Stage(name, typed(document["rows"], int), typed(document["fingerprint"], str))


def _spec(document: Any, sources: int) -> FetchSpec:
    parts = tuple(_fields(FetchColumn, part, source=int, stride=int) for part in document["parts"])
    flags = {name: typed(document[name], bool) for name in ("ragged", "spanned", "listed", "concat")}
    pad = document["pad"]
    edge = document.get("edge")
    single = typed(document.get("single", False), bool)
    pad = pad if isinstance(pad, int) else float(pad)
    spec = FetchSpec(parts, dtype_name(document["dtype"]), pad, **flags, edge=edge, single=single)
    if (
        not parts
        or any(p.source >= sources or not p.stride for p in parts)
        or (spec.concat and not spec.listed)
        or (edge is not None and (edge not in EDGES or not spec.spanned))
        or (single and (spec.listed or edge or not spec.spanned))
    ):
        raise ValueError(f"its fetch {document['name']!r} is impossible")
    return spec
