"""Time training on files that exceed the heap limit (Linux only), and on several MPI ranks."""

import argparse
import multiprocessing
import resource
import statistics
import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np
from timing import print_header, print_row
from workloads import parse_workload

from polymlp import Network

FEATURE_COUNT = 256
CLASS_COUNT = 10
HEAP_LIMIT_BYTES = 2**29
LARGE_FILE_ROWS = 4 * HEAP_LIMIT_BYTES // (FEATURE_COUNT * np.float32().itemsize)
WRITE_CHUNK_ROWS = 2**14
READ_CHUNK_ROWS = 500
MPI_ROUND_COUNT = 4


def write_sorted_data(path, row_count):
    """Write X to a .npy file, with its rows sorted by label, and return the labels."""
    X = np.lib.format.open_memmap(path, "w+", np.float32, (row_count, FEATURE_COUNT))
    y = (np.arange(row_count) * CLASS_COUNT // row_count).astype(np.uint8)
    rng = np.random.default_rng(0)
    for start in range(0, row_count, WRITE_CHUNK_ROWS):
        rows = slice(start, start + WRITE_CHUNK_ROWS)
        signal = np.arange(FEATURE_COUNT) % CLASS_COUNT == y[rows, None]
        X[rows] = rng.standard_normal(signal.shape, np.float32) + 0.5 * signal
    X.flush()
    return y


def time_epochs(network, *data, **options):
    """Call `fit`, and return the seconds of each epoch after the first."""
    end_times = []
    network.fit(*data, callbacks=lambda *_: end_times.append(time.perf_counter()), **options)
    return np.diff(end_times).tolist()


def measure_file_training(path, y, input_mode):
    """Return the seconds per epoch, the peak bytes that an epoch allocates, and the accuracy."""
    if input_mode == "in memory":
        X = np.load(path)
    else:
        resource.setrlimit(resource.RLIMIT_DATA, (HEAP_LIMIT_BYTES, HEAP_LIMIT_BYTES))
        X = np.load(path, mmap_mode="r")

    def read_chunks():
        for start in np.random.default_rng(0).permutation(range(0, len(X), READ_CHUNK_ROWS)):
            rows = slice(start, start + READ_CHUNK_ROWS)
            yield X[rows], y[rows]

    network = Network.from_sizes([FEATURE_COUNT, 100, CLASS_COUNT], "relu", "softmax", seed=0)
    data = (read_chunks,) if input_mode == "chunks" else (X, y)
    seconds = statistics.median(time_epochs(network, *data, epochs=4, batch_size=200))
    tracemalloc.start()
    network.fit(*data, epochs=1, batch_size=200)
    _, peak_bytes = tracemalloc.get_traced_memory()
    accuracy = np.mean(network.predict(X).argmax(axis=1) == y)
    return seconds, peak_bytes, accuracy


def benchmark_files():
    print_header(["rows", "input", "seconds per epoch", "peak heap (MB)", "accuracy"])
    for row_count in (LARGE_FILE_ROWS // 10, LARGE_FILE_ROWS):
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "X.npy")
            y = write_sorted_data(path, row_count)
            for input_mode in ("in memory", "memory-mapped", "chunks"):
                with multiprocessing.get_context("spawn").Pool(1) as pool:
                    result = pool.apply(measure_file_training, (path, y, input_mode))
                seconds, peak_bytes, accuracy = result
                cells = f"{seconds:.3f}", f"{peak_bytes / 1e6:.0f}", f"{accuracy:.3f}"
                print_row([f"{row_count:,}", input_mode, *cells])


def wait_for_all_ranks(comm):
    """Poll a nonblocking barrier, because a blocking one spins and slows the ranks that work."""
    request = comm.Ibarrier()
    while not request.Test():
        time.sleep(0.01)


def benchmark_ranks():
    """Time rank 0 by itself against all ranks, in interleaved rounds with one thread per rank."""
    from mpi4py import MPI

    comm = MPI.COMM_WORLD
    shard = slice(comm.rank, None, comm.size)
    if comm.rank == 0:
        print_header(["workload", "1 rank (µs per step)", f"{comm.size} ranks", "speed-up"])
    for name in ("wide", "table"):
        workload = parse_workload(name)
        X, y = workload.make_data()
        options = {"epochs": 3, "batch_size": workload.batch_size}
        serial_seconds, parallel_seconds = [], []
        for _ in range(MPI_ROUND_COUNT):
            if comm.rank == 0:
                network = workload.make_network(threads=1)
                serial_seconds += time_epochs(network, X, y, **options)
            wait_for_all_ranks(comm)
            network = workload.make_network(threads=1)
            parallel_seconds += time_epochs(network, X[shard], y[shard], comm=comm, **options)
            wait_for_all_ranks(comm)
        if comm.rank == 0:
            serial = statistics.median(serial_seconds) / workload.step_count * 1e6
            parallel = statistics.median(parallel_seconds) / workload.step_count * 1e6
            print_row([name, f"{serial:,.0f}", f"{parallel:,.0f}", f"{serial / parallel:.2f}"])


def main():
    benchmarks = {"files": benchmark_files, "ranks": benchmark_ranks}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=benchmarks)
    benchmarks[parser.parse_args().part]()


if __name__ == "__main__":
    main()
