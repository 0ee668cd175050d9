"""The entry point of a compiled call: a function that takes a Python tuple of NumPy arrays."""

import ctypes

from polymlp.trace.arguments import flatten_arguments
from polymlp_llvm.codegen import numpy_abi
from polymlp_llvm.codegen.builder import Function, Module, Value
from polymlp_llvm.codegen.driver import ArgumentHeader, emit_field_address, emit_run_function
from polymlp_llvm.schedule.arithmetic import count_elements
from polymlp_llvm.schedule.buffers import Buffer
from polymlp_llvm.schedule.plan import ExecutionPlan
from polymlp_llvm.target import CACHE_LINE_BYTES

ENTRY_PROTOTYPE = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.py_object)


def emit_entry_function(module: Module, plan: ExecutionPlan, constants: list[Buffer]) -> str:
    """Emit `entry(arrays)`, which builds the argument block and runs `plan`. Return its name.

    `arrays` has the inputs, the outputs, an array for each of `constants`, the workspace and, if
    the plan uses threads, a job descriptor. `entry` returns false if an input is not C-contiguous
    or an output is not finite.
    """
    signature, worker_count = plan.traced_graph.signature, plan.config.partition_count - 1
    run_name = emit_run_function(module, plan)
    function = Function(module)
    arrays = numpy_abi.iter_tuple_items(function.add_parameter("ptr"))

    def load_next_pointer() -> Value:
        return numpy_abi.load_data_pointer(next(arrays))

    inputs = [next(arrays) for _ in (*signature.state, *signature.batch)]
    for array in inputs:
        with function.emit_if(numpy_abi.is_noncontiguous(array)):
            function.emit_return(function.make_constant(0, "int8"))
    output_pointers = [load_next_pointer() for _ in plan.traced_graph.outputs]
    state_pointers = [*map(numpy_abi.load_data_pointer, inputs), *output_pointers]
    constant_pointers = {buffer: load_next_pointer() for buffer in constants}
    workspace = load_next_pointer()
    alignment_bytes = (0 - workspace.convert("ptrtoint", "int64")) & (CACHE_LINE_BYTES - 1)
    workspace = workspace.offset(alignment_bytes)
    job_descriptor = load_next_pointer() if worker_count else 0

    row_count = function.as_value(1)
    data = []
    for shape, dtype in signature.batch:  # At most one array, which is the last input.
        row_count = numpy_abi.load_length(inputs[-1])
        row_stride = count_elements(shape) * dtype.itemsize
        data.append((numpy_abi.load_data_pointer(inputs[-1]), row_stride, dtype.itemsize))
    step_count = (row_count - 1) // plan.options.max_batch_size + 1
    header = ArgumentHeader(
        workspace=workspace,
        row_count=row_count,
        rows_per_epoch=row_count,
        steps_per_epoch=step_count,
        stop_step=step_count,
        job_descriptor=job_descriptor,
        worker_count=worker_count,
    )
    external_pointers = [
        constant_pointers[buffer]
        if buffer in constants
        else state_pointers[buffer.node.array_index]
        for buffer in plan.external_buffers
    ]
    words = [*header, *flatten_arguments(output_pointers, data, []), *external_pointers]
    arguments = function.allocate_stack(8 * len(words))
    for index, word in enumerate(words):
        arguments.offset(8 * index).store(function.as_value(word))
    function.emit_call(run_name, [arguments])
    is_finite = emit_field_address(arguments, "nonfinite_flag").load("int64").equal(0)
    function.emit_return(is_finite.cast("int8"))
    return function.add_to_module()
