"""What the Trainer of transformers expects of a collator."""

from __future__ import annotations

from featcache.readers.torch.callers import callers_in


def wants_labels() -> bool:
    """Whether a Trainer is collating for a model that takes `labels`. Its own collator then renames the targets.

    Everywhere else a column keeps its name, so that a loop or a model that asks for `label` finds it.
    """
    for frame in callers_in("transformers"):
        owner = frame.f_locals.get("self")
        names = getattr(owner, "signature_columns", None) or getattr(owner, "label_names", None)
        if names is not None:
            return "labels" in names
    return False
