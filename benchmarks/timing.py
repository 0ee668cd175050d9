"""Interleaved timing of short calls, and Markdown tables for the results."""

import time
import timeit

import numpy as np

COMPARISON_COLUMNS = ["call", "polymlp (µs)", "baseline", "baseline (µs)", "speed-up"]
ROUND_COUNT = 5
WARMUP_SECONDS = 0.3
WARMUP_TO_ROUND_RATIO = 3  # So a round lasts about 0.1 s per function.
COOLDOWN_SECONDS = 0.1  # Lets the previous function's idle threads sleep.


def warm_up(function):
    """Call `function` at least twice and for `WARMUP_SECONDS`, and return the number of calls."""
    start = time.perf_counter()
    call_count = 0
    while call_count < 2 or time.perf_counter() - start < WARMUP_SECONDS:
        function()
        call_count += 1
    return call_count


def measure_interleaved(functions):
    """Return each function's seconds per call, as the median over interleaved rounds."""
    call_counts = [max(1, warm_up(function) // WARMUP_TO_ROUND_RATIO) for function in functions]
    seconds = np.empty((ROUND_COUNT, len(functions)))
    for round_index in range(ROUND_COUNT):
        for index, (function, call_count) in enumerate(zip(functions, call_counts)):
            time.sleep(COOLDOWN_SECONDS)
            seconds[round_index, index] = timeit.timeit(function, number=call_count) / call_count
    return np.median(seconds, axis=0)


def print_comparison(label, baseline_name, polymlp_seconds, baseline_seconds):
    """Print a row with `COMPARISON_COLUMNS`, and return the speed-up."""
    speedup = baseline_seconds / polymlp_seconds
    polymlp_cell = f"{polymlp_seconds * 1e6:,.1f}"
    baseline_cell = f"{baseline_seconds * 1e6:,.1f}"
    print_row([label, polymlp_cell, baseline_name, baseline_cell, f"{speedup:.2f}"])
    return speedup


def print_header(column_names):
    print_row(column_names)
    print("|---" * len(column_names) + "|", flush=True)


def print_row(cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def format_row_count(row_count):
    return "1 row" if row_count == 1 else f"{row_count:,} rows"
