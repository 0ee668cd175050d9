"""The tabular estimators, on raw tables of mixed types."""

import datetime
import pickle
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy.stats import norm
from sklearn.exceptions import NotFittedError
from sklearn.metrics import log_loss
from sklearn.utils.estimator_checks import parametrize_with_checks

import polymlp
from polymlp import TabularClassifier, TabularRegressor
from polymlp.ensemble import EnsembleConfig
from polymlp.estimators.tabular.prediction import get_predictor

LOW_EFFORT = {"effort": 0.1, "random_state": 0}


def make_mixed_type_table(row_count=400, seed=0):
    """Return a dict of columns, and a target that depends on most of them.

    The format 1 fixtures were trained on these column names.
    """
    rng = np.random.default_rng(seed)
    size, color_codes, days = (
        rng.lognormal(size=row_count),
        rng.integers(0, 3, row_count),
        rng.integers(0, 700, row_count),
    )
    is_missing, flag = rng.random(row_count) < 0.2, rng.random(row_count) < 0.5
    columns = {
        "size": [None if is_null else value for is_null, value in zip(is_missing, size.tolist())],
        "count": rng.integers(0, 9, row_count).tolist(),
        "flag": flag.tolist(),
        "colour": [["red", "blue", None][code] for code in color_codes],
        "day": [datetime.date(2024, 1, 1) + datetime.timedelta(d) for d in days.tolist()],
        "constant": [7] * row_count,
        "empty": [None] * row_count,
        "id": [f"row-{seed}-{i}" for i in range(row_count)],
    }
    return columns, np.where(is_missing, 3, np.log(size)) + 2 * color_codes - flag + 2 * (
        days % 7 >= 5
    )


@pytest.fixture(scope="module")
def regressor():
    columns, y = make_mixed_type_table()
    return TabularRegressor(**LOW_EFFORT).fit(pd.DataFrame(columns), y)


def test_mixed_type_table_needs_no_preprocessing(regressor):
    columns, y = make_mixed_type_table(seed=1)
    assert regressor.score(pd.DataFrame(columns), y) > 0.93
    kinds = ["number"] * 3 + ["category", "date", "ignored", "ignored", "ignored"]
    assert list(regressor.column_kinds_.values()) == kinds


CONVERTERS = {
    "polars": pl.DataFrame,
    "dict": dict,
    "lists": lambda columns: [list(row) for row in zip(*columns.values())],
    "objects": lambda columns: pd.DataFrame(columns).to_numpy(),
    "nullable": lambda columns: pd.DataFrame(columns).convert_dtypes(),
    "typed": lambda columns: pd.DataFrame(columns).astype(
        {"colour": "category", "day": "datetime64[ns]"}
    ),
    "arrow": pa.table,
    "record batch": pa.record_batch,
    "lazy": pl.LazyFrame,
    "records": lambda columns: [dict(zip(columns, row)) for row in zip(*columns.values())],
    "series": lambda columns: [row for _, row in pd.DataFrame(columns).iterrows()],
    "text": lambda columns: (
        {k: ["" if v is None else f" {v} " for v in columns[k]] for k in columns}
        | {"flag": columns["flag"]}
    ),
}


@pytest.mark.parametrize("table_type", CONVERTERS)
def test_table_type_does_not_change_model(regressor, table_type):
    (columns, y), (new, _) = make_mixed_type_table(), make_mixed_type_table(50, seed=1)
    expected = regressor.predict(pd.DataFrame(new))
    model = TabularRegressor(**LOW_EFFORT).fit(CONVERTERS[table_type](columns), y.tolist())
    np.testing.assert_allclose(model.predict(pd.DataFrame(new)), expected, rtol=1e-12)
    np.testing.assert_allclose(regressor.predict(CONVERTERS[table_type](new)), expected, rtol=1e-12)


def test_columns_are_matched_by_name_and_rows_are_independent(regressor):
    X = pd.DataFrame(make_mixed_type_table(50, seed=1)[0])
    expected = regressor.predict(X)
    assert np.array_equal(regressor.predict(X.iloc[:, ::-1].assign(extra=1)), expected)
    np.testing.assert_allclose(regressor.predict(X[7:8]), expected[7:8], rtol=1e-5)
    assert np.array_equal(regressor.predict(X.rename(columns=str.upper)), expected)
    assert np.array_equal(regressor.predict(X.drop(columns=["id", "empty"])), expected)
    for row in (X.iloc[7, ::-1], X.iloc[7].to_dict(), [*X[7:8].itertuples()]):
        np.testing.assert_allclose(regressor.predict(row), expected[7:8], rtol=1e-5)
    with pytest.raises(ValueError, match=r"lacks columns.*colour"):
        regressor.predict(X.drop(columns="colour"))
    with pytest.raises(ValueError, match=r"'count' was trained on as numbers.*'many'"):
        regressor.predict(X.assign(count="many"))
    with pytest.raises(ValueError, match=r"'colour' was trained on as text.*holds '1'"):
        regressor.predict(X.assign(colour=1))


def test_unseen_values_give_predictions_near_mean(regressor):
    X = pd.DataFrame(make_mixed_type_table(200, seed=1)[0])
    mean = regressor.predict(X).mean()
    assert abs(regressor.predict(X.assign(colour="green")).mean() - mean) < 0.4
    assert abs(regressor.predict(X.assign(count=np.nan, day=None)).mean() - mean) < 0.8
    infinite, large = (regressor.predict(X.assign(size=size)) for size in (np.inf, 1e3))
    assert np.array_equal(infinite, large)


def test_ambiguous_column_is_rejected_unless_declared():
    X, y = pd.DataFrame({"day": ["01/02/2024", "03/04/2024"] * 2}), np.arange(4)
    with pytest.raises(ValueError, match=r"column 'day' looks like.*'01/02/2024'"):
        TabularRegressor().fit(X, y)
    model = TabularRegressor(0.001, categorical=["day"], backend="numpy").fit(X, y)
    assert model.column_kinds_ == {"day": "category"}


def test_free_text_column_is_dropped_with_warning():
    X, y = (
        pd.DataFrame({"note": [f"the call with {i} went well" for i in range(40)]}),
        np.arange(40),
    )
    model = TabularRegressor(0.001, backend="numpy")
    with pytest.raises(ValueError, match=r"no usable column.*note"):
        model.fit(X, y)
    with pytest.warns(UserWarning, match="'note' holds free text"):
        model.fit(X.assign(x=y), y)
    assert model.column_kinds_ == {"note": "ignored", "x": "number"}


def test_empty_rows_and_text_targets_give_the_same_model(regressor):
    columns, y = make_mixed_type_table()
    X = pd.DataFrame({name: [None, *cells, " "] for name, cells in columns.items()})
    model = TabularRegressor(**LOW_EFFORT).fit(X, [None, *(f" {value}" for value in y), ""])
    np.testing.assert_allclose(model.predict(columns), regressor.predict(columns), rtol=1e-12)


def test_reordered_series_are_matched_or_rejected():
    X = pd.DataFrame(np.random.default_rng(0).normal(size=(20, 2)))
    model = TabularRegressor(0.001, backend="numpy").fit(X, X[0])
    assert np.array_equal(model.predict([row[::-1] for _, row in X.iterrows()]), model.predict(X))
    with pytest.raises(ValueError, match="different orders"):
        model.predict({0: X[0][::-1], 1: X[1]})


@pytest.mark.parametrize("estimator_class", [TabularClassifier, TabularRegressor])
def test_target_columns_are_matched_by_name(estimator_class):
    X = np.random.default_rng(0).normal(size=(60, 2))
    y = pd.DataFrame(1 * (X > 0), columns=["a", "b"])
    expected, actual = (
        estimator_class(0.01, random_state=0, backend="numpy").fit(X, y, X_val=X, y_val=y[names])
        for names in (["a", "b"], ["b", "a"])
    )
    assert np.array_equal(actual.predict(X), expected.predict(X))
    assert actual.score(X, y[["b", "a"]]) == expected.score(X, y)


def test_total_row_is_rejected():
    table = np.random.default_rng(0).uniform(size=(30, 3))
    table = np.vstack([table, table.sum(axis=0)])
    with pytest.raises(ValueError, match="total of the others"):
        TabularRegressor().fit(table[:, 1:], table[:, 0])


@pytest.mark.parametrize(
    ("labels", "cause"),
    [(["a", "b", np.nan], "missing"), (["a", "b", " "], "missing"), (["yes", "Yes", "no"], "case")],
)
def test_missing_or_respelled_label_is_rejected(labels, cause):
    with pytest.raises(ValueError, match=cause):
        TabularClassifier().fit(np.eye(6), labels * 2)


@pytest.mark.parametrize(
    ("cells", "kind"),
    [
        (["07", "8", "120"], "number"),
        (["13:45:00", "09:30"], "duration"),
        (pd.to_timedelta([1, 2], "D"), "duration"),
        (["2020-01", "2020-02"], "date"),
        (pd.period_range("2020", periods=3), "date"),
    ],
)
def test_column_kind_is_inferred_and_enforced(cells, kind):
    model = TabularRegressor(0.001, backend="numpy").fit(
        pd.DataFrame({"x": cells}), range(len(cells))
    )
    assert model.column_kinds_ == {"x": kind}
    with pytest.raises(ValueError, match="was trained on as"):
        model.predict({"x": ["one"] if kind == "number" else [1]})


@pytest.mark.parametrize(
    ("training_cells", "cells"),
    [
        (["02139", "90210"], [2139, 90210.0]),
        (["false", "TRUE"], [False, True]),
        (pd.to_datetime(["2020-01-01", "2020-01-02"]), [datetime.date(2020, 1, 1), "2020-01-02"]),
        ([2**60, 2**60 + 1], pd.array([2**60, 2**60 + 1, None], "Int64")),
    ],
)
def test_category_is_matched_across_dtypes(training_cells, cells, tmp_path):
    X = pd.DataFrame({"x": list(training_cells) * 20})
    TabularRegressor(**LOW_EFFORT, categorical=X.columns).fit(X, [0, 1] * 20).save(
        tmp_path / "model"
    )
    predictions = polymlp.load(tmp_path / "model").predict(pd.DataFrame({"x": cells}))
    np.testing.assert_allclose(predictions[:2], [0, 1], atol=0.15)


def test_high_cardinality_category_is_learned_without_overfitting():
    rng = np.random.default_rng(0)
    effects, (shop, noise) = rng.normal(size=2000), rng.integers(0, 2000, (2, 16000))
    X = pd.DataFrame({"shop": shop, "noise": noise}, dtype="category")
    y = effects[shop] + rng.normal(0, 0.3, 16000)
    model = TabularRegressor(0.02, random_state=0).fit(X[:14000], y[:14000])
    assert model.score(X[14000:], y[14000:]) > 0.85


def test_probabilities_are_calibrated_with_rare_and_singleton_classes():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(6000, 3))
    p = 1 / (1 + np.exp(4 - 2 * X[:, 0]))
    y = np.where(rng.random(6000) < p, "rare", "usual")
    y[0] = "once"
    model = TabularClassifier(**LOW_EFFORT).fit(X[:3000], y[:3000])
    assert model.classes_.tolist() == ["once", "rare", "usual"]
    loss = log_loss(y[3000:], model.predict_proba(X[3000:]), labels=model.classes_)
    assert loss < 1.08 * log_loss(y[3000:] == "rare", p[3000:])


def test_multioutput_classification():
    X = np.random.default_rng(0).normal(size=(600, 3))
    y = np.stack([X[:, 0] > 0, np.digitize(X[:, 1], [-0.5, 0.5])], axis=1)
    model = TabularClassifier(**LOW_EFFORT).fit(X[:400], y[:400])
    assert [p.shape for p in model.predict_proba(X)] == [(600, 2), (600, 3)]
    assert model.score(X[400:], y[400:]) > 0.9


def test_quantiles_match_noise_of_skewed_targets():
    rng, levels = np.random.default_rng(0), [0.05, 0.5, 0.95]
    X = rng.uniform(0, 1, (6000, 3))

    def make_targets(noise):
        return np.stack([1e6 * np.exp(X[:, 0] + 0.5 * noise), X[:, 1] * noise], axis=1)

    y = make_targets(rng.normal(size=6000))
    model = TabularRegressor(**LOW_EFFORT).fit(X[:4000], y[:4000])
    actual, expected = (
        model.predict_quantiles(X, levels),
        np.dstack([*map(make_targets, norm.ppf(levels))]),
    )
    assert (np.diff(actual) >= 0).all()
    np.testing.assert_allclose(
        (y[..., None] <= actual)[4000:].mean(axis=0), [levels] * 2, atol=0.03
    )
    # The second is 0.18 to 0.26 with the seed or the rounding, and 0.5 for a constant width.
    assert (np.abs(actual - expected).mean(axis=(0, 2)) / y.std(axis=0) < [0.15, 0.32]).all()
    assert np.array_equal(model.predict_quantiles(X, 0.5), actual[..., 1])


def test_sample_weights():
    X, y = np.tile(np.random.default_rng(0).normal(size=(200, 3)), (2, 1)), np.repeat([0, 1], 200)
    model = TabularRegressor(**LOW_EFFORT)
    assert model.fit(X, y, 1 + 3 * y).predict(X).mean() == pytest.approx(0.8, abs=0.05)
    expected = model.fit(X[:200], X[:200, 0]).predict(X)
    corrupted = np.where(y[:, None], 1e9, X)
    assert np.array_equal(model.fit(corrupted, corrupted[:, 0], 1 - y).predict(X), expected)


def test_table_is_learned_equally_well_in_chunks(regressor, monkeypatch):
    monkeypatch.setattr("polymlp.data.dataset._MAX_RESIDENT_GENERATED_BYTES", 0)
    monkeypatch.setattr("polymlp.ensemble.batches._MAX_CHUNK_ELEMENTS", 10_000)
    model = TabularRegressor(**LOW_EFFORT).fit(*make_mixed_type_table())
    test_data = make_mixed_type_table(seed=1)
    assert model.score(*test_data) == pytest.approx(regressor.score(*test_data), abs=0.02)


def test_failed_fit_leaves_model_unchanged(regressor):
    model, (columns, y) = pickle.loads(pickle.dumps(regressor)), make_mixed_type_table()
    with pytest.raises(ValueError, match="looks like"):
        model.fit({"x": ["1,500"] * 400}, 1000 * y)
    assert np.array_equal(model.predict(columns), regressor.predict(columns))


def test_loaded_model_predicts_equally_on_every_backend(regressor, backend, tmp_path):
    regressor.save(tmp_path / "model")
    loaded, (columns, _) = (
        polymlp.load(tmp_path / "model", backend),
        make_mixed_type_table(30, seed=1),
    )
    expected = regressor.predict_quantiles(columns)
    np.testing.assert_allclose(loaded.predict_quantiles(columns), expected, atol=1e-3)
    assert b"row-0-" not in (tmp_path / "model").read_bytes()


def test_format_1_files_load():
    """These files must never be written again."""
    directory, (columns, _) = (
        Path(__file__).parents[2] / "format_1",
        make_mixed_type_table(3, seed=1),
    )
    classifier, regressor = (
        polymlp.load(directory / f"tabular_{name}.safetensors")
        for name in ("classifier", "regressor")
    )
    columns["id"] = ["shop 1", "shop 2", "new"]
    np.testing.assert_allclose(
        classifier.predict_proba(columns)[:, 0], [0.921064, 0.999636, 0.018639], rtol=1e-4
    )
    np.testing.assert_allclose(
        regressor.predict_quantiles(columns, 0.9), [3.671853, 6.872953, 0.609957], rtol=1e-4
    )


@pytest.mark.filterwarnings("ignore")
@parametrize_with_checks(
    [estimator_class(0.1) for estimator_class in (TabularClassifier, TabularRegressor)],
    expected_failed_checks=lambda model: {
        "check_sample_weight_equivalence_on_dense_data": "a repeated row is drawn more often"
    },
)
def test_estimator_checks(estimator, check, monkeypatch):
    config = EnsembleConfig(hidden_sizes=(16, 16), members_per_kind=3, min_step_count=400)
    if not any(word in check.func.__name__ for word in ("train", "classes", "one_label")):
        config = replace(config, epochs=2, min_step_count=10)  # These need no accurate model.
    monkeypatch.setattr(type(estimator), "_config", config)
    # BLAS rounding depends on a row's index and on the batch size; compiled code's does not.
    check(estimator.set_params(backend="llvm" if "check_methods" in str(check) else "numpy"))


def test_score_raises_before_fit():
    with pytest.raises(NotFittedError):
        TabularClassifier().score([[1]], [0])


@pytest.mark.parametrize(("dtype", "kind"), [("M8[ns]", "date"), ("m8[ns]", "duration")])
def test_masked_temporal_column_keeps_its_kind(dtype, kind):
    times = np.ma.array((np.arange(4) * 10**15).astype(dtype), mask=[0, 1, 0, 0])
    model = TabularRegressor(0.001, backend="numpy").fit({"x": times}, range(4))
    assert model.column_kinds_ == {"x": kind}
    np.testing.assert_allclose(model.predict({"x": times[2:]}), model.predict({"x": times})[2:])


def test_list_of_masked_rows_keeps_missing_values():
    X = np.ma.masked_equal([[1.0, -999], [2, 3], [3, 5], [4, 4]], -999)
    model = TabularRegressor(0.001, backend="numpy").fit(X, range(4))
    np.testing.assert_array_equal(model.predict(list(X)), model.predict(X.filled(np.nan)))


def test_variable_width_string_labels_can_be_saved(tmp_path):
    X, y = np.eye(4), np.array(["a", "bb", "a", "bb"], "T")
    TabularClassifier(0.001, backend="numpy").fit(X, y).save(tmp_path / "model")
    assert polymlp.load(tmp_path / "model", "numpy").classes_.tolist() == ["a", "bb"]


def test_compiled_call_predicts_like_first_call(regressor):
    model = pickle.loads(pickle.dumps(regressor))
    X = pd.DataFrame(make_mixed_type_table(200, seed=1)[0]).astype({"day": "M8[s]"})
    X.loc[:1, "size"], X.loc[:1, "colour"] = [np.inf, np.nan], ["green", " RED"]
    X.loc[2, "day"] = None
    expected = model.predict_quantiles(X)  # With this many rows, the columns keep their dtypes.
    for index in range(8):
        for row in X[index : index + 1], pl.from_pandas(X[index : index + 1]):
            np.testing.assert_allclose(model.predict_quantiles(row)[0], expected[index], rtol=1e-5)
    assert all(get_predictor(model)._calls.values())
    assert pickle.loads(pickle.dumps(model)).predict(X[:1]) == pytest.approx(model.predict(X[:1]))
