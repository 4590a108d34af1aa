"""SQL for someone else's DuckDB, which needs nothing of featcache to run it."""

from __future__ import annotations

import glob
import itertools
from collections.abc import Sequence

from featcache.format.schema import Schema
from featcache.sql.engine import quoted, script
from featcache.sql.query.run import OPTIONS


def create_view(name: str, schema: Schema, files: Sequence[str], *, macros: bool) -> str:
    """A view of exactly these files, with the columns that `fc.query` shows."""
    columns = [quoted(column) for column in (*schema.columns, *schema.axes)]
    paths = ",\n".join(f"    {_literal(glob.escape(path))}" for path in files)
    rows = f"SELECT {', '.join(columns)}\nFROM read_parquet([\n{paths}\n], {OPTIONS})"
    if not files:
        rows = f"SELECT {', '.join(f'NULL AS {column}' for column in columns)} WHERE false"
    before = (
        script("query/macros").replace("CREATE TEMP MACRO", "CREATE OR REPLACE TEMP MACRO") + "\n"
        if macros
        else ""
    )
    return f"{before}CREATE VIEW {quoted(name)} AS\n{rows};"


def _literal(text: str) -> str:
    """Control characters are spelled out, since the statement passes through a terminal."""
    parts = []
    for printable, run in itertools.groupby(text, str.isprintable):
        found = "".join(run)
        parts += ["'" + found.replace("'", "''") + "'"] if printable else [f"chr({ord(c)})" for c in found]
    return " || ".join(parts)
