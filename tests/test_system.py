"""Memory and thread limits from cgroups, environment variables and threadpoolctl."""

import os
import sys

import pytest
from subprocesses import get_script_output

from polymlp import Network, system

GB = 10**9


@pytest.fixture
def write_cgroup(tmp_path, monkeypatch):
    """Simulate a host with 64 CPUs, and return a function that writes its cgroup files."""

    def clear_caches():
        system.get_memory_limit.cache_clear()
        system._get_cpu_quota.cache_clear()

    def write_files(membership, files):
        (tmp_path / "membership").write_text(membership)
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")
        clear_caches()

    monkeypatch.setattr(system, "_CGROUP_MEMBERSHIP_PATH", tmp_path / "membership")
    monkeypatch.setattr(system, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(os, "process_cpu_count", lambda: 64)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    clear_caches()
    yield write_files
    clear_caches()


def make_v1_quota(directory, quota):
    return {f"{directory}/cpu.cfs_quota_us": quota, f"{directory}/cpu.cfs_period_us": 100_000}


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "5000 100000"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/", {"cpu.max": ""}, 64),
        ("0::/a/b:c", {"a/cpu.max": "200000 100000", "a/b:c/cpu.max": "800000 100000"}, 2),
        ("3:cpuset:/\n2:cpu,cpuacct:/job\n0::/", make_v1_quota("cpu/job", 400_000), 4),
        ("2:cpu,cpuacct:/docker/id", make_v1_quota("cpu", 150_000), 2),
        ("2:cpu:/", make_v1_quota("cpu", -1), 64),
    ],
)
def test_cpu_count_follows_cgroup_quota(write_cgroup, membership, files, expected):
    write_cgroup(membership, files)
    assert system.get_cpu_count() == expected


@pytest.mark.parametrize(("setting", "expected"), [("1", 1), ("3,2", 3), ("0", 64), ("all", 64)])
def test_cpu_count_follows_omp_num_threads(write_cgroup, monkeypatch, setting, expected):
    monkeypatch.setenv("OMP_NUM_THREADS", setting)
    assert system.get_cpu_count() == expected


@pytest.mark.skipif(os.name != "posix", reason="Windows has no memory limit to check")
@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/", {"memory.max": GB}),
        ("0::/a/b", {"a/memory.max": GB, "a/b/memory.max": "max"}),
        ("4:memory:/docker/id", {"memory/memory.limit_in_bytes": GB}),
        (
            "4:memory:/job\n0::/",
            {"memory/memory.limit_in_bytes": 2**63 - 4096, "memory/job/memory.limit_in_bytes": GB},
        ),
    ],
)
def test_network_over_cgroup_memory_limit_is_rejected(write_cgroup, membership, files):
    write_cgroup(membership, files)
    with pytest.raises(MemoryError, match=r"limited to 1\.0 GB"):
        Network.from_sizes([20_000, 20_000], backend="numpy")


THREAD_COUNT_PREAMBLE = """
    import threading, numpy as np, polymlp
    from threadpoolctl import threadpool_limits

    X = np.ones((1024, 256), "float32")
    def make_network():
        return polymlp.Network.from_sizes([256, 256, 1])
    def print_thread_count(network):
        network.fit(X, X[:, 0], epochs=1, batch_size=512)
        network.predict(X)
        print(threading.active_count())
"""
requires_two_cpus = pytest.mark.skipif(system.get_cpu_count() < 2, reason="requires two CPUs")


@requires_two_cpus
@pytest.mark.parametrize("environment", [{}, {"OPENBLAS_NUM_THREADS": "1"}])
def test_threadpool_limits_applies_only_inside_its_block(environment):
    script = """
    network = make_network()
    with threadpool_limits(1):
        print_thread_count(network)
    network.predict(X)
    print(threading.active_count() > 1)
    """
    output = get_script_output(THREAD_COUNT_PREAMBLE + script, **environment)
    assert output.split() == ["1", "True"]


@pytest.mark.skipif(sys.platform == "darwin", reason="threadpoolctl cannot limit Accelerate")
def test_threadpool_limits_applies_before_backend_is_loaded():
    script = """
    with threadpool_limits(1):
        print_thread_count(make_network())
    """
    assert get_script_output(THREAD_COUNT_PREAMBLE + script).split() == ["1"]
