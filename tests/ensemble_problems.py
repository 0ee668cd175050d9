"""Small ensembles on random features, for tests of every backend."""

import numpy as np
from backend_fixtures import BACKENDS

from polymlp.activations import Mish
from polymlp.ensemble import ClassificationTask, EnsembleConfig, EnsembleTrainer, RegressionTask
from polymlp.ensemble.tasks import MeanAndQuantiles, SinhDeviance
from polymlp.losses import HalfSquaredError

ROW_COUNT = 21
CONFIG = EnsembleConfig(
    kind_count=2,
    members_per_kind=2,
    fold_count=3,
    hidden_sizes=(7, 5),
    activation=Mish(),
    batch_size=8,
    basis_count=3,
    epochs=6,
    min_step_count=0,
)
FOLDS = np.arange(ROW_COUNT, dtype=np.int32) % 3


class RandomFeatures:
    n_rows = ROW_COUNT
    has_known_entity = np.zeros(ROW_COUNT, bool)

    def __init__(self, numerical_count, indicator_count):
        self.widths = numerical_count, indicator_count
        rng = np.random.default_rng(0)
        block_widths = numerical_count, numerical_count, indicator_count
        self.blocks = [rng.standard_normal((ROW_COUNT, w), "f") for w in block_widths if w]

    def select_blocks(self, rows):
        return [block[rows] for block in self.blocks]


def make_trainer(backend, widths, task_name, fold_0_offset=0):
    rng = np.random.default_rng(1)
    weights = rng.uniform(0.5, 2, ROW_COUNT)
    indices = np.arange(ROW_COUNT)[:, None]
    y = rng.standard_normal((ROW_COUNT, 2)) + fold_0_offset * (FOLDS[:, None] == 0)
    task = {
        "classification": ClassificationTask(indices % 4, [4], weights),
        "multi-output classification": ClassificationTask(indices % [2, 4], [2, 4], weights),
        "regression": RegressionTask(y, weights, MeanAndQuantiles(HalfSquaredError())),
        "skewed regression": RegressionTask(y, weights, MeanAndQuantiles(SinhDeviance())),
    }[task_name]
    return EnsembleTrainer(backend, CONFIG, RandomFeatures(*widths), task, FOLDS[None], rng)


def train_members(trainer):
    """Return the parameters and their moments after a few steps, as NumPy arrays."""
    trainer.run_loop(2, [])
    arrays = *trainer.get_parameters(), *trainer.training_state.moments
    return [trainer.backend.to_numpy(array) for array in arrays]


def assert_members_train_like_numpy(backend, widths, task_name):
    actual = train_members(make_trainer(backend, widths, task_name))
    reference = make_trainer(BACKENDS["numpy"], widths, task_name)
    initial, expected = reference.get_parameters(), train_members(reference)
    assert not np.allclose(initial[0], expected[0], atol=1e-3)
    for actual_parameter, expected_parameter in zip(actual, expected, strict=True):
        np.testing.assert_allclose(actual_parameter, expected_parameter, atol=1e-4)
