"""The operation table: every operation that a graph node can have, and its properties.

To add an operation, declare it here and add its lowering to each code generator.
`tests/backends/test_operations.py` fails until every generator that can receive it has one.
"""

import hashlib
import math
from dataclasses import KW_ONLY, dataclass
from enum import StrEnum, auto
from types import NoneType, UnionType
from typing import Any, Literal, NamedTuple


class Kind(StrEnum):
    INPUT = auto()
    """An array that is in memory before any kernel reads it."""
    IMMEDIATE = auto()
    """A value that needs no memory, and is generated wherever it is used."""
    ELEMENTWISE = auto()
    REDUCTION = auto()
    INDEXING = auto()
    """Moves elements along one axis. Like a reduction, it starts a kernel."""
    OUTPUT = auto()
    """A copy of the operand to memory that outlives the kernels. It is never dead code."""


class Storage(StrEnum):
    """The memory of a node's result."""

    TEMPORARY = auto()
    """A separate buffer that holds its value for one step, if the node is stored at all."""
    CONSTANT = auto()
    """A separate buffer that is initialized before the first step."""
    STATE = auto()
    """The state array at `array_index`. The old and the new value share it."""
    ALL_REDUCE = auto()
    """The all-reduced array at `array_index`. The local and the summed value share it."""


class DtypeRule(StrEnum):
    """How an elementwise operation treats the promoted dtype of its operands."""

    ANY = auto()
    """Booleans, signed integers and floats keep their dtype."""
    NUMERIC = auto()
    """Like `ANY`, but booleans are rejected."""
    FLOATING = auto()
    """Operands that are not floats are cast to float64."""
    COMPARISON = auto()
    """Like `ANY`, but the result is boolean."""


class Cost(StrEnum):
    """The cost class of an operation. Each backend's cost model converts it to cycles."""

    SIMPLE = auto()
    ROUNDING = auto()
    DIVISION = auto()
    SQUARE_ROOT = auto()
    TRANSCENDENTAL = auto()


class ArrayAttributes(NamedTuple):
    array_index: int
    """The index in the list of state, batch, output or all-reduced arrays."""


class ScalarAttributes(NamedTuple):
    name: str
    """The key in `Batches.scalars`."""


class ConstantAttributes(NamedTuple):
    value: bool | int | float


class TensorAttributes(NamedTuple):
    data: bytes
    """The elements in row-major order."""

    def __repr__(self) -> str:
        """Graphs are compared by this text, which must stay short for a large table."""
        return hashlib.sha256(self.data).hexdigest()


class ChunkAttributes(NamedTuple):
    """Marks a partial reduction over samples, whose first axis indexes chunks of the batch."""

    chunk_length: int
    """Index i reduces the samples from `i * chunk_length` up to `(i + 1) * chunk_length`."""


class SparseAttributes(NamedTuple):
    nonzero_count: int
    """The expected reduction length."""


class TakeAttributes(NamedTuple):
    """The element that is read has the index `start + step * i`, where i is the second operand."""

    start: int
    step: int


class ConcatAttributes(NamedTuple):
    axis: int
    """The joined axis of the node. It is negative, so that a pass can add leading axes."""
    lengths: tuple[int, ...]
    """The extent of each operand along that axis."""


class ScatterAttributes(NamedTuple):
    axis: int
    """The axis of the node that the indices refer to. It is negative, as in `ConcatAttributes`."""


type Attributes = (
    ArrayAttributes
    | ScalarAttributes
    | ConstantAttributes
    | TensorAttributes
    | ChunkAttributes
    | SparseAttributes
    | TakeAttributes
    | ConcatAttributes
    | ScatterAttributes
    | None
)


@dataclass(frozen=True, eq=False, repr=False, slots=True)
class Operation:
    name: str
    kind: Kind
    arity: int | None
    """The number of operands, or None for any number."""
    _: KW_ONLY
    attributes_type: type | UnionType = NoneType
    """The type of `Node.attributes`."""
    storage: Storage = Storage.TEMPORARY
    dtype_rule: DtypeRule | None = None
    """Set for exactly the elementwise operations that are traced from `xp.<name>`."""
    cost: Cost = Cost.SIMPLE
    is_c_function: bool = False
    """Whether the C math library has a function of the same name."""
    combiner: Operation | None = None
    """For a reduction, the elementwise operation that combines an element with the accumulator."""
    identity: float | None = None
    """For a combiner, the value from which a reduction starts."""
    added_by: Literal["tracer", "llvm", "cuda"] = "tracer"
    """The tracer, or the only backend whose graph rewrites add the operation."""

    @property
    def is_contraction(self) -> bool:
        """Whether it reduces the product of two operands, as a matmul does."""
        return self.kind is Kind.REDUCTION and self.arity == 2

    @property
    def is_persistent(self) -> bool:
        """Whether its array is supplied before the first step and lives across all steps."""
        return self.storage in (Storage.STATE, Storage.CONSTANT)

    def get_c_name(self, dtype: str) -> str:
        """Return the name of the C math function for the float `dtype`, if `is_c_function`."""
        return f"{self.name}f" if dtype == "float32" else self.name

    def __repr__(self) -> str:
        return self.name


OPERATIONS: dict[str, Operation] = {}
"""All operations by name."""


def _declare(name: str, kind: Kind, arity: int | None, **properties: Any) -> Operation:
    OPERATIONS[name] = Operation(name, kind, arity, **properties)
    return OPERATIONS[name]


def _declare_input(name: str, storage: Storage = Storage.TEMPORARY) -> Operation:
    return _declare(name, Kind.INPUT, 0, attributes_type=ArrayAttributes, storage=storage)


def _declare_output(name: str, storage: Storage = Storage.TEMPORARY) -> Operation:
    return _declare(name, Kind.OUTPUT, 1, attributes_type=ArrayAttributes, storage=storage)


def _declare_elementwise(name: str, arity: int, rule: DtypeRule, **properties: Any) -> Operation:
    return _declare(name, Kind.ELEMENTWISE, arity, dtype_rule=rule, **properties)


def _declare_c_function(name: str, arity: int, cost: Cost = Cost.TRANSCENDENTAL) -> Operation:
    return _declare_elementwise(name, arity, DtypeRule.FLOATING, cost=cost, is_c_function=True)


def _declare_reduction(name: str, arity: int, combiner: Operation) -> Operation:
    attributes_type = ChunkAttributes | None
    return _declare(name, Kind.REDUCTION, arity, combiner=combiner, attributes_type=attributes_type)


# Inputs and outputs.
STATE = _declare_input("state", Storage.STATE)
NEW_STATE = _declare_output("new_state", Storage.STATE)
BATCH_INPUT = _declare_input("batch_input")
OUTPUT = _declare_output("output")
# The all-reduce runs outside the graph: the graph writes its input, and then reads its output.
ALL_REDUCE_INPUT = _declare_output("all_reduce_input", Storage.ALL_REDUCE)
ALL_REDUCE_OUTPUT = _declare_input("all_reduce_output", Storage.ALL_REDUCE)
CONSTANT_TENSOR = _declare(
    "constant_tensor", Kind.INPUT, 0, attributes_type=TensorAttributes, storage=Storage.CONSTANT
)

# Immediates: a literal, a per-step scalar from the host, and the index along the node's one axis.
CONSTANT = _declare("constant", Kind.IMMEDIATE, 0, attributes_type=ConstantAttributes)
SCALAR = _declare("scalar", Kind.IMMEDIATE, 0, attributes_type=ScalarAttributes)
IOTA = _declare("iota", Kind.IMMEDIATE, 0)

# Elementwise operations, with their names in the array API standard.
CAST = _declare("cast", Kind.ELEMENTWISE, 1)
WHERE = _declare_elementwise("where", 3, DtypeRule.ANY)

ADD = _declare_elementwise("add", 2, DtypeRule.NUMERIC, identity=0)
SUBTRACT = _declare_elementwise("subtract", 2, DtypeRule.NUMERIC)
MULTIPLY = _declare_elementwise("multiply", 2, DtypeRule.NUMERIC)
DIVIDE = _declare_elementwise("divide", 2, DtypeRule.FLOATING, cost=Cost.DIVISION)
MAXIMUM = _declare_elementwise("maximum", 2, DtypeRule.NUMERIC, identity=-math.inf)
MINIMUM = _declare_elementwise("minimum", 2, DtypeRule.NUMERIC, identity=math.inf)
NEGATIVE = _declare_elementwise("negative", 1, DtypeRule.NUMERIC)
ABS = _declare_elementwise("abs", 1, DtypeRule.NUMERIC)

EQUAL = _declare_elementwise("equal", 2, DtypeRule.COMPARISON)
NOT_EQUAL = _declare_elementwise("not_equal", 2, DtypeRule.COMPARISON)
LESS = _declare_elementwise("less", 2, DtypeRule.COMPARISON)
LESS_EQUAL = _declare_elementwise("less_equal", 2, DtypeRule.COMPARISON)
GREATER = _declare_elementwise("greater", 2, DtypeRule.COMPARISON)
GREATER_EQUAL = _declare_elementwise("greater_equal", 2, DtypeRule.COMPARISON)

BITWISE_AND = _declare_elementwise("bitwise_and", 2, DtypeRule.ANY)
BITWISE_OR = _declare_elementwise("bitwise_or", 2, DtypeRule.ANY)
BITWISE_XOR = _declare_elementwise("bitwise_xor", 2, DtypeRule.ANY)
BITWISE_LEFT_SHIFT = _declare_elementwise("bitwise_left_shift", 2, DtypeRule.ANY)
BITWISE_RIGHT_SHIFT = _declare_elementwise("bitwise_right_shift", 2, DtypeRule.ANY)

FLOOR = _declare_c_function("floor", 1, Cost.ROUNDING)
CEIL = _declare_c_function("ceil", 1, Cost.ROUNDING)
TRUNC = _declare_c_function("trunc", 1, Cost.ROUNDING)
SQRT = _declare_c_function("sqrt", 1, Cost.SQUARE_ROOT)
EXP = _declare_c_function("exp", 1)
EXPM1 = _declare_c_function("expm1", 1)
LOG = _declare_c_function("log", 1)
LOG1P = _declare_c_function("log1p", 1)
POW = _declare_c_function("pow", 2)
SIN = _declare_c_function("sin", 1)
COS = _declare_c_function("cos", 1)
TAN = _declare_c_function("tan", 1)
ASIN = _declare_c_function("asin", 1)
ACOS = _declare_c_function("acos", 1)
ATAN = _declare_c_function("atan", 1)
ATAN2 = _declare_c_function("atan2", 2)
SINH = _declare_c_function("sinh", 1)
COSH = _declare_c_function("cosh", 1)
TANH = _declare_c_function("tanh", 1)
ASINH = _declare_c_function("asinh", 1)
ACOSH = _declare_c_function("acosh", 1)
ATANH = _declare_c_function("atanh", 1)

# Reductions. A contraction sums the product of its two operands.
SUM = _declare_reduction("sum", 1, ADD)
MAX = _declare_reduction("max", 1, MAXIMUM)
MIN = _declare_reduction("min", 1, MINIMUM)
CONTRACT = _declare_reduction("contract", 2, ADD)

# Indexing. The operands of a take or a scatter-add are the values, and then int32 indices.
# A take's one reduction loop runs only at the index, which is clamped. Slices are takes too.
TAKE = _declare("take", Kind.INDEXING, 2, attributes_type=TakeAttributes)
# A scatter-add sums along one reduction loop, in order. It ignores an index that is out of range.
SCATTER_ADD = _declare("scatter_add", Kind.INDEXING, 2, attributes_type=ScatterAttributes)
# Along the joined axis, the loop indexes each operand from that operand's own start.
CONCAT = _declare("concat", Kind.INDEXING, None, attributes_type=ConcatAttributes)

# A matmul over the non-zeros of a sparse input. Its second operand is the current non-zero.
SPARSE_MATMUL = _declare(
    "sparse_matmul",
    Kind.REDUCTION,
    2,
    combiner=ADD,
    attributes_type=SparseAttributes,
    added_by="llvm",
)
NONZERO = _declare("nonzero", Kind.IMMEDIATE, 0, added_by="llvm")

# A library call, and the rounding of its operands. NumPy has no bfloat16, so the dtype is uint16.
CUBLAS_MATMUL = _declare("cublas_matmul", Kind.REDUCTION, 2, combiner=ADD, added_by="cuda")
TO_BFLOAT16 = _declare("to_bfloat16", Kind.ELEMENTWISE, 1, added_by="cuda")
