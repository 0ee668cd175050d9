"""The base of the CUDA C++ translation unit of a step."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from polymlp.trace.arguments import ArgumentLayout
from polymlp_cupy.codegen.arguments import format_argument, format_header_field
from polymlp_cupy.codegen.copies import CopyEmitter
from polymlp_cupy.codegen.expressions import C_TYPES, PRELUDE
from polymlp_cupy.codegen.indexing import IndexingEmitter
from polymlp_cupy.codegen.kernels import KernelEmitter
from polymlp_cupy.codegen.source import SourceBuilder
from polymlp_cupy.schedule.plan import ExecutionPlan
from polymlp_cupy.schedule.tasks import Task


class LaunchConfig(NamedTuple):
    """The grid and the shared memory of a generated function."""

    function_name: str
    fixed_block_count: int
    """The number of blocks that does not depend on the batch size."""
    has_sample_blocks: bool = False
    """Whether the fixed blocks are followed by one block per `samples_per_block` samples."""
    shared_bytes: int = 0


class CudaModule[Plan: ExecutionPlan]:
    """Generates the source for `plan`. A subclass emits the functions.

    Attributes:
        launches: the launch configurations of all generated functions.
    """

    launches: list[LaunchConfig]

    def __init__(self, plan: Plan, argument_layout: ArgumentLayout) -> None:
        self.plan = plan
        self._argument_layout = argument_layout
        self._tuning = plan.config.tuning
        self._source = SourceBuilder()
        self._copies = CopyEmitter(self._source, plan, argument_layout)

        self._source.emit_line(PRELUDE)
        index_type = "int" if plan.workspace_bytes < 2**31 else "long long"
        self._source.emit_line(f"typedef {index_type} Index;")
        self._source.emit_line("extern __shared__ __align__(16) char shared[];")

    @property
    def source_code(self) -> str:
        return "\n".join(self._source.lines)

    @contextmanager
    def _open_function(self, function_name: str) -> Iterator[None]:
        signature = (
            f'extern "C" __global__ void __launch_bounds__({self._tuning.threads_per_block}) '
            f"{function_name}(char* workspace, int step_offset, int batch_size)"
        )
        with self._source.open_scope(signature):
            self._source.emit_line(f"workspace += blockIdx.y * {self.plan.workspace_bytes}LL;")
            yield

    def _emit_scalar_loads(self, tasks: list[Task]) -> None:
        """Define `scalar_<index>`, with its value at this step, for each scalar in `tasks`."""
        scalar_nodes = dict.fromkeys(node for task in tasks for node in task.kernel.scalars)
        scalar_table = format_header_field("scalars", "double*")
        for node in scalar_nodes:
            scalar_index = self.plan.traced_graph.signature.get_scalar_index(node)
            start, stride = map(format_argument, self._argument_layout.locate_scalar(scalar_index))
            value = f"{scalar_table}[{start} + {stride} * step]"
            self._source.emit_line(f"const {C_TYPES[node.dtype]} scalar_{scalar_index} = {value};")

    def _make_emitter(self, task: Task) -> KernelEmitter:
        emitter_type = IndexingEmitter if task.kernel.indexing else KernelEmitter
        return emitter_type(self._source, self.plan, task)

    def _emit_sequential_task(self, task: Task) -> None:
        """Emit all of `task` that concerns this block."""
        if task.kind != "compute":
            self._copies.emit_row_copy(task)
            return
        emitter = self._make_emitter(task)
        condition = f"block_tile_index < {emitter.block_tile_count}"
        # Unrolling would multiply the code, and the registers for hoisted addresses.
        self._source.emit_line("#pragma unroll 1")
        header = f"for (int block_tile_index = 0; {condition}; block_tile_index++)"
        with self._source.open_scope(header):
            emitter.emit_block_tile()
