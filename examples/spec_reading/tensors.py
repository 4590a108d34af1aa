"""From a tensor's stored bytes to its elements (section 3), and from one dtype to another."""

import math

import numpy as np

from . import int8
from .declaration import DTYPES


def content_size(tensor, shape):
    """3.2 and 3.10"""
    if tensor["encoding"] == "int8":
        return int8.stored_size(shape)
    return math.prod(shape) * DTYPES[tensor["dtype"]].itemsize


def elements(tensor, content, shape):
    if tensor["encoding"] != "int8":
        return np.frombuffer(content, DTYPES[tensor["dtype"]]).reshape(shape)
    return rounded(int8.products(content, shape), tensor["dtype"])  # 3.11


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
