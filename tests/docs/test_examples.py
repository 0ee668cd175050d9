import gzip
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[2]


def run_example(name, capsys):
    runpy.run_path(ROOT / "examples" / f"{name}.py", run_name="__main__")
    return capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("digits", r"accuracy: 9[6-9]"),
        ("xor", r"0 XOR 0 = 0.0.\n0 XOR 1 = (1|0.9).*\n1 XOR 0 = (1|0.9).*\n1 XOR 1 = 0.0"),
        ("logic_gates", r"AND \[0 0 0 1]\nOR  \[0 1 1 1]\nNOT \[1 0]\nXOR \[0 1 1 0]"),
        ("pulse", r"pulse \[0 0 1 1 1 1 0 0]"),
        ("curve", r"tanh layer: R² = 1.00\n.*linear layers: R² = 0.00"),
    ],
)
def test_example_prints_expected_output(name, expected, capsys):
    assert re.search(expected, run_example(name, capsys))


def test_fashion_mnist_reads_idx_files_and_trains(tmp_path, monkeypatch, capsys):
    labels = np.arange(400, dtype=np.uint8) % 10
    images = 255 * np.eye(784, dtype=np.uint8)[labels].reshape(-1, 28, 28)
    for split in ("train", "t10k"):
        for content, array in (("images", images), ("labels", labels)):
            header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">i4").tobytes()
            path = tmp_path / f"{split}-{content}-idx{array.ndim}-ubyte.gz"
            path.write_bytes(gzip.compress(header + array.tobytes()))
    monkeypatch.setattr(sys, "argv", ["fashion_mnist.py", str(tmp_path)])
    assert "accuracy: 100.0%" in run_example("fashion_mnist", capsys)


def test_siren_fits_detail_that_relu_misses(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["siren.py", str(tmp_path / "siren.png")])
    assert re.search(r"sine: .* 0\.00.*\nrelu: .* 0\.[1-9]", run_example("siren", capsys))
    assert (tmp_path / "siren.png").stat().st_size
