"""Decodes the int8 encoding of tensors, following SPEC.md and using nothing of featcache."""

import math

import numpy as np

BLOCK = 32  # elements that share a scale (3.10)


def stored_size(shape):
    """The number of bytes stored for one value of this shape (3.10)."""
    *outer, width = shape  # 3.9: there is at least one axis
    return math.prod(outer) * (width + 2 * ((width + BLOCK - 1) // BLOCK))


def products(content, shape):
    """Each element's level times its scale, as float32, not yet rounded to the declared dtype (3.11)."""
    *outer, width = shape
    # This raises an error unless the content has the size that the shape calls for (3.3).
    lines = np.frombuffer(content, np.uint8).reshape(math.prod(outer), stored_size([width]))
    # 3.10: a block is a 2-byte scale and then its levels. Only the last block of a line may be short.
    block, place = np.divmod(np.arange(width), BLOCK)
    start = block * (2 + BLOCK)
    levels = lines[:, start + 2 + place].view(np.int8)
    low, high = lines[:, start].astype(np.uint32), lines[:, start + 1].astype(np.uint32)
    scales = (high << 24 | low << 16).view(np.float32)  # a bfloat16 is the upper half of a float32
    return (levels * scales).astype("<f4", order="C").reshape(shape)
