"""Discovery and lazy loading of backends."""

import pytest
from backend_fixtures import BACKENDS, REQUIRED, import_optional
from subprocesses import run_python, run_script
from test_docs import ROOT, extract_code_blocks

import polymlp


def test_required_backends_are_available():
    required_names = {"numpy", "llvm"} | ({"jax", "torch"} & set(REQUIRED))
    assert required_names <= set(polymlp.available_backends())


def test_import_and_fit_load_no_unused_library():
    script = """
        import sys, polymlp
        slow_imports = {"llvmlite", "sklearn", "cupy", "jax", "torch"}
        print(sorted(slow_imports & set(sys.modules)))
        polymlp.Network.from_sizes([1, 1]).fit([1], [1])
        print(sorted(slow_imports & set(sys.modules)))
    """
    assert run_script(script).stdout == "[]\n['llvmlite']\n"


def test_error_for_missing_library_names_extra():
    script = "import sys, polymlp; sys.modules['cupy'] = None; polymlp.get_backend('cupy')"
    assert 'pip install "polymlp[gpu]"' in run_script(script).stderr


@pytest.mark.skipif("cupy" in BACKENDS, reason="this host has a GPU")
def test_error_for_missing_gpu_names_driver_or_device():
    import_optional("cupy")
    with pytest.raises(polymlp.BackendUnavailableError, match=r"driver|no CUDA device"):
        polymlp.Network.from_sizes([1, 1], backend="cupy")


def test_documented_plugin_is_discovered_and_conforms(tmp_path):
    page = ROOT / "docs" / "writing-a-backend.md"
    project = extract_code_blocks(page, "toml")[0]
    # A second entry point that cannot be imported must not affect the first.
    project = project.replace("\nstrict =", '\nbroken = "absent:Nothing"\nstrict =')
    (tmp_path / "pyproject.toml").write_text(project)
    (tmp_path / "polymlp_strict.py").write_text(extract_code_blocks(page, "python")[0])
    site_directory = tmp_path / "site"
    pip_options = ["--no-build-isolation", "--no-deps", "--target", site_directory]
    run_python("-m", "pip", "install", *pip_options, ".", cwd=tmp_path, check=True)
    # The listing would import these libraries, which takes seconds.
    for module_name in ("cupy", "jax", "torch"):
        (site_directory / f"{module_name}.py").write_text("raise ImportError('disabled')")

    listing = run_python("-m", "polymlp", cwd=site_directory).stdout
    assert "strict  ready on" in listing
    assert "llvm    ready on cpu (default)" in listing
    assert "broken plugin failed to load" in listing

    # `TestEveryBackend` runs the full suite on the same array library, so a subset suffices here.
    selection = "hand_calculation or device_inputs or copies or nonfinite or permutation"
    suite = run_python("-m", "polymlp.testing", "strict", "-k", selection, cwd=site_directory)
    assert suite.returncode == 0, suite.stdout
