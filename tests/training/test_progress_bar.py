import sys

import numpy as np
import pytest

from polymlp import Network
from polymlp.training import progress_bar

X = np.random.default_rng(0).normal(size=(80, 2))
y = (X[:, 0] > 0).astype(int)


@pytest.mark.parametrize(
    ("stderr_type", "delay", "progress", "is_shown"),
    [
        ("terminal", 0, None, True),
        ("notebook", 0, None, True),
        ("pipe", 0, None, False),
        ("terminal", 99, None, False),
        ("terminal", 0, False, False),
        ("pipe", 99, True, True),
    ],
)
def test_bar_is_shown_on_request_or_for_long_interactive_fit(
    monkeypatch, capsys, stderr_type, delay, progress, is_shown
):
    monkeypatch.setattr(progress_bar, "_DELAY_SECONDS", delay)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: stderr_type == "terminal")
    if stderr_type == "notebook":
        monkeypatch.setitem(sys.modules, "ipykernel", sys)
    network = Network.from_sizes([2, 8, 1], output="sigmoid", seed=0)
    history = network.fit(X, y, validation=(X, y), progress=progress)

    stdout, stderr = capsys.readouterr()
    assert not stdout
    if is_shown:
        final_losses = f"loss {history.loss[-1]:.4g}, validation {history.validation_loss[-1]:.4g}"
        assert "10/10" in stderr
        assert final_losses in stderr
    else:
        assert not stderr
