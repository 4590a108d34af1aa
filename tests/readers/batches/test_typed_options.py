"""The batch options that pass through `**options` are those of `Plan.batches`, for editors and for mypy."""

import inspect
import typing

import pytest

import featcache as fc
from featcache.readers.batches.options import BatchOptions, StreamOptions


def test_the_typed_options_have_the_names_types_and_defaults_of_plan_batches():
    hints = typing.get_type_hints(fc.Plan.batches)
    del hints["return"]
    assert typing.get_type_hints(BatchOptions) == hints
    public = inspect.signature(fc.Plan.batches).parameters
    defaults = {name: public[name].default for name in hints}
    assert StreamOptions(**defaults | {"batch_size": 2}) == StreamOptions(batch_size=2)
    assert list(inspect.signature(StreamOptions).parameters) == list(defaults)


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ({"drop_last": True}, 'remainder="drop"'),
        ({"shufle": "full"}, "Did you mean 'shuffle'"),
        ({"where": "id < $most", "params": {"most": 3}}, r"snapshot\.plan\(where"),
    ],
)
def test_an_unknown_option_is_named_with_its_remedy(snapshot, options, remedy):
    with pytest.raises(TypeError, match=remedy):
        fc.batches(snapshot, batch_size=2, **options)


def test_a_slice_of_a_plan_points_to_select(snapshot):
    with pytest.raises(TypeError, match=r"plan\.select"):
        snapshot.plan()[:2]
