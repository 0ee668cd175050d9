"""The modules of an ensemble member.

The input is a list of blocks with shape (features, samples): [scaled values, ranks] if the table
has numerical features, then [indicators] if it has one-hot features.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

from polymlp.activations import Activation, Identity
from polymlp.nn.containers import Sequential
from polymlp.nn.dense import Dense
from polymlp.nn.dropout import Dropout
from polymlp.nn.module import Context, NamedArrays, ParameterSpec, ParameterSpecs, PureModule
from polymlp.types import Array, Namespace

_BIAS_RATE, _FREQUENCY_RATE = 0.1, 0.03
_PROJECTION_RATE, _PROJECTION_DECAY = 0.14, 0.1
_SCALE_RATE = 6.0  # A feature's scale learns and decays fast, which suppresses useless columns.


class EmbeddingShape(NamedTuple):
    """Each numerical feature has this many basis functions, which are projected to channels."""

    feature_count: int
    channel_count: int
    basis_count: int


def compute_ramps(xp: Namespace, t: Array) -> tuple[Array, Array]:
    """Return t clipped to [−1, 1], and its derivative."""
    return xp.minimum(xp.maximum(t, -1.0), 1.0), xp.astype(xp.abs(t) < 1, t.dtype)


def compute_periodic_features(xp: Namespace, t: Array) -> tuple[Array, Array]:
    """Return two parabolas that approximate −sin 2πt at a lower cost, and their derivative."""
    r = t - xp.floor(t) - 0.5
    return r * (8 - 16 * xp.abs(r)), 8 - 32 * xp.abs(r)


@dataclass(frozen=True)
class NumericalEmbedding(PureModule):
    """Expands each numerical feature to channels, and maps those to the first layer's units.

    A channel is a linear combination of the scaled value, the rank and basis functions, which are
    ramps or periodic. Intermediate arrays have shape (features, functions or channels, samples).
    """

    n_out: int
    shape: EmbeddingShape
    weight_rate: float

    @property
    def parameter_specs(self) -> ParameterSpecs:
        count, channel_count, basis_count = self.shape
        return {
            "rank_weight": ParameterSpec((1, 1, 1), trainable=False),
            "is_piecewise_linear": ParameterSpec((1, 1, 1), trainable=False),
            "scaled_skip": ParameterSpec((1, channel_count, 1), trainable=False),
            "rank_skip": ParameterSpec((1, channel_count, 1), trainable=False),
            "frequency": _make_spec((count, basis_count, 1), _FREQUENCY_RATE, _FREQUENCY_RATE),
            "phase": _make_spec((count, basis_count, 1), _FREQUENCY_RATE / math.tau, 0.0),
            "projection": _make_spec(
                (count, channel_count, basis_count), _PROJECTION_RATE, _PROJECTION_DECAY
            ),
            "numerical_scale": _make_spec((count, channel_count, 1), _SCALE_RATE, _SCALE_RATE),
            "numerical_W": _make_spec((channel_count, self.n_out, count), self.weight_rate, 1.0),
        }

    def forward(
        self, xp: Namespace, parameters: NamedArrays, x: list[Array], context: Context
    ) -> tuple[Array, Any]:
        p = parameters
        scaled, rank = x[0][:, None, :], x[1][:, None, :]
        v = scaled + p["rank_weight"] * (rank - scaled)
        t = p["frequency"] * v + p["phase"]
        choices = zip(compute_ramps(xp, t), compute_periodic_features(xp, t))
        h, dh_dt = (xp.where(p["is_piecewise_linear"] > 0, *choice) for choice in choices)
        e = p["projection"] @ h + p["scaled_skip"] * scaled + p["rank_skip"] * rank
        a = _swap_features_and_channels(xp, p["numerical_scale"] * e)
        z = xp.sum(p["numerical_W"] @ a, axis=0)
        return z, (v, h, dh_dt, e, a)

    def backward(
        self,
        xp: Namespace,
        parameters: NamedArrays,
        saved: Any,
        g: Array,
        needs_input_gradient: bool,
    ) -> tuple[None, NamedArrays]:
        p = parameters
        v, h, dh_dt, e, a = saved
        da = _swap_features_and_channels(xp, p["numerical_W"].mT @ g)
        de = p["numerical_scale"] * da
        dt = (p["projection"].mT @ de) * dh_dt
        return None, {
            "numerical_W": g @ a.mT,
            "numerical_scale": xp.sum(da * e, axis=-1, keepdims=True),
            "projection": de @ h.mT,
            "frequency": xp.sum(dt * v, axis=-1, keepdims=True),
            "phase": xp.sum(dt, axis=-1, keepdims=True),
        }


def _swap_features_and_channels(xp: Namespace, a: Array) -> Array:
    """With channels outside features, each channel is one matrix product."""
    return xp.permute_dims(a, (1, 0, 2))


@dataclass(frozen=True)
class IndicatorEmbedding(PureModule):
    """Gives each one-hot feature a column of W, and a learned scale on that column."""

    n_out: int
    feature_count: int
    weight_rate: float

    @property
    def parameter_specs(self) -> ParameterSpecs:
        return {
            "indicator_scale": _make_spec((1, self.feature_count), _SCALE_RATE, _SCALE_RATE),
            "indicator_W": _make_spec((self.n_out, self.feature_count), self.weight_rate, 1.0),
        }

    def forward(
        self, xp: Namespace, parameters: NamedArrays, x: list[Array], context: Context
    ) -> tuple[Array, Array]:
        indicators = x[-1]
        scaled = parameters["indicator_scale"].mT * indicators  # For one row, W is far larger.
        return parameters["indicator_W"] @ scaled, indicators

    def backward(
        self,
        xp: Namespace,
        parameters: NamedArrays,
        saved: Array,
        g: Array,
        needs_input_gradient: bool,
    ) -> tuple[None, NamedArrays]:
        d_scaled_W = g @ saved.mT
        dW = d_scaled_W * parameters["indicator_scale"]
        d_scale = xp.sum(d_scaled_W * parameters["indicator_W"], axis=0, keepdims=True)
        return None, {"indicator_W": dW, "indicator_scale": d_scale}


@dataclass(frozen=True)
class InputLayer(PureModule):
    """a = f(b + the sum of the embeddings)."""

    n_out: int
    embeddings: tuple[PureModule, ...]
    f: Activation

    @cached_property
    def parameter_specs(self) -> ParameterSpecs:
        specs = {"b": _make_spec((self.n_out, 1), _BIAS_RATE, 0.0)}
        for embedding in self.embeddings:
            specs |= embedding.parameter_specs
        return specs

    def forward(
        self, xp: Namespace, parameters: NamedArrays, x: list[Array], context: Context
    ) -> tuple[Array, Any]:
        terms, saved = zip(*(e.forward(xp, parameters, x, context) for e in self.embeddings))
        z = sum(terms, parameters["b"])
        a = self.f(xp, z)
        return a, (z, a, saved)

    def backward(
        self,
        xp: Namespace,
        parameters: NamedArrays,
        saved: Any,
        g: Array,
        needs_input_gradient: bool,
    ) -> tuple[None, NamedArrays]:
        z, a, saved_by_embedding = saved
        δ = self.f.delta(xp, g, z, a)
        gradients = {"b": xp.sum(δ, axis=-1, keepdims=True)}
        for embedding, embedding_saved in zip(self.embeddings, saved_by_embedding):
            gradients |= embedding.backward(xp, parameters, embedding_saved, δ, False)[1]
        return None, gradients


class RateScaledDense(Dense):
    """W's learning rate falls with `n_in`, so that a step changes z equally at any width."""

    @property
    def parameter_specs(self) -> ParameterSpecs:
        return {
            "W": _make_spec((self.n_out, self.n_in), self.n_in**-0.5, 1.0),
            "b": _make_spec((self.n_out, 1), _BIAS_RATE, 0.0),
        }


def _make_spec(shape: tuple[int, ...], rate_scale: float, decay_scale: float) -> ParameterSpec:
    return ParameterSpec(shape, learning_rate_scale=rate_scale, weight_decay_scale=decay_scale)


def make_member_module(
    shape: EmbeddingShape, indicator_count: int, layer_sizes: tuple[int, ...], f: Activation
) -> Sequential:
    """Return the module from input blocks to logits. `layer_sizes` ends with the output count."""
    width = layer_sizes[0]
    weight_rate = (shape.channel_count * shape.feature_count + indicator_count) ** -0.5
    embeddings: list[PureModule] = []
    if shape.feature_count:
        embeddings.append(NumericalEmbedding(width, shape, weight_rate))
    if indicator_count:
        embeddings.append(IndicatorEmbedding(width, indicator_count, weight_rate))
    children: list[tuple[str, PureModule]] = [("0", InputLayer(width, tuple(embeddings), f))]
    for index, (n_in, n_out) in enumerate(pairwise(layer_sizes), 1):
        dropout = Dropout(f"dropout{index - 1}")
        is_last = index == len(layer_sizes) - 1
        dense = RateScaledDense(n_out, n_in, Identity() if is_last else f)
        children += (dropout.name, dropout), (str(index), dense)
    return Sequential(tuple(children))


def get_dropout_modules(module: Sequential) -> list[Dropout]:
    return [child for _, child in module.children if isinstance(child, Dropout)]
