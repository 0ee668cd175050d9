"""Target encoding of the entities that several columns, or a number or a date, identify.

Related rows are held out together, so the networks get no reward for memorizing an entity. This
encoding gives them what its other rows say, as that of an identifier column does.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from polymlp.data.tables import ColumnName
from polymlp.estimators.tabular.encoding import NumericalEncoder, ParsedColumn
from polymlp.estimators.tabular.target_encoding import TargetEncodingData, fit_target_encodings
from polymlp.search import search_sorted_rows
from polymlp.types import Array, Namespace

_MAX_VALUE, _MISSING_VALUE = 1e300, 2e300
# Values match through rounding to float32, but distinct integers never do.
_RELATIVE_TOLERANCE, _MAX_TOLERANCE = 2.0**-23, 0.25
_KEY_LIMIT = 2**53  # Any runtime adds such integers exactly.


@dataclass(frozen=True)
class EntityHash:
    """Maps the values of a row's key columns to one integer."""

    values: Array
    """Shape (columns, values): each column's values in training, sorted and padded."""
    multipliers: Array
    """Random integers, with shape (columns, 1)."""

    @classmethod
    def fit(cls, X: Array) -> EntityHash:
        """X has shape (columns, rows)."""
        columns = [np.unique(column) for column in _replace_nonfinite(np, X)]
        length = max(map(len, columns))
        values = np.array([np.pad(column, (0, length - len(column)), "edge") for column in columns])
        multiplier_limit = _KEY_LIMIT // (len(values) * values.size)
        return cls(values, np.random.default_rng(0).integers(1, multiplier_limit, (len(X), 1)))

    @cached_property
    def _bounds(self) -> tuple[Array, Array]:
        tolerances = np.minimum(_RELATIVE_TOLERANCE * np.abs(self.values), _MAX_TOLERANCE)
        return self.values - tolerances, self.values + tolerances

    def compute_keys(self, xp: Namespace, X: Array) -> Array:
        """Return shape (rows,). This can be traced."""
        X, (lows, highs) = _replace_nonfinite(xp, X), self._bounds
        indices = search_sorted_rows(xp, lows, X)
        low, high = xp.take(lows.reshape(-1), indices), xp.take(highs.reshape(-1), indices)
        digits = (indices + 1) * ((low <= X) & (high >= X))  # 0 for a new value.
        return xp.sum(self.multipliers * digits, axis=0)


def _replace_nonfinite(xp: Namespace, X: Array) -> Array:
    clipped = xp.minimum(xp.maximum(X, -_MAX_VALUE), _MAX_VALUE)
    return xp.where(xp.isnan(X), _MISSING_VALUE, clipped)


@dataclass(frozen=True)
class EntityEncoder:
    """Target encodes the combinations of the values in the columns `names`."""

    names: tuple[ColumnName, ...]
    hash: EntityHash
    keys: Array
    """The key of each entity in training, in increasing order, and then `_KEY_LIMIT`."""
    target_encodings: Array
    """For each key, its mean targets and its log row count. The last is for new entities."""
    numerical_encoders: list[NumericalEncoder]

    @classmethod
    def fit(
        cls, columns: list[ParsedColumn], data: TargetEncodingData
    ) -> tuple[EntityEncoder, list[Array]]:
        """Also return the training rows' out-of-fold target encodings."""
        X = np.array([column.values for column in columns], float)
        entity_hash = EntityHash.fit(X)
        keys, codes = np.unique(entity_hash.compute_keys(np, X), return_inverse=True)
        table, out_of_fold, _ = fit_target_encodings(len(keys), codes, data, has_identifier=True)
        names = tuple(column.name for column in columns)
        encoders = list(map(NumericalEncoder.fit, out_of_fold))
        keys, table = np.append(keys, _KEY_LIMIT), np.ascontiguousarray(table)
        return cls(names, entity_hash, keys, table, encoders), list(out_of_fold)

    @property
    def is_used(self) -> bool:
        return bool(self.target_encodings[:, :-1].any())

    def encode(self, xp: Namespace, X: Array) -> Array:
        """From the key columns X, (columns, rows), return the series. This can be traced."""
        keys = self.hash.compute_keys(xp, X)
        indices = xp.searchsorted(self.keys, keys)
        codes = xp.where(xp.take(self.keys, indices) == keys, indices, len(self.keys) - 1)
        series_count = self.target_encodings.shape[1]
        flat_indices = series_count * codes + np.arange(series_count)[:, None]
        return xp.take(self.target_encodings.reshape(-1), flat_indices)
