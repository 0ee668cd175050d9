"""Compiles a function of a few arrays to one native call that reads them in place."""

import math
import operator
from collections.abc import Callable
from functools import cache, lru_cache

import numpy as np

from polymlp.programs import Call
from polymlp.trace import ops
from polymlp.trace.graph import SAMPLES, UntraceableError, resolve_shape
from polymlp.trace.memory_planning import round_up
from polymlp.trace.program import TracedGraph, emit_once
from polymlp.types import Array
from polymlp_llvm.codegen.builder import Module
from polymlp_llvm.codegen.call_entry import ENTRY_PROTOTYPE, emit_entry_function
from polymlp_llvm.runtime.buffer_pool import make_allocator
from polymlp_llvm.runtime.sparse import CompressedIndices
from polymlp_llvm.runtime.work_stealing import dispatcher
from polymlp_llvm.schedule.arithmetic import count_elements
from polymlp_llvm.schedule.config import CompileOptions
from polymlp_llvm.schedule.plan import ExecutionPlan
from polymlp_llvm.schedule.tuning import TuningConfig
from polymlp_llvm.target import CACHE_LINE_BYTES

type _NativeCall = Callable[..., bool]
"""`run(*inputs, *outputs)` returns whether the inputs were contiguous and the outputs finite."""
type _Allocator = Callable[[], Array]


def compile_static_call(traced_graph: TracedGraph, options: CompileOptions) -> Call:
    """Return a call whose arrays all have the traced shapes."""
    run = emit_once(_compile_native_call, traced_graph, options)
    allocators = _make_output_allocators(traced_graph, 0)

    def call(*arrays: Array) -> list[Array] | None:
        outputs = [*map(operator.call, allocators)]
        return outputs if run(*arrays, *outputs) else None

    return call


def compile_batched_call(traced_graph: TracedGraph, options: CompileOptions) -> Call:
    """Return a call whose last input and outputs have any number of rows, run in batches."""
    tuning, state_specs = options.tuning, traced_graph.signature.state
    weight_counts = [count_elements(spec.shape) for spec in state_specs]
    if options.nonzeros_per_row:  # A sparse row reads only one row of the first array per non-zero.
        weight_counts[0] = options.nonzeros_per_row * resolve_shape(state_specs[0].shape, 1)[1]
    table_size = 0
    for node in traced_graph.nodes:  # A lookup reads only one row of its table per sample.
        is_lookup = node.op is ops.TAKE and SAMPLES in node.shape
        if is_lookup and (table := node.operands[0].node).op is ops.STATE:
            table_size += count_elements(table.shape)
            weight_counts[table.array_index] = math.prod(resolve_shape(node.shape, 1))
    weight_count = max(1, sum(weight_counts))
    max_row_count = max(
        min(tuning.max_call_rows, int(tuning.max_call_multiplications / weight_count)),
        table_size * tuning.multiplications_per_copied_element // weight_count,
    )

    @cache
    def compile_variant(thread_count: int, batch_size: int) -> _NativeCall:
        variant_options = options._replace(thread_count=thread_count, max_batch_size=batch_size)
        try:
            return emit_once(_compile_native_call, traced_graph, variant_options)
        except UntraceableError:
            return lambda *arrays: False

    @lru_cache(maxsize=256)
    def select_variant(row_count: int) -> tuple[_NativeCall, list[_Allocator]]:
        weight_bytes = weight_count * traced_graph.outputs[0].dtype.itemsize
        cost_bytes = (row_count + tuning.weight_read_cost_rows) * weight_bytes
        if cost_bytes > tuning.max_serial_call_bytes:
            batch_size = _choose_fine_batch_size(row_count, options.thread_count, tuning)
            run = compile_variant(options.thread_count, batch_size)
        else:
            run = compile_variant(1, _choose_coarse_batch_size(row_count, tuning))
        return run, _make_output_allocators(traced_graph, row_count)

    def call(*arrays: Array) -> list[Array] | None:
        *state, rows = arrays
        row_count = rows.shape[0]
        if row_count > max_row_count:
            return None
        run, allocators = select_variant(row_count)
        outputs = [*map(operator.call, allocators)]
        if options.nonzeros_per_row:
            indices = CompressedIndices(rows.matrix, state[0].dtype)
            rows = indices.descriptor
        else:
            rows = np.ascontiguousarray(rows)
        return outputs if run(*state, rows, *outputs) else None

    return call


def _make_output_allocators(traced_graph: TracedGraph, row_count: int) -> list[_Allocator]:
    return [
        make_allocator(resolve_shape(shape, row_count), dtype)
        for shape, dtype in traced_graph.outputs
    ]


def _choose_coarse_batch_size(row_count: int, tuning: TuningConfig) -> int:
    """Return one of only a few batch sizes, because each is compiled separately."""
    if row_count == 1:
        return 1
    if row_count <= tuning.max_dot_product_call_rows:
        return round_up(row_count, 2)
    if row_count <= tuning.max_small_call_rows:
        return tuning.small_call_batch_rows
    return tuning.call_batch_rows


def _choose_fine_batch_size(row_count: int, thread_count: int, tuning: TuningConfig) -> int:
    """Round `row_count` up to three significant bits, which adds less than 25% of padding."""
    multiple = 1 << max(0, row_count.bit_length() - 3)
    return min(tuning.call_batch_rows * thread_count, round_up(row_count, multiple))


def _compile_native_call(traced_graph: TracedGraph, options: CompileOptions) -> _NativeCall:
    plan = ExecutionPlan(traced_graph, options)
    tasks = [task for phase in plan.phases for task in phase]
    if any(task.kind == "transpose" and task.reads[0].is_external for task in tasks):
        raise UntraceableError("an array that is read in two different memory layouts")
    constant_buffers = [
        buffer for buffer in plan.external_buffers if buffer.node.op is ops.CONSTANT_TENSOR
    ]
    constants = [buffer.node.get_constant_tensor() for buffer in constant_buffers]
    unaligned_bytes = plan.workspace_bytes + CACHE_LINE_BYTES  # The entry function aligns it.
    allocate_workspace = make_allocator((unaligned_bytes,), np.dtype(np.uint8))
    module = Module(options.target.vector_bytes)
    name = emit_entry_function(module, plan, constant_buffers)
    entry = options.target.compile_function(str(module), name, ENTRY_PROTOTYPE)
    worker_count = plan.config.partition_count - 1
    if worker_count == 0:
        return lambda *arrays: entry((*arrays, *constants, allocate_workspace()))

    has_batch = bool(traced_graph.signature.batch)

    def run_parallel(*arrays: Array) -> bool:
        batch_count = len(arrays[-1]) / options.max_batch_size if has_batch else 1
        dispatcher.wake_workers(options, worker_count, plan.cycles * batch_count)
        return entry((*arrays, *constants, allocate_workspace(), dispatcher.job_descriptor))

    return run_parallel
