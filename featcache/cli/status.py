"""`featcache status`."""

from __future__ import annotations

import dataclasses
import datetime
import sys
from time import sleep
from typing import Any

import click

from featcache.cli.support.options import command
from featcache.cli.support.output import Output, output_options
from featcache.cli.support.printing import say, say_table, to_json
from featcache.format.errors import count
from featcache.readers.display.text import Figure, figure, pairs

MOST_WRITERS = 20


@command("status", "caches/speech --watch", "caches/speech --missing -o todo.parquet", "caches/speech --failed")
@click.argument("cache")
@click.option("--watch", is_flag=True, help="Show it again and again, until the cache is complete.")
@click.option(
    "--interval", type=click.FloatRange(0.05, 86_400), default=5, metavar="SECONDS", help="For --watch; 5."
)
@click.option("--missing", is_flag=True, help="List the keys that are still to be written.")
@click.option("--failed", is_flag=True, help="List the keys that failed, with their errors.")
@click.option("--skipped", is_flag=True, help="List the keys that were left out, with the reasons.")
@output_options
def status(
    cache: str, watch: bool, interval: float, missing: bool, failed: bool, skipped: bool, output: Output
) -> None:
    """Show how far a build is, by partition and by writer.

    It only reads, so it can run beside any number of builders.
    """
    from featcache.cli.support import paths

    if watch + missing + failed + skipped > 1:
        raise click.UsageError("Give only one of --watch, --missing, --failed and --skipped.")
    if missing or failed or skipped:
        opened = paths.open_cache(cache)
        if missing:
            output.write(opened.missing())
        else:
            output.write(opened.status().failures if failed else opened.status().skips)
        return
    if output.path or output.format in ("csv", "parquet"):
        raise click.UsageError(
            "--output, CSV and Parquet are for the lists of --missing, --failed and --skipped."
        )
    opened = paths.open_cache(cache)
    while True:
        now = opened.status()
        found = {
            f.name: getattr(now, f.name) for f in dataclasses.fields(now) if f.name not in ("failures", "skips")
        }
        if output.format != "table":
            print(to_json({"path": opened.path, **found}, None if watch or output.format == "jsonl" else 2))
        else:
            if watch:
                click.clear()
            _show(opened.path, found)
        if now.complete or not watch:
            return
        sys.stdout.flush()
        sleep(interval)


def _show(path: str, found: dict[str, Any]) -> None:
    done = found["done"]
    missing = found["missing"]
    if found["complete"]:
        say(f"{path} is complete at version {found['version']}: {count(done, 'key')}.")
    elif missing:
        share = done * 1000 // (done + missing) / 10
        failed = f", of which {found['failed']:,} failed (--failed says why)" if found["failed"] else ""
        say(f"{path} has {done:,} of {count(done + missing, 'key')} ({share}%): {missing:,} missing{failed}.")
    elif done or found["unexpected"] or found["skipped"]:
        say(f"{path} has {count(done, 'key')} and none missing, but is not merged: run `featcache merge`.")
    else:
        say(f"{path} has no rows yet.")
    if found["skipped"]:
        say(f"Left out: {count(found['skipped'], 'key')} (--skipped says why).")
    if found["unexpected"]:
        say(f"It also has rows for {count(found['unexpected'], 'unexpected key')}.")
    counts = ("done", "missing", "failed")
    partitions = [
        [pairs(p["partition"]) if p["partition"] else "(not known yet)", *(figure(p[name]) for name in counts)]
        for p in found["partitions"]
        if p["partition"] != {}
    ]
    say_table(["partition", *counts], partitions)
    writers = sorted(found["writers"], key=lambda writer: not writer["active"])
    shown = writers[: max(MOST_WRITERS, sum(writer["active"] for writer in writers))]
    say_table(["writer", "state", "committed", "rows a second", "time left"], [_writer(w) for w in shown])
    if len(shown) < len(writers):
        say(f"... and {len(writers) - len(shown):,} more that are idle, which --json lists")


def _writer(writer: dict[str, Any]) -> list[str]:
    rate = writer["rate"]
    left = writer["seconds_left"]
    return [
        writer["writer"],
        "active" if writer["active"] else "idle",
        figure(writer["committed"]),
        Figure("" if rate is None else f"{rate:,.1f}"),
        Figure("" if left is None else datetime.timedelta(seconds=round(min(left, 1e9)))),
    ]
