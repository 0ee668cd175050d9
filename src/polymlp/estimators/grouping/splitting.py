"""Stratified folds and validation splits that keep each group of related rows whole."""

import numpy as np

from polymlp.types import Array

type RandomGenerator = np.random.Generator | np.random.RandomState

_MIN_VALIDATED_STRATUM_SIZE = 5  # A stratum with this many items is always on both sides.
_MIN_VALIDATION_ROWS = 2


def shuffle_within_strata(strata: Array, rng: RandomGenerator) -> Array:
    """Return indices that sort `strata`, in random order within each stratum."""
    order = rng.permutation(len(strata))
    return order[np.argsort(strata[order], kind="stable")]


def assign_stratified_folds(
    strata: Array, groups: Array | None, fold_count: int, rng: RandomGenerator
) -> Array:
    """Return a fold for each row, with whole `groups` spread evenly through the `strata`.

    A group that has a row in stratum −1 is in no fold, which is written as −1.
    """
    groups = np.arange(len(strata)) if groups is None else groups
    group_strata = np.bincount(groups, strata) / np.bincount(groups)
    order = shuffle_within_strata(group_strata, rng)
    group_folds = np.empty(len(order), np.int32)
    # In bit-reversed order, the first few folds are spread evenly too. Only those may be held out.
    fold_cycle = sorted(range(fold_count), key=lambda fold: f"{fold:032b}"[::-1])
    group_folds[order] = np.resize(fold_cycle, len(order))
    group_folds[groups[strata < 0]] = -1
    return group_folds[groups]


def select_validation_rows(
    row_count: int,
    classes: Array | None,
    groups: Array | None,
    fraction: float,
    rng: RandomGenerator,
) -> Array:
    """Return a mask of about `fraction` of the rows, stratified by the class codes `classes`.

    `groups` stay whole, unless that leaves too few validation rows, as when each class is a group.
    """
    if groups is not None:
        group_classes = None if classes is None else _find_rarest_classes(classes, groups)
        is_validation = _sample_mask(groups.max() + 1, group_classes, fraction, rng)[groups]
        if is_validation.sum() >= _MIN_VALIDATION_ROWS:
            return is_validation
    is_validation = _sample_mask(row_count, classes, fraction, rng)
    if is_validation.sum() < _MIN_VALIDATION_ROWS:
        raise ValueError(
            f"The validation set is too small: validation_fraction={fraction} selects "
            f"{is_validation.sum()} of {row_count} rows. Increase it, or add rows"
        )
    return is_validation


def _find_rarest_classes(classes: Array, groups: Array) -> Array:
    """Return the rarity rank of each group's rarest class, which most needs to be on both sides."""
    rarity_ranks = np.argsort(np.argsort(np.bincount(classes), kind="stable"))
    rarest = np.full(groups.max() + 1, len(rarity_ranks))
    np.minimum.at(rarest, groups, rarity_ranks[classes])
    return rarest


def _sample_mask(count: int, strata: Array | None, fraction: float, rng: RandomGenerator) -> Array:
    """Return a mask of about `fraction` of `count` items that leaves out part of every stratum."""
    if strata is None:
        strata = np.zeros(count, int)
        sizes = np.array([count])
        quotas = np.ceil(fraction * sizes)
    else:
        sizes = np.bincount(strata)
        quotas = np.maximum(np.round(fraction * sizes), sizes >= _MIN_VALIDATED_STRATUM_SIZE)
    quotas = np.minimum(quotas, sizes - 1)
    stratum_starts = np.cumsum(sizes) - sizes
    index_in_stratum = np.arange(count) - np.repeat(stratum_starts, sizes)
    mask = np.empty(count, bool)
    mask[shuffle_within_strata(strata, rng)] = index_in_stratum < np.repeat(quotas, sizes)
    return mask
