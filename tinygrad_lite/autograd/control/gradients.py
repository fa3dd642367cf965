"""The VJP of a traced region: another region, which runs backward through the graph of one iteration.

Every value that this graph recorded is stacked over the iterations as a residual, and the compiler drops the stacks
that nothing reads. They are results of the region like any other, so the backward region can be differentiated too.
"""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from tinygrad_lite.autograd import engine, presence
from tinygrad_lite.autograd.control.tracing import Step, Trace, Variable, trace_body
from tinygrad_lite.autograd.discarding import DISCARDING, SANITIZERS
from tinygrad_lite.autograd.graph import Node, ancestry, leaf, oldest_first
from tinygrad_lite.autograd.modes import no_grad, recording
from tinygrad_lite.autograd.operands import PYTHON_NUMBERS
from tinygrad_lite.autograd.results import NO_VALUE, Results, project
from tinygrad_lite.autograd.singularities import Lift, guarded, singular_leaves
from tinygrad_lite.autograd.tensor import Tensor, wrap
from tinygrad_lite.ops.primitive import Operand, Primitive, Value, sum_by_key
from tinygrad_lite.state import Trips, read

# A result of a region is named by the number of a final carry, or by the `Variable.key` of a stacked value.
type ByResult = dict[Any, Value]
_COUNT = "trip count"


def run_region(step: Step, carry: Any, xs: Any, trips: Trips, is_pure: bool = False) -> tuple[Any, Any] | None:
    """The last carry and the stacked outputs of a region, with gradients. None, with nothing done, outside a trace."""
    if (trace := trace_body(step, carry, xs, trips, is_pure)) is None:
        return None
    body = _Body(trace)
    operands = [*trace.start.variables, *trace.stacks.variables, *body.captured]
    values, parents = [0 if each.value is None else each.value for each in operands], [each.node for each in operands]
    primitive = _discarding_region_p if body.discards or trips.kind != "scan" else _region_p
    node = Node(primitive, values, {"body": body}, parents, body.residuals) if any(parents) else None

    def result(inside: Variable, name: Hashable, value: Value) -> Variable:
        return Variable(value, inside.node and project(node, name, value))

    # If the body may never run, a final carry may be the initial one, and needs a gradient whenever that does.
    pairs = zip(body.following, trace.carries, strict=True)
    sources = [following if following.node or trips.kind == "scan" else carried for following, carried in pairs]
    finals = list(map(result, sources, range(len(trace.finals)), trace.finals))
    stacks = [
        result(each, each.key, None if each.value is None else trace.region.stack(each.value)) for each in body.outputs
    ]
    return trace.start.rebuilt(finals), trace.outputs.rebuilt(stacks)


class _Body:
    """The autograd graph of one iteration, closure-converted: what it uses from outside is an operand of the region."""

    def __init__(self, trace: Trace) -> None:
        self._region, self._mark = trace.region, trace.mark
        self._carries, self._rows = [each.node for each in trace.carries], [each.node for each in trace.rows]
        self._inside = {*self._carries, *self._rows} - {None}
        self.captured: list[Variable] = []
        self._stand_ins: dict[Hashable, Variable] = {}  # What takes the place of each captured value.
        self._inner_results: dict[Node | None, dict[Hashable, Variable]] = {}  # Those of each node with several.

        nodes = self._find_inside([each.node for each in trace.following + trace.outputs.variables])
        used = [each for node in nodes for each in self._convert(node)]
        self.following, self.outputs = (list(map(self._local, v)) for v in (trace.following, trace.outputs.variables))
        varying = [each for each in used if self._is_inside(each) or self._region.varies(each.value)]
        self.residuals = Results({v.key: self._region.stack(v.value) for v in varying if v.value is not NO_VALUE})
        self.residuals[_COUNT] = self._region.trips.count
        self._used = used  # Their ids are keys, so they must stay alive.
        self.discards = any(node.primitive in DISCARDING for node in nodes)
        inner_bodies = [node.options["body"] for node in nodes if node.primitive in (_region_p, _discarding_region_p)]
        self.is_dynamic: bool = self._region.trips.kind != "scan" or any(body.is_dynamic for body in inner_bodies)

    def vjp(self, cotangents: ByResult, residuals: Results, *operands: Value) -> list[Value]:
        """The cotangent of each operand of the region, given those of its results."""
        tensors = [each for each in (*residuals.values(), *operands) if isinstance(each, Tensor)]
        is_recorded = recording.get() and any(each._node for each in tensors)
        reached, first_captured = self._reached(cotangents), len(self._carries) + len(self._rows)
        carried = [n for n, node in enumerate(self._carries) if n in cotangents or node in reached]
        captured = [n for n, node in enumerate(self._leaves) if n >= first_captured and node in reached]
        # A scan stacks the cotangents of captured values, and the compiler finds the best way to add them up.
        summed = [] if self._region.trips.kind == "scan" else captured
        stacked = [n for n in (*range(len(self._carries), first_captured), *captured) if n not in summed]

        def step(carry: ByResult, rows: ByResult, lift: Lift) -> tuple[ByResult, ByResult]:
            seeds = [(self.following[n].node, carry[n]) for n in carried] + [(key[1], rows[key]) for key in rows]
            roots = sum_by_key(seeds)
            curved = [root for root, cotangent in roots.items() if cotangent.requires_grad]
            singular = singular_leaves(list(roots), lift=lift, curved=curved) if is_recorded else {}
            by_leaf = guarded(engine.propagate(roots, lift=lift, discards=self.discards), singular)
            found = {n: _as_tensor(by_leaf[node]) for n, node in enumerate(self._leaves) if node in by_leaf}
            earlier = {n: found.get(n, _zeros(carry[n])) for n in carried}
            earlier |= {n: carry[n] + found[n] if n in found else carry[n] for n in summed}
            return earlier, {n: found[n] for n in stacked if n in found}

        last = {n: _as_tensor(cotangents[n]) if n in cotangents else _zeros(operands[n]) for n in carried + summed}
        rows = {key: _as_tensor(each) for key, each in cotangents.items() if not isinstance(key, int)}
        first, stacks = self._run_backward(step, last, rows, residuals, operands)
        found = first | {n: stack.sum(axis=0) if n in captured else stack for n, stack in stacks.items()}
        return [None if n not in found else found[n] if tensors else read(found[n]) for n in range(len(operands))]

    def presence(self, flags: ByResult, residuals: Results, *operands: Value) -> list[Value]:
        """Whether an eager backward pass would reach each operand, given whether it reaches each result."""

        def earlier(later: list[Value], lift: Lift | None = None) -> list[Value]:
            seeds = [(each.node, flag) for each, flag in zip(self.following, later, strict=False)]
            found = presence.propagate(seeds + [(key[1], flags[key]) for key in flags if type(key) is not int], lift)
            before = [False] * len(self._carries) + later[len(self._carries) :]
            return [presence.either(a, found.get(b, False)) for a, b in zip(before, self._leaves, strict=True)]

        def step(carry: list[Tensor], _: None, lift: Lift) -> tuple[list[Tensor], None]:
            return list(map(_flag, earlier(list(map(read, carry)), lift))), None

        last = [flags.get(n, False) for n in range(len(operands))]
        if not self.is_dynamic and all(type(flag) is bool for flag in flags.values()):
            return _iterated(earlier, last, self._region.trips.count)
        with no_grad():
            return list(map(read, self._run_backward(step, list(map(_flag, last)), None, residuals, operands)[0]))

    @property
    def _leaves(self) -> list[Node | None]:
        """The node within the body for each operand of the region."""
        return [*self._carries, *self._rows, *[each.node for each in self._stand_ins.values()]]

    def _run_backward(
        self,
        step: Callable[[Any, Any, Lift], Any],
        carry: Any,
        xs: Any,
        residuals: Results,
        operands: tuple[Value, ...],
    ) -> tuple[Any, Any]:
        """The iterations in reverse. `step` also gets a function that looks up the values that the body recorded."""
        stacks = {key: _as_tensor(each) for key, each in residuals.items() if key != _COUNT}
        keys = [each.key for each in self._stand_ins.values()]
        captured = dict(zip(keys, operands[len(operands) - len(keys) :], strict=True))

        def step_with_values(carry: Any, rows: tuple[Any, Any]) -> Any:
            known = captured | rows[0]

            def lift(value: Value, node: Node | None) -> Value:
                if type(value) is Results:
                    return Results({name: lift(*each) for name, each in self._inner_results[node].items()})
                value = known.get((id(value), node), value)
                return value if type(value) in PYTHON_NUMBERS else _as_tensor(value)

            return step(carry, rows[1], lift)

        count, trips = residuals[_COUNT], self._region.trips
        trips = trips._replace(count=read(count) if isinstance(count, Tensor) else count, reverse=not trips.reverse)
        result = run_region(step_with_values, carry, (stacks, xs), trips, is_pure=True)
        assert result is not None
        return result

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
        return node in self._inside or (node is not None and node.age < self._mark.age and self._region.varies(value))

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
        varies = self._region.varies(value)
        if self._is_inside(variable) or (node is None and (varies or not isinstance(value, Operand))):
            return variable
        if variable.key not in self._stand_ins:
            self._stand_ins[variable.key] = Variable(value, node and leaf())
            # A parameter that the body assigns to has a value of its own at each iteration, and none outside.
            self.captured.append(Variable(read(_zeros(value)), node) if varies else variable)
        return self._stand_ins[variable.key]

    def _reached(self, cotangents: ByResult) -> set[Node]:
        """The nodes that a cotangent reaches at some iteration. The other operands get None, and not zeros."""
        roots = {self.following[key].node if isinstance(key, int) else key[1] for key in cotangents}
        while True:
            reached = set(ancestry(*filter(None, roots)))
            more = {each.node for each, carry in zip(self.following, self._carries, strict=True) if carry in reached}
            if more <= roots:
                return reached
            roots |= more


def _iterated[State](function: Callable[[State], State], state: State, count: int) -> State:
    """A function applied `count` times, but called only until its results start to repeat."""
    seen: list[State] = []
    while len(seen) < count:
        if state in seen:
            cycle = seen[seen.index(state) :]
            return cycle[(count - len(seen)) % len(cycle)]
        seen.append(state)
        state = function(state)
    return state


def _as_tensor(value: Value) -> Tensor:
    return value if isinstance(value, Tensor) else wrap(value)


def _zeros(like: Value) -> Tensor:
    return wrap(np.broadcast_to(np.zeros((), like.dtype), like.shape))


def _flag(value: Value) -> Tensor:
    return wrap(np.bool_(value) if type(value) is bool else value)


def _after_discarding(*values: Value, body: _Body) -> tuple[Value, ...]:
    body.discards = True
    return values


# Their nodes are made by `run_region`, so they are never called. A region that may not run discards its operands.
_region_p, _discarding_region_p = [
    Primitive("region", id, joint_vjp=lambda *values, body: body.vjp(*values), listed=False) for _ in range(2)
]
SANITIZERS[_region_p] = SANITIZERS[_discarding_region_p] = _after_discarding
presence.RULES[_region_p] = presence.RULES[_discarding_region_p] = lambda *values, body: body.presence(*values)
DISCARDING.add(_discarding_region_p)
