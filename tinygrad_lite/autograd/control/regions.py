"""A traced loop or branch as one node of the autograd graph. Its VJP is another region, which runs in reverse.

The operands of the node are the initial carries, the stacks that it reads rows from, and the captured values. Residuals
are among its results, so the backward region can itself be differentiated.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from tinygrad_lite import trees
from tinygrad_lite.autograd import engine, presence
from tinygrad_lite.autograd.control.body import TRIP_COUNT, Body, ByResult, zeros_like
from tinygrad_lite.autograd.control.tracing import Step, Variable, trace_body
from tinygrad_lite.autograd.discarding import DISCARDING, SANITIZERS
from tinygrad_lite.autograd.graph import Node
from tinygrad_lite.autograd.modes import no_grad, recording
from tinygrad_lite.autograd.results import Results, project
from tinygrad_lite.autograd.singularities import Lift, guarded, singular_leaves
from tinygrad_lite.autograd.tensor import Tensor, lifted, wrap
from tinygrad_lite.ops.primitive import Primitive, Value, sum_by_key
from tinygrad_lite.ops.rows import Rows, deferred
from tinygrad_lite.state import Trips, read

# A cotangent for some of a region's operands, by their numbers.
type ByOperand = dict[int, Value]


def run_region(step: Step, carry: Any, xs: Any, trips: Trips, is_pure: bool = False) -> tuple[Any, Any] | None:
    """The last carry and the stacked outputs of a region, with gradients. None, with nothing done, outside a trace."""
    if (trace := trace_body(step, carry, xs, trips, is_pure)) is None:
        return None
    body = Body(trace)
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


def _vjp(cotangents: ByResult, residuals: Results, *operands: Value, body: Body) -> list[Value]:
    """The cotangent of each operand of a region, given those of its results."""
    tensors = [each for each in (*residuals.values(), *operands) if isinstance(each, Tensor)]
    is_recorded = recording.get() and any(each._node for each in tensors)
    reached = body.reached(cotangents)
    needed = [n for n, node in enumerate(body.leaves) if node in reached or n in cotangents]
    carries = [n for n in needed if n < len(body.carries)]
    captured = [n for n in needed if n >= len(body.carries) + len(body.rows)]
    lookups = {n: leaf for n, leaf in body.lookups.items() if n in captured}
    # A scan stacks the cotangents of captured values, and the compiler finds the best way to add them up. Other regions
    # add them up in carries of their own. The rows of lookups are stacked wherever their number has a bound.
    totals = [n for n in captured if (body.has_while if n in lookups else body.region.trips.kind != "scan")]
    # Which rows of a sparse table count as used depends on the iterations at which eager code would reach the lookup.
    flags, body.flags = body.flags if any(leaf.gradient.is_sparse for leaf in lookups.values()) else {}, {}

    def step(state: tuple[ByOperand, list[Tensor]], rows: ByResult, lift: Lift) -> tuple[Any, ByOperand]:
        carry, later = state
        present = _iteration_presence(body, list(map(read, later)), flags, lift) if flags else [True] * len(operands)
        seeds = [(body.following[n].node, carry[n]) for n in carries] + [(key[1], rows[key]) for key in rows]
        found = _iteration_vjp(body, sum_by_key(seeds), lift, is_recorded)
        found |= {n: found[n].only_if(present[n]) for n in lookups if n in found}
        earlier = {n: found.get(n, zeros_like(carry[n])) for n in carries}
        earlier |= {n: _added(carry[n], found[n]) if n in found else carry[n] for n in totals}
        return (earlier, list(map(_flag, present[: len(later)]))), {n: v for n, v in found.items() if n not in earlier}

    last = {n: lifted(cotangents[n]) if n in cotangents else zeros_like(operands[n]) for n in carries + totals}
    last |= {n: trees.map_leaves(lifted, Rows.none(last[n].shape, last[n].dtype)) for n in totals if n in lookups}
    later = [_flag(flags.get(n, False)) for n in range(len(body.carries))] if flags else []
    rows = {key: lifted(each) for key, each in cotangents.items() if not isinstance(key, int)}
    (first, _), stacks = _run_backward(body, step, (last, later), rows, residuals, operands)
    found = first | {n: _total(each, body, residuals) if n in captured else each for n, each in stacks.items()}
    found = found if tensors else trees.map_leaves(read, found)
    return [deferred(found[n]) if n in lookups and n in found else found.get(n) for n in range(len(operands))]


def _added(total: Value, term: Value) -> Value:
    return term.added_to(total) if type(term) is Rows else total + term


def _total(stack: Value, body: Body, residuals: Results) -> Value:
    """The sum of the cotangents that the iterations have stacked."""
    if type(stack) is not Rows:
        return stack.sum(axis=0)
    if body.region.trips.kind == "cond":
        return stack.only_if(residuals[TRIP_COUNT])
    return Rows(stack.indices.reshape(-1), stack.values.reshape(stack.indices.size, *stack.values.shape[2:]))


def _iteration_vjp(body: Body, seeds: dict[Node, Tensor], lift: Lift, is_recorded: bool) -> ByOperand:
    """The backward pass through one iteration. If it `is_recorded`, it will be differentiated in turn."""
    curved = [node for node, cotangent in seeds.items() if cotangent.requires_grad]
    singular = singular_leaves(list(seeds), lift=lift, curved=curved) if is_recorded else {}
    found = engine.propagate(seeds, lift=lift, discards=body.discards)
    found |= guarded({node: each for node, each in found.items() if type(each) is not Rows}, singular)
    return {n: trees.map_leaves(lifted, found[node]) for n, node in enumerate(body.leaves) if node in found}


def _iteration_presence(body: Body, later: list[Value], flags: ByResult, lift: Lift | None) -> list[Value]:
    """Whether the backward pass through one iteration reaches each leaf, given the flags of the next carries."""
    seeds = [(each.node, flag) for each, flag in zip(body.following, later, strict=False)]
    found = presence.propagate(seeds + [(key[1], flags[key]) for key in flags if type(key) is not int], lift)
    return [found.get(node, False) for node in body.leaves]


def _presence(flags: ByResult, residuals: Results, *operands: Value, body: Body) -> list[Value]:
    """Whether an eager backward pass would reach each operand, given whether it reaches each result."""
    body.flags = flags

    def earlier(later: list[Value], lift: Lift | None = None) -> list[Value]:
        so_far = [False] * len(body.carries) + later[len(body.carries) :]
        return list(map(presence.either, so_far, _iteration_presence(body, later, flags, lift)))

    def step(carry: list[Tensor], _: None, lift: Lift) -> tuple[list[Tensor], None]:
        return list(map(_flag, earlier(list(map(read, carry)), lift))), None

    last = [flags.get(n, False) for n in range(len(operands))]
    if not body.is_dynamic and all(type(flag) is bool for flag in flags.values()):
        return _iterated(earlier, last, body.region.trips.count)
    with no_grad():
        return list(map(read, _run_backward(body, step, list(map(_flag, last)), None, residuals, operands)[0]))


def _run_backward(
    body: Body,
    step: Callable[[Any, Any, Lift], Any],
    carry: Any,
    xs: Any,
    residuals: Results,
    operands: Sequence[Value],
) -> tuple[Any, Any]:
    """The iterations in reverse. `step` also gets a function that looks up the values that the body recorded."""

    def step_with_lift(carry: Any, rows: tuple[Any, Any]) -> Any:
        return step(carry, rows[1], body.lifter(rows[0], operands))

    stacks = {key: lifted(each) for key, each in residuals.items() if key != TRIP_COUNT}
    count, trips = residuals[TRIP_COUNT], body.region.trips
    trips = trips._replace(count=read(count) if isinstance(count, Tensor) else count, reverse=not trips.reverse)
    result = run_region(step_with_lift, carry, (stacks, xs), trips, is_pure=True)
    assert result is not None
    return result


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


def _flag(value: Value) -> Tensor:
    return wrap(np.bool_(value) if type(value) is bool else value)


def _after_discarding(*values: Value, body: Body) -> tuple[Value, ...]:
    body.discards = True
    return values


# Their nodes are made by `run_region`, so they are never called. A region that may not run discards its operands.
_region_p, _discarding_region_p = [Primitive("region", id, joint_vjp=_vjp, listed=False) for _ in range(2)]
SANITIZERS[_region_p] = SANITIZERS[_discarding_region_p] = _after_discarding
presence.RULES[_region_p] = presence.RULES[_discarding_region_p] = _presence
DISCARDING.add(_discarding_region_p)
