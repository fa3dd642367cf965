"""Finds kernels whose parts never meet, such as those of the rows of a batch, and strings them into strands.

A thread takes a strand through all of its kernels, or all repetitions of a loop, in memory of its own. Sharing each
kernel by itself would cost a handover for each, and would keep moving arrays from core to core.
"""

import bisect
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from tinygrad_lite.compiler.ir import costs
from tinygrad_lite.compiler.ir.buffers import Access, Buffer
from tinygrad_lite.compiler.ir.kernels import Kernel
from tinygrad_lite.compiler.ir.layouts import memory_order
from tinygrad_lite.compiler.ir.steps import Loop, Parallel, Region, Step
from tinygrad_lite.compiler.ir.target import Target
from tinygrad_lite.compiler.parallel.cuts import Strand, cut
from tinygrad_lite.compiler.parallel.partition import options, partition
from tinygrad_lite.compiler.passes.fusion import dependencies

# Each strand of a loop reads the weights for itself, so more than two are made only of many rows.
FEWEST_ROWS, _AMPLE_ROWS = 4, 32
# The cycles of work for each strand: in the whole program, and at one handover.
FEWEST_CYCLES, _MOST_CYCLES, _WORTH_A_HANDOVER = 25_000, 500_000, 3_000
# A kernel of fewer points joins strands that it depends on, but starts none.
_SMALLEST_START = 4096


def stranded(steps: list[Step], target: Target) -> list[Step]:
    """The steps, with a `Repeat` of several parts for each loop and each run of kernels that is worth cutting."""
    steps = [_stranded_loop(step, target) if isinstance(step, Loop) else step for step in steps]
    cycles = _cycles([step for step in steps if isinstance(step, Kernel)], target)
    parts = next((count for count in (4, 2) if count <= min(target.cores, cycles / FEWEST_CYCLES)), 1)
    # Long kernels gain more from having every core than they lose to handovers.
    if parts > 1 and (parts == target.cores or cycles < parts * _MOST_CYCLES):
        steps = _Grouping(steps, parts, target).steps
    return _with_own_memory(steps)


def _cycles(kernels: list[Kernel], target: Target) -> float:
    return sum(costs.cheapest(kernel.coalesced(), target).cycles for kernel in kernels)


def _stranded_loop(repeat: Loop, target: Target) -> Region:
    kernels = [each for each in repeat.body if isinstance(each, Kernel) and each.shape]
    if not kernels or len(kernels) < len(repeat.body):
        return repeat
    axes = [memory_order(kernel.result.strides)[0] for kernel in kernels]
    rows = min(kernel.shape[axis] for kernel, axis in zip(kernels, axes, strict=True))
    parts = next((count for count in (8, 4) if count <= min(target.cores, rows / _AMPLE_ROWS) and rows % count == 0), 2)
    if rows < parts * FEWEST_ROWS or repeat.count * _cycles(kernels, target) < 2 * parts * FEWEST_CYCLES:
        return repeat
    strand = Strand()
    if all(strand.take(cut(kernel, axis, parts)) for kernel, axis in zip(kernels, axes, strict=True)):
        return Parallel([Loop([*strand.kernels], repeat.count)], parts, strand.shifts, strand.straying)
    return repeat


class _Agenda:
    """Goes through the numbers of the steps that are ready, in order, including any that become so on the way."""

    def __init__(self, steps: list[Step]) -> None:
        self._needs = dependencies(steps)
        self._ready = [number for number, needs in enumerate(self._needs) if not needs]
        self._followers: dict[int, list[int]] = defaultdict(list)
        for number, needs in enumerate(self._needs):
            for need in needs:
                self._followers[need].append(number)

    def __bool__(self) -> bool:
        return bool(self._ready)

    def __iter__(self) -> Iterator[int]:
        number = -1
        while (place := bisect.bisect(self._ready, number)) < len(self._ready):
            number = self._ready[place]
            yield number

    def finish(self, number: int) -> None:
        self._ready.remove(number)
        for follower in self._followers[number]:
            self._needs[follower].remove(number)
            if not self._needs[follower]:
                bisect.insort(self._ready, follower)


class _Grouping:
    """Reorders steps so that as many kernels as possible are in each set of strands."""

    def __init__(self, steps: list[Step], parts: int, target: Target) -> None:
        self.steps: list[Step] = []
        self._parts, self._target, self._agenda = parts, target, _Agenda(steps)
        self._remaining, self._cuts = list(steps), partition(steps, parts)
        while self._agenda:
            self._add_loners()
            self._add_strands()

    def _add_loners(self) -> None:
        """Take the steps that are ready and would start no strand, since others may be waiting for them."""
        for number in self._agenda:
            cut = self._cuts[number]
            if cut is None or math.prod(cut.part.extents) * self._parts < _SMALLEST_START:
                self.steps.append(self._remaining[number])
                self._agenda.finish(number)

    def _add_strands(self) -> None:
        strand, taken, totals = Strand(), list[Step](), dict[int, Kernel]()
        for number in self._agenda:
            if (cut := self._cuts[number]) and strand.take(cut):
                taken.append(self._remaining[number])
                if cut.total is None:
                    self._agenda.finish(number)
                else:
                    totals[number] = cut.total
        if taken and _cycles(strand.kernels, self._target) >= _WORTH_A_HANDOVER:
            self.steps.append(Parallel([*strand.kernels], self._parts, strand.shifts, strand.straying))
            for number, total in totals.items():  # It takes the place of its kernel, so that readers wait for it.
                self._remaining[number] = total
                self._cuts[number] = next(iter(options(total, self._parts)), None)
        else:
            self.steps += taken
            for number in totals:
                self._agenda.finish(number)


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
    return [_moved_to(own, step) if isinstance(step, Parallel) else step for step in steps]


def _division(buffer: Buffer, step: Step) -> tuple[int, int] | None:
    """The shift and the number of strands, if each keeps to its own elements of a temporary buffer."""
    if not isinstance(step, Parallel) or buffer in step.shared or buffer.slot is not None:
        return None
    return step.shard_strides[buffer], step.shards


def _moved_to(own: dict[Buffer, Buffer], repeat: Parallel) -> Parallel:
    """The strands on their `own` buffers, which lack the runs of elements that belong to other strands."""

    def moved(access: Access) -> Access:
        if access.buffer not in own:
            return access
        shift = repeat.shard_strides[access.buffer]
        period = shift * repeat.shards
        strides = tuple([stride if stride % period else stride // repeat.shards for stride in access.strides])
        offset = access.offset // period * shift + access.offset % period
        return Access(own[access.buffer], offset, strides, access.loop_stride // repeat.shards)

    def on_own(step: Step) -> Step:
        if isinstance(step, Region):
            return step.with_body(list(map(on_own, step.body)))
        return step.with_accesses(moved) if isinstance(step, Kernel) else step

    shifts = {buffer: shift for buffer, shift in repeat.shard_strides.items() if buffer not in own}
    return replace(repeat, body=list(map(on_own, repeat.body)), shard_strides=shifts)
