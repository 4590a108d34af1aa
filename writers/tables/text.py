"""CSV and JSON Lines files as people save them: compression, encoding, and which of the two a file is."""

from __future__ import annotations

import codecs
import gzip
import io
import os
import re
import zlib
from collections.abc import Iterator
from typing import Any, TextIO

import pyarrow as pa

from featcache.format.errors import SchemaError, brief
from featcache.writers.tables.casts import Types
from featcache.writers.tables.csv_rows import stream_delimited
from featcache.writers.tables.json_lines import stream_json_lines

_BLOCK = 1 << 20
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_NOT_TEXT = {
    b"PK\x03\x04": "an Excel workbook or another zip archive",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\xfd7zXZ": "compressed with xz",
    b"BZh91AY": "compressed with bzip2",
    b"ARROW1\0": "an Arrow file",
}
_SAVE = "Save it as CSV or JSON Lines in UTF-8."
# In Western text accented letters come singly or in pairs, and these signs never stand before a letter.
_NOT_WESTERN = re.compile(rb"[\x80-\xff]{4}|[\xc0-\xff]{3}|[\x81\x8d\x8f\x90\x9d]|[\x82-\x89\xb1\xb3\xb9][a-z]")
_CONTROL = re.compile(rb"[\x00-\x08\x0e-\x1a\x1c-\x1f]")
_UTF8 = re.compile(rb"[\xc2-\xc5\xd0\xd1][\x80-\xbf]|[\xe2-\xef][\x80-\xbf]{2}")


def stream_text(path: str | os.PathLike[str], types: Types | None = None) -> Iterator[pa.RecordBatch]:
    """The rows of a CSV, TSV or JSON Lines file, gzipped or not, as one or more batches with one schema.

    Memory is bounded. The file is read through before the first batch, so that every row has its say in the
    inferred types. Columns named in `types` are parsed as that type.
    """
    name = os.path.expanduser(os.fsdecode(path))
    if not os.path.isfile(name):
        problem = "is not a regular file" if os.path.exists(name) else "does not exist"
        raise SchemaError(f"{brief(name, 300)} {problem}. Give the path of a Parquet, CSV or JSON Lines file.")
    try:
        encoding = _encoding(name)
        with io.TextIOWrapper(_open(name), encoding, newline="") as file:
            stream = stream_json_lines if _is_json(name, file) else stream_delimited
            yield from stream(file, name, types or {})
    except UnicodeError as error:
        raise SchemaError(f"{name} is not valid text ({error}). {_SAVE}") from None
    except (OSError, EOFError, zlib.error) as error:
        raise SchemaError(f"{name} cannot be read ({error}). Check the file, or write it again.") from None


def _open(path: str) -> Any:
    with open(path, "rb") as file:
        zipped = file.read(2) == b"\x1f\x8b"
    return gzip.open(path) if zipped else open(path, "rb")


def _is_json(path: str, file: TextIO) -> bool:
    suffix = os.path.splitext(path.lower().removesuffix(".gz"))[1]
    head = file.read(4096)
    return suffix in (".jsonl", ".ndjson", ".json") or bool(re.match(r'\s*(\[\s*)?\{\s*"', head))


def _encoding(path: str) -> str:
    with _open(path) as file:
        head = file.read(4096)
        for magic, what in _NOT_TEXT.items():
            if head.startswith(magic):
                raise SchemaError(f"{path} is {what}, not text. {_SAVE}")
        for mark, encoding in _MARKS.items():
            if head.startswith(mark):
                return encoding
        even, odd = head[::2].count(0), head[1::2].count(0)
        if max(even, odd) > len(head) / 8 > 8 * min(even, odd):
            return "utf-16-be" if even > odd else "utf-16-le"
        # Scraped text may hold a stray NUL, but a header does not.
        if re.match(rb"[^\r\n]*\0", head) or (even + odd and len(_CONTROL.findall(head)) > 4 + len(head) / 16):
            raise SchemaError(f"{path} is not a text file. {_SAVE}")
        file.seek(0)
        try:
            for _ in codecs.iterdecode(iter(lambda: file.read(_BLOCK), b""), "utf-8"):
                pass
        except UnicodeDecodeError:
            file.seek(0)
            _check_western(path, file)
            return "cp1252"
    return "utf-8"


def _check_western(path: str, file: Any) -> None:
    """Refuse a file that Windows-1252 would garble: another legacy encoding, or UTF-8 in part."""
    for number, line in enumerate(file, 1):
        if not line.isascii() and (found := _UTF8.search(line) or _NOT_WESTERN.search(line)):
            sample = line[max(0, found.start() - 10) : found.end() + 10]
            raise SchemaError(
                f"{path} is not all UTF-8, and line {number:,} does not look like Windows-1252 either "
                f"({brief(sample)}). {_SAVE}"
            )
