"""Whether a `fit` continues the previous fit's schedule or starts a new one."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Self

import numpy as np

from polymlp.config_key import ConfigKey, get_config_key, get_format_1_schedule_name
from polymlp.schedules import Cosine, Exponential, Schedule, Staircase, evaluate_schedule
from polymlp.state import TrainingState

_NEGLIGIBLE_FACTOR = 1e-9  # Relative to the schedule's earlier peak.
_PROBE_COUNT = 256
_IMMUTABLE_TYPES = Cosine, Exponential, Staircase
_get_cached_key = lru_cache(maxsize=64)(get_config_key)


@dataclass
class ScheduleClock:
    schedule: Callable[[Any], Any] | None
    key: ConfigKey | None
    start_epoch: int
    """The network's epoch count at the schedule's time 0."""

    @classmethod
    def from_state(
        cls, schedule: Callable[[Any], Any] | None, training_state: TrainingState
    ) -> Self:
        if schedule is None:
            return cls(None, None, training_state.epoch_count)
        get_key = _get_cached_key if type(schedule) in _IMMUTABLE_TYPES else get_config_key
        key, previous = get_key(schedule), training_state.schedule
        if isinstance(previous, str) and previous == get_format_1_schedule_name(schedule):
            return cls(schedule, key, training_state.schedule_start)
        if isinstance(previous, ConfigKey) and previous.matches(key):
            if excluded := {
                name: None for name, value in previous.settings.items() if value is None
            }:
                key = replace(key, settings={**key.settings, **excluded})
            return cls(schedule, key, training_state.schedule_start)
        return cls(schedule, key, training_state.epoch_count)

    def exclude_mutable_state(self) -> None:
        """Drop from `key` what changed during the fit, such as a log that the schedule keeps."""
        if self.key is not None and type(self.schedule) not in _IMMUTABLE_TYPES:
            self.key = self.key.exclude_changed_settings(get_config_key(self.schedule))

    def require_unfinished(self, first_epoch: int, epoch_count: int) -> None:
        """Raise if the schedule has decayed to 0 for all `epoch_count` epochs of a new fit."""
        elapsed = first_epoch - self.start_epoch
        if self.schedule is None or not elapsed:
            return
        with np.errstate(all="ignore"):
            takes_arrays = isinstance(self.schedule, Schedule)
            first_factor = self.schedule(
                np.array([elapsed], float) if takes_arrays else float(elapsed)
            )
            if first_factor > _NEGLIGIBLE_FACTOR:
                return
            fractions = np.arange(_PROBE_COUNT) / _PROBE_COUNT
            past_peak = evaluate_schedule(self.schedule, elapsed * fractions).max()
            next_peak = evaluate_schedule(self.schedule, elapsed + epoch_count * fractions).max()
        if next_peak < _NEGLIGIBLE_FACTOR * past_peak:
            raise ValueError(
                f"the schedule has finished: it continues from its epoch {elapsed}, where it "
                f"leaves the learning rate at 0 for this whole fit (factor {next_peak:.3g}). Call "
                "reset_schedule() on the network to restart it, or pass another schedule"
            )
