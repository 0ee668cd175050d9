"""Exception types for failures other than invalid arguments."""

from collections.abc import Iterator
from contextlib import contextmanager


class BackendUnavailableError(RuntimeError):
    """A backend cannot run on this host. The message names the missing requirement."""


class DivergenceError(FloatingPointError, ValueError):
    """Training diverged. The network keeps its parameters from before the divergence."""


@contextmanager
def require_extra(extra_name: str) -> Iterator[None]:
    """Wrap the import of an optional dependency, so that a failure names the extra to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(f'{error}: pip install "polymlp[{extra_name}]"') from error
