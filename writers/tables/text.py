"""CSV and JSON files as people save them: compression, encoding, and which of the two a file is."""

from __future__ import annotations

import gzip
import io
import os
import re
import zlib
from collections.abc import Iterator
from typing import Any

import charset_normalizer
import pyarrow as pa

from featcache.format.errors import SchemaError, brief
from featcache.writers.tables.casts import Types
from featcache.writers.tables.csv_rows import stream_delimited
from featcache.writers.tables.json_lines import stream_json
from featcache.writers.tables.text_file import TextFile, TextOptions, give

_BLOCK = 1 << 18
_NOT_TEXT = {
    (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"): "an Excel workbook or another archive",
    (b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"BZh91AY"): "compressed with zstd, xz or bzip2",
    (b"ARROW1\0", b"\x93NUMPY", b"\x89PNG"): "an Arrow, NumPy or PNG file",
}
_ENCODINGS = ["utf_8", "cp1252", "utf_16", "utf_32", "utf_16_le", "utf_16_be", "utf_32_le", "utf_32_be"]
# Text has no NUL in its first line, and a line break, space or comma somewhere.
_TEXT = re.compile(r'[\s -~]*\Z|(?=.*[\s,;"])\s*+[^\0\r\n]++(?!\0)', re.DOTALL | re.ASCII)


def encoding_of(sample: bytes | bytearray, path: str, notes: list[str]) -> str:
    """The first of our encodings in which `sample` is text. The library's own ranking misreads short files."""
    found = charset_normalizer.from_bytes(
        sample, threshold=1e9, cp_isolation=_ENCODINGS, preemptive_behaviour=False
    )
    readings = {match.encoding: str(match) for match in found if _TEXT.match(str(match))}
    if not readings:
        raise SchemaError(f"{path} is not a text file in Unicode. Save it in UTF-8, or {give('encoding=')}.")
    encoding = min(readings, key=_ENCODINGS.index)
    if encoding == "cp1252" and (shown := re.search(r"\w{,20}[^\0-\x7f].{,20}", readings[encoding])):
        notes.append(
            f"{path} is not UTF-8, so its encoding was guessed: cp1252 (Windows-1252), which gives "
            f"{brief(shown[0])}. If that is wrong, save it in UTF-8. To name the encoding, {give('encoding=')}."
        )
    return "utf_8_sig" if encoding == "utf_8" else encoding


def stream_text(
    path: str, types: Types, options: TextOptions, notes: list[str], name: str = ""
) -> Iterator[pa.RecordBatch]:
    """The rows of a CSV, TSV or JSON file, gzipped or not, as one or more batches with one schema.

    The file is read through before the first batch, so that every row has its say in the inferred types. Columns
    named in `types` are parsed as that type. Guesses are added to `notes`. Messages call the file `name`.
    """
    name = name or path
    if not os.path.isfile(path):
        problem = "is not a regular file" if os.path.exists(path) else "does not exist"
        raise SchemaError(f"{brief(name, 300)} {problem}. Give the path of a Parquet, CSV or JSON Lines file.")
    try:
        with open(path, "rb") as raw:
            file: Any = gzip.open(raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw  # noqa: SIM115
            if what := next((what for magic, what in _NOT_TEXT.items() if file.peek(8).startswith(magic)), ""):
                raise SchemaError(f"{name} is {what}, not a text file. Save it as CSV or JSON Lines.")
            encoding = options.encoding or encoding_of(_sample(file), name, notes)
            text = TextFile(io.TextIOWrapper(file, encoding, newline=""), name, types, options, notes)
            named = re.search(r"\.(jsonl?|ndjson)(\.gz)?$", name.lower())
            seen = not options.delimiter and re.match(r'\s*(\[\s*)?\{\s*"', text.rewound().read(4096))
            yield from stream_json(text) if named or seen else stream_delimited(text)
    except UnicodeError as error:
        raise SchemaError(
            f"{name} is not valid text ({error}). Save it in UTF-8, or {give('encoding=')}."
        ) from None
    except (OSError, EOFError, zlib.error) as error:
        raise SchemaError(f"{name} cannot be read ({error}). Check the file, or write it again.") from None


def _sample(file: Any) -> bytearray:
    """The first block and the first that is not ASCII, up to the end of a character. A file may exceed memory."""
    sample = bytearray(file.read(_BLOCK))
    if sample.isascii():
        sample += next((block for block in iter(lambda: file.read(_BLOCK), b"") if not block.isascii()), b"")
    while not sample[-2:].isascii() and (more := file.read(4)):
        sample += more
    return sample
