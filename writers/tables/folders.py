"""Folders of data files: which files make a table, which are missing, and what their paths say about the rows."""

from __future__ import annotations

import itertools
import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from urllib.parse import unquote

from featcache.format.errors import SHOWN, SchemaError, count, some
from featcache.format.storage.locations import is_url
from featcache.format.storage.store import Store
from featcache.writers.tables.inputs import Input, find_inputs, is_pattern

PARQUET_SUFFIXES = (".parquet", ".pq")
CACHE_REMEDY = (
    "fc.open reads it, and `featcache copy` copies it. To store its tensors in another way, import its folder alone, "
    "with tensor_encoding= (--tensor-encoding) and no other option."
)
_AS_PARQUET = 'pyarrow.parquet.write_table({}, "table.parquet")'
# For each format: the path of a file that marks its folder, and the code that writes its current rows.
_TABLES = {
    "Lance": (r"_versions/[^/]*\.manifest", _AS_PARQUET.format("lance.dataset(folder).to_table()")),
    "Delta": (r"_delta_log/.*", _AS_PARQUET.format("deltalake.DeltaTable(folder).to_pyarrow_table()")),
    "Iceberg": (
        r"metadata/(v\d+|\d+-[-0-9a-f]+)(\.gz)?\.metadata\.json(\.gz)?",
        _AS_PARQUET.format("catalog.load_table(name).scan().to_arrow()"),
    ),
    "Hudi": (r"\.hoodie/hoodie\.properties", 'spark.read.format("hudi").load(folder).write.parquet("table")'),
    "Paimon": (r"snapshot/snapshot-\d+", 'spark.read.format("paimon").load(folder).write.parquet("table")'),
}
_MARKED_IN = ("_versions", "_delta_log", "metadata", ".hoodie", "snapshot")
_OF = re.compile(r"(.*?)(?<!\d)(\d{1,9})([-_.]of[-_.](\d{1,9}))(?!\d)[^/]*")
_NUMBERED = re.compile(r"(.*?)(?<![\d=])(\d{1,9})((?:[-_/][A-Za-z]+)*)(?:\.[A-Za-z]\w*)*")
_DATED = re.compile(r"(?<!\d)(19|20)\d\d([-_/]?\d\d){,2}$")


@dataclass(frozen=True, slots=True)
class Gap:
    text: str
    """It continues a sentence about the source, as in "lacks 1 shard of 4: ..."."""
    certain: bool
    """Whether the files' names state their total. Other numbers may be ids."""


def names_several(path: str) -> bool:
    """Whether `path` is a folder or a pattern. The URL of a folder ends in a slash."""
    if is_url(path):
        return path.endswith("/") or ("?" not in path and is_pattern(path))
    return os.path.isdir(path) or (is_pattern(path) and not os.path.lexists(path))


def parquet_files(path: str, near: Sequence[Store]) -> list[Input]:
    """The files of a table. As in other readers, names that start with a dot or an underscore are not part of it."""
    found = find_inputs(path, "", None, near)
    if problems := table_format_notes(found):
        raise SchemaError(problems[0])
    if any(file.name == "plan.json" for file in found):
        raise SchemaError(f"{path} is a saved plan. Give fc.Plan.load(path).")
    files = [
        file
        for file in found
        if file.base.lower().endswith(PARQUET_SUFFIXES) and not re.search(r"(^|/)[._][^/=]*(/|$)", file.name)
    ]
    if not files:
        raise SchemaError(
            f"{path} has no Parquet files, only {some([file.name for file in found])}. Name one file of another kind."
        )
    if gaps := [gap.text for gap in shard_gaps(files, numbered=False)]:
        raise SchemaError(
            f"{path} {gaps[0]}. Fetch what is missing, or read the files one by one and join them with "
            "pyarrow.concat_tables."
        )
    return files


def shard_gaps(files: Sequence[Input], numbered: bool) -> list[Gap]:
    """The series of `files` that lack a number. A series that states no total counts only if `numbered`."""
    series: dict[tuple[str, str, int | None], dict[int, str]] = defaultdict(dict)
    for file in files:
        if match := _OF.fullmatch(file.name):
            series[match[1], match[3], int(match[4])][int(match[2])] = match[2]
        elif numbered and (match := _NUMBERED.fullmatch(file.name)) and not _DATED.search(match[1] + match[2]):
            series[match[1], match[3], None][int(match[2])] = match[2]
    gaps = []
    for (before, after, total), present in series.items():
        width = min(map(len, present.values()))
        if total is not None:
            first = int(0 not in present and total in present)
            numbers = range(first, first + total)
        else:
            numbers = range(min(present), max(present) + 1)
            # Numbers that lie far apart are ids, unless they are padded like 00002.
            padded = width > 2 and any(text.startswith("0") for text in present.values())
            if not padded and len(numbers) > 4 * len(present):
                continue
        if missing := len(numbers) - sum(number in numbers for number in present):
            absent = itertools.islice((number for number in numbers if number not in present), SHOWN)
            names = [f"{before}{number:0{width}}{after}" for number in absent]
            text = f"lacks {count(missing, 'shard')} of {len(numbers):,}: {some(names, missing)}"
            if total is not None and not present.keys() & {0, total}:
                text += f" (if they count from 1, the last, {total:0{width}}, in place of the first)"
            gaps.append(Gap(text, total is not None))
    return gaps


def hive_columns(file: Input) -> dict[str, str | None]:
    """The columns that folders such as `lang=de` give to all rows of a file."""
    pairs = re.findall(r"([^/=]+)=([^/]*)/", file.name)
    return {unquote(n): None if v == "__HIVE_DEFAULT_PARTITION__" else unquote(v) for n, v in pairs}


def table_format_notes(inputs: Sequence[Input]) -> list[str]:
    """Refuses the folder of a cache or a table format, which holds replaced rows too. Named files only get a note."""
    notes = []
    for folder, format in dict(_tables_around(inputs)).items():
        if format == "featcache":
            problem = f"{folder} is a cache already, and its files may hold replaced rows. {CACHE_REMEDY}"
        else:
            problem = (
                f"{folder} is a table in the {format} format, whose files may hold replaced and deleted rows. "
                f"Write its current rows as plain Parquet, and use that: {_TABLES[format][1]}"
            )
        if any(file.found for file in inputs if file.location.startswith(f"{folder}/")) or format == "Lance":
            raise SchemaError(problem)
        notes.append(problem)
    return notes


def _tables_around(inputs: Sequence[Input]) -> Iterator[tuple[str, str]]:
    """The folders of caches and table formats, with the format. On a disk, the folders above the files count too."""
    paths = [file.location for file in inputs if file.found]
    for file in inputs:
        if file.found and file.base == "cache.json" and re.search(rb'"format": ?"featcache"', file.read(4096)):
            yield posixpath.dirname(file.location), "featcache"
    above = set[str]()
    for file in inputs:
        folder = file.location if file.store is None and file.base.endswith((".parquet", ".lance")) else "/"
        while (folder := os.path.dirname(folder)) not in above and folder != "/":
            above.add(folder)
            in_data = os.path.basename(folder) == "data" and os.path.isdir(f"{folder}/../versions")
            if in_data and os.path.isfile(f"{folder}/../cache.json"):
                yield os.path.dirname(folder), "featcache"
            for name in _MARKED_IN:
                if os.access(marks := f"{folder}/{name}", os.R_OK) and os.path.isdir(marks):
                    paths += [f"{marks}/{mark}" for mark in os.listdir(marks)]
    for format, (mark, _) in _TABLES.items():
        pattern = re.compile(f"(.*)/{mark}")
        yield from ((match[1], format) for match in map(pattern.fullmatch, paths) if match)
