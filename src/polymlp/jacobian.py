"""The derivatives of a network's outputs with respect to its inputs."""

import math
import operator
from dataclasses import dataclass
from functools import reduce
from typing import Any

from polymlp.data.dataset import Dataset
from polymlp.data.validation import get_namespace
from polymlp.inference import run_batches
from polymlp.model import Model
from polymlp.programs import StepResult
from polymlp.sparse import densify
from polymlp.steps import (
    PredictStep,
    compile_for_dataset,
    compute_nan_flags,
)
from polymlp.system import require_memory
from polymlp.types import Array, Namespace, Scalars

# The backward passes of one step share a forward pass, but each adds to the compile time.
_MAX_OUTPUTS_PER_STEP = 4


@dataclass(frozen=True)
class JacobianStep(PredictStep):
    """Outputs ∂a/∂x, (samples, inputs), for `output_count` outputs; then the NaN flags.

    The scalar "first_output" is the index of the first of those outputs.
    """

    output_count: int

    def __call__(
        self, xp: Namespace, state: list[Array], batch: list[Array], scalars: Scalars
    ) -> StepResult:
        (X,) = self.transform_batch(xp, batch)
        (*_, z), saved, input_flags = self.compute_outputs(xp, state, X)
        a = self.output_activation(xp, z)
        parameters = self.name_parameters(state)
        indices = xp.arange(z.shape[0], dtype=xp.int32, device=self.device)[:, None]
        input_gradients: list[Array] = []
        for offset in range(self.output_count):
            g = xp.where(indices == scalars["first_output"] + offset, xp.ones_like(z), 0.0)
            δ = self.output_activation.delta(xp, g, z, a)
            dx, _ = self.module.backward(xp, parameters, saved, δ, needs_input_gradient=True)
            input_gradients.append(dx)
        result_flags = [compute_nan_flags(xp, dx) for dx in input_gradients]
        nan_flags = reduce(operator.add, result_flags, input_flags)
        return state, [*(dx.mT for dx in input_gradients), nan_flags]


def compute_jacobian(model: Model, X: Any) -> Array:
    """Return ∂(output)/∂(input) for each row of X, with shape (samples, outputs, inputs)."""
    backend = model.backend
    input_count, output_count = model.sizes[0], model.sizes[-1]
    outputs_per_step = min(output_count, _MAX_OUTPUTS_PER_STEP)
    step = model.make_step(JacobianStep, model.output_activation, outputs_per_step)
    with backend.current():
        rows = model.check_features("X", X)
        shape = rows.shape[0], output_count, input_count
        # The result is assembled from parts, so it is in memory twice.
        require_memory(model.get_byte_count(2 * math.prod(shape)), f"a Jacobian of shape {shape}")
        data = Dataset(backend, model.dtype, {"X": densify(rows)})  # The result is dense anyway.
        program = compile_for_dataset(step, data)
        gradients = []
        for first_output in range(0, output_count, outputs_per_step):
            gradients += run_batches(model, program, data, X, {"first_output": first_output})
        return get_namespace(gradients[0]).stack(gradients[:output_count], axis=1)
