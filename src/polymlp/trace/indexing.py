"""Traces slices, takes, concatenations and scatter-adds.

A slice of a slice or of a concatenation reads the original arrays, and nested concatenations are
flattened. A sequence of functions that each replace a few rows therefore copies the rows once.
In each function, `axis` is non-negative.
"""

from collections.abc import Sequence
from itertools import accumulate, compress

from polymlp.axes import replace_item
from polymlp.trace import ops
from polymlp.trace.graph import Extent, Operand, Shape, UntraceableError
from polymlp.trace.view import View, broadcast_shapes, number_kept_axes


def get_static_extent(x: View, axis: int) -> int:
    extent = x.shape[axis]
    if not isinstance(extent, int):
        raise UntraceableError("indexing or concatenation along the sample axis")
    return extent


def trace_take[V: View](x: V, indices: View, axis: int, start: int = 0, step: int = 1) -> V:
    """Select `start + step * indices` along `axis`. The other axes of the two arrays broadcast."""
    extent = get_static_extent(x, axis)
    shape = broadcast_shapes(replace_item(x.shape, axis, 1), indices.shape)
    if x.node_axes[axis] is None:
        return x.make_view(x.node, shape, x.node_axes)
    other_axes = replace_item(x.node_axes, axis, None)
    loops, node_shape = _select_varying_axes(shape, [other_axes, indices.node_axes])
    source = x.to_operand(replace_item(loops, axis, len(node_shape)))
    operands = source, indices.to_operand(loops)
    attributes = ops.TakeAttributes(start, step)
    node = x.graph.add_node(ops.TAKE, node_shape, x.node.dtype, operands, [extent], attributes)
    return x.make_view(node, shape, loops)


def trace_slice[V: View](x: V, axis: int, indices: range) -> V:
    """Select `indices` along `axis`, which stays an axis even if there is only one."""
    if indices == range(get_static_extent(x, axis)):
        return x
    node, node_axis = x.node, x.node_axes[axis]
    if not indices:
        shape = replace_item(x.shape, axis, 0)
        zero = x.graph.add_node(ops.CONSTANT, (), node.dtype, (), (), ops.ConstantAttributes(0))
        return x.make_view(zero, shape, [None] * x.ndim)
    if node_axis is not None and node_axis == node.sliced_loop:
        start, step = node.get_attributes(ops.TakeAttributes)
        source = _view_operand(x, node.operands[0], axis, len(node.shape), node.reduced_shape[0])
        first, stop = (start + step * index for index in (indices.start, indices.stop))
        return trace_slice(source, axis, range(first, stop, step * indices.step))
    parts = _list_parts(x, axis)
    if len(parts) > 1 and indices.step == 1:
        lengths = [get_static_extent(part, axis) for part in parts]
        sliced_parts = [
            trace_slice(part, axis, range(max(indices.start - start, 0), min(length, stop)))
            for part, length, start in zip(parts, lengths, accumulate(lengths, initial=0))
            if (stop := indices.stop - start) > 0 and indices.start < start + length
        ]
        return trace_concat(sliced_parts, axis)
    positions = _trace_positions(x, axis, len(indices))
    return trace_take(x, positions, axis, indices.start, indices.step)


def trace_concat[V: View](arrays: Sequence[V], axis: int) -> V:
    """Join `arrays`, which have one dtype, along `axis`."""
    if len({replace_item(x.shape, axis, 1) for x in arrays}) > 1:
        raise ValueError(f"shapes {[x.shape for x in arrays]} cannot be joined along axis {axis}")
    parts = [part for x in arrays if get_static_extent(x, axis) for part in _list_parts(x, axis)]
    if len(parts) <= 1:
        return (parts or arrays)[0]
    first, lengths = parts[0], tuple(get_static_extent(part, axis) for part in parts)
    shape = replace_item(first.shape, axis, sum(lengths))
    joined_axes = replace_item(first.node_axes, axis, 0)
    loops, node_shape = _select_varying_axes(shape, [joined_axes, *(p.node_axes for p in parts)])
    attributes = ops.ConcatAttributes(_count_from_end(loops, axis), lengths)
    operands = [part.to_operand(loops) for part in parts]
    node = first.graph.add_node(ops.CONCAT, node_shape, first.node.dtype, operands, (), attributes)
    return first.make_view(node, shape, loops)


def trace_scatter_add[V: View](values: V, indices: View, length: int, axis: int) -> V:
    """See `polymlp.scatter.scatter_add`. `length` and the number of terms must both exceed 1."""
    term_shape = broadcast_shapes(values.shape, indices.shape)
    shape = replace_item(term_shape, axis, length)
    scattered_axes = replace_item(values.node_axes, axis, 0)
    loops, node_shape = _select_varying_axes(shape, [scattered_axes, indices.node_axes])
    term_loops = replace_item(loops, axis, len(node_shape))
    operands = values.to_operand(term_loops), indices.to_operand(term_loops)
    attributes = ops.ScatterAttributes(_count_from_end(loops, axis))
    node = values.graph.add_node(
        ops.SCATTER_ADD, node_shape, values.node.dtype, operands, [term_shape[axis]], attributes
    )
    return values.make_view(node, shape, loops)


def _trace_positions(x: View, axis: int, count: int) -> View:
    """Return 0, 1, ..., `count` − 1 along `axis`, with the rank of x."""
    if count == 1:
        node = x.graph.add_node(ops.CONSTANT, (), "int32", (), (), ops.ConstantAttributes(0))
    else:
        node = x.graph.add_node(ops.IOTA, (count,), "int32")
    shape = replace_item((1,) * x.ndim, axis, count)
    return x.make_view(node, shape, number_kept_axes([extent != 1 for extent in shape]))


def _list_parts[V: View](x: V, axis: int) -> list[V]:
    """Return the arrays that were joined along `axis` to give x, or else only x."""
    node = x.node
    if node.op is not ops.CONCAT or x.node_axes[axis] != node.indexed_loop:
        return [x]
    lengths = node.get_attributes(ops.ConcatAttributes).lengths
    return [
        _view_operand(x, operand, axis, node.indexed_loop, length)
        for operand, length in zip(node.operands, lengths)
    ]


def _view_operand[V: View](x: V, operand: Operand, axis: int, loop: int, extent: Extent) -> V:
    """Return an operand of x's node with the axes of x, but with `loop` and `extent` at `axis`."""
    loops = replace_item(x.node_axes, axis, loop)
    node_axes = [operand.loops.index(each) if each in operand.loops else None for each in loops]
    return x.make_view(operand.node, replace_item(x.shape, axis, extent), node_axes)


def _select_varying_axes(
    shape: Shape, operand_axes: Sequence[Sequence[int | None]]
) -> tuple[tuple[int | None, ...], Shape]:
    """Return the loop of each axis along which an operand varies, and the shape of those axes."""
    is_varying = [any(axis is not None for axis in axes) for axes in zip(*operand_axes)]
    return number_kept_axes(is_varying), tuple(compress(shape, is_varying))


def _count_from_end(loops: Sequence[int | None], axis: int) -> int:
    """Return the loop of `axis` as a negative index."""
    return -sum(loop is not None for loop in loops[axis:])
