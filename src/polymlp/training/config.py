"""The settings of a fit, and the training step and per-step scalars that follow from them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from typing import Any

import numpy as np

from polymlp.argument_checks import check_boolean, check_callbacks, check_integer, check_real
from polymlp.data.dataset import Dataset
from polymlp.gradient_transforms import (
    AllReduce,
    ClipByGlobalNorm,
    GradientTransform,
    L2Penalty,
    WeightDecay,
)
from polymlp.losses import Loss
from polymlp.model import Model
from polymlp.nn.containers import Sequential
from polymlp.nn.dense import Dense
from polymlp.nn.dropout import Dropout
from polymlp.nn.module import PureModule
from polymlp.optimizers import LBFGS, Optimizer
from polymlp.programs import Exchange
from polymlp.randomness import derive_dropout_keys, derive_epoch_keys, offset_dropout_key
from polymlp.runtime.program_cache import is_builtin
from polymlp.schedules import Cosine, Exponential, Staircase, evaluate_schedule
from polymlp.state import LayerState, TrainingState
from polymlp.training.batch_layout import StepTable
from polymlp.training.lbfgs import FlatObjective
from polymlp.training.metrics import Metric
from polymlp.training.objective import SupervisedObjective
from polymlp.training.steps import TrainStep
from polymlp.types import Array, Scalars

_STATELESS_SCHEDULE_TYPES = type(None), Cosine, Exponential, Staircase


@dataclass
class TrainingConfig:
    """The arguments of `Network.fit` that determine the result. They are validated on creation."""

    loss: Loss
    optimizer: Optimizer | LBFGS
    epoch_count: int
    batch_size: int
    shuffle: bool
    patience: int | None
    dropout_rates: Sequence[float]
    """One per hidden dense layer. See `Model.hidden_dense_count`."""
    dropout_layers: Sequence[LayerState]
    """The network's own `Dropout` layers."""
    l2: float
    max_grad_norm: float | None
    schedule: Callable[[Any], Any] | None
    metrics: tuple[Metric, ...] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.optimizer, Optimizer | LBFGS):
            raise ValueError(
                f"unknown optimizer {self.optimizer!r}: pass Adam(...), SGD(...), Muon(...) "
                "or LBFGS(...)"
            )
        self.batch_size = check_integer("batch_size", self.batch_size)
        self.shuffle = check_boolean("shuffle", self.shuffle)
        self.l2 = check_real("l2", self.l2)
        if self.max_grad_norm is not None:
            self.max_grad_norm = check_real("max_grad_norm", self.max_grad_norm)
            if not self.max_grad_norm:
                raise ValueError("max_grad_norm must be above 0, or None for no clipping")
        if self.patience is not None:
            self.patience = check_integer("patience", self.patience)
        if self.schedule is not None:
            check_callbacks([self.schedule])

    @property
    def has_predictable_scalars(self) -> bool:
        """False for a user's schedule or optimizer, which may depend on the course of training."""
        return type(self.schedule) in _STATELESS_SCHEDULE_TYPES and is_builtin(self.optimizer)

    @property
    def stochastic_optimizer(self) -> Optimizer:
        """The optimizer, in code that never runs for `LBFGS`."""
        assert isinstance(self.optimizer, Optimizer)
        return self.optimizer

    @cached_property
    def _dropout_modules(self) -> dict[int, Dropout]:
        rates = enumerate(self.dropout_rates)
        return {index: Dropout(f"dropout{index}") for index, rate in rates if rate}

    def make_objective(self, model: Model) -> SupervisedObjective:
        return SupervisedObjective(model.output_activation, self.loss, self.metrics)

    def make_train_step(self, model: Model, exchange: Exchange | None) -> TrainStep:
        require_trainable_layer(model)
        optimizer = self.stochastic_optimizer
        transforms: list[GradientTransform] = []
        if exchange:
            transforms.append(AllReduce(exchange))
        if self.l2:
            transforms.append(L2Penalty())
        if self.max_grad_norm:
            transforms.append(ClipByGlobalNorm())
        if optimizer.weight_decay:
            transforms.append(WeightDecay())
        objective = self.make_objective(model)
        module = self._insert_dropout(model.module) if self._dropout_modules else model.module
        return model.make_step(
            TrainStep, objective, tuple(transforms), type(optimizer), module=module
        )

    def make_flat_objective(self, model: Model, data: Dataset) -> FlatObjective:
        """Return what `LBFGS` minimizes. Its line search needs a fixed loss and exact gradients."""
        require_trainable_layer(model)
        rates = *self.dropout_rates, *(layer.dropout_rate for layer in self.dropout_layers)
        settings = {
            "dropout": max(rates, default=0),
            "schedule": self.schedule,
            "max_grad_norm": self.max_grad_norm,
        }
        for name, value in settings.items():
            if value:
                raise ValueError(
                    f"LBFGS does not support {name}, which is {value!r}: its line search needs a "
                    "fixed loss and its exact gradient. Remove that, or use another optimizer"
                )
        return FlatObjective(model, data, self.make_objective(model), self.l2)

    def _insert_dropout(self, module: Sequential) -> Sequential:
        children: list[tuple[str, PureModule]] = []
        dense_indices = count()
        for name, child in module.children:
            children.append((name, child))
            if isinstance(child, Dense) and (
                dropout := self._dropout_modules.get(next(dense_indices))
            ):
                children.append((dropout.name, dropout))
        return Sequential(tuple(children))

    def compute_scalars(
        self, schedule_start: int, state: TrainingState, steps: StepTable, rate: Array = None
    ) -> Scalars:
        """Return the scalars of `make_train_step`'s step, for `steps` taken from `state`.

        `schedule_start` is the epoch count at the schedule's time 0. A `rate` with shape
        (replicas, 1) replaces the optimizer's, and gives some scalars a replica axis.
        """
        optimizer = self.stochastic_optimizer
        rate = float(optimizer.learning_rate) if rate is None else rate
        if self.schedule is not None:
            completed_epochs = state.epoch_count + steps.epoch_offset - schedule_start
            epoch_fraction = np.minimum(steps.index / steps.steps_per_epoch, 1)
            rate = rate * _compute_rate_factors(self.schedule, completed_epochs + epoch_fraction)
        first_step_of_epoch = state.step_count + steps.epoch_offset * steps.steps_per_epoch
        scalars = optimizer.compute_step_scalars(rate, first_step_of_epoch + steps.index + 1.0)
        scalars.setdefault("rate", rate)
        scalars["1/n"] = 1 / steps.sample_count
        if self.l2:
            scalars["l2"] = self.l2 * scalars["1/n"]
        if self.max_grad_norm:
            scalars["max_grad_norm"] = self.max_grad_norm
        if optimizer.weight_decay:
            scalars["weight_decay"] = rate * float(optimizer.weight_decay)
        if self._dropout_modules or self.dropout_layers:
            scalars |= self._compute_dropout_scalars(state, steps)
        return scalars

    def _compute_dropout_scalars(self, state: TrainingState, steps: StepTable) -> Scalars:
        epochs = range(state.epoch_count, state.epoch_count + steps.epoch_count)
        rates = [*self.dropout_rates, *(layer.dropout_rate for layer in self.dropout_layers)]
        layer_modules: list[Any] = [layer.module for layer in self.dropout_layers]
        modules = self._dropout_modules | dict(enumerate(layer_modules, len(self.dropout_rates)))
        key_count = 1 + len(rates)
        epoch_keys = np.array([derive_epoch_keys(state.seed, e, key_count) for e in epochs], "u8")
        scalars: Scalars = {}
        for index, dropout in modules.items():
            keys = derive_dropout_keys(epoch_keys[steps.epoch_offset, 1 + index], steps.index)
            if steps.first_sample is not None:
                keys = offset_dropout_key(keys, steps.first_sample)
            scalars |= dropout.make_scalars(rates[index], keys)
        return scalars


def require_trainable_layer(model: Model) -> None:
    if not model.module.is_trainable:
        raise ValueError("the network has no trainable layer: set trainable = True on one")


def _compute_rate_factors(schedule: Callable[[Any], Any], epochs: Array) -> Array:
    factors = evaluate_schedule(schedule, epochs)
    if not (np.isfinite(factors) & (factors >= 0)).all():
        raise ValueError("schedule must return finite factors of at least 0")
    return factors


def check_dropout_rates(dropout: Any, hidden_layer_count: int) -> list[float]:
    """Return one rate per hidden layer, from one rate or from a sequence of them."""
    is_sequence = np.ndim(dropout) > 0
    rates = list(dropout) if is_sequence else [dropout] * hidden_layer_count
    if not (hidden_layer_count or is_sequence) and dropout:
        raise ValueError(
            f"dropout={dropout!r} applies to hidden layers, and this network has none that is a "
            "Layer outside a Residual. Inside a Residual, use Dropout"
        )
    if len(rates) != hidden_layer_count:
        raise ValueError(
            f"dropout needs a rate for each of the {hidden_layer_count} hidden layers, "
            f"and has {len(rates)}"
        )
    return [check_real("dropout", rate, below=1) for rate in rates]
