"""The CuPy backend's host code, and the fakes that it runs on without a GPU."""

import ast
import inspect
import re
from dataclasses import replace

import numpy as np
import pytest
from backend_fixtures import import_optional, make_emulated_backend

from polymlp import SGD, Network
from polymlp.data import dataset
from polymlp.errors import BackendUnavailableError
from polymlp.testing.conformance import (
    assert_trains_like_numpy,
    flatten_parameters,
    make_classification_data,
)
from polymlp_cupy.schedule.tuning import TuningConfig

cupy = import_optional("cupy")
from fake_gpu import cublas, module, streams  # noqa: E402

PHASED = TuningConfig(allows_resident_kernel=False)
CUBLAS = replace(PHASED, cublas_min_weight_elements=4, cublas_min_multiply_adds=1)
SMALL_BUFFERS = TuningConfig(max_direct_upload_bytes=64, staging_buffer_bytes=256)
X, y = make_classification_data([5, 3], 40)

# The fake, the real object, and the members of both that the backend uses.
INTERFACES = [
    (streams.Stream, cupy.cuda.Stream, "__init__ done synchronize record wait_event"),
    (streams.Stream, cupy.cuda.Stream, "begin_capture end_capture __enter__"),
    (streams.Event, cupy.cuda.Event, "done"),
    (streams.Graph, cupy.cuda.Graph, "launch"),
    (module.Device, cupy.cuda.Device, "attributes compute_capability mem_info synchronize"),
    (module.RawModule, cupy.RawModule, "__init__ get_function"),
    (module.RawKernel, cupy.RawKernel, "__call__ max_dynamic_shared_size_bytes"),
    (module.MemoryPool, cupy.cuda.MemoryPool, "free_bytes"),
    (module.Runtime, cupy.cuda.runtime, "driverGetVersion getDeviceCount getDeviceProperties"),
    (module.Runtime, cupy.cuda.runtime, "memcpyAsync memcpyHostToDevice memcpyDeviceToDevice"),
    (module.FakeCupy, cupy.cuda, "get_current_stream alloc_pinned_memory"),
    (module.FakeCupy, cupy, "get_default_memory_pool empty asarray ones asnumpy"),
]


def get_parameter_names(function):
    """Return the positional and the keyword-only names, from any signature in the docstring."""
    docstring = inspect.getdoc(function) or ""
    if signatures := re.findall(r"(?m)^[\w.]+\((.*)\)(?: ->.*)?$", docstring):
        return parse_cython_signature(signatures[-1].replace("\\", ""))
    parameters = inspect.signature(function).parameters.values()
    return [
        [p.name for p in parameters if p.kind is kind and p.name != "self"]
        for kind in (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
    ]


def parse_cython_signature(text):
    untyped_text = re.sub(r"\w+ (?=\w)", "", text)
    arguments = ast.parse(f"lambda {untyped_text}: 0", mode="eval").body.args
    lists = arguments.args, arguments.kwonlyargs
    return [[argument.arg for argument in group if argument.arg != "self"] for group in lists]


@pytest.mark.parametrize(("fake", "real", "names"), INTERFACES)
def test_every_call_that_the_fake_accepts_is_valid_in_cupy(fake, real, names):
    for name in names.split():
        fake_member, real_member = getattr(fake, name), getattr(real, name)
        if isinstance(real_member, int):
            assert fake_member == real_member
        assert callable(fake_member) == callable(real_member), name
        if not callable(fake_member):
            continue
        if real is cupy.RawModule and name == "__init__":
            real_member = real  # Cython documents a constructor in its class.
        positional, keywords = get_parameter_names(fake_member)
        real_positional, real_keywords = get_parameter_names(real_member)
        assert positional == real_positional[: len(positional)], name
        assert set(keywords) <= {*real_positional, *real_keywords}, name


@pytest.mark.parametrize(
    ("name", "binding_name"),
    [
        ("cublasGemmEx", "gemm_ex"),
        ("cublasGemmStridedBatchedEx", "gemm_strided_batched_ex"),
        ("cublasSetStream_v2", "set_stream"),
        ("cublasSetWorkspace_v2", "set_workspace"),
    ],
)
def test_fake_cublas_has_the_parameters_of_nvidias_bindings(name, binding_name):
    bindings = pytest.importorskip("nvmath.bindings.cublas")
    expected = get_parameter_names(getattr(bindings, binding_name))
    assert get_parameter_names(getattr(cublas.FakeCublas, name)) == expected


def make_network(backend, sizes=(5, 3)):
    return Network.from_sizes(sizes, "tanh", "softmax", backend=backend, seed=0)


@pytest.mark.parametrize("omitted_wait", ["caller", "fork", "join"])
def test_fake_streams_expose_a_missing_wait(monkeypatch, omitted_wait):
    backend = make_emulated_backend(cupy=module.FakeCupy(), tuning=CUBLAS)
    compute_stream, *side_streams = backend.gpu._streams
    wait_event = streams.Stream.wait_event

    def wait_unless_omitted(stream, event):
        is_from_caller = event.queue is backend.cupy.streams[0].queue
        kind = "fork" if stream in side_streams else "caller" if is_from_caller else "join"
        if kind != omitted_wait or stream not in (compute_stream, *side_streams):
            wait_event(stream, event)

    monkeypatch.setattr(streams.Stream, "wait_event", wait_unless_omitted)
    with pytest.warns(match="running uncompiled"):
        make_network(backend, (5, 4, 3)).fit(X, y, None, SGD(0.1), epochs=1, batch_size=16)


@pytest.mark.parametrize(
    ("tuning", "pattern", "replacement", "expected_race"),
    [
        # Two blocks store the same values, so the results are right.
        (PHASED, r"(first_sample = \(blockIdx.x - 0\)) \*", r"\1 / 2 * 2 *", "blocks"),
        (TuningConfig(), r"__syncthreads\(\);", "", "warps"),
    ],
)
def test_planted_race_is_detected(tuning, pattern, replacement, expected_race):
    fake = module.FakeCupy(edit_source=lambda source: re.sub(pattern, replacement, source))
    net = make_network(make_emulated_backend(cupy=fake, tuning=tuning))
    with pytest.warns(match=f"has a race between {expected_race}"):
        net.fit(X, y, None, SGD(0.1), epochs=1, batch_size=16)


def test_uploads_reuse_staging_buffers_only_after_the_device_has_read_them():
    backend = make_emulated_backend(cupy=module.FakeCupy(), tuning=SMALL_BUFFERS)
    values = np.random.default_rng(0).normal(size=(50, 40))
    arrays = [values[:, :3], values.T, values.ravel(), values.astype(">f8"), values > 0]
    with backend.cupy.cuda.Stream(non_blocking=True) as stream:
        results = [backend.asarray(array) for array in arrays]
        converted = backend.asarray(values, "float32")
        assert stream.queue.items  # The host has not waited for all the copies.
        expected_arrays = [array.copy() for array in arrays]
        expected_converted = values.astype(np.float32)
        values[:] = 0
        for result, expected in zip(results, expected_arrays):
            np.testing.assert_array_equal(backend.to_numpy(result), expected)
        np.testing.assert_array_equal(backend.to_numpy(converted), expected_converted, strict=True)
    assert len(backend.cupy.pinned_addresses) == SMALL_BUFFERS.staging_buffer_count


def test_data_beyond_device_memory_streams_without_a_download_per_chunk(monkeypatch):
    monkeypatch.setattr(dataset, "_MAX_STREAMED_BYTES", 2**10)
    X, y = make_classification_data([5, 3], 400)
    fake = module.FakeCupy(memory_bytes=X.nbytes)
    backend = make_emulated_backend(cupy=fake, tuning=SMALL_BUFFERS)
    downloads, download = [], backend.to_numpy
    monkeypatch.setattr(backend, "to_numpy", lambda a: downloads.append(a.dtype) or download(a))
    assert_trains_like_numpy(make_network(backend), X, y, epochs=1)
    assert fake.launch_count > 400 // 16
    assert downloads.count(np.int32) == 1


def test_workspace_beyond_device_memory_raises_and_preserves_weights():
    backend = make_emulated_backend(cupy=module.FakeCupy(memory_bytes=2000), tuning=PHASED)
    net = make_network(backend)
    initial_weights = flatten_parameters(net)
    with pytest.raises(MemoryError, match=r"GPU 0 cannot allocate .* reduce batch_size"):
        net.fit(X, y, batch_size=16)
    assert np.array_equal(flatten_parameters(net), initial_weights)


def test_gpu_that_is_too_old_for_the_toolkit_is_unavailable():
    with pytest.raises(BackendUnavailableError, match=r"sm_52.*polymlp\[gpu-cuda12\]"):
        make_emulated_backend(cupy=module.FakeCupy(compute_capability="52"))
