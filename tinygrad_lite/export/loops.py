"""ONNX's Scan and Loop operators, for a body that has been translated."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tinygrad_lite.export.tapes import is_tape, padded, smallest_shape
from tinygrad_lite.export.terms import Term, apply, constant, output, result, with_depth

_INT = np.dtype(np.int64)
_FAR = np.iinfo(_INT).max


@dataclass(frozen=True)
class Carry:
    """A loop-carried value: before the loop, as the body's input, and at the body's end."""

    initial: Term
    current: Term
    following: Term


@dataclass(frozen=True)
class Loop:
    """A Scan over `length` steps or, without one, a Loop that runs while its first carry is true.

    `counter` is the body's input with the number of the step. `checks` run although no result needs them.
    """

    counter: Term
    carries: Sequence[Carry]
    checks: Sequence[Term]
    length: int | None
    reverse: bool

    def operator(self, rows: Sequence[Term]) -> Term:
        """The operator whose results are the last carries, and then a stack for each of `rows`."""
        rows = self._of_one_shape(rows)
        if self.length is None:
            return self._loop(rows)
        return self._scan(rows if rows or self.carries else [self.counter], self.length)  # It needs an output.

    def _scan(self, rows: Sequence[Term], length: int) -> Term:
        """It runs over the numbers of the steps, with which the body reads its rows."""
        return apply(
            "Scan",
            *[carry.initial for carry in self.carries],
            apply("Range", 0, length, 1),
            self._body([*[carry.current for carry in self.carries], self.counter], [], rows),
            num_scan_inputs=1,
            scan_input_directions=[int(self.reverse)],
            scan_output_directions=[int(self.reverse)] * len(rows) or None,
        )

    def _loop(self, rows: Sequence[Term]) -> Term:
        condition = self.carries[0]
        inputs = [self.counter, replace(condition.current), *[carry.current for carry in self.carries]]
        body = self._body(inputs, [condition.following], rows)
        return apply("Loop", _FAR, condition.initial, *[carry.initial for carry in self.carries], body)

    def _body(self, inputs: Sequence[Term], first: Sequence[Term], rows: Sequence[Term]) -> Term:
        outputs = map(output, [*first, *[carry.following for carry in self.carries], *rows])
        return with_depth(apply("Graph", *inputs, *outputs, *self.checks), self.counter.depth)

    def _of_one_shape(self, rows: Sequence[Term]) -> list[Term]:
        """A stack's rows must be alike, so inner loops' tapes are padded. A first run of the loop finds the longest."""
        bounds = {row: self._largest_shape(row) for row in rows if is_tape(row)}
        if bounds:
            first_run = replace(self, carries=[*self.carries, *bounds.values()]).operator([])
            shapes = {row: result(first_run, place) for place, row in enumerate(bounds, len(self.carries))}
            with_depth(apply("Graph", *shapes.values()), (self.counter.depth or 0) - 1)
        return [padded(row, shapes[row]) if row in bounds else row for row in rows]

    def _largest_shape(self, tape: Term) -> Carry:
        initial = constant(smallest_shape(tape))
        current = Term("Input", (), {}, initial.shape, _INT, depth=self.counter.depth)
        following = apply("Max", current, apply("Shape", tape))
        following.shape, following.dtype = initial.shape, _INT
        return Carry(initial, current, following)
