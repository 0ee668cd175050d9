"""Inputs on which other tools silently give a wrong result. Any warning fails a test."""

import tracemalloc

import numpy as np
import pytest
import scipy.sparse
from sklearn.datasets import load_iris, load_wine, make_classification
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import recall_score

from polymlp import DivergenceError, MLPClassifier, MLPRegressor

X = np.random.default_rng(0).standard_normal((200, 3))
y = X @ [1, 2, 3]
SEEDS = range(5)
ignore_convergence = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


@pytest.mark.parametrize("target", [y + 1000, y * 1000, y * 0.001, y * 1e200, y * 1e-200])
@pytest.mark.parametrize("seed", SEEDS)
def test_regression_in_any_units(target, seed):
    errors = (MLPRegressor(random_state=seed).fit(X, target).predict(X) - target) / np.ptp(target)
    assert np.mean(errors**2) < 0.01 * np.var(y / np.ptp(y))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_extreme_and_constant_columns_are_standardized(dtype):
    rare, huge = np.eye(200)[:, :1] * 1e6, X[:, 1:2] * (np.finfo(dtype).max / 100)
    rows = np.hstack([X[:, :1] + 1e4, huge, X[:, 2:] * 1e-30, rare, 0 * rare + 0.1]).astype(dtype)
    model = MLPRegressor(random_state=0).fit(rows, y)
    assert model.score(rows, y) > 0.99
    before = model.predict(rows)
    rows[:, -1] = 1e9  # A column that was constant in training is masked.
    assert np.array_equal(model.predict(rows), before)


@pytest.mark.parametrize("seed", SEEDS)
def test_unscaled_wine_and_iris(seed):
    for (rows, labels), min_accuracy in (
        (load_wine(return_X_y=True), 0.98),
        (load_iris(return_X_y=True), 0.95),
    ):
        assert MLPClassifier(random_state=seed).fit(rows, labels).score(rows, labels) > min_accuracy


@pytest.mark.parametrize("seed", SEEDS)
def test_early_stopping_learns_rare_class(seed):
    rows, labels = make_classification(500, weights=[0.96], flip_y=0, class_sep=2, random_state=0)
    states = []
    model = MLPClassifier(
        early_stopping=True, random_state=seed, callbacks=lambda m: states.append(m.coefs_[0])
    ).fit(rows, labels)
    assert recall_score(labels, model.predict(rows)) > 0.5
    assert np.array_equal(model.coefs_[0], states[np.argmin(model.validation_loss_curve_)])


@pytest.mark.parametrize("seed", SEEDS)
def test_xor_is_solved_or_warns(seed, recwarn):
    rows, labels = [[0, 0], [0, 1], [1, 0], [1, 1]], [0, 1, 1, 0]
    model = MLPClassifier(4, "logistic", max_iter=5000, random_state=seed).fit(rows, labels)
    assert model.score(rows, labels) == 1 or "no better than a constant" in str(
        recwarn.pop().message
    )


def test_max_iter_warns_if_loss_is_still_decreasing():
    with pytest.warns(ConvergenceWarning, match="max_iter=5"):
        MLPRegressor(max_iter=5, random_state=0).fit(X, y)


def test_divergence_raises_and_keeps_last_good_weights():
    model = MLPRegressor(activation="identity", solver="sgd", learning_rate_init=1, random_state=0)
    with pytest.raises(DivergenceError, match="learning rate"):
        model.fit(X, y)
    assert np.isfinite(model.predict(X)).all()
    model.set_params(learning_rate_init=1e-3).fit(X, y)
    with pytest.raises(DivergenceError):
        model.set_params(learning_rate_init=10, warm_start=True).fit(X, y)
    assert model.score(X, y) > 0.99


@pytest.mark.parametrize("target", [-y, 1000 * y + 5000, y / 1000])
def test_warm_start_converges_on_new_targets(target):
    model = MLPRegressor(warm_start=True, random_state=0).fit(X, y)
    assert model.fit(X, target).score(X, target) > 0.98


@ignore_convergence
@pytest.mark.parametrize("solver", ["adam", "sgd"])
def test_ten_partial_fits_equal_ten_epochs(solver):
    settings = {"solver": solver, "batch_size": 32, "dropout": 0.1, "random_state": 0}
    single_call, incremental = (
        MLPRegressor(max_iter=10, **settings).fit(X, y),
        MLPRegressor(**settings),
    )
    for _ in range(10):
        incremental.partial_fit(X, y)
    assert np.array_equal(incremental.predict(X), single_call.predict(X))
    assert incremental.loss_curve_ == single_call.loss_curve_


def test_new_settings_take_effect_or_raise():
    model = MLPRegressor(warm_start=True, random_state=0).partial_fit(X, y)
    before = model.predict(X)
    model.set_params(learning_rate_init=1e-20, backend="numpy").partial_fit(X, y)
    np.testing.assert_allclose(model.predict(X), before, atol=1e-12)
    assert model.network_.backend.name == "numpy"
    for change in ({"hidden_layer_sizes": 5}, {"activation": "tanh"}, {"standardize": False}):
        old_parameters = model.get_params()
        with pytest.raises(ValueError, match="cannot change"):
            model.set_params(**change).fit(X, y)
        model.set_params(**old_parameters)
    with pytest.warns(UserWarning, match="only with solver='sgd'"):
        model.set_params(learning_rate="adaptive").partial_fit(X, y)


def test_partial_fit_resumes_after_early_stopping():
    model = MLPRegressor(early_stopping=True, random_state=0).fit(X, y)
    before = model.predict(X)
    assert not np.array_equal(model.partial_fit(X, y).predict(X), before)


@pytest.mark.parametrize("first_batch_size", [1, 2, 3])
def test_small_first_batch_does_not_freeze_scaling(first_batch_size):
    rows, target = X * [1e4, 1, 1e-4] + 50, 1000 * y
    model = MLPRegressor(random_state=0).partial_fit(
        rows[:first_batch_size], target[:first_batch_size]
    )
    for batch in np.tile(np.arange(200).reshape(-1, 20), (30, 1)):
        model.partial_fit(rows[batch], target[batch])
    assert model.score(rows, target) > 0.99


OUTLIER = 1e6 * np.eye(200)[:, :1]


@pytest.mark.parametrize(
    ("rows", "target"),
    [
        (2 * X + 3, y + 9),
        (X + OUTLIER, y),
        (X, y + OUTLIER[:, 0]),
        (X[:1] + 1e6, [1e6]),
        (100 * X, 100 * y),
    ],
)
def test_rescaling_preserves_trained_predictions(rows, target):
    model = MLPRegressor(random_state=0).fit(X, y)
    before = model.predict(X)
    model.set_params(learning_rate_init=1e-20).partial_fit(rows, target)
    np.testing.assert_allclose(model.predict(X), before, atol=1e-9)


def test_assigned_weights_are_kept_when_scaling_updates():
    trained = MLPRegressor(random_state=0).fit(100 * X, y)
    model = MLPRegressor(random_state=0).partial_fit(X[:1], y[:1])
    model.coefs_, model.intercepts_ = trained.coefs_, trained.intercepts_
    for _ in range(5):
        assert model.partial_fit(100 * X, y).score(100 * X, y) > 0.97


def test_warm_start_on_narrow_subset_keeps_accuracy_elsewhere():
    model, is_in_subset = (
        MLPRegressor(warm_start=True, random_state=0).fit(X, y),
        abs(X[:, 2] - 1) < 0.2,
    )
    assert model.fit(X[is_in_subset], y[is_in_subset]).score(X, y) > 0.97


@pytest.mark.parametrize("loss", ["absolute_error", "huber"])
def test_robust_losses_tolerate_target_outlier(loss):
    model = MLPRegressor(loss, random_state=0).fit(X, y + OUTLIER[:, 0])
    assert model.score(X[1:], y[1:]) > 0.97


def test_float32_inputs_with_targets_beyond_float32_precision():
    rows = X.astype(np.float32)
    assert MLPRegressor(random_state=0).fit(rows, y + 1e9).score(rows, y + 1e9) > 0.99


@ignore_convergence
@pytest.mark.parametrize("uses_partial_fit", [False, True])
def test_sample_weights_apply_at_batch_size_one(uses_partial_fit):
    model = MLPRegressor(hidden_layer_sizes=(), solver="sgd", batch_size=1, tol=0, max_iter=300)
    if uses_partial_fit:
        for target, weight in [(0, 1), (1, 100)] * 300:
            model.partial_fit([[0]], [target], sample_weight=[weight])
    else:
        model.fit([[0], [0]], [0, 1], sample_weight=[1, 100])
    assert model.predict([[0]])[0] == pytest.approx(100 / 101, abs=0.005)
    with pytest.raises(ValueError, match="negative"):
        model.fit(X, y, sample_weight=y)


def test_zero_weight_row_has_no_effect():
    rows, target, weights = np.vstack([X, [1e9] * 3]), [*y, 1e9], [1] * 200 + [0]
    weighted = MLPRegressor(random_state=0).fit(rows, target, sample_weight=weights)
    np.testing.assert_allclose(
        weighted.predict(X), MLPRegressor(random_state=0).fit(X, y).predict(X)
    )


def test_column_vector_target_is_not_broadcast():
    with pytest.warns(UserWarning, match="column-vector"):
        model = MLPRegressor(random_state=0).fit(X, y[:, None])
    assert np.array_equal(model.predict(X), MLPRegressor(random_state=0).fit(X, y).predict(X))


@ignore_convergence
def test_huge_and_integer_inputs_at_prediction():
    model = MLPClassifier(activation="logistic", random_state=0).fit(X.astype("f4"), y > 0)
    p = model.predict_proba((1e5 * X).astype(int))
    assert p.dtype == "float32"
    np.testing.assert_allclose(p.sum(axis=1), 1, atol=1e-6)


def test_one_class():
    model = MLPClassifier().fit(X, ["a"] * 200)
    assert model.predict_proba(X[:2]).tolist() == [[1], [1]]
    assert model.predict(1e3 * X).tolist() == ["a"] * 200


def test_positional_sizes_are_rejected_as_loss():
    with pytest.raises(ValueError, match=r"hidden_layer_sizes=\(10,\)"):
        MLPRegressor((10,)).fit(X, y)


@ignore_convergence
@pytest.mark.parametrize("solver", ["adam", "lbfgs"])
def test_sparse_memory_is_proportional_to_nonzeros(solver):
    rows = scipy.sparse.random_array((5000, 20_000), density=5e-4, rng=0, format="csr")
    tracemalloc.start()
    MLPClassifier(4, solver=solver, max_iter=2).fit(rows, np.arange(5000) % 3).predict(rows)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 60e6  # L-BFGS takes 44 MB itself, and dense rows would take 800 MB.


@pytest.mark.parametrize("solver", ["adam", "lbfgs"])
def test_keyboard_interrupt_propagates_and_leaves_usable_model(solver):
    def interrupt(model):
        if model.n_iter_ == 3:
            raise KeyboardInterrupt

    model = MLPRegressor(solver=solver, callbacks=interrupt, random_state=0)
    with pytest.raises(KeyboardInterrupt):
        model.fit(X, y)
    assert np.mean((model.predict(X) - y) ** 2) / y.var() / 2 < model.loss_curve_[0]
