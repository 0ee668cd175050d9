"""The benchmark's training steps fit the registers and the shared memory of three GPUs."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest
from backend_fixtures import import_optional

from polymlp.runtime.numpy_backend import NumpyBackend
from polymlp.trace.program import Signature, trace_step
from polymlp_cupy.runtime.program import generate_module
from polymlp_cupy.schedule.plan import ScheduleConfig
from polymlp_cupy.schedule.tuning import DEFAULT_TUNING

import_optional("cupy")
from fake_gpu.kernels import compile_with_nvrtc  # noqa: E402

WORKLOADS = runpy.run_path(Path(__file__).parents[2] / "benchmarks" / "workloads.py")
# The SM count and the shared memory per block of a T4, an RTX 3090 and an H100.
DEVICES = {"75": (40, 64 * 1024), "86": (82, 99 * 1024), "90": (132, 227 * 1024)}
CASES = [(workload, 1) for workload in (*WORKLOADS["STANDARD"], WORKLOADS["NARROW"])]
CASES.append((WORKLOADS["parse_workload"]("small"), 64))


class TracingBackend(NumpyBackend):
    """Records the graph of a step, and runs it uncompiled."""

    def compile(self, step):
        def run_program(state, batches):
            self.traced_graph = trace_step(step, Signature.from_arguments(state, batches))
            return NumpyBackend.compile(self, step)(state, batches)

        return run_program


@pytest.mark.parametrize("compute_capability", DEVICES)
@pytest.mark.parametrize(("workload", "replica_count"), CASES, ids=lambda v: getattr(v, "name", v))
def test_step_fits_without_register_spills(workload, replica_count, compute_capability):
    backend = TracingBackend()
    X, y = np.ones((2, workload.sizes[0]), np.float32), np.arange(2)
    workload.make_network(backend=backend).fit(X, y, epochs=1)
    sm_count, max_shared_bytes = DEVICES[compute_capability]
    limits = max(1, sm_count // replica_count), max_shared_bytes
    config = ScheduleConfig(workload.batch_size, "float32", *limits, DEFAULT_TUNING, replica_count)

    module = generate_module(backend.traced_graph, config)
    options = "--std=c++17", "-ftz=true", "--minimal", "--ptxas-options=-v"
    log = compile_with_nvrtc(module.source_code, compute_capability, options)

    assert max(launch.shared_bytes for launch in module.launches) <= max_shared_bytes
    assert re.findall(r"(\d+) bytes spill stores", log) == ["0"] * len(module.launches)
