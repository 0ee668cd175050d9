"""ctypes bindings for cuBLAS matmuls. CuPy's own bindings raise an error during stream capture."""

import ctypes
from functools import cache
from typing import Any, NamedTuple

# Values of cudaDataType_t. Buffers of dtype uint16 hold bfloat16 values.
_DATA_TYPES = {"float32": 0, "float64": 1, "uint16": 14}
_CUBLAS_COMPUTE_32F = 68
_CUBLAS_COMPUTE_64F = 70
_CUBLAS_COMPUTE_32F_FAST_TF32 = 77
_CUBLAS_GEMM_DEFAULT = -1
_CUBLAS_STATUS_ALLOC_FAILED = 3


class Matrix(NamedTuple):
    """A column-major matrix in device memory."""

    address: int
    dtype: str
    leading_dimension: int
    """The stride between columns, in elements."""
    is_transposed: bool = False
    batch_stride: int = 0
    """The stride between the matrices of a batch, in elements."""


class MatmulShape(NamedTuple):
    """After any transposition, A has shape (m, k) and B (k, n)."""

    m: int
    n: int
    k: int
    batch_count: int


@cache
def load_library() -> Any:
    from cuda.pathfinder import load_nvidia_dynamic_lib

    return ctypes.CDLL(load_nvidia_dynamic_lib("cublas").abs_path)


class CublasHandle:
    """A cuBLAS handle that is permanently bound to one stream and one workspace.

    Without a preallocated workspace, cuBLAS would allocate memory during stream capture.
    """

    def __init__(self, stream_pointer: int, workspace_address: int, workspace_bytes: int) -> None:
        self._library = load_library()
        self._handle = ctypes.c_void_p()
        _check_status(self._library.cublasCreate_v2(ctypes.byref(self._handle)))
        stream = ctypes.c_void_p(stream_pointer)
        _check_status(self._library.cublasSetStream_v2(self._handle, stream))
        workspace = ctypes.c_void_p(workspace_address)
        size = ctypes.c_size_t(workspace_bytes)
        _check_status(self._library.cublasSetWorkspace_v2(self._handle, workspace, size))

    def launch_matmul(
        self, A: Matrix, B: Matrix, C: Matrix, shape: MatmulShape, use_tf32: bool
    ) -> None:
        """Enqueue `C = A @ B`, for each matrix of the batch."""
        is_float64 = C.dtype == "float64"
        scalar_type = ctypes.c_double if is_float64 else ctypes.c_float
        if is_float64:
            compute_type = _CUBLAS_COMPUTE_64F
        elif use_tf32:
            compute_type = _CUBLAS_COMPUTE_32F_FAST_TF32
        else:
            compute_type = _CUBLAS_COMPUTE_32F
        library, is_batched = self._library, shape.batch_count > 1
        gemm = library.cublasGemmStridedBatchedEx if is_batched else library.cublasGemmEx
        status = gemm(
            self._handle,
            int(A.is_transposed),
            int(B.is_transposed),
            shape.m,
            shape.n,
            shape.k,
            ctypes.byref(scalar_type(1)),  # alpha
            *_make_matrix_arguments(A, is_batched),
            *_make_matrix_arguments(B, is_batched),
            ctypes.byref(scalar_type(0)),  # beta
            *_make_matrix_arguments(C, is_batched),
            *([shape.batch_count] if is_batched else []),
            compute_type,
            _CUBLAS_GEMM_DEFAULT,
        )
        _check_status(status)


def _make_matrix_arguments(matrix: Matrix, is_batched: bool) -> list[Any]:
    arguments = ctypes.c_void_p(matrix.address), _DATA_TYPES[matrix.dtype], matrix.leading_dimension
    return [*arguments, ctypes.c_longlong(matrix.batch_stride)] if is_batched else [*arguments]


def _check_status(status: int) -> None:
    if status == _CUBLAS_STATUS_ALLOC_FAILED:
        raise MemoryError("cuBLAS could not allocate GPU memory (CUBLAS_STATUS_ALLOC_FAILED)")
    if status:
        raise RuntimeError(f"cuBLAS failed with status {status}")
