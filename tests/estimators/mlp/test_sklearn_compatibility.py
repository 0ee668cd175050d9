"""scikit-learn's estimator checks and test suite, and its MLP as the reference implementation."""

import copy
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from sklearn import neural_network
from sklearn.datasets import load_iris, make_multilabel_classification
from sklearn.utils.estimator_checks import parametrize_with_checks

import polymlp
from polymlp import MLPClassifier, MLPRegressor

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


@pytest.mark.filterwarnings("ignore")
@parametrize_with_checks([MLPClassifier(), MLPRegressor()])
def test_estimator_checks(estimator, check):
    check(estimator)


# scikit-learn's tests that use its private names, and those that fail by design.
PRIVATE_API_TESTS = {
    "test_fit",
    "test_gradient",
    "test_learning_rate_warmstart",
    "test_adaptive_learning_rate",
    "test_n_iter_no_change",
    "test_n_iter_no_change_inf",
}
EXPECTED_FAILURES = {
    "test_lbfgs_classification_maxfun": "expects no convergence in ten steps, which scaling gives",
    "test_nonfinite_params": "expects an error on inputs near 1e308, which are scaled and fitted",
    "test_early_stopping_stratified": "expects scikit-learn's message for a class of one row",
    "test_mlp_partial_fit_after_fit": "expects an error where training resumes",
    "test_mlp_diverging_loss": "expects a model with a NaN loss instead of DivergenceError",
}


def test_sklearn_test_suite_passes_with_replaced_classes(tmp_path):
    (tmp_path / "swap.py").write_text(
        "from sklearn.conftest import pytest_generate_tests\n"
        "import numpy; numpy.random.seed(0)\n"
        "import polymlp, sklearn.neural_network as module\n"
        "module.MLPClassifier, module.MLPRegressor = polymlp.MLPClassifier, polymlp.MLPRegressor\n"
    )
    source = Path(neural_network.__file__).parent / "tests" / "test_mlp.py"
    (tmp_path / "pytest.ini").touch()  # Otherwise pytest may find this project's configuration.
    options = "-m pytest -c pytest.ini --noconftest -p swap -p no:cacheprovider -rA"
    command = [sys.executable, *options.split(), source]
    report = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    results = re.findall(r"^(PASSED|FAILED|ERROR) \S*::(\w+)", report, re.MULTILINE)
    public = [(outcome, name) for outcome, name in results if name not in PRIVATE_API_TESTS]
    assert {name for outcome, name in public if outcome != "PASSED"} == set(EXPECTED_FAILURES), (
        report
    )
    assert sum(outcome == "PASSED" for outcome, _ in public) >= 46


X, SPECIES = load_iris(return_X_y=True)
X = (X - X.mean(axis=0)) / X.std(axis=0)
MULTILABEL_TARGETS = make_multilabel_classification(len(X), random_state=0)[1]


@pytest.mark.parametrize(
    ("name", "y", "settings"),
    [
        ("MLPClassifier", SPECIES, {"solver": "adam", "epsilon": 1e-3}),
        ("MLPClassifier", SPECIES > 0, {"solver": "sgd", "learning_rate": "invscaling"}),
        ("MLPClassifier", MULTILABEL_TARGETS, {"solver": "sgd", "nesterovs_momentum": False}),
        ("MLPClassifier", SPECIES, {"solver": "lbfgs"}),
        ("MLPRegressor", X[:, :2] ** 2, {"solver": "adam", "batch_size": 40}),
        ("MLPRegressor", SPECIES, {"solver": "sgd", "loss": "poisson", "activation": "logistic"}),
        ("MLPRegressor", SPECIES, {"solver": "lbfgs", "activation": "tanh"}),
    ],
)
@pytest.mark.parametrize("weighted", [False, True])
def test_training_from_same_weights_matches_sklearn(name, y, settings, weighted):
    settings = {"alpha": 0.5, "learning_rate_init": 0.02, "shuffle": False, **settings}
    expected = getattr(neural_network, name)(max_iter=1, random_state=0, **settings).fit(X, y)
    expected.t_, expected.loss_curve_ = 0, []
    expected.set_params(warm_start=True, max_iter=6)
    actual = getattr(polymlp, name).from_sklearn(copy.deepcopy(expected))
    np.testing.assert_allclose(actual.predict(X), expected.predict(X))

    weights = (
        1.0 + np.arange(len(X)) % 5 if weighted else None
    )  # every batch has the same mean weight
    for model in (actual, expected):
        model.fit(X, y, sample_weight=weights)
    for a, b in zip(
        actual.coefs_ + actual.intercepts_, expected.coefs_ + expected.intercepts_, strict=True
    ):
        np.testing.assert_allclose(a, b, atol=1e-8)
    # With several batches an epoch, the penalty in polymlp's loss is an estimate.
    assert actual.loss_ == pytest.approx(
        expected.loss_, rel=1e-2 if "batch_size" in settings else 1e-8
    )
    for attribute in ("n_iter_", "t_", "n_layers_", "n_outputs_", "out_activation_"):
        assert getattr(actual, attribute) == getattr(expected, attribute)


@pytest.mark.parametrize("name", ["MLPClassifier", "MLPRegressor"])
def test_parameters_and_defaults_include_sklearn(name):
    actual, expected = (
        getattr(module, name)().get_params() for module in (polymlp, neural_network)
    )
    assert expected.items() <= actual.items()
