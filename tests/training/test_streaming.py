"""Data that is memory-mapped, or comes in chunks."""

import sqlite3
import threading
import tracemalloc

import numpy as np
import pytest
from strict_backend import StrictBackend

from polymlp import SGD, Adam, Backend, Loss, MLPClassifier, Network
from polymlp.data import dataset, lazy
from polymlp.randomness import LazyPermutation
from polymlp.schedules import Cosine
from polymlp.testing.conformance import (
    SIZES,
    assert_close,
    flatten_parameters,
    make_classification_data,
)
from polymlp.training import streaming
from polymlp.training.batch_layout import LocalLayout

X, y = make_classification_data(SIZES, 200)


def make_network(**options):
    return Network.from_sizes(SIZES, "tanh", "softmax", dtype="float64", seed=0, **options)


def save_and_map(path, array):
    np.save(path, array)
    return np.load(path, mmap_mode="r")


@pytest.fixture(autouse=True)
def _use_small_shuffle_buffers(monkeypatch):
    monkeypatch.setattr(streaming, "_SHUFFLE_BUFFER_ROWS", 50)


@pytest.mark.parametrize("dtype", ["float32", "uint8", "float16", ">i4"])
def test_memory_mapped_file_matches_array(backend, dtype, tmp_path, monkeypatch):
    rows, expected, net = (
        (9 + X).astype(dtype),
        make_network(backend="numpy"),
        make_network(backend=backend),
    )
    expected.fit(rows, y, epochs=2, batch_size=20)
    monkeypatch.setattr(lazy, "_MAX_COPIED_BYTES", 0)
    monkeypatch.setattr(dataset, "_MAX_STREAMED_BYTES", 5000)
    rows, labels = (
        save_and_map(tmp_path / "X.npy", rows),
        save_and_map(tmp_path / "y.npy", y.astype(dtype)),
    )
    net.fit(rows, labels, epochs=2, batch_size=20)
    assert_close(net.predict(rows), expected.predict(rows), "float64")


@pytest.mark.parametrize("dtype", ["uint8", "float16", "float64"])
def test_sorted_file_trains_without_copy(dtype, tmp_path, monkeypatch):
    monkeypatch.setattr(lazy, "_MAX_COPIED_BYTES", 2**20)
    monkeypatch.setattr(dataset, "_MAX_STREAMED_BYTES", 2**19)
    monkeypatch.setattr(Backend, "batch_elements", 2**17)
    labels = np.arange(50_000) // 12_500
    rows = np.random.default_rng(0).integers(0, 2, (50_000, 400), np.uint8)
    rows = save_and_map(
        tmp_path / "X.npy", (rows + (np.arange(400) // 100 == labels[:, None])).astype(dtype)
    )

    def compute_accuracies():
        net = Network.from_sizes([400, 4], output="softmax", seed=0)
        net.fit(rows, labels, optimizer=Adam(0.01), epochs=1)
        model = MLPClassifier(8, max_iter=1, early_stopping=True, learning_rate_init=0.01)
        return np.mean(net.predict(rows).argmax(1) == labels), model.fit(rows, labels).score(
            rows, labels
        )

    assert min(compute_accuracies()) > 0.99
    tracemalloc.start()
    compute_accuracies()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < rows.size * 0.6  # less than a byte for each entry


@pytest.mark.parametrize("n", [2**16, 2**16 + 1, 100_003])
def test_lazy_permutation_is_uniform(n):
    first, second = (LazyPermutation(n, key, np.asarray) for key in (2**63 + 5, 2**63 + 6))
    order = np.concatenate([first[:999], first[999:]])
    assert np.array_equal(np.sort(order), np.arange(n))
    for other in (np.arange(n), np.roll(order, 1), second[:]):
        assert abs(np.corrcoef(order, other)[0, 1]) < 0.02
    means = (order[: n // 64 * 64].reshape(-1, 64) / n).mean(axis=1)
    assert means.std() == pytest.approx((12 * 64) ** -0.5, rel=0.15)


def test_lazy_permutation_trains_like_numpy_on_every_backend(backend, monkeypatch):
    monkeypatch.setattr(dataset, "_MAX_MATERIALIZED_ORDER_ROWS", 10)
    monkeypatch.setattr(dataset, "_MAX_ROWS_PER_CALL", 100)
    net, expected = make_network(backend=backend), make_network(backend="numpy")
    histories = [model.fit(X, y, epochs=2, batch_size=50).loss for model in (net, expected)]
    assert_close(*histories, "float64")


def iter_chunks():
    """Yield chunks of many lengths, as views of one reused buffer."""
    buffer = np.empty_like(X)
    for rows in np.split(np.arange(200), [1, 1, 8, 130, 131, 190]):
        buffer[: len(rows)] = X[rows]
        yield buffer[: len(rows)], y[rows].tolist()


def test_unshuffled_chunks_match_arrays(backend):
    settings = {"epochs": 2, "batch_size": 16, "shuffle": False, "dropout": 0.2}
    settings |= {"schedule": Cosine(2, warmup=0.5), "validation": (X[:9], y[:9])}
    net, expected = make_network(backend=backend), make_network(backend="numpy")
    history, expected_history = net.fit(iter_chunks, **settings), expected.fit(X, y, **settings)
    assert_close(flatten_parameters(net), flatten_parameters(expected), "float64")
    assert_close(
        history.loss + history.validation_loss,
        expected_history.loss + expected_history.validation_loss,
        "float64",
    )


def test_weighted_chunks_match_weighted_arrays(backend):
    weights = 1e303 * np.arange(200) ** 2 * (np.arange(200) >= 8)  # The first chunk has no weight.
    chunks = [(X[i], y[i], weights[i]) for i in np.split(np.arange(200), [8, 130, 131])]
    settings = {"optimizer": SGD(0.1), "epochs": 2, "batch_size": 16, "shuffle": False}
    net, expected = make_network(backend=backend), make_network(backend="numpy")
    history = net.fit(chunks, **settings)
    expected_history = expected.fit(X, y, sample_weight=weights, **settings)
    assert_close(flatten_parameters(net), flatten_parameters(expected), "float64")
    assert_close(history.loss, expected_history.loss, "float64")


def test_sorted_chunk_check_sees_loss_changed_by_callback():
    class ScaledError(Loss):
        scale = 1.0

        def __call__(self, xp, a, y):
            return self.scale * xp.sum(xp.square(a - y), axis=0)

        def derivative(self, xp, a, y):
            return self.scale * 2 * (a - y)

    def reduce_scale(net, history):
        loss.scale *= 0.1

    loss, chunks = ScaledError(), [(X, np.linspace(-1, 1, len(X)))]
    net = Network.from_sizes([SIZES[0], 1], seed=0)
    history = net.fit(chunks, None, loss, SGD(0), 2, shuffle=False, callbacks=reduce_scale)
    assert history.loss[1] == pytest.approx(0.1 * history.loss[0])


def test_weighted_generator_raises_because_mean_needs_a_pass():
    with pytest.raises(ValueError, match=r"exhausted.*sample weights"):
        make_network().fit((chunk for chunk in [(X, y, 1 + y)]), epochs=1)


def test_streamed_inference_batch_respects_upload_limit(monkeypatch, tmp_path):
    monkeypatch.setattr(lazy, "_MAX_COPIED_BYTES", 0)
    monkeypatch.setattr(dataset, "_MAX_STREAMED_BYTES", 1000)
    backend, upload_sizes = StrictBackend(), []
    net, upload = make_network(backend=backend), backend.asarray
    monkeypatch.setattr(backend, "asarray", lambda a: upload_sizes.append(a.nbytes) or upload(a))
    assert_close(
        net.predict(save_and_map(tmp_path / "X.npy", X)), make_network().predict(X), "float64"
    )
    assert 0 < max(upload_sizes) <= 1000


def test_shuffled_chunks_train_on_each_row_once():
    net = make_network()
    chunk_history = net.fit(iter_chunks, optimizer=Adam(0), epochs=1, batch_size=16)
    assert_close(chunk_history.loss, net.fit(X, y, optimizer=Adam(0), epochs=1).loss, "float64")
    results = [
        make_network().fit(iter_chunks, batch_size=16, shuffle=s).loss for s in (True, False)
    ]
    assert results[0] != results[1]


def test_database_is_read_on_calling_thread_during_training(monkeypatch):
    database, has_read_chunk = sqlite3.connect(":memory:"), threading.Event()
    database.execute("create table t (a, b, c, d, e, label)")
    database.executemany("insert into t values (?, ?, ?, ?, ?, ?)", np.c_[X, y].tolist())

    def source():
        cursor = database.execute("select * from t")
        while rows := cursor.fetchmany(60):
            yield [row[:5] for row in rows], [row[5] for row in rows]
            has_read_chunk.set()

    def iter_calls(*args, original=LocalLayout.iter_calls):
        assert has_read_chunk.wait(30)
        return original(*args)

    monkeypatch.setattr(LocalLayout, "iter_calls", iter_calls)
    assert len(make_network().fit(source, epochs=2, batch_size=10).loss) == 2
    database.close()


@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
def test_failing_source_keeps_last_complete_epoch(error):
    net, expected = make_network(), make_network()

    def source():
        yield from iter_chunks()
        if net.epochs_trained:
            raise error

    with pytest.raises(error):
        net.fit(source, batch_size=16)
    expected.fit(iter_chunks, epochs=1, batch_size=16)
    assert np.array_equal(flatten_parameters(net), flatten_parameters(expected))


def test_exhausted_source_raises():
    assert len(make_network().fit(iter_chunks(), epochs=1).loss) == 1
    with pytest.raises(ValueError, match="exhausted"):
        make_network().fit(iter_chunks(), epochs=2)
    generator = iter_chunks()
    with pytest.raises(ValueError, match="yielded no rows"):
        make_network().fit(lambda: generator, epochs=2)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (X, "y is missing"),
        (X.tolist(), "y is missing"),
        ([(X, y), (X[:, 1:], y)], "X of chunk 1 must have shape"),
        ([(X, y), (X, y[1:])], "y of chunk 1 must have a row for each"),
        ([(X, y), (X * np.nan, y)], "X of chunk 1 contains NaN"),
        ([(X, y, y), (X, y)], "every chunk or none must have sample_weight, and chunk 1"),
        ([(X, y, y), (X, y, -y)], "sample_weight of chunk 1 has negative"),
        ([(X, y, y), (X, y, y * np.nan)], "sample_weight of chunk 1 contains NaN"),
        ([(X, y, y[1:])], "sample_weight of chunk 0 must have one weight"),
        ([(X, y, 0 * y)], "no row of X has a sample weight above 0"),
    ],
)
def test_invalid_chunk_error_names_chunk(source, message):
    with pytest.raises(ValueError, match=message):
        make_network().fit(source)
