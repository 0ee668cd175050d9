"""`to_torch` of the MLP estimators."""

import numpy as np
import pytest
from backend_fixtures import import_optional

from polymlp import MLPClassifier, MLPRegressor, TabularRegressor, to_torch

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
Z = np.random.default_rng(0).normal(size=(200, 3))
X = np.c_[Z * [1, 100, 0.01] + [0, 5000, 0], np.ones(200)]
X[0, 0] = 1e6  # This outlier gives column 0 an upper limit.
QUERY = X[:4].copy()
QUERY[1, 2], QUERY[2, 3] = 9999, 7  # A sentinel, and a new value in a constant column.


@pytest.mark.parametrize(
    ("model", "y"),
    [
        (MLPClassifier(), Z.argmax(axis=1)),
        (MLPClassifier(), Z[:, 1] > 0),
        (MLPClassifier(standardize=False), Z > 0),
        (MLPRegressor(), 50 + 9 * Z[:, :2]),
        (MLPRegressor("poisson"), 40 * np.exp(Z[:, 1])),
        (MLPRegressor("quantile", quantile=[0.1, 0.5, 0.9]), Z[:, 1]),
    ],
)
def test_outputs_and_gradients_match_in_raw_units(model, y):
    torch = import_optional("torch")
    model.set_params(hidden_layer_sizes=8, max_iter=2, backend="numpy").fit(X, y)
    expected = getattr(model, "predict_proba", model.predict)(QUERY)
    module = to_torch(model)
    outputs = module(torch.tensor(QUERY)).detach().numpy()
    np.testing.assert_allclose(outputs, expected, rtol=1e-9, atol=1e-12, strict=True)
    jacobian = torch.autograd.functional.jacobian(lambda x: module(x).sum(0), torch.tensor(QUERY))
    jacobian = jacobian.reshape(-1, *QUERY.shape).transpose(0, 1)
    np.testing.assert_allclose(jacobian, model.compute_jacobian(QUERY), rtol=1e-9, atol=1e-12)


def test_float32_model_resolves_large_targets():
    torch = import_optional("torch")
    model = MLPRegressor(max_iter=2, backend="numpy").fit(X.astype("f4"), 1e9 + Z[:, 1])
    outputs = to_torch(model)(torch.tensor(QUERY)).detach()
    np.testing.assert_allclose(outputs, model.predict(QUERY), rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("model", "message"), [(MLPRegressor(), "not fitted"), (TabularRegressor(), "TabularRegressor")]
)
def test_unfitted_or_tabular_estimator_raises(model, message):
    import_optional("torch")
    with pytest.raises(ValueError, match=message):
        to_torch(model)
