import numpy as np
import pytest

from polymlp import SGD, Layer, Network
from polymlp.schedules import Cosine, Exponential, Staircase


@pytest.mark.parametrize(
    ("schedule", "factors"),
    [
        (Cosine(2, warmup=1), [0, 0.5, 1, 0.5]),
        (Exponential(0.25), [1, 0.5, 0.25, 0.125]),
        (Staircase(1, 0.5), [1, 1, 0.5, 0.5]),
        (lambda epoch: 1 if epoch < 0.3 else 0.25, [1, 0.25, 0.25, 0.25]),
    ],
)
def test_schedule_scales_learning_rate_of_each_step(schedule, factors):
    network = Network([Layer(1, 1)], dtype="float64")
    network.fit([0], [0], optimizer=SGD(0))  # Earlier epochs must not advance the schedule.
    network.fit([0, 0], [1, 1], optimizer=SGD(0.1), epochs=2, batch_size=1, schedule=schedule)
    # Each step multiplies the error 1 − b by 1 − 2 · learning rate · factor.
    expected_error = np.prod(1 - 0.2 * np.array(factors))
    assert 1 - network.layers[0].b.item() == pytest.approx(expected_error)
