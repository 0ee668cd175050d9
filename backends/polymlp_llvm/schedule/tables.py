"""Finds the updates of lookup tables, which run over a table as one flat array.

A table has many short rows. Padding each to whole vectors could multiply the cost of its update,
so the rows of the table, its moments and its gradient are packed.
"""

from polymlp.trace import ops
from polymlp.trace.fusion import Kernel
from polymlp.trace.graph import SAMPLES, StorageKey
from polymlp_llvm.schedule.config import ScheduleConfig


def list_packed_arrays(kernel: Kernel, config: ScheduleConfig) -> list[StorageKey]:
    """Return the table and the moments that `kernel` updates, or [] for any other kernel."""
    node = kernel.scatter
    if node is None or config.has_unpadded_weights or len(node.shape) != 2 or SAMPLES in node.shape:
        return []
    if node.indexed_loop != 0 or 1 in node.operands[1].loops or ops.IOTA in kernel.elementwise_ops:
        return []
    operands = [
        operand
        for operand in (*kernel.loads, *kernel.stores)
        if operand.loops and operand not in node.operands
    ]
    is_flat = all(
        loops == (0, 1)
        and array.op.storage is ops.Storage.STATE
        and array.storage_key in kernel.writes
        for array, loops in operands
    )
    return kernel.writes if is_flat else []
