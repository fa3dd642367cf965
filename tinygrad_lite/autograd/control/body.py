"""Closure conversion of a traced body: what it uses from outside becomes an operand of its region.

Every value that the body's VJPs may need is stacked over the iterations as a residual, and the compiler drops the
stacks that nothing reads.
"""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from tinygrad_lite.autograd.control.tracing import Trace, Variable
from tinygrad_lite.autograd.discarding import DISCARDING
from tinygrad_lite.autograd.gradients import LookupLeaf
from tinygrad_lite.autograd.graph import Node, ancestry, leaf, oldest_first
from tinygrad_lite.autograd.operands import PYTHON_NUMBERS
from tinygrad_lite.autograd.results import NO_VALUE, Results, project
from tinygrad_lite.autograd.singularities import Lift
from tinygrad_lite.autograd.tensor import Tensor, lifted, wrap
from tinygrad_lite.ops.primitive import Operand, Value
from tinygrad_lite.state import read

# A result of a region is named by the number of a final carry, or by the `Variable.key` of a stacked value.
type ByResult = dict[Any, Value]
TRIP_COUNT = "trip count"


class Body:
    """The autograd graph of one iteration, from `carries`, `rows` and `captured` to `following` and `outputs`."""

    def __init__(self, trace: Trace) -> None:
        self.region, self._mark = trace.region, trace.mark
        self.carries, self.rows = [each.node for each in trace.carries], [each.node for each in trace.rows]
        self._inside = {*self.carries, *self.rows} - {None}
        self.captured: list[Variable] = []
        self._stand_ins: dict[Hashable, Variable] = {}  # What takes the place of each captured value.
        self._inner_results: dict[Node | None, dict[Hashable, Variable]] = {}  # Those of each node with several.

        nodes = self._find_inside([each.node for each in trace.following + trace.outputs.variables])
        used = [each for node in nodes for each in self._convert(node)]
        self.following, self.outputs = (list(map(self._local, v)) for v in (trace.following, trace.outputs.variables))
        varying = [each for each in used if self._is_inside(each) or self.region.varies(each.value)]
        self.residuals = Results({v.key: self.region.stack(v.value) for v in varying if v.value is not NO_VALUE})
        self.residuals[TRIP_COUNT] = self.region.trips.count
        self._used = used  # Their ids are keys, so they must stay alive.
        self.discards = any(node.primitive in DISCARDING for node in nodes)
        inner_bodies = [each for node in nodes if isinstance(each := node.options.get("body"), Body)]
        # Whether only run time tells which of its operations run.
        self.is_dynamic: bool = self.region.trips.kind != "scan" or any(body.is_dynamic for body in inner_bodies)
        self.has_while: bool = self.region.trips.kind == "while" or any(body.has_while for body in inner_bodies)
        # The presence flags of its results, from the presence pass that comes just before a VJP.
        self.flags: ByResult = {}

    @property
    def leaves(self) -> list[Node | None]:
        """The node within the body for each operand of the region."""
        return [*self.carries, *self.rows, *[each.node for each in self._stand_ins.values()]]

    @property
    def lookups(self) -> dict[int, LookupLeaf]:
        """The operands that are tables in a lookup, by their numbers."""
        captured = enumerate(self.captured, len(self.carries) + len(self.rows))
        return {number: each.node for number, each in captured if type(each.node) is LookupLeaf}

    def lifter(self, rows: dict[Hashable, Value], operands: Sequence[Value]) -> Lift:
        """For the backward region: finds a recorded value among the residuals' rows and the operands."""
        keys = [each.key for each in self._stand_ins.values()]
        known = dict(zip(keys, operands[len(operands) - len(keys) :], strict=True)) | rows

        def lift(value: Value, node: Node | None) -> Value:
            if type(value) is Results:
                return Results({name: lift(*each) for name, each in self._inner_results[node].items()})
            value = known.get((id(value), node), value)
            return value if type(value) in PYTHON_NUMBERS else lifted(value)

        return lift

    def reached(self, cotangents: ByResult) -> set[Node]:
        """The nodes that a cotangent reaches at some iteration. The other operands get None, and not zeros."""
        roots = {self.following[key].node if isinstance(key, int) else key[1] for key in cotangents}
        while True:
            reached = set(ancestry(*filter(None, roots)))
            more = {each.node for each, carry in zip(self.following, self.carries, strict=True) if carry in reached}
            if more <= roots:
                return reached
            roots |= more

    def _find_inside(self, roots: list[Node | None]) -> list[Node]:
        """The operations that belong to the body. Loop-invariant ones do not, and are differentiated once, outside."""
        young, stack = set[Node](), roots
        while stack:
            if (node := stack.pop()) is not None and node.age < self._mark.age and node not in young:
                young.add(node)
                stack += node.parents
        for node in oldest_first(young):
            variables = Variable(node.result, node), *map(Variable, node.operands, node.parents)
            if type(node.result) is Results or any(map(self._is_inside, variables)):
                self._inside.add(node)
        return [node for node in oldest_first(young) if node in self._inside]

    def _is_inside(self, variable: Variable) -> bool:
        value, node = variable
        return node in self._inside or (node is not None and node.age < self._mark.age and self.region.varies(value))

    def _convert(self, node: Node) -> list[Variable]:
        """Cut a node's edges to the outside, and return the values that its VJP may use."""
        operands = list(map(self._local, map(Variable, node.operands, node.parents)))
        node.parents = [each.node for each in operands]
        if type(node.result) is not Results:
            return [Variable(node.result, node), *operands]
        results = {name: Variable(value, project(node, name, value)) for name, value in node.result.items()}
        self._inside.update(each.node for each in results.values() if each.node)
        self._inner_results[node] = results = {name: self._local(each) for name, each in results.items()}
        return [*results.values(), *operands]

    def _local(self, variable: Variable) -> Variable:
        """A variable as the body sees it. One from outside is captured, and has a leaf in place of its node."""
        value, node = variable
        varies = self.region.varies(value)
        if self._is_inside(variable) or (node is None and (varies or not isinstance(value, Operand))):
            return variable
        if variable.key not in self._stand_ins:
            self._stand_ins[variable.key] = Variable(value, node and leaf())
            # A parameter that the body assigns to has a value of its own at each iteration, and none outside.
            self.captured.append(Variable(read(zeros_like(value)), node) if varies else variable)
        return self._stand_ins[variable.key]


def zeros_like(value: Value) -> Tensor:
    return wrap(np.broadcast_to(np.zeros((), value.dtype), value.shape))
