"""The base class of all modules."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from polymlp.types import Array, Namespace, Scalars

type NamedArrays = dict[str, Array]
type ParameterSpecs = Mapping[str, ParameterSpec]


@dataclass(frozen=True)
class ParameterSpec:
    """The shape of a parameter, and how training treats it."""

    shape: tuple[int, ...]
    trainable: bool = True
    """If False, the parameter has no gradient and no optimizer state."""
    learning_rate_scale: float = 1.0
    weight_decay_scale: float = 1.0
    """The factor on weight decay and on the L2 penalty."""
    is_dense_weight: bool = False
    """Whether it is the W of a dense layer. Muon updates all of those but the first and last."""


class Context(NamedTuple):
    """What a forward pass may depend on, other than its parameters and its input."""

    device: Any
    scalars: Scalars
    """The values for this step, such as dropout keys."""
    is_training: bool = False


class PureModule(ABC):
    """A function of named parameters, written over an array API namespace `xp`.

    A module holds no arrays and never changes, so a step can be compiled once for all equal
    modules. Subclasses are frozen dataclasses. Samples are on the last axis.
    """

    @property
    def parameter_specs(self) -> ParameterSpecs:
        """The parameters that `forward` reads, in the order in which they are stored."""
        return {}

    @property
    def parameter_count(self) -> int:
        return sum(math.prod(spec.shape) for spec in self.parameter_specs.values())

    @cached_property
    def is_trainable(self) -> bool:
        """Whether any parameter is. A module with such parameters has a field `trainable`."""
        return any(spec.trainable for spec in self.parameter_specs.values())

    @property
    def reveals_nonfinite_input(self) -> bool:
        """Whether a NaN or infinite input always makes the gradient of a parameter non-finite."""
        return False

    @property
    def is_immutable(self) -> bool:
        """False if the module calls a user's function, which may change between calls."""
        return True

    @abstractmethod
    def forward(
        self, xp: Namespace, parameters: NamedArrays, x: Any, context: Context
    ) -> tuple[Array, Any]:
        """Return the output, and the intermediate values that `backward` needs."""

    @abstractmethod
    def backward(
        self,
        xp: Namespace,
        parameters: NamedArrays,
        saved: Any,
        g: Array,
        needs_input_gradient: bool,
    ) -> tuple[Array | None, NamedArrays]:
        """Return ∂L/∂x and the gradients of the trainable parameters, from g = ∂L/∂output.

        `saved` comes from `forward`. ∂L/∂x may be None unless `needs_input_gradient`. The caller
        may overwrite the parameters' gradients.
        """
