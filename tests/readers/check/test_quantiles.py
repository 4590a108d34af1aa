"""`Plan.stats(quantiles=...)`."""

import numpy as np
import pytest
from support import row

import featcache as fc
from featcache.readers.check import statistics

SHARES = [0, 0.01, 0.3, 0.5, 0.99, 1]
FRAMES = np.concatenate([row(key)["frames"] for key in range(101)])


def test_small_data_gets_what_numpy_gives(snapshot):
    plan = snapshot.plan()
    stats = plan.stats("frames", quantiles=SHARES)
    np.testing.assert_allclose(stats["quantiles"], np.quantile(FRAMES.astype(float), SHARES, axis=0))
    assert stats["quantile_error"] == 0
    assert plan.stats("id", quantiles=0.255)["quantiles"] == pytest.approx(25.5)
    assert set(plan.stats("id")) == {"count", "mean", "std", "min", "max"}


def test_many_features_take_several_passes(snapshot, monkeypatch):
    monkeypatch.setattr(statistics, "MOST_FEATURES", 2)
    found = snapshot.plan().stats("frames", quantiles=SHARES)["quantiles"]
    np.testing.assert_allclose(found, np.quantile(FRAMES.astype(float), SHARES, axis=0))


@pytest.mark.parametrize("length", [127, 128, 129, 4096, 50_001])
def test_the_stated_error_holds_for_any_order_and_any_outliers(monkeypatch, length):
    monkeypatch.setattr(statistics, "MOST_KEPT", 64)
    rng, rising = np.random.default_rng(length), np.arange(length, dtype=float)
    values = np.stack([rising, -rising, rising % 7, rng.standard_cauchy(length) ** 3, (rising % 2) * rising], 1)
    sketch, shares = statistics.Sketch(5, values.dtype), np.linspace(0, 1, 41)
    for piece in np.array_split(values, 9):
        sketch.add(piece)
    error = sketch.error()
    assert (error == 0) == (length < 128) and error < 0.08
    low, high = (np.quantile(values, (shares + side * error).clip(0, 1), axis=0) for side in (-1, 1))
    slack = 1e-9 * np.abs(sketch.quantiles(shares))
    assert ((low - slack <= sketch.quantiles(shares)) & (sketch.quantiles(shares) <= high + slack)).all()
    assert sum(level.shape[1] for level in sketch._levels.values()) <= 64 * 9


def test_nan_spoils_its_quantiles_and_infinity_does_not():
    plan = fc.plan("SELECT unnest([1, 2, 'nan'::DOUBLE]) AS a, unnest([1, 2, 'inf'::DOUBLE]) AS b")
    assert np.isnan(plan.stats("a", quantiles=[0.5])["quantiles"]).all()
    assert plan.stats("b", quantiles=[0.25, 0.5, 0.75])["quantiles"].tolist() == [1.5, 2, np.inf]


@pytest.mark.parametrize("edge", ["repeat", "pad"])
def test_steps_outside_a_row_are_not_observations(snapshot, edge):
    fetch = {"x": fc.Fetch("c", "frames", on="ids", span=(-3, 30), stride=2, edge=edge)}
    stats = fc.plan("SELECT [id, NULL] AS ids FROM c", tables={"c": snapshot}, fetch=fetch).stats(
        "x", quantiles=0.1
    )
    inside = np.concatenate([row(key)["frames"][1::2] for key in range(101)]).astype(float)
    assert stats["count"] == len(inside)
    np.testing.assert_allclose(
        [stats["mean"], stats["quantiles"]], [inside.mean(0), np.quantile(inside, 0.1, 0)]
    )


@pytest.mark.parametrize("given", [[1, 99], -0.1, [], "median", True, [[0.5]], [0.5, None], float("nan")])
def test_what_is_not_a_share_is_refused(snapshot, given):
    with pytest.raises(fc.PlanError, match=r"quantiles is .*\[0.01, 0.99\]"):
        snapshot.plan().stats("id", quantiles=given)
