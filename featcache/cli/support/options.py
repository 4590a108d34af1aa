"""What several commands share: exit codes, options and the form of their help."""

from __future__ import annotations

import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import click

import featcache as fc

Decorator = Callable[[Callable[..., None]], Callable[..., None]]
FAILED = 1
INCOMPLETE = 3
DAMAGED = 4
DIFFERENT = 5
INTERRUPTED = 130
BROKEN_PIPE = 141

json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
partial_option = click.option(
    "--partial", is_flag=True, help="Of an unfinished cache, read the rows that it has."
)
FETCH_SETTINGS = "on=A,B span=START,STOP stride=N edge=repeat|pad concat dtype=D pad=X"
WHOLE = re.compile(r"-?\d+")
FETCH_PARSERS: dict[str, Callable[[str], Any]] = {
    "on": lambda value: value.split(","),
    "span": lambda value: tuple(int(end) if WHOLE.fullmatch(end) else end for end in value.split(",")),
    "stride": int,
    "edge": str,
    "concat": {"": True, "true": True, "false": False}.__getitem__,
    "dtype": str,
    "pad": lambda value: int(value) if WHOLE.fullmatch(value) else float(value),
}


class Command(click.Command):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        """Every command opens a cache or a plan, so every command gets --follow-links, which `paths` reads."""
        super().__init__(*arguments, **options)
        self.params.append(
            click.Option(
                ["--follow-links"],
                is_flag=True,
                expose_value=False,
                callback=lambda context, _, given: context.meta.update(follow_links=given),
                help="Read files that are symbolic links to places outside the folder.",
            )
        )

    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Examples"):
            for line in (self.epilog or "").splitlines():
                formatter.write(f"  {line}\n")


def command(name: str, *examples: str) -> Callable[[Callable[..., None]], click.Command]:
    """Declare a command with examples. Its body imports what it uses, so that help loads neither NumPy nor pyarrow."""
    return click.command(name, cls=Command, epilog="\n".join(f"featcache {name} {each}" for each in examples))


def named_option(*names: str, metavar: str, help: str) -> Decorator:
    """An option that is given once for each NAME=VALUE, and reaches the command as a dict."""

    def parse(context: click.Context, option: click.Parameter, given: Sequence[str]) -> dict[str, str]:
        found: dict[str, str] = {}
        for each in given:
            name, equals, value = each.partition("=")
            if not name or not equals:
                raise click.BadParameter(f"{each!r} is not of the form {metavar}.")
            if name in found:
                raise click.BadParameter(f"{name!r} is given twice.")
            found[name] = value
        return found

    return click.option(*names, metavar=metavar, help=help, multiple=True, callback=parse)


def names_option(*names: str, help: str) -> Decorator:
    """Column names, separated by commas or in several options."""

    def parse(context: click.Context, option: click.Parameter, given: Sequence[str]) -> list[str]:
        return [name.strip() for each in given for name in each.split(",")]

    return click.option(*names, metavar="A,B", help=help, multiple=True, callback=parse)


fetch_option = named_option(
    "--fetch",
    metavar="NAME=TABLE.COLUMN",
    help=f"A tensor to fetch. In the same argument may follow: {FETCH_SETTINGS}",
)


def parsed_fetches(given: Mapping[str, str]) -> dict[str, fc.Fetch]:
    """The values of `--fetch`, each of which spells an `fc.Fetch` in one argument."""
    return {name: _fetch(text) for name, text in given.items()}


def _fetch(text: str) -> fc.Fetch:
    try:
        tensor, *settings = shlex.split(text)
        table, column = tensor.split(".", 1)
        options = {
            name: FETCH_PARSERS[name](value) for name, _, value in (each.partition("=") for each in settings)
        }
    except (KeyError, ValueError):
        raise click.BadParameter(
            f"{text!r} is not TABLE.COLUMN and then any of {FETCH_SETTINGS}.", param_hint="--fetch"
        ) from None
    return fc.Fetch(table, column, **options)
