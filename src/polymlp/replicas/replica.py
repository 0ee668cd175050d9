"""One network's part in `fit_networks`: the parts of its own fit, and how far it has come."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np

from polymlp.errors import DivergenceError
from polymlp.replicas.arguments import describe_layers, name_network_in_errors
from polymlp.replicas.inputs import Inputs
from polymlp.training.fit import Fit
from polymlp.training.history import Scores
from polymlp.training.loop import apply_epoch
from polymlp.training.trainer import EpochResult, Trainer


class Replica:
    """A prepared fit.

    Attributes:
        remaining_epoch_count: 0 once the network has finished, stopped or diverged.
        pending_scores: those of the epochs that its group has run but not yet delivered.
        allows_multi_epoch: False if a call must run only one epoch.
    """

    def __init__(self, index: int, fit: Fit, inputs: Inputs) -> None:
        self.index, self.model, self.config, self.inputs = index, fit.model, fit.config, inputs
        source, validation, column_order, _ = inputs
        self._fit = fit.prepare(source, validation, validation is not None, column_order)
        self.history, self.monitor = self._fit.history, self._fit.monitor
        self.callbacks = callbacks = list(self._fit.callbacks)
        self.remaining_epoch_count = fit.config.epoch_count if self._fit.trainer else 0
        self.pending_scores: list[Scores] = []
        self.may_modify_model = any(callback.may_modify_model for callback in callbacks)
        self.needs_epoch_states = not fit.config.has_predictable_scalars or any(
            callback.needs_epoch_states for callback in callbacks
        )
        self.allows_multi_epoch = not self.needs_epoch_states

    @property
    def trainer(self) -> Trainer:
        assert isinstance(self._fit.trainer, Trainer)
        return self._fit.trainer

    def finish(self) -> None:
        """Do what follows the training loop, which a divergence skips in `fit` too."""
        if not self.history.diverged:
            self._fit.finish()

    def get_group_key(self) -> tuple[Any, ...]:
        """Return an unhashable value that is equal for replicas that can run in one call."""
        progress = self.remaining_epoch_count, self.allows_multi_epoch
        return progress, self.needs_epoch_states, self._data_key, self._step_key

    @cached_property
    def _data_key(self) -> tuple[Any, ...]:
        arrays = self.inputs.source.data.dense_arrays or []
        types = [(tuple(array.shape), array.dtype) for array in arrays]
        return self.inputs.array_keys[0], types, self.inputs.validation is None

    @cached_property
    def _step_key(self) -> tuple[Any, ...]:
        """A setting of 0, such as `l2` or a momentum, removes operations from the step."""
        step, optimizer = self.trainer.step, self.config.stochastic_optimizer
        scalar_names = [*optimizer.compute_step_scalars(1.0, np.ones(1))]
        module: Any = step.module
        child_names = [name for name, _ in module.children]  # They include `fit`'s dropout.
        flags = self.model.trainable_flags
        # The layers were alike at the start, and only a callback can change that.
        layers = describe_layers(self.model) if self.may_modify_model else None
        return step.transforms, optimizer.n_moments, scalar_names, child_names, flags, layers

    def apply_result(self, result: EpochResult) -> None:
        """Give the network the state in `result`, and call its callbacks."""
        self.pending_scores = []
        self.remaining_epoch_count -= len(result.training_scores)
        if apply_epoch(self.model, result, self.callbacks):
            self.remaining_epoch_count = 0
        if self.may_modify_model:
            vars(self).pop("_step_key", None)

    @contextmanager
    def record_divergence(self) -> Iterator[None]:
        """Catch a `DivergenceError`, so that the other networks finish."""
        with name_network_in_errors(self.index):
            try:
                yield
            except DivergenceError:
                self.history.diverged, self.remaining_epoch_count = True, 0
