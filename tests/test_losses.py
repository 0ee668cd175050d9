import numpy as np
import pytest

from polymlp import Network
from polymlp.activations import Exp, Sigmoid, Softmax
from polymlp.losses import CrossEntropy, Loss, Poisson, SquaredError


@pytest.mark.parametrize(
    ("loss", "activation", "output_count"),
    [
        (CrossEntropy(), Softmax(), 3),
        (CrossEntropy(), Sigmoid(), 3),
        (CrossEntropy(), Sigmoid(), 1),
        (Poisson(), Exp(), 3),
    ],
)
def test_loss_on_outputs_equals_loss_on_logits(loss, activation, output_count):
    z = np.random.default_rng(0).normal(size=(output_count, 6))
    y = np.eye(output_count, 6)
    y[0, 3:] = 1
    from_outputs = Loss.value_and_delta(loss, np, activation, z, y)
    from_logits = loss.value_and_delta(np, activation, z, y)
    for actual, expected in zip(from_outputs, from_logits):
        np.testing.assert_allclose(actual, expected, atol=1e-12)


def test_cross_entropy_subclass_trains_with_overridden_formula():
    class Brier(CrossEntropy):
        __call__ = SquaredError.__call__
        derivative = SquaredError.derivative

    X = [[0, 0], [0, 1], [1, 0], [1, 1]]
    y = [0, 1, 1, 0]
    network = Network.from_sizes([2, 2], output="softmax", seed=0)
    expected = network.to("numpy").fit(X, y, "squared_error")
    assert network.fit(X, y, Brier()).loss == pytest.approx(expected.loss)
