"""A trained ensemble, and prediction."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, Protocol

import numpy as np
from scipy.linalg import block_diag

from polymlp.activations import Activation
from polymlp.backend import Backend
from polymlp.data.dataset import Dataset
from polymlp.data.lazy import GeneratedRows
from polymlp.ensemble.modules import EmbeddingShape, make_member_module
from polymlp.ensemble.steps import MemberOutputStep
from polymlp.nn.containers import Sequential
from polymlp.nn.module import NamedArrays, PureModule
from polymlp.steps import compile_for_dataset
from polymlp.trace.vectorization import trace_map
from polymlp.types import Array, Namespace

_INFERENCE_BATCH_SIZE = 128
_MAX_OUTPUT_ELEMENTS = 2**21  # Per call. The members' outputs are averaged after each.


class Features(Protocol):
    """Encoded rows on the host."""

    has_known_entity: Array
    """For each row, whether it is of an entity from training."""

    @property
    def n_rows(self) -> int:
        """The number of rows."""

    @property
    def widths(self) -> tuple[int, int]:
        """The numbers of numerical features and of indicator features."""

    def select_blocks(self, rows: Array) -> list[GeneratedRows]:
        """Return the input blocks of these rows, each with shape (rows, features)."""


def make_dataset(backend: Backend, blocks: Sequence[Array], **others: Array) -> Dataset:
    """Return the input `blocks`, followed by `others`."""
    arrays = {f"block {index}": block for index, block in enumerate(blocks)}
    return Dataset(backend, "float32", arrays | others)


def iter_member_outputs(
    module: PureModule, parameters: list[Array], data: Dataset
) -> Iterator[Array]:
    """Yield the logits on the host, in chunks with shape (members, rows, outputs)."""
    step = MemberOutputStep(module, device=data.backend.device)
    program = compile_for_dataset(step, data, is_replicated=True)
    member_count, output_count, _ = parameters[-1].shape
    row_limit = _MAX_OUTPUT_ELEMENTS // (member_count * output_count)
    for batches in data.iter_batches(_INFERENCE_BATCH_SIZE, row_limit=row_limit):
        batches.replica_count = member_count
        _, (outputs,) = program(parameters, batches)
        yield data.backend.to_numpy(outputs)


@dataclass
class Ensemble:
    """The parameters stay on the host, so that any backend can run them."""

    parameters: NamedArrays
    """Named as in `make_member_module`, with a leading member axis."""
    activation: Activation
    member_weights: Array
    """Shape (1, members), or (2, members) for new entities and known ones. Each row sums to 1."""

    @classmethod
    def join(cls, ensembles: Sequence[Ensemble]) -> Ensemble:
        """Return an ensemble with the members of all, and one row of weights for each."""
        first = ensembles[0]
        parameters = {
            name: np.concat([ensemble.parameters[name] for ensemble in ensembles])
            for name in first.parameters
        }
        weights = block_diag(*(ensemble.member_weights for ensemble in ensembles))
        return cls(parameters, first.activation, weights)

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}  # Without caches.

    @cached_property
    def _module(self) -> Sequential:
        shapes = {name: parameter.shape for name, parameter in self.parameters.items()}
        embedding_shape = EmbeddingShape(*shapes.get("0.projection", (0, 0, 0, 0))[1:])
        indicator_count = shapes.get("0.indicator_W", (0,))[-1]
        layer_sizes = tuple(shape[1] for name, shape in shapes.items() if name.endswith(".b"))
        return make_member_module(embedding_shape, indicator_count, layer_sizes, self.activation)

    def compute_outputs(self, backend: Backend, features: Features) -> Array:
        """Return the mean of the members' logits, in float64 with shape (rows, outputs)."""
        weight_indices = np.minimum(features.has_known_entity, len(self.member_weights) - 1)
        names = list(self._module.parameter_specs)
        outputs = np.empty((features.n_rows, self.parameters[names[-1]].shape[1]))
        with backend.current():
            for index in np.unique(weight_indices):
                rows, weights = np.flatnonzero(weight_indices == index), self.member_weights[index]
                members = np.flatnonzero(weights)
                parameters = [backend.asarray(self.parameters[name][members]) for name in names]
                data = make_dataset(backend, features.select_blocks(rows))
                chunks = iter_member_outputs(self._module, parameters, data)
                outputs[rows] = np.concat([weights[members] @ z.swapaxes(0, 1) for z in chunks])
        return outputs

    @cached_property
    def transposed_parameters(self) -> list[Array]:
        """With W transposed, one row's products add their terms in the order that a batch does."""
        names = self._module.parameter_specs
        return [np.ascontiguousarray(self.parameters[name].mT) for name in names]

    def trace_outputs(
        self, xp: Namespace, parameters: list[Array], blocks: list[Array], has_known_entity: Array
    ) -> Array:
        """As `compute_outputs`, on tracers of `transposed_parameters` and of the input blocks."""
        step = MemberOutputStep(self._module, device=None)

        def compute_member_outputs(transposed: list[Array]) -> Array:
            _, (outputs,) = step(xp, [parameter.mT for parameter in transposed], blocks, {})
            return outputs

        outputs = xp.astype(trace_map(compute_member_outputs, parameters), xp.float64)
        weights, *known_entity_weights = self.member_weights[:, :, None, None]
        if known_entity_weights:
            weights = xp.where(has_known_entity[:, None], *known_entity_weights, weights)
        return xp.sum(weights * outputs, axis=0)
