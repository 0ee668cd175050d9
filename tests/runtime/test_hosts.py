"""Hosts without executable memory, or with a missing or different llvmlite or NumPy."""

import math
import tomllib
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
from packaging.requirements import Requirement
from subprocesses import get_script_output, run_script

from polymlp import Activation, Network
from polymlp_llvm import LlvmBackend
from polymlp_llvm.codegen import numpy_abi
from polymlp_llvm.codegen.builder import Function, Module

# The statement that imposes each restriction, by a phrase of the expected error message.
RESTRICTED_HOSTS = {
    "executable memory": "assert ctypes.CDLL(None).prctl(65, 1, 0, 0, 0) == 0  # PR_SET_MDWE",
    "pip install": "sys.modules['llvmlite'] = None",
    "older than": "import llvmlite.binding; llvmlite.binding.llvm_version_info = (20, 1, 0)",
}


@pytest.mark.parametrize("cause", RESTRICTED_HOSTS)
def test_auto_selects_numpy_where_llvm_cannot_run(cause):
    if cause == "executable memory":
        probe = run_script(f"import ctypes; {RESTRICTED_HOSTS[cause]}")
        if probe.returncode != 0:
            pytest.skip("the kernel lacks PR_SET_MDWE")
    script = f"""
        import ctypes, sys, numpy as np, polymlp
        {RESTRICTED_HOSTS[cause]}
        network = polymlp.Network.from_sizes([2, 3, 1])
        network.fit(np.eye(2), [0, 1], epochs=2)
        print(network.backend.name, network.predict(np.eye(2)).shape)
        try:
            polymlp.get_backend("llvm")
        except polymlp.BackendUnavailableError as error:
            print(error)
    """
    result, message = get_script_output(script).splitlines()
    assert result == "numpy (2, 1)"
    assert cause in message


@pytest.mark.parametrize(
    ("platform", "machine", "python_version", "has_wheel"),
    [
        ("linux", "x86_64", "3.15", True),
        ("linux", "aarch64", "3.15", True),
        ("linux", "ppc64le", "3.15", False),
        ("darwin", "arm64", "3.15", True),
        ("darwin", "x86_64", "3.15", False),
        ("win32", "AMD64", "3.15", True),
        ("win32", "ARM64", "3.14", True),
        ("win32", "ARM64", "3.15", False),
        ("freebsd14", "amd64", "3.15", False),
    ],
)
def test_llvmlite_is_required_only_where_it_has_wheels(
    platform, machine, python_version, has_wheel
):
    pyproject_path = Path(__file__).parents[2] / "pyproject.toml"
    project = tomllib.loads(pyproject_path.read_text())["project"]
    (llvmlite,) = [Requirement(line) for line in project["dependencies"] if "llvmlite" in line]
    host = {"sys_platform": platform, "platform_machine": machine, "python_version": python_version}
    assert llvmlite.marker.evaluate(host) == has_wheel


def test_masked_intrinsics_need_no_automatic_upgrade():
    import llvmlite.binding

    module = Module(64)
    function = Function(module)
    pointer = function.add_parameter("ptr")
    mask = function.emit_prefix_mask(function.add_parameter("int64"), 16)
    pointer.store(pointer.load("float32", 16, mask), mask)
    function.add_to_module()

    def get_argument_counts(source):
        calls = [line for line in source.splitlines() if "call" in line and "llvm.masked" in line]
        assert all("ptr align 1 " in line for line in calls)
        return [line.count(",") + 1 for line in calls]

    parsed = llvmlite.binding.parse_assembly(str(module))
    assert get_argument_counts(str(module)) == get_argument_counts(str(parsed)) == [3, 3]


def test_installed_numpy_has_expected_struct_layout():
    assert numpy_abi.is_layout_supported()


@pytest.mark.parametrize(
    "offset_name", ["_TUPLE_ITEMS_OFFSET", "_DATA_OFFSET", "_SHAPE_OFFSET", "_FLAGS_OFFSET"]
)
def test_unexpected_struct_layout_falls_back(monkeypatch, offset_name):
    monkeypatch.setattr(numpy_abi, offset_name, getattr(numpy_abi, offset_name) - 8)
    monkeypatch.setattr(numpy_abi, "is_layout_supported", numpy_abi.is_layout_supported.__wrapped__)
    backend = LlvmBackend()
    assert not backend.compiles_sparse
    assert backend.compile_call(lambda xp, arrays: [arrays[0] + 1], [np.ones(3)]) is None

    X = scipy.sparse.random_array((40, 50), density=0.05, format="csr", rng=0)
    predictions = []
    for network_backend in (backend, "numpy"):
        network = Network.from_sizes([50, 4, 1], backend=network_backend, seed=0)
        network.fit(X, np.ones(40), epochs=2)
        predictions.append([network.predict(X), network.predict(X.toarray())])
    np.testing.assert_allclose(*predictions, atol=1e-5)


def test_feature_detection_works_during_tracing():
    class PortableTanh(Activation):
        def __call__(self, xp, z):
            assert not hasattr(xp, "fast_tanh")
            return getattr(xp, "fast_tanh", xp.tanh)(z)

        def derivative(self, xp, z, a):
            return 1 - a * a

    # Running uncompiled would raise, because warnings are errors.
    network = Network.from_sizes([2, 3, 1], PortableTanh(), backend="llvm", seed=0)
    history = network.fit(np.eye(2), [0, 1], epochs=1)
    assert math.isfinite(history.loss[0])
