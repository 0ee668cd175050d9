"""Residual, LayerNorm, Dropout, Embedding, FourierFeatures, users' modules and frozen layers."""

import copy
import pickle

import numpy as np
import pytest
import scipy.sparse
from backend_fixtures import import_optional

import polymlp
from polymlp import (
    SGD,
    Adam,
    Dropout,
    Embedding,
    FourierFeatures,
    Layer,
    LayerNorm,
    Module,
    Network,
    Residual,
    check_gradients,
)
from polymlp.network import get_model
from polymlp.testing.conformance import (
    Gate,
    flatten_parameters,
    make_coded_data,
    make_composite_network,
)

X, LABELS = make_coded_data()
NUMPY = {"backend": "numpy", "dtype": "float64"}


def make_residual_network(**arguments):
    block = Residual([LayerNorm(6), Layer(9, 6, "gelu"), Layer(6, 9)])
    embeddings = Embedding(3, 11, 1), Embedding(2, 4, 4)
    layers = [*embeddings, Layer(6, 8, "tanh"), block, LayerNorm(6, "silu"), Layer(3, 6, "softmax")]
    block.layers[1].trainable = False
    return Network(layers, dtype="float64", seed=0, **arguments)


@pytest.mark.parametrize("backend_name", ["numpy", "llvm"])
def test_training_and_jacobian_match_pytorch(backend_name):
    torch = import_optional("torch")
    F = torch.nn.functional
    network = make_residual_network(backend=backend_name)
    p = {name: torch.tensor(value) for name, value in network.get_parameters().items()}
    trainable = {name: v.requires_grad_() for name, v in p.items() if not name.startswith("3.1.")}

    def apply_linear(name, x):
        return F.linear(x, p[f"{name}.W"], p[f"{name}.b"][:, 0])

    def normalize(name, x):
        return F.layer_norm(x, (6,), p[f"{name}.scale"][:, 0], p[f"{name}.shift"][:, 0])

    def compute_logits(x):
        first, second = p["0.W"][x[:, 1].long()], p["1.W"][x[:, 4].long()]
        h = torch.tanh(apply_linear("2", torch.cat([x[:, :1], first, x[:, 2:4], second], 1)))
        hidden = F.gelu(apply_linear("3.1", normalize("3.0", h)), approximate="tanh")
        return apply_linear("5", F.silu(normalize("4", h + apply_linear("3.2", hidden))))

    matrices = [value for name, value in trainable.items() if name.endswith("W")]
    vectors = [value for name, value in trainable.items() if not name.endswith("W")]
    groups = [{"params": matrices}, {"params": vectors, "weight_decay": 0}]
    optimizer = torch.optim.AdamW(groups, 0.01, weight_decay=0.1)
    inputs, labels = torch.tensor(X), torch.tensor(LABELS)
    for rows in 4 * [*torch.arange(len(X)).split(16)]:
        optimizer.zero_grad()
        F.cross_entropy(compute_logits(inputs[rows]), labels[rows]).backward()
        assert torch.nn.utils.clip_grad_norm_(trainable.values(), 0.1) > 0.1
        optimizer.step()

    adam = Adam(0.01, weight_decay=0.1)
    network.fit(X, LABELS, None, adam, 4, 16, shuffle=False, max_grad_norm=0.1)
    for name, value in network.get_parameters().items():
        np.testing.assert_allclose(value, p[name].detach(), rtol=0, atol=1e-11)
    jacobian = torch.autograd.functional.jacobian(
        lambda x: compute_logits(x).softmax(1).sum(0), inputs
    )
    np.testing.assert_allclose(network.compute_jacobian(X), jacobian.transpose(0, 1), atol=1e-11)


def test_gradients_match_finite_differences():
    network = make_composite_network(**NUMPY)
    assert check_gradients(network, X, LABELS) < 1e-6
    gradients = [gradient for group in network.gradients(X, LABELS) for gradient in group]
    frozen_names = [name for name, g in zip(network.get_parameters(), gradients) if g is None]
    assert frozen_names == ["2.B", "3.W", "3.b"]


@pytest.mark.parametrize("row_count", [45, 8])  # More and fewer than an embedding's 11 levels.
def test_manual_step_equals_fit_and_a_chain_of_layer_steps(row_count):
    X, labels = make_coded_data(row_count)
    network = make_residual_network(backend="numpy")
    fitted, chained = network.to("numpy"), network.to("numpy")
    targets = np.eye(3)[labels]
    fitted.fit(X, targets, "squared_error", SGD(0.5), epochs=1, batch_size=len(X))
    g = 2 * (network.forward(X.T) - targets.T) / len(X)
    dx = network.backward(g, 0.5)
    x = X.T
    for layer in chained.layers:
        x = layer.forward(x)
    for layer in reversed(chained.layers):
        g = layer.backward(g, 0.5)
    np.testing.assert_allclose(g, dx, atol=1e-14)
    for other in fitted, chained:
        np.testing.assert_allclose(flatten_parameters(other), flatten_parameters(network))


def test_compiled_manual_step_follows_trainable(monkeypatch):
    monkeypatch.setattr("polymlp.manual_step.get_compile_threshold", lambda parameters: 1)
    networks = [make_residual_network(backend=name) for name in ("llvm", "numpy")]
    for network in networks:
        for step in range(4):
            network.layers[2].trainable = step < 2
            network.backward(network.forward(X[:5].T) - 1, 0.1)
    assert [*map(bool, networks[0]._manual_step.calls.values())] == [True] * 3
    np.testing.assert_allclose(*map(flatten_parameters, networks), atol=1e-12)


def test_layers_work_outside_a_network():
    block = Residual([Layer(2, 2), Dropout(0.5)])
    block.layers[0].W, block.layers[0].b = [[1, 2], [-3, -4]], [0, 1]
    assert block.forward([1, 1]).tolist() == [[4], [-5]]
    assert block.backward([1, 0], 1.0).tolist() == [[2], [2]]
    assert block.layers[0].W.tolist() == [[0, 1], [-3, -4]]
    embedding = Embedding(2, 3, column=1)
    embedding.W = [[1, 2], [3, 4], [5, 6]]
    assert embedding.forward([7, 2, 8]).ravel().tolist() == [7, 5, 6, 8]
    features = FourierFeatures(2, 1)
    features.B = [[0.25]]
    np.testing.assert_allclose(features.forward([1]), [[1], [0]], atol=1e-15)


def test_embedding_columns_refer_to_x_in_any_order():
    outputs = []
    for columns in [0, 2], [2, 0]:
        network = Network([Embedding(2, 3, column) for column in columns], **NUMPY)
        for layer in network.layers:
            layer.W = np.arange(6).reshape(3, 2) + 10 * layer.column
        outputs.append(network.predict([[1, 9, 2]]).tolist())
    assert outputs == 2 * [[[2, 3, 9, 24, 25]]]


@pytest.mark.parametrize("code", [11, -1, 0.5, np.nan, 1e30])
def test_invalid_code_names_its_row(code):
    network = make_residual_network()
    initial, invalid = flatten_parameters(network), X.copy()
    invalid[7, 1] = code
    for call in (
        lambda: network.predict(invalid),
        lambda: network.predict(scipy.sparse.csr_array(invalid)),
        lambda: network.compute_jacobian(invalid),
        lambda: network.fit(invalid, LABELS),
        lambda: network.fit([(invalid, LABELS)]),
        lambda: network.fit(X, LABELS, validation=(invalid, LABELS)),
        lambda: network.forward(invalid.T),
    ):
        with pytest.raises(ValueError, match=r"(row|sample) 7 of .* column 1|NaN at \[1, 7\]"):
            call()
    assert np.array_equal(flatten_parameters(network), initial)


def test_dropout_layer_is_active_only_in_fit():
    network = Network([Dropout(0.25), Layer(1, 1)], seed=0, **NUMPY)
    network.layers[1].W, network.layers[1].b = 1, 0
    ones = np.ones((4000, 1))
    assert np.array_equal(network.predict(ones), ones)
    assert not network.gradients(ones, ones)[0][0]
    for rate in 0.25, 0.5, 0:  # The variance of a mask is rate / (1 − rate).
        network.layers[0].rate = rate
        (loss,) = network.fit(ones, ones, optimizer=SGD(0), epochs=1).loss
        assert loss == pytest.approx(rate / (1 - rate), abs=0.03)


@pytest.mark.parametrize("first", [Layer(5, 5, "tanh"), Dropout(0.9), Gate(5)])
def test_infinite_input_is_reported_behind_any_first_layer(first):
    network = Network([first, Layer(5, 5, "tanh"), Layer(3, 5, "softmax")], seed=0, **NUMPY)
    network.layers[0].trainable = network.layers[1].trainable = False
    invalid = X.copy()
    invalid[3, 2] = np.inf
    for call in network.predict, lambda rows: network.fit(rows, LABELS):
        with pytest.raises(ValueError, match=r"infinity at \[3, 2\]"):
            call(invalid)


def test_sparse_input_equals_dense_input_without_a_dense_first_layer():
    rows = scipy.sparse.random_array((40, 30), density=0.05, format="csr", rng=0)
    results = []
    for inputs in rows, rows.toarray():
        network = Network([LayerNorm(30), Layer(1, 30)], seed=0)
        network.fit(inputs, np.arange(40) / 40, epochs=1)
        results.append(network.predict(inputs))
    np.testing.assert_allclose(*results, atol=1e-6)


def test_freezing_drops_moments_and_unfreezing_resets_the_optimizer():
    network = Network.from_sizes([5, 4, 3], "tanh", "softmax", seed=0, **NUMPY)
    network.fit(X, LABELS, epochs=2)
    model, W = get_model(network), network.layers[0].W.copy()
    last_moments = [model.training_state.moments[index] for index in (2, 3, 6, 7)]
    network.layers[0].trainable = False
    optimizer = Adam(betas=(1 - 1e-9, 1 - 1e-9), weight_decay=0.5)
    network.fit(X, LABELS, optimizer=optimizer, epochs=1, l2=1.0)
    assert np.array_equal(network.layers[0].W, W)
    for actual, expected in zip(model.training_state.moments, last_moments, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-8)

    network.trainable = True
    network.fit(X, LABELS, optimizer=Adam(0.01), epochs=1)
    # Adam's first step changes each weight by the learning rate.
    np.testing.assert_allclose(np.abs(network.layers[0].W - W), 0.01, rtol=1e-2)
    network.trainable = False
    with pytest.raises(ValueError, match="no trainable layer"):
        network.fit(X, LABELS)


def test_callback_can_unfreeze_a_layer():
    network = make_residual_network(backend="numpy")
    reference = network.to("numpy")
    network.fit(X, LABELS, epochs=2, callbacks=lambda net, _: setattr(net, "trainable", True))
    for _ in range(2):
        reference.fit(X, LABELS, epochs=1)
        reference.trainable = True
    assert np.array_equal(flatten_parameters(network), flatten_parameters(reference))


def test_copies_and_files_resume_exactly(tmp_path):
    network = make_composite_network(backend="numpy")
    network.fit(X, LABELS, epochs=2, batch_size=16, checkpoint=tmp_path / "model")
    with pytest.raises(ValueError, match=r"custom=\[Gate\(n_in=7, n_out=7\)\]"):
        polymlp.load(tmp_path / "model", custom=[Gate(6)])
    loaded = polymlp.load(tmp_path / "model", "numpy", custom=[network.layers[5]])
    copies = [loaded, network.to("numpy"), copy.deepcopy(network)]
    copies.append(pickle.loads(pickle.dumps(network)))
    for model in network, *copies:
        model.fit(X, LABELS, epochs=2, batch_size=16)
    for model in copies:
        assert repr(model) == repr(network)
        assert np.array_equal(flatten_parameters(model), flatten_parameters(network))


def test_onnx_export_matches_predict(tmp_path):
    onnxruntime = import_optional("onnxruntime")
    network = make_composite_network(backend="numpy")
    polymlp.export_onnx(network, tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    (outputs,) = session.run(None, {"X": X.astype(np.float32)})
    np.testing.assert_allclose(outputs, network.predict(X), atol=1e-6)


def test_pytorch_round_trip():
    torch = import_optional("torch")
    layers = list(make_composite_network(**NUMPY).layers)
    with pytest.raises(ValueError, match="no module for the layer Gate"):
        polymlp.to_torch(Network(layers))
    layers[5] = LayerNorm(7, "sine", eps=0.01)
    network = Network(layers, **NUMPY)
    network.fit(X, LABELS, epochs=1)
    sequential = polymlp.to_torch(network)
    np.testing.assert_allclose(sequential(torch.tensor(X)).detach(), network.predict(X))
    with pytest.raises(IndexError):
        sequential(torch.tensor(X + 0.5))
    restored = polymlp.from_torch(sequential, backend="numpy")
    assert repr(restored) == repr(network)
    assert [layer.trainable for layer in restored.layers if layer.n_in == 6] == [False]
    assert np.array_equal(flatten_parameters(restored), flatten_parameters(network))


class HandwrittenGate(Gate):
    def compute_gradients(self, xp, x, y, g):
        t = xp.tanh(self.V @ x)
        δ = g * self.gain * x * (1 - t * t)
        gradients = {"gain": xp.sum(g * x * t, axis=1, keepdims=True), "V": δ @ x.mT}
        return g * self.gain * t + self.V.mT @ δ, gradients


def test_automatic_and_handwritten_module_gradients_agree():
    results = []
    for gate in Gate(5), HandwrittenGate(5):
        network = Network([LayerNorm(5), gate, Layer(3, 5, "softmax")], seed=0, **NUMPY)
        network.fit(X, LABELS, epochs=2, l2=0.1)
        results.append(flatten_parameters(network))
        assert not np.allclose(gate.gain, 1)
    np.testing.assert_allclose(*results, atol=1e-12)


class Offsets(Module):
    def __init__(self, n_out=2):
        super().__init__(n_out, 2)
        for name in "first", "second", "unused":
            self.add_parameter(name, (2, 1))

    def compute_output(self, xp, x):
        return x + (self.first + self.second)


def test_module_parameters_can_share_a_gradient_or_have_none():
    module = Offsets()
    module.first = [1, 2]
    network = Network(module, **NUMPY)
    assert network.forward([0, 0]).tolist() == [[1], [2]]
    network.backward([1, 3], 2.0)
    assert flatten_parameters(network).tolist() == [-1, -4, -2, -6, 0, 0]


def make_module_with_layer():
    module = Offsets()
    module.inner = [Layer(2, 2)]
    return module


@pytest.mark.parametrize(
    ("make_layers", "message"),
    [
        (lambda: [Residual([Layer(3, 2)])], "take 2 inputs and have 3 outputs"),
        (lambda: [Layer(3, 2), Dropout(0.1), LayerNorm(4)], "layer 0 has 3 outputs but layer 2"),
        (lambda: [Layer(3, 2), Dropout(0.1)], "cannot end with Dropout"),
        (lambda: [Layer(3, 2), Embedding(2, 5, 0)], "must precede"),
        (lambda: [Residual([Embedding(1, 5, 0)])], "not in a Residual"),
        (lambda: [Embedding(4, 5, 2), Layer(1, 5)], "leaves 2 columns"),
        (lambda: [Embedding(1, 5, 0), Embedding(1, 5, 0)], "two embeddings"),
        (lambda: [Embedding(1, 2**24, 0)], "too many levels"),
        (lambda: [shared := Layer(2, 2), Residual([shared])], "appears twice"),
        (lambda: [FourierFeatures(5, 2)], "must be even"),
        (lambda: [Dropout(1)], "below 1"),
        (lambda: [make_module_with_layer()], "inner holds a layer"),
        (lambda: [Offsets(3)], r"output with shape \(3, 1\), not \(2, 1\)"),
    ],
)
def test_invalid_architecture_raises(make_layers, message):
    with pytest.raises(ValueError, match=message):
        Network(make_layers()).forward([0, 0])


def test_changes_that_would_be_ignored_raise():
    with pytest.raises(TypeError, match="define compute_output"):
        type("TorchStyle", (Module,), {"forward": lambda self, x: x})
    network = make_residual_network()
    with pytest.raises(AttributeError, match="eps is fixed"):
        network.layers[4].eps = 0.1
    network.layers[3].layers[0].forward = lambda x: x
    with pytest.raises(ValueError, match=r"LayerNorm\.forward is overridden"):
        network.predict(X)


def test_reused_layers_keep_column_names_and_copy_attributes():
    table = {"a": X[:, 0], "b": X[:, 2]}
    module = Offsets()
    module.mask = np.ones(2)
    network = Network([module, Layer(1, 2)], **NUMPY)
    network.fit(table, {"label": LABELS}, epochs=1)
    encoder = Network(network.layers[:1], **NUMPY)
    (expected,) = network.hidden(table)
    assert np.array_equal(encoder.predict(dict(reversed(table.items()))), expected)
    assert encoder.target_names is None
    head = Network(network.layers[1:])
    assert (head.feature_names, head.target_names) == (None, ("label",))
    module.mask[:] = 0
    assert encoder.layers[0].mask.tolist() == [1, 1]


def test_sine_layers_get_siren_weights():
    network = Network.from_sizes([2, 200, 150, 1], "sine", seed=0)
    for layer, bound in zip(network.layers, [30 / 2, np.sqrt(6 / 200)]):
        assert 0.98 * bound < np.abs(layer.W).max() <= bound
