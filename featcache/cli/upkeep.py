"""`featcache merge`, `absorb`, `verify`, `repair`, `delete`, `compact`, `gc` and `copy`."""

from __future__ import annotations

import dataclasses
import sys
from typing import Any

import click

import featcache as fc
from featcache.cli.support.options import DAMAGED, Decorator, command, json_option, names_option, partial_option
from featcache.cli.support.printing import say, say_json
from featcache.format.errors import count
from featcache.readers.display.text import size, some_keys

MOST_FILES = 20


def _cache(path: str) -> fc.Cache:
    from featcache.cli.support import paths

    return paths.open_cache(path)


def _on_conflict(help: str) -> Decorator:
    return click.option(
        "--on-conflict", type=click.Choice(["error", "first", "last"]), default="error", help=help
    )


def show_snapshot(path: str, snapshot: fc.Snapshot, as_json: bool, **more: Any) -> None:
    rows = len(snapshot)
    files = len(snapshot.files)
    if as_json:
        say_json({"path": path, "version": snapshot.version, "rows": rows, "files": files, **more})
    else:
        say(
            f"{path} is complete at version {snapshot.version}: {count(rows, 'row')} in {count(files, 'file')}."
        )


@command("merge", "caches/speech", "caches/speech --on-conflict last")
@click.argument("cache")
@_on_conflict("Which row to keep when two commits differ for a key; by default neither.")
@json_option
def merge(cache: str, on_conflict: Any, as_json: bool) -> None:
    """Make a snapshot of what is committed.

    If it cannot, it names the keys that are missing, unexpected or in conflict.
    """
    opened = _cache(cache)
    show_snapshot(opened.path, opened.merge(on_conflict=on_conflict), as_json)


@command("absorb", "caches/speech s3://other-cluster/speech", "caches/speech caches/redone --on-conflict last")
@click.argument("cache")
@click.argument("other")
@_on_conflict("Where both have a key with differing rows, first keeps CACHE's row, and last takes OTHER's.")
@json_option
def absorb(cache: str, other: str, on_conflict: Any, as_json: bool) -> None:
    """Take in the keys and rows of another cache.

    The two must have the same columns and identity. OTHER is only read.
    """
    opened = _cache(cache)
    theirs = _cache(other)
    opened.absorb(theirs, on_conflict=on_conflict)
    _show_change(opened, f"Absorbed {theirs.path}.", as_json, absorbed=theirs.path)


def _show_change(cache: fc.Cache, done: str, as_json: bool, **more: Any) -> None:
    now = cache.status()
    if as_json:
        facts = {name: getattr(now, name) for name in ("version", "complete", "done", "missing")}
        say_json({"path": cache.path, **more, **facts})
    else:
        lacks = f" and lacks {now.missing:,}: build it again" if now.missing else ""
        say(f"{done} Version {now.version} has {count(now.done, 'key')}{lacks}.")


@command("verify", "caches/speech", "caches/speech --deep --json")
@click.argument("cache")
@click.option("--deep", is_flag=True, help="Read every byte against the checksums and row digests.")
@json_option
def verify(cache: str, deep: bool, as_json: bool) -> None:
    """Check that every file is there and whole.

    It names each damaged file with its keys, and then exits with 4.
    """
    report = _cache(cache).verify(deep=deep)
    _show_damage(report, as_json, f"Run `featcache repair {cache}`, then build or import again.")
    sys.exit(0 if report.ok else DAMAGED)


@command("repair", "caches/speech")
@click.argument("cache")
@json_option
def repair(cache: str, as_json: bool) -> None:
    """Mark the keys of damaged rows as missing, for the next build."""
    _show_damage(_cache(cache).repair(), as_json, "Repaired. Build or import again to restore lost rows.")


def _show_damage(report: Any, as_json: bool, remedy: str) -> None:
    if as_json:
        from featcache.cli.support import paths

        damage = [
            {"path": d.path, "problem": d.problem, "keys": paths.records_of(d.keys)} for d in report.damage
        ]
        facts = {name: getattr(report, name) for name in ("ok", "version", "deep", "files", "rows")}
        say_json(facts | {"damage": damage})
    elif report.ok:
        how = "every byte" if report.deep else "only the sizes (--deep reads every byte)"
        held = f"{count(report.files, 'file')} with {count(report.rows, 'row')}"
        say(f"No damage in version {report.version}. Checked {how} of {held}.")
    else:
        for found in report.damage:
            say(f"{found.path}: {found.problem}" + (f"; {some_keys(found.keys)}" if len(found.keys) else ""))
        say(remedy)


@command("delete", "caches/speech clip-0513 clip-0515", "caches/speech --keys withdrawn.csv")
@click.argument("cache")
@click.argument("named", nargs=-1, metavar="[KEY]...")
@click.option("--keys", metavar="FILE", help="A Parquet, CSV or JSON Lines file that has the key columns.")
@json_option
def delete(cache: str, named: tuple[str, ...], keys: str | None, as_json: bool) -> None:
    """Drop the rows of some keys, and stop wanting them.

    If any key is unknown, nothing is deleted. Earlier versions keep the rows until `gc` removes their files.
    Put -- before a key that starts with a dash.
    """
    from featcache.cli.support import paths

    if bool(named) == bool(keys):
        raise click.UsageError("Name the keys, or give a table of them with --keys, but not both.")
    opened = _cache(cache)
    table = paths.keys_of(opened, keys or named)
    if (deleted := opened.delete(table)) == len(table):
        done = f"Deleted {some_keys(table)}."
    elif deleted:
        done = f"Deleted {deleted:,} of {some_keys(table)}. The cache had already dropped the rest."
    else:
        done = f"Nothing changed: the cache had already dropped {some_keys(table)}."
    _show_change(opened, done, as_json, deleted=deleted)


@command("compact", "caches/speech", 'caches/speech --order-by "rand(0, clip)"')
@click.argument("cache")
@click.option("--order-by", metavar="SQL", help="Also sort the rows of each partition.")
@json_option
def compact(cache: str, order_by: str | None, as_json: bool) -> None:
    """Join small files, and reorder rows if asked.

    The old files stay until `gc` removes them.
    """
    opened = _cache(cache)
    show_snapshot(opened.path, opened.compact(order_by=order_by), as_json)


@command("gc", "caches/speech", "caches/speech --retention-days 1 --unpin 4 --yes")
@click.argument("cache")
@click.option("--yes", is_flag=True, help="Delete them.")
@click.option(
    "--retention-days",
    type=click.FloatRange(0),
    default=7,
    metavar="DAYS",
    help="Keep all that was written or current this recently; 7. With 0, nothing else may be using the cache.",
)
@click.option(
    "--unpin", type=click.IntRange(0), multiple=True, metavar="VERSION", help="Release a plan's snapshot."
)
@json_option
def gc(cache: str, yes: bool, retention_days: float, unpin: tuple[int, ...], as_json: bool) -> None:
    """List the files that nothing needs, or with --yes delete them."""
    garbage = _cache(cache).gc(dry_run=not yes, retention_days=retention_days, unpin=unpin)
    if as_json:
        say_json(dataclasses.asdict(garbage))
    elif not garbage.files:
        say(f"Nothing to delete that is older than {retention_days:g} days.")
    else:
        more = len(garbage.files) - MOST_FILES
        say(*garbage.files[:MOST_FILES], *([f"... and {more:,} more, which --json lists"] if more > 0 else []))
        what = f"{count(len(garbage.files), 'file')}, {size(garbage.size)}"
        say(
            f"Deleted {what}." if yes else f"Would delete {what}. This was a dry run: add --yes to delete them."
        )


@command(
    "copy",
    "caches/speech s3://lab/shared/speech",
    'caches/speech@3 short-clips --columns frames --where "T < 500"',
    "plans/curriculum shared/curriculum",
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
    """Copy a cache's current rows, or a saved plan with its caches.

    CACHE may also be a saved plan. DESTINATION is a new or empty folder, on a disk or in a bucket. A copy holds no
    replaced or deleted rows, so any tool can glob its data folder. Run the same command again to resume.
    """
    from featcache._plan import Plan
    from featcache.cli.support import paths
    from featcache.writers.share.plans import copy_plan

    opened = paths.open_either(cache, partial)
    if not isinstance(opened, Plan):
        copied = opened.copy(destination, columns=columns or None, where=where)
        show_snapshot(paths.store_of(destination).url, copied, as_json)
        return
    if columns or where or partial:
        raise click.UsageError(
            "A plan is copied with whole snapshots. Leave out --columns, --where and --partial."
        )
    path = copy_plan(opened._examples, destination, None).url
    if as_json:
        say_json({"path": path, "examples": len(opened), "fingerprint": opened.fingerprint})
    else:
        say(f"{path} holds the plan of {count(len(opened), 'example')}, and the caches that it reads.")
