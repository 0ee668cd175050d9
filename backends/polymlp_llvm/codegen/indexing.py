"""The loops of a take, a concatenation or a scatter-add. Each tile is one register."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

from polymlp.axes import replace_item
from polymlp.trace import ops
from polymlp.trace.evaluation import TileOffset
from polymlp.trace.graph import Node, Operand
from polymlp_llvm.codegen import prefetch
from polymlp_llvm.codegen.builder import Value
from polymlp_llvm.codegen.epilogue import emit_epilogue
from polymlp_llvm.codegen.loop_nest import LoopSpec, emit_element_address, emit_loop_nest
from polymlp_llvm.codegen.reductions import enter_outer_loops
from polymlp_llvm.codegen.tile_values import TileContext


def emit_indexing_kernel(tile: TileContext, node: Node) -> None:
    if node.op is ops.TAKE:
        _emit_take(tile, node)
    elif node.op is ops.CONCAT:
        _emit_concat(tile, node)
    else:
        _ScatterEmitter(tile, node).emit_groups()


def _get_origin(tile: TileContext) -> TileOffset:
    return (0,) * len(tile.extents)


def _get_lane_count(tile: TileContext) -> int:
    loop = tile.vector_loop
    return 1 if loop is None else tile.config.get_row_lanes(tile.extents[loop])


def _emit_operand(tile: TileContext, operand: Operand, lanes: int) -> Value:
    """Return `operand` at the current indices."""
    tile.start_region(lanes)
    return tile.emit_value(operand, _get_origin(tile))


@contextmanager
def _emit_output_loops(tile: TileContext) -> Iterator[None]:
    specs = [tile.make_loop_spec(loop) for loop in tile.loop_order]
    with emit_loop_nest(tile.plan, tile.task, specs, tile.chunk_index) as tile.indices:
        yield


def _emit_take(tile: TileContext, node: Node) -> None:
    source, indices = node.operands
    start, step = node.get_attributes(ops.TakeAttributes)
    source_loop, vector_loop, lanes = tile.rank, tile.vector_loop, _get_lane_count(tile)
    length = tile.extents[source_loop]
    with _emit_output_loops(tile):
        index = start + step * _emit_operand(tile, indices, lanes=1).cast("int64")
        tile.indices[source_loop] = index = index.clamp_min(0).clamp_max(length - 1)
        if vector_loop in indices.loops:  # In a slice, the lanes are adjacent in the source too.
            tile.vector_loop = source_loop
            tile.remainder_mask = tile.function.emit_prefix_mask(length - index, lanes)
        value = _emit_operand(tile, source, lanes)
        tile.vector_loop = vector_loop
        emit_epilogue(tile, [_get_origin(tile)], [value])


def _emit_concat(tile: TileContext, node: Node) -> None:
    """Emit one loop nest per operand, over that operand's extents."""
    (result,), axis = tile.kernel.stores, node.indexed_loop
    start = 0
    for operand, length in zip(node.operands, node.get_attributes(ops.ConcatAttributes).lengths):
        tile.extents = replace_item(tile.extents, axis, length)
        lanes = _get_lane_count(tile)
        with _emit_output_loops(tile):
            value = _emit_operand(tile, operand, lanes)
            mask = None
            if tile.vector_loop == axis and length % lanes:  # The next operand's range follows.
                mask = tile.function.emit_prefix_mask(length - tile.indices[axis], lanes)
            tile.emit_address(result, replace_item(_get_origin(tile), axis, start)).store(
                value, mask
            )
        start += length


class _ScatterEmitter:
    """For each group of rows: zeroes the accumulators, adds the terms, and runs the epilogue."""

    def __init__(self, tile: TileContext, node: Node) -> None:
        assert tile.task.scatter_groups
        self._tile = tile
        self._groups = tile.task.scatter_groups
        self._values, self._indices = node.operands
        self._axis = node.indexed_loop
        self._inner_loops = [loop for loop in tile.loop_order if loop not in self._indices.loops]
        self._start = self._stop = tile.function.as_value(0)  # The current group's rows.

    def emit_groups(self) -> None:
        tile, axis, length = self._tile, self._axis, self._groups.length
        outer_loops = [loop for loop in range(tile.rank) if loop not in self._inner_loops]
        specs = [*map(tile.make_loop_spec, outer_loops), LoopSpec(axis, tile.extents[axis], length)]
        partition_count, chunk_count = tile.config.partition_count, tile.task.chunk_count
        chunk_shift, partition_shift = divmod(self._groups.scatter_index, partition_count)
        total_count = partition_count * chunk_count
        shift = (partition_shift * chunk_count + chunk_shift) % total_count
        chunk = (tile.chunk_index + shift) % total_count
        with emit_loop_nest(tile.plan, tile.task, specs, chunk) as tile.indices:
            self._start = tile.indices[axis]
            self._stop = (self._start + length).clamp_max(tile.extents[axis])
            self._emit_group()

    def _emit_group(self) -> None:
        tile, dtype, origin = self._tile, self._values.node.dtype, _get_origin(self._tile)
        row_lanes = _get_lane_count(tile)
        term_lanes = 1 if tile.vector_loop == self._axis else row_lanes
        lanes = tile.config.lanes if self._groups.accumulators.has_packed_rows else row_lanes
        loop_over_results = (
            self._loop_over_terms if tile.is_sparse_update else self._loop_over_group
        )
        zero = tile.function.make_constant(0, dtype, lanes)

        with loop_over_results() as accumulator:
            accumulator.store(zero)
        with self._loop_over_terms() as accumulator:
            term = self._mask_next_row(_emit_operand(tile, self._values, term_lanes))
            accumulator.store(accumulator.load(dtype, term_lanes) + term)
        with loop_over_results() as accumulator:
            total = accumulator.load(dtype, lanes)
            if tile.is_sparse_update:
                # With a total of 0, a repeated index leaves the row unchanged.
                accumulator.store(zero)
            else:
                tile.start_region(lanes)
                prefetch.prefetch_epilogue(tile, [origin], has_long_reduction=False)
            emit_epilogue(tile, [origin], [total])

    def _mask_next_row(self, term: Value) -> Value:
        """Zero the lanes that would be added to the next row, if the rows are packed."""
        tile = self._tile
        if not (self._groups.accumulators.has_packed_rows and tile.extents[1] % term.lanes):
            return term
        mask = tile.function.emit_prefix_mask(tile.extents[1] - tile.indices[1], term.lanes)
        return mask.select(term, 0)

    @contextmanager
    def _loop_over_group(self) -> Iterator[Value]:
        """Loop over all results in the group, and yield the accumulator's address."""
        tile, buffer = self._tile, self._groups.accumulators
        if not buffer.has_packed_rows:
            with self._enter_loops(self._inner_loops) as accumulator:
                yield accumulator
            return
        size = (self._stop - self._start) * tile.extents[1]
        with tile.function.emit_loop(0, size, tile.config.lanes) as loop:
            tile.indices |= {0: self._start, 1: loop.index}  # The column runs past the row's end.
            yield tile.pointers[buffer].offset(loop.index * buffer.itemsize)

    @contextmanager
    def _loop_over_terms(self) -> Iterator[Value]:
        """Loop over the terms whose index is in the group, and yield the accumulator's address."""
        tile, function = self._tile, self._tile.function
        saved_pointers, saved_first_sample = tile.pointers, tile.first_sample
        with ExitStack() as stack:
            _, start, stop = enter_outer_loops(tile, stack, [])
            tile.indices[tile.rank] = stack.enter_context(function.emit_loop(start, stop)).index
            index = _emit_operand(tile, self._indices, lanes=1).cast("int64")
            stack.enter_context(function.emit_if((index >= self._start) & (index < self._stop)))
            tile.indices[self._axis] = index
            row_loops = [loop for loop in self._inner_loops if loop != self._axis]
            yield stack.enter_context(self._enter_loops(row_loops))
        tile.pointers, tile.first_sample = saved_pointers, saved_first_sample
        del tile.indices[tile.rank]

    @contextmanager
    def _enter_loops(self, loops: Iterable[int]) -> Iterator[Value]:
        tile, buffer = self._tile, self._groups.accumulators
        with ExitStack() as stack:
            for loop, extent, step in map(tile.make_loop_spec, loops):
                start, stop = (self._start, self._stop) if loop == self._axis else (0, extent)
                loop_context = tile.function.emit_loop(start, stop, step)
                tile.indices[loop] = stack.enter_context(loop_context).index
            indices = {loop: tile.indices[loop] for loop in self._inner_loops}
            indices[self._axis] -= self._start
            yield emit_element_address(tile.pointers[buffer], buffer, indices)
