"""Chooses the axis along which each kernel is sharded, so that little data moves between cores."""

from collections import defaultdict

from tinygrad_lite.compiler.ir.buffers import Buffer
from tinygrad_lite.compiler.ir.kernels import Kernel
from tinygrad_lite.compiler.ir.steps import HostCall, Step
from tinygrad_lite.compiler.parallel.costs import transfer_cycles
from tinygrad_lite.compiler.parallel.shards import Shard, shardings
from tinygrad_lite.compiler.tuning import TUNING


def choose_shards(steps: list[Step], count: int) -> list[Shard | None]:
    """The first of `count` shards for each step that can be sharded.

    Sharding propagates from each kernel's operands, which carries the batch axis through the whole program. A local
    search then changes a kernel's axis where that is cheaper, as for a large weight and few rows.
    """
    search = _Search(steps, count)
    for number in range(len(steps)):
        search.propagate(number)
    for _ in range(2):  # One kernel's change can make another's worthwhile.
        for number in range(len(steps)):
            search.improve(number)
    return search.chosen


class _Search:
    def __init__(self, steps: list[Step], count: int) -> None:
        self.chosen: list[Shard | None] = [None] * len(steps)
        self._count = count
        self._options = [shardings(step, count) if isinstance(step, Kernel) else [] for step in steps]
        self._readers: dict[Buffer, set[int]] = defaultdict(set)
        self._writers: dict[Buffer, set[int]] = defaultdict(set)
        # Nothing waits for these, as for the updates of weights, so they can all share the last fork-join.
        self._sinks = {n for n, step in enumerate(steps) if all(buffer.slot is not None for buffer in step.writes)}
        for number, step in enumerate(steps):
            for buffer in step.reads:
                self._readers[buffer].add(number)
            is_check = isinstance(step, HostCall) and not step.results
            for buffer in [] if is_check else step.writes:
                self._writers[buffer].add(number)

    def propagate(self, number: int) -> None:
        def agreement(option: Shard) -> int:
            disjoint = option.strides.keys() - option.shared
            return sum(buffer.size for buffer in disjoint if self._is_written_with(buffer, option.strides[buffer]))

        self.chosen[number] = max(self._options[number], key=agreement, default=None)

    def improve(self, number: int) -> None:
        if current := self.chosen[number]:  # It comes first, so that it wins a tie.
            self.chosen[number] = min(current, *self._options[number], key=lambda each: self._cycles(number, each))

    def _is_written_with(self, buffer: Buffer, stride: int) -> bool:
        if not self._writers[buffer]:
            return stride * self._count == buffer.size
        return self._strides(buffer, self._writers[buffer]) == {stride}

    def _strides(self, buffer: Buffer, users: set[int]) -> set[int]:
        return {each.strides.get(buffer, 0) for user in users if (each := self.chosen[user])} - {0}

    def _cycles(self, number: int, option: Shard) -> float:
        """The cost of an option's transfers and fork-joins, while the other kernels keep their axes."""
        cycles = 0.0
        for buffer, access in {access.buffer: access for access in option.kernel.accesses}.items():
            transfer = transfer_cycles(access, option.kernel)
            if buffer.copies == 1:
                cycles += self._resharding(number, buffer, option.strides[buffer], transfer)
            else:
                cycles += TUNING.partial_result_cost * transfer + TUNING.barrier_cycles * (number not in self._sinks)
        return cycles

    def _resharding(self, number: int, buffer: Buffer, stride: int, transfer: float) -> float:
        """The cost of using a buffer with a shard stride that its writers or readers may not have."""
        if not self._writers[buffer]:
            return 0 if stride else TUNING.replication_cost * transfer
        is_writer = number in self._writers[buffer]
        others = (self._readers if is_writer else self._writers)[buffer] - {number}
        differing = {other for other in others if self._strides(buffer, {other}) - {stride}}
        if not differing:
            return 0 if stride else transfer
        waiting = (differing if is_writer else {number}) - self._sinks
        return transfer + (TUNING.barrier_cycles if waiting and buffer.slot is None else 0)
