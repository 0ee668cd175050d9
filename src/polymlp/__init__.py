"""Multilayer perceptrons, written once against the array API and compiled for speed."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from polymlp import activations, losses, schedules
from polymlp.activations import Activation
from polymlp.backend import Backend
from polymlp.errors import BackendUnavailableError, DivergenceError
from polymlp.gradient_check import check_gradients
from polymlp.io.api import export_onnx, from_torch, load, to_torch
from polymlp.layers.builtin import Dropout, Embedding, FourierFeatures, LayerNorm, Residual
from polymlp.layers.custom import Module
from polymlp.layers.dense import Layer
from polymlp.losses import Loss
from polymlp.network import Network
from polymlp.optimizers import LBFGS, SGD, Adam, Muon
from polymlp.perceptron import Perceptron
from polymlp.plotting import plot_decision_regions, plot_feature_importances
from polymlp.replicas import PerNetwork, fit_networks
from polymlp.runtime.registry import available_backends, get_backend
from polymlp.training.history import History

if TYPE_CHECKING:
    from polymlp.estimators import MLPClassifier, MLPRegressor, TabularClassifier, TabularRegressor

__all__ = [
    "LBFGS",
    "SGD",
    "Activation",
    "Adam",
    "Backend",
    "BackendUnavailableError",
    "DivergenceError",
    "Dropout",
    "Embedding",
    "FourierFeatures",
    "History",
    "Layer",
    "LayerNorm",
    "Loss",
    "MLPClassifier",
    "MLPRegressor",
    "Module",
    "Muon",
    "Network",
    "PerNetwork",
    "Perceptron",
    "Residual",
    "TabularClassifier",
    "TabularRegressor",
    "activations",
    "available_backends",
    "check_gradients",
    "export_onnx",
    "fit_networks",
    "from_torch",
    "get_backend",
    "load",
    "losses",
    "plot_decision_regions",
    "plot_feature_importances",
    "schedules",
    "to_torch",
]


def __getattr__(name: str) -> Any:
    """Import the estimators on first use, because scikit-learn is slow to import."""
    if name in __all__:
        return getattr(import_module("polymlp.estimators"), name)
    raise AttributeError(f"module 'polymlp' has no attribute {name!r}")
