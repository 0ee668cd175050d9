"""The cuBLAS calls of a task."""

from collections.abc import Callable, Iterator
from functools import partial

from polymlp.trace.graph import Operand, resolve_shape
from polymlp_cupy.runtime.cublas import CublasHandle, MatmulShape, Matrix
from polymlp_cupy.runtime.device import Workspaces
from polymlp_cupy.schedule.plan import ExecutionPlan
from polymlp_cupy.schedule.tasks import Task


def iter_matmul_launchers(
    plan: ExecutionPlan, task: Task, workspaces: Workspaces, batch_size: int
) -> Iterator[Callable[[CublasHandle], None]]:
    """Yield independent calls that together run `task` for all replicas.

    Buffers are row-major and cuBLAS is column-major. The result's contiguous loop is therefore
    the row index for cuBLAS, and the operand that depends on that loop is the left matrix.

    A call has one batch axis. It is the longer of the replicas and the task's own batch loop, and
    each index of the other is a separate call.
    """
    kernel = task.kernel
    assert kernel.reduction
    (result,) = kernel.stores
    extents, reduction_loop = resolve_shape(kernel.loop_extents, batch_size), len(kernel.shape)
    batch_loop = 0 if len(kernel.shape) == 3 else None
    result_loops = plan.get_buffer(result.node).axis_order
    column_loop, row_loop = (loop for loop in result_loops if loop != batch_loop)
    left, right = sorted(kernel.reduction.operands, key=lambda o: row_loop not in o.loops)
    batch_length = 1 if batch_loop is None else extents[batch_loop]
    call_count, batch_count = sorted([batch_length, workspaces.replica_count])

    def describe_matrix(operand: Operand, matrix_row_loop: int, call_index: int) -> Matrix:
        buffer = plan.get_buffer(operand.node)
        strides: dict[int | None, int] = dict(zip(operand.loops, buffer.compute_strides()))
        loops = [operand.loops[axis] for axis in buffer.axis_order]
        outer_loop, contiguous_loop = (loop for loop in loops if loop != batch_loop)
        call_stride = strides.get(batch_loop, 0)
        batch_stride = plan.workspace_bytes // buffer.itemsize
        if batch_length > workspaces.replica_count:
            call_stride, batch_stride = batch_stride, call_stride
        offset = (buffer.workspace_offset or 0) + call_index * call_stride * buffer.itemsize
        return Matrix(
            address=workspaces.address + offset,
            dtype=operand.node.dtype,
            leading_dimension=strides[outer_loop],
            is_transposed=contiguous_loop != matrix_row_loop,
            batch_stride=batch_stride,
        )

    m, n, k = extents[row_loop], extents[column_loop], extents[reduction_loop]
    for call_index in range(call_count):
        yield partial(
            CublasHandle.launch_matmul,
            A=describe_matrix(left, row_loop, call_index),
            B=describe_matrix(right, reduction_loop, call_index),
            C=describe_matrix(result, row_loop, call_index),
            shape=MatmulShape(m, n, k, batch_count),
            use_tf32=plan.config.precision == "tf32",
        )
