"""Running Python in a new process, for tests of imports, signals and resource limits."""

import os
import subprocess
import sys
import textwrap


def run_python(*arguments, **options):
    """Run Python with `arguments` and return the finished process, with its output as text."""
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **options)


def run_script(script, *arguments, **options):
    """Run the source code `script`, which can be indented, as `run_python` does."""
    return run_python("-c", textwrap.dedent(script), *arguments, **options)


def get_script_output(script, **variables):
    """Return the output of `script`, which must succeed.

    Its environment has `variables`, and inherits no variable that limits threads.
    """
    inherited = {name: value for name, value in os.environ.items() if "_NUM_THREADS" not in name}
    result = run_script(script, env=inherited | variables)
    assert result.returncode == 0, result.stderr
    return result.stdout
