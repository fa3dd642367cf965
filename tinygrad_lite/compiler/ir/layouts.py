"""Where arrays lie in memory. New ones follow the layout of those that they are made from, as in NumPy."""

import itertools
from collections.abc import Iterable, Sequence

from tinygrad_lite.compiler.ir.buffers import Access, dense
from tinygrad_lite.compiler.ir.graph import DType
from tinygrad_lite.ops.primitive import Shape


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


def common_shape(shapes: Iterable[Shape]) -> Shape:
    """The shape that several broadcast to."""
    axes = itertools.zip_longest(*map(reversed, shapes), fillvalue=1)
    return tuple([next((extent for extent in extents if extent != 1), 1) for extents in axes])[::-1]


def row(stack: Access, length: int, reverse: bool) -> Access:
    """The row of an array that each repetition of a loop sees."""
    step, *strides = stack.strides
    return Access(
        stack.buffer, stack.offset + (length - 1) * step * reverse, tuple(strides), -step if reverse else step
    )
