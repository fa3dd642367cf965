"""Lowers the operations that put an array together from pieces."""

from collections.abc import Sequence

import numpy as np

from tinygrad_lite.compiler.ir.buffers import Access
from tinygrad_lite.compiler.ir.graph import Node
from tinygrad_lite.compiler.ir.kernels import copy, fill
from tinygrad_lite.compiler.ir.layouts import dense_like, viewed
from tinygrad_lite.compiler.lower.builder import StepBuilder
from tinygrad_lite.ops.indexing import Key, slice_p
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
    """Zeros, and then one copy for each value. Values that overlap are added up."""
    result, covered = dense_like(shape, node.dtype, [builder.place(values[0]).strides]), np.zeros(shape, bool)
    for key in keys:
        covered[key] = True
    count, total = int(np.count_nonzero(covered)), sum(value.size for value in values)
    # A margin of zeros, as around an image, is written once for all runs.
    result.buffer.has_disjoint_writes = count == total >= node.size / 8
    result.buffer.is_zeroed = result.buffer.has_disjoint_writes and count < node.size
    if not result.buffer.has_disjoint_writes:
        builder.run(fill(shape, result))
    for value, key in zip(values, keys, strict=True):
        if value.size and (target := viewed(result, shape, slice_p, {"key": key})):
            builder.run(copy(value.shape, builder.place(value), target, "store" if count == total else "accumulate"))
    return result
