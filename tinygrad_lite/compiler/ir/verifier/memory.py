"""The rule of a memory plan: buffers that are live at once do not overlap."""

import math
from collections import defaultdict
from typing import NamedTuple

from tinygrad_lite.compiler.ir.buffers import Buffer
from tinygrad_lite.compiler.ir.steps import Conditional, If, MemoryPlan, Parallel, Region, Step, walk
from tinygrad_lite.compiler.ir.tiled import Tiled


class _Block(NamedTuple):
    """The bytes from `start` to before `end`, which are in use from the step numbered `first` to `last`."""

    first: float
    last: float
    start: int
    end: int


def verify_memory(plan: MemoryPlan) -> None:
    """Each copy of each temporary buffer has a place in the arena, to itself while it is live."""
    blocks = []
    for buffer, (first, last) in _live_ranges(plan.steps).items():
        if buffer.slot is None:
            assert len(plan.offsets.get(buffer, ())) == buffer.copies, "a buffer has no place"
            blocks += [_Block(first, last, start, start + plan.sizes(buffer.bytes)) for start in plan.offsets[buffer]]
    live: list[_Block] = []
    for block in sorted(blocks):
        assert 0 <= block.start <= block.end <= plan.arena_bytes, "a buffer lies outside the arena"
        live = [other for other in live if other.last >= block.first]
        assert all(min(block.end, other.end) <= max(block.start, other.start) for other in live), "live buffers overlap"
        live.append(block)


def _live_ranges(program: list[Step[Tiled]]) -> dict[Buffer, tuple[float, float]]:
    """The numbers of the first and the last step at which each buffer must keep its contents."""
    steps: list[Step[Tiled]] = list(walk(program))
    uses: dict[Buffer, list[float]] = defaultdict(list)
    for number, step in enumerate(steps):
        own = [step.condition.buffer] if isinstance(step, Conditional) else []
        for buffer in own if isinstance(step, Region) else step.reads + step.writes:
            uses[buffer] += [-math.inf, math.inf] if buffer.is_zeroed else [number]
    for first, region in enumerate(steps):
        if isinstance(region, Region) and not isinstance(region, If):
            last = first + len(list(walk(steps[first : first + 1]))) - 1
            for buffer in {*region.reads, *region.writes}:
                # Shards run at their own pace. A loop must keep what enters or leaves it through all iterations.
                is_common = buffer.copies == 1 or (isinstance(region, Parallel) and buffer in region.shared)
                crosses = min(uses[buffer]) <= first or max(uses[buffer]) > last
                if is_common if isinstance(region, Parallel) else crosses:
                    uses[buffer] += [first, last]
    return {buffer: (min(numbers), max(numbers)) for buffer, numbers in uses.items()}
