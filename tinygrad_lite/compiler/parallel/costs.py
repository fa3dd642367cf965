"""The cost model for several cores, in the cycles of `ir.costs`. It adds fork-joins and transfers between caches."""

import math
from collections.abc import Sequence

from tinygrad_lite.compiler.ir import costs
from tinygrad_lite.compiler.ir.buffers import Access, Buffer
from tinygrad_lite.compiler.ir.extents import hint
from tinygrad_lite.compiler.ir.kernels import Kernel
from tinygrad_lite.compiler.ir.steps import Loop, Parallel, Region, Step, walk
from tinygrad_lite.compiler.ir.target import Target
from tinygrad_lite.compiler.ir.tiled import Tiled
from tinygrad_lite.compiler.passes.memory import PAGE
from tinygrad_lite.compiler.tuning import TUNING

# For each buffer that is in some cache: the `Tiled.span` that threads divided, or 0 if one thread wrote it all.
type Spans = dict[Buffer, int]


def transfer_cycles(access: Access, kernel: Kernel) -> float:
    """The time to fetch all that an access touches from another core's cache."""
    return _touched(access, kernel) * access.buffer.dtype.itemsize * TUNING.transfer_cycles_per_byte


def shard_counts(work: float, cores: int) -> list[int]:
    """The numbers of shards that some cycles of work can repay, starting with those that load the cores most evenly."""
    most = min(int(work / TUNING.shard_cycles), cores * TUNING.shards_per_core)
    return sorted(range(2, most + 1), key=lambda count: largest_share(count, cores))


def largest_share(shards: int, cores: int) -> float:
    """The fraction of a region's work that the busiest core gets."""
    return math.ceil(shards / cores) / shards


def batch_threads(work: float, most: int) -> int:
    """How many threads should take independent batches that add up to some cycles of work."""
    return max(1, min(most, int(work / TUNING.batch_thread_cycles)))


def serial_cycles(steps: Sequence[Step], target: Target) -> float:
    """The time that untiled steps take on one core."""
    return parallel_cycles(steps, target._replace(cores=1))


def parallel_cycles(steps: Sequence[Step], target: Target) -> float:
    """The time that untiled steps take on the target's cores. The body of a `While` or an `If` counts once."""
    return sum(_cycles(step, target) for step in steps if isinstance(step, (Kernel, Region)))


def _cycles(step: Kernel | Region, target: Target) -> float:
    if isinstance(step, Parallel):
        rounds = math.ceil(step.shards / target.cores)
        return TUNING.fork_join_cycles + rounds * (serial_cycles(step.body, target) + _shard_transfers(step))
    if isinstance(step, Region):
        return (step.count if isinstance(step, Loop) else 1) * parallel_cycles(step.body, target)
    alone = costs.cheapest(step.coalesced(), target).cycles
    if target.cores == 1:
        return alone
    # At worst, a kernel outside any region finds its operands in the cache of one other core.
    return best_split(Tiled(step, 1, 1, cycles=alone), dict.fromkeys(step.reads, 0), target.cores)[1]


def _shard_transfers(region: Parallel) -> float:
    """Each shard fetches the shared buffers, and hands on its partial results."""
    accesses = [(each, step) for step in walk(region.body) if isinstance(step, Kernel) for each in step.accesses]
    return sum(transfer_cycles(a, step) for a, step in accesses if a.buffer in region.shared or a.buffer.copies > 1)


def best_split(tiled: Tiled, spans: Spans, cores: int) -> tuple[Tiled, float]:
    """A kernel on one thread or with worksharing along its best axis, and the cycles that it then takes."""
    kernel, options = tiled.kernel, [(tiled, alone := _split_cycles(tiled, spans, cores))]
    most = max(2, int(tiled.cycles / TUNING.worksharing_thread_cycles))
    # Threads could split only the rows of a scatter, and would contend for the frequent ones.
    is_scatter = any(each.may_collide and each.computed_offset is not None for each in kernel.body)
    for axis in range(len(kernel.shape)) if alone > TUNING.fork_join_cycles and not is_scatter else ():
        if tiled.strips(axis) > 1 and not costs.collides(kernel, axis):
            split = tiled._replace(split=axis, parts=min(hint(tiled.strips(axis)), most))
            options.append((split, _split_cycles(split, spans, cores)))
    return min(options, key=lambda option: option[1])


def _split_cycles(tiled: Tiled, spans: Spans, cores: int) -> float:
    """The time of the thread with the most to do."""
    threads = min(cores, tiled.parts)
    transfers = sum(_split_transfer(tiled, access, spans, threads) for access in tiled.kernel.accesses)
    return TUNING.fork_join_cycles * (threads > 1) + tiled.cycles * tiled.largest_share(threads) + transfers


def _split_transfer(tiled: Tiled, access: Access, spans: Spans, threads: int) -> float:
    """The cycles that a thread takes to fetch its part of an array from other caches."""
    kernel, buffer = tiled.kernel, access.buffer
    whole, had, wanted = transfer_cycles(access, kernel), spans.get(buffer), tiled.span(access)
    if 0 < wanted < _touched(access, kernel) and wanted * buffer.dtype.itemsize < threads * PAGE:
        # False sharing: the processor prefetches within a page, so threads keep taking lines that others are writing.
        return whole * (TUNING.false_sharing_write_cost if buffer in kernel.writes else TUNING.false_sharing_read_cost)
    is_replicated = threads > 1 and not wanted
    if had is None or (buffer.slot is None and buffer not in kernel.reads):  # It is in no cache.
        return whole * TUNING.cold_replication_cost if is_replicated else 0
    if math.isclose(hint(had), wanted, rel_tol=TUNING.span_tolerance) and not is_replicated:
        return 0
    needed = whole / threads if wanted else whole
    return needed * (1 - 1 / max(threads, 2)) if had else needed  # Of a divided array, a thread already has a part.


def _touched(access: Access, kernel: Kernel) -> int:
    """The most elements that an access can touch."""
    return min(costs.footprint(access, kernel.extents), access.buffer.size)
