"""The stages between backpropagation and the optimizer's update.

A transform sees all the parameters and gradients of a step. It may update them in place, and must
be valid on flattened arrays that join parameters with equal specs: see `packing.py`.
"""

import operator
from dataclasses import dataclass
from functools import reduce
from typing import Protocol

from polymlp.nn.module import NamedArrays, ParameterSpecs
from polymlp.programs import Exchange
from polymlp.types import Array, Namespace, Scalars

_NORM_EPSILON = 1e-6  # As in PyTorch.


class GradientTransform(Protocol):
    def apply(
        self,
        xp: Namespace,
        specs: ParameterSpecs,
        parameters: NamedArrays,
        gradients: NamedArrays,
        scalars: Scalars,
    ) -> None:
        """Replace or update entries of `gradients` or of `parameters`."""


@dataclass(frozen=True)
class AllReduce:
    """Sums the gradients over the ranks of a data-parallel fit."""

    exchange: Exchange

    def apply(
        self,
        xp: Namespace,
        specs: ParameterSpecs,
        parameters: NamedArrays,
        gradients: NamedArrays,
        scalars: Scalars,
    ) -> None:
        # A compiler's namespace has its own function, which calls out of the generated code.
        all_reduce = getattr(xp, "exchange", self.exchange)
        totals = all_reduce(list(gradients.values()))
        gradients.update(zip(list(gradients), totals))


@dataclass(frozen=True)
class L2Penalty:
    """Adds the gradient of l2 ‖p‖² / 2, where l2 is the scalar "l2"."""

    def apply(
        self,
        xp: Namespace,
        specs: ParameterSpecs,
        parameters: NamedArrays,
        gradients: NamedArrays,
        scalars: Scalars,
    ) -> None:
        for name in gradients:
            if scale := specs[name].weight_decay_scale:
                gradients[name] += scale_scalar(scalars["l2"], scale) * parameters[name]


@dataclass(frozen=True)
class ClipByGlobalNorm:
    """Scales all gradients by one factor, so that their joint norm is at most "max_grad_norm"."""

    def apply(
        self,
        xp: Namespace,
        specs: ParameterSpecs,
        parameters: NamedArrays,
        gradients: NamedArrays,
        scalars: Scalars,
    ) -> None:
        squared_norm = reduce(operator.add, (xp.sum(g * g) for g in gradients.values()))
        ratio = scalars["max_grad_norm"] / (xp.sqrt(squared_norm) + _NORM_EPSILON)
        # An overflowing norm would give a ratio of 0, and silently stop training. NaN reports it.
        scale = xp.minimum(ratio, 1.0) + 0 * squared_norm
        for name in gradients:
            gradients[name] *= scale


@dataclass(frozen=True)
class WeightDecay:
    """Shrinks p by the fraction "weight_decay", a scalar that includes the learning rate."""

    def apply(
        self,
        xp: Namespace,
        specs: ParameterSpecs,
        parameters: NamedArrays,
        gradients: NamedArrays,
        scalars: Scalars,
    ) -> None:
        for name in gradients:
            if scale := specs[name].weight_decay_scale:
                parameters[name] *= 1 - scale_scalar(scalars["weight_decay"], scale)


def scale_scalar(scalar: Array, scale: float) -> Array:
    """Return `scalar * scale`, without an operation for the usual scale of 1."""
    return scalar if scale == 1 else scalar * scale
