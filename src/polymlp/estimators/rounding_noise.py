"""Distinguishing a column of rounding errors, such as (a + b) - a - b, from one in tiny units."""

import numpy as np

from polymlp.backend import Backend
from polymlp.estimators.column_sampling import sample_rows
from polymlp.estimators.statistics import Statistics
from polymlp.types import Array

_MAX_NOISE_RANGE = 3e-3  # Absolute: the float32 rounding errors of operands near 10,000.
_MAX_RELATIVE_STD = 1e-5  # Relative to the largest column.
_MAX_NOISE_BITS = 8
_MAX_OFFSET_NOISE_BITS = 4  # Around a constant, since an offset takes bits from a measurement too.
_MAX_NOISE_ULPS = 4
_MAX_FLOAT64_NOISE = 1e-12  # Relative to the largest column.


def find_noise_columns(backend: Backend, X: Array, statistics: Statistics) -> Array:
    """Return a mask of the columns whose variation is evidently rounding error.

    Cancellation leaves small multiples of a power of two, whereas a measurement in tiny units
    uses its whole mantissa. `statistics` covers `X` and any earlier batches.
    """
    is_noise = _find_tiny_columns(statistics, _MAX_RELATIVE_STD)
    if not (indices := np.flatnonzero(is_noise)).size:
        return is_noise
    minimum, maximum = statistics.minimum[indices], statistics.maximum[indices]
    # The extremes cover a rare value that the sample misses.
    sample = np.vstack([sample_rows(backend, X, indices), minimum, maximum])
    offset = np.clip(0, minimum, maximum)
    deviations = sample - offset
    mantissas, _ = np.frexp(deviations)
    max_bit_count = np.where(offset == 0, _MAX_NOISE_BITS, _MAX_OFFSET_NOISE_BITS)
    has_long_mantissa = np.ldexp(mantissas, max_bit_count) % 1 != 0
    is_noise[indices] = 2 * has_long_mantissa.sum(axis=0) <= np.count_nonzero(deviations, axis=0)
    return is_noise


def find_possible_noise_columns(statistics: Statistics, dtype: str) -> Array:
    """Return a mask of the columns that vary by no more than the largest one's rounding error.

    Rounding errors that were rescaled afterwards look exactly like a measurement.
    """
    tolerance = max(_MAX_FLOAT64_NOISE, _MAX_NOISE_ULPS * float(np.finfo(dtype).eps))
    return _find_tiny_columns(statistics, tolerance)


def _find_tiny_columns(statistics: Statistics, relative_tolerance: float) -> Array:
    is_narrow = statistics.maximum < statistics.minimum + _MAX_NOISE_RANGE
    max_std = relative_tolerance * np.hypot(statistics.mean, statistics.std).max()
    return is_narrow & (statistics.std > 0) & (statistics.std < max_std)
