"""Worksharing: threads divide the tiles of a kernel that is in no region, along one axis of its result.

Moving data between cores costs about as much as computing on it, so an axis is preferred along which each thread keeps
the part of each array that it had before.
"""

import math

from tinygrad_lite.compiler.ir.buffers import Access, Buffer
from tinygrad_lite.compiler.ir.costs import collides
from tinygrad_lite.compiler.ir.steps import Loop, Parallel, Region, Step
from tinygrad_lite.compiler.ir.target import Target
from tinygrad_lite.compiler.ir.tiled import Tiled
from tinygrad_lite.compiler.parallel.costs import touched, transfer_cycles, worksharing_threads
from tinygrad_lite.compiler.passes.memory import PAGE
from tinygrad_lite.compiler.tuning import TUNING

# For each buffer that is in some cache: the `Tiled.span` that threads divided, or 0 if one thread wrote it all.
type Spans = dict[Buffer, int]


def workshare(steps: list[Step[Tiled]], target: Target) -> list[Step[Tiled]]:
    """The steps with their kernels' `split` and `parts` set."""
    split, saved = _in_steady_state(steps, {}, max(target.cores, 2))
    return split if saved > TUNING.fork_join_cycles else steps


def _in_steady_state(steps: list[Step[Tiled]], spans: Spans, cores: int) -> tuple[list[Step[Tiled]], float]:
    """Programs and loops run again and again, so they find their arrays where they left them."""
    _split_all(steps, spans, cores)
    return _split_all(steps, spans, cores)


def _split_all(steps: list[Step[Tiled]], spans: Spans, cores: int) -> tuple[list[Step[Tiled]], float]:
    """The steps, each split as suits the ones before it, and the cycles that this saves."""
    split, saved = [], 0.0
    for step in steps:
        if isinstance(step, Parallel):
            spans |= {b: stride * step.shards for b, stride in step.shard_strides.items() if b not in step.shared}
        elif isinstance(step, Region):
            body, each_time = _in_steady_state(step.body, spans, cores)
            saved += (step.count if isinstance(step, Loop) else 1) * max(each_time, 0)
            step = step.with_body(body) if each_time > 0 else step
        elif isinstance(step, Tiled):
            step, cycles = _quickest(step, spans, cores)
            saved += step.cycles - cycles
            used, written = {each.buffer: step.span(each) for each in step.kernel.accesses}, step.writes
            spans |= {b: span for b, span in used.items() if b in written or (span and b.slot is not None)}
        split.append(step)
    return split, saved


def _quickest(tiled: Tiled, spans: Spans, cores: int) -> tuple[Tiled, float]:
    """The kernel on one thread or split along its best axis, and the cycles that it then takes."""
    kernel, options = tiled.kernel, [(tiled, alone := _cycles(tiled, spans, cores))]
    # Threads could split only the rows of a scatter, and would contend for the frequent ones.
    is_scatter = any(each.may_collide and each.computed_offset is not None for each in kernel.body)
    for axis in range(len(kernel.shape)) if alone > TUNING.fork_join_cycles and not is_scatter else ():
        if tiled.strips(axis) > 1 and not collides(kernel, axis):
            split = tiled._replace(split=axis, parts=min(tiled.strips(axis), worksharing_threads(tiled.cycles)))
            options.append((split, _cycles(split, spans, cores)))
    return min(options, key=lambda option: option[1])


def _cycles(tiled: Tiled, spans: Spans, cores: int) -> float:
    """The time of the thread with the most to do."""
    threads = min(cores, tiled.parts)
    transfers = sum(_transfer(tiled, access, spans, threads) for access in tiled.kernel.accesses)
    return TUNING.fork_join_cycles * (threads > 1) + tiled.cycles * tiled.largest_share(threads) + transfers


def _transfer(tiled: Tiled, access: Access, spans: Spans, threads: int) -> float:
    """The cycles that a thread takes to fetch its part of an array from other caches."""
    kernel, buffer = tiled.kernel, access.buffer
    whole, had, wanted = transfer_cycles(access, kernel), spans.get(buffer), tiled.span(access)
    if 0 < wanted < touched(access, kernel) and wanted * buffer.dtype.itemsize < threads * PAGE:
        # False sharing: the processor prefetches within a page, so threads keep taking lines that others are writing.
        return whole * (TUNING.false_sharing_write_cost if buffer in kernel.writes else TUNING.false_sharing_read_cost)
    is_replicated = threads > 1 and not wanted
    if had is None or (buffer.slot is None and buffer not in kernel.reads):  # It is in no cache.
        return whole * TUNING.cold_replication_cost if is_replicated else 0
    if math.isclose(had, wanted, rel_tol=TUNING.span_tolerance) and not is_replicated:
        return 0
    needed = whole / threads if wanted else whole
    return needed * (1 - 1 / max(threads, 2)) if had else needed  # Of a divided array, a thread already has a part.
