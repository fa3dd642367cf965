"""Finds kernels whose parts never meet, such as those of the rows of a batch, and strings them into strands.

A thread takes a strand through all of its kernels, or all repetitions of a loop, in memory of its own. Sharing each
kernel by itself would cost a handover for each, and would keep moving arrays from core to core.
"""

import math
from collections import defaultdict
from dataclasses import replace

from tinygrad_lite.compiler import costs
from tinygrad_lite.compiler.cuts import Strand, cut
from tinygrad_lite.compiler.fuse import dependencies
from tinygrad_lite.compiler.kernels import Access, Buffer, Kernel, Repeat, Step, map_accesses
from tinygrad_lite.compiler.layouts import memory_order
from tinygrad_lite.compiler.partition import options, partition
from tinygrad_lite.compiler.target import Target

# Each strand of a loop reads the weights for itself, so more than two are made only of many rows.
FEWEST_ROWS, _AMPLE_ROWS = 4, 32
# The cycles of work for each strand: in the whole program, and at one handover.
FEWEST_CYCLES, _MOST_CYCLES, _WORTH_A_HANDOVER = 25_000, 500_000, 3_000
# A kernel of fewer points joins strands that it depends on, but starts none.
_SMALLEST_START = 4096


def stranded(steps: list[Step], target: Target) -> list[Step]:
    """The steps, with a `Repeat` of several parts for each loop and each run of kernels that is worth cutting."""
    steps = [_stranded_loop(step, target) if isinstance(step, Repeat) else step for step in steps]
    cycles = _cycles([step for step in steps if isinstance(step, Kernel)], target)
    parts = next((count for count in (4, 2) if count <= min(target.cores, cycles / FEWEST_CYCLES)), 1)
    # Long kernels gain more from having every core than they lose to handovers.
    if parts > 1 and (parts == target.cores or cycles < parts * _MOST_CYCLES):
        steps = _Grouping(steps, parts, target).steps
    return _with_own_memory(steps)


def _cycles(kernels: list[Kernel], target: Target) -> float:
    return sum(costs.cheapest(kernel.coalesced(), target).cycles for kernel in kernels)


def _stranded_loop(repeat: Repeat, target: Target) -> Repeat:
    kernels = repeat.steps
    if not kernels or not all(isinstance(each, Kernel) and each.shape for each in kernels):
        return repeat
    axes = [memory_order(kernel.result.strides)[0] for kernel in kernels]
    rows = min(kernel.shape[axis] for kernel, axis in zip(kernels, axes, strict=True))
    parts = next((n for n in (8, 4) if n <= target.cores and rows % n == 0 and rows >= n * _AMPLE_ROWS), 2)
    if rows < parts * FEWEST_ROWS or repeat.count * _cycles(kernels, target) < 2 * parts * FEWEST_CYCLES:
        return repeat
    strand = Strand()
    if all(strand.take(cut(kernel, axis, parts)) for kernel, axis in zip(kernels, axes, strict=True)):
        return Repeat(repeat.count, strand.kernels, parts, strand.shifts, strand.straying)
    return repeat


class _Grouping:
    """Reorders steps so that as many kernels as possible are in each set of strands."""

    def __init__(self, steps: list[Step], parts: int, target: Target) -> None:
        self.steps: list[Step] = []
        self._parts, self._target, self._needs = parts, target, dependencies(steps)
        self._waiting, self._cuts = dict(enumerate(steps)), partition(steps, parts)
        while self._waiting:
            self._add_loners()
            self._add_strands()

    def _add_loners(self) -> None:
        """Take the steps that are ready and would start no strand, since others may be waiting for them."""
        for number in list(self._waiting):
            cut = self._cuts[number]
            is_small = cut is None or math.prod(cut.part.shape + cut.part.reduced) * self._parts < _SMALLEST_START
            if is_small and self._waiting.keys().isdisjoint(self._needs[number]):
                self.steps.append(self._waiting.pop(number))

    def _add_strands(self) -> None:
        strand, taken, finished = Strand(), {}, set[int]()
        for number in self._waiting:
            cut = self._cuts[number]
            if self._waiting.keys().isdisjoint(self._needs[number] - finished) and cut and strand.take(cut):
                taken[number] = cut.total
                if cut.total is None:
                    finished.add(number)
        if not taken or _cycles(strand.kernels, self._target) < _WORTH_A_HANDOVER:
            self.steps += map(self._waiting.pop, taken)
            return
        self.steps.append(Repeat(1, strand.kernels, self._parts, strand.shifts, strand.straying))
        for number, total in taken.items():
            if total is None:
                del self._waiting[number]
            else:
                self._waiting[number] = total
                self._cuts[number] = next((each for each in options(total, self._parts) if not each.total), None)


def _with_own_memory(steps: list[Step]) -> list[Step]:
    """A temporary buffer that strands always divide alike becomes a smaller one for each of them."""
    divisions: dict[Buffer, set[tuple[int, int] | None]] = defaultdict(set)
    for step in steps:
        for buffer in step.reads + step.writes:
            divisions[buffer].add(_division(buffer, step))
    own: dict[Buffer, Buffer] = {}
    for buffer, (division, *others) in divisions.items():
        if division is not None and not others and buffer.copies == 1:
            shift, parts = division
            own[buffer] = replace(buffer, size=math.ceil(buffer.size / (shift * parts)) * shift, copies=parts)
    return [_moved_to(own, step) if isinstance(step, Repeat) and step.parts > 1 else step for step in steps]


def _division(buffer: Buffer, step: Step) -> tuple[int, int] | None:
    if not isinstance(step, Repeat) or step.parts == 1 or buffer in step.straying or buffer.slot is not None:
        return None
    return step.shifts[buffer], step.parts


def _moved_to(own: dict[Buffer, Buffer], repeat: Repeat) -> Repeat:
    def moved(access: Access) -> Access:
        if access.buffer not in own:
            return access
        shift = repeat.shifts[access.buffer]
        period = shift * repeat.parts
        strides = tuple([stride if stride % period else stride // repeat.parts for stride in access.strides])
        offset = access.offset // period * shift + access.offset % period
        return Access(own[access.buffer], offset, strides, access.drift // repeat.parts)

    steps = [replace(k, terms=map_accesses(k.terms, moved), body=map_accesses(k.body, moved)) for k in repeat.steps]
    return replace(repeat, steps=steps, shifts={b: shift for b, shift in repeat.shifts.items() if b not in own})
