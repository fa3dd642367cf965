"""Finds the nodes that need gradual underflow. All other kernels flush subnormal results to zero.

Vanishing gradients and the moments of dead units decay into the subnormal range, where many CPUs slow down a
hundredfold. Flushing them is an absolute error below 1.2e-38, which matters where a division, a logarithm or a power
magnifies it.
"""

from collections.abc import Callable, Iterable

from tinygrad_lite.compiler.ir.constants import is_sizable
from tinygrad_lite.compiler.ir.graph import INPUT, LITERAL, Graph, Node, dependencies
from tinygrad_lite.ops import arithmetic, exponentials, rounding
from tinygrad_lite.ops.reductions import max_p, sum_p

# For each op that magnifies a tiny operand, the place of that operand.
_MAGNIFIERS = {
    **dict.fromkeys([arithmetic.divide, rounding.floor_divide, rounding.remainder, rounding.fmod], 1),
    **dict.fromkeys([arithmetic.reciprocal, arithmetic.power], 0),
    **dict.fromkeys([exponentials.log, exponentials.log2, exponentials.log10], 0),
}
_ABSORBING = arithmetic.add, arithmetic.subtract, arithmetic.maximum
_SCALING = arithmetic.multiply, arithmetic.divide, arithmetic.sqrt, arithmetic.negative, arithmetic.cast


def needing_subnormals(graph: Graph) -> set[Node]:
    """What a magnified operand is computed from, and the last elementwise steps to a numerator or a pure result."""
    sizable = _sizable(graph)
    harmless = sizable | _counts(graph)
    magnifiers = {node: node.operands[_MAGNIFIERS[node.primitive]] for node in graph.nodes if _may_magnify(node)}
    magnifiers = {node: operand for node, operand in magnifiers.items() if operand not in harmless}

    def sources(node: Node) -> Iterable[Node]:
        return () if node in sizable or node.primitive is exponentials.exp else dependencies(node)

    def nearby(node: Node) -> Iterable[Node]:
        return () if node.primitive.kind == "other" else node.operands

    results = [] if graph.updates else graph.outputs
    return _reached(magnifiers.values(), sources) | _reached([*magnifiers, *results], nearby)


def _may_magnify(node: Node) -> bool:
    return node.primitive in _MAGNIFIERS and node.dtype.kind == "f"


def _reached(starts: Iterable[Node], following: Callable[[Node], Iterable[Node]]) -> set[Node]:
    found, stack = set[Node](), list(starts)
    while stack:
        if (node := stack.pop()) not in found:
            found.add(node)
            stack += following(node)
    return found


def _sizable(graph: Graph) -> set[Node]:
    """The nodes in which any subnormal is lost in rounding, such as `variance + 1e-5`."""
    found = set[Node]()
    for node in graph.nodes:
        if node.primitive is LITERAL:
            is_found = is_sizable(node.options["value"])
        elif node.primitive is INPUT:
            is_found = node.options["is_sizable"]
        elif node.primitive in _ABSORBING:
            is_found = not found.isdisjoint(node.operands)
        elif node.primitive in _SCALING or node.primitive.kind == "view":
            is_found = found.issuperset(node.operands)
        else:
            is_found = _is_softmax_total(node)
        if is_found:
            found.add(node)
    return found


def _is_softmax_total(node: Node) -> bool:
    """Whether a node is Σ exp(x − max x), which has a term of 1."""
    for primitive in (sum_p, exponentials.exp, arithmetic.subtract):
        if node.primitive is not primitive:
            return False
        node = node.operands[-1]
    return any(each.primitive is max_p for each in (node, *node.operands))


def _counts(graph: Graph) -> set[Node]:
    """The nodes that hold whole numbers, such as the sum of a mask."""
    found = set[Node]()
    for node in graph.nodes:
        keeps_whole = node.primitive in (arithmetic.cast, sum_p) or node.primitive.kind == "view"
        if node.dtype.kind != "f" or (keeps_whole and node.operands[0] in found):
            found.add(node)
    return found
