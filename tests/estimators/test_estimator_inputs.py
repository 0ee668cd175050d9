"""Tables, labels and tensors as inputs of the MLP estimators."""

import datetime

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import sklearn
from backend_fixtures import import_optional
from sklearn.model_selection import cross_val_predict
from sklearn.utils.estimator_checks import check_dataframe_column_names_consistency

import polymlp
from polymlp import MLPClassifier, MLPRegressor

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
X = np.random.default_rng(0).normal(size=(30, 3))
Y = X @ [3, -1, 0.5]
FRAME = pd.DataFrame(X, columns=["a", "b", "c"])
SHORT = {"max_iter": 2, "random_state": 0}
FRAME_TYPES = {
    "pandas": lambda frame: frame,
    "pandas_arrow": lambda frame: pa.table(frame).to_pandas(types_mapper=pd.ArrowDtype),
    "polars": pl.from_pandas,
    "lazy": lambda frame: pl.from_pandas(frame).lazy(),
    "arrow": pa.table,
    "record_batch": pa.RecordBatch.from_pandas,
}
KEYED_TYPES = {
    "dict_of_lists": lambda frame: frame.to_dict("list"),
    "dict_of_series": dict,
    "dicts": lambda frame: frame.to_dict("records"),
    "series": lambda frame: [row for _, row in frame.iterrows()],
    "named_tuples": lambda frame: list(frame.itertuples(index=False)),
    "structured": lambda frame: frame.to_records(index=False),
}
TABLE_TYPES = FRAME_TYPES | KEYED_TYPES
TARGET_TYPES = {name: convert for name, convert in TABLE_TYPES.items() if name != "structured"}


@pytest.mark.parametrize("convert", TABLE_TYPES.values(), ids=TABLE_TYPES)
def test_table_gives_same_model_as_array(convert):
    table = convert(FRAME)
    model = MLPRegressor(**SHORT).fit(table, Y, X_val=table, y_val=Y).partial_fit(table, Y)
    expected = MLPRegressor(**SHORT).fit(X, Y).partial_fit(X, Y)
    assert model.feature_names_in_.tolist() == ["a", "b", "c"]
    np.testing.assert_allclose(model.predict(table), expected.predict(X))
    assert model.score(table, Y) == pytest.approx(expected.score(X, Y))


@pytest.mark.parametrize("convert", FRAME_TYPES.values(), ids=FRAME_TYPES)
def test_reordered_frame_is_rejected(convert):
    model, reordered = MLPRegressor(**SHORT).fit(FRAME, Y), convert(FRAME[["c", "b", "a"]])
    with pytest.raises(ValueError, match="same order"):
        model.predict(reordered)
    with pytest.raises(ValueError, match="same order"):
        model.partial_fit(reordered, Y)
    with pytest.raises(ValueError, match="same order"):
        model.fit(FRAME, Y, X_val=reordered, y_val=Y)


@pytest.mark.parametrize("convert", KEYED_TYPES.values(), ids=KEYED_TYPES)
def test_keys_are_matched_by_name(convert):
    model = MLPRegressor(**SHORT).fit(FRAME, Y)
    np.testing.assert_allclose(model.predict(convert(FRAME[["c", "a", "b"]])), model.predict(FRAME))
    with pytest.raises(ValueError, match=r"lacks columns.*'c'"):
        model.predict(convert(FRAME[["a", "b"]]))


@pytest.mark.parametrize("convert", [dict, pd.Series])
def test_single_labeled_row_is_matched_by_name(convert):
    model = MLPRegressor(**SHORT).fit(FRAME, Y)
    row = convert(FRAME.iloc[0][["c", "a", "b"]])
    np.testing.assert_allclose(model.predict(row), model.predict(FRAME[:1]))


def test_model_without_names_rejects_dicts_and_accepts_series():
    model = MLPRegressor(**SHORT).fit(FRAME, Y).fit(X, Y)
    with pytest.raises(ValueError, match="fitted without names"):
        model.predict(FRAME.to_dict("records"))
    np.testing.assert_allclose(model.predict([FRAME.iloc[0]]), model.predict(X[:1]))


@pytest.mark.parametrize("estimator_class", [MLPClassifier, MLPRegressor])
def test_scikit_learn_column_name_check_passes(estimator_class):
    check_dataframe_column_names_consistency(estimator_class.__name__, estimator_class(**SHORT))


@pytest.mark.parametrize("labels", [[0, 1, 2], [2021, 2020, 2022]])
def test_integer_column_labels_are_matched(labels, tmp_path):
    frame = pd.DataFrame(X, columns=labels)
    MLPRegressor(**SHORT).fit(frame, Y).save(tmp_path / "model")
    model = polymlp.load(tmp_path / "model")
    assert not hasattr(model, "feature_names_in_")
    reordered, expected = frame[labels[::-1]], model.predict(X)
    for table in (reordered, reordered.to_dict("records"), KEYED_TYPES["series"](reordered)):
        np.testing.assert_allclose(model.predict(table), expected)
    np.testing.assert_allclose(model.predict(reordered.iloc[0]), expected[:1])
    with pytest.raises(ValueError, match="X lacks columns"):
        model.predict(frame.rename(columns={labels[0]: 7}))


@pytest.mark.parametrize("convert", TARGET_TYPES.values(), ids=TARGET_TYPES)
@pytest.mark.parametrize("estimator_class", [MLPClassifier, MLPRegressor])
def test_target_columns_are_matched_by_name(estimator_class, convert):
    targets = (FRAME > 0).astype(int)
    results = []
    for later_targets in (convert(targets), convert(targets[["c", "a", "b"]])):
        model = estimator_class(**SHORT).fit(X, convert(targets), X_val=X, y_val=later_targets)
        model.partial_fit(X, later_targets)
        results.append((model.validation_loss_curve_, model.loss_, model.score(X, later_targets)))
    assert results[0] == results[1]
    with pytest.raises(ValueError, match=r"y lacks columns.*'a'"):
        model.score(X, convert(targets.rename(columns={"a": "d"})))


@pytest.mark.parametrize("convert", TABLE_TYPES.values(), ids=TABLE_TYPES)
@pytest.mark.parametrize(
    "values",
    [
        pd.date_range("2024-01-01", periods=30),
        pd.date_range("2024-01-01", periods=30, tz="Asia/Tokyo"),
        pd.to_timedelta(np.arange(30), "s"),
        [datetime.date(2024, 1, 1)] * 30,
        [datetime.time(12)] * 30,
    ],
    ids=["naive", "zoned", "timedelta", "date", "time"],
)
def test_temporal_column_is_rejected_by_name(convert, values):
    model, table = MLPRegressor(**SHORT).fit(FRAME, Y), convert(FRAME.assign(b=values))
    with pytest.raises(ValueError, match="column 'b' of X holds datetime"):
        model.predict(table)
    with pytest.raises(ValueError, match="column 'b' of X holds datetime"):
        model.fit(table, Y)


@pytest.mark.parametrize(
    ("rows", "index"),
    [
        (np.arange(6).reshape(2, 3).astype("M8[ns]"), 0),
        (np.arange(6).reshape(2, 3).astype("m8[s]"), 0),
        ([[1, 2, np.timedelta64(3, "ns")]] * 2, 2),
        (np.array([[1.0, np.datetime64(1, "ns"), 2.0]] * 2, object), 1),
    ],
)
def test_temporal_array_column_is_rejected_by_index(rows, index):
    model = MLPRegressor(**SHORT).fit(X, Y)
    with pytest.raises(ValueError, match=f"column {index} of X holds datetime"):
        model.predict(rows)
    with pytest.raises(ValueError, match=f"column {index} of X holds datetime"):
        model.fit(rows, [0, 1])


@pytest.mark.parametrize("convert", TABLE_TYPES.values(), ids=TABLE_TYPES)
def test_text_and_missing_cells_are_rejected(convert):
    with pytest.raises(ValueError, match="column 'b' of X must hold numbers"):
        MLPRegressor().fit(convert(FRAME.assign(b="north")), Y)
    with pytest.raises(ValueError, match=r"NaN at \[29, 1\]"):
        MLPRegressor().fit(convert(FRAME.assign(b=pd.array([1] * 29 + [None], "Int64"))), Y)


@pytest.mark.parametrize("convert", FRAME_TYPES.values(), ids=FRAME_TYPES)
def test_float32_frame_trains_in_float32(convert):
    model = MLPRegressor(**SHORT).fit(convert(FRAME.astype("float32")), Y)
    assert model.network_.dtype == "float32"


WORDS, NUMBERS = ["x", "y", None] * 10, [0, 1, None] * 10
MISSING_LABELS = {
    "none": WORDS,
    "nan_in_text": ["x", "y", np.nan] * 10,
    "nan_in_numbers": [0, 1, np.nan] * 10,
    "na_in_list": ["x", "y", pd.NA] * 10,
    "pandas_string": pd.Series(WORDS, dtype="string"),
    "pandas_integer": pd.Series(NUMBERS, dtype="Int64"),
    "pandas_boolean": pd.Series(NUMBERS, dtype="boolean"),
    "pandas_category": pd.Categorical(WORDS),
    "pandas_dictionary": pd.Series(
        pd.arrays.ArrowExtensionArray(pa.array(WORDS).dictionary_encode())
    ),
    "polars_string": pl.Series(WORDS),
    "polars_enum": pl.Series(WORDS, dtype=pl.Enum(["x", "y"])),
    "polars_integer": pl.Series(NUMBERS),
    "arrow": pa.array(WORDS),
    "arrow_dictionary": pa.array(WORDS).dictionary_encode(),
    "arrow_chunked_dictionary": pa.chunked_array([WORDS]).dictionary_encode(),
    "arrow_integer_dictionary": pa.chunked_array([NUMBERS]).dictionary_encode(),
    "arrow_table": pa.table({"label": pa.array(WORDS).dictionary_encode()}),
    "numpy_string": np.array(WORDS, np.dtypes.StringDType(na_object=None)),
}


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.DataConversionWarning")
@pytest.mark.parametrize("labels", MISSING_LABELS.values(), ids=MISSING_LABELS)
def test_missing_label_is_rejected(labels):
    valid = ["x", "y"] * 15
    model = MLPClassifier(**SHORT).fit(X, valid)
    for call in (
        lambda: model.fit(X, labels),
        lambda: model.fit(X, valid, X_val=X, y_val=labels),
        lambda: model.partial_fit(X, labels),
        lambda: model.score(X, labels),
    ):
        with pytest.raises(ValueError, match=r"y has a missing label.*row 2"):
            call()
    with pytest.raises(ValueError, match="classes has a missing label"):
        MLPClassifier().partial_fit(X, valid, classes=labels)


@pytest.mark.parametrize("classes", [["None", "unknown"], ["EU", "NA"]])
def test_labels_that_resemble_markers_are_classes(classes):
    assert MLPClassifier(**SHORT).fit(X, classes * 15).classes_.tolist() == classes


@pytest.mark.parametrize("method", ["predict", "predict_proba", "predict_log_proba"])
@pytest.mark.parametrize("labels", [1 * (Y > 0), X.argmax(1)], ids=["binary", "multiclass"])
def test_cross_val_predict_on_tensors(method, labels, monkeypatch):
    torch = import_optional("torch")
    monkeypatch.setenv("SCIPY_ARRAY_API", "1")
    model = MLPClassifier(**SHORT)
    expected = cross_val_predict(model, X, labels, cv=2, method=method)
    with sklearn.config_context(array_api_dispatch=True):
        tensors = torch.asarray(X), torch.asarray(labels)
        actual = cross_val_predict(model, *tensors, cv=2, method=method)
    assert isinstance(actual, torch.Tensor)
    np.testing.assert_allclose(actual.numpy(), expected, atol=1e-8)


def test_classes_are_tensor_only_under_dispatch(monkeypatch, tmp_path):
    torch = import_optional("torch")
    monkeypatch.setenv("SCIPY_ARRAY_API", "1")
    tensors = torch.asarray(X), torch.asarray(X.argmax(1))
    assert isinstance(MLPClassifier(**SHORT).fit(*tensors).classes_, np.ndarray)
    with sklearn.config_context(array_api_dispatch=True):
        model = MLPClassifier(**SHORT).partial_fit(*tensors, classes=torch.arange(3))
        model.partial_fit(*tensors, classes=model.classes_)
        assert torch.equal(model.classes_, torch.arange(3))
        assert 0 <= model.score(*tensors) <= 1
        model.save(tmp_path / "model")
    assert polymlp.load(tmp_path / "model").classes_.tolist() == [0, 1, 2]


def test_extra_column_with_default_labels_is_rejected():
    wider = pd.DataFrame(np.c_[Y, X])
    model = MLPRegressor(**SHORT).fit(pd.DataFrame(X), pd.DataFrame(X))
    with pytest.raises(ValueError, match="X has 4 features"):
        model.predict(wider)
    with pytest.raises(ValueError, match="y has 4 columns"):
        model.partial_fit(X, wider)


@pytest.mark.parametrize("convert", [lambda frame: frame, KEYED_TYPES["series"]])
@pytest.mark.parametrize("estimator_class", [MLPRegressor, polymlp.TabularRegressor])
def test_duplicate_column_name_is_rejected(estimator_class, convert):
    table = convert(FRAME.set_axis(["a", "b", "a"], axis=1))
    with pytest.raises(ValueError, match="X has more than one column named 'a'"):
        estimator_class().fit(table, Y)
