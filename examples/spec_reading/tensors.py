"""From a tensor's stored bytes to its elements (section 3), and from one dtype to another."""

import io
import math

import numpy as np

from .declaration import DTYPES


def content_size(tensor, shape):
    """3.2 and 3.10"""
    if tensor["encoding"] == "int8":
        return math.prod(shape[:-1]) * (shape[-1] + 2 * math.ceil(shape[-1] / 32))
    return math.prod(shape) * DTYPES[tensor["dtype"]].itemsize


def elements(tensor, content, shape):
    if tensor["encoding"] != "int8":
        return np.frombuffer(content, DTYPES[tensor["dtype"]]).reshape(shape)
    stream, products = io.BytesIO(content), []
    for _ in range(math.prod(shape[:-1])):  # 3.10
        for first in range(0, shape[-1], 32):
            scale = np.frombuffer(b"\0\0" + stream.read(2), "<f4")  # A bfloat16 is the upper half of a float32.
            products += list(scale * np.frombuffer(stream.read(min(32, shape[-1] - first)), np.int8))
    return rounded(np.array(products, "<f4").reshape(shape), tensor["dtype"])  # 3.11


def rounded(numbers, dtype):
    """The nearest values that `dtype` has, with ties to even."""
    if dtype == "bfloat16":
        upper, lower = np.divmod(numbers.astype("<f4").view("<u4"), 0x10000)
        return np.asarray(upper + ((lower > 0x8000) | ((lower == 0x8000) & (upper % 2 == 1))), "<u2")
    if dtype.startswith("float8") and numbers.any():
        raise NotImplementedError(f"This example does not convert to or from {dtype}.")
    return numbers.astype(DTYPES[dtype])


def convert(value, stored, wanted):
    """11.4"""
    if stored == wanted:
        return value
    if stored.startswith("float8"):
        raise NotImplementedError(f"This example does not convert to or from {stored}.")
    return rounded((value.astype("<u4") << 16).view("<f4") if stored == "bfloat16" else value, wanted)
