"""The cuBLAS functions that the backend calls, as NVIDIA documents them."""

import ctypes

import numpy as np

# The values of cudaDataType_t and cublasComputeType_t, independent of those in the backend.
DTYPES = {0: "float32", 1: "float64", 14: "uint16"}
SCALAR_BYTES_BY_COMPUTE_TYPE = {68: 4, 77: 4, 70: 8}
CUBLAS_STATUS_SUCCESS = 0


def decode_bfloat16(matrix):
    """Convert bfloat16 bits, stored as uint16, to float32. Return other dtypes unchanged."""
    if matrix.dtype != np.uint16:
        return matrix
    return (matrix.astype(np.uint32) << 16).view(np.float32)


def view_matrices(pointer, data_type, stride, batch_stride, is_transposed, shape):
    """Return a view of column-major matrices, with `shape` (batch, rows, columns) as operands."""
    dtype = np.dtype(DTYPES[data_type])
    shape = (shape[0], shape[2], shape[1]) if is_transposed else shape
    assert stride >= shape[1]
    strides = np.array([batch_stride.value, 1, stride]) * dtype.itemsize
    size_bytes = int(strides @ (np.array(shape) - 1)) + dtype.itemsize
    memory = (ctypes.c_char * size_bytes).from_address(pointer.value)
    matrices = np.ndarray(shape, dtype, memory, 0, strides)
    return matrices.mT if is_transposed else matrices


class FakeCublas:
    def __init__(self, cupy):
        self.cupy = cupy
        self.streams, self.handles_with_workspace = {}, set()
        self.gemm_types = set()  # The operand data type and the compute type of each call.
        self.batch_counts = set()

    def cublasCreate_v2(self, handle):
        handle._obj.value = len(self.streams) + 1
        self.streams[handle._obj.value] = self.cupy.streams[0]
        return CUBLAS_STATUS_SUCCESS

    def cublasSetStream_v2(self, handle, stream_id):
        self.streams[handle.value] = self.cupy.streams[stream_id.value]
        self.handles_with_workspace.discard(handle.value)
        return CUBLAS_STATUS_SUCCESS

    def cublasSetWorkspace_v2(self, handle, workspace, workspace_size_in_bytes):
        assert workspace.value % 256 == 0
        self.handles_with_workspace.add(handle.value)
        return CUBLAS_STATUS_SUCCESS

    # fmt: off
    def cublasGemmEx(
        self, handle, transa, transb, m, n, k, alpha, a, atype, lda, b, btype, ldb,
        beta, c, ctype, ldc, compute_type, algo,
    ):
        stride = ctypes.c_longlong(0)
        return self.cublasGemmStridedBatchedEx(
            handle, transa, transb, m, n, k, alpha, a, atype, lda, stride, b, btype, ldb, stride,
            beta, c, ctype, ldc, stride, 1, compute_type, algo,
        )

    def cublasGemmStridedBatchedEx(
        self, handle, transa, transb, m, n, k, alpha, a, atype, lda, stride_a,
        b, btype, ldb, stride_b, beta, c, ctype, ldc, stride_c, batch_count, compute_type, algo,
    ):
        assert handle.value in self.handles_with_workspace
        assert (alpha._obj.value, beta._obj.value) == (1, 0)
        assert ctypes.sizeof(alpha._obj) == SCALAR_BYTES_BY_COMPUTE_TYPE[compute_type]
        self.gemm_types.add((atype, compute_type))
        self.batch_counts.add(batch_count)
        A = view_matrices(a, atype, lda, stride_a, transa, (batch_count, m, k))
        B = view_matrices(b, btype, ldb, stride_b, transb, (batch_count, k, n))
        C = view_matrices(c, ctype, ldc, stride_c, False, (batch_count, m, n))
        stream = self.streams[handle.value]
        stream.enqueue_kernel(lambda: np.copyto(C, decode_bfloat16(A) @ decode_bfloat16(B)))
        return CUBLAS_STATUS_SUCCESS
    # fmt: on
