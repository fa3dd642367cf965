"""Traces one step of a `scan` to stand for all of them, if they all do the same."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tinygrad_lite import trees
from tinygrad_lite.autograd.graph import leaf
from tinygrad_lite.autograd.loop_gradients import Body, Variable
from tinygrad_lite.autograd.modes import recording
from tinygrad_lite.autograd.tensor import Tensor, wrap
from tinygrad_lite.ops.primitive import Value
from tinygrad_lite.state import Cell, Loop, Tracer, active_tracer, read, tracing, write

type Step = Callable[[Any, Any], tuple[Any, Any]]


def trace_loop(
    step: Step, carry: Any, xs: Any, length: int, reverse: bool, scan: Callable[..., Any]
) -> tuple[Any, Any] | None:
    """The last carry and the stacked outputs. None, with nothing done, if the next step has to be taken on its own.

    Which cells the step changes, and which carries come to need a gradient, shows only when it runs. So it is traced
    again until it brings no news.
    """
    tracer = active_tracer.get()
    cells: list[Cell] = []
    graded = [_variable(each).node is not None for each in trees.flatten(carry)[0]]
    while tracer is not None and (loop := tracer.loop(length, reverse)) is not None:
        trial = _Trial(tracer, loop, cells)
        if not (tracer.rehearse(step, partial(trial.run, step, carry, graded, xs)) and trial.is_regular()):
            loop.abandon()
            break
        written = [cell for cell, value in trial.values.items() if value is not None]
        needed = [was or each.node is not None for was, each in zip(graded, trial.following, strict=True)]
        if len(written) == len(cells) and needed == graded:
            return trial.finish(reverse, scan)
        loop.abandon()
        cells, graded = written, needed
    return None


class _Trial(Tracer):
    """One traced step. It stands in for the cells, so that it can be abandoned. A loop within it is unrolled."""

    def __init__(self, outer: Tracer, loop: Loop, cells: list[Cell]) -> None:
        self._outer, self._loop = outer, loop
        self._carried = {cell: loop.carry(read(cell)) for cell in cells}
        self.values = dict(self._carried)

    def read(self, cell: Cell) -> Value:
        if cell in self.values:
            return self.values[cell]
        with tracing(self._outer):
            return read(cell)

    def write(self, cell: Cell, value: Value) -> None:
        self.values[cell] = value

    def run(self, step: Step, carry: Any, graded: list[bool], xs: Any) -> None:
        (start, self._carry_form), (stacks, row_form) = trees.flatten(carry), trees.flatten(xs)
        self._start, self._stacks = list(map(_variable, start)), list(map(_variable, stacks))
        self._carries = [_stand_in(self._loop.carry, *pair) for pair in zip(self._start, graded, strict=True)]
        self._rows = [_stand_in(self._loop.row, stack, stack.node is not None) for stack in self._stacks]
        self._mark = leaf()
        with tracing(self):
            carry = trees.unflatten(self._carry_form, map(_like, start, self._carries))
            carry, y = step(carry, trees.unflatten(row_form, map(_like, stacks, self._rows)))
            following, (outputs, self._output_form) = trees.flatten(carry)[0], trees.flatten(y)
            self.following, self._outputs = list(map(_variable, following)), list(map(_variable, outputs))
        self._templates = start
        self._keeps_types = list(map(_type, start)) == list(map(_type, following))
        self._has_logits = any(getattr(each, "_logits", None) for each in start + stacks + following)

    def is_regular(self) -> bool:
        """Whether the step leaves things in the form in which it found them."""
        cells_keep_types = all(_type(read(cell)) == _type(value) for cell, value in self.values.items())
        return self._keeps_types and cells_keep_types and not self._has_logits

    def finish(self, reverse: bool, scan: Callable[..., Any]) -> tuple[Any, Any]:
        pairs = [(now.value, then.value) for now, then in zip(self._carries, self.following, strict=True)]
        finals = self._loop.close([*pairs, *[(now, self.values[cell]) for cell, now in self._carried.items()]])
        for cell, value in zip(self._carried, finals[len(pairs) :], strict=True):
            write(cell, value)
        body = Body(self._loop, self._mark, self._carries, self._rows, self.following, self._outputs, reverse, scan)
        carry, outputs = body.link(self._start, self._stacks, finals[: len(pairs)])
        carry_tree = trees.unflatten(self._carry_form, map(_like, self._templates, carry))
        return carry_tree, trees.unflatten(self._output_form, [each.tensor() for each in outputs])


def _variable(value: Value) -> Variable:
    if not isinstance(value, Tensor):
        return Variable(value, None)
    return Variable(read(value), value._node if recording.get() else None)


def _stand_in(make: Callable[[Value], Value], outside: Variable, is_graded: bool) -> Variable:
    # A backward() within the step that reaches this leaf fills its cell, which marks the step as irregular.
    return Variable(None if outside.value is None else make(outside.value), leaf(Cell()) if is_graded else None)


def _like(template: Value, variable: Variable) -> Value:
    return wrap(*variable) if isinstance(template, Tensor) else variable.value


def _type(value: Value) -> object:
    if value is None:
        return None
    return isinstance(value, Tensor), np.shape(value), getattr(value, "dtype", np.dtype(float))
