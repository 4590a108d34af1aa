"""`featcache ls`."""

from __future__ import annotations

import click

from featcache.cli.support.options import command, json_option
from featcache.cli.support.printing import say, say_json, table
from featcache.readers.display.text import cell, fields, figure, pairs, size


@command("ls", "caches", "s3://bucket/features --depth 1 --json")
@click.argument("folder", default=".")
@click.option("--depth", type=click.IntRange(0, 20), default=4, metavar="N", help="How many folders down; 4.")
@json_option
def ls(folder: str, depth: int, as_json: bool) -> None:
    """List the caches and plans under a folder or a bucket's prefix.

    Rows and size are those of a cache's newest snapshot. It reads no data file.
    """
    from featcache.cli.support import paths
    from featcache.readers.display.listing import list_stored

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
