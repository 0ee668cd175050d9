import numpy as np
import pytest
from scipy.stats import chisquare

from polymlp.randomness import compute_dropout_threshold, compute_keep_mask, permutation
from polymlp_llvm import LlvmBackend


def make_keys(count):
    return np.random.SeedSequence(0).generate_state(count, np.uint64).tolist()


def test_dropout_mask_is_uncorrelated_across_units_and_samples():
    mask = compute_keep_mask(np, "cpu", (300, 300), 7, compute_dropout_threshold(0.5))
    for rows in (mask, mask.T):
        assert np.abs(np.corrcoef(rows) - np.eye(300)).max() < 0.3


def test_short_permutations_are_uniformly_distributed():
    orders = [permutation(np, "cpu", 4, key) for key in make_keys(4800)]
    _, counts = np.unique(orders, axis=0, return_counts=True)
    assert len(counts) == 24
    assert chisquare(counts).statistic < 50  # With 23 degrees of freedom.


def test_long_permutation_is_complete_and_uncorrelated():
    (key,) = make_keys(1)
    order = permutation(np, "cpu", 100_000, key)
    assert np.array_equal(np.sort(order), np.arange(100_000))
    assert abs(np.corrcoef(order[1:], order[:-1])[0, 1]) < 0.02


@pytest.mark.parametrize("row_count", [2049, 3000])
def test_first_and_second_indices_of_long_permutations_are_uniform(row_count):
    backend = LlvmBackend()
    orders = np.array([backend.permutation(row_count, key) for key in make_keys(3000)])
    assert (np.sort(orders) == np.arange(row_count)).all()
    first_indices = orders[:, 0]
    second_index_offsets = (orders[:, 1] - first_indices) % row_count - 1
    for indices in (first_indices, second_index_offsets):
        histogram = np.bincount(indices * 100 // row_count)
        assert chisquare(histogram).pvalue > 1e-4
