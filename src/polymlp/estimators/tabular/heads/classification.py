"""Calibrated probabilities, from the outputs of a `ClassificationTask`."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax

from polymlp.activations import softmax
from polymlp.ensemble import ClassificationTask
from polymlp.types import Array, Namespace

_MAX_LOG_FACTOR = 2  # The bound on each calibration parameter.


@dataclass(frozen=True, eq=False)
class ClassificationHead:
    """Each method takes `outputs`, (rows, outputs), and returns one item per target.

    `has_known_entity` is boolean, with shape (rows,). It selects each row's calibration.
    """

    log_priors: list[Array]
    """The logarithms of each target's class frequencies."""
    log_weights: list[Array]
    """The logarithms of the class weights. Adding them to the logits applies Bayes' rule."""
    calibrations: Array
    """Shape (2, targets, 2): the results of `fit_calibration` for new and for known entities."""

    def compute_logits(self, xp: Namespace, outputs: Array, has_known_entity: Array) -> list[Array]:
        """Return arrays with shape (rows, classes), whose softmax gives the probabilities."""
        indices = xp.astype(has_known_entity, xp.int64)
        return [
            xp.take(scales, indices, axis=0) * z + xp.take(offsets, indices, axis=0)
            for z, (scales, offsets) in zip(self._split_logits(xp, outputs), self._affine_maps)
        ]

    def compute_probabilities(
        self, xp: Namespace, outputs: Array, has_known_entity: Array
    ) -> list[Array]:
        """Return arrays with shape (rows, classes)."""
        logits = self.compute_logits(xp, outputs, has_known_entity)
        return [softmax(xp, z.mT)[0].mT for z in logits]

    def fit_calibration(self, outputs: Array, y: Array, weights: Array) -> Array:
        """Return two log factors per target, which correct label smoothing and overfitting."""
        targets = zip(self._split_logits(np, outputs), self.log_priors, y.T, y.T >= 0)
        return np.array(
            [
                _fit_log_factors(
                    logits[is_observed], log_prior, codes[is_observed], weights[is_observed]
                )
                for logits, log_prior, codes, is_observed in targets
            ]
        )

    @cached_property
    def _affine_maps(self) -> list[tuple[Array, Array]]:
        maps = map(_get_affine_map, self.calibrations.swapaxes(0, 1), self.log_priors)
        return [(scale, offset + shift) for (scale, offset), shift in zip(maps, self.log_weights)]

    def _split_logits(self, xp: Namespace, outputs: Array) -> list[Array]:
        return ClassificationTask.split_logits(outputs, list(map(len, self.log_priors)), xp)


def _get_affine_map(log_factors: Array, log_prior: Array) -> tuple[Array, Array]:
    """Return the scale and the offset that map z to e^f₀ (z − log prior) + e^f₁ log prior."""
    evidence_scale, prior_scale = np.exp(log_factors[..., :1]), np.exp(log_factors[..., 1:])
    return evidence_scale, (prior_scale - evidence_scale) * log_prior


def _fit_log_factors(logits: Array, log_prior: Array, codes: Array, weights: Array) -> Array:
    def compute_loss(log_factors: Array) -> float:
        scale, offset = _get_affine_map(log_factors, log_prior)
        log_p = log_softmax(scale * logits + offset, axis=1)
        # The first term regularizes the factors, for when there are few rows.
        return log_factors @ log_factors - weights @ log_p[np.arange(len(logits)), codes]

    return minimize(compute_loss, [0, 0], bounds=[(-_MAX_LOG_FACTOR, _MAX_LOG_FACTOR)] * 2).x
