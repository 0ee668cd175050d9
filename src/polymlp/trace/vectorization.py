"""Maps a traced function over a leading axis, so that the graph is no larger than for one item."""

from collections.abc import Callable, Sequence

from polymlp.trace import ops
from polymlp.trace.graph import Node, Operand
from polymlp.trace.tracer import Tracer, trace_node


def trace_map(function: Callable[[list[Tracer]], Tracer], arrays: Sequence[Tracer]) -> Tracer:
    """Return the stack of `function([array[i] for array in arrays])` for each i.

    `arrays` must be inputs of the graph, not views of them, and the result must depend on one.
    """
    graph, count = arrays[0].graph, arrays[0].shape[0]
    if count == 1:  # The graph has no axes of size 1.
        return function([array[0] for array in arrays])[None]
    placeholders = [
        trace_node(graph, ops.STATE, array.shape[1:], array.dtype, ops.ArrayAttributes(-1 - index))
        for index, array in enumerate(arrays)
    ]
    result = function(placeholders)

    # Each node that depends on a placeholder is repeated with the new axis as its loop 0.
    stacked: dict[Node, Node] = {item.node: array.node for item, array in zip(placeholders, arrays)}

    def shift_loops(operand: Operand) -> Operand:
        loops = tuple(loop + 1 for loop in operand.loops)
        if operand.node in stacked:
            return Operand(stacked[operand.node], (0, *loops))
        return Operand(operand.node, loops)

    for node in graph.list_nodes():
        if any(operand.node in stacked for operand in node.operands):
            operands, shape = map(shift_loops, node.operands), (count, *node.shape)
            stacked[node] = graph.add_node(
                node.op, shape, node.dtype, operands, node.reduced_shape, node.attributes
            )
    node_axes = [None if axis is None else axis + 1 for axis in result.node_axes]
    return result.make_view(stacked[result.node], (count, *result.shape), [0, *node_axes])
