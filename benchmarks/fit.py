"""Time whole `fit` calls against the baselines, and print a Markdown table.

Each implementation runs in its own process. The rounds are interleaved, so that background load
affects all of them equally. A column with several configurations reports the fastest one on each
workload. An implementation that raises or crashes is reported as failed, and is restarted for the
next workload. The exit status is nonzero after a failure or a loss that differs from polymlp's.
"""

import argparse
import contextlib
import gc
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import peak
import workloads
from baselines import (
    make_jax_trainer,
    make_numpy_trainer,
    make_polymlp_trainer,
    make_sklearn_trainer,
    make_torch_trainer,
)
from timing import print_header, print_row

from polymlp_cupy.schedule.tuning import TuningConfig

CALLS_PER_ROUND = 3  # Consecutive, as in real training; the first one runs with cold caches.
COOLDOWN_SECONDS = 0.15  # Lets a worker's threads stop spinning before the next worker is timed.
LOSS_ABSOLUTE_TOLERANCE = 0.05
LOSS_RELATIVE_TOLERANCE = 0.15
# Without the platform, a JAX that lacks its CUDA plugin would be timed on the CPU.
JAX_GPU_ENVIRONMENT = {"JAX_PLATFORMS": "cuda", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
SINGLE_THREAD_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "PJRT_NPROC": "1",
    "XLA_FLAGS": "--xla_cpu_multi_thread_eigen=false",
}


@dataclass
class Configuration:
    """One implementation with its options and environment variables."""

    column: str
    make_trainer: Callable = field(repr=False)
    options: dict = field(default_factory=dict)
    environment: dict = field(default_factory=dict)
    is_baseline: bool = True  # Whether the speed-up is computed against it.


class Result(NamedTuple):
    step_microseconds: float
    first_call_seconds: float
    final_loss: float


def get_cpu_configurations():
    variants = [
        ("scikit-learn", make_sklearn_trainer, {}, True),
        ("PyTorch", make_torch_trainer, {}, True),
        ("torch.compile", make_torch_trainer, {"compiled": True}, True),
        ("JAX", make_jax_trainer, {"unroll": 4, "samples_as_columns": True}, True),
        ("JAX", make_jax_trainer, {"unroll": 4}, True),
        ("NumPy loop", make_numpy_trainer, {}, False),
        ("jax backend", make_polymlp_trainer, {"backend": "jax"}, False),
        ("numpy backend", make_polymlp_trainer, {"backend": "numpy"}, False),
    ]
    return [Configuration("polymlp", make_polymlp_trainer, is_baseline=False)] + [
        Configuration(column, make_trainer, options, environment, is_baseline)
        for column, make_trainer, options, is_baseline in variants
        for environment in ({}, SINGLE_THREAD_ENVIRONMENT)
    ]


def get_bfloat16_configurations():
    float32_columns = ("JAX", "torch.compile")
    return [
        Configuration(
            "polymlp", make_polymlp_trainer, {"precision": "bfloat16"}, is_baseline=False
        ),
        *(config for config in get_cpu_configurations() if config.column in float32_columns),
        Configuration(
            "JAX, bfloat16", make_jax_trainer, {"unroll": 4, "bf16": True}, is_baseline=False
        ),
        Configuration("PyTorch, bfloat16", make_torch_trainer, {"bf16": True}, is_baseline=False),
    ]


def get_gpu_configurations(precision):
    cupy_backend = {"backend": "cupy", "precision": precision}
    phased_backend = cupy_backend | {"tuning": TuningConfig(allows_resident_kernel=False)}
    jax_backend = {"backend": "jax", "precision": precision}
    tf32 = {"tf32": precision == "tf32"}
    torch_options = {"device": "cuda", **tf32}
    jax_environment = JAX_GPU_ENVIRONMENT
    # With this flag XLA captures the body of the scan, including its matmuls, in a CUDA graph.
    jax_graph_environment = jax_environment | {"XLA_FLAGS": "--xla_gpu_graph_min_graph_size=1"}
    return [
        Configuration("polymlp", make_polymlp_trainer, cupy_backend, is_baseline=False),
        Configuration("not resident", make_polymlp_trainer, phased_backend, is_baseline=False),
        Configuration(
            "jax backend", make_polymlp_trainer, jax_backend, jax_environment, is_baseline=False
        ),
        Configuration("PyTorch", make_torch_trainer, torch_options),
        Configuration("torch.compile", make_torch_trainer, torch_options | {"compiled": True}),
        Configuration("PyTorch graphs", make_torch_trainer, torch_options | {"cuda_graph": True}),
        Configuration(
            "compile + graphs",
            make_torch_trainer,
            torch_options | {"cuda_graph": True, "compiled": True},
        ),
        Configuration(
            "JAX",
            make_jax_trainer,
            tf32 | {"unroll": 4, "samples_as_columns": True},
            jax_environment,
        ),
        Configuration("JAX", make_jax_trainer, tf32 | {"unroll": 8}, jax_graph_environment),
    ]


def time_call(train):
    """Return the seconds that `train()` takes, and the loss that it returns."""
    start = time.perf_counter()
    loss = float(train())
    return time.perf_counter() - start, loss


def run_worker_loop(connection, config):
    """Answer each request with a list of (seconds, loss) pairs.

    A `Workload` request builds a trainer and times its first call; None times one more round.
    An exception prints its traceback and ends the process, since it may have left a CUDA context
    unusable.
    """
    connection.send([])  # Signals that the process has started.
    while True:
        try:
            workload = connection.recv()
        except EOFError:
            return
        if workload:
            # Free the previous trainer now: destroying a CUDA graph during a capture is an error.
            train = None
            gc.collect()
            train = config.make_trainer(workload, *workload.make_data(), **config.options)
        call_count = 1 if workload else CALLS_PER_ROUND
        connection.send([time_call(train) for _ in range(call_count)])


class Worker:
    """A process that runs one configuration, and its timings on the current workload."""

    def __init__(self, config):
        self.config = config
        self.is_alive = False
        self.timings = []

    def reset(self):
        """Clear the timings, and start the process unless it is running."""
        self.timings = []
        if self.is_alive:
            return
        self.connection, child_connection = multiprocessing.Pipe()
        self.process = multiprocessing.Process(
            target=run_worker_loop, args=(child_connection, self.config), daemon=True
        )
        saved_environment = dict(os.environ)
        os.environ.update(self.config.environment)
        self.process.start()
        os.environ.clear()
        os.environ.update(saved_environment)
        child_connection.close()  # Otherwise `recv` would not raise EOFError after a crash.
        self.is_alive = True
        self.receive_timings()  # Waits for startup, which must not overlap a timed call.

    def send_request(self, request):
        if self.is_alive:
            with contextlib.suppress(ConnectionError):  # `receive_timings` reports the failure.
                self.connection.send(request)

    def receive_timings(self):
        if not self.is_alive:
            return
        with contextlib.suppress(EOFError, ConnectionError):
            self.timings += self.connection.recv()
            return
        self.is_alive = False
        self.process.kill()  # It may still be running its exit handlers.
        self.process.join()
        print(f"Failed: {self.config}", file=sys.stderr, flush=True)

    def get_result(self, workload):
        (first_call_seconds, _), *later_calls = self.timings
        call_seconds = statistics.median(seconds for seconds, _ in later_calls)
        step_count = workload.step_count * workload.epoch_count
        _, final_loss = later_calls[-1]
        return Result(call_seconds / step_count * 1e6, first_call_seconds, final_loss)


def measure_workload(workers, workload, round_count, on_gpu):
    """Return each column's fastest `Result`, omitting columns whose workers all failed."""
    for worker in workers:
        worker.reset()
    requests = [None] * round_count
    if on_gpu:  # The GPU baselines compile slowly, so their first calls run concurrently.
        for worker in workers:
            worker.send_request(workload)
        for worker in workers:
            worker.receive_timings()
    else:
        requests.insert(0, workload)
    for request in requests:
        for worker in workers:
            worker.send_request(request)
            worker.receive_timings()
            time.sleep(0 if on_gpu else COOLDOWN_SECONDS)
    results = {}
    for worker in workers:
        if worker.is_alive:
            column, result = worker.config.column, worker.get_result(workload)
            results[column] = min(results.get(column, result), result)
    return results


def compute_speedup(results, configs):
    """Return the fastest baseline's time divided by polymlp's, or None if either is missing."""
    baseline_columns = {config.column for config in configs if config.is_baseline} & set(results)
    if "polymlp" not in results or not baseline_columns:
        return None
    baseline_time = min(results[column].step_microseconds for column in baseline_columns)
    return baseline_time / results["polymlp"].step_microseconds


def find_loss_mismatches(results):
    """Return the columns whose final loss is outside the tolerance of polymlp's."""
    if "polymlp" not in results:
        return []
    expected = results["polymlp"].final_loss
    tolerance = LOSS_ABSOLUTE_TOLERANCE + LOSS_RELATIVE_TOLERANCE * expected
    # Negated, so that a NaN loss is a mismatch.
    return [
        column
        for column, result in results.items()
        if not abs(result.final_loss - expected) <= tolerance
    ]


def format_step_time(result):
    if result is None:
        return "failed"
    microseconds = result.step_microseconds
    decimals = 2 if microseconds < 10 else 1 if microseconds < 100 else 0
    return f"{microseconds:,.{decimals}f}"


def format_throughput(workload, results, peak_gigaflops):
    if "polymlp" not in results:
        return "n/a"
    gigaflops = workload.flops_per_step / results["polymlp"].step_microseconds / 1e3
    throughput = f"{gigaflops:.0f}"
    if peak_gigaflops:
        dtype_peak = peak_gigaflops / 2 if workload.dtype == "float64" else peak_gigaflops
        throughput += f" ({gigaflops / dtype_peak:.0%})"
    return throughput


def format_comparison_cells(results, speedup):
    """Return the cells for the speed-up, first call and range of losses."""
    if "polymlp" not in results:
        return ["n/a"] * 3
    first_calls = f"{results['polymlp'].first_call_seconds:.2f}"
    if "JAX" in results:
        first_calls += f", JAX {results['JAX'].first_call_seconds:.2f}"
    losses = [result.final_loss for result in results.values()]
    loss_range = f"{min(losses):.3f} to {max(losses):.3f}"
    return [f"{speedup:.2f}" if speedup else "n/a", first_calls, loss_range]


def list_errors(workers, workload, results):
    """Return a message for each failed worker, and each loss that differs from polymlp's."""
    errors = [f"{worker.config} failed" for worker in workers if not worker.is_alive]
    for column in find_loss_mismatches(results):
        errors.append(f"the loss of {column}, {results[column].final_loss}, differs from polymlp's")
    return [f"{workload.name}: {error}" for error in errors]


def summarize_speedups(speedups):
    return (
        f"geometric mean {statistics.geometric_mean(speedups):.2f}×, minimum {min(speedups):.2f}×"
    )


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "workloads", nargs="*", type=workloads.parse_workload, help=workloads.parse_workload.__doc__
    )
    parser.add_argument(
        "--rounds", type=int, default=3, help="rounds of 3 calls; reports the median"
    )
    parser.add_argument("--epochs", type=int, default=1, help="epochs per call")
    parser.add_argument("--only", nargs="+", metavar="COLUMN", help="columns besides polymlp")
    parser.add_argument("--gpu", nargs="?", const="float32", choices=["float32", "tf32"])
    parser.add_argument("--bfloat16", action="store_true", help="against float32 baselines")
    parser.add_argument(
        "--random", nargs=2, type=int, metavar="SEED", help="seed range of random shapes"
    )
    return parser.parse_args()


def select_configurations(args):
    if args.bfloat16:
        configs = get_bfloat16_configurations()
    elif args.gpu:
        configs = get_gpu_configurations(args.gpu)
    else:
        configs = get_cpu_configurations()
    if args.only:
        return [config for config in configs if config.column in ("polymlp", *args.only)]
    return configs


def select_workloads(args):
    if args.workloads:
        return args.workloads
    if args.random:
        return [workloads.make_random_workload(seed) for seed in range(*args.random)]
    return [*workloads.STANDARD, workloads.NARROW] if args.gpu else workloads.STANDARD


def main():
    args = parse_arguments()
    configs = select_configurations(args)
    peak_gigaflops = None if args.gpu else peak.measure_peak_gigaflops()
    multiprocessing.set_start_method("spawn")
    workers = [Worker(config) for config in configs]

    columns = list(dict.fromkeys(config.column for config in configs))
    peak_note = f"; the peak is {peak_gigaflops:.0f} GFLOP/s" if peak_gigaflops else ""
    print(f"Microseconds per step{peak_note}\n")
    header = ["workload", *columns, "speed-up", "GFLOP/s (of peak)", "first call (s)", "losses"]
    print_header(header)

    speedups, errors = [], []
    for workload in select_workloads(args):
        workload = replace(workload, epoch_count=args.epochs)
        results = measure_workload(workers, workload, args.rounds, args.gpu)
        speedup = compute_speedup(results, configs)
        time_cells = [format_step_time(results.get(column)) for column in columns]
        speedup_cell, *other_cells = format_comparison_cells(results, speedup)
        throughput = format_throughput(workload, results, peak_gigaflops)
        print_row([workload.name, *time_cells, speedup_cell, throughput, *other_cells])
        if speedup:
            speedups.append(speedup)
        errors += list_errors(workers, workload, results)
    if speedups:
        print(f"\nSpeed-up over the fastest baseline: {summarize_speedups(speedups)}", flush=True)
    if errors:
        raise SystemExit("\n".join(errors))


if __name__ == "__main__":
    main()
