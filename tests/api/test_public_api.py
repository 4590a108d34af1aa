"""What is public is kept for good. `public_api.txt` lists it: add lines, but never change or remove one's meaning."""

import dataclasses
import inspect
import json
import re
import subprocess
import sys
from pathlib import Path

import click

import featcache as fc
import featcache.torch
from featcache._cache import Report
from featcache.cli.main import main
from featcache.readers.batches.batches import Batches
from featcache.writers.build.status import Status
from featcache.writers.intake.writer import Writer
from featcache.writers.upkeep.gc import Garbage
from featcache.writers.upkeep.verify import Damage, Verification

HERE = Path(__file__).parent
RETURNED = (Batches, Damage, Garbage, Report, Status, Verification, Writer)
PROTOCOLS = ("__bool__", "__enter__", "__getitem__", "__getitems__", "__iter__", "__len__")
# What Accelerate reads from a DataLoader.
FOR_TRAINERS = ("drop_last", "use_stateful_dataloader")


def signature(function):
    given = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in given if each.name != "self"]
    return str(inspect.Signature(bare)).replace("'", '"')


def members(kind):
    fields = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    for name in sorted({*fields, *vars(kind)} - {*FOR_TRAINERS}):
        if not name.startswith("_") or name in PROTOCOLS:
            called = name not in (*fields, *PROTOCOLS) and inspect.isroutine(value := getattr(kind, name))
            yield f"{kind.__name__}.{name}" + (signature(value) if called and callable(value) else "")


def names_of(module, prefix):
    for name in module.__all__:
        value = getattr(module, name)
        if isinstance(value, type) and issubclass(value, Exception):
            yield f"{prefix}.{name} < {value.__base__.__name__}"
        else:
            # Only the library makes plans and snapshots.
            yield f"{prefix}.{name}" + ("" if name in ("Plan", "Snapshot") else signature(value))
        if isinstance(value, type):
            yield from members(value)


def ray_names():
    """In a process of its own, since Ray reads its settings once, on import, and other tests must choose them."""
    code = (
        "import json, featcache.ray as r, test_public_api as t; print(json.dumps([*t.names_of(r, r.__name__)]))"
    )
    return json.loads(subprocess.run([sys.executable, "-c", code], cwd=HERE, stdout=subprocess.PIPE).stdout)


def commands():
    for name, command in sorted(main.commands.items()):
        for each in command.params:
            said = (
                each.name.upper()
                if isinstance(each, click.Argument)
                else " ".join(each.opts + each.secondary_opts)
            )
            values = f" {'|'.join(each.type.choices)}" if isinstance(each.type, click.Choice) else ""
            yield f"featcache {name} {said}{values}"


def surface():
    returned = [line for kind in RETURNED for line in members(kind)]
    torch = names_of(featcache.torch, "featcache.torch")
    return [*names_of(fc, "fc"), *returned, *torch, *ray_names(), *commands()]


PINNED = (HERE / "public_api.txt").read_text().splitlines()


def test_the_public_names_arguments_and_flags_are_the_pinned_ones():
    assert surface() == PINNED


def test_the_reference_has_every_name_with_its_arguments():
    api, manual = [(HERE.parent / "docs" / page).read_text() for page in ("api.md", "commands.md")]
    lacking = []
    for line in PINNED:
        if line.startswith("featcache "):
            found = all(word in manual for word in line.split()[1:] if word.startswith("--"))
        elif "(" in line:
            found = f"`{line.replace('=None', '')}`" in api
        else:
            kind, _, name = line.split()[0].partition(".")
            in_its_row = re.search(rf"^\| `(fc\.)?{kind}\b.*\b{name}\b", api, re.MULTILINE)
            found = name in PROTOCOLS or f"`{kind}.{name}`" in api or in_its_row
        lacking += [line] * (not found)
    assert lacking == []
