"""The values of arrays, torch tensors and torch modules, in the one form that a fingerprint hashes."""

from __future__ import annotations

import dis
import functools
import inspect
import operator
import sys
import types
import weakref
from collections.abc import Hashable, Iterator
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
_FIRST_BUFFERS: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()
"""The non-persistent buffers that each module had when this process first took its fingerprint."""
REGISTERS = ("_parameters", "_buffers", "_modules")


def weights(module: Any, place: str) -> dict[str, Any]:
    """The state dict and the non-persistent buffers of a torch module, named as if nothing were wrapped."""
    found: dict[str, Any] = {}
    for prefix, part in _parts(module, place):
        found |= {prefix + name: buffer for name, buffer in _buffers(part).items() if buffer is not None}
        # Quantized layers keep their weights outside the parameters, and hand them over only here.
        part._save_to_state_dict(found, prefix, True)
    return found


def other_weights(module: Any, place: str, known: set[int] | None = None) -> dict[str, Any]:
    """The weights that a torch module and its parts have not registered. `known` has the ids already counted."""
    known = set() if known is None else known
    parts = list(_parts(module, place))
    known.update(map(id, [*module.modules(), *module.parameters(), *module.buffers()]))
    found: dict[str, Any] = {}
    for prefix, part in parts:
        for name, values in unregistered(part).items():
            for at, value in enumerate(values if isinstance(values, list) else [values]):
                if id(value) in known:
                    continue
                if is_a(value, "torch.nn", "Module"):
                    value = weights(value, place) | other_weights(value, place, known)
                if not isinstance(value, dict) or value:
                    found[f"{prefix}{name}[{at}]"] = value
    return found


def _parts(module: Any, place: str, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """A module and all under it, each with the prefix of its weights' names."""
    for library, name, attribute in WRAPPERS:
        if is_a(module, library, name):
            yield from _parts(getattr(module, attribute), place, prefix)
            return
    if is_a(module, "torch.distributed.fsdp", "FullyShardedDataParallel"):
        raise SchemaError(f"{place} is sharded over ranks. {_EARLIER}")
    yield prefix, module
    for name, child in module._modules.items():
        if child is not None:
            yield from _parts(child, place, f"{prefix}{name}.")


def _buffers(module: Any) -> dict[str, Any]:
    """A module's own buffers, as they were before `forward` rewrote any for a longer input."""
    found = dict(module._buffers.items())
    # transformers' dynamic and long RoPE keep the frequencies with which they began.
    if any(kind in str(getattr(module, "rope_type", "")) for kind in ("dynamic", "longrope")):
        for name, buffer in found.items():
            kept = name.replace("inv_freq", "original_inv_freq")
            if kept != name and (original := getattr(module, kept, None)) is not None:
                # Unless the original is a buffer too, it has not followed the module to another dtype.
                found[name] = original if kept in found else original.to(buffer.dtype)
    scratch = {
        name: found[name] for name in getattr(module, "_non_persistent_buffers_set", ()) if name in found
    }
    if scratch and isinstance(module, Hashable):
        for name, first in _FIRST_BUFFERS.setdefault(module, scratch).items():
            if (buffer := found.get(name)) is not None and _has_grown(name, first, buffer):
                found[name] = first
    return found


def _has_grown(name: str, first: Any, buffer: Any) -> bool:
    """Whether a buffer is a table that `forward` has lengthened, such as one of positional embeddings."""
    if first is None:
        return "cache" in name
    return bool(buffer.dtype == first.dtype and buffer.ndim == first.ndim and buffer.numel() > first.numel())


def dense(tensor: Any, place: str) -> Any:
    """A strided torch tensor as it is.

    A sparse, nested or quantized tensor gives the strided tensors that define it.
    """
    torch = sys.modules["torch"]
    if tensor.is_meta or torch.nn.parameter.is_lazy(tensor):
        raise SchemaError(f"{place} has no values yet. {_EARLIER}")
    # DeepSpeed's ZeRO-3 leaves an empty tensor in the place of each parameter.
    if not tensor.numel() and any(name.startswith("ds_") for name in vars(tensor)):
        raise SchemaError(f"{place} is empty, since its values are sharded over ranks. {_EARLIER}")
    if tensor.is_nested:
        return list(tensor.unbind())
    if hasattr(tensor, "__tensor_flatten__"):
        raise SchemaError(f"{place} is a {type(tensor).__name__}, whose values cannot be read. {_EARLIER}")
    if tensor.is_quantized:
        return tensor.dequantize()
    if tensor.layout != torch.strided:
        entries = tensor.detach().to_sparse_coo().coalesce()
        return {"shape": list(tensor.shape), "indices": entries.indices(), "values": entries.values()}
    # Sharding and offloading may keep a parameter's shape, and free its memory.
    if isinstance(tensor, torch.nn.Parameter) and tensor.numel() and not tensor.untyped_storage().nbytes():
        raise SchemaError(f"{place} has no values in this process. {_EARLIER}")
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


def unregistered(module: Any) -> dict[str, Any]:
    """The tensors and modules that a module holds without registering them, by name. Its children are not searched."""
    if is_a(module, "torch.jit", "ScriptModule"):
        return _of_script(module)
    found = {}
    for name, value in vars(module).items():
        # A tensor that code outside `__init__` assigns may be a hook's result, or a table that grows.
        if _is_matrix(value) and name in _constants_of(module.__class__):
            found[name] = value
        elif name not in REGISTERS and (parts := list(_held_parts(value))):
            found[name] = parts
    if is_a(module, "torch.fx", "GraphModule"):
        names = [node.target for node in module.graph.nodes if node.op == "get_attr"]
        found |= {name: value for name in names if _is_matrix(value := operator.attrgetter(name)(module))}
    return found


def _of_script(module: Any) -> dict[str, Any]:
    """The weights of a TorchScript module. Freezing moves all of them into the graph, and tracing the unregistered."""
    torch = sys.modules["torch"]
    found = dict(torch._C._jit_debug_module_iterators(module._c)["named_attributes"])
    # Freezing also removes `training`.
    is_frozen = "training" not in found
    for method in sorted(module._c._method_names()):
        graph = module._c._get_method(method).graph
        constants = [node.output().toIValue() for node in graph.findAllNodes("prim::Constant")]
        constants += [node.t("value").to_dense() for node in graph.findAllNodes("prim::ConstantMKLDNNTensor")]
        found |= {f"{method}.{number}": value for number, value in enumerate(_tensors(constants))}
    return {
        name: tensors
        for name, value in found.items()
        if (tensors := _tensors([value])) and (is_frozen or any(map(_is_matrix, tensors)))
    }


def _tensors(values: Any) -> list[Any]:
    """The tensors in TorchScript's values, including the packed weights in a quantized layer's script object."""
    found = []
    for value in values:
        if is_a(value, "torch", "Tensor"):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += _tensors(value)
        elif type(value) is sys.modules["torch"].ScriptObject and value._has_method("__getstate__"):
            found += _tensors([value.__getstate__()])
    return found


def _held_parts(value: Any) -> Iterator[Any]:
    """The modules and parameters in a plain list, tuple or dict."""
    if type(value) in (list, tuple, dict):
        for each in value.values() if isinstance(value, dict) else value:
            if is_a(each, "torch.nn", "Module") or is_a(each, "torch.nn", "Parameter"):
                yield each


def _is_matrix(value: Any) -> bool:
    """Whether `value` looks like weights, and not like a mask, a scale or the mean of each channel."""
    if not is_a(value, "torch", "Tensor") or not (value.is_floating_point() or value.is_quantized):
        return False
    return sum(size > 1 for size in value.shape) > 1


@functools.lru_cache(256)
def _constants_of(kind: type) -> set[str]:
    """The attributes that a class assigns in `__init__` and nowhere else."""
    first = set[str]()
    later = set[str]()
    for base in kind.__mro__:
        for name, member in vars(base).items():
            if isinstance(member, types.FunctionType) and (
                code := getattr(inspect.unwrap(member), "__code__", None)
            ):
                (first if name == "__init__" else later).update(_assigned(code))
                later.update(each for inner in _inner(code) for each in _assigned(inner))
    return first - later


def _assigned(code: types.CodeType) -> Iterator[str]:
    return (step.argval for step in dis.get_instructions(code) if step.opname == "STORE_ATTR")


def _inner(code: types.CodeType) -> Iterator[types.CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield constant
            yield from _inner(constant)
