"""Where arrays lie in memory. New ones follow the layout of those that they are made from, as in NumPy."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tinygrad_lite.compiler.ir.buffers import Access, dense
from tinygrad_lite.compiler.ir.graph import DType
from tinygrad_lite.ops.primitive import Primitive, Shape


def memory_order(strides: Sequence[int]) -> list[int]:
    """Axes from the slowest to the fastest."""
    return sorted(range(len(strides)), key=lambda axis: -abs(strides[axis]))


def dense_like(shape: Shape, dtype: DType, models: Iterable[Sequence[int]]) -> Access:
    """A new array, laid out as the first of some strides that is not broadcast along any axis."""
    for strides in models:
        if len(strides) == len(shape) and all(s or extent == 1 for s, extent in zip(strides, shape, strict=True)):
            return dense(shape, dtype, memory_order(strides))
    return dense(shape, dtype)


def with_fastest(strides: Sequence[int], axis: int) -> list[int]:
    """The memory order with one axis moved to the end."""
    return sorted(memory_order(strides), key=lambda each: each == axis % len(strides))


def viewed(access: Access, shape: Shape, primitive: Primitive, options: dict[str, Any]) -> Access | None:
    """Where a view of an array lies, found by letting NumPy view untouched memory. None if it had to copy."""
    memory = np.empty(access.buffer.size, np.uint8)
    view = primitive.forward(np.ndarray(shape, np.uint8, memory, access.offset, access.strides), **options)
    if not np.may_share_memory(view, memory):
        return None
    return Access(access.buffer, view.ctypes.data - memory.ctypes.data, view.strides, access.loop_stride)


def row(stack: Access, length: int, reverse: bool) -> Access:
    """The row of an array that each repetition of a loop sees."""
    step, *strides = stack.strides
    return Access(
        stack.buffer, stack.offset + (length - 1) * step * reverse, tuple(strides), -step if reverse else step
    )
