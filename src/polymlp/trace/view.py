"""Views of nodes, which give them the axes of the arrays that a traced function works on."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from polymlp.trace.graph import Extent, Graph, Node, Operand, Shape


@dataclass(frozen=True, eq=False)
class View:
    """A transposed or broadcast view of a node."""

    graph: Graph
    node: Node
    shape: Shape
    node_axes: tuple[int | None, ...]
    """For each axis of `shape`, the node's axis, or None if the value is constant along it."""

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def to_operand(self, loops: Sequence[int | None]) -> Operand:
        """Return the node as an operand. `loops` has the loop of each axis, right-aligned."""
        loops_by_node_axis = dict(zip(reversed(self.node_axes), reversed(loops)))
        node_rank = len(self.node.shape)
        return Operand(self.node, tuple(loops_by_node_axis[axis] or 0 for axis in range(node_rank)))

    def make_view(self, node: Node, shape: Shape, node_axes: Sequence[int | None]) -> Self:
        """Return another view of the same class, in the same graph."""
        return type(self)(self.graph, node, shape, tuple(node_axes))

    def select_axes(self, axes: Sequence[int | None]) -> Self:
        """Return a view that has `axes` in that order. None inserts an axis of size 1."""
        shape = tuple(1 if axis is None else self.shape[axis] for axis in axes)
        node_axes = [None if axis is None else self.node_axes[axis] for axis in axes]
        return self.make_view(self.node, shape, node_axes)


def broadcast_shapes(*shapes: Shape) -> Shape:
    result: list[Extent] = []
    for axis in range(-max(map(len, shapes)), 0):
        extents = {shape[axis] for shape in shapes if len(shape) >= -axis} - {1}
        if len(extents) > 1:
            raise ValueError(f"shapes {shapes} cannot be broadcast together")
        result.append(extents.pop() if extents else 1)
    return tuple(result)


def number_kept_axes(is_kept: Sequence[bool]) -> tuple[int | None, ...]:
    """Number the kept axes consecutively: [True, False, True] gives (0, None, 1)."""
    return tuple(sum(is_kept[:axis]) if is_kept[axis] else None for axis in range(len(is_kept)))
