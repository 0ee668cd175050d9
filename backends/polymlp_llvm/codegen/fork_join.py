"""The machine code for fork-join execution with work stealing.

Waking a sleeping thread takes longer than many calls, so the calling thread publishes each job in
a descriptor that workers poll. In each phase, a thread runs the chunks of its own partition, then
steals any unclaimed chunks, and waits only for those in progress. A slow, late or descheduled
thread therefore delays little, and one thread can run the whole job. Results never depend on which
thread ran which chunk.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from polymlp_llvm.codegen.builder import Function, Module, Value
from polymlp_llvm.schedule.config import CompileOptions
from polymlp_llvm.schedule.tuning import TuningConfig
from polymlp_llvm.target import CACHE_LINE_BYTES, YIELD_SYMBOL, Target

# The layout of a job descriptor, in bytes.
_FREE_SLOT_COUNT_OFFSET = 0  # Becomes negative if several workers race for the last slot.
_JOB_FUNCTION_OFFSET = 8
_ARGUMENTS_OFFSET = 16
_COUNTERS_OFFSET = 24
_ESTIMATED_CYCLES_OFFSET = 32
FINISHED_COUNT_OFFSET = 2 * CACHE_LINE_BYTES  # The number of workers that have left the job.
JOB_DESCRIPTOR_BYTES = 3 * CACHE_LINE_BYTES

# The layout of one partition's work counters, which count chunks over all phases of a job.
_CLAIMED_COUNT_OFFSET = 0
_COMPLETED_COUNT_OFFSET = 8
_COUNTERS_BYTES = 2 * CACHE_LINE_BYTES

_UNBOUNDED = 2**62


def emit_worker_loop(module: Module, target: Target, tuning: TuningConfig) -> str:
    """Emit `run_worker(descriptor, thread_index, max_idle_spins, max_busy_cycles)`.

    It joins the jobs in `descriptor` until it reaches either limit. Returns the function's name.
    """
    function = Function(module)
    descriptor = function.add_parameter("ptr")
    thread_index, max_idle_spins, max_busy_cycles = function.add_parameters(*["int64"] * 3)
    slot_variable = function.allocate_stack(8)
    with function.emit_loop(0, _UNBOUNDED, carried=[function.as_value(0)]) as job_loop:
        with _emit_spin_loop(function, target, tuning) as (spin_count, exit_label):
            with function.emit_if(spin_count > max_idle_spins):
                function.emit_return()
            free_slot_count = descriptor.offset(_FREE_SLOT_COUNT_OFFSET)
            with function.emit_if(free_slot_count.load_acquire() > 0):
                slot_variable.store(free_slot_count.atomic_rmw("sub", 1))
                with function.emit_if(slot_variable.load("int64") > 0):
                    function.emit_jump(exit_label)
        job = descriptor.offset(_JOB_FUNCTION_OFFSET).load("ptr")
        arguments = descriptor.offset(_ARGUMENTS_OFFSET).load("ptr")
        counters = descriptor.offset(_COUNTERS_OFFSET).load("ptr")
        job_cycles = descriptor.offset(_ESTIMATED_CYCLES_OFFSET).load("int64")
        busy_cycles = job_loop.carried[0] + job_cycles
        job_loop.carried = [busy_cycles]
        slot = slot_variable.load("int64")
        function.emit(f"call void {job.name}({arguments}, {counters}, {thread_index}, {slot})")
        descriptor.offset(FINISHED_COUNT_OFFSET).atomic_rmw("add", 1)
        with function.emit_if(busy_cycles >= max_busy_cycles):
            function.emit_return()
    return function.add_to_module()


def emit_fork_join(
    options: CompileOptions,
    job_name: str,
    arguments: Value,
    partition_count: int,
    descriptor: Value,
    slot_count: Value,
    estimated_cycles: Value,
) -> None:
    """Offer a job to `slot_count` workers, run it as thread 0, and wait for those that joined."""
    function = arguments.function
    zero = function.as_value(0)
    counters = function.allocate_stack(partition_count * _COUNTERS_BYTES)
    counters.fill_zeros(partition_count * _COUNTERS_BYTES)
    fields = {
        _JOB_FUNCTION_OFFSET: Value(function, f"@{job_name}", "ptr"),
        _ARGUMENTS_OFFSET: arguments,
        _COUNTERS_OFFSET: counters,
        _ESTIMATED_CYCLES_OFFSET: estimated_cycles,
        FINISHED_COUNT_OFFSET: zero,
    }
    for offset, value in fields.items():
        descriptor.offset(offset).store(value)
    free_slot_count = descriptor.offset(_FREE_SLOT_COUNT_OFFSET)
    free_slot_count.store_release(slot_count)
    function.emit_call(job_name, [arguments, counters, zero, zero])
    joined_count = slot_count - free_slot_count.atomic_rmw("xchg", 0).clamp_min(0)
    _emit_counter_wait(descriptor.offset(FINISHED_COUNT_OFFSET), joined_count, options)


class ChunkScheduler:
    """Emits the code with which a thread claims the chunks of one phase after another.

    It adds the parameters `counters`, `thread_index` and `worker_slot` to the job's function.
    `worker_slot` selects the scratch buffers, because `thread_index` may exceed their number.
    """

    def __init__(self, function: Function, options: CompileOptions, partition_count: int) -> None:
        self._function = function
        self._options = options
        self._partition_count = partition_count
        self._counters = function.add_parameter("ptr")
        self._thread_index = function.add_parameter("int64")
        self.worker_slot = function.add_parameter("int64")
        # A variable with the number of chunks per partition in all earlier phases.
        self._previous_count = function.allocate_stack(8)
        self._previous_count.store(function.as_value(0))

    @contextmanager
    def emit_chunk_loop(self, chunk_count: Value | int) -> Iterator[tuple[Value, Value]]:
        """Run the body for each `(partition, chunk)` that this thread claims, then a barrier."""
        function, partition_count = self._function, self._partition_count
        if partition_count == 1:
            with function.emit_loop(0, chunk_count) as chunk:
                yield function.as_value(0), chunk.index
            return
        previous_count = self._previous_count.load("int64")
        with (
            function.emit_loop(0, partition_count) as rotation,
            function.emit_loop(0, chunk_count) as chunk,
        ):
            partition = (self._thread_index + rotation.index) % partition_count
            sequence_number = previous_count + chunk.index + 1
            claimed_count = self._emit_counter_address(partition, _CLAIMED_COUNT_OFFSET)
            completed_count = self._emit_counter_address(partition, _COMPLETED_COUNT_OFFSET)
            with (
                function.emit_if(claimed_count.load_acquire() < sequence_number),
                function.emit_if(
                    claimed_count.atomic_rmw("max", sequence_number) < sequence_number
                ),
            ):
                yield partition, chunk.index
                completed_count.atomic_rmw("add", 1)
        total_count = previous_count + chunk_count
        self._previous_count.store(total_count)
        with function.emit_loop(0, partition_count) as loop:
            completed_count = self._emit_counter_address(loop.index, _COMPLETED_COUNT_OFFSET)
            _emit_counter_wait(completed_count, total_count, self._options)

    def _emit_counter_address(self, partition: Value, offset: int) -> Value:
        return self._counters.offset(partition * _COUNTERS_BYTES + offset)


def _emit_counter_wait(counter: Value, min_value: Value, options: CompileOptions) -> None:
    """Spin until the int64 at `counter` is at least `min_value`."""
    function = counter.function
    with (
        _emit_spin_loop(function, options.target, options.tuning) as (_, exit_label),
        function.emit_if(counter.load_acquire() >= min_value),
    ):
        function.emit_jump(exit_label)


@contextmanager
def _emit_spin_loop(
    function: Function, target: Target, tuning: TuningConfig
) -> Iterator[tuple[Value, str]]:
    """Yield the spin count and an exit label, and repeat the body until it jumps to that label."""
    exit_label = function.make_label()
    with function.emit_loop(1, _UNBOUNDED) as spin:
        yield spin.index, exit_label
        if target.architecture == "x86":
            function.emit_call("llvm.x86.sse2.pause", [])
        with function.emit_if((spin.index % tuning.yield_interval_spins).equal(0)):
            function.emit_call(YIELD_SYMBOL, [], "int32")
    function.emit(f"br label %{exit_label}")
    function.emit_label(exit_label)
