"""Run the GPU tests, and then time `fit`, `fit_networks`, `predict` and the tabular estimators.

Each stage runs even if an earlier one fails, and is stopped at its timeout, so that the total is
under eight minutes. The exit status is nonzero if any stage failed.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import polymlp

REPOSITORY_ROOT = Path(__file__).parents[1]
# Where pytest-benchmark is installed it warns under xdist, and warnings are errors here.
PYTEST = "-m", "pytest", "-q", "-pno:benchmark", "-nauto", "--maxprocesses=12", "--tb=short", "-k"
TEST_PATHS = "tests/backends", "tests/network/test_against_pytorch.py"
NETWORKS_WORKLOADS = "128/8-16-16-2/32/32/10", "128/16-64-64-2/64/16/10"


def list_stages(precision):
    """Return the name, the timeout in seconds and the interpreter's arguments of each stage."""
    return [
        ("tests", 100, [*PYTEST, "(cupy or gpu) and not emulated and not fake", *TEST_PATHS]),
        ("fit", 220, ["benchmarks/fit.py", "--gpu", precision, "--rounds", "1"]),
        ("fit_networks", 50, ["benchmarks/networks.py", "--gpu", *NETWORKS_WORKLOADS]),
        ("predict and tables", 100, ["benchmarks/gpu_calls.py"]),
    ]


def run_stage(arguments, timeout_seconds):
    """Return the exit status, or "timeout"."""
    command = [sys.executable, "-u", *arguments]
    with subprocess.Popen(command, cwd=REPOSITORY_ROOT, process_group=0) as process:
        try:
            return process.wait(timeout_seconds)
        except subprocess.TimeoutExpired:
            return "timeout"
        finally:
            if process.returncode is None:  # Its workers would keep the GPU busy.
                os.killpg(process.pid, signal.SIGKILL)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("precision", nargs="?", default="float32", choices=["float32", "tf32"])
    precision = parser.parse_args().precision
    # This raises with the cause if there is no GPU, whereas the tests only skip.
    print(polymlp.get_backend("cupy").gpu.description)
    failures = []
    for name, timeout_seconds, arguments in list_stages(precision):
        print(f"\n## {name}\n", flush=True)
        start = time.perf_counter()
        if status := run_stage(arguments, timeout_seconds):
            failures.append(f"{name}: {status}")
        print(f"\n{name} took {time.perf_counter() - start:.0f} s", flush=True)
    if failures:
        raise SystemExit(f"Failed stages: {', '.join(failures)}")


if __name__ == "__main__":
    main()
