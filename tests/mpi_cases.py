"""The scenarios that test_distributed.py runs on three ranks. Each prints its name if it passes."""

import shutil
import sys
import warnings
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from mpi4py import MPI
from strict_backend import StrictBackend

from polymlp import SGD, Activation, Adam, DivergenceError, Muon, Network, get_backend, load
from polymlp.schedules import Cosine
from polymlp.testing.conformance import (
    SIZES,
    assert_close,
    flatten_parameters,
    make_classification_data,
)
from polymlp.training import streaming
from polymlp_llvm.schedule.tuning import override_tuning

comm, rank, output_directory = MPI.COMM_WORLD, MPI.COMM_WORLD.rank, Path(sys.argv[1])
AVAILABLE_BACKEND_NAMES = sys.argv[2:]
X, y = make_classification_data(SIZES, 60)
LOCAL_ROWS = [slice(0, 41), slice(41, 41), slice(41, 60)][rank]  # uneven, and one is empty


def make_network(activation="tanh", **options):
    return Network.from_sizes(SIZES, activation, "softmax", dtype="float64", **options)


def make_compiled_only_backend():
    """Return the emulated `cupy` backend, for which running uncompiled is an error."""
    warnings.filterwarnings("ignore", "`NBitBase` is deprecated")
    from fake_gpu.backend import CudaOnCpu

    backend = CudaOnCpu()
    backend.compile = partial(backend._compile_with_fallback, uncompiled=None)
    return backend


def list_local_backends():
    """JAX and PyTorch take seconds to import, so they share a fit, on one rank each."""
    backends = ["numpy", "llvm", StrictBackend()]
    if "cupy" in AVAILABLE_BACKEND_NAMES:
        backends += ["cupy", get_backend("cupy", compiled=False)]
    elif find_spec("cupy") and shutil.which("g++"):
        backends.append(make_compiled_only_backend() if rank == 0 else "numpy")
    name = ["jax", "numpy", "torch"][rank]
    return [*backends, name if name in AVAILABLE_BACKEND_NAMES else "numpy"]


def assert_equal_on_all_ranks(*values):
    assert len(set(comm.allgather(repr([np.asarray(v).tolist() for v in values])))) == 1


def check_full_batch_matches_single_process():
    weights = np.arange(1, 61) ** 2 * (np.arange(60) < 50)
    settings = {"optimizer": SGD(0.5, 0.5), "epochs": 3, "batch_size": 99, "dropout": 0.2, "l2": 1}
    settings["metrics"] = "accuracy"
    reference = make_network(backend="numpy", seed=0)
    expected = reference.fit(X, y, sample_weight=weights, validation=(X, y, weights), **settings)
    for backend in list_local_backends():
        net, rows = (
            make_network(backend=backend, seed=rank),
            (X[LOCAL_ROWS], y[LOCAL_ROWS], weights[LOCAL_ROWS]),
        )
        history = net.fit(*rows[:2], sample_weight=rows[2], validation=rows, comm=comm, **settings)
        assert_close(flatten_parameters(net), flatten_parameters(reference), "float64")
        assert_close(history.loss, expected.loss, "float64")
        assert_close(history.validation_loss, expected.validation_loss, "float64")
        for name in ("metrics", "validation_metrics"):
            assert_close(*(getattr(h, name)["accuracy"] for h in (history, expected)), "float64")


def check_one_all_reduce_per_global_batch():
    class CountingComm(MPI.Intracomm):
        calls = 0

        def Allreduce(self, *args):
            CountingComm.calls += 1
            super().Allreduce(*args)

    net, reference = make_network(seed=0, threads=2), make_network(seed=0)
    rows = [np.arange(60) % 3 > 0, np.zeros(60, bool), np.arange(60) % 3 == 0][rank]
    settings = {"optimizer": Muon(), "epochs": 2, "batch_size": 27, "shuffle": False}
    with override_tuning(min_partition_cycles=10, min_thread_cycles=1):
        net.fit(X[rows], y[rows], comm=CountingComm(comm), **settings)
    reference.fit(X, y, **settings)
    assert CountingComm.calls == 2 * 3
    assert_close(flatten_parameters(net), flatten_parameters(reference), "float64")


def check_chunks_match_arrays():
    weights = np.arange(60) % 7
    columns = dict(zip("abcde", X[LOCAL_ROWS].T))
    local = columns, y[LOCAL_ROWS], weights[LOCAL_ROWS]
    names = "edcba" if rank else "abcde"
    chunks = [
        ({name: columns[name][rows] for name in names}, local[1][rows], local[2][rows])
        for rows in np.array_split(np.arange(len(local[1])), 5)
        if len(rows)
    ]
    settings = {"optimizer": SGD(0.1), "epochs": 2, "batch_size": 8, "dropout": 0.2}
    settings |= {"shuffle": False, "schedule": Cosine(2), "comm": comm}
    expected = make_network(seed=0)
    expected_history = expected.fit(*local[:2], sample_weight=local[2], **settings)
    for buffer_rows, backend in ((2**16, "numpy"), (10, "llvm")):
        net = make_network(seed=rank, backend=backend)
        with patch.object(streaming, "_SHUFFLE_BUFFER_ROWS", buffer_rows):
            assert_close(net.fit(chunks, **settings).loss, expected_history.loss, "float64")
        assert_close(flatten_parameters(net), flatten_parameters(expected), "float64")

    # With a learning rate of 0, a shuffled epoch's loss shows that each row is read once.
    settings = {"optimizer": SGD(0), "epochs": 1, "batch_size": 8}
    expected_loss = net.fit(X, y, sample_weight=weights, **settings).loss
    with patch.object(streaming, "_SHUFFLE_BUFFER_ROWS", 10):
        assert_close(net.fit(chunks, comm=comm, **settings).loss, expected_loss, "float64")
        for sizes in ((3, 2), (3, 4), (3, 0)):
            passes = (chunks[:size] for size in sizes)
            with pytest.raises(ValueError, match="same number of rows"):
                net.fit(partial(next, passes) if rank == 0 else chunks, comm=comm, **settings)


def check_all_ranks_stop_and_rank_0_saves():
    net, path = make_network(), output_directory / f"rank{rank}"
    history = net.fit(
        X[LOCAL_ROWS],
        y[LOCAL_ROWS],
        optimizer=Adam(0.05),
        batch_size=25,
        validation=(X[LOCAL_ROWS], 2 - y[LOCAL_ROWS]),
        callbacks=lambda net, history: rank == 2 and len(history.loss) == 3,
        patience=5,
        checkpoint=path,
        comm=comm,
    )
    assert len(history.loss) == 3
    assert_equal_on_all_ranks(flatten_parameters(net), history.loss, history.validation_loss)
    assert [file.name for file in output_directory.iterdir()] == ["rank0"]
    assert np.array_equal(
        flatten_parameters(load(output_directory / "rank0")), flatten_parameters(net)
    )


def check_resumed_run_matches_uninterrupted():
    comm.Barrier()  # the previous scenario lists the directory
    directory = output_directory / "resume"
    directory.mkdir(exist_ok=True)
    options = {
        "optimizer": Adam(0.05),
        "validation": (X[LOCAL_ROWS], 2 - y[LOCAL_ROWS]),
        "comm": comm,
    }
    options |= {"patience": 4, "checkpoint": directory / "run"}

    def copy_checkpoint(net, history):
        if rank == 0:
            shutil.copy(directory / "run", directory / str(net.epochs_trained))

    expected = make_network(seed=0)
    expected.fit(X[LOCAL_ROWS], y[LOCAL_ROWS], epochs=50, callbacks=copy_checkpoint, **options)
    for epoch in (expected.epochs_trained - 2, expected.epochs_trained):
        resumed = load(directory / str(epoch)) if rank == 0 else make_network()
        resumed.fit(X[LOCAL_ROWS], y[LOCAL_ROWS], epochs=50 - epoch, **options)
        assert resumed.epochs_trained == expected.epochs_trained
        assert np.array_equal(flatten_parameters(resumed), flatten_parameters(expected))


def check_columns_follow_first_rank():
    columns = dict(zip("abcde", X[LOCAL_ROWS].T))
    table = dict(reversed(columns.items())) if rank else columns
    net, expected = make_network(seed=0), make_network(seed=0)
    net.fit(table, y[LOCAL_ROWS], epochs=1, validation=(table, y[LOCAL_ROWS]), comm=comm)
    expected.fit(X[LOCAL_ROWS], y[LOCAL_ROWS], epochs=1, comm=comm)
    assert net.feature_names == tuple("abcde")
    assert_close(flatten_parameters(net), flatten_parameters(expected), "float64")
    with pytest.raises(ValueError, match="same schedule"):
        net.fit(X, y, schedule=partial(pow, 0.5 if rank else 0.9), comm=comm)


def check_error_on_one_rank_raises_on_all():
    class FailingActivation(Activation):
        calls = 0

        def __call__(self, xp, z):
            FailingActivation.calls += 1
            return z / (1 // (rank != 2 or FailingActivation.calls < 4))

        def derivative(self, xp, z, a):
            return 1.0

    def interrupt(net, history):
        if rank == 2:
            raise KeyboardInterrupt

    def raise_rank_local_exception(net, history):
        globals()["Private"] = exception_class = type("Private", (Exception,), {})
        raise exception_class("defined on one rank")

    def assert_raises(error, match, net=None, **changes):
        net, settings = net or make_network(), {"X": X, "y": y, "batch_size": 60, "comm": comm}
        with pytest.raises(error, match=match):
            net.fit(**settings | (changes if rank == 2 else {}))
        assert np.isfinite(flatten_parameters(net)).all()

    assert_raises(ValueError, "must have shape", X=X[:, :2])
    assert_raises(ValueError, r"NaN at \[0, 1\]", X=X * [1, np.nan, 1, 1, 1])
    assert_raises(ValueError, "same epochs", epochs=3)
    assert_raises(ValueError, "same network", make_network("relu" if rank else "tanh"))
    assert_raises(Exception, "defined on one rank", callbacks=raise_rank_local_exception)
    assert_raises(KeyboardInterrupt, None, callbacks=interrupt)
    assert_raises(ZeroDivisionError, None, make_network(FailingActivation(), backend="numpy"))
    with pytest.raises(FileNotFoundError):
        make_network().fit(X, y, checkpoint=output_directory / "absent" / "model", comm=comm)
    with pytest.raises(DivergenceError):
        make_network("relu").fit(X, y, optimizer=SGD(1e200), comm=comm)


if __name__ == "__main__":
    warnings.simplefilter("error")
    for scenario in (
        check_error_on_one_rank_raises_on_all,
        check_full_batch_matches_single_process,
        check_one_all_reduce_per_global_batch,
        check_chunks_match_arrays,
        check_all_ranks_stop_and_rank_0_saves,
        check_resumed_run_matches_uninterrupted,
        check_columns_follow_first_rank,
    ):
        scenario()
        print(scenario.__name__, flush=True)
