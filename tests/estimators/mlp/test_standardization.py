"""Outliers, sentinels and rounding noise in the MLP estimators' standardization."""

import numpy as np
import pytest
import scipy.sparse
from scipy.special import log_expit, log_softmax

import polymlp
from polymlp import MLPClassifier, MLPRegressor

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
X, X_TEST = np.random.default_rng(0).normal(size=(2, 300, 3))
Y, Y_TEST = X @ [3, -1, 0.5], X_TEST @ [3, -1, 0.5]
SHORT = {"max_iter": 5, "random_state": 0}
OUTLIERS = {
    "one": [999999],
    "negative": [-9999] * 3,
    "both_signs": [999999, -9999, 99999],
    "short_code": [-99] * 2,
    "frequent": [-9999] * 30,
    "typing_errors": [12345.6, 8e5, 3e7],
    "huge": [1e30],
}


def insert_values(array, values):
    """Return a copy with `values` at the start of the first column."""
    result = array.copy()
    result.reshape(len(array), -1)[: len(values), 0] = values
    return result


def compute_raw_output(model, rows):
    hidden = np.maximum(rows @ model.coefs_[0] + model.intercepts_[0], 0)
    return (hidden @ model.coefs_[1] + model.intercepts_[1])[:, 0]


def train_in_batches(rows, targets, batch_size, epoch_count):
    model = MLPRegressor(random_state=0, learning_rate_init=0.005)
    for start in list(range(0, len(rows), batch_size)) * epoch_count:
        model.partial_fit(rows[start : start + batch_size], targets[start : start + batch_size])
    return model


@pytest.mark.parametrize("values", OUTLIERS.values(), ids=OUTLIERS)
def test_feature_outliers_do_not_mask_column(values):
    rows = insert_values(X, values)
    model = MLPRegressor(random_state=0).fit(rows, Y)
    assert model.score(X_TEST, Y_TEST) > 0.93
    assert np.abs(model.predict(rows)).max() < 2 * np.abs(Y).max()
    inliers = rows[len(values) :]
    np.testing.assert_allclose(compute_raw_output(model, inliers), model.predict(inliers))


@pytest.mark.parametrize("storage", ["sparse", "memory_mapped", "float32"])
def test_outlier_result_is_independent_of_storage(storage, tmp_path, monkeypatch):
    rows = np.c_[X + 10, X[:, 0] > 1.2, np.zeros((300, 40))]
    rows[5, 0], rows[6, 3], rows[7, 1] = -9999, 999999, 0
    queries = rows[:20].copy()
    queries[0, 2] = 999999
    expected = MLPRegressor(**SHORT).fit(rows, Y).predict(queries)
    if storage == "memory_mapped":
        monkeypatch.setattr("polymlp.data.lazy._MAX_COPIED_BYTES", 0)
        np.save(tmp_path / "rows.npy", rows)
        rows = np.load(tmp_path / "rows.npy", mmap_mode="r")
    else:
        convert = scipy.sparse.csr_array if storage == "sparse" else np.float32
        rows, queries = convert(rows), convert(queries)
    actual = MLPRegressor(**SHORT).fit(rows, Y).predict(queries)
    np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_outliers_and_noise_on_device_match_host(backend):
    rows = np.c_[insert_values(X, [999999]), (X[:, 0] + X[:, 1]) - X[:, 0] - X[:, 1]]
    queries = np.array([[999999, 0, 0, 1], [0, -9999, 0, 0.0]])
    expected = MLPRegressor(**SHORT).fit(rows, Y).predict(queries)
    model = MLPRegressor(backend=backend, **SHORT).fit(backend.asarray(rows), Y)
    actual = backend.to_numpy(model.predict(backend.asarray(queries)))
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_heavily_weighted_outlier_is_detected():
    weights = insert_values(np.ones(300), [30])
    model = MLPRegressor(random_state=0).fit(insert_values(X, [54321]), Y, weights)
    assert model.score(X_TEST, Y_TEST) > 0.93


@pytest.mark.parametrize(("batch_size", "row_index"), [(30, 0), (30, 200), (3, 200)])
def test_partial_fit_tolerates_sentinels(batch_size, row_index):
    rows, targets = X.copy(), Y.copy()
    rows[row_index, 0], targets[row_index + 1] = 999999, -9999
    model = train_in_batches(rows, targets, batch_size, epoch_count=2 if batch_size < 10 else 15)
    assert model.score(X_TEST, Y_TEST) > 0.93


def test_bounds_expand_with_drifting_batches():
    model = train_in_batches(insert_values(X, [999999]), Y, 30, epoch_count=5)
    for _ in range(3):
        model.partial_fit(X + 500, Y)
    np.testing.assert_allclose(model.predict(X + 500), compute_raw_output(model, X + 500))


def test_informative_sentinel_stays_distinct():
    rows = insert_values(X, [999999] * 30)
    labels = rows[:, 0] == 999999
    model = MLPClassifier(random_state=0, learning_rate_init=0.01).fit(rows, labels)
    assert model.score(rows, labels) > 0.99


def test_sentinel_first_seen_at_prediction_is_imputed():
    model = MLPRegressor(**SHORT).fit(X, Y)
    expected = model.predict([[X[:, 0].mean(), 1, 1]])
    for sentinel in [999999.0, -9999.0] * 15:  # Enough calls to compile the fast path.
        np.testing.assert_allclose(model.predict([[sentinel, 1, 1]]), expected)
    distant = 1e4 * X_TEST
    np.testing.assert_allclose(model.predict(distant), compute_raw_output(model, distant))


def test_clipping_does_not_hide_infinity():
    model = MLPRegressor(**SHORT).fit(insert_values(X, [999999]), Y)
    for _ in range(30):
        with pytest.raises(ValueError, match="infinity"):
            model.predict(np.array([[np.inf, 0, 0]]))


def test_limits_are_saved_and_loaded(tmp_path):
    rows = insert_values(X, [999999])
    model = MLPRegressor(**SHORT).fit(rows, Y)
    model.save(tmp_path / "model")
    loaded = polymlp.load(tmp_path / "model")
    np.testing.assert_allclose(loaded.predict(rows), model.predict(rows))
    for estimator in (model, loaded):
        estimator.partial_fit(rows, Y)
    np.testing.assert_allclose(loaded.predict(rows), model.predict(rows))


@pytest.mark.parametrize(
    "column",
    [
        np.exp(3 * X[:, 0]),
        insert_values(np.zeros(300), np.geomspace(50, 2000, 19)),
        insert_values(np.zeros(300), [999999]),
        insert_values(X[:, 0], np.linspace(1e4, 2e4, 12)),
        insert_values(5000 + 2000 * X[:, 0], [9999]),
    ],
    ids=["heavy_tail", "rarely_nonzero", "flag", "distant_cluster", "sentinel_in_range"],
)
def test_valid_extremes_are_not_clipped_or_dropped(column):
    rows = np.c_[column, X]
    model = MLPRegressor(**SHORT).fit(rows, column)
    assert model.t_ == 5 * 300
    np.testing.assert_allclose(model.predict(rows), compute_raw_output(model, rows))


@pytest.mark.parametrize("values", [[999999], [-9999] * 20, [3.7e5, -2e4]])
def test_target_outliers_are_dropped(values):
    count = len(values)
    model = MLPRegressor(**SHORT).fit(X, insert_values(Y, values))
    expected = MLPRegressor(**SHORT).fit(X[count:], Y[count:])
    np.testing.assert_allclose(model.predict(X_TEST), expected.predict(X_TEST))


def test_validation_target_outlier_is_dropped():
    model = MLPRegressor(**SHORT).fit(X, Y, X_val=X_TEST, y_val=insert_values(Y_TEST, [999999]))
    assert model.validation_scores_[-1] == pytest.approx(model.score(X_TEST[1:], Y_TEST[1:]))


def test_batch_of_only_target_sentinels_is_rejected():
    model = MLPRegressor(**SHORT).fit(X, Y)
    with pytest.raises(ValueError, match="missing-value code such as -9999"):
        model.partial_fit(X[:1], [-9999])


def compute_cancellation(rows):
    return (rows[:, 0] + rows[:, 1]) - rows[:, 0] - rows[:, 1]


NOISE_COLUMNS = {
    "cancellation": compute_cancellation(X),
    "large_operands": compute_cancellation(1e6 * X),
    "float32": compute_cancellation(X.astype(np.float32)),
    "rescaled": compute_cancellation(X) / 3,
    "around_one": (np.exp(X) / np.exp(X).sum(axis=1, keepdims=True)).sum(axis=1) ** 5,
    "sine": np.sin(np.pi * np.arange(300)),
}


@pytest.mark.parametrize("noise", NOISE_COLUMNS.values(), ids=NOISE_COLUMNS)
def test_rounding_noise_is_not_amplified(noise):
    model = MLPRegressor(random_state=0).fit(np.c_[X, noise], Y)
    for shift in (1e-6, -0.5):
        assert model.score(np.c_[X_TEST, noise + shift], Y_TEST) > 0.97


def test_rounding_noise_stays_ignored_across_batches():
    model = train_in_batches(np.c_[X, compute_cancellation(X)], Y, 10, epoch_count=1)
    assert not model.coefs_[0][3].any()


@pytest.mark.parametrize(
    "column",
    [
        1e-15 * X[:, 0],
        1e-15 * np.round(3 * X[:, 0]),
        1e-15 * (X[:, 0] + 100),
        np.float32(40.7 + 2e-4 * X[:, 0]),
    ],
)
def test_column_in_tiny_units_stays_useful(column):
    rows = np.c_[column, X[:, 1:]]
    assert MLPRegressor(random_state=0).fit(rows, Y).score(rows, Y) > 0.97


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("task", ["binary", "multiclass", "multilabel", "one_class"])
def test_log_probabilities_are_finite_and_accurate(task, dtype):
    labels = {"binary": Y > 0, "multiclass": X.argmax(1), "multilabel": X > 0, "one_class": 0 * Y}
    model = MLPClassifier(**SHORT).fit(X.astype(dtype), labels[task])
    np.testing.assert_allclose(
        np.exp(model.predict_log_proba(X)), model.predict_proba(X), atol=1e-6
    )
    logits = model.logits(1e4 * X).astype(float)
    expected = {
        "binary": log_expit(np.c_[-logits, logits]),
        "multiclass": log_softmax(logits, axis=1),
        "multilabel": log_expit(logits),
        "one_class": 0 * logits,
    }
    actual = model.predict_log_proba(1e4 * X)
    assert actual.dtype == dtype
    np.testing.assert_allclose(actual, expected[task], rtol=1e-4, atol=np.finfo(dtype).eps)


@pytest.mark.parametrize(
    "labels", [Y > 0, X.argmax(1), X > 0], ids=["binary", "multiclass", "multilabel"]
)
def test_log_probabilities_stay_on_device(backend, labels):
    rows = backend.asarray(X)
    model = MLPClassifier(backend=backend, **SHORT).fit(rows, labels)
    actual = model.predict_log_proba(rows)
    assert type(actual) is type(rows)
    np.testing.assert_allclose(backend.to_numpy(actual), np.log(model.predict_proba(X)))
