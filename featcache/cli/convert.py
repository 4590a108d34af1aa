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

SOURCES = "webdataset tensors dict array raw hdf5 columns parquet arrow megatron jsonl csv"
_TRUTH = {"true": True, "false": False}


@command(
    "import",
    "'shards/train-{000..127}.tar' caches/latents",
    "embeddings.parquet caches/text --key id",
    "clips.tsv caches/clips --quote '' --header path,sentence",
    "train.bin caches/tokens --dtype uint16 --shape=-1,1024",
    "caches/hidden caches/hidden-int8 --tensor-encoding int8",
)
@click.argument("source", nargs=-1, required=True)
@click.argument("destination")
@click.option(
    "--format",
    type=click.Choice(SOURCES.split()),
    help="Detected unless given. A row is a file in tensors, an entry of a file in dict, an index of a .npy in array, "
    "a group or dataset in hdf5, and an index of an HDF5 file's datasets in columns.",
)
@names_option(
    "--key", help="The columns that identify a row. Otherwise its name does, or its number in `index`."
)
@click.option(
    "--delimiter", metavar="CHARACTER", help="What stands between the columns of a CSV file; \\t is a tab."
)
@click.option("--quote", metavar="CHARACTER", help="What encloses its values; '' if quotes are just text.")
@click.option(
    "--header", metavar="true|false|A,B", help="Whether its first line names the columns, or names for them."
)
@click.option(
    "--encoding", metavar="NAME", help="The encoding of the text in CSV or JSON files, such as cp1251."
)
@click.option("--dtype", metavar="NAME", help="The dtype of a raw array, such as uint16.")
@names_option("--shape", help="The shape of a whole raw file. Its first axis is the rows, and may be -1.")
@names_option(
    "--tensor-encoding", help="How to store tensors: int8 or zstd for all that it suits, or COLUMN=int8."
)
@json_option
def import_(
    source: tuple[str, ...],
    destination: str,
    format: str | None,
    key: list[str],
    delimiter: str | None,
    quote: str | None,
    header: str | None,
    encoding: str | None,
    dtype: str | None,
    shape: list[str],
    tensor_encoding: list[str],
    as_json: bool,
) -> None:
    """Make a cache from files that other tools wrote, or from another cache.

    SOURCE is files, folders or patterns. All of it is checked before anything is written. Run the same command
    again to resume.
    """
    from featcache.cli.support import paths
    from featcache.readers.display import describe
    from featcache.writers.convert import run
    from featcache.writers.convert.options import import_options

    def announce(name: str, rows: int, schema: Any) -> None:
        if not as_json:
            say(f"Found {counted(rows, 'row')} in the format {name}.")
            show_columns(describe.describe_schema(schema))
            say("")
            sys.stdout.flush()

    names = None if header is None else [name.strip() for name in header.split(",")]
    text = ("\t" if delimiter == "\\t" else delimiter, quote, _TRUTH.get(str(header).lower(), names), encoding)
    sizes = [click.INT(size) for size in shape] or None
    options = import_options(format, key, text, dtype, sizes, _encodings(tensor_encoding))
    if tensor_encoding and len(source) == 1 and paths.kind_of(paths.split_version(source[0])[0]) == "cache":
        snapshot = fc.Snapshot(run.convert(paths.open_snapshot(source[0])._source, destination, options, None))
        facts = {"format": "featcache", "notes": []}
    else:
        snapshot = fc.Snapshot(run.convert(source, destination, options, None, announce))
        facts = {"format": snapshot.identity["source"]["format"], "notes": snapshot.metadata["import"]["notes"]}
    columns = describe.describe_schema(snapshot._source.header.schema)
    show_snapshot(fc.Cache(destination).path, snapshot, as_json, **facts, columns=columns)


def _encodings(given: list[str]) -> str | dict[str, str] | None:
    if len(given) == 1 and "=" not in given[0]:
        return given[0]
    if not all("=" in each for each in given):
        raise click.UsageError("Give --tensor-encoding one encoding, or COLUMN=ENCODING for each column.")
    return {each.rpartition("=")[0]: each.rpartition("=")[2] for each in given} or None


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
