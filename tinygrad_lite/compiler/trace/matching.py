"""Finds what corresponds to each statement of one trace in a trace of the same function at other shapes.

The graphs are walked in lockstep from their results. Comparing lists of nodes would fail whenever two constants happen
to be equal at one shape, since the recorder merges them and whatever is computed from them.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from tinygrad_lite.compiler.ir.buffers import Array
from tinygrad_lite.compiler.ir.graph import INPUT, LITERAL, Graph, Node, Statement, inputs_of
from tinygrad_lite.ops.checks import require_p

type Counterparts = dict[Statement, Statement]


class Sample(NamedTuple):
    """A graph for some shapes, with the values of the inputs that are `constants`, by their numbers."""

    graph: Graph
    constants: Mapping[int, Array]

    @property
    def variables(self) -> list[Node]:
        """The inputs that are arguments or state."""
        return [node for number, node in enumerate(self.graph.inputs) if number not in self.constants]

    def is_constant(self, node: Node) -> bool:
        """Whether a node is a constant or a literal."""
        return node.primitive is LITERAL or (node.primitive is INPUT and node.options["number"] in self.constants)

    def value_of(self, constant: Statement) -> Array:
        """The value of a constant, or the one element of a literal."""
        options = constant.options
        return np.asarray(options["value"]) if "value" in options else self.constants[options["number"]]


def match(template: Sample, sample: Sample) -> Counterparts | None:
    """For each statement of the template, the one that does the same in the sample, if the graphs are alike.

    They may differ in extents, options and constants. Several statements may have one counterpart.
    """
    found: Counterparts = {}

    def extend(ours: Iterable[Statement | None], theirs: Iterable[Statement | None]) -> None:
        pairs = list(zip(ours, theirs, strict=True))
        while pairs:
            one, other = pairs.pop()
            if one is None or other is None or one in found:
                if found.get(one) is not other or (one is None) != (other is None):  # type: ignore[arg-type]
                    raise ValueError
            elif _is_alike(one, other, template, sample):
                found[one] = other
                pairs += zip(_neighbours(one), _neighbours(other), strict=True)
            else:
                raise ValueError

    try:
        extend(template.variables, sample.variables)
        for ours, theirs in zip(_roles(template.graph), _roles(sample.graph), strict=True):
            extend(ours, theirs)
        extend(_checks(template.graph, set(found)), _checks(sample.graph, set(found.values())))
    except ValueError:
        return None
    return found


def _is_alike(one: Statement, other: Statement, template: Sample, sample: Sample) -> bool:
    if not isinstance(one, Node) or not isinstance(other, Node):
        return type(one) is type(other)
    if one.dtype != other.dtype or (one.shape != other.shape and _outline(one) != _outline(other)):
        return False
    if one.operands or other.operands:
        return one.primitive is other.primitive
    if template.is_constant(one) or sample.is_constant(other):
        return template.is_constant(one) and sample.is_constant(other)
    return bool(one.options["order"] == other.options["order"])


def _outline(node: Node) -> list[int]:
    """An axis that is empty or broadcast must be so in both graphs."""
    return [min(extent, 2) for extent in node.shape]


def _neighbours(statement: Statement) -> tuple[Statement | None, ...]:
    return statement.region if isinstance(statement, Node) else statement.parent, *inputs_of(statement)


def _roles(graph: Graph) -> list[Iterable[Node]]:
    return [graph.outputs, graph.updates, graph.updates.values(), graph.weights]


def _checks(graph: Graph, matched: set[Statement]) -> list[Node]:
    return [node for node in graph.nodes if node.primitive is require_p and node not in matched]
