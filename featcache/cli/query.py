"""`featcache sql`, `view` and `plan`."""

from __future__ import annotations

import contextlib
import re
import sys
from typing import Any

import click

import featcache as fc
from featcache.cli.info import show_plan
from featcache.cli.support.options import (
    command,
    fetch_option,
    json_option,
    named_option,
    parsed_fetches,
    partial_option,
)
from featcache.cli.support.output import Output, output_options
from featcache.cli.support.printing import say, say_json
from featcache.readers.display.text import some_keys

table_option = named_option(
    "-t",
    "--table",
    "tables",
    metavar="NAME=PATH",
    help="A cache, a plan, or a Parquet, CSV or JSON Lines file.",
)
param_option = named_option(
    "-p", "--param", "params", metavar="NAME=VALUE", help="A value for $NAME in the SQL."
)


@command(
    "sql",
    'caches/speech "SELECT domain, sum(seconds) FROM c GROUP BY 1"',
    '"FROM s JOIN l USING (clip)" -t s=caches/speech -t l=labels.csv -o joined.parquet',
)
@click.argument("arguments", nargs=-1, required=True, metavar="[PATH] QUERY")
@table_option
@param_option
@partial_option
@output_options
def sql(
    arguments: tuple[str, ...], tables: dict[str, str], params: dict[str, str], partial: bool, output: Output
) -> None:
    """Run DuckDB SQL over caches, plans and other tables.

    PATH is the table `c`. QUERY is SQL, the name of a .sql file, or - for standard input.
    """
    from featcache.cli.support import paths

    *path, query = arguments
    if len(path) > 1:
        raise click.UsageError(
            "Give at most one PATH, and then the QUERY in quotes. --table names more tables."
        )
    if path and "c" in tables:
        raise click.UsageError("PATH is the table 'c'. Give --table another name.")
    if query == "-" or re.fullmatch(r"(?is)(?!\s*(select|from|with)\s).*\.sql", query):
        query = _read_sql(query)
    with paths.open_tables(dict(zip("c", path, strict=False)) | tables, partial) as opened:
        output.write(fc.query(query, tables=opened, params=_values(params)))


@command("view", "caches/speech --name speech", "caches/speech@3 --macros > init.sql")
@click.argument("cache")
@click.option("--name", default="c", help="The view's name; c.")
@click.option("--macros", is_flag=True, help="Define windows, rand, pack and the tensor decoders too.")
@json_option
def view(cache: str, name: str, macros: bool, as_json: bool) -> None:
    """Print a CREATE VIEW to paste into any DuckDB.

    The view names the files of one snapshot, so it does not follow later changes to the cache.
    """
    from featcache.cli.support import paths

    snapshot = paths.open_snapshot(cache)
    statement = paths.view_of(snapshot, name, macros)
    if as_json:
        say_json({"version": snapshot.version, "files": snapshot.files, "sql": statement})
    else:
        say(*statement.split("\n"))


@command(
    "plan",
    "curriculum.sql plans/curriculum -t c=caches/speech -t l=labels.csv",
    'windows.sql plans/windows -t e=caches/episodes --fetch "obs=e.patches span=start,stop"',
    'chunks.sql plans/chunks -t e=caches/episodes --fetch "actions=e.actions span=first,last edge=repeat"',
)
@click.argument("file")
@click.argument("destination")
@table_option
@fetch_option
@click.option("--require", metavar="SQL", multiple=True, help="A condition that every example must meet.")
@param_option
@json_option
def plan(
    file: str,
    destination: str,
    tables: dict[str, str],
    fetch: dict[str, str],
    require: tuple[str, ...],
    params: dict[str, str],
    as_json: bool,
) -> None:
    """Compile a .sql file to a saved plan.

    Each row of the SELECT in FILE (- for standard input) is one example, in its order. References, spans and
    rules are checked before anything is saved.
    """
    from featcache.cli.support import paths
    from featcache.readers.display import describe

    fetches = parsed_fetches(fetch)
    with paths.open_tables(tables, partial=False) as opened:
        made = fc.plan(_read_sql(file), tables=opened, fetch=fetches, require=require, params=_values(params))
    made.save(destination)
    found = describe.describe_plan(paths.store_of(destination))
    if as_json:
        say_json(found | {"unused": {name: len(keys) for name, keys in made.unused.items()}})
        return
    show_plan(found | {"sql": None})
    for name, keys in made.unused.items():
        if len(keys):
            say("", f"No example fetches these of {name}: {some_keys(keys)}")


def _read_sql(path: str) -> str:
    from featcache.cli.support import paths

    return sys.stdin.read().removeprefix("\ufeff") if path == "-" else paths.read_text(path)


def _value(text: str) -> Any:
    """A parameter's value. It is a number only if it prints as typed, so 007 and 1.10 stay text, as 'quotes' do."""
    for kind in int, float:
        with contextlib.suppress(ValueError):
            if str(kind(text)) == text:
                return kind(text)
    if len(text) > 1 and text[0] == text[-1] == "'":
        return text[1:-1]
    return {"true": True, "false": False, "null": None}.get(text, text)


def _values(params: dict[str, str]) -> dict[str, Any]:
    return {name: _value(text) for name, text in params.items()}
