"""`fit_networks` leaves each network as its own `fit` would. The conformance suite has more."""

import copy
from contextlib import suppress

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

from polymlp import (
    LBFGS,
    SGD,
    Activation,
    Adam,
    DivergenceError,
    Dropout,
    Embedding,
    Layer,
    LayerNorm,
    Module,
    Muon,
    Network,
    PerNetwork,
    Residual,
    fit_networks,
    get_backend,
    load,
)
from polymlp.replicas import scheduling
from polymlp.runtime.numpy_backend import NumpyBackend
from polymlp.schedules import Cosine
from polymlp.testing.conformance import Snake, flatten_parameters
from polymlp_llvm.runtime.program import CpuProgram
from polymlp_llvm.schedule.tuning import override_tuning

RNG = np.random.default_rng(0)
X = RNG.normal(size=(45, 3))
Y = X[:, :2] * X[:, 1:] + 0.3 * RNG.normal(size=(45, 2))
WEIGHTS = RNG.integers(0, 3, (4, 45))


def make_networks(count=4, backend="llvm", sizes=(3, 6, 2), activation="tanh", **options):
    options |= {"backend": backend, "dtype": "float64"}
    return [Network.from_sizes(sizes, activation, seed=seed, **options) for seed in range(count)]


def select_value(value, index):
    return value.values[index] if isinstance(value, PerNetwork) else value


def assert_same_state(network, expected):
    state, expected_state = network._model.training_state, expected._model.training_state
    for actual_array, expected_array in zip(
        [*network.get_parameters().values(), *state.moments],
        [*expected.get_parameters().values(), *expected_state.moments],
        strict=True,
    ):
        np.testing.assert_allclose(actual_array, expected_array, rtol=1e-8, atol=1e-11)
    assert vars(state) | {"moments": None} == vars(expected_state) | {"moments": None}
    assert network.feature_names == expected.feature_names


def assert_trains_like_fit(networks, X, y, **arguments):
    """Compare with `fit` on the NumPy backend, and return the histories."""
    references = [network.to("numpy") for network in networks]
    arguments = {"y": y, "batch_size": 16, **arguments}
    histories = fit_networks(networks, X, **arguments)
    for index, (reference, history) in enumerate(zip(references, histories, strict=True)):
        own_arguments = {name: select_value(value, index) for name, value in arguments.items()}
        has_diverged = True
        with suppress(DivergenceError):
            expected, has_diverged = reference.fit(X, **own_arguments), False
            assert history.best_epoch == expected.best_epoch
            for name in "loss", "validation_loss":
                assert getattr(history, name) == pytest.approx(getattr(expected, name))
            for name in "metrics", "validation_metrics":
                curves = getattr(expected, name).items()
                assert getattr(history, name) == {k: pytest.approx(v) for k, v in curves}
        assert history.diverged == has_diverged
        assert_same_state(networks[index], reference)
    return histories


def test_every_argument_can_differ_between_networks():
    networks = make_networks()
    networks[1] = networks[1].to("numpy")
    networks[1].fit(X, Y, epochs=2, batch_size=7, schedule=Cosine(30))
    networks[1] = networks[1].to("llvm")
    shared_validation = X[:9], Y[:9]
    histories = assert_trains_like_fit(
        networks,
        X,
        PerNetwork([Y, Y, -Y, 2 * Y]),
        optimizer=PerNetwork(Adam(r, (r, 0.9), weight_decay=r) for r in (0.3, 0.02, 0.2, 0.1)),
        epochs=12,
        sample_weight=PerNetwork(WEIGHTS),
        validation=PerNetwork(
            [shared_validation, (X[:5], Y[:5]), shared_validation, (X[:8], -Y[:8])]
        ),
        patience=PerNetwork([2, None, 1, 3]),
        metrics="mean_absolute_error",
        dropout=PerNetwork([0.1, 0.2, [0.3], 0.1]),
        l2=PerNetwork([0.1, 0.2, 0.3, 0.4]),
        max_grad_norm=PerNetwork([0.5, 1, 2, 3]),
        schedule=PerNetwork([None, Cosine(30), Cosine(20), None]),
    )
    assert len({len(history.loss) for history in histories}) > 2


def test_settings_of_zero_and_memory_limit_form_separate_groups(monkeypatch):
    monkeypatch.setattr(scheduling, "_MAX_GROUP_REPLICAS", 2)
    optimizers = [SGD(0.1), SGD(0.2), SGD(0.3), SGD(0.1, 0.5), SGD(0.1, 0.5, True), SGD(0.1)]
    penalties = PerNetwork([0, 0, 0, 0, 0, 1])
    networks = make_networks(6, "numpy")
    assert_trains_like_fit(networks, X, Y, optimizer=PerNetwork(optimizers), l2=penalties, epochs=2)


def test_diverged_and_stopped_networks_leave_while_others_finish(monkeypatch):
    replica_counts, run_program = [], CpuProgram.__call__

    def count_and_run(program, state, batches):
        replica_counts.append(batches.replica_count)
        return run_program(program, state, batches)

    monkeypatch.setattr(CpuProgram, "__call__", count_and_run)
    networks = make_networks(sizes=(3, 2))
    optimizers = PerNetwork(SGD(rate) for rate in (0.1, 1e200, 1.7, 0.2))
    with pytest.warns(RuntimeWarning, match=r"indices \[1, 2\]"):
        histories = assert_trains_like_fit(networks, X, Y, optimizer=optimizers, epochs=20)
    assert not histories[1].loss and 2 < len(histories[2].loss) < 20

    replica_counts.clear()
    networks = make_networks(sizes=(3, 2))
    stops = PerNetwork(lambda net, _, n=n: net.epochs_trained == n for n in (1, 2, 2, 9))
    fit_networks(networks, X, Y, None, SGD(0.1), 3, 16, callbacks=stops)
    assert replica_counts == [4, 3, 1]


def test_idle_replicas_are_left_unchanged(monkeypatch):
    monkeypatch.setattr(NumpyBackend, "max_idle_replica_fraction", 0.5)  # As on JAX.
    optimizers = PerNetwork(SGD(rate) for rate in (0.01, 0.3, 1e200, 0.2, 0.005))
    options = {"optimizer": optimizers, "validation": (X[:4], Y[:4]), "patience": 1}
    with pytest.warns(RuntimeWarning, match=r"indices \[2\]"):
        histories = assert_trains_like_fit(make_networks(5, "numpy", (3, 2)), X, Y, **options)
    assert len({len(history.loss) for history in histories}) > 2


@pytest.mark.parametrize("min_threaded_elements", [0, 2**27])
def test_threads_and_long_shuffles_do_not_change_results(min_threaded_elements):
    X_long, Y_long = np.tile(X, (50, 1)), np.tile(Y, (50, 1))
    networks = make_networks(3, sizes=(3, 2), threads=6)
    tuning = {"min_thread_cycles": 1, "min_threaded_replica_elements": min_threaded_elements}
    with override_tuning(**tuning, min_thread_shuffled_rows=4000):
        assert_trains_like_fit(networks, X_long, Y_long, epochs=3, batch_size=200)


class Swish(Activation):
    def __init__(self, slope):
        self.slope = slope

    def __call__(self, xp, z):
        return z / (1 + xp.exp(-self.slope * z))


class Gain(Module):
    def __init__(self, n, offset=0):
        super().__init__(n, n)
        self.offset = offset
        self.add_parameter("gain", (n, 1), 1.0)

    def compute_output(self, xp, x):
        return self.gain * x + self.offset


def make_composed_network(seed, slope=2, offset=0):
    block = Residual([LayerNorm(4), Layer(4, 4, Swish(slope)), Dropout(0.1 * seed)])
    layers = [Embedding(2, 3, 0), Layer(4, 4, "tanh"), block, Gain(4, offset), Layer(2, 4)]
    network = Network(layers, dtype="float64", seed=seed)
    network.layers[1].trainable = False
    return network


def test_composed_networks_with_users_code_and_muon():
    X_codes = np.column_stack([WEIGHTS[0], X[:, 1:]])
    networks = [make_composed_network(seed) for seed in range(3)]
    assert_trains_like_fit(networks, X_codes, Y, optimizer=Muon(0.01), epochs=3)


def test_callbacks_can_edit_and_freeze_one_network():
    def edit_network(network, history):
        network.layers[1].b = network.layers[1].b + len(history.loss)
        network.layers[0].trainable = len(history.loss) != 1

    callbacks = PerNetwork([edit_network, (), edit_network, lambda *_: False])
    assert_trains_like_fit(make_networks(4, "numpy"), X, Y, epochs=3, callbacks=callbacks)


def test_interrupt_leaves_networks_that_resume_exactly():
    def interrupt_fit(network, history):
        if len(history.loss) == 2:
            raise KeyboardInterrupt

    networks, references = make_networks(3, "numpy"), make_networks(3, "numpy")
    options = {"batch_size": 16, "schedule": Cosine(4)}
    with pytest.raises(KeyboardInterrupt):
        fit_networks(networks, X, Y, epochs=4, callbacks=interrupt_fit, **options)
    assert [network.epochs_trained for network in networks] == [2, 1, 1]
    for network, reference in zip(networks, references):
        network.fit(X, Y, epochs=4 - network.epochs_trained, **options)
        reference.fit(X, Y, epochs=4, **options)
        assert_same_state(network, reference)


def test_checkpoints_resume_exactly(tmp_path):
    paths = PerNetwork(tmp_path / f"{index}.safetensors" for index in range(2))
    networks, references = make_networks(2, "numpy"), make_networks(2, "numpy")
    fit_networks(networks, X, Y, epochs=2, batch_size=16, checkpoint=paths)
    resumed = [load(path, backend="numpy") for path in paths.values]
    fit_networks(resumed, X, Y, epochs=1, batch_size=16)
    for network, reference in zip(resumed, references):
        for epoch_count in 2, 1:
            reference.fit(X, Y, epochs=epoch_count, batch_size=16)
        assert_same_state(network, reference)


def test_frames_sparse_rows_and_progress(capsys):
    frame = pd.DataFrame(X, columns=["a", "b", "c"])
    networks = make_networks(4, "numpy")
    networks[0].fit(frame[["c", "a", "b"]], Y, epochs=1)
    weights = PerNetwork(WEIGHTS)
    assert_trains_like_fit(
        networks, frame, Y, sample_weight=weights, validation=(frame, Y), epochs=2
    )

    sparse_X = scipy.sparse.random_array((45, 200), density=0.01, rng=0, format="csr")
    networks = make_networks(2, "numpy", (200, 2))
    assert_trains_like_fit(networks, sparse_X, Y, epochs=2)
    assert_trains_like_fit(networks, sparse_X.toarray(), Y, epochs=2, validation=(sparse_X, Y))
    fit_networks(networks, sparse_X, Y, epochs=3, progress=True)
    assert "6/6" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"optimizer": [Adam()]}, "optimizer needs one value for each of the 2 networks"),
        ({"optimizer": [Adam(), SGD()]}, "of one class"),
        ({"optimizer": LBFGS()}, "cannot use the optimizer LBFGS"),
        ({"X": PerNetwork([X, X])}, "must share X"),
        ({"X": [(X, Y)], "y": None}, "source of chunks"),
        ({"checkpoint": "network.safetensors"}, "distinct paths"),
        ({"l2": PerNetwork([0, -1])}, r"(?s)l2 must be.*networks\[1\]"),
        ({"y": PerNetwork([Y, Y[1:]])}, r"(?s)a row for each.*networks\[1\]"),
        ({"validation": (X, PerNetwork([Y, Y[1:]]))}, r"(?s)validation y.*networks\[1\]"),
        ({"X": np.where(X > 2, np.nan, X)}, "X.*NaN"),
    ],
)
def test_invalid_argument_changes_no_network(arguments, message):
    networks = make_networks(2, "numpy")
    with pytest.raises(ValueError, match=message):
        fit_networks(networks, **{"X": X, "y": Y, **arguments})
    for network, reference in zip(networks, make_networks(2, "numpy")):
        assert_same_state(network, reference)


def test_networks_must_be_distinct_and_alike():
    (network,), composed = make_networks(1), make_composed_network(0)
    for networks, message in [
        (network, "list of at least one Network"),
        ([network, copy.copy(network)], "the same network"),
        ([network, network.to("numpy")], "share a backend"),
        ([network, network.to("llvm", "float32")], "share a backend.*float32"),
        ([network, *make_networks(1, activation="relu")], "share an architecture"),
        ([composed, make_composed_network(1, slope=3)], "share an architecture"),
        ([composed, make_composed_network(1, offset=1)], "share an architecture"),
    ]:
        with pytest.raises(ValueError, match=message):
            fit_networks(networks, X, Y)


@pytest.mark.parametrize("row_count", [2, 37, 2048])
def test_compiled_permutations_equal_numpy(row_count):
    keys = np.random.default_rng(0).integers(2**64, size=9, dtype=np.uint64)
    with override_tuning(min_thread_shuffled_rows=4 * row_count):
        actual = get_backend("llvm").concatenate_permutations(row_count, keys)
    expected = [get_backend("numpy").permutation(row_count, key) for key in keys.tolist()]
    assert np.array_equal(actual, np.concat(expected))


def test_first_epoch_can_diverge_but_large_targets_do_not():
    rows = np.random.default_rng(0).normal(size=(500, 3))
    networks = [Network.from_sizes([3, 8, 1], seed=0, backend="numpy") for _ in range(2)]
    initial = flatten_parameters(networks[1])
    with pytest.warns(RuntimeWarning, match=r"indices \[1\]"):
        fit_networks(networks, rows, rows[:, 0], optimizer=[SGD(0.1), SGD(3)], epochs=1)
    assert np.array_equal(flatten_parameters(networks[1]), initial)
    assert networks[1].fit(rows, 1e9 * rows[:, 0], epochs=1).loss[0] > 1e17


def test_layer_norm_with_custom_activation_is_compared_by_settings():
    def make_network(eps):
        return Network([LayerNorm(3, Snake(), eps), Layer(1, 3)], "numpy", seed=0)

    rows = np.eye(3)
    first, second = fit_networks([make_network(0.1), make_network(0.1)], rows, rows[0], epochs=1)
    assert first.loss == second.loss
    with pytest.raises(ValueError, match="share an architecture"):
        fit_networks([make_network(0.1), make_network(0.2)], rows, rows[0])
