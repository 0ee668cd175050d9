"""The formulas of the encoders, for many columns at once. They can be traced.

Arrays have shape (columns or series, rows). The encoders' constants are stacked along axis 0.
"""

from collections.abc import Sequence

import numpy as np

from polymlp.estimators.tabular.encoding import (
    CategoricalEncoder,
    NumericalEncoder,
    PairEncoder,
    combine_codes,
)
from polymlp.search import search_sorted_rows
from polymlp.types import Array, Namespace

_MAX_SCALED_VALUE = 1e6  # So that its square cannot overflow.
_SOFT_CLIP_LIMIT = 3  # In interquartile ranges.


def _stack(values: Sequence[float] | Array) -> Array:
    return np.array(values)[:, None]


def _compute_starts(lengths: Sequence[int]) -> Array:
    """Return the index at which each array starts in their concatenation, as a column."""
    return _stack(np.cumsum([0, *lengths])[:-1])


class ContinuousEncoders:
    """Scales and ranks series that have more than two values."""

    def __init__(self, encoders: Sequence[NumericalEncoder]) -> None:
        self._medians = _stack([encoder.median for encoder in encoders])
        self._iqrs = _stack([encoder.iqr for encoder in encoders])
        self._lows = _stack([encoder.knots[0] for encoder in encoders])
        self._highs = _stack([encoder.knots[-1] for encoder in encoders])
        shape = len(encoders), max((len(encoder.knots) for encoder in encoders), default=0)
        self._knots, self._widths = np.full(shape, np.inf), np.ones(shape)
        self._ranks, self._rises = np.zeros(shape), np.zeros(shape)
        for index, encoder in enumerate(encoders):
            count = len(encoder.knots)
            self._knots[index, :count], self._ranks[index, :count] = encoder.knots, encoder.ranks
            self._rises[index, : count - 1] = np.diff(encoder.ranks)
            with np.errstate(over="ignore"):
                self._widths[index, : count - 1] = np.nan_to_num(np.diff(encoder.knots))

    def encode(self, xp: Namespace, series: Array) -> tuple[Array, Array]:
        """Return the scaled values and the ranks of `series`, clipped to the training range."""
        values = xp.where(xp.isnan(series), self._medians, series)
        values = xp.minimum(xp.maximum(values, self._lows), self._highs)

        x = (values - self._medians) / self._iqrs
        x = xp.minimum(xp.maximum(x, -_MAX_SCALED_VALUE), _MAX_SCALED_VALUE)
        scaled = x / xp.sqrt(1 + (x / _SOFT_CLIP_LIMIT) ** 2)

        intervals = search_sorted_rows(xp, self._knots, values)
        tables = self._knots, self._widths, self._ranks, self._rises
        knot, width, rank, rise = (xp.take(table.reshape(-1), intervals) for table in tables)
        ranks = rank + rise * xp.minimum((values - knot) / width, 1.0)
        return scaled, 4 * ranks - 2  # The ranks span −2 to 2.


class ThresholdEncoders:
    """Codes whether series with two values have the upper one."""

    def __init__(self, encoders: Sequence[NumericalEncoder]) -> None:
        self._medians = _stack([encoder.median for encoder in encoders])
        self._midpoints = _stack([(encoder.knots / 2).sum() for encoder in encoders])

    def encode(self, xp: Namespace, series: Array) -> Array:
        """Return 0 for the upper value, and 1 for the lower."""
        values = xp.where(xp.isnan(series), self._medians, series)
        return xp.astype(values <= self._midpoints, xp.int32)


class OneHotEncoders:
    """Maps the codes of categorical columns to those of their frequent levels."""

    def __init__(self, encoders: Sequence[CategoricalEncoder]) -> None:
        lengths = [len(encoder.levels) + 1 for encoder in encoders]
        self._starts = _compute_starts(lengths)
        self._table = np.full(sum(lengths), -1, np.int32)
        for start, encoder in zip(self._starts, encoders):
            self._table[start + encoder.frequent_codes] = np.arange(len(encoder.frequent_codes))

    def encode(self, xp: Namespace, codes: Array) -> Array:
        """Return each level's index among `frequent_codes`, or −1."""
        return xp.take(self._table, self._starts + codes)


class TargetEncoders:
    """Looks up the target encodings of categorical columns, and then those of pairs."""

    def __init__(
        self,
        encoders: Sequence[CategoricalEncoder],
        pairs: Sequence[PairEncoder],
        pair_columns: Sequence[tuple[int, int]],
    ) -> None:
        """`pair_columns` has each pair's indices among `encoders`."""
        tables = [encoder.target_encodings for encoder in encoders]
        tables += [pair.target_encodings for pair in pairs]
        series = [values for table in tables for values in table.T]
        self.series_count = len(series)
        self._table = np.concat([np.empty(0, np.float32), *series])
        self._starts = _compute_starts(list(map(len, series)))
        self._code_indices = np.repeat(np.arange(len(tables)), [t.shape[1] for t in tables])

        self._first_columns, self._second_columns = np.array(pair_columns, int).reshape(-1, 2).T
        level_counts = np.array([len(encoder.levels) for encoder in encoders], np.int64)
        first_counts = level_counts[self._first_columns]
        self._second_counts = _stack(level_counts[self._second_columns])
        # Each pair has its own range of keys, so that one search serves all of them.
        key_limits = combine_codes(_stack(first_counts + 1), 0, self._second_counts)
        self._key_offsets = _compute_starts(key_limits.ravel().tolist())
        keys = [offset + pair.keys for offset, pair in zip(self._key_offsets, pairs)]
        self._keys = np.concat([*keys, [key_limits.sum()]])  # The last bounds the search.
        self._key_starts = _compute_starts(list(map(len, keys)))
        self._new_pair_codes = _stack(list(map(len, keys)))

    def encode(self, xp: Namespace, codes: Array) -> Array:
        """Return the series of all the encodings, for the int64 `codes` of the columns."""
        if len(self._first_columns):
            codes = xp.concat([codes, self._find_pair_codes(xp, codes)])
        return xp.take(self._table, self._starts + xp.take(codes, self._code_indices, axis=0))

    def _find_pair_codes(self, xp: Namespace, codes: Array) -> Array:
        first = xp.take(codes, self._first_columns, axis=0)
        second = xp.take(codes, self._second_columns, axis=0)
        keys = self._key_offsets + combine_codes(first, second, self._second_counts)
        indices = xp.searchsorted(self._keys, keys)
        is_known = xp.take(self._keys, indices) == keys
        return xp.where(is_known, indices - self._key_starts, self._new_pair_codes)
