"""Every backend passes the conformance suite, and tracing preserves NumPy's semantics."""

import numpy as np
import pytest
from backend_fixtures import BACKENDS, import_optional
from problems import run_expression
from sampled_conformance import SampledConformance

from polymlp.testing import Conformance


class TestEveryBackend(Conformance):
    @pytest.fixture(params=[name for name in BACKENDS if name != "jax"])
    def backend(self, request):
        return BACKENDS[request.param]


class TestJax(SampledConformance):
    @pytest.fixture
    def backend(self):
        import_optional("jax")
        return BACKENDS["jax"]


TRACING_EDGE_CASES = {
    "batch input cast to bool": lambda xp, x, W: xp.astype(x, xp.bool) * x,
    "batch input cast twice": lambda xp, x, W: xp.astype(xp.astype(x, xp.int32), x.dtype),
    "T of a vector": lambda xp, x, W: x + xp.sum(W, axis=0).T @ x,
    "T of three axes": lambda xp, x, W: xp.sum((W[:, :, None] * x).T, axis=1).T,
    "logic on floats": lambda xp, x, W: x * xp.logical_and(x - 1, x > 0),
    "logic on integers": lambda xp, x, W: x * xp.logical_not(xp.astype(x > 0, xp.int32)),
}


@pytest.mark.filterwarnings("error:running uncompiled")
@pytest.mark.parametrize("name", TRACING_EDGE_CASES)
def test_traced_expression_matches_numpy(name):
    x = np.random.default_rng(0).integers(-4, 5, (19, 37)) / 2
    actual = run_expression(BACKENDS["llvm"], TRACING_EDGE_CASES[name], x)
    expected = run_expression(BACKENDS["numpy"], TRACING_EDGE_CASES[name], x)
    np.testing.assert_allclose(actual, expected, atol=1e-12)
