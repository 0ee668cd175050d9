"""Rewrites matmuls with a sparse input, so that they reduce over non-zeros and not a whole axis.

`W @ x` iterates over the non-zeros of each sample (CSR). `δ @ xᵀ` iterates over those of each
feature within the batch (CSC). Sparse inputs are never gathered: `runtime.sparse` builds the index
arrays, and kernels read them in place.
"""

from polymlp.trace import ops
from polymlp.trace.fusion import Kernel
from polymlp.trace.graph import SAMPLES, Graph, Node, Operand, UntraceableError, resolve_shape
from polymlp.trace.passes import rewrite_graph
from polymlp_llvm.schedule.arithmetic import ceil_divide


def rewrite_sparse_matmuls(nodes: list[Node], nonzeros_per_row: int, batch_size: int) -> list[Node]:
    """Return the graph with a `SPARSE_MATMUL` for each contraction of the first data array."""

    def rewrite_node(graph: Graph, node: Node) -> Node | None:
        sparse_operands = [operand for operand in node.operands if _is_sparse_input(operand.node)]
        if not sparse_operands:
            return None
        if node.op is not ops.CONTRACT or len(sparse_operands) > 1:
            raise UntraceableError(f"{node.op} on sparse rows")
        (sparse_operand,) = sparse_operands
        (dense_operand,) = (operand for operand in node.operands if operand != sparse_operand)
        nonzero = graph.add_node(ops.NONZERO, (), node.dtype)
        operands = [dense_operand, Operand(nonzero, ())]

        feature_count = resolve_shape(sparse_operand.node.shape, 1)[1]
        nonzeros_per_column = ceil_divide(nonzeros_per_row * batch_size, feature_count)
        nonzero_count = nonzeros_per_row if SAMPLES in node.shape else nonzeros_per_column
        attributes = ops.SparseAttributes(nonzero_count)
        return graph.add_node(
            ops.SPARSE_MATMUL, node.shape, node.dtype, operands, node.reduced_shape, attributes
        )

    return rewrite_graph(nodes, rewrite_node)


def _is_sparse_input(node: Node) -> bool:
    return node.op is ops.BATCH_INPUT and node.array_index == 0


def get_nonzero_count(kernel: Kernel) -> int | None:
    """Return the expected reduction length of a sparse matmul, and None for any other kernel."""
    if kernel.reduction is None or kernel.reduction.op is not ops.SPARSE_MATMUL:
        return None
    return kernel.reduction.get_attributes(ops.SparseAttributes).nonzero_count


def get_compressed_loop(kernel: Kernel) -> int:
    """Return the loop of a sparse matmul that indexes `indptr`: over samples, or over features."""
    assert kernel.reduction
    dense_operand = kernel.reduction.operands[0]
    (loop,) = set(range(len(kernel.shape))) - set(dense_operand.loops)
    return loop
