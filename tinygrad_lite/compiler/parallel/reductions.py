"""Split reductions: partial results over blocks of a reduced axis, and a kernel that combines them.

A reduction is split to shard it, and a long sum also to keep its rounding error small.
"""

import math
from dataclasses import replace

from tinygrad_lite.compiler.ir import costs
from tinygrad_lite.compiler.ir.buffers import Access, Buffer, dense
from tinygrad_lite.compiler.ir.extents import hint
from tinygrad_lite.compiler.ir.kernels import Axis, Instruction, Kernel, reduction
from tinygrad_lite.compiler.ir.steps import Parallel, Region, Step
from tinygrad_lite.compiler.ir.target import Target
from tinygrad_lite.compiler.tuning import TUNING


def split_reduction(kernel: Kernel, axis: int, size: int, *, is_private: bool = False) -> list[Kernel]:
    """The kernels that reduce blocks of `size` along an axis of `extents`, and last the one that combines and stores.

    The first has a new leading axis over the whole blocks; a second takes any remainder. If `is_private`, each block is
    to be a shard, and leaves its partial results in its own copy of a private buffer.
    """
    rank, dtype, operation, axes = len(kernel.shape), kernel.terms[-1].dtype, str(kernel.reduction), kernel.axes
    whole, rest = divmod(axes[axis].extent, size)
    count = whole + bool(rest)
    partials = dense((count, *kernel.shape), dtype)
    block, *strides = partials.strides
    if is_private:
        partials = Access(Buffer(block, dtype, copies=count), 0, (0, *strides))
    axes[axis] = Axis(axis, size)
    blocks = replace(kernel, body=()).with_axes([Axis(axis, whole, size), *axes[:rank]], axes[rank:])
    stages = [reduction(operation, blocks.shape, blocks.reduced, blocks.terms, partials)]
    if rest:
        tail, last = kernel.from_step(axis, whole * size), Access(partials.buffer, whole * block, tuple(strides))
        stages.append(reduction(operation, tail.shape, tail.reduced, tail.terms, last))
    if is_private:
        stages.append(_combining_copies(kernel, partials.with_strides(strides)))
    else:
        load = Instruction("load", dtype, (), partials.with_strides((*strides, block)))
        stages.append(Kernel(kernel.shape, kernel.body, kernel.combination, (count,), (load,)))
    return [replace(stage, keeps_subnormals=kernel.keeps_subnormals) for stage in stages]


def _combining_copies(kernel: Kernel, partials: Access) -> Kernel:
    """The copies of a private buffer have no stride between them, so the loop over them is unrolled."""
    dtype, count = partials.buffer.dtype, partials.buffer.copies
    code = [Instruction("load", dtype, (), partials._replace(copy=number)) for number in range(count)]
    for number in range(1, count):
        code.append(Instruction(kernel.combination, dtype, (len(code) - 1 if number > 1 else 0, number)))
    start = len(code)
    for each in kernel.body:
        moved = each._replace(operands=tuple([start + operand for operand in each.operands]))
        code.append(Instruction("cast", each.dtype, (start - 1,)) if each.operation == "reduced" else moved)
    return Kernel(kernel.shape, tuple(code))


def split_long_sums(steps: list[Step], target: Target, shards: int = 1) -> list[Step]:
    """The steps with each long sum added up in blocks. They lie in a region of `shards` shards, if that is not 1."""
    split: list[Step] = []
    for step in steps:
        if isinstance(step, Region):
            count = step.shards if isinstance(step, Parallel) else shards
            split.append(step.with_body(split_long_sums(step.body, target, count)))
        elif isinstance(step, Kernel) and (stages := _blocked(step, target)):
            stages[0].result.buffer.copies = shards
            split += split_long_sums([stage.without_unit_axes() for stage in stages], target, shards)
        else:
            split.append(step)
    return split


def _blocked(kernel: Kernel, target: Target) -> list[Kernel]:
    """The split reduction for a long floating-point sum, and nothing for any other kernel."""
    if kernel.combination != "add" or not all(kernel.extents) or kernel.terms[-1].dtype.kind != "f":
        return []
    kernel = kernel.coalesced()
    count, extent = _block_count(kernel, target), kernel.reduced[0]
    if min(count, extent) < 2:
        return []
    most = math.ceil(hint(extent) / count)  # A slightly smaller block is better if it leaves no remainder.
    size = next((size for size in range(most, most * 3 // 4, -1) if extent % size == 0), most)
    return split_reduction(kernel, len(kernel.shape), size)


def _block_count(kernel: Kernel, target: Target) -> int:
    length, dtype = hint(math.prod(kernel.reduced)), kernel.terms[-1].dtype
    if kernel.reduction == "dot":
        return math.ceil(length / TUNING.longest_dot) if dtype.itemsize == 4 and len(kernel.reduced) == 1 else 1
    if length > TUNING.longest_sum and (axis := costs.cheapest(kernel, target).inner) is not None:
        length //= target.lanes(dtype, kernel.extents[axis])  # Each lane has an accumulator of its own.
    return math.ceil(2 * length / TUNING.longest_sum) if length > TUNING.longest_sum else 1
