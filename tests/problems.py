"""Random networks and unusual expressions, for comparing a compiler with the NumPy backend."""

import ctypes
import mmap
from contextlib import ExitStack

import numpy as np

from polymlp import SGD, Adam, Network
from polymlp.activations import ACTIVATIONS
from polymlp.programs import Batches
from polymlp.trace.memory_planning import round_up
from polymlp_llvm.schedule.tuning import override_tuning

PROT_NONE = 0


def allocate_with_guard_page(size_bytes, at_end):
    """Return bytes that are NaN as floats, between two pages on which any access faults.

    They are adjacent to the second page if `at_end`, and otherwise to the first.
    """
    page_bytes = mmap.PAGESIZE
    accessible_bytes = round_up(size_bytes, page_bytes)
    memory = np.frombuffer(mmap.mmap(-1, accessible_bytes + 2 * page_bytes), np.uint8)
    memory[:] = 0xFF
    for guard_offset in (0, page_bytes + accessible_bytes):
        address = ctypes.c_void_p(memory.ctypes.data + int(guard_offset))
        status = ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(page_bytes), PROT_NONE)
        assert status == 0
    start = page_bytes + (accessible_bytes - size_bytes if at_end else 0)
    return memory[start : start + size_bytes]


def tune_llvm(request, **changes):
    """Override fields of the LLVM backend's `TuningConfig` until the test of `request` ends."""
    stack = ExitStack()
    stack.enter_context(override_tuning(**changes))
    request.addfinalizer(stack.close)


def pack_every_panel(request):
    tune_llvm(request, min_panel_column_tiles=0, min_panel_terms=0, min_panel_operand_bytes=0)


def copy_every_strided_operand(request):
    tune_llvm(request, strided_matmul_factor=100, min_strided_terms=0, min_strided_side_elements=0)


def make_random_problem(rng, backend):
    """Return a random network on `backend`, its inputs and targets, and arguments for `fit`."""

    def sample_log_uniform(upper_bound):
        return int(np.exp(rng.uniform(0, np.log(upper_bound))))

    sizes = [sample_log_uniform(300) for _ in range(rng.integers(2, 6))]
    dtype = str(rng.choice(["float32", "float64"]))
    row_count = sample_log_uniform(900)
    # In float32, rounding can move a value across a discontinuity of the derivative.
    hidden_names = [name for name in ACTIVATIONS if dtype == "float64" or "elu" not in name]
    output_names = ["identity", "sigmoid", "softmax"] if sizes[-1] > 1 else ["identity", "sigmoid"]
    output = str(rng.choice(output_names))
    hidden = str(rng.choice(hidden_names))
    seed = sample_log_uniform(99)
    net = Network.from_sizes(sizes, hidden, output, backend=backend, dtype=dtype, seed=seed)

    X = rng.uniform(0, 2, (row_count, sizes[0]))
    X = X.astype(rng.choice(["f4", "f8", "i8", "i2", "u1", "?"]))
    if output == "softmax":
        y = rng.integers(0, sizes[-1], row_count).astype(rng.choice(["i8", "u2", "f4"]))
    else:
        y = rng.uniform(size=(row_count, sizes[-1])).astype(rng.choice(["f4", "f8"]))

    learning_rate = 0.05 / max(sizes)
    optimizers = [
        SGD(learning_rate),
        SGD(learning_rate, 0.5, weight_decay=1),
        Adam(learning_rate, eps=0.1),
    ]
    settings = {
        "optimizer": optimizers[sample_log_uniform(4) - 1],
        "batch_size": max(sample_log_uniform(900), row_count // 12),
        "shuffle": rng.random() < 0.7,
        "dropout": 0.2 if len(sizes) > 2 and rng.random() < 0.3 else 0.0,
        "sample_weight": rng.uniform(0.5, 1, row_count) if rng.random() < 0.3 else None,
        "validation": (X[:70], y[:70]) if rng.random() < 0.3 else None,
    }
    return net, X, y, settings


def run_expression(backend, expression, x):
    """Compile and run `expression(xp, x, W)`. `x` has one column per sample, and `W` is square."""

    def step(xp, state, batch, scalars):
        return state, [expression(xp, batch[0].mT, state[0]).mT]

    W = np.random.default_rng(1).standard_normal((len(x), len(x))).astype(x.dtype)
    X = backend.asarray(np.ascontiguousarray(x.T))
    program = backend.compile(step)
    _, (result,) = program([backend.asarray(W)], Batches([X], size=21))
    return backend.to_numpy(result).T


EXPRESSIONS = {
    "residual": lambda xp, x, W: x + W @ x,
    "symmetric": lambda xp, x, W: (W @ W + (W @ W).mT) @ x,
    "over the batch": lambda xp, x, W: x - xp.max(x, axis=1, keepdims=True),
    "over all axes": lambda xp, x, W: x * xp.sum(x * x) + xp.min(W),
    "rank 3": lambda xp, x, W: xp.max(xp.tanh(W[:, :, None] * x[None, ...]), axis=1),
    "batched matmul": lambda xp, x, W: xp.sum((W[:, None, :] * W[:, :, None]) @ x, axis=0),
    "normalized": lambda xp, x, W: x / xp.sqrt(xp.mean(x**2, axis=0)),
    "array literal": lambda xp, x, W: xp.asarray(np.arange(19.0)[:, None]) * x,
    "logic": lambda xp, x, W: xp.where(~(x > 1) & (x != 0) | (x < -1), xp.sign(x), xp.floor(x)),
    "count": lambda xp, x, W: x + xp.astype(xp.sum(x > 0, axis=0), x.dtype),
    "C library calls": lambda xp, x, W: xp.atan(x) + xp.abs(x) ** 1.5 + xp.logaddexp(x, 0.5) + 2**x,
    "standard keywords": lambda xp, x, W: (
        xp.std(x, axis=0, correction=1) * xp.ones_like(x, dtype=x.dtype, device=x.device)
        + xp.sum(x, axis=0, dtype=x.dtype)
    ),
    "constant": lambda xp, x, W: xp.clip(xp.ones_like(x) * 3, max=2.0),
}
