"""Groups the nodes of a graph into kernels, and orders the kernels.

Each node that is not an input is either *inlined*, which means that every consumer computes it, or
*owned* by exactly one kernel. An owned node is stored only if it is an output, or if another
kernel loads it.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from polymlp.trace import ops
from polymlp.trace.graph import (
    SAMPLES,
    Node,
    Operand,
    Shape,
    StorageKey,
    UntraceableError,
    resolve_shape,
)
from polymlp.trace.ops import Cost, Kind, Operation

_MAX_RECOMPUTED_OPERATIONS = 4  # These take less time than storing and loading their result.

type EpiloguePolicy = Callable[[Node, bool], bool]
"""`can_fuse_epilogue(reduction, has_transcendental)` returns whether an elementwise expression may
be computed in the kernel of `reduction`."""


@dataclass(eq=False)
class Kernel:
    """One loop nest: at most one reduction or indexing node, then an elementwise epilogue.

    All operands are indexed by the kernel's loops: those of `shape`, then the reduction loops.
    """

    shape: Shape
    reduction: Node | None = None
    indexing: Node | None = None
    """A take, a scatter-add or a concatenation. A concatenation has no epilogue."""
    fused_nodes: list[Operand] = field(default_factory=list)
    """The nodes that this kernel owns, starting with any `root`."""
    loads: list[Operand] = field(default_factory=list)
    stores: list[Operand] = field(default_factory=list)
    scalars: list[Node] = field(default_factory=list)
    """The `SCALAR` nodes that it reads."""
    elementwise_ops: list[Operation] = field(default_factory=list)
    """The operation of each computed array other than the `root`, for cost models."""
    inner_loop_ops: list[Operation] = field(default_factory=list)
    """Those of `elementwise_ops` that run for each element of the reduction."""

    @property
    def root(self) -> Node | None:
        """The node that the epilogue follows."""
        return self.reduction or self.indexing

    @property
    def loop_extents(self) -> Shape:
        return self.root.loop_extents if self.root else self.shape

    @property
    def per_sample(self) -> bool:
        """Whether the kernel computes each sample's results independently."""
        return SAMPLES in self.shape

    @property
    def is_contraction(self) -> bool:
        return self.reduction is not None and self.reduction.op.is_contraction

    @property
    def scatter(self) -> Node | None:
        return self.indexing if self.indexing and self.indexing.op is ops.SCATTER_ADD else None

    def is_sparse_update(self, batch_size: int) -> bool:
        """Return whether the kernel should visit only the rows that its scatter-add indexes.

        It may if it computes only `state -= factor * scatter`, as plain SGD does on an embedding.
        That is faster if the state has more rows than the scatter-add has terms.
        """
        if not self.scatter or [store.node.op for store in self.stores] != [ops.NEW_STATE]:
            return False
        (update,) = self.stores
        (difference,) = update.map_operands()
        if difference.node.op is not ops.SUBTRACT:
            return False
        state, product = difference.map_operands()
        extents = resolve_shape(self.loop_extents, batch_size)
        return (
            (state.node.storage_key, state.loops) == (update.node.storage_key, update.loops)
            and product.node.op is ops.MULTIPLY
            and self.fused_nodes[0] in product.map_operands()
            and extents[self.scatter.indexed_loop] > extents[-1]
        )

    @property
    def reads(self) -> list[StorageKey]:
        return [load.node.storage_key for load in self.loads]

    @property
    def writes(self) -> list[StorageKey]:
        return [store.node.storage_key for store in self.stores]


class _KernelAccess(NamedTuple):
    """A node as one kernel computes or reads it."""

    kernel_index: int
    operand: Operand


def fuse_kernels(nodes: list[Node], can_fuse_epilogue: EpiloguePolicy) -> list[Kernel]:
    """Return kernels that compute the outputs among `nodes`, in a valid execution order."""
    # Fusing an in-place update of state can create a dependency cycle. Such an update is unfused:
    # its value is stored in a temporary buffer, and a separate kernel copies it to the state.
    unfused_updates: set[Node] = set()
    while True:
        kernels = _create_kernels(nodes, can_fuse_epilogue, unfused_updates)
        ordered_kernels, blocked_updates = _order_kernels(kernels)
        if not blocked_updates:
            return ordered_kernels
        if blocked_updates <= unfused_updates:
            raise UntraceableError("an update of state that cannot be made in place")
        unfused_updates |= blocked_updates


def _create_kernels(
    nodes: list[Node], can_fuse_epilogue: EpiloguePolicy, unfused_updates: set[Node]
) -> list[Kernel]:
    stored_values = {update.operands[0].node for update in unfused_updates}
    inlined = _choose_inlined_nodes(nodes) - stored_values
    owned_nodes = [
        node
        for node in nodes
        if node not in inlined and node not in unfused_updates and node.op.kind is not Kind.INPUT
    ]
    kernels = _group_nodes(owned_nodes, inlined, can_fuse_epilogue)
    for node in nodes:
        if node in unfused_updates:
            kernels.append(Kernel(node.shape, fused_nodes=[node.identity_operand]))

    for kernel in kernels:
        _collect_loads_and_operations(kernel, inlined)
    loaded_nodes = {load.node for kernel in kernels for load in kernel.loads}
    for kernel in kernels:
        kernel.stores = [
            result
            for result in kernel.fused_nodes
            if result.node in loaded_nodes or result.node.op.kind is Kind.OUTPUT
        ]
    return kernels


def _expand_operands(root: Operand, inlined: set[Node]) -> list[Operand]:
    """Return the operands of `root` and, recursively, those of the inlined ones, in preorder."""
    # A reduction is always indexed by its own loops, so its operands need no mapping.
    operands = root.node.operands if root.node.reduced_shape else root.map_operands()
    expression = []
    for operand in dict.fromkeys(operands):
        expression.append(operand)
        if operand.node in inlined:
            expression += _expand_operands(operand, inlined)
    return expression


def _choose_inlined_nodes(nodes: list[Node]) -> set[Node]:
    """Return the nodes to inline.

    They are the immediates, the nodes of rank 0, the nodes whose elements are each used once, and
    those that are faster to recompute than to load.
    """
    uses: dict[Node, set[tuple[Node, tuple[int, ...]]]] = defaultdict(set)
    for consumer in nodes:
        for operand in consumer.operands:
            uses[operand.node].add((consumer, operand.loops))
    inlined: set[Node] = set()

    def is_used_pointwise(node: Node) -> bool:
        """Return whether no consumer broadcasts `node` or contracts it."""
        return all(
            not consumer.op.is_contraction and len(loops) == len(consumer.loop_extents)
            for consumer, loops in uses[node]
        )

    def is_cheap_to_recompute(node: Node) -> bool:
        """Return whether `node` is a few simple operations on at most one array of its rank."""
        if SAMPLES not in node.shape:
            return False
        root = node.identity_operand
        expression = [root, *_expand_operands(root, inlined)]
        full_rank_nodes = {
            operand.node for operand in expression if len(operand.loops) == len(node.shape)
        }
        loaded_nodes = full_rank_nodes - inlined - {node}
        computed_nodes = full_rank_nodes - loaded_nodes
        if len(loaded_nodes) > 1 or len(computed_nodes) > _MAX_RECOMPUTED_OPERATIONS:
            return False
        # Recomputation saves a store only if the loaded array is stored for other consumers too.
        is_stored_anyway = all(
            any(consumer not in full_rank_nodes for consumer, _ in uses[loaded_node])
            for loaded_node in loaded_nodes
        )
        is_simple = all(computed.op.cost is Cost.SIMPLE for computed in computed_nodes)
        return is_stored_anyway and is_simple

    def should_inline(node: Node) -> bool:
        if node.op.kind is not Kind.ELEMENTWISE:
            return node.op.kind is Kind.IMMEDIATE
        if not node.shape:
            return True
        return is_used_pointwise(node) and (len(uses[node]) == 1 or is_cheap_to_recompute(node))

    for node in nodes:  # Each decision depends on those for the node's operands.
        if should_inline(node):
            inlined.add(node)
    return inlined


def _group_nodes(
    owned_nodes: list[Node], inlined: set[Node], can_fuse_epilogue: EpiloguePolicy
) -> list[Kernel]:
    """Add each node to the last kernel that accesses one of its operands, or to a new kernel."""
    kernels: list[Kernel] = []
    # For each array, the last kernel that produces it, or that reads it and has no root.
    last_accesses: dict[Node, _KernelAccess] = {}

    def find_owner(node: Node) -> _KernelAccess | None:
        """Return an existing kernel that can own `node`, and `node` in that kernel's loops."""
        if node.op.kind in (Kind.REDUCTION, Kind.INDEXING):
            return None
        expression = _expand_operands(node.identity_operand, inlined)
        accesses = [
            (operand, last_accesses[operand.node])
            for operand in expression
            if operand.node in last_accesses
        ]
        if not accesses:
            return None
        kernel_index = max(access.kernel_index for _, access in accesses)
        kernel = kernels[kernel_index]
        is_concat = kernel.indexing is not None and kernel.indexing.op is ops.CONCAT
        if is_concat or len(node.shape) != len(kernel.shape):
            return None
        computed_nodes = [node, *(operand for operand, _ in expression if operand in inlined)]
        has_transcendental = any(each.op.cost is Cost.TRANSCENDENTAL for each in computed_nodes)
        if kernel.reduction and not can_fuse_epilogue(kernel.reduction, has_transcendental):
            return None
        shared_operands = [
            (operand, access.operand)
            for operand, access in accesses
            if access.kernel_index == kernel_index
        ]
        result = _map_to_kernel_loops(node, shared_operands)
        return None if result is None else _KernelAccess(kernel_index, result)

    for node in owned_nodes:
        owner = find_owner(node)
        if owner is None:
            owner = _KernelAccess(len(kernels), node.identity_operand)
            reduction = node if node.op.kind is Kind.REDUCTION else None
            indexing = node if node.op.kind is Kind.INDEXING else None
            kernels.append(Kernel(node.shape, reduction, indexing))
        last_accesses[node] = owner
        kernel = kernels[owner.kernel_index]
        kernel.fused_nodes.append(owner.operand)
        if kernel.root is None:
            for operand in _expand_operands(owner.operand, inlined):
                if operand.node not in inlined and len(operand.loops) == len(node.shape):
                    last_accesses[operand.node] = _KernelAccess(owner.kernel_index, operand)
    return kernels


def _map_to_kernel_loops(
    node: Node, shared_operands: list[tuple[Operand, Operand]]
) -> Operand | None:
    """Return `node` in a kernel's loops, or None if it needs values from another iteration.

    `shared_operands` has each array that both access: as indexed by `node`, and by the kernel.
    """
    loop_maps = {
        frozenset(zip(node_operand.loops, kernel_operand.loops))
        for node_operand, kernel_operand in shared_operands
    }
    if len(loop_maps) > 1:
        return None
    kernel_loops = dict(loop_maps.pop())
    if len(kernel_loops) != len(node.shape):
        return None
    return Operand(node, tuple(kernel_loops[axis] for axis in range(len(node.shape))))


def _collect_loads_and_operations(kernel: Kernel, inlined: set[Node]) -> None:
    """Set the kernel's `loads`, `scalars`, `elementwise_ops` and `inner_loop_ops`."""
    owned_nodes = [result.node for result in kernel.fused_nodes]
    operands = dict.fromkeys(
        operand for result in kernel.fused_nodes for operand in _expand_operands(result, inlined)
    )
    inlined_nodes = [operand.node for operand in operands if operand.node in inlined]
    computed_nodes = dict.fromkeys([*owned_nodes, *inlined_nodes])
    kernel.loads = [operand for operand in operands if operand.node not in computed_nodes]
    kernel.scalars = [node for node in computed_nodes if node.op is ops.SCALAR]
    kernel.elementwise_ops = [
        node.op for node in computed_nodes if node.shape and node is not kernel.root
    ]
    if kernel.reduction:
        element = dict.fromkeys(_expand_operands(kernel.reduction.identity_operand, inlined))
        kernel.inner_loop_ops = [node.op for node, _ in element if node in inlined and node.shape]


def _order_kernels(kernels: list[Kernel]) -> tuple[list[Kernel], set[Node]]:
    """Sort `kernels` topologically. Return them, and the state updates that a cycle blocks.

    If there are blocked updates, the list of kernels is empty.
    """
    writers = {store.node: kernel for kernel in kernels for store in kernel.stores}
    producers = {
        kernel: {writers[load.node] for load in kernel.loads if load.node in writers}
        for kernel in kernels
    }
    predecessors = {kernel: set(producers[kernel]) for kernel in kernels}
    _add_storage_dependencies(kernels, writers, predecessors)

    ordered_kernels: dict[Kernel, None] = {}  # An ordered set.
    while pending_kernels := [kernel for kernel in kernels if kernel not in ordered_kernels]:
        for kernel in pending_kernels:
            if predecessors[kernel] <= ordered_kernels.keys():
                ordered_kernels[kernel] = None
        if ordered_kernels.keys().isdisjoint(pending_kernels):
            blocked_updates = {
                store.node
                for kernel in pending_kernels
                if producers[kernel] <= ordered_kernels.keys()
                for store in kernel.stores
                if store.node.op is ops.NEW_STATE
            }
            return [], blocked_updates
    return list(ordered_kernels), set()


def _add_storage_dependencies(
    kernels: list[Kernel], writers: dict[Node, Kernel], predecessors: dict[Kernel, set[Kernel]]
) -> None:
    """Add to `predecessors` the dependencies that come from overwritten memory.

    Every reader of old state precedes its update. Every writer of an all-reduce input precedes
    every reader of an all-reduce output.
    """
    all_reduce_writers = {
        kernel for node, kernel in writers.items() if node.op is ops.ALL_REDUCE_INPUT
    }
    updates = {
        store.node.array_index: store
        for kernel in kernels
        for store in kernel.stores
        if store.node.op is ops.NEW_STATE
    }
    for reader in kernels:
        for load in reader.loads:
            if load.node.op is ops.ALL_REDUCE_OUTPUT:
                predecessors[reader] |= all_reduce_writers
            elif load.node.op is ops.STATE and (update := updates.get(load.node.array_index)):
                writer = writers[update.node]
                # A kernel may read the element that it overwrites in the same iteration.
                if writer is not reader or load.loops != update.loops:
                    predecessors[writer].add(reader)
