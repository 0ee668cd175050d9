"""`Network` and `Perceptron` match named columns by name."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from matplotlib import pyplot

import polymlp
from polymlp import Network, Perceptron, check_gradients, plot_decision_regions
from polymlp.testing.conformance import flatten_parameters

X = pd.DataFrame(np.random.default_rng(0).normal(size=(40, 3)), columns=["a", "b", "c"])
Y = pd.DataFrame({"u": 3 * X["a"], "v": X["b"] - X["c"]})
X_REORDERED = X[["c", "a", "b"]]
Y_REORDERED = Y[["v", "u"]]
CONVERTERS = {
    "pandas": lambda frame: frame,
    "polars": pl.from_pandas,
    "lazy": lambda frame: pl.from_pandas(frame).lazy(),
    "arrow": pa.table,
    "dict": lambda frame: frame.to_dict("list"),
    "dicts": lambda frame: frame.to_dict("records"),
    "series": lambda frame: [row for _, row in frame.iterrows()],
    "named_tuples": lambda frame: list(frame.itertuples(index=False)),
    "structured": lambda frame: frame.to_records(index=False),
}


def make_network():
    return Network.from_sizes([3, 5, 2], "tanh", dtype="float64", seed=0)


def fit_network(*data, **options):
    network = make_network()
    network.fit(*data, epochs=2, **options)
    return network


@pytest.mark.parametrize("convert", CONVERTERS.values(), ids=CONVERTERS)
def test_every_method_matches_columns_by_name(convert):
    network = fit_network(convert(X), convert(Y))
    reference = fit_network(X.values, Y.values)
    assert (network.feature_names, network.target_names) == (("a", "b", "c"), ("u", "v"))
    table = convert(X_REORDERED.assign(note="text"))
    targets = convert(Y_REORDERED)
    for method in (Network.predict, Network.logits, Network.hidden):
        np.testing.assert_allclose(method(network, table), method(reference, X.values))
    dW, _ = network.gradients(table, targets)[0]
    expected_dW, _ = reference.gradients(X.values, Y.values)[0]
    np.testing.assert_allclose(dW, expected_dW)
    assert check_gradients(network, table, targets) < 1e-6
    history = network.fit(table, targets, validation=(table, targets))
    expected = reference.fit(X.values, Y.values, validation=(X.values, Y.values))
    np.testing.assert_allclose(history.validation_loss, expected.validation_loss)


def test_single_labeled_row_is_matched_by_name():
    network = fit_network(X, Y)
    row = X_REORDERED.iloc[0]
    expected = network.predict(X.values[:1])
    for sample in (row, row.to_dict()):
        np.testing.assert_allclose(network.predict(sample), expected)
        np.testing.assert_allclose(network.forward(sample), expected.T)
    np.testing.assert_allclose(network.forward(X_REORDERED[:1].T), expected.T)
    dW, _ = network.gradients(row, Y_REORDERED.iloc[0])[0]
    expected_dW, _ = network.gradients(X[:1], Y[:1])[0]
    np.testing.assert_allclose(dW, expected_dW)


def test_series_with_string_index_is_column():
    column = X["a"].rename(lambda index: f"sample {index}")
    network = Network.from_sizes([1, 2], output="softmax")
    network.fit(column, column > 0)
    assert (network.feature_names, network.target_names) == (None, None)
    assert network.predict(column).shape == (40, 2)


def test_training_data_defines_order_for_validation_and_later_chunks():
    chunks = [(X[:20], Y[:20]), (X_REORDERED[20:], Y_REORDERED[20:])]
    expected = make_network().fit(X, Y, validation=(X, Y))
    for data in ((X, Y), (chunks,)):
        network = make_network()
        history = network.fit(*data, validation=(X_REORDERED, Y_REORDERED))
        np.testing.assert_allclose(history.validation_loss, expected.validation_loss)
        assert network.feature_names == ("a", "b", "c")
    assert fit_network(X.values, Y.values, validation=(X, Y)).feature_names is None


def test_copies_and_unnamed_fits_preserve_names(tmp_path):
    network = fit_network(X, Y)
    network.fit(X.values, Y.values)
    network.save(tmp_path / "model")
    copies = (
        polymlp.load(tmp_path / "model"),
        network.to("numpy"),
        pickle.loads(pickle.dumps(network)),
    )
    for copy in copies:
        assert (copy.feature_names, copy.target_names) == (("a", "b", "c"), ("u", "v"))


def test_missing_column_is_rejected_by_name():
    network = fit_network(X, Y)
    renamed = X.rename(columns={"b": "d"})
    initial_parameters = flatten_parameters(network)
    with pytest.raises(ValueError, match=r"^X lacks.*\['b'\]"):
        network.predict(renamed)
    with pytest.raises(ValueError, match=r"^validation y lacks.*\['v'\]"):
        network.fit(X, Y, validation=(X, Y.rename(columns={"v": "w"})))
    with pytest.raises(ValueError, match=r"^X of chunk 1 lacks.*\['b'\]"):
        network.fit([(X, Y), (renamed, Y)])
    assert np.array_equal(flatten_parameters(network), initial_parameters)
    network.feature_names = None
    network.fit(renamed, Y)
    assert network.feature_names == ("a", "d", "c")


def test_failed_fit_records_no_names():
    network = make_network()
    with pytest.raises(ValueError, match="NaN"):
        network.fit(X * np.nan, Y)
    assert network.feature_names is None


def test_default_column_labels_are_matched_by_index():
    unnamed = pd.DataFrame(X.values)
    expected = fit_network(X, Y).predict(X)
    np.testing.assert_allclose(fit_network(X, Y).predict(unnamed), expected)
    np.testing.assert_allclose(fit_network(unnamed, Y).predict(X), expected)
    np.testing.assert_allclose(fit_network(unnamed, Y).predict(unnamed[[2, 0, 1]]), expected)


def test_multi_index_columns_are_matched():
    table = pd.concat({"group": X}, axis=1)
    network = fit_network(table, Y)
    np.testing.assert_allclose(network.predict(table.iloc[:, ::-1]), network.predict(X.values))


@pytest.mark.parametrize("convert", CONVERTERS.values(), ids=CONVERTERS)
def test_perceptron_and_plot_match_columns_by_name(convert):
    labels = (X["a"] > 0).to_numpy()
    reordered = convert(X[["b", "a"]])
    perceptron = Perceptron(2).fit(convert(X[["a", "b"]]), labels)
    assert np.array_equal(perceptron.predict(reordered), labels)
    axes = plot_decision_regions(perceptron, reordered, labels)
    pyplot.close(axes.figure)
    assert (axes.get_xlabel(), axes.get_ylabel()) == ("a", "b")
    assert (axes.collections[1].get_offsets()[:, 0] > 0).all()
