"""Has the rows that the next step will pick from a large table fetched while this step computes.

A gather alone spends its time waiting for memory. So its prefetches become an errand of the longest product nearby,
which does a little of it after each tile.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tinygrad_lite.compiler.kernels import UNIT, WRITES, Axis, Instruction, Kernel, needed_for
from tinygrad_lite.compiler.layouts import memory_order
from tinygrad_lite.compiler.memory import ALIGNMENT
from tinygrad_lite.compiler.tiling import Tiled


def without_prefetches(steps: Sequence[Any]) -> tuple[list[Any], list[Tiled]]:
    """The steps without their prefetches, and an errand for each of those."""
    errands = [
        _errand(replace(step, body=needed_for(step.body, [place]), reduction=None, reduced=(), terms=()))
        for step in steps
        for place, each in enumerate(step.body if isinstance(step, Kernel) else ())
        if each.operation == "prefetch"
    ]
    steps = [
        replace(step, body=_for_writes(step.body)) if errands and isinstance(step, Kernel) else step for step in steps
    ]
    return steps, errands


def assigned(errands: list[Tiled], steps: list[Any]) -> list[Any]:
    """The steps with an errand for each of the longest products. Errands that are left over are dropped."""
    products = [n for n, step in enumerate(steps) if isinstance(step, Tiled) and step.kernel.reduction == "dot"]
    hosts = dict(zip(sorted(products, key=lambda number: -steps[number].cycles), errands, strict=False))
    return [step._replace(errand=hosts[number]) if number in hosts else step for number, step in enumerate(steps)]


def _for_writes(body: tuple[Instruction, ...]) -> tuple[Instruction, ...]:
    return needed_for(body, [place for place, each in enumerate(body) if each.operation in WRITES])


def _errand(kernel: Kernel) -> Tiled:
    """One prefetch for each cache line, with one more for a row that starts within a line."""
    table = kernel.body[-1].argument
    step = ALIGNMENT // table.buffer.dtype.itemsize
    axes = [Axis(axis, kernel.shape[axis]) for axis in memory_order(table.strides)]
    picks, within = ([axis for axis in axes if (table.strides[axis.source] != 0) == moves] for moves in (False, True))
    if within and table.strides[within[-1].source] == 1:
        within[-1] = Axis(within[-1].source, math.ceil((within[-1].extent - 1) / step) + 1, step)
    axes = picks + within + [UNIT] * (2 - len(axes))
    return Tiled(kernel.with_axes(axes), 1, 1, "scalar", split=0)
