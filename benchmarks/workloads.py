"""The benchmarked networks and their synthetic data. All use softmax cross-entropy and Adam."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from polymlp import Network

# Limits on one epoch of a random workload.
MIN_STEP_COUNT = 4
MAX_STEP_COUNT = 2000
MAX_INPUT_ELEMENTS = 2**23
MAX_FLOPS = 4e9
STEP_OVERHEAD_ROWS = 16  # A step's batch-independent cost, as an equivalent number of rows.

# Fixed, so that a seed keeps its workload when the library gains an activation.
RANDOM_ACTIVATIONS = "identity relu leaky_relu sigmoid tanh softmax silu gelu selu mish"


@dataclass(frozen=True)
class Workload:
    name: str
    sizes: tuple[int, ...]  # Layer widths, from the inputs to the outputs.
    batch_size: int
    step_count: int  # Per epoch.
    activation: str = "relu"
    dtype: str = "float32"
    epoch_count: int = 1  # Per call.

    @property
    def flops_per_step(self):
        """The matmul FLOPs of one step. The first layer needs no gradient for its inputs."""
        weight_counts = [n_in * n_out for n_in, n_out in pairwise(self.sizes)]
        return self.batch_size * (6 * sum(weight_counts) - 2 * weight_counts[0])

    def make_data(self):
        """Return normal features, and labels from a noisy linear model, so the loss stays > 0."""
        rng = np.random.default_rng(0)
        row_count = self.batch_size * self.step_count
        feature_count, class_count = self.sizes[0], self.sizes[-1]
        X = rng.standard_normal((row_count, feature_count), dtype=np.float32)
        coefficients = rng.standard_normal((feature_count, class_count), dtype=np.float32)
        noise = 0.3 * rng.normal(size=(row_count, class_count))
        logits = X @ coefficients / np.sqrt(feature_count) + noise
        return X.astype(self.dtype, copy=False), logits.argmax(axis=1)

    def make_network(self, **options):
        return Network.from_sizes(
            self.sizes, self.activation, "softmax", dtype=self.dtype, seed=0, **options
        )

    def make_initial_parameters(self):
        """Return [W, b, W, b, ...] with 1-D biases. Every implementation starts from these."""
        layers = self.make_network(backend="numpy").layers
        return [parameter for layer in layers for parameter in (layer.W, layer.b[:, 0])]


STANDARD = [
    Workload("tiny", (8, 16, 16, 2), 32, 2000),
    Workload("small", (16, 64, 64, 2), 64, 1000),
    Workload("online", (784, 30, 10), 10, 3000),
    Workload("image", (784, 100, 10), 200, 300),
    Workload("table", (54, 256, 256, 256, 7), 256, 240),
    Workload("wide", (784, 1024, 1024, 10), 512, 60),
]
NARROW = Workload("narrow", (32, 64, 64, 64, 4), 65536, 16)  # Only in the GPU benchmark.


def make_random_workload(seed):
    """Sample 1 to 5 hidden layers, with log-uniform widths (3-2,000) and batch size (1-4,096)."""
    rng = np.random.default_rng(seed)
    size_count = rng.integers(3, 8)
    log_sizes = rng.uniform(np.log(3), np.log(2000), size_count)
    sizes = tuple(np.exp(log_sizes).round().astype(int).tolist())
    batch_size = round(4096 ** rng.random())
    activation = rng.choice(RANDOM_ACTIVATIONS.split())
    dtype = rng.choice(["float32", "float64"])

    step_flops = Workload("", sizes, batch_size + STEP_OVERHEAD_ROWS, 1).flops_per_step
    memory_limited_steps = MAX_INPUT_ELEMENTS // (batch_size * sizes[0])
    step_limit = min(MAX_STEP_COUNT, memory_limited_steps, int(MAX_FLOPS // step_flops))
    step_count = max(MIN_STEP_COUNT, step_limit)
    widths = "-".join(map(str, sizes))
    return parse_workload(f"{widths}/{batch_size}/{step_count}/{activation}/{dtype}")


def parse_workload(spec):
    """A standard name, or SIZES/BATCH/STEPS[/ACTIVATION[/DTYPE]] as in 20-50-3/100/500."""
    for workload in (*STANDARD, NARROW):
        if workload.name == spec:
            return workload
    widths, batch_size, step_count, *options = spec.split("/")
    sizes = tuple(map(int, widths.split("-")))
    return Workload(spec, sizes, int(batch_size), int(step_count), *options)
