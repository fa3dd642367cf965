"""Forms parallel regions: each shard runs through all of a region's kernels without waiting for another."""

import bisect
import itertools
import math
from collections.abc import Iterator
from graphlib import TopologicalSorter

from tinygrad_lite.compiler.ir.buffers import Buffer
from tinygrad_lite.compiler.ir.kernels import Kernel
from tinygrad_lite.compiler.ir.layouts import memory_order
from tinygrad_lite.compiler.ir.steps import If, Loop, Parallel, Step
from tinygrad_lite.compiler.ir.target import Target
from tinygrad_lite.compiler.parallel.axes import choose_shards
from tinygrad_lite.compiler.parallel.costs import serial_cycles
from tinygrad_lite.compiler.parallel.shards import Shard, shard, shardings
from tinygrad_lite.compiler.passes.fusion import dependencies
from tinygrad_lite.compiler.tuning import TUNING


class RegionBuilder:
    """Collects the shards of kernels that can run in one region."""

    def __init__(self, count: int) -> None:
        self._count, self._strides = count, dict[Buffer, int]()
        self._shared, self._written = set[Buffer](), set[Buffer]()

    def admit(self, shard: Shard) -> bool:
        """Add a kernel, unless one of its shards would depend on another shard of the region."""
        if any(self._strides.get(buffer, stride) != stride for buffer, stride in shard.strides.items()):
            return False
        if not (self._written.isdisjoint(shard.shared) and self._shared.isdisjoint(shard.kernel.writes)):
            return False
        self._strides |= shard.strides
        self._shared |= shard.shared
        self._written.update(shard.kernel.writes)
        return True

    def share(self, buffer: Buffer) -> bool:
        """Let all shards read the same elements of a buffer, unless the region writes or divides it."""
        self._shared.add(buffer)
        return buffer not in self._written and self._strides.setdefault(buffer, 0) == 0

    def build(self, body: list[Step]) -> Parallel:
        return Parallel(body, self._count, self._strides, self._shared)


def around_loop(loop: Loop, count: int) -> list[Step] | None:
    """A region in which each shard takes its rows through all iterations, or None if the rows are not independent."""
    region = RegionBuilder(count)

    def sharded(step: Step) -> Step | None:
        if isinstance(step, If) and not region.share(step.condition.buffer):
            return None
        if isinstance(step, (Loop, If)):
            body = [each for each in map(sharded, step.body) if each]
            return step.with_body(body) if len(body) == len(step.body) else None
        if not isinstance(step, Kernel) or not step.shape:
            return None
        axis = memory_order(step.result.strides)[0]
        first = shard(step, axis, count) if step.shape[axis] >= count * TUNING.loop_shard_rows else None
        return first.kernel if first and region.admit(first) else None

    return [region.build([inner])] if (inner := sharded(loop)) else None


def around_runs(steps: list[Step], count: int, target: Target) -> list[Step]:
    """The steps, reordered so that long runs of kernels become regions of `count` shards."""
    return _ListScheduler(steps, count, target).scheduled


class _ListScheduler:
    """Schedules the serial steps that are ready, then one region with every kernel that can join it, and so on."""

    def __init__(self, steps: list[Step], count: int, target: Target) -> None:
        self.scheduled: list[Step] = []
        self._steps, self._shards, self._count, self._target = list(steps), choose_shards(steps, count), count, target
        self._graph = TopologicalSorter(dict(enumerate(dependencies(steps))))
        self._graph.prepare()
        self._ready = sorted(self._graph.get_ready())
        while self._ready:
            self._add_serial_steps()
            self._add_region()

    def _add_serial_steps(self) -> None:
        for number in self._ready_steps():
            first = self._shards[number]
            if first is None or math.prod(first.kernel.extents) * self._count < TUNING.region_start_points:
                self.scheduled.append(self._steps[number])
                self._finish(number)

    def _add_region(self) -> None:
        region, members = RegionBuilder(self._count), dict[int, Shard]()
        for number in self._ready_steps():
            if (first := self._shards[number]) and region.admit(first):
                members[number] = first
                if first.combine is None:
                    self._finish(number)
        body: list[Step] = [each.kernel for each in members.values()]
        work = itertools.accumulate(serial_cycles([kernel], self._target) for kernel in body)
        pays = any(cycles >= TUNING.fork_join_cycles for cycles in work)
        self.scheduled += [region.build(body)] if pays else [self._steps[number] for number in members]
        for number, first in members.items():
            if first.combine and pays:  # It takes the place of its kernel, so that readers wait for it.
                self._steps[number] = first.combine
                self._shards[number] = next(iter(shardings(first.combine, self._count)), None)
            elif first.combine:
                self._finish(number)

    def _ready_steps(self) -> Iterator[int]:
        """The numbers of the steps that are ready, in order, including any that become so on the way."""
        number = -1
        while (place := bisect.bisect(self._ready, number)) < len(self._ready):
            yield (number := self._ready[place])

    def _finish(self, number: int) -> None:
        self._ready.remove(number)
        self._graph.done(number)
        for each in self._graph.get_ready():
            bisect.insort(self._ready, each)
