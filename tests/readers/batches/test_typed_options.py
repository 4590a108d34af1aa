"""The batch options that pass through `**options` are those of `Plan.batches`, for editors and for mypy."""

import inspect
import typing

import featcache as fc
from featcache.readers.batches.options import BatchOptions, checked_options


def test_the_typed_options_have_the_names_types_and_defaults_of_plan_batches():
    hints = typing.get_type_hints(fc.Plan.batches)
    del hints["return"]
    assert typing.get_type_hints(BatchOptions) == hints
    public, checked = (inspect.signature(one).parameters for one in (fc.Plan.batches, checked_options))
    assert {name: public[name].default for name in hints} == {
        name: one.default for name, one in checked.items()
    }
