"""Building arrays from others: blocks, grids and evenly spaced values."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tinygrad_lite.errors import ShapeError
from tinygrad_lite.ops.arithmetic import as_inexact, astype, power, select
from tinygrad_lite.ops.checks import require
from tinygrad_lite.ops.primitive import Value, as_array, implements
from tinygrad_lite.ops.shapes import as_arrays, broadcast_to, concatenate, moveaxis, ravel, vector_along, with_rank


def _map_or_single(function: Callable[[Value], Value], arrays: Sequence[Value]) -> Value:
    return function(arrays[0]) if len(arrays) == 1 else tuple(map(function, arrays))


def _atleast_3d(a: Value) -> Value:
    a = with_rank(a, 2)
    return a[..., None] if a.ndim == 2 else a


@implements(np.atleast_1d)
def atleast_1d(*arys: Value) -> Value:
    return _map_or_single(lambda a: with_rank(a, 1), arys)


@implements(np.atleast_2d)
def atleast_2d(*arys: Value) -> Value:
    return _map_or_single(lambda a: with_rank(a, 2), arys)


@implements(np.atleast_3d)
def atleast_3d(*arys: Value) -> Value:
    return _map_or_single(_atleast_3d, arys)


@implements(np.dstack)
def dstack(tup: Sequence[Value]) -> Value:
    return concatenate([_atleast_3d(array) for array in as_arrays(*tup)], 2)


@implements(np.column_stack)
def column_stack(tup: Sequence[Value]) -> Value:
    return concatenate([with_rank(array, 2).T if array.ndim < 2 else array for array in as_arrays(*tup)], 1)


@implements(np.append)
def append(arr: Value, values: Value, axis: int | None = None) -> Value:
    return concatenate([arr, values], axis)


@implements(np.block)
def block(arrays: Any) -> Value:
    leaves, depths = zip(*_blocks(arrays, 0), strict=True)
    if len(set(depths)) > 1:
        raise ValueError(f"block needs every array at the same depth of lists, but found depths {sorted(set(depths))}.")
    pieces = as_arrays(*leaves)
    rank, remaining = max(depths[0], *[piece.ndim for piece in pieces]), iter(pieces)

    def join(part: Any, axis: int) -> Value:
        return concatenate([join(each, axis + 1) for each in part], axis) if axis else with_rank(next(remaining), rank)

    return join(arrays, -depths[0])


def _blocks(part: Any, depth: int) -> list[tuple[Value, int]]:
    """The arrays in nested lists, each with its depth."""
    if isinstance(part, tuple) or (isinstance(part, list) and not part):
        raise TypeError("block arranges arrays with lists that are not empty, and never with tuples.")
    return [leaf for each in part for leaf in _blocks(each, depth + 1)] if isinstance(part, list) else [(part, depth)]


@implements(np.broadcast_arrays)
def broadcast_arrays(*args: Value) -> tuple[Value, ...]:
    shape = np.broadcast_shapes(*map(np.shape, args))
    return tuple([broadcast_to(array, shape) for array in args])


@implements(np.meshgrid)
def meshgrid(*xi: Value, copy: bool = True, sparse: bool = False, indexing: str = "xy") -> tuple[Value, ...]:
    if indexing not in ("xy", "ij"):
        raise ValueError(f"indexing must be 'xy' or 'ij', not {indexing!r}.")
    axes = [1, 0, *range(2, len(xi))] if indexing == "xy" and len(xi) > 1 else range(len(xi))
    vectors = [with_rank(vector_along(ravel(x), axis, len(xi)), len(xi)) for x, axis in zip(xi, axes, strict=True)]
    grids = vectors if sparse else broadcast_arrays(*vectors)
    return tuple([grid.copy() if copy and isinstance(grid, np.ndarray) else grid for grid in grids])


@implements(np.linspace)
def linspace(
    start: Value,
    stop: Value,
    num: int = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: DTypeLike | None = None,
    axis: int = 0,
) -> Value:
    if operator.index(num) < 0:
        raise ValueError(f"linspace cannot make {num} values.")
    start, stop = map(as_inexact, as_arrays(start, stop))
    intervals = num - 1 if endpoint else num
    step = (stop - start) / max(intervals, 1)
    counts = vector_along(np.arange(num, dtype=step.dtype), 0, step.ndim + 1)
    values = counts * step + start
    if endpoint and num > 1:  # Rounding must not move the last value.
        values = select(counts == intervals, stop, values)
    if dtype is not None:
        values = astype(np.floor(values) if np.issubdtype(dtype, np.integer) else values, dtype)
    values = moveaxis(values, 0, axis)
    return (values, step if intervals > 0 else np.nan) if retstep else values


@implements(np.logspace)
def logspace(
    start: Value,
    stop: Value,
    num: int = 50,
    endpoint: bool = True,
    base: Value = 10.0,
    dtype: DTypeLike | None = None,
    axis: int = 0,
) -> Value:
    start, stop, base = broadcast_arrays(*as_arrays(start, stop, base))
    values = moveaxis(power(base, linspace(start, stop, num, endpoint)), 0, axis)
    return values if dtype is None else astype(values, dtype)


@implements(np.geomspace)
def geomspace(
    start: Value, stop: Value, num: int = 50, endpoint: bool = True, dtype: DTypeLike | None = None, axis: int = 0
) -> Value:
    start, stop = map(as_inexact, as_arrays(start, stop))
    ratio = stop / start
    ratio = require(ratio, (ratio > 0) & (start != 0), "geomspace needs ends of one sign, neither 0.", ValueError)
    fractions = vector_along(np.linspace(0, 1, num, endpoint, dtype=ratio.dtype), 0, ratio.ndim + 1)
    values = moveaxis(select(fractions == 1, stop, start * power(ratio, fractions)), 0, axis)
    return values if dtype is None else astype(values, dtype)


@implements(np.vander)
def vander(x: Value, N: int | None = None, increasing: bool = False) -> Value:
    x = as_array(x)
    if x.ndim != 1:
        raise ShapeError(f"vander needs a vector, but got shape {x.shape}")
    exponents = np.arange(len(x) if N is None else N, dtype=x.dtype if x.dtype.kind == "f" else int)
    return power(x[:, None], exponents if increasing else exponents[::-1])
