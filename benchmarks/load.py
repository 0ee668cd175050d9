"""Stress-test `fit` with oversubscribed cores, many network shapes, and subnormal numbers."""

import argparse
import multiprocessing
import os
import time
import timeit
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from timing import print_header, print_row
from workloads import make_random_workload, parse_workload

from polymlp import Adam

WARMUP_SECONDS = 1
MEASUREMENT_SECONDS = 3
OVERSUBSCRIPTION_CASES = [
    ("small", "fit"),
    ("online", "fit"),
    ("image", "fit"),
    ("table", "fit"),
    ("wide", "predict"),
]


def measure_throughput(workload_name, method_name, thread_count, start_barrier):
    """Return the steps per second of "fit", or the single-row calls per second of "predict"."""
    workload = parse_workload(workload_name)
    network = workload.make_network(threads=thread_count)
    X, y = workload.make_data()
    if method_name == "fit":
        call = partial(network.fit, X, y, epochs=1, batch_size=workload.batch_size)
        steps_per_call = workload.step_count
    else:
        call = partial(network.predict, X[:1])
        steps_per_call = 1
    call()  # Compiles.
    start_barrier.wait()
    warmup_end = time.time() + WARMUP_SECONDS
    while time.time() < warmup_end:
        call()
    start = time.time()
    call_count = 0
    while time.time() < warmup_end + MEASUREMENT_SECONDS:
        call()
        call_count += 1
    return call_count * steps_per_call / (time.time() - start)


def measure_total_throughput(workload_name, method_name, process_count, thread_count):
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(process_count, context) as pool:
        arguments = workload_name, method_name, thread_count, manager.Barrier(process_count)
        futures = [pool.submit(measure_throughput, *arguments) for _ in range(process_count)]
        return sum(future.result() for future in futures)


def measure_oversubscription():
    core_count = os.process_cpu_count()
    configurations = {  # The number of processes, and the `threads` option of each.
        "one process": (1, None),
        "one single-threaded process per core": (core_count, 1),
        "two processes per core": (2 * core_count, None),
    }
    print_header(["workload", *configurations, "last column / maximum"])
    for workload_name, method_name in OVERSUBSCRIPTION_CASES:
        totals = [
            measure_total_throughput(workload_name, method_name, process_count, thread_count)
            for process_count, thread_count in configurations.values()
        ]
        cells = [f"{total:,.0f}" for total in totals]
        print_row([f"{workload_name}, `{method_name}`", *cells, f"{totals[-1] / max(totals):.0%}"])


def measure_resource_growth():
    """Print the resident memory and thread count during 1,000 fits of random shapes (Linux)."""
    for seed in range(1, 1001):
        workload = make_random_workload(seed)
        workload = replace(workload, batch_size=min(workload.batch_size, 256), step_count=2)
        workload.make_network().fit(*workload.make_data(), epochs=1, batch_size=workload.batch_size)
        if seed % 200 == 0:
            resident_pages = int(Path("/proc/self/statm").read_text().split()[1])
            megabytes = resident_pages * os.sysconf("SC_PAGESIZE") / 1e6
            thread_count = len(os.listdir("/proc/self/task"))
            print(f"After {seed} fits: {megabytes:.0f} MB and {thread_count} threads", flush=True)


def measure_subnormal_slowdown():
    """Time epochs while zero inputs and weight decay drive the state through subnormals to 0."""
    workload = parse_workload("small")
    network = workload.make_network()
    X, y = workload.make_data()
    optimizer = Adam(weight_decay=5, betas=(0.9, 0.99))
    fit_epoch = partial(network.fit, optimizer=optimizer, epochs=1, batch_size=workload.batch_size)
    fit_epoch(X, y)
    seconds = timeit.repeat(partial(fit_epoch, 0 * X, y), number=1, repeat=60)
    milliseconds = np.median(np.reshape(seconds, (12, 5)), axis=1) * 1e3
    print("Median milliseconds per epoch, in groups of five epochs:", *milliseconds.round(1))
    print("Largest absolute weight of the first layer:", np.abs(network.layers[0].W).max())


def main():
    benchmarks = {
        "oversubscription": measure_oversubscription,
        "shapes": measure_resource_growth,
        "subnormals": measure_subnormal_slowdown,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=benchmarks, help="the default is all")
    for part in parser.parse_args().parts or benchmarks:
        benchmarks[part]()


if __name__ == "__main__":
    main()
