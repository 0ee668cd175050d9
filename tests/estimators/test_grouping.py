"""Related rows share a fold, and unrelated rows do not."""

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from scipy.sparse import csr_array
from sklearn.metrics import log_loss

import polymlp
from polymlp import MLPClassifier, TabularClassifier, TabularRegressor, get_backend
from polymlp.estimators.grouping.detection import find_row_groups
from polymlp.estimators.grouping.splitting import assign_stratified_folds
from polymlp.estimators.mlp.validation_split import split_validation
from polymlp.estimators.validation import ValidatedData


def make_entity_table(evidence, entity_count=200, repeat_count=6, seed=0):
    """Return X, a label that is constant for each entity, and each row's entity."""
    rng = np.random.default_rng(seed)
    static = rng.normal(size=(entity_count, 6))
    y = rng.random(entity_count) < 1 / (1 + np.exp(-1.5 * static[:, 0]))
    entities = np.repeat(np.arange(entity_count), repeat_count)
    entities = entities if evidence == "runs" else rng.permutation(entities)
    values = static[entities]
    if evidence == "coarse":
        values = np.round(values * [8, 1, 0.5, 1, 2, 1])
    elif evidence == "discrete":
        values = np.round(1.5 * values)
    elif evidence not in ("static", "duplicates"):
        values += rng.normal(0, 0.2, values.shape)
    X = pd.DataFrame(values).add_prefix("x")
    if evidence != "duplicates":
        X["varying"] = rng.normal(size=len(X))
    if evidence == "identifier":
        X["customer"] = entities + entity_count * seed
    return X, y[entities], entities


@pytest.mark.parametrize(
    "evidence", ["duplicates", "static", "coarse", "discrete", "identifier", "runs"]
)
def test_entities_are_detected(evidence):
    X, y, entities = make_entity_table(evidence)
    groups = find_row_groups(list(X.to_numpy(float).T), y, True).related
    assert pd.Series(groups).groupby(entities).nunique().mean() < 1.02
    assert np.bincount(groups).max() < len(y) / 8


@pytest.mark.parametrize("layout", ["shuffled", "by_feature", "by_target", "rounded", "discrete"])
def test_independent_rows_are_not_grouped(layout):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2000, 4)) + rng.normal(size=(2000, 1))
    X = {"rounded": X.round(1), "discrete": rng.integers(0, 3, X.shape)}.get(layout, X)
    y = (X.sum(axis=1) + rng.normal(size=2000)).round()
    keys = {"by_feature": X[:, 0], "by_target": y}
    order = np.argsort(keys.get(layout, np.arange(2000)), kind="stable")
    assert find_row_groups(list(X[order].T), y[order], False).related is None


def test_folds_keep_groups_whole_and_strata_even():
    _, y, entities = make_entity_table("static")
    folds = assign_stratified_folds(y.astype(int), entities, 8, np.random.default_rng(0))
    assert (pd.Series(folds).groupby(entities).nunique() == 1).all()
    assert np.ptp(np.bincount(folds, y)) <= 6


@pytest.mark.parametrize("evidence", ["static", "identifier", "runs", "groups", "validation"])
def test_predictions_for_new_entities_outperform_base_rate(evidence):
    X, y, entities = make_entity_table(evidence)
    X_val, y_val, _ = make_entity_table(evidence, 300, 1, seed=1)
    X_test, y_test, _ = make_entity_table(evidence, 2000, 1, seed=2)
    arguments = {"groups": {"groups": entities}, "validation": {"X_val": X_val, "y_val": y_val}}
    model = TabularClassifier(0.25, random_state=0).fit(X, y, **arguments.get(evidence, {}))
    assert log_loss(y_test, model.predict_proba(X_test)) < 0.63  # the base rate gives 0.69


def test_intervals_cover_known_and_new_entities():
    rng = np.random.default_rng(0)
    stores, x = rng.integers(0, 400, 6000), rng.normal(size=6000)
    stores[5000:] = np.arange(400, 1400)
    y = 2 * rng.normal(size=1400)[stores] + x + rng.normal(0, 0.5, 6000)
    X = pd.DataFrame({"store": [f"S{store}" for store in stores], "x": x})
    model = TabularRegressor(0.25, random_state=0).fit(X[:4000], y[:4000])
    low, high = model.predict_quantiles(X, [0.05, 0.95]).T
    is_covered = (low <= y) & (y <= high)
    assert is_covered[4000:5000].mean() == pytest.approx(0.9, abs=0.06)
    assert is_covered[5000:].mean() == pytest.approx(0.9, abs=0.06)
    assert model.score(X[4000:5000], y[4000:5000]) > 0.9


def make_store_table(stores, seed):
    """Return rows whose target has an offset for each store, and a larger effect of `x`."""
    latitudes, longitudes, offsets = np.random.default_rng(0).normal(size=(3, 2000))
    rng = np.random.default_rng(seed)
    x = rng.normal(size=len(stores))
    X = pd.DataFrame({"latitude": latitudes[stores], "longitude": longitudes[stores], "x": x})
    return X, 3 * x + offsets[stores] + rng.normal(0, 0.2, len(stores))


def test_known_and_new_entities_have_separate_checkpoints(tmp_path):
    known_stores, new_stores = np.arange(1500) % 100, np.arange(100, 2000)
    model = TabularRegressor(0.25, random_state=0).fit(*make_store_table(known_stores, 1))
    X, y = make_store_table(np.concat([known_stores, new_stores]), 2)
    predictions = model.predict(X)
    known_errors, new_errors = np.split((predictions - y) ** 2, [len(known_stores)])
    assert known_errors.mean() < 0.2  # The offsets have variance 1, and the noise 0.04.
    assert new_errors.mean() < 1.3

    rows = [0, len(y) - 1]
    for _ in range(3):  # The last call is compiled.
        np.testing.assert_allclose(model.predict(X.iloc[rows]), predictions[rows], atol=1e-4)
    polymlp.export_onnx(model, tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    (exported,) = session.run(["output"], {name: X[name].to_numpy() for name in X})
    np.testing.assert_allclose(exported, predictions, atol=1e-4)
    model.save(tmp_path / "model.safetensors")
    np.testing.assert_array_equal(
        polymlp.load(tmp_path / "model.safetensors").predict(X), predictions
    )


def test_validation_set_calibrates_quantiles():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2000, 2))
    y = X[:, 0] + rng.normal(size=2000) * np.where(np.arange(2000) < 500, 0.5, 1)
    model = TabularRegressor(0.1, random_state=0)
    model.fit(X[:500], y[:500], X_val=X[500:1200], y_val=y[500:1200])
    is_below = y[1200:] <= model.predict_quantiles(X[1200:], 0.9)
    assert is_below.mean() == pytest.approx(0.9, abs=0.04)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"groups": [1, 2]}, r"groups must have shape \(4,\)"),
        ({"groups": ["a"] * 4}, "groups has one distinct value"),
        ({"X_val": np.eye(4)}, "together"),
        ({"X_val": np.eye(4), "y_val": [0, 1, 2, 0]}, r"y_val.*training lacks: \[2\]"),
        ({"X_val": np.eye(3), "y_val": [0, 1, 0]}, "X_val.*3 features"),
    ],
)
def test_fit_rejects_invalid_groups_and_validation(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        TabularClassifier().fit(np.eye(4), [0, 1, 0, 1], **arguments)


@pytest.mark.parametrize("layout", ["narrow", "wide", "sparse"])
@pytest.mark.parametrize("evidence", ["duplicates", "static"])
def test_early_stopping_split_keeps_entities_whole(evidence, layout):
    X, y, entities = make_entity_table(evidence)
    X = X.to_numpy() if layout == "narrow" else np.repeat(X.to_numpy(), 9, axis=1)
    X = csr_array(X) if layout == "sparse" else X
    # The weights only pass through, so they can carry each row's entity.
    data, rng = ValidatedData(X, y, entities), np.random.RandomState(0)
    training, validation = split_validation(get_backend(), data, y.astype(int), 0.1, rng)
    assert set(training.weights).isdisjoint(validation.weights)
    assert len(validation.weights) == pytest.approx(len(y) / 10, abs=12)


def test_mlp_early_stopping_outperforms_base_rate_on_new_entities():
    X, y, _ = make_entity_table("static")
    X_test, y_test, _ = make_entity_table("static", 2000, 1, seed=2)
    model = MLPClassifier(early_stopping=True, learning_rate_init=0.01, random_state=0).fit(X, y)
    assert log_loss(y_test, model.predict_proba(X_test)) < 0.65
