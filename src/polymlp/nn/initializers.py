"""Initial weights, drawn on the host so that they are the same on every backend."""

import math

import numpy as np

from polymlp.activations import Activation, Sine
from polymlp.types import Array

_MAX_ORTHOGONAL_ROWS = 32  # a bound keeps the cost linear in the number of weights
_RECTIFIER_BIAS = 0.1
_OUTPUT_ROW_NORM = 0.1
_SIREN_FREQUENCY = 30.0  # ω₀ in Sitzmann et al., 2020


def initialize_parameters(
    rng: np.random.Generator,
    shape: tuple[int, int],
    f: Activation,
    is_first: bool,
    is_last: bool,
    dtype: str,
) -> tuple[Array, Array]:
    """Return W, (n_out, n_in), and b, (n_out, 1), that preserve the scale of the activations.

    Rectifiers come in pairs, w and −w, with a small positive bias. One of each pair is active for
    every input, so even a layer of two units cannot start dead. The last layer starts small, so
    that the first errors do not deactivate units before they have learned anything.
    """
    n_out, n_in = shape
    if isinstance(f, Sine):
        return _initialize_siren(rng, n_out, n_in, is_first, dtype)
    W, b = np.empty((n_out, n_in), dtype), np.full((n_out, 1), _RECTIFIER_BIAS * f.rectifier, dtype)
    if f.rectifier and not is_last:
        _fill_orthogonal(rng, W[::2], row_norm=math.sqrt(2))
        np.negative(W[:-1:2], out=W[1::2])
    else:
        _fill_orthogonal(rng, W, row_norm=_OUTPUT_ROW_NORM if is_last else 1.0)
    return W, b


def _initialize_siren(
    rng: np.random.Generator, n_out: int, n_in: int, is_first: bool, dtype: str
) -> tuple[Array, Array]:
    """SIREN's weights, multiplied by its ω₀ so that the activation is simply sin z."""
    weight_bound = _SIREN_FREQUENCY / n_in if is_first else math.sqrt(6 / n_in)
    W = rng.uniform(-weight_bound, weight_bound, (n_out, n_in))
    phases = rng.uniform(-math.pi, math.pi, (n_out, 1))
    return W.astype(dtype), phases.astype(dtype)


def _fill_orthogonal(rng: np.random.Generator, W: Array, row_norm: float) -> None:
    n_out, n_in = W.shape
    group_size = min(_MAX_ORTHOGONAL_ROWS, n_in, n_out)
    block_size = group_size * max(1, 2**18 // (group_size * n_in))
    for start in range(0, n_out, block_size):
        rows = W[start : start + block_size]
        q, r = np.linalg.qr(rng.standard_normal((-(-len(rows) // group_size), n_in, group_size)))
        q *= row_norm * np.sign(np.diagonal(r, axis1=1, axis2=2))[:, None, :]  # QR favors a sign
        rows[...] = q.mT.reshape(-1, n_in)[: len(rows)]
