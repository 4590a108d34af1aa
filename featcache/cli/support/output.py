"""Rows as a table, CSV, JSON, JSON Lines or Parquet, on standard output or in a file."""

from __future__ import annotations

import functools
import itertools
import os
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import click

from featcache.cli.support.printing import table, to_json
from featcache.readers.display.text import safe

if TYPE_CHECKING:
    import pyarrow as pa

FORMATS = ("table", "csv", "json", "jsonl", "parquet")
WIDEST = 60


@dataclass(frozen=True, slots=True)
class Output:
    format: str
    path: str | None

    def write(self, rows: pa.Table) -> None:
        from featcache.cli.support import paths

        if self.path and self.format in ("csv", "json", "jsonl"):
            _warn_of_losses(rows, self.path, self.format)
        if self.format != "parquet":
            self.write_values(rows.column_names, paths.rows_of(rows))
        elif self.path:
            paths.write_file(self.path, paths.as_parquet(rows))
        else:
            sys.stdout.buffer.write(paths.as_parquet(rows))

    def write_values(self, names: Sequence[str], rows: Iterable[Sequence[Any]], cut: bool = False) -> None:
        """Long cells of a table are cut on a terminal, or if `cut`."""
        from featcache.cli.support import paths

        terminal = not self.path and sys.stdout.isatty()
        if self.format == "table":
            lines = table(
                names, rows, WIDEST if cut or terminal else None, fit=not self.path and (cut or terminal)
            )
        elif self.format == "csv":
            lines = map(safe if terminal else str, _csv(names, rows))
        else:
            lines = _json(names, rows, self.format == "json")
        if self.path:
            paths.write_file(self.path, "".join(f"{line}\n" for line in lines).encode())
        else:
            sys.stdout.writelines(f"{line}\n" for line in lines)


def output_options(command: Callable[..., None]) -> Callable[..., None]:
    """`--format`, `--json` and `--output`, which reach the command as one `output`."""

    @click.option("--format", type=click.Choice(FORMATS), help="By default a table, or what --output ends in.")
    @click.option("--json", "as_json", is_flag=True, help="The same as --format json.")
    @click.option("-o", "--output", metavar="FILE", help="Write to this file, replacing it.")
    @functools.wraps(command)
    def parsed(format: str | None, as_json: bool, output: str | None, **others: Any) -> None:
        if as_json and format not in (None, "json"):
            raise click.UsageError(f"--json and --format {format} disagree. Give one of them.")
        output = None if output == "-" else output
        suffix = os.path.splitext(output or "")[1][1:].lower()
        format = "json" if as_json else format or (suffix if output else "table")
        if format not in FORMATS:
            raise click.UsageError(f"The format of {output!r} cannot be told from its name. Give --format.")
        if format == "parquet" and not output and sys.stdout.isatty():
            raise click.UsageError("Parquet is not for a terminal. Give --output.")
        command(output=Output(format, output), **others)

    return parsed


def _warn_of_losses(rows: pa.Table, path: str, format: str) -> None:
    """Warn of values that the format changes. A file of keys is often read back, and would name other keys."""
    import pyarrow.compute as pc

    from featcache.format.errors import brief, log
    from featcache.format.scalars import is_binary, is_text

    for name, column in zip(rows.column_names, rows.columns, strict=True):
        if is_binary(column.type) and column.null_count < len(column):
            loss = "bytes, which are written as hexadecimal text"
        elif format == "csv" and is_text(column.type) and pc.any(pc.equal(column, "")).as_py():
            loss = "empty text, which CSV cannot tell from null"
        else:
            continue
        log.warning("Column %s of %s holds %s. To read it back, write Parquet.", brief(name), path, loss)


def _csv(names: Sequence[str], rows: Iterable[Sequence[Any]]) -> Iterator[str]:
    from featcache.writers.tables.csv_dialect import FORMULA

    def field(value: Any) -> str:
        text = "" if value is None else to_json(value) if isinstance(value, list | dict | bool) else str(value)
        # The apostrophe keeps a spreadsheet from running the text, and the quotes tell our reader to drop it.
        guard = "'" if isinstance(value, str) and re.match(FORMULA, value) else ""
        return '"' + guard + text.replace('"', '""') + '"' if guard or re.search(r'[,"\r\n]', text) else text

    for row in itertools.chain([names], rows):
        yield ",".join(map(field, row)) or '""'


def _json(names: Sequence[str], rows: Iterable[Sequence[Any]], array: bool) -> Iterator[str]:
    for name, times in Counter(names).items():
        if times > 1:
            raise click.ClickException(f"There are {times} columns named {name!r}. Rename all but one with AS.")
    lines = (to_json(dict(zip(names, row, strict=True))) for row in rows)
    if not array:
        yield from lines
        return
    last = "[" + next(lines, "")
    for line in lines:
        yield f"{last},"
        last = f" {line}"
    yield f"{last}]"
