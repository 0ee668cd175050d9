"""The initial parameters of an ensemble."""

import numpy as np

from polymlp.ensemble.members import Member
from polymlp.nn.module import NamedArrays, ParameterSpecs, PureModule
from polymlp.types import Array

# The approximate variance that one feature adds to the first z, with unit weights.
_NUMERICAL_VARIANCE, _INDICATOR_VARIANCE = 0.6, 0.15
_RANK_SKIP_WEIGHT = 0.6
_RANK_RANGE = 4  # The ranks span −2 to 2.


def initialize_parameters(
    module: PureModule, members: list[Member], output_bias: Array
) -> NamedArrays:
    """Return the parameters of `make_member_module`, in float32, with a leading member axis."""
    specs = module.parameter_specs
    values = [_initialize_member(specs, member, output_bias) for member in members]
    return {
        name: np.array([np.broadcast_to(p[name], spec.shape) for p in values], np.float32)
        for name, spec in specs.items()
    }


def _initialize_member(specs: ParameterSpecs, member: Member, output_bias: Array) -> NamedArrays:
    rng = member.rng
    p: NamedArrays = {name: rng.standard_normal(s.shape, np.float32) for name, s in specs.items()}
    numerical_count = p["0.numerical_W"].shape[-1] if "0.numerical_W" in p else 0
    indicator_count = p["0.indicator_W"].shape[-1] if "0.indicator_W" in p else 0
    variance = _NUMERICAL_VARIANCE * numerical_count + _INDICATOR_VARIANCE * indicator_count
    if numerical_count:
        p |= _initialize_embedding(member, *p["0.projection"].shape)
        p["0.numerical_W"] *= variance**-0.5
    if indicator_count:
        p["0.indicator_scale"] = 1
        p["0.indicator_W"] *= variance**-0.5
    *hidden_names, output_name = (name for name in specs if name.endswith(".W"))
    for name in hidden_names:
        p[name] *= (2 / p[name].shape[1]) ** 0.5
    # Start from the best constant prediction.
    return p | {output_name: 0, output_name.replace("W", "b"): output_bias[:, None]}


def _initialize_embedding(
    member: Member, feature_count: int, channel_count: int, basis_count: int
) -> NamedArrays:
    kind, rng = member.kind, member.rng
    if kind.basis == "ramps":  # The ramps tile the ranks, with a random shift for each feature.
        bins = np.arange(basis_count)[:, None] + rng.random((feature_count, 1, 1))
        centers = _RANK_RANGE * (bins / basis_count - 0.5)
        frequency: Array = kind.frequency
        phase = -frequency * centers
    else:
        frequency = rng.normal(0, kind.frequency, (feature_count, basis_count, 1))
        phase = rng.random((feature_count, basis_count, 1))
    projection = rng.uniform(-0.5, 0.5, (feature_count, channel_count, basis_count))
    channels = np.arange(channel_count)[:, None]
    return {
        "0.is_piecewise_linear": kind.basis == "ramps",
        "0.rank_weight": kind.basis != "value waves",
        "0.scaled_skip": channels == 0,
        "0.rank_skip": _RANK_SKIP_WEIGHT * (channels == 1),
        "0.frequency": frequency,
        "0.phase": phase,
        "0.projection": projection / basis_count**0.5,
        "0.numerical_scale": 1,
    }
