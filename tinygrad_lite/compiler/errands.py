"""Has the rows that the next step will pick from a large table fetched while this step computes.

A kernel that only prefetched would wait for memory as long as one that reads. So prefetches become an errand of the
longest product nearby, which does a little of it before each tile.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tinygrad_lite.compiler.kernels import UNIT, WRITES, Axis, Kernel, Step, needed_for
from tinygrad_lite.compiler.layouts import memory_order
from tinygrad_lite.compiler.memory import ALIGNMENT
from tinygrad_lite.compiler.tiling import Tiled


def without_prefetches(steps: Sequence[Step]) -> tuple[list[Step], list[Tiled]]:
    """The steps without their prefetches, and an errand for each of those."""
    remaining, errands = list[Step](), list[Tiled]()
    for step in steps:
        if isinstance(step, Kernel) and (places := _places(step, "prefetch")):
            errands += [_errand(Kernel(step.shape, needed_for(step.body, [place]))) for place in places]
            remaining.append(replace(step, body=needed_for(step.body, _places(step, *WRITES))))
        else:
            remaining.append(step)
    return remaining, errands


def with_errands(steps: list[Any], errands: list[Tiled]) -> list[Any]:
    """The steps with an errand for each of the longest products. Errands that are left over are dropped."""
    products = [n for n, step in enumerate(steps) if isinstance(step, Tiled) and step.kernel.reduction == "dot"]
    hosts = dict(zip(sorted(products, key=lambda number: -steps[number].cycles), errands, strict=False))
    return [step._replace(errand=hosts[number]) if number in hosts else step for number, step in enumerate(steps)]


def _places(kernel: Kernel, *operations: str) -> list[int]:
    return [place for place, each in enumerate(kernel.body) if each.operation in operations]


def _errand(kernel: Kernel) -> Tiled:
    """One prefetch for each cache line, and one more since a row may start within a line."""
    table = kernel.body[-1].argument
    line = ALIGNMENT // table.buffer.dtype.itemsize
    axes = [kernel.axes[axis] for axis in memory_order(table.strides)]
    picks = [axis for axis in axes if table.strides[axis.source] == 0]
    row = [axis for axis in axes if table.strides[axis.source] != 0]
    if row and table.strides[row[-1].source] == 1:
        row[-1] = Axis(row[-1].source, math.ceil((row[-1].extent - 1) / line) + 1, line)
    return Tiled(kernel.with_axes(picks + row + [UNIT] * (2 - len(axes))), 1, 1, "scalar", split=0)
