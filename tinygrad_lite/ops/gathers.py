"""Functions that select, repeat or reorder elements, all by indexing."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.lib.stride_tricks import sliding_window_view as numpy_windows

from tinygrad_lite.errors import ShapeError
from tinygrad_lite.ops.arithmetic import astype
from tinygrad_lite.ops.indexing import index, slice_scatter
from tinygrad_lite.ops.piecewise import apply_index_mode
from tinygrad_lite.ops.primitive import Primitive, Value, as_array, implements
from tinygrad_lite.ops.shapes import (
    Axes,
    along,
    as_arrays,
    as_shape,
    broadcast_to,
    concatenate,
    concatenate_p,
    moveaxis,
    ravel,
    reshape,
    swapaxes,
    vector_along,
    with_axis,
    with_rank,
)


def _overlap_windows(g: Value, y: Value, x: Value, length: int, axis: int) -> Value:
    if length > y.shape[axis]:  # The two axes play the same part, so loop over the shorter one.
        g = swapaxes(g, axis, -1)
    keys = tuple([along(axis, offset, offset + g.shape[axis]) for offset in range(g.shape[-1])])
    return slice_scatter(*moveaxis(g, -1, 0), keys=keys, shape=x.shape) if keys else np.zeros(x.shape, x.dtype)


# A view, where gathering would take memory for every element of every window.
windows = Primitive("windows", lambda x, length, axis: numpy_windows(x, length, axis), _overlap_windows, kind="view")


@implements(numpy_windows)
def sliding_window_view(x: Value, window_shape: Any, axis: Axes = None) -> Value:
    lengths = as_shape(window_shape)
    axes = range(x.ndim) if axis is None else normalize_axis_tuple(axis, x.ndim, allow_duplicate=True)
    if len(lengths) != len(axes):
        raise ShapeError(f"sliding_window_view got the window {lengths} for {len(axes)} axes of shape {x.shape}")
    for length, each in zip(lengths, axes, strict=True):
        x = windows(x, length=length, axis=each)
    return x


@implements(np.take)
def take(a: Value, indices: Value, axis: int | None = None, *, mode: str = "raise") -> Value:
    a, axis = with_axis(a, axis)
    indices = as_array(indices)
    if indices.dtype == bool or indices.size == 0:
        indices = astype(indices, np.intp)
    return index(a, (*[slice(None)] * axis, apply_index_mode(indices, a.shape[axis], mode)))


@implements(np.take_along_axis)
def take_along_axis(arr: Value, indices: Value, axis: int | None = -1) -> Value:
    (arr, axis), indices = with_axis(arr, axis), as_array(indices)
    if indices.dtype.kind not in "iu":
        raise IndexError(f"take_along_axis needs integer indices, not {indices.dtype}.")
    if indices.ndim != arr.ndim:
        raise ShapeError(f"take_along_axis needs as many axes in the indices {indices.shape} as in {arr.shape}")
    key = [indices if each == axis else vector_along(np.arange(n), each, arr.ndim) for each, n in enumerate(arr.shape)]
    return index(arr, tuple(key))


@implements(np.compress)
def compress(condition: Value, a: Value, axis: int | None = None) -> Value:
    if np.ndim(condition) != 1:
        raise ShapeError(f"compress needs a condition with one axis, but got shape {np.shape(condition)}")
    return take(a, np.flatnonzero(condition), axis)


@implements(np.extract)
def extract(condition: Value, arr: Value) -> Value:
    return take(arr, np.flatnonzero(condition))


@implements(np.delete)
def delete(arr: Value, obj: Any, axis: int | None = None) -> Value:
    arr, axis = with_axis(arr, axis)
    return take(arr, np.delete(np.arange(arr.shape[axis]), _fixed(obj)), axis)


@implements(np.insert)
def insert(arr: Value, obj: Any, values: Value, axis: int | None = None) -> Value:
    arr, values = as_arrays(arr, values)
    # NumPy inserts the positions of the elements, so its rules for broadcasting `values` hold as they are.
    old, new = np.arange(arr.size).reshape(arr.shape), np.arange(values.size).reshape(values.shape) + arr.size
    return take(concatenate([arr, values], None, dtype=arr.dtype), np.insert(old, _fixed(obj), new, axis))


def _fixed(obj: Any) -> Any:
    """Positions that decide the shape of a result, and so cannot be left to run time."""
    return obj if isinstance(obj, (slice, list, tuple)) else np.asarray(obj)


@implements(np.repeat)
def repeat(a: Value, repeats: Any, axis: int | None = None) -> Value:
    a, axis = with_axis(a, axis)
    if np.ndim(repeats) > 0:
        return take(a, np.repeat(np.arange(a.shape[axis]), _fixed(repeats)), axis)
    before, extent, after = a.shape[:axis], a.shape[axis], a.shape[axis + 1 :]
    copies = broadcast_to(reshape(a, (*before, extent, 1, *after)), (*before, extent, repeats, *after))
    return reshape(copies, (*before, extent * repeats, *after))


@implements(np.tile)
def tile(A: Value, reps: Any) -> Value:
    reps = as_shape(reps)
    a = with_rank(A, len(reps))
    pairs = list(zip((1,) * (a.ndim - len(reps)) + reps, a.shape, strict=True))
    single = reshape(a, [each for extent in a.shape for each in (1, extent)])
    return reshape(broadcast_to(single, [each for pair in pairs for each in pair]), map(math.prod, pairs))


@implements(np.resize)
def resize(a: Value, new_shape: Any) -> Value:
    return take(a, np.resize(np.arange(a.size), new_shape)) if a.size else np.zeros_like(a, shape=new_shape)


def _rolled(x: Value, step: int, axis: int) -> Value:
    cut = -step % max(x.shape[axis], 1)
    return concatenate_p(x[along(axis, cut)], x[along(axis, None, cut)], axis=axis)


# Rolling the gradient back is one copy, where the gradients of two slices would be added into zeros.
roll_p: Primitive = Primitive(
    "roll", _rolled, lambda g, y, x, step, axis: roll_p(g, step=-step, axis=axis), definition=_rolled
)


@implements(np.roll)
def roll(a: Value, shift: Any, axis: Axes = None) -> Value:
    if axis is None:
        return reshape(roll(ravel(a), shift, 0), a.shape)
    if type(shift) is type(axis) is int:
        return roll_p(a, step=shift, axis=normalize_axis_index(axis, a.ndim))
    for step, each in np.broadcast(as_shape(shift), as_shape(axis)):
        a = roll(a, int(step), int(each))
    return a


@implements(np.flip)
def flip(m: Value, axis: Axes = None) -> Value:
    axes = range(m.ndim) if axis is None else normalize_axis_tuple(axis, m.ndim)
    return m[tuple([slice(None, None, -1 if each in axes else 1) for each in range(m.ndim)])]


@implements(np.flipud)
def flipud(m: Value) -> Value:
    return flip(m, 0)


@implements(np.fliplr)
def fliplr(m: Value) -> Value:
    return flip(m, 1)


@implements(np.rot90)
def rot90(m: Value, k: int = 1, axes: tuple[int, int] = (0, 1)) -> Value:
    first, second = normalize_axis_tuple(axes, m.ndim)
    for _ in range(k % 4):
        m = swapaxes(flip(m, second), first, second)
    return m


@implements(np.apply_along_axis)
def apply_along_axis(func1d: Any, axis: int, arr: Value, *arguments: Any, **options: Any) -> Value:
    axis = normalize_axis_index(axis, arr.ndim)
    lines = moveaxis(arr, axis, -1)
    results = np.stack([func1d(lines[place], *arguments, **options) for place in np.ndindex(lines.shape[:-1])])
    added = results.ndim - 1
    return moveaxis(reshape(results, lines.shape[:-1] + results.shape[1:]), range(-added, 0), range(axis, axis + added))
