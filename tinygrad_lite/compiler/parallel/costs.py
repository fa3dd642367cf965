"""The cost model for several cores, in the cycles of `ir.costs`. It adds fork-joins and transfers between caches."""

import math
from collections.abc import Sequence

from tinygrad_lite.compiler.ir import costs
from tinygrad_lite.compiler.ir.buffers import Access
from tinygrad_lite.compiler.ir.kernels import Kernel
from tinygrad_lite.compiler.ir.steps import Loop, Parallel, Region, Step, walk
from tinygrad_lite.compiler.ir.target import Target
from tinygrad_lite.compiler.tuning import TUNING


def touched(access: Access, kernel: Kernel) -> int:
    """The most elements that an access can touch."""
    return min(costs.footprint(access, kernel.extents), access.buffer.size)


def transfer_cycles(access: Access, kernel: Kernel) -> float:
    """The time to fetch all that an access touches from another core's cache."""
    return touched(access, kernel) * access.buffer.dtype.itemsize * TUNING.transfer_cycles_per_byte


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


def worksharing_threads(work: float) -> int:
    """The most threads that should share a kernel of some cycles, if any do."""
    return max(2, int(work / TUNING.worksharing_thread_cycles))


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
    axes = range(len(step.shape) if target.cores > 1 else 0)
    return min([alone, *[_workshared(step, axis, alone, target.cores) for axis in axes]])


def _shard_transfers(region: Parallel) -> float:
    """Each shard fetches the shared buffers, and hands on its partial results."""
    accesses = [(each, step) for step in walk(region.body) if isinstance(step, Kernel) for each in step.accesses]
    return sum(transfer_cycles(a, step) for a, step in accesses if a.buffer in region.shared or a.buffer.copies > 1)


def _workshared(kernel: Kernel, axis: int, work: float, cores: int) -> float:
    """Outside a region, nothing keeps a thread to the same part of an array, so all that it touches is transferred."""
    threads = min(cores, worksharing_threads(work), max(kernel.shape[axis], 1))
    transfers = sum(transfer_cycles(each, kernel) / (threads if each.stride(axis) else 1) for each in kernel.accesses)
    return TUNING.fork_join_cycles + work / threads + transfers
