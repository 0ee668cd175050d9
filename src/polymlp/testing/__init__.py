"""The conformance suite that every backend must pass. It requires pytest.

Run it with `python -m polymlp.testing NAME`, or subclass `Conformance` in a test module and define
a `backend` fixture.
"""

import pytest

pytest.register_assert_rewrite("polymlp.testing.conformance")

from polymlp.testing.conformance import Conformance  # noqa: E402

__all__ = ["Conformance"]
