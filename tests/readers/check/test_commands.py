"""`featcache plan`, `check` and `info`, on plans with edges and unnested steps."""

import pytest
from support import length, row, run, run_json

import featcache as fc


@pytest.fixture
def path(snapshot, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return snapshot._source.header.url


def test_a_fetch_may_have_an_edge_and_a_negative_span(path):
    line = f"plan - p -t c={path} --fetch 'x=c.frames span=-2,T stride=2"
    assert "edge=" in run(f"{line}'", input="SELECT id, T FROM c", code=1).output
    assert "stride 2, edge pad" in run(f"{line} edge=pad pad=-1'", input="SELECT id, T FROM c").stdout
    example = fc.Plan.load("p")[3]
    assert example["x"].tolist() == [[-1] * 3, *row(3)["frames"][::2].tolist()]
    assert run_json("check p --masks --pad-to 8")["ok"]
    assert "has its fetches" in run("check p --fetch x=c.frames", code=2).output


def test_check_takes_fetches_and_every_option_of_a_batch(path):
    fetch = "--fetch 'x=c.frames span=-2,4 edge=repeat'"
    found = run_json(f"check {path} {fetch} --pad-to 8 --masks")
    assert (found["padding"], found["options"]["masks"]) == ({"x": 0.25}, True)
    found = run_json(f"check {path} --flat --budget T 40 --shuffle full")
    assert (found["padding"]["frames"], found["options"]["budget"]) == (0, ["T", 40])


def test_info_counts_the_steps_of_an_unnested_mixture(path):
    rows = fc.open(path).plan(order_by="id")
    mixture = fc.mix({"a": (rows.select([1]), 1), "b": (rows.select([2]), 1)}, rows=4)
    fc.stages({"first": mixture, "second": mixture.select([1])}).unnest("frames").save("p")
    found = run_json("info p")
    assert [stage["sources"] for stage in found["stages"]] == [
        {"a": 2 * length(1), "b": 2 * length(2)},
        {"b": length(2)},
    ]
    assert [fetch["traits"] for fetch in found["fetches"]] == [[], ["unnested"]]
