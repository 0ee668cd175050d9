"""The progress bar. By default it appears only for a long fit in a terminal or notebook."""

import sys
import time
from typing import Any

from polymlp.training.history import History

_DELAY_SECONDS = 1.0


class ProgressBar:
    """Until the bar is shown, an update costs one clock read. `is_enabled=None` is automatic."""

    def __init__(self, epochs: int, is_enabled: bool | None, unit: str = "epoch") -> None:
        self._epochs, self._is_enabled, self._unit = epochs, is_enabled, unit
        self._next_update_time = time.monotonic() + (0 if is_enabled else _DELAY_SECONDS)
        self._bar: Any = None

    def update(self, history: History, completed_count: int | None = None) -> None:
        """Show the last epoch of `history`. By default, its length is the completed count."""
        completed_count = completed_count or len(history.loss)
        if self._is_enabled is False or (
            time.monotonic() < self._next_update_time and completed_count < self._epochs
        ):
            return
        if self._bar is None and not self._try_open(completed_count):
            return
        self._next_update_time = time.monotonic() + 0.1
        self._bar.set_postfix_str(_format_last_epoch(history), refresh=False)
        self._bar.update(completed_count - self._bar.n)
        self._bar.refresh()

    def _try_open(self, completed_count: int) -> bool:
        is_interactive = "ipykernel" in sys.modules or (
            sys.stderr is not None and sys.stderr.isatty()
        )
        if not (self._is_enabled or (is_interactive and completed_count < self._epochs)):
            self._is_enabled = False
            return False
        from tqdm import tqdm

        self._bar = tqdm(total=self._epochs, initial=completed_count, unit=self._unit)
        return True

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


def _format_last_epoch(history: History) -> str:
    curves = [("loss", history.loss, history.validation_loss)]
    for name, values in history.metrics.items():
        curves.append((name, values, history.validation_metrics.get(name, [])))
    return "; ".join(
        f"{name} {training[-1]:.4g}" + (f", validation {validation[-1]:.4g}" if validation else "")
        for name, training, validation in curves
    )
