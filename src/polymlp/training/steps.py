"""What training computes for one batch. These are the functions that a backend compiles."""

import operator
from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

from polymlp.gradient_transforms import AllReduce, GradientTransform, scale_scalar
from polymlp.nn.module import Context, NamedArrays, ParameterSpec, ParameterSpecs
from polymlp.optimizers import Optimizer, UpdateRule, is_elementwise
from polymlp.packing import Packing, get_cache_blocks
from polymlp.programs import Exchange, StepFunction, StepResult
from polymlp.runtime.program_cache import is_builtin
from polymlp.steps import ModuleStep, compute_input_nan_flags, to_columns
from polymlp.training.objective import Objective, SupervisedObjective
from polymlp.types import Array, Namespace, Scalars


@dataclass(frozen=True)
class ObjectiveStep(ModuleStep):
    objective: Objective
    is_training: ClassVar[bool] = False
    """Whether dropout is active."""

    @property
    def is_immutable(self) -> bool:
        return super().is_immutable and self.objective.is_immutable

    @cached_property
    def parameter_specs(self) -> ParameterSpecs:
        return self.module.parameter_specs

    def compute_gradients(
        self, xp: Namespace, state: list[Array], batch: list[Array], scalars: Scalars
    ) -> tuple[list[Array], list[Array]]:
        """Return the outputs, and the gradient of each trainable parameter in `state`."""
        specs = self.parameter_specs
        context = Context(self.device, scalars, self.is_training)
        outputs, gradients = self.objective.compute_gradients(
            xp, self.module, dict(zip(specs, state)), self.transform_batch(xp, batch), context
        )
        return outputs, [gradients[name] for name, spec in specs.items() if spec.trainable]


@dataclass(frozen=True)
class EvaluateStep(ObjectiveStep):
    """Outputs each sample's weighted loss, and then its weighted metrics."""

    objective: SupervisedObjective

    def __call__(
        self, xp: Namespace, state: list[Array], batch: list[Array], scalars: Scalars
    ) -> StepResult:
        X, *targets = self.transform_batch(xp, batch)
        context = Context(self.device, scalars)
        x = to_columns(xp, X, state[0].dtype)
        z, saved = self.module.forward(xp, self.name_parameters(state), x, context)
        (losses, *metric_values), _ = self.objective.compute_outputs(xp, context, z, *targets)
        return state, [losses + compute_input_nan_flags(xp, x, saved), *metric_values]


class AccumulateStep(ObjectiveStep):
    """Adds the batch's gradients to running totals, which follow the parameters in the state."""

    def __call__(
        self, xp: Namespace, state: list[Array], batch: list[Array], scalars: Scalars
    ) -> StepResult:
        outputs, gradients = self.compute_gradients(xp, state, batch, scalars)
        parameters, totals = state[: -len(gradients)], state[-len(gradients) :]
        totals = [total + gradient for total, gradient in zip(totals, gradients)]
        return [*parameters, *totals], outputs


@dataclass(frozen=True)
class TrainStep(ObjectiveStep):
    """Computes the gradients, passes them through `transforms`, and applies the optimizer.

    The state is the parameters, followed by `TrainingState.moments`.
    """

    transforms: tuple[GradientTransform, ...]
    optimizer: type[Optimizer]
    is_training = True

    def __call__(
        self, xp: Namespace, state: list[Array], batch: list[Array], scalars: Scalars
    ) -> StepResult:
        outputs, gradients = self.compute_gradients(xp, state, batch, scalars)
        return self._apply_gradients(xp, self.parameter_specs, state, gradients, scalars), outputs

    def _apply_gradients(
        self,
        xp: Namespace,
        specs: ParameterSpecs,
        state: list[Array],
        gradient_list: list[Array],
        scalars: Scalars,
    ) -> list[Array]:
        parameters = dict(zip(specs, state))
        trainable_names = [name for name, spec in specs.items() if spec.trainable]
        gradients: NamedArrays = dict(zip(trainable_names, gradient_list))
        for transform in self.transforms:
            transform.apply(xp, specs, parameters, gradients, scalars)

        moments, stride = state[len(specs) :], len(gradients)
        for index, (name, g) in enumerate(gradients.items()):
            rate = scale_scalar(scalars["rate"], specs[name].learning_rate_scale)
            update, p = self._update_rules[name], parameters[name]
            parameters[name], moments[index::stride] = _apply_update(
                update, xp, p, g, moments[index::stride], scalars | {"rate": rate}
            )
        return [*parameters.values(), *moments]

    @cached_property
    def _update_rules(self) -> dict[str, UpdateRule]:
        """By parameter name. A frozen layer still counts as the first or the last."""
        specs, optimizer = self.parameter_specs, self.optimizer
        hidden_names = [name for name, spec in specs.items() if spec.is_dense_weight][1:-1]
        hidden_rules = dict.fromkeys(hidden_names, optimizer.get_hidden_matrix_update())
        return dict.fromkeys(specs, optimizer.update) | hidden_rules

    @property
    def is_immutable(self) -> bool:
        has_builtin_parts = all(map(is_builtin, (self.optimizer, *self.transforms)))
        return super().is_immutable and has_builtin_parts and self.exchange is None

    @property
    def exchange(self) -> Exchange | None:
        return next((t.exchange for t in self.transforms if isinstance(t, AllReduce)), None)

    def packed(self, state: list[Array]) -> tuple[StepFunction, Packing]:
        """Join the parameters that are updated alike: an update costs a dozen calls per array."""
        state_packing, gradient_packing, packed_specs = self._plan_packing(state)
        viewed_arrays: list[Array] = []
        views: list[Array] = []

        def run_packed_step(
            xp: Namespace, state: list[Array], batch: list[Array], scalars: Scalars
        ) -> StepResult:
            nonlocal viewed_arrays, views
            # Views stay valid for as long as the packed parameters are updated in place.
            if not views or any(map(operator.is_not, state, viewed_arrays)):
                viewed_arrays, views = state[: len(packed_specs)], state_packing.unpack(xp, state)
            outputs, gradients = self.compute_gradients(xp, views, batch, scalars)
            gradients = gradient_packing.pack(xp, gradients)
            return self._apply_gradients(xp, packed_specs, state, gradients, scalars), outputs

        return run_packed_step, state_packing

    def _plan_packing(self, state: list[Array]) -> tuple[Packing, Packing, ParameterSpecs]:
        """Return the packings of the state and the gradients, and each packed parameter's spec."""
        names, specs = zip(*self.parameter_specs.items())
        shapes = [array.shape for array in state]
        trainable_indices = [index for index, spec in enumerate(specs) if spec.trainable]
        keys = list(map(self._get_packing_key, specs, self._update_rules.values()))
        trainable_keys = [keys[index] for index in trainable_indices]
        moment_count = (len(state) - len(specs)) // len(trainable_keys)
        moment_keys = [key and (i, key) for i in range(moment_count) for key in trainable_keys]

        state_packing = Packing(shapes, keys + moment_keys)
        gradient_packing = Packing([shapes[index] for index in trainable_indices], trainable_keys)
        # A packed parameter takes the name and the spec of the first parameter in it.
        first_indices = [group[0] for group in state_packing.groups if group[0] < len(specs)]
        return state_packing, gradient_packing, {names[i]: specs[i] for i in first_indices}

    def _get_packing_key(self, spec: ParameterSpec, update: UpdateRule) -> Hashable:
        # With MPI, all ranks must send their gradients in one order, whichever backend they use.
        if not (spec.trainable and is_elementwise(update)) or self.exchange:
            return None
        return update, spec.learning_rate_scale, spec.weight_decay_scale if self.transforms else 0


def _apply_update(
    update: UpdateRule, xp: Namespace, p: Array, g: Array, moments: list[Array], scalars: Scalars
) -> tuple[Array, list[Array]]:
    if not (is_elementwise(update) and (blocks := get_cache_blocks(p))):
        return update(xp, p, g, moments, scalars)
    for block in blocks:  # NumPy updates these views in place.
        update(xp, p[block], g[block], [m[block] for m in moments], scalars)
    return p, moments
