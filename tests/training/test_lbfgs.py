"""L-BFGS in `Network.fit`, against SciPy's and scikit-learn's."""

import numpy as np
import pytest
import scipy.optimize
from sklearn.linear_model import LogisticRegression

from polymlp import LBFGS, DivergenceError, Dropout, Layer, Network, load
from polymlp.schedules import Cosine
from polymlp.testing.conformance import SIZES, flatten_parameters, make_classification_data
from polymlp.training.lbfgs import Minimizer, Point

X, LABELS = make_classification_data(SIZES)


def make_network(backend="numpy"):
    return Network.from_sizes(SIZES, "tanh", "softmax", backend=backend, seed=0)


def compute_rosenbrock(x):
    return scipy.optimize.rosen(x), scipy.optimize.rosen_der(x)


def compute_oscillating_function(x):
    return np.sum(np.hypot(1, x) + np.sin(3 * x) / 4), x / np.hypot(1, x) + 0.75 * np.cos(3 * x)


@pytest.mark.parametrize("function", [compute_rosenbrock, compute_oscillating_function])
def test_iterates_and_evaluation_counts_match_scipy(function):
    for start in np.random.default_rng(0).normal(size=(30, 3)) * np.geomspace(0.1, 30, 30)[:, None]:
        options = {"maxiter": 7, "maxcor": 3}
        expected = scipy.optimize.minimize(
            function, start, method="L-BFGS-B", jac=True, options=options
        )
        minimizer = Minimizer(np, lambda x: Point(x, *function(x), None), start, history_size=3)
        assert all(minimizer.try_iteration() for _ in range(expected.nit))
        assert minimizer.evaluation_count <= expected.nfev  # SciPy may repeat an evaluation.
        np.testing.assert_allclose(minimizer.point.x, expected.x, atol=1e-3)


def test_defaults_converge_to_weighted_logistic_regression():
    weights = np.linspace(0, 2, len(X))
    expected = LogisticRegression(alpha=3, tol=1e-10).fit(X, LABELS, weights)
    network = Network([Layer(3, 5, "softmax")], "numpy", "float64", seed=0)
    history = network.fit(
        X, LABELS, optimizer=LBFGS(), l2=3, sample_weight=weights, metrics="accuracy"
    )
    assert len(history.loss) == network.epochs_trained < 3
    np.testing.assert_allclose(network.predict(X), expected.predict_proba(X), atol=1e-5)
    assert history.metrics["accuracy"][-1] == pytest.approx(expected.score(X, LABELS, weights))


def test_line_search_recovers_from_overflow():
    network = Network.from_sizes([1, 1], output="exp", backend="numpy", seed=0)
    network.layers[0].W = [[0]]
    x = np.linspace(0, 1000, 20)
    network.fit(x, np.exp(x / 500), "poisson", LBFGS())
    assert network.layers[0].W.item() == pytest.approx(1 / 500, rel=0.01)


def test_checkpoint_resumes_exactly_with_a_frozen_layer(tmp_path):
    network, reference = make_network("llvm"), make_network("llvm")
    network.layers[1].trainable = reference.layers[1].trainable = False
    settings = {"optimizer": LBFGS(iterations_per_epoch=2, history_size=3), "l2": 0.1}
    reference.fit(X, LABELS, epochs=5, **settings)
    for epoch_count in (1, 2, 2):  # The first checkpoint has an incomplete history.
        network.fit(X, LABELS, epochs=epoch_count, checkpoint=tmp_path / "model", **settings)
        network = load(tmp_path / "model", "llvm")
    assert np.array_equal(flatten_parameters(network), flatten_parameters(reference))
    assert np.array_equal(network.layers[1].W, make_network().layers[1].W)


def test_early_stopping_restores_best_epoch():
    network, validation = make_network(), (X[30:], LABELS[30:])
    optimizer = LBFGS(iterations_per_epoch=1)
    history = network.fit(X[:30], LABELS[:30], None, optimizer, validation=validation, patience=2)
    assert len(history.loss) == history.best_epoch + 3
    loss = -np.log(network.predict(X[30:])[np.arange(15), LABELS[30:]]).mean()
    assert loss == pytest.approx(min(history.validation_loss), rel=1e-5)


def test_callback_can_edit_and_freeze_a_layer():
    def freeze_at_zero(network, history):
        if len(history.loss) == 1:
            network.layers[0].b *= 0
            network.layers[0].trainable = False

    network, optimizer = make_network(), LBFGS(iterations_per_epoch=2)
    history = network.fit(X, LABELS, None, optimizer, callbacks=freeze_at_zero)
    assert history.loss[-1] < history.loss[1] / 2
    assert not network.layers[0].b.any()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"dropout": 0.1}, "LBFGS does not support dropout"),
        ({"schedule": Cosine(3)}, "LBFGS does not support schedule"),
        ({"max_grad_norm": 1}, "LBFGS does not support max_grad_norm"),
        ({"X": [(X, LABELS)], "y": None}, "LBFGS needs X and y as arrays"),
        ({"X": np.where(X > 2, np.inf, X)}, "X contains infinity"),
    ],
)
def test_unsupported_argument_raises(arguments, message):
    with pytest.raises(ValueError, match=message):
        make_network().fit(**{"X": X, "y": LABELS, "optimizer": LBFGS()} | arguments)


def test_dropout_layer_and_initial_overflow_raise():
    network = Network([Layer(4, 5), Dropout(0.1), Layer(1, 4, "identity")], "numpy")
    with pytest.raises(ValueError, match="LBFGS does not support dropout"):
        network.fit(X, LABELS, optimizer=LBFGS())
    network.layers[1].rate = 0
    with pytest.raises(DivergenceError, match="Scale X and y"):
        network.fit(1e30 * X, LABELS, optimizer=LBFGS())
