"""What several commands share: exit codes, options and the form of their help."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import click

Decorator = Callable[[Callable[..., None]], Callable[..., None]]
FAILED, INCOMPLETE, DAMAGED, DIFFERENT, INTERRUPTED, BROKEN_PIPE = 1, 3, 4, 5, 130, 141

json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
partial_option = click.option(
    "--partial", is_flag=True, help="Of an unfinished cache, read the rows that it has."
)


class Command(click.Command):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        """Every command opens a cache or a plan, and `paths` does so for all of them."""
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
    """Commands import what they use when they run, so that help loads neither NumPy nor pyarrow."""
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
