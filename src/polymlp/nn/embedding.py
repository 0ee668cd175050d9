"""The embedding: a table lookup, forward and backward."""

from dataclasses import dataclass
from typing import NamedTuple

from polymlp.nn.module import Context, NamedArrays, ParameterSpec, ParameterSpecs, PureModule
from polymlp.scatter import scatter_add
from polymlp.types import Array, Namespace


class EmbeddingActivations(NamedTuple):
    levels: Array
    """The row of W that each sample read, as int32. It is 0 for an invalid code."""
    y: Array


@dataclass(frozen=True)
class Embedding(PureModule):
    """Replaces row `column` of x, an integer code, with the `n_out` values of W[code].

    A code that is not an integer from 0 to `n_levels - 1` gives `n_out` NaN values.
    """

    n_out: int
    n_levels: int
    column: int
    trainable: bool = True

    @property
    def parameter_specs(self) -> ParameterSpecs:
        return {"W": ParameterSpec((self.n_levels, self.n_out), trainable=self.trainable)}

    def forward(
        self, xp: Namespace, parameters: NamedArrays, x: Array, context: Context
    ) -> tuple[Array, EmbeddingActivations]:
        codes = x[self.column, :]
        is_valid = (codes >= 0) & (codes < self.n_levels) & (xp.floor(codes) == codes)
        levels = xp.astype(xp.where(is_valid, codes, 0.0), xp.int32)
        values = xp.where(is_valid, xp.take(parameters["W"], levels, axis=0).mT, xp.nan)
        y = _replace_rows(xp, x, self.column, 1, values)
        return y, EmbeddingActivations(levels, y)

    def backward(
        self,
        xp: Namespace,
        parameters: NamedArrays,
        saved: EmbeddingActivations,
        g: Array,
        needs_input_gradient: bool,
    ) -> tuple[Array | None, NamedArrays]:
        δ = g[self.column : self.column + self.n_out, :]
        gradients = {}
        if self.trainable:
            gradients["W"] = scatter_add(xp, δ.mT, saved.levels[:, None], self.n_levels, axis=0)
        if not needs_input_gradient:
            return None, gradients
        return _replace_rows(xp, g, self.column, self.n_out, xp.zeros_like(δ[:1, :])), gradients


def _replace_rows(xp: Namespace, x: Array, start: int, row_count: int, new_rows: Array) -> Array:
    stop = start + row_count
    trailing_rows = [x[stop:, :]] if stop < x.shape[0] else []  # The standard has no x[n:].
    return xp.concat([x[:start, :], new_rows, *trailing_rows], axis=0)
