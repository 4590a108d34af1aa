"""What is recorded about one data file."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, slots=True)
class DataFile:
    path: str
    size: int
    checksum: str
    footer_checksum: str | None
    rows: int
    groups: list[int]
    """The rows of each row group."""
    partition: dict[str, Any]
    ranges: dict[str, list[Any]]
    """The least and greatest value of some columns. A column that holds NaN has none."""
    commit: str | None = None
    kind: str | None = None
    writer: str | None = None
