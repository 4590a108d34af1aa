"""Thrift's compact protocol, in which Parquet writes footers and page headers.

A struct is `{field id: (kind, value)}` and a list is `(kind, items)`, so unknown fields survive a round trip.
To `encode`, a struct may also be given as its encoded bytes.
"""

from __future__ import annotations

from typing import Any

from featcache.format.memory import kernel

TRUE, FALSE, BYTE, I16, I32, I64, DOUBLE, BINARY, LIST, SET, MAP, STRUCT = range(1, 13)
MOST_DEPTH = 32
Struct = dict[int, tuple[int, Any]]


def varint(number: int) -> bytes:
    out = bytearray()
    while number > 0x7F:
        out.append(number & 0x7F | 0x80)
        number >>= 7
    out.append(number)
    return bytes(out)


def encode(struct: Struct) -> bytes:
    out = bytearray()
    _write(out, STRUCT, struct)
    return bytes(out)


def _write(out: bytearray, kind: int, value: Any) -> None:
    if I16 <= kind <= I64:
        out += varint((value << 1) ^ (value >> 63))
    elif kind == STRUCT and not isinstance(value, bytes):
        previous = 0
        for number in sorted(value):
            inner, item = value[number]
            if 0 < number - previous < 16:
                out.append((number - previous) << 4 | inner)
            else:
                out.append(inner)
                _write(out, I16, number)
            if inner > FALSE:
                _write(out, inner, item)
            previous = number
        out.append(0)
    elif kind in (LIST, SET):
        inner, items = value
        out.append(min(len(items), 15) << 4 | inner)
        if len(items) >= 15:
            out += varint(len(items))
        for item in items:
            _write(out, inner, item)
    else:
        out += varint(len(value)) + value if kind == BINARY else value


def decode(data: bytes) -> Struct:
    """The struct at the start of `data`. Raises `ValueError` on damage; memory is linear in `len(data)`."""
    try:
        quickly = kernel.compiled and kernel.compiled.decode_thrift(data)
        struct: Struct = quickly or _read(data, 0, STRUCT, MOST_DEPTH)[0]
    except IndexError:
        raise ValueError("the metadata ends early") from None
    return struct


def _read_varint(data: bytes, at: int) -> tuple[int, int]:
    number = 0
    for shift in range(0, 70, 7):
        byte = data[at]
        at += 1
        number |= (byte & 0x7F) << shift
        if byte < 0x80:
            return number, at
    raise ValueError("the metadata holds a number of over 64 bits")


def _read(data: bytes, at: int, kind: int, depth: int) -> tuple[Any, int]:
    if I16 <= kind <= I64:
        number = data[at]
        number, at = (number, at + 1) if number < 0x80 else _read_varint(data, at)
        return (number >> 1) ^ -(number & 1), at
    if not depth:
        raise ValueError("the metadata nests too deeply")
    if kind == STRUCT:
        fields: Struct = {}
        number = 0
        while head := data[at]:
            number, at = (number + (head >> 4), at + 1) if head >> 4 else _read(data, at + 1, I16, depth)
            inner = head & 15
            value, at = (None, at) if inner in (TRUE, FALSE) else _read(data, at, inner, depth - 1)
            fields[number] = inner, value
        return fields, at + 1
    if kind in (LIST, SET):
        length, inner = divmod(data[at], 16)
        length, at = _read_varint(data, at + 1) if length == 15 else (length, at + 1)
        items = []
        # Each item takes a byte or more, so a damaged length runs off the end before it can fill memory.
        for _ in range(length):
            item, at = _read(data, at, inner, depth - 1)
            items.append(item)
        return (inner, items), at
    if kind not in (TRUE, FALSE, BYTE, DOUBLE, BINARY):
        raise ValueError(f"the metadata holds the unknown type {kind}")
    size, at = _read_varint(data, at) if kind == BINARY else (8 if kind == DOUBLE else 1, at)
    if at + size > len(data):
        raise IndexError
    return data[at : at + size], at + size
