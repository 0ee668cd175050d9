"""The arguments of the generated functions.

Every function has the parameters `(char* workspace, int step_offset, int batch_size)`. It reads all
other arguments from int64 values at the start of the workspace, so that a captured CUDA graph can
be replayed on other data. These values are, in order:

1. the fields of `Header`;
2. the output, data and scalar arguments that `polymlp.trace.arguments.ArgumentLayout` defines;
3. a source and a destination address for each of the plan's `copied_buffers`.

The second axis of the grid indexes replicas, whose workspaces are consecutive in memory.
"""

from typing import NamedTuple

from polymlp.trace.replication import Word


class Header(NamedTuple):
    order: Word
    """The address of the row order, or 0 if it is sequential."""
    scalars: Word
    """The address of the table of scalars."""
    rows_per_epoch: int
    epoch_count: int
    returns_epoch_states: int
    completed_steps: int = 0
    """This and `completed_rows` are counters, which each CUDA graph advances."""
    completed_rows: int = 0


def format_argument(index: int, c_type: str = "long long") -> str:
    """Return a C++ lvalue for the argument at `index`, as the 8-byte type `c_type`."""
    return f"(({c_type}*)workspace)[{index}]"


def format_header_field(name: str, c_type: str = "long long") -> str:
    return format_argument(Header._fields.index(name), c_type)
