"""The derivative of a traced loop: another loop, in the other direction, through the graph of one step.

Every value that this graph recorded is stacked over the steps, and the compiler drops the stacks that nothing reads.
They are results of the loop like any other, so the reverse loop can itself be differentiated.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tinygrad_lite.autograd import engine
from tinygrad_lite.autograd.discarding import CLEARERS, DISCARDING
from tinygrad_lite.autograd.graph import Node, ancestry, leaf
from tinygrad_lite.autograd.operands import PYTHON_NUMBERS
from tinygrad_lite.autograd.singularities import guarded, singular_leaves
from tinygrad_lite.autograd.tensor import Tensor, wrap
from tinygrad_lite.ops.primitive import DeferredGradient, Primitive, Shape, Value, sum_by_key
from tinygrad_lite.state import Loop, read

# A result of a loop: the number of a final carry, or the key of a stacked value.
type Place = int | tuple[int, Node | None]
_NOTHING = np.zeros(())  # The loop's own node needs a value, although only its results have any.


class Variable(NamedTuple):
    """What a Tensor consists of."""

    value: Value
    node: Node | None

    @property
    def key(self) -> tuple[int, Node | None]:
        return id(self.value), self.node

    def tensor(self) -> Tensor | None:
        return None if self.value is None else wrap(self.value, self.node)


class Body:
    """The graph of one step, from `carries` and `rows` to `following` and `outputs`. Its nodes are younger than `mark`.

    It is cut loose from the graph outside: a leaf takes the place of each node that it captured from there.
    """

    def __init__(
        self,
        loop: Loop,
        mark: Node,
        carries: list[Variable],
        rows: list[Variable],
        following: list[Variable],
        outputs: list[Variable],
        reverse: bool,
        scan: Callable[..., Any],
    ) -> None:
        self._loop, self._mark, self._reverse, self._scan = loop, mark, reverse, scan
        self._carries, self._rows = [each.node for each in carries], [each.node for each in rows]
        self._captured: dict[Node, Variable] = {}
        self._following, self._outputs = list(map(self._inside, following)), list(map(self._inside, outputs))
        varying = [each for each in self._recorded() if loop.varies(each.value)]
        self._stacked = {each.key: each for each in self._outputs + varying if each.value is not None}
        nodes = ancestry(*[each.node for each in self._following + self._outputs if each.node])
        self.discards = any(node.primitive in DISCARDING for node in nodes)
        self._stacks = {key: loop.stack(each.value) for key, each in self._stacked.items()}

    def link(self, start: list[Variable], stacks: list[Variable], finals: list[Value]) -> list[list[Variable]]:
        """The final carries and the stacked outputs, as results of a node for the whole loop."""
        operands = [*start, *stacks, *[Variable(each.value, node) for node, each in self._captured.items()]]
        values, parents = [each.value for each in operands], [each.node for each in operands]
        primitive = _DISCARDING_LOOP if self.discards else _LOOP
        whole = Node(primitive, [0 if v is None else v for v in values], {"body": self}, parents, _NOTHING)
        anchor = whole if any(parents) else None
        carry = [_result(self._following[n].node and anchor, n, value) for n, value in enumerate(finals)]
        return [carry, [_result(each.node and anchor, each.key, self._stacks.get(each.key)) for each in self._outputs]]

    def pull(self, gradients: dict[Place, Value], whole: Value, *operands: Value) -> list[Value]:
        """The gradient of each operand of the loop's node, given those of its results."""
        anchor = whole._node if isinstance(whole, Tensor) else None
        residuals = {key: _result(key[1] and anchor, key, stack).tensor() for key, stack in self._stacks.items()}
        leaves = [each.node for each in self._captured.values()]
        captured = dict(zip(leaves, operands[len(operands) - len(leaves) :], strict=True))
        carried = {n: gradients.get(n, _zeros(operands[n])) for n in self._live(gradients)}
        by_step = {key: gradient for key, gradient in gradients.items() if not isinstance(key, int)}
        # The tracer watches all that the step can reach, so that must not include the loop itself.
        before, after, wanted = self._carries, [each.node for each in self._following], (self._rows, leaves)
        discards, is_recorded = self.discards, anchor is not None

        def step(carried: dict[int, Any], rows: tuple[dict[Any, Any], dict[Any, Any]]) -> tuple[Any, Any]:
            def lift(value: Value, node: Node | None) -> Value:
                known = rows[0].get((id(value), node), captured.get(node, value))
                return known if isinstance(known, Tensor) or type(known) in PYTHON_NUMBERS else wrap(known)

            seeds = [(after[n], gradient) for n, gradient in carried.items()]
            seeds += [(key[1], gradient) for key, gradient in rows[1].items()]
            roots = sum_by_key(seeds)
            singular = singular_leaves(list(roots), lift=lift) if is_recorded else {}
            found: dict[Any, Value] = guarded(engine.propagate(roots, lift=lift, discards=discards), singular)
            earlier = {n: found.get(before[n], _zeros(g)) for n, g in carried.items()}
            return earlier, [[found.get(node) for node in nodes] for nodes in wanted]

        xs = residuals, by_step
        first, (by_row, by_capture) = self._scan(step, carried, xs, self._loop.length, not self._reverse)
        summed = [None if each is None else each.sum(axis=0) for each in by_capture]
        shares = [*map(first.get, range(len(self._carries))), *by_row, *summed]
        return [each if each is None or isinstance(whole, Tensor) else read(each) for each in shares]

    def _inside(self, variable: Variable) -> Variable:
        node = variable.node
        if node is None or node in self._carries or node in self._rows:
            return variable
        if node.age < self._mark.age and self._loop.varies(variable.value):
            return variable
        if node not in self._captured:
            self._captured[node] = Variable(variable.value, leaf())
        return Variable(variable.value, self._captured[node].node)

    def _recorded(self) -> list[Variable]:
        """Every result and operand in the graph, which is cut loose on the way."""
        stack, seen, found = [each.node for each in self._following + self._outputs], set(), []
        while stack:
            if (node := stack.pop()) is not None and node not in seen and node.parents:
                seen.add(node)
                operands = list(map(self._inside, map(Variable, node.operands, node.parents)))
                node.parents = [each.node for each in operands]
                found += [Variable(node.result, node), *operands]
                stack += node.parents
        return found

    def _live(self, gradients: dict[Place, Value]) -> list[int]:
        """The carries that a gradient reaches at some step. What feeds only the others gets None, and not zeros."""
        roots = [key[1] for key in gradients if not isinstance(key, int)]
        live = {key for key in gradients if isinstance(key, int)}
        while True:
            reached = set(ancestry(*filter(None, roots + [self._following[n].node for n in live])))
            if not (more := {n for n, node in enumerate(self._carries) if node in reached} - live):
                return sorted(live)
            live |= more


def _zeros(like: Value) -> Value:
    return np.broadcast_to(np.zeros((), like.dtype), like.shape)


def _by_place(parts: Sequence[DeferredGradient], shape: Shape) -> dict[Place, Value]:
    return sum_by_key((part.location, part.value) for part in parts)


def _result(loop: Node | None, place: Place, value: Value) -> Variable:
    return Variable(value, loop and Node(_RESULT, [_NOTHING], {"place": place}, [loop], value))


def _after_discarding(*values: Value, body: Body) -> tuple[Value, ...]:
    body.discards = True
    return values


# Their nodes are made by hand, because a loop has many results, so they are never called.
_LOOP, _DISCARDING_LOOP = [
    Primitive("scan", id, joint_derivative=lambda *values, body: body.pull(*values), listed=False) for _ in range(2)
]
CLEARERS[_LOOP] = _after_discarding
DISCARDING.add(_DISCARDING_LOOP)
_RESULT = Primitive("scan result", id, lambda g, y, loop, place: DeferredGradient(_by_place, g, place), listed=False)
