"""Traces the body of a loop or a branch once, to stand for every time that it runs."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tinygrad_lite import trees
from tinygrad_lite.autograd.control.leaves import is_float, type_of
from tinygrad_lite.autograd.graph import Node, leaf
from tinygrad_lite.autograd.logits import LOST
from tinygrad_lite.autograd.modes import recording
from tinygrad_lite.autograd.presence import as_maybe
from tinygrad_lite.autograd.tensor import Tensor, wrap
from tinygrad_lite.errors import TraceError, user_line
from tinygrad_lite.ops.primitive import Value, as_number
from tinygrad_lite.state import Cell, Maybe, RegionBuilder, Tracer, Trips, active_tracer, read, tracing, write

# `(carry, x) -> (carry, y)`, on trees of Tensors.
type Step = Callable[[Any, Any], tuple[Any, Any]]


class NotInvariant(TraceError):
    """One trace of a body cannot stand for every run of it. A scan is then unrolled."""

    def __init__(self, trips: Trips, reason: str) -> None:
        name = "A branch of cond" if trips.kind == "cond" else "The body of while_loop"
        super().__init__(f"{name} {reason}\n  at {user_line()}")
        self.trips = trips


class Variable(NamedTuple):
    """What a Tensor consists of."""

    value: Value
    node: Node | None

    @classmethod
    def of(cls, value: Value) -> Variable:
        if not isinstance(value, Tensor):
            return cls(value, None)
        return cls(read(value), value._node if recording.get() else None)

    @property
    def key(self) -> tuple[int, Node | None]:
        return id(self.value), self.node

    def like(self, template: Value) -> Value:
        """As a Tensor if `template` is one."""
        if not isinstance(template, Tensor):
            return as_number(self.value) if is_float(template) else self.value
        tensor = wrap(*self)
        if template._logits is not None:
            tensor._remember_logits(LOST, tensor)
        return tensor


class Leaves(NamedTuple):
    """A tree, taken apart."""

    templates: list[Value]
    structure: trees.Structure
    variables: list[Variable]

    @classmethod
    def of(cls, tree: Any) -> Leaves:
        leaves, structure = trees.flatten(tree)
        return cls(leaves, structure, list(map(Variable.of, leaves)))

    def rebuilt(self, variables: list[Variable]) -> Any:
        """The same tree with other leaves."""
        return trees.unflatten(self.structure, map(Variable.like, variables, self.templates))


def trace_body(step: Step, carry: Any, xs: Any, trips: Trips, is_pure: bool) -> Trace | None:
    """The closed region of a body, with its effects on cells applied. None, with nothing done, outside a trace.

    Which cells a loop changes, and which carries come to need a gradient, shows only when its body runs. So the body is
    traced again until those reach a fixed point. Unless it `is_pure`, it is watched for changes to Python values.
    """
    tracer, start, stacks = active_tracer.get(), Leaves.of(carry), Leaves.of(xs)
    cells: dict[Cell, Value] = {}
    needs_gradient = [each.node is not None for each in start.variables]
    while tracer is not None and (region := tracer.open_region(trips)) is not None:
        try:
            trace = Trace(tracer, region, start, stacks, needs_gradient, cells)
            if is_pure:
                trace.run(step)
            elif effect := tracer.run_pure(step, partial(trace.run, step)):
                raise NotInvariant(trips, effect)
            changed = trace.changed_cells()
        except BaseException:
            region.abandon()
            raise
        needed = [was or each.node is not None for was, each in zip(needs_gradient, trace.following, strict=True)]
        if trips.kind == "cond" or (_forms(changed) == _forms(cells) and needed == needs_gradient):
            trace.close(changed)
            return trace
        region.abandon()
        cells, needs_gradient = changed, needed
    return None


def dry_run[Result](function: Callable[[], Result]) -> Result:
    """Call a function only for the types of its results. Its changes to cells, and its traced checks, are dropped."""
    tracer = active_tracer.get()
    region = tracer and tracer.open_region(Trips("cond", np.False_))
    try:
        with tracing(_Overlay(tracer)), np.errstate(all="ignore"):
            return function()
    finally:
        if region:
            region.abandon()


class _Overlay(Tracer):
    """Keeps the writes to cells to itself."""

    is_in_region = True

    def __init__(self, outer: Tracer | None) -> None:
        self._outer = outer
        self._values: dict[Cell, Value] = {}

    def read(self, cell: Cell) -> Value:
        if cell in self._values:
            return self._values[cell]
        with tracing(self._outer):
            return read(cell)

    def write(self, cell: Cell, value: Value) -> None:
        self._values[cell] = value

    def open_region(self, trips: Trips) -> RegionBuilder | None:
        return None if self._outer is None else self._outer.open_region(trips)

    def run_pure(self, body: Callable[..., Any], run: Callable[[], object]) -> str | None:
        assert self._outer is not None
        return self._outer.run_pure(body, run)


class Trace(_Overlay):
    """One run of a body, from `carries` and `rows` to `following` and `outputs`. Its nodes are younger than `mark`."""

    def __init__(
        self,
        outer: Tracer,
        region: RegionBuilder,
        start: Leaves,
        stacks: Leaves,
        needs_gradient: list[bool],
        cells: dict[Cell, Value],
    ) -> None:
        super().__init__(outer)
        self.region, self.start, self.stacks, self._cells = region, start, stacks, cells
        self.is_in_dynamic_region = outer.is_in_dynamic_region or region.trips.kind != "scan"
        self.carries = [_stand_in(region.carry, *pair) for pair in zip(start.variables, needs_gradient, strict=True)]
        self.rows = [_stand_in(region.row, each, each.node is not None) for each in stacks.variables]
        self._carried_cells = {cell: trees.map_leaves(region.carry, value) for cell, value in cells.items()}
        self._values |= self._carried_cells
        self.mark = leaf()

    def run(self, step: Step) -> None:
        with tracing(self):
            carry, y = step(self.start.rebuilt(self.carries), self.stacks.rebuilt(self.rows))
            following, self.outputs = Leaves.of(carry), Leaves.of(y)
        self.following = following.variables
        for before, after in zip(self.start.templates, following.templates, strict=True):
            self._check_type("its carry", before, after)
            if any(isinstance(each, Tensor) and each._logits and each._logits.kind != LOST for each in (before, after)):
                raise NotInvariant(self.region.trips, "carries probabilities with their logits.")
        if any(each.node is not None and each.node.sink in self._values for each in self.carries + self.rows):
            raise NotInvariant(
                self.region.trips, "calls backward() on what earlier iterations computed. Call detach() on the carry."
            )

    def changed_cells(self) -> dict[Cell, Value]:
        """The cells that the body writes, with their values before the region."""
        changed = {}
        for cell, after in self._values.items():
            before = self._cells[cell] if cell in self._cells else read(cell)
            if before is None and after is None:
                continue
            is_dynamic = self.region.trips.kind != "scan"
            if Maybe in (type(before), type(after)) or (is_dynamic and (before is None or after is None)):
                before = as_maybe(before, like=after)
            else:
                self._check_type("a Tensor", before, after)
            changed[cell] = before
        return changed

    def close(self, cells: dict[Cell, Value]) -> None:
        """End the region. That sets the `cells`, and `finals`."""
        carried = [self._carried_cells.get(cell, before) for cell, before in cells.items()]
        after = [
            as_maybe(self._values[cell], like=before) if type(before) is Maybe else self._values[cell]
            for cell, before in cells.items()
        ]
        leaves, structure = trees.flatten(carried)
        pairs = [(now.value, then.value) for now, then in zip(self.carries, self.following, strict=True)]
        pairs += zip(leaves, trees.flatten(after)[0], strict=True)
        finals = iter(self.region.close([pair for pair in pairs if pair[0] is not None]))
        self.finals = [None if each.value is None else next(finals) for each in self.carries]
        for cell, value in zip(cells, trees.unflatten(structure, finals), strict=True):
            write(cell, value)

    def _check_type(self, role: str, before: Value, after: Value) -> None:
        if (old := type_of(before)) != (new := type_of(after)):
            reason = (
                f"changes {role} from {old} to {new}, but compiled code needs one shape and dtype. Start with that."
            )
            raise NotInvariant(self.region.trips, reason)


def _stand_in(make: Callable[[Value], Value], outside: Variable, needs_gradient: bool) -> Variable:
    # The leaf has a sink, so that a backward() within the body that reaches it is noticed.
    return Variable(None if outside.value is None else make(outside.value), leaf(Cell()) if needs_gradient else None)


def _forms(cells: dict[Cell, Value]) -> dict[Cell, bool]:
    return {cell: type(value) is Maybe for cell, value in cells.items()}
