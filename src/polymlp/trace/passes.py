"""Graph rewriting. A backend expresses each of its passes as a rule for one node."""

from collections.abc import Callable
from dataclasses import replace

from polymlp.trace.graph import Graph, Node, Operand

type RewriteRule = Callable[[Graph, Node], Node | None]
"""`rule(graph, node)` adds a replacement for `node` to `graph` and returns it, or returns None.

The operands of `node` are already rewritten and in `graph`; `node` itself is not in `graph`.
"""


def rewrite_graph(nodes: list[Node], rule: RewriteRule) -> list[Node]:
    """Apply `rule` to `nodes` in topological order, and return the live nodes of the result."""
    graph = Graph()
    new_nodes: dict[Node, Node] = {}
    for node in nodes:
        operands = tuple([Operand(new_nodes[operand], loops) for operand, loops in node.operands])
        candidate = replace(node, operands=operands)
        new_nodes[node] = rule(graph, candidate) or graph.insert_node(candidate)
    return graph.list_live_nodes()
