"""`python -m polymlp` lists each backend with its device, or the reason that it is unavailable."""

from polymlp.errors import BackendUnavailableError
from polymlp.runtime.registry import get_backend, get_backend_names


def get_backend_status(name: str) -> str:
    try:
        backend = get_backend(name)
    except BackendUnavailableError as error:
        return str(error)
    suffix = " (default)" if name == get_backend("auto").name else ""
    return f"ready on {backend.device}{suffix}"


if __name__ == "__main__":
    for name in get_backend_names():
        print(f"{name:8}{get_backend_status(name)}")
