"""`fc.Fetch`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

from featcache.format.errors import PlanError, brief, choices, whole_number
from featcache.format.manifests.plan_file import FetchColumn, FetchSpec
from featcache.format.schema import as_names
from featcache.readers.snapshot.fetches import whole_fetch, with_dtype
from featcache.readers.snapshot.reader import SnapshotReader
from featcache.sql.plans.references import FetchRequest


@dataclass(frozen=True, slots=True)
class Fetch:
    """The tensor `column` of the snapshot that a plan calls `table`, read when an example is.

    `on` names the query's columns that hold the key; by default they have the key's own names, unless the query
    selects this tensor under the fetch's name. A null key gives `None`. `span` is a start and a stop on the first
    axis, half-open, each a column's name or a number, of which every `stride`-th step is read. Columns that hold
    lists are zipped and give a list of tensors, or with `concat` one tensor. `dtype` may only widen, and is applied
    before a batch is padded with `pad`.
    """

    table: str
    column: str
    _: KW_ONLY
    on: str | Sequence[str] | None = None
    span: tuple[str | int, str | int] | None = None
    stride: int = 1
    concat: bool = False
    dtype: Any = None
    pad: float = 0


def checked(name: str, fetch: Fetch, sources: Mapping[str, SnapshotReader]) -> tuple[FetchRequest, FetchSpec]:
    """What SQL must find for a fetch, and how it is then read."""
    if not isinstance(name, str) or not isinstance(fetch, Fetch):
        raise PlanError(f"fetch maps names to fc.Fetch, not {brief(name)} to {brief(fetch)}.")
    if fetch.table not in list(sources):
        raise PlanError(
            f"The fetch {name!r} reads {brief(fetch.table)}, which is no snapshot in tables=. "
            f"{choices(fetch.table, sources)}"
        )
    source, number = sources[fetch.table], list(sources).index(fetch.table)
    tensors = source.header.schema.tensors
    if fetch.column not in list(tensors):
        raise PlanError(
            f"The fetch {name!r} reads {brief(fetch.column)}, which is no tensor of {source.header.url}; a scalar "
            f"goes in the SELECT list. {choices(fetch.column, tensors)}"
        )
    stride = whole_number(fetch.stride, f"The stride of {name!r}", 1, PlanError)
    span, concat = _edges(name, fetch.span), bool(fetch.concat)
    if (span or stride > 1 or concat) and not tensors[fetch.column].shape:
        raise PlanError(
            f"The fetch {name!r} cuts or joins {fetch.column!r}, which has no axes. Fetch it whole."
        )
    spec = with_dtype(name, whole_fetch(source, number, fetch.column), fetch.dtype, fetch.pad)
    parts, ragged = (FetchColumn(number, fetch.column, stride),), spec.ragged or bool(span)
    return (
        FetchRequest(name, fetch.table, fetch.column, as_names(fetch.on), span, concat),
        replace(spec, parts=parts, spanned=bool(span), concat=concat, ragged=ragged),
    )


def _edges(name: str, span: Any) -> tuple[str | int, ...]:
    if span is None:
        return ()
    if not isinstance(span, tuple | list) or len(span) != 2:
        raise PlanError(f'The fetch {name!r} has span={brief(span)}. Give a pair, like ("start", "stop").')
    return tuple(
        e if isinstance(e, str) else whole_number(e, f"The span of {name!r}", 0, PlanError) for e in span
    )
