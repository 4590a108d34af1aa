"""`featcache check`."""

from __future__ import annotations

from typing import Any

import click

import featcache as fc
from featcache.cli.support.options import command, fetch_option, json_option, names_option, parsed_fetches
from featcache.cli.support.printing import say, say_json, to_json
from featcache.format.errors import count


@command(
    "check",
    "plans/curriculum",
    "plans/curriculum --batch-size 8 --shuffle full --workers 2 --report check.json",
    "caches/speech --budget T 16000 --flat --pad-to 128 --shuffle full",
    'caches/episodes --fetch "chunk=c.actions span=-2,16 edge=repeat" --masks',
)
@click.argument("path")
@fetch_option
@click.option("--report", metavar="FILE", help="Write the result here as JSON, even if the check fails.")
@click.option(
    "--examples", type=click.IntRange(0), default=32, metavar="N", help="Random examples to compare; 32."
)
@click.option("--steps", type=click.IntRange(0), default=4, metavar="N", help="First batches to compare; 4.")
@click.option(
    "--workers", type=click.IntRange(0), default=0, metavar="N", help="Read in N spawned torch workers."
)
@click.option("--batch-size", type=click.IntRange(1), metavar="N", help="Rows in a batch; 32 without a budget.")
@click.option("--shuffle", type=click.Choice(["none", "blocks", "full"]), help="By default none.")
@click.option("--seed", type=click.IntRange(0), metavar="N", help="For the shuffle and the random examples; 0.")
@click.option(
    "--budget", type=(str, float), metavar="COLUMN TOTAL", help="Fill batches up to this total of lengths."
)
@names_option("--bucket-by", help="Columns that are equal within a batch.")
@click.option("--flat", is_flag=True, default=None, help="Join the examples of a batch without padding.")
@click.option("--masks", is_flag=True, default=None, help="Add a mask for each tensor that is padded.")
@click.option(
    "--pad-to", type=click.IntRange(1), metavar="N", help="Round padded lengths up to a multiple of N."
)
@click.option("--block-rows", type=click.IntRange(1), metavar="N", help="Rows in a run of --shuffle blocks.")
@click.option("--remainder", type=click.Choice(["keep", "drop"]), help="For a last, short step; keep.")
@click.option("--rank", type=click.IntRange(0), metavar="N", help="Check the batches of this rank; 0.")
@click.option("--world-size", type=click.IntRange(1), metavar="N", help="Ranks that share an epoch; 1.")
@click.option("--checksums", is_flag=True, default=None, help="Check the bytes that are read, as by default.")
@json_option
def check(
    path: str, fetch: dict[str, str], report: str | None, workers: int, as_json: bool, **options: Any
) -> None:
    """Compare a plan's batches with an independent read.

    PATH is a saved plan or a cache. With --fetch it must be a cache, which is the table `c`, and only those tensors
    are read from each row. The command also measures padding and throughput. A difference exits with 4.
    """
    from featcache.cli.support import paths

    try:
        plan = _plan(paths.open_either(path), parsed_fetches(fetch))
    except fc.CacheError as error:
        if report:
            paths.write_file(
                report, to_json({"ok": False, "error": f"{type(error).__name__}: {error}"}).encode()
            )
        raise
    given = {name: value for name, value in options.items() if value not in (None, [])}
    if (budget := given.get("budget")) and budget[1].is_integer():
        given["budget"] = (budget[0], int(budget[1]))
    found = plan.check(report=report, num_workers=workers, **given)
    if as_json:
        say_json(found)
        return
    epoch = found["epoch"]
    compared = ", ".join(f"{name} {n:,}" for name, n in found["compared"].items())
    say(
        f"All that was compared is as stored: {compared}.",
        f"An epoch has {count(found['plan']['examples'], 'example')} in {count(epoch['steps'], 'step')}.",
        *(f"Padding is {share:.1%} of {name}." for name, share in found["padding"].items()),
        f"It gives {found['throughput']['examples_per_second']:,.0f} examples a second.",
    )


def _plan(opened: fc.Plan | fc.Snapshot, fetches: dict[str, fc.Fetch]) -> fc.Plan:
    from featcache.sql.engine import quoted

    if not fetches:
        return opened if isinstance(opened, fc.Plan) else opened.plan()
    if isinstance(opened, fc.Plan):
        raise click.UsageError("A saved plan has its fetches already. Leave out --fetch, or give a cache.")
    scalars = ", ".join(map(quoted, opened._source.header.schema.plain.names))
    return fc.plan(f"SELECT {scalars} FROM c", tables={"c": opened}, fetch=fetches)
