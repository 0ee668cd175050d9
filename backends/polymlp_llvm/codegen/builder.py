"""A small builder of textual LLVM IR. Values overload operators, so generators read as formulas.

Every operation on a `Value` appends an instruction to its `Function` immediately.
"""

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

_ELEMENT_TYPES = {
    "float32": "float",
    "float64": "double",
    "bfloat16": "bfloat",
    "bool": "i1",
    "ptr": "ptr",
}
_ELEMENT_TYPES |= {f"{sign}int{bits}": f"i{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}
# Scheduling for a specific CPU model takes a tenth of the compile time, and the code is no faster.
_FUNCTION_ATTRIBUTES = 'nounwind "tune-cpu"="generic"'

type _Operator = Callable[[Value, Any], Value]


@cache
def format_type(dtype: str, lanes: int = 1) -> str:
    element_type = _ELEMENT_TYPES[dtype]
    return element_type if lanes == 1 else f"<{lanes} x {element_type}>"


def _make_operator(float_opcode: str, integer_opcode: str, reflected: bool = False) -> _Operator:
    def emit_operation(self: Value, other: Any) -> Value:
        left, right = self, self.coerce(other)
        if reflected:
            left, right = right, left
        opcode = float_opcode if left.is_float else integer_opcode
        return left.function.emit_value(f"{opcode} {left}, {right.name}", left.dtype, left.lanes)

    return emit_operation


def _make_comparison(float_predicate: str, integer_predicate: str) -> _Operator:
    def emit_comparison(self: Value, other: Any) -> Value:
        opcode = f"fcmp {float_predicate}" if self.is_float else f"icmp {integer_predicate}"
        instruction = f"{opcode} {self}, {self.coerce(other).name}"
        return self.function.emit_value(instruction, "bool", self.lanes)

    return emit_comparison


@dataclass(eq=False, slots=True)  # Never modified, but a frozen class is slow to construct.
class Value:
    """An SSA value or a constant: a scalar, a pointer, or a vector of `lanes` elements."""

    function: Function
    name: str
    dtype: str
    lanes: int = 1

    def __str__(self) -> str:
        return f"{format_type(self.dtype, self.lanes)} {self.name}"

    @property
    def type(self) -> str:
        return format_type(self.dtype, self.lanes)

    @property
    def is_float(self) -> bool:
        return self.dtype.startswith("float")

    @property
    def intrinsic_suffix(self) -> str:
        element = f"f{self.dtype[-2:]}" if self.is_float else format_type(self.dtype)
        return f"v{self.lanes}{element}" if self.lanes > 1 else element

    def coerce(self, other: Any) -> Value:
        """Return `other` if it is a `Value`, or else as a constant of this value's type."""
        if isinstance(other, Value):
            return other
        return self.function.make_constant(other, self.dtype, self.lanes)

    # "contract" allows a multiplication and an addition to become one fused instruction.
    __add__ = __radd__ = _make_operator("fadd contract", "add")
    __mul__ = __rmul__ = _make_operator("fmul contract", "mul")
    __sub__ = _make_operator("fsub contract", "sub")
    __rsub__ = _make_operator("fsub contract", "sub", reflected=True)
    __truediv__ = _make_operator("fdiv", "")
    __floordiv__ = _make_operator("", "udiv")
    __mod__ = _make_operator("", "urem")
    __and__ = _make_operator("", "and")
    __or__ = _make_operator("", "or")
    __xor__ = _make_operator("", "xor")
    __lshift__ = _make_operator("", "shl")
    __rlshift__ = _make_operator("", "shl", reflected=True)
    __rshift__ = _make_operator("", "ashr")
    __lt__ = _make_comparison("olt", "slt")
    __le__ = _make_comparison("ole", "sle")
    __gt__ = _make_comparison("ogt", "sgt")
    __ge__ = _make_comparison("oge", "sge")
    equal = _make_comparison("oeq", "eq")
    not_equal = _make_comparison("une", "ne")

    def select(self, if_true: Any, if_false: Any) -> Value:
        """Choose by this condition in each lane. At least one argument must be a `Value`."""
        if isinstance(if_true, Value):
            if_false = if_true.coerce(if_false)
        else:
            if_true = if_false.coerce(if_true)
        instruction = f"select {self}, {if_true}, {if_false}"
        return self.function.emit_value(instruction, if_true.dtype, if_true.lanes)

    def any(self) -> Value:
        if self.lanes == 1:
            return self
        name = f"llvm.vector.reduce.or.{self.intrinsic_suffix}"
        return self.function.emit_call(name, [self], "bool")

    def clamp_max(self, bound: Any) -> Value:
        """Return min(self, bound), in one instruction. It propagates NaN from self, not `bound`."""
        return (self > bound).select(bound, self)

    def clamp_min(self, bound: Any) -> Value:
        """Return max(self, bound), with the NaN behavior of `clamp_max`."""
        return (self < bound).select(bound, self)

    def convert(self, opcode: str, dtype: str) -> Value:
        instruction = f"{opcode} {self} to {format_type(dtype, self.lanes)}"
        return self.function.emit_value(instruction, dtype, self.lanes)

    def cast(self, dtype: str) -> Value:
        """Convert to `dtype` as NumPy's `astype` does."""
        old, new = np.dtype(self.dtype), np.dtype(dtype)
        if old.kind == "b" and new.kind == "f":
            return self.select(self.function.make_constant(1, dtype, self.lanes), 0)
        if format_type(dtype) == format_type(self.dtype):
            return Value(self.function, self.name, dtype, self.lanes)
        if new.kind == "b":
            return self.not_equal(0)
        is_widening = new.itemsize > old.itemsize or old.kind == "b"
        is_signed = old.kind == "i"
        if old.kind == "f" and new.kind == "f":
            opcode = "fpext" if is_widening else "fptrunc"
        elif old.kind == "f":
            opcode = "fptosi"
        elif new.kind == "f":
            opcode = "sitofp" if is_signed else "uitofp"
        elif is_widening:
            opcode = "sext" if is_signed else "zext"
        else:
            opcode = "trunc"
        return self.convert(opcode, dtype)

    def call_intrinsic(self, name: str, *others: Value) -> Value:
        full_name = f"llvm.{name}.{self.intrinsic_suffix}"
        return self.function.emit_call(full_name, [self, *others], self.dtype, self.lanes)

    def shuffle(self, other: Value, indices: Sequence[int]) -> Value:
        """Return the lanes at `indices` of this vector concatenated with `other`."""
        elements = ", ".join(f"i32 {index}" for index in indices)
        instruction = f"shufflevector {self}, {other}, <{len(indices)} x i32> <{elements}>"
        return self.function.emit_value(instruction, self.dtype, len(indices))

    def extract_lane(self, index: int) -> Value:
        if self.lanes == 1:
            return self
        return self.function.emit_value(f"extractelement {self}, i32 {index}", self.dtype)

    def insert_lane(self, index: int, element: Value) -> Value:
        if self.lanes == 1:
            return element
        instruction = f"insertelement {self}, {element}, i32 {index}"
        return self.function.emit_value(instruction, self.dtype, self.lanes)

    def splat(self, lanes: int) -> Value:
        if lanes == 1:
            return self
        poison = Value(self.function, "poison", self.dtype, lanes)
        return poison.insert_lane(0, self).shuffle(poison, [0] * lanes)

    # Pointer operations. A boolean occupies one byte in memory.

    def offset(self, byte_count: Value | int) -> Value:
        if isinstance(byte_count, int) and byte_count == 0:
            return self
        instruction = f"getelementptr i8, {self}, {self.function.as_value(byte_count)}"
        return self.function.emit_value(instruction, "ptr")

    def load(self, dtype: str, lanes: int = 1, mask: Value | None = None) -> Value:
        """Load through this pointer. Lanes outside `mask` are 0, and their memory is not read."""
        if dtype == "bool":
            return self.load("int8", lanes, mask).cast("bool")
        if mask is not None:
            zero = self.function.make_constant(0, dtype, lanes)
            name = f"llvm.masked.load.{zero.intrinsic_suffix}.p0"
            return self.function.emit_call(name, [self._mark_unaligned(), mask, zero], dtype, lanes)
        instruction = f"load {format_type(dtype, lanes)}, {self}, align 1"
        return self.function.emit_value(instruction, dtype, lanes)

    def store(self, value: Value, mask: Value | None = None) -> None:
        if value.dtype == "bool":
            value = value.cast("int8")
        if mask is None:
            self.function.emit(f"store {value}, {self}, align 1")
        else:
            name = f"llvm.masked.store.{value.intrinsic_suffix}.p0"
            self.function.emit_call(name, [value, self._mark_unaligned(), mask])

    def _mark_unaligned(self) -> Value:
        """Return this pointer as a call argument with the attribute `align 1`."""
        return Value(self.function, f"align 1 {self.name}", "ptr")

    def fill_zeros(self, byte_count: int) -> None:
        zero = self.function.make_constant(0, "int8")
        is_volatile = self.function.make_constant(False, "bool")
        length = self.function.as_value(byte_count)
        self.function.emit_call("llvm.memset.p0.i64", [self, zero, length, is_volatile])

    def prefetch(self, cache_level: int = 1, for_write: bool = False) -> None:
        """Prefetch the cache line at this address. An invalid address does not fault."""
        locality, data_cache = 4 - cache_level, 1
        hints = [self.function.make_constant(n, "int32") for n in (for_write, locality, data_cache)]
        self.function.emit_call("llvm.prefetch.p0", [self, *hints])

    # Atomic operations on the int64 at this address.

    def load_acquire(self) -> Value:
        return self.function.emit_value(f"load atomic i64, {self} acquire, align 8", "int64")

    def store_release(self, value: Value) -> None:
        self.function.emit(f"store atomic {value}, {self} release, align 8")

    def atomic_rmw(self, operation: str, operand: Value | int) -> Value:
        """Apply the read-modify-write `operation`, and return the previous value."""
        instruction = f"atomicrmw {operation} {self}, {self.function.as_value(operand)} acq_rel"
        return self.function.emit_value(instruction, "int64")


type Cursor = tuple[Value, int]
"""A pointer, and the bytes by which it advances per loop iteration."""


@dataclass
class Loop:
    """The variables of a loop.

    The body assigns the next iteration's values to `carried`. After the loop, `carried` has the
    final values.
    """

    index: Value
    carried: list[Value]
    cursors: list[Value]


class Function:
    def __init__(self, module: Module) -> None:
        self.module = module
        self._parameters: list[Value] = []
        self._lines: list[str] = []
        self._stack_allocations = ""
        self._return_type = "void"
        self._name_count = 0
        self._current_label = "entry"

    def _make_name(self, prefix: str = "%v") -> str:
        self._name_count += 1
        return f"{prefix}{self._name_count}"

    def make_label(self) -> str:
        return self._make_name("b")

    def add_parameter(self, dtype: str) -> Value:
        parameter = Value(self, self._make_name(), dtype)
        self._parameters.append(parameter)
        return parameter

    def add_parameters(self, *dtypes: str) -> list[Value]:
        return [self.add_parameter(dtype) for dtype in dtypes]

    def emit(self, instruction: str) -> None:
        self._lines.append(instruction)

    def emit_value(self, instruction: str, dtype: str, lanes: int = 1) -> Value:
        """Emit an `instruction` that has a result, and return the result."""
        name = self._make_name()
        self._lines.append(f"{name} = {instruction}")
        return Value(self, name, dtype, lanes)

    def make_constant(self, number: Any, dtype: str, lanes: int = 1) -> Value:
        if dtype.startswith("float"):  # LLVM takes the bits of a double that is exact in `dtype`.
            literal = "0x" + struct.pack(">d", np.dtype(dtype).type(number)).hex()
        else:
            literal = str(int(number))
        if lanes > 1:
            literal = f"splat ({format_type(dtype)} {literal})"
        return Value(self, literal, dtype, lanes)

    def as_value(self, integer: Value | int) -> Value:
        """Return a Python integer as an int64 constant, and a `Value` unchanged."""
        return integer if isinstance(integer, Value) else self.make_constant(integer, "int64")

    def make_lane_indices(self, lanes: int) -> Value:
        """Return the int32 vector 0, 1, ..., `lanes` − 1."""
        literal = f"<{', '.join(f'i32 {i}' for i in range(lanes))}>" if lanes > 1 else "0"
        return Value(self, literal, "int32", lanes)

    def emit_prefix_mask(self, count: Value, lanes: int) -> Value:
        """Return a mask in which the first `count` lanes are set."""
        return self.make_lane_indices(lanes) < count.cast("int32").splat(lanes)

    def allocate_stack(self, byte_count: int) -> Value:
        """Return a pointer to memory that is valid until the function returns."""
        pointer = Value(self, self._make_name(), "ptr")
        self._stack_allocations += f"{pointer.name} = alloca [{byte_count} x i8], align 64\n"
        return pointer

    def emit_call(
        self, name: str, arguments: Sequence[Value], dtype: str = "", lanes: int = 1
    ) -> Value:
        """Call a function of the module, an intrinsic or a C function. `dtype=""` means void."""
        return_type = format_type(dtype, lanes) if dtype else "void"
        if name not in self.module.function_names.values():
            types = ", ".join(argument.type for argument in arguments)
            self.module.declarations[name] = f"declare {return_type} @{name}({types})"
        instruction = f"call {return_type} @{name}({', '.join(map(str, arguments))})"
        if dtype:
            return self.emit_value(instruction, dtype, lanes)
        self.emit(instruction)
        return Value(self, "poison", "bool")

    def emit_return(self, result: Value | None = None) -> None:
        if result is None:
            self.emit("ret void")
        else:
            self._return_type = result.type
            self.emit(f"ret {result}")
        self.emit_label(self.make_label())

    def emit_jump(self, label: str) -> None:
        self.emit(f"br label %{label}")
        self.emit_label(self.make_label())

    def emit_label(self, label: str) -> None:
        self.emit(f"{label}:")
        self._current_label = label

    @contextmanager
    def emit_if(self, condition: Value) -> Iterator[None]:
        body_label, exit_label = self.make_label(), self.make_label()
        self.emit(f"br {condition}, label %{body_label}, label %{exit_label}")
        self.emit_label(body_label)
        yield
        self.emit(f"br label %{exit_label}")
        self.emit_label(exit_label)

    @contextmanager
    def emit_loop(
        self,
        start: Value | int,
        stop: Value | int,
        step: Value | int = 1,
        carried: Sequence[Value] = (),
        cursors: Sequence[Cursor] = (),
        may_be_empty: bool = False,
    ) -> Iterator[Loop]:
        """Loop over `range(start, stop, step)`. The body runs at least once unless `may_be_empty`.

        `carried` has the initial values of the loop-carried variables.
        """
        pointers = [pointer for pointer, _ in cursors]
        is_static = isinstance(start, int) and isinstance(stop, int) and isinstance(step, int)
        if is_static and stop - start <= step:
            yield Loop(self.as_value(start), list(carried), pointers)
            return
        entry_label = self._current_label
        body_label, exit_label = self.make_label(), self.make_label()
        if may_be_empty:
            self.emit(f"br {self.as_value(start) < stop}, label %{body_label}, label %{exit_label}")
        else:
            self.emit(f"br label %{body_label}")
        self.emit_label(body_label)
        phi_line_index = len(self._lines)
        initial_values = [self.as_value(start), *carried, *pointers]
        phis = [Value(self, self._make_name(), v.dtype, v.lanes) for v in initial_values]
        loop = Loop(phis[0], phis[1 : 1 + len(carried)], phis[1 + len(carried) :])
        yield loop

        next_pointers = [
            pointer.offset(self._hide_stride(stride_bytes))
            for pointer, (_, stride_bytes) in zip(loop.cursors, cursors)
        ]
        next_index = loop.index + self._hide_stride(step)
        next_values = [next_index, *loop.carried, *next_pointers]
        self.emit(f"br {next_index < stop}, label %{body_label}, label %{exit_label}")
        latch_label = self._current_label

        def format_phi(initial: Value, updated: Value) -> str:
            sources = f"[{initial.name}, %{entry_label}], [{updated.name}, %{latch_label}]"
            return f"phi {initial.type} {sources}"

        self._lines[phi_line_index:phi_line_index] = [
            f"{phi.name} = {format_phi(initial, updated)}"
            for phi, initial, updated in zip(phis, initial_values, next_values)
        ]
        self.emit_label(exit_label)
        if may_be_empty:
            loop.carried = [
                self.emit_value(format_phi(initial, final), final.dtype, final.lanes)
                for initial, final in zip(carried, loop.carried)
            ]

    def _hide_stride(self, stride: Value | int) -> Value:
        """Wrap `stride` in an identity intrinsic that only instruction selection removes.

        Otherwise LLVM spends a third of its time on loop strength reduction, and gains nothing.
        """
        return self.emit_call("llvm.expect.i64", [self.as_value(stride)] * 2, "int64")

    def add_to_module(self) -> str:
        """Add this function unless the module has an identical one, and return its name."""
        body = self._stack_allocations + "\n".join(self._lines)
        parameters = ", ".join(map(str, self._parameters))
        terminator = "ret void" if self._return_type == "void" else "unreachable"
        signature = f"{self._return_type} @({parameters}) {_FUNCTION_ATTRIBUTES}"
        definition = f"{signature} {{\nentry:\n{body}\n{terminator}\n}}"
        names = self.module.function_names
        return names.setdefault(definition, f"f{len(names)}")


class Module:
    def __init__(self, vector_bytes: int) -> None:
        self.vector_bytes = vector_bytes
        self.function_names: dict[str, str] = {}
        """The name of each function, by its definition with the name omitted."""
        self.declarations: dict[str, str] = {}

    def __str__(self) -> str:
        definitions = (
            "define " + definition.replace("@", f"@{name}", 1)
            for definition, name in self.function_names.items()
        )
        return "\n".join((*self.declarations.values(), *definitions))
