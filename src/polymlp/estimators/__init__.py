"""The scikit-learn estimators.

mlp/                     `MLPClassifier` and `MLPRegressor`
tabular/                 `TabularClassifier` and `TabularRegressor`, for raw tables
validation               reading X, y and sample weights; `feature_names` matches a table's columns
statistics, scaling      standardization of columns
outliers, input_limits   detecting and clipping outliers; `column_sampling` copies what they inspect
rounding_noise           detecting columns of rounding errors
grouping/                detecting related rows, and splitting rows for validation
rollback                 undoing a failed `fit`
"""

from polymlp.estimators.mlp.classifier import MLPClassifier
from polymlp.estimators.mlp.regressor import MLPRegressor
from polymlp.estimators.tabular.classifier import TabularClassifier
from polymlp.estimators.tabular.regressor import TabularRegressor

__all__ = ["MLPClassifier", "MLPRegressor", "TabularClassifier", "TabularRegressor"]
