"""Weight prepacking: in inference, a matmul reads its weights from panels that are packed once for all calls."""

import math
from dataclasses import replace

from tinygrad_lite.compiler.ir import costs
from tinygrad_lite.compiler.ir.buffers import Access, rearranged
from tinygrad_lite.compiler.ir.extents import is_static
from tinygrad_lite.compiler.ir.kernels import Kernel, accesses_of
from tinygrad_lite.compiler.ir.layouts import memory_order
from tinygrad_lite.compiler.ir.steps import Region, Step
from tinygrad_lite.compiler.ir.target import Target
from tinygrad_lite.compiler.passes.packing import whole_panels
from tinygrad_lite.compiler.tuning import TUNING


def prepack(steps: list[Step], target: Target) -> list[Step]:
    """The steps, with each matmul on prepacked weights where that pays."""
    packed: list[Step] = []
    for step in steps:
        if isinstance(step, Region):
            packed.append(step.with_body(prepack(step.body, target)))
        else:
            packed += _in_panels(step, target) if isinstance(step, Kernel) and step.reduction == "dot" else [step]
    return packed


def _in_panels(matmul: Kernel, target: Target) -> list[Kernel]:
    """The matmul for the whole panels of columns, and that for the rest."""
    weights = {access.buffer for access in accesses_of(matmul.terms) if _can_prepack(access, matmul)}
    if not weights:
        return [matmul]
    kernel = matmul.coalesced()
    column = costs.cheapest(kernel, target, weights, may_go_across=False).column
    varying = [n for n, term in enumerate(kernel.terms) if term.argument.strides[column]]
    if len(varying) != 1 or kernel.terms[varying[0]].argument.buffer not in weights:
        return [matmul]
    rows = max([kernel.shape[axis] for axis in costs.sharing_axes(kernel, column)], default=1)
    if rows == 1 and math.prod(kernel.extents) < TUNING.smallest_prepacked_for_one_row:
        return [matmul]
    columns = kernel.shape[column]
    lanes = target.lanes(kernel.terms[0].dtype, columns)
    width = min(columns, lanes * costs.matmul_tile(rows, math.ceil(columns / lanes), target.registers)[1])
    outer = sorted(kernel.axes[: len(kernel.shape)], key=lambda axis: axis.source == column)
    panels, rest = whole_panels(kernel.with_axes(outer), width)
    return [_prepacked(each, varying[0]).without_unit_axes() for each in (panels, *rest)]


def _can_prepack(access: Access, kernel: Kernel) -> bool:
    """Whether an operand is large enough weights, of which a copy would be no larger."""
    size = costs.footprint(access, kernel.extents)
    is_weights = access.buffer.packing is not None and not access.loop_stride and all(kernel.extents)
    return is_weights and is_static(size, access.offset) and TUNING.smallest_prepacked <= size <= access.buffer.size


def _prepacked(kernel: Kernel, place: int) -> Kernel:
    """The matmul with one of its terms laid out in the order in which it is read."""
    terms, rank = list(kernel.terms), len(kernel.shape)
    other = terms[1 - place].argument
    reduced = [rank + axis for axis in memory_order(other.strides[rank:])]
    packed = rearranged(terms[place].argument, kernel.extents, [*range(rank - 1), *reduced, rank - 1])
    terms[place] = terms[place]._replace(argument=packed)
    return replace(kernel, terms=tuple(terms))
