"""The memory and the number of threads that this process is allowed to use."""

import math
import os
from contextlib import suppress
from contextvars import ContextVar
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any

_CGROUP_MEMBERSHIP_PATH = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")

# Per thread, so that overlapping `with` blocks in two threads cannot restore a stale limit.
_threadpoolctl_limit = ContextVar[float]("threadpoolctl_limit", default=math.inf)


def require_memory(byte_count: int, description: str) -> None:
    """Raise a MemoryError that starts with `description` if `byte_count` exceeds the limit.

    With overcommit, the allocation would succeed, and the kernel would kill the process later.
    """
    limit = get_memory_limit()
    if byte_count > limit:
        raise MemoryError(
            f"{description} requires {byte_count / 1e9:,.1f} GB of memory, "
            f"but this process is limited to {limit / 1e9:,.1f} GB"
        )


@cache
def get_memory_limit() -> float:
    """Return the lower of the physical memory and the cgroup limit, in bytes."""
    if os.name != "posix":  # Windows does not overcommit, so the allocation itself raises.
        return math.inf
    physical_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    v1_limits = _read_cgroup_limits("memory", "memory.limit_in_bytes")
    v2_limits = _read_cgroup_limits("", "memory.max")
    cgroup_limits = [values[0] for values in v1_limits + v2_limits]
    return min([physical_bytes, *cgroup_limits])


def get_cpu_count() -> int:
    """Return the CPUs in the affinity mask, capped by the cgroup quota and `OMP_NUM_THREADS`."""
    cpu_count = min(os.process_cpu_count() or 1, _get_cpu_quota())
    # joblib and Dask set this variable in their worker processes.
    nesting_levels = os.environ.get("OMP_NUM_THREADS", "").split(",")
    setting = nesting_levels[0].strip()
    if setting.isdecimal() and int(setting) > 0:
        cpu_count = min(cpu_count, int(setting))
    return int(cpu_count)


def get_thread_limit() -> int:
    """Return `get_cpu_count()`, capped by an active `threadpoolctl.threadpool_limits`."""
    limit = min(get_cpu_count(), _threadpoolctl_limit.get())
    # A limit that was set before `register_thread_pool` ran, or by another thread, shows in BLAS.
    for controller, environment_limit in _find_blas_controllers():
        blas_limit = controller.num_threads
        if blas_limit and str(blas_limit) != environment_limit:
            limit = min(limit, blas_limit)
    return int(limit)


@cache
def register_thread_pool(library_prefix: str) -> None:
    """Make threadpoolctl control `get_thread_limit`.

    threadpoolctl finds thread pools by shared library. `library_prefix` is the start of such a
    library's file name. Call this before loading it, because threadpoolctl caches its matches.
    """
    import threadpoolctl

    class Controller(threadpoolctl.LibController):  # type: ignore[misc]
        user_api = internal_api = "polymlp"
        filename_prefixes = (library_prefix, f"lib{library_prefix}")

        def get_num_threads(self) -> int:
            return int(min(get_cpu_count(), _threadpoolctl_limit.get()))

        def set_num_threads(self, num_threads: int) -> None:
            # Restoring the default removes the limit, so that a later affinity mask still applies.
            _threadpoolctl_limit.set(num_threads if 0 < num_threads < get_cpu_count() else math.inf)

        def get_version(self) -> None:
            return None

    threadpoolctl.register(Controller)


@cache
def _find_blas_controllers() -> list[tuple[Any, str | None]]:
    """Return each BLAS controller with its environment variable's value, which limits only BLAS."""
    import threadpoolctl

    # BLIS is excluded because its default is one thread.
    selection = threadpoolctl.ThreadpoolController().select(internal_api=["openblas", "mkl"])
    return [
        (controller, os.environ.get(f"{controller.internal_api.upper()}_NUM_THREADS"))
        for controller in selection.lib_controllers
    ]


@cache
def _get_cpu_quota() -> float:
    """Return the cgroup quota in CPUs, rounded up. joblib reads only the root cgroup."""
    v1_limits = _read_cgroup_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    v2_limits = _read_cgroup_limits("", "cpu.max")
    quotas = [math.ceil(quota / period) for quota, period in v1_limits + v2_limits]
    return min(quotas, default=math.inf)


def _read_cgroup_limits(controller: str, *file_names: str) -> list[list[int]]:
    """Return the integers in `file_names` for each cgroup that sets a limit on this process."""
    limits = []
    for directory in _find_cgroup_directories(controller):
        # The files are absent where the controller is disabled. "max" or -1 means unlimited.
        with suppress(OSError, ValueError):
            text = " ".join((directory / name).read_text() for name in file_names)
            values = [int(field) for field in text.split()]
            if min(values) > 0:
                limits.append(values)
    return limits


def _find_cgroup_directories(controller: str) -> list[Path]:
    """Return this process's cgroup and its ancestors, for a v1 `controller` or "" for v2.

    A container can have its own cgroup mounted at the root, which is the last ancestor.
    """
    try:
        membership = os.fsdecode(_CGROUP_MEMBERSHIP_PATH.read_bytes())
    except OSError:  # The host is not Linux, or /proc is not mounted.
        return []
    for line in membership.splitlines():
        _, controllers, path = line.split(":", 2)
        if controller in controllers.split(","):
            cgroup = PurePosixPath(path.lstrip("/"))
            return [_CGROUP_ROOT / controller / name for name in (cgroup, *cgroup.parents)]
    return []
