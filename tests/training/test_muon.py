"""Muon, against PyTorch's."""

import numpy as np
import pytest
from backend_fixtures import import_optional

from polymlp import Adam, Embedding, Layer, LayerNorm, Muon, Network, Residual, load, to_torch
from polymlp.schedules import Exponential
from polymlp.testing.conformance import flatten_parameters, make_classification_data

SIZES = (5, 9, 6, 8, 3)  # One hidden matrix is wide, and the other is tall.
X, LABELS = make_classification_data(SIZES)
Y = np.eye(3)[LABELS]


def orthogonalize_in_float64(G, coefficients, step_count, eps):
    """PyTorch's iteration, on the singular values."""
    U, S, Vh = import_optional("torch").linalg.svd(G, full_matrices=False)
    a, b, c = coefficients
    S = S / S.norm().clamp(min=eps)
    for _ in range(step_count):
        S = a * S + b * S**3 + c * S**5
    return U * S @ Vh


@pytest.mark.parametrize(("nesterov", "is_exact"), [(True, True), (False, True), (True, False)])
def test_training_matches_pytorch(nesterov, is_exact, monkeypatch):
    torch = import_optional("torch")
    if is_exact:  # Otherwise PyTorch iterates in bfloat16.
        target = "torch.optim._muon._zeropower_via_newtonschulz"
        monkeypatch.setattr(target, orthogonalize_in_float64)
    network = Network.from_sizes(SIZES, "tanh", backend="numpy", dtype="float64", seed=0)
    initial_parameters, module = flatten_parameters(network), to_torch(network)
    W, b = [list(module.parameters())[offset::2] for offset in (0, 1)]
    groups = [{"params": [W[0], W[-1]], "weight_decay": 0.1}, {"params": b, "weight_decay": 0}]
    optimizers = [
        torch.optim.Muon(W[1:-1], 0.01, 0.1, 0.9, nesterov, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(groups, 0.01),
    ]
    for epoch in range(5):
        module.zero_grad()
        ((module(torch.tensor(X)) - torch.tensor(Y)) ** 2).sum(dim=1).mean().backward()
        torch.nn.utils.clip_grad_norm_(module.parameters(), 0.5)
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group["lr"] = 0.01 * 0.8**epoch
            optimizer.step()

    muon = Muon(0.01, 0.9, nesterov, weight_decay=0.1)
    network.fit(X, Y, optimizer=muon, epochs=5, max_grad_norm=0.5, schedule=Exponential(0.8))
    expected = torch.nn.utils.parameters_to_vector(module.parameters()).detach().numpy()
    max_error = 1e-9 if is_exact else 0.05 * np.abs(expected - initial_parameters).max()
    np.testing.assert_allclose(flatten_parameters(network), expected, rtol=0, atol=max_error)


def test_saved_network_resumes_exactly(tmp_path):
    network, reference = (Network.from_sizes(SIZES, backend="llvm", seed=0) for _ in range(2))
    settings = {"optimizer": Muon(), "batch_size": 16}
    reference.fit(X, Y, epochs=6, **settings)
    network.fit(X, Y, epochs=4, checkpoint=tmp_path / "model", **settings)
    resumed = load(tmp_path / "model", "llvm")
    resumed.fit(X, Y, epochs=2, **settings)
    assert np.array_equal(flatten_parameters(resumed), flatten_parameters(reference))


@pytest.mark.parametrize("arguments", [{"momentum": 1}, {"nesterov": "no"}, {"betas": 0.9}])
def test_invalid_argument_raises(arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        Muon(**arguments)


def test_only_dense_weights_between_first_and_last_are_orthogonalized():
    block = Residual([LayerNorm(6), Layer(7, 6), Layer(6, 7, "identity")])
    layers = [Embedding(2, 3, column=0), Layer(6, 6), block, Layer(3, 6, "identity")]
    network = Network(layers, "numpy", "float64", seed=0)
    network.layers[1].trainable = False
    reference, rows = network.to("numpy"), np.c_[LABELS, X[:, 1:]]
    network.fit(rows, Y, optimizer=Muon(0.01), epochs=1)
    reference.fit(rows, Y, optimizer=Adam(0.01), epochs=1)
    actual, expected = network.get_parameters(), reference.get_parameters()
    differing_names = [name for name in actual if not np.allclose(actual[name], expected[name])]
    assert differing_names == ["2.1.W", "2.2.W"]
