"""Custom activations. `network/test_against_pytorch.py` checks the built-in formulas."""

import numpy as np
import pytest

from polymlp import Activation, Network, check_gradients
from polymlp.activations import Identity, Softmax

X = np.array([[0, 0], [0, 1], [1, 0], [1, 1]])


def test_custom_activation_result_is_cast_to_network_dtype(backend):
    class Heaviside(Activation):
        def __call__(self, xp, z):
            return z > 0

    network = Network.from_sizes([2, 3, 1], Heaviside(), backend=backend)
    assert network.predict(X).dtype == "float32"


def test_custom_activation_with_wrong_result_shape_is_rejected(backend):
    class Total(Activation):
        def __call__(self, xp, z):
            return xp.sum(z, axis=0)

    network = Network.from_sizes([2, 3, 1], Total(), backend=backend)
    with pytest.raises(ValueError, match="total must return an array with shape"):
        network.predict(X)


def test_identity_subclass_uses_overridden_derivative():
    class Double(Identity):
        def __call__(self, xp, z):
            return 2 * z

        def derivative(self, xp, z, a):
            return 2.0

    network = Network.from_sizes([2, 3, 2], Double(), backend="numpy", seed=0)
    assert check_gradients(network, X, X) < 1e-6


def test_softmax_subclass_is_rejected_by_cross_entropy():
    class TemperedSoftmax(Softmax):
        def __call__(self, xp, z):
            return super().__call__(xp, z / 5)

    network = Network.from_sizes([2, 2], output=TemperedSoftmax())
    with pytest.raises(ValueError, match="last layer's activation is temperedsoftmax"):
        network.fit(X, [0, 1, 1, 0], "cross_entropy")
