"""`featcache import` and `featcache export`."""

from __future__ import annotations

import sys
from typing import Any

import click

import featcache as fc
from featcache.cli.info import show_columns
from featcache.cli.support.options import command, json_option, names_option
from featcache.cli.support.printing import say, say_json
from featcache.cli.upkeep import show_snapshot
from featcache.readers.display.text import counted

SOURCES = ("webdataset", "tensors", "array", "parquet", "arrow", "megatron", "jsonl", "csv")


@command("import", "'shards/train-{000..127}.tar' caches/latents", "embeddings.parquet caches/text --key id")
@click.argument("source", nargs=-1, required=True)
@click.argument("destination")
@click.option(
    "--format",
    type=click.Choice(SOURCES),
    help="Detected unless given. tensors is a row for each .npy, .npz, .safetensors or .pt file; array is a row "
    "for each index of a .npy.",
)
@names_option(
    "--key", help="The columns that identify a row. Otherwise its name does, or its number in `index`."
)
@json_option
def import_(
    source: tuple[str, ...], destination: str, format: str | None, key: list[str], as_json: bool
) -> None:
    """Make a cache from files that other tools wrote.

    SOURCE is files, folders or patterns. All of it is checked before anything is written. Run the same command
    again to resume.
    """
    from featcache import _convert
    from featcache.readers.display import describe

    def announce(name: str, rows: int, schema: Any) -> None:
        if not as_json:
            say(f"Found {counted(rows, 'row')} in the format {name}.")
            show_columns(describe.describe_schema(schema))
            say("")
            sys.stdout.flush()

    snapshot = _convert.convert_announcing(source, destination, format, key, announce)
    facts = {"format": snapshot.identity["source"]["format"], "notes": snapshot.metadata["import"]["notes"]}
    columns = describe.describe_schema(snapshot._source.header.schema)
    show_snapshot(fc.Cache(destination).path, snapshot, as_json, **facts, columns=columns)


@command("export", "caches/speech exported/speech", "caches/speech@3 shards --format webdataset")
@click.argument("cache")
@click.argument("destination")
@click.option(
    "--format", type=click.Choice(["parquet", "webdataset"]), default="parquet", help="By default parquet."
)
@click.option(
    "--file-mb",
    type=click.FloatRange(1e-6, 1e9),
    default=500,
    metavar="MB",
    help="How much of the cache goes in a file; 500.",
)
@json_option
def export(cache: str, destination: str, format: str, file_mb: float, as_json: bool) -> None:
    """Write a cache as plain Parquet files or WebDataset tars.

    DESTINATION is a new or empty folder. In Parquet a tensor becomes nested lists of numbers; in WebDataset, a
    .npy file.
    """
    from featcache.cli.support import paths

    snapshot = paths.open_snapshot(cache)
    files = paths.export(snapshot, destination, format, max(1, int(file_mb * 1e6)))
    if as_json:
        say_json({"version": snapshot.version, "rows": len(snapshot), "files": files})
    else:
        say(f"Wrote {counted(len(snapshot), 'row')} to {counted(len(files), 'file')} in {destination}.")
