"""Modules against finite differences, and the training step against a calculation by hand."""

from dataclasses import replace

import numpy as np

from polymlp import SGD
from polymlp.activations import Identity, Tanh
from polymlp.gradient_check import compute_max_relative_error
from polymlp.gradient_transforms import L2Penalty, WeightDecay
from polymlp.losses import HalfSquaredError
from polymlp.nn.containers import Sequential
from polymlp.nn.dense import Dense
from polymlp.nn.dropout import Dropout
from polymlp.nn.module import Context
from polymlp.programs import Batches
from polymlp.training.objective import SupervisedObjective
from polymlp.training.steps import TrainStep


def test_nested_modules_match_finite_differences():
    dropout = Dropout("dropout")
    block = Sequential((("dense", Dense(6, 4, Tanh())), ("dropout", dropout)))
    module = Sequential((("block", block), ("head", Dense(2, 6, Tanh()))))
    assert [*module.parameter_specs] == ["block.dense.W", "block.dense.b", "head.W", "head.b"]
    rng = np.random.default_rng(0)
    parameters = {name: rng.normal(size=s.shape) for name, s in module.parameter_specs.items()}
    x, g = rng.normal(size=(4, 5)), rng.normal(size=(2, 5))
    context = Context("cpu", dropout.make_scalars(0.4, 7), is_training=True)

    output, saved = module.forward(np, parameters, x, context)
    dx, gradients = module.backward(np, parameters, saved, g, needs_input_gradient=True)

    def compute_losses():
        return np.array([np.sum(g * module.forward(np, parameters, x, context)[0])])

    groups = [[(x, dx)], *([(parameters[name], gradients[name])] for name in parameters)]
    assert compute_max_relative_error(compute_losses, groups) < 1e-6
    inference_output, _ = module.forward(np, parameters, x, Context("cpu", {}))
    assert not np.allclose(output, inference_output)


class DenseWithFrozenBias(Dense):
    @property
    def parameter_specs(self):
        specs = super().parameter_specs
        return {
            "W": replace(specs["W"], learning_rate_scale=3.0, weight_decay_scale=0.5),
            "b": replace(specs["b"], trainable=False),
        }


def test_train_step_follows_parameter_specs(backend):
    rng = np.random.default_rng(0)
    W, b, velocity, X, y = (rng.normal(size=s) for s in ((2, 3), (2, 1), (2, 3), (5, 3), (5, 2)))
    module = DenseWithFrozenBias(2, 3, Identity())
    objective = SupervisedObjective(Identity(), HalfSquaredError())
    step = TrainStep(module, objective, (L2Penalty(), WeightDecay()), SGD, device=backend.device)
    scalars = {"rate": 0.1, "momentum": 0.9, "1/n": 1 / 5, "l2": 0.2, "weight_decay": 0.04}
    with backend.current():
        state = [backend.asarray(array) for array in (W, b, velocity)]
        batches = Batches([backend.asarray(X), backend.asarray(y)], 5, scalars=scalars)
        new_state, _ = backend.compile(step)(state, batches)

    gradient = (W @ X.T + b - y.T) @ X / 5 + 0.5 * 0.2 * W
    new_velocity = 0.9 * velocity + gradient
    new_W = (1 - 0.5 * 0.04) * W - 3.0 * 0.1 * new_velocity
    for actual, expected in zip(new_state, (new_W, b, new_velocity), strict=True):
        np.testing.assert_allclose(backend.to_numpy(actual), expected, rtol=1e-10)
    np.testing.assert_array_equal(backend.to_numpy(state[0]), W)
