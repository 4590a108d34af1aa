"""`fc.Fetch(edge=...)`: what is planned, refused and saved."""

import json

import numpy as np
import pytest
from support import row

import featcache as fc


def around(snapshot, start="-2", stop="4", **options):
    """Of row 3, which has two steps."""
    fetch = {"x": fc.Fetch("c", "frames", **{"span": ("a", "b")} | options)}
    return fc.plan(f"SELECT 3 AS id, {start} AS a, {stop} AS b", tables={"c": snapshot}, fetch=fetch)


def test_steps_outside_repeat_the_nearest_or_are_padding(snapshot):
    repeated, padded = around(snapshot, edge="repeat"), around(snapshot, edge="pad", pad=-1, span=(-2, 4))
    np.testing.assert_array_equal(repeated[0]["x"], row(3)["frames"][[0, 0, 0, 1, 1, 1]])
    assert padded[0]["x"][:, 0].tolist() == [-1, -1, 300, 303, -1, -1]
    assert repeated[0]["x_valid"].tolist() == padded[0]["x_valid"].tolist() == [0, 0, 1, 1, 0, 0]
    assert len({around(snapshot, 0, 1, edge=edge).fingerprint for edge in (None, "repeat", "pad")}) == 3


def test_edges_survive_stages_with_other_fetches_and_saving(snapshot, tmp_path):
    whole = fc.plan("SELECT id, 0 AS a, 0 AS b, frames AS x FROM c WHERE id = 3", tables={"c": snapshot})
    parts = {"before": around(snapshot, -3, -1, edge="repeat"), "whole": whole, "span": around(snapshot, 1, 2)}
    fc.stages(parts).save(tmp_path / "edge")
    found = [(e["x"][:, 0].tolist(), e["x_valid"].tolist()) for e in fc.Plan.load(tmp_path / "edge")]
    assert found == [([300, 300], [0, 0]), ([300, 303], [1, 1]), ([303], [1])]
    parts["span"].save(tmp_path / "plain")
    edge, plain = (json.loads((tmp_path / name / "plan.json").read_text()) for name in ("edge", "plain"))
    assert (edge["features"], plain["features"]) == (["edge"], [])
    assert edge["fetches"][0].keys() - plain["fetches"][0].keys() == {"edge"}
    with pytest.raises(fc.PlanError, match="several edges"):
        fc.stages(parts | {"padded": around(snapshot, edge="pad")})


@pytest.mark.parametrize(
    ("ends", "options", "message"),
    [
        ((), {}, 'out of range: -2 to 4 of 2 in 3.*edge="repeat"'),
        ((), {"span": (-1, 1)}, "Without edge=, the span of 'x' is -1"),
        ((), {"edge": "wrap"}, "edge of 'x' cannot be 'wrap'.*'repeat', 'pad'"),
        ((), {"edge": "pad", "span": None}, "edge= needs a span"),
        ((2, 1), {"edge": "pad"}, "2 to 1"),
        (("NULL::INT", 1), {"edge": "pad"}, "None to 1"),
        ((-1, "NULL::INT"), {"edge": "pad"}, "-1 to None"),
        ((0, 10**18), {"edge": "pad"}, "at most 1,000,000 steps outside"),
        ((-(2**63) + 1, 0), {"edge": "repeat"}, "at most 1,000,000 steps outside"),
    ],
)
def test_a_span_that_cannot_be_read_is_refused_when_it_is_planned(snapshot, ends, options, message):
    with pytest.raises(fc.PlanError, match=message):
        around(snapshot, *ends, **options)


def test_an_empty_row_has_nothing_to_repeat(cache):
    with cache.writer() as writer:
        writer.add(row(3) | {"frames": np.empty((0, 3), np.float32)})
    assert around(cache.merge(), edge="pad")[0]["x"].shape == (6, 3)
    with pytest.raises(fc.PlanError, match="needs a row that has a step"):
        around(cache.merge(), edge="repeat")
