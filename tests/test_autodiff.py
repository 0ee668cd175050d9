"""Automatic derivatives against PyTorch's, and against the hand-written built-in ones."""

import numpy as np
import pytest
from backend_fixtures import import_optional
from problems import EXPRESSIONS

from polymlp import Activation, Loss, Network, check_gradients
from polymlp.activations import ACTIVATIONS
from polymlp.autodiff import compute_vjp
from polymlp.autodiff.elementwise import PARTIALS
from polymlp.losses import LOSSES
from polymlp.testing.conformance import assert_close, make_classification_data

RNG = np.random.default_rng(0)
X = RNG.uniform(0.1, 0.9, (19, 6))
W = RNG.normal(size=(19, 19))

FUNCTIONS = {
    "broadcast operand": lambda xp, x: x[0, :] * x / x[:, 1:2] - xp.sum(x),
    "strided slices": lambda xp, x: x[1::2, ...][1:, None, 2] * x[..., -1][3],
    "concat and stack": lambda xp, x: xp.stack([xp.concat([x, 2 * x[:, :1]], axis=-1)] * 2, axis=1),
    "take": lambda xp, x: xp.take(x, xp.astype(x[0, :] * 8 - 4, xp.int64), axis=0)[::2, :],
    "take along axis": lambda xp, x: xp.take_along_axis(x, xp.astype(x * 6, xp.int64), axis=1),
    "vector products": lambda xp, x: (x[:, 0] @ x) * (x[0, :] @ x[1, :]) + xp.sum(x @ x[2, :]),
    "shapes": lambda xp, x: xp.permute_dims(xp.reshape(x, (2, 3, 19)), (2, 0, -2)) ** 3,
    "unit axes": lambda xp, x: xp.broadcast_to(
        xp.squeeze(xp.expand_dims(x, axis=0), 0), (2, 19, 6)
    ),
    "moments": lambda xp, x: xp.var(x, axis=0, correction=1) + xp.std(x) + xp.mean(x, axis=(0, 1)),
    "tied extremes": lambda xp, x: xp.max(xp.concat([x, x]), axis=0) + xp.maximum(x, x),
    "kinks": lambda xp, x: xp.abs(x - X[0, 0]) + xp.clip(x, min=X[0, 1], max=0.95),
    "powers": lambda xp, x: x**x + 2**x + x**0 + (1 - x) ** -2 + 1 / x,
    "cast": lambda xp, x: xp.astype(x, xp.float64) * xp.astype(xp.astype(3 * x, xp.int32), x.dtype),
}


def assert_matches_pytorch(function, x, *constants):
    torch = import_optional("torch")
    torch_xp = import_optional("array_api_compat.torch")
    tensor = torch.tensor(x, requires_grad=True)
    output = function(torch_xp, tensor, *map(torch.tensor, constants))
    g = np.random.default_rng(1).normal(size=output.shape)
    (expected,) = torch.autograd.grad(output, tensor, torch.tensor(g))
    np.testing.assert_allclose(compute_vjp(np, function, g, x, *constants), expected, atol=1e-12)


@pytest.mark.parametrize("name", PARTIALS)
def test_elementwise_rule_matches_pytorch(name):
    def function(xp, x):
        operands = [x + (name == "acosh"), x[3:4, :] * x[:, 2:3] + 0.2]
        return getattr(xp, name)(*operands[: len(PARTIALS[name])])

    assert_matches_pytorch(function, X)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_structural_rule_matches_pytorch(name):
    assert_matches_pytorch(FUNCTIONS[name], X)


@pytest.mark.parametrize(
    "name", ["residual", "symmetric", "over all axes", "rank 3", "batched matmul"]
)
def test_traceable_expression_matches_pytorch_for_each_argument(name):
    assert_matches_pytorch(EXPRESSIONS[name], X, W)
    assert_matches_pytorch(lambda xp, W, x: EXPRESSIONS[name](xp, x, W), W, X)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_builtin_activation_derivative_matches_automatic_one(name):
    f, z = ACTIVATIONS[name], 8 * X - 4
    expected = f.delta(np, W[:, :6], z, f(np, z))
    np.testing.assert_allclose(compute_vjp(np, f, W[:, :6], z), expected, atol=1e-12)


@pytest.mark.parametrize("name", LOSSES)
def test_builtin_loss_derivative_matches_automatic_one(name):
    loss, y = LOSSES[name], X[::-1] ** 2
    np.testing.assert_allclose(compute_vjp(np, loss, None, X, y), loss.derivative(np, X, y))


class Normalize(Activation):
    def __call__(self, xp, z):
        return (z - xp.mean(z, axis=0)) / xp.sqrt(xp.var(z, axis=0) + 1e-3) + xp.max(z, axis=0)


class GaussianLikelihood(Loss):
    def __call__(self, xp, a, y):
        mean, log_variance = a[0, :], a[1, :]
        return (y[0, :] - mean) ** 2 * xp.exp(-log_variance) + log_variance


def test_activation_that_mixes_units_compiles_without_derivative(backend):
    features, y = make_classification_data([4, 3], 20)
    network = Network.from_sizes([4, 6, 3], Normalize(), "softmax", backend=backend, seed=0)
    assert check_gradients(network, features, y) < 1e-6
    expected = network.to("numpy").gradients(features, y)[0][0]
    assert_close(network.gradients(features, y)[0][0], expected, "float32")


def test_loss_that_slices_outputs_needs_no_derivative(backend):
    network = Network.from_sizes([6, 5, 2], "tanh", backend=backend, seed=0)
    batch = X, W[:, :2], GaussianLikelihood()
    assert check_gradients(network, *batch) < 1e-6
    expected = network.to("numpy").gradients(*batch)[0][0]
    assert_close(network.gradients(*batch)[0][0], expected, "float32")


def test_numpy_constant_may_be_the_left_operand():
    def function(xp, x):
        return np.float64(2) * (W @ x) + X / x - (2 * x > X)

    np.testing.assert_allclose(compute_vjp(np, function, None, X), 2 * W.sum(0)[:, None] - 1 / X)


def test_output_that_ignores_input_has_zero_gradient():
    assert not compute_vjp(np, lambda xp, x: xp.floor(x) + 1, None, X).any()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda xp, x: xp.cumulative_sum(x, axis=0), "xp.cumulative_sum"),
        (lambda xp, x: xp.linalg.vector_norm(x), "xp.linalg"),
        (lambda xp, x: x.sum(), "array attribute sum"),
        (lambda xp, x: x[x > 0], "indexing with an array"),
        (lambda xp, x: np.asarray(x), "conversion to a NumPy array"),
        (lambda xp, x: np.tanh(x), "numpy.tanh"),
        (lambda xp, x: x % 2, "%"),
    ],
)
def test_operation_without_rule_raises_with_its_name(function, message):
    with pytest.raises(NotImplementedError, match=f"no rule for .*{message}"):
        compute_vjp(np, function, None, X)
