"""Decides which elementwise nodes are inlined into the kernels that use them, and so need no memory."""

from collections import Counter, defaultdict

import numpy as np

from tinygrad_lite.compiler.ir.graph import Graph, Node
from tinygrad_lite.compiler.ir.operations import OPCODES, is_native
from tinygrad_lite.compiler.tuning import TUNING
from tinygrad_lite.ops.reductions import max_p, min_p, sum_p

REDUCTIONS = {sum_p: "add", max_p: "maximum", min_p: "minimum"}
_QUICK = {"add", "subtract", "multiply", "negative", "where", "equal", "not_equal", "less", "greater", "absolute"}


def is_elementwise(node: Node) -> bool:
    """Whether a node is an elementwise operation that there is code for."""
    dtypes = [operand.dtype for operand in node.operands]
    return node.primitive in OPCODES and is_native(OPCODES[node.primitive], dtypes, node.dtype, node.size)


def is_reduction(node: Node) -> bool:
    """Whether a node is a reduction that there is code for."""
    return node.primitive in REDUCTIONS and node.dtype != np.float16


def owners(graph: Graph) -> dict[Node, set[Node]]:
    """For each inlined node, the nodes whose kernels compute it."""
    consumers = defaultdict(list)
    for node in graph.nodes:
        for operand in node.operands:
            consumers[operand].append(node)
    elementwise = set(filter(is_elementwise, graph.nodes))
    stored = {*graph.outputs, *graph.updates.values()}
    stored.update(node for region in graph.regions for node in (*region.operands, *region.carries.values()))
    candidates, repeatable = elementwise - stored, _repeatable(graph, elementwise)
    early = _worth_computing_early(graph, elementwise)
    owner: dict[Node, set[Node]] = {}
    length: Counter[Node] = Counter()
    for node in filter(candidates.__contains__, reversed(graph.nodes)):
        users = consumers[node]
        roots = {root for user in users for root in owner.get(user, [user])}
        # A value that is broadcast, or used in a loop, would be computed again and again.
        fits = all(is_reduction(user) or (user in elementwise and user.shape == node.shape) for user in users)
        has_room = all(root.region is node.region and length[root] < TUNING.longest_inlined for root in roots)
        if fits and has_room and node not in early and (len(roots) == 1 or node in repeatable):
            owner[node] = roots
            length.update(roots)
    return owner


def _worth_computing_early(graph: Graph, elementwise: set[Node]) -> set[Node]:
    """Nodes that combine several results of one kernel, but are used only after a later one, as derivatives are.

    Computed in the first kernel's epilogue, one array stays live in place of all those results.
    """
    source: dict[Node, int] = {}  # The number of the latest kernel whose result a node needs, or 0 for none.
    merging, early = set[Node](), set[Node]()
    for number, node in enumerate(graph.nodes):
        if node not in elementwise and node.primitive.kind != "view":
            source[node] = number if node.operands else 0
            continue
        arrays = {each for each in node.operands if each.size == node.size}
        source[node] = max([source[each] for each in arrays], default=0)
        waiting = {each for each in arrays if source[each] < source[node]}
        early |= waiting & merging
        if source[node] and len(arrays - waiting) > 1:
            merging.add(node)
    return early


def _repeatable(graph: Graph, elementwise: set[Node]) -> set[Node]:
    """Arrays that are a few cheap operations away from one other, so that computing them twice beats storing them."""
    origins: dict[Node, tuple[Node, int]] = {}
    for node in graph.nodes:
        if node in elementwise and OPCODES[node.primitive] in _QUICK and node.size > 1:
            arrays = [origins.get(each, (each, 0)) for each in node.operands if each.size == node.size]
            steps = 1 + sum(count for _, count in arrays)
            if len({origin for origin, _ in arrays}) == 1 and steps <= TUNING.longest_recomputed:
                origins[node] = arrays[0][0], steps
    return set(origins)
