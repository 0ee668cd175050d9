"""`forward` and `backward` for a user's own training loop. Samples are columns.

Each runs uncompiled until the same input shape has recurred often enough to justify compiling.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import batched
from typing import Any

import numpy as np

from polymlp.argument_checks import check_real
from polymlp.backend import Backend
from polymlp.data.validation import (
    check_codes,
    check_column_batch,
    check_output_gradient,
    match_input_type,
    try_as_ndarray,
)
from polymlp.errors import DivergenceError
from polymlp.nn.dense import Dense, DenseActivations
from polymlp.nn.embedding import Embedding
from polymlp.nn.module import Context, NamedArrays, PureModule
from polymlp.overrides import require_writable
from polymlp.programs import Formula
from polymlp.runtime.program_cache import CallCache, CallKey, get_compile_threshold
from polymlp.state import LayerState, list_leaves
from polymlp.types import Array, Namespace

_MAX_COMPILED_SAMPLES = 4096  # A compiled call does not divide its samples into blocks.
_MAX_COMPILED_LEARNING_RATE = 1e30  # It is cast to the layers' dtype.
_CONTEXT = Context(device=None, scalars={})


def compute_forward(
    modules: Sequence[PureModule], xp: Namespace, arrays: list[Array]
) -> list[Array]:
    """Map [x, *parameters] to [x, z, a, z, a, ...] and a copy of the last a.

    a is a module's output. Only a dense module has a z; for the others, it repeats a.
    """
    x, *parameters = arrays
    x = xp.astype(x, parameters[0].dtype, copy=False) if parameters else x
    results, values = [x], iter(parameters)
    for module in modules:
        x, saved = module.forward(xp, _name_parameters(module, values), x, _CONTEXT)
        results += saved.z if isinstance(module, Dense) else x, x
    return [*results, xp.asarray(x, copy=True)]


def compute_backward(
    modules: Sequence[PureModule], xp: Namespace, arrays: list[Array]
) -> list[Array]:
    """Map [g, learning rate, x, z, a, x, z, a, ..., *parameters] to [∂L/∂x, *new parameters].

    Only the trainable parameters have a new value.
    """
    g, learning_rate, *layer_arrays = arrays
    activations = batched(layer_arrays[: 3 * len(modules)], 3, strict=True)
    values = iter(layer_arrays[3 * len(modules) :])
    named_parameters = [_name_parameters(module, values) for module in modules]
    g = xp.astype(g, layer_arrays[-1].dtype, copy=False)
    new_parameters: list[Array] = []
    for module, (x, z, a), parameters in reversed([*zip(modules, activations, named_parameters)]):
        saved = DenseActivations(x, z, a)
        if not isinstance(module, Dense):  # What it saves need not be arrays, so recompute it.
            _, saved = module.forward(xp, parameters, x, _CONTEXT)
        g, gradients = module.backward(xp, parameters, saved, g, True)
        # p − learning_rate × gradient in place, because allocating takes longer than the product.
        for name in gradients:
            gradients[name] *= -learning_rate
            gradients[name] += parameters[name]
        new_parameters[:0] = [gradients[name] for name in parameters if name in gradients]
    return [g, *new_parameters]


def _name_parameters(module: PureModule, values: Iterator[Array]) -> NamedArrays:
    return dict(zip(module.parameter_specs, values))


class ManualStep:
    """The forward and backward passes of one layer, or of a network's layers.

    Args:
        input_size: None for a single layer that takes any width.
        level_counts: for a network, see `check_codes`.
    """

    def __init__(
        self,
        layers: Sequence[LayerState],
        backend: Backend,
        input_size: int | None,
        level_counts: Mapping[int, int] | None = None,
    ) -> None:
        self.layers, self.backend, self._input_size = layers, backend, input_size
        self.calls = CallCache()
        self._leaves = list_leaves(layers)
        self._modules = [layer.make_module() for layer in layers]
        self._embeddings = [module for module in self._modules if isinstance(module, Embedding)]
        self._level_counts = level_counts or {e.column: e.n_levels for e in self._embeddings}

    def run_forward(self, x: Any, parameters: list[Array], dtype: str) -> Array:
        """Return the output for `x`, and save each layer's activations."""
        backend, results = self.backend, None
        input_size = self._input_size or (*np.shape(x), 1)[0]
        if (columns := _try_as_small_batch(x, input_size)) is not None:
            key = "forward", columns.shape, columns.dtype
            if call := self.calls.get(key):
                results = call(columns, *parameters)
        if results is None:
            formula = partial(compute_forward, self._modules)
            with backend.current():
                checked_x = check_column_batch(backend, "x", x, input_size, dtype)
                check_codes("x", checked_x.mT, self._level_counts, "sample")
                results = formula(backend.xp, [checked_x, *parameters])
                results[-1] = match_input_type(backend, x, results[-1])
            if columns is not None:
                self._count_call(key, formula, [columns, *parameters], parameters)
        for index, layer in enumerate(self.layers):
            layer.saved = results[2 * index : 2 * index + 3]
        return results[-1]

    def run_backward(
        self, g: Any, learning_rate: float, parameters: list[Array], dtype: str
    ) -> Array:
        """Update all the trainable layers, or none if the step fails. Return ∂L/∂x."""
        backend, arrays, sample_counts = self.backend, [], set()
        for layer in self.layers:
            if layer.saved is None:
                raise RuntimeError("backward was called before forward: call forward first")
            arrays += layer.saved
            sample_counts.add(layer.saved[0].shape[1])
        for parameter in parameters:
            if type(parameter) is np.ndarray and not parameter.flags.writeable:
                require_writable(self._leaves)
        output_shape = tuple(arrays[-1].shape)
        used_levels = self._compact_tables(arrays, parameters) if self._embeddings else {}
        arrays += parameters
        learning_rate = check_real("learning_rate", learning_rate)
        updated_names = [name for name, leaf in self._leaves.items() if leaf.is_updated]

        results = None
        columns = _try_as_small_batch(g, output_shape[0])
        if learning_rate > _MAX_COMPILED_LEARNING_RATE:
            columns = None
        if columns is not None and sample_counts == {columns.shape[1]}:
            key = "backward", columns.shape, columns.dtype, *updated_names
            call_inputs = [columns, np.array(learning_rate, dtype), *arrays]
            if call := self.calls.get(key):
                results = call(*call_inputs)
        else:
            call_inputs = []
        if results is None:
            modules: list[Any] = [layer.make_module() for layer in self.layers]
            for index in map(int, used_levels):
                modules[index] = replace(modules[index], n_levels=len(parameters[index]))
            formula = partial(compute_backward, modules)
            with backend.current(), np.errstate(all="ignore"):
                checked_g = check_output_gradient(backend, g, output_shape, dtype)
                results = formula(backend.xp, [checked_g, learning_rate, *arrays])
                _check_update_finite(backend.xp, results[1:])
                results[0] = match_input_type(backend, g, results[0])
            if call_inputs:
                self._count_call(key, formula, call_inputs, parameters)

        values = iter(results)
        input_gradient = next(values)
        for name in updated_names:
            if (levels := used_levels.get(name)) is not None:
                self._leaves[name].parameters["W"][levels] = next(values)[: len(levels)]
            else:
                self._leaves[name].overwrite_parameters(values)
        return input_gradient

    def _compact_tables(self, saved: list[Array], parameters: list[Array]) -> dict[str, Array]:
        """Replace each long NumPy table with the batch's rows of it, and renumber the saved codes.

        The step then does not depend on the number of levels. Returns the used levels by layer.
        """
        used_levels = {}
        for index, embedding in enumerate(self._embeddings):  # They are the first layers.
            W, x = parameters[index], saved[3 * index]
            if type(W) is np.ndarray and len(W) > x.shape[1]:
                saved[3 * index] = x = x.copy()
                codes = x[embedding.column].astype(int)
                levels, x[embedding.column] = np.unique_inverse(codes)
                parameters[index] = W[np.resize(levels, x.shape[1])]  # Padded to a fixed shape.
                used_levels[str(index)] = levels
        return used_levels

    def _count_call(
        self, key: CallKey, formula: Formula, inputs: list[Array], parameters: list[Array]
    ) -> None:
        if parameters and all(module.is_immutable for module in self._modules):
            threshold = get_compile_threshold(parameters)
            self.calls.get_or_compile(key, threshold, self.backend, formula, inputs)


def _try_as_small_batch(value: Any, height: int) -> Array | None:
    """Return `value` as a NumPy matrix, (height, samples), if a compiled call can take it."""
    x = try_as_ndarray(value)
    if x is None or not (x.shape == (height,) or (x.ndim == 2 and len(x) == height)):
        return None
    return x.reshape(height, -1) if 0 < x.size <= _MAX_COMPILED_SAMPLES * height else None


def _check_update_finite(xp: Namespace, parameters: list[Array]) -> None:
    if not math.isfinite(sum(map(xp.sum, parameters))):
        raise DivergenceError(
            "this step would make the weights infinite or NaN, so it was not applied: "
            "lower learning_rate or scale the inputs"
        )
