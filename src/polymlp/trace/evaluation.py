"""Emits the expressions of a kernel over one tile, loading or computing each element only once."""

from abc import ABC, abstractmethod

from polymlp.trace import ops
from polymlp.trace.fusion import Kernel
from polymlp.trace.graph import Node, Operand

type TileOffset = tuple[int, ...]
"""A position in a tile: for each loop, the distance from the tile's first index."""

type _ElementKey = tuple[Operand, tuple[int, ...]]


class TileEvaluator[Value](ABC):
    """Traverses the expressions of `kernel`. A code generator implements the abstract methods.

    `Value` is the generator's handle to an emitted value.

    Attributes:
        loads: the operands that are read from memory.
        value_cache: the emitted values that are in scope. Replace it when the scope changes.
    """

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.loads = set(kernel.loads)
        self.value_cache: dict[_ElementKey, Value] = {}

    def emit_value(self, operand: Operand, offset: TileOffset) -> Value:
        """Return the element of `operand` at `offset`. Emit it only if it is not in the cache."""
        key = make_element_key(operand, offset)
        if key not in self.value_cache:
            self.value_cache[key] = self._emit_uncached_value(operand, offset)
        return self.value_cache[key]

    def cache_value(self, operand: Operand, offset: TileOffset, value: Value) -> None:
        """Register a value that was emitted elsewhere, such as the result of the reduction."""
        self.value_cache[make_element_key(operand, offset)] = value

    def _emit_uncached_value(self, operand: Operand, offset: TileOffset) -> Value:
        node = operand.node
        if operand in self.loads:
            return self.emit_load(operand, offset)
        if node.op is ops.CONSTANT:
            return self.emit_constant(node.get_attributes(ops.ConstantAttributes).value, node.dtype)
        if node.op is ops.SCALAR:
            return self.emit_scalar(node)
        if node.op is ops.IOTA:
            return self.emit_iota(operand, offset)
        arguments = [self.emit_value(argument, offset) for argument in operand.map_operands()]
        # An output copies its operand, which already has the output's dtype.
        op = ops.CAST if node.op.kind is ops.Kind.OUTPUT else node.op
        return self.emit_elementwise(op, node.dtype, arguments)

    @abstractmethod
    def emit_load(self, operand: Operand, offset: TileOffset) -> Value: ...

    @abstractmethod
    def emit_constant(self, value: float, dtype: str) -> Value: ...

    @abstractmethod
    def emit_scalar(self, node: Node) -> Value: ...

    @abstractmethod
    def emit_iota(self, operand: Operand, offset: TileOffset) -> Value: ...

    @abstractmethod
    def emit_elementwise(self, op: ops.Operation, dtype: str, arguments: list[Value]) -> Value:
        """Apply `op` to `arguments`. `dtype` is that of the result."""


def make_element_key(operand: Operand, offset: TileOffset) -> _ElementKey:
    """Return a key that is equal for all tile offsets that map to one element of `operand`."""
    return operand, tuple([offset[loop] for loop in operand.loops])
