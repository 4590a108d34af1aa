"""The README of a copy: a dataset card for the Hugging Face Hub, in which users' text stays text."""

from __future__ import annotations

import json
import re
from typing import Any

from featcache.format.errors import count
from featcache.format.manifests.file_list import FileList
from featcache.format.manifests.header import HEADER, CacheHeader
from featcache.format.manifests.versions import Version
from featcache.format.readme import NEWEST_ROWS
from featcache.readers.display.describe import describe_schema
from featcache.readers.display.text import safe, size

GLOB = "data/**/*.parquet"
MAGNITUDES = ("1K", "10K", "100K", "1M", "10M", "100M", "1B", "10B", "100B", "1T")
LONGEST_JSON = 10_000
ENCODINGS = {
    "list": "a flat list of its elements in C order",
    "bytes": "its elements in C order, as little-endian bytes",
    "zstd": "its elements in C order, as little-endian bytes in one Zstandard frame",
    "int8": "its elements rounded to 8 bits, with their scales; featcache's SPEC.md has SQL that decodes them",
}


def card(header: CacheHeader, version: Version, files: FileList) -> str:
    skips = version.snapshot.skipped.rows if version.snapshot and version.snapshot.skipped else 0
    remarks = ""
    if skips:
        remarks += f" Its build skipped {count(skips, 'more key')}, for the reasons in `snapshot.skipped`."
    if "partial" in (header.copy_of or {}):
        remarks += " It was copied from an unfinished cache, which wanted more."
    columns = "\n".join(
        f"| {_code(column['name'])} | {_code(column['type'])} | {', '.join(column['traits'])} |"
        for column in describe_schema(header.schema)
    )
    used = {tensor.encoding for tensor in header.schema.tensors.values()}
    encodings = "".join(
        f"- A tensor stored as `{name}` is {text}.\n" for name, text in ENCODINGS.items() if name in used
    )
    metadata = f"\n## Metadata\n\n{_json(header.metadata)}\n" if header.metadata else ""
    held = f"{count(files.rows, 'row')}, one for each key: {size(files.size)} in {count(len(files), 'file')}"
    return f"""\
---
tags:
- featcache
size_categories:
- {_size_category(files.rows)}
configs:
- config_name: default
  data_files:
  - split: train
    path: "{GLOB}"
---

# A copy of a featcache cache

This folder holds {held}.{remarks}

## Columns

| Name | Type | Notes |
|---|---|---|
{columns}

{encodings}- An axis is a column that gives, in each row, the size of the tensors' axis of that name.
- The files also have columns whose names start with `_`, which are featcache's own.

## Identity

This is what made the rows. featcache refuses to add rows that anything else made.

{_json(header.identity)}
{metadata}
## Reading it with featcache

```python
import featcache as fc

snapshot = fc.open(".")  # This folder's path or URL, such as "hf://datasets/OWNER/NAME".
for batch in snapshot.plan().batches(batch_size=32, shuffle="blocks"):
    print(list(batch))
```

## Reading it without featcache

The copy was written with every row once and no others, so any Parquet reader can glob `data/`. In DuckDB:

```sql
SELECT * FROM read_parquet('{GLOB}', hive_partitioning = false);
```

That holds, like the counts above, while version {version.version} is the newest in `versions/`. If rows have been
added, replaced or deleted since, the glob fails. This reads the newest snapshot in any case:

```sql
{NEWEST_ROWS}```
"""


def _size_category(rows: int) -> str:
    """One of the Hub's fixed words, such as `10K<n<100K`."""
    at = sum(rows >= 10**power for power in range(3, 3 + len(MAGNITUDES)))
    if at == len(MAGNITUDES):
        return f"n>{MAGNITUDES[-1]}"
    return f"{MAGNITUDES[at - 1]}<n<{MAGNITUDES[at]}" if at else f"n<{MAGNITUDES[0]}"


def _fence(text: str, least: int) -> str:
    """At least `least` backticks, and more than the longest run of them in `text`."""
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def _code(text: str) -> str:
    """`text` as inline code in a cell of a Markdown table."""
    fence = _fence(text, 1)
    text = safe(text).replace("|", "\\|")
    return f"{fence} {text} {fence}" if "`" in text else f"{fence}{text}{fence}"


def _json(value: Any) -> str:
    lines = json.dumps(value, indent=2, ensure_ascii=False).split("\n")
    if len(text := "\n".join(map(safe, lines))) > LONGEST_JSON:
        return f"It is too long to show here: see `{HEADER}`."
    return f"{_fence(text, 3)}json\n{text}\n{_fence(text, 3)}"
