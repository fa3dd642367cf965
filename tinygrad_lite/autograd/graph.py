"""The autograd graph. Edges lead from results to operands only, so it has no cycles and frees itself."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from tinygrad_lite.errors import Line
from tinygrad_lite.ops.primitive import Primitive, Value
from tinygrad_lite.state import Cell

# It counts down, so that the youngest node has the least age and comes first off a heap.
_clock = itertools.count(0, -1)


class Node:
    """How a value was made: `primitive(*operands, **options)`. A leaf has no primitive.

    `parents` has the node of each operand, or None where no gradient is needed. Nodes hold arrays and not Tensors, so
    nothing that happens to a Tensor later can change its recorded value.
    """

    __slots__ = ("age", "line", "operands", "options", "parents", "primitive", "result", "sink")

    def __init__(
        self,
        primitive: Primitive | None,
        operands: Sequence[Value],
        options: dict[str, Any],
        parents: Sequence[Node | None],
        result: Value,
    ) -> None:
        self.primitive = primitive
        self.operands = operands
        self.options = options
        self.parents = parents
        self.result = result
        self.age = next(_clock)  # A node is younger than its parents, so age is a topological order.
        self.sink: Cell | None = None  # Where `backward` adds this value's gradient.
        self.line: Line | None = None  # The user's line, noted only under `detect_anomaly`.

    @property
    def is_freed(self) -> bool:
        """Whether a backward pass has released the recorded values."""
        return self.primitive is not None and not self.parents


def leaf(sink: Cell | None = None) -> Node:
    """The node of a value that no operation computed."""
    node = Node(None, (), {}, (), None)
    node.sink = sink
    return node


def ancestry(*roots: Node) -> list[Node]:
    """The roots and all nodes that they were computed from, oldest first."""
    found, stack = set(roots), list(roots)
    while stack:
        for parent in stack.pop().parents:
            if parent is not None and parent not in found:
                found.add(parent)
                stack.append(parent)
    return oldest_first(found)


def oldest_first(nodes: Iterable[Node]) -> list[Node]:
    """The nodes in order of creation, which is a topological order."""
    return sorted(nodes, key=lambda node: -node.age)


# Stands for the graph that compiled code did not record, so that a gradient that needs it raises an error.
UNRECORDED = leaf()
