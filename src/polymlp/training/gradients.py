"""The mean loss over a whole dataset, and its gradients."""

import math
from functools import lru_cache, partial
from typing import Any

import numpy as np

from polymlp.backend import Backend
from polymlp.data.dataset import Dataset
from polymlp.data.validation import try_as_ndarray
from polymlp.losses import Loss
from polymlp.model import Model
from polymlp.programs import Call
from polymlp.runtime.program_cache import get_compile_threshold
from polymlp.steps import compile_for_dataset
from polymlp.training.history import Scores
from polymlp.training.objective import SupervisedObjective
from polymlp.training.steps import AccumulateStep
from polymlp.types import Array, Namespace

# Above both limits, batches are faster than one compiled call.
_MAX_COMPILED_CALL_ROWS, _MAX_COMPILED_CALL_ACTIVATIONS = 256, 2**17
# Rows are padded to one of few counts, so that a compiled call serves many datasets.
_MIN_PADDING_MULTIPLE, _PADDED_COUNTS_PER_OCTAVE = 32, 4


class FullBatchLoss:
    """The mean loss of `model` on `data`, as a function of the parameters."""

    def __init__(self, model: Model, data: Dataset, objective: SupervisedObjective) -> None:
        self._data, self._objective = data, objective
        self._program = compile_for_dataset(model.make_step(AccumulateStep, objective), data)
        # SciPy allocates a dense dW for each batch, so it gets a single batch.
        self._batch_size = (
            data.row_count if data.needs_scipy else data.get_inference_batch_size(model.sizes)
        )
        pairs = zip(model.get_parameters(), model.module.parameter_specs.values())
        self._zeros = [data.backend.xp.zeros_like(p) for p, spec in pairs if spec.trainable]

    def __call__(self, parameters: list[Array]) -> tuple[Scores, list[Array]]:
        """Return the scores, and the gradient for each trainable one of `parameters`."""
        data, state = self._data, parameters + self._zeros
        totals = [0.0] * (1 + len(self._objective.metrics))
        for batches in data.iter_batches(self._batch_size):
            batches.scalars = {"1/n": 1 / data.row_count}
            state, outputs = self._program(state, batches)
            for index, output in enumerate(outputs):
                totals[index] += float(data.backend.xp.sum(output))
        return self._objective.make_scores(totals, data.row_count), state[len(parameters) :]


class RepeatedFullBatchLoss(FullBatchLoss):
    """For many evaluations. On few rows a program's overhead dominates, so it tries one call."""

    def __init__(self, model: Model, data: Dataset, objective: SupervisedObjective) -> None:
        super().__init__(model, data, objective)
        step = model.make_step(AccumulateStep, objective)
        self._call: Call | None = None
        if batch := _try_as_call_batch(model, data, step):
            self._padded_batch = _pad_batch(batch, model.dtype)
            inputs = *model.get_parameters(), *self._padded_batch
            input_types = tuple((array.shape, array.dtype) for array in inputs)
            self._call = _compile_shared_call(model.backend, step, input_types)

    def __call__(self, parameters: list[Array]) -> tuple[Scores, list[Array]]:
        results = self._call and self._call(*parameters, *self._padded_batch)
        if not results:
            return super().__call__(parameters)
        gradient_count = len(self._zeros)
        means = [float(output.sum(dtype=float)) for output in results[gradient_count:]]
        return self._objective.make_scores(means, 1), results[:gradient_count]


def _pad_batch(batch: list[Array], dtype: str) -> list[Array]:
    """Return [X, y, weights] with added rows of weight 0. The weights include the factor 1/n."""
    X, y, *weights = batch
    row_count = len(X)
    octave_start = 2 ** (row_count.bit_length() - 1)
    multiple = max(_MIN_PADDING_MULTIPLE, octave_start // _PADDED_COUNTS_PER_OCTAVE)
    rows = np.arange(row_count + -row_count % multiple) % row_count
    padded_weights = np.zeros(len(rows), dtype)
    padded_weights[:row_count] = (weights[0] if weights else 1) / row_count
    return [X.take(rows, axis=0), y.take(rows, axis=0), padded_weights]


@lru_cache(maxsize=64)
def _compile_shared_call(
    backend: Backend, step: AccumulateStep, input_types: tuple[tuple[Any, Any], ...]
) -> Call | None:
    examples = [np.empty(shape, dtype) for shape, dtype in input_types]
    return backend.compile_call(partial(_compute_call_results, step, 1.0), examples)


def compute_mean_gradients(model: Model, data: Dataset, loss: Loss) -> list[Array]:
    """Return the gradient of each trainable parameter. If one is not finite, raise the cause."""
    objective = SupervisedObjective(model.output_activation, loss)
    if gradients := _try_compiled_call(model, data, objective):
        return gradients
    scores, gradients = FullBatchLoss(model, data, objective)(model.get_parameters())
    xp = data.backend.xp
    is_finite = all(xp.all(xp.isfinite(gradient)) for gradient in gradients)
    if not (is_finite and math.isfinite(scores.loss)):  # Some derivatives are finite for any y.
        data.check_finite()
    if not is_finite:
        model.check_parameters_finite()
        raise OverflowError(
            "the gradients are not finite: scale X and y, or check the custom derivatives"
        )
    return [xp.asarray(gradient, copy=True) for gradient in gradients]  # They may be padded views.


def _try_compiled_call(
    model: Model, data: Dataset, objective: SupervisedObjective
) -> list[Array] | None:
    """For small batches of a recurring shape, as in a user's own training loop."""
    step = model.make_step(AccumulateStep, objective)
    if not (batch := _try_as_call_batch(model, data, step)):
        return None
    parameters = model.get_parameters()
    formula = partial(_compute_call_results, step, 1 / data.row_count)
    batch_types = [(array.shape, array.dtype) for array in batch]
    key = AccumulateStep, objective.loss, model.trainable_flags, *batch_types
    inputs = [*parameters, *map(np.ascontiguousarray, batch)]
    # The first call would compile a program anyway, so it compiles this call instead.
    is_first_call = not any(known_key[0] is AccumulateStep for known_key in [*model.calls])
    min_call_count = 1 if is_first_call else get_compile_threshold(parameters)
    call = model.calls.get_or_compile(key, min_call_count, model.backend, formula, inputs)
    results = call and call(*inputs)
    return results[:-1] if results else None


def _try_as_call_batch(model: Model, data: Dataset, step: AccumulateStep) -> list[Array] | None:
    """Return the arrays of `data` if a compiled call of `step` can read them, and is faster."""
    max_row_count = _MAX_COMPILED_CALL_ACTIVATIONS // sum(model.sizes)
    if data.row_count > max(_MAX_COMPILED_CALL_ROWS, max_row_count):
        return None
    is_on_host = model.backend.arrays == "numpy"
    if not (is_on_host and model.backend.precision == "float32" and step.is_immutable):
        return None
    batch = list[Array](map(try_as_ndarray, data.arrays.values()))
    return None if any(array is None for array in batch) else batch


def _compute_call_results(
    step: AccumulateStep, gradient_scale: float, xp: Namespace, arrays: list[Array]
) -> list[Array]:
    """Return the gradients and then the outputs, from the parameters and then the batch."""
    count = len(step.parameter_specs)
    scalars = {"1/n": gradient_scale}
    outputs, gradients = step.compute_gradients(xp, arrays[:count], arrays[count:], scalars)
    return [*gradients, *outputs]
