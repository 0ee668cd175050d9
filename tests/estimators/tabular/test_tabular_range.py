"""Rare values, skewed targets, and rows beyond the training range."""

import numpy as np
import pandas as pd
import pytest

import polymlp
from polymlp import TabularRegressor
from polymlp.ensemble.tasks import SinhDeviance

LOW_EFFORT = {"effort": 0.25, "random_state": 0}


def compute_interval(model, X, y):
    """Return the coverage and the mean width of the 90% interval."""
    low, high = model.predict_quantiles(X, [0.05, 0.95]).T
    return np.mean((low <= y) & (y <= high)), np.mean(high - low)


def test_rare_values_keep_their_magnitudes():
    rng = np.random.default_rng(0)
    X = np.c_[np.zeros(4000), rng.normal(size=4000)]
    X[:7, 0] = np.arange(1, 8)
    encoder = TabularRegressor(0.001, backend="numpy").fit(X, X[:, 1]).encoder_.columns[0]
    np.testing.assert_array_equal(encoder.numerical_encoders[0].knots, np.arange(8))


def test_sinh_deviance_matches_finite_differences():
    a, y = np.random.default_rng(0).normal(0, 3, (2, 1, 50))
    loss = SinhDeviance()
    estimate = (loss(np, a + 1e-6, y) - loss(np, a - 1e-6, y)) / 2e-6
    np.testing.assert_allclose(loss.derivative(np, a, y)[0], estimate, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("sign", [1, -1])
def test_skewed_target_predicts_mean_at_every_scale(sign, tmp_path):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(3000, 2))
    means = sign * np.exp(2.5 * X[:, 0])
    y = means * rng.exponential(size=3000)  # whose median is 0.69 of the mean
    TabularRegressor(**LOW_EFFORT).fit(X, np.c_[y, X[:, 1]]).save(tmp_path / "model")
    predictions = polymlp.load(tmp_path / "model").predict(X)
    for rows in (X[:, 0] < -0.5, X[:, 0] > 0.5):
        assert np.median(predictions[rows, 0] / means[rows]) == pytest.approx(1, abs=0.18)
    assert np.median(np.abs(predictions[:, 1] - X[:, 1])) < 0.1


@pytest.mark.parametrize("shape", ["linear", "seasonal", "exponential"])
def test_date_trend_is_extrapolated_to_next_year(shape, tmp_path):
    days = np.arange(1460)
    X = pd.DataFrame({"day": pd.date_range("2015-01-01", periods=1460)})
    means = {
        "linear": 900 - 0.3 * days,
        "seasonal": 100 + 0.1 * days + 20 * np.sin(2 * np.pi * days / 365.25),
        "exponential": np.exp(days / 150),
    }[shape]
    y = means * np.random.default_rng(0).normal(1, 0.02, 1460)
    TabularRegressor(**LOW_EFFORT).fit(X[:1095], y[:1095]).save(tmp_path / "model")
    model = polymlp.load(tmp_path / "model")
    assert np.abs(model.predict(X[1095:]) / means[1095:] - 1).mean() < 0.1
    assert compute_interval(model, X[1095:], y[1095:])[0] > 0.75


def test_only_clear_trends_are_extrapolated():
    rng = np.random.default_rng(0)
    X = rng.uniform(0, 10, (1000, 3))
    y = 3 * X[:, 0] + 10 * np.tanh(X[:, 1]) + rng.normal(size=1000)
    model = TabularRegressor(**LOW_EFFORT).fit(X, y)
    rows = np.array([[5, 5, 5], [20, 5, 5], [5, 20, 5], [5, 5, 20], [999999, 5, 5]])
    np.testing.assert_allclose(model.predict(rows), [25, 70, 25, 25, 40], atol=2.5)
    widths = np.ptp(model.predict_quantiles(rows, [0.05, 0.95]), axis=1)
    assert (widths[[1, 2, 4]] > 2 * widths[0]).all()
    assert widths[3] < 2 * widths[0]


def test_sentinel_in_training_keeps_trend():
    x = np.append(np.linspace(0, 100, 300), 999999)
    y = 2 * x.clip(max=100) + np.random.default_rng(0).normal(size=301)
    model = TabularRegressor(**LOW_EFFORT).fit(x[:, None], y)
    assert model.predict([[300]]) == pytest.approx(600, rel=0.05)


def test_sentinel_target_has_no_effect():
    X = np.random.default_rng(0).normal(size=(100, 2))
    model = TabularRegressor(0.01, random_state=0, backend="numpy")
    expected = model.fit(X[1:], X[1:, 0]).predict(X)
    assert np.array_equal(model.fit(X, [999999, *X[1:, 0]]).predict(X), expected)


def test_power_law_is_extrapolated():
    rng = np.random.default_rng(0)
    x = rng.lognormal(0, 1.5, 500)
    model = TabularRegressor(**LOW_EFFORT).fit(x[:, None], 100 * x * rng.lognormal(0, 0.05, 500))
    quantiles = model.predict_quantiles([[3 * x.max()]])
    np.testing.assert_allclose(quantiles, 300 * x.max(), rtol=0.4)


def test_counts_are_not_extrapolated_below_zero():
    x = np.arange(300)
    y = np.random.default_rng(0).poisson(30 - x / 10)
    model = TabularRegressor(**LOW_EFFORT).fit(x[:, None], y)
    assert model.predict([[600]]) == 0
