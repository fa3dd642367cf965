"""Lowers the operations that put an array together from pieces."""

from collections.abc import Sequence

import numpy as np

from tinygrad_lite.compiler.ir.buffers import Access
from tinygrad_lite.compiler.ir.extents import is_static
from tinygrad_lite.compiler.ir.graph import Node
from tinygrad_lite.compiler.ir.kernels import copy, fill
from tinygrad_lite.compiler.ir.layouts import dense_like
from tinygrad_lite.compiler.ir.views import Range, ResolvedKey, resolved, sliced
from tinygrad_lite.compiler.lower.builder import StepBuilder
from tinygrad_lite.ops.indexing import Key
from tinygrad_lite.ops.primitive import Shape


def lower_concatenate(builder: StepBuilder, node: Node, *arrays: Node, axis: int) -> Access:
    """One copy for each array."""
    result, start = dense_like(node.shape, node.dtype, [builder.place(array).strides for array in arrays]), 0
    result.buffer.has_disjoint_writes = True
    for array in arrays:
        builder.run(copy(array.shape, builder.place(array), result._replace(offset=start * result.strides[axis])))
        start += array.shape[axis]
    return result


def lower_slice_scatter(builder: StepBuilder, node: Node, *values: Node, keys: Sequence[Key], shape: Shape) -> Access:
    """Zeros, and then one copy for each value. Values that overlap are added up. A whole one needs no copy."""
    slices = [resolved(key, shape) for key in keys]
    if slices == [tuple([Range(0, 1, extent) for extent in shape])] and values[0].shape == shape:
        return builder.place(values[0])
    result = dense_like(shape, node.dtype, [builder.place(values[0]).strides])
    is_disjoint, total = _are_disjoint(slices, shape), sum(value.size for value in values)
    # A margin of zeros, as around an image, is written once for all runs.
    result.buffer.has_disjoint_writes = is_disjoint and 8 * total >= node.size
    result.buffer.is_zeroed = result.buffer.has_disjoint_writes and total != node.size
    if not result.buffer.has_disjoint_writes:
        builder.run(fill(shape, result))
    for value, key in zip(values, keys, strict=True):
        target, _ = sliced(result, shape, key)
        builder.run(copy(value.shape, builder.place(value), target, "store" if is_disjoint else "accumulate"))
    return result


def _are_disjoint(keys: Sequence[ResolvedKey], shape: Shape) -> bool:
    """Whether it is sure that no element is in two slices. Axes that all of them take whole make no difference."""
    entries = [
        [each if isinstance(each, Range) else Range(each, 1, 1) for each in key if each is not None] for key in keys
    ]
    axes = [axis for axis, extent in enumerate(shape) if any(each[axis] != (0, 1, extent) for each in entries)]
    numbers = [number for each in entries for axis in axes for number in (shape[axis], *each[axis])]
    if len(keys) == 1 or not is_static(*numbers):
        return len(keys) == 1
    covered = np.zeros([shape[axis] for axis in axes], bool)
    for each in entries:
        chosen = np.ix_(*[each[axis].start + each[axis].step * np.arange(each[axis].length) for axis in axes])
        if covered[chosen].any():
            return False
        covered[chosen] = True
    return True
