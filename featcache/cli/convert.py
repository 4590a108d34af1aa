"""`featcache import` and `featcache export`."""

from __future__ import annotations

import json
import re
import sys
from typing import Any

import click

import featcache as fc
from featcache.cli.info import show_columns
from featcache.cli.support.options import command, json_option, named_option, names_option
from featcache.cli.support.printing import say, say_json
from featcache.cli.upkeep import show_snapshot
from featcache.format.errors import count

SOURCES = "webdataset tensors dict array raw hdf5 columns parquet arrow megatron jsonl csv"
_TRUTH = {"true": True, "false": False}


@command(
    "import",
    "'shards/train-{000..127}.tar' caches/latents",
    "embeddings.parquet caches/text --key id",
    """features caches/clips --identity '{"model": "v2"}' --columns 'frames=float16[T,64]'""",
    "'shards/*.tar' caches/codes --index shards/index.jsonl --key clip",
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
    "a group or dataset in hdf5, and an index of a file's parallel arrays in columns.",
)
@names_option(
    "--key", help="The columns that identify a row. Otherwise its name does, or its number in `index`."
)
@click.option("--identity", metavar="JSON", help="What made the rows, as a later build will give it.")
@named_option(
    "--columns",
    metavar="NAME=TYPE",
    help="A column's type, such as str, int, list[str] or float16[T,64]. Repeat it.",
)
@named_option("--rename", metavar="OLD=NEW", help="A new name for a column; OLD= leaves it out. Repeat it.")
@names_option("--partition-by", help="Columns whose values each get files of their own.")
@click.option("--metadata", metavar="JSON", help="An object to store once, for those who read the cache.")
@click.option(
    "--index", metavar="FILE", help="A table, or a pattern of them, with the rows' keys and more columns."
)
@names_option("--index-on", help="Its column of the rows' names, or those of files and names, or `position`.")
@click.option(
    "--offsets", metavar="FILE", help="Where each row starts in a file of tokens; or a suffix, like .idx."
)
@click.option(
    "--on-missing",
    type=click.Choice(["error", "skip", "fill"]),
    default="error",
    help="For data that is known to be missing: stop, go on without it, or keep HDF5's fill value.",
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
@click.option("--decimal", type=click.Choice([".", ","]), help="The decimal mark in a CSV file.")
@click.option("--comment", metavar="CHARACTER", help="What starts its comment lines; '' if it has none.")
@click.option("--records", metavar="FIELD|false", help="The field of a JSON object that holds the rows.")
@click.option("--dtype", metavar="NAME", help="The dtype of a raw array, such as uint16.")
@names_option("--shape", help="The shape of a whole raw file. Its first axis is the rows, and may be -1.")
@names_option(
    "--tensor-encoding", help="How to store tensors: int8 or zstd for all that it suits, or COLUMN=int8."
)
@json_option
def import_(source: tuple[str, ...], destination: str, as_json: bool, **given: Any) -> None:
    """Make a cache from files that other tools wrote, or from another cache.

    SOURCE is files, folders or patterns. All of it is checked before anything is written. Run the same command
    again to resume, or to add the files that are new.
    """
    from featcache.cli.support import paths
    from featcache.format.manifests.imported import import_record
    from featcache.readers.display import describe
    from featcache.readers.snapshot.reader import PartialView
    from featcache.writers.convert import run
    from featcache.writers.convert.options import import_options

    facts: dict[str, Any] = {}

    def announce(found: Any) -> None:
        facts.update(format=found.source.name, notes=found.notes)
        if not as_json:
            say(f"Found {count(len(found.keys), 'row')} in the format {found.source.name}.")
            show_columns(describe.describe_schema(found.schema))
            say("")
            sys.stdout.flush()

    options = import_options(**given | _parsed(given))
    if (
        options.tensor_encoding
        and len(source) == 1
        and paths.kind_of(paths.split_version(source[0])[0]) == "cache"
    ):
        reader = run.convert(paths.open_snapshot(source[0])._source, destination, options, None)
        facts.update(format="featcache", notes=[])
    else:
        reader = run.convert(source, destination, options, None, announce)
    facts = {name: import_record(reader.header, name) for name in ("format", "notes")} | facts
    if isinstance(reader.snapshot, PartialView) and not as_json:
        say(f"{reader.header.url} has {count(len(reader), 'row')}, and other keys that are still missing.")
    else:
        columns = describe.describe_schema(reader.header.schema)
        show_snapshot(reader.header.url, fc.Snapshot(reader), as_json, **facts, columns=columns)


def _parsed(given: dict[str, Any]) -> dict[str, Any]:
    """The options that `fc.convert` takes in another form than a shell gives them."""
    header = given["header"]
    records = given["records"]
    names = None if header is None else [name.strip() for name in header.split(",")]
    return {
        "identity": _json(given["identity"], "--identity"),
        "metadata": _json(given["metadata"], "--metadata"),
        "columns": {name: _column_type(text) for name, text in given["columns"].items()},
        "rename": {old: new or None for old, new in given["rename"].items()},
        "delimiter": "\t" if given["delimiter"] == "\\t" else given["delimiter"],
        "header": _TRUTH.get(str(header).lower(), names),
        "records": False if str(records).lower() == "false" else records,
        "shape": [click.INT(size) for size in given["shape"]] or None,
        "tensor_encoding": _encodings(given["tensor_encoding"]),
    }


def _json(text: str | None, option: str) -> Any:
    """A bare word, such as a model's name, is text."""
    if text is None or not re.match(r'\s*[{["]', text):
        return text
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise click.UsageError(f"{option} is not valid JSON: {error}.") from None


def _column_type(text: str) -> Any:
    import pyarrow as pa

    from featcache.format.scalars import PYTHON, SIMPLE

    name, bracket, inside = text.strip().removesuffix("]").partition("[")
    if name == "list" and bracket and isinstance(item := _column_type(inside), pa.DataType):
        return pa.list_(item)
    if bracket:
        axes = [axis.strip() for axis in inside.split(",") if axis.strip()]
        return fc.Tensor(name, [int(axis) if axis.isdecimal() else axis for axis in axes])
    simple = SIMPLE | {python.__name__: SIMPLE[stored] for python, stored in PYTHON.items()}
    if name not in simple:
        raise click.UsageError(
            f"{text!r} is not a type. Give {', '.join(simple)}, or a tensor like float16[T,64]."
        )
    return simple[name]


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
        say(f"Wrote {count(len(snapshot), 'row')} to {count(len(files), 'file')} in {destination}.")
