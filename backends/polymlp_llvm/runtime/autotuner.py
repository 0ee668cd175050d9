"""Chooses between serial and parallel execution of a program by timing its calls."""

from polymlp_llvm.schedule.tuning import TuningConfig


class ThreadingAutotuner:
    """Tracks whether worker threads currently make one program faster.

    They may not if the cores are busy or share no cache. Results are identical in both modes.
    All times are seconds per step, and 0 means unknown.
    """

    def __init__(self, estimated_serial_seconds: float, tuning: TuningConfig) -> None:
        self._tuning = tuning
        is_reliable = estimated_serial_seconds > tuning.min_reliable_estimate_seconds
        self._estimated_serial_seconds = estimated_serial_seconds if is_reliable else 0
        self._parallel_seconds = 0.0
        self._serial_seconds = 0.0
        self._call_count = 0

    def should_use_threads(self) -> bool:
        """Choose the mode of the next call: the faster one, with periodic retries of the other."""
        tuning = self._tuning
        self._call_count += 1
        if self._call_count in tuning.parallel_warmup_calls:
            return True
        serial_seconds = self._serial_seconds or self._estimated_serial_seconds
        if self._parallel_seconds < tuning.clear_speedup_time_ratio * serial_seconds:
            return True
        is_parallel_faster = self._parallel_seconds < self._serial_seconds
        is_retry = self._call_count % tuning.retry_interval_calls == 0
        return not is_parallel_faster if is_retry else is_parallel_faster

    def record_timing(self, used_threads: bool, seconds: float) -> None:
        growth = self._tuning.max_timing_growth_factor
        if used_threads:
            self._parallel_seconds = min(seconds, growth * (self._parallel_seconds or seconds))
        else:
            self._serial_seconds = min(seconds, growth * (self._serial_seconds or seconds))
