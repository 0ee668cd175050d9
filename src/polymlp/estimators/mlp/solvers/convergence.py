"""The warnings for a fit that other settings would clearly improve.

The baseline loss is that of the best constant prediction.
"""

_MIN_BASELINE_LOSS = 1e-9  # Below this, the targets are constant.
_MAX_BASELINE_FRACTION = 0.99
_RECENT_EPOCH_FRACTION = 1 / 4
# The recent epochs are steep if each removes this fraction of the loss, and steady if together
# they account for this fraction of all the improvement.
_MIN_STEEP_RATE, _MIN_STEADY_FRACTION = 0.01, 0.1
# The final loss, as a fraction of the baseline, above which each case is worth a warning.
_MIN_STEEP_LOSS_FRACTION, _MIN_STEADY_LOSS_FRACTION = 0.1, 0.25


def get_baseline_warning(loss: float, baseline_loss: float) -> str | None:
    """Return a message if `loss` is not clearly below `baseline_loss`."""
    if baseline_loss > _MIN_BASELINE_LOSS and loss > _MAX_BASELINE_FRACTION * baseline_loss:
        return (
            f"The model is no better than a constant: its loss is {loss:.4g}, against "
            f"{baseline_loss:.4g}. Increase max_iter or learning_rate_init, lower tol, "
            "or add units."
        )
    return None


def get_max_iter_warning(losses: list[float], baseline_loss: float) -> str | None:
    """Return a message if the last of the per-epoch `losses` is large and still decreasing."""
    epoch_count, final_loss = len(losses), losses[-1]
    earlier_epoch_count = int(epoch_count * (1 - _RECENT_EPOCH_FRACTION))
    recent_improvement = losses[max(0, earlier_epoch_count - 1)] - final_loss
    if recent_improvement > _MIN_STEEP_RATE * final_loss * epoch_count * _RECENT_EPOCH_FRACTION:
        min_loss_fraction = _MIN_STEEP_LOSS_FRACTION
    elif recent_improvement >= _MIN_STEADY_FRACTION * (losses[0] - final_loss):
        min_loss_fraction = _MIN_STEADY_LOSS_FRACTION
    else:
        return None
    if baseline_loss > _MIN_BASELINE_LOSS and final_loss > min_loss_fraction * baseline_loss:
        return f"The loss was still decreasing at max_iter={epoch_count}. Increase max_iter."
    return None
