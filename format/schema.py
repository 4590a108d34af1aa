"""A cache's columns, key and partitioning, and the columns that its files add to them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import pyarrow as pa

from featcache.format.errors import SchemaError, brief, choices
from featcache.format.scalars import scalar_type, type_from_json, type_to_json
from featcache.format.tensor import Tensor, arrow_field, has_size_column, named_axes

Names = str | Sequence[str] | None
MOST_COLUMNS = 2_000
VIEW = "view"
"""The key column that numbers the augmented views of an item."""
DIGEST = pa.field("_digest", pa.binary(16), nullable=False)
ORIGIN = [pa.field("_stamp", pa.string()), pa.field("_base", pa.int64()), pa.field("_writer", pa.string())]


def as_names(names: Names) -> tuple[str, ...]:
    """One name or several, as a tuple."""
    if names is None:
        return ()
    found: tuple[Any, ...] = (
        (names,) if isinstance(names, str) or not hasattr(names, "__iter__") else tuple(names)
    )
    if not all(isinstance(name, str) for name in found) or len(set(found)) < len(found):
        raise SchemaError(f"Expected a column name or a list of different names, not {brief(names)}.")
    return found


def size_column(name: str) -> str:
    return f"_size_{name}"


@dataclass(frozen=True)
class Schema:
    """A cache's declaration. Two schemas are equal whatever the order of their columns, though digests depend on it."""

    columns: Mapping[str, pa.DataType | Tensor]
    key: tuple[str, ...]
    partition_by: tuple[str, ...]

    @cached_property
    def scalars(self) -> dict[str, pa.DataType]:
        return {name: kind for name, kind in self.columns.items() if not isinstance(kind, Tensor)}

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        return {name: kind for name, kind in self.columns.items() if isinstance(kind, Tensor)}

    @cached_property
    def axes(self) -> list[str]:
        return list(dict.fromkeys(axis for tensor in self.tensors.values() for axis in named_axes(tensor)))

    @cached_property
    def key_fields(self) -> pa.Schema:
        return pa.schema([(name, self.scalars[name]) for name in self.key])

    @cached_property
    def plain(self) -> pa.Schema:
        """The declared scalars and the axes: what SQL can use without reading a tensor."""
        return pa.schema([*self.scalars.items(), *((axis, pa.int64()) for axis in self.axes)])

    @cached_property
    def stored_scalars(self) -> pa.Schema:
        """Every column of a data file but the tensors."""
        sized = [size_column(name) for name, tensor in self.tensors.items() if has_size_column(tensor)]
        return pa.schema([*self.plain, *((name, pa.int64()) for name in sized), *ORIGIN, DIGEST])

    @cached_property
    def stored(self) -> pa.Schema:
        """Every column of a data file."""
        return pa.schema([*self.stored_scalars, *(arrow_field(*item) for item in self.tensors.items())])

    @property
    def features(self) -> list[str]:
        """What a reader must understand to read these columns. `cache.json` lists them."""
        return ["int8"] if any(tensor.encoding == "int8" for tensor in self.tensors.values()) else []

    def to_json(self) -> dict[str, Any]:
        columns = [
            {"name": name, "tensor": asdict(kind) | {"shape": list(kind.shape)}}
            if isinstance(kind, Tensor)
            else {"name": name, "type": type_to_json(kind)}
            for name, kind in self.columns.items()
        ]
        return {"columns": columns, "key": list(self.key), "partition_by": list(self.partition_by)}


def schema_from_json(document: Mapping[str, Any]) -> Schema:
    def kind(column: Mapping[str, Any]) -> Any:
        if "tensor" not in column:
            return type_from_json(column["type"])
        found = column["tensor"]
        options = {name: found[name] for name in ("nullable", "finite", "encoding")}
        return Tensor(found["dtype"], found["shape"], **options)

    columns = {column["name"]: kind(column) for column in document["columns"]}
    return declare(columns, document["key"], document["partition_by"])


def declare(columns: Mapping[str, Any], key: Names, partition_by: Names = None) -> Schema:
    """Check a declaration and give its types their stored form."""
    if isinstance(columns, pa.Schema):
        columns = dict(zip(columns.names, columns.types, strict=True))
    if not isinstance(columns, Mapping) or not columns:
        raise SchemaError(f"`columns` maps 1 to {MOST_COLUMNS:,} names to types, not {brief(columns)}.")
    check_width(len(columns))
    kinds = {}
    for name, kind in columns.items():
        try:
            kinds[name] = kind if isinstance(kind, Tensor) else scalar_type(kind)
        except SchemaError as error:
            raise SchemaError(f"Column {brief(name)}: {error}") from None
    schema = Schema(kinds, as_names(key), as_names(partition_by))
    _check_names(schema)
    if not schema.key:
        raise SchemaError("A cache needs a key. Pass key= with the column or columns that identify a row.")
    _check_role(schema, "key", schema.key, pa.binary(), "str, int or bytes")
    _check_role(schema, "partition_by", schema.partition_by, pa.bool_(), "str, int or bool")
    return schema


def check_width(columns: int) -> None:
    """Refuse too many columns. An importer calls this before the costly work of finding their types."""
    if columns > MOST_COLUMNS:
        raise SchemaError(
            f"A cache can have 1 to {MOST_COLUMNS:,} columns, not {columns:,}. Leave some out, or join columns "
            "of numbers into one tensor."
        )


def _check_names(schema: Schema) -> None:
    seen: dict[str, str] = {}
    for role, names in (("column", schema.columns), ("axis", schema.axes)):
        for name in names:
            if not isinstance(name, str) or not name or name.startswith("_") or not name.isprintable():
                raise SchemaError(
                    f"{brief(name)} cannot name a {role}: names are printable text, and those that start with "
                    "an underscore are featcache's own. Rename it."
                )
            if name.lower() in seen:
                raise SchemaError(
                    f"The {role} {name!r} clashes with the {seen[name.lower()]}: an axis is stored as a column "
                    "too, and SQL ignores case. Rename one of them."
                )
            seen[name.lower()] = f"{role} {name!r}"


def _check_role(schema: Schema, role: str, names: Sequence[str], also: pa.DataType, allowed: str) -> None:
    for name in names:
        if name not in schema.columns:
            raise SchemaError(f"{role} names {name!r}, which is not a column. {choices(name, schema.scalars)}")
        kind = schema.scalars.get(name)
        if kind is None or not (pa.types.is_integer(kind) or kind in (pa.string(), also)):
            raise SchemaError(
                f"{role} names {name!r}, which is {schema.columns[name]}. Declare it as {allowed}."
            )
