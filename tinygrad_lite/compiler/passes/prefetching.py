"""Software prefetch for the next batch's gather, and for the next panel of prepacked weights.

A prefetch-only kernel would stall on memory, so the prefetches are interleaved with the tiles of a matmul.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from tinygrad_lite.compiler.ir.extents import is_static
from tinygrad_lite.compiler.ir.kernels import UNIT, WRITES, Axis, Kernel, accesses_of, needed_for
from tinygrad_lite.compiler.ir.layouts import memory_order
from tinygrad_lite.compiler.ir.steps import Step
from tinygrad_lite.compiler.ir.tiled import Lookahead, Tiled
from tinygrad_lite.compiler.tuning import TUNING
from tinygrad_lite.ops.aligned import ALIGNMENT


def extract_prefetches(steps: Sequence[Step]) -> tuple[list[Step], list[Tiled]]:
    """The steps without their prefetches for the next batch, and a kernel for each of those."""
    remaining, prefetches = list[Step](), list[Tiled]()
    for step in steps:
        if isinstance(step, Kernel) and (places := _for_next_batch(step)):
            prefetches += [_prefetch(Kernel(step.shape, needed_for(step.body, [place]))) for place in places]
            kept = set(_places(step, "prefetch", *WRITES)).difference(places)
            remaining.append(replace(step, body=needed_for(step.body, kept)))
        else:
            remaining.append(step)
    return remaining, prefetches


def interleave_prefetches(steps: list[Step[Tiled]], prefetches: list[Tiled]) -> list[Step[Tiled]]:
    """The steps with a prefetch for each of the longest matmuls. Prefetches that are left over are dropped."""
    matmuls = {n: step for n, step in enumerate(steps) if isinstance(step, Tiled) and step.kernel.reduction == "dot"}
    longest = sorted(matmuls, key=lambda number: -matmuls[number].cycles)
    hosts = {n: matmuls[n]._replace(prefetch=each) for n, each in zip(longest, prefetches, strict=False)}
    return [hosts.get(number, step) for number, step in enumerate(steps)]


def next_panel(matmul: Tiled) -> Lookahead | None:
    """The addresses by which each tile on a panel of prepacked weights prefetches its share of the next panel.

    Otherwise the first tile would wait for memory, which would then be idle during the others.
    """
    kernel, column = matmul.kernel, len(matmul.kernel.shape) - 1
    term = int(kernel.terms[1].argument.strides[column] == 1)
    weights = kernel.terms[term].argument
    if not weights.buffer.is_prepacked or weights.buffer.bytes < TUNING.prefetched_operand_bytes:
        return None
    sharing = [axis for axis in range(column) if not weights.strides[axis]]
    rows, panel = math.prod(kernel.shape[axis] for axis in sharing), math.prod(kernel.extents[column:])
    if not (is_static(rows, panel) and weights.strides[column] and matmul.rows < rows <= TUNING.most_prefetching_rows):
        return None
    outer, share = list(weights.strides[:column]), float(panel)
    for axis in sharing:
        share /= kernel.shape[axis]
        outer[axis] = int(share)
    inner = [math.ceil(stride * matmul.rows / rows) for stride in weights.strides[column + 1 :]]
    return Lookahead(term, panel, (*outer, 0, *inner))


def _for_next_batch(kernel: Kernel) -> list[int]:
    def is_upcoming(place: int) -> bool:
        return any(access.buffer.is_upcoming for access in accesses_of(needed_for(kernel.body, [place])))

    return list(filter(is_upcoming, _places(kernel, "prefetch")))


def _places(kernel: Kernel, *operations: str) -> list[int]:
    return [place for place, each in enumerate(kernel.body) if each.operation in operations]


def _prefetch(kernel: Kernel) -> Tiled:
    """One prefetch for each cache line, and one more since a row may start within a line."""
    table = kernel.body[-1].argument
    line = ALIGNMENT // table.buffer.dtype.itemsize
    axes = [kernel.axes[axis] for axis in memory_order(table.strides)]
    picks = [axis for axis in axes if table.strides[axis.source] == 0]
    row = [axis for axis in axes if table.strides[axis.source] != 0]
    if row and table.strides[row[-1].source] == 1:
        row[-1] = Axis(row[-1].source, (row[-1].extent + line - 2) // line + 1, line)
    return Tiled(kernel.with_axes(picks + row + [UNIT] * (2 - len(axes))), 1, 1, "scalar", split=0)
