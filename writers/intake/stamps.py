"""The text of a stamp: its scheme, which says what was hashed, then `#`, then 32 hexadecimal digits.

Each stamp names its scheme, so a cache remembers how it is stamped, and so does every copy of it.
"""

from __future__ import annotations

import binascii
import json
import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from featcache.format.errors import IdentityError, brief
from featcache.format.memory import kernel
from featcache.format.memory.digest import side_by_side
from featcache.format.memory.rows import Array, Flags, one_array

WHOLE_ITEM = "item"
FUNCTION = "function"
VALUES = "values"
PARENTS = "parents"
PLAIN = "plain"
"""Stands for the scheme of a stamp that names none. Release 0.2 stored a source's own text as its stamp."""
DIGITS = np.dtype("S32")
LARGE_TEXT = pa.large_string()
_STAMP = re.compile(rf"({WHOLE_ITEM}|{FUNCTION}|{VALUES}|{PARENTS}|\[\".*\"\])#[0-9a-f]{{32}}(/[0-9a-f]+)*")


def fields_scheme(names: Sequence[str]) -> str:
    """The scheme of stamps that are made of these fields or columns."""
    return json.dumps(list(names), separators=(",", ":"))


def fields_of(scheme: str) -> tuple[str, ...]:
    """The names in a `fields_scheme`. Any other scheme has none."""
    try:
        return tuple(map(str, json.loads(scheme)))
    except ValueError:
        return ()


def scheme_of(stamp: str) -> str:
    found = _STAMP.fullmatch(stamp)
    return found[1] if found else PLAIN


def are_plain(stamps: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    return pc.invert(pc.match_substring_regex(stamps, f"^(?:{_STAMP.pattern})$"))


def without_text(stamps: pa.Array | pa.ChunkedArray) -> pa.Array:
    """The stamps, with a hash in place of each that release 0.2 stored."""
    stamps = one_array(stamps)
    hidden = pc.match_substring_regex(stamps, f"^{PLAIN}#[0-9a-f]{{32}}$")
    hashes = stamps_with(PLAIN, digits_of(hashes_of(stamps))).cast(stamps.type)
    return pc.if_else(pc.and_not(are_plain(stamps), hidden), hashes, stamps)


def still_count(stored: pa.Array, plain: pa.Array) -> Flags:
    """Which `stored` stamps are the `plain` ones that release 0.2 would give their sources now, or hashes of those."""
    same = pc.or_(pc.equal(stored, plain), pc.equal(stored, without_text(plain)))
    return np.asarray(same.fill_null(False))


def stamps_with(scheme: str, digits: Array, kind: pa.DataType = LARGE_TEXT) -> pa.Array:
    """A stamp for each hash in `digits`, and null for each that is empty."""
    matrix = np.ascontiguousarray(digits).view(np.uint8).reshape(-1, DIGITS.itemsize)
    return texts_of([f"{scheme}#".encode(), matrix], len(digits), kind)


def with_marks(stamps: pa.Array, marks: pa.Array | None) -> pa.Array:
    """The stamps, each followed by its one of `WorkList.order_marks`."""
    return stamps if marks is None else pc.binary_join_element_wise(stamps, marks, pa.scalar("", stamps.type))


def texts_of(parts: Sequence[Array | bytes], rows: int, kind: pa.DataType = LARGE_TEXT) -> pa.Array:
    """Constants and matrices of characters, side by side. A row that ends in a zero byte is null."""
    text = side_by_side(parts, rows)
    valid = np.packbits(text[:, -1], bitorder="little")
    offsets = np.arange(0, text.size + 1, text.shape[1], dtype=np.int64 if kind == LARGE_TEXT else np.int32)
    return pa.Array.from_buffers(kind, rows, list(map(pa.py_buffer, [valid, offsets, text])))


def digits_of(hashes: Array) -> Array:
    """Rows of 16 bytes as `DIGITS`."""
    return np.frombuffer(binascii.hexlify(hashes.tobytes()), DIGITS)


def hashes_of(texts: pa.Array | pa.ChunkedArray) -> Array:
    """The XXH3 of each text or binary value, as rows of 16 bytes. A null counts as empty."""
    array = one_array(pc.fill_null(texts.cast(pa.large_binary()), b""))
    if not len(array):
        return np.empty((0, 16), np.uint8)
    edges = np.frombuffer(array.buffers()[1], np.int64, len(array) + 1, 8 * array.offset)
    return kernel.hashes(
        [array.buffers()[2] or b""], np.zeros(len(array), np.int64), edges[:-1], np.diff(edges)
    )


def forgotten(url: str, scheme: str) -> IdentityError:
    """The error for a call that has no `stamp`, where the cache's own cannot be repeated without one."""
    how = {FUNCTION: "by a function", VALUES: "by given values", PLAIN: "with an earlier stamp="}
    return IdentityError(
        f"{url} is stamped {how.get(scheme) or f'by {brief(fields_of(scheme))}'}, which this call does not give, so "
        "an edited source would go unnoticed. Pass the same stamp= as before, or stamp=False to use the stored "
        "rows as they are. Nothing was changed."
    )
