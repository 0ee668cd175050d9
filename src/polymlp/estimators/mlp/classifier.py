"""`MLPClassifier`."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import numpy as np
from scipy.special import entr
from sklearn.base import ClassifierMixin
from sklearn.metrics import accuracy_score
from sklearn.utils.class_weight import compute_class_weight, compute_sample_weight
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import check_classification_targets, type_of_target, unique_labels

from polymlp.activations import Activation
from polymlp.data.labels import check_class_labels
from polymlp.data.table_conversion import convert_targets
from polymlp.data.validation import get_namespace, is_device_array, to_ndarray
from polymlp.estimators.mlp.base import BaseMLP
from polymlp.estimators.mlp.parameters import check_supports_partial_fit
from polymlp.estimators.validation import (
    RawData,
    ValidatedData,
    check_has_network,
    to_dense_targets,
    to_host,
)
from polymlp.losses import CrossEntropy, Loss
from polymlp.runtime.registry import get_backend_for_array
from polymlp.steps import LogitsStep, PredictStep
from polymlp.types import Array, Namespace


@dataclass(eq=False, repr=False)
class MLPClassifier(ClassifierMixin, BaseMLP):  # type: ignore[misc]
    """A compiled replacement for scikit-learn's `MLPClassifier` that standardizes its inputs.

    The parameters that are not listed here have their scikit-learn meanings.

    Args:
        hidden_layer_sizes: the number of units in each hidden layer.
        activation: of the hidden layers; a scikit-learn or polymlp name, or an `Activation`.
        backend: a backend or its name. "auto" computes in the library of X, on its device.
        standardize: whether to scale the inputs inside the model.
        dropout: the probability of dropping a hidden unit: one rate, or one per hidden layer.
        callbacks: called as `callback(estimator)` after each iteration. Returning True stops.
        class_weight: "balanced", or a dict with a weight for each label.
    """

    hidden_layer_sizes: Any = (100,)
    activation: str | Activation = "relu"
    _: KW_ONLY
    class_weight: Any = None
    loss = "log_loss"

    @property
    def classes_(self) -> Array:
        """The sorted labels. Under array API dispatch, numbers are on X's device."""
        check_has_network(self)
        if self._uses_array_api and self.host_classes_.dtype.kind in "biuf":
            return self.network_.backend.asarray(self.host_classes_.copy())
        return self.host_classes_

    @classes_.setter
    def classes_(self, classes: Array) -> None:
        self.host_classes_ = classes  # Always a NumPy array.

    @available_if(check_supports_partial_fit)  # type: ignore[untyped-decorator]
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None, classes: Any = None) -> Self:
        """Train for one more epoch on these rows, and return the estimator.

        Args:
            X: shape (samples, features).
            y: shape (samples,), or (samples, labels) with binary labels.
            sample_weight: shape (samples,); the relative importance of each row.
            classes: shape (classes,); every label that will occur. The first call requires it.
        """
        if classes is None and not self.__sklearn_is_fitted__():
            raise ValueError("classes must be passed on the first call to partial_fit")
        if self.class_weight == "balanced":
            raise ValueError(
                "partial_fit does not support class_weight='balanced', because one batch does not "
                "give the class frequencies: pass class_weight as a dict"
            )
        classes = to_host(get_backend_for_array(self.backend, X), classes)
        return self._fit(RawData(X, y, sample_weight), None, is_partial_fit=True, classes=classes)

    def predict(self, X: Any) -> Array:
        """Return the most probable labels, shape (samples,).

        A multilabel model returns 0 or 1 for each label, shape (samples, labels).

        Args:
            X: shape (samples, features).
        """
        (logits,) = self._compute_outputs(LogitsStep, X)
        backend = self.network_.backend
        codes = self._select_classes(to_host(backend, logits), threshold=0)
        if self._is_multilabel:
            labels = codes.astype(int)
        else:
            # With a single class, the logit can still be positive.
            labels = self.host_classes_[np.minimum(codes.ravel(), len(self.host_classes_) - 1)]
        if is_device_array(backend, X) and labels.dtype.kind in "biuf":
            return backend.xp.asarray(labels, device=backend.device)
        return labels

    def predict_proba(self, X: Any) -> Array:
        """Return the probability of each of `classes_`, shape (samples, classes).

        Args:
            X: shape (samples, features).
        """
        return self._compute_outputs(PredictStep, X)[0]

    def predict_log_proba(self, X: Any) -> Array:
        """Return the logarithm of `predict_proba`, finite even where a probability underflows to 0.

        Args:
            X: shape (samples, features).
        """
        (logits,) = self._compute_outputs(LogitsStep, X)
        xp = get_namespace(logits)
        if self.out_activation_ == "softmax":
            return _compute_log_softmax(xp, logits)
        zeros = xp.zeros_like(logits)
        if len(self.host_classes_) == 1:
            return zeros
        log_positive = -xp.logaddexp(zeros, -logits)
        if self._is_multilabel:
            # scikit-learn's tests require log(predict_proba) here, with its rounding near 1.
            probabilities = self.predict_proba(X)
            is_likely = probabilities > 0.5
            log_likely = xp.log(xp.where(is_likely, probabilities, 1.0))
            return xp.where(is_likely, log_likely, log_positive)
        log_negative = -xp.logaddexp(zeros, logits)
        return xp.concat([log_negative, log_positive], axis=1)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy: the fraction of the rows with every label correct.

        Args:
            X: shape (samples, features).
            y: shape (samples,), or (samples, labels).
            sample_weight: shape (samples,).
        """
        y, predictions, weights = self._get_metric_arguments(X, y, sample_weight)
        y = check_class_labels(to_dense_targets(y))
        return float(accuracy_score(y, predictions, sample_weight=weights))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    @property
    def _is_multilabel(self) -> bool:
        return self.out_activation_ == "logistic" and self.n_outputs_ > 1

    def _get_loss(self) -> Loss:
        return CrossEntropy()

    def _encode_targets(
        self, y: Array, reset: bool, allow_missing_classes: bool, classes: Any
    ) -> Array:
        y = check_class_labels(y)
        if classes is not None:
            classes = to_ndarray("classes", convert_targets(classes))
            classes = check_class_labels(classes, "classes")
        if reset:
            self._fit_classes(y, classes)
        elif classes is not None and not np.array_equal(np.unique(classes), self.host_classes_):
            raise ValueError(f"classes={classes} differs from the earlier {self.host_classes_}")

        if self._is_multilabel or y.ndim == 2:
            return self._encode_multilabel(y)
        requires_all_classes = not (reset or allow_missing_classes)
        if requires_all_classes and not np.array_equal(np.unique(y), self.host_classes_):
            raise ValueError(
                "warm_start can only be used where `y` has the same classes as in the previous "
                f"call to fit. Previously got {self.host_classes_}, `y` has {np.unique(y)}"
            )
        is_comparable = (y.dtype.kind in "OUS") == (self.host_classes_.dtype.kind in "OUS")
        if is_comparable:
            codes = np.minimum(self.host_classes_.searchsorted(y), len(self.host_classes_) - 1)
            if (self.host_classes_[codes] == y).all():
                return codes if self.out_activation_ == "softmax" else codes.astype(bool)[:, None]
        raise ValueError(
            f"y has labels outside classes_: {np.unique(y)} against {self.host_classes_}"
        )

    def _encode_multilabel(self, y: Array) -> Array:
        if not self._is_multilabel:
            raise ValueError(f"y has shape {y.shape}, but the model has one label per row")
        if y.shape[1:] != (self.n_outputs_,):
            raise ValueError(f"y has shape {y.shape}, but the model has {self.n_outputs_} labels")
        if ((y != 0) & (y != 1)).any():
            raise ValueError(f"a y with several columns must hold only 0 and 1, not {np.unique(y)}")
        return y.astype(bool)

    def _fit_classes(self, y: Array, classes: Any) -> None:
        check_classification_targets(y)
        if y.ndim == 2:
            if (target_type := type_of_target(y)) != "multilabel-indicator":
                raise ValueError(
                    f"a y with several columns must hold only 0 and 1, but it is {target_type}"
                )
            self.host_classes_ = np.arange(y.shape[1])
        else:
            self.host_classes_ = unique_labels(y if classes is None else classes)
        is_binary = y.ndim == 1 and len(self.host_classes_) <= 2
        self.n_outputs_ = 1 if is_binary else len(self.host_classes_)
        self.out_activation_ = "logistic" if is_binary or y.ndim == 2 else "softmax"

    def _get_class_codes(self, y: Array) -> Array | None:
        return None if self._is_multilabel else y.ravel().astype(int)

    def _apply_class_weights(self, data: ValidatedData, is_subset: bool) -> ValidatedData:
        if self.class_weight is None:
            return data
        X, y, weights = data
        if (codes := self._get_class_codes(y)) is None:
            factors = compute_sample_weight(self.class_weight, y.astype(int))
        else:
            # A validation set uses the balanced weights of the training set.
            if not (is_subset and self.class_weight == "balanced"):
                self._class_weights = compute_class_weight(
                    self.class_weight,
                    classes=self.host_classes_,
                    y=self.host_classes_[codes],
                    sample_weight=weights,
                )
            factors = self._class_weights[codes]
        if not (np.isfinite(factors) & (factors >= 0)).all():
            raise ValueError(
                "class_weight must give each class a finite weight of at least 0, "
                f"not {self.class_weight!r}"
            )
        return ValidatedData(X, y, factors if weights is None else factors * weights)

    def _compute_baseline_loss(self, data: ValidatedData) -> float:
        _, y, weights = data
        if y.ndim == 1:
            class_totals = np.bincount(y, weights)
            return float(entr(class_totals / class_totals.sum()).sum())
        positive_fractions = np.average(y, axis=0, weights=weights).clip(0, 1)
        return float((entr(positive_fractions) + entr(1 - positive_fractions)).sum())

    def _compute_score(self, outputs: Array, y: Array, weights: Array | None) -> float:
        is_correct = self._select_classes(outputs, threshold=0.5) == y
        if y.ndim == 2:
            is_correct = is_correct.all(axis=1)
        return float(np.average(is_correct, weights=weights))

    def _select_classes(self, outputs: Array, threshold: float) -> Array:
        """Return class indices for a softmax output, and otherwise a mask of the positives."""
        return outputs.argmax(axis=1) if self.out_activation_ == "softmax" else outputs > threshold


def _compute_log_softmax(xp: Namespace, logits: Array) -> Array:
    shifted = logits - xp.max(logits, axis=1, keepdims=True)
    # The largest term, 1, is left out of the sum, so that log1p keeps the precision of the rest.
    is_largest = xp.astype(shifted == 0, logits.dtype)
    tie_count = xp.sum(is_largest, axis=1, keepdims=True) - 1
    remainder = xp.sum(xp.exp(shifted) - is_largest, axis=1, keepdims=True)
    return shifted - xp.log1p(remainder + tie_count)
