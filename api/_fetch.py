"""`fc.Fetch`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any


@dataclass(frozen=True, slots=True)
class Fetch:
    """The tensor `column` of the snapshot that a plan calls `table`, read when an example is.

    `on` names the query's columns that hold the key; by default they have the key's own names. A null key gives
    `None`. `span` is a start and a stop on the first axis, half-open, each a column's name or a number, of which
    every `stride`-th step is read. Columns that hold lists are zipped and give a list of tensors, or with `concat`
    one tensor. `dtype` may only widen, and is applied before a batch is padded with `pad`.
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
