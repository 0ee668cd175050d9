"""Activation functions, each beside its derivative.

`xp` is the array API namespace. The pre-activations `z`, the activations `a` and the gradients `g`
and δ have shape (units, samples).
"""

import math
from dataclasses import dataclass

from array_api_compat import device as get_device

from polymlp.argument_checks import get_choice
from polymlp.autodiff import compute_vjp
from polymlp.types import Array, Namespace


class Activation:
    """An activation function, a = f(z).

    To define one, subclass this and implement `__call__(xp, z)` with the functions of the array
    API namespace `xp`. Arrays have shape (units, samples). Unless you also implement `derivative`
    or `delta`, they come from automatic differentiation.
    """

    rectifier = False
    """Whether f(z) is near z for z > 0 and near 0 for z < 0. Initialization depends on it."""

    @property
    def name(self) -> str:
        return type(self).__name__.lower()

    def __call__(self, xp: Namespace, z: Array) -> Array:
        """Return a = f(z), with the shape of `z`."""
        raise NotImplementedError(f"{type(self).__name__} must define __call__(self, xp, z)")

    def derivative(self, xp: Namespace, z: Array, a: Array) -> Array:
        """Return the elementwise derivative f'(z), as a scalar or with the shape of `z`.

        Args:
            xp: the array API namespace.
            z: the pre-activations, with shape (units, samples).
            a: the activations f(z), with the same shape.
        """
        return compute_vjp(xp, self, None, z)

    def delta(self, xp: Namespace, g: Array, z: Array, a: Array) -> Array:
        """Return δ = ∂L/∂z. Override this instead of `derivative` if f is not elementwise.

        Args:
            xp: the array API namespace.
            g: the gradient ∂L/∂a, with shape (units, samples).
            z: the pre-activations, with the same shape.
            a: the activations f(z), with the same shape.
        """
        if getattr(self.derivative, "__func__", None) is Activation.derivative:
            return compute_vjp(xp, self, g, z)  # Valid also if f is not elementwise.
        return g * self.derivative(xp, z, a)


@dataclass(frozen=True)
class Identity(Activation):
    """f(z) = z."""

    def __call__(self, xp: Namespace, z: Array) -> Array:
        return z

    def derivative(self, xp: Namespace, z: Array, a: Array) -> Array:
        return 1.0

    def delta(self, xp: Namespace, g: Array, z: Array, a: Array) -> Array:
        # Skip the multiplication by 1, except in a subclass, which can override `derivative`.
        return g if type(self) is Identity else super().delta(xp, g, z, a)


@dataclass(frozen=True)
class ReLU(Activation):
    """f(z) = max(z, 0)."""

    rectifier = True

    def __call__(self, xp: Namespace, z: Array) -> Array:
        return xp.maximum(z, 0.0)

    def derivative(self, xp: Namespace, z: Array, a: Array) -> Array:
        return xp.astype(a > 0, a.dtype)  # Uses a, so that z need not be stored.


@dataclass(frozen=True)
class LeakyReLU(Activation):
    """f(z) = z for z > 0, and `slope`·z otherwise."""

    slope: float = 0.01
    name = "leaky_relu"
    rectifier = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "slope", float(self.slope))

    def __call__(self, xp: Namespace, z: Array) -> Array:
        return xp.where(z > 0, z, self.slope * z)

    def derivative(self, xp: Namespace, z: Array, a: Array) -> Array:
        return xp.where(z > 0, xp.ones_like(z), self.slope)


def sigmoid(xp: Namespace, z: Array) -> Array:
    """Return σ(z) = 1 / (1 + exp(−z))."""
    e = xp.exp(-xp.abs(z))  # At most 1, so it cannot overflow.
    return xp.where(z >= 0, 1.0, e) / (1 + e)


@dataclass(frozen=True)
class Sigmoid(Activation):
    """f(z) = σ(z) = 1 / (1 + exp(−z))."""

    def __call__(self, xp: Namespace, z: Array) -> Array:
        return sigmoid(xp, z)

    def derivative(self, xp: Namespace, z: Array, a: Array) -> Array:
        return a * (1 - a)


@dataclass(frozen=True)
class Tanh(Activation):
    """f(z) = tanh z."""

    def __call__(self, xp: Namespace, z: Array) -> Array:
        return xp.tanh(z)

    def derivative(self, xp: Namespace, z: Array, a: Array) -> Array:
        return 1 - a * a


def softmax(xp: Namespace, z: Array) -> tuple[Array, Array, Array]:
    """Return softmax(z), `shifted` and `total`, where log softmax(z) = shifted − log total.

    `total` has shape (1, samples). The other two have the shape of `z`.
    """
    shifted = z - xp.max(z, axis=0, keepdims=True)  # At most 0, so exp cannot overflow.
    e = xp.exp(shifted)
    total = xp.sum(e, axis=0, keepdims=True)
    return e * (1 / total), shifted, total


@dataclass(frozen=True)
class Softmax(Activation):
    """f(z) = exp z / Σ exp z, where the sum is over the units of each sample."""

    def __call__(self, xp: Namespace, z: Array) -> Array:
        a, _, _ = softmax(xp, z)
        return a

    def delta(self, xp: Namespace, g: Array, z: Array, a: Array) -> Array:
        return a * (g - xp.sum(g * a, axis=0, keepdims=True))


@dataclass(frozen=True)
class SiLU(Activation):
    """f(z) = z·σ(z)."""

    rectifier = True

    def __call__(self, xp: Namespace, z: Array) -> Array:
        return z * sigmoid(xp, z)

    def derivative(self, xp: Namespace, z: Array, a: Array) -> Array:
        s = sigmoid(xp, z)
        return s + a * (1 - s)


@dataclass(frozen=True)
class GELU(Activation):
    """The tanh approximation of GELU: f(z) = z·(1 + tanh u) / 2 = z·σ(2u).

    Here u = √(2/π)·(z + 0.044715 z³).
    """

    rectifier = True
    _LINEAR_COEFFICIENT = 2 * math.sqrt(2 / math.pi)  # Of z in 2u.
    _CUBIC_COEFFICIENT = _LINEAR_COEFFICIENT * 0.044715  # Of z³ in 2u.

    def __call__(self, xp: Namespace, z: Array) -> Array:
        s, _ = self._compute_gate(xp, z)
        return z * s

    def derivative(self, xp: Namespace, z: Array, a: Array) -> Array:
        s, z_squared = self._compute_gate(xp, z)
        c1, c3 = self._LINEAR_COEFFICIENT, self._CUBIC_COEFFICIENT
        return s + a * (1 - s) * (c1 + 3 * c3 * z_squared)

    def _compute_gate(self, xp: Namespace, z: Array) -> tuple[Array, Array]:
        """Return σ(2u) and z²."""
        # σ saturates outside this range, and z³ could overflow.
        z = xp.minimum(xp.maximum(z, -30.0), 30.0)
        z_squared = z * z
        c1, c3 = self._LINEAR_COEFFICIENT, self._CUBIC_COEFFICIENT
        return sigmoid(xp, z * (c1 + c3 * z_squared)), z_squared


@dataclass(frozen=True)
class SELU(Activation):
    """f(z) = λ·z for z > 0, and λ·α·(exp z − 1) otherwise, with λ ≈ 1.0507 and α ≈ 1.6733."""

    _LAMBDA = 1.0507009873554805
    _LAMBDA_ALPHA = _LAMBDA * 1.6732632423543772

    def __call__(self, xp: Namespace, z: Array) -> Array:
        positive_branch = self._LAMBDA * z
        negative_branch = self._LAMBDA_ALPHA * xp.expm1(xp.minimum(z, 0.0))
        return xp.where(z > 0, positive_branch, negative_branch)

    def derivative(self, xp: Namespace, z: Array, a: Array) -> Array:
        return xp.where(a > 0, self._LAMBDA, a + self._LAMBDA_ALPHA)


@dataclass(frozen=True)
class Mish(Activation):
    """f(z) = z·tanh(log(1 + exp z))."""

    rectifier = True

    def __call__(self, xp: Namespace, z: Array) -> Array:
        t, _ = self._compute_gate(xp, z)
        return z * t

    def derivative(self, xp: Namespace, z: Array, a: Array) -> Array:
        t, e = self._compute_gate(xp, z)
        return t + z * (1 - t * t) * (e / (1 + e))

    def _compute_gate(self, xp: Namespace, z: Array) -> tuple[Array, Array]:
        """Return t = tanh(log(1 + e)) and e = exp z, from t = n / (n + 2) with n = e·(e + 2)."""
        e = xp.exp(xp.minimum(z, 20.0))  # t rounds to 1 for larger z.
        n = e * (e + 2)
        return n / (n + 2), e


def softplus(xp: Namespace, z: Array) -> Array:
    """Return log(1 + exp z), in a form that cannot overflow."""
    return xp.maximum(z, 0.0) + xp.log1p(xp.exp(-xp.abs(z)))


@dataclass(frozen=True)
class Softplus(Activation):
    """f(z) = log(1 + exp z)."""

    rectifier = True

    def __call__(self, xp: Namespace, z: Array) -> Array:
        return softplus(xp, z)

    def derivative(self, xp: Namespace, z: Array, a: Array) -> Array:
        return sigmoid(xp, z)


@dataclass(frozen=True)
class Sine(Activation):
    """f(z) = sin z. A layer with it gets SIREN's initial weights."""

    def __call__(self, xp: Namespace, z: Array) -> Array:
        return xp.sin(z)

    def derivative(self, xp: Namespace, z: Array, a: Array) -> Array:
        return xp.cos(z)


@dataclass(frozen=True)
class Exp(Activation):
    """f(z) = exp z. It is the output activation for the Poisson, gamma and Tweedie losses."""

    def __call__(self, xp: Namespace, z: Array) -> Array:
        return xp.exp(z)

    def derivative(self, xp: Namespace, z: Array, a: Array) -> Array:
        return a


@dataclass(frozen=True)
class Sort(Activation):
    """f(z) is each sample's z in increasing order. It is an output activation for quantiles."""

    def __call__(self, xp: Namespace, z: Array) -> Array:
        return xp.sum(_compute_sorting_matrix(xp, z) * z[None, :, :], axis=1)  # P @ z

    def delta(self, xp: Namespace, g: Array, z: Array, a: Array) -> Array:
        return xp.sum(_compute_sorting_matrix(xp, z) * g[:, None, :], axis=0)  # Pᵀ @ g


def _compute_sorting_matrix(xp: Namespace, z: Array) -> Array:
    """Return P, with shape (units, units, samples): 1 at [r, i] if z[i] has rank r, and else 0."""
    indices = xp.arange(z.shape[0], dtype=z.dtype, device=get_device(z))
    rows, columns = indices[:, None, None], indices[None, :, None]
    row_z, column_z = z[:, None, :], z[None, :, :]
    precedes = (row_z < column_z) | ((row_z == column_z) & (rows < columns))
    ranks = xp.sum(xp.astype(precedes, z.dtype), axis=0, keepdims=True)
    return xp.astype(ranks == rows, z.dtype)


_BUILTIN_CLASSES = (
    Identity,
    ReLU,
    LeakyReLU,
    Sigmoid,
    Tanh,
    Softmax,
    SiLU,
    GELU,
    SELU,
    Mish,
    Softplus,
    Sine,
)
ACTIVATIONS: dict[str, Activation] = {cls().name: cls() for cls in _BUILTIN_CLASSES}


@dataclass(frozen=True)
class ValidatedActivation(Activation):
    """Wraps a custom activation, checks the shape of its results and casts them to z's dtype."""

    inner: Activation

    def __call__(self, xp: Namespace, z: Array) -> Array:
        return self._check_result(xp, self.inner(xp, z), z)

    def delta(self, xp: Namespace, g: Array, z: Array, a: Array) -> Array:
        return self._check_result(xp, self.inner.delta(xp, g, z, a), z)

    def _check_result(self, xp: Namespace, result: Array, z: Array) -> Array:
        shape = getattr(result, "shape", None)
        if shape != z.shape:
            raise ValueError(
                f"{self.inner.name} must return an array with shape {z.shape}, not {shape}"
            )
        return xp.astype(result, z.dtype, copy=False)


def is_builtin_activation(f: Activation) -> bool:
    """Return whether `f` is an instance of a built-in class, and not of a subclass."""
    return type(f) in _BUILTIN_CLASSES or type(f) in (Exp, Sort)


def wrap_custom_activation(f: Activation) -> Activation:
    """Return `f` if it is a built-in activation, and otherwise a wrapper that validates it."""
    return f if is_builtin_activation(f) else ValidatedActivation(f)


def unwrap_activation(f: Activation) -> Activation:
    """Return the activation that `wrap_custom_activation` turned into `f`."""
    return f.inner if isinstance(f, ValidatedActivation) else f


def get_activation(activation: str | Activation) -> Activation:
    """Return the built-in activation with the name `activation`, or an instance unchanged."""
    if isinstance(activation, Activation):
        return activation
    return get_choice("activation", activation, {**ACTIVATIONS, "exp": Exp(), "sort": Sort()})
