"""The pool of worker threads. A caller never depends on them: it can do all of its work itself."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from typing import Any

MAX_WORKER_COUNT = os.cpu_count() or 1


@cache
def _get_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(MAX_WORKER_COUNT, "polymlp")


def try_submit[T](function: Callable[[], T]) -> Future[T] | None:
    """Submit `function`. Return None if the pool is shutting down, for a fork or at exit."""
    with suppress(RuntimeError):
        return _get_pool().submit(function)
    return None


def map_parallel(
    function: Callable[[Any], Any], items: Sequence[Any], thread_count: int
) -> list[Any]:
    """Return `function(item)` for each item, using `thread_count` threads including the caller."""
    # A canceled future stays in the pool's queue, so `run_jobs` must hold no arrays at the end.
    pending_jobs = iter([(index, partial(function, item)) for index, item in enumerate(items)])

    def run_jobs() -> dict[int, Any]:
        try:
            return {index: job() for index, job in pending_jobs}
        finally:
            list(pending_jobs)  # After an exception or Ctrl-C, this stops the other threads too.

    futures = [try_submit(run_jobs) for _ in range(1, min(thread_count, len(items)))]
    results = run_jobs()
    for future in filter(None, futures):
        if not future.cancel():
            results |= future.result()
    return [results[index] for index in range(len(items))]


def shutdown_pool() -> None:
    """Wait for all workers to exit. The next submission starts a new pool."""
    _get_pool().shutdown()
    _get_pool.cache_clear()


if hasattr(os, "register_at_fork"):  # A child would inherit the pool without its threads.
    os.register_at_fork(before=shutdown_pool, after_in_child=_get_pool.cache_clear)
