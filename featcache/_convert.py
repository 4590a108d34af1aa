"""`fc.convert`."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from featcache._snapshot import Snapshot
from featcache.format.schema import Names, Schema
from featcache.format.storage.locations import Location, Options
from featcache.writers.convert import run


def convert(
    source: Location | Sequence[Location],
    destination: Location,
    *,
    format: str | None = None,
    key: Names = None,
    storage_options: Options = None,
) -> Snapshot:
    """Import files that other tools wrote as a cache. Call it again to resume; another source is refused.

    `source` is a file, a folder, a pattern or a list of them. `format` is detected unless given: "webdataset",
    "tensors" (a row for each file), "array" (a row for each index of a .npy), "parquet", "arrow", "megatron",
    "jsonl" or "csv". `key` names the columns that identify a row. Without it, samples and files are keyed by
    their names, in `key`, and other rows are numbered from 0, in `index`.

    All of the source is checked before anything is written. Memory holds the keys and one batch of rows.
    """
    return Snapshot(run.convert(source, destination, format, key, storage_options))


def convert_announcing(
    source: Sequence[str],
    destination: str,
    format: str | None,
    key: Names,
    show: Callable[[str, int, Schema], None],
) -> Snapshot:
    """`show` gets the format, the number of rows and the schema as soon as they are known."""
    return Snapshot(
        run.convert(
            source,
            destination,
            format,
            key,
            None,
            lambda found: show(found.source.name, len(found.keys), found.schema),
        )
    )
