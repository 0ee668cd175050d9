"""The features of columns and of pairs, against direct computations with NumPy and pandas."""

import numpy as np
import pandas as pd
import pytest

import polymlp
from polymlp import TabularClassifier, TabularRegressor
from polymlp.estimators.tabular.date_parts import compute_date_parts
from polymlp.estimators.tabular.encoding import ParsedColumn
from polymlp.estimators.tabular.entity_encoding import EntityHash
from polymlp.estimators.tabular.table_encoder import TableEncoder
from polymlp.estimators.tabular.target_encoding import TargetEncodingData, fit_target_encodings

ROW_COUNT = 1200
HOST = polymlp.get_backend("numpy")


@pytest.fixture
def first_pair_is_selected(monkeypatch):
    function_path = "polymlp.estimators.tabular.table_encoder.select_pairs"
    monkeypatch.setattr(function_path, lambda *arguments: [(0, 1)])


def make_category(name, codes):
    levels = np.array([f"level {code}" for code in range(codes.max() + 1)], object)
    return ParsedColumn(name, "category", codes, levels=levels)


def make_data(rng, folds):
    targets, weights = rng.normal(size=(ROW_COUNT, 1)), rng.uniform(0.5, 2, ROW_COUNT)
    row_folds, is_anonymous = rng.integers(0, 8, ROW_COUNT), rng.random(ROW_COUNT) < 0.3
    return TargetEncodingData(targets, weights, folds, row_folds, is_anonymous)


def test_date_parts_match_pandas():
    seconds = np.random.default_rng(0).integers(-(10**10), 10**10, 2000)
    times = pd.DatetimeIndex([*seconds.astype("M8[s]"), "2000-02-29", "1969-12-31", None])
    since_epoch = (times - pd.Timestamp(0, unit="s")).total_seconds().to_numpy()
    time_of_day = (times - times.normalize()).total_seconds()
    expected = [times.month - 1, times.day - 1, times.day_of_week, time_of_day]
    np.testing.assert_array_equal(compute_date_parts(np, since_epoch), expected)


def test_ranks_match_numpy_interpolation():
    rng = np.random.default_rng(0)
    values = rng.normal(size=ROW_COUNT), rng.integers(0, 4, ROW_COUNT) * 1.0
    columns = [ParsedColumn(index, "number", column) for index, column in enumerate(values)]
    encoder, _ = TableEncoder.fit(HOST, columns, make_data(rng, None))
    new_values = np.append(rng.normal(0, 3, 500), [0, 3, -np.inf, np.inf])
    features = encoder.encode(HOST, len(new_values), [new_values] * 2)
    for ranks, column in zip(features.ranks.T, encoder.columns, strict=True):
        (numerical,) = column.numerical_encoders
        expected = np.interp(new_values, numerical.knots, numerical.ranks)
        np.testing.assert_allclose(ranks, 4 * expected - 2, atol=1e-6)


def test_target_encodings_use_only_other_folds():
    rng = np.random.default_rng(0)
    codes, data = rng.integers(0, 300, ROW_COUNT), make_data(rng, np.arange(ROW_COUNT) % 8)
    data.targets[:, 0] += np.sin(codes)
    is_used = (codes[:, None] == codes) & (data.folds[:, None] != data.folds)
    weights = data.weights * is_used
    means = weights @ data.targets[:, 0] / (weights.sum(axis=1) + 10)
    expected = [means, np.log1p(is_used.sum(axis=1))]
    actual = fit_target_encodings(300, codes, data, has_identifier=False).out_of_fold
    np.testing.assert_allclose(actual, expected, atol=1e-6)


@pytest.mark.usefixtures("first_pair_is_selected")
def test_masked_identifier_is_encoded_as_new_entity_in_pairs_too():
    rng = np.random.default_rng(0)
    entities, products = rng.integers(0, [[50], [3]], (2, ROW_COUNT))
    columns = [make_category("entity", entities), make_category("product", products)]
    data = make_data(rng, entities % 8)
    data.targets[:, 0] += np.sin(entities)
    encoder, features = TableEncoder.fit(HOST, columns, data)
    new_features = encoder.encode(HOST, ROW_COUNT, [np.full(ROW_COUNT, 50), products])
    is_masked = ~features.has_known_entity
    assert is_masked[data.is_anonymous].all()
    assert (features.scaled[is_masked] == new_features.scaled[is_masked]).all()
    assert (features.scaled[~is_masked] != new_features.scaled[~is_masked]).mean() > 0.9
    scaled_mask, _, indicator_mask = encoder.layout.make_column_masks(["entity", "product"])
    assert scaled_mask.tolist() == [[True] * 4, [False, False, True, True]]
    assert indicator_mask.tolist() == [[False] * 3, [True] * 3]


def test_interaction_of_two_categories_is_learned_and_saved(tmp_path):
    rng = np.random.default_rng(0)
    first, second, additive = rng.integers(0, 30, (3, 10_000))
    X = pd.DataFrame({"first": first, "second": second, "additive": additive}, dtype="category")
    y = rng.normal(size=(30, 30))[first, second] + additive % 2 - 0.5
    model = TabularRegressor(0.02, random_state=0).fit(X[:9000], y[:9000])
    assert [pair.names for pair in model.encoder_.pairs] == [("first", "second")]
    model.save(tmp_path / "model")
    assert polymlp.load(tmp_path / "model").score(X[9000:], y[9000:]) > 0.8
    assert abs(model.predict(X[9000:].assign(second=-1, additive=-1))).mean() < 0.3


def test_entities_of_numerical_columns_are_recognized_and_saved(tmp_path):
    rng = np.random.default_rng(0)
    profiles, effects = rng.normal(size=(500, 4)), rng.normal(size=500)
    profiles[::7, 0] = np.nan
    entities = rng.integers(0, 300, ROW_COUNT)
    y = effects[entities] + rng.normal(0, 0.2, ROW_COUNT)
    TabularRegressor(0.1, random_state=0).fit(profiles[entities], y).save(tmp_path / "model")
    model, known = polymlp.load(tmp_path / "model"), np.unique(entities)
    assert model.score(profiles[known], effects[known]) > 0.85
    assert model.score(profiles[300:], effects[300:]) > -0.1  # Nothing predicts a new entity.
    rounded_predictions = model.predict(profiles.astype(np.float32))
    np.testing.assert_allclose(rounded_predictions, model.predict(profiles), atol=1e-4)


@pytest.mark.parametrize("has_identifier", [False, True])
def test_counts_of_outcomes_as_weights_give_rates(has_identifier):
    rng = np.random.default_rng(0)
    cells = pd.DataFrame(rng.normal(size=(300, 3)), columns=["dose", "age", "mass"])
    if has_identifier:
        cells["cell"] = [f"cell {index}" for index in range(len(cells))]
    rates = 0.7 + 0.2 * np.tanh(cells["dose"])
    successes = rng.binomial(50, rates)
    X, y = pd.concat([cells, cells], ignore_index=True), np.repeat([1, 0], len(cells))
    model = TabularClassifier(0.1, random_state=0, backend="numpy")
    model.fit(X, y, np.r_[successes, 50 - successes])
    assert np.abs(model.predict_proba(cells)[:, 1] - rates).mean() < 0.04


def test_entity_keys_distinguish_large_consecutive_integers():
    X = 1e12 + np.arange(6.0)[None]
    keys = EntityHash.fit(X[:, ::2]).compute_keys(np, X)
    assert len(set(keys[::2])) == 3
    assert set(keys[::2]).isdisjoint(keys[1::2])


@pytest.mark.usefixtures("first_pair_is_selected")
def test_compiled_encoder_matches_numpy(monkeypatch):
    monkeypatch.setattr("polymlp.estimators.tabular.table_encoder._BREAK_EVEN_ELEMENTS", 0)
    monkeypatch.setattr("polymlp.estimators.tabular.table_encoder._CHUNK_ELEMENTS", 0)
    rng = np.random.default_rng(0)
    entities, products = rng.integers(0, [[50], [30]], (2, ROW_COUNT))
    times = np.where(products == 0, np.nan, rng.uniform(-1e9, 1e9, ROW_COUNT))
    columns = [make_category("entity", entities), make_category("product", products)]
    columns += [ParsedColumn("time", "date", times), ParsedColumn("flag", "number", entities % 2.0)]
    data = make_data(rng, entities % 8)
    data.targets[:, 0] += np.sin(entities) + np.sin(products)
    encoder, _ = TableEncoder.fit(HOST, columns, data, entity_key=[1, 3])
    assert encoder.entity
    values = [entities + 1, products + 1, 2 * times, columns[-1].values]
    backend = polymlp.get_backend("llvm")
    actual, expected = (encoder.encode(each, ROW_COUNT, values) for each in (backend, HOST))
    assert encoder._calls[backend, len(values)](np.transpose(values))
    for name in "scaled", "ranks", "codes", "has_known_entity":
        np.testing.assert_allclose(getattr(actual, name), getattr(expected, name), atol=1e-6)
