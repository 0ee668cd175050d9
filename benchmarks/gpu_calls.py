"""Time `predict` and the tabular estimators on a GPU, against PyTorch, JAX and CatBoost.

The processes and the exit status are as in fit.py. `--cpu` runs the same calls without a GPU.
"""

import argparse
import multiprocessing
from dataclasses import replace
from functools import partial

import numpy as np
from fit import (
    JAX_GPU_ENVIRONMENT,
    Configuration,
    Worker,
    compute_speedup,
    list_errors,
    measure_workload,
)
from timing import print_header, print_row
from workloads import Workload, parse_workload

PREDICTED_ROW_COUNTS = 1, 100_000
TABLE = Workload("table", (20, 2), 10_000, 1)


def make_polymlp_predictor(workload, X, y, backend):
    """Each predictor takes rows on the device, and returns the mean of the top probabilities."""
    network = workload.make_network(backend=backend)
    xp, X = network.backend.xp, network.backend.asarray(X)
    return lambda: xp.mean(xp.max(network.predict(X), axis=1))


def make_torch_predictor(workload, X, y, device):
    import torch

    X, *parameters = (
        torch.tensor(array, device=device) for array in (X, *workload.make_initial_parameters())
    )

    @torch.inference_mode()
    def predict():
        a = X
        for W, b in zip(parameters[:-2:2], parameters[1:-2:2]):
            a = torch.nn.functional.linear(a, W, b).relu_()
        return torch.nn.functional.linear(a, *parameters[-2:]).softmax(1).amax(1).mean()

    return predict


def make_jax_predictor(workload, X, y):
    import jax

    jax.config.update("jax_default_matmul_precision", "highest")

    @jax.jit
    def predict(parameters, a):
        for W, b in zip(parameters[::2], parameters[1::2]):
            z = a @ W.T + b
            a = jax.nn.relu(z)
        return jax.nn.softmax(z)

    arguments = jax.device_put((workload.make_initial_parameters(), X))
    return lambda: predict(*arguments).max(axis=1).mean()


def make_table_trainer(model, X, y):
    """Return a function that fits on three quarters of the rows, and returns the test log loss."""
    train_count = len(y) * 3 // 4

    def train():
        probabilities = model.fit(X[:train_count], y[:train_count]).predict_proba(X[train_count:])
        return -np.log(probabilities[np.arange(len(probabilities)), y[train_count:]]).mean()

    return train


def make_tabular_trainer(workload, X, y, backend):
    from polymlp import TabularClassifier

    return make_table_trainer(TabularClassifier(random_state=0, backend=backend), X, y)


def make_catboost_trainer(workload, X, y):
    from catboost import CatBoostClassifier

    return make_table_trainer(CatBoostClassifier(verbose=0, allow_writing_files=False), X, y)


def compare_calls(configs, workloads, starts_concurrently):
    """Print the milliseconds per call, and return the error messages."""
    workers, errors = [Worker(config) for config in configs], []
    columns = [config.column for config in configs]
    print_header(["milliseconds", *columns, "speed-up"])
    for workload in workloads:
        results = measure_workload(workers, workload, 1, starts_concurrently)
        times = {name: f"{result.step_microseconds / 1e3:,.2f}" for name, result in results.items()}
        speedup = compute_speedup(results, configs)
        cells = [times.get(column, "failed") for column in columns]
        print_row([workload.name, *cells, f"{speedup:.2f}" if speedup else "n/a"])
        errors += list_errors(workers, workload, results)
    print()
    return errors


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu", action="store_true")
    backend, device = ("llvm", "cpu") if parser.parse_args().cpu else ("cupy", "cuda")
    multiprocessing.set_start_method("spawn")
    make_own_configuration = partial(Configuration, is_baseline=False)

    predictors = [
        make_own_configuration("polymlp", make_polymlp_predictor, {"backend": backend}),
        Configuration("PyTorch", make_torch_predictor, {"device": device}),
        Configuration(
            "JAX", make_jax_predictor, {}, JAX_GPU_ENVIRONMENT if device == "cuda" else {}
        ),
    ]
    workloads = [
        replace(
            parse_workload(name), name=f"{name}, {count:,} rows", batch_size=count, step_count=1
        )
        for name in ("small", "table")
        for count in PREDICTED_ROW_COUNTS
    ]
    errors = compare_calls(predictors, workloads, starts_concurrently=True)

    trainers = [
        make_own_configuration("polymlp", make_tabular_trainer, {"backend": backend}),
        make_own_configuration("polymlp on the CPU", make_tabular_trainer, {"backend": "auto"}),
        Configuration("CatBoost on the CPU", make_catboost_trainer),
    ]
    errors += compare_calls(trainers, [TABLE], starts_concurrently=False)
    if errors:
        raise SystemExit("\n".join(errors))


if __name__ == "__main__":
    main()
