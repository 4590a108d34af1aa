"""Identities and metadata as JSON, and how two of them differ."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import datetime
import enum
import itertools
import json
import math
import operator
import os
import sys
import types
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from featcache.format.errors import SchemaError, brief

Module = Callable[[Any, str], str]
MOST_DEPTH = 64
MOST_ELEMENTS = 1_000_000
STORED_AND_GIVEN = "stored {}, given {}"
_ABSENT = object()
# Stored identities hold the ids of these texts, so the texts must never change.
PROBES = (
    "the",
    "The Quick brown fox  isn't\tjumping, 1234567.89 times!\n\n",
    " Çà ÉTÉ naïve e\u0301 \ufb01 Ａ \u00a0Straße ",
    "中文 日本語 한국어 Привет مرحبا 🙂",
)
PROBED_TOKENS = 16
TOKENIZER_SETTINGS = ("model_max_length", "padding_side", "truncation_side", "pad_token_id", "chat_template")
PIPELINE_PARTS = ("task", "model", "tokenizer", "image_processor", "feature_extractor", "processor")
# These say which classes or release saved a configuration, and decide no result.
UNUSED = frozenset({"processor_class", "auto_map", "transformers_version"})


class Fingerprint(str):
    """The fingerprint of a model that has unregistered weights.

    Caches of release 0.2 and before stored the fingerprint `earlier`, which leaves those weights out.
    """

    earlier: str


def is_a(value: Any, module: str, name: str) -> bool:
    """`isinstance` for a class of an optional library, which it does not import."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def field(place: str, key: Any) -> str:
    """The path of a field inside `place`: `model.layers[2]`."""
    if isinstance(key, str) and key.isidentifier():
        return f"{place}.{key}" if place else key
    return f"{place}[{brief(key)}]"


def simplify(value: Any, place: str, depth: int) -> Any:
    """Turn the outermost layer of a setting into a dict, a list or a built-in scalar. Leave anything else."""
    if depth > MOST_DEPTH:
        raise SchemaError(f"{place[:80]}... holds itself, or is over {MOST_DEPTH} levels deep. Flatten it.")
    if isinstance(value, enum.Enum):
        return simplify(value.value, place, depth + 1)
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, np.datetime64 | np.timedelta64 | pa.DataType):
        return str(value)
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, bool | bytes):
        return value
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, int | float):
        return int(value) if isinstance(value, int) else float(value)
    if isinstance(value, np.dtype) or (isinstance(value, type) and issubclass(value, np.generic)):
        return np.dtype(value).name
    if is_a(value, "torch", "dtype") or is_a(value, "torch", "device"):
        return str(value).removeprefix("torch.")
    return _container(value, place)


def _container(value: Any, place: str) -> Any:
    if is_a(value, "omegaconf", "Container"):
        omegaconf = sys.modules["omegaconf"]
        try:
            return omegaconf.OmegaConf.to_container(value, resolve=True, throw_on_missing=True)
        except omegaconf.errors.OmegaConfBaseException as error:
            cause = str(error).partition("\n")[0]
            raise SchemaError(f"{place} cannot be resolved: {cause}. Give that setting a value.") from error
    if is_a(value, "transformers.configuration_utils", "PretrainedConfig"):
        return {name: item for name, item in value.to_dict().items() if name != "transformers_version"}
    if is_a(value, "pydantic.main", "BaseModel"):
        return dict(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        # __post_init__ may set attributes that are not fields, and may leave a field unset.
        names = [each.name for each in dataclasses.fields(value) if hasattr(value, each.name)]
        extra = [name for name in getattr(value, "__dict__", ()) if not name.startswith("_")]
        return {name: getattr(value, name) for name in names + extra if name in names or _is_set(value, name)}
    if isinstance(value, argparse.Namespace | types.SimpleNamespace):
        return vars(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Sequence) and not isinstance(value, bytearray | memoryview):
        return list(value)
    return described(value)


def _is_set(value: Any, name: str) -> bool:
    """Whether an attribute is a setting. A cached property is none: it appears in `vars` only once it has been read."""
    return not hasattr(getattr(type(value), name, None), "__get__")


def plain(value: Any, what: str, module: Module | None = None) -> Any:
    """`value` as it comes back from JSON, with keys in order. `what` names it in an error.

    Enums give their values; paths, dates and dtypes their text; arrays and sets give lists. Whole-number keys
    become text. A torch module gives what `module` makes of it and its place.
    """
    return _plain(value, what, 0, module)


def _plain(value: Any, place: str, depth: int, module: Module | None) -> Any:
    if module and is_a(value, "torch.nn", "Module"):
        return module(value, place)
    if isinstance(value, Fingerprint):
        return value
    if isinstance(value, np.ndarray) or is_a(value, "torch", "Tensor"):
        if math.prod(value.shape) > MOST_ELEMENTS:
            raise SchemaError(
                f"{place} has over {MOST_ELEMENTS:,} elements. Give fc.fingerprint(...) of it, "
                "and keep the array in a file or a cache of its own."
            )
        value = value.tolist()
    value = simplify(value, place, depth)
    if isinstance(value, float) and not math.isfinite(value):
        raise SchemaError(f'{place} is {value}, which JSON cannot hold. Give None, or the text "{value}".')
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, list):
        return [_plain(item, field(place, at), depth + 1, module) for at, item in enumerate(value)]
    if isinstance(value, Set):
        return sorted((_plain(item, place, depth + 1, module) for item in value), key=_set_order)
    if isinstance(value, dict):
        return _plain_dict(value, place, depth, module)
    if is_a(getattr(value, "__self__", None), "torch.nn", "Module"):
        raise SchemaError(
            f"{place} is a method of a model, and says nothing of its weights. Give the model itself."
        )
    raise SchemaError(
        f"{place} is of type {type(value).__name__}, which JSON cannot hold. Give the settings that describe "
        "it, or fc.fingerprint(...) of it if it is a model, a function or bytes."
    )


def _set_order(item: Any) -> tuple[Any, ...]:
    """Numbers first, and then everything else by its JSON."""
    return (0, item) if isinstance(item, int | float) else (1, json.dumps(item))


def _plain_dict(value: dict[Any, Any], place: str, depth: int, module: Module | None) -> dict[str, Any]:
    result = {}
    for key, item in value.items():
        name = _plain(key, f"A key of {place}", depth + 1, None)
        if type(name) not in (str, int):
            raise SchemaError(f"{place} has the key {brief(key)}, which JSON cannot hold. Use text as keys.")
        if str(name) in result:
            raise SchemaError(f"{place} has two keys that JSON writes as {brief(str(name))}. Rename one.")
        result[str(name)] = _plain(item, field(place, name), depth + 1, module)
    return dict(sorted(result.items()))


def differences(stored: Any, given: Any, wording: str = STORED_AND_GIVEN) -> list[str]:
    """A phrase for each field in which two results of `plain` differ: `model.layer: stored 3, given 6`.

    1 equals 1.0, as in JSON, and neither equals true. The list is empty just when the fingerprints are equal,
    or differ only as a `Fingerprint` does from its earlier form.
    """
    return [
        f"{place}{': ' if place else ''}{wording.format(*both)}"
        for place, *both in _differences(stored, given, "")
    ]


def _differences(stored: Any, given: Any, place: str) -> Iterator[tuple[str, str, str]]:
    if isinstance(stored, dict) and isinstance(given, dict):
        for key in sorted(stored.keys() | given.keys()):
            yield from _differences(stored.get(key, _ABSENT), given.get(key, _ABSENT), field(place, key))
    elif isinstance(stored, list) and isinstance(given, list) and len(stored) == len(given):
        for at, (old, new) in enumerate(zip(stored, given, strict=True)):
            yield from _differences(old, new, field(place, at))
    elif isinstance(given, Fingerprint) and stored == given.earlier:
        return
    elif stored != given or isinstance(stored, bool) != isinstance(given, bool):
        yield place, _shown(stored, given), _shown(given, stored)


def _shown(value: Any, other: Any) -> str:
    """`value` in short, cut so that the part in which it differs from `other` is seen."""
    if value is _ABSENT:
        return "nothing"
    same = sum(1 for _ in itertools.takewhile(bool, map(operator.eq, repr(value), repr(other))))
    text = repr(value) if same < 50 else "..." + repr(value)[same - 20 :]
    return text if len(text) <= 80 else text[:77] + "..."


def described(value: Any) -> Any:
    """The settings of a Hugging Face tokenizer, processor or pipeline. Any other value is returned as it is.

    The settings are the same wherever the object was loaded from, and before and after it is used.
    """
    kinds = {
        kind.__name__
        for kind in type(value).__mro__
        if kind.__module__.partition(".")[0] in ("transformers", "tokenizers")
    }
    if "PreTrainedTokenizerBase" in kinds:
        # Each call leaves its truncation and padding in the backend tokenizer, so the backend's settings do not
        # count.
        settings = {name: getattr(value, name, None) for name in TOKENIZER_SETTINGS}
        return _given(settings) | _tokens(value.get_vocab(), lambda text: value.encode(text, verbose=False))
    if kinds & {"Tokenizer", "BaseTokenizer"}:
        settings = {"truncation": value.truncation, "padding": value.padding}
        return _given(settings) | _tokens(value.get_vocab(), lambda text: value.encode(text).ids)
    if "ProcessorMixin" in kinds:
        return _given(vars(value))
    if kinds & {"ImageProcessingMixin", "FeatureExtractionMixin", "BaseVideoProcessor", "GenerationConfig"}:
        return _given(value.to_dict())
    if "Pipeline" in kinds:
        parts = {name: getattr(value, name, None) for name in PIPELINE_PARTS}
        steps = {step: getattr(value, f"_{step}_params") for step in ("preprocess", "forward", "postprocess")}
        return _given(parts | steps | {"generation": getattr(value, "generation_config", None)})
    return value


def _given(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings that are not None. A setting that a newer library adds is mostly None, and so changes nothing."""
    return {
        name: each
        for name, each in settings.items()
        if each is not None and not name.startswith("_") and name not in UNUSED
    }


def _tokens(vocabulary: dict[str, int], encode: Any) -> dict[str, str]:
    """Hashes of the vocabulary and of the ids of some texts. A tokenizer's own files differ between releases."""
    entries = sorted((number, token) for token, number in vocabulary.items())
    words = " ".join(token for _, token in entries[:: max(1, len(entries) // PROBED_TOKENS)])
    ids = {}
    for text in (*PROBES, words, words.upper()):
        # A vocabulary with no token for unknown words raises for some of the texts.
        with contextlib.suppress(Exception):
            ids[text] = encode(text)
    found = {"vocabulary": entries, "rules": ids}
    return {name: xxhash.xxh3_128_hexdigest(json.dumps(each).encode()) for name, each in found.items()}
