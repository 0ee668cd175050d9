"""The LLVM runtime under concurrent calls, forks and repeated fits."""

import gc
import multiprocessing
import os
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from problems import tune_llvm

from polymlp import Network, get_backend
from polymlp.programs import Batches
from polymlp.testing.conformance import flatten_parameters, make_classification_data
from polymlp_llvm.codegen.fork_join import FINISHED_COUNT_OFFSET
from polymlp_llvm.runtime import buffer_pool, thread_pool, work_stealing

SIZES = [64, 256, 256, 3]
TIMEOUT_SECONDS = 120
MEBIBYTE = 2**20


def train_network(seed=0):
    net = Network.from_sizes(SIZES, "relu", "softmax", seed=seed, threads=2)
    net.fit(*make_classification_data(SIZES, 2000), epochs=1)
    return net


def test_concurrent_predictions_on_one_network_match_numpy():
    net = train_network()
    X, _ = make_classification_data(SIZES, 3000)
    expected = net.to("numpy").predict(X)
    row_slices = [slice(start, start + 11 ** (start % 4)) for start in range(200)]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda rows: net.predict(X[rows]), row_slices))
    for rows, actual in zip(row_slices, results):
        np.testing.assert_allclose(actual, expected[rows], atol=1e-5)


@pytest.mark.filterwarnings("ignore:.*fork")  # From JAX, if another test has initialized it.
@pytest.mark.parametrize("start_method", multiprocessing.get_all_start_methods()[:2])
def test_fit_in_child_process_matches_parent(start_method):
    expected = flatten_parameters(train_network())
    with multiprocessing.get_context(start_method).Pool(1) as pool:
        child_net = pool.apply_async(train_network).get(TIMEOUT_SECONDS)
    assert np.array_equal(flatten_parameters(child_net), expected)
    assert np.array_equal(flatten_parameters(train_network()), expected)


def test_repeated_fits_do_not_leak_threads():
    initial_thread_count = threading.active_count()
    for seed in range(20):
        train_network(seed)
    assert threading.active_count() <= initial_thread_count + os.cpu_count()


def test_worker_joins_predictions_and_exits_when_idle():
    net = train_network()
    X, _ = make_classification_data(SIZES, 3000)
    expected = net.predict(X)
    job_descriptor = work_stealing.dispatcher.job_descriptor
    finished_count = job_descriptor[FINISHED_COUNT_OFFSET:].view(np.int64)
    deadline = time.monotonic() + TIMEOUT_SECONDS  # The worker may have to wait for a core.
    while not finished_count[0] and time.monotonic() < deadline:
        assert np.array_equal(net.predict(X), expected)
    assert finished_count[0] == 1
    thread_pool.shutdown_pool()  # Blocks until the worker has returned.
    assert not work_stealing.active_workers


def test_pending_worker_requests_are_bounded(monkeypatch):
    futures = []

    def submit_and_record(function):
        future = thread_pool.try_submit(function)
        futures.append(future)
        return future

    monkeypatch.setattr(work_stealing, "try_submit", submit_and_record)
    net = Network.from_sizes([500, 500, 500], threads=16)
    X = np.ones((3, 500))
    caller_count = 8
    with ThreadPoolExecutor(caller_count) as pool:
        list(pool.map(net.predict, [X] * 2000))
    queued_count = sum(not (future.running() or future.done()) for future in futures)
    assert futures
    assert queued_count <= os.cpu_count() + caller_count


FORK_WHILE_PREDICTING_SCRIPT = """
import os, threading, numpy as np, polymlp

net = polymlp.Network.from_sizes([500, 500, 500], threads=2)
X = np.ones((3, 500))
has_started = threading.Event()

def predict_forever():
    while net.predict(X).any():
        has_started.set()

threading.Thread(target=predict_forever, daemon=True).start()
has_started.wait()
expected = net.predict(X)
if os.fork() == 0:
    has_mismatch = any((net.predict(X) != expected).any() for _ in range(100))
    os._exit(has_mismatch)
_, child_status = os.wait()
print(child_status)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="requires fork")
def test_process_can_fork_and_exit_while_worker_is_busy():
    command = [sys.executable, "-c", FORK_WHILE_PREDICTING_SCRIPT]
    process = subprocess.run(command, capture_output=True, timeout=TIMEOUT_SECONDS)
    assert (process.returncode, process.stdout) == (0, b"0\n"), process.stderr


def test_pooled_memory_is_reused_only_after_its_last_view_is_freed(request):
    tune_llvm(request, max_malloc_bytes=0, copy_block_bytes=2**12)

    def step(xp, state, batch, scalars):
        (W,), (X,) = state, batch
        Z = X @ W
        return [W - 0.001 * (X.mT @ Z)], [Z]

    rng = np.random.default_rng(0)
    initial_state = [rng.standard_normal((256, 256))]
    batches = Batches([rng.standard_normal((24, 256))], 8)
    program = get_backend("llvm").compile(step)
    # The state fills most of the workspace, so the new state is a view of pooled memory.
    state, outputs = program(initial_state, batches)
    live_views = [state[0][5:], outputs[0][7:]]
    expected_views = [view.copy() for view in live_views]
    gc.collect()  # Otherwise other tests' networks could release their memory during the loop.

    output_addresses = set()
    for _ in range(6):
        state, outputs = program(state, batches)
        output_addresses.add(outputs.pop().ctypes.data)
    assert len(output_addresses) == 1
    assert all(map(np.array_equal, live_views, expected_views))

    reference_program = get_backend("numpy").compile(step)
    expected_state = initial_state
    for _ in range(7):
        expected_state, _ = reference_program(expected_state, batches)
    np.testing.assert_allclose(state[0], expected_state[0], atol=1e-9)


def test_most_recently_released_buffer_is_acquired_first():
    gc.collect()
    buffers = [buffer_pool.acquire_buffer(size) for size in (10**6, 10**6, 10**4, 10**6)]
    expected_address = buffers[-1].ctypes.data
    while buffers:
        del buffers[0]
    for _ in range(4):
        buffer_pool.acquire_buffer(10**4)
        assert buffer_pool.acquire_buffer(10**6).ctypes.data == expected_address


def test_canceled_future_keeps_no_arrays_alive():
    release_workers = threading.Event()
    for _ in range(thread_pool.MAX_WORKER_COUNT):
        thread_pool.try_submit(release_workers.wait)
    inputs = [np.ones(3), np.ones(4)]
    results = thread_pool.map_parallel(np.negative, inputs, 2)
    weak_references = list(map(weakref.ref, inputs + results))
    del inputs, results
    is_alive = [reference() is not None for reference in weak_references]
    release_workers.set()
    assert not any(is_alive)


def test_buffer_pool_size_is_bounded():
    def measure_pooled_mebibytes(buffer_mebibytes):
        """Acquire and release buffers of these sizes, and return the size of the pool."""
        buffers = [buffer_pool.acquire_buffer(size * MEBIBYTE) for size in buffer_mebibytes]
        buffers.clear()
        return sum(buffer.nbytes for buffer in buffer_pool.free_buffers.values()) // MEBIBYTE

    assert 900 <= measure_pooled_mebibytes([300] * 3) <= 1024
    assert 900 <= measure_pooled_mebibytes([300] * 9) <= 1024
    assert measure_pooled_mebibytes([1500]) <= 256
