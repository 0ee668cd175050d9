"""`Network.fit`: optimizers, sample weights, dropout, callbacks, interrupts and memory use."""

import _thread
import gc
import pickle
import signal
import threading
import tracemalloc
from unittest.mock import Mock

import llvmlite.binding as llvm
import numpy as np
import pytest
from strict_backend import StrictBackend

from polymlp import SGD, Activation, Adam, DivergenceError, Layer, Network
from polymlp.data import dataset
from polymlp.schedules import Cosine, Exponential
from polymlp.testing.conformance import SIZES, flatten_parameters, make_classification_data
from polymlp.trace.program import emit_once

X, y = make_classification_data(SIZES, 60)


def make_network(**options):
    return Network.from_sizes(SIZES, "tanh", "softmax", dtype="float64", seed=0, **options)


def test_two_fits_match_one_with_shuffle_dropout_and_schedule():
    options = {"batch_size": 16, "dropout": 0.3, "schedule": Cosine(7)}
    reference = make_network()
    expected_losses = reference.fit(X, y, epochs=7, **options).loss
    network = make_network()
    assert network.fit(X, y, epochs=3, **options).loss == expected_losses[:3]
    assert network.fit(X, y, epochs=4, **options).loss == expected_losses[3:]
    assert np.array_equal(flatten_parameters(network), flatten_parameters(reference))


def test_new_learning_rate_applies_and_new_optimizer_class_resets_moments():
    network = make_network()
    network.fit(X, y)
    parameters = flatten_parameters(network)
    network.fit(X, y, optimizer=Adam(0))
    assert np.array_equal(flatten_parameters(network), parameters)

    gradient = np.concatenate([array.ravel() for pair in network.gradients(X, y) for array in pair])
    network.fit(X, y, optimizer=SGD(0.5, momentum=0.9), epochs=1)
    np.testing.assert_allclose(flatten_parameters(network), parameters - 0.5 * gradient, atol=1e-14)


def test_weight_decay_is_decoupled_and_excludes_biases():
    layer = Layer(1, 1)
    layer.W = 2
    layer.b = 3
    Network([layer]).fit([0], [3], optimizer=SGD(0.5, weight_decay=0.5), epochs=1)
    assert layer.W.item() == 1.5
    assert layer.b.item() == 3


@pytest.mark.parametrize("batch_size", [1, 2])
def test_sample_weight_effect_is_independent_of_batch_size(batch_size):
    network = Network([Layer(1, 1)], seed=0)
    options = {"optimizer": SGD(0.02), "epochs": 300, "batch_size": batch_size}
    network.fit([0, 0], [0, 1], sample_weight=[1, 100], **options)
    assert network.predict([0]).item() == pytest.approx(100 / 101, abs=1e-3)


def test_sample_weights_are_equivalent_to_repeated_rows():
    repeat_counts = np.arange(60) % 3
    network = make_network()
    network.fit(X, y, sample_weight=1e30 * repeat_counts)
    reference = make_network()
    reference.fit(X.repeat(repeat_counts, axis=0), y.repeat(repeat_counts))
    np.testing.assert_allclose(
        flatten_parameters(network), flatten_parameters(reference), atol=1e-10
    )


def test_early_stopping_restores_best_weights():
    network = make_network()
    epoch_parameters = []
    history = network.fit(
        X[:40],
        y[:40],
        optimizer=Adam(0.01),
        epochs=500,
        validation=(X[40:], y[40:]),
        patience=4,
        callbacks=[lambda network, _: epoch_parameters.append(flatten_parameters(network))],
    )
    assert history.best_epoch == np.argmin(history.validation_loss) == len(history.loss) - 5
    assert np.array_equal(flatten_parameters(network), epoch_parameters[history.best_epoch])
    label_probabilities = network.predict(X[40:])[np.arange(20), y[40:]]
    validation_loss = -np.log(label_probabilities).mean()
    assert validation_loss == pytest.approx(min(history.validation_loss))


def test_callback_that_returns_true_stops_training():
    history = make_network().fit(X, y, callbacks=lambda _, history: len(history.loss) == 3)
    assert len(history.loss) == 3


def test_dropout_preserves_mean_and_adds_expected_variance():
    hidden_layer = Layer(100, 1, "identity")
    hidden_layer.W = np.ones((100, 1))
    output_layer = Layer(1, 100)
    output_layer.W = np.ones((1, 100))
    network = Network([hidden_layer, output_layer], seed=0)
    ones = np.ones(20_000)
    history = network.fit(ones, 100 * ones, optimizer=SGD(0), epochs=2, dropout=0.2)
    # The loss is the variance of a sum of 100 units, each with variance p / (1 − p).
    assert history.loss == pytest.approx([100 * 0.2 / 0.8] * 2, rel=0.05)
    assert history.loss[0] != history.loss[1]
    assert network.predict([1]).item() == 100


@pytest.mark.parametrize("shuffle", [True, False])
@pytest.mark.parametrize("streamed", [True, False])
def test_splitting_epoch_into_several_calls_preserves_results(monkeypatch, shuffle, streamed):
    class SmallDevice(StrictBackend):
        def asarray(self, array, dtype=None):
            if streamed and array.shape == X.shape:
                raise MemoryError
            return super().asarray(array, dtype)

    options = {"epochs": 2, "batch_size": 7, "dropout": 0.2, "shuffle": shuffle}
    reference = make_network()
    network = make_network(backend=SmallDevice())
    expected_losses = reference.fit(X, y, **options).loss
    expected_predictions = reference.predict(X)
    monkeypatch.setattr(dataset, "_MAX_STREAMED_BYTES" if streamed else "_MAX_STEPS_PER_CALL", 2)
    monkeypatch.setattr(SmallDevice, "batch_elements", 600)
    np.testing.assert_allclose(network.fit(X, y, **options).loss, expected_losses)
    np.testing.assert_allclose(network.predict(X), expected_predictions)


def test_fit_synchronizes_with_device_once_per_epoch(monkeypatch):
    backend = StrictBackend()
    network = make_network(backend=backend)
    to_numpy = Mock(wraps=backend.to_numpy)
    monkeypatch.setattr(backend, "to_numpy", to_numpy)
    network.fit(X, y, epochs=3, batch_size=8, validation=(X, y))
    assert to_numpy.call_count == 3


def test_keyboard_interrupt_within_epoch_leaves_parameters_unchanged(request):
    # A shell's background jobs ignore SIGINT.
    inherited_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited_handler))
    network = Network.from_sizes([2, 800, 800, 1], seed=0)
    rows = np.ones((1_000_000, 2))
    network.fit(rows[:3000], rows[:3000, 0], epochs=1, batch_size=64)  # Compiles the programs.
    initial_parameters = flatten_parameters(network)
    gc.collect()  # Python discards an interrupt in the finalizer of another test's garbage.
    threading.Timer(0.3, _thread.interrupt_main).start()
    with pytest.raises(KeyboardInterrupt):
        network.fit(rows, rows[:, 0], epochs=1, batch_size=64)
    assert np.array_equal(flatten_parameters(network), initial_parameters)


def test_keyboard_interrupt_propagates_while_machine_code_is_freed(monkeypatch):
    dispose = llvm.ExecutionEngine._dispose

    def dispose_and_interrupt(engine):
        monkeypatch.undo()
        dispose(engine)
        raise KeyboardInterrupt

    make_network(backend="llvm").fit(X, y, epochs=1)
    monkeypatch.setattr(llvm.ExecutionEngine, "_dispose", dispose_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        emit_once.cache_clear()
        make_network(backend="llvm").fit(X, y, epochs=1)


@pytest.mark.parametrize("backend_name", ["llvm", "numpy"])
def test_fit_neither_copies_nor_converts_data(backend_name):
    rows, labels = make_classification_data([100, 3], 100_000)
    rows = np.asfortranarray(rows)
    network = Network.from_sizes([100, 8, 3], output="softmax", backend=backend_name)
    network.fit(rows[:500], labels[:500], epochs=1)
    tracemalloc.start()
    network.fit(rows, labels, epochs=2)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 20 * len(rows)


def test_lambda_schedule_resumes_across_fits_and_is_not_pickled():
    reference = make_network()
    reference.fit(X, y, epochs=3, schedule=Exponential(0.5))
    network = make_network()
    for _ in range(3):
        network.fit(X, y, epochs=1, schedule=lambda epoch: 0.5**epoch)
        network = pickle.loads(pickle.dumps(network))
    assert np.array_equal(flatten_parameters(network), flatten_parameters(reference))


def test_callback_can_modify_custom_activation():
    class MutableLeakyReLU(Activation):
        slope = 1.0

        def __call__(self, xp, z):
            return xp.maximum(z, self.slope * z)

        def derivative(self, xp, z, a):
            return xp.where(z > 0, xp.ones_like(z), self.slope)

    def train_on_backend(backend):
        f = MutableLeakyReLU()

        def halve_slope(network, history):
            f.slope /= 2

        network = Network.from_sizes(SIZES, f, "softmax", backend=backend, dtype="float64", seed=0)
        network.fit(X, y, epochs=3, callbacks=halve_slope)
        return flatten_parameters(network)

    np.testing.assert_allclose(train_on_backend("llvm"), train_on_backend("numpy"), atol=1e-12)


def test_exploding_finite_loss_raises_divergence_error():
    network = Network.from_sizes([5, 1], dtype="float64")
    with pytest.raises(DivergenceError):
        network.fit(X, X[:, 0], optimizer=SGD(2), epochs=50)


def test_interrupted_fit_with_patience_restores_best_weights():
    network = make_network()
    epoch_parameters = []

    def interrupt_at_epoch_5(network, history):
        epoch_parameters.append(flatten_parameters(network))
        if len(epoch_parameters) == 5:
            raise KeyboardInterrupt

    # The validation labels contradict the training labels, so the first epoch is the best.
    validation = (X, np.ones_like(y))
    with pytest.raises(KeyboardInterrupt):
        network.fit(
            X, np.zeros_like(y), validation=validation, patience=20, callbacks=interrupt_at_epoch_5
        )
    assert np.array_equal(flatten_parameters(network), epoch_parameters[0])
