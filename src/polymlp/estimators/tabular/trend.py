"""Finding clear trends, to extrapolate beyond the training range, where a network has no data.

One additive regression, piecewise linear in each numerical column, gives each segment's slope. A
trend is clear at one end of a column if the segments there agree on a slope that is not chance.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from polymlp.data.tables import ColumnName
from polymlp.estimators.tabular.encoding import ParsedColumn, sort_and_clip_outliers
from polymlp.estimators.tabular.parsing.durations import SECONDS_PER_DAY, SECONDS_PER_YEAR
from polymlp.types import Array, Namespace

_SAMPLE_ROWS = 10_000
_MAX_TERMS, _MIN_ROWS_PER_TERM = 400, 4
_SEGMENT_COUNT = 5
_CONTROL_LEVEL_COUNT = 12  # Per categorical column.
_RIDGE = 1e-3  # Divides a trend between collinear columns.
_MIN_Z_SCORE = 4
_SLOPE_TOLERANCE = 0.35  # Relative, between a segment and the trend.
_MIN_MARGINAL_RATIO = 0.3  # Of a column's effect, that shows without the other columns.
_SLOPE_UNCERTAINTY = 0.1  # Relative. Even an exact trend may not continue.
_MIN_MAX_TO_MEDIAN = 5  # Of a skewed column.
_MIN_POSITIVE_VALUE = float(np.finfo(float).tiny)
_MIN_SEASONAL_PERIODS = 1.5  # In the training range.
_MIN_CURVATURE_Z_SCORE, _MAX_SEGMENT_Z_SCORE = 2, 3
_MAX_ITERATIONS = 12  # Of the regression with a log link.
_MIN_LOG_STEP, _MAX_LOG_STEP = 0.02, 2  # The largest change in a fitted value, in one iteration.
_MIN_TANGENT_RATIO = 1 / 3  # To the second segment's slope. Below it, a curve is leveling off.


@dataclass(frozen=True)
class Trend:
    """One column's effect on each target. Distances are in training ranges.

    The last three fields have shape (2, targets): below the range, and above it.
    """

    name: ColumnName
    is_logarithmic: bool
    """Whether the trend is in the logarithm of the column, as is a power law's."""
    knots: Array
    """From the least training value to the greatest."""
    inner_effects: Array
    """Shape (knots, targets). Subtracted from the targets, and added to the predictions."""
    slopes: Array
    slope_deviations: Array
    curvatures: Array
    """These are not extrapolated, but count as uncertainty."""


class Sample(NamedTuple):
    """The rows of one regression."""

    row_indices: Array
    y: Array
    weights: Array
    group_labels: Array


def compute_logarithm(xp: Namespace, values: Array) -> Array:
    """Return a finite logarithm for `values` of 0 or less, and NaN where they are missing."""
    return xp.log(xp.where(values < _MIN_POSITIVE_VALUE, _MIN_POSITIVE_VALUE, values))


def _is_log_scaled(column: ParsedColumn) -> bool:
    if column.kind not in ("number", "duration"):
        return False
    known = sort_and_clip_outliers(column.values)
    return bool(known[0] > 0 and known[-1] / _MIN_MAX_TO_MEDIAN > known[len(known) // 2])


def _compute_positions(values: Array, low: float, high: float) -> Array:
    """Map `low` to 0 and `high` to 1, without overflow."""
    with np.errstate(over="ignore"):
        return (values / 2 - low / 2) / (high / 2 - low / 2)


def fit_trends(
    columns: Sequence[ParsedColumn],
    y: Array,
    weights: Array,
    groups: Array | None,
    is_y_logarithmic: bool,
    variance_power: float | None = None,
) -> list[Trend]:
    """Return the trends of the numerical columns that fit in the regression and affect `y`.

    Args:
        columns: the training columns.
        y: shape (rows, targets), with NaN for a gap.
        weights: shape (rows,).
        groups: shape (rows,); related rows, whose errors are not independent.
        is_y_logarithmic: whether trends are factors. If so, skewed columns get a log scale too.
        variance_power: if given, the regression has a log link, and a variance proportional to
            this power of the mean. Otherwise `y` is already on the scale where trends add.
    """
    log_names = {column.name for column in columns if is_y_logarithmic and _is_log_scaled(column)}
    columns = [
        column._replace(values=compute_logarithm(np, column.values))
        if column.name in log_names
        else column
        for column in columns
    ]
    order, target_count = np.random.default_rng(0).permutation(len(y)), y.shape[1]
    # Targets share a regression only if their rows have the same weights in it.
    is_shared = variance_power is None and not np.isnan(y).any()
    trends = []
    for targets in np.arange(target_count).reshape(1 if is_shared else target_count, -1):
        rows = order[~np.isnan(y[order, targets[0]])][:_SAMPLE_ROWS]
        labels = np.arange(len(rows)) if groups is None else groups[rows]
        sample = Sample(rows, y[rows][:, targets], weights[rows], labels)
        for trend in _iter_trends(columns, sample, is_y_logarithmic, variance_power):
            trend = replace(trend, is_logarithmic=trend.name in log_names)
            trends.append(_pad_targets(trend, targets, target_count))
    return trends


def _pad_targets(trend: Trend, targets: Array, target_count: int) -> Trend:
    """Return `trend`, which is that of `targets`, with no effect on the other targets."""
    selection = np.eye(target_count)[targets]
    names = "inner_effects", "slopes", "slope_deviations", "curvatures"
    return replace(trend, **{name: getattr(trend, name) @ selection for name in names})


def _iter_trends(
    columns: Sequence[ParsedColumn],
    sample: Sample,
    is_y_logarithmic: bool,
    variance_power: float | None,
) -> Iterator[Trend]:
    rows, y, weights, labels = sample
    unit = np.maximum(np.abs(y - y[0]).max(axis=0), 1e-300)  # So that squares cannot overflow.
    y = (y - y[0]) / unit
    blocks = [_make_terms(column, rows) for column in columns]
    ranking = np.argsort([-_measure_relevance(terms, y) for terms, _ in blocks], kind="stable")
    term_counts = np.cumsum([blocks[index][0].shape[1] for index in ranking])
    selected = ranking[term_counts <= min(_MAX_TERMS, len(rows) / _MIN_ROWS_PER_TERM)]
    if not any(len(blocks[index][1]) for index in selected):
        return

    design = np.hstack([blocks[index][0] for index in selected], dtype=float)
    if variance_power is not None:
        if not sample.y.any():
            return
        y, weights = _linearize_log_link(design, sample.y, weights, variance_power)
        unit = np.ones(1)
    design, y = _center_and_weight(design, weights), _center_and_weight(y, weights)
    influence = _solve_ridge(design, design.T)
    coefficients = influence @ y
    residuals = (y - design @ coefficients) * np.sqrt(len(y) / (len(y) - design.shape[1]))
    group_sums = csr_array((np.ones(len(rows)), (labels, np.arange(len(rows)))))

    for index, stop in zip(selected, term_counts):
        column, (terms, knots) = columns[index], blocks[index]
        if not len(knots):
            continue
        segments = slice(stop - terms.shape[1], stop - terms.shape[1] + len(knots) - 1)
        widths = np.diff(_compute_positions(knots, knots[0], knots[-1]))
        estimates = []
        for rises, residual in zip(coefficients[segments].T, residuals.T):
            scores = group_sums @ (influence[segments] * residual).T
            covariance = scores.T @ scores  # Robust to related rows and to unequal noise.
            below = _estimate_slope(rises, widths, covariance)
            above = _estimate_slope(rises[::-1], widths[::-1], covariance[::-1, ::-1])
            estimates.append([below, above])
        slopes, deviations, curvatures = np.transpose(estimates)
        # A slope that only offsets a correlated column's is not safe to extrapolate.
        effect = design[:, segments] @ coefficients[segments]
        is_offset = (effect * y).sum(axis=0) < _MIN_MARGINAL_RATIO * (effect**2).sum(axis=0)
        deviations = np.where(is_offset, np.hypot(deviations, slopes), deviations)
        slopes = slopes * ~is_offset * unit
        deviations, curvatures = deviations * unit, curvatures * unit
        # A network would attribute part of a date's trend to the month, and lose it the next year.
        # For a skewed target, it would fall short in the sparse tail.
        is_detrended = (slopes[1] != 0) & (column.kind == "date" or is_y_logarithmic)
        effects = np.cumulative_sum(coefficients[segments], axis=0, include_initial=True)
        inner_effects = (effects - effects.mean(axis=0)) * unit * is_detrended
        if slopes.any() or deviations.any():
            yield Trend(column.name, False, knots, inner_effects, slopes, deviations, curvatures)


def _center_and_weight(matrix: Array, weights: Array) -> Array:
    """Return `matrix` such that ordinary least squares gives a weighted fit with an intercept."""
    root_weights = np.sqrt(weights / weights.mean())[:, None]
    return (matrix - np.average(matrix, 0, weights)) * root_weights


def _solve_ridge(design: Array, right_side: Array) -> Array:
    gram = design.T @ design
    return np.linalg.solve(gram + np.diag(_RIDGE * gram.diagonal() + 1e-9), right_side)


def _linearize_log_link(
    design: Array, y: Array, weights: Array, variance_power: float
) -> tuple[Array, Array]:
    """Return the targets and weights for which least squares gives the fit with a log link.

    This is iteratively reweighted least squares, for `y` with shape (rows, 1).
    """
    ratios = y / np.average(y, 0, weights)
    log_means = np.log(ratios + np.mean(y == 0))
    for iteration in range(_MAX_ITERATIONS):
        working_y = log_means + ratios * np.exp(-log_means) - 1
        working_weights = weights * np.exp((2 - variance_power) * log_means[:, 0])
        weighted_design = _center_and_weight(design, working_weights)
        moments = weighted_design.T @ _center_and_weight(working_y, working_weights)
        fitted = design @ _solve_ridge(weighted_design, moments)
        step = fitted + np.average(working_y - fitted, 0, working_weights) - log_means
        if np.abs(step).max() < _MIN_LOG_STEP:
            break
        # The initial values are no fit, so the first step is not limited.
        log_means += step.clip(-_MAX_LOG_STEP, _MAX_LOG_STEP) if iteration else step
    return working_y, working_weights


def _make_terms(column: ParsedColumn, rows: Array) -> tuple[Array, Array]:
    """Return a column's regression terms, and the knots between its segments, which come first."""
    values, no_knots = column.values[rows], np.empty(0)
    if column.kind == "category":
        frequent_codes = np.argsort(-np.bincount(values), kind="stable")[:-1]
        return values[:, None] == frequent_codes[:_CONTROL_LEVEL_COUNT], no_knots
    is_finite = np.isfinite(values)
    terms = [] if is_finite.all() else [is_finite]
    if not is_finite.any():
        return np.transpose(terms), no_knots
    levels = np.linspace(0, 1, _SEGMENT_COUNT + 1)[1:-1]
    all_finite = sort_and_clip_outliers(column.values)
    inner_knots = np.quantile(values[is_finite], levels, method="nearest")
    knots = np.unique([all_finite[0], *inner_knots, all_finite[-1]])
    values = np.where(is_finite, values, knots[0])
    ramps = [_compute_positions(values, *ends).clip(0, 1) for ends in pairwise(knots)]
    if column.kind == "date":
        terms += _iter_seasonal_terms(values, knots[-1] - knots[0])
    matrix = np.array([*ramps, *terms], np.float32).reshape(-1, len(rows)).T
    return matrix, knots if len(knots) > 2 else no_knots


def _iter_seasonal_terms(seconds: Array, span: float) -> Iterator[Array]:
    for period in (SECONDS_PER_YEAR, 7 * SECONDS_PER_DAY, SECONDS_PER_DAY):
        if span > _MIN_SEASONAL_PERIODS * period:
            for harmonic in (1, 2):
                angle = 2 * np.pi * harmonic * (seconds % period) / period
                yield from (np.sin(angle), np.cos(angle))


def _measure_relevance(terms: Array, y: Array) -> float:
    """Return the largest covariance of a standardized term with a target."""
    covariances = np.abs(terms.T @ (y - y.mean(axis=0)))
    return float((covariances / (terms.std(axis=0)[:, None] + 1e-6)).max(initial=0))


def _estimate_slope(rises: Array, widths: Array, covariance: Array) -> tuple[float, float, float]:
    """Return the slope beyond the first segment, its standard deviation, and its curvature."""
    slopes = rises / widths
    errors = np.sqrt(covariance.diagonal()) / widths
    # A steady change of slope over three segments is a curve, continued along its tangent.
    changes = -np.diff(slopes[:3])
    is_changing = np.abs(changes) > _MIN_CURVATURE_Z_SCORE * np.hypot(errors[:-1], errors[1:])[:2]
    if len(changes) == 2 and is_changing.all() and changes.prod() > 0:
        curvature = changes[0] / widths[:2].mean()
        slope = slopes[0] + curvature * widths[0] / 2
        if slope * np.sign(slopes[1]) > _MIN_TANGENT_RATIO * abs(slopes[1]):
            return slope, np.hypot(2 * errors[0], _SLOPE_UNCERTAINTY * slope), abs(curvature)

    for count in range(len(rises), 1, -1):
        width = widths[:count].sum()
        slope = rises[:count].sum() / width
        error = np.sqrt(max(covariance[:count, :count].sum(), 0)) / width
        gaps = np.abs(slopes - slope)[:count]
        tolerances = np.maximum(
            _MAX_SEGMENT_Z_SCORE * errors[:count], _SLOPE_TOLERANCE * abs(slope)
        )
        if (gaps <= tolerances).all() and abs(slope) > _MIN_Z_SCORE * error:
            misfit = max(gaps[0] - errors[0], 0)
            return slope, float(np.linalg.norm([error, misfit, _SLOPE_UNCERTAINTY * slope])), 0.0
    # With no clear trend, the next range could rise or fall as much as this one does.
    return 0.0, float(np.maximum(np.abs(rises) - 2 * errors * widths, 0).sum()), 0.0
