"""Decides which kernels are shared among threads, and along which axis.

Threads split a kernel's outputs, never its sums. Moving data between cores costs about as much as computing on it, so
an axis is preferred along which each thread keeps the part of each array that it had before.
"""

import math

from tinygrad_lite.compiler.ir.buffers import Access, Buffer
from tinygrad_lite.compiler.ir.costs import collides, footprint
from tinygrad_lite.compiler.ir.steps import Loop, Parallel, Region, Step, walk
from tinygrad_lite.compiler.ir.tiled import Tiled
from tinygrad_lite.compiler.passes.memory import PAGE

# In cycles: handing out work and waiting for it, and a byte that comes from another core's cache.
_HANDOVER, _CROSSING = 3000, 0.15
# Each thread beyond the second must get at least this many cycles of work.
_SMALLEST_PART = 8000

# For each buffer that has been written: the length of memory that the threads divided, or 0 if one thread wrote all.
type Division = dict[Buffer, int]


def share(steps: list[Step[Tiled]]) -> list[Step[Tiled]]:
    """The steps with their kernels' `split` and `parts` set."""
    division: Division = {}
    _shared(steps, division)  # A program is run again and again, so it starts with its arrays as it leaves them.
    shared, saved = _shared(steps, division)
    return shared if saved > _HANDOVER else steps


def divisions(steps: list[Step[Tiled]]) -> Division:
    """How the buffers that several threads write are divided."""
    shared = [step for step in walk(steps) if isinstance(step, Tiled) and step.split is not None]
    return {a.buffer: _span(s, a, s.split) for s in shared for a in s.kernel.accesses if a.buffer in s.writes}


def _shared(steps: list[Step[Tiled]], division: Division) -> tuple[list[Step[Tiled]], float]:
    """The steps, each divided as suits the ones before it, and the cycles that this saves."""
    shared, saved = [], 0.0
    for step in steps:
        if isinstance(step, Parallel):
            division |= {b: stride * step.shards for b, stride in step.shard_strides.items() if b not in step.shared}
        elif isinstance(step, Region):
            _shared(step.body, division)
            inner, each_time = _shared(step.body, division)
            saved += (step.count if isinstance(step, Loop) else 1) * max(each_time, 0)
            step = step.with_body(inner) if each_time > 0 else step
        elif isinstance(step, Tiled):
            step, cycles = _divided(step, division)
            saved += step.cycles - cycles
        shared.append(step)
    return shared, saved


def _divided(tiled: Tiled, division: Division) -> tuple[Tiled, float]:
    kernel = tiled.kernel
    axes = [axis for axis in range(len(kernel.shape)) if tiled.strips(axis) > 1 and not collides(kernel, axis)]
    if any(each.may_collide and each.computed_offset is not None for each in kernel.body):
        axes = []  # Threads could split only the rows of a scatter, and would fight over the few that come up often.
    cycles = {axis: _cycles_on_two(tiled, axis, division) for axis in (None, *axes)}
    axis = min(cycles, key=cycles.__getitem__)
    written = kernel.writes
    spans = {access.buffer: _span(tiled, access, axis) for access in kernel.accesses}
    division |= {
        buffer: span for buffer, span in spans.items() if buffer in written or (span and buffer.slot is not None)
    }
    parts = 1 if axis is None else min(tiled.strips(axis), max(2, int(tiled.cycles / _SMALLEST_PART)))
    return tiled._replace(split=axis, parts=parts), cycles[axis]


def _cycles_on_two(tiled: Tiled, axis: int | None, division: Division) -> float:
    crossing = _CROSSING * sum(_foreign_bytes(tiled, access, axis, division) for access in tiled.kernel.accesses)
    if axis is None:
        return tiled.cycles + crossing
    extent, first = tiled.kernel.shape[axis], tiled.strips(axis) // 2 * tiled.step(axis)
    return _HANDOVER + tiled.cycles * max(first, extent - first) / extent + crossing


def _foreign_bytes(tiled: Tiled, access: Access, axis: int | None, division: Division) -> float:
    """How much of an array a thread finds in the other's cache."""
    kernel, buffer = tiled.kernel, access.buffer
    size = min(footprint(access, kernel.extents), buffer.size) * buffer.dtype.itemsize
    had, wanted = division.get(buffer), _span(tiled, access, axis)
    if 0 < wanted * buffer.dtype.itemsize < min(size, 2 * PAGE):
        # The processor reads ahead within a page, so each thread keeps taking lines that the other is writing.
        return size * (2 if buffer in kernel.writes else 0.5)
    reads_all = axis is not None and not wanted
    if had is None or (buffer.slot is None and buffer not in kernel.reads):  # It is in nobody's cache.
        return size / 4 if reads_all else 0
    if math.isclose(had, wanted, rel_tol=0.3) and not reads_all:
        return 0
    needed = size / 2 if wanted else size
    return needed / 2 if had else needed  # Of a divided array, a thread already has half of what it needs.


def _span(tiled: Tiled, access: Access, axis: int | None) -> int:
    return 0 if axis is None else abs(access.strides[axis]) * tiled.kernel.shape[axis]
