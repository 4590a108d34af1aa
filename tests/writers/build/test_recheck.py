"""A recheck refuses another encoder, and accepts another device's rounding."""

import ml_dtypes
import numpy as np
import pyarrow as pa
import pytest
import torch
from torch import nn

import featcache as fc
from featcache.writers.sources.records import item_sizes, records_of, records_of_columns

RANDOM = np.random.default_rng(0)
VALUES, OTHERS = RANDOM.normal(size=(2, 12, 512))
INPUTS = torch.from_numpy(RANDOM.normal(size=(12, 16)).astype("float32"))


@pytest.fixture
def call(tmp_path):
    """Builds all rows at first, and then rechecks. The encoder gets a list of row numbers."""
    torch.manual_seed(0)

    def call(encode, columns, todo=None, recheck=4, **options):
        cache = fc.Cache(tmp_path, key="id", columns={"id": int, **columns})
        todo = todo or {"id": range(12)}
        with torch.no_grad():
            return cache.build(
                todo, lambda rows: encode([row["id"] for row in rows]), recheck=recheck, **options
            )

    return call


def test_each_call_takes_other_rows_and_encodes_them_once(call):
    seen = []
    call(lambda at: {"y": at}, {"y": int}, recheck=0)
    for _ in range(6):
        call(lambda at: seen.append(tuple(at)) or {"y": at}, {"y": int})
    assert list(map(len, seen)) == [4] * 6 and len(set(seen)) > 1


@pytest.mark.parametrize(
    ("computed", "stored", "offset", "noise", "change"),
    [
        (np.float32, np.float32, 1_000, 0.002, 0.03),
        (np.float16, np.float16, 100, 0.005, 0.2),
        (ml_dtypes.bfloat16, ml_dtypes.bfloat16, 0, 0.02, 0.08),
        (ml_dtypes.bfloat16, np.float32, 8, 0.02, 0.2),
        (ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e4m3fn, 0, 0.05, 0.5),
    ],
)
def test_a_difference_counts_against_the_spread_of_rows_and_not_their_size(
    call, computed, stored, offset, noise, change
):
    def moved(by):
        values = (offset + VALUES + by * OTHERS).astype(computed).astype(stored)
        return call(lambda at: {"x": values[at]}, {"x": fc.Tensor(stored, [512])})

    assert moved(0).snapshot.version == moved(noise).snapshot.version
    with pytest.raises(fc.IdentityError, match=r"is stale: .* differs by [\d.]+% of what rows differ by"):
        moved(change)


def test_single_numbers_may_be_near_zero_or_all_alike(call):
    def moved(by):
        def encode(at):
            scores = VALUES[at, 0] * (np.array(at) > 0) + by
            return {
                "score": scores,
                "norm": [1 + by / 1e4] * len(at),
                "box": [{"p": [each]} for each in scores],
            }

        return call(encode, {"score": float, "norm": float, "box": pa.struct({"p": pa.list_(pa.float64())})})

    moved(0)
    moved(1e-4)
    with pytest.raises(fc.IdentityError, match="the column 'score' is .*, and not"):
        moved(0.1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda ids: np.append(ids[:-1], 7), "ends with 7, and not 2"),
        (lambda ids: np.where(ids == 300, 3, ids), "has 3 in place of each 300"),
        (lambda ids: ids + (ids % 20 == 0), "differs in"),
    ],
)
def test_a_few_flipped_codes_pass_but_another_token_does_not(call, change, message):
    rows, columns = (
        [np.append(np.roll(np.arange(10, 500), n), 2) for n in range(12)],
        {"ids": fc.Tensor("int64", ["T"])},
    )
    call(lambda at: {"ids": [rows[n] for n in at]}, columns)
    call(lambda at: {"ids": [rows[n] + (np.arange(491) == 5 * n + 1) for n in at]}, columns)
    with pytest.raises(fc.IdentityError, match=message):
        call(lambda at: {"ids": [change(rows[n]) for n in at]}, columns)


def test_one_changed_position_of_a_long_row_is_seen(call):
    states, columns = (
        RANDOM.normal(size=(12, 2_000, 4)).astype(ml_dtypes.bfloat16),
        {"x": fc.Tensor("bfloat16", ["T", 4])},
    )
    call(lambda at: {"x": states[at]}, columns)
    states[:, -1] += 1
    with pytest.raises(fc.IdentityError, match="differs in one place"):
        call(lambda at: {"x": states[at]}, columns)


@pytest.mark.parametrize("pooled", [False, True])
def test_another_length_limit_is_seen_in_the_one_long_item(call, pooled):
    lengths = [100 if n == 7 else 30 for n in range(60)]
    todo = [{"id": n} | ({"text": "a" * size} if pooled else {}) for n, size in enumerate(lengths)]

    def limited(limit):
        def encode(at):
            rows = [n + VALUES[0, : min(lengths[n], limit)] for n in at]
            return {"x": [row.sum() for row in rows] if pooled else rows}

        return call(encode, {"x": float if pooled else fc.Tensor("float64", ["T"])}, todo)

    limited(64)
    with pytest.raises(fc.IdentityError, match="stored key 7 "):
        limited(128)


class Tf32(torch.overrides.TorchFunctionMode):
    """Rounds the factors of each linear layer as a GPU may."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is nn.functional.linear:
            factors = [((each.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32) for each in args[:2]]
            args = (*factors, *args[2:])
        return function(*args, **(kwargs or {}))


def test_a_model_that_magnifies_rounding_is_judged_by_its_own_noise(call):
    model = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 64))
    alike, columns = 30 + INPUTS / 2, {"x": fc.Tensor("float32", [64])}
    with Tf32(), torch.no_grad():
        rounded = model(alike)
    assert (rounded - model(alike)).std() > 0.01 * rounded.std(0).mean()
    call(lambda at: {"x": rounded[at]}, columns)
    call(lambda at: {"x": model(alike[at])}, columns)
    with pytest.raises(fc.IdentityError, match="is stale"):
        call(lambda at: {"x": model(alike[at] + 0.5)}, columns)


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.full)])
def test_the_noise_of_autocast_passes_but_the_same_difference_in_float32_does_not(call, compiled):
    layers = nn.Sequential(nn.Linear(16, 64), nn.Linear(64, 64)).eval()
    model = torch.compile(layers, backend="eager") if compiled else layers

    def scaled(scale, half):
        def encode(at):
            with torch.autocast("cpu", torch.bfloat16, enabled=half):
                # As after a last normalization, the values no longer show what they were computed in.
                return {"x": model(INPUTS[at]).float() * scale / 3}

        return call(encode, {"x": fc.Tensor("float32", [64])})

    scaled(1, False)
    scaled(1.015, True)
    for arguments, tolerance in (((1.1, True), "4.0%"), ((1.015, False), "0.5%")):
        with pytest.raises(fc.IdentityError, match=f"tolerance is {tolerance}"):
            scaled(*arguments)


def test_a_class_that_rounding_decides_may_flip_but_another_model_is_refused(call):
    weights = torch.randn(40, 16)
    # Each class has a twin, which another device may find the more likely.
    logits = lambda at, lead: INPUTS[at] @ torch.cat([weights, lead * weights]).T  # noqa: E731
    call(lambda at: {"class": logits(at, 1 - 1e-7).argmax(1)}, {"class": int})
    call(lambda at: {"class": logits(at, 1 + 1e-6).argmax(1)}, {"class": int})
    with pytest.raises(fc.IdentityError, match="the column 'class' is"):
        call(lambda at: {"class": logits(at, 1.1).argmax(1)}, {"class": int})


def test_top_k_ids_may_swap_where_their_scores_tie_whatever_library_made_them(call):
    def top(noise, shift=0):
        def encode(at):
            logits = (VALUES[at] + noise * OTHERS[at] - 20).astype(ml_dtypes.bfloat16)
            ids = np.argsort(-logits.astype("float32"), kind="stable")[:, :32]
            return {"scores": np.take_along_axis(logits, ids, 1), "ids": ids + shift}

        return call(
            encode, {"scores": fc.Tensor("bfloat16", [32]), "ids": fc.Tensor("int64", [32])}, recheck=12
        )

    top(0)
    top(0.02)
    with pytest.raises(fc.IdentityError, match="the column 'ids' differs"):
        top(0, shift=1)


def test_what_the_first_call_takes_for_noise_of_the_batch_no_later_call_refuses(call):
    def shifted(by):
        def encode(at):
            return {"x": VALUES[at] + ({1: 0, 4: 0.01}.get(len(at), 0.035) + by) * OTHERS[at]}

        return call(encode, {"x": fc.Tensor("float64", [512])})

    assert shifted(0).snapshot.version == shifted(0).snapshot.version
    with pytest.raises(fc.IdentityError, match="is stale"):
        shifted(0.1)


def test_a_label_that_the_encoder_passes_on_may_be_corrected(call):
    def labelled(label):
        todo = [{"id": n, "label": label} for n in range(4)]
        return call(lambda at: {"y": at, "label": [label] * len(at)}, {"y": int, "label": str}, todo)

    assert labelled("cat").encoded == 4 and labelled("dog").encoded == 0


def test_by_default_a_build_rechecks_only_before_it_adds_to_stored_rows(call):
    def build(rows, value):
        def encode(at):
            seen.extend(at)
            if 2 in at:
                raise fc.Skip
            return {"y": [value] * len(at)}

        seen = []
        report = call(encode, {"y": int}, [{"id": n} for n in range(rows)], recheck=None, batch_size=1)
        return len(seen), report.encoded

    assert [build(10, 0), build(10, 1), build(5, 1), build(11, 0)] == [(10, 9), (0, 0), (0, 0), (5, 1)]
    with pytest.raises(fc.IdentityError, match="is 1, and not 0"):
        build(12, 1)


def test_a_group_that_has_gained_a_member_is_not_rechecked_without_it(call):
    for size in (3, 4):
        todo = [{"id": n, "episode": 0} for n in range(size)]
        assert (
            call(lambda at: {"of": [len(at)] * len(at)}, {"of": int}, todo, keep_together="episode").encoded
            == size
        )


def test_the_sizes_of_items_in_memory_and_in_tables_are_known():
    texts = ["a" * size for size in (5, 900, 50)]
    table = records_of_columns({"text": pa.chunked_array([texts])}, np.arange(3))
    lists = [texts, [{"ids": [0] * len(text), "n": 1} for text in texts], [(np.ones(len(t)), 0) for t in texts]]
    for records in (table, *map(records_of, lists)):
        assert np.argsort(item_sizes(records, np.array([2, 0, 1]))).tolist() == [1, 0, 2]
