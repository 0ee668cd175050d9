"""The intermediate representation: a graph of loop nests.

The loops of a node are the axes of its result, followed by any axes that it reduces. Each operand
has an index map from its axes to those loops, so transposing and broadcasting are not operations.
Axes of size 1 are omitted.
"""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any, Final, NamedTuple, NoReturn

import numpy as np

from polymlp.trace import ops
from polymlp.trace.ops import Attributes, Kind, Operation, Storage
from polymlp.types import Array


class UntraceableError(TypeError):
    """A function cannot be compiled. The message is a noun phrase for what is unsupported."""


class SampleExtent:
    """The extent of the sample axis, which is known only at run time."""

    def __repr__(self) -> str:
        return "samples"

    def _reject_arithmetic(self, *other: Any) -> NoReturn:
        raise UntraceableError("arithmetic on the number of samples")

    __index__ = __float__ = _reject_arithmetic
    __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _reject_arithmetic


SAMPLES: Final = SampleExtent()

type Extent = int | SampleExtent
type Shape = tuple[Extent, ...]

type StorageKey = Hashable
"""Identifies the memory of a node. Two nodes have equal keys if one overwrites the other."""


class Operand(NamedTuple):
    """A node with an index map: loop `loops[i]` of a loop nest indexes axis i of the node."""

    node: Node
    loops: tuple[int, ...]

    def map_operands(self) -> list[Operand]:
        """Return the operands of this elementwise node, indexed by the same loop nest."""
        return [
            Operand(node, tuple(self.loops[axis] for axis in axes))
            for node, axes in self.node.operands
        ]


@dataclass(frozen=True, eq=False, slots=True)
class Node:
    op: Operation
    shape: Shape
    dtype: str
    operands: tuple[Operand, ...] = ()
    reduced_shape: Shape = ()
    """The extents of the reduction loops."""
    attributes: Attributes = None
    """An instance of `op.attributes_type`."""

    def get_attributes[T](self, attributes_type: type[T]) -> T:
        """Return `attributes`, which must be an instance of `attributes_type`."""
        assert isinstance(self.attributes, attributes_type)
        return self.attributes

    @property
    def array_index(self) -> int:
        """The index of this input or output among the state, batch, output or all-reduce arrays."""
        return self.get_attributes(ops.ArrayAttributes).array_index

    def get_constant_tensor(self) -> Array:
        """Return the value of a `CONSTANT_TENSOR` node, as a read-only NumPy array."""
        data = self.get_attributes(ops.TensorAttributes).data
        return np.frombuffer(data, self.dtype).reshape(resolve_shape(self.shape, 0))

    @property
    def loop_extents(self) -> Shape:
        return self.shape + self.reduced_shape

    @property
    def identity_operand(self) -> Operand:
        """This node, indexed by its own loops."""
        return Operand(self, tuple(range(len(self.shape))))

    @property
    def storage_key(self) -> StorageKey:
        storage = self.op.storage
        if storage is Storage.STATE or storage is Storage.ALL_REDUCE:
            return storage, self.array_index
        return self

    @property
    def indexed_loop(self) -> int:
        """The output loop along which a concatenation joins, or a scatter-add scatters."""
        assert isinstance(self.attributes, ops.ConcatAttributes | ops.ScatterAttributes)
        return self.attributes.axis + len(self.shape)

    @property
    def sliced_loop(self) -> int | None:
        """The output loop of a take that is a slice, and None for any other node."""
        is_slice = self.op is ops.TAKE and self.operands[1].node.op is ops.IOTA
        return self.operands[1].loops[0] if is_slice else None

    @property
    def is_matmul(self) -> bool:
        """Whether loops 0 and 1 index one matrix each, and the reduction loop 2 indexes both."""
        return (
            self.op.is_contraction
            and (len(self.shape), len(self.reduced_shape)) == (2, 1)
            and sorted(sorted(operand.loops) for operand in self.operands) == [[0, 2], [1, 2]]
        )


class Graph:
    """Nodes in topological order, with common subexpressions eliminated.

    Attributes:
        cast_batch_inputs: the batch inputs whose gather already casts them to another dtype.
    """

    def __init__(self) -> None:
        self._nodes: dict[Hashable, Node] = {}
        self.cast_batch_inputs: set[Node] = set()

    def add_node(
        self,
        op: Operation,
        shape: Iterable[Extent],
        dtype: str,
        operands: Iterable[Operand] = (),
        reduced_shape: Iterable[Extent] = (),
        attributes: Attributes = None,
    ) -> Node:
        """Return the node with these fields, adding it if the graph does not have it yet."""
        node = Node(op, tuple(shape), dtype, tuple(operands), tuple(reduced_shape), attributes)
        return self.insert_node(node)

    def insert_node(self, node: Node) -> Node:
        """Add `node` and return it, or return an equivalent node that the graph already has."""
        op = node.op
        assert isinstance(node.attributes, op.attributes_type)
        if op.arity not in (None, len(node.operands)):
            raise UntraceableError(f"{op} with {len(node.operands)} operands instead of {op.arity}")
        if node.loop_extents.count(SAMPLES) > 1:
            raise UntraceableError("an operation over pairs of samples")
        if 0 in node.loop_extents:
            raise UntraceableError("an operation on an empty array")
        # Attributes are compared by their repr, because 0.0 == -0.0 and NaN != NaN.
        key = op, node.shape, node.dtype, node.operands, node.reduced_shape, repr(node.attributes)
        return self._nodes.setdefault(key, node)

    def list_nodes(self) -> list[Node]:
        """Return all the nodes so far, in topological order."""
        return list(self._nodes.values())

    def list_live_nodes(self) -> list[Node]:
        """Return the outputs and the nodes that they depend on, in topological order."""
        live_nodes: set[Node] = set()
        for node in reversed(self._nodes.values()):
            if node in live_nodes or node.op.kind is Kind.OUTPUT:
                live_nodes.add(node)
                live_nodes.update([operand.node for operand in node.operands])
        return [node for node in self._nodes.values() if node in live_nodes]


def compute_fingerprint(nodes: list[Node]) -> bytes:
    """Return a key that is equal for two graphs exactly if they have the same structure."""
    node_indices = {node: index for index, node in enumerate(nodes)}
    entries = []
    for node in nodes:
        operands = [(node_indices[operand], loops) for operand, loops in node.operands]
        entries.append(
            (node.op.name, node.shape, node.dtype, node.reduced_shape, node.attributes, operands)
        )
    return repr(entries).encode()


def get_initial_value(reduction: Node) -> float:
    """Return the identity of the combiner of `reduction`, clamped to the range of its dtype."""
    combiner = reduction.op.combiner
    assert combiner is not None and combiner.identity is not None
    if "float" in reduction.dtype:
        return combiner.identity
    limits = np.iinfo(reduction.dtype)
    return min(max(combiner.identity, limits.min), limits.max)


def list_axes_samples_first(shape: Shape) -> list[int]:
    """Return the axes of `shape` in order, but with any sample axis moved to the front."""
    return sorted(range(len(shape)), key=lambda axis: shape[axis] is not SAMPLES)


def resolve_shape(shape: Shape, sample_count: int) -> tuple[int, ...]:
    """Return `shape` with `sample_count` as the extent of any sample axis."""
    return tuple([extent if isinstance(extent, int) else sample_count for extent in shape])
