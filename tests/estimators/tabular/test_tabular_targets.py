"""Class weights, the regressor's losses, and targets with gaps."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.metrics import mean_tweedie_deviance, r2_score

import polymlp
from polymlp import TabularClassifier, TabularRegressor, losses
from polymlp.ensemble import ClassificationTask, RegressionTask
from polymlp.ensemble.tasks import LogDeviance, MeanAndQuantiles
from polymlp.estimators.tabular.regression_targets import find_outlier_rows
from polymlp.estimators.tabular.target_encoding import TargetEncodingData, fit_target_encodings

# Without compilation, which would take longer than these fits.
LOW_EFFORT = {"effort": 0.04, "random_state": 0, "backend": "numpy"}
UNTRAINED = LOW_EFFORT | {"effort": 0.001}
ROW_COUNT = 2000
X = np.random.default_rng(0).uniform(-2, 2, (ROW_COUNT, 2))


@pytest.fixture
def rng():
    return np.random.default_rng(1)


def save_and_load(model, directory):
    model.save(directory / "model")
    return polymlp.load(directory / "model", "numpy")


@pytest.mark.parametrize("uses_validation_set", [False, True])
def test_class_weight_multiplies_odds(rng, uses_validation_set, tmp_path):
    y = np.where(rng.random(200) < expit(2 * X[:200, 0] - 3), "yes", "no")
    weights = rng.uniform(1, 2, 200)
    validation = {"X_val": X[:100], "y_val": y[:100]} if uses_validation_set else {}

    def compute_odds(class_weight):
        model = TabularClassifier(**UNTRAINED, class_weight=class_weight)
        model = save_and_load(model.fit(X[:200], y, weights, **validation), tmp_path)
        no, yes = model.predict_proba(X[:9]).T
        assert np.array_equal(model.predict(X[:9]) == "yes", yes > no)
        return yes / no

    odds, prior_odds = compute_odds(None), weights[y == "yes"].sum() / weights[y == "no"].sum()
    np.testing.assert_allclose(compute_odds({"yes": 7}), 7 * odds)
    np.testing.assert_allclose(compute_odds("balanced"), odds / prior_odds)


def test_class_weight_list_applies_to_each_target():
    model = TabularClassifier(**UNTRAINED, class_weight=[{0: 0}, {1: 0}]).fit(
        X[:50], 1 * (X[:50] > 0)
    )
    assert (model.predict(X) == [1, 0]).all()


@pytest.mark.parametrize(
    ("class_weight", "message"),
    [
        ({0: 1, 1: 2, "1": 3}, r"labels that y lacks: \['1'\]"),
        ({1: -1}, r"class_weight\[1\].*-1"),
        ({0: 0, 1: 0}, "every class a weight of 0"),
        ("auto", "'balanced' or a dict, not 'auto'"),
        ([{}, {}], "or a dict"),
    ],
)
def test_invalid_class_weight_is_rejected(class_weight, message):
    with pytest.raises(ValueError, match=message):
        TabularClassifier(class_weight=class_weight).fit(X, 1 * (X[:, 0] > 0))


def test_absolute_error_predicts_median(rng):
    y = X[:, 0] + rng.exponential(size=ROW_COUNT) ** 2  # The noise has mean 2 and median 0.48.
    model = TabularRegressor(**LOW_EFFORT, loss="absolute_error").fit(X, y)
    assert np.abs(model.predict(X) - X[:, 0] - np.log(2) ** 2).mean() < 0.25


def test_poisson_loss_predicts_rate_per_exposure_and_extrapolates(rng):
    exposures, rates = rng.uniform(0.01, 1, ROW_COUNT), np.exp(X[:, 0])
    y = rng.poisson(rates * exposures) / exposures
    model = TabularRegressor(**LOW_EFFORT, loss="poisson").fit(X, y, exposures)
    assert np.abs(np.log(model.predict(X) / rates)).mean() < 0.2
    assert np.log(model.predict([[4, 0]])) == pytest.approx(4, abs=0.6)


@pytest.mark.parametrize("loss", ["gamma", losses.Tweedie(1.3)])
def test_log_link_predicts_mean_and_upper_quantile(rng, loss, tmp_path):
    frequencies = 1 if loss == "gamma" else 0.1  # Most claims are then 0.
    means = 1e4 * np.exp(-(X[:, 0] ** 2) / 2)
    y = (
        means
        * rng.exponential(size=ROW_COUNT)
        * (rng.random(ROW_COUNT) < frequencies)
        / frequencies
    )
    model = save_and_load(TabularRegressor(**LOW_EFFORT, loss=loss).fit(X, y), tmp_path)
    assert model.loss == loss
    constant = np.full(ROW_COUNT, means.mean())
    deviance, baseline = (
        mean_tweedie_deviance(means, p, power=1.5) for p in (model.predict(X), constant)
    )
    assert deviance < 0.5 * baseline
    ratios = model.predict_quantiles(X, 0.98) / (means / frequencies * np.log(frequencies / 0.02))
    assert np.median(ratios) == pytest.approx(1, abs=0.3)


@pytest.mark.parametrize(
    ("loss", "power"), [(losses.Poisson(), 1), (losses.Gamma(), 2), (losses.Tweedie(), 1.5)]
)
def test_log_deviance_matches_scikit_learn_and_finite_differences(rng, loss, power):
    (a, y), deviance = rng.normal(size=(2, 1, 20)), LogDeviance(loss, unit=0.5)
    expected = mean_tweedie_deviance(np.exp(y[0] / 2), np.exp(a[0] / 2), power=power)
    assert deviance(np, a, y).mean() == pytest.approx(2 * expected)
    estimate = (deviance(np, a + 1e-6, y) - deviance(np, a - 1e-6, y)) / 2e-6
    np.testing.assert_allclose(deviance.derivative(np, a, y)[0], estimate, atol=1e-7)


@pytest.mark.parametrize(
    ("loss", "y", "message"),
    [
        ("poisson", [1, 2, -3], "at least 0 for the poisson loss, not -3"),
        ("gamma", [1, 2, 0], "above 0 for the gamma loss, not 0"),
        ("tweedie", [0, 0, 0], "0 in every row"),
        ("huber", [1, 2, 3], "unknown loss 'huber'"),
        ("squared_error", [1, 2, np.nan], "NaN"),
        (
            "squared_error",
            [[1, None], [2, None], [3, None]],
            "column 1 of y is missing in every row",
        ),
    ],
)
def test_target_outside_domain_is_rejected(loss, y, message):
    with pytest.raises(ValueError, match=message):
        TabularRegressor(loss=loss).fit(X[:3], y)


def test_log_link_keeps_isolated_claim_but_not_sentinel(rng):
    y = np.r_[4e5, 9999999, rng.uniform(100, 200, 50), np.zeros(500)][:, None]
    assert np.flatnonzero(find_outlier_rows(y, losses.SquaredError())).tolist() == [0, 1]
    assert np.flatnonzero(find_outlier_rows(y, losses.Tweedie())).tolist() == [1]


@pytest.mark.parametrize("is_classification", [False, True])
def test_gap_adds_nothing_to_loss_or_error(rng, is_classification):
    if is_classification:
        y = np.array([[0, 1], [1, 0], [1, -1]])
        task = ClassificationTask(y, [2, 2], np.ones(3))
    else:
        y = np.array([[0, 1], [1, 0], [1, np.nan]])
        task = RegressionTask(y, np.ones(3), MeanAndQuantiles(losses.HalfSquaredError()))
    targets = task.expand_targets(y)
    z = rng.normal(size=targets.shape)
    shifted = z.copy()
    shifted[2, z.shape[1] // 2 :] += rng.normal(size=z.shape[1] // 2)
    (expected, δ), (actual, _) = (
        task.loss.value_and_delta(np, task.output_activation, each.T, targets.T)
        for each in (z, shifted)
    )
    np.testing.assert_allclose(actual, expected, equal_nan=False)
    assert np.array_equal(δ.T == 0, z != shifted)
    errors = task.compute_errors(z, y)
    np.testing.assert_allclose(task.compute_errors(shifted, y), errors, equal_nan=False)


def test_gap_does_not_dilute_target_encoding(rng):
    codes, targets, is_observed = rng.integers(0, 3, 40), X[:40, :1], X[:40, 1:] > 0

    def compute_means(rows, mask):
        folds = np.arange(40)[rows]
        data = TargetEncodingData(
            (targets * is_observed)[rows], np.ones(len(folds)), folds, folds, folds < 0, mask
        )
        return fit_target_encodings(3, codes[rows], data, False).table[:, 0]

    expected = compute_means(is_observed[:, 0], None)
    np.testing.assert_allclose(compute_means(slice(None), is_observed), expected)


def test_regressor_learns_targets_with_gaps(rng):
    means = np.c_[100 + X[:, 0], 3 * X[:, 1]]
    complete = means + rng.normal(0, 0.3, means.shape)
    y = np.where(rng.random(means.shape) < [0.7, 0.2], np.nan, complete)
    model = TabularRegressor(**LOW_EFFORT).fit(X, y)
    predictions = model.predict(X)
    assert np.abs(predictions - means).mean() < 0.15
    np.testing.assert_allclose(model.predict([[6, -6]]), [[106, -18]], atol=1.2)
    coverage = (complete[..., None] < model.predict_quantiles(X, [0.1, 0.9])).mean(axis=0)
    np.testing.assert_allclose(coverage, [[0.1, 0.9]] * 2, atol=0.07)
    scores = [r2_score(a[a == a], b[a == a]) for a, b in zip(y.T, predictions.T)]
    assert model.score(X, y) == pytest.approx(np.mean(scores))


def test_classifier_learns_targets_with_gaps(rng):
    p = expit(2 * X[:, 0])
    y = pd.DataFrame(
        {"sale": 1 * (rng.random(ROW_COUNT) < p), "side": np.where(X[:, 1] > 0, "right", "left")}
    )
    y = y.mask(rng.random(y.shape) < [0.6, 0.3])
    model = TabularClassifier(**LOW_EFFORT).fit(X[:1500], y[:1500], X_val=X[1500:], y_val=y[1500:])
    assert [classes.tolist() for classes in model.classes_] == [[0, 1], ["left", "right"]]
    assert np.abs(model.predict_proba(X)[0][:, 1] - p).mean() < 0.08
    is_correct = ((y == model.predict(X)) | y.isna()).all(axis=1)
    assert model.score(X, y) == pytest.approx(is_correct[y.notna().any(axis=1)].mean())
