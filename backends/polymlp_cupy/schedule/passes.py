"""Graph rewrites for a GPU: assign large matmuls to cuBLAS, and split long reductions."""

import math
from dataclasses import replace

from polymlp.trace import ops
from polymlp.trace.graph import (
    SAMPLES,
    Graph,
    Node,
    Operand,
    list_axes_samples_first,
    resolve_shape,
)
from polymlp.trace.passes import rewrite_graph
from polymlp_cupy.schedule.tuning import TuningConfig


def rewrite_for_gpu(
    nodes: list[Node], max_batch_size: int, replica_count: int, precision: str, tuning: TuningConfig
) -> list[Node]:
    """Return the nodes of an equivalent graph, with both rewrites applied."""
    is_batch_long = max_batch_size > tuning.max_unsplit_reduction_samples

    def rewrite_node(graph: Graph, node: Node) -> Node | None:
        if _should_use_cublas(node, max_batch_size, replica_count, tuning):
            return _add_cublas_matmul(graph, node, precision)
        if is_batch_long and node.op.combiner and node.reduced_shape == (SAMPLES,):
            return _add_split_reduction(graph, node, max_batch_size, tuning)
        return None

    return rewrite_graph(nodes, rewrite_node)


def get_chunk_length(reduction: Node | None) -> int | None:
    """Return the samples per chunk if `reduction` is a partial reduction, and otherwise None."""
    if reduction is not None and isinstance(reduction.attributes, ops.ChunkAttributes):
        return reduction.attributes.chunk_length
    return None


def _is_batched_matmul(node: Node) -> bool:
    """Return whether loop 0 of `node` indexes independent matmuls, and is not over samples."""
    return (
        node.op.is_contraction
        and (len(node.shape), len(node.reduced_shape)) == (3, 1)
        and node.shape[0] is not SAMPLES
        and sorted(sorted(operand.loops) for operand in node.operands) == [[0, 1, 3], [0, 2, 3]]
    )


def _should_use_cublas(
    node: Node, max_batch_size: int, replica_count: int, tuning: TuningConfig
) -> bool:
    """Return whether `node` is a floating-point matmul that is large enough for cuBLAS."""
    if not (node.is_matmul or _is_batched_matmul(node)) or "float" not in node.dtype:
        return False
    weight_count = math.prod(resolve_shape(node.loop_extents, 1))
    if weight_count >= tuning.cublas_forced_weight_elements and SAMPLES in node.shape:
        return True
    multiply_add_count = replica_count * math.prod(resolve_shape(node.loop_extents, max_batch_size))
    return (
        weight_count >= tuning.cublas_min_weight_elements
        and multiply_add_count >= tuning.cublas_min_multiply_adds
    )


def _add_cublas_matmul(graph: Graph, node: Node, precision: str) -> Node:
    """Add `node` as a cuBLAS matmul, with any copies that its operands need."""
    operands = node.operands
    if _is_batched_matmul(node):
        operands = tuple(_make_matrices_contiguous(graph, operand) for operand in operands)
    if precision == "bfloat16" and node.dtype == "float32":
        operands = tuple(_add_bfloat16_cast(graph, operand) for operand in operands)
    return graph.insert_node(replace(node, op=ops.CUBLAS_MATMUL, operands=operands))


def _make_matrices_contiguous(graph: Graph, operand: Operand) -> Operand:
    """Return `operand`, or a copy with the batch axis first if that axis is contiguous."""
    source, loops = operand
    if loops[list_axes_samples_first(source.shape)[-1]] != 0:
        return operand
    axes = sorted(range(len(loops)), key=lambda axis: loops[axis] != 0)
    permuted = Operand(source, tuple(map(axes.index, range(len(axes)))))
    copy = graph.add_node(ops.CAST, [source.shape[axis] for axis in axes], source.dtype, [permuted])
    return Operand(copy, tuple(loops[axis] for axis in axes))


def _add_bfloat16_cast(graph: Graph, operand: Operand) -> Operand:
    source = operand.node
    cast = graph.add_node(ops.TO_BFLOAT16, source.shape, "uint16", [source.identity_operand])
    return Operand(cast, operand.loops)


def _add_split_reduction(
    graph: Graph, node: Node, max_batch_size: int, tuning: TuningConfig
) -> Node:
    """Add `node` as a partial reduction per chunk of samples, and a reduction over the chunks."""
    chunk_length = max(
        tuning.min_reduction_chunk_samples,
        math.ceil(max_batch_size / tuning.max_reduction_chunk_count),
    )
    chunk_count = math.ceil(max_batch_size / chunk_length)

    # The chunk index becomes loop 0 of the partial reduction, so the other loops shift by 1.
    shifted_operands = [
        Operand(operand, tuple(loop + 1 for loop in loops)) for operand, loops in node.operands
    ]
    partial_shape = (chunk_count, *node.shape)
    attributes = ops.ChunkAttributes(chunk_length)
    partial_results = graph.add_node(
        node.op, partial_shape, node.dtype, shifted_operands, (SAMPLES,), attributes
    )

    # In the final reduction, the chunk index is the reduced loop, which comes last.
    rank = len(node.shape)
    final_op = ops.SUM if node.op.is_contraction else node.op
    final_operand = Operand(partial_results, (rank, *range(rank)))
    return graph.add_node(final_op, node.shape, node.dtype, [final_operand], (chunk_count,))
