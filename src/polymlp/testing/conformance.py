"""The conformance tests for backends, and their helpers.

Expected values are computed by hand or by the NumPy backend.
"""

import pickle
from collections.abc import Sequence
from typing import Any

import numpy as np
import pytest

from polymlp import (
    LBFGS,
    SGD,
    Activation,
    Adam,
    Backend,
    DivergenceError,
    Dropout,
    Embedding,
    FourierFeatures,
    Layer,
    LayerNorm,
    Loss,
    Module,
    Muon,
    Network,
    Residual,
)
from polymlp.activations import ACTIVATIONS
from polymlp.losses import Quantile
from polymlp.randomness import permutation
from polymlp.replicas import PerNetwork, fit_networks
from polymlp.schedules import Cosine
from polymlp.types import Array, Namespace

TOLERANCE = {"float32": 2e-4, "float64": 1e-10}
"""The maximum error for each dtype, relative to the largest expected magnitude."""

SIZES = (5, 19, 7, 3)
"""The default layer widths. They are not multiples of any vector width."""


class Snake(Activation):
    """A custom activation, f(z) = z + sin² z."""

    def __call__(self, xp: Namespace, z: Array) -> Array:
        return z + xp.sin(z) ** 2

    def derivative(self, xp: Namespace, z: Array, a: Array) -> Array:
        return 1 + xp.sin(2 * z)


class PseudoHuber(Loss):
    """A custom loss, L = Σ [√(1 + (a − y)²) − 1]."""

    def __call__(self, xp: Namespace, a: Array, y: Array) -> Array:
        return xp.sum(xp.sqrt(1 + xp.square(a - y)) - 1, axis=0)

    def derivative(self, xp: Namespace, a: Array, y: Array) -> Array:
        return (a - y) / xp.sqrt(1 + xp.square(a - y))


class Gate(Module):
    """A custom layer without a derivative, y = gain * x * tanh(V @ x)."""

    def __init__(self, n: int) -> None:
        super().__init__(n, n)
        self.add_parameter("gain", (n, 1), 1.0)
        self.add_parameter("V", (n, n), lambda rng, shape: rng.normal(0, n**-0.5, shape))

    def compute_output(self, xp: Namespace, x: Array) -> Array:
        return self.gain * x * xp.tanh(self.V @ x)


def make_composite_network(**arguments: Any) -> Network:
    """Return a network with every kind of layer, for `make_coded_data`. Layer 3 is frozen."""
    block = Residual([LayerNorm(7), Layer(9, 7, "gelu"), Dropout(0.2), Layer(7, 9)])
    embeddings = Embedding(3, 11, column=1), Embedding(2, 4, column=4)
    features = FourierFeatures(6, 8, scale=0.1)
    layers = [*embeddings, features, Layer(7, 6, "tanh"), block, Gate(7), Layer(3, 7, "softmax")]
    layers[3].trainable = False
    return Network(layers, seed=0, **arguments)


def make_coded_data(row_count: int = 45) -> tuple[Array, Array]:
    """Return X with 5 columns, of which 1 and 4 are codes below 11 and 4, and 3 classes."""
    X, y = make_classification_data(SIZES, row_count)
    X[:, [1, 4]] = np.random.default_rng(1).integers(0, [11, 4], (row_count, 2))
    return X, y


def flatten_parameters(network: Network) -> Array:
    """Return the parameters of `network`, concatenated into one flat NumPy array."""
    parameters = network.get_parameters().values()
    return np.concatenate([network.backend.to_numpy(array).ravel() for array in parameters])


def assert_close(actual: Any, expected: Any, dtype: str) -> None:
    """Assert that `actual` has the shape of `expected` and equals it within `TOLERANCE[dtype]`."""
    max_error = TOLERANCE[dtype] * np.abs(expected).max()
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=max_error, equal_nan=False)


def assert_trains_like_numpy(network: Network, X: Array, y: Array, **fit_options: Any) -> None:
    """Train `network` and a NumPy copy of it, and compare parameters, losses and predictions.

    `X`, `y` and `fit_options` are passed to `Network.fit`.
    """
    reference = network.to("numpy")
    fit_options = {"optimizer": SGD(0.1), "epochs": 2, "batch_size": 16, **fit_options}
    history = network.fit(X, y, **fit_options)
    reference_history = reference.fit(X, y, **fit_options)

    assert_close(flatten_parameters(network), flatten_parameters(reference), network.dtype)
    losses = history.loss + history.validation_loss
    expected_losses = reference_history.loss + reference_history.validation_loss
    assert_close(losses, expected_losses, network.dtype)
    for name, expected_values in reference_history.metrics.items():
        assert_close(history.metrics[name], expected_values, network.dtype)
    assert_close(network.predict(X), reference.predict(X), network.dtype)


def make_classification_data(sizes: Sequence[int], row_count: int = 45) -> tuple[Array, Array]:
    """Return seeded random features and labels for a network with the layer widths `sizes`.

    Their shapes are (row_count, sizes[0]) and (row_count,), and the labels are below `sizes[-1]`.
    """
    rng = np.random.default_rng(0)
    X = rng.standard_normal((row_count, sizes[0]))
    y = rng.integers(0, sizes[-1], row_count)
    return X, y


class Conformance:
    """The tests that every backend must pass. A subclass provides the `backend` fixture."""

    @pytest.fixture(params=["float32", "float64"])
    def dtype(self, request: Any, backend: Backend) -> str:
        # A backend may reject a dtype, but must not silently substitute another.
        try:
            backend.asarray(np.zeros(1), request.param)
        except (TypeError, ValueError) as error:
            pytest.skip(str(error))
        return request.param

    @pytest.fixture
    def network(self, backend: Backend) -> Network:
        return Network.from_sizes(SIZES, "tanh", "softmax", backend=backend, seed=1)

    def test_step_matches_hand_calculation(self, backend: Backend, dtype: str) -> None:
        def make_network() -> Network:
            hidden_layer = Layer(2, 2, "relu")
            hidden_layer.W = [[1, 1], [1, -1]]
            hidden_layer.b = [0, 0]
            output_layer = Layer(1, 2)
            output_layer.W = [2, 3]
            output_layer.b = 1
            return Network([hidden_layer, output_layer], backend, dtype)

        # For x = (1, 2) and y = 5: a₁ = (3, 0), ŷ = 7, δ₂ = 2 (7 − 5) = 4 and δ₁ = (8, 0).
        expected_parameters = [-1, -3, 1, -1, -2, 0, -1, 3, 0]

        network = make_network()
        output_gradient = 2 * (network.forward([1, 2]) - 5)
        assert network.backward(output_gradient, 0.25).tolist() == [[8], [8]]
        assert flatten_parameters(network).tolist() == expected_parameters

        network = make_network()
        history = network.fit([[1, 2]], [5], optimizer=SGD(0.25), epochs=1)
        assert history.loss == [4]
        assert flatten_parameters(network).tolist() == expected_parameters

    @pytest.mark.parametrize("name", ACTIVATIONS)
    def test_activation_matches_numpy(self, backend: Backend, dtype: str, name: str) -> None:
        network = Network.from_sizes((5, 19, 3), name, name, backend=backend, dtype=dtype, seed=0)
        X, _ = make_classification_data(SIZES)
        assert_trains_like_numpy(network, X, np.cos(X[:, :3]), loss="squared_error")
        scale = 10 if name == "sine" else 1e5  # A sine amplifies the rounding of its argument.
        large_rows = np.resize(scale * X[:3], X.shape)  # The same shape needs no new compilation.
        assert_close(network.predict(large_rows), network.to("numpy").predict(large_rows), dtype)

    @pytest.mark.parametrize("target_type", ["labels", "probabilities", "sigmoid"])
    def test_cross_entropy_matches_numpy(
        self, backend: Backend, dtype: str, target_type: str
    ) -> None:
        output = "sigmoid" if target_type == "sigmoid" else "softmax"
        network = Network.from_sizes(SIZES, "relu", output, backend=backend, dtype=dtype, seed=0)
        X, y = make_classification_data(SIZES)
        if target_type != "labels":
            y = 0.7 * np.eye(3)[y] + 0.1
        assert_trains_like_numpy(network, X, y)
        assert_trains_like_numpy(network, 1e5 * X, y, optimizer=SGD(0))

    @pytest.mark.parametrize(
        "optimizer",
        [
            SGD(0.9),  # A large learning rate exposes a weight that is read after its update.
            SGD(0.1, momentum=0.9, weight_decay=0.1),
            SGD(0.1, momentum=0.5, nesterov=True),
            Adam(0.02, betas=(0.8, 0.9), eps=1e-4, weight_decay=0.1),
        ],
    )
    def test_optimizer_matches_numpy(self, backend: Backend, dtype: str, optimizer: Any) -> None:
        network = Network.from_sizes(SIZES, "tanh", "softmax", backend=backend, dtype=dtype, seed=0)
        X, y = make_classification_data(SIZES)
        for _ in range(2):  # The second fit resumes from the optimizer state of the first.
            assert_trains_like_numpy(network, X, y, optimizer=optimizer)

    @pytest.mark.parametrize(
        ("sizes", "row_count", "batch_size"),
        [
            ((1, 1), 5, 1),
            ((1, 2, 1, 2), 9, 4),
            ((3, 33, 17, 2), 70, 70),
            ((130, 65, 10), 150, 67),
            ((20, 300, 200, 3), 650, 300),
            ((4, 8, 2), 9000, 5000),
        ],
    )
    def test_any_shape_matches_numpy(
        self, backend: Backend, sizes: Any, row_count: int, batch_size: int
    ) -> None:
        network = Network.from_sizes(sizes, "tanh", backend=backend, seed=0)
        X, y = make_classification_data(sizes, row_count)
        assert_trains_like_numpy(network, X, np.eye(sizes[-1])[y], batch_size=batch_size)

    def test_seed_determines_initialization_order_and_dropout(
        self, backend: Backend, dtype: str
    ) -> None:
        network = Network.from_sizes(SIZES, "silu", "softmax", backend=backend, dtype=dtype, seed=3)
        reference = Network.from_sizes(
            SIZES, "silu", "softmax", backend="numpy", dtype=dtype, seed=3
        )
        assert np.array_equal(flatten_parameters(network), flatten_parameters(reference))
        X, y = make_classification_data(SIZES)
        weights = np.arange(len(X))
        assert_trains_like_numpy(
            network,
            X,
            y,
            validation=(X[:9], y[:9], weights[:9]),
            dropout=[0.5, 0.2],
            schedule=Cosine(2, warmup=0.5),
            sample_weight=weights,
        )

    def test_muon_and_metrics_match_numpy(self, network: Network) -> None:
        X, y = make_classification_data(SIZES)
        metrics = ["accuracy", "mean_squared_error"]
        assert_trains_like_numpy(network, X, y, optimizer=Muon(), metrics=metrics)

    def test_lbfgs_with_several_quantiles_matches_numpy(self, backend: Backend) -> None:
        network = Network.from_sizes((5, 3), output="sort", backend=backend, seed=0)
        X, y = make_classification_data(SIZES)
        loss, optimizer = Quantile([0.1, 0.5, 0.9]), LBFGS(iterations_per_epoch=2)
        assert_trains_like_numpy(network, X, y, loss=loss, optimizer=optimizer, l2=1)

    def test_gradient_clipping_matches_numpy(self, network: Network) -> None:
        X, y = make_classification_data(SIZES)
        assert_trains_like_numpy(network, X, y, optimizer=SGD(1), l2=0.1, max_grad_norm=0.05)

    @pytest.mark.parametrize("loss", ["gamma", "tweedie"])
    def test_log_link_loss_matches_numpy(self, backend: Backend, loss: str) -> None:
        network = Network.from_sizes((5, 3), output="exp", backend=backend, seed=0)
        X, _ = make_classification_data(SIZES)
        y = np.maximum(X[:, :3], 0.1 if loss == "gamma" else 0)
        assert_trains_like_numpy(network, X, y, loss=loss)

    def test_jacobian_matches_numpy(self, network: Network) -> None:
        X, _ = make_classification_data(SIZES)
        expected = network.to("numpy").compute_jacobian(X)
        assert_close(network.compute_jacobian(X), expected, "float32")

    def test_all_layer_types_match_numpy_without_fallback(
        self, backend: Backend, recwarn: Any
    ) -> None:
        network = make_composite_network(backend=backend)
        X, y = make_coded_data()
        optimizer = SGD(0.3, momentum=0.5, weight_decay=0.1)
        assert_trains_like_numpy(network, X, y, optimizer=optimizer, max_grad_norm=0.5)

        reference, g = network.to("numpy"), X[:, :3].T
        assert_close(network.forward(X.T), reference.forward(X.T), "float32")
        assert_close(network.backward(g, 0.1), reference.backward(g, 0.1), "float32")
        assert_close(flatten_parameters(network), flatten_parameters(reference), "float32")
        X[40, 4] = 4
        with pytest.raises(ValueError, match="row 40 of X has the code 4 in column 4"):
            network.predict(X)
        assert not [warning for warning in recwarn if "uncompiled" in str(warning.message)]

    def test_permutation_matches_numpy(self, backend: Backend) -> None:
        key = 2**63 + 5
        for row_count in (1000, 10_001):  # Below and above `randomness.MAX_SORTED_ROWS`.
            order = backend.to_numpy(backend.permutation(row_count, key))
            assert np.array_equal(order, permutation(np, "cpu", row_count, key))

    def test_custom_functions_match_numpy_without_fallback(
        self, backend: Backend, dtype: str, recwarn: Any
    ) -> None:
        network = Network.from_sizes(SIZES, Snake(), backend=backend, dtype=dtype, seed=0)
        X, _ = make_classification_data(SIZES)
        assert_trains_like_numpy(network, X, X[:, :3], loss=PseudoHuber(), optimizer=SGD(0.03))
        assert not [warning for warning in recwarn if "uncompiled" in str(warning.message)]

    def test_automatic_derivatives_match_handwritten_ones(self, backend: Backend) -> None:
        class AutomaticSnake(Activation):
            __call__ = Snake.__call__

        class AutomaticPseudoHuber(Loss):
            __call__ = PseudoHuber.__call__

        X, _ = make_classification_data(SIZES)
        network = Network.from_sizes(SIZES, AutomaticSnake(), backend=backend, seed=0)
        reference = Network.from_sizes(SIZES, Snake(), backend="numpy", seed=0)
        network.fit(X, X[:, :3], AutomaticPseudoHuber(), SGD(0.03), epochs=2, batch_size=16)
        reference.fit(X, X[:, :3], PseudoHuber(), SGD(0.03), epochs=2, batch_size=16)
        assert_close(flatten_parameters(network), flatten_parameters(reference), "float32")

    def test_gradients_logits_and_hidden_match_numpy(self, network: Network) -> None:
        X, y = make_classification_data(SIZES)

        def compute_results(model: Network) -> list[Array]:
            gradients = [gradient for pair in model.gradients(X, y) for gradient in pair]
            return [*gradients, model.logits(X), *model.hidden(X)]

        initial_parameters = flatten_parameters(network)
        expected_results = compute_results(network.to("numpy"))
        for actual, expected in zip(compute_results(network), expected_results, strict=True):
            assert_close(actual, expected, "float32")
        assert np.array_equal(flatten_parameters(network), initial_parameters)

    @pytest.mark.parametrize("layout", ["fortran", "reversed", "strided", "uint8", "bool", "list"])
    def test_input_layout_and_dtype_do_not_change_results(
        self, network: Network, layout: str
    ) -> None:
        X, y = make_classification_data(SIZES)
        X = (X > 0).astype(np.float32)
        converted_X = {
            "fortran": np.asfortranarray(X),
            "reversed": X[::-1, ::-1].copy()[::-1, ::-1],
            "strided": X.repeat(2, axis=1)[:, ::2],
            "uint8": X.astype(np.uint8),
            "bool": X > 0,
            "list": X.tolist(),
        }[layout]
        reference = network.to(network.backend)
        network.fit(converted_X, y.astype(np.uint8)[:, None], epochs=1, batch_size=16)
        reference.fit(X, y, epochs=1, batch_size=16)
        assert_close(network.predict(converted_X), reference.predict(X), "float32")

    def test_device_inputs_give_device_outputs(self, network: Network) -> None:
        backend = network.backend
        reference = network.to(backend)
        X, y = make_classification_data(SIZES)
        device_X = backend.asarray(X, "float32")
        device_y = backend.asarray(y, "int32")
        device_weights = backend.asarray(y + 1, "float32")
        network.fit(device_X, device_y, epochs=1, batch_size=16, sample_weight=device_weights)
        reference.fit(X, y, epochs=1, batch_size=16, sample_weight=y + 1)
        for result in (network.predict(device_X), network.forward(device_X.mT).mT):
            assert type(result) is type(device_X) is type(network.layers[0].W)
            assert_close(backend.to_numpy(result), reference.predict(X), "float32")
        assert np.array_equal(backend.to_numpy(device_X), X.astype(np.float32))

    def test_predict_uses_modified_parameters(self, network: Network) -> None:
        X, y = make_classification_data(SIZES)
        network.fit(X, y, epochs=1, batch_size=16)
        network.predict(X)
        output_layer = network.layers[-1]
        output_layer.W *= 0
        output_layer.b = np.log([1, 2, 5])
        expected = np.tile([1 / 8, 2 / 8, 5 / 8], (len(X), 1))
        assert_close(network.predict(X), expected, "float32")

    def test_copies_resume_training_independently(self, network: Network) -> None:
        X, y = make_classification_data(SIZES)
        network.fit(X, y, epochs=1, batch_size=16)
        copies = [network.to(network.backend), pickle.loads(pickle.dumps(network))]
        network.fit(X, y, epochs=2, batch_size=16)
        for copy in copies:
            for _ in range(2):
                copy.fit(X, y, epochs=1, batch_size=16)
            assert np.array_equal(flatten_parameters(copy), flatten_parameters(network))

    @pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
    def test_nonfinite_input_raises_and_preserves_state(
        self, network: Network, value: float
    ) -> None:
        X, y = make_classification_data(SIZES)
        reference = network.to(network.backend)
        invalid_X = X.copy()
        invalid_X[44, 2] = value
        message = r"X contains (NaN|infinity) at \[44, 2\]"
        with pytest.raises(ValueError, match=message):
            network.fit(invalid_X, y, batch_size=16)
        with pytest.raises(ValueError, match="validation " + message):
            network.fit(X, y, batch_size=16, validation=(invalid_X, y))
        with pytest.raises(ValueError, match=message):
            network.predict(invalid_X)
        network.fit(X, y, epochs=1, batch_size=16)
        reference.fit(X, y, epochs=1, batch_size=16)
        assert np.array_equal(flatten_parameters(network), flatten_parameters(reference))

    def test_replicas_train_as_their_own_fits_on_numpy(self, backend: Backend) -> None:
        X, y = make_classification_data((5, 3), row_count=21)
        networks = [
            Network.from_sizes((5, 7, 3), "tanh", "softmax", backend=backend, seed=seed)
            for seed in range(3)
        ]
        references = [network.to("numpy") for network in networks]
        per_network: dict[str, Any] = {
            "y": [y, 2 - y, y // 2],
            "optimizer": [SGD(rate, momentum=rate) for rate in (0.1, 0.2, 0.3)],
            "dropout": [0.1, 0.2, 0.3],
        }
        shared: dict[str, Any] = {"epochs": 3, "batch_size": 8, "schedule": Cosine(4)}
        arguments: dict[str, Any] = {k: PerNetwork(values) for k, values in per_network.items()}
        histories = fit_networks(networks, X, **arguments, **shared)
        for index, (network, reference) in enumerate(zip(networks, references)):
            arguments = {name: values[index] for name, values in per_network.items()}
            expected = reference.fit(X, **arguments, **shared)
            assert_close(histories[index].loss, expected.loss, "float32")
            assert_close(flatten_parameters(network), flatten_parameters(reference), "float32")

    def test_divergence_keeps_parameters_of_last_completed_epoch(self, backend: Backend) -> None:
        network = Network.from_sizes((5, 3), backend=backend, seed=0)
        X, _ = make_classification_data(SIZES)
        epoch_parameters = []

        def record_parameters(network: Network, history: Any) -> None:
            epoch_parameters.append(flatten_parameters(network))

        with pytest.raises(DivergenceError, match="learning rate"):
            network.fit(
                X,
                X[:, :3],
                optimizer=SGD(3),
                epochs=100,
                batch_size=16,
                callbacks=record_parameters,
            )
        assert np.array_equal(flatten_parameters(network), epoch_parameters[-1])
        assert np.isfinite(epoch_parameters[-1]).all()
