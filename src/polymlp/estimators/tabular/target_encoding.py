"""The mean targets of each level, of one categorical column or of a pair of them."""

from typing import NamedTuple

import numpy as np

from polymlp.types import Array

_PRIOR_ROWS = 10  # The weight of the overall mean in a level's mean target.
_ENCODING_FOLDS = 8


class TargetEncodingData(NamedTuple):
    """What the training rows contribute to the encoding of a category."""

    targets: Array
    """Shape (rows, at most 4), centered."""
    weights: Array
    folds: Array
    """Shape (rows,). Related rows have the same fold."""
    row_folds: Array
    """Shape (rows,). The rows of one entity have different folds."""
    is_anonymous: Array
    """The rows whose identifiers are masked, so that the model also learns new entities."""
    is_observed: Array | None = None
    """With the shape of `targets`: False for a gap, where `targets` is 0. None means no gaps."""


class TargetEncodings(NamedTuple):
    """An encoding is the smoothed mean of each target, then the log of the number of rows."""

    table: Array
    """From all rows, with shape (levels + 1, targets + 1). The last level stands for new ones."""
    out_of_fold: Array
    """For each training row, from the other folds, with shape (targets + 1, rows)."""
    is_masked: Array
    """The training rows that are encoded as new entities."""


def fit_target_encodings(
    level_count: int, codes: Array, data: TargetEncodingData, has_identifier: bool
) -> TargetEncodings:
    """Encode the training rows' `codes`, which range from 0 to `level_count` inclusive.

    With `has_identifier`, each level lies in one fold, so the other folds have no data on it. Its
    own rows then encode it, except in the anonymous rows, which simulate new entities.
    """
    folds = (data.row_folds if has_identifier else data.folds) % _ENCODING_FOLDS
    bins = codes.astype(np.intp) * _ENCODING_FOLDS + folds

    def sum_by_level(terms: Array) -> Array:
        """Return each level's sum, followed by each row's sum over its level's other folds."""
        fold_sums = np.bincount(bins, terms, (level_count + 1) * _ENCODING_FOLDS)
        level_sums = fold_sums.reshape(-1, _ENCODING_FOLDS).sum(axis=1)
        return np.concat([level_sums, level_sums[codes] - fold_sums[bins]])

    weights = sum_by_level(data.weights)
    means = []
    for index, y in enumerate(data.targets.T):
        if data.is_observed is not None:
            weights = sum_by_level(data.weights * data.is_observed[:, index])
        mean = sum_by_level(data.weights * y) / (weights + _PRIOR_ROWS)
        # In matched pairs, a level's other rows predict the opposite target. That holds only out
        # of fold, so a model that learned it would be wrong on the table of all rows.
        has_signal = mean[level_count + 1 :] @ (data.weights * y) > 0
        means.append(mean * has_signal)
    row_counts = sum_by_level(np.ones(len(codes)))
    encodings = np.array([*means, np.log1p(row_counts)], np.float32)
    table, out_of_fold = encodings[:, : level_count + 1].copy(), encodings[:, level_count + 1 :]
    is_masked = has_identifier & (data.is_anonymous | (out_of_fold[-1] == 0))
    out_of_fold[:, is_masked] = table[:, -1:]
    return TargetEncodings(table.T, out_of_fold, is_masked)
