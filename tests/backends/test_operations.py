"""Every code generator has a lowering for every operation in the table that it can receive."""

import numpy as np
import pytest
from backend_fixtures import import_optional

from polymlp.programs import Batches
from polymlp.scatter import scatter_add
from polymlp.trace import ops
from polymlp.trace.graph import UntraceableError
from polymlp.trace.program import Signature, trace_call, trace_step
from polymlp_cupy.runtime.program import generate_module
from polymlp_cupy.schedule import plan as cuda_plan
from polymlp_cupy.schedule.tuning import TuningConfig as CudaTuningConfig
from polymlp_llvm.codegen.builder import Module
from polymlp_llvm.codegen.driver import emit_run_function
from polymlp_llvm.schedule import plan as llvm_plan
from polymlp_llvm.schedule.config import CompileOptions
from polymlp_llvm.schedule.tuning import get_tuning
from polymlp_llvm.target import Target

FEATURE_COUNT = 3
BATCH_SIZE = 4
W_EXAMPLE = np.ones((FEATURE_COUNT, FEATURE_COUNT), np.float32)
X_EXAMPLE = np.ones((BATCH_SIZE, FEATURE_COUNT), np.float32)
ARRAY_API_OPS = [op for op in ops.OPERATIONS.values() if op.dtype_rule]


def get_ops_added_by(*origins):
    return {op for op in ops.OPERATIONS.values() if op.added_by in origins}


def apply_elementwise(xp, op, x):
    dtype = xp.int32 if op.name.startswith("bitwise") else x.dtype
    result = getattr(xp, op.name)(*[xp.astype(x, dtype)] * op.arity)
    return xp.astype(result, x.dtype)


def apply_stateless_ops(xp, W, X, elementwise_ops):
    """Return a value that depends on `elementwise_ops`, and on all other stateless operations."""
    Z = X @ W + xp.arange(FEATURE_COUNT, dtype=X.dtype) * xp.asarray(W_EXAMPLE[0]) + 0.5
    Z = xp.concat([Z[:, 1:], Z[:, :1]], axis=1)
    Z = scatter_add(xp, Z, xp.astype(X, xp.int32), FEATURE_COUNT, axis=1)
    for op in elementwise_ops:
        Z = apply_elementwise(xp, op, Z)
    return xp.sum(Z, axis=1) + xp.max(Z, axis=1) + xp.min(Z, axis=1)


def trace_all_ops(has_all_reduce):
    def step(xp, state, batch, scalars):
        (W,), (X,) = state, batch
        (gradient,) = xp.exchange([X.mT @ X]) if has_all_reduce else [X.mT @ X]
        return [W - scalars["rate"] * gradient], [apply_stateless_ops(xp, W, X, ARRAY_API_OPS)]

    batches = Batches([X_EXAMPLE], BATCH_SIZE, scalars={"rate": 0.1})
    return trace_step(step, Signature.from_arguments([W_EXAMPLE], batches))


def trace_matmul():
    return trace_call(lambda xp, arrays: [arrays[1] @ arrays[0]], [W_EXAMPLE, X_EXAMPLE], True)


def collect_ops(plan):
    """Return the operations of all nodes that the results of the tasks in `plan` depend on."""
    nodes = [buffer.node for phase in plan.phases for task in phase for buffer in task.writes]
    visited_nodes = set()
    while nodes:
        node = nodes.pop()
        if node not in visited_nodes:
            visited_nodes.add(node)
            nodes += [operand.node for operand in node.operands]
    return {node.op for node in visited_nodes}


def lower_to_llvm(traced_graph, nonzeros_per_row=0):
    target = Target.from_cpu_name(None)
    options = CompileOptions(
        target, get_tuning(), 1, BATCH_SIZE, (True,), nonzeros_per_row=nonzeros_per_row
    )
    plan = llvm_plan.ExecutionPlan(traced_graph, options)
    emit_run_function(Module(target.vector_bytes), plan)
    return collect_ops(plan)


def lower_to_cuda(traced_graph, tuning):
    config = cuda_plan.ScheduleConfig(BATCH_SIZE, "bfloat16", 2, 2**15, tuning)
    return collect_ops(generate_module(traced_graph, config).plan)


def test_llvm_lowers_every_operation_it_can_receive():
    lowered_ops = lower_to_llvm(trace_all_ops(has_all_reduce=True))
    lowered_ops |= lower_to_llvm(trace_matmul(), nonzeros_per_row=1)
    assert lowered_ops == get_ops_added_by("tracer", "llvm")


def test_cuda_lowers_every_operation_it_can_receive():
    lowered_ops = lower_to_cuda(trace_all_ops(has_all_reduce=True), CudaTuningConfig())
    lowered_ops |= lower_to_cuda(
        trace_matmul(),
        CudaTuningConfig(allows_resident_kernel=False, cublas_forced_weight_elements=1),
    )
    assert lowered_ops == get_ops_added_by("tracer", "cuda")


def test_onnx_lowers_or_rejects_every_operation_it_can_receive():
    import_optional("onnx")
    from polymlp.io.onnx_builder import OnnxGraphBuilder
    from polymlp.io.onnx_lowering import UNSUPPORTED_OPS, lower_graph

    def lower_to_onnx(elementwise_ops):
        def function(xp, arrays):
            return [apply_stateless_ops(xp, *arrays, elementwise_ops)]

        nodes = trace_call(function, [W_EXAMPLE, X_EXAMPLE], has_batch=True).nodes
        lower_graph(OnnxGraphBuilder(), nodes, [W_EXAMPLE], "X")
        return {node.op for node in nodes}

    lowered_ops = lower_to_onnx([op for op in ARRAY_API_OPS if op not in UNSUPPORTED_OPS])
    assert lowered_ops == get_ops_added_by("tracer") - UNSUPPORTED_OPS
    for op in UNSUPPORTED_OPS.intersection(ARRAY_API_OPS):
        with pytest.raises(UntraceableError, match=op.name):
            lower_to_onnx([op])


def test_wrong_operand_count_is_untraceable():
    with pytest.raises(UntraceableError, match="exp with 2 operands instead of 1"):
        trace_call(lambda xp, arrays: [xp.exp(*arrays)], [W_EXAMPLE, W_EXAMPLE], has_batch=False)
