"""Loops in a graph. A node belongs to a loop if it depends on its counter, so what does not is computed before it."""

from collections.abc import Sequence

import numpy as np

from tinygrad_lite.compiler.ir.graph import ADVANCE, CARRY, FINAL, ROW, STACK
from tinygrad_lite.compiler.trace import inference
from tinygrad_lite.compiler.trace.recorder import Recorder
from tinygrad_lite.compiler.trace.symbolic import Symbolic
from tinygrad_lite.ops.primitive import Value


class Loop:
    """Records a loop of `length` steps, which takes the rows of its stacks from the last one on if `reverse`."""

    def __init__(self, recorder: Recorder, length: int, reverse: bool) -> None:
        self.length, self._recorder, self._carries = length, recorder, 0
        self._counter = recorder.begin_loop(length, reverse)

    def row(self, stack: Value) -> Symbolic:
        """The row of an array that belongs to the step in hand."""
        return ROW(stack, self._recorder.handle(self._counter))  # type: ignore[no-any-return]

    def carry(self, initial: Value) -> Symbolic:
        """A value that each step hands on to the next."""
        self._carries += 1
        carried = CARRY(initial, self._recorder.handle(self._counter), number=self._carries)
        return self._recorder.handle(carried.node, weak=inference.is_weak(initial))

    def varies(self, value: Value) -> bool:
        """Whether a value changes from step to step."""
        return isinstance(value, Symbolic) and value.node.loop is self._counter

    def close(self, pairs: Sequence[tuple[Value, Value]]) -> list[Value]:
        """End the step, in which each carry becomes the value beside it. Returns what they are after the last step."""
        advanced = [None if carried is None else ADVANCE(carried, value).node for carried, value in pairs]
        self._recorder.open_loop = None
        finals = [node and FINAL(self._recorder.handle(node)).node for node in advanced]
        return [
            node and self._recorder.handle(node, carried.weak) for node, (carried, _) in zip(finals, pairs, strict=True)
        ]

    def stack(self, value: Value) -> Value:
        """A value at every step, along a new first axis."""
        if not self.varies(value):
            return np.broadcast_to(self._recorder.symbolic(value), (self.length, *value.shape))
        return STACK(value, length=self.length)

    def abandon(self) -> None:
        """Forget the loop, with the checks that it would have made."""
        self._recorder.open_loop = None
        self._recorder.discard(self._counter)
