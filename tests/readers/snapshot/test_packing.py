"""Flat batches, masks, `pad_to` and spans over a row's edge hold what plain indexing gives."""

import random
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest

import featcache as fc
from featcache.format.manifests.plan_file import FetchColumn, FetchSpec, PlanHeader
from featcache.readers.snapshot.located import LocatedExamples
from featcache.readers.snapshot.packing import Packing, check_packing

LENGTHS = [3, 0, 7, 1, None, 5]
SPEC = FetchSpec((FetchColumn(0, "x"),), "float32", pad=-1.0, ragged=True)


def stored(path, shape=("T", 2), encoding=None):
    tensor = fc.Tensor("float32", shape, nullable=True, encoding=encoding)
    rng = np.random.default_rng(0)
    values = [
        None if n is None else rng.random([n if isinstance(axis, str) else axis for axis in shape], "f4")
        for n in LENGTHS
    ]
    cache = fc.Cache(path, key="id", columns={"id": int, "x": tensor})
    with cache.writer() as writer:
        writer.add_batch([{"id": at, "x": value} for at, value in enumerate(values)])
    return cache.merge().plan()._examples.sources, values


def located(sources, spec, access="warm", **references):
    table = pa.table({f"_{role}:x": values for role, values in references.items()})
    return LocatedExamples(PlanHeader(pa.schema([]), {"x": spec}, []), sources, table, access)


def assert_packed(batch, name, arrays, packing, pad, axis=0):
    """`arrays` vary in `axis` alone."""
    arrays = [np.moveaxis(array, axis, 0) for array in arrays]
    lengths = [len(array) for array in arrays]
    if packing.flat:
        assert batch["x_offsets"].dtype == np.int32
        assert batch["x_offsets"].tolist() == [0, *np.cumsum(lengths)]
        arrays, lengths = [np.concatenate(arrays)], [sum(lengths)]
    longest = -(-max(lengths) // packing.pad_to) * packing.pad_to
    expected = np.full((len(arrays), longest, *arrays[0].shape[1:]), pad, arrays[0].dtype)
    for row, array in zip(expected, arrays, strict=True):
        row[: len(array)] = array
    expected, mask = np.moveaxis(expected, 1, axis + 1), np.arange(longest) < np.array(lengths)[:, None]
    np.testing.assert_array_equal(batch[name], expected[0] if packing.flat else expected, strict=True)
    assert ("x_mask" in batch, "x_offsets" in batch) == (packing.masks, packing.flat)
    if packing.masks:
        np.testing.assert_array_equal(batch["x_mask"], mask[0] if packing.flat else mask, strict=True)


PACKINGS = [Packing(flat, masks, to) for flat in (False, True) for masks in (False, True) for to in (1, 4)]


@pytest.mark.parametrize("shape", [("T",), ("T", 2), (3, "T")], ids=str)
def test_every_packing_holds_the_same_values(tmp_path, shape):
    sources, values = stored(tmp_path, shape)
    run, axis = located(sources, SPEC, row=[2, 4, 0, 1, 5, 5]), shape.index("T")
    arrays = [values[at if at != 4 else 1] for at in (2, 4, 0, 1, 5, 5)]
    for packing in PACKINGS:
        for start, stop in (0, 6), (1, 2), (4, 6):
            assert_packed(run.batch(start, stop, packing), "x", arrays[start:stop], packing, -1, axis)


def test_two_varying_axes_are_both_masked_and_rounded_but_cannot_be_flat(tmp_path):
    sources, values = stored(tmp_path, ("H", "W", 2))
    batch = located(sources, SPEC, row=[0, 5]).batch(0, 2, Packing(masks=True, pad_to=4))
    assert batch["x"].shape == (2, 8, 8, 2)
    np.testing.assert_array_equal(batch["x_mask"], batch["x"][..., 0] != -1)
    np.testing.assert_array_equal(batch["x"][0, :3, :3], values[0])
    with pytest.raises(fc.PlanError, match="'x' varies in 2 axes"):
        check_packing(PlanHeader(pa.schema([]), {"x": SPEC}, []), sources, Packing(flat=True))


def test_a_list_is_masked_item_by_item(tmp_path):
    sources, _ = stored(tmp_path)
    run = located(sources, replace(SPEC, listed=True), row=[[0, 4, 2], [], [3]])
    batch = run.batch(0, 3, Packing(masks=True, pad_to=2))
    assert batch["x"].shape == (3, 4, 8, 2)
    np.testing.assert_array_equal(batch["x_mask"], batch["x"][..., 0] != -1)


def test_a_list_of_fixed_tensors_is_flat_along_the_list(tmp_path):
    sources, values = stored(tmp_path, (2,))
    run = located(sources, replace(SPEC, listed=True), row=[[0, 4, 2], [], [3]])
    batch = run.batch(0, 3, Packing(flat=True, masks=True))
    np.testing.assert_array_equal(batch["x"], [values[0], [-1, -1], values[2], values[3]])
    assert batch["x_offsets"].tolist() == [0, 3, 3, 4]
    assert batch["x_mask"].tolist() == [True, False, True, True]


@pytest.mark.parametrize(
    ("packing", "name"), [(Packing(flat=True), "x_offsets"), (Packing(masks=True), "x_mask")]
)
def test_an_added_entry_never_replaces_a_column(tmp_path, packing, name):
    header = PlanHeader(pa.schema({name: pa.int64()}), {"x": SPEC}, [])
    with pytest.raises(fc.PlanError, match=f"adds '{name}'"):
        check_packing(header, stored(tmp_path)[0], packing)


@pytest.mark.parametrize("encoding", ["list", "zstd"])
@pytest.mark.parametrize("edge", ["repeat", "pad"])
def test_steps_outside_the_row_are_repeated_or_padded(tmp_path, edge, encoding):
    (sources, values), rng = stored(tmp_path, encoding=encoding), random.Random(0)
    for stride, concat, access in [(s, c, a) for s in (1, 3) for c in (0, 1) for a in ("warm", "once")]:
        rows = rng.choices([0, 2, 3, 5, *[1] * (edge == "pad")], k=24)
        starts = [rng.randint(-6, 9) for _ in rows]
        stops = [start + rng.randint(0, 12) for start in starts]
        arrays, valid = [], []
        for row, start, stop in zip(rows, starts, stops, strict=True):
            steps, value = np.arange(start, stop, stride), values[row]
            valid.append((steps >= 0) & (steps < len(value)))
            if edge == "pad":
                steps, value = np.where(valid[-1], steps, -1), np.vstack([value, np.full(2, -1, "f4")])
            arrays.append(value[steps if edge == "pad" else steps.clip(0, len(value) - 1)])
        references = {"row": rows, "start": starts, "stop": stops}
        if concat:
            references = {role: np.reshape(flat, (-1, 2)).tolist() for role, flat in references.items()}
            arrays, valid = (
                [np.concatenate(a[at : at + 2]) for at in range(0, 24, 2)] for a in (arrays, valid)
            )
        parts = (FetchColumn(0, "x", stride),)
        spec = replace(SPEC, parts=parts, spanned=True, edge=edge, listed=bool(concat), concat=bool(concat))
        run = located(sources, spec, access, **references)
        for packing in PACKINGS:
            batch = run.batch(2, 11, packing)
            assert_packed(batch, "x", arrays[2:11], packing, -1)
            assert_packed(batch, "x_valid", valid[2:11], packing, False)
        for example, array, flags in zip(run.examples(0, len(arrays)), arrays, valid, strict=True):
            np.testing.assert_array_equal(example["x"], array, strict=True)
            np.testing.assert_array_equal(example["x_valid"], flags, strict=True)


def test_a_list_of_spans_over_the_edge_and_a_null_stop(tmp_path):
    sources, _ = stored(tmp_path)
    spec = replace(SPEC, spanned=True, listed=True, edge="pad")
    run = located(sources, spec, row=[[0, None], [3]], start=[[-2, None], [-3]], stop=[[None, None], [-1]])
    batch = run.batch(0, 2)
    assert batch["x_lengths"].tolist() == [[5, 0], [2, 0]]
    assert batch["x_valid"].sum() == 3
    np.testing.assert_array_equal(batch["x_valid"], batch["x"][..., 0] != -1)


@pytest.mark.parametrize(
    ("row", "start", "stop", "message"),
    [(1, 0, 2, "none to repeat"), (0, 0, 10**12, "steps outside its row"), (0, 2, 1, "span 2 to 1")],
)
def test_an_impossible_span_is_refused(tmp_path, row, start, stop, message):
    with pytest.raises(fc.PlanError, match=message):
        located(
            stored(tmp_path)[0],
            replace(SPEC, spanned=True, edge="repeat"),
            row=[row],
            start=[start],
            stop=[stop],
        )


@pytest.mark.parametrize("shape", [("T",), ("T", 2)], ids=str)
def test_single_steps_lose_their_axis(tmp_path, shape):
    sources, values = stored(tmp_path, shape)
    spec = replace(SPEC, spanned=True, single=True, ragged=False)
    run = located(sources, spec, row=[2, 0], start=[6, 1], stop=[7, 2])
    for packing in Packing(), Packing(True, True, 4):
        batch = run.batch(0, 2, packing)
        assert list(batch) == ["x"]
        np.testing.assert_array_equal(batch["x"], np.stack([values[2][6], values[0][1]]), strict=True)
    np.testing.assert_array_equal(run.examples(0, 2)[1]["x"], values[0][1], strict=True)
