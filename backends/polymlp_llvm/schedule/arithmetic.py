"""Integer arithmetic on shapes."""

import math

from polymlp.trace.graph import Shape, resolve_shape


def ceil_divide(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def count_elements(shape: Shape, sample_count: int = 1) -> int:
    """Return the size of an array of `shape` whose sample axis, if any, has `sample_count`."""
    return math.prod(resolve_shape(shape, sample_count))
