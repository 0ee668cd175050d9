"""Activations, losses and optimizers match PyTorch, which is an independent reference."""

import numpy as np
import pytest
from backend_fixtures import import_optional

from polymlp import SGD, Adam, Network, from_torch, to_torch
from polymlp.activations import ACTIVATIONS
from polymlp.testing.conformance import flatten_parameters, make_classification_data

torch = import_optional("torch")
F = torch.nn.functional

TORCH_ACTIVATIONS = {name: getattr(F, name, None) for name in ACTIVATIONS} | {
    "identity": lambda z: z,
    "sine": torch.sin,
    "softmax": lambda z: F.softmax(z, dim=-1),
    "gelu": lambda z: F.gelu(z, approximate="tanh"),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activation_and_derivative_match_pytorch(name):
    values = [-1e5, -50, -3, -0.5, -1e-9, 0, 1e-9, 0.7, 4, 50, 1e5]
    z = np.array(values)[:, None]
    g = np.linspace(1, 2, len(z))[:, None]
    f = ACTIVATIONS[name]
    a = f(np, z)
    δ = f.delta(np, g, z, a)

    torch_z = torch.tensor(z[:, 0], requires_grad=True)
    torch_a = TORCH_ACTIVATIONS[name](torch_z)
    torch_a.backward(torch.tensor(g[:, 0]))
    np.testing.assert_allclose(a[:, 0], torch_a.detach(), rtol=1e-12, atol=1e-15)
    np.testing.assert_allclose(δ[:, 0], torch_z.grad, rtol=1e-12, atol=1e-14)


# The PyTorch optimizer receives two parameter groups: the weights and the biases.
TRAINING_CASES = [
    ("relu", "softmax", Adam(0.01), lambda groups: torch.optim.Adam(groups, 0.01)),
    (
        "gelu",
        "sigmoid",
        Adam(0.01, weight_decay=0.1),
        lambda groups: torch.optim.AdamW([groups[0] | {"weight_decay": 0.1}, groups[1]], 0.01),
    ),
    ("mish", "identity", SGD(0.02, 0.9), lambda groups: torch.optim.SGD(groups, 0.02, 0.9)),
    (
        "selu",
        "softmax",
        SGD(0.1, 0.5, nesterov=True),
        lambda groups: torch.optim.SGD(groups, 0.1, 0.5, nesterov=True),
    ),
]
TORCH_LOSSES = {
    "softmax": F.cross_entropy,
    "sigmoid": F.binary_cross_entropy_with_logits,
    "identity": F.mse_loss,
}


@pytest.mark.parametrize(("hidden", "output", "optimizer", "make_torch_optimizer"), TRAINING_CASES)
def test_training_matches_pytorch(backend, hidden, output, optimizer, make_torch_optimizer):
    sizes = (6, 20, 9, 4)
    epoch_count = 5
    batch_size = 16
    network = Network.from_sizes(sizes, hidden, output, backend=backend, dtype="float64", seed=0)
    X, labels = make_classification_data(sizes, 70)
    y = labels if output == "softmax" else np.eye(4)[labels]

    initial_layers = network.to("numpy").layers
    weights = [torch.tensor(layer.W, requires_grad=True) for layer in initial_layers]
    biases = [torch.tensor(layer.b, requires_grad=True) for layer in initial_layers]
    parameter_groups = [{"params": weights}, {"params": biases, "weight_decay": 0}]
    torch_optimizer = make_torch_optimizer(parameter_groups)
    batches = list(zip(torch.tensor(X).split(batch_size), torch.tensor(y).split(batch_size)))
    expected_losses = np.zeros(epoch_count)
    for epoch in range(epoch_count):
        for a, targets in batches:
            for W, b in zip(weights[:-1], biases):
                a = TORCH_ACTIVATIONS[hidden](a @ W.T + b.T)
            logits = a @ weights[-1].T + biases[-1].T
            loss_sum = TORCH_LOSSES[output](logits, targets, reduction="sum")
            torch_optimizer.zero_grad()
            (loss_sum / len(targets)).backward()
            torch_optimizer.step()
            expected_losses[epoch] += loss_sum.item() / len(X)
    tensors = [tensor.detach().ravel() for pair in zip(weights, biases) for tensor in pair]

    history = network.fit(
        X, y, optimizer=optimizer, epochs=epoch_count, batch_size=batch_size, shuffle=False
    )
    np.testing.assert_allclose(flatten_parameters(network), torch.cat(tensors), rtol=0, atol=1e-9)
    np.testing.assert_allclose(history.loss, expected_losses, rtol=0, atol=1e-9)


@pytest.mark.parametrize("max_grad_norm", [0.1, 1e3])
def test_gradient_clipping_matches_pytorch(max_grad_norm):
    network = Network.from_sizes((6, 20, 4), "softplus", dtype="float64", seed=0)
    sequential = to_torch(network)
    optimizer = torch.optim.SGD(sequential.parameters(), 0.05, momentum=0.9)
    X, y = make_classification_data((6, 4), 70)
    y = np.eye(4)[y]
    for rows, targets in zip(torch.tensor(X).split(16), torch.tensor(y).split(16)):
        penalty = 0.3 * sum(linear.weight.square().sum() for linear in sequential[::2]) / 2
        optimizer.zero_grad()
        ((F.mse_loss(sequential(rows), targets, reduction="sum") + penalty) / len(rows)).backward()
        torch.nn.utils.clip_grad_norm_(sequential.parameters(), max_grad_norm)
        optimizer.step()

    options = {"shuffle": False, "l2": 0.3, "max_grad_norm": max_grad_norm}
    network.fit(X, y, None, SGD(0.05, momentum=0.9), 1, 16, **options)
    expected = flatten_parameters(from_torch(sequential))
    np.testing.assert_allclose(flatten_parameters(network), expected, rtol=0, atol=1e-12)


@pytest.mark.parametrize("sizes", [(1, 1), (6, 20, 9, 2), (3, 8, 9)])
def test_jacobian_matches_pytorch(sizes):
    hidden = ["softplus", "gelu"][: len(sizes) - 2]
    output = "softmax" if sizes[-1] > 1 else "tanh"
    network = Network.from_sizes(sizes, hidden, output, dtype="float64", seed=0)
    X, _ = make_classification_data(sizes, 21)
    expected = torch.func.vmap(torch.func.jacrev(to_torch(network)))(torch.tensor(X))
    np.testing.assert_allclose(network.compute_jacobian(X), expected.detach(), rtol=0, atol=1e-13)
