"""What fills a column after an example's end. Every way of making a batch asks here."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from featcache.format.errors import PlanError
from featcache.format.manifests.plan_file import PlanHeader
from featcache.format.tensor import DTYPES

LABELS = ("labels", "label", "label_ids")
"""The names under which torch's and transformers' models take their targets."""
IGNORED_LABEL = -100
"""The target that their losses leave out."""


class UsualPad(int):
    """The 0 of a `Fetch` that was given no `pad`."""


def check_pad(name: str, dtype: np.dtype[Any], pad: Any) -> None:
    """Refuse a 0 that the program asked for, where `padding_of` gives another pad. A plan stores both 0s alike."""
    if not isinstance(pad, UsualPad) and not pad and padding_of(name, dtype)[1]:
        raise PlanError(
            f"The fetch {name!r} has pad=0, but integers of that name are padded with {IGNORED_LABEL}, which losses "
            "ignore. Leave out pad=, or fetch the tensor under another name to pad it with 0."
        )


def padding_of(name: str, dtype: np.dtype[Any], pad: Any = 0) -> tuple[np.dtype[Any], Any]:
    """The dtype and the pad of a padded column. `pad` is the one that its `Fetch` gives, or 0."""
    if name in LABELS and dtype.kind in "iu" and not pad:
        return np.dtype(np.int64), IGNORED_LABEL
    return dtype, pad


def with_padding(header: PlanHeader) -> PlanHeader:
    """The header with `padding_of` applied to the fetches that can be padded. Its fingerprint stays."""
    fetches = dict(header.fetches)
    for name in LABELS:
        if (spec := fetches.get(name)) and (spec.ragged or spec.listed):
            dtype, pad = padding_of(name, DTYPES[spec.dtype], spec.pad)
            fetches[name] = replace(spec, dtype=dtype.name, pad=pad)
    return header if fetches == header.fetches else replace(header, fetches=fetches)
