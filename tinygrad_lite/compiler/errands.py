"""Has the data of the next step fetched from memory while this step computes.

A kernel that only prefetched would wait for memory as long as one that reads. So prefetches become an errand of the
longest product nearby, which does a little of it before each tile.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tinygrad_lite.compiler.kernels import UNIT, WRITES, Axis, Instruction, Kernel, Slot, Step, dense, needed_for
from tinygrad_lite.compiler.layouts import memory_order
from tinygrad_lite.compiler.memory import ALIGNMENT
from tinygrad_lite.compiler.tiling import Tiled

# The processor fetches a smaller batch by itself, and a larger one would not stay in its cache.
_FEWEST_BYTES, _MOST_BYTES = 32 * 1024, 1024 * 1024


def prefetches_of_next(streamed: Sequence[Slot]) -> list[Step]:
    """Kernels for the arrays that follow those in the first slots. Beyond the end of a stack they do no harm."""
    kernels: list[Step] = []
    for number, slot in enumerate(streamed):
        if _FEWEST_BYTES <= slot.bytes <= _MOST_BYTES:
            size = math.prod(slot.shape)
            following = dense((size,), slot.dtype, slot=number)._replace(offset=size)
            kernels.append(Kernel((size,), (Instruction("prefetch", slot.dtype, (), following),)))
    return kernels


def without_prefetches(steps: Sequence[Step]) -> tuple[list[Step], list[Tiled]]:
    """The steps without their prefetches, and an errand for each of those."""
    remaining, errands = list[Step](), list[Tiled]()
    for step in steps:
        if isinstance(step, Kernel) and (places := _places(step, "prefetch")):
            errands += [_errand(Kernel(step.shape, needed_for(step.body, [place]))) for place in places]
            remaining += [replace(step, body=needed_for(step.body, _places(step, *WRITES)))] * bool(step.writes)
        else:
            remaining.append(step)
    return remaining, errands


def assigned(errands: list[Tiled], steps: list[Any]) -> list[Any]:
    """The steps with an errand for each of the longest products. Errands that are left over are dropped."""
    products = [n for n, step in enumerate(steps) if isinstance(step, Tiled) and step.kernel.reduction == "dot"]
    hosts = dict(zip(sorted(products, key=lambda number: -steps[number].cycles), errands, strict=False))
    return [step._replace(errand=hosts[number]) if number in hosts else step for number, step in enumerate(steps)]


def _places(kernel: Kernel, *operations: str) -> list[int]:
    return [place for place, each in enumerate(kernel.body) if each.operation in operations]


def _errand(kernel: Kernel) -> Tiled:
    """One prefetch for each cache line, and one more since a row may start within a line."""
    table = kernel.body[-1].argument
    step = ALIGNMENT // table.buffer.dtype.itemsize
    axes = [Axis(axis, kernel.shape[axis]) for axis in memory_order(table.strides)]
    picks, within = ([axis for axis in axes if (table.strides[axis.source] != 0) == moves] for moves in (False, True))
    if within and table.strides[within[-1].source] == 1:
        within[-1] = Axis(within[-1].source, math.ceil((within[-1].extent - 1) / step) + 1, step)
    return Tiled(kernel.with_axes(picks + within + [UNIT] * (2 - len(axes))), 1, 1, "scalar", split=0)
