"""Long sums are added up in blocks. That keeps their rounding small, and gives each thread its own part to read."""

import math
from collections.abc import Set
from dataclasses import replace

from tinygrad_lite.compiler.ir.buffers import Buffer, dense
from tinygrad_lite.compiler.ir.costs import footprint
from tinygrad_lite.compiler.ir.kernels import Axis, Instruction, Kernel, accesses_of, reduction
from tinygrad_lite.ops.reductions import LONGEST_PLAIN_SUM

# A product is cut if each block has this many multiplications, and reads this many elements for each that it writes.
_SMALLEST_BLOCK, _READS_PER_WRITE, _MOST_BLOCKS = 1_000_000, 4, 8


def in_blocks(kernel: Kernel, lanes: int, invariant: Set[Buffer], cores: int) -> list[Kernel]:
    """Kernels for the sums of blocks and for their total, or none if the sum is short. `lanes` share its terms."""
    if not kernel.reduction or not all(kernel.reduced) or kernel.terms[-1].dtype.kind != "f":
        return []
    wanted, extent = _blocks(kernel, lanes, invariant, cores), kernel.reduced[0]
    if min(wanted, extent) < 2:
        return []
    most = math.ceil(extent / wanted)
    return _stages(kernel, next((size for size in range(most, most * 3 // 4, -1) if extent % size == 0), most))


def _blocks(kernel: Kernel, lanes: int, invariant: Set[Buffer], cores: int) -> int:
    if kernel.reduction == "add":
        run = math.prod(kernel.reduced) // lanes
        return math.ceil(2 * run / LONGEST_PLAIN_SUM) if run > LONGEST_PLAIN_SUM else 1
    if kernel.reduction != "dot" or cores == 1:
        return 1
    extents, rank, factors = kernel.extents, len(kernel.shape), accesses_of(kernel.terms)
    sizes = {each: min(footprint(each, extents), each.buffer.size) * (each.buffer not in invariant) for each in factors}
    # Threads can divide a batch of products as it is, and so too one whose larger factor has a row for each result.
    is_batch = any(all(each.strides[axis] for each in factors) for axis in range(rank))
    larger = max(sizes, key=sizes.__getitem__).strides
    if is_batch or abs(larger[rank]) < max(map(abs, larger)):
        return 1
    most = min(
        sum(sizes.values()) // (_READS_PER_WRITE * math.prod(kernel.shape)), math.prod(extents) // _SMALLEST_BLOCK
    )
    return 1 << min(most, _MOST_BLOCKS).bit_length() >> 1  # Rounded down to a power of two.


def _stages(kernel: Kernel, size: int) -> list[Kernel]:
    rank, dtype, operation = len(kernel.shape), kernel.terms[-1].dtype, str(kernel.reduction)
    axes = kernel.axes
    count, rest = divmod(axes[rank].extent, size)
    sums = dense((count + (rest > 0), *kernel.shape), dtype)
    within = [axes[rank]._replace(extent=size), *axes[rank + 1 :]]
    blocks = replace(kernel, body=()).with_axes([Axis(rank, count, size), *axes[:rank]], within)
    stages = [reduction(operation, blocks.shape, blocks.reduced, blocks.terms, sums)]
    if rest:
        tail, last = kernel.from_step(rank, count * size), sums._replace(offset=count * sums.strides[0])
        stages.append(reduction(operation, tail.shape, tail.reduced, tail.terms, last.with_strides(sums.strides[1:])))
    load = Instruction("load", dtype, (), sums.with_strides((*sums.strides[1:], sums.strides[0])))
    stages.append(Kernel(kernel.shape, kernel.body, "add", (count + (rest > 0),), (load,)))
    return [replace(stage.without_unit_axes(), keeps_subnormals=kernel.keeps_subnormals) for stage in stages]
