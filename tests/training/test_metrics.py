"""The metrics of `Network.fit`, against scikit-learn's."""

from functools import partial

import numpy as np
import pytest
from sklearn import metrics as sklearn_metrics

from polymlp import SGD, Network
from polymlp.losses import Huber
from polymlp.training import streaming

RNG = np.random.default_rng(0)
X, WEIGHTS = RNG.normal(size=(50, 3)), RNG.integers(0, 4, 50)
LABELS, TARGETS = RNG.integers(0, 7, 50), RNG.normal(size=(50, 2))
SKLEARN_FUNCTIONS = {
    "softmax": {
        "accuracy": lambda y, a, **w: sklearn_metrics.accuracy_score(y, a.argmax(axis=1), **w),
        "top_5_accuracy": partial(sklearn_metrics.top_k_accuracy_score, k=5),
    },
    "sigmoid": {
        "accuracy": lambda y, a, **w: sklearn_metrics.accuracy_score(y, a > 0.5, **w),
        "label_accuracy": lambda y, a, **w: 1 - sklearn_metrics.hamming_loss(y, a > 0.5, **w),
    },
    "identity": {
        f"mean_{name}_error": getattr(sklearn_metrics, f"mean_{name}_error")
        for name in ("absolute", "squared", "absolute_percentage")
    },
}


def make_network(output="softmax", backend="numpy"):
    sizes = [3, 7 if output == "softmax" else 2]
    return Network.from_sizes(sizes, output=output, backend=backend, dtype="float64", seed=0)


@pytest.mark.parametrize("output", SKLEARN_FUNCTIONS)
@pytest.mark.parametrize("source", ["arrays", "chunks"])
def test_weighted_metrics_match_sklearn(output, source, monkeypatch):
    monkeypatch.setattr(streaming, "_SHUFFLE_BUFFER_ROWS", 16)  # Several calls per epoch.
    y = {"softmax": LABELS, "sigmoid": TARGETS > 0, "identity": TARGETS}[output]
    network, functions = make_network(output), SKLEARN_FUNCTIONS[output]
    data = {"X": X, "y": y, "sample_weight": WEIGHTS}
    if source == "chunks":
        data = {"X": [(X[i::3], y[i::3], WEIGHTS[i::3]) for i in range(3)]}
    settings = {"optimizer": SGD(0), "epochs": 2, "batch_size": 16, "metrics": list(functions)}
    history = network.fit(**data, validation=(X[:30], y[:30]), **settings)
    outputs = network.predict(X)
    for name, function in functions.items():
        expected = function(y, outputs, sample_weight=WEIGHTS)
        assert history.metrics[name] == pytest.approx([expected] * 2)
        expected = function(y[:30], outputs[:30])
        assert history.validation_metrics[name] == pytest.approx([expected] * 2)


def test_accuracy_breaks_ties_as_argmax_does():
    network = make_network()
    network.layers[0].W *= 0
    history = network.fit(X, LABELS, optimizer=SGD(0), epochs=1, metrics="accuracy")
    assert history.metrics == {"accuracy": [np.mean(LABELS == 0)]}
    assert history.validation_metrics == {}


def test_multi_epoch_calls_record_each_epoch_and_leave_training_unchanged(capsys):
    def compute_confidence(xp, a, y):
        return xp.max(a, axis=0)

    metrics = ["accuracy", compute_confidence, Huber()]
    settings = {"optimizer": SGD(0.5), "epochs": 6, "validation": (X, LABELS), "patience": 6}
    history = make_network(backend="llvm").fit(
        X, LABELS, metrics=metrics, progress=True, **settings
    )
    assert f"accuracy {history.metrics['accuracy'][-1]:.4g}, validation" in capsys.readouterr().err
    assert history.loss == pytest.approx(make_network().fit(X, LABELS, **settings).loss)
    for name in ("accuracy", "compute_confidence", "Huber"):
        # An epoch is one batch, which is scored with the weights of the previous validation.
        assert history.metrics[name][1:] == pytest.approx(history.validation_metrics[name][:-1])
    assert len(set(history.metrics["Huber"])) == 6


def test_nonfinite_metric_is_not_divergence():
    metrics = {"log": lambda xp, a, y: xp.log(y[0, :])}
    history = make_network("identity").fit(X, TARGETS, validation=(X, TARGETS), metrics=metrics)
    assert np.isnan(history.metrics["log"] + history.validation_metrics["log"]).all()


@pytest.mark.parametrize(
    ("metrics", "message"),
    [
        ("accuracy", "requires a softmax or sigmoid output.* is identity"),
        (["mae"], "unknown metric 'mae'.*mean_absolute_error"),
        ([sklearn_metrics.r2_score], r"'r2_score' must take \(xp, a, y\)"),
        ([lambda xp, a, y: a, lambda xp, a, y: y], "two metrics are named '<lambda>'"),
        ({"error": lambda xp, a, y: xp.mean(a - y)}, r"'error' must return .*\(50,\), not \(\)"),
    ],
)
def test_invalid_metric_raises(metrics, message):
    with pytest.raises(ValueError, match=message):
        make_network("identity", "llvm").fit(X, TARGETS, metrics=metrics)
