"""`TabularClassifier`."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
from scipy.special import log_softmax
from sklearn.base import ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted

from polymlp.data.labels import check_class_labels
from polymlp.data.tables import MAX_REPORTED_NAMES, fold_text
from polymlp.ensemble import ClassificationTask
from polymlp.estimators.tabular.base import EncodedTable, TabularEstimator
from polymlp.estimators.tabular.class_weights import compute_log_weights
from polymlp.estimators.tabular.heads import ClassificationHead
from polymlp.estimators.tabular.training_data import check_no_empty_target, find_gaps
from polymlp.runtime.numpy_backend import NumpyBackend
from polymlp.types import Array

_MAX_CLASSES = 10_000
_MAX_CODE_LENGTH = 2  # Characters.


@dataclass(eq=False, repr=False)
class TabularClassifier(ClassifierMixin, TabularEstimator):  # type: ignore[misc]
    """An ensemble of multilayer perceptrons that classifies the rows of a raw table.

    Args:
        effort: trades time for accuracy. Fitting takes about this many times as long as by default.
        categorical: the names or indices of columns to treat as categories, whatever they hold.
        random_state: an integer seed, a `RandomState`, or None.
        backend: a name from `available_backends()`, "auto", or a `Backend`.
        time_limit: the seconds that `fit` may take. It then returns the best model so far.
        callbacks: called as `callback(estimator)` after each entry of `validation_loss_curve_`.
            Returning True stops training.
        verbose: whether to show a progress bar. By default, only a long interactive fit does.
        class_weight: "balanced", a dict with a weight for each label, or a list with one such
            dict per target. The predictions are those for data in which each row counts that much.
    """

    _: KW_ONLY
    class_weight: Any = None

    def predict(self, X: Any) -> Array:
        """Return the most probable labels, shape (rows,) or (rows, targets).

        Args:
            X: a table with the training columns, in any form that `fit` accepts.
        """
        pairs = zip(self._compute_logits(X), self._target_classes)
        labels = [classes[logits.argmax(axis=1)] for logits, classes in pairs]
        return np.stack(labels, axis=1) if len(labels) > 1 else labels[0]

    def predict_proba(self, X: Any) -> Any:
        """Return calibrated probabilities of `classes_`, shape (rows, classes).

        With several targets, the result is a list with one such array per target.

        Args:
            X: a table with the training columns, in any form that `fit` accepts.
        """
        outputs, _, is_known = self._compute_outputs(X)
        return _unwrap_single(self.head_.compute_probabilities(NumpyBackend.xp, outputs, is_known))

    def predict_log_proba(self, X: Any) -> Any:
        """Return the logarithm of `predict_proba`.

        Args:
            X: a table with the training columns, in any form that `fit` accepts.
        """
        return _unwrap_single([log_softmax(logits, axis=1) for logits in self._compute_logits(X)])

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy: the fraction of the rows with every label correct.

        With several targets, the gaps in `y` are left out.

        Args:
            X: a table with the training columns, in any form that `fit` accepts.
            y: shape (rows,) or (rows, targets).
            sample_weight: shape (rows,).
        """
        check_is_fitted(self)
        y = self._order_targets(y)
        if len(self._target_classes) == 1:
            return super().score(X, y, sample_weight)
        labels, y = self.predict(X), np.asarray(y)
        if y.shape != labels.shape:
            raise ValueError(f"y must have shape {labels.shape}, not {y.shape}")
        is_gap = find_gaps(y)
        is_correct = is_gap.copy()
        is_correct[~is_gap] = labels[~is_gap] == y[~is_gap]
        weights = ~is_gap.all(axis=1) * np.asarray(1 if sample_weight is None else sample_weight)
        if not weights.any():
            raise ValueError("every row of y is empty or has a sample_weight of 0")
        return float(np.average(is_correct.all(axis=1), weights=weights))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    @property
    def _target_classes(self) -> list[Array]:
        return self.classes_ if isinstance(self.classes_, list) else [self.classes_]

    def _fit_task(self, y: Array, weights: Array) -> ClassificationTask:
        target_labels, is_gap = _split_targets(y)
        check_no_empty_target(is_gap, self.target_names_)
        class_arrays, codes = [], np.full(is_gap.shape, -1)
        for index, labels in enumerate(target_labels):
            check_classification_targets(labels)
            classes, codes[~is_gap[:, index], index] = np.unique(labels, return_inverse=True)
            class_arrays.append(classes)
        class_counts = [len(classes) for classes in class_arrays]
        if sum(class_counts) > _MAX_CLASSES:
            raise ValueError(
                f"y has {sum(class_counts):,} classes, and the limit is {_MAX_CLASSES:,}"
            )
        for classes in class_arrays:
            _check_one_spelling(classes)
        self.classes_ = _unwrap_single(class_arrays)
        task = ClassificationTask(codes, class_counts, weights)
        log_priors = np.split(task.log_priors, np.cumsum(class_counts)[:-1])
        log_weights = compute_log_weights(self.class_weight, class_arrays, log_priors)
        self.head_ = ClassificationHead(
            log_priors, log_weights, np.zeros((2, len(class_counts), 2))
        )
        return task

    def _encode_targets(self, y: Array, weights: Array, table: EncodedTable) -> tuple[Array, Array]:
        targets, is_gap = _split_targets(y)
        if len(targets) != len(self._target_classes):
            raise ValueError(
                f"y has {len(targets)} columns, and training had {len(self._target_classes)}"
            )
        codes = np.full(is_gap.shape, -1)
        for target, (labels, classes) in enumerate(zip(targets, self._target_classes)):
            indices = {label: index for index, label in enumerate(classes.tolist())}
            if unknown := set(labels.tolist()) - indices.keys():
                examples = sorted(unknown)[:MAX_REPORTED_NAMES]
                raise ValueError(f"y has labels that training lacks: {examples}")
            codes[~is_gap[:, target], target] = [indices[label] for label in labels.tolist()]
        return codes, weights

    def _compute_logits(self, X: Any) -> list[Array]:
        outputs, _, is_known = self._compute_outputs(X)
        return self.head_.compute_logits(NumpyBackend.xp, outputs, is_known)


def _split_targets(y: Array) -> tuple[list[Array], Array]:
    """Return each target's labels without its gaps, and the mask of those, (rows, targets)."""
    y = y.reshape(len(y), -1)
    is_gap = find_gaps(y) if y.shape[1] > 1 else np.zeros(y.shape, bool)
    return [check_class_labels(labels[~gaps]) for labels, gaps in zip(y.T, is_gap.T)], is_gap


def _check_one_spelling(classes: Array) -> None:
    """Short codes are exempt, because "a" and "A", or the genotypes "Aa" and "AA", do differ."""
    if all(len(str(label)) <= _MAX_CODE_LENGTH for label in classes):
        return
    spellings: dict[str, str] = {}
    for label in classes.tolist():
        if not isinstance(label, str):
            continue
        if (other := spellings.setdefault(fold_text(label), label)) != label:
            raise ValueError(
                f"y has the labels {other!r} and {label!r}, which differ only in letter case or "
                "spacing: spell them alike, or encode the classes as integers"
            )


def _unwrap_single(arrays: list[Array]) -> Any:
    return arrays if len(arrays) > 1 else arrays[0]
