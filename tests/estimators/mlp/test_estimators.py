import pickle
from unittest.mock import Mock

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
import sklearn
from sklearn.datasets import load_wine
from sklearn.metrics import log_loss, recall_score
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from polymlp import MLPClassifier, MLPRegressor, Network, check_gradients, get_backend
from polymlp.activations import LeakyReLU
from polymlp.data.validation import is_device_array
from polymlp.estimators.mlp.standardizer import Standardizer
from polymlp.estimators.scaling import Scaling
from polymlp.estimators.statistics import compute_statistics
from polymlp.sparse import subtract_offset
from polymlp.testing.conformance import Snake, assert_trains_like_numpy

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
X, y = load_wine(return_X_y=True)
SHORT = {"max_iter": 15, "random_state": 0}


def compute_raw_logits(model, rows):
    for W, b in zip(model.coefs_, model.intercepts_):
        z = rows @ W + b
        rows = np.maximum(z, 0)
    return z


@pytest.mark.parametrize("sizes", [(), (9, 5)])
@pytest.mark.parametrize("loss", ["squared_error", "poisson"])
def test_coefs_apply_to_raw_inputs_and_give_raw_outputs(sizes, loss):
    rows = np.c_[X, np.ones(len(X))]
    model = MLPRegressor(loss, sizes, **SHORT).fit(rows, X[:, [4, 12]])
    z = compute_raw_logits(model, rows)
    np.testing.assert_allclose(model.logits(rows), z)
    np.testing.assert_allclose(model.predict(rows), np.exp(z) if loss == "poisson" else z)
    assert [a.shape[1] for a in model.hidden(rows)] == list(sizes)


def test_coefs_assignment_takes_effect_and_other_edits_raise():
    rows = np.c_[X, np.ones(len(X))]
    model = MLPRegressor(**SHORT).fit(rows, X[:, 12])
    W, b = np.full((14, 100), 0.01), model.intercepts_[0]
    model.coefs_[0] = W
    model.intercepts_ = [b, [7]]
    np.testing.assert_allclose(
        model.predict(2 * rows), np.maximum(2 * rows @ W + b, 0) @ model.coefs_[1][:, 0] + 7
    )
    with pytest.raises(ValueError, match="read-only"):
        model.coefs_[0][0, 0] = 1
    with pytest.raises(TypeError):
        model.coefs_.pop()
    with pytest.raises(ValueError, match="must have the shapes"):
        model.coefs_ = [W]
    model.set_params(learning_rate_init=1e-20).partial_fit(rows, X[:, 12])
    np.testing.assert_allclose(model.coefs_[0], W)


@pytest.mark.parametrize("sparse", [False, True])
def test_statistics_are_weighted_and_merge(sparse):
    rng = np.random.default_rng(0)
    rows = rng.normal(5, 2, (90, 4)) * (rng.random((90, 4)) < [1, 0.5, 0.1, 0])
    counts = rng.integers(1, 4, 90)
    convert = scipy.sparse.csr_array if sparse else np.asarray
    first, second = (
        compute_statistics(get_backend(), convert(rows[part]), counts[part])
        for part in np.s_[:20, 20:]
    )
    statistics, repeated = first.merge(second), rows.repeat(counts, axis=0)
    expected = repeated.mean(axis=0), repeated.std(axis=0), (repeated != 0).mean(axis=0)
    np.testing.assert_allclose(
        (statistics.mean, statistics.std, statistics.nonzero_fraction), expected
    )


@pytest.mark.parametrize("solver", ["adam", "lbfgs"])
@pytest.mark.parametrize("input_type", ["csr", "csc", "coo", "pandas", "polars", "list", "fortran"])
def test_input_type_does_not_change_model(solver, input_type):
    rows = np.c_[X, np.eye(len(X))[:, :3], np.full(len(X), 0.3)]
    names = [f"column {i}" for i in range(rows.shape[1])]
    converted = {
        "pandas": lambda: pd.DataFrame(rows, columns=names),
        "polars": lambda: pl.DataFrame(rows, schema=names),
        "list": rows.tolist,
        "fortran": lambda: np.asfortranarray(rows),
    }.get(input_type, lambda: scipy.sparse.csr_array(rows).asformat(input_type))()
    model, reference = (
        MLPClassifier(solver=solver, batch_size=50, **SHORT).fit(r, y) for r in (converted, rows)
    )
    np.testing.assert_allclose(
        model.predict_proba(converted), reference.predict_proba(rows), atol=1e-7
    )
    if input_type in ("pandas", "polars"):
        assert model.feature_names_in_.tolist() == names
        with pytest.raises(ValueError, match="same order"):
            model.predict(converted[names[::-1]])


@pytest.mark.parametrize("density", [0.04, 0.3])
@pytest.mark.parametrize("solver", ["adam", "lbfgs"])
def test_sparse_predictions_match_dense(solver, density):
    sparse = scipy.sparse.random_array((len(y), 300), density=density, rng=0, format="csr")
    model, reference = (
        MLPClassifier(solver=solver, **SHORT).fit(r, y) for r in (sparse, sparse.toarray())
    )
    for rows in [sparse] + [sparse[:2]] * 30:
        np.testing.assert_allclose(model.logits(rows), reference.logits(rows.toarray()), atol=1e-6)
    np.testing.assert_allclose(model.hidden(sparse), reference.hidden(sparse.toarray()), atol=1e-6)
    sparse.data[-1] = np.nan
    with pytest.raises(ValueError, match=rf"NaN at \[{len(y) - 1}, "):
        model.predict(sparse)


@pytest.mark.parametrize("is_centered", [False, True])
@pytest.mark.parametrize("convert", [scipy.sparse.csr_array, scipy.sparse.csr_matrix])
def test_sparse_scaling_matches_dense_without_mutating_input(convert, is_centered):
    rows = scipy.sparse.random_array((len(y), 300), density=0.05, rng=0).toarray()
    rows[:, 0] += 3 * is_centered
    model, reference = MLPRegressor(random_state=0), MLPRegressor(random_state=0)
    for factor in (1, 100):  # The second is outside the range of the scaling.
        sparse = convert(rows * factor)
        model.partial_fit(sparse, y)
        reference.partial_fit(rows * factor, y)
        np.testing.assert_allclose(
            model.predict(sparse), reference.predict(rows * factor), atol=1e-6
        )
        assert np.array_equal(sparse.toarray(), rows * factor)


@pytest.mark.parametrize("row", [[10, 0, 0], [10, 9, 0], [0, 0, 0], [10, 0, 1], [20, 1, 0]])
def test_scaling_contains_checks_implicit_zeros(row):
    scaling = Scaling(np.array([10.0, 0, 0]), np.array([1, 2, np.inf]))
    is_in_range = row[0] == 10 and not row[2]
    for convert in (np.array, scipy.sparse.csr_array):
        assert scaling.contains(convert([row], dtype=float)) == is_in_range


@pytest.mark.parametrize("max_numpy_entries", [0, 1000])
def test_subtract_offset_matches_dense_subtraction(monkeypatch, max_numpy_entries):
    monkeypatch.setattr("polymlp.sparse._MAX_NUMPY_SUBTRACTION_ENTRIES", max_numpy_entries)
    rng = np.random.default_rng(0)
    for _ in range(200):
        shape = rng.integers(1, 9, 2)
        dense = rng.integers(1, 4, shape) * (rng.random(shape) < rng.random()) * 1.0
        offset = 2.0 * (rng.random(shape[1]) < rng.random())
        rows = scipy.sparse.csr_array(dense)
        result = subtract_offset(rows, offset, np.flatnonzero(offset))
        result.check_format()
        assert np.array_equal(abs(result).toarray(), abs(dense - offset))  # abs sorts in place.
        assert np.array_equal(result.toarray(), dense - offset)
        assert np.array_equal(rows.toarray(), dense)


@pytest.mark.parametrize("width", [4, 400])
def test_duplicate_sparse_entries_sum_without_overflow(width):
    X = scipy.sparse.csr_array((np.int8([100, 100, 1]), [0, 0, 3], [0, 3]), shape=(1, width))
    net = Network.from_sizes([width, 1])
    net.layers[0].W, net.layers[0].b = np.ones((1, width)), [0]
    assert net.predict(X) == 201


@pytest.mark.parametrize("density", [0.05, 0.3])
def test_network_trains_on_sparse_rows(backend, density):
    rows = scipy.sparse.random_array((40, 49), density=density, rng=0)
    net = Network.from_sizes(
        [49, 5, 3], "tanh", "softmax", backend=backend, dtype="float64", seed=0
    )
    reference = net.to("numpy")
    net.fit(rows, y[::4][:40], batch_size=16)
    reference.fit(rows.toarray(), y[::4][:40], batch_size=16)
    np.testing.assert_allclose(net.predict(rows), reference.predict(rows.toarray()))


@pytest.mark.parametrize(
    "labels",
    [
        np.array(["b", "a", "c"])[y],
        np.array([10**12, -5, 0], dtype=object)[y],
        y + 1.0,
        y == 1,
        pd.Series(y).map({0: "x", 1: "y", 2: "z"}).astype("category"),
        pd.Series(y, dtype="Int64"),
        pl.Series(y.astype(str)),
    ],
)
def test_predict_returns_labels_of_any_dtype(labels):
    model = MLPClassifier(random_state=0).fit(X, labels)
    assert model.predict(X).tolist() == list(labels)


@pytest.mark.parametrize("solver", ["sgd", "lbfgs"])
def test_device_arrays_are_fitted_on_their_device(backend, solver):
    backend_argument = "auto" if backend.name in ("cupy", "jax", "torch") else backend
    rows, weights = backend.asarray(X), backend.asarray(y + 1.0)
    for estimator_class, method in ((MLPClassifier, "predict_proba"), (MLPRegressor, "predict")):
        settings = {"solver": solver, "early_stopping": solver == "sgd", **SHORT}
        model = estimator_class(backend=backend_argument, **settings).fit(
            rows, backend.asarray(y), sample_weight=weights
        )
        result, reference = (
            getattr(model, method)(rows),
            estimator_class(**settings).fit(X, y, y + 1),
        )
        assert (model.network_.backend.name, type(result)) == (backend.name, type(rows))
        assert type(pickle.loads(pickle.dumps(model)).predict(rows)) is type(rows)
        result = backend.to_numpy(result) if is_device_array(backend, result) else result
        np.testing.assert_allclose(result, getattr(reference, method)(X), atol=1e-6)
        assert model.score(rows, backend.asarray(y)) == pytest.approx(reference.score(X, y))


def test_class_weights_are_sample_weights():
    is_rare = (y == 2) & (np.arange(len(y)) % 5 == 0)
    class_weighted = MLPClassifier(class_weight={True: 9}, **SHORT).fit(X, is_rare)
    sample_weighted = MLPClassifier(**SHORT).fit(X, is_rare, sample_weight=1 + 8 * is_rare)
    assert np.array_equal(class_weighted.predict_proba(X), sample_weighted.predict_proba(X))
    balanced = MLPClassifier(class_weight="balanced", early_stopping=True, random_state=0)
    assert recall_score(is_rare, balanced.fit(X, is_rare).predict(X)) > 0.8


def test_explicit_validation_set_is_scored_each_epoch():
    model = MLPClassifier(**SHORT).fit(X[::2], y[::2], X_val=X[1::2], y_val=y[1::2])
    assert len(model.validation_loss_curve_) == len(model.validation_scores_) == 15
    assert model.validation_loss_curve_[-1] == pytest.approx(
        log_loss(y[1::2], model.predict_proba(X[1::2]))
    )
    assert model.validation_scores_[-1] == pytest.approx(model.score(X[1::2], y[1::2]))


@pytest.mark.parametrize("solver", ["adam", "lbfgs"])
def test_callback_stops_fit_with_custom_activation(solver):
    model = MLPClassifier(activation=Snake(), solver=solver, callbacks=lambda m: m.n_iter_ == 4)
    assert model.fit(X, y).n_iter_ == len(model.loss_curve_) == 4


def test_adaptive_schedule_divides_rate_until_minimum():
    model = MLPRegressor(solver="sgd", learning_rate="adaptive", tol=1e9, n_iter_no_change=1)
    assert model.fit(X, y).n_iter_ == 1 + 2 * 6  # 1e-3 / 5⁵ is the first rate below 1e-6


@pytest.mark.parametrize("loss", ["absolute_error", "huber", "quantile", "poisson"])
def test_additional_losses_pass_gradient_check(backend, loss):
    output = "exp" if loss == "poisson" else None
    net = Network.from_sizes([2, 5, 2], "tanh", output, backend=backend, dtype="float64", seed=0)
    rows, target = X[:20, 5:7], np.round(X[:20, 7:9], 0) + 0.3 * (loss != "poisson")
    assert check_gradients(net, rows, target, loss) < 1e-6
    assert_trains_like_numpy(net, rows, target, loss=loss)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"loss": "absolute_error"}, 50),
        ({"loss": "quantile", "quantile": 0.9}, 90),
        ({"loss": "huber", "delta": 1e-4}, 50),
    ],
)
def test_robust_losses_find_their_quantile(settings, expected):
    target = np.r_[np.arange(100.0), 300]
    model = MLPRegressor(
        hidden_layer_sizes=(), tol=0, max_iter=3000, learning_rate_init=0.003, **settings
    )
    assert model.fit(np.ones((101, 1)), target).predict([[1]])[0] == pytest.approx(
        expected, abs=1.5
    )


def test_invalid_input_leaves_fitted_model_unchanged():
    model = MLPClassifier(**SHORT).fit(X, y)
    before = model.predict_proba(X)
    for rows, labels in (
        (X[:, :3] * np.nan, y),
        (X[:, :3], y + 0.5),
        (X, [None, *y[1:]]),
        (X, y[1:]),
    ):
        with pytest.raises(ValueError, match=r"NaN|label|inconsistent"):
            model.fit(rows, labels)
    with pytest.raises(ValueError, match="outside classes_"):
        model.partial_fit(100 * X, y + 1)
    assert np.array_equal(model.predict_proba(X), before)


def test_unpickled_model_resumes_training_identically():
    model = MLPClassifier(dropout=0.2, batch_size=32, **SHORT).fit(X, y)
    reference = pickle.loads(pickle.dumps(model))
    assert np.array_equal(reference.partial_fit(X, y).logits(X), model.partial_fit(X, y).logits(X))


def test_parallel_grid_search_over_a_pipeline_with_routed_weights():
    with sklearn.config_context(enable_metadata_routing=True):
        model = MLPClassifier(random_state=0).set_fit_request(sample_weight=True)
        scaler = StandardScaler().set_fit_request(sample_weight=False)
        pipeline = make_pipeline(scaler, model.set_score_request(sample_weight=True))
        search = GridSearchCV(pipeline, {"mlpclassifier__alpha": [1e-4, 1e4]}, n_jobs=2)
        search.fit(X, y, sample_weight=1.0 * (y < 2))
    assert search.best_params_ == {"mlpclassifier__alpha": 1e-4}
    assert 2 not in search.predict(X)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int16", "float16", ">f8"])
@pytest.mark.parametrize("early_stopping", [False, True])
def test_large_arrays_are_scaled_lazily_to_the_same_result(monkeypatch, dtype, early_stopping):
    rng = np.random.default_rng(0)
    X = (rng.normal(size=(300, 4)) * [1, 30, 5, 0] + 100).astype(dtype)
    y = X[:, 0] + X[:, 1] / 30.0

    def fit_and_predict():
        model = MLPRegressor(max_iter=5, random_state=0, early_stopping=early_stopping).fit(X, y)
        return model.partial_fit(X + 200, y).predict(X)

    expected = fit_and_predict()
    monkeypatch.setattr("polymlp.data.lazy._MAX_COPIED_BYTES", 0)
    np.testing.assert_allclose(fit_and_predict(), expected, rtol=1e-5)


def test_sparse_fit_updates_existing_weight_view():
    net, X = Network.from_sizes([20, 3], seed=0), scipy.sparse.eye_array(20).tocsr()
    reference, row = net.to("numpy"), net.layers[0].W[0]
    for network in (net, reference):
        network.fit(X, np.ones((20, 3)))
    np.testing.assert_allclose(row, reference.layers[0].W[0], atol=1e-7)
    assert reference.layers[0].W.flags.f_contiguous  # Without a view, W may change its layout.


def test_interrupt_after_rescaling_restores_model(monkeypatch):
    X = np.random.default_rng(0).normal(size=(50, 3))
    model = MLPRegressor(max_iter=5).fit(X, X[:, 0])
    before = model.predict(X)
    monkeypatch.setattr(Standardizer, "transform", Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        model.partial_fit(X * 1e4 + 1e5, X[:, 0])
    assert np.array_equal(model.predict(X), before)


def test_partial_fit_rejects_changed_activation_slope():
    X = np.random.default_rng(0).normal(size=(50, 3))
    model = MLPRegressor(activation=LeakyReLU(0.1)).partial_fit(X, X[:, 0])
    model.set_params(activation=LeakyReLU(0.1)).partial_fit(X, X[:, 0])
    with pytest.raises(ValueError, match=r"activation cannot change from .*0\.1.* to .*0\.3"):
        model.set_params(activation=LeakyReLU(0.3)).partial_fit(X, X[:, 0])


@pytest.mark.parametrize("estimator_class", [MLPClassifier, MLPRegressor])
@pytest.mark.parametrize("solver", ["adam", "lbfgs"])
def test_warnings_point_to_caller_of_fit(estimator_class, solver):
    model = estimator_class(solver=solver, learning_rate="adaptive", max_iter=1, random_state=0)
    with pytest.warns(UserWarning) as caught:
        model.fit(np.ones_like(X), y)
    assert [warning.filename for warning in caught] == [__file__] * 2


def test_callback_iterator_is_rejected():
    with pytest.raises(ValueError, match="not an iterator"):
        MLPClassifier(callbacks=iter([print])).fit(X, y)


def test_linear_model_has_no_hidden_activations():
    model = MLPClassifier((), max_iter=1).fit(X, y)
    assert [model.hidden(X) for _ in range(30)] == [[]] * 30


def test_sparse_fit_keeps_view_of_unpickled_weights():
    net = pickle.loads(pickle.dumps(Network.from_sizes([20, 3]), protocol=5))
    view = net.layers[0].W.T
    net.fit(scipy.sparse.eye_array(20).tocsr(), np.ones((20, 3)))
    view[:] = 0
    assert not net.layers[0].W.any()


def test_wide_sparse_batches_need_no_dense_memory():
    rows = scipy.sparse.eye_array(2**16, 2**20, format="csr")
    net = Network.from_sizes([2**20, 1], seed=0)
    losses = net.fit(rows, np.ones(2**16), epochs=2, batch_size=2**16).loss
    assert losses[1] < losses[0]


@pytest.mark.parametrize("convert", [np.array, pd.DataFrame, scipy.sparse.csr_array])
def test_infinity_in_constant_column_is_reported(convert):
    rows = np.c_[X, np.zeros(len(X))]
    model = MLPClassifier(**SHORT).fit(convert(rows), y)
    rows[2, -1] = np.inf
    with pytest.raises(ValueError, match=r"infinity at \[2, 13\]"):
        model.predict(convert(rows))


@pytest.mark.parametrize("estimator_class", [MLPClassifier, MLPRegressor])
def test_fitted_attributes_are_absent_before_fit(estimator_class):
    model = estimator_class(max_iter=1)
    names = "coefs_", "n_iter_", "t_", "loss_", "loss_curve_", "best_loss_", "validation_scores_"
    assert not any(hasattr(model, name) for name in names)
    model.fit(X, y)
    assert all(hasattr(model, name) for name in names)
