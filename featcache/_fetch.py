"""`fc.Fetch`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Literal

from featcache.format.errors import PlanError, brief, choices, one_of, whole_number
from featcache.format.manifests.plan_file import EDGES, MOST_STEPS_OUTSIDE, FetchColumn, FetchSpec
from featcache.format.schema import as_names
from featcache.format.tensor import DTYPES
from featcache.readers.snapshot.fetches import whole_fetch, with_dtype
from featcache.readers.snapshot.padding import UsualPad, check_pad
from featcache.readers.snapshot.reader import SnapshotReader
from featcache.sql.plans.references import FetchRequest


@dataclass(frozen=True, slots=True)
class Fetch:
    """Tells `fc.plan` to give each example a tensor, or a part of one, which is read when the example is.

    Args:
        table: The name of a snapshot in the plan's `tables`.
        column: A tensor column of that snapshot.
        on: The query's columns that hold the key of the row to read. By default they have the key's own names,
            unless the query selects this tensor under the fetch's name. A null key gives `None`.
        span: The start and the stop of the steps to read along the first axis, as in a Python slice. Each is a
            column's name or a number. If columns in `on` or `span` hold lists, the example gets a list of tensors.
        stride: Read only every `stride`-th step.
        edge: Allows a span to start before the row or to end after it. `"repeat"` fills the steps outside with
            the row's first or last step, and `"pad"` fills them with `pad`. `<name>_valid` is false for those
            steps. By default such a span is refused.
        concat: Join a list of tensors into one, along the first axis.
        dtype: A dtype to convert to. It must hold every stored value.
        pad: The number that fills a batch after an example's end, once `dtype` has been applied. For integers
            that are fetched as `labels`, `label` or `label_ids`, the default is -100, and 0 is refused.
    """

    table: str
    column: str
    _: KW_ONLY
    on: str | Sequence[str] | None = None
    span: tuple[str | int, str | int] | None = None
    stride: int = 1
    edge: Literal["repeat", "pad"] | None = None
    concat: bool = False
    dtype: Any = None
    pad: float = UsualPad()


def checked(name: str, fetch: Fetch, sources: Mapping[str, SnapshotReader]) -> tuple[FetchRequest, FetchSpec]:
    """Check a fetch, and return what SQL must look up for it and how its tensors are then read."""
    if not isinstance(name, str) or not isinstance(fetch, Fetch):
        raise PlanError(f"fetch maps names to fc.Fetch, not {brief(name)} to {brief(fetch)}.")
    if fetch.table not in list(sources):
        raise PlanError(
            f"The fetch {name!r} reads {brief(fetch.table)}, which is no snapshot in tables=. "
            f"{choices(fetch.table, sources)}"
        )
    source = sources[fetch.table]
    number = list(sources).index(fetch.table)
    tensors = source.header.schema.tensors
    if fetch.column not in list(tensors):
        raise PlanError(
            f"The fetch {name!r} reads {brief(fetch.column)}, which is no tensor of {source.header.url}; a scalar "
            f"goes in the SELECT list. {choices(fetch.column, tensors)}"
        )
    stride = whole_number(fetch.stride, f"The stride of {name!r}", 1, PlanError)
    edge = None if fetch.edge is None else one_of(fetch.edge, f"The edge of {name!r}", EDGES, PlanError)
    span = _span(name, fetch.span, edge)
    concat = bool(fetch.concat)
    if (span or stride > 1 or concat) and not tensors[fetch.column].shape:
        raise PlanError(
            f"The fetch {name!r} cuts or joins {fetch.column!r}, which has no axes. Fetch it whole."
        )
    spec = with_dtype(name, whole_fetch(source, number, fetch.column), fetch.dtype, fetch.pad)
    check_pad(name, DTYPES[spec.dtype], fetch.pad)
    parts = (FetchColumn(number, fetch.column, stride),)
    ragged = spec.ragged or bool(span)
    return (
        FetchRequest(name, fetch.table, fetch.column, as_names(fetch.on), span, concat, edge),
        replace(spec, parts=parts, spanned=bool(span), concat=concat, ragged=ragged, edge=edge),
    )


def _span(name: str, span: Any, edge: str | None) -> tuple[str | int, ...]:
    if span is None and edge is None:
        return ()
    if not isinstance(span, tuple | list) or len(span) != 2:
        needed = " edge= needs a span." if edge else ""
        raise PlanError(
            f'The fetch {name!r} has span={brief(span)}.{needed} Give a pair, like ("start", "stop").'
        )
    least = -MOST_STEPS_OUTSIDE if edge else 0
    what = f"The span of {name!r}" if edge else f"Without edge=, the span of {name!r}"
    return tuple(end if isinstance(end, str) else whole_number(end, what, least, PlanError) for end in span)
