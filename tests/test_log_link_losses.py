"""The gamma and Tweedie losses against scikit-learn's deviances and generalized linear models."""

import numpy as np
import pytest
from sklearn.linear_model import TweedieRegressor
from sklearn.metrics import mean_tweedie_deviance

from polymlp import MLPRegressor, Network, check_gradients, load
from polymlp.activations import Exp
from polymlp.losses import Gamma, Tweedie

CASES = [(Gamma(), 2), (Tweedie(), 1.5), (Tweedie(1.1), 1.1)]
RNG = np.random.default_rng(0)
X = RNG.normal(size=(300, 2))
POSITIVE_Y = 40 * RNG.gamma(3, np.exp(X[:, 0] / 2))


def get_targets(power):
    return POSITIVE_Y if power == 2 else POSITIVE_Y * (X[:, 1] > -0.5)


@pytest.mark.parametrize(("loss", "power"), CASES)
def test_loss_is_half_the_deviance_and_derivatives_agree(loss, power):
    y, z = get_targets(power)[None], 4 + X[:, :1].T
    a = np.exp(z)
    losses, δ = loss.value_and_delta(np, Exp(), z, y)
    assert losses.mean() == pytest.approx(mean_tweedie_deviance(y[0], a[0], power=power) / 2)
    np.testing.assert_allclose(loss(np, a, y), losses, atol=1e-9)
    np.testing.assert_allclose(loss.derivative(np, a, y) * a, δ, atol=1e-9)
    network = Network.from_sizes([2, 3, 1], "tanh", "exp", seed=0)
    assert check_gradients(network, X, y[0] / 100, loss) < 1e-6


@pytest.mark.parametrize(("loss", "power"), CASES[::2])
def test_linear_regressor_matches_generalized_linear_model(loss, power, tmp_path):
    y = get_targets(power)
    expected = TweedieRegressor(power=power, alpha=0, tol=1e-9).fit(X, y).predict(X)
    MLPRegressor(loss, (), solver="lbfgs", alpha=0, tol=1e-9).fit(X, y).save(tmp_path / "model")
    model = load(tmp_path / "model")
    assert model.loss == loss
    np.testing.assert_allclose(model.predict(X), expected, rtol=1e-3)


@pytest.mark.parametrize(
    ("loss", "target", "message"),
    [
        ("gamma", 0, "above 0 for the gamma loss"),
        ("tweedie", -1, "at least 0 for the tweedie loss"),
    ],
)
def test_target_outside_the_domain_raises(loss, target, message):
    with pytest.raises(ValueError, match=message):
        Network.from_sizes([2, 1], output="exp").fit(X[:2], [1, target], loss)
    with pytest.raises(ValueError, match=message):
        MLPRegressor(loss).fit(X[:2], [1, target])
    with pytest.raises(ValueError, match=f"{loss} requires an exp output"):
        Network.from_sizes([2, 1]).fit(X[:2], [1, 1], loss)


@pytest.mark.parametrize("power", [1, 2, 0.5])
def test_tweedie_rejects_power_outside_the_open_interval(power):
    with pytest.raises(ValueError, match="strictly between 1 and 2"):
        Tweedie(power)
