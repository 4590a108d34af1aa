"""The values of arrays, torch tensors and torch modules, in the one form that a fingerprint hashes."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from featcache.format.errors import SchemaError
from featcache.writers.identity.as_json import is_a

CHUNK_ELEMENTS = 1 << 22
# A wrapper's module and class, and the attribute that holds what it wraps.
WRAPPERS = (
    ("torch.nn", "DataParallel", "module"),
    ("torch.nn.parallel", "DistributedDataParallel", "module"),
    ("torch._dynamo.eval_frame", "OptimizedModule", "_orig_mod"),
    (
        "torch.distributed.algorithms._checkpoint.checkpoint_wrapper",
        "ActivationWrapper",
        "_checkpoint_wrapped_module",
    ),
)
_EARLIER = "Take the fingerprint while the weights are loaded and whole, or take that of the checkpoint file."


def weights(module: Any, place: str, prefix: str = "") -> dict[str, Any]:
    """The state dict and the non-persistent buffers of a torch module, named as if nothing were wrapped."""
    for library, name, attribute in WRAPPERS:
        if is_a(module, library, name):
            return weights(getattr(module, attribute), place, prefix)
    if is_a(module, "torch.distributed.fsdp", "FullyShardedDataParallel"):
        raise SchemaError(f"{place} is sharded over ranks. {_EARLIER}")
    found = {prefix + name: buffer for name, buffer in module._buffers.items() if buffer is not None}
    # Quantized layers keep their weights outside the parameters, and hand them over only here.
    module._save_to_state_dict(found, prefix, True)
    for name, child in module._modules.items():
        if child is not None:
            found.update(weights(child, place, f"{prefix}{name}."))
    return found


def dense(tensor: Any, place: str) -> Any:
    """A strided torch tensor as it is, and any other as the strided tensors that define it."""
    torch = sys.modules["torch"]
    if tensor.is_meta or torch.nn.parameter.is_lazy(tensor):
        raise SchemaError(f"{place} has no values yet. {_EARLIER}")
    if tensor.is_nested:
        return list(tensor.unbind())
    if hasattr(tensor, "__tensor_flatten__"):
        raise SchemaError(f"{place} is a {type(tensor).__name__}, whose values cannot be read. {_EARLIER}")
    if tensor.is_quantized:
        return tensor.dequantize()
    if tensor.layout != torch.strided:
        entries = tensor.detach().to_sparse_coo().coalesce()
        return {"shape": list(tensor.shape), "indices": entries.indices(), "values": entries.values()}
    return tensor


def tensor_bytes(tensor: Any) -> Iterator[Any]:
    """A strided tensor's bytes in C order, brought from its device a chunk at a time."""
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous().view(-1)
    for start in range(0, len(flat), CHUNK_ELEMENTS):
        chunk = flat[start : start + CHUNK_ELEMENTS].cpu()
        # A single element counts as contiguous whatever its stride, but cannot be viewed as bytes.
        yield chunk.as_strided(chunk.shape, (1,)).view(sys.modules["torch"].uint8).numpy()


def array_bytes(array: np.ndarray[Any, Any], place: str) -> Iterator[Any]:
    """An array's little-endian bytes in C order, a chunk at a time."""
    # The padding in records and long doubles is arbitrary, and so is what lies under a mask.
    padded = array.dtype.names or array.dtype.type in (np.longdouble, np.clongdouble)
    if padded or is_a(array, "numpy.ma", "MaskedArray"):
        raise SchemaError(f"{place} is a masked, record or long double array. Give plain arrays of its values.")
    flat = np.asarray(array).reshape(-1) if array.flags.c_contiguous else array.flat
    for start in range(0, array.size, CHUNK_ELEMENTS):
        chunk = np.ascontiguousarray(flat[start : start + CHUNK_ELEMENTS])
        yield (chunk.byteswap() if chunk.dtype.byteorder == ">" else chunk).view(np.uint8)
