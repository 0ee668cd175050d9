"""Traces a step once per signature, and generates code once per distinct graph."""

import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from polymlp.programs import Batches, Formula, Program, StepFunction
from polymlp.trace import ops
from polymlp.trace.graph import SAMPLES, Graph, Node, Shape, UntraceableError, compute_fingerprint
from polymlp.trace.namespace import TracingNamespace
from polymlp.trace.tracer import Tracer, as_tracer, trace_node, trace_output
from polymlp.types import Array
from polymlp.uncompiled import with_eager_fallback

_MAX_CACHED_PROGRAMS = 64  # In the whole process.
_MAX_CACHED_SIGNATURES = 16  # Per step.


class ArraySpec(NamedTuple):
    shape: Shape
    dtype: Any


class Signature(NamedTuple):
    """The input types that a traced graph depends on. They exclude the number of rows."""

    state: tuple[ArraySpec, ...]
    batch: tuple[ArraySpec, ...]
    scalars: tuple[tuple[str, bool], ...]
    """The name of each scalar, and whether it is an integer."""

    @classmethod
    def from_arguments(cls, state: list[Array], batches: Batches) -> Signature:
        if batches.replica_count:  # One replica is traced: see `replication.py`.
            state, batches = [array[0, ...] for array in state], batches.select_replica(0)
        scalars = [(name, _is_integer(value)) for name, value in batches.scalars.items()]
        return cls(_make_static_specs(state), _make_batch_specs(batches.data), tuple(scalars))

    def get_scalar_index(self, node: Node) -> int:
        """Return the index in `scalars` of the scalar that the `SCALAR` node `node` reads."""
        names = [name for name, _ in self.scalars]
        return names.index(node.get_attributes(ops.ScalarAttributes).name)


@dataclass(frozen=True)
class TracedGraph:
    """A traced function. Two instances are equal if they have the same signature and structure."""

    signature: Signature
    outputs: tuple[ArraySpec, ...]
    fingerprint: bytes
    nodes: list[Node] = field(compare=False)
    """The live nodes, in topological order."""


def trace_step(step: StepFunction, signature: Signature) -> TracedGraph:
    """Trace `step`. Its outputs and float scalars get the dtype of the first state array."""
    graph = Graph()
    float_dtype = signature.state[0].dtype
    state = _trace_inputs(graph, ops.STATE, signature.state)
    batch = _trace_inputs(graph, ops.BATCH_INPUT, signature.batch)
    scalars = {}
    for name, is_integer in signature.scalars:
        dtype = np.int32 if is_integer else float_dtype
        scalars[name] = trace_node(graph, ops.SCALAR, (), dtype, ops.ScalarAttributes(name))

    new_state, outputs = step(TracingNamespace(graph), list(state), batch, scalars)

    for index, (old_array, new_array) in enumerate(zip(state, new_state, strict=True)):
        if new_array is not old_array:
            value = as_tracer(graph, new_array, old_array.dtype)
            trace_output(graph, ops.NEW_STATE, index, value, old_array.shape)
    for index, output in enumerate(outputs):
        value = as_tracer(graph, output, float_dtype)
        trace_output(graph, ops.OUTPUT, index, value, output.shape)
    output_specs = tuple(ArraySpec(output.shape, float_dtype) for output in outputs)
    nodes = graph.list_live_nodes()
    return TracedGraph(signature, output_specs, compute_fingerprint(nodes), nodes)


def trace_call(function: Formula, example_inputs: list[Array], has_batch: bool) -> TracedGraph:
    """Trace `function` as a step. Its results keep their dtypes.

    Args:
        example_inputs: arrays with the shapes and dtypes of the arguments.
        has_batch: if True, the last argument is the step's batch, the others are its state, and
            the results are its outputs. If False, all arguments are state, and the results are
            additional state arrays that follow them.
    """
    graph = Graph()
    state_count = len(example_inputs) - 1 if has_batch else len(example_inputs)
    signature = Signature(
        state=_make_static_specs(example_inputs[:state_count]),
        batch=_make_batch_specs(example_inputs[state_count:]),
        scalars=(),
    )
    state = _trace_inputs(graph, ops.STATE, signature.state)
    batch = _trace_inputs(graph, ops.BATCH_INPUT, signature.batch)

    results = function(TracingNamespace(graph), state + batch)

    output_op = ops.OUTPUT if has_batch else ops.NEW_STATE
    first_index = 0 if has_batch else state_count
    for index, result in enumerate(results, first_index):
        trace_output(graph, output_op, index, result, result.shape)
    nodes = graph.list_live_nodes()
    return TracedGraph(signature, _make_static_specs(results), compute_fingerprint(nodes), nodes)


type Emit = Callable[[TracedGraph, Any], Any]
"""`emit(traced_graph, options)` generates code, and returns a function that runs it."""


@lru_cache(maxsize=_MAX_CACHED_PROGRAMS)
def emit_once(emit: Emit, traced_graph: TracedGraph, options: Hashable) -> Any:
    """Return `emit(traced_graph, options)`, from a cache if the arguments were used recently."""
    return emit(traced_graph, options)


def traced(
    step: StepFunction, options: Callable[[Batches], Hashable], emit: Emit, uncompiled: Program
) -> Program:
    """Return a program that traces and compiles `step` when it is first called.

    Args:
        step: the computation for one batch.
        options: returns everything besides the graph that the generated code depends on, such as
            the batch size. The result is part of the cache key.
        emit: creates a program from a `TracedGraph` and the result of `options`.
        uncompiled: runs instead, after one warning, if tracing fails or `emit` raises
            `UntraceableError`.
    """
    get_program = make_program_getter(step, options, emit)

    def run_compiled(state: list[Array], batches: Batches) -> tuple[list[Array], list[Array]]:
        return get_program(state, batches)(state, batches)

    return with_eager_fallback(step, run_compiled, uncompiled, UntraceableError)


def make_program_getter(
    step: StepFunction, options: Callable[[Batches], Hashable], emit: Emit
) -> Callable[[list[Array], Batches], Any]:
    """Return a function from the arguments of a call to the result of `emit`. See `traced`."""
    compile_lock = threading.Lock()  # Keeps concurrent callers from compiling the same graph.

    @lru_cache(maxsize=_MAX_CACHED_SIGNATURES)
    def get_traced_graph(signature: Signature) -> TracedGraph:
        try:
            return trace_step(step, signature)
        except Exception as error:  # A user's function can raise any exception on a tracer.
            raise UntraceableError(str(error)) from error

    def get_program(state: list[Array], batches: Batches) -> Any:
        with compile_lock:
            traced_graph = get_traced_graph(Signature.from_arguments(state, batches))
            return emit_once(emit, traced_graph, options(batches))

    return get_program


def _is_integer(scalar: Any) -> bool:
    return isinstance(scalar, int) or getattr(scalar, "dtype", None) == np.int32


def _make_static_specs(arrays: list[Array]) -> tuple[ArraySpec, ...]:
    return tuple([ArraySpec(array.shape, array.dtype) for array in arrays])


def _make_batch_specs(arrays: list[Array]) -> tuple[ArraySpec, ...]:
    return tuple([ArraySpec((SAMPLES, *array.shape[1:]), array.dtype) for array in arrays])


def _trace_inputs(graph: Graph, op: ops.Operation, specs: tuple[ArraySpec, ...]) -> list[Tracer]:
    return [
        trace_node(graph, op, spec.shape, spec.dtype, ops.ArrayAttributes(index))
        for index, spec in enumerate(specs)
    ]
