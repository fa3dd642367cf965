"""The typed graph of a traced function."""

import math
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

from tinygrad_lite.errors import Line
from tinygrad_lite.ops.primitive import Primitive, Shape

type DType = np.dtype[Any]
type Order = Literal["C", "F"]

# An array supplied at run time, and an array whose elements all equal a value that is written into the code.
INPUT = Primitive("input", lambda order, number, is_sizable: None, listed=False)
LITERAL = Primitive("literal", lambda value: value, listed=False)

# Within a loop: the step in hand, that step's row of an array, a value handed on from step to step, and its next value.
# Their functions give only an example of the result, from which types are learned.
COUNTER = Primitive("counter", lambda length, reverse, number: 0, listed=False)
ROW = Primitive("row", lambda stack, counter: stack[0], listed=False)
CARRY = Primitive("carry", lambda initial, counter, number: initial, listed=False)
ADVANCE = Primitive("advance", lambda carried, value: value, listed=False)
# After a loop: a carry's last value, a value at every step, and its sum over the steps.
FINAL = Primitive("final", lambda advanced: advanced, listed=False)
STACK = Primitive("stack", lambda value, length: value, listed=False)
TOTAL = Primitive("total", lambda value: value, listed=False)
EXITS = FINAL, STACK, TOTAL


@dataclass(eq=False, repr=False, slots=True)
class Node:
    """`primitive(*operands, **options)`, with the shape and dtype of the result."""

    primitive: Primitive
    operands: tuple[Node, ...]
    options: dict[str, Any]
    shape: Shape
    dtype: DType
    line: Line | None = None
    loop: Node | None = None  # The counter of the loop that it belongs to.

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(eq=False)
class Graph:
    """`nodes` in an order in which they can be computed. `updates` gives inputs the values to overwrite them with."""

    nodes: list[Node]
    inputs: list[Node]
    outputs: list[Node]
    updates: dict[Node, Node]

    @cached_property
    def signature(self) -> Hashable:
        """Equal for graphs that compute the same thing."""
        number = {node: place for place, node in enumerate(self.nodes)}.__getitem__
        nodes = [(n.primitive, *map(number, n.operands), hashable(n.options), n.shape, n.dtype) for n in self.nodes]
        roles = self.inputs, self.outputs, self.updates, self.updates.values()
        return tuple(nodes), *[tuple(map(number, role)) for role in roles]

    def __str__(self) -> str:
        names = {node: f"v{place}" for place, node in enumerate(self.nodes)}
        lines = []
        for node in self.nodes:
            arguments = [names[operand] for operand in node.operands] + [f"{k}={v}" for k, v in node.options.items()]
            lines.append(f"{names[node]}: {node.dtype}{list(node.shape)} = {node.primitive}({', '.join(arguments)})")
        lines += [f"{names[target]} <- {names[value]}" for target, value in self.updates.items()]
        return "\n".join([*lines, f"return {', '.join(names[node] for node in self.outputs)}"])


def needed(nodes: list[Node], roots: Iterable[Node]) -> list[Node]:
    """Those of `nodes`, in the same order, that the roots are computed from."""
    advances = {node.operands[0]: node for node in nodes if node.primitive is ADVANCE}
    live, stack = set(), list(roots)
    while stack:
        if (node := stack.pop()) not in live:
            live.add(node)
            stack += [*node.operands, advances[node]] if node in advances else node.operands
    return [node for node in nodes if node in live]


def hashable(value: Any) -> Hashable:
    """A key for the options of a primitive. It tells 0.0 from -0.0, and finds NaN equal to itself."""
    if isinstance(value, dict):
        return tuple([(key, hashable(item)) for key, item in value.items()])
    if isinstance(value, (tuple, list)):
        return tuple([item if type(item) is int else hashable(item) for item in value])
    if isinstance(value, np.ndarray):
        return value.shape, value.dtype, value.tobytes()
    return repr(value) if isinstance(value, (slice, float, np.generic)) else value


def order_of(array: np.ndarray[Any, Any]) -> Order:
    """The layout to keep an array in: "F" if it is column-major, else "C"."""
    return "F" if array.flags.fnc else "C"
