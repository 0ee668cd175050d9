"""Models saved by 0.5.0 keep their predictions and resume training as 0.5.0 did."""

import inspect
import json
import pkgutil

import numpy as np
import pytest
from format_1_scenarios import CUSTOM, DIRECTORY, NAMES, TABULAR, compute_results, load_model

import polymlp
from polymlp.io.schema import RECORDS
from polymlp.schedules import Cosine

EXPECTED = json.loads((DIRECTORY / "expected.json").read_text())


@pytest.mark.parametrize("is_saved_again", [False, True])
@pytest.mark.parametrize("name", NAMES)
def test_format_1_model_matches_recorded_results(name, is_saved_again, tmp_path):
    model = load_model(name)
    if is_saved_again:
        model.save(tmp_path / "model")
        model = polymlp.load(tmp_path / "model", "numpy", custom=CUSTOM)
    tolerance = 1e-4 if name in TABULAR else 1e-9  # The ensemble computes in float32.
    np.testing.assert_allclose(
        compute_results(name, model), EXPECTED[name], rtol=tolerance, atol=tolerance
    )


def test_format_1_files_load_and_resume_training():
    """These files must never be regenerated: every release has to read them unchanged."""
    directory = DIRECTORY.parent
    expected = json.loads((directory / "expected.json").read_text())
    network = polymlp.load(directory / "network.safetensors")
    classifier = polymlp.load(directory / "classifier.safetensors")
    regressor = polymlp.load(directory / "regressor.safetensors")
    rows = np.array([[1.0, 200], [3, 100]])
    assert classifier.predict(rows).tolist() == expected["labels"]
    for stage in ("saved", "after one more epoch"):
        results = [network.predict(rows), classifier.predict_proba(rows), regressor.predict(rows)]
        for result, expected_result in zip(results, expected[stage], strict=True):
            np.testing.assert_allclose(result, expected_result, rtol=1e-9)
        network.fit(rows, [0, 1], epochs=1, batch_size=1, dropout=0.3, schedule=Cosine(5))
        classifier.partial_fit(rows, ["no", "yes"])
        regressor.partial_fit(rows, [10, 30])


@pytest.mark.parametrize("kind", RECORDS)
def test_schema_maps_every_constructor_argument(kind):
    record = RECORDS[kind]
    cls = pkgutil.resolve_name(record.class_path)
    names = set(inspect.signature(cls).parameters)
    assert set(record.arguments.values()) == names - {"backend", "callbacks"}
