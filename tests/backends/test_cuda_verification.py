"""A compiled GPU program that is wrong, or fails, is replaced by the uncompiled one."""

import re
import warnings
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from backend_fixtures import import_optional, make_emulated_backend

from polymlp import SGD, Adam, Network, fit_networks
from polymlp.runtime.numpy_backend import NumpyBackend
from polymlp.testing.conformance import (
    assert_close,
    assert_trains_like_numpy,
    flatten_parameters,
    make_classification_data,
)
from polymlp.uncompiled import run_uncompiled
from polymlp_cupy.runtime.epochs import loop_over_epochs
from polymlp_cupy.runtime.verification import MismatchError, verify_program
from polymlp_cupy.schedule.tuning import TuningConfig

import_optional("cupy")
from fake_gpu import module, streams  # noqa: E402

PHASED = TuningConfig(allows_resident_kernel=False)
X, y = make_classification_data([5, 3], 40)


def make_network(backend, seed=0):
    return Network.from_sizes([5, 3], None, "softmax", backend=backend, seed=seed)


def make_faulty_backend(pattern, replacement, tuning=PHASED):
    def edit_source(source_code):
        return re.sub(pattern, replacement, source_code)

    return make_emulated_backend(cupy=module.FakeCupy(edit_source=edit_source), tuning=tuning)


def record_fallback_warning(train):
    """Return the message of the only warning that `train()` issues."""
    with warnings.catch_warnings(record=True, action="always") as records:
        train()
    (record,) = records
    return str(record.message)


@pytest.mark.parametrize(
    ("pattern", "replacement", "tuning", "expected_cause"),
    [
        (r"= expf\(", "= expf(1.02f * ", PHASED, "MismatchError"),
        (r"\? ([^ ]*)\[([^;]*)\] :", r"? \1[\2] / 2 :", TuningConfig(), "MismatchError"),
        # This affects only a call's later steps, and only the resident kernel has that loop.
        (r"\(int\)order_offset \+ batch_size", "1", TuningConfig(), "MismatchError"),
        (r"\+= batch_size;", "+= 0;", PHASED, "MismatchError"),
        ("typedef int", "typedef integer", PHASED, 'CompileException: .*"integer" is undefined'),
    ],
)
def test_wrong_kernel_warns_once_and_trains_uncompiled(
    pattern, replacement, tuning, expected_cause
):
    net = make_network(make_faulty_backend(pattern, replacement, tuning))
    message = record_fallback_warning(lambda: assert_trains_like_numpy(net, X, y, epochs=4))
    assert re.search(f"running uncompiled.*{expected_cause}", message)
    for detail in (
        "polymlp 0",
        "CuPy 1",
        "Emulated GPU (sm_90)",
        "driver 13000",
        "(3, 5)",
        "size 16",
    ):
        assert detail in message


def test_wrong_replica_offset_is_detected():
    backend = make_faulty_backend(r"workspace \+= .*", "if (blockIdx.y) return;", TuningConfig())
    networks = [make_network(backend, seed) for seed in range(3)]
    references = [network.to("numpy") for network in networks]
    message = record_fallback_warning(lambda: fit_networks(networks, X, y, epochs=3, batch_size=16))
    assert re.search("MismatchError.*3 network", message)
    fit_networks(references, X, y, epochs=3, batch_size=16)
    for network, reference in zip(networks, references):
        assert_close(flatten_parameters(network), flatten_parameters(reference), "float32")


@pytest.mark.parametrize(
    ("owner", "method"),
    [(module.RawKernel, "__call__"), (streams.Stream, "begin_capture"), (streams.Graph, "launch")],
)
def test_runtime_failure_warns_once_and_trains_uncompiled(monkeypatch, owner, method):
    def raise_error(*arguments, **options):
        raise module.Runtime.CUDARuntimeError(701)

    net = make_network(make_emulated_backend(cupy=module.FakeCupy(), tuning=PHASED))
    # Once the program is verified, a failure can come in a call with several epochs.
    net.fit(X[:16], y[:16], optimizer=Adam(0.01), epochs=1, batch_size=16)
    monkeypatch.setattr(owner, method, raise_error)
    message = record_fallback_warning(
        lambda: assert_trains_like_numpy(net, X, y, optimizer=Adam(0.01), epochs=4)
    )
    assert "cudaErrorLaunchOutOfResources" in message


def test_nonfinite_first_batch_postpones_the_verification():
    net = make_network(make_faulty_backend(r"= logf\(", "= 2 * logf("))
    with pytest.raises(ValueError, match="NaN"):
        net.fit(np.full_like(X, np.nan), y, None, SGD(0.1), batch_size=16)
    assert "output 0" in record_fallback_warning(lambda: assert_trains_like_numpy(net, X, y))


def verify_host_program(sizes, precision, edit_state=list, edit_scalars=dict, seed=0):
    """Verify the first Adam step of a NumPy program that has these edits to its arguments."""

    class VerifiedBackend(NumpyBackend):
        def compile(self, step):
            def run_edited(state, batches):
                scalars = edit_scalars(batches.scalars)
                edited_state = edit_state(state)
                new_state, outputs = run_uncompiled(
                    np, step, edited_state, replace(batches, scalars=scalars)
                )
                return [s + (n - e) for s, n, e in zip(state, new_state, edited_state)], outputs

            def run_program(state, batches):
                program = partial(loop_over_epochs, np, run_edited)
                assert verify_program(module.FakeCupy(), program, step, precision, state, batches)
                return program(state, batches)

            return run_program

    net = Network.from_sizes(sizes, "relu", "softmax", backend=VerifiedBackend(), seed=seed)
    net.fit(*make_classification_data(sizes, 128), epochs=1, batch_size=128, metrics="accuracy")


def round_weights_to_bfloat16(state):
    rounded = [((a.view(np.uint32) + 0x8000) & 0xFFFF0000).view(np.float32) for a in state[:4]]
    return [*rounded, *state[4:]]


def test_rounding_at_reduced_precision_is_not_a_mismatch():
    for seed in range(20):
        verify_host_program((64, 96, 96, 10), "bfloat16", round_weights_to_bfloat16, seed=seed)
    with pytest.raises(MismatchError):
        verify_host_program((64, 96, 96, 10), "float32", round_weights_to_bfloat16)


@pytest.mark.parametrize("precision", ["float32", "tf32", "bfloat16"])
def test_half_of_the_update_is_a_mismatch(precision):
    with pytest.raises(MismatchError, match="state array"):
        verify_host_program(
            (64, 96, 10), precision, edit_scalars=lambda s: s | {"rate": s["rate"] / 2}
        )


def test_ignored_moments_are_a_mismatch():
    def zero_moments(state):
        return [*state[:4], *map(np.zeros_like, state[4:])]

    with pytest.raises(MismatchError, match="state array"):
        verify_host_program((64, 96, 10), "float32", zero_moments)
