"""`featcache ls`, `head`, `diff` and `plot`."""

from __future__ import annotations

import os
import sys
from typing import Any

import click

import featcache as fc
from featcache.cli.support.options import DIFFERENT, command, json_option, names_option, partial_option
from featcache.cli.support.output import Output, output_options
from featcache.cli.support.printing import say, say_json, table
from featcache.readers.display.text import cell, fields, figure, pairs, size, some_keys

IMAGE_FORMATS = ("png", "svg", "pdf")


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


@command("ls", "caches", "s3://bucket/features --depth 1 --json")
@click.argument("folder", default=".")
@click.option("--depth", type=click.IntRange(0, 20), default=4, metavar="N", help="How many folders down; 4.")
@json_option
def ls(folder: str, depth: int, as_json: bool) -> None:
    """List the caches and plans under a folder or a bucket's prefix.

    Rows and size are those of a cache's newest snapshot. It reads no data file.
    """
    from featcache.cli.support import paths
    from featcache.readers.display.describe import list_stored

    store = paths.store_of(folder)
    found = list_stored(store, depth)
    if not found and not store.names(""):
        say(f"Note: {store.url} is empty or does not exist.", error=True)
    if as_json:
        say_json(found)
        return
    rows = [
        [
            *(each["name"], each["kind"] or "", figure(each["rows"])),
            "" if each["bytes"] is None else size(each["bytes"]),
            each["state"],
            pairs(dict(fields(made))) if isinstance(made := each["identity"], dict) else cell(made or ""),
        ]
        for each in found
    ]
    nothing = [f"There is no cache or plan within {depth} folders of {store.url}. --depth looks deeper."]
    say(*table(["name", "kind", "rows", "size", "state", "identity"], rows, fit=True) if rows else nothing)
    say(*(f"Note: {each['problem']}" for each in found if each["problem"]), error=True)


@command("plot", "caches/speech -o speech.png", "plans/curriculum -o curriculum.svg")
@click.argument("path")
@click.option("-o", "--output", metavar="FILE", help="The picture to write: a .png, .svg or .pdf file.")
@click.option("--json", "as_json", is_flag=True, help="Print the numbers behind the picture as JSON.")
def plot(path: str, output: str | None, as_json: bool) -> None:
    """Draw a cache's lengths and progress, or a plan's mix and lengths.

    It reads no tensors, and an unfinished cache shows the rows that it has. It needs featcache[plot].
    """
    from featcache.cli.support import paths
    from featcache.readers.display import plots

    format = os.path.splitext(output or "")[1][1:].lower()
    if format not in IMAGE_FORMATS and (output or not as_json):
        raise click.UsageError("Give --output a file name that ends in .png, .svg or .pdf.")
    opened = paths.open_either(path, partial=True)
    if isinstance(opened, fc.Plan):
        found = plots.plan_series(opened._examples)
        title = f"{path}: {len(opened):,} examples"
    else:
        found = plots.cache_series(opened._source)
        title = f"{path}: {len(opened):,} rows"
    if output:
        paths.write_file(output, plots.draw(title, found, format))
    if as_json:
        say_json(found)
    else:
        say(f"Wrote {output}.")
