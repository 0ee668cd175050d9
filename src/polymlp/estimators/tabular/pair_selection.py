"""Choosing the pairs of categorical columns that are target encoded."""

from itertools import combinations

import numpy as np

from polymlp.estimators.tabular.encoding import ParsedColumn
from polymlp.estimators.tabular.target_encoding import TargetEncodingData, fit_target_encodings
from polymlp.types import Array

_SAMPLE_ROWS = 30_000
_MAX_CANDIDATE_COLUMNS = 12  # Those with the most levels.
_MIN_COMBINED_LEVELS = 100  # The networks learn smaller interactions from the one-hot features.
_MIN_Z_SCORE = 3
_MAX_PAIRS, _MIN_ROWS_PER_PAIR = 16, 1000
_MAX_PAIR_ROWS = 4_000_000  # Pairs times rows, which bounds the memory and the file size.


def select_pairs(
    columns: list[ParsedColumn], is_identifier: list[bool], data: TargetEncodingData
) -> list[tuple[int, int]]:
    """Return pairs of indices into `columns`, the categorical columns that the model uses.

    A pair is chosen if its encoding predicts what those of the single columns leave unexplained.
    """
    row_count = len(data.weights)
    max_pair_count = min(_MAX_PAIRS, row_count // _MIN_ROWS_PER_PAIR, _MAX_PAIR_ROWS // row_count)
    if len(columns) < 2 or not max_pair_count:
        return []
    rows = np.random.default_rng(0).permutation(row_count)[:_SAMPLE_ROWS]
    data = TargetEncodingData._make(None if array is None else array[rows] for array in data)
    level_counts = np.array([column.values.max() + 1 for column in columns], np.int64)
    candidates = sorted(np.argsort(-level_counts, kind="stable")[:_MAX_CANDIDATE_COLUMNS].tolist())
    codes = {index: columns[index].values[rows] for index in candidates}

    def compute_means(codes: Array, *indices: int) -> Array:
        """Return the out-of-fold mean targets, (rows, targets), for the `codes` of some columns."""
        has_identifier = any(is_identifier[index] for index in indices)
        encodings = fit_target_encodings(codes.max() + 1, codes, data, has_identifier)
        return encodings.out_of_fold[:-1].T

    single_means = [compute_means(codes[index], index) for index in candidates]
    basis, _ = np.linalg.qr(np.hstack([np.ones((len(rows), 1)), *single_means]))

    def compute_residuals(values: Array) -> Array:
        return values - basis @ (basis.T @ values)

    target_residuals, z_scores = compute_residuals(data.targets), {}
    for first, second in combinations(candidates, 2):
        keys = codes[first] * level_counts[second] + codes[second]
        levels, pair_codes = np.unique(keys, return_inverse=True)
        if len(levels) >= _MIN_COMBINED_LEVELS:
            products = compute_residuals(compute_means(pair_codes, first, second))
            products *= target_residuals
            z_scores[first, second] = products.sum() / (np.linalg.norm(products) + 1e-6)
    ranking = sorted(z_scores, key=lambda pair: -z_scores[pair])[:max_pair_count]
    return [pair for pair in ranking if z_scores[pair] >= _MIN_Z_SCORE]
