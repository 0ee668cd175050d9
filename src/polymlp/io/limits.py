"""Limits on a model file, which bound the time and memory that loading it can take.

Each check runs before the allocation that it bounds. Saving runs the same checks.
"""

import json
import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from polymlp.system import require_memory

MAX_HEADER_BYTES = 100_000_000  # The limit of safetensors.
MAX_HEADER_VALUES = 2_000_000
MAX_DOCUMENT_VALUES = 10_000_000
MAX_JSON_CONTAINERS = 2_000_000
MAX_JSON_DEPTH = 100
MAX_INTEGER_DIGITS = 4300  # Python's default limit.
MAX_STRING_ARRAY_BYTES = 2**28
MAX_EMPTY_TENSOR_EXTENT = 2_000_000

_TEXT_COPY_COUNT = 6
_BYTES_PER_JSON_VALUE = 256
_MAX_TENSOR_RANK = 64  # The limit of NumPy.
_MT19937_STATE_LENGTH = 624
_NON_STRUCTURAL_BYTES = bytes(set(range(256)) - set(b'"[]{},'))
_TIME_DTYPE_PATTERN = re.compile(r"(datetime|timedelta)64(\[\w+\])?")


class LimitError(ValueError):
    """A model file exceeds a limit, or has a value that would bypass one."""


def check_memory(allocated_bytes: int, mapped_bytes: int = 0) -> None:
    """Raise MemoryError unless the process can allocate and memory-map these sizes together."""
    require_memory(allocated_bytes, "the file")
    # This tests the address space limit (`ulimit -v`) without touching a page.
    reservations = [np.empty(size, np.uint8) for size in (allocated_bytes, mapped_bytes)]
    reservations.clear()


def check_header_size(byte_count: int) -> None:
    """Raise LimitError if a header of `byte_count` bytes exceeds `MAX_HEADER_BYTES`."""
    _check_limit("the header's size in bytes", byte_count, MAX_HEADER_BYTES)


def check_header(header: bytes) -> int:
    """Check the safetensors header, and return an estimate of the bytes that parsing it takes."""
    check_header_size(len(header))
    return _check_json_structure("the header", header, MAX_HEADER_VALUES)


def check_tensor_shapes(shapes: Iterable[Sequence[int]]) -> None:
    """Raise LimitError if the empty tensors among `shapes` have too many or too long axes.

    An empty tensor takes no bytes in the file, but its other axes can still be iterated over.
    """
    empty_shapes = [shape for shape in shapes if 0 in shape]
    max_rank = max(map(len, empty_shapes), default=0)
    _check_limit("the number of axes of a tensor", max_rank, _MAX_TENSOR_RANK)
    extent = sum(math.prod(filter(None, shape)) for shape in empty_shapes)
    _check_limit("the total extent of the empty tensors", extent, MAX_EMPTY_TENSOR_EXTENT)


def parse_document(text: str) -> Any:
    """Return `text` parsed as JSON, after checking that it is safe to deserialize."""
    parsing_bytes = _check_json_structure("the document", text.encode(), MAX_DOCUMENT_VALUES)
    check_memory(parsing_bytes)
    string_array_bytes = 0

    def check_object(fields: dict[str, Any]) -> dict[str, Any]:
        nonlocal string_array_bytes
        _check_field_types(fields)
        if fields.get("kind") == "strings":
            string_array_bytes += _compute_string_array_bytes(fields["items"])
            _check_limit("the string arrays' size", string_array_bytes, MAX_STRING_ARRAY_BYTES)
        return fields

    return json.loads(text, object_hook=check_object, parse_int=_parse_integer)


def _check_limit(name: str, value: int, limit: int) -> None:
    if value > limit:
        raise LimitError(f"{name} is {value:,}, and the limit is {limit:,}")


def _check_json_structure(name: str, text: bytes, max_value_count: int) -> int:
    """Check `text` by its punctuation, and return an estimate of the bytes that parsing takes."""
    unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    symbols = np.frombuffer(unescaped.translate(None, _NON_STRUCTURAL_BYTES), np.uint8)
    is_in_string = np.logical_xor.accumulate(symbols == ord('"'))
    punctuation = symbols[~is_in_string].tobytes()

    container_count = punctuation.count(b"[") + punctuation.count(b"{")
    _check_limit(f"the number of lists and objects in {name}", container_count, MAX_JSON_CONTAINERS)
    value_count = container_count + punctuation.count(b",")
    _check_limit(f"the number of values in {name}", value_count, max_value_count)

    # A parser stops at an unmatched closing bracket, so any beyond this count are irrelevant.
    brackets = np.frombuffer(punctuation.translate(None, b'",')[: 2 * container_count], np.uint8)
    is_opening = (brackets == ord("[")) | (brackets == ord("{"))
    depths = np.cumsum(np.where(is_opening, 1, -1))
    _check_limit(f"the nesting depth of {name}", int(depths.max(initial=0)), MAX_JSON_DEPTH)
    return _TEXT_COPY_COUNT * len(text) + _BYTES_PER_JSON_VALUE * value_count


def _parse_integer(digits: str) -> int:
    _check_limit("the number of digits in an integer", len(digits), MAX_INTEGER_DIGITS)
    return int(digits)


def _check_field_types(fields: dict[str, Any]) -> None:
    """Reject a field that NumPy would use as an unchecked size or index."""
    match fields.get("kind"):
        case "tuple" | "dict" | "strings" | "objects" as kind:
            if not isinstance(fields.get("items"), list):
                raise LimitError(f'the "items" of a "{kind}" object must be a list')
        case "times":
            dtype = fields.get("dtype")
            if not (isinstance(dtype, str) and _TIME_DTYPE_PATTERN.fullmatch(dtype)):
                raise LimitError('the "dtype" of a "times" object must be a date or duration type')
        case "RandomState":
            match fields.get("state"):
                case {"kind": "tuple", "items": ["MT19937", _, int(index), *_]} if index >= 0:
                    _check_limit("a RandomState's index", index, _MT19937_STATE_LENGTH)
                case _:
                    raise LimitError("a RandomState must have a valid MT19937 state")


def _compute_string_array_bytes(items: list[Any]) -> int:
    """Return the size of `items` in NumPy, which pads strings to the longest, in UTF-32."""
    while items and all(isinstance(item, list) for item in items):
        items = [item for row in items for item in row]
    if not all(isinstance(item, str) for item in items):
        raise LimitError('the "items" of a "strings" object must be strings')
    return 4 * len(items) * max(map(len, items), default=0)
