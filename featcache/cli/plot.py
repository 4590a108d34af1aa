"""`featcache plot`."""

from __future__ import annotations

import os

import click

import featcache as fc
from featcache.cli.support.options import command
from featcache.cli.support.printing import say, say_json

FORMATS = ("png", "svg", "pdf")


@command("plot", "caches/speech -o speech.png", "plans/curriculum -o curriculum.svg")
@click.argument("path")
@click.option("-o", "--output", metavar="FILE", help="The picture to write: a .png, .svg or .pdf file.")
@click.option("--json", "as_json", is_flag=True, help="Print the numbers behind the picture as JSON.")
def plot(path: str, output: str | None, as_json: bool) -> None:
    """Draw a cache's lengths and progress, or a plan's mix and lengths.

    It reads no tensors, and an unfinished cache shows the rows that it has. It needs featcache[plot].
    """
    from featcache.cli.support import paths
    from featcache.readers.display import charts, series

    format = os.path.splitext(output or "")[1][1:].lower()
    if format not in FORMATS and (output or not as_json):
        raise click.UsageError("Give --output a file name that ends in .png, .svg or .pdf.")
    opened = paths.open_either(path, partial=True)
    if isinstance(opened, fc.Plan):
        found, title = series.plan_series(opened._examples), f"{path}: {len(opened):,} examples"
    else:
        found, title = series.cache_series(opened._source), f"{path}: {len(opened):,} rows"
    if output:
        paths.write_file(output, charts.draw(title, found, format))
    if as_json:
        say_json(found)
    else:
        say(f"Wrote {output}.")
