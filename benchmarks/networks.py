"""Time `fit_networks` against `jax.vmap`, batched PyTorch and a loop of `fit` calls.

Every network has its own initial weights and its own row order in each epoch. The processes, the
rounds and the exit status are as in fit.py. The speed-up is over the faster of JAX and PyTorch.
"""

import argparse
import multiprocessing
import statistics
from dataclasses import dataclass
from functools import partial

import numpy as np
from baselines import BETA1, BETA2, EPS, LEARNING_RATE
from fit import (
    JAX_GPU_ENVIRONMENT,
    SINGLE_THREAD_ENVIRONMENT,
    Configuration,
    Worker,
    compute_speedup,
    find_loss_mismatches,
    format_step_time,
    measure_workload,
)
from timing import print_header, print_row
from workloads import STEP_OVERHEAD_ROWS, Workload

from polymlp import Adam, Network, fit_networks

# Limits on one call of a random workload.
MAX_FLOPS = 2e10
MAX_NETWORK_STEPS = 80_000
MIN_EPOCH_COUNT, MAX_EPOCH_COUNT = 2, 50


@dataclass(frozen=True)
class NetworksWorkload(Workload):
    network_count: int = 1

    def make_networks(self, **options):
        return [
            Network.from_sizes(self.sizes, self.activation, "softmax", seed=seed, **options)
            for seed in range(self.network_count)
        ]

    def make_stacked_parameters(self):
        """Return [W, b, W, b, ...], with shapes (networks, n_out, n_in or 1)."""
        networks = self.make_networks(backend="numpy")
        parameters = [network.get_parameters().values() for network in networks]
        return [np.stack(arrays) for arrays in zip(*parameters)]

    def make_orders(self, rng):
        """Return row indices with shape (steps of all epochs, networks, batch size)."""
        shape = self.network_count, self.epoch_count, self.step_count * self.batch_size
        rows = np.broadcast_to(np.arange(shape[-1]), shape)
        orders = rng.permuted(rows, axis=-1, out=np.empty(shape, int))
        return orders.reshape(self.network_count, -1, self.batch_size).swapaxes(0, 1)


def parse_workload(spec):
    """NETWORKS/SIZES/BATCH/STEPS/EPOCHS[/ACTIVATION], as in 64/20-50-3/100/10/5."""
    network_count, widths, batch_size, step_count, epoch_count, *activation = spec.split("/")
    return NetworksWorkload(
        spec,
        tuple(map(int, widths.split("-"))),
        int(batch_size),
        int(step_count),
        *activation,
        epoch_count=int(epoch_count),
        network_count=int(network_count),
    )


STANDARD = [
    "256/8-16-16-2/32/32/10",
    "64/16-64-64-2/64/16/10",
    "16/32-128-128-4/128/16/5",
    "8/54-256-256-7/128/16/3",
]


def make_random_workload(seed):
    """Sample a width from 8 to 256, log-uniformly. The wider the networks, the fewer there are."""
    rng = np.random.default_rng(seed)

    def sample_integer(low, high):
        return round(np.exp(rng.uniform(np.log(low), np.log(high))))

    width = sample_integer(8, 256)
    network_count = int(np.clip(sample_integer(1024, 4096) // width, 8, 256))
    sizes = sample_integer(3, 100), *[width] * rng.integers(1, 4), sample_integer(2, 10)
    batch_size, step_count = sample_integer(16, 256), sample_integer(8, 64)
    activation = rng.choice(["relu", "tanh", "gelu", "silu"])

    step_flops = Workload("", sizes, batch_size + STEP_OVERHEAD_ROWS, 1).flops_per_step
    max_step_count = min(MAX_NETWORK_STEPS, MAX_FLOPS // step_flops) // network_count
    epoch_count = int(np.clip(max_step_count // step_count, MIN_EPOCH_COUNT, MAX_EPOCH_COUNT))
    widths = "-".join(map(str, sizes))
    return parse_workload(
        f"{network_count}/{widths}/{batch_size}/{step_count}/{epoch_count}/{activation}"
    )


def make_polymlp_trainer(workload, X, y, uses_loop=False, backend="auto"):
    """Each network has its own optimizer, so the time is that of a learning-rate sweep."""
    networks = workload.make_networks(backend=backend)
    X, y = map(networks[0].backend.asarray, (X, y))
    optimizers = [Adam(LEARNING_RATE) for _ in networks]
    options = {"epochs": workload.epoch_count, "batch_size": workload.batch_size}

    def train():
        if uses_loop:
            pairs = zip(networks, optimizers)
            histories = [net.fit(X, y, optimizer=optimizer, **options) for net, optimizer in pairs]
        else:
            histories = fit_networks(networks, X, y, optimizer=optimizers, **options)
        return np.mean([history.loss[-1] for history in histories])

    return train


def make_jax_trainer(workload, X, y, samples_as_columns):
    """Run all epochs as one jitted `vmap` of a `scan`, with the state's buffers donated."""
    import jax
    import jax.numpy as jnp

    jax.config.update("jax_default_matmul_precision", "highest")
    X, y = jnp.asarray(X), jnp.asarray(y)
    stacked = workload.make_stacked_parameters()
    parameters = [jnp.asarray(p if samples_as_columns else p.mT) for p in stacked]
    moments = [jax.tree.map(jnp.zeros_like, parameters) for _ in range(2)]
    state = parameters, *moments, jnp.zeros(workload.network_count)
    feature_axis = 0 if samples_as_columns else 1
    activation = getattr(jax.nn, workload.activation)

    def compute_loss(parameters, inputs, labels):
        a = inputs.T if samples_as_columns else inputs
        for W, b in zip(parameters[::2], parameters[1::2]):
            z = (W @ a if samples_as_columns else a @ W) + b
            a = activation(z)
        targets = jax.nn.one_hot(labels, z.shape[feature_axis], axis=feature_axis)
        return -(jax.nn.log_softmax(z, feature_axis) * targets).sum() / len(labels)

    def run_step(X, y, state, row_indices):
        parameters, m, v, step_number = state
        batch = [
            array.at[row_indices].get(mode="promise_in_bounds", wrap_negative_indices=False)
            for array in (X, y)
        ]
        loss, gradients = jax.value_and_grad(compute_loss)(parameters, *batch)
        step_number += 1
        bias_correction = jnp.sqrt(1 - BETA2**step_number)
        step_size = LEARNING_RATE * bias_correction / (1 - BETA1**step_number)
        m = jax.tree.map(lambda m, g: BETA1 * m + (1 - BETA1) * g, m, gradients)
        v = jax.tree.map(lambda v, g: BETA2 * v + (1 - BETA2) * g * g, v, gradients)
        parameters = [
            p - step_size * m / (jnp.sqrt(v) + EPS * bias_correction)
            for p, m, v in zip(parameters, m, v)
        ]
        return (parameters, m, v, step_number), loss

    @partial(jax.jit, donate_argnums=0)
    @partial(jax.vmap, in_axes=(0, None, None, 1))
    def run_epochs(state, X, y, orders):
        state, losses = jax.lax.scan(partial(run_step, X, y), state, orders)
        return state, losses[-workload.step_count :].mean()

    rng = np.random.default_rng(0)

    def train():
        nonlocal state
        state, losses = run_epochs(state, X, y, workload.make_orders(rng).astype(np.int32, "C"))
        return np.asarray(losses).mean()

    return train


def make_torch_trainer(workload, X, y, samples_as_columns, compiled=False):
    """Use `baddbmm` on stacked weights, and fused Adam. `compiled` compiles the loss."""
    import torch
    from torch.nn import functional

    torch.set_flush_denormal(True)
    X, y = torch.as_tensor(X), torch.as_tensor(y)
    parameters = [
        torch.tensor(p if samples_as_columns else p.mT.copy(), requires_grad=True)
        for p in workload.make_stacked_parameters()
    ]
    optimizer = torch.optim.Adam(parameters, LEARNING_RATE, fused=True)
    activation = {
        "relu": torch.relu_,
        "gelu": partial(functional.gelu, approximate="tanh"),
    }.get(workload.activation) or getattr(functional, workload.activation)

    def compute_layer(a, W, b):
        return torch.baddbmm(b, W, a) if samples_as_columns else torch.baddbmm(b, a, W)

    def compute_loss(row_indices):
        """Return the sum over the networks of each one's mean loss."""
        a = functional.embedding(row_indices, X)
        a = a.mT if samples_as_columns else a
        for W, b in zip(parameters[:-2:2], parameters[1:-2:2]):
            a = activation(compute_layer(a, W, b))
        logits = compute_layer(a, *parameters[-2:])
        logits = logits if samples_as_columns else logits.mT
        total = functional.cross_entropy(logits, y.take(row_indices), reduction="sum")
        return total / workload.batch_size

    if compiled:
        torch.compiler.reset()
        compute_loss = torch.compile(compute_loss, fullgraph=True, dynamic=False)
    rng = np.random.default_rng(0)

    def train():
        losses = []
        for row_indices in torch.from_numpy(workload.make_orders(rng).copy()):
            optimizer.zero_grad()
            loss = compute_loss(row_indices)
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return np.mean(losses[-workload.step_count :]) / workload.network_count

    return train


def get_gpu_configurations():
    environment = JAX_GPU_ENVIRONMENT
    return [
        Configuration("polymlp", make_polymlp_trainer, {"backend": "cupy"}, is_baseline=False),
        Configuration("JAX", make_jax_trainer, {"samples_as_columns": True}, environment),
        Configuration("JAX", make_jax_trainer, {"samples_as_columns": False}, environment),
    ]


def get_configurations(args):
    variants = [("JAX", make_jax_trainer, {}), ("PyTorch", make_torch_trainer, {})]
    if args.compile:
        variants.append(("torch.compile", make_torch_trainer, {"compiled": True}))
    environments = [{}, SINGLE_THREAD_ENVIRONMENT] if args.single_thread else [{}]
    configs = [
        Configuration("polymlp", make_polymlp_trainer, is_baseline=False),
        Configuration("loop of fit", make_polymlp_trainer, {"uses_loop": True}, is_baseline=False),
        *(
            Configuration(column, make_trainer, options | {"samples_as_columns": layout}, variables)
            for column, make_trainer, options in variants
            for layout in (True, False)
            for variables in environments
        ),
    ]
    return [c for c in configs if not args.only or c.column in ("polymlp", *args.only)]


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", type=parse_workload, help=parse_workload.__doc__)
    parser.add_argument(
        "--rounds", type=int, default=2, help="rounds of 3 calls; reports the median"
    )
    parser.add_argument("--only", nargs="+", metavar="COLUMN", help="columns besides polymlp")
    parser.add_argument("--gpu", action="store_true", help="the cupy backend against JAX")
    parser.add_argument("--compile", action="store_true", help="also time torch.compile")
    parser.add_argument(
        "--single-thread", action="store_true", help="also time the baselines on one thread"
    )
    parser.add_argument(
        "--random", nargs=2, type=int, metavar="SEED", help="seed range of random shapes"
    )
    return parser.parse_args()


def select_workloads(args):
    if args.random:
        return [make_random_workload(seed) for seed in range(*args.random)]
    return args.workloads or [parse_workload(spec) for spec in STANDARD]


def main():
    args = parse_arguments()
    configs = get_gpu_configurations() if args.gpu else get_configurations(args)
    multiprocessing.set_start_method("spawn")
    workers = [Worker(config) for config in configs]
    columns = list(dict.fromkeys(config.column for config in configs))
    print("Microseconds per step of all networks\n")
    print_header(["workload", *columns, "speed-up", "over the loop", "losses"])

    speedups, loop_speedups, errors = [], [], []
    for workload in select_workloads(args):
        results = measure_workload(workers, workload, args.rounds, args.gpu)
        speedup, loop_speedup = compute_speedup(results, configs), None
        if {"polymlp", "loop of fit"} <= results.keys():
            loop_time = results["loop of fit"].step_microseconds
            loop_speedup = loop_time / results["polymlp"].step_microseconds
        speedups.append(speedup)
        loop_speedups.append(loop_speedup)
        losses = [result.final_loss for result in results.values()] or [np.nan]
        print_row(
            [
                workload.name,
                *(format_step_time(results.get(column)) for column in columns),
                *(f"{ratio:.2f}" if ratio else "n/a" for ratio in (speedup, loop_speedup)),
                f"{min(losses):.3f} to {max(losses):.3f}",
            ]
        )
        errors += [f"{workload.name}: {w.config} failed" for w in workers if not w.is_alive]
        for column in find_loss_mismatches(results):
            errors.append(f"{workload.name}: the loss of {column} differs from polymlp's")
    print()
    for name, values in ("the fastest baseline", speedups), ("a loop of fit", loop_speedups):
        if ratios := [ratio for ratio in values if ratio]:
            mean, minimum = statistics.geometric_mean(ratios), min(ratios)
            print(f"Speed-up over {name}: geometric mean {mean:.2f}×, minimum {minimum:.2f}×")
    if errors:
        raise SystemExit("\n".join(errors))


if __name__ == "__main__":
    main()
