"""Variance, weighted means and correlation, and the reductions that skip NaN."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import DTypeLike

from tinygrad_lite.errors import ShapeError
from tinygrad_lite.ops import reductions, sorting
from tinygrad_lite.ops.arithmetic import as_inexact, astype, discard, select
from tinygrad_lite.ops.checks import require
from tinygrad_lite.ops.matrices import diagonal
from tinygrad_lite.ops.primitive import Primitive, Shape, Value, as_array, implements
from tinygrad_lite.ops.shapes import Axes, as_arrays, broadcast_to, concatenate, moveaxis, squeeze, with_rank
from tinygrad_lite.ops.squares import mean_square, root_of_squares


def _centered(a: Value, axis: Axes, where: Value = True) -> Value:
    # The second pass removes the rounding error of the first mean, which matters for data far from zero.
    for _ in range(2):
        a = a - reductions.mean(a, axis, keepdims=True, where=where)
    return a


# As one primitive it records one node instead of six, and its gradient needs only one pass.
centered = Primitive(
    "centered", _centered, lambda g, y, a, axis: g - reductions.mean(g, axis, keepdims=True), definition=_centered
)


def _deviations(a: Value, axis: Axes, dtype: DTypeLike | None, where: Value, mean: Value) -> tuple[Value, Shape]:
    """The distances from the mean, which are 0 outside `where`, and the axes to add their squares over."""
    a = reductions.masked(as_inexact(a) if dtype is None else astype(a, dtype), where, 0)
    if mean is None and where is True:
        axes = reductions.as_axes(axis, a.ndim)
        return centered(a, axis=axes), axes
    deviations = reductions.masked(_centered(a, axis, where) if mean is None else a - mean, where, 0)
    return deviations, reductions.as_axes(axis, deviations.ndim)


def _degrees_of_freedom(count: Value, ddof: float, correction: float | None, dtype: DTypeLike) -> Value:
    if correction is not None and ddof != 0:
        raise ValueError("ddof and correction mean the same. Give only one.")
    dof = count - (ddof if correction is None else correction)
    if type(dof) is int:
        return max(dof, 0)
    return astype(np.maximum(dof, 0), np.promote_types(dtype, np.float32))


@implements(np.var)
def var(
    a: Value,
    axis: Axes = None,
    dtype: DTypeLike | None = None,
    *,
    ddof: float = 0,
    keepdims: bool = False,
    where: Value = True,
    mean: Value = None,
    correction: float | None = None,
) -> Value:
    deviations, axes = _deviations(a, axis, dtype, where, mean)
    dof = _degrees_of_freedom(reductions.count(as_array(a), axis, keepdims, where), ddof, correction, deviations.dtype)
    return mean_square(deviations, dof, axes=axes, keepdims=keepdims)


@implements(np.std)
def std(
    a: Value,
    axis: Axes = None,
    dtype: DTypeLike | None = None,
    *,
    ddof: float = 0,
    keepdims: bool = False,
    where: Value = True,
    mean: Value = None,
    correction: float | None = None,
) -> Value:
    deviations, axes = _deviations(a, axis, dtype, where, mean)
    dof = _degrees_of_freedom(reductions.count(as_array(a), axis, keepdims, where), ddof, correction, deviations.dtype)
    return root_of_squares(deviations, dof, axes=axes, keepdims=keepdims)


@implements(np.ptp)
def ptp(a: Value, axis: Axes = None, *, keepdims: bool = False) -> Value:
    return reductions.max(a, axis, keepdims=keepdims) - reductions.min(a, axis, keepdims=keepdims)


@implements(np.average)
def average(
    a: Value, axis: Axes = None, weights: Value = None, returned: bool = False, *, keepdims: bool = False
) -> Value:
    if weights is None:
        result = reductions.mean(a, axis, keepdims=keepdims)
        return (result, np.full_like(result, reductions.count(a, axis, keepdims, True))) if returned else result
    a, weights = map(as_inexact, as_arrays(a, weights))
    weights = _aligned(weights, a, axis)
    total = reductions.sum(weights, axis, keepdims=keepdims)
    total = require(total, total != 0, "The weights of an average add up to zero.", ZeroDivisionError)
    result = reductions.sum(a * weights, axis, keepdims=keepdims) / total
    return (result, broadcast_to(astype(total, result.dtype), result.shape)) if returned else result


def _aligned(weights: Value, a: Value, axis: Axes) -> Value:
    if weights.shape == a.shape:
        return weights
    axes = () if axis is None else normalize_axis_tuple(axis, a.ndim)
    if axis is None or weights.shape != tuple([a.shape[each] for each in axes]):
        raise ShapeError(f"average cannot apply weights of shape {weights.shape} to axis={axis} of shape {a.shape}")
    return moveaxis(with_rank(weights, a.ndim), range(-len(axes), 0), axes)


@implements(np.cov)
def cov(m: Value, y: Value = None, rowvar: bool = True, bias: bool = False, ddof: int | None = None) -> Value:
    arrays = as_arrays(m) if y is None else as_arrays(m, y)
    if any(array.ndim > 2 for array in arrays):
        raise ShapeError(f"cov needs vectors or matrices, but got shapes {[array.shape for array in arrays]}")
    rows = concatenate([with_rank(array, 2) if rowvar or array.ndim < 2 else array.T for array in arrays])
    rows = centered(as_inexact(rows), axis=1)
    dof = rows.shape[1] - (int(not bias) if ddof is None else ddof)
    return squeeze(rows @ rows.T / max(dof, 0))


@implements(np.corrcoef)
def corrcoef(x: Value, y: Value = None, rowvar: bool = True) -> Value:
    covariance = with_rank(cov(x, y, rowvar), 2)
    deviations = np.sqrt(diagonal(covariance))
    return squeeze(np.clip(covariance / deviations[:, None] / deviations, -1, 1))


def _skipping_nan(function: Callable[..., Value]) -> Callable[..., Value]:
    """The nan- form of a reduction that takes `where`."""

    def reduce(
        a: Value, axis: Axes = None, dtype: DTypeLike | None = None, *, where: Value = True, **options: Any
    ) -> Value:
        return function(a, axis, dtype, where=~np.isnan(a) & where, **options)

    return reduce


def _replacing_nan(function: Callable[..., Value], identity: float) -> Callable[..., Value]:
    def compute(a: Value, *arguments: Any, **options: Any) -> Value:
        return function(_without_nan(a, identity), *arguments, **options)

    return compute


def _without_nan(a: Value, identity: float) -> Value:
    return discard(np.isnan(a), identity, a) if a.dtype.kind == "f" else a


def _nan_extremum(function: Callable[..., Value], identity: float) -> Callable[..., Value]:
    def reduce(a: Value, axis: Axes = None, *, keepdims: bool = False) -> Value:
        result = function(_without_nan(a, identity), axis, keepdims=keepdims)
        all_nan = reductions.all(np.isnan(a), axis, keepdims=keepdims)
        return select(all_nan, np.nan, result) if a.dtype.kind == "f" else result

    return reduce


def _nan_arg_extremum(extreme: Callable[..., Value]) -> Callable[..., Value]:
    def locate(a: Value, axis: int | None = None, *, keepdims: bool = False) -> Value:
        best = extreme(a, axis, keepdims=True)
        best = require(best, ~np.isnan(best), "A slice holds nothing but NaN.", ValueError)
        return sorting.argmax(astype(a == best, np.int8), axis, keepdims=keepdims)

    return locate


nansum = implements(np.nansum)(_skipping_nan(np.sum))
nanprod = implements(np.nanprod)(_skipping_nan(np.prod))
nanmean = implements(np.nanmean)(_skipping_nan(np.mean))
nanvar = implements(np.nanvar)(_skipping_nan(np.var))
nanstd = implements(np.nanstd)(_skipping_nan(np.std))
nancumsum = implements(np.nancumsum)(_replacing_nan(np.cumsum, 0))
nancumprod = implements(np.nancumprod)(_replacing_nan(np.cumprod, 1))
nanmax = implements(np.nanmax)(_nan_extremum(reductions.max, -np.inf))
nanmin = implements(np.nanmin)(_nan_extremum(reductions.min, np.inf))
nanargmax = implements(np.nanargmax)(_nan_arg_extremum(nanmax))
nanargmin = implements(np.nanargmin)(_nan_arg_extremum(nanmin))
