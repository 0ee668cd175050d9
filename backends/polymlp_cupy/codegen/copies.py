"""CUDA C++ that copies batches, outputs and state between the caller's arrays and buffers."""

import math

from polymlp.trace.arguments import ArgumentLayout
from polymlp.trace.graph import resolve_shape
from polymlp_cupy.codegen.arguments import format_argument, format_header_field
from polymlp_cupy.codegen.expressions import C_TYPES
from polymlp_cupy.codegen.source import SourceBuilder, format_address, format_store_addresses
from polymlp_cupy.schedule.plan import ExecutionPlan
from polymlp_cupy.schedule.tasks import Buffer, Task


def get_row_length(buffer: Buffer) -> int:
    """Return the elements per sample of a batch input or an output."""
    return math.prod(resolve_shape(buffer.node.shape, 1))


class CopyEmitter:
    """An *element* is a C++ expression for a row-major index into the rows of one block.

    Row copies need `first_sample`, `sample_count` and `order_offset` in scope. The last is the
    index of the block's first sample in the row order, and in the outputs.
    """

    def __init__(self, source: SourceBuilder, plan: ExecutionPlan, layout: ArgumentLayout) -> None:
        self._source, self._plan, self._layout = source, plan, layout
        self._tuning = plan.config.tuning

    def emit_row_copy(self, task: Task) -> None:
        """Gather the block's rows of a batch input, or scatter its rows of an output."""
        source, thread_count = self._source, self._tuning.threads_per_block
        is_gather = task.kind == "gather"
        (buffer,) = task.writes if is_gather else task.reads
        row_length, c_type = get_row_length(buffer), C_TYPES[buffer.node.dtype]

        def format_load(element: str) -> str:
            if is_gather:
                position = f"order_offset + {element} / {row_length}"
                row = source.declare_variable("const long long", format_row_index(position))
                return self.format_batch_element(buffer, row, element)
            indices = _unravel_element(buffer, element)
            return f"*({format_address(buffer, indices, task.is_shared(buffer), 'first_sample')})"

        def emit_store(element: str, value: str) -> None:
            if is_gather:
                self.emit_gathered_store(buffer, element, value)
                return
            address_index = self._layout.locate_output(buffer.node.array_index)
            output = format_argument(address_index, c_type + "*")
            source.emit_line(f"{output}[order_offset * {row_length} + {element}] = {value};")

        # A thread loads several elements before it stores any, so that the latencies overlap.
        elements_per_thread = min(
            self._tuning.max_row_copy_elements_per_thread,
            math.ceil(self._plan.samples_per_block * row_length / thread_count),
        )
        elements = [f"(element + {index * thread_count})" for index in range(elements_per_thread)]
        stop = f"sample_count * {row_length}"
        stride = elements_per_thread * thread_count
        header = f"for (int element = threadIdx.x; element < {stop}; element += {stride})"
        with source.open_scope(header):
            # Out-of-bounds loads are clamped to the last element, so only stores need a branch.
            values = [
                source.declare_variable(c_type, format_load(f"minimum({element}, {stop} - 1)"))
                for element in elements
            ]
            for element, value in zip(elements, values):
                with source.open_scope(f"if ({element} < {stop})"):
                    emit_store(element, value)

    def get_input_type(self, buffer: Buffer) -> str:
        """Return the C++ type of the caller's array for the batch input `buffer`."""
        return C_TYPES[self._plan.traced_graph.signature.batch[buffer.node.array_index].dtype.name]

    def format_batch_element(self, buffer: Buffer, row: str, element: str) -> str:
        """Return a load from `row` of the caller's array, in the column of `element`."""
        address_index, *stride_indices = self._layout.locate_data(buffer.node.array_index)
        data = format_argument(address_index, "char*")
        row_stride, column_stride = map(format_argument, stride_indices)
        column = f"{element} % {get_row_length(buffer)}"
        address = f"{data} + {row} * {row_stride} + {column} * {column_stride}"
        return f"*({self.get_input_type(buffer)}*)({address})"

    def emit_gathered_store(self, buffer: Buffer, element: str, value: str) -> None:
        """Store `value` in each copy of `buffer`, which converts it to that dtype."""
        indices = _unravel_element(buffer, element)
        for address in format_store_addresses(buffer, indices, "first_sample"):
            self._source.emit_line(f"*({address}) = {value};")

    def emit_state_copy(
        self, buffer_index: int, first_element: str, block_count: int, epoch_index: str | None
    ) -> None:
        """Copy one of `copied_buffers`, in `block_count` blocks.

        With an `epoch_index`, it is copied out, to that index along the destination's first axis.
        """
        buffer = self._plan.copied_buffers[buffer_index]
        shape = resolve_shape(buffer.node.shape, 1)
        element_count = math.prod(shape)
        argument_index = self._layout.word_count + 2 * buffer_index + (epoch_index is not None)
        array = format_argument(argument_index, C_TYPES[buffer.node.dtype] + "*")
        is_shared = buffer.shared_offset is not None
        address = format_address(buffer, _unravel_index("element", shape), is_shared, "0")
        increment = f"element += {block_count * self._tuning.threads_per_block}"
        header = f"for (Index element = {first_element}; element < {element_count}; {increment})"
        with self._source.open_scope(header):
            if epoch_index is None:
                self._source.emit_line(f"*({address}) = {array}[element];")
            else:
                index = f"{epoch_index} * {element_count}LL + element"
                self._source.emit_line(f"{array}[{index}] = *({address});")


def format_row_index(position: str) -> str:
    """Return a C++ expression for the row of the data at `position` in the row order."""
    order = format_header_field("order", "int*")
    return f"{order} ? {order}[{position}] : {position}"


def _unravel_element(buffer: Buffer, element: str) -> list[str]:
    row_shape = resolve_shape(buffer.node.shape, 1)[1:]
    return [f"{element} / {math.prod(row_shape)}", *_unravel_index(element, row_shape)]


def _unravel_index(flat_index: str, shape: tuple[int, ...]) -> list[str]:
    """Return a C++ expression for the index along each axis, from a row-major `flat_index`."""
    return [
        f"{flat_index} / {math.prod(shape[axis + 1 :])} % {extent}"
        for axis, extent in enumerate(shape)
    ]
