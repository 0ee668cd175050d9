"""A row's predictive distribution, from its quantile outputs.

A row's sorted quantile outputs have the positions 0, 1, ..., with linear interpolation between them
and extrapolation beyond. A calibration is the distribution of the held-out targets' positions.
"""

import numpy as np

from polymlp.activations import Sort
from polymlp.types import Array, Namespace

_MIN_GAP = 1e-4  # Between neighboring quantiles, in the units of the network's outputs.
_CALIBRATED_LEVELS = np.linspace(0, 1, 1001)
# A prior on the calibration: the positions of evenly spread targets among exact quantile outputs.
_PRIOR_POSITIONS, _PRIOR_WEIGHT = np.linspace(-1, 9, 11), 0.25


def fit_calibration(quantiles: Array, y: Array, weights: Array) -> Array:
    """Return the position of each calibrated level, with shape (targets, levels).

    Args:
        quantiles: the quantile outputs, with shape (rows, targets, outputs), in any order.
        y: shape (rows, targets), in the same units, with NaN for a gap.
        weights: shape (rows,).
    """
    positions = _compute_positions(quantiles, np.nan_to_num(y))
    prior_positions = np.outer(_PRIOR_POSITIONS, np.ones(y.shape[1]))
    positions = np.vstack([positions, prior_positions])
    prior_weights = np.full(prior_positions.shape, _PRIOR_WEIGHT)
    weights = np.vstack([weights[:, None] * ~np.isnan(y), prior_weights])
    return np.quantile(positions, _CALIBRATED_LEVELS, 0, weights=weights, method="inverted_cdf").T


def make_prior_calibration(target_count: int) -> Array:
    """Return the calibration for exact quantile outputs, in the form of `fit_calibration`."""
    positions = np.linspace(_PRIOR_POSITIONS[0], _PRIOR_POSITIONS[-1], len(_CALIBRATED_LEVELS))
    return np.tile(positions, (target_count, 1))


def compute_gap_weights(calibrations: Array, levels: Array, gap_count: int) -> Array:
    """Return the multiple of each gap that lies below each of `levels`.

    `calibrations` has shape (..., calibrated levels), and the result (..., levels, `gap_count`).
    """

    def interpolate(calibration: Array) -> Array:
        return np.interp(levels, _CALIBRATED_LEVELS, calibration)

    positions = np.apply_along_axis(interpolate, -1, calibrations)[..., None]
    inside = (positions - np.arange(gap_count)).clip(0, 1)
    outside = positions - positions.clip(0, gap_count)  # In mean gaps.
    return inside + outside / gap_count


def compute_values(xp: Namespace, quantiles: Array, gap_weights: Array) -> Array:
    """Return the values, (rows, targets, levels), for `gap_weights` of each row and target."""
    lowest, gaps = _compute_gaps(xp, quantiles)
    return lowest + xp.sum(gap_weights * gaps[..., None, :], axis=-1)


def _compute_positions(quantiles: Array, y: Array) -> Array:
    """Return the position of each target in `y`. This is the inverse of `compute_values`."""
    lowest, gaps = _compute_gaps(np, quantiles)
    offsets, quantile_offsets = y[..., None] - lowest, np.cumsum(gaps, axis=-1)
    inside = ((offsets - quantile_offsets) / gaps + 1).clip(0, 1).sum(axis=-1)
    outside = offsets - offsets.clip(0, quantile_offsets[..., -1:])
    return inside + outside[..., 0] / gaps.mean(axis=-1)


def _compute_gaps(xp: Namespace, quantiles: Array) -> tuple[Array, Array]:
    """Return the lowest of `quantiles` along the last axis, and the gaps between neighbors."""
    ordered = _sort(xp, quantiles)
    return ordered[..., :1], ordered[..., 1:] - ordered[..., :-1] + _MIN_GAP


def _sort(xp: Namespace, quantiles: Array) -> Array:
    """Sort the last axis of (rows, targets, outputs). A traced `xp` has no `sort`."""
    if isinstance(quantiles, np.ndarray):
        return np.sort(quantiles)
    targets = range(quantiles.shape[1])
    return xp.stack([Sort()(xp, quantiles[:, target].mT).mT for target in targets], axis=1)
