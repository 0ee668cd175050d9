"""Conversion of a fitted MLP estimator to a PyTorch module that works in raw units."""

from typing import Any

import torch
from torch import nn

from polymlp.estimators.input_limits import impute_distant_values
from polymlp.estimators.mlp.base import BaseMLP
from polymlp.estimators.mlp.prediction import get_predictor
from polymlp.estimators.scaling import Scaling, standardize, unstandardize
from polymlp.io.pytorch import convert_to_sequential


class ScalingModule(nn.Module):  # type: ignore[misc]
    """The arrays of a `Scaling` as buffers, which follow `to` and are not trained."""

    def __init__(self, scaling: Scaling, dtype: str) -> None:
        super().__init__()
        arrays = {"offset": scaling.offset, "scale": scaling.scale}
        if limits := scaling.limits:
            arrays |= {"lower": limits.lower, "upper": limits.upper}
        for name, array in arrays.items():
            self.register_buffer(name, torch.tensor(array, dtype=getattr(torch, dtype)))
        self.register_buffer("may_be_noise", torch.tensor(limits.may_be_noise) if limits else None)


class InputScaling(ScalingModule):
    """`Scaling.transform`, with the result in the network's dtype."""

    def forward(self, X: Any) -> Any:
        has_limits = self.may_be_noise is not None
        if has_limits:
            X = torch.clamp(X, self.lower, self.upper)
        z_scores = standardize(X, self.offset, self.scale)
        if has_limits:
            z_scores = impute_distant_values(X, z_scores, self.may_be_noise)
        return z_scores.to(self.scale.dtype)


class OutputScaling(ScalingModule):
    """`Scaling.inverse_transform`."""

    def forward(self, outputs: Any) -> Any:
        return unstandardize(outputs, self.offset, self.scale)


def convert_estimator(estimator: Any) -> Any:
    """Return a `torch.nn.Sequential` that computes `predict_proba`, or a regressor's `predict`."""
    if not isinstance(estimator, BaseMLP):
        raise ValueError(
            f"to_torch takes a Network or an MLP estimator, not a {type(estimator).__name__}"
        )
    predictor = get_predictor(estimator)
    network = predictor.network
    module = nn.Sequential()
    module.add_module("input_scaling", InputScaling(predictor.x_scaling, network.dtype))
    module.add_module("network", convert_to_sequential(network))
    if scaling := predictor.output_scaling:
        module.add_module("output_scaling", OutputScaling(scaling, predictor.output_dtype))
    if predictor.has_flat_output:
        module.add_module("flatten", nn.Flatten(-2))
    return module.eval()
