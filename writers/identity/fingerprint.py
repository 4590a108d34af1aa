"""Fingerprints. Stored identities and stamps hold them, so the bytes that are hashed must never change.

A value's digest is XXH3-128 of its kind, a colon and its content. The content of a container is the digests of
its members, 16 bytes each: in order for a list, sorted for a set, as sorted pairs for a dict or a folder.
"""

from __future__ import annotations

import functools
import inspect
import os
import stat
import textwrap
from collections.abc import Iterable, Iterator, Set
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash

from featcache.format.errors import SchemaError, brief, log
from featcache.writers.identity.as_json import Fingerprint, field, is_a, simplify
from featcache.writers.identity.weights import array_bytes, dense, other_weights, tensor_bytes, weights

# Tools write these into a folder without changing what it holds.
IGNORED = frozenset({".DS_Store", ".git", ".ipynb_checkpoints", "__pycache__"})


def fingerprint(value: Any, *, content: bool = False) -> str:
    """32 hex digits that change when `value` does, and are the same in every process and release.

    - A torch module: its weights and buffers, not its code or settings. Wrappers and devices do not count.
      Weights that it has not registered count too, such as those of a frozen TorchScript part.
    - A Hugging Face tokenizer, processor or pipeline: its vocabulary, settings and model, not its name.
    - An array or tensor: its dtype, shape and values.
    - A function, class, module or package: its source text, not what it calls, inherits or captures. So
      `model.forward` stands for its source alone, without the weights.
    - A `Path` to a file or folder: names, sizes and modification times, at one `stat` a file. With
      `content=True` the bytes are read instead. Where it lies does not count. A `str` is only text.
    - Configuration (dicts, lists, dataclasses, OmegaConf) that holds scalars or any of the above.

    Anything else is a `SchemaError`. The hash detects change; it does not resist forgery.
    """
    if content and isinstance(value, str):
        raise SchemaError(f"content=True reads files, but {brief(value)} is text. Give Path({brief(value)}).")
    return _fingerprint(value, "value", content)


def module_fingerprint(module: Any, place: str) -> str:
    """`fingerprint` of a torch module that is the field `place` of an identity."""
    if training := [name for name, part in module.named_modules() if getattr(part, "training", False)]:
        log.warning(
            "%s is a %s%s in training mode, where dropout makes each result random and batch normalization changes "
            "the module itself. Call .eval() on it first, unless that is meant.",
            *(place, type(module).__name__, f" whose part {brief(training[0])} is" if training[0] else ""),
        )
    return _fingerprint(module, place, False)


@dataclass(slots=True)
class _Hashing:
    """How one value is being hashed, and what has been met in it."""

    content: bool
    """Whether a file stands for its bytes."""
    only_registered: bool = False
    met_unregistered: bool = False


def _fingerprint(value: Any, place: str, content: bool) -> str:
    """A value with unregistered weights is hashed twice, to give its `Fingerprint.earlier` too."""
    digits = _digest(value, place, 0, hashing := _Hashing(content)).hex()
    if not hashing.met_unregistered:
        return digits
    found = Fingerprint(digits)
    found.earlier = _digest(value, place, 0, _Hashing(content, only_registered=True)).hex()
    return found


def _hash(kind: str, parts: Iterable[Any]) -> bytes:
    state = xxhash.xxh3_128(_utf8(kind) + b":")
    for part in parts:
        state.update(part)
    return state.digest()


def _utf8(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def _text(text: str) -> bytes:
    return _hash("text", [_utf8(text)])


def _digest(value: Any, place: str, depth: int, hashing: _Hashing) -> bytes:
    def inner(item: Any, where: str = place) -> bytes:
        return _digest(item, where, depth + 1, hashing)

    if isinstance(value, os.PathLike):
        return _path(os.fsdecode(value), hashing.content)
    if is_a(value, "torch.nn", "Module"):
        others = {} if hashing.only_registered else other_weights(value, place)
        hashing.met_unregistered |= bool(others)
        if not (found := weights(value, place) | others) and not hashing.only_registered:
            raise SchemaError(
                f"{place} is a {type(value).__name__} with no weights or buffers, so nothing would tell it "
                "from another. Give its class and its settings."
            )
        return inner(found)
    if is_a(value, "torch", "Tensor"):
        if (parts := dense(value, place)) is not value:
            return inner(parts)
        return _array(str(value.dtype).removeprefix("torch."), value.shape, tensor_bytes(value))
    if isinstance(value, np.ndarray):
        if value.dtype.kind in "OSTU":
            return inner(value.tolist())
        return _array(value.dtype.name, value.shape, array_bytes(value, place))
    if isinstance(value, Fingerprint):
        hashing.met_unregistered = True
        return _text(value.earlier if hashing.only_registered else value)
    value = simplify(value, place, depth)
    if isinstance(value, str):
        return _text(value)
    if value is None or isinstance(value, bool):
        return _hash("constant", [b"%a" % value])
    if isinstance(value, int | float):
        whole = isinstance(value, int) or value.is_integer()
        return _hash("number", [(hex(int(value)) if whole else float(value).hex()).encode()])
    if isinstance(value, bytes | bytearray):
        return _hash("bytes", [value])
    if isinstance(value, list):
        return _hash("list", (inner(item, field(place, at)) for at, item in enumerate(value)))
    if isinstance(value, Set):
        return _hash("set", sorted(map(inner, value)))
    if isinstance(value, dict):
        return _hash("dict", sorted(inner(key) + inner(item, field(place, key)) for key, item in value.items()))
    if isinstance(value, functools.partial):
        return _hash("partial", map(inner, (value.func, value.args, value.keywords)))
    return _source(value, place)


def _array(dtype: str, shape: Iterable[int], chunks: Iterable[Any]) -> bytes:
    return _hash(f"array {dtype} {','.join(map(str, shape))}", chunks)


def _source(value: Any, place: str) -> bytes:
    if inspect.ismodule(value) and hasattr(value, "__path__"):
        files = [pair for folder in value.__path__ for pair in _walk(folder) if pair[0].endswith(".py")]
        if files:
            return _hash("package", sorted(_text(name) + _path(path, True) for name, path in files))
    # An object that only wraps a function, as a cache or torch.compile does, stands for that function.
    code = inspect.unwrap(value) if callable(value) and not inspect.isclass(value) else value
    if not (inspect.isroutine(code) or inspect.isclass(code) or inspect.ismodule(code)):
        raise SchemaError(
            f"{place} is of type {type(value).__name__}, which has no fingerprint. "
            "Give a dict of the settings, arrays and files that define it."
        )
    name = getattr(code, "__name__", "")
    if name == "<lambda>":
        raise SchemaError(f"{place} is a lambda, whose source cannot be told from its line. Write it with def.")
    try:
        return _hash("source", [_utf8(textwrap.dedent(inspect.getsource(code)).strip())])
    except (OSError, TypeError) as error:
        raise SchemaError(
            f"{place} is {brief(name)}, which has no source file. Move it into one, or give a version."
        ) from error


def _path(path: str, content: bool) -> bytes:
    try:
        status = os.stat(path)
        if stat.S_ISDIR(status.st_mode):
            return _hash("folder", sorted(_text(name) + _path(file, content) for name, file in _walk(path)))
        if not stat.S_ISREG(status.st_mode):
            raise SchemaError(f"{brief(path, 300)} is neither a file nor a folder. Give the files themselves.")
        if content:
            with open(path, "rb", buffering=0) as file:
                return _hash("content", iter(lambda: file.read(1 << 20), b""))
    except OSError as error:
        raise SchemaError(
            f"Cannot take the fingerprint of {brief(error.filename or path, 300)}: {error.strerror}. "
            "Check the path, or give str(path) if only its name matters."
        ) from error
    # Files out of one archive often share a size and a time, so the name counts too.
    return _hash(
        "file", [b"%d %d " % (status.st_size, status.st_mtime_ns), os.fsencode(os.path.basename(path))]
    )


def _walk(folder: str, prefix: str = "", above: tuple[str, ...] = ()) -> Iterator[tuple[str, str]]:
    """The relative name and the path of each file under `folder`. Follows links, except those that loop."""
    if (real := os.path.realpath(folder)) in above:
        return
    with os.scandir(folder) as listing:
        entries = [entry for entry in listing if entry.name not in IGNORED]
    for entry in entries:
        if entry.is_dir():
            yield from _walk(entry.path, f"{prefix}{entry.name}/", (*above, real))
        else:
            yield prefix + entry.name, entry.path
