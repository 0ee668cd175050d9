"""From an ensemble's averaged outputs to predictions: the `head_` of a fitted tabular estimator.

A method that takes `xp` is a pure function of float64 arrays, and can be traced. It uses no
function that ONNX Runtime lacks in float64, such as sinh.

classification   calibrated probabilities
regression       means and quantiles, in the units of the targets
link             the scales on which skewed and nonnegative targets are learned
quantiles        a row's predictive distribution, from its quantile outputs
extrapolation    the effect of the trends on each row, and its variance
chunks           evaluation with NumPy, in bounded memory
"""

from polymlp.estimators.tabular.heads.classification import ClassificationHead
from polymlp.estimators.tabular.heads.regression import RegressionHead

__all__ = ["ClassificationHead", "RegressionHead"]
