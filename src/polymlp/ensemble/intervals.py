"""Dividing training into intervals, after each of which the members are evaluated."""

import math
import time

_MIN_INTERVAL_STEPS = 24
_FIRST_STEPS_PER_SECOND = 10  # Until the deadline. This shortens only an uncompiled first interval.
_INTERVAL_GROWTH = 0.4  # Of the steps so far. Noisy tables reach their best within the first few.
_MIN_INTERVAL_COUNT = 6
_MIN_REMAINING_FRACTION = 0.03  # Of the steps. Fewer before a deadline do not repay an evaluation.


class IntervalSchedule:
    """The steps of the next interval run from `start` to `stop`, of `step_count` in all.

    Args:
        deadline: a value of `time.monotonic`. `step_count` falls so that training ends by then.
    """

    def __init__(self, step_count: int, deadline: float = math.inf) -> None:
        self.step_count = self._planned_step_count = step_count
        self._deadline, self._start_time = deadline, time.monotonic()
        max_steps = max(2, _FIRST_STEPS_PER_SECOND * (deadline - self._start_time))
        self.start, self.stop = 0, int(min(self._find_stop(0), max_steps))
        self._includes_compilation = self.stop == self._find_stop(0)

    def count_planned_intervals(self) -> int:
        stop, count = self.stop, 1
        while stop < self.step_count:
            stop, count = self._find_stop(stop), count + 1
        return count

    def advance(self, reserved_seconds: float = 0) -> bool:
        """Move to the next interval, or return False. `reserved_seconds` must remain at the end."""
        now = time.monotonic()
        seconds_per_step = (now - self._start_time) / (self.stop - self.start)
        if self._includes_compilation:  # Then this interval does not predict the others.
            seconds_per_step, self._includes_compilation = 0, False
        remaining_seconds = self._deadline - now - reserved_seconds
        affordable_steps = remaining_seconds / max(seconds_per_step, 1e-9)
        self.start, self._start_time = self.stop, now
        if affordable_steps < max(2, _MIN_REMAINING_FRACTION * self.start):
            return False
        self.step_count = int(min(self._planned_step_count, self.start + affordable_steps))
        # With half of the remaining time, an interval ends in time even at half the speed.
        self.stop = int(min(self._find_stop(self.start), self.start + affordable_steps / 2))
        return self.start < self.step_count

    def _find_stop(self, start: int) -> int:
        length = max(_MIN_INTERVAL_STEPS, _INTERVAL_GROWTH * start)
        length = min(length, self.step_count / _MIN_INTERVAL_COUNT)
        return min(start + math.ceil(length), self.step_count)
