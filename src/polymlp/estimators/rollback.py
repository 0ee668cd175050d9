"""Undoing the attribute assignments of a failed `fit`."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def restore_attributes_on_error(estimator: object) -> Iterator[None]:
    """Restore the attributes of `estimator` on any exception, including `KeyboardInterrupt`.

    The copy is shallow, so the body must replace attributes instead of mutating them.
    """
    attributes = dict(vars(estimator))
    try:
        yield
    except BaseException:
        estimator.__dict__ = attributes
        raise
