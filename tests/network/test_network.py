import numpy as np
import pytest

import polymlp
from polymlp import SGD, Layer, Network
from polymlp.testing.conformance import flatten_parameters, make_classification_data

XOR_INPUTS = np.array([[0, 0], [0, 1], [1, 0], [1, 1]])
XOR_TARGETS = np.array([0, 1, 1, 0])


def test_layer_backward_sums_over_samples_and_uses_weights_before_update():
    rng = np.random.default_rng(0)
    W, b, x, g = (rng.normal(size=shape) for shape in [(3, 2), (3, 1), (2, 5), (3, 5)])
    layer = Layer(3, 2)
    layer.W = W
    layer.b = b
    z = W @ x + b
    np.testing.assert_allclose(layer.forward(x), np.where(z > 0, z, 0.01 * z), rtol=1e-13)
    δ = g * np.where(z > 0, 1, 0.01)
    np.testing.assert_allclose(layer.backward(g, 0.5), W.T @ δ, rtol=1e-13)
    np.testing.assert_allclose(layer.W, W - 0.5 * δ @ x.T, rtol=1e-13)
    np.testing.assert_allclose(layer.b, b - 0.5 * δ.sum(axis=1, keepdims=True), rtol=1e-13)


def test_modifying_forward_input_and_output_does_not_affect_backward():
    network = Network.from_sizes([2, 3, 1], output="sigmoid", seed=0)
    reference = network.to("numpy")
    x = np.ones((2, 1), np.float32)
    expected = reference.backward(reference.forward(x) - 1, 0.1)
    a = network.forward(x)
    x *= 0
    a -= 1
    assert np.array_equal(network.backward(a, 0.1), expected)
    assert np.array_equal(flatten_parameters(network), flatten_parameters(reference))


def test_network_seed_initializes_only_unmodified_weights():
    def make_layers():
        return [Layer(3, 2), Layer(3, 3), Layer(1, 3)]

    layers = make_layers()
    assigned_layer, modified_layer, accessed_layer = layers
    assigned_layer.W = np.full((3, 2), 0.1)
    modified_layer.W[0, 0] = 7
    assert accessed_layer.W.shape == (1, 3)

    network = Network(layers, dtype="float64", seed=0)
    reference = Network(make_layers(), dtype="float64", seed=0)
    assert network.layers[0] is assigned_layer
    assert (assigned_layer.W == 0.1).all()
    assert modified_layer.W[0, 0] == 7
    assert np.array_equal(accessed_layer.W, reference.layers[2].W)


def test_parameter_references_stay_valid_after_fit():
    network = Network.from_sizes([2, 1], seed=0)
    W, b = network.layers[0].W, network.layers[0].b
    network.fit(XOR_INPUTS, XOR_TARGETS)
    W[...] = [[1, 2]]
    b[...] = 3
    assert network.predict([[1, 1]]).tolist() == [[6]]


def test_networks_built_from_same_layers_do_not_share_weights():
    original = Network.from_sizes([2, 3, 1], seed=0)
    initial_parameters = flatten_parameters(original)
    Network(original.layers).fit(XOR_INPUTS, XOR_TARGETS)
    assert np.array_equal(flatten_parameters(original), initial_parameters)


def test_network_has_default_dtype_backend_and_activations():
    network = Network([Layer(100, 784), Layer(10, 100)])
    assert network.layers[0].W.dtype == "float32"
    assert network.backend.name == "llvm"
    assert [layer.activation.name for layer in network.layers] == ["leaky_relu", "identity"]


def test_repr_shows_parameter_count_and_can_be_evaluated():
    network = Network([Layer(100, 784), Layer(10, 100)])
    assert network.n_parameters == 79_510
    assert "79,510" in repr(network)
    assert repr(eval(repr(network), vars(polymlp))) == repr(network)


def test_hidden_logits_and_predict_match_equations():
    network = Network.from_sizes([2, 4, 1], "tanh", "sigmoid", dtype="float64", seed=0)
    hidden_layer, output_layer = network.layers
    X = XOR_INPUTS
    (hidden,) = network.hidden(X)
    np.testing.assert_allclose(hidden, np.tanh(X @ hidden_layer.W.T + hidden_layer.b.T))
    np.testing.assert_allclose(network.logits(X), hidden @ output_layer.W.T + output_layer.b.T)
    np.testing.assert_allclose(network.predict(X), 1 / (1 + np.exp(-network.logits(X))))


def test_narrow_network_learns_xor_for_97_percent_of_seeds():
    # One epoch of these rows equals 20,000 epochs of the four distinct ones.
    X = np.tile(XOR_INPUTS, (20_000, 1))
    y = np.tile(XOR_TARGETS, 20_000)
    success_count = 0
    for seed in range(200):
        layers = [Layer(2, 2), Layer(3, 2), Layer(2, 3), Layer(1, 2, "sigmoid")]
        network = Network(layers, seed=seed)
        network.fit(X, y, "squared_error", SGD(0.01), epochs=1, batch_size=1, shuffle=False)
        errors = network.predict(XOR_INPUTS)[:, 0] - XOR_TARGETS
        success_count += np.abs(errors).max() < 0.1
    assert success_count >= 194


@pytest.mark.parametrize("activation", ["relu", "gelu", "selu"])
def test_initialization_preserves_activation_scale_in_deep_network(activation):
    network = Network.from_sizes([200] * 12, activation, backend="numpy", seed=0)
    X, _ = make_classification_data([200, 1])
    assert 0.3 < network.hidden(X)[-1].std() < 3


def test_hidden_layer_keeps_activation_as_output_of_another_network():
    network = Network.from_sizes([2, 4, 1], seed=0)
    X = XOR_INPUTS - 2
    assert np.array_equal(Network(network.layers[:-1]).predict(X), network.hidden(X)[0])


@pytest.mark.parametrize("sizes", [[50, 100, 3], [900, 900, 3]])
def test_gradients_are_contiguous(sizes):
    network = Network.from_sizes(sizes, "tanh", "softmax", seed=0)
    X = np.ones((1000, sizes[0]))
    for dW, db in network.gradients(X, np.zeros(1000, int)):
        assert dW.flags.forc
        assert db.flags.forc


def test_from_sizes_takes_one_activation_per_hidden_layer():
    network = Network.from_sizes([2, 3, 4, 1], ["tanh", None], "sigmoid")
    assert [layer.activation.name for layer in network.layers] == ["tanh", "leaky_relu", "sigmoid"]
    with pytest.raises(ValueError, match="activation has 3 items, but sizes has 2 hidden"):
        Network.from_sizes([2, 3, 4, 1], ["tanh", "tanh", "sigmoid"])
