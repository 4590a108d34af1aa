"""The option `--fetch`, which spells an `fc.Fetch` in one argument."""

from __future__ import annotations

import re
import shlex
from collections.abc import Callable, Mapping
from typing import Any

import click

import featcache as fc
from featcache.cli.support.options import named_option

SETTINGS = "on=A,B span=START,STOP stride=N edge=repeat|pad concat dtype=D pad=X"
WHOLE = re.compile(r"-?\d+")
PARSERS: dict[str, Callable[[str], Any]] = {
    "on": lambda value: value.split(","),
    "span": lambda value: tuple(int(end) if WHOLE.fullmatch(end) else end for end in value.split(",")),
    "stride": int,
    "edge": str,
    "concat": {"": True, "true": True, "false": False}.__getitem__,
    "dtype": str,
    "pad": lambda value: int(value) if WHOLE.fullmatch(value) else float(value),
}

fetch_option = named_option(
    "--fetch",
    metavar="NAME=TABLE.COLUMN",
    help=f"A tensor to fetch. In the same argument may follow: {SETTINGS}",
)


def parsed_fetches(given: Mapping[str, str]) -> dict[str, fc.Fetch]:
    return {name: _fetch(text) for name, text in given.items()}


def _fetch(text: str) -> fc.Fetch:
    try:
        tensor, *settings = shlex.split(text)
        table, column = tensor.split(".", 1)
        options = {name: PARSERS[name](value) for name, _, value in (each.partition("=") for each in settings)}
    except (KeyError, ValueError):
        raise click.BadParameter(
            f"{text!r} is not TABLE.COLUMN and then any of {SETTINGS}.", param_hint="--fetch"
        ) from None
    return fc.Fetch(table, column, **options)
