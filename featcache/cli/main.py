"""The `featcache` command: its subcommands, and errors as messages and exit codes."""

from __future__ import annotations

import contextlib
import io
import logging
import os
import sys
from collections.abc import Iterator
from typing import Any

import click

import featcache as fc
from featcache.cli import check, convert, info, look, query, status, upkeep
from featcache.cli.support.options import BROKEN_PIPE, DAMAGED, FAILED, INCOMPLETE, INTERRUPTED
from featcache.cli.support.printing import say

SECTIONS = {
    "Look": [look.ls, info.info, status.status, look.head, look.diff, look.plot],
    "Query": [query.sql, query.view, query.plan, check.check],
    "Keep up": [
        upkeep.merge,
        upkeep.absorb,
        upkeep.verify,
        upkeep.repair,
        upkeep.delete,
        upkeep.compact,
        upkeep.gc,
    ],
    "Share and convert": [upkeep.copy, convert.import_, convert.export],
}


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(f"Note: {record.getMessage()}", error=True)


@contextlib.contextmanager
def _explaining() -> Iterator[None]:
    logger = logging.getLogger("featcache")
    notes = _Notes(logging.WARNING)
    logger.addHandler(notes)
    try:
        try:
            yield
        finally:
            sys.stdout.flush()
    except BrokenPipeError:
        # Python flushes standard output again when it exits, and would report the broken pipe.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(BROKEN_PIPE)
    except KeyboardInterrupt:
        say("Interrupted.", error=True)
        sys.exit(INTERRUPTED)
    except (fc.CacheError, ModuleNotFoundError, OSError, UnicodeError) as error:
        say(*f"Error: {error}".split("\n"), error=True)
        codes = {fc.IncompleteError: INCOMPLETE, fc.CorruptError: DAMAGED}
        sys.exit(next((code for kind, code in codes.items() if isinstance(error, kind)), FAILED))
    finally:
        logger.removeHandler(notes)


class _Group(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        with _explaining():
            return super().invoke(ctx)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, commands in SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl([(f"{each.name:7}", each.get_short_help_str(70)) for each in commands])


@click.group(
    cls=_Group,
    commands=[each for commands in SECTIONS.values() for each in commands],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog="Exit codes: 0 done, 1 refused or failed, 2 wrong usage, 3 keys are missing, 4 damage, 5 diff found "
    "differences, 130 interrupted.\n\nExample: featcache info caches/speech",
)
@click.version_option(package_name="featcache")
def main() -> None:
    """Look at, query, keep up and convert training caches.

    A path can also be an s3://, gs:// or az:// URL, or for reading an https:// or hf:// one. CACHE@3 reads
    version 3 of a cache, and CACHE@complete its newest complete version.
    """
