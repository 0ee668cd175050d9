"""Time `fit` on random residual and embedding networks against JAX and PyTorch.

The method is that of fit.py. All implementations start from the same weights, and train with
softmax cross-entropy and dense Adam in float32. Each seed gives one network of each kind.
"""

import argparse
import multiprocessing
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from baselines import (
    make_jax_scan_trainer,
    make_polymlp_trainer,
    make_torch_loop_trainer,
)
from fit import (
    SINGLE_THREAD_ENVIRONMENT,
    Configuration,
    Worker,
    compute_speedup,
    format_comparison_cells,
    format_step_time,
    list_errors,
    measure_workload,
    summarize_speedups,
)
from timing import print_header, print_row

from polymlp import Dropout, Embedding, Layer, LayerNorm, Network, Residual

DROPOUT_RATE = 0.1
LAYER_NORM_EPS = 1e-5
MAX_WIDTH = 256
# Limits on one epoch.
MIN_STEP_COUNT = 8
MAX_STEP_COUNT = 200
MAX_FLOPS = 4e9
STEP_OVERHEAD_ROWS = 16  # A parameter's update costs as much as its matmuls on this many rows.


@dataclass(frozen=True)
class ModuleWorkload:
    """Embeddings of the first columns, then dense layers, then residual blocks, then the output."""

    kind: str
    tables: tuple[tuple[int, int], ...]  # The levels and the width of each embedding.
    numeric_count: int
    widths: tuple[int, ...]  # Of the dense hidden layers.
    block_count: int
    block_width: int
    class_count: int
    batch_size: int
    activation: str
    dtype = "float32"
    epoch_count = 1

    @property
    def name(self):
        inputs = str(self.numeric_count)
        if self.tables:
            table_size = sum(level_count * width for level_count, width in self.tables)
            inputs += f" + {len(self.tables)} tables ({table_size:,})"
        blocks = [f"{self.block_count} × {self.block_width}"] if self.block_count else []
        layers = " → ".join(map(str, (inputs, *self.widths, *blocks, self.class_count)))
        return f"{layers}, batch {self.batch_size}"

    @property
    def dense_sizes(self):
        return self.numeric_count + sum(width for _, width in self.tables), *self.widths

    @property
    def step_count(self):
        weight_count = sum(a * b for a, b in pairwise((*self.dense_sizes, self.class_count)))
        weight_count += 2 * self.block_count * self.block_width * self.widths[-1]
        parameter_count = weight_count + sum(a * b for a, b in self.tables)
        step_flops = 6 * (self.batch_size * weight_count + STEP_OVERHEAD_ROWS * parameter_count)
        return int(np.clip(MAX_FLOPS // step_flops, MIN_STEP_COUNT, MAX_STEP_COUNT))

    def make_data(self):
        """Return codes with Zipf frequencies and normal features, and labels that depend on all."""
        rng = np.random.default_rng(0)
        row_count = self.batch_size * self.step_count
        numbers = rng.standard_normal((row_count, self.numeric_count))
        logits = numbers @ rng.standard_normal((self.numeric_count, self.class_count))
        columns = []
        for level_count, _ in self.tables:
            codes = ((level_count + 1) ** rng.random(row_count)).astype(int) - 1
            columns.append(rng.permutation(level_count)[codes])
            logits += rng.standard_normal((level_count, self.class_count))[codes]
        logits = logits / logits.std() + 0.3 * rng.standard_normal(logits.shape)
        return np.column_stack([*columns, numbers]).astype(self.dtype), logits.argmax(axis=1)

    def make_network(self, **options):
        width, block_width = self.widths[-1], self.block_width
        layers = [Embedding(size, count, index) for index, (count, size) in enumerate(self.tables)]
        layers += [Layer(b, a, self.activation) for a, b in pairwise(self.dense_sizes)]
        for _ in range(self.block_count):
            expansion = Layer(block_width, width, "gelu")
            projection = Layer(width, block_width, "identity")
            normalization = LayerNorm(width, eps=LAYER_NORM_EPS)
            layers.append(Residual([normalization, expansion, Dropout(DROPOUT_RATE), projection]))
        return Network([*layers, Layer(self.class_count, width, "softmax")], seed=0, **options)

    def make_initial_parameters(self):
        """Return the parameters in the order of the layers, with 1-D vectors."""
        parameters = self.make_network(backend="numpy").get_parameters()
        return [array if name.endswith("W") else array[:, 0] for name, array in parameters.items()]


def sample_log_uniform(rng, low, high):
    return round(low * (high / low) ** rng.random())


def make_residual_workload(seed):
    """Sample 1 to 6 blocks, widths from 16 to 256, and a batch size from 16 to 1,024."""
    rng = np.random.default_rng([seed, 0])
    return ModuleWorkload(
        kind="residual",
        tables=(),
        numeric_count=sample_log_uniform(rng, 4, MAX_WIDTH),
        widths=(sample_log_uniform(rng, 16, MAX_WIDTH),),
        block_count=int(rng.integers(1, 7)),
        block_width=sample_log_uniform(rng, 16, MAX_WIDTH),
        class_count=sample_log_uniform(rng, 2, 20),
        batch_size=sample_log_uniform(rng, 16, 1024),
        activation="gelu",
    )


def make_embedding_workload(seed):
    """Sample 1 to 16 tables of 4 to 20,000 levels and widths 2 to 64, and 1 to 3 hidden layers."""
    rng = np.random.default_rng([seed, 1])
    tables = [
        (sample_log_uniform(rng, 4, 20_000), sample_log_uniform(rng, 2, 64))
        for _ in range(sample_log_uniform(rng, 1, 16))
    ]
    return ModuleWorkload(
        kind="embedding",
        tables=tuple(tables),
        numeric_count=sample_log_uniform(rng, 1, 64),
        widths=tuple(sample_log_uniform(rng, 16, MAX_WIDTH) for _ in range(rng.integers(1, 4))),
        block_count=0,
        block_width=0,
        class_count=sample_log_uniform(rng, 2, 20),
        batch_size=sample_log_uniform(rng, 16, 1024),
        activation="relu",
    )


def make_torch_trainer(workload, X, y, **options):
    import torch
    from torch.nn import functional

    table_count = len(workload.tables)
    codes = torch.as_tensor(X[:, :table_count].T.astype(np.int64, order="C"))
    numbers, labels = torch.as_tensor(X[:, table_count:].copy()), torch.as_tensor(y)

    def activate(name, z):
        return functional.gelu(z, approximate="tanh") if name == "gelu" else torch.relu_(z)

    def compute_loss(parameters, row_indices):
        remaining = iter(parameters)

        def apply_linear(x):
            return functional.linear(x, next(remaining), next(remaining))

        a = numbers.index_select(0, row_indices)
        if table_count:
            batch_codes = codes.index_select(1, row_indices)
            vectors = [functional.embedding(column, next(remaining)) for column in batch_codes]
            a = torch.cat([*vectors, a], dim=1)
        for _ in workload.widths:
            a = activate(workload.activation, apply_linear(a))
        for _ in range(workload.block_count):
            scale, shift = next(remaining), next(remaining)
            hidden = functional.layer_norm(a, a.shape[1:], scale, shift, LAYER_NORM_EPS)
            hidden = functional.dropout(activate("gelu", apply_linear(hidden)), DROPOUT_RATE)
            a = a + apply_linear(hidden)
        return functional.cross_entropy(apply_linear(a), labels.index_select(0, row_indices))

    return make_torch_loop_trainer(workload, compute_loss, **options)


def make_jax_trainer(workload, X, y, samples_as_columns=False, unroll=1):
    """Dropout uses a counter hash, as polymlp does: `jax.random` would take most of the step."""
    import jax
    import jax.numpy as jnp

    table_count, feature_axis = len(workload.tables), 0 if samples_as_columns else 1
    data = X[:, :table_count].astype(np.int32), X[:, table_count:], y.astype(np.int32)
    parameters = workload.make_initial_parameters()
    if not samples_as_columns:
        parameters[table_count:] = [parameter.T for parameter in parameters[table_count:]]

    def apply_dropout(x, step_number, block_index):
        key = step_number.astype(jnp.uint32) * workload.block_count + block_index
        bits = jnp.arange(x.size, dtype=jnp.uint32).reshape(x.shape) + key * np.uint32(0x9E3779B9)
        for multiplier in (0x85EBCA6B, 0xC2B2AE35):
            bits = (bits ^ (bits >> 16)) * np.uint32(multiplier)
        return jnp.where(bits >= np.uint32(DROPOUT_RATE * 2**32), x / (1 - DROPOUT_RATE), 0)

    def compute_loss(parameters, step_number, codes, numbers, labels):
        remaining = iter(parameters)

        def get_vector():
            return jnp.expand_dims(next(remaining), 1 - feature_axis)

        def apply_linear(x):
            W = next(remaining)
            return (W @ x if samples_as_columns else x @ W) + get_vector()

        vectors = [
            next(remaining).at[column].get(mode="promise_in_bounds", wrap_negative_indices=False)
            for column in codes.T
        ]
        a = jnp.concat([*vectors, numbers], axis=1)
        a = a.T if samples_as_columns else a
        for _ in workload.widths:
            a = getattr(jax.nn, workload.activation)(apply_linear(a))
        for block_index in range(workload.block_count):
            standardized = jax.nn.standardize(a, feature_axis, epsilon=LAYER_NORM_EPS)
            hidden = jax.nn.gelu(apply_linear(standardized * get_vector() + get_vector()))
            a = a + apply_linear(apply_dropout(hidden, step_number, block_index))
        z = apply_linear(a)
        targets = jax.nn.one_hot(labels, workload.class_count, axis=feature_axis, dtype=z.dtype)
        return -(jax.nn.log_softmax(z, feature_axis) * targets).sum() / len(labels)

    return make_jax_scan_trainer(workload, compute_loss, parameters, data, unroll)


def get_configurations(is_exhaustive):
    variants = [
        ("PyTorch", make_torch_trainer, {}),
        ("JAX", make_jax_trainer, {}),
        ("JAX", make_jax_trainer, {"samples_as_columns": True}),
    ]
    if is_exhaustive:
        variants += [
            ("torch.compile", make_torch_trainer, {"compiled": True}),
            ("JAX", make_jax_trainer, {"unroll": 4}),
            ("JAX", make_jax_trainer, {"unroll": 4, "samples_as_columns": True}),
        ]
    return [Configuration("polymlp", make_polymlp_trainer, is_baseline=False)] + [
        Configuration(column, make_trainer, options, environment)
        for column, make_trainer, options in variants
        for environment in ({}, SINGLE_THREAD_ENVIRONMENT)
    ]


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "seeds", nargs="*", type=int, default=[100, 104], help="the start and stop of the range"
    )
    parser.add_argument(
        "--rounds", type=int, default=1, help="rounds of 3 calls; reports the median"
    )
    parser.add_argument(
        "--exhaustive", action="store_true", help="add torch.compile and unrolled scans (slow)"
    )
    return parser.parse_args()


def main():
    args = parse_arguments()
    configs = get_configurations(args.exhaustive)
    multiprocessing.set_start_method("spawn")
    workers = [Worker(config) for config in configs]
    columns = list(dict.fromkeys(config.column for config in configs))
    print("Microseconds per step\n")
    print_header(["network", *columns, "speed-up", "first call (s)", "losses"])

    speedups, errors = {}, []
    for make_workload in (make_residual_workload, make_embedding_workload):
        for workload in map(make_workload, range(*args.seeds)):
            results = measure_workload(workers, workload, args.rounds, on_gpu=False)
            speedup = compute_speedup(results, configs)
            time_cells = [format_step_time(results.get(column)) for column in columns]
            print_row([workload.name, *time_cells, *format_comparison_cells(results, speedup)])
            errors += list_errors(workers, workload, results)
            if speedup:
                speedups.setdefault(workload.kind, []).append(speedup)
    for kind, values in speedups.items():
        print(
            f"\nSpeed-up of {kind} networks over the fastest baseline: {summarize_speedups(values)}"
        )
    if errors:
        raise SystemExit("\n".join(errors))


if __name__ == "__main__":
    main()
