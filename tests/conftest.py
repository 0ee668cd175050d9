import matplotlib
import numpy as np
import pytest
from backend_fixtures import BACKENDS

matplotlib.use("agg")


@pytest.fixture(params=BACKENDS)
def backend(request):
    return BACKENDS[request.param]


@pytest.fixture(autouse=True)
def _seed_estimators():
    np.random.seed(0)  # Estimators with random_state=None use this generator.
