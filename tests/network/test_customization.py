"""Subclasses and custom optimizers take effect, or raise an error that names the override."""

import pickle
from functools import partial

import numpy as np
import pytest

from polymlp import SGD, Layer, Network, check_gradients
from polymlp.testing.conformance import flatten_parameters

X = np.random.default_rng(0).normal(size=(20, 2))


@pytest.mark.parametrize("name", ["forward", "backward", "W", "b"])
def test_layer_subclass_override_is_rejected(name):
    subclass = type("Custom", (Layer,), {name: property(lambda self: None)})
    with pytest.raises(ValueError, match=rf"Custom\.{name} is overridden"):
        Network([subclass(2, 2)])


@pytest.mark.parametrize("name", ["forward", "backward"])
def test_method_assigned_after_compilation_is_rejected(name, tmp_path):
    network = Network.from_sizes([2, 2])
    network.predict(X)  # Compiles a call that would bypass the override.
    setattr(network.layers[0], name, lambda *arguments: 0)
    calls = [
        partial(network.fit, X, X),
        partial(network.gradients, X, X),
        partial(network.save, tmp_path / "model"),
    ]
    if name == "forward":
        calls += [partial(network.predict, X), partial(network.forward, X.T)]
    else:
        calls.append(partial(network.backward, X.T, 0.1))
    for call in calls:
        with pytest.raises(ValueError, match=rf"Layer\.{name} is overridden"):
            call()


def test_network_subclass_override_is_used_or_rejected():
    class Skip(Network):
        def forward(self, x):
            return x + super().forward(x)

    network = Skip.from_sizes([2, 2], seed=0)
    expected = X.T + Network.from_sizes([2, 2], seed=0).forward(X.T)
    np.testing.assert_allclose(network.forward(X.T), expected)
    for call in (partial(network.predict, X), partial(network.fit, X, X)):
        with pytest.raises(ValueError, match=r"Skip\.forward is overridden"):
            call()


@pytest.mark.parametrize("name", ["W", "b"])
def test_read_only_parameter_is_never_trained(name):
    layer = Layer(2, 2)
    getattr(layer, name).flags.writeable = False
    original = Network([Layer(2, 2), layer], seed=0)
    for network in (original, Network(original.layers)):
        initial_parameters = flatten_parameters(network)
        network.forward(X.T)
        for call in (partial(network.fit, X, X), partial(network.backward, X.T, 0.1)):
            with pytest.raises(ValueError, match=f"{name} of layer 1 is read-only"):
                call()
        assert check_gradients(network, X, X) < 1e-6
        assert np.array_equal(flatten_parameters(network), initial_parameters)


class NormalizedSGD(SGD):
    """An optimizer whose update is neither elementwise nor in place."""

    @staticmethod
    def update(xp, p, g, moments, c):
        return p - c["rate"] * g / xp.sqrt(xp.sum(g * g)), moments


@pytest.mark.parametrize("width", [3, 400])
def test_custom_optimizer_receives_each_parameter_unsplit(backend, width):
    sizes = [2, width, width, 2]
    network = Network.from_sizes(sizes, "tanh", backend=backend, dtype="float64", seed=0)
    reference = network.to("numpy")
    network.fit(X, X, optimizer=NormalizedSGD(0.1), epochs=1, batch_size=10, shuffle=False)
    for batch in np.split(X, 2):
        for layer, (dW, db) in zip(reference.layers, reference.gradients(batch, batch)):
            layer.W -= 0.1 * dW / np.linalg.norm(dW)
            layer.b -= 0.1 * db / np.linalg.norm(db)
    np.testing.assert_allclose(
        flatten_parameters(network), flatten_parameters(reference), atol=1e-9
    )


def test_standalone_layer_computes_in_precision_of_weights():
    layer = Layer(1, 2)
    layer.W = np.ones((1, 2), np.float32)
    layer.b = [0.1]
    # The bias must not have been rounded to float32.
    copy = pickle.loads(pickle.dumps(layer))
    assert Network([copy], dtype="float64").layers[0].b == 0.1
    assert layer.forward([1, 2]).dtype == layer.backward([1], 0.1).dtype == np.float32
