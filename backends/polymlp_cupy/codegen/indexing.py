"""CUDA C++ for a kernel that starts with a take, a concatenation or a scatter-add."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate

from polymlp.trace import ops
from polymlp.trace.evaluation import TileOffset
from polymlp.trace.graph import Node
from polymlp_cupy.codegen.expressions import C_TYPES, format_literal
from polymlp_cupy.codegen.kernels import KernelEmitter


class IndexingEmitter(KernelEmitter):
    """Its thread tile is one element. An inner scope reads another by shadowing `i<loop>`."""

    def emit_thread_tile(self, result_offsets: list[TileOffset]) -> None:
        node, (origin,) = self.kernel.fused_nodes[0].node, result_offsets
        if node.op is ops.TAKE:
            self._emit_take(node, origin)
        elif node.op is ops.CONCAT:
            self._emit_concat(node, origin)
        else:
            self._emit_scatter_add(node, origin)

    def _emit_take(self, node: Node, origin: TileOffset) -> None:
        (source, indices), source_loop = node.operands, len(node.shape)
        start, step = node.get_attributes(ops.TakeAttributes)
        index = f"{start} + {step} * {self.emit_value(indices, origin)}"
        clamped_index = f"minimum(maximum({index}, 0), {self.format_extent(source_loop)} - 1)"
        self.source.emit_line(f"const int i{source_loop} = {clamped_index};")
        self._emit_result(self.emit_value(source, origin), origin)

    def _emit_concat(self, node: Node, origin: TileOffset) -> None:
        axis, lengths = node.indexed_loop, node.get_attributes(ops.ConcatAttributes).lengths
        for operand, length, start in zip(node.operands, lengths, accumulate(lengths, initial=0)):
            index = self.declare_value("int32", f"i{axis} - {start}")
            with self._open_scope(f"if (0 <= {index} && {index} < {length})"):
                value = self.source.declare_variable(C_TYPES[node.dtype], "0")
                with self._open_scope(""):
                    self.source.emit_line(f"const int i{axis} = {index};")
                    self.source.emit_line(f"{value} = {self.emit_value(operand, origin)};")
                self._emit_result(value, origin)

    def _emit_scatter_add(self, node: Node, origin: TileOffset) -> None:
        """Only this thread adds to its rows, in the order of the terms, so it needs no atomics."""
        total, zero = self.kernel.fused_nodes[0], format_literal(0, node.dtype)
        is_sparse_update = self.kernel.is_sparse_update(self.plan.config.max_batch_size)
        loop_over_results = self._loop_over_terms if is_sparse_update else self._loop_over_rows

        def store_total(value: str) -> None:
            self.cache_value(total, origin, value)
            self.emit_stores(total, [origin])

        self.source.emit_line(f"const int first_row = i{node.indexed_loop};")
        with loop_over_results(node, origin):
            store_total(zero)
        with self._loop_over_terms(node, origin):
            addends = self.emit_load(total, origin), self.emit_value(node.operands[0], origin)
            store_total(self.emit_elementwise(ops.ADD, node.dtype, list(addends)))
        with loop_over_results(node, origin):
            self._emit_result(self.emit_load(total, origin), origin)
            if is_sparse_update:  # A repeated index then leaves the row unchanged.
                store_total(zero)

    @contextmanager
    def _loop_over_rows(self, node: Node, origin: TileOffset) -> Iterator[None]:
        axis = node.indexed_loop
        row, stop, stride = f"i{axis}", self.format_extent(axis), self.problem.extents[axis]
        with self._open_scope(f"for (int {row} = first_row; {row} < {stop}; {row} += {stride})"):
            yield

    @contextmanager
    def _loop_over_terms(self, node: Node, origin: TileOffset) -> Iterator[None]:
        """Loop over the terms whose index is one of this thread's rows."""
        axis, term_loop = node.indexed_loop, len(node.shape)
        row, term, stride = f"i{axis}", f"i{term_loop}", self.problem.extents[axis]
        term_count, row_count = self.format_extent(term_loop), self.format_extent(axis)
        self.source.emit_line(f"#pragma unroll {self.plan.config.tuning.max_unrolled_iterations}")
        with self._open_scope(f"for (int {term} = 0; {term} < {term_count}; {term}++)"):
            index = self.emit_value(node.operands[1], origin)
            self.source.emit_line(f"const unsigned {row} = {index};")
            with self._open_scope(f"if ({row} % {stride} == first_row && {row} < {row_count})"):
                yield

    def _emit_result(self, value: str, origin: TileOffset) -> None:
        """Emit the epilogue and the stores, for `value` as the result of the indexing node."""
        self.cache_value(self.kernel.fused_nodes[0], origin, value)
        self.emit_epilogue([origin])

    @contextmanager
    def _open_scope(self, header: str) -> Iterator[None]:
        """Open a C++ scope, and keep its values out of the enclosing scope's cache."""
        outer_value_cache, self.value_cache = self.value_cache, {}
        with self.source.open_scope(header):
            yield
        self.value_cache = outer_value_cache
