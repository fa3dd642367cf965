"""Operand packing: copies that lay out a kernel's operands for SIMD loads and for the caches."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

from tinygrad_lite.compiler.ir.buffers import Access, dense
from tinygrad_lite.compiler.ir.costs import is_worth_transposing
from tinygrad_lite.compiler.ir.extents import hint
from tinygrad_lite.compiler.ir.kernels import Axis, Instruction, Kernel, copy
from tinygrad_lite.compiler.ir.layouts import with_fastest
from tinygrad_lite.compiler.passes.memory import PAGE
from tinygrad_lite.compiler.tuning import TUNING
from tinygrad_lite.ops.primitive import Shape


def contiguous(kernel: Kernel, lane_axis: int, before: list[Kernel]) -> tuple[Kernel, list[Kernel]]:
    """The kernel with unit strides along the SIMD axis where that pays, and the copies to run after it."""
    extents, column = kernel.extents, len(kernel.shape) - 1
    after: list[Kernel] = []

    def packed(each: Instruction, extents: Shape, axis: int, must: bool = False) -> Instruction:
        if not (must and each.argument.strides[axis] not in (0, 1)) and not is_worth_transposing(each, extents, axis):
            return each
        order = with_fastest(each.argument.strides, axis)
        return _repacked(each, extents, order, before if each.operation == "load" else after)

    terms = [packed(each, extents, lane_axis, kernel.reduction == "dot" and all(extents)) for each in kernel.terms]
    body = [packed(each, kernel.shape, column) for each in kernel.body]
    return replace(kernel, terms=tuple(terms), body=tuple(body)), after


def in_panels(kernel: Kernel, width: int, before: list[Kernel]) -> tuple[Kernel, list[Kernel]]:
    """The matmul with its large operands packed into contiguous panels, and a matmul for any columns left over.

    A tile walks down an operand. If its rows are a power of two apart, they cause conflict misses in the cache.
    """
    *batch, rows, columns = kernel.shape
    if len(kernel.reduced) > 1 or not all(kernel.reduced):
        return kernel, []
    is_right = [term.argument.strides[len(batch) + 1] != 0 for term in kernel.terms]
    reuse = TUNING.panel_reuse
    is_reused = [rows >= reuse and columns > width if right else columns >= reuse for right in is_right]
    wanted = [
        reused and _has_conflict_misses(term.argument, kernel.reduced[0])
        for term, reused in zip(kernel.terms, is_reused, strict=True)
    ]
    rest: list[Kernel] = []
    if any(itertools.compress(wanted, is_right)):
        kernel, rest = whole_panels(kernel, width)
    extents, rank = kernel.extents, len(kernel.shape)
    terms = [
        _repacked(term, extents, [*range(rank - 1), rank, rank - 1], before) if is_wanted else term
        for term, is_wanted in zip(kernel.terms, wanted, strict=True)
    ]
    return replace(kernel, terms=tuple(terms)), rest


def _has_conflict_misses(operand: Access, length: int) -> bool:
    stride = operand.strides[-1] * operand.buffer.dtype.itemsize
    return stride != 0 and length * math.gcd(hint(stride), PAGE) > TUNING.panel_cache_bytes


def whole_panels(kernel: Kernel, width: int) -> tuple[Kernel, list[Kernel]]:
    """The whole panels of columns, along a new batch axis, and the rest."""
    *others, columns = kernel.axes[: len(kernel.shape)]
    count, left = divmod(columns.extent, width)
    panel = Axis(columns.source, count, width)
    panels = kernel.with_axes([*others[:-1], panel, *others[-1:], columns._replace(extent=width)])
    return panels, [kernel.from_step(columns.source, count * width)] if left else []


def _repacked(each: Instruction, extents: Shape, order: Sequence[int], copies: list[Kernel]) -> Instruction:
    """A load or a store that uses a new array with its axes in `order`. The copy to or from it is added to `copies`."""
    access = each.argument
    shape = tuple(extent if stride else 1 for extent, stride in zip(extents, access.strides, strict=True))
    packed = dense(shape, each.dtype, order)
    source, destination = (access, packed) if each.operation == "load" else (packed, access)
    copies.append(copy(shape, source, destination).without_unit_axes())
    strides = [new if old else 0 for new, old in zip(packed.strides, access.strides, strict=True)]
    return each._replace(argument=packed.with_strides(strides))
