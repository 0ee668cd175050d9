"""Compiled code by signature: programs by step, and compiled calls by input shapes.

Beneath both, `trace.program` caches machine code by the fingerprint of the traced graph.
"""

import math
from collections import Counter
from collections.abc import Hashable
from functools import lru_cache
from typing import Any

from polymlp.backend import Backend
from polymlp.programs import Call, Formula, Program, Step
from polymlp.types import Array

type CallKey = tuple[Hashable, ...]

_BREAK_EVEN_CALL_COUNT = 1000  # Uncompiled calls of a small network that cost one compilation.
_SMALL_NETWORK_PARAMETERS = 100_000


def get_program(backend: Backend, step: Step, is_replicated: bool = False) -> Program:
    """Return `step` as a program, which all equal steps share if they are immutable."""
    compile_step = _compile_shared if step.is_immutable else _compile
    return compile_step(backend, step, is_replicated)


def _compile(backend: Backend, step: Step, is_replicated: bool) -> Program:
    return backend.compile_replicated(step) if is_replicated else backend.compile(step)


_compile_shared = lru_cache(maxsize=128)(_compile)


def is_builtin(component: Any) -> bool:
    """Whether polymlp defines this loss, optimizer or function. Those never change."""
    return str(component.__module__).startswith("polymlp.")


def get_compile_threshold(parameters: list[Array]) -> int:
    """Return the number of calls with one input shape that justifies compiling for that shape."""
    parameter_count = sum(math.prod(parameter.shape) for parameter in parameters)
    return _BREAK_EVEN_CALL_COUNT // (1 + parameter_count // _SMALL_NETWORK_PARAMETERS)


class CallCache(dict[CallKey, Call | None]):
    """The results of `Backend.compile_call`, by a key that determines the function and the inputs.

    None means that the backend cannot compile that call.
    """

    def __init__(self) -> None:
        self._call_counts = Counter[CallKey]()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()  # Machine code cannot be pickled or copied.

    def get_or_compile(
        self,
        key: CallKey,
        min_call_count: int,
        backend: Backend,
        formula: Formula,
        example_inputs: list[Array],
        has_dynamic_batch: bool = False,
    ) -> Call | None:
        """Return the compiled `formula` for `key`, compiling it on call number `min_call_count`.

        Returns None before that call, or if `backend` cannot compile `formula`.
        """
        if key not in self:
            self._call_counts[key] += 1
            if self._call_counts[key] >= min_call_count:
                self[key] = backend.compile_call(formula, example_inputs, has_dynamic_batch)
        return self.get(key)
