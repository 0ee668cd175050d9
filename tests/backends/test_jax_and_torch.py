"""Behavior that is specific to the JAX and PyTorch backends."""

import numpy as np
import pytest
from backend_fixtures import import_optional

from polymlp import Activation, BackendUnavailableError, Network
from polymlp.testing.conformance import (
    assert_close,
    assert_trains_like_numpy,
    make_classification_data,
)


def test_jax_rejects_float64_without_x64_mode():
    with (
        import_optional("jax").enable_x64(False),
        pytest.raises(ValueError, match="jax_enable_x64"),
    ):
        Network.from_sizes([1, 1], backend="jax", dtype="float64")


def test_jax_accepts_64_bit_inputs_without_x64_mode():
    with import_optional("jax").enable_x64(False):
        net = Network.from_sizes([2, 4, 3], "tanh", "softmax", backend="jax", seed=0)
        assert_trains_like_numpy(net, *make_classification_data([2, 3]), dropout=0.2)
        linear_net = Network.from_sizes([1, 1], backend="jax")
        large_integers = np.array([2**40, 3])
        expected = linear_net.to("numpy").predict(large_integers)
        assert_close(linear_net.predict(large_integers), expected, "float32")


def test_jax_runs_untraceable_activation_eagerly_with_warning():
    class BranchingActivation(Activation):
        def __call__(self, xp, z):
            return z if xp.max(z) < 100 else 0 * z

    import_optional("jax")
    net = Network.from_sizes([1, 1], output=BranchingActivation(), backend="jax")
    with pytest.warns(UserWarning, match="uncompiled"):
        assert net.predict([1]) == net.to("numpy").predict([1])


def test_torch_accepts_requires_grad_and_bfloat16_tensors():
    torch = import_optional("torch")
    net = Network.from_sizes([2, 1], backend="torch")
    for X in (torch.ones(3, 2, requires_grad=True), torch.ones(3, 2, dtype=torch.bfloat16)):
        assert np.array_equal(net.predict(X).numpy(), net.predict(np.ones((3, 2))))


@pytest.mark.parametrize("backend_name", ["jax", "torch"])
def test_unknown_device_error_includes_device_name(backend_name):
    import_optional(backend_name)
    with pytest.raises(BackendUnavailableError, match="nonexistent"):
        Network.from_sizes([1, 1], backend=backend_name, device="nonexistent")


def test_unsupported_precision_is_rejected():
    with pytest.raises(ValueError, match="precision 'tf32'"):
        Network.from_sizes([1, 1], backend="numpy", precision="tf32")
