"""The heads' formulas against direct ones. The ONNX tests check that they can be traced."""

import numpy as np
from scipy.special import expit

from polymlp.estimators.tabular.heads import ClassificationHead
from polymlp.estimators.tabular.heads.extrapolation import TrendEffects, TrendVariances
from polymlp.estimators.tabular.trend import Trend


def test_trend_interpolates_inside_range_and_extrapolates_except_to_sentinels():
    x = np.array([-np.inf, -99, -2, 0, 3, 4, 12, 99, np.nan])
    rng, values = np.random.default_rng(0), {"x": x}
    knots = np.array([0.0, 1, 4])
    trend = Trend("x", False, knots, rng.normal(size=(3, 2)), *rng.random((3, 2, 2)))
    distances = np.array([-10, -10, -0.5, 0, 0, 0, 2, 10, 0])[:, None]
    is_sentinel, sides = np.abs(distances) == 10, 1 * (x > 0)
    inner = np.nan_to_num([np.interp(x, trend.knots, each) for each in trend.inner_effects.T]).T
    expected = inner + ~is_sentinel * trend.slopes[sides] * distances
    np.testing.assert_allclose(TrendEffects([trend]).compute(np, values), expected, atol=1e-15)

    slope_variances = trend.slope_deviations[sides] ** 2 + is_sentinel * trend.slopes[sides] ** 2
    expected = distances**2 * (slope_variances + (trend.curvatures[sides] * distances / 2) ** 2)
    np.testing.assert_allclose(TrendVariances([trend], np.ones(2)).compute(np, values), expected)


def test_calibration_scales_evidence_and_prior():
    rng, prior = np.random.default_rng(0), np.array([0.2, 0.3, 0.5])
    outputs, is_known = rng.normal(size=(4, 5)), np.arange(4) % 2 == 0
    log_priors, log_weights = [np.log([0.9, 0.1]), np.log(prior)], [np.zeros(2), np.zeros(3)]
    head = ClassificationHead(log_priors, log_weights, rng.normal(size=(2, 2, 2)))
    _, actual = head.compute_probabilities(np, outputs, is_known)
    exponents = np.exp(head.calibrations[1 * is_known, 1])
    expected = (expit(outputs[:, 2:]) / prior) ** exponents[:, :1] * prior ** exponents[:, 1:]
    np.testing.assert_allclose(actual, expected / expected.sum(axis=1, keepdims=True))
