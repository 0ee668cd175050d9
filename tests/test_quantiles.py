"""Several quantiles in one model."""

import numpy as np
import pytest
from sklearn.metrics import d2_pinball_score

from polymlp import LBFGS, MLPRegressor, Network, check_gradients, load
from polymlp.activations import Sort
from polymlp.losses import Quantile

LEVELS = [0.1, 0.5, 0.9]
RNG = np.random.default_rng(0)
X = RNG.uniform(0, 1, (500, 1))
y = (0.1 + X[:, 0]) * RNG.normal(size=500)


def test_sort_matches_numpy_and_finite_differences():
    z = RNG.integers(0, 3, (4, 50)).astype(float)  # With ties.
    assert np.array_equal(Sort()(np, z), np.sort(z, axis=0))
    network = Network.from_sizes([1, 4, 3], "tanh", "sort", backend="numpy", seed=0)
    assert check_gradients(network, X[:20], z[:3, :20].T) < 1e-6
    assert check_gradients(network, X[:20], y[:20], Quantile(LEVELS)) < 1e-6


def test_each_output_learns_its_quantile():
    network = Network.from_sizes([1, 3], backend="numpy", seed=0)
    history = network.fit(X, y, Quantile(LEVELS), LBFGS(), metrics="coverage")
    np.testing.assert_allclose((y[:, None] < network.predict(X)).mean(axis=0), LEVELS, atol=0.01)
    assert history.metrics["coverage"][-1] == pytest.approx(0.8, abs=0.01)


def test_saved_regressor_predicts_ordered_quantiles_in_raw_units(tmp_path):
    target = 100 + 30 * y
    model = MLPRegressor(Quantile(LEVELS), (), solver="lbfgs", random_state=0, backend="numpy")
    model.fit(X, target).save(tmp_path / "model")
    model = load(tmp_path / "model", "numpy")
    predictions = model.predict(X)
    np.testing.assert_allclose((target[:, None] < predictions).mean(axis=0), LEVELS, atol=0.01)
    assert (np.diff(model.logits([[-5]])) < 0).all()  # The lines cross near -0.1.
    assert (np.diff(model.predict([[-5]])) > 0).all()
    scores = [d2_pinball_score(target, p, alpha=q) for p, q in zip(predictions.T, LEVELS)]
    assert model.score(X, target) == pytest.approx(np.mean(scores))


def test_invalid_levels_outputs_and_targets_raise():
    for levels in ([], [0, 0.5], [0.5, 1], [0.9, 0.1], [0.5, 0.5]):
        with pytest.raises(ValueError, match="quantile"):
            Quantile(levels)
    with pytest.raises(ValueError, match="one output each, but the network has 1"):
        Network.from_sizes([1, 1]).fit(X, y, Quantile(LEVELS))
    with pytest.raises(ValueError, match="this is a multi-quantile output"):
        Network.from_sizes([1, 3]).fit(X, y, Quantile(LEVELS), metrics="mean_squared_error")
    with pytest.raises(ValueError, match="one column, not 2"):
        MLPRegressor("quantile", quantile=LEVELS).fit(X, np.c_[y, y])
