"""The base of all steps that run a module, and the steps of inference.

A step's state starts with the module's parameters, in the order of `parameter_specs`. Its batch is
[X], [X, y] or [X, y, sample_weight], with samples as rows. `training/steps.py` has the other steps.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from typing import Any

import numpy as np

from polymlp.activations import Activation, is_builtin_activation
from polymlp.data.dataset import Dataset
from polymlp.nn.containers import Sequential
from polymlp.nn.dense import DenseActivations
from polymlp.nn.embedding import EmbeddingActivations
from polymlp.nn.module import Context, NamedArrays, PureModule
from polymlp.programs import Batches, Program, Step, StepResult
from polymlp.runtime.numpy_backend import NumpyBackend
from polymlp.runtime.program_cache import get_program
from polymlp.types import Array, Namespace, Scalars
from polymlp.uncompiled import loop_over_replicas


@dataclass(frozen=True)
class ModuleStep(Step):
    module: PureModule
    device: Any = field(compare=False, kw_only=True)  # Not every library's devices are hashable.
    fallback_log: list[str] = field(compare=False, kw_only=True, default_factory=list)
    input_transform: Callable[[Namespace, Array], Array] | None = field(default=None, kw_only=True)
    """See `Dataset.input_transform`."""

    @property
    def fallback_reasons(self) -> list[str]:
        return self.fallback_log

    @property
    def is_immutable(self) -> bool:
        return self.module.is_immutable and self.input_transform is None

    def name_parameters(self, state: list[Array]) -> NamedArrays:
        return dict(zip(self.module.parameter_specs, state))

    def transform_batch(self, xp: Namespace, batch: list[Array]) -> list[Array]:
        if self.input_transform is None:
            return batch
        return [self.input_transform(xp, batch[0]), *batch[1:]]


def compile_for_dataset(step: ModuleStep, data: Dataset, is_replicated: bool = False) -> Program:
    """Return a program that runs `step` on the batches of `data`."""
    if data.needs_scipy:
        program = partial(_run_column_major, NumpyBackend().compile(step))
        return partial(loop_over_replicas, np, program) if is_replicated else program
    if data.input_transform:
        step = replace(step, input_transform=data.input_transform)
    return get_program(data.backend, step, is_replicated)


def _run_column_major(program: Program, state: list[Array], batches: Batches) -> StepResult:
    """Each nonzero input reads one column of the first W, so make those contiguous."""
    W_shape = state[0].shape
    state = [np.asfortranarray(array) if array.shape == W_shape else array for array in state]
    return program(state, batches)


def to_columns(xp: Namespace, rows: Array, dtype: Any) -> Array:
    """Convert (samples, features), as users pass them, to (features, samples) in `dtype`."""
    return xp.astype(rows, dtype, copy=False).mT


def compute_nan_flags(xp: Namespace, columns: Array) -> Array:
    """Return 0 for each finite column, and NaN for the others."""
    return xp.sum(0 * columns, axis=0)


def compute_input_nan_flags(xp: Namespace, x: Array, saved: list[Any]) -> Array:
    """Flag the samples whose input x is invalid, before a function such as tanh can hide that.

    `saved` comes from the `Sequential` that read x.
    """
    for activations in saved:
        if isinstance(activations, DenseActivations):  # z is usually narrower, and never sparse.
            return compute_nan_flags(xp, activations.z)
        if not isinstance(activations, EmbeddingActivations):
            break
        x = activations.y
    return compute_nan_flags(xp, x)


@dataclass(frozen=True)
class PredictStep(ModuleStep):
    """Outputs the predictions, (samples, outputs), and then each sample's NaN flag."""

    module: Sequential
    """From the inputs to the logits."""
    output_activation: Activation

    def __call__(
        self, xp: Namespace, state: list[Array], batch: list[Array], scalars: Scalars
    ) -> StepResult:
        (X,) = self.transform_batch(xp, batch)
        outputs, _, input_flags = self.compute_outputs(xp, state, X)
        results = self.select_results(xp, outputs)
        results[-1] = results[-1] + input_flags
        nan_flags = reduce(operator.add, (compute_nan_flags(xp, result) for result in results))
        return state, [*(result.mT for result in results), nan_flags]

    @property
    def is_immutable(self) -> bool:
        return super().is_immutable and is_builtin_activation(self.output_activation)

    @staticmethod
    def select_module(module: Sequential) -> Sequential:
        """Return the part of a model's module that this type of step runs."""
        return module

    def compute_outputs(
        self, xp: Namespace, state: list[Array], X: Array
    ) -> tuple[list[Array], list[Any], Array]:
        """Return each layer's output, the last being the logits; what they save; X's NaN flags."""
        x = to_columns(xp, X, state[0].dtype)
        parameters, context = self.name_parameters(state), Context(self.device, {})
        outputs, saved = self.module.compute_outputs(xp, parameters, x, context)
        return outputs, saved, compute_input_nan_flags(xp, x, saved)

    def select_results(self, xp: Namespace, outputs: list[Array]) -> list[Array]:
        return [self.output_activation(xp, outputs[-1])]


class LogitsStep(PredictStep):
    def select_results(self, xp: Namespace, outputs: list[Array]) -> list[Array]:
        return outputs[-1:]


class HiddenStep(PredictStep):
    @staticmethod
    def select_module(module: Sequential) -> Sequential:
        return Sequential(module.children[:-1])

    def select_results(self, xp: Namespace, outputs: list[Array]) -> list[Array]:
        return outputs
