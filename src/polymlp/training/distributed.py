"""Communicators: the collective operations of a fit, and how one rank's error stops all ranks.

There are two collectives: an all-gather, and the all-reduce of gradients, which is called a known
number of times between all-gathers. A rank that fails joins the next one with an error flag.
"""

import os
import pickle
import platform
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Protocol

import numpy as np

from polymlp.backend import Backend
from polymlp.packing import split_flat_array
from polymlp.programs import Exchange
from polymlp.types import Array


class Communicator(Protocol):
    rank: int

    @property
    def exchange(self) -> Exchange | None:
        """The all-reduce of gradients, or None in a single process."""

    def all_gather(self, value: Any) -> list[Any]:
        """Return every rank's `value`, on every rank."""

    def broadcast(self, arrays: list[Array]) -> list[Array]:
        """Return rank 0's `arrays`, on this rank's device. The arguments may be overwritten."""

    def expect_all_reduces(self, count: int) -> None:
        """Declare that `count` calls of `exchange` come before the next `all_gather`."""

    def propagate_errors(self) -> AbstractContextManager[None]:
        """Return a context in which an error on any rank is raised on all ranks."""


class LocalCommunicator:
    """The communicator of a fit without `comm`."""

    rank = 0
    exchange = None

    def all_gather(self, value: Any) -> list[Any]:
        return [value]

    def broadcast(self, arrays: list[Array]) -> list[Array]:
        return arrays

    def expect_all_reduces(self, count: int) -> None:
        pass

    def propagate_errors(self) -> AbstractContextManager[None]:
        return nullcontext()


class _PropagatedError(BaseException):
    """Wraps an error that every rank has already received."""


class MpiCommunicator:
    """A `Communicator` over an mpi4py communicator, and its own `Exchange`."""

    def __init__(self, comm: Any, backend: Backend, dtype: str, parameter_count: int) -> None:
        if not hasattr(comm, "Allreduce"):
            raise ValueError(f"comm must be a communicator such as MPI.COMM_WORLD, not {comm!r}")
        from mpi4py import MPI

        self.rank = comm.Get_rank()
        self._comm, self._backend, self._in_place = comm, backend, MPI.IN_PLACE
        self._buffer = np.zeros(parameter_count + 1, dtype)  # The last element is the error flag.
        self._region: Array | None = None  # A program's own buffer, if that is used instead.
        # A count is declared first, and becomes pending at the first all-reduce.
        self._declared_count = self._pending_count = 0
        self._is_cuda_aware = "cuda" in comm.Get_info().get("mpi_memory_alloc_kinds", "")
        affinity = os.sched_getaffinity(0) if sys.platform == "linux" else None
        cores = platform.node(), affinity
        self.colocated_rank_count = comm.allgather(cores).count(cores)

    @property
    def exchange(self) -> Exchange:
        return self

    @contextmanager
    def propagate_errors(self) -> Iterator[None]:
        try:
            try:
                yield
                self.all_gather(None)
            except _PropagatedError:
                raise
            except BaseException as error:
                if self._pending_count:
                    flags = np.ones_like(self._buffer if self._region is None else self._region)
                    self._comm.Allreduce(self._in_place, flags)
                self._comm.allgather((_serialize_error(error, self.rank), None))
                raise
        except _PropagatedError as wrapper:
            raise wrapper.args[0] from None

    def all_gather(self, value: Any) -> list[Any]:
        errors, values = zip(*self._comm.allgather((None, value)))
        for error in filter(None, errors):
            raise _PropagatedError(_deserialize_error(*error))
        return list(values)

    def broadcast(self, arrays: list[Array]) -> list[Array]:
        host_arrays = [self._backend.to_numpy(array) for array in arrays]
        # Use rank 0's memory order, because transposing is slow.
        local_orders = ["F" if a.strides[0] < a.strides[1] else "C" for a in host_arrays]
        orders = self.all_gather(local_orders)[0]
        host_arrays = [np.asarray(array, order=order) for array, order in zip(host_arrays, orders)]
        for array in host_arrays:
            self._comm.Bcast(array.ravel("K"))
        return [self._backend.asarray(array) for array in host_arrays]

    def expect_all_reduces(self, count: int) -> None:
        self._declared_count = count

    def __call__(self, arrays: list[Array], region: Array | None = None) -> list[Array]:
        if self._declared_count:
            layout = None if region is None else _get_region_layout(region, arrays)
            is_layout_shared = all(other == layout for other in self.all_gather(layout))
            self._region = region if is_layout_shared else None
            self._declared_count, self._pending_count = 0, self._declared_count
        if self._region is not None and region is not None:
            region[-1] = 0
            self._all_reduce(region)
            return arrays
        if isinstance(arrays[0], np.ndarray):
            return self._all_reduce_host_arrays(arrays)
        return self._all_reduce_device_arrays(arrays)

    def _all_reduce_host_arrays(self, arrays: list[Array]) -> list[Array]:
        views = split_flat_array(np, self._buffer, (array.shape for array in arrays))
        for view, array in zip(views, arrays):
            view[...] = array
        self._all_reduce(self._buffer)
        for view, array in zip(views, arrays):
            array[...] = view
        return arrays

    def _all_reduce_device_arrays(self, arrays: list[Array]) -> list[Array]:
        backend, xp = self._backend, self._backend.xp
        error_flag = xp.zeros(1, dtype=arrays[0].dtype, device=backend.device)
        buffer = xp.concat([*arrays, error_flag], axis=None)
        if self._is_cuda_aware and hasattr(buffer, "__cuda_array_interface__"):
            backend.synchronize()
            self._all_reduce(buffer)
        else:
            host_buffer = np.array(backend.to_numpy(buffer))
            self._all_reduce(host_buffer)
            buffer = backend.asarray(host_buffer)
        return split_flat_array(xp, buffer, (array.shape for array in arrays))

    def _all_reduce(self, buffer: Array) -> None:
        self._pending_count -= 1
        self._comm.Allreduce(self._in_place, buffer)
        if buffer[-1]:
            self.all_gather(None)  # Receives the error, and raises it.


def sum_over_ranks(communicator: Communicator, *values: float) -> list[float]:
    return [sum(column) for column in zip(*communicator.all_gather(values))]


def _get_region_layout(region: Array, arrays: list[Array]) -> Any:
    return region.size, [(a.ctypes.data - region.ctypes.data, a.strides) for a in arrays]


def _serialize_error(error: BaseException, rank: int) -> tuple[bytes, str, int]:
    try:
        return pickle.dumps(error), repr(error), rank
    except Exception:  # A user's exception can hold objects that cannot be pickled.
        return b"", repr(error), rank


def _deserialize_error(pickled: bytes, text: str, rank: int) -> BaseException:
    try:
        error = pickle.loads(pickled)
    except Exception:  # Its class may be defined only on the rank that raised it.
        error = RuntimeError(text)
    error.add_note(f"This happened on rank {rank}.")
    return error
