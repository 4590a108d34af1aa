"""Caches that are made from caches, and joins of caches."""

import shutil

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from support import counting_reads

import featcache as fc
from featcache.cli.main import main
from featcache.torch import Examples
from featcache.writers.sources import parents


def states(items):
    if any(item["n"] == 13 for item in items):
        raise fc.Skip("too short")
    return {
        "h": [torch.full((1 + item["n"] % 3, 2), float(item["n"])) for item in items],
        "label": [0] * len(items),
    }


def hidden(path, items):
    columns = {"h": fc.Tensor("float32", ["T", 2])}
    return fc.cached(items, states, path, key="id", collate_fn=list, columns=columns, recheck=0)


class Head:
    def __init__(self):
        self.seen = []

    def __call__(self, batch):
        self.seen += batch["id"]
        return {"score": (batch["h"] * batch["h_mask"][..., None]).sum((1, 2)), "label": batch["label"]}


@pytest.fixture
def items():
    return [{"id": f"k{n}", "n": n} for n in range(20)]


@pytest.fixture
def parent(tmp_path, items):
    return hidden(tmp_path / "hidden", items)


def is_sound(plan):
    return all(example["h"].sum() == example["score"] for example in plan)


@pytest.mark.parametrize(
    "source",
    [
        lambda parent: parent,
        lambda parent: Examples(parent, order_by="T"),
        lambda parent: fc.plan("SELECT id, label, h FROM s ORDER BY id DESC", tables={"s": parent}),
    ],
)
def test_a_child_has_its_parents_keys_and_follows_its_rows(tmp_path, items, parent, source):
    child = fc.cached(source(parent), Head(), tmp_path / "scores")
    plan = parent.join(child)
    assert [example["id"] for example in plan] == [
        item["id"] for item in items if item["n"] != 13
    ] and is_sound(plan)
    items[4]["n"] = 44
    edited = hidden(tmp_path / "hidden", [*items, {"id": "new", "n": 50}])
    fc.Cache(tmp_path / "hidden").compact(order_by="T")
    assert (
        len(fc.cached(source(fc.open(tmp_path / "hidden")), head := Head(), tmp_path / "scores", recheck=0))
        == 20
    )
    assert sorted(head.seen) == ["k4", "new"] and is_sound(edited.join(fc.open(tmp_path / "scores")))


def test_a_call_with_nothing_to_do_reads_no_data_file(tmp_path, parent, monkeypatch):
    fc.cached(parent, Head(), tmp_path / "scores", budget=("T", 8))
    with counting_reads(monkeypatch) as seen:
        fc.cached(parent, pytest.fail, tmp_path / "scores", recheck=0, key={"id": parent.head(19)["id"]})
        seen.clear()
        fc.cached(parent, pytest.fail, tmp_path / "scores", recheck=0)
    assert seen and not [path for path in seen if path.startswith("data/")]


def test_a_child_that_is_behind_is_refused_wherever_it_meets_its_parent(tmp_path, items, parent):
    child = fc.cached(parent, Head(), tmp_path / "scores")
    items[4]["n"] = 44
    edited = hidden(tmp_path / "hidden", items)
    tables = {"a": edited, "b": child}
    for use in (
        lambda: edited.join(child),
        lambda: child.join(edited),
        lambda: fc.query("SELECT score FROM a JOIN b USING (id)", tables=tables),
        lambda: fc.plan("SELECT id, score FROM b", tables=tables, fetch={"h": fc.Fetch("a", "h")}),
    ):
        with pytest.raises(fc.PlanError, match=r"scores was made from .*hidden.* 1 key \('k4'\)"):
            use()
    assert is_sound(parent.join(child))
    assert "../hidden" in CliRunner().invoke(main, ["info", str(tmp_path / "scores")]).output
    shutil.rmtree(tmp_path / "hidden")
    with pytest.raises(fc.PlanError, match="'k4'"):
        hidden(tmp_path / "hidden", items).join(child)


def test_a_child_follows_all_rows_of_its_parent_but_not_another_cache(tmp_path, items, parent):
    fc.cached(parent, Head(), tmp_path / "scores")
    others = [item | {"n": item["n"] + 100} for item in items]
    with pytest.raises(fc.IdentityError, match="another dataset"):
        fc.cached(hidden(tmp_path / "other", others), Head(), tmp_path / "scores")
    renewed = fc.cached(others, states, tmp_path / "hidden", key="id", collate_fn=list, force="new")
    assert is_sound(renewed.join(fc.cached(renewed, Head(), tmp_path / "scores")))


@pytest.mark.parametrize(
    "change", [lambda numbers: [*numbers[:3], 99, *numbers[4:]], lambda numbers: [99, *numbers]]
)
def test_two_caches_of_one_source_are_refused_while_one_has_not_seen_an_edit(tmp_path, change):
    def cached(name, numbers):
        return fc.cached(
            numbers, lambda batch: {name: np.float32(batch)}, tmp_path / name, collate_fn=list, recheck=0
        )

    numbers = list(range(10))
    cached("x", numbers)
    old, new = cached("y", numbers), cached("x", change(numbers))
    with pytest.raises(fc.PlanError, match="same source.*has not seen an edit"):
        fc.plan("SELECT index, x, y FROM a JOIN b USING (index)", tables={"a": new, "b": old})
    assert len(fc.plan("SELECT x FROM a UNION ALL SELECT y FROM b", tables={"a": new, "b": old})) >= 20
    assert all(example["x"] == example["y"] for example in new.join(cached("y", change(numbers))))
    assert len(old.join(cached("z", [n + 50 for n in numbers]))) == 10


def test_a_join_drops_no_row_without_saying_so(tmp_path, parent, caplog):
    def picky(batch):
        if "k2" in batch["id"]:
            raise fc.Skip("no")
        return {"n": batch["label"]}

    assert (
        len(parent.join(fc.cached(parent, picky, tmp_path / "picky"))) == 18
        and "leaves out 1 key" in caplog.text
    )
    some = fc.cached(parent.plan(where="T = 1"), Head(), tmp_path / "some")
    with pytest.raises(fc.PlanError, match="lacks 12 keys"):
        parent.join(some)
    assert len(some.join(parent)) == 7 and "leaves out 12 keys" in caplog.text
    with pytest.raises(fc.PlanError, match="both have a column 'label'"):
        parent.join(fc.cached(parent, lambda batch: {"label": batch["label"] + 1}, tmp_path / "relabelled"))
    with pytest.raises(fc.PlanError, match="has the key 'id'"):
        parent.join(fc.cached([1], None, tmp_path / "indexed"))


def test_a_plan_that_repeats_a_key_is_refused(tmp_path, parent):
    with pytest.raises(fc.SchemaError, match="more than once"):
        fc.cached(parent.plan().select([0, 0, 1]), Head(), tmp_path / "scores")


def test_a_subclass_of_examples_is_read_in_its_own_way(tmp_path, parent):
    class Firsts(Examples):
        def __getitem__(self, position):
            return super().__getitem__(position)["h"][0]

    assert fc.cached(Firsts(parent), lambda batch: batch, tmp_path / "firsts").get("k14")[
        "features"
    ].tolist() == [14, 14]


def test_the_batches_of_a_long_build_are_those_of_a_short_one(parent):
    rows = parents.ParentRows(parent.plan()._examples)
    first, *_, last = (rows.batch([4, 0, 2]) for _ in range(parents.FEW_BATCHES + 1))
    assert list(last) == list(first) and last.pop("id") == first.pop("id")
    torch.testing.assert_close(last, first, rtol=0, atol=0)


def test_batches_are_refused_as_a_source(tmp_path, parent):
    with pytest.raises(fc.CacheError, match="Give their plan"):
        fc.cached(parent.plan().batches(batch_size=4), Head(), tmp_path / "child")
