"""Cross-correlation over any number of spatial axes, as in convolutional layers.

Inputs are `(batch, groups, channels, *space)`, kernels `(groups, outputs, channels, *taps)` and results
`(batch, groups, outputs, *positions)`. This is a primitive because its derivatives are correlations too; composed from
windows and a matmul, the backward pass would store every element of every window.
"""

import itertools
import math
from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import as_strided, sliding_window_view

from tinygrad_lite.ops.gathers import flip
from tinygrad_lite.ops.indexing import slice_scatter
from tinygrad_lite.ops.primitive import ArrayType, Primitive, Shape, Value
from tinygrad_lite.ops.shape_rules import common_dtype
from tinygrad_lite.ops.shapes import moveaxis, reshape_p, swapaxes, transpose_p

# Zeros to add before and after each spatial axis. A negative number crops.
type Padding = Sequence[tuple[int, int]]


def output_extents(space: Shape, taps: Shape, stride: Shape, dilation: Shape) -> Shape:
    """The spatial shape of the output of a correlation without padding."""
    axes = zip(space, taps, stride, dilation, strict=True)
    return tuple([max(0, (extent - (count - 1) * gap - 1) // step + 1) for extent, count, step, gap in axes])


def input_extents(count: Shape, taps: Shape, stride: Shape, dilation: Shape) -> Shape:
    """The smallest spatial shape of an input that gives an output of shape `count`."""
    axes = zip(count, taps, stride, dilation, strict=True)
    return tuple([(times - 1) * step + (length - 1) * gap + 1 for times, length, step, gap in axes])


def padded(x: Value, padding: Padding, always_slices: bool = False) -> Value:
    """`x` with zeros around its last axes. With `always_slices` it is sliced even if there is nothing to crop."""
    space = x.shape[x.ndim - len(padding) :]
    pairs = list(zip(space, padding, strict=True))
    if always_slices or any(min(pair) < 0 for pair in padding):
        x = x[..., *[slice(max(-before, 0), max(extent + min(after, 0), 0)) for extent, (before, after) in pairs]]
    shape = x.shape[: -len(padding)] + tuple([before + extent + after for extent, (before, after) in pairs])
    if shape == x.shape:
        return x
    starts = [max(before, 0) for before, _ in padding]
    key = ..., *[slice(start, start + extent) for start, extent in zip(starts, x.shape[-len(padding) :], strict=True)]
    return slice_scatter(x, keys=(key,), shape=shape)


def transposed_correlation(
    x: Value, kernel: Value, stride: Shape, dilation: Shape, start: Shape, space: Shape
) -> Value:
    """Transposed convolution, cropped to the spatial shape `space` from the offset `start`."""
    if max(stride) > 1:
        return _polyphase_correlation(x, _dilated(kernel, dilation), stride, start, space)
    needed = input_extents(space, kernel.shape[3:], stride, dilation)
    before = [full - extent - first for full, extent, first in zip(needed, space, start, strict=True)]
    padding = tuple([(b, full - b - extent) for b, full, extent in zip(before, needed, x.shape[3:], strict=True)])
    flipped = flip(swapaxes(kernel, 1, 2), tuple(range(3, kernel.ndim)))
    return correlation(x, flipped, stride=stride, dilation=dilation, padding=padding)


def _dilated(kernel: Value, dilation: Shape) -> Value:
    if max(dilation) == 1:
        return kernel
    shape = kernel.shape[:3] + tuple([(n - 1) * gap + 1 for n, gap in zip(kernel.shape[3:], dilation, strict=True)])
    return slice_scatter(kernel, keys=((..., *[slice(None, None, gap) for gap in dilation]),), shape=shape)


def _polyphase_correlation(x: Value, kernel: Value, stride: Shape, start: Shape, space: Shape) -> Value:
    """Polyphase decomposition: only every stride-th tap reaches an output, so each phase has stride 1."""
    ones, rank = (1,) * len(stride), len(stride)
    kernel = padded(kernel, [(0, -taps % step) for taps, step in zip(kernel.shape[3:], stride, strict=True)])
    taps = [count // step for count, step in zip(kernel.shape[3:], stride, strict=True)]
    kernel = reshape_p(kernel, shape=(*kernel.shape[:3], *itertools.chain(*zip(taps, stride, strict=True))))
    kernel = transpose_p(kernel, axes=(0, 1, *range(4, 3 + 2 * rank, 2), 2, *range(3, 3 + 2 * rank, 2)))
    kernel = reshape_p(kernel, shape=(*kernel.shape[:2], -1, *taps))  # The phases become channels.
    first, skipped = zip(*map(divmod, start, stride), strict=True)
    counts = tuple([math.ceil((n + extent) / step) for n, extent, step in zip(skipped, space, stride, strict=True)])
    phases = np.split(transposed_correlation(x, kernel, ones, ones, first, counts), math.prod(stride), 2)
    keys = tuple([(..., *map(slice, phase, [None] * rank, stride)) for phase in np.ndindex(stride)])
    full = slice_scatter(*phases, keys=keys, shape=(*phases[0].shape[:3], *map(int.__mul__, counts, stride)))
    return full[..., *[slice(n, n + extent) for n, extent in zip(skipped, space, strict=True)]]


def input_vjp(g: Value, y: Value, x: Value, kernel: Value, stride: Shape, dilation: Shape, padding: Padding) -> Value:
    return transposed_correlation(g, kernel, stride, dilation, tuple([before for before, _ in padding]), x.shape[3:])


def _kernel_vjp(g: Value, y: Value, x: Value, kernel: Value, stride: Shape, dilation: Shape, padding: Padding) -> Value:
    # Correlate the input with the cotangent as the kernel, with the batch and channel axes swapped.
    used = padded(x, padding)[..., *map(slice, input_extents(g.shape[3:], kernel.shape[3:], stride, dilation))]
    options = {"stride": dilation, "dilation": stride, "padding": ((0, 0),) * len(stride)}
    return moveaxis(correlation(swapaxes(used, 0, 2), moveaxis(g, 0, 2), **options), 0, 2)


def _correlate(x: Value, kernel: Value, stride: Shape, dilation: Shape, padding: Padding) -> Value:
    return valid_correlation(padded(x, padding), kernel, stride=stride, dilation=dilation)


def _im2col_correlate(x: Value, kernel: Value, stride: Shape, dilation: Shape) -> Value:
    """Partial im2col and a matmul. The first spatial axis is not unfolded: its windows are overlapping views."""
    count = output_extents(x.shape[3:], kernel.shape[3:], stride, dilation)
    if not (x.size and kernel.size and all(count)):
        return np.zeros((*x.shape[:2], kernel.shape[1], *count), x.dtype)
    if dilation[0] > 1:
        return _im2col_correlate(x[:, :, :, None], kernel[:, :, :, None], (1, *stride), (1, *dilation))[:, :, :, 0]
    (batch, groups, channels, height), (outputs, _, lines, *taps) = x.shape[:4], kernel.shape[1:]
    depth, width = channels * math.prod(taps), math.prod(count[1:]) * batch
    # The copy has to move long runs, so either the channels or the batch are made the fastest axis.
    channels_last = channels > 1 and x.strides[2] == x.itemsize
    x = x if channels_last else np.moveaxis(np.ascontiguousarray(np.moveaxis(x, 0, -1)), -1, 0)
    batch_stride, group_stride, channel_stride, line_stride, *inner_strides = x.strides
    tap_strides, window_strides = ([*map(int.__mul__, inner_strides, each[1:])] for each in (dilation, stride))
    shape = groups, height, *taps, channels, *count[1:], batch
    unfolded = as_strided(
        x, shape, (group_stride, line_stride, *tap_strides, channel_stride, *window_strides, batch_stride)
    )
    if channels_last:
        order = 0, *range(len(taps) + 3, len(shape)), *range(1, len(taps) + 3)
        unfolded = unfolded.transpose(order).reshape(groups, width, height * depth).mT
    else:
        unfolded = unfolded.reshape(groups, height * depth, width)
    windows = sliding_window_view(unfolded, lines * depth, 1)[:, :: stride[0] * depth].mT
    # BLAS packs the operands of a large matmul, which does not pay for few outputs. In that case each line of the
    # kernel gets a matmul of its own.
    splits = lines if depth > 4 * outputs else 1
    kernel = np.moveaxis(kernel, 2, -1).reshape(groups, 1, outputs, splits, -1).swapaxes(2, 3)
    partials = kernel @ windows.reshape(groups, count[0], splits, -1, width)
    result = partials[:, :, 0] if splits == 1 else partials.sum(axis=2, dtype=partials.dtype)
    return np.moveaxis(result.reshape(groups, count[0], outputs, *count[1:], batch), (-1, 1), (0, 3))


def _valid_correlation_type(x: Value, kernel: Value, stride: Shape, dilation: Shape) -> ArrayType:
    space = output_extents(x.shape[3:], kernel.shape[3:], stride, dilation)
    return (*x.shape[:2], kernel.shape[1], *space), common_dtype(x, kernel)


correlation: Primitive = Primitive("correlation", _correlate, input_vjp, _kernel_vjp, definition=_correlate)
# A correlation without padding.
valid_correlation = Primitive("valid_correlation", _im2col_correlate, shape_rule=_valid_correlation_type)
