"""The conformance suite for the backends that are slowest to compile."""

import zlib

import pytest

from polymlp.testing import Conformance


class SampledConformance(Conformance):
    """Runs each case in one dtype, which a hash of its name selects, instead of in both."""

    @pytest.fixture
    def dtype(self, request):
        return ("float32", "float64")[zlib.crc32(request.node.name.encode()) % 2]
