"""The NumPy backend: the reference for all the others."""

from typing import Any

import numpy as np

from polymlp.backend import Backend
from polymlp.types import Array


class NumpyNamespace:
    """NumPy, with a `take` that reads only the selected rows of an array with any strides."""

    @staticmethod
    def astype(x: Array, dtype: Any, copy: bool = True) -> Array:
        return x.astype(dtype, copy=copy)  # `np.astype` rejects `SparseRows`.

    @staticmethod
    def take(x: Array, indices: Array, axis: int = 0) -> Array:
        if type(x) is np.ndarray and x.flags.c_contiguous and x.flags.aligned:
            return x.take(indices, axis)
        return x[(slice(None),) * (axis % x.ndim) + (indices,)]  # take would copy all of x first

    @staticmethod
    def scatter_rows(rows: Array, indices: Array, row_count: int) -> Array:
        """See `polymlp.scatter`. `np.add.at` is several times faster on flat arrays."""
        row_length = rows.shape[1]
        totals = np.zeros(row_count * row_length, rows.dtype)
        flat_indices = indices[:, None] * np.intp(row_length) + np.arange(row_length)
        np.add.at(totals, flat_indices.ravel(), rows.ravel())
        return totals.reshape(row_count, row_length)

    def __getattr__(self, name: str) -> Any:
        setattr(self, name, getattr(np, name))
        return getattr(self, name)


class NumpyBackend(Backend):
    name = "numpy"
    arrays = "numpy"
    xp = NumpyNamespace()

    def __init__(self, device: str = "cpu", precision: str = "float32") -> None:
        self.set_precision(precision)
        if device != "cpu":
            raise ValueError(f"the {self.name} backend runs only on 'cpu', not on {device!r}")
        self.device = device

    def to_numpy(self, array: Array) -> Array:
        return np.asarray(array)
