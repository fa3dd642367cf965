"""The graph IR: typed nodes in the order of execution, and control-flow regions that own theirs."""

import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import numpy as np

from tinygrad_lite.errors import Line
from tinygrad_lite.ops.primitive import Primitive, Shape

type DType = np.dtype[Any]
type Order = Literal["C", "F"]
type Statement = Node | Region


def _structural(name: str) -> Primitive:
    """A primitive for values that cross a region's boundary. Its `forward` only gives an example of the result."""
    return Primitive(name, lambda value, *index: value, listed=False)


# An array supplied at run time, and an array whose elements all equal a value that is written into the code.
INPUT = Primitive("input", lambda order, number, is_sizable: None, listed=False)
LITERAL = Primitive("literal", lambda value: value, listed=False)

# Into a region: a loop-carried value, given its initial one, and this iteration's row of an array.
CARRY = _structural("carry")
ROW = Primitive("row", lambda stack, *index: stack[0], listed=False)
# Out of a region: a carry's last value; a value at every iteration, or its sum; and a value of a `Cond`, which is
# undefined unless the body ran.
FINAL, STACK, TOTAL, YIELD = map(_structural, ["final", "stack", "total", "yield"])

# A node with multiple results is a scalar of the dtype `TUPLE`. Only its projections use it, in the same region.
TUPLE = np.dtype(object)
PROJECT = Primitive("project", lambda results, index: results[index], listed=False)


@dataclass(eq=False, repr=False, slots=True)
class Node:
    """`primitive(*operands, **options)`, with the shape and dtype of the result, and the innermost region around it."""

    primitive: Primitive
    operands: tuple[Node, ...]
    options: dict[str, Any]
    shape: Shape
    dtype: DType
    line: Line | None = None
    region: Region | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(eq=False, repr=False)
class Region:
    """A `body` that runs zero or more times. It may use any node that comes before it in an enclosing scope.

    After each run, every key of `carries` takes the value beside it. Only `results` are visible afterwards.
    """

    parent: Region | None
    body: list[Statement] = field(default_factory=list, init=False)
    carries: dict[Node, Node] = field(default_factory=dict, init=False)
    results: dict[tuple[Primitive, Node], Node] = field(default_factory=dict, init=False)

    @property
    def operands(self) -> tuple[Node, ...]:
        """The nodes that decide how often the body runs."""
        return ()

    @property
    def options(self) -> dict[str, Any]:
        return {}

    def carry(self, initial: Node) -> Node:
        """A new carry, which stays as it is until `carries` gives it a next value."""
        node = Node(CARRY, (initial,), {}, initial.shape, initial.dtype, initial.line, self)
        self.carries[node] = node
        return node

    def result(self, primitive: Primitive, value: Node, *index: Node, rows: Shape = ()) -> Node:
        """The node by which a value of this region is seen after it."""
        node = Node(primitive, (value, *index), {}, rows + value.shape, value.dtype, value.line, self.parent)
        return self.results.setdefault((primitive, value), node)


@dataclass(eq=False, repr=False)
class Scan(Region):
    """Runs `length` times, at least once. Its rows and stacks are traversed from the end if `reverse`."""

    length: int
    reverse: bool

    @property
    def options(self) -> dict[str, Any]:
        return {"length": self.length, "reverse": self.reverse}


@dataclass(eq=False, repr=False)
class While(Region):
    """Runs as long as its first carry is true. Its rows and stacks take their index as a second operand."""

    @property
    def operands(self) -> tuple[Node, ...]:
        return (next(iter(self.carries)),)


@dataclass(eq=False, repr=False)
class Cond(Region):
    """Runs once if `predicate` is true. An if-else is two of these."""

    predicate: Node

    @property
    def operands(self) -> tuple[Node, ...]:
        return (self.predicate,)


@dataclass(eq=False)
class Graph:
    """A traced function. `updates` gives inputs the values that overwrite them at the end.

    `weights` are the inputs that seldom change from call to call, and so may be prepacked.
    """

    body: list[Statement]
    inputs: list[Node]
    outputs: list[Node]
    updates: dict[Node, Node]
    weights: Sequence[Node] = ()

    @cached_property
    def nodes(self) -> list[Node]:
        """Those at any depth, each after its operands."""
        return [each for each in walk(self.body) if isinstance(each, Node)]

    @cached_property
    def regions(self) -> list[Region]:
        return [each for each in walk(self.body) if isinstance(each, Region)]

    @cached_property
    def signature(self) -> Hashable:
        """Equal for graphs that compute the same thing."""
        number = {each: place for place, each in enumerate([None, *self.nodes, *self.regions])}.__getitem__
        nodes = [
            (n.primitive, number(n.region), *map(number, n.operands), hashable(n.options), n.shape, n.dtype)
            for n in self.nodes
        ]
        regions = [
            (type(r), hashable(r.options), *map(number, (r.parent, *r.operands, *r.carries.values())))
            for r in self.regions
        ]
        roles = self.inputs, self.outputs, self.updates, self.updates.values(), self.weights
        return tuple(nodes), tuple(regions), *[tuple(map(number, role)) for role in roles]


def walk(body: Iterable[Statement]) -> Iterator[Statement]:
    """All statements at any depth. A region is followed by its carries, its body and its results."""
    for each in body:
        yield each
        if isinstance(each, Region):
            yield from (*each.carries, *walk(each.body), *each.results.values())


def dependencies(node: Node) -> tuple[Node, ...]:
    """What a node's value is computed from: its operands and, for a carry, the next value too."""
    return (*node.operands, node.region.carries[node]) if node.region and node.primitive is CARRY else node.operands


def inputs_of(statement: Statement) -> tuple[Node, ...]:
    """The nodes that a statement reads itself."""
    return dependencies(statement) if isinstance(statement, Node) else statement.operands


def depth_of(region: Region | None) -> int:
    """How many regions enclose the body of this one, itself included."""
    return 0 if region is None else 1 + depth_of(region.parent)


def without_dead_code(body: list[Statement], roots: Iterable[Node]) -> list[Statement]:
    """The statements that the roots need. Regions are pruned in place."""
    live, stack = set[Statement](), list[Statement | None](roots)
    while stack:
        if (each := stack.pop()) is not None and each not in live:
            live.add(each)
            stack += (*dependencies(each), each.region) if isinstance(each, Node) else (*each.operands, each.parent)
    for region in [each for each in live if isinstance(each, Region)]:
        region.body = [each for each in region.body if each in live]
        region.carries = {carry: following for carry, following in region.carries.items() if carry in live}
        region.results = {key: result for key, result in region.results.items() if result in live}
    return [each for each in body if each in live]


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
