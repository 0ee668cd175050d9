"""The execution plan of a step: its kernels and the copies that they need, grouped in phases."""

from polymlp.trace import ops
from polymlp.trace.fusion import Kernel
from polymlp.trace.graph import Node, Operand, StorageKey, resolve_shape
from polymlp.trace.program import TracedGraph
from polymlp.trace.scheduling import TaskKind, TaskListBuilder, group_into_phases
from polymlp_llvm.schedule.buffers import Buffer, ComputeTask, Task, allocate_buffers
from polymlp_llvm.schedule.chunking import count_phase_chunks
from polymlp_llvm.schedule.config import CompileOptions, ScheduleConfig
from polymlp_llvm.schedule.gathering import assign_row_prefetches, count_gathered_columns
from polymlp_llvm.schedule.panels import choose_panel
from polymlp_llvm.schedule.partitioning import choose_split_axis, partition_step
from polymlp_llvm.schedule.scatter_groups import choose_scatter_groups
from polymlp_llvm.schedule.sparse import get_nonzero_count, rewrite_sparse_matmuls
from polymlp_llvm.schedule.tables import list_packed_arrays
from polymlp_llvm.schedule.tiling import Tiling, choose_tilings, iter_required_layouts


class ExecutionPlan:
    """All the scheduling decisions for one traced step.

    Attributes:
        config: The partitions, blocks and chunks.
        cycles: The estimated cost of one step on one thread.
        phases: The tasks of each phase in execution order, with the per-sample tasks first.
        primary_buffers: Each array as it is produced, by storage key. A consumer that needs
            another layout reads a transposed copy.
        external_buffers: The buffers that are the caller's arrays, in a zero-copy call.
        updated_buffers: The new state, which is contiguous in the workspace.
        all_reduce_buffers: The buffers that are summed across MPI ranks.
        all_reduce_phase: The index of the phase that the all-reduce precedes, or None.
        needs_csc_indices: Whether the step computes δ @ xᵀ for a sparse x.
        workspace_bytes: The size of the memory that holds all buffers but the external ones.
    """

    def __init__(self, traced_graph: TracedGraph, options: CompileOptions) -> None:
        self.traced_graph = traced_graph
        self.options = options
        nodes = traced_graph.nodes
        if options.nonzeros_per_row:
            nodes = rewrite_sparse_matmuls(nodes, options.nonzeros_per_row, options.max_batch_size)
        serial_config = _make_serial_config(traced_graph, options)
        kernels, self.config = partition_step(nodes, serial_config, options.thread_count)
        self.needs_csc_indices = any(
            get_nonzero_count(kernel) and not kernel.per_sample for kernel in kernels
        )

        self._external_nodes = {
            node for node in nodes if options.is_zero_copy and node.op.is_persistent
        }
        fixed_nodes = self.config.partial_sums | self._external_nodes
        fixed_arrays = {node.storage_key for node in fixed_nodes}
        tilings = choose_tilings(kernels, self.config, fixed_arrays)
        self.cycles = sum(tiling.cycles for tiling in tilings)

        self._builder = TaskListBuilder(self._make_row_major_buffer, Task)
        self.primary_buffers = self._builder.buffers
        self._tasks = self._builder.tasks
        self._copies: dict[tuple[TaskKind, Buffer, int], Buffer] = {}
        self._scatter_count = 0
        self._add_primary_buffers(kernels, tilings)
        all_reduce_inputs = [node for node in nodes if node.op is ops.ALL_REDUCE_INPUT]
        all_reduce_inputs.sort(key=lambda node: node.array_index)
        self.all_reduce_buffers = [
            self.primary_buffers[node.storage_key] for node in all_reduce_inputs
        ]
        for kernel, tiling in zip(kernels, tilings):
            self._add_kernel_tasks(kernel, tiling)

        self.phases = self._group_tasks()
        self.all_reduce_phase = self._find_all_reduce_phase()
        self._schedule_gathers()
        buffers = self.primary_buffers.values()
        self.external_buffers = [buffer for buffer in buffers if buffer.is_external]
        self.updated_buffers = [buffer for buffer in buffers if buffer.node.op is ops.NEW_STATE]
        self.workspace_bytes = allocate_buffers(
            self.phases, self.all_reduce_buffers, self.updated_buffers, self.config
        )

    @property
    def has_independent_steps(self) -> bool:
        """Whether threads need no barrier at all, as is usual in inference."""
        return not self.config.is_tensor_parallel and all(task.per_sample for task in self._tasks)

    def get_gathered_row_bytes(self, input_buffer: Buffer) -> int:
        """Return the bytes that a partition reads from each row of the caller's data."""
        dtype = self.traced_graph.signature.batch[input_buffer.node.array_index].dtype
        return input_buffer.gathered_column_count * dtype.itemsize

    def _add_primary_buffers(self, kernels: list[Kernel], tilings: list[Tiling]) -> None:
        """An array is contiguous along its producer's vector loop, or else its first consumer's."""
        first_required_axes: dict[StorageKey, int] = {}
        for kernel, tiling in zip(kernels, tilings):
            for key, axis in iter_required_layouts(kernel, tiling):
                first_required_axes.setdefault(key, axis)
        for kernel, tiling in zip(kernels, tilings):
            for node, loops in kernel.stores:
                if tiling.vector_loop in loops:
                    axis = loops.index(tiling.vector_loop)
                else:
                    axis = first_required_axes.get(node.storage_key, len(loops) - 1)
                self.primary_buffers[node.storage_key] = self._make_buffer(node, axis)
            for key in list_packed_arrays(kernel, self.config):
                self.primary_buffers[key].has_packed_rows = True
            if get_nonzero_count(kernel) and kernel.per_sample:
                W = kernel.loads[0].node  # With a sparse input, it is too large to transpose.
                axis = first_required_axes.get(W.storage_key, 0)
                self.primary_buffers.setdefault(W.storage_key, self._make_buffer(W, axis))

    def _add_kernel_tasks(self, kernel: Kernel, tiling: Tiling) -> None:
        """Add the task of `kernel`, and those that copy its operands in and its outputs out."""
        config = self.config
        needs_all_reduce = any(operand.node.op is ops.ALL_REDUCE_OUTPUT for operand in kernel.loads)
        if needs_all_reduce and not any(task.kind == "all_reduce" for task in self._tasks):
            self._tasks.append(Task("all_reduce", self.all_reduce_buffers, self.all_reduce_buffers))
        bfloat16_operands = self._choose_bfloat16_operands(kernel)
        buffers = {}
        for operand in (*kernel.loads, *kernel.stores):
            buffer = self._get_or_add_buffer(operand.node, tiling.get_contiguous_axis(operand))
            if operand in bfloat16_operands:
                reduction_axis = operand.loops.index(len(kernel.shape))
                buffer = self._get_or_add_copy("pack_bfloat16", buffer, reduction_axis)
            extents = resolve_shape(operand.node.shape, config.block_size)
            for axis, loop in enumerate(operand.loops):
                buffer.pad_axis(axis, extents[axis], tiling.get_step(loop, config.lanes))
                if kernel.indexing and loop == tiling.contiguous_reduction_loop:
                    # A vector of a slice can start at any index.
                    buffer.pad_axis(axis, extents[axis] + config.lanes - 1, config.lanes)
            buffers[operand] = buffer
        reads = [buffers[operand] for operand in kernel.loads]
        writes = [buffers[operand] for operand in kernel.stores]
        split_loop = config.split_loops.get(kernel)
        task = ComputeTask("compute", reads, writes, kernel, tiling, buffers, split_loop=split_loop)
        task.panel = choose_panel(task, config)
        task.scatter_groups = choose_scatter_groups(task, config, self._scatter_count)
        self._scatter_count += bool(task.scatter_groups)
        self._tasks.append(task)
        self._builder.add_scatters(kernel, self._get_or_add_row_major_buffer)

    def _get_or_add_row_major_buffer(self, node: Node) -> Buffer:
        return self._get_or_add_buffer(node, len(node.shape) - 1)

    def _get_or_add_buffer(self, node: Node, contiguous_axis: int | None) -> Buffer:
        """Return a buffer of `node` that is contiguous along `contiguous_axis`; None means any."""
        buffer = self._builder.get_or_add_buffer(node)
        if contiguous_axis is None or contiguous_axis == buffer.contiguous_axis:
            return buffer
        return self._get_or_add_copy("transpose", buffer, contiguous_axis)

    def _get_or_add_copy(self, kind: TaskKind, source: Buffer, axis: int) -> Buffer:
        """Return a copy of `source` that is contiguous, or packed in pairs, along `axis`."""
        if (kind, source, axis) in self._copies:
            return self._copies[kind, source, axis]
        assert not source.is_partial_sum
        config, node, source_axis = self.config, source.node, source.contiguous_axis
        if kind == "pack_bfloat16":
            copy = self._make_buffer(node, source_axis)
            copy.paired_axis = axis
            step = 2 * config.lanes if axis == copy.contiguous_axis else 2
        else:
            copy = self._make_buffer(node, axis)
            step = config.lanes if axis == copy.contiguous_axis else 1
        extents = resolve_shape(node.shape, config.block_size)
        for buffer in (source, copy):
            buffer.pad_axis(axis, extents[axis], step)
            buffer.pad_axis(source_axis, extents[source_axis], config.lanes)
        # An array that is produced in slices is copied in slices.
        is_sliced = any(node.storage_key in kernel.writes for kernel in config.split_loops)
        split_loop = choose_split_axis(node.shape, config) if is_sliced else None
        self._tasks.append(Task(kind, [source], [copy], split_loop=split_loop))
        self._copies[kind, source, axis] = copy
        return copy

    def _choose_bfloat16_operands(self, kernel: Kernel) -> tuple[Operand, ...]:
        """Return the operands of a matmul that is large enough to amortize their conversion."""
        config, reduction, rank = self.config, kernel.reduction, len(kernel.shape)
        if not config.uses_bfloat16 or reduction is None or reduction.dtype != "float32":
            return ()
        is_matmul = kernel.is_contraction and len(reduction.reduced_shape) == 1 and rank > 1
        can_pack = all(
            operand in kernel.loads
            and rank in operand.loops
            and operand.node not in config.partial_sums
            for operand in reduction.operands
        )
        if not (is_matmul and can_pack):
            return ()
        min_extent = min(resolve_shape(kernel.loop_extents, config.block_size)[-3:])
        is_large = min_extent >= config.tuning.min_bfloat16_extent_elements
        return reduction.operands if is_large else ()

    def _make_row_major_buffer(self, node: Node) -> Buffer:
        return self._make_buffer(node, len(node.shape) - 1)

    def _make_buffer(self, node: Node, contiguous_axis: int) -> Buffer:
        shape = list(resolve_shape(node.shape, self.config.block_size))
        is_external = node in self._external_nodes
        return Buffer(
            node,
            len(shape) - 1 if is_external else contiguous_axis,
            shape,
            is_partial_sum=node in self.config.partial_sums,
            is_external=is_external,
        )

    def _group_tasks(self) -> list[list[Task]]:
        """Return the tasks grouped in phases, and set the `chunk_count` of each task."""
        phases = group_into_phases(
            self._tasks, replicates_per_sample_tasks=self.config.is_tensor_parallel
        )
        for phase in phases:
            phase.sort(key=lambda task: not task.per_sample)
            chunk_count = count_phase_chunks(phase, self.config)
            for task in phase:
                task.chunk_count = chunk_count
        return phases

    def _find_all_reduce_phase(self) -> int | None:
        for index, phase in enumerate(self.phases):
            if any(task.kind == "all_reduce" for task in phase):
                return index
        return None

    def _schedule_gathers(self) -> None:
        options, config = self.options, self.config
        min_batch_size = config.tuning.min_zero_copy_prefetch_rows * config.partition_count
        is_short_call = options.is_zero_copy and options.max_batch_size < min_batch_size
        for buffer in [task.writes[0] for task in self._tasks if task.kind == "gather"]:
            buffer.gathered_column_count = count_gathered_columns(buffer, self._tasks, config)
            if not is_short_call and options.is_row_contiguous[buffer.node.array_index]:
                row_bytes = self.get_gathered_row_bytes(buffer)
                assign_row_prefetches(buffer, row_bytes, self.phases, config)


def _make_serial_config(traced_graph: TracedGraph, options: CompileOptions) -> ScheduleConfig:
    """Return the configuration that runs the whole batch as one block on one thread."""
    float_arrays = traced_graph.outputs if options.is_zero_copy else traced_graph.signature.state
    itemsize = float_arrays[0].dtype.itemsize
    return ScheduleConfig(
        tuning=options.tuning,
        itemsize=itemsize,
        lanes=options.target.vector_bytes // itemsize,
        register_count=options.target.register_count,
        uses_bfloat16=options.precision != "float32",
        has_unpadded_weights=options.is_zero_copy,
        block_size=options.max_batch_size,
    )
