"""The equations of a dense layer. Samples are columns.

Every backend, compiled or not, runs these lines. `nn/dense.py` puts them in order.

    z = W @ x + b        a = f(z)
    δ = g * f'(z)        dW = δ @ xᵀ        db = Σ δ        dx = Wᵀ @ δ

g is ∂L/∂a, and δ is ∂L/∂z. f and f' are in `activations.py`.
"""

from polymlp.types import Array, Namespace


def affine(W: Array, b: Array, x: Array) -> Array:
    """z, with shape (outputs, samples). W is (outputs, inputs), and b is (outputs, 1)."""
    return W @ x + b


def parameter_gradients(xp: Namespace, δ: Array, x: Array) -> tuple[Array, Array]:
    """∂L/∂W and ∂L/∂b, summed over the samples."""
    dW = δ @ x.mT
    db = xp.sum(δ, axis=-1, keepdims=True)
    return dW, db


def input_gradient(W: Array, δ: Array) -> Array:
    """∂L/∂x, which is the previous layer's g."""
    return W.mT @ δ
