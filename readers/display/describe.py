"""Caches, plans, their first rows and the folders that hold them, as values that JSON can hold."""

from __future__ import annotations

import datetime
import functools
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from featcache.format.errors import CacheError, CorruptError, SchemaError, brief, choices
from featcache.format.manifests import documents
from featcache.format.manifests.header import HEADER, STAGED_HEADER, CacheHeader, read_header
from featcache.format.manifests.plan_file import MANIFEST, STEPS, FetchSpec, read_plan
from featcache.format.manifests.state import State, read_state
from featcache.format.manifests.versions import read_version, version_path
from featcache.format.memory.json_values import json_values
from featcache.format.memory.rows import bounds_of, ints_of
from featcache.format.scalars import NAMES, is_list
from featcache.format.schema import Schema
from featcache.format.storage.store import Store
from featcache.format.tensor import Tensor
from featcache.readers.display.int8_sizes import int8_sizes
from featcache.readers.plans.examples import PlanExamples
from featcache.readers.snapshot.reader import SnapshotReader

FIRST_VALUES = 3


def type_name(kind: pa.DataType | Tensor) -> str:
    if isinstance(kind, Tensor):
        return f"{kind.dtype}[{', '.join(map(str, kind.shape))}]"
    if is_list(kind):
        return f"list<{type_name(kind.value_type)}>"
    return str(NAMES.get(kind, kind))


def describe_schema(schema: Schema) -> list[dict[str, Any]]:
    def traits(name: str) -> list[str]:
        found = {"key": name in schema.key, "partition": name in schema.partition_by}
        if tensor := schema.tensors.get(name):
            found |= {"nullable": tensor.nullable, "finite": tensor.finite, f"as {tensor.encoding}": True}
        return [trait for trait, applies in found.items() if applies]

    columns = [{"name": n, "type": type_name(kind), "traits": traits(n)} for n, kind in schema.columns.items()]
    return columns + [{"name": axis, "type": "int64", "traits": ["axis"]} for axis in schema.axes]


def summarize(state: State) -> dict[str, Any]:
    """How complete and how large a cache is, from its manifests. The sizes are those of the newest snapshot."""
    head = state.head
    files = state.merged
    return {
        "version": head.version,
        "complete": head.complete,
        "snapshot": head.snapshot.version if head.snapshot else None,
        "rows": files.rows,
        "files": len(files),
        "bytes": files.size,
        "unmerged_rows": sum(file.rows for file in state.unmerged),
    }


def describe_cache(header: CacheHeader, version: int | None, most_versions: int | None) -> dict[str, Any]:
    """Everything that `featcache info` shows. Only the sizes of int8 tensors need a look into data files."""
    state = read_state(header) if version is None else State(header, read_version(header, version), [], [], {})
    head = state.head
    if version is not None and head.complete and head.snapshot:
        SnapshotReader.open(header, head.snapshot)  # It explains a snapshot that gc has removed.
    partitions: dict[str, dict[str, Any]] = {}
    for file in state.merged:
        found = partitions.setdefault(repr(file.partition), {"partition": file.partition})
        for name, more in ("rows", file.rows), ("files", 1), ("bytes", file.size):
            found[name] = found.get(name, 0) + more
    first = 1 if most_versions is None else max(1, head.version - most_versions + 1)
    return {
        "kind": "cache",
        "path": header.url,
        "uuid": header.uuid,
        **summarize(state),
        "key": list(header.schema.key),
        "partition_by": list(header.schema.partition_by),
        "columns": describe_schema(header.schema),
        "int8": int8_sizes(header, state.merged),
        "partitions": [partitions[name] for name in sorted(partitions)],
        "made_from": [{"path": parent.path, "uuid": parent.uuid} for parent in head.made_from],
        "identity": header.identity,
        "metadata": header.metadata,
        "libraries": header.libraries,
        "pins": head.pins,
        "versions": list(
            header.store.each(lambda number: _version(header, number), range(first, head.version + 1))
        ),
    }


def _version(header: CacheHeader, number: int) -> dict[str, Any]:
    try:
        version = read_version(header, number)
        with documents.parsing(header.store, version_path(number)):
            seconds = documents.load(header.store, version_path(number))["time"]
            time = datetime.datetime.fromtimestamp(seconds, datetime.UTC).isoformat(timespec="seconds")
    except CorruptError:
        return {"version": number, "time": None, "operation": "(damaged)", "complete": False, "rows": None}
    rows = version.snapshot.index.rows if version.snapshot and version.complete else None
    return {
        "version": number,
        "time": time,
        "operation": version.operation,
        "complete": version.complete,
        "rows": rows,
    }


def describe_plan(store: Store) -> dict[str, Any]:
    """What `featcache info` shows of a saved plan. No cache is opened, so this works after the caches have moved."""
    plan_header, sources, reader = read_plan(store)
    shares = [Counter[str]() for _ in plan_header.stages]
    ends = np.cumsum([stage.rows for stage in plan_header.stages])
    start = 0
    for table in reader if "_source" in plan_header.scalars.names else ():
        # In an unnested plan, one row may stand for many examples.
        counts = ints_of(table[STEPS]) if reader.schema != plan_header.stored else np.ones(len(table), np.int64)
        firsts = start + bounds_of(counts)
        rows = {"stage": np.searchsorted(ends, firsts[:-1], "right"), "source": table["_source"], "n": counts}
        for sums in (
            pa.table(rows).drop_null().group_by(["stage", "source"]).aggregate([("n", "sum")]).to_pylist()
        ):
            shares[min(sums["stage"], len(ends) - 1)][sums["source"]] += sums["n_sum"]
        start = firsts[-1]
    return {
        "kind": "plan",
        "path": store.url,
        "examples": int(ends[-1]),
        "fingerprint": plan_header.fingerprint,
        "columns": [{"name": field.name, "type": type_name(field.type)} for field in plan_header.scalars],
        "fetches": [
            {
                "name": name,
                "dtype": spec.dtype,
                "from": [f"{sources[part.source].name}.{part.column}" for part in spec.parts],
                "traits": fetch_traits(spec),
            }
            for name, spec in plan_header.fetches.items()
        ],
        "caches": [{"name": source.name, "path": source.path, "version": source.version} for source in sources],
        "stages": [
            {
                "name": stage.name,
                "start": int(end) - stage.rows,
                "examples": stage.rows,
                "sources": dict(counter.most_common()),
            }
            for stage, end, counter in zip(plan_header.stages, ends, shares, strict=True)
        ],
        "sql": plan_header.sql,
    }


def fetch_traits(spec: FetchSpec) -> list[str]:
    flags = ["unnested"] if spec.single else [t for t in ("spanned", "listed", "concat") if getattr(spec, t)]
    strides = sorted({part.stride for part in spec.parts} - {1})
    return [*flags, *(f"stride {stride}" for stride in strides), *([f"edge {spec.edge}"] if spec.edge else [])]


def first_examples(examples: PlanExamples, rows: int, names: Sequence[str] = ()) -> dict[str, list[Any]]:
    """The columns of the first examples. Each tensor is read, and shown as its dtype, shape and first values."""
    known = [*examples.header.scalars.names, *examples.header.fetches]
    for name in names:
        if name not in known:
            raise SchemaError(f"There is no column {brief(name)}. {choices(name, known)}")
    indices = np.arange(min(rows, len(examples)))
    scalars = examples.table.take(indices) if len(indices) else examples.header.stored.empty_table()
    columns = {n: [] if n in examples.header.fetches else json_values(scalars[n]) for n in names or known}
    tensors = [name for name in columns if name in examples.header.fetches]
    for index in range(len(indices) if tensors else 0):
        example = examples.at([index])[0]
        for name in tensors:
            columns[name].append(_summary(example[name]))
    return columns


def _summary(value: Any) -> Any:
    if value is None or isinstance(value, list):
        return value and [_summary(item) for item in value]
    first = [f"{float(x):.4g}" if "float" in value.dtype.name else str(x) for x in value.flat[:FIRST_VALUES]]
    return " ".join(
        [f"{value.dtype.name}{list(value.shape)}", *first, *(["..."] if value.size > FIRST_VALUES else [])]
    )


def list_stored(store: Store, depth: int) -> list[dict[str, Any]]:
    """One entry for each cache or plan, at most `depth` folders down. It reads manifests only."""
    level = [""]
    found: list[dict[str, Any]] = []
    for _ in range(depth + 1):
        visits = list(store.each(functools.partial(_visit, store), level))
        found += [entry for entry, _ in visits if entry]
        level = [folder for _, folders in visits for folder in folders]
    return sorted(found, key=lambda entry: entry["name"])


def _visit(root: Store, folder: str) -> tuple[dict[str, Any] | None, list[str]]:
    """The entry of a cache or a plan, or else the folders inside `folder`. An unreadable folder gets an entry too."""
    store = root.at(root.location(folder)) if folder else root
    entry: dict[str, Any] = dict.fromkeys(["kind", "rows", "bytes", "state", "version", "identity", "problem"])
    entry = {"name": folder or ".", "path": store.url, **entry}
    try:
        names = store.names("")
        if HEADER in names:
            entry["kind"] = "cache"
            return entry | _cache(store), []
        if MANIFEST in names:
            entry["kind"] = "plan"
            return entry | _plan(store), []
        if "work" in names and store.has(STAGED_HEADER):
            return entry | {"kind": "cache", "state": "copying"}, []
    except CacheError as error:
        return entry | {"state": "unreadable", "problem": str(error)}, []
    inner = [f"{folder}/{name}" if folder else name for name in store.folders("") if not name.startswith(".")]
    return None, inner


def _cache(store: Store) -> dict[str, Any]:
    header = read_header(store)
    found = summarize(read_state(header))
    state = "complete" if found["complete"] else "incomplete"
    if found["complete"] and found["unmerged_rows"]:
        state = "unmerged"
    return {name: found[name] for name in ("rows", "bytes", "version")} | {
        "identity": header.identity,
        "state": state,
    }


def _plan(store: Store) -> dict[str, Any]:
    header = read_plan(store)[0]
    stored = store.stat(MANIFEST).size + sum(entry.size for entry in store.entries("examples"))
    rows = sum(stage.rows for stage in header.stages)
    return {"rows": rows, "bytes": stored, "state": "saved", "identity": header.fingerprint}
