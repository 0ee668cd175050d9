"""Validated arrays of samples, and their division into the inputs of program calls."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from polymlp.backend import Backend
from polymlp.data.lazy import GeneratedRows, LazyRows, is_large, is_mapped
from polymlp.data.validation import check_finite, is_supported_dtype, to_supported_dtype
from polymlp.programs import Batches
from polymlp.randomness import LazyPermutation
from polymlp.sparse import SparseRows, densify, exceeds_density_threshold
from polymlp.types import Array

_MAX_STEPS_PER_CALL = 2**14  # Bounds the tables of per-step scalars.
_MAX_ROWS_PER_CALL = 2**20  # Bounds the row order and the per-row losses.
_MAX_MATERIALIZED_ORDER_ROWS = 2**22
_MAX_STREAMED_BYTES = 2**24  # Copied per call, when a step cannot read the data in place.
_MAX_RESIDENT_GENERATED_BYTES = 2**24


class Dataset:
    """Named arrays with one row per sample. They are streamed to the device if they do not fit.

    Args:
        dtype: the precision of the model that reads the data.
        arrays: X first. The names appear in error messages.
        allows_sparse: whether the model's first layer can multiply sparse rows.
    """

    def __init__(
        self, backend: Backend, dtype: str, arrays: dict[str, Array], allows_sparse: bool = True
    ) -> None:
        self.backend, self.dtype, self.arrays = backend, dtype, arrays
        X, *other_arrays = arrays.values()
        self.row_count: int = X.shape[0]
        is_on_host = backend.arrays == "numpy"
        can_be_sparse = isinstance(X, SparseRows) and is_on_host and allows_sparse
        self.uses_sparse_products = can_be_sparse and not exceeds_density_threshold(X.matrix)
        """If False, sparse rows are converted to dense ones a chunk at a time."""
        self.needs_scipy = self.uses_sparse_products and not backend.compiles_sparse
        """Whether SciPy computes the sparse products, in a step that is not compiled."""
        input_transform = None
        if isinstance(X, LazyRows) and is_on_host and _can_gather_in_place(X):
            X, input_transform = X.array, X.apply_transform
        self._resident_arrays = self._try_make_resident([X, *other_arrays])
        self.input_transform = input_transform if self._resident_arrays else None
        """The function that a step must apply to its rows of X."""

    def _try_make_resident(self, arrays: list[Array]) -> list[Array] | None:
        if self.uses_sparse_products:
            return arrays
        if not any(map(self._must_stream, arrays)):
            with suppress(MemoryError):
                computed = (
                    a[:, ...] if isinstance(a, LazyRows | GeneratedRows) else a for a in arrays
                )
                return [self.backend.asarray(array) for array in computed]
        return None

    def _must_stream(self, array: Array) -> bool:
        is_on_host = self.backend.arrays == "numpy"
        if isinstance(array, LazyRows):
            return is_on_host or isinstance(array.array, SparseRows) or is_mapped(array.array)
        if isinstance(array, GeneratedRows):
            return array.nbytes > _MAX_RESIDENT_GENERATED_BYTES
        if is_large(array):
            return not is_supported_dtype(array.dtype) or (not is_on_host and is_mapped(array))
        return isinstance(array, SparseRows)

    @property
    def dense_arrays(self) -> list[Array]:
        """The arrays on the device; empty if they are streamed, or if X is multiplied as sparse."""
        return [] if self.uses_sparse_products else self._resident_arrays or []

    @property
    def supports_multi_epoch(self) -> bool:
        return self.backend.supports_multi_epoch and bool(self.dense_arrays)

    def get_inference_batch_size(self, layer_sizes: list[int], replica_count: int = 1) -> int:
        """Return a power of 16, so that few programs serve all row counts.

        `layer_sizes` has the input width, then each layer's output width.
        """
        unit_count = sum(layer_sizes[1:] if self.uses_sparse_products else layer_sizes)
        max_size = min(
            16 * self.row_count - 1,
            self.backend.batch_elements // (unit_count * replica_count),
            self._get_max_rows_per_call(),
        )
        return 16 ** ((max(1, max_size).bit_length() - 1) // 4)

    def _get_max_rows_per_call(self) -> int:
        if self._resident_arrays:
            return _MAX_ROWS_PER_CALL
        total_bytes = sum(array.nbytes for array in self.arrays.values())
        return _MAX_STREAMED_BYTES * self.row_count // total_bytes

    def make_shuffled_order(self, key: int) -> Array:
        """Return a permutation of the rows. Slicing it gives an array on the device."""
        if self.row_count > _MAX_MATERIALIZED_ORDER_ROWS:
            return LazyPermutation(self.row_count, key, self.backend.asarray)
        return self.backend.permutation(self.row_count, key % 2**64)

    def make_multi_epoch_batches(
        self, batch_size: int, epoch_count: int, shuffle_keys: Array | None
    ) -> Batches:
        """Return the batches of `epoch_count` consecutive epochs.

        `shuffle_keys` has one uint64 key per epoch, or is None for sequential order.
        """
        assert self._resident_arrays
        backend, row_count = self.backend, self.row_count
        if shuffle_keys is None:
            order = backend.asarray(np.tile(np.arange(row_count, dtype=np.int32), epoch_count))
        else:
            order = backend.concatenate_permutations(row_count, shuffle_keys)
        return Batches(self._resident_arrays, batch_size, order, epoch_count=epoch_count)

    def iter_batches(
        self, batch_size: int, order: Array | None = None, row_limit: int = _MAX_ROWS_PER_CALL
    ) -> Iterator[Batches]:
        """Yield one pass over the rows in `order`, divided into the inputs of program calls.

        `row_limit` bounds the rows per call, for a step whose outputs are large.
        """
        resident_arrays = self._resident_arrays
        row_count = self.row_count if order is None else order.shape[0]
        row_limit = min(row_limit, self._get_max_rows_per_call())
        steps_per_call = min(_MAX_STEPS_PER_CALL, row_limit // batch_size)
        rows_per_call = batch_size * max(1, steps_per_call)
        if resident_arrays is None and order is not None:
            order = self._download_order(order)
        for start in range(0, row_count, rows_per_call):
            rows = slice(start, min(start + rows_per_call, row_count))
            if resident_arrays is None:
                yield Batches(self._upload(rows, order), batch_size)
            elif order is not None:
                yield Batches(resident_arrays, batch_size, order[rows])
            elif row_count <= rows_per_call:
                yield Batches(resident_arrays, batch_size)
            else:
                yield Batches([array[rows, ...] for array in resident_arrays], batch_size)

    def _download_order(self, order: Array) -> Array:
        """A download per chunk would wait for the device, so no upload would overlap a step."""
        if isinstance(order, LazyPermutation):
            return replace(order, to_device=np.asarray)
        return self.backend.to_numpy(order)

    def _upload(self, rows: slice, order: Array | None) -> list[Array]:
        index = rows if order is None else order[rows]
        chunks = (densify(array[index, ...]) for array in self.arrays.values())
        return [self.backend.asarray(to_supported_dtype(chunk)) for chunk in chunks]

    def check_finite(self) -> None:
        """Raise if the data contains NaN or infinity.

        Reading all the data first would cost up to a fifth of an epoch. Such a value always
        reaches the weights or the outputs, so callers check only after a non-finite result.
        """
        for name, array in self.arrays.items():
            check_finite(name, array, self.dtype)


def _can_gather_in_place(X: LazyRows) -> bool:
    """Whether a step can read these rows directly from `X.array`."""
    is_ndarray = isinstance(X.array, np.ndarray)
    return X.row_indices is None and is_ndarray and is_supported_dtype(X.array.dtype)
