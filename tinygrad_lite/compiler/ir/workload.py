"""How large a graph is."""

from typing import NamedTuple

from tinygrad_lite.compiler.ir.graph import INPUT, LITERAL, Graph, Region, Scan
from tinygrad_lite.ops.rows import last_written
from tinygrad_lite.ops.updates import update_set


class Workload(NamedTuple):
    """The bytes of its state and constants, of its largest other array, and of all that it computes.

    Its `nodes` run as so many `operations`, once loops are counted.
    """

    state: int
    largest: int
    total: int
    nodes: int
    operations: int


def measure(graph: Graph, argument_count: int) -> Workload:
    """The workload of a graph whose first inputs are arguments."""
    computed = [n for n in graph.nodes if n.primitive not in (INPUT, LITERAL) and n.primitive.kind != "view"]
    sizes = {node: node.size * node.dtype.itemsize for node in (*graph.inputs, *computed)}
    # An optimizer updates the rows of a table in place, in eager code too.
    rows = {node.operands[1] for node in computed if node.primitive is last_written}
    updates = [node for node in computed if node.primitive is update_set and node.operands[-1] in rows]
    sizes |= {node: node.operands[1].size * node.dtype.itemsize for node in updates}
    return Workload(
        sum(sizes[node] for node in graph.inputs[argument_count:]),
        max([sizes[node] for node in (*graph.inputs[:argument_count], *computed)], default=0),
        sum(sizes[node] * _iterations(node.region) for node in computed),
        len(graph.nodes),
        sum(_iterations(node.region) for node in computed),
    )


def _iterations(region: Region | None) -> int:
    """How often a region's body runs in all. A `While` or a `Cond` counts once."""
    return 1 if region is None else (region.length if isinstance(region, Scan) else 1) * _iterations(region.parent)
