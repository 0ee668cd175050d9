"""The options of a compilation, and the scheduling decisions that apply to a whole step."""

from dataclasses import dataclass, field
from typing import NamedTuple

from polymlp.trace.fusion import Kernel
from polymlp.trace.graph import Node
from polymlp_llvm.schedule.sparse import get_nonzero_count
from polymlp_llvm.schedule.tuning import TuningConfig
from polymlp_llvm.target import Target


class CompileOptions(NamedTuple):
    """Everything but the graph that the machine code depends on. Part of the cache key."""

    target: Target
    tuning: TuningConfig
    thread_count: int
    max_batch_size: int
    is_row_contiguous: tuple[bool, ...]
    """For each data array, whether the elements of a row are adjacent in memory."""
    precision: str = "float32"
    is_zero_copy: bool = False
    """Whether the state and constant tensors stay in the caller's arrays, which are row-major."""
    nonzeros_per_row: int = 0
    """An estimate for the first data array if it is sparse, and otherwise 0."""
    checks_thread_limit: bool = False
    """Whether a compiled call wakes fewer threads while threadpoolctl sets a lower limit."""
    replica_thread_count: int = 0
    """If above 0, the program runs replicas, and each of this many threads takes whole ones."""


@dataclass(frozen=True)
class ScheduleConfig:
    """What the cost of a kernel depends on. `partitioning` sets the fields from `block_size` on."""

    tuning: TuningConfig
    itemsize: int
    lanes: int
    register_count: int
    uses_bfloat16: bool
    has_unpadded_weights: bool
    """If so, all the rows of a weight matrix may map to one cache set."""
    block_size: int
    """The number of samples that go through the per-sample kernels together."""
    block_count: int = 1
    partition_count: int = 1
    chunk_count: int = 1
    """The number of chunks into which each partition's blocks are grouped."""
    partial_sums: set[Node] = field(default_factory=set)
    """Sums that each chunk accumulates in its own replica. Their consumers add the replicas."""
    split_loops: dict[Kernel, int] = field(default_factory=dict)
    """In a tensor-parallel step, the loop of each kernel that is split across partitions."""

    @property
    def is_tensor_parallel(self) -> bool:
        return bool(self.split_loops)

    @property
    def padded_batch_size(self) -> int:
        return self.block_size * self.block_count

    @property
    def has_few_registers(self) -> bool:
        return self.register_count <= self.tuning.max_few_registers

    def get_row_lanes(self, row_length: int) -> int:
        """Return the lanes with which to move a row. Narrow vectors cross fewer cache lines."""
        return min(self.lanes, 1 << (row_length - 1).bit_length())

    def has_narrow_tiles(self, kernel: Kernel, vector_loop: int | None) -> bool:
        """Return whether `kernel` is a dense matmul, vectorized along its result in small tiles."""
        is_matmul = len(kernel.shape) == 2 and len(kernel.loop_extents) == 3
        is_dense = kernel.is_contraction and not get_nonzero_count(kernel)
        return self.has_few_registers and is_matmul and is_dense and vector_loop in (0, 1)
