"""WebDataset: tar archives in which neighbouring files that share a name up to the first dot are one row."""

from __future__ import annotations

import bz2
import gzip
import io
import lzma
import re
import tarfile
from collections.abc import Callable, Iterator
from typing import Any

import zstandard

from featcache.format.errors import SchemaError, brief
from featcache.writers.importers.interface import (
    NAME,
    Format,
    ReadOptions,
    Request,
    SourceBatch,
    batched,
    decoding,
)
from featcache.writers.importers.npy import check_size, npz_entries, read_npy
from featcache.writers.tables import limits
from featcache.writers.tables.inputs import Input
from featcache.writers.tables.json_lines import STRICT

TEXT = ("txt", "text", "transcript", "caption")
DECODED = ("npy", "npz", "json", "cls", *TEXT)
_MEMBER = re.compile(r"((?:.*/)?[^./]+)\.([^/]+)", re.DOTALL)
_PACKED: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
    b"\x28\xb5\x2f\xfd": lambda file: zstandard.ZstdDecompressor().stream_reader(file, read_across_frames=True),
}


def _members(source: Input) -> Iterator[tuple[tarfile.TarInfo, bytes]]:
    """Each file of an archive, or of several joined with `cat`."""
    ended = False

    class Header(tarfile.TarInfo):
        """tarfile takes a damaged or missing header for the end, and would drop the rest silently."""

        @classmethod
        def fromtarfile(cls, archive: tarfile.TarFile) -> Any:
            nonlocal ended
            try:
                header = super().fromtarfile(archive)
            except tarfile.HeaderError as error:
                ended |= isinstance(error, tarfile.EOFHeaderError)  # type: ignore[attr-defined]
                if ended and isinstance(error, tarfile.EOFHeaderError | tarfile.EmptyHeaderError):  # type: ignore[attr-defined]
                    raise
                problem = (
                    "has no valid tar header"
                    if isinstance(error, tarfile.InvalidHeaderError)  # type: ignore[attr-defined]
                    else "is cut short"
                )
                raise ValueError(f"it {problem} at byte {archive.offset:,}") from None
            ended = False
            return header

    with source.open() as file:
        head = file.read(512)
        file.seek(0)
        packed = [] if head[257:262] == b"ustar" else [_PACKED[m] for m in _PACKED if head.startswith(m)]
        stream = packed[0](file) if packed else file
        with tarfile.TarFile(fileobj=stream, tarinfo=Header, ignore_zeros=True, encoding="utf-8") as archive:
            while member := archive.next():
                archive.members.clear()  # type: ignore[attr-defined]  # It would remember every header.
                if member.isdir():
                    continue
                place = f"{brief(member.name, 200)} in {source.location}"
                if not member.isreg() or member.issparse():
                    raise SchemaError(
                        f"{place} is a link or a special file. "
                        "Make the archive again with `tar --dereference --hard-dereference --sort=name`."
                    )
                check_size(member.size, place)
                if member.size > limits.LONGEST_ROW and member.name.lower().endswith(".json"):
                    raise limits.too_long(place)
                if len(content := stream.read(member.size)) != member.size:
                    raise EOFError(f"it is cut short in {brief(member.name)}")
                yield member, content


def _samples(source: Input, request: Request) -> Iterator[dict[str, Any]]:
    row: dict[str, Any] = {}
    seen = set[str]()
    number = 0
    for member, content in _members(source):
        match = _MEMBER.fullmatch(member.name.removeprefix("./"))
        if not match or re.match(r"__[^/]*__/", match[1]):
            request.left_out.append(f"{source.name}:{member.name}")
            continue
        name, field = match.groups()
        if row and name != row[NAME]:
            yield row
            row = {}
            seen = set()
            number = number + 1
        row[NAME] = name
        if request.skips(number, 1):
            continue
        place = f"{brief(member.name, 200)} in {source.location}"
        with decoding(place):
            values = _decode(field, content, place, request.options)
        if field in seen or row.keys() & values.keys():
            raise SchemaError(f"{place} occurs twice. Make the archive again with one of them.")
        seen.add(field)
        row |= values
    if row:
        yield row


def _decode(field: str, content: bytes, place: str, options: ReadOptions) -> dict[str, Any]:
    """The values in one member. Those inside a container are called `<field>/<name>`."""
    suffix = field.rpartition(".")[2].lower()
    encoding = options.text.encoding
    value: Any = content
    if suffix == "npy":
        value = read_npy(io.BytesIO(content), len(content), place)
    elif suffix == "npz":
        value = dict(npz_entries(io.BytesIO(content), place))
    elif suffix == "json":
        value = _json_value(_text(content, encoding or "utf-8-sig", place), _column_name(field), place, options)
    elif suffix == "cls" and re.fullmatch(rb"\s*-?[0-9]{1,18}\s*", content):
        value = int(content)
    elif suffix in (*TEXT, "cls"):
        value = _text(content, encoding or "utf-8", place)
    if isinstance(value, dict):
        return {f"{field}/{name}": item for name, item in value.items()}
    return {field: value}


def _text(content: bytes, encoding: str, place: str) -> str:
    try:
        return content.decode(encoding)
    except UnicodeError:
        raise SchemaError(f"{place} is not text in {encoding}. Give encoding= (--encoding).") from None


def _json_value(text: str, column: str, place: str, options: ReadOptions) -> Any:
    if len(text) > limits.LONG_JSON:
        flat = options.text.flat_columns() | {name.lower() for name in options.dropped}
        if column.lower() not in flat:
            limits.check_long_json(text, place, {name.removeprefix(f"{column.lower()}.") for name in flat})
    try:
        value = STRICT.decode(text)
    except RecursionError:
        raise limits.too_deep(place) from None
    # The fields are counted later, over all samples. Until then the value must be safe to walk.
    if text.count("{") + text.count("[") > limits.MOST_DEPTH:
        limits.check_depth(value, place)
    return value


def _column_name(field: str) -> str:
    member, inside, name = field.partition("/")
    stem, _, suffix = member.rpartition(".")
    if suffix.lower() not in DECODED:
        return field
    return (f"{stem}.{name}" if stem else name) if inside else stem or suffix


def _read(source: Input, request: Request) -> Iterator[SourceBatch]:
    return batched(_samples(source, request))


WEBDATASET = Format(
    (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst"), _read, _column_name, options=("encoding",)
)
