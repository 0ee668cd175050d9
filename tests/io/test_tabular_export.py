"""Exported tabular estimators, run by ONNX Runtime, against their own predictions."""

from pathlib import Path

import numpy as np
import onnx
import pandas as pd
import pytest
from backend_fixtures import import_optional

import polymlp
from polymlp import TabularClassifier, TabularRegressor

onnxruntime = import_optional("onnxruntime")

SETTINGS = {"effort": 0.01, "random_state": 0, "backend": "numpy"}
ROW_COUNT = 400


def make_table(seed):
    """Return a frame with every kind of feature, and each row's customer."""
    rng = np.random.default_rng(seed)
    customers = rng.integers(0, 60, ROW_COUNT)
    seconds = rng.integers(1.6e9, 1.7e9, ROW_COUNT)
    columns = {
        "size": rng.lognormal(size=ROW_COUNT),
        "Max1": rng.normal(size=ROW_COUNT),
        "flag": rng.random(ROW_COUNT) < 0.4,
        "color": rng.choice(["red", "dark blue", "green"], ROW_COUNT),
        "customer": [f"customer {index}" for index in customers],
        "shop": [f"shop {index}" for index in rng.integers(0, 20, ROW_COUNT)],
        "time": pd.to_datetime(seconds, unit="s", utc=True).tz_convert("Europe/Paris"),
        "delay": pd.to_timedelta(rng.integers(0, 10**5, ROW_COUNT), unit="s"),
    }
    frame = pd.DataFrame(columns)
    frame.loc[::9, ["Max1", "color", "time"]] = None
    return frame.assign(constant=1), customers


X, CUSTOMERS = make_table(seed=0)
NOISE = np.random.default_rng(0).normal(0, 0.2, ROW_COUNT)
SIGNAL = X["size"].clip(upper=5).to_numpy() + X["Max1"].fillna(0).to_numpy() + NOISE
NEW_X = make_table(seed=1)[0][:40]
NEW_X.loc[1:6, "size"] = [np.nan, -3, 60, 1e9, np.inf, -np.inf]
NEW_X.loc[7:9, "Max1"] = [-8, 8, 1e300]
NEW_X.loc[10:14, ["customer", "color"]] = "unseen"
NEW_X.loc[15, ["shop", "delay"]] = None
NEW_X.loc[16:18, "time"] += pd.Timedelta(days=1500)


def run_exported(model, table, path, **options):
    """Return the outputs by name. Columns are converted as the manual describes."""
    polymlp.export_onnx(model, path, **options)
    onnx.checker.check_model(path, full_check=True)
    inputs = {}
    for name, kind in model.column_kinds_.items():
        column = table[name]
        if kind == "category":
            inputs[str(name)] = column.fillna("").to_numpy(object)
        elif kind == "date":
            inputs[str(name)] = (column.dt.tz_localize(None) - pd.Timestamp(0)).dt.total_seconds()
        elif kind != "ignored":
            inputs[str(name)] = column.dt.total_seconds() if kind == "duration" else column
        if kind not in ("category", "ignored"):
            inputs[str(name)] = inputs[str(name)].to_numpy(float)
    session = onnxruntime.InferenceSession(path)
    assert [value.name for value in session.get_inputs()] == list(inputs)
    return dict(zip([value.name for value in session.get_outputs()], session.run(None, inputs)))


def assert_regressor_is_exported(model, table, path, **options):
    outputs = run_exported(model, table, path, **options)
    assert list(outputs) == ["output", "quantiles"]
    expected = model.predict(table), model.predict_quantiles(table, **options)
    for actual_values, expected_values in zip(outputs.values(), expected):
        np.testing.assert_allclose(actual_values, expected_values, 1e-4, 1e-4, strict=True)


def assert_classifier_is_exported(model, table, path):
    outputs = run_exported(model, table, path)
    assert list(outputs) == ["label", "probabilities"]
    assert outputs["label"].tolist() == model.predict(table).tolist()
    expected = model.predict_proba(table)
    expected = np.hstack(expected) if isinstance(expected, list) else expected
    np.testing.assert_allclose(outputs["probabilities"], expected, atol=1e-5, strict=True)


@pytest.mark.parametrize(
    "y",
    [
        np.array(["low", "medium", "high"])[np.digitize(SIGNAL, [1, 2])],
        np.c_[np.digitize(SIGNAL, [1, 2]) + 5, NOISE > 0],
    ],
    ids=["one target", "two targets"],
)
def test_classifier(y, tmp_path, monkeypatch):
    function_path = "polymlp.estimators.tabular.table_encoder.select_pairs"
    monkeypatch.setattr(function_path, lambda *arguments: [(0, 1), (1, 2)])
    model = TabularClassifier(**SETTINGS).fit(X, y, groups=CUSTOMERS)
    assert model.encoder_.pairs
    assert_classifier_is_exported(model, NEW_X, tmp_path / "model.onnx")


def test_entity_of_several_columns(tmp_path):
    profiles = make_table(seed=2)[0][["size", "Max1", "color", "time"]]
    table = profiles.iloc[CUSTOMERS].reset_index(drop=True).assign(delay=X["delay"])
    model = TabularRegressor(**SETTINGS).fit(table, np.sin(CUSTOMERS) + NOISE)
    assert len(model.encoder_.entity.names) > 1
    new_table = pd.concat([table[:30], NEW_X[list(table)]])
    assert_regressor_is_exported(model, new_table, tmp_path / "model.onnx")


@pytest.mark.parametrize(
    ("y", "options"),
    [(SIGNAL, {}), (np.c_[np.exp(2 * SIGNAL), NOISE], {"quantiles": [0.01, 0.7]})],
    ids=["one target", "skewed and ordinary targets"],
)
def test_regressor(y, options, tmp_path):
    model = TabularRegressor(**SETTINGS).fit(X, y, groups=CUSTOMERS)
    assert any(trend.slopes.any() for trend in model.head_.trends)
    assert_regressor_is_exported(model, NEW_X, tmp_path / "model.onnx", **options)


@pytest.mark.parametrize("loss", ["absolute_error", "poisson", "gamma", "tweedie"])
def test_regressor_loss(loss, tmp_path):
    model = TabularRegressor(**SETTINGS, loss=loss).fit(X[["size", "Max1"]], np.exp(SIGNAL))
    assert_regressor_is_exported(model, NEW_X, tmp_path / "model.onnx")


def test_format_1_models(tmp_path):
    table = NEW_X.rename(columns={"color": "colour", "Max1": "count", "shop": "id"})
    table = table.assign(day=table["time"].dt.tz_convert("UTC"), empty=None)
    directory, path = Path(__file__).parents[1] / "format_1", tmp_path / "model.onnx"
    classifier = polymlp.load(directory / "tabular_classifier.safetensors", "numpy")
    assert_classifier_is_exported(classifier, table, path)
    regressor = polymlp.load(directory / "tabular_regressor.safetensors", "numpy")
    assert_regressor_is_exported(regressor, table[:1], path, quantiles=0.9)


def test_spellings_are_matched_as_in_predict(tmp_path):
    levels = ["New York", "Zürich", "a", "A", "", "unknown", "02139", "1", "1.5", "075", "0075"]
    table = pd.DataFrame({0: levels * 20})
    model = TabularRegressor(**SETTINGS, categorical=[0]).fit(table, [*range(len(levels))] * 20)
    spellings = [
        "  new   YORK ",
        "ZÜRICH",
        "Zu\u0308rich",
        " a",
        "A ",
        " ",
        "N/A",
        "Unknown",
        "nan",
    ]
    spellings += ["2139", "1.0", "True", "01", "+1.50", "New", "New York City is big", "76"]
    spellings += ["\tNew\xa0 York\r\n", "a\n", "\r", "New York\t\tCity"]
    table = pd.DataFrame({"0": levels + spellings})
    assert len(set(model.predict(table).round(3))) == len(levels) + 1
    assert_regressor_is_exported(model, table, tmp_path / "model.onnx")
    assert_regressor_is_exported(model, table[4:5], tmp_path / "model.onnx")


def test_invalid_export_is_rejected(tmp_path):
    model = TabularClassifier(**SETTINGS).fit({"label": [1, 2, 3, 4]}, [0, 0, 1, 1])
    with pytest.raises(ValueError, match="rename the column 'label'"):
        polymlp.export_onnx(model, tmp_path / "model.onnx")
    with pytest.raises(ValueError, match="quantiles needs a TabularRegressor"):
        polymlp.export_onnx(model, tmp_path / "model.onnx", quantiles=0.5)
    with pytest.raises(ValueError, match="not fitted"):
        polymlp.export_onnx(TabularRegressor(), tmp_path / "model.onnx")
    assert not any(tmp_path.iterdir())
