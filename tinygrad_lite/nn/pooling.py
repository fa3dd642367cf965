"""Pooling layers, and `Flatten`."""

import itertools
import math
from typing import Any, ClassVar

import numpy as np

from tinygrad_lite.autograd.tensor import as_tensor
from tinygrad_lite.errors import ShapeError
from tinygrad_lite.nn.convolution import AXIS_NAMES, Sizes, per_axis
from tinygrad_lite.nn.module import Module
from tinygrad_lite.ops.activations import as_floating
from tinygrad_lite.ops.arithmetic import select
from tinygrad_lite.ops.convolution import input_extents, output_extents, padded
from tinygrad_lite.ops.gathers import windows
from tinygrad_lite.ops.primitive import Shape, Value
from tinygrad_lite.ops.shapes import along
from tinygrad_lite.state import active_tracer

type PaddingPairs = list[tuple[int, int]]


def _fitted(x: Value, pads: PaddingPairs) -> Any:
    """A trace crops even sizes too, by nothing, so that one polymorphic program serves both them and odd ones."""
    return padded(x, pads, always_slices=active_tracer.get() is not None)


class _Pool(Module):
    rank: ClassVar[int]

    def __init__(self, size: Sizes, stride: Sizes | None, padding: Sizes, dilation: Sizes, ceil_mode: bool) -> None:
        self.kernel_size, self.ceil_mode = per_axis("kernel_size", size, self.rank), ceil_mode
        self.stride = per_axis("stride", size if stride is None else stride, self.rank)
        self.padding = per_axis("padding", padding, self.rank, minimum=0)
        self.dilation, self.axes = per_axis("dilation", dilation, self.rank), tuple(range(-self.rank, 0))
        if any(2 * pad > extent for pad, extent in zip(self.padding, self.kernel_size, strict=True)):
            raise ValueError(f"padding may be at most half of kernel_size, {self.kernel_size}, not {self.padding}.")

    def _padding_pairs(self, shape: Shape) -> PaddingPairs:
        """The padding (negative to crop) before and after each spatial axis with which the windows tile it exactly."""
        if len(shape) - self.rank not in (1, 2):
            raise ShapeError(f"pooling needs the shape (batch, channels, {AXIS_NAMES[self.rank]}), but got {shape}.")
        space, padding, stride = np.array(shape[-self.rank :]), np.array(self.padding), np.array(self.stride)
        room = space + 2 * padding + (stride - 1) * self.ceil_mode
        count = np.array(output_extents(tuple(room), self.kernel_size, self.stride, self.dilation))
        count -= (count - 1) * stride >= space + padding  # No window starts beyond the image.
        if count.min() < 1:
            raise ShapeError(f"the window {self.kernel_size} does not fit in an input of size {shape[-self.rank :]}.")
        after = input_extents(tuple(count), self.kernel_size, self.stride, self.dilation) - space - padding
        return list(zip(self.padding, after.tolist(), strict=True))

    def _windows(self, x: Any) -> Any:
        """The windows of a padded image, as `(..., rows, columns, height, width)`."""
        first = x.ndim - self.rank
        if self.stride == self.kernel_size and max(self.dilation) == 1:  # Its gradient is then a mere reshape.
            pairs = [(extent // taps, taps) for extent, taps in zip(x.shape[first:], self.kernel_size, strict=True)]
            x = x.reshape(*x.shape[:first], *itertools.chain(*pairs))
            return np.moveaxis(x, range(first + 1, x.ndim, 2), self.axes)
        for axis, taps, step, gap in zip(
            range(first, x.ndim), self.kernel_size, self.stride, self.dilation, strict=True
        ):
            x = windows(x, length=(taps - 1) * gap + 1, axis=axis)[*along(axis, step=step), ..., ::gap]
        return x

    def _describe(self) -> str:
        return f"kernel_size={self.kernel_size}, stride={self.stride}"


class _MaxPool(_Pool):
    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        *,
        ceil_mode: bool = False,
    ) -> None:
        super().__init__(kernel_size, stride, padding, dilation, ceil_mode)

    def forward(self, x: Value) -> Any:
        x = as_floating(as_tensor(x))
        pads = self._padding_pairs(x.shape)
        inside = padded(np.ones(x.shape[-self.rank :], bool), pads)
        x = _fitted(x, pads)
        return self._windows(x if inside.all() else select(inside, x, -np.inf)).max(axis=self.axes)


class MaxPool1d(_MaxPool):
    """`MaxPool2d` for `(batch, channels, length)`."""

    rank = 1


class MaxPool2d(_MaxPool):
    """The largest value in each window. `stride` is by default `kernel_size`. Tied values share the gradient.

    >>> MaxPool2d(2)(np.ones((1, 3, 8, 8))).shape
    (1, 3, 4, 4)
    """

    rank = 2


class _AvgPool(_Pool):
    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> None:
        super().__init__(kernel_size, stride, padding, 1, ceil_mode)
        self.count_include_pad = count_include_pad

    def forward(self, x: Value) -> Any:
        x = as_floating(as_tensor(x))
        pads = self._padding_pairs(x.shape)
        border = self.padding if self.count_include_pad else (0,) * self.rank
        counted = np.ones(np.add(x.shape[-self.rank :], np.multiply(border, 2)), x.dtype)
        counted = padded(counted, [(before - n, after - n) for (before, after), n in zip(pads, border, strict=True)])
        return self._windows(_fitted(x, pads)).sum(axis=self.axes) / self._windows(counted).sum(axis=self.axes)


class AvgPool1d(_AvgPool):
    """`AvgPool2d` for `(batch, channels, length)`."""

    rank = 1


class AvgPool2d(_AvgPool):
    """The mean of each window. Padding counts as zeros, or with `count_include_pad=False` not at all."""

    rank = 2


class GlobalAvgPool(Module):
    """The mean over all spatial axes: `(batch, channels, ...)` becomes `(batch, channels)`."""

    def forward(self, x: Value) -> Any:
        x = as_floating(as_tensor(x))
        if x.ndim < 3:
            raise ShapeError(f"global pooling needs the shape (batch, channels, ...), but got {x.shape}.")
        return x.mean(axis=tuple(range(2, x.ndim)))


class Flatten(Module):
    """Merges the axes from `start_dim` to `end_dim`: by default all but the batch."""

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        self.start_dim, self.end_dim = start_dim, end_dim

    def forward(self, x: Value) -> Any:
        x = as_tensor(x)
        first, last = [axis + x.ndim if axis < 0 else axis for axis in (self.start_dim, self.end_dim)]
        if not 0 <= first <= last < x.ndim:
            raise ShapeError(f"the shape {x.shape} has no axes from {self.start_dim} to {self.end_dim} to flatten.")
        return x.reshape(*x.shape[:first], math.prod(x.shape[first : last + 1]), *x.shape[last + 1 :])
