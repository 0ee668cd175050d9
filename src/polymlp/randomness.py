"""Counter-based shuffling and dropout masks, which are identical on every backend.

All arithmetic is wrapping int32, because PyTorch lacks uint32, and JAX lacks int64 by default.
"""

import struct
from collections.abc import Callable
from dataclasses import dataclass
from hashlib import shake_128
from typing import Any

import numpy as np

from polymlp.types import Array, Namespace

_MULTIPLIERS = (0x85EBCA6B, 0xC2B2AE35)  # From the finalizer of MurmurHash3.
_GOLDEN_RATIO = 0x9E3779B9  # 2³² / φ
MAX_SORTED_ROWS = 2048
"""The maximum row count for shuffling by sorting. More rows use `compute_shuffled_indices`."""
_INDICES_PER_BLOCK = 2**14  # Small enough that NumPy's temporary arrays stay in cache.
_SORTED_INDICES_PER_BLOCK = 2**16  # Likewise. Sorting needs fewer of them.


def wrap_int32(value: int) -> int:
    """Return the low 32 bits of `value` as a signed integer."""
    return (value + 2**31) % 2**32 - 2**31


def _compute_modular_inverse(odd_value: Any) -> Any:
    """Return the multiplicative inverse of `odd_value` modulo 2³²."""
    inverse = odd_value  # Correct in the low 3 bits. Each Newton step doubles that count.
    for _ in range(4):
        inverse = inverse * (2 - odd_value * inverse) % 2**32
    return inverse


def _xorshift16(x: Array) -> Array:
    """XOR the high half of `x` into its low half, overwriting `x`. This is its own inverse."""
    high = x >> 16
    high &= 0xFFFF
    x ^= high
    return x


def _hash_int32(x: Array, multipliers: tuple[int, int] = _MULTIPLIERS) -> Array:
    """Return a bijective hash of `x`, which may be overwritten. `_INVERSE_MULTIPLIERS` undo it."""
    for multiplier in multipliers:
        x = _xorshift16(x)
        x *= wrap_int32(multiplier)
    return _xorshift16(x)


_INVERSE_MULTIPLIERS = (
    _compute_modular_inverse(_MULTIPLIERS[1]),
    _compute_modular_inverse(_MULTIPLIERS[0]),
)


def permutation(xp: Namespace, device: Any, n: int, key: int) -> Array:
    """Return the permutation of 0..n-1 for the 64-bit `key`, as an int32 array on `device`."""
    indices = xp.arange(n, dtype=xp.int32, device=device)
    if n > MAX_SORTED_ROWS:
        return compute_shuffled_indices(indices, *get_grid_arguments(n, key))
    return _shuffle_by_sorting(xp, indices, *_split_key(key))


def compute_permutations(n: int, keys: Array) -> Array:
    """Return the `permutation` for each of the uint64 `keys`, with shape (len(keys), n).

    The arrays are NumPy arrays, and `n` is at most `MAX_SORTED_ROWS`.
    """
    key_parts = split_keys(keys)[..., None]
    indices = np.arange(n, dtype=np.int32)
    orders = np.empty((len(keys), n), np.int32)
    keys_per_block = _SORTED_INDICES_PER_BLOCK // n
    for start in range(0, len(keys), keys_per_block):
        block = slice(start, start + keys_per_block)
        orders[block] = _shuffle_by_sorting(np, indices, *key_parts[:, block])
    return orders


def compute_device_permutations(xp: Namespace, device: Any, n: int, keys: Array) -> Array:
    """As `compute_permutations`, for any `n`, with all the NumPy `keys` at once on `device`."""
    indices = xp.arange(n, dtype=xp.int32, device=device)
    if n <= MAX_SORTED_ROWS:
        key_parts = xp.asarray(split_keys(keys)[..., None], device=device)
        return _shuffle_by_sorting(xp, indices, *key_parts)
    _, bits, *halves = get_grid_arguments(n, keys)
    key_parts = xp.asarray(np.array(halves).astype(np.int32)[..., None], device=device)
    return compute_shuffled_indices(xp.tile(indices, (len(keys), 1)), n, bits, *key_parts)


def split_keys(keys: Array) -> Array:
    """Return the strides, inverse strides and offsets of the uint64 `keys`, as 3 int32 rows."""
    return np.array(_split_key(keys)).astype(np.int32)


def _split_key(key: Any) -> tuple[int, int, int]:
    """Return an odd stride, its modular inverse and an offset, from the 64-bit `key`."""
    stride = (key >> 32) | 1
    inverse_stride = _compute_modular_inverse(stride)
    return wrap_int32(stride), wrap_int32(inverse_stride), wrap_int32(key)


def _shuffle_by_sorting(
    xp: Namespace, indices: Array, stride: Any, inverse_stride: Any, offset: Any
) -> Array:
    """Return `indices` ordered by their hashes, by sorting the hashes and inverting them.

    For a small n, `compute_shuffled_indices` can produce too few distinct permutations.
    """
    hashes = xp.sort(hash_indices(indices, stride, offset))
    return unhash_indices(hashes, inverse_stride, offset)


def hash_indices(indices: Array, stride: Any, offset: Any) -> Array:
    return _hash_int32(indices * stride + offset)


def unhash_indices(hashes: Array, inverse_stride: Any, offset: Any) -> Array:
    return (_hash_int32(hashes, _INVERSE_MULTIPLIERS) - offset) * inverse_stride


def get_grid_arguments(n: int, key: Any) -> tuple[int, ...]:
    """Return the arguments of `compute_shuffled_indices` after `indices`, for the 64-bit `key`."""
    bits = (n.bit_length() + 1) // 2  # For an approximately square grid.
    return n, bits, wrap_int32(key), wrap_int32(key >> 32)


def compute_shuffled_indices(indices: Array, n: Any, bits: Any, *keys: Any) -> Array:
    """Return the entries at `indices` of a permutation of 0..n-1, without computing the others.

    The integers form a grid with rows of length 2^`bits`, of which the last may be shorter. For
    each of the int32 `keys`, every column is rotated by a hashed amount, and then every row. Only
    operators are used, so that a backend can run this on its code generator's integer values.
    """
    grid_row = indices >> bits
    column = indices - (grid_row << bits)
    for key in keys:
        height = ((n - 1 - column) >> bits) + 1
        grid_row = _rotate(grid_row, height, column + key)
        remaining_count = n - (grid_row << bits)
        # This is min(remaining_count, 2^bits).
        width = remaining_count - _clip_negative(remaining_count - (1 << bits))
        column = _rotate(column, width, key - (grid_row + 1))
    return (grid_row << bits) + column


def _rotate(x: Array, length: Array, seed: Array) -> Array:
    """Return (x − shift) mod `length`, for a pseudorandom shift that `seed` determines."""
    shift = _hash_int32(seed)
    shift &= 0x7FFF  # A fixed-point fraction with 15 bits.
    shift *= length
    shift >>= 15
    x -= shift
    x += length & (x >> 31)  # Adds `length` where x is negative.
    return x


def _clip_negative(x: Array) -> Array:
    """Return max(x, 0) for int32 `x`."""
    return x - (x & (x >> 31))


@dataclass(frozen=True)
class LazyPermutation:
    """A `permutation` of over `MAX_SORTED_ROWS` rows, computed on the host one slice at a time."""

    n: int
    key: int
    to_device: Callable[[Array], Array]

    @property
    def shape(self) -> tuple[int]:
        return (self.n,)

    def __getitem__(self, index_range: slice) -> Array:
        indices = np.arange(*index_range.indices(self.n), dtype=np.int32)
        grid_arguments = get_grid_arguments(self.n, self.key)
        for start in range(0, len(indices), _INDICES_PER_BLOCK):
            block = indices[start : start + _INDICES_PER_BLOCK]
            block[...] = compute_shuffled_indices(block, *grid_arguments)
        return self.to_device(indices)


def derive_epoch_keys(seed: int, epoch: int, count: int) -> tuple[int, ...]:
    """Return `count` uint64 keys for one epoch: the row order's, then each layer's for dropout."""
    digest = shake_128(f"{seed} {epoch}".encode()).digest(8 * count)
    return struct.unpack(f"<{count}Q", digest)


def derive_dropout_keys(epoch_key: Array, step_indices: Array) -> Array:
    """Return an int32 key for each step, from a layer's uint64 key for the epoch."""
    stride = (epoch_key >> 33) | 1
    keys = step_indices.astype(np.uint64) * stride + epoch_key % 2**32
    return keys.astype(np.int32)


def offset_dropout_key(key: Array, first_sample: Array) -> Array:
    """Return the key for which sample 0 has the dropout mask that `first_sample` has for `key`."""
    return (key + first_sample * _GOLDEN_RATIO).astype(np.int32)


def compute_dropout_threshold(rate: Array) -> Array:
    """Return the int32 hash below which a unit is dropped. `rate` is a float or a NumPy array."""
    threshold = (np.floor(rate * 2**32) - 2**31).astype(np.int32)
    return threshold if threshold.ndim else int(threshold)


def compute_keep_mask(
    xp: Namespace, device: Any, shape: Any, key: Array, threshold: Array
) -> Array:
    """Return a boolean array on `device` that is True where dropout keeps a unit.

    Args:
        xp: the array API namespace.
        device: the device of the result.
        shape: (units, samples), the shape of the activations and of the result.
        key: an int32 scalar that selects the mask.
        threshold: the result of `compute_dropout_threshold`.
    """
    unit_count, sample_count = shape
    unit_indices = xp.arange(unit_count, dtype=xp.int32, device=device)
    sample_indices = xp.arange(sample_count, dtype=xp.int32, device=device)
    sample_seeds = _hash_int32(sample_indices * wrap_int32(_GOLDEN_RATIO) + key)
    return _hash_int32(unit_indices[:, None] + sample_seeds) >= threshold
