"""Liveness analysis: a buffer is live where its contents may still be read."""

from collections import defaultdict
from collections.abc import Set

from tinygrad_lite.compiler.ir.buffers import Buffer
from tinygrad_lite.compiler.ir.costs import footprint
from tinygrad_lite.compiler.ir.kernels import Kernel
from tinygrad_lite.compiler.ir.steps import Conditional, HostCall, If, Region, Step


def changed(step: Step) -> list[Buffer]:
    """The buffers whose contents a step changes. A check only counts as a write for the sake of order."""
    return [] if isinstance(step, HostCall) and not step.results else step.writes


def overwritten(step: Step) -> set[Buffer]:
    """The buffers of which a step is sure to write every element."""
    if not isinstance(step, Kernel):
        return set(changed(step)) if isinstance(step, HostCall) else set()
    stores = [each.argument for each in step.body if each.operation == "store" and each.computed_offset is None]
    return {access.buffer for access in stores if footprint(access, step.shape) == access.buffer.size}


def whole_copy(step: Step) -> tuple[Buffer, Buffer] | None:
    """The source and the target, if a step makes one buffer equal to another."""
    if not isinstance(step, Kernel) or [each.operation for each in step.body] != ["load", "store"]:
        return None
    source, target = (each.argument for each in step.body)
    is_alike = source._replace(buffer=target.buffer) == target and source.buffer.size == target.buffer.size
    return (source.buffer, target.buffer) if is_alike and overwritten(step) else None


def interference(steps: list[Step], buffers: Set[Buffer]) -> dict[Buffer, set[Buffer]]:
    """For each of `buffers`, the others that are written while it is live, or live while it is written."""
    conflicts: dict[Buffer, set[Buffer]] = defaultdict(set)

    def live_before(steps: list[Step], live: Set[Buffer]) -> Set[Buffer]:
        for step in reversed(steps):
            live = before_region(step, live) if isinstance(step, Region) else before_leaf(step, live)
        return live

    def before_region(region: Region, after: Set[Buffer]) -> Set[Buffer]:
        tested = buffers & {region.condition.buffer} if isinstance(region, Conditional) else set()
        entry = live_before(region.body, after)
        if not isinstance(region, If):  # Another iteration may follow.
            entry = live_before(region.body, after | tested | entry)
        return entry | after | tested if isinstance(region, Conditional) else entry

    def before_leaf(step: Step, after: Set[Buffer]) -> Set[Buffer]:
        reads = set(filter(buffers.__contains__, step.reads))
        # A copy leaves its ends equal. Any other step may write one element before it reads another.
        others = after - reads if whole_copy(step) else after | reads
        for written in filter(buffers.__contains__, changed(step)):
            for other in others - {written}:
                conflicts[written].add(other)
                conflicts[other].add(written)
        return after - overwritten(step) | reads

    live_before(steps, {buffer for buffer in buffers if buffer.is_external})
    return conflicts
