"""Permutation importance: how much the held-out error rises if some features are shuffled."""

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np

from polymlp.data.lazy import GeneratedRows
from polymlp.ensemble.model import Ensemble, make_dataset
from polymlp.ensemble.validation import HeldOutRows, Validator
from polymlp.types import Array

type OutputShuffle = Callable[[Array, Array, Array], Array]
"""`shuffle(outputs, rows, source_rows)` adds the effect that a shuffle has outside the networks."""

_MIN_ROWS, _MAX_ROWS = 64, 2048  # Of the held-out rows, over all folds.
_MAX_OUTPUT_ELEMENTS = 2**20  # Of one member, for the shuffles that are evaluated together.


def compute_importances(
    validator: Validator,
    ensemble: Ensemble,
    masks: list[Array],
    output_shuffles: Mapping[int, OutputShuffle],
    row_budget: float,
    rng: np.random.Generator,
) -> Array:
    """Return the rise in error for each set of features, scaled to sum to 1 unless all are 0.

    Args:
        masks: for each input block, booleans with shape (sets, features).
        output_shuffles: by the index of a set, for those that need one.
        row_budget: about how many rows the members may evaluate, all together.
    """
    # A first set without features gives the error that the others are compared with.
    masks = [np.pad(mask, ((1, 0), (0, 0))) for mask in masks]
    errors = np.zeros(len(masks[0]))
    for rows, members in validator.held_out:
        row_count = np.clip(row_budget / (len(errors) * len(members)), _MIN_ROWS, _MAX_ROWS)
        sample = rng.permutation(rows)[: int(row_count / len(validator.held_out)) + 1]
        held_out = HeldOutRows(sample, members)
        errors += _sum_shuffled_errors(validator, ensemble, masks, output_shuffles, held_out)
    rises = np.maximum(errors[1:] - errors[0], 0)
    return rises / (rises.sum() or 1)


def _sum_shuffled_errors(
    validator: Validator,
    ensemble: Ensemble,
    masks: list[Array],
    output_shuffles: Mapping[int, OutputShuffle],
    sample: HeldOutRows,
) -> Array:
    """Return the weighted sum of the errors for each set. `sample.rows` is in random order."""
    data, (rows, members) = validator.data, sample
    blocks = [block[:, ...] for block in data.features.select_blocks(rows)]
    numbers = [member.number for member in members]
    weights = ensemble.member_weights[0, numbers] / ensemble.member_weights[0, numbers].sum()

    def generate_rows(block: Array, mask: Array, indices: Array) -> Array:
        sets, row_indices = np.divmod(indices, len(rows))
        return np.where(mask[sets], block[row_indices - 1], block[row_indices])

    set_count, sums = len(masks[0]), []
    sets_per_call = 1 + _MAX_OUTPUT_ELEMENTS // (len(rows) * len(validator.task.output_bias))
    for start in range(0, set_count, sets_per_call):
        indices = np.arange(start * len(rows), min(start + sets_per_call, set_count) * len(rows))
        shuffled_blocks = [
            GeneratedRows(partial(generate_rows, block, mask), indices, block.shape[1])
            for block, mask in zip(blocks, masks)
        ]
        with validator.backend.current():
            dataset = make_dataset(validator.backend, shuffled_blocks)
        member_outputs = validator.compute_outputs(ensemble.parameters, numbers, dataset)
        outputs = np.tensordot(weights.astype(np.float32), member_outputs, 1)
        for index, set_outputs in enumerate(np.split(outputs, len(outputs) // len(rows)), start):
            if shuffle := output_shuffles.get(index - 1):
                set_outputs[:] = shuffle(set_outputs, rows, np.roll(rows, 1))
        errors = validator.task.compute_errors(outputs, data.y[rows[indices % len(rows)]])
        sums.append(errors.reshape(-1, len(rows)) @ data.weights[rows])
    return np.concat(sums)
