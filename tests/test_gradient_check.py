import numpy as np
import pytest

from polymlp import Network, check_gradients
from polymlp.activations import ACTIVATIONS, Tanh
from polymlp.testing.conformance import PseudoHuber, Snake, make_classification_data


@pytest.mark.parametrize("activation", [*ACTIVATIONS, Snake()])
@pytest.mark.parametrize(
    ("output", "loss"),
    [("softmax", "cross_entropy"), ("sigmoid", None), ("softmax", PseudoHuber()), (None, None)],
)
def test_gradients_match_finite_differences(activation, output, loss):
    network = Network.from_sizes([4, 6, 5, 3], activation, output, seed=0)
    X, y = make_classification_data([4, 3], 7)
    assert check_gradients(network, X, np.eye(3)[y], loss, sample_weight=y + 1) < 1e-6


def test_check_gradients_detects_incorrect_derivative():
    factor = 1.01

    class IncorrectTanh(Tanh):
        def derivative(self, xp, z, a):
            return factor * super().derivative(xp, z, a)

    network = Network.from_sizes([4, 6, 3], IncorrectTanh(), "softmax", seed=0)
    X, y = make_classification_data([4, 3])
    assert check_gradients(network, X, y) > 5e-3
    factor = np.nan
    with pytest.raises(OverflowError, match="check the custom derivatives"):
        check_gradients(network, X, y)


def test_check_gradients_tolerates_vanishing_gradients():
    network = Network.from_sizes([4, *[8] * 12, 3], "sigmoid", "softmax", seed=0)
    X, y = make_classification_data([4, 3], 20)
    assert check_gradients(network, X, y) < 1e-6
