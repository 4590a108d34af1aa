"""`featcache info`."""

from __future__ import annotations

from typing import Any

import click

from featcache.cli.support.options import command, json_option
from featcache.cli.support.printing import say, say_json, say_table
from featcache.format.errors import count
from featcache.readers.display.text import cache_state, cell, fields, figure, pairs, size

MOST_VERSIONS = 10
MOST_LINES = 20
WIDEST = 100


@command("info", "caches/speech", "caches/speech@3 --json", "plans/curriculum")
@click.argument("path")
@click.option("--all", "everything", is_flag=True, help="List every version, partition and field.")
@json_option
def info(path: str, everything: bool, as_json: bool) -> None:
    """Show a cache's schema, sizes and versions, or a plan's stages.

    It reads no tensor. For the keys that a build still lacks, see `status`.
    """
    from featcache.cli.support import paths
    from featcache.format.memory.kernel import kernel_in_use
    from featcache.readers.display import describe

    if paths.kind_of(path) == "plan":
        found = describe.describe_plan(paths.store_of(path))
    else:
        folder, version = paths.split_version(path)
        found = describe.describe_cache(paths.header_of(folder), version, None if everything else MOST_VERSIONS)
    if as_json:
        say_json(found | {"read_path": kernel_in_use()})
        return
    if found["kind"] == "plan":
        show_plan(found)
    else:
        _show_cache(found, everything)
    say("", f"Read path on this machine: {kernel_in_use()}.")


def show_columns(columns: list[dict[str, Any]]) -> None:
    say_table(["column", "type", "notes"], [[c["name"], c["type"], ", ".join(c["traits"])] for c in columns])


def _show_cache(found: dict[str, Any], everything: bool) -> None:
    from featcache.readers.display.int8_sizes import saving

    def some(title: list[str], rows: list[list[Any]]) -> None:
        say_table(title, rows if everything else rows[:MOST_LINES], fit=not everything)
        if len(rows) > MOST_LINES and not everything:
            say(f"... and {len(rows) - MOST_LINES:,} more, which --all lists")

    say(f"Cache {found['path']}", *cache_state(found))
    show_columns(found["columns"])
    say(*map(saving, found["int8"]))
    if found["partition_by"]:
        rows = [
            [pairs(p["partition"]), figure(p["rows"]), figure(p["files"]), size(p["bytes"])]
            for p in found["partitions"]
        ]
        some(["partition", "rows", "files", "size"], rows)
    say_table(["made from", "uuid"], [[parent["path"], parent["uuid"]] for parent in found["made_from"]])
    for title in "identity", "metadata":
        values = [[name, cell(value)] for name, value in fields(found[title])]
        cut = [[n, v if everything or len(v) <= WIDEST else v[: WIDEST - 3] + "..."] for n, v in values]
        some([title, "value"], cut)
    say_table(
        ["version", "time", "operation", "rows", "notes"],
        [
            [v["version"], v["time"], v["operation"], figure(v["rows"]), _notes(v, found["pins"])]
            for v in found["versions"]
        ],
    )
    if earlier := found["version"] - len(found["versions"]):
        say(f"... and {earlier:,} earlier, which --all lists")


def _notes(version: dict[str, Any], pins: list[int]) -> str:
    notes = {"complete": version["complete"], "pinned": version["version"] in pins}
    return ", ".join(note for note, applies in notes.items() if applies)


def show_plan(found: dict[str, Any]) -> None:
    say(f"Plan {found['path']}", f"{count(found['examples'], 'example')}, fingerprint {found['fingerprint']}")
    fetches = [
        {
            **fetch,
            "type": f"{fetch['dtype']} tensor",
            "traits": [f"from {' or '.join(fetch['from'])}", *fetch["traits"]],
        }
        for fetch in found["fetches"]
    ]
    show_columns([column | {"traits": []} for column in found["columns"]] + fetches)
    say_table(["cache", "version", "path"], [[c["name"], c["version"], c["path"]] for c in found["caches"]])
    rows = [
        [
            stage["name"] or "(all)",
            figure(stage["start"]),
            figure(stage["examples"]),
            ", ".join(f"{name} {rows / stage['examples']:.1%}" for name, rows in stage["sources"].items()),
        ]
        for stage in found["stages"]
        if stage["name"] is not None or stage["sources"]
    ]
    say_table(["stage", "start", "examples", "mixture"], rows)
    if found["sql"]:
        say("", *found["sql"].strip().expandtabs(4).splitlines())
