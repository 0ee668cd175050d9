"""A network's module bound to arrays on a device. `Network` is the public handle on a `Model`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from polymlp.activations import Activation, Identity, unwrap_activation
from polymlp.backend import Backend
from polymlp.data.dataset import Dataset
from polymlp.data.validation import (
    check_codes,
    check_features,
    check_finite,
    check_targets,
    normalize_sample_weights,
)
from polymlp.losses import Loss, get_loss
from polymlp.nn.containers import Sequential
from polymlp.nn.dense import Dense
from polymlp.nn.dropout import Dropout
from polymlp.nn.module import PureModule
from polymlp.runtime.program_cache import CallCache
from polymlp.state import BestEpoch, LayerState, Snapshot, TrainingState, list_leaves, name_modules
from polymlp.steps import PredictStep
from polymlp.types import Array

ARGUMENT_NAMES = "X", "y", "sample_weight"


class Model:
    """The module, the parameters and the training state of one network.

    Args:
        layers: each layer's module and arrays, which its public handle shares.
        sizes: the input width, then that of each computed array. The last is the output width.
        level_counts: the number of valid codes, for each column of X that has an embedding.
    """

    def __init__(
        self,
        layers: Sequence[LayerState],
        sizes: list[int],
        level_counts: Mapping[int, int],
        backend: Backend,
        dtype: str,
        seed: int,
    ) -> None:
        self.layers, self.sizes, self.level_counts = tuple(layers), sizes, level_counts
        self.backend, self.dtype = backend, dtype
        self.leaves = list_leaves(layers)
        self.training_state = TrainingState(seed)
        self.best_epoch: BestEpoch | None = None
        self.calls = CallCache()
        self.fallback_reasons: list[str] = []
        self._module_cache: dict[tuple[bool, ...], Sequential] = {}
        self.output_activation: Activation = getattr(layers[-1].module, "f", Identity())
        self.parameter_count = self.module.parameter_count
        self.takes_sparse_rows = isinstance(layers[0].module, Dense)

    @property
    def trainable_flags(self) -> tuple[bool, ...]:
        return tuple([leaf.trainable for leaf in self.leaves.values()])

    @property
    def module(self) -> Sequential:
        """From the inputs to the logits, with the layers' current `trainable` flags."""
        flags = self.trainable_flags
        if flags not in self._module_cache:
            modules: list[Any] = [layer.make_module() for layer in self.layers]
            if hasattr(modules[-1], "f"):  # A loss is fused with the output activation.
                modules[-1] = replace(modules[-1], f=Identity())
            self._module_cache = {flags: Sequential(name_modules(modules))}
        return self._module_cache[flags]

    @property
    def dropout_layers(self) -> list[LayerState]:
        return [leaf for leaf in self.leaves.values() if isinstance(leaf.module, Dropout)]

    @property
    def hidden_dense_count(self) -> int:
        """The number of layers that `fit`'s argument `dropout` applies to."""
        return sum(isinstance(layer.module, Dense) for layer in self.layers[:-1])

    def get_parameters(self) -> list[Array]:
        """Return the live arrays, in the order of `module.parameter_specs`."""
        parameters: list[Array] = []
        for leaf in self.leaves.values():  # Faster than a comprehension, which one row notices.
            parameters += leaf.parameters.values()
        return parameters

    def set_state(self, parameters: list[Array], training_state: TrainingState) -> None:
        """Overwrite the parameters, and replace the training state."""

        def write() -> None:
            values = iter(parameters)
            for leaf in self.leaves.values():
                leaf.overwrite_parameters(values)
            for layer in (*self.layers, *self.leaves.values()):
                layer.saved = None
            self.training_state = training_state

        try:
            write()
        except KeyboardInterrupt:  # Never leave layers from two different epochs.
            write()
            raise

    def take_snapshot(self) -> Snapshot:
        copies = [self.backend.xp.asarray(p, copy=True) for p in self.get_parameters()]
        return Snapshot(copies, self.training_state)

    def restore_snapshot(self, snapshot: Snapshot) -> None:
        """Restore the parameters and the optimizer state. The epoch count is kept."""
        epoch_count = self.training_state.epoch_count
        training_state = replace(snapshot.training_state, epoch_count=epoch_count)
        self.set_state(snapshot.parameters, training_state)

    def reset_optimizer_state(self) -> None:
        state = self.training_state
        self.training_state = TrainingState(state.seed, state.epoch_count)
        self.best_epoch = None

    def check_parameters_finite(self) -> None:
        """Raise if a parameter was edited to NaN or infinity."""
        for leaf_name, leaf in self.leaves.items():
            path = "".join(f"layers[{index}]." for index in leaf_name.split("."))
            for name, parameter in leaf.parameters.items():
                check_finite(path + name, parameter, "float64")

    def get_byte_count(self, element_count: int) -> int:
        return element_count * np.dtype(self.dtype).itemsize

    def make_step[T](
        self, step_type: Callable[..., T], *fields: Any, module: PureModule | None = None
    ) -> T:
        """Return a `ModuleStep` of `module`, by default this model's, for this model's device."""
        return step_type(
            module or self.module,
            *fields,
            device=self.backend.device,
            fallback_log=self.fallback_reasons,
        )

    def make_predict_step(self, step_type: type[PredictStep]) -> PredictStep:
        module = step_type.select_module(self.module)
        return self.make_step(step_type, self.output_activation, module=module)

    def get_loss(self, loss: str | Loss | None) -> Loss:
        return get_loss(loss, unwrap_activation(self.output_activation), self.sizes[-1])

    def check_features(self, name: str, X: Any) -> Array:
        """Return X as `validation.check_features` does, and also validate its codes."""
        try:
            rows = check_features(self.backend, name, X, self.sizes[0])
        except ValueError as error:
            if self.level_counts:
                error.add_note("X has n_in columns, less n_out − 1 for each Embedding.")
            raise
        check_codes(name, rows, self.level_counts, "row")
        return rows

    def check_samples(self, names: Sequence[str], values: Sequence[Any], loss: Loss) -> list[Array]:
        """Validate (X, y) or (X, y, sample_weight), which error messages call `names`."""
        backend = self.backend
        X = self.check_features(names[0], values[0])
        row_count = X.shape[0]
        output_shape = row_count, self.sizes[-1]
        activation = unwrap_activation(self.output_activation)
        y = check_targets(backend, names[1], values[1], output_shape, activation, loss)
        if len(values) < 3 or values[2] is None:
            return [X, y]
        return [X, y, normalize_sample_weights(backend, names[2], values[2], row_count, self.dtype)]

    def wrap_arrays(self, arrays: dict[str, Array]) -> Dataset:
        """Return validated `arrays` as a `Dataset` that this model can read."""
        return Dataset(self.backend, self.dtype, arrays, self.takes_sparse_rows)

    def make_dataset(self, names: Sequence[str], values: Sequence[Any], loss: Loss) -> Dataset:
        """Return the result of `check_samples` as a `Dataset`."""
        arrays = self.check_samples(names, values, loss)
        data = self.wrap_arrays(dict(zip(names, arrays)))
        self.adapt_layout(data)
        return data

    def adapt_layout(self, data: Dataset) -> None:
        """A sparse input's nonzero reads one column of the first W, so make those contiguous."""
        if data.uses_sparse_products:
            self.layers[0].convert_to_column_major("W")
