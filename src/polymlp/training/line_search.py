"""The line search of Moré and Thuente (1994), with the constants of SciPy's L-BFGS-B.

It looks for a step t that satisfies the strong Wolfe conditions on φ(t), the loss along a line:

    φ(t) ≤ φ(0) + c₁ t φ'(0)        |φ'(t)| ≤ c₂ |φ'(0)|
"""

import math
from collections.abc import Callable
from typing import NamedTuple

_SUFFICIENT_DECREASE, _MAX_SLOPE_RATIO = 1e-3, 0.9  # c₁ and c₂
_MAX_EVALUATIONS = 20
_MIN_RELATIVE_WIDTH = 0.1  # Of a bracket, relative to its larger step.
_MAX_SHRINK_FACTOR = 0.66  # A bracket that shrinks less than this in two trials is bisected.
_MIN_EXTRAPOLATION, _MAX_EXTRAPOLATION = 1.1, 4.0  # In units of the previous advance.
_OVERFLOW_SHRINK_FACTOR = 0.1


class Trial(NamedTuple):
    step: float
    value: float
    slope: float

    def subtract_slope(self, slope: float) -> Trial:
        return Trial(self.step, self.value - self.step * slope, self.slope - slope)


def search_line(evaluate: Callable[[float], Trial], start: Trial, step: float) -> Trial:
    """Return a trial that satisfies the conditions, or else the best one, which may be `start`.

    Args:
        evaluate: returns φ and φ' at a step.
        start: the trial at step 0. Its slope is negative.
        step: the first step to try.
    """
    required_slope = _SUFFICIENT_DECREASE * start.slope
    best = other = start  # Once they differ in this way, a minimum is between them.
    is_bracketed = has_passed_minimum = False
    widths = math.inf, math.inf
    for _ in range(_MAX_EVALUATIONS):
        trial = evaluate(step)
        if not math.isfinite(trial.value + trial.slope):
            step = best.step + _OVERFLOW_SHRINK_FACTOR * (step - best.step)
            continue
        is_sufficient = trial.value <= start.value + step * required_slope
        if is_sufficient and abs(trial.slope) <= _MAX_SLOPE_RATIO * -start.slope:
            return trial
        has_passed_minimum |= is_sufficient and trial.slope >= 0

        # After too small a decrease, minimize φ(t) − c₁ t φ'(0) instead of φ.
        is_tilted = not (has_passed_minimum or is_sufficient) and trial.value <= best.value
        a, b, t = (p.subtract_slope(is_tilted * required_slope) for p in (best, other, trial))
        try:
            step = _choose_step(a, b, t, is_bracketed)
        except ArithmeticError:  # The trials differ only by rounding.
            break
        if t.value > a.value:
            other, is_bracketed = trial, True
        elif t.slope * a.slope < 0:
            best, other, is_bracketed = trial, best, True
        else:
            best = trial

        if is_bracketed:
            lower, upper = sorted((best.step, other.step))
            if upper - lower >= _MAX_SHRINK_FACTOR * widths[0]:
                step = (lower + upper) / 2
            widths = widths[1], upper - lower
            if not lower < step < upper or upper - lower <= _MIN_RELATIVE_WIDTH * upper:
                break
    return best


def _choose_step(best: Trial, other: Trial, trial: Trial, is_bracketed: bool) -> float:
    """Return the next step, by the four cases of the paper's section 4."""
    advance = trial.step - best.step
    cubic = _minimize_cubic(best, trial)
    if trial.value > best.value:
        mean_slope = (trial.value - best.value) / advance
        quadratic = best.step + advance * best.slope / (best.slope - mean_slope) / 2
        is_cubic_nearer = abs(cubic - best.step) <= abs(quadratic - best.step)
        return cubic if is_cubic_nearer else (cubic + quadratic) / 2

    def get_distance(step: float) -> float:
        return abs(step - trial.step)

    if trial.slope * best.slope < 0:
        return max(_find_zero_slope(best, trial), cubic, key=get_distance)

    # The minimum is beyond the trial.
    limit = other.step if is_bracketed else trial.step + _MAX_EXTRAPOLATION * advance
    if abs(trial.slope) >= abs(best.slope):
        return _minimize_cubic(other, trial) if is_bracketed else limit
    secant = _find_zero_slope(best, trial)
    cubic = cubic if (cubic - trial.step) * advance > 0 else limit
    if is_bracketed:
        limit = trial.step + _MAX_SHRINK_FACTOR * (other.step - trial.step)
        return min(secant, cubic, limit, key=get_distance)
    min_step = trial.step + _MIN_EXTRAPOLATION * advance if best.step else 0
    return min(max(secant, cubic, min_step), limit)


def _minimize_cubic(a: Trial, b: Trial) -> float:
    """Return the local minimum of the cubic through both trials, or NaN if it has none."""
    θ = a.slope + b.slope - 3 * (b.value - a.value) / (b.step - a.step)
    scale = max(abs(θ), abs(a.slope), abs(b.slope))  # Prevents overflow.
    discriminant = (θ / scale) ** 2 - (a.slope / scale) * (b.slope / scale)
    if discriminant <= 0:
        return math.nan
    γ = math.copysign(scale * math.sqrt(discriminant), b.step - a.step)
    return a.step + (b.step - a.step) * (γ - a.slope + θ) / (2 * γ - a.slope + b.slope)


def _find_zero_slope(a: Trial, b: Trial) -> float:
    return b.step + (a.step - b.step) * b.slope / (b.slope - a.slope)
