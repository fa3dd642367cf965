"""Notices a Python loop whose unrolled trace takes seconds to compile."""

from collections import Counter

from tinygrad_lite.compiler.ir.graph import Graph
from tinygrad_lite.errors import Line

# A node takes about 0.3 ms to compile.
_MANY_NODES, _MANY_ITERATIONS = 4000, 100


def long_loop_advice(graph: Graph, line_counts: Counter[Line]) -> str | None:
    """The text of a warning, if the graph is large and one of the user's lines has added to it again and again."""
    if len(graph.nodes) < _MANY_NODES:
        return None
    for line, nodes in Counter(node.line for node in graph.nodes if node.line).most_common():
        if min(nodes, line_counts[line]) >= _MANY_ITERATIONS:
            return (
                f"A Python loop is unrolled into {len(graph.nodes):,} operations, which take seconds to compile. "
                f"Write it with tl.scan or tl.while_loop, whose body is compiled once.\n  at {line}"
            )
    return None
