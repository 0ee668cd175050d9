"""Building blocks of the generated source: a line buffer, and pointer expressions for buffers."""

from collections.abc import Iterator
from contextlib import contextmanager

from polymlp_cupy.codegen.expressions import C_TYPES
from polymlp_cupy.schedule.tasks import Buffer


class SourceBuilder:
    """Collects indented lines of C++."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._indent_level = 0
        self._variable_count = 0

    def emit_line(self, line: str) -> None:
        self.lines.append("  " * self._indent_level + line)

    def declare_variable(self, c_type: str, initializer: str) -> str:
        """Declare a variable with a unique name, and return the name."""
        self._variable_count += 1
        name = f"v{self._variable_count}"
        self.emit_line(f"{c_type} {name} = {initializer};")
        return name

    @contextmanager
    def open_scope(self, header: str) -> Iterator[None]:
        """Enclose the lines that the `with` block emits in `header { ... }`."""
        self.emit_line(header + " {")
        self._indent_level += 1
        yield
        self._indent_level -= 1
        self.emit_line("}")


def format_address(buffer: Buffer, indices: list[str], is_shared: bool, first_sample: str) -> str:
    """Return a C++ pointer to one element of `buffer`.

    Args:
        indices: a C++ expression for the index along each axis.
        is_shared: whether to address the copy in shared memory or the one in the workspace.
        first_sample: a C++ expression that is added to the sample index in the workspace.
            Shared memory holds only the samples of one block, so it needs no offset.
    """
    strides = buffer.compute_strides(is_shared)
    c_type = C_TYPES[buffer.node.dtype]
    if is_shared:
        terms = [f"({c_type}*)(shared + {buffer.shared_offset})"]
    else:
        terms = [f"({c_type}*)(workspace + {buffer.workspace_offset})"]
        if buffer.per_sample:
            terms.append(f"(Index){first_sample} * {strides[buffer.axis_order[0]]}")
    terms += [f"(Index)({index}) * {stride}" for index, stride in zip(indices, strides)]
    return " + ".join(terms)


def format_store_addresses(buffer: Buffer, indices: list[str], first_sample: str) -> list[str]:
    """Return a C++ pointer to one element in each copy of `buffer`. A store must write all."""
    addresses = []
    if buffer.shared_offset is not None:
        addresses.append(format_address(buffer, indices, True, first_sample))
    if buffer.workspace_offset is not None:
        addresses.append(format_address(buffer, indices, False, first_sample))
    return addresses
