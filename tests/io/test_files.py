"""Saving and loading: round trips, interrupted writes and corrupt files."""

import json
import os
import pickle
import signal

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
from subprocesses import run_script

import polymlp
from polymlp import SGD, Adam, MLPClassifier, MLPRegressor, Network
from polymlp.activations import LeakyReLU
from polymlp.io import container
from polymlp.losses import Huber
from polymlp.schedules import Cosine
from polymlp.testing.conformance import (
    SIZES,
    PseudoHuber,
    Snake,
    flatten_parameters,
    make_classification_data,
)

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
requires_posix = pytest.mark.skipif(
    os.name != "posix", reason="requires POSIX signals, limits and modes"
)
X, y = make_classification_data(SIZES)
FIT_OPTIONS = {"batch_size": 16, "dropout": 0.2, "schedule": Cosine(7)}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def make_network(**options):
    return Network.from_sizes(SIZES, LeakyReLU(0.2), "softmax", seed=2**70, **options)


@pytest.mark.parametrize("optimizer", [Adam(), SGD(0.1, 0.9)])
def test_resume_after_load_matches_uninterrupted_fit(backend, path, optimizer):
    reference = make_network(backend=backend)
    reference.fit(X, y, optimizer=optimizer, epochs=7, **FIT_OPTIONS)
    saved = make_network(backend=backend)
    saved.fit(X, y, optimizer=optimizer, epochs=3, **FIT_OPTIONS)
    saved.save(path)
    loaded_on_host = polymlp.load(path, "numpy")
    assert np.array_equal(flatten_parameters(loaded_on_host), flatten_parameters(saved))
    resumed = polymlp.load(path, backend)
    resumed.fit(X, y, optimizer=optimizer, epochs=4, **FIT_OPTIONS)
    assert np.array_equal(flatten_parameters(resumed), flatten_parameters(reference))


@requires_posix
def test_checkpoint_of_killed_process_resumes_exactly(path):
    # The subprocess receives its inputs by pickle, because this module is slow to import.
    inputs_path = path.with_name("inputs.pickle")
    inputs_path.write_bytes(pickle.dumps((make_network(), X, y, FIT_OPTIONS)))
    script = """
        import os, pathlib, pickle, signal, sys

        def kill_at_epoch_3(model, history):
            if len(history.loss) == 3:
                os.kill(os.getpid(), signal.SIGKILL)

        model, X, y, options = pickle.loads(pathlib.Path(sys.argv[1]).read_bytes())
        model.fit(X, y, epochs=7, checkpoint=sys.argv[2], callbacks=kill_at_epoch_3, **options)
    """
    result = run_script(script, inputs_path, path)
    assert result.returncode == -signal.SIGKILL, result.stderr
    resumed = polymlp.load(path)
    assert resumed.epochs_trained == 3
    resumed.fit(X, y, epochs=7 - resumed.epochs_trained, **FIT_OPTIONS)
    reference = make_network()
    reference.fit(X, y, epochs=7, **FIT_OPTIONS)
    assert np.array_equal(flatten_parameters(resumed), flatten_parameters(reference))


@requires_posix
@pytest.mark.parametrize("handler", ["SIG_IGN", "SIG_DFL"], ids=["write_error", "process_killed"])
def test_interrupted_save_preserves_existing_file(path, handler):
    make_network().save(path)
    original_content = path.read_bytes()
    script = """
        import resource, signal, sys, polymlp.io.serializer
        signal.signal(signal.SIGXFSZ, getattr(signal, sys.argv[2]))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
        polymlp.Network.from_sizes([100, 100], backend="numpy").save(sys.argv[1])
    """
    result = run_script(script, path, handler)
    assert path.read_bytes() == original_content
    if handler == "SIG_IGN":
        assert "File too large" in result.stderr
        assert list(path.parent.iterdir()) == [path]
    else:
        assert result.returncode == -signal.SIGXFSZ


@requires_posix
def test_save_preserves_mode_and_follows_symlink(path):
    path.touch(0o640)
    link = path.with_name("link")
    link.symlink_to(path)
    make_network().save(link)
    assert link.is_symlink()
    assert path.stat().st_mode & 0o777 == 0o640
    assert np.array_equal(
        flatten_parameters(polymlp.load(path)), flatten_parameters(make_network())
    )


FRAME = pd.DataFrame(X * 1e3 + 7, columns=["a", "b c", "é", '"', "\0"]).assign(constant=1)


@pytest.mark.parametrize(
    ("model", "target"),
    [
        (MLPClassifier(class_weight={"é": 2}, early_stopping=True), np.array(["a", "é", "1"])[y]),
        (MLPClassifier([4, 3], solver="sgd", learning_rate="adaptive", tol=9), y > 0),
        (MLPClassifier(n_iter_no_change=np.inf, random_state=np.random.RandomState(0)), X > 0),
        (MLPRegressor(Huber(0.3), np.array([5]), LeakyReLU(0.3), dropout=(0.1,)), 1e6 * X[:, :2]),
        (
            MLPRegressor(
                "poisson",
                standardize=False,
                learning_rate_init=1e-9,
                hidden_layer_sizes=2,
                activation="tanh",
            ),
            y,
        ),
    ],
)
def test_estimator_round_trip_preserves_all_state(path, model, target):
    model.set_params(max_iter=15, batch_size=16).fit(FRAME, target).save(path)
    loaded = polymlp.load(path)
    assert vars(loaded).keys() == vars(model).keys() - {"_class_weights"}
    assert loaded.predict(FRAME).dtype == model.predict(FRAME).dtype
    for estimator in (model, loaded):
        estimator.partial_fit(3 * FRAME, target)
    assert np.array_equal(loaded.logits(FRAME), model.logits(FRAME))
    assert np.array_equal(loaded.predict(FRAME), model.predict(FRAME))
    assert loaded.loss_curve_ == model.loss_curve_


def test_load_requires_custom_functions(path):
    snake = Snake()
    snake.period = 2
    model = MLPRegressor(PseudoHuber(), activation=snake, max_iter=2).fit(X, y)
    model.save(path)
    with pytest.raises(ValueError, match=r"custom=\[PseudoHuber\(\)\]"):
        polymlp.load(path)
    with pytest.raises(ValueError, match=r"Snake\(period=2\)"):
        polymlp.load(path, custom=[PseudoHuber(), Snake()])
    loaded = polymlp.load(path, custom=[snake, PseudoHuber()])
    assert np.array_equal(loaded.predict(X), model.predict(X))


def encode_header(entries):
    text = json.dumps(entries).encode()
    return len(text).to_bytes(8, "little") + text


HUGE_TENSOR = {"dtype": "F32", "shape": [10**6, 10**6], "data_offsets": [0, 4 * 10**12]}


@pytest.mark.parametrize(
    ("corrupt", "cause"),
    [
        (lambda content: b"", "truncated"),
        (lambda content: content[:100], "truncated"),
        (lambda content: content[:-1], "truncated"),
        (lambda content: content[:-1] + bytes([content[-1] ^ 1]), "altered"),
        (lambda content: content.replace(b"0.2", b"0.3", 1), "altered"),
        (lambda content: content.replace(b'"polymlp":"2"', b'"polymlp":"3"'), "newer"),
        (lambda content: pickle.dumps(make_network()), "not a polymlp model"),
        (lambda content: safetensors.numpy.save({"W": X}), "not a polymlp model"),
        (lambda content: encode_header({"W": HUGE_TENSOR}), "truncated"),
        (lambda content: b"\xff" * 8 + b"{}", "corrupt"),
    ],
)
def test_invalid_file_raises_error_that_names_cause(path, corrupt, cause):
    make_network().save(path)
    path.write_bytes(corrupt(path.read_bytes()))
    with pytest.raises(ValueError, match=cause):
        polymlp.load(path)


@pytest.mark.parametrize(
    "document",
    [3, {"kind": "eval"}, {"kind": "MLPRegressor"}, {"kind": "Network", "layers": [[10**9] * 3]}],
)
def test_invalid_document_with_valid_checksum_is_rejected(path, document):
    container.write_container(path, document, {})
    with pytest.raises(ValueError, match="altered"):
        polymlp.load(path)


def test_random_corruption_never_loads_different_model(path):
    original = make_network()
    original.fit(X, y, epochs=1)
    original.save(path)
    content = path.read_bytes()
    header_size = int.from_bytes(content[:8], "little")
    metadata = json.loads(content[8 : 8 + header_size])["__metadata__"]
    expected_document = json.loads(metadata["model"])

    rng = np.random.default_rng(0)
    alphabet = np.frombuffer(b'0123456789"{}[],F\0\xff', np.uint8)
    variants = set()  # About one edit in ten changes nothing.
    for _ in range(1500):
        start = rng.integers(len(content))
        inserted = rng.choice(alphabet, rng.integers(3)).tobytes()
        deleted_count = rng.choice([len(inserted), 1, 999])
        variants.add(content[:start] + inserted + content[start + deleted_count :])

    rejected_count = 0
    for variant in sorted(variants):
        path.unlink()  # Overwriting a file makes ext4 flush it, which is slow.
        path.write_bytes(variant)
        try:
            loaded = polymlp.load(path, "numpy")
        except ValueError:
            rejected_count += 1
        else:
            loaded.save(path)
            document, _, _ = container.read_container(path)
            assert document == expected_document
            assert np.array_equal(flatten_parameters(loaded), flatten_parameters(original))
    assert rejected_count > 1000
