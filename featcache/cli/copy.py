"""`featcache copy`."""

from __future__ import annotations

import click

from featcache.cli.support.options import command, json_option, names_option, partial_option
from featcache.cli.upkeep import show_snapshot


@command(
    "copy",
    "caches/speech s3://lab/shared/speech",
    'caches/speech@3 short-clips --columns frames --where "T < 500"',
    "hf://datasets/lab/speech caches/speech",
)
@click.argument("cache")
@click.argument("destination")
@names_option("-c", "--columns", help="Only these columns, and the key.")
@click.option("--where", metavar="SQL", help="Only the rows that meet this condition.")
@partial_option
@json_option
def copy(
    cache: str, destination: str, columns: list[str], where: str | None, partial: bool, as_json: bool
) -> None:
    """Write the current rows as a new cache that is safe to share.

    DESTINATION is a new or empty folder, on a disk or in a bucket. The copy holds no replaced or deleted rows, so
    any tool can glob its data folder. Run the same command again to resume.
    """
    from featcache.cli.support import paths

    copied = paths.open_snapshot(cache, partial).copy(destination, columns=columns or None, where=where)
    show_snapshot(paths.store_of(destination).url, copied, as_json)
