"""The ensemble's derivatives against finite differences, and every backend against NumPy."""

from types import SimpleNamespace

import numpy as np
import pytest
from backend_fixtures import BACKENDS
from ensemble_problems import (
    assert_members_train_like_numpy,
    make_trainer,
    train_members,
)

from polymlp.ensemble.intervals import IntervalSchedule
from polymlp.ensemble.optimizer import AveragedAdam
from polymlp.gradient_check import compute_max_relative_error
from polymlp.nn.module import Context
from polymlp.state import TrainingState
from polymlp.training.batch_layout import StepTable

CASES = [
    ((3, 4), "classification"),
    ((1, 0), "regression"),
    ((2, 1), "skewed regression"),
    ((0, 2), "multi-output classification"),
]


@pytest.mark.parametrize("member", [0, 1], ids=["ramps", "periodic"])
@pytest.mark.parametrize(("widths", "task_name"), CASES)
def test_gradients_match_finite_differences(widths, task_name, member):
    trainer = make_trainer(BACKENDS["numpy"], widths, task_name)
    arrays = train_members(trainer)  # Initially, a last layer of zeros hides all other gradients.
    specs = trainer.step.parameter_specs
    parameters = {name: array[member].astype(float) for name, array in zip(specs, arrays)}
    assert all(parameters[name].shape == spec.shape for name, spec in specs.items())
    batch = [array[:, ...] for array in trainer.source.data.arrays.values()]
    scalars = trainer.compute_scalars(TrainingState(0), StepTable(np.arange(1), 3, 8))
    context = Context("cpu", {name: np.ravel(v)[0] for name, v in scalars.items()}, True)

    def evaluate():
        objective = trainer.step.objective
        return objective.compute_losses_and_gradients(
            np, trainer.module, parameters, batch, context
        )

    def compute_losses():
        losses, _ = evaluate()
        return losses * losses.size  # The check differentiates the mean, and the objective the sum.

    _, gradients = evaluate()
    assert gradients.keys() == {name for name, spec in specs.items() if spec.trainable}
    groups = [[(parameters[name], gradient)] for name, gradient in gradients.items()]
    assert compute_max_relative_error(compute_losses, groups) < 1e-5
    wrong_group = [(parameters["1.W"], 1.01 * gradients["1.W"])]
    assert compute_max_relative_error(compute_losses, [wrong_group]) > 1e-3


@pytest.mark.parametrize(("widths", "task_name"), CASES[:3])
def test_every_backend_matches_numpy(backend, widths, task_name):
    assert_members_train_like_numpy(backend, widths, task_name)


def test_members_do_not_learn_from_their_own_fold():
    trainers = [make_trainer(BACKENDS["llvm"], (3, 4), "regression", offset) for offset in (0, 5)]
    # The output bias depends on all rows, so both start from the same parameters.
    trainers[1].set_state(trainers[0].get_parameters(), trainers[0].training_state)
    first, second = (train_members(trainer)[0] for trainer in trainers)
    assert (first == second).all(axis=(1, 2)).tolist() == [True, True, False, False]


def test_averaging_rate_of_2_weights_each_step_by_its_number():
    optimizer, p = AveragedAdam(0.1, averaging_rate=2), np.zeros(1)
    moments, history = [np.zeros(1) for _ in range(3)], []
    for t in 1.0, 2.0, 3.0, 4.0:
        scalars = optimizer.compute_step_scalars(0.1, t)
        p, moments = optimizer.update(np, p, np.array([np.cos(t)]), moments, scalars)
        history.append(p.item())
    assert moments[2].item() == pytest.approx(np.average(history, weights=[1, 2, 3, 4]))


def test_stopping_a_member_leaves_the_others_unchanged():
    trainers = [make_trainer(BACKENDS["numpy"], (3, 4), "regression") for _ in range(2)]
    trainers[0].selectors[0].should_stop = lambda number, *arguments: False
    trainers[1].selectors[0].should_stop = lambda number, *arguments: number in (0, 2)
    for trainer in trainers:
        trainer.train()
    assert [member.number for member in trainers[1].source.members] == [1, 3]
    for all_members, remaining in zip(*(trainer.get_parameters() for trainer in trainers)):
        np.testing.assert_array_equal(all_members[[1, 3]], remaining)


@pytest.mark.parametrize("slowdown", [1, 1.5])
def test_intervals_end_by_the_deadline(slowdown, monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr("polymlp.ensemble.intervals.time", clock)
    schedule, has_interval = IntervalSchedule(100_000, deadline=10), True
    clock.now += 1  # Compilation.
    while has_interval:
        seconds_per_step = 0.001 * (slowdown if clock.now > 6 else 1)
        clock.now += 0.01 + (schedule.stop - schedule.start) * seconds_per_step
        has_interval = schedule.advance()
    assert 9.5 < clock.now <= 10
    assert schedule.start > 0.95 * schedule.step_count  # So regularization has decayed.


def test_a_short_deadline_shortens_the_first_interval(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr("polymlp.ensemble.intervals.time", clock)
    schedule, has_interval = IntervalSchedule(1000, deadline=0.3), True
    while has_interval:
        clock.now += 0.02 * (schedule.stop - schedule.start)
        has_interval = schedule.advance()
    assert 0.2 < clock.now <= 0.3
