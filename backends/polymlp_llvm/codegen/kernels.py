"""Emits one function per fused kernel: loops over register tiles, a reduction and an epilogue."""

import itertools

from polymlp.trace.evaluation import TileOffset
from polymlp_llvm.codegen import prefetch
from polymlp_llvm.codegen.builder import Function, Module, Value
from polymlp_llvm.codegen.epilogue import emit_epilogue, emit_epilogue_loop
from polymlp_llvm.codegen.indexing import emit_indexing_kernel
from polymlp_llvm.codegen.loop_nest import TaskFunction, emit_loop_nest
from polymlp_llvm.codegen.reductions import emit_dense_reduction, emit_sparse_reduction
from polymlp_llvm.codegen.sparse import add_sparse_parameters
from polymlp_llvm.codegen.tile_values import TileContext
from polymlp_llvm.schedule.buffers import ComputeTask
from polymlp_llvm.schedule.plan import ExecutionPlan
from polymlp_llvm.schedule.sparse import get_nonzero_count


def emit_kernel_function(module: Module, plan: ExecutionPlan, task: ComputeTask) -> TaskFunction:
    function = Function(module)
    tile = TileContext(function, plan, task)
    row_source = prefetch.add_row_parameters(function) if task.interleaved_prefetch else None
    if task.kernel.indexing:
        emit_indexing_kernel(tile, task.kernel.indexing)
    else:
        _emit_tiled_kernel(tile, row_source)
    return TaskFunction(function.add_to_module(), list(tile.pointers), list(tile.scalars))


def _emit_tiled_kernel(tile: TileContext, row_source: prefetch.RowSource | None) -> None:
    kernel, tuning = tile.kernel, tile.tuning
    sparse_arguments = add_sparse_parameters(tile.function) if get_nonzero_count(kernel) else None
    specs = [tile.make_loop_spec(loop) for loop in tile.loop_order]
    offsets = _list_register_offsets(tile)
    has_long_reduction = tile.reduction_length >= tuning.min_long_reduction_terms
    epilogue_length = len(offsets) * len(kernel.elementwise_ops)
    has_long_epilogue = epilogue_length > tuning.max_unrolled_epilogue_operations
    with emit_loop_nest(tile.plan, tile.task, specs, tile.chunk_index) as indices:
        tile.indices = indices | _clamp_last_tiles(tile, indices)
        row_cursors = prefetch.emit_row_cursors(tile, row_source)
        prefetch.prefetch_epilogue(tile, offsets, has_long_reduction)
        accumulators = []
        if kernel.reduction and sparse_arguments:
            accumulators = emit_sparse_reduction(tile, kernel.reduction, offsets, sparse_arguments)
        elif kernel.reduction:
            accumulators = emit_dense_reduction(tile, kernel.reduction, offsets, row_cursors)
        if accumulators and has_long_reduction and has_long_epilogue:
            emit_epilogue_loop(tile, offsets, accumulators)
        else:
            emit_epilogue(tile, offsets, accumulators)


def _list_register_offsets(tile: TileContext) -> list[TileOffset]:
    """Return the offset of each register of the tile.

    Offsets that share a broadcast value are adjacent, so that one register can hold that value.
    """
    tile_shape = tile.task.tiling.tile_shape
    ranges = [range(0, step, step // count) for step, count in zip(tile.steps, tile_shape)]
    reduction_offset = (0,) * (len(tile.extents) - tile.rank)
    offsets = [offset + reduction_offset for offset in itertools.product(*ranges)]

    def get_broadcast_key(offset: TileOffset) -> list[int]:
        return [distance for loop, distance in enumerate(offset) if loop != tile.vector_loop]

    return sorted(offsets, key=get_broadcast_key)


def _clamp_last_tiles(tile: TileContext, indices: dict[int, Value]) -> dict[int, Value]:
    """Return indices at which a last tile overlaps the previous one, and so stays in bounds."""
    return {
        loop: indices[loop].clamp_max(tile.extents[loop] - tile.steps[loop])
        for loop in range(tile.rank)
        if tile.clamps_last_tile(loop)
    }
