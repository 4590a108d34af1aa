"""`featcache head` and `featcache diff`."""

from __future__ import annotations

import sys
from typing import Any

import click

from featcache.cli.support.options import DIFFERENT, command, names_option, partial_option
from featcache.cli.support.output import Output, output_options
from featcache.cli.support.printing import say, say_json
from featcache.readers.display.text import some_keys


@command("head", "caches/speech", "caches/speech -n 3 --columns clip,frames", "plans/curriculum --json")
@click.argument("path")
@click.option("-n", "--rows", type=click.IntRange(0), default=10, metavar="N", help="How many; 10.")
@names_option("-c", "--columns", help="Only these columns.")
@partial_option
@output_options
def head(path: str, rows: int, columns: list[str], partial: bool, output: Output) -> None:
    """Show the first rows of a cache, or the first examples of a plan.

    A tensor is shown as its dtype, shape and first values. `sql` gives whole values.
    """
    from featcache.cli.support import paths
    from featcache.readers.display import describe

    if output.format == "parquet":
        raise click.UsageError("head shows tensors in short. For Parquet, use `featcache sql` with LIMIT.")
    found = describe.first_examples(paths.examples_of(path, partial, columns), rows, columns)
    output.write_values(list(found), zip(*found.values(), strict=True), cut=True)


@command("diff", "caches/speech caches/speech-v2", "caches/speech@3 caches/speech --keys -o changes.csv")
@click.argument("before")
@click.argument("after")
@click.option("--keys", is_flag=True, help="List every key that was added, removed or changed.")
@partial_option
@output_options
def diff(before: str, after: str, keys: bool, partial: bool, output: Output) -> None:
    """Compare the identity, schema and rows of two caches or versions.

    Rows are compared by their digests, so no tensor is read. It exits with 5 if anything differs.
    """
    from featcache.cli.support import paths
    from featcache.cli.support.diff import CHANGES, compare

    if not keys and (output.path or output.format not in ("table", "json")):
        raise click.UsageError("--output, CSV, JSON Lines and Parquet are for the list of --keys.")
    found = compare(paths.open_snapshot(before, partial), paths.open_snapshot(after, partial))
    different = any(found.fields.values()) or found.keys is None or bool(len(found.keys))
    changes: dict[str, Any] = found.changes()
    if keys:
        if found.keys is None:
            raise click.ClickException("The keys of the two caches are of different types, so none match.")
        output.write(found.keys)
    elif output.format == "json":
        counts = {name: len(changes[name]) if name in changes else None for name in CHANGES}
        say_json({"different": different, **found.fields, **counts})
    elif not different:
        say("They have the same identity, schema, metadata and rows.")
    else:
        say(*(f"{title}: {phrase}" for title, phrases in found.fields.items() for phrase in phrases))
        say(*(f"{name}: {some_keys(table)}" for name, table in changes.items()))
        if "changed" not in changes:
            say(f"{'Values' if changes else 'Keys'} were not compared, since the columns differ.")
    sys.exit(DIFFERENT if different else 0)
