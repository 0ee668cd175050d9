from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot

from polymlp import (
    MLPClassifier,
    Network,
    Perceptron,
    plot_decision_regions,
    plot_feature_importances,
)

X = np.random.default_rng(0).normal(size=(80, 2))
y = (X[:, 0] > 0).astype(int)


def make_network():
    return Network.from_sizes([2, 8, 1], output="sigmoid", seed=0)


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    pyplot.close("all")


def test_history_plot_shows_training_and_validation_loss():
    history = make_network().fit(X, y, validation=(X, 1 - y))
    training_line, validation_line, _ = history.plot().lines
    assert list(training_line.get_ydata()) == history.loss
    assert list(validation_line.get_ydata()) == history.validation_loss


@pytest.mark.parametrize("model_type", ["network", "perceptron", "classifier"])
def test_decision_region_has_color_of_its_class(model_type):
    features, labels = X, y
    if model_type == "network":
        model = make_network()
        model.fit(features, labels, epochs=1000)
    elif model_type == "perceptron":
        model = Perceptron(2).fit(features, labels)
    else:
        # Matplotlib would parse these names as invalid formulas, or omit them from the legend.
        features = pd.DataFrame(X, columns=["$x^$", "b"])
        labels = np.array(["$_$", "_z"])[y]
        model = MLPClassifier(solver="lbfgs", random_state=0).fit(features, labels)
    ax = plot_decision_regions(model, features, labels)
    ax.figure.canvas.draw()

    left_and_right_colors = ax.images[0].get_array()[200, [0, -1]].tolist()
    class_colors = [points.get_facecolor()[0].tolist() for points in ax.collections]
    assert left_and_right_colors == class_colors
    legend_labels = [text.get_text() for text in ax.get_legend().get_texts()]
    assert legend_labels == [str(label) for label in np.unique(labels)]


def test_importance_plot_shows_largest_columns_first():
    model = SimpleNamespace(
        column_kinds_={"id": "ignored", "$x^$": "number", 2: "category"},
        feature_importances_=np.array([0, 0.3, 0.7]),
    )
    ax = plot_feature_importances(model, max_columns=2)
    ax.figure.canvas.draw()
    assert [label.get_text() for label in ax.get_yticklabels()] == ["2", "$x^$"]
    assert [bar.get_width() for bar in ax.patches] == [0.7, 0.3]
    assert ax.yaxis_inverted()
    with pytest.raises(ValueError, match="fitted TabularClassifier"):
        plot_feature_importances(MLPClassifier())
