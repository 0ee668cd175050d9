"""The limits of `max_grad_norm`. test_against_pytorch.py checks its results."""

import numpy as np
import pytest

from polymlp import SGD, DivergenceError, Network
from polymlp.testing.conformance import flatten_parameters


def test_step_length_is_max_grad_norm(backend):
    network = Network.from_sizes([2, 3, 1], backend=backend, dtype="float64", seed=0)
    initial = flatten_parameters(network)
    network.fit([[1e3, 2e3]], [5e4], optimizer=SGD(1), epochs=1, max_grad_norm=0.25)
    assert np.linalg.norm(flatten_parameters(network) - initial) == pytest.approx(0.25)


def test_overflowing_norm_raises_instead_of_zeroing_the_step():
    with pytest.raises(DivergenceError):
        Network.from_sizes([1, 1], seed=0).fit([[1e15]], [1e15], max_grad_norm=1)


@pytest.mark.parametrize("value", [0, -1, np.nan, "1"])
def test_invalid_max_grad_norm_raises(value):
    with pytest.raises(ValueError, match="max_grad_norm"):
        Network.from_sizes([1, 1]).fit([[1]], [1], max_grad_norm=value)
