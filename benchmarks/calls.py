"""Time the methods of `Network` other than `fit`, each against its fastest baseline."""

import argparse
import statistics
import timeit
from dataclasses import replace
from functools import partial

import numpy as np
from timing import (
    COMPARISON_COLUMNS,
    format_row_count,
    measure_interleaved,
    print_comparison,
    print_header,
    print_row,
)
from workloads import make_random_workload, parse_workload

from polymlp import Network

BASELINE_THREAD_COUNTS = (1, 2)  # The faster one is reported.
MANUAL_STEP_WARMUP_CALLS = 1000  # Enough for `forward` and `backward` to be compiled.


def make_onnx_session(network, output_layers, last_operator, thread_count):
    """Return an ONNX Runtime session that computes `network` with Gemm and Relu nodes.

    Args:
        output_layers: the ascending numbers, from 1, of the layers whose outputs it returns.
        last_operator: the ONNX operator after the last layer's Gemm, or None.
    """
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    nodes, initializers = [], []
    for index, layer in enumerate(network.layers[: output_layers[-1]]):
        initializers.append(numpy_helper.from_array(layer.W, f"W{index}"))
        initializers.append(numpy_helper.from_array(layer.b[:, 0], f"b{index}"))
        operator = last_operator if layer is network.layers[-1] else "Relu"
        layer_output = f"a{index + 1}"
        gemm_inputs = [f"a{index}", f"W{index}", f"b{index}"]
        gemm_output = f"z{index}" if operator else layer_output
        nodes.append(helper.make_node("Gemm", gemm_inputs, [gemm_output], transB=1))
        if operator:
            nodes.append(helper.make_node(operator, [gemm_output], [layer_output]))

    widths = [network.layers[0].n_in, *(layer.n_out for layer in network.layers)]
    value_infos = [
        helper.make_tensor_value_info(f"a{index}", TensorProto.FLOAT, [None, width])
        for index, width in enumerate(widths)
    ]
    outputs = [value_infos[index] for index in output_layers]
    graph = helper.make_graph(nodes, "mlp", value_infos[:1], outputs, initializers)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=8)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def check_outputs(result, expected_outputs, tolerance):
    """Raise unless `result`, which is an array or a list of arrays, matches `expected_outputs`."""
    actual_outputs = result if isinstance(result, list) else [result]
    for actual, expected in zip(actual_outputs, expected_outputs, strict=True):
        np.testing.assert_allclose(actual, expected, atol=tolerance)


def benchmark_inference(method_name, args):
    """Time `predict`, `logits` or `hidden` against ONNX Runtime."""
    last_operator = "Softmax" if method_name == "predict" else None
    tolerance = 1e-5 if method_name == "predict" else 1e-4
    speedups = []
    for workload in args.workloads:
        network = workload.make_network()
        layer_count = len(network.layers)
        output_layers = range(1, layer_count) if method_name == "hidden" else [layer_count]
        sessions = [
            make_onnx_session(network, output_layers, last_operator, thread_count)
            for thread_count in BASELINE_THREAD_COUNTS
        ]
        for row_count in args.rows:
            X = np.random.default_rng(0).standard_normal((row_count, workload.sizes[0]), np.float32)
            polymlp_call = partial(getattr(network, method_name), X)
            baseline_calls = [partial(session.run, None, {"a0": X}) for session in sessions]
            check_outputs(polymlp_call(), baseline_calls[0](), tolerance)
            seconds, *baseline_seconds = measure_interleaved([polymlp_call, *baseline_calls])
            label = f"`{method_name}`, {workload.name}, {format_row_count(row_count)}"
            speedups.append(print_comparison(label, "ONNX Runtime", seconds, min(baseline_seconds)))
    summary = f"{statistics.geometric_mean(speedups):.2f} ({min(speedups):.2f})"
    print_row([f"`{method_name}`, geometric mean (and minimum)", "", "", "", summary])


def benchmark_gradients(args):
    """Time `gradients` on one batch against PyTorch's autograd."""
    import torch

    def compute_torch_gradients(parameters, X, y, thread_count):
        torch.set_num_threads(thread_count)
        a = torch.from_numpy(X)
        for W, b in zip(parameters[::2], parameters[1::2]):
            z = torch.nn.functional.linear(a, W, b)
            a = z.relu()
        loss = torch.nn.functional.cross_entropy(z, torch.from_numpy(y))
        return torch.autograd.grad(loss, parameters)

    for workload in args.workloads:
        X, y = replace(workload, step_count=1).make_data()
        parameters = [
            torch.tensor(p, requires_grad=True) for p in workload.make_initial_parameters()
        ]
        polymlp_call = partial(workload.make_network().gradients, X, y)
        baseline_calls = [
            partial(compute_torch_gradients, parameters, X, y, thread_count)
            for thread_count in BASELINE_THREAD_COUNTS
        ]
        actual_dW, _ = polymlp_call()[0]
        expected_dW = baseline_calls[0]()[0]
        np.testing.assert_allclose(actual_dW, expected_dW, atol=1e-5)
        seconds, *baseline_seconds = measure_interleaved([polymlp_call, *baseline_calls])
        label = f"`gradients`, {workload.name}, {len(X)} rows"
        print_comparison(label, "PyTorch", seconds, min(baseline_seconds))


def run_manual_loop(network, batches, learning_rate):
    for x, y in batches:
        network.backward(2 * (network.forward(x) - y), learning_rate)


def benchmark_xor(args):
    """Time single-sample SGD on squared error with leaky ReLU, including compilation."""
    samples = [([0, 0], 0), ([0, 1], 1), ([1, 0], 1), ([1, 1], 0)] * 20_000
    learning_rate = 0.01
    network = Network.from_sizes([2, 2, 3, 2, 1], seed=0)
    weights = [layer.W.astype(float) for layer in network.layers]
    biases = [layer.b.astype(float) for layer in network.layers]

    def run_numpy_loop():
        for x, y in samples:
            a = np.array(x, float)[:, None]
            layer_caches = []
            for W, b in zip(weights, biases):
                z = W @ a + b
                layer_caches.append((W, b, a, z))
                a = z if W is weights[-1] else np.maximum(z, 0.01 * z)
            g = 2 * (a - y)
            for W, b, a, z in reversed(layer_caches):
                δ = g if W is weights[-1] else np.where(z > 0, g, 0.01 * g)
                g = W.T @ δ
                scaled_δ = learning_rate * δ
                W -= scaled_δ @ a.T
                b -= scaled_δ

    loops = partial(run_manual_loop, network, samples, learning_rate), run_numpy_loop
    seconds_per_sample = [timeit.timeit(loop, number=1) / len(samples) for loop in loops]
    print_comparison("`forward` and `backward`, XOR", "NumPy loop", *seconds_per_sample)


def run_numpy_step(weights, biases, x, y, learning_rate):
    """Take one SGD step on squared error with ReLU. `x` and `y` have one sample per column."""
    a = x
    layer_caches = []
    for W, b in zip(weights, biases):
        z = W @ a + b
        layer_caches.append((W, b, a, z))
        a = z if W is weights[-1] else np.maximum(z, 0)
    g = 2 * (a - y)
    for W, b, a, z in reversed(layer_caches):
        δ = g if W is weights[-1] else g * (z > 0)
        g = W.T @ δ
        scaled_δ = learning_rate * δ
        W -= scaled_δ @ a.T
        b -= scaled_δ.sum(axis=1, keepdims=True)


def benchmark_manual_step(args):
    """Time `forward` and `backward` on one batch, excluding compilation."""
    for workload in args.workloads:
        X, labels = replace(workload, step_count=1).make_data()
        x = X.T.copy()
        y = np.eye(workload.sizes[-1], dtype=X.dtype)[:, labels]
        learning_rate = 1e-3 / len(X)
        network = Network.from_sizes(workload.sizes, "relu", seed=0)
        weights = [layer.W.copy() for layer in network.layers]
        biases = [layer.b.copy() for layer in network.layers]
        polymlp_call = partial(run_manual_loop, network, [(x, y)], learning_rate)
        baseline_call = partial(run_numpy_step, weights, biases, x, y, learning_rate)
        for _ in range(MANUAL_STEP_WARMUP_CALLS):
            polymlp_call()
        label = f"`forward` and `backward`, {workload.name}, {len(X)} columns"
        print_comparison(label, "NumPy loop", *measure_interleaved([polymlp_call, baseline_call]))


def make_random_relu_workload(seed):
    """Return a random workload's widths with ReLU in float32, which the baselines implement."""
    workload = make_random_workload(seed)
    widths = workload.name.partition("/")[0]
    return replace(workload, name=widths, activation="relu", dtype="float32")


def main():
    benchmarks = {
        "predict": partial(benchmark_inference, "predict"),
        "logits": partial(benchmark_inference, "logits"),
        "hidden": partial(benchmark_inference, "hidden"),
        "gradients": benchmark_gradients,
        "xor": benchmark_xor,
        "manual-step": benchmark_manual_step,
    }
    default_workloads = [parse_workload(name) for name in ("small", "image", "table")]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", type=parse_workload, default=default_workloads)
    parser.add_argument("--random", nargs=2, type=int, metavar="SEED", help="seed range of widths")
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 100_000])
    parser.add_argument("--parts", nargs="+", choices=benchmarks, default=benchmarks)
    args = parser.parse_args()
    if args.random:
        args.workloads = [make_random_relu_workload(seed) for seed in range(*args.random)]
    print_header(COMPARISON_COLUMNS)
    for part in args.parts:
        benchmarks[part](args)


if __name__ == "__main__":
    main()
