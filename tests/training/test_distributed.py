"""MPI and Dask, with real processes that communicate only by shared memory and loopback."""

import os
import re
import subprocess
import sys
from pathlib import Path

import joblib
import numpy as np
import pytest
from backend_fixtures import BACKENDS, import_optional
from sklearn.datasets import load_wine
from sklearn.model_selection import GridSearchCV

from polymlp import MLPClassifier, TabularClassifier
from polymlp.training.batch_layout import compute_shard_batch_sizes

TESTS_DIRECTORY = Path(__file__).parents[1]


def run_mpiexec(rank_count, *arguments):
    """Run Python with `arguments` on `rank_count` local ranks, and return the output."""
    import_optional("mpi4py")
    mpiexec = Path(sys.executable).with_name("mpiexec")
    local_options = ["-launcher", "fork", "-iface", "lo", "-hosts", "127.0.0.1"]
    command = [mpiexec, *local_options, "-n", str(rank_count), sys.executable, *arguments]
    variables = {"FI_PROVIDER": "shm", "UCX_TLS": "self,sm", "MPIEXEC_TIMEOUT": "200"}
    variables["MPIR_CVAR_ENABLE_HEAVY_YIELD"] = "1"  # A waiting rank sleeps instead of spinning.
    result = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr + result.stdout
    return result.stdout


def test_mpi_cases_pass_on_three_ranks(tmp_path):
    output = run_mpiexec(3, "-m", "mpi4py", TESTS_DIRECTORY / "mpi_cases.py", tmp_path, *BACKENDS)
    assert output.count("check_all_ranks_stop_and_rank_0_saves") == 3


def test_mpi_example_reaches_expected_accuracy():
    output = run_mpiexec(2, TESTS_DIRECTORY.parent / "examples" / "mpi_digits.py")
    assert re.fullmatch(r"2 ranks, accuracy: (89|9\d)\.\d%\n", output)


@pytest.mark.parametrize("seed", range(20))
def test_shards_fill_every_batch_and_use_every_row(seed):
    rng = np.random.default_rng(seed)
    max_row_count = 10 ** rng.integers(1, 4)
    row_counts = [1, *rng.integers(0, max_row_count, 4).tolist()]
    batch_size = rng.integers(1, 50)
    shards = [compute_shard_batch_sizes(row_counts, batch_size, rank) for rank in range(5)]
    counts, offsets = np.stack(shards, axis=1)  # Each has shape (ranks, batches).
    assert counts.min() >= 0
    assert counts.sum(axis=1).tolist() == row_counts
    assert (counts.sum(axis=0)[:-1] == batch_size).all()
    assert np.array_equal(offsets, counts.cumsum(axis=0) - counts)


@pytest.mark.filterwarnings("ignore")
def test_grid_search_on_dask_cluster_matches_local_search():
    distributed = import_optional("distributed")
    X, y = load_wine(return_X_y=True)
    searches = [
        GridSearchCV(MLPClassifier(random_state=0), {"alpha": [1e-4, 100]}, cv=2),
        GridSearchCV(TabularClassifier(random_state=0), {"effort": [0.02, 0.05]}, cv=2),
    ]
    expected = [search.fit(X, y).cv_results_["mean_test_score"] for search in searches]
    cluster = distributed.LocalCluster(
        n_workers=2,
        threads_per_worker=2,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        worker_dashboard_address="127.0.0.1:0",
    )
    with cluster, distributed.Client(cluster) as client, joblib.parallel_config("dask", n_jobs=-1):
        actual = [search.fit(X, y).cv_results_["mean_test_score"] for search in searches]
        has_compiled_by_worker = client.run(lambda: "polymlp_llvm.runtime.program" in sys.modules)
        assert any(has_compiled_by_worker.values())
    np.testing.assert_allclose(actual, expected, atol=0.012)
