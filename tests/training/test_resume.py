"""Training state across checkpoints and consecutive fits, and detection of sorted chunks."""

import pickle
from functools import partial

import numpy as np
import pytest

import polymlp
from polymlp import SGD, Adam, Network
from polymlp.config_key import get_config_key
from polymlp.estimators.mlp.solvers.update_rules import SklearnAdam
from polymlp.io.schema.network import _migrate_schedule, get_key_fields
from polymlp.schedules import Cosine, Exponential, Staircase
from polymlp.testing.conformance import SIZES, flatten_parameters, make_classification_data
from polymlp.training import streaming

X, y = make_classification_data(SIZES, 60)
EARLY_STOPPING = {"optimizer": Adam(0.05), "validation": (X[40:], y[40:]), "batch_size": 16}


def make_network(**options):
    return Network.from_sizes(SIZES, "tanh", "softmax", dtype="float64", seed=0, **options)


def record_checkpoints(directory, monkeypatch, **options):
    """Return the trained network and a copy of every checkpoint that its fit wrote."""
    network = make_network()
    paths = []
    save = Network.save

    def save_copy(network, path):
        paths.append(directory / str(len(paths)))
        save(network, paths[-1])

    with monkeypatch.context() as patch:
        patch.setattr(Network, "save", save_copy)
        network.fit(X[:40], y[:40], checkpoint=directory / "run", **options)
    return network, paths


def decay_linearly(epoch, total=4):
    return max(0, 1 - epoch / total)


@pytest.mark.parametrize(("patience", "schedule"), [(3, None), (99, None), (99, decay_linearly)])
def test_resume_from_every_checkpoint_matches_uninterrupted_fit(
    patience, schedule, tmp_path, monkeypatch
):
    options = EARLY_STOPPING | {"patience": patience, "schedule": schedule, "dropout": 0.1}
    expected, paths = record_checkpoints(tmp_path, monkeypatch, epochs=25, **options)
    assert (expected.epochs_trained < 25) == (patience == 3)
    for path in paths:
        resumed = polymlp.load(path)
        resumed.fit(X[:40], y[:40], epochs=25 - resumed.epochs_trained, **options)
        assert resumed.epochs_trained == expected.epochs_trained
        # One more epoch compares the optimizer state too.
        reference = pickle.loads(pickle.dumps(expected))
        for network in (resumed, reference):
            network.fit(X, y, epochs=1)
        assert np.array_equal(flatten_parameters(resumed), flatten_parameters(reference))


def test_best_epoch_state_is_restored_on_another_backend(backend, tmp_path, monkeypatch):
    options = EARLY_STOPPING | {"patience": 3}
    expected, paths = record_checkpoints(tmp_path, monkeypatch, epochs=25, **options)
    resumed = polymlp.load(paths[-3]).to(backend)
    assert len(resumed.fit(X[:40], y[:40], **options).loss) == 1
    assert np.array_equal(flatten_parameters(resumed), flatten_parameters(expected))


@pytest.mark.parametrize("change", [{"validation": (X, 2 - y)}, {"loss": "squared_error"}])
def test_changed_validation_data_or_loss_discards_best_epoch(change, tmp_path, monkeypatch):
    options = EARLY_STOPPING | {"patience": 3}
    _, paths = record_checkpoints(tmp_path, monkeypatch, epochs=25, **options)
    epoch_weights = []

    def record_weights(network, history):
        epoch_weights.append(flatten_parameters(network))

    for path in paths[-2:]:
        network = polymlp.load(path)
        epoch_weights.clear()
        remaining_epochs = 25 - network.epochs_trained
        history = network.fit(
            X[:40], y[:40], epochs=remaining_epochs, callbacks=record_weights, **options | change
        )
        assert len(history.loss) > 3
        assert np.array_equal(flatten_parameters(network), epoch_weights[history.best_epoch])


def test_fit_after_finished_fit_resets_early_stopping(tmp_path, monkeypatch):
    options = EARLY_STOPPING | {"patience": 3, "epochs": 25}
    network, paths = record_checkpoints(tmp_path, monkeypatch, **options)
    for finished in (network, polymlp.load(paths[-1])):
        assert len(finished.fit(X[:40], y[:40], **options).loss) > 3


def test_failed_resume_keeps_checkpoint_state(tmp_path, monkeypatch):
    options = EARLY_STOPPING | {"patience": 3}
    expected, paths = record_checkpoints(tmp_path, monkeypatch, epochs=25, **options)
    resumed = polymlp.load(paths[-3])
    with pytest.raises(ValueError, match="NaN"):
        resumed.fit(X * np.nan, y, **options)
    resumed.fit(X[:40], y[:40], **options)
    assert np.array_equal(flatten_parameters(resumed), flatten_parameters(expected))


@pytest.mark.parametrize("schedule", [decay_linearly, lambda t: 1 - t / 4, Staircase(4, 0)])
def test_finished_schedule_is_rejected_until_reset(schedule):
    network = make_network()
    network.fit(X, y, epochs=4, schedule=schedule)
    with pytest.raises(ValueError, match="schedule has finished"):
        network.fit(X, y, epochs=4, schedule=schedule)
    network.reset_schedule()
    history = network.fit(X, y, epochs=4, schedule=schedule)
    assert history.loss[-1] < history.loss[0]


def test_changed_schedule_settings_restart_schedule():
    network = make_network()
    reference = make_network()
    for total in (4, 3):
        network.fit(X, y, epochs=total, schedule=partial(decay_linearly, total=total))
        reference.reset_schedule()
        reference.fit(X, y, epochs=total, schedule=lambda t, n=total: decay_linearly(t, n))
    assert np.array_equal(flatten_parameters(network), flatten_parameters(reference))


def test_mutable_schedule_state_does_not_restart_schedule(tmp_path):
    network = make_network()
    times = []

    def record_time(epoch):
        times.append(epoch)
        return 1 / (1 + network.epochs_trained)

    for _ in range(3):
        network.fit(X, y, epochs=2, schedule=record_time, checkpoint=tmp_path / "run")
        network = polymlp.load(tmp_path / "run")
    assert times == sorted(times)
    assert times[-1] == 5


def test_renamed_builtin_classes_keep_saved_state(tmp_path, request):
    options = {"optimizer": SklearnAdam(), "schedule": Cosine(6), "epochs": 3}
    expected = make_network()
    expected.fit(X, y, checkpoint=tmp_path / "run", **options)
    expected.fit(X, y, **options)
    for cls in (SklearnAdam, Cosine):
        request.addfinalizer(partial(setattr, cls, "__name__", cls.__name__))
        cls.__name__ = "Renamed"
    resumed = polymlp.load(tmp_path / "run")
    resumed.fit(X, y, **options)
    assert np.array_equal(flatten_parameters(resumed), flatten_parameters(expected))


@pytest.mark.parametrize(
    "schedule", [Cosine(np.int64(9), 1, 1e-5), Exponential(np.float64(0.8)), Staircase(2)]
)
def test_format_1_schedule_name_is_migrated(schedule):
    assert _migrate_schedule(repr(schedule)) == get_key_fields(get_config_key(schedule))


def make_sorted_chunks(task, row_count=6000, chunk_rows=500):
    """Return a network for `task`, and (X, y) chunks whose rows are sorted by target."""
    rng = np.random.default_rng(0)
    targets = np.sort(rng.normal(size=row_count))
    if task != "regression":
        targets = 1 * (targets > 0)
    features = rng.normal(size=(row_count, 3))
    features[:, 0] += 2 * targets
    if task == "one_hot":
        targets = np.eye(2)[targets]
    starts = range(0, row_count, chunk_rows)
    slices = [slice(start, start + chunk_rows) for start in starts]
    chunks = [(features[rows], targets[rows]) for rows in slices]
    if task == "regression":
        return Network.from_sizes([3, 8, 1], "relu", seed=0), chunks
    return Network.from_sizes([3, 8, 2], "relu", "softmax", seed=0), chunks


@pytest.mark.parametrize("shuffle", [True, False])
@pytest.mark.parametrize("task", ["labels", "one_hot", "regression"])
def test_sorted_chunks_are_rejected(task, shuffle, monkeypatch):
    monkeypatch.setattr(streaming, "_SHUFFLE_BUFFER_ROWS", 1000)
    network, chunks = make_sorted_chunks(task)
    with pytest.raises(ValueError, match="sorted or grouped by y"):
        network.fit(chunks, optimizer=SGD(0.01), batch_size=16, shuffle=shuffle)
    assert network.epochs_trained == 0


@pytest.mark.parametrize("buffer_rows", [2000, 10_000])
@pytest.mark.parametrize("task", ["labels", "regression"])
def test_sorted_rows_are_accepted_if_shuffle_buffer_mixes_them(task, buffer_rows, monkeypatch):
    monkeypatch.setattr(streaming, "_SHUFFLE_BUFFER_ROWS", buffer_rows)
    network, chunks = make_sorted_chunks(task, chunk_rows=20)
    if buffer_rows < 6000:
        np.random.default_rng(0).shuffle(chunks)
    assert network.fit(chunks, optimizer=Adam(0.01)).loss[-1] < 0.45
