"""`featcache check`."""

from __future__ import annotations

from typing import Any

import click

import featcache as fc
from featcache.cli.support.options import command, json_option, names_option
from featcache.cli.support.printing import say, say_json, to_json
from featcache.readers.display.text import counted


@command(
    "check",
    "plans/curriculum",
    "plans/curriculum --batch-size 8 --shuffle full --workers 2 --report check.json",
)
@click.argument("path")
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
@click.option("--budget", type=(str, int), metavar="COLUMN TOTAL", help="Fill batches up to a padded total.")
@names_option("--bucket-by", help="Columns that are equal within a batch.")
@json_option
def check(path: str, report: str | None, workers: int, as_json: bool, **options: Any) -> None:
    """Compare a plan's batches with an independent read.

    PATH is a saved plan or a cache. It also measures padding and throughput. A difference exits with 4.
    """
    from featcache.cli.support import paths

    try:
        opened = paths.open_either(path)
        plan = opened if isinstance(opened, fc.Plan) else opened.plan()
    except fc.CacheError as error:
        if report:
            paths.write_file(
                report, to_json({"ok": False, "error": f"{type(error).__name__}: {error}"}).encode()
            )
        raise
    given = {name: value for name, value in options.items() if value not in (None, [])}
    found = plan.check(report=report, num_workers=workers, **given)
    if as_json:
        say_json(found)
        return
    epoch, compared = found["epoch"], ", ".join(f"{name} {n:,}" for name, n in found["compared"].items())
    say(
        f"All that was compared is as stored: {compared}.",
        f"An epoch has {counted(found['plan']['examples'], 'example')} in {counted(epoch['steps'], 'step')}.",
        *(f"Padding is {share:.1%} of {name}." for name, share in found["padding"].items()),
        f"It gives {found['throughput']['examples_per_second']:,.0f} examples a second.",
    )
