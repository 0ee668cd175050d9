"""The top-level functions of a program: the loop over steps and phases, which calls the tasks."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

from polymlp.trace.arguments import ArgumentLayout
from polymlp.trace.graph import Node
from polymlp_llvm.codegen.builder import Function, Module, Value
from polymlp_llvm.codegen.data_movement import (
    Row,
    emit_bfloat16_pack_function,
    emit_first_column,
    emit_row_address,
    emit_row_copy,
    emit_transpose_function,
)
from polymlp_llvm.codegen.fork_join import ChunkScheduler, emit_fork_join
from polymlp_llvm.codegen.kernels import emit_kernel_function
from polymlp_llvm.codegen.loop_nest import TaskFunction, emit_chunk_range
from polymlp_llvm.codegen.prefetch import RowSource, emit_row_prefetch_function
from polymlp_llvm.codegen.sparse import emit_sparse_arguments
from polymlp_llvm.schedule.buffers import Buffer, ComputeTask, RowPrefetch, Task
from polymlp_llvm.schedule.plan import ExecutionPlan
from polymlp_llvm.schedule.sparse import get_nonzero_count

_X86_FLUSH_SUBNORMALS = 0x8040  # The FTZ and DAZ bits of MXCSR.
_ARM_FLUSH_SUBNORMALS = 1 << 24  # The FZ bit of FPCR.


class ArgumentHeader(NamedTuple):
    """The first int64 words of the argument block.

    The words of `ArgumentLayout` follow, and then the address of each of `plan.external_buffers`.
    """

    workspace: Any
    row_count: Any
    rows_per_epoch: Any
    steps_per_epoch: Any
    stop_step: Any
    job_descriptor: Any
    worker_count: Any
    """The maximum number of worker threads that may join the calling thread."""
    first_step: Any = 0
    is_after_all_reduce: Any = 0
    """Selects the phases to run in a step that has an all-reduce: those before it, or after."""
    order: Any = 0
    scalars: Any = 0
    nonfinite_flag: Any = 0
    """A zero-copy call sets this to 1 if an output is NaN or infinite."""


def emit_field_address(arguments: Value, name: str) -> Value:
    return arguments.offset(8 * ArgumentHeader._fields.index(name))


class _DriverFunction:
    """A function whose first parameter points to the argument block."""

    def __init__(self, module: Module, plan: ExecutionPlan) -> None:
        self.function = Function(module)
        self.plan = plan
        self.config = plan.config
        self.arguments = self.function.add_parameter("ptr")
        self.argument_layout = ArgumentLayout(plan.traced_graph, len(ArgumentHeader._fields))

    def load_field(self, name: str, dtype: str = "int64") -> Value:
        return emit_field_address(self.arguments, name).load(dtype)

    def load_argument(self, index: int, dtype: str = "int64") -> Value:
        return self.arguments.offset(8 * index).load(dtype)


def emit_run_function(module: Module, plan: ExecutionPlan) -> str:
    """Emit `run(arguments)` and everything that it calls, and return its name."""
    job_name = _emit_job_function(module, plan)
    run = _DriverFunction(module, plan)
    partition_count = plan.config.partition_count
    if partition_count == 1:
        zero = run.function.as_value(0)
        unused_counters = run.arguments
        run.function.emit_call(job_name, [run.arguments, unused_counters, zero, zero])
    else:
        step_count = run.load_field("stop_step") - run.load_field("first_step")
        cycles = step_count * int(plan.cycles)
        descriptor = run.load_field("job_descriptor", "ptr")
        worker_count = run.load_field("worker_count")
        emit_fork_join(
            plan.options, job_name, run.arguments, partition_count, descriptor, worker_count, cycles
        )
    return run.function.add_to_module()


def emit_replica_loop(module: Module, plan: ExecutionPlan, run_name: str) -> str:
    """Emit `run_replicas(arguments, count)`, which calls `run` on consecutive argument blocks."""
    driver = _DriverFunction(module, plan)
    function = driver.function
    block_bytes = 8 * driver.argument_layout.word_count
    with function.emit_loop(0, function.add_parameter("int64")) as loop:
        function.emit_call(run_name, [driver.arguments.offset(loop.index * block_bytes)])
    return function.add_to_module()


def _emit_job_function(module: Module, plan: ExecutionPlan) -> str:
    """Emit `job(arguments, counters, thread_index, worker_slot)`, which every thread runs."""
    phase_names = [_PhaseFunction(module, plan, tasks).emit_body() for tasks in plan.phases]
    job = _DriverFunction(module, plan)
    function = job.function
    scheduler = ChunkScheduler(function, plan.options, plan.config.partition_count)
    first_step = job.load_field("first_step")
    stop_step = job.load_field("stop_step")
    with _emit_subnormal_flushing(function, plan.options.target.architecture):
        if plan.has_independent_steps:  # All steps together form one phase.
            chunks_per_step = plan.phases[0][0].chunk_count
            chunk_count = (stop_step - first_step) * chunks_per_step
            with scheduler.emit_chunk_loop(chunk_count) as (partition, job_chunk):
                step = first_step + job_chunk // chunks_per_step
                chunk = job_chunk % chunks_per_step
                arguments = [job.arguments, step, partition, chunk, scheduler.worker_slot]
                function.emit_call(phase_names[0], arguments)
        else:
            with function.emit_loop(first_step, stop_step) as step_loop:
                _emit_step(job, scheduler, phase_names, step_loop.index)
    return function.add_to_module()


def _emit_step(
    job: _DriverFunction, scheduler: ChunkScheduler, phase_names: list[str], step: Value
) -> None:
    function, all_reduce_phase = job.function, job.plan.all_reduce_phase
    for index, (name, tasks) in enumerate(zip(phase_names, job.plan.phases)):
        is_selected = None
        if all_reduce_phase:
            is_selected = job.load_field("is_after_all_reduce").equal(index >= all_reduce_phase)
        with (
            function.emit_if(is_selected) if is_selected else nullcontext(),
            scheduler.emit_chunk_loop(tasks[0].chunk_count) as (partition, chunk),
        ):
            function.emit_call(name, [job.arguments, step, partition, chunk, scheduler.worker_slot])


@contextmanager
def _emit_subnormal_flushing(function: Function, architecture: str) -> Iterator[None]:
    """Flush subnormals to zero in the body.

    Decaying optimizer moments become subnormal, and some CPUs are 100 times slower on those.
    """
    if architecture == "x86":
        saved_mode, flushing_mode = function.allocate_stack(4), function.allocate_stack(4)
        function.emit_call("llvm.x86.sse.stmxcsr", [saved_mode])
        flushing_mode.store(saved_mode.load("int32") | _X86_FLUSH_SUBNORMALS)
        function.emit_call("llvm.x86.sse.ldmxcsr", [flushing_mode])
        yield
        function.emit_call("llvm.x86.sse.ldmxcsr", [saved_mode])
    elif architecture == "arm":
        saved_mode = function.emit_call("llvm.aarch64.get.fpcr", [], "int64")
        function.emit_call("llvm.aarch64.set.fpcr", [saved_mode | _ARM_FLUSH_SUBNORMALS])
        yield
        function.emit_call("llvm.aarch64.set.fpcr", [saved_mode])
    else:
        yield


class _PhaseFunction(_DriverFunction):
    """`phase(arguments, step, partition, chunk, worker_slot)`, which runs one chunk of a phase.

    It runs the per-sample tasks on each block of the chunk, then its range of the other tasks.
    """

    def __init__(self, module: Module, plan: ExecutionPlan, tasks: list[Task]) -> None:
        super().__init__(module, plan)
        self.tasks = tasks
        parameters = self.function.add_parameters(*["int64"] * 4)
        self.step, self.partition, self.chunk, self.worker_slot = parameters
        self.global_chunk = self.partition * tasks[0].chunk_count + self.chunk
        self.workspace = self.load_field("workspace", "ptr")
        self.nonfinite_flag = emit_field_address(self.arguments, "nonfinite_flag")

        rows_per_epoch = self.load_field("rows_per_epoch")
        steps_per_epoch = self.load_field("steps_per_epoch")
        row_in_epoch = self.step % steps_per_epoch * plan.options.max_batch_size
        self.batch_start = self.step // steps_per_epoch * rows_per_epoch + row_in_epoch
        self.batch_size = (rows_per_epoch - row_in_epoch).clamp_max(plan.options.max_batch_size)
        # Blocks are assigned to partitions round-robin. A tensor-parallel step has only one.
        is_single_block = self.config.is_tensor_parallel
        self.first_block = self.function.as_value(0) if is_single_block else self.partition
        self.current_block = self.first_block

    def emit_body(self) -> str:
        """Emit the function, and return its name."""
        if per_sample_tasks := [task for task in self.tasks if task.per_sample]:
            self._emit_block_loop(per_sample_tasks)
        for task in self.tasks:
            if not task.per_sample and task.kind != "all_reduce":
                self._emit_task(task, self.batch_size, self.function.as_value(0))
        return self.function.add_to_module()

    def _emit_block_loop(self, tasks: list[Task]) -> None:
        function, config = self.function, self.config
        block_size = self._emit_block_size()
        stride = config.partition_count * block_size
        start, stop = emit_chunk_range(self.batch_size, stride, self.chunk, config.chunk_count)
        start += self.first_block * block_size
        stop = stop.clamp_max(self.batch_size)
        has_replica = (self.partition < config.block_count) & (self.chunk < config.chunk_count)
        partial_sums = [buffer for task in tasks for buffer in task.writes if buffer.is_partial_sum]
        with function.emit_if(has_replica):
            for buffer in partial_sums:
                self._emit_replica_address(buffer).fill_zeros(buffer.size_bytes)
        with function.emit_if(start < stop), function.emit_loop(start, stop, stride) as loop:
            self.current_block = loop.index // block_size
            sample_count = (self.batch_size - loop.index).clamp_max(block_size)
            for task in tasks:
                self._emit_task(task, sample_count, loop.index)
        self.current_block = self.first_block

    def _emit_block_size(self) -> Value | int:
        """If no later phase reads the blocks, shrink those of a short batch to use all threads."""
        config = self.config
        if config.partition_count == 1 or not self.plan.has_independent_steps:
            return config.block_size
        multiple = config.tuning.block_multiple_samples
        multiple_count = (self.batch_size - 1) // (config.block_count * multiple) + 1
        return (multiple_count * multiple).clamp_max(config.block_size)

    def _emit_task(self, task: Task, sample_count: Value, first_sample: Value) -> None:
        function = self.function
        if task.kind == "gather":
            self._emit_gather(task.writes[0], sample_count, self.batch_start + first_sample)
        elif task.kind == "scatter":
            # In a tensor-parallel step every partition has the output, and only the first copies.
            is_replicated = self.config.is_tensor_parallel
            with function.emit_if(self.partition.equal(0)) if is_replicated else nullcontext():
                self._emit_scatter(task.reads[0], sample_count, self.batch_start + first_sample)
        elif isinstance(task, ComputeTask):
            self._emit_kernel_call(task, sample_count, first_sample)
        else:
            is_transpose = task.kind == "transpose"
            emit_function = emit_transpose_function if is_transpose else emit_bfloat16_pack_function
            callee = emit_function(function.module, self.plan, task)
            arguments = self._emit_common_arguments(callee, task, sample_count, first_sample)
            function.emit_call(callee.name, arguments)

    def _emit_common_arguments(
        self, callee: TaskFunction, task: Task, sample_count: Value, first_sample: Value
    ) -> list[Value]:
        pointers = [self._emit_buffer_address(buffer, task) for buffer in callee.buffers]
        scalars = [self._load_scalar(node).cast(node.dtype) for node in callee.scalars]
        return [*pointers, *scalars, sample_count, self.global_chunk, first_sample]

    def _emit_kernel_call(
        self, task: ComputeTask, sample_count: Value, first_sample: Value
    ) -> None:
        function, plan = self.function, self.plan
        callee = emit_kernel_function(function.module, plan, task)
        arguments = self._emit_common_arguments(callee, task, sample_count, first_sample)
        if task.writes_external:
            arguments.append(self.nonfinite_flag)
        if task.interleaved_prefetch:
            arguments += self._emit_row_source(task.interleaved_prefetch)
        if get_nonzero_count(task.kernel):
            descriptor = self.load_argument(self.argument_layout.locate_data(0)[0], "ptr")
            batch_index = self.step - self.load_field("first_step")
            arguments += emit_sparse_arguments(
                task.kernel, descriptor, batch_index, plan.options.max_batch_size, first_sample
            )
        function.emit_call(callee.name, arguments)
        for prefetch in task.trailing_prefetches:
            row_bytes = plan.get_gathered_row_bytes(prefetch.input_buffer)
            name = emit_row_prefetch_function(function.module, row_bytes)
            with nullcontext() if task.per_sample else function.emit_if(self.chunk.equal(0)):
                row_source = self._emit_row_source(prefetch)
                function.emit_call(name, [*row_source, function.as_value(prefetch.row_count)])

    def _emit_row_source(self, prefetch: RowPrefetch) -> RowSource:
        """Locate the rows of `prefetch` in the partition's next block, in this step or the next."""
        config, buffer = self.config, prefetch.input_buffer
        next_block = self.current_block + config.partition_count
        is_in_this_batch = next_block < config.block_count
        start_in_this_batch = next_block * config.block_size
        start_in_next_batch = (
            self.first_block * config.block_size + self.plan.options.max_batch_size
        )
        block_start = is_in_this_batch.select(start_in_this_batch, start_in_next_batch)
        first_column = emit_first_column(buffer, self.partition, config.partition_count)
        data, row_stride, _ = self._load_input_array(buffer, first_column)
        first_position = self.batch_start + block_start + prefetch.first_row
        order = self.load_field("order", "ptr")
        max_position = self.load_field("row_count") - 1
        return RowSource(data, row_stride, order, first_position, max_position)

    def _load_input_array(self, buffer: Buffer, column: Value) -> tuple[Value, Value, Value]:
        """Return the address of `column` in the caller's data, and its row and column strides."""
        address_index, *stride_indices = self.argument_layout.locate_data(buffer.node.array_index)
        row_stride, column_stride = map(self.load_argument, stride_indices)
        address = self.load_argument(address_index, "ptr").offset(column * column_stride)
        return address, row_stride, column_stride

    def _emit_buffer_address(self, buffer: Buffer, task: Task) -> Value:
        """Return the address of this chunk's replica, or of the first if `task` reads them all."""
        if buffer.is_external:
            index = self.argument_layout.word_count + self.plan.external_buffers.index(buffer)
            return self.load_argument(index, "ptr")
        if buffer.is_partial_sum:
            uses_one_replica = buffer in task.writes
        else:
            uses_one_replica = task.per_sample or buffer.is_scratch
        if uses_one_replica:
            return self._emit_replica_address(buffer)
        return self.workspace.offset(buffer.offset_bytes)

    def _emit_replica_address(self, buffer: Buffer) -> Value:
        first_replica = self.workspace.offset(buffer.offset_bytes)
        if buffer.replica_count == 1:
            return first_replica
        if buffer.is_partial_sum:
            replica = self.partition * self.config.chunk_count + self.chunk
        elif buffer.is_scratch:
            # In a tensor-parallel step it outlives the chunk, so it cannot belong to the thread.
            replica = self.partition if self.config.is_tensor_parallel else self.worker_slot
        else:
            replica = self.current_block
        return first_replica.offset(replica * buffer.replica_stride_bytes)

    def _load_scalar(self, node: Node) -> Value:
        """Return the current step's value of the scalar `node`, as float64."""
        scalar_index = self.plan.traced_graph.signature.get_scalar_index(node)
        start, stride = map(self.load_argument, self.argument_layout.locate_scalar(scalar_index))
        table = self.load_field("scalars", "ptr")
        return table.offset((start + stride * self.step) * 8).load("float64")

    def _emit_gather(self, buffer: Buffer, row_count: Value, first_position: Value) -> None:
        data_index = buffer.node.array_index
        dtype = self.plan.traced_graph.signature.batch[data_index].dtype
        first_column = emit_first_column(buffer, self.partition, self.config.partition_count)
        data, row_stride, column_stride = self._load_input_array(buffer, first_column)
        is_contiguous = self.plan.options.is_row_contiguous[data_index]
        source_stride = dtype.itemsize if is_contiguous else column_stride
        lanes = self.config.lanes if is_contiguous else 1
        order = self.load_field("order", "ptr")
        block = self._emit_replica_address(buffer).offset(first_column * buffer.itemsize)
        with self.function.emit_loop(0, row_count) as row:
            source = emit_row_address(data, row_stride, order, first_position + row.index)
            destination = block.offset(row.index * buffer.byte_strides[0])
            emit_row_copy(
                Row(source, dtype.name, source_stride),
                Row(destination, buffer.node.dtype, buffer.itemsize),
                buffer.gathered_column_count,
                lanes,
            )

    def _emit_scatter(self, buffer: Buffer, row_count: Value, first_row: Value) -> None:
        dtype, itemsize, length = buffer.node.dtype, buffer.itemsize, buffer.elements_per_sample
        block = self._emit_replica_address(buffer)
        address_index = self.argument_layout.locate_output(buffer.node.array_index)
        output = self.load_argument(address_index, "ptr")
        nonfinite_flag = self.nonfinite_flag if self.plan.options.is_zero_copy else None
        with self.function.emit_loop(0, row_count) as row:
            source = block.offset(row.index * buffer.byte_strides[0])
            destination = output.offset((first_row + row.index) * (length * itemsize))
            emit_row_copy(
                Row(source, dtype, itemsize),
                Row(destination, dtype, itemsize),
                length,
                self.config.lanes,
                nonfinite_flag,
            )
