"""The tabular estimators' time limit, callbacks, loss curve and feature importances."""

import itertools
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from sklearn.exceptions import NotFittedError
from sklearn.metrics import log_loss

import polymlp
from polymlp import TabularClassifier, TabularRegressor
from polymlp.estimators.grouping.splitting import assign_stratified_folds

SETTINGS = {"effort": 0.05, "random_state": 0, "backend": "numpy"}
RNG = np.random.default_rng(0)
X = pd.DataFrame(RNG.normal(size=(2000, 3)), columns=["strong", "weak", "noise"])
X = X.assign(constant=1, color=RNG.choice(["red", "blue"], len(X)))
SIGNAL = 2 * X["strong"] + X["weak"] + 2 * (X["color"] == "red")


def test_importances_are_shares_of_variance_and_are_saved(tmp_path):
    model = TabularRegressor(**SETTINGS).fit(X, SIGNAL)
    np.testing.assert_allclose(model.feature_importances_, np.r_[4, 1, 0, 0, 1] / 6, atol=0.08)
    model.save(tmp_path / "model")
    loaded = polymlp.load(tmp_path / "model")
    assert loaded.feature_importances_.tolist() == model.feature_importances_.tolist()
    assert loaded.validation_loss_curve_ == model.validation_loss_curve_


@pytest.mark.parametrize("loss", ["squared_error", "gamma"])
def test_importances_include_the_effect_of_trends(loss):
    model = TabularRegressor(**SETTINGS, loss=loss).fit(X, np.exp(SIGNAL))
    assert all(trend.inner_effects.any() for trend in model.head_.trends if trend.name == "strong")
    strong, weak, noise, _, color = model.feature_importances_
    assert strong > 0.5
    assert min(weak, color) > 0.02 > noise


def test_loss_curve_is_nan_without_held_out_rows():
    model = TabularClassifier(**SETTINGS).fit(X, SIGNAL > 1, groups=SIGNAL > 1)
    assert np.isnan(model.validation_loss_curve_).all()


def test_quantiles_are_centered_with_few_groups():
    groups = np.arange(len(X)) % 8
    y = X["weak"] + np.linspace(-2, 2, 8)[groups] + 0.3 * X["strong"]
    model = TabularRegressor(**SETTINGS | {"effort": 1}, callbacks=lambda model: True)
    quantiles = model.fit(X[["weak"]], y, groups=groups).predict_quantiles(X, [0.1, 0.5, 0.9])
    np.testing.assert_allclose(
        np.mean(y.to_numpy()[:, None] < quantiles, 0), [0.1, 0.5, 0.9], atol=0.1
    )


@pytest.mark.parametrize("row_count", range(200, 208))
def test_first_half_of_the_folds_has_half_of_a_rare_class(row_count):
    strata = (np.arange(row_count) < 4).astype(int)
    folds = assign_stratified_folds(strata, None, 8, np.random.default_rng(0))
    assert (folds[:4] < 4).sum() == 2


def test_loss_curve_is_the_log_loss_of_the_validation_rows():
    y = SIGNAL + RNG.logistic(size=len(X)) > 1
    model = TabularClassifier(**SETTINGS).fit(X[:1000], y[:1000], X_val=X[1000:], y_val=y[1000:])
    expected = log_loss(y[1000:], model.predict_proba(X[1000:]))
    assert min(model.validation_loss_curve_) == pytest.approx(expected, rel=0.05)
    assert model.feature_importances_.argmax() == 0


def test_callback_stops_training_and_cannot_use_the_previous_model(capsys):
    def stop_after_two_rounds(model):
        with pytest.raises(NotFittedError):
            model.predict(X)
        return len(model.validation_loss_curve_) == 2

    model = TabularRegressor(**SETTINGS).fit(X, -SIGNAL)
    assert not capsys.readouterr().err
    model.set_params(callbacks=stop_after_two_rounds, verbose=True).fit(X, SIGNAL)
    assert len(model.validation_loss_curve_) == 2
    assert model.score(X, SIGNAL) > 0.8
    assert "loss" in capsys.readouterr().err


def test_time_limit_returns_the_best_model_so_far(monkeypatch):
    clock = SimpleNamespace(monotonic=itertools.count().__next__)  # One second per reading.
    for module in "ensemble.intervals", "estimators.tabular.base":
        monkeypatch.setattr(f"polymlp.{module}.time", clock)
    model = TabularRegressor(**SETTINGS | {"effort": 0.3}, time_limit=6).fit(X, SIGNAL)
    assert clock.monotonic() <= 7
    assert model.score(X, SIGNAL) > 0.8


def test_expired_time_limit_still_gives_a_model():
    model = TabularRegressor(time_limit=1e-9, random_state=0).fit(X, SIGNAL)
    assert len(model.validation_loss_curve_) == 1
    assert model.score(X, SIGNAL) > 0  # Two steps improve on the best constant.


@pytest.mark.parametrize("time_limit", [0, -1, "60", np.nan, True])
def test_invalid_time_limit_is_rejected(time_limit):
    with pytest.raises(ValueError, match="time_limit must be"):
        TabularRegressor(time_limit=time_limit).fit(X, SIGNAL)
