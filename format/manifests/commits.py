"""`commits/<id>.json`: what one writer finished in one flush."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from featcache.format.errors import StorageError
from featcache.format.manifests import documents
from featcache.format.manifests.documents import typed
from featcache.format.manifests.file_list import file_from_json, file_to_json
from featcache.format.manifests.header import CacheHeader
from featcache.format.parquet.data_file import DataFile
from featcache.format.schema import Schema
from featcache.format.storage.store import new_id

KINDS = ("build", "writer")
DISCARD = "Run `featcache repair` on the cache to discard this commit, then build again."


@dataclass(frozen=True, slots=True)
class Failure:
    """A key that was not encoded. With `skip`, the cache is complete without it."""

    key: tuple[Any, ...]
    error: str
    base: int
    skip: bool = False


@dataclass(frozen=True, slots=True)
class Commit:
    id: str
    writer: str
    files: list[DataFile]
    failures: list[Failure]


def commit_path(commit_id: str) -> str:
    return f"commits/{commit_id}.json"


def commit_ids(header: CacheHeader) -> list[str]:
    """The sorted ids of the commit manifests. A web server cannot be listed, so it gives none."""
    names = header.store.names("commits") if header.store.listable else []
    return sorted(name.removesuffix(".json") for name in names if name.endswith(".json") and name[0] != ".")


def publish_commit(
    header: CacheHeader, kind: str, writer: str, files: Sequence[DataFile], failures: Sequence[Failure] = ()
) -> str:
    """Make `files`, which must be durable already, part of the cache."""
    failed = [
        {"key": [v.hex() if isinstance(v, bytes) else v for v in f.key], "error": f.error, "base": f.base}
        | ({"skip": True} if f.skip else {})
        for f in failures
    ]
    document = {
        "kind": kind,
        "writer": writer,
        "files": [file_to_json(file) for file in files],
        "failures": failed,
    }
    commit_id = new_id()
    if not header.store.publish(commit_path(commit_id), documents.dump(document)):
        raise StorageError(
            f"{header.url}/{commit_path(commit_id)} is not as it was written. Check the storage."
        )
    return commit_id


def read_commit(header: CacheHeader, commit_id: str) -> Commit:
    path = commit_path(commit_id)
    document = documents.load(header.store, path, DISCARD)
    with documents.parsing(header.store, path, DISCARD):
        kind = document["kind"]
        writer = typed(document["writer"], str)
        if kind not in KINDS:
            raise ValueError(f"its kind is not one of {KINDS}")
        files = [file_from_json(file) for file in typed(document["files"], list)]
        failures = [_failure(header.schema, failure) for failure in typed(document.get("failures", []), list)]
    return Commit(
        commit_id, writer, [replace(f, commit=commit_id, kind=kind, writer=writer) for f in files], failures
    )


def _failure(schema: Schema, document: Any) -> Failure:
    parts = zip(schema.key_fields.types, document["key"], strict=True)
    key = tuple(pa.scalar(bytes.fromhex(v) if kind == pa.binary() else v, kind).as_py() for kind, v in parts)
    skip = typed(document.get("skip", False), bool)
    return Failure(key, typed(document["error"], str), typed(document["base"], int), skip)


def failure_fields(schema: Schema) -> pa.Schema:
    texts = [(name, pa.string()) for name in ("_error", "_writer", "_commit")]
    return pa.schema([*schema.key_fields, ("_base", pa.int64()), *texts, ("_skip", pa.bool_())])


def failure_table(schema: Schema, commits: Sequence[Commit]) -> pa.Table:
    fields = failure_fields(schema)
    rows = [(*f.key, f.base, f.error, c.writer, c.id, f.skip) for c in commits for f in c.failures]
    return pa.Table.from_pylist([dict(zip(fields.names, row, strict=True)) for row in rows], schema=fields)
