"""`python -m polymlp.testing NAME [pytest options]` runs the suite on an installed backend."""

import sys

import pytest

from polymlp import Backend, get_backend
from polymlp.testing import Conformance


class TestBackend(Conformance):
    @pytest.fixture
    def backend(self) -> Backend:
        return get_backend(sys.argv[1])


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    sys.exit(pytest.main([__file__, "-q", "-p", "no:cacheprovider", *sys.argv[2:]]))
