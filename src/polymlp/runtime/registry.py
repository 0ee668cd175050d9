"""Finding backends through the `polymlp.backends` entry points."""

from contextlib import suppress
from functools import cache
from typing import Any

from polymlp.argument_checks import get_choice
from polymlp.backend import Backend
from polymlp.errors import BackendUnavailableError


@cache
def _get_entry_points() -> dict[str, Any]:
    from importlib.metadata import entry_points  # slow to import, and not needed until now

    return {entry.name: entry for entry in entry_points(group="polymlp.backends")}


def get_backend_names() -> list[str]:
    """Every installed backend, whether or not it can run."""
    return sorted(_get_entry_points())


def available_backends() -> list[str]:
    """The names of the backends that work on this host."""
    names = []
    for name in get_backend_names():
        with suppress(BackendUnavailableError):
            get_backend(name)
            names.append(name)
    return names


def get_backend(backend: str | Backend = "auto", **options: Any) -> Backend:
    """Return the backend with this name, constructed with the `options` that are not None.

    "auto" is the available backend for NumPy arrays with the highest priority. A backend that is
    named but cannot run raises `BackendUnavailableError`.
    """
    options = {name: value for name, value in options.items() if value is not None}
    if isinstance(backend, Backend):
        if options:
            raise ValueError(
                f"{backend!r} is already constructed: pass {options} to its constructor"
            )
        return backend
    name = _find_best_backend_name("numpy") if backend == "auto" else backend
    if name is None:
        raise BackendUnavailableError("no backend takes NumPy arrays: is polymlp installed?")
    return _create_backend(name, **options)


def get_backend_for_array(backend: str | Backend, array: Any) -> Backend:
    """As `get_backend`, but given another library's array, in that library and on its device."""
    library = type(array).__module__.partition(".")[0]
    if isinstance(backend, str) and library != "numpy":
        name = _find_best_backend_name(library) if backend == "auto" else backend
        if name and _load_class(name).arrays == library:
            return get_backend(name, device=_load_class(name).device_of(array))
    return get_backend(backend)


def _load_class(name: str) -> type[Backend]:
    entry = get_choice("backend", name, _get_entry_points())
    try:
        return entry.load()
    except Exception as error:  # a broken third-party plugin must not break the others
        raise BackendUnavailableError(f"the {name} plugin failed to load: {error!r}") from error


@cache
def _create_backend(name: str, /, **options: Any) -> Backend:
    backend_type = _load_class(name)
    try:
        return backend_type(**options)
    except TypeError as error:
        error.add_note(f"Arguments that Network does not know go to the backend: {options}")
        raise
    except ImportError as error:
        hint = f'; pip install "{backend_type.requirement}"' if backend_type.requirement else ""
        raise BackendUnavailableError(f"the {name} backend cannot run: {error}{hint}") from error


@cache
def _find_best_backend_name(arrays: str) -> str | None:
    candidates = []
    for name in get_backend_names():
        with suppress(BackendUnavailableError):
            if _load_class(name).arrays == arrays:
                candidates.append((_create_backend(name).priority, name))
    return max(candidates)[1] if candidates else None
