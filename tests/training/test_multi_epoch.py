"""Several epochs per program call, against one epoch per call."""

import gc
import weakref

import numpy as np
import pytest
from problems import make_random_problem, tune_llvm
from strict_backend import StrictBackend

from polymlp import SGD, Activation, DivergenceError, MLPClassifier, MLPRegressor, Network
from polymlp.network import get_model
from polymlp.programs import Batches
from polymlp.schedules import Cosine, Exponential
from polymlp.testing.conformance import SIZES, flatten_parameters, make_classification_data
from polymlp_llvm import LlvmBackend
from polymlp_llvm.runtime import program

X, y = make_classification_data(SIZES, 60)


@pytest.fixture
def run_with_and_without_multi_epoch(monkeypatch):
    """Call a function with multi-epoch calls, which it must use, and then without them."""
    epoch_counts, run_program = [], program.CpuProgram.__call__

    def count_and_run(self, state, batches):
        epoch_counts.append(batches.epoch_count)
        return run_program(self, state, batches)

    def run_both(function):
        multi_epoch_result = function()
        assert max(epoch_counts) > 1
        monkeypatch.setattr(LlvmBackend, "supports_multi_epoch", False)
        return multi_epoch_result, function()

    monkeypatch.setattr(program.CpuProgram, "__call__", count_and_run)
    return run_both


def get_training_state(net):
    state = get_model(net).training_state
    return flatten_parameters(net), state.moments, state.step_count, state.epoch_count


def make_network():
    return Network.from_sizes(SIZES, "tanh", "softmax", seed=0)


@pytest.mark.parametrize("seed", range(16))
def test_random_problems_match_single_epoch_calls_exactly(
    run_with_and_without_multi_epoch, request, seed
):
    tune_llvm(
        request,
        min_thread_cycles=1,
        max_call_cycles=1 if seed % 4 == 0 else 1e9,
        min_partition_cycles=100,
        tensor_parallel_weight_ratio=0 if seed % 3 else np.inf,
    )

    def fit():
        net, X, y, settings = make_random_problem(
            np.random.default_rng(seed), LlvmBackend(threads=2)
        )
        return vars(net.fit(X, y, **settings | {"epochs": 12})), get_training_state(net)

    np.testing.assert_equal(*run_with_and_without_multi_epoch(fit))


@pytest.mark.parametrize("shuffle", [True, False])
@pytest.mark.parametrize(("rows", "batch_size"), [(1, 1), (60, 7), (60, 60), (2500, 128)])
def test_shuffle_dropout_and_schedule_match_single_epoch_calls(
    run_with_and_without_multi_epoch, rows, batch_size, shuffle
):
    settings = {"batch_size": batch_size, "shuffle": shuffle, "dropout": 0.2, "l2": 0.1}

    def fit():
        net, data = make_network(), make_classification_data(SIZES, rows)
        losses = [net.fit(*data, epochs=n, schedule=Cosine(9), **settings).loss for n in (4, 14)]
        return losses, get_training_state(net)

    np.testing.assert_equal(*run_with_and_without_multi_epoch(fit))


@pytest.mark.parametrize("has_validation", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_divergence_keeps_the_last_good_epoch(
    run_with_and_without_multi_epoch, dtype, has_validation
):
    def fit():
        net = Network.from_sizes([1, 1], dtype=dtype, seed=0)
        extreme_row = [[1e18 if dtype == "float32" else 1e153]], [0]  # its loss overflows first
        with pytest.raises(DivergenceError) as error:
            net.fit(
                [[1], [-1]],
                [1, 3],
                None,
                SGD(1.1),
                500,
                validation=extreme_row if has_validation else None,
            )
        assert net.epochs_trained > 5
        return str(error.value), get_training_state(net)

    np.testing.assert_equal(*run_with_and_without_multi_epoch(fit))


@pytest.mark.parametrize("estimator_class", [MLPClassifier, MLPRegressor])
@pytest.mark.parametrize("options", [{}, {"early_stopping": True}, {"solver": "sgd"}])
def test_estimators_stop_at_the_same_epoch(
    run_with_and_without_multi_epoch, estimator_class, options
):
    def fit():
        model = estimator_class(learning_rate_init=0.01, tol=0.01, random_state=0, **options).fit(
            X, y
        )
        assert model.n_iter_ < model.max_iter
        return model.loss_curve_, model.validation_scores_, get_training_state(model.network_)

    np.testing.assert_equal(*run_with_and_without_multi_epoch(fit))


def test_every_epoch_is_checkpointed(run_with_and_without_multi_epoch, monkeypatch):
    def fit():
        saved = []
        monkeypatch.setattr(
            Network, "save", lambda net, path: saved.append(get_training_state(net))
        )
        make_network().fit(X, y, epochs=12, checkpoint="unwritten")
        assert len(saved) == 12
        return saved

    np.testing.assert_equal(*run_with_and_without_multi_epoch(fit))


def test_growing_schedule_raises_divergence_error(run_with_and_without_multi_epoch):
    def fit():
        net = Network.from_sizes([SIZES[0], 1], seed=0)
        net.fit(X, y, None, SGD(1e-3), 3)
        with pytest.raises(DivergenceError):
            net.fit(X, y, None, SGD(1e-3), 10_000, schedule=Exponential(1.1))
        return get_training_state(net)

    np.testing.assert_equal(*run_with_and_without_multi_epoch(fit))


def test_fit_accepts_numpy_uint8_epochs():
    net = make_network()
    net.fit(X, y, epochs=np.uint8(200), batch_size=7)
    assert repr(net.epochs_trained) == "200"


def test_custom_optimizer_may_return_biases_unchanged():
    class WeightsOnly(SGD):
        @staticmethod
        def update(xp, p, g, moments, c):
            return (p, moments) if p.shape[1] == 1 else SGD.update(xp, p, g, moments, c)

    net, reference = make_network(), make_network()
    net.fit(X, y, None, WeightsOnly(0.1), 5, validation=(X, y))
    for _ in range(5):
        reference.fit(X, y, None, WeightsOnly(0.1), 1)
    assert np.array_equal(flatten_parameters(net), flatten_parameters(reference))


def test_callbacks_and_schedules_see_the_previous_epoch():
    net = make_network()
    net.fit(X, y, epochs=12, schedule=lambda time: float(net.epochs_trained < 3))
    reference = make_network()
    reference.fit(X, y, epochs=3)
    assert np.array_equal(flatten_parameters(net), flatten_parameters(reference))

    def reset_weights(net, history):
        for layer, start in zip(net.layers, reference.layers):
            layer.W, layer.b = start.W, start.b

    assert len(set(net.fit(X, y, None, SGD(0.1), 12, callbacks=reset_weights).loss)) == 1


def test_untraceable_step_runs_one_epoch_per_call():
    class Untraceable(Activation):
        def __call__(self, xp, z):
            return np.tanh(np.asarray(z))

        def derivative(self, xp, z, a):
            return 1 - a * a

    net, reference = Network.from_sizes(SIZES, Untraceable(), "softmax", seed=0), make_network()
    with pytest.warns(UserWarning, match="running uncompiled"):
        losses = net.fit(X, y, epochs=12).loss
    np.testing.assert_allclose(losses, reference.fit(X, y, epochs=12).loss, rtol=1e-5)


def test_fit_creates_no_reference_cycle_to_data(request):
    rows = X.copy()
    reference = weakref.ref(rows)
    gc.disable()
    request.addfinalizer(gc.enable)
    make_network().fit(rows, y, epochs=12)
    del rows
    assert reference() is None


class MultiEpochDeviceBackend(StrictBackend):
    """Follows the multi-epoch contract on arrays that cannot be converted to NumPy's."""

    supports_multi_epoch = True
    max_epoch_count = 0

    def compile(self, step):
        run_epoch, xp = super().compile(step), self.xp

        def run_program(state, batches):
            count = batches.epoch_count
            self.max_epoch_count = max(self.max_epoch_count, count)
            if count == 1:
                return run_epoch(state, batches)
            states, losses = [], []
            for epoch, order in enumerate(xp.unstack(xp.reshape(batches.order, (count, -1)))):
                scalars = {
                    name: np.split(value, count)[epoch] if np.ndim(value) else value
                    for name, value in batches.scalars.items()
                }
                state, outputs = run_epoch(
                    state, Batches(batches.data, batches.size, order, scalars)
                )
                states.append(state)
                losses += outputs
            if batches.returns_epoch_states:
                state = [xp.stack(arrays) for arrays in zip(*states)]
            return state, [xp.concat(losses)]

        return run_program


@pytest.mark.parametrize("validation", [None, (X, y)])
def test_device_backend_may_support_multi_epoch_calls(validation):
    backend, reference = MultiEpochDeviceBackend(), make_network()
    net = reference.to(backend)
    options = {"epochs": 4, "batch_size": 32, "dropout": 0.2, "validation": validation}
    actual, expected = net.fit(X, y, **options), reference.fit(X, y, **options)
    assert backend.max_epoch_count == 3
    np.testing.assert_allclose(actual.loss, expected.loss, rtol=1e-5)
    np.testing.assert_allclose(actual.validation_loss, expected.validation_loss, rtol=1e-5)
    np.testing.assert_allclose(flatten_parameters(net), flatten_parameters(reference), atol=1e-5)
