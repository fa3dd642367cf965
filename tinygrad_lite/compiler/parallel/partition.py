"""Chooses the axis along which each kernel is cut, so that few elements have to cross from one core to another."""

import math
from collections import defaultdict

from tinygrad_lite.compiler.ir.buffers import Buffer
from tinygrad_lite.compiler.ir.costs import footprint
from tinygrad_lite.compiler.ir.kernels import Kernel
from tinygrad_lite.compiler.ir.layouts import memory_order
from tinygrad_lite.compiler.ir.steps import HostCall, Step
from tinygrad_lite.compiler.parallel.cuts import Cut, cut

# A handover between threads takes as long as the crossing of this many elements.
_HANDOVER = 8000


def partition(steps: list[Step], parts: int) -> list[Cut | None]:
    """A cut for each step that can have one.

    At first each kernel follows what it reads, which carries the rows of a batch through the whole program. Then it
    goes its own way where that saves more than it costs, as for a large weight and few rows.
    """
    choice = _Choice(steps, parts)
    for number in range(len(steps)):
        choice.follow(number)
    for _ in range(2):  # One kernel's change can make another's worthwhile.
        for number in range(len(steps)):
            choice.improve(number)
    return choice.cuts


def options(kernel: Kernel, parts: int) -> list[Cut]:
    """The cuts that a kernel allows, starting with the slowest axis of its result."""
    axes = [*memory_order(kernel.result.strides), *range(len(kernel.shape), len(kernel.extents))]
    return [each for axis in axes if (each := cut(kernel, axis, parts))]


class _Choice:
    def __init__(self, steps: list[Step], parts: int) -> None:
        self.cuts: list[Cut | None] = [None] * len(steps)
        self._parts = parts
        self._options = [options(step, parts) if isinstance(step, Kernel) else [] for step in steps]
        self._readers: dict[Buffer, set[int]] = defaultdict(set)
        self._writers: dict[Buffer, set[int]] = defaultdict(set)
        # Nothing waits for these, as for the updates of weights, so they can all share the last handover.
        self._last = {n for n, step in enumerate(steps) if all(buffer.slot is not None for buffer in step.writes)}
        for number, step in enumerate(steps):
            for buffer in step.reads:
                self._readers[buffer].add(number)
            is_check = isinstance(step, HostCall) and step.result is None
            for buffer in [] if is_check else step.writes:
                self._writers[buffer].add(number)

    def follow(self, number: int) -> None:
        def agreement(option: Cut) -> int:
            confined = option.shifts.keys() - option.straying
            return sum(buffer.size for buffer in confined if self._arrives_with(buffer, option.shifts[buffer]))

        self.cuts[number] = max(self._options[number], key=agreement, default=None)

    def improve(self, number: int) -> None:
        if current := self.cuts[number]:  # It comes first, so that it wins a tie.
            self.cuts[number] = min(current, *self._options[number], key=lambda option: self._cost(number, option))

    def _arrives_with(self, buffer: Buffer, shift: int) -> bool:
        if not self._writers[buffer]:
            return shift * self._parts == buffer.size
        return self._shifts(buffer, self._writers[buffer]) == {shift}

    def _shifts(self, buffer: Buffer, users: set[int]) -> set[int]:
        return {each.shifts.get(buffer, 0) for user in users if (each := self.cuts[user])} - {0}

    def _cost(self, number: int, option: Cut) -> float:
        """What a cut costs while the other kernels keep theirs, in elements that cross between cores."""
        part = option.part
        cost = 0.0
        if option.total is not None:  # The sums are also stored and loaded again, which adds a half.
            cost = 1.5 * math.prod(option.total.shape) + (0 if number in self._last else _HANDOVER)
        for buffer, access in {access.buffer: access for access in part.accesses}.items():
            if buffer.copies == 1:
                size = min(footprint(access, part.extents), buffer.size)
                cost += self._cost_of_access(number, buffer, size, option.shifts[buffer])
        return cost

    def _cost_of_access(self, number: int, buffer: Buffer, size: int, shift: int) -> float:
        if not self._writers[buffer]:
            return 0 if shift else size / 8  # It stays in every cache, where it takes up room.
        is_writer = number in self._writers[buffer]
        others = (self._readers if is_writer else self._writers)[buffer] - {number}
        clashing = {other for other in others if self._shifts(buffer, {other}) - {shift}}
        if not clashing:
            return 0 if shift else size
        waiting = (clashing if is_writer else {number}) - self._last
        return size + (_HANDOVER if waiting and buffer.slot is None else 0)
