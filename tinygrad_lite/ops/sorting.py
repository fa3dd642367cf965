"""Sorting, searching and quantiles. Only finding the positions is primitive; the values are then gathered."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tinygrad_lite.errors import ShapeError
from tinygrad_lite.ops import reductions
from tinygrad_lite.ops.arithmetic import as_inexact, astype, select
from tinygrad_lite.ops.checks import require
from tinygrad_lite.ops.gathers import take, take_along_axis
from tinygrad_lite.ops.primitive import Primitive, Value, as_array, implements
from tinygrad_lite.ops.reductions import flatten_axes, reduced_shape
from tinygrad_lite.ops.shape_rules import probed_dtype
from tinygrad_lite.ops.shapes import Axes, along, as_arrays, moveaxis, reshape, vector_along, with_axis


def _position_of(name: str, find: Callable[..., Value], extreme: Callable[..., Value]) -> Primitive:
    def definition(x: Value, axis: int) -> Value:
        hits = (x == extreme(x, axis, keepdims=True)) | (x != x)
        return reductions.min(select(hits, vector_along(np.arange(x.shape[axis]), axis, x.ndim), x.shape[axis]), axis)

    return Primitive(name, find, definition=definition)


argmax_p = _position_of("argmax", np.argmax, reductions.max)
argmin_p = _position_of("argmin", np.argmin, reductions.min)
argsort_p = Primitive(
    "argsort", lambda x, axis: np.argsort(x, axis, stable=True), shape_rule=lambda x, axis: (x.shape, np.dtype(np.intp))
)
searchsorted_p = Primitive(
    "searchsorted",
    np.searchsorted,
    shape_rule=lambda table, x, side: (x.shape, probed_dtype(np.searchsorted, table, x, side=side)),
)


def _locate(primitive: Primitive, a: Value, axis: int | None, keepdims: bool) -> Value:
    lines, line_axis = with_axis(a, axis)
    return reshape(primitive(lines, axis=line_axis), reduced_shape(a.shape, axis, keepdims))


@implements(np.argmax)
def argmax(a: Value, axis: int | None = None, *, keepdims: bool = False) -> Value:
    return _locate(argmax_p, a, axis, keepdims)


@implements(np.argmin)
def argmin(a: Value, axis: int | None = None, *, keepdims: bool = False) -> Value:
    return _locate(argmin_p, a, axis, keepdims)


@implements(np.argsort)
def argsort(
    a: Value, axis: int | None = -1, kind: Any = None, *, stable: bool | None = None, descending: bool = False
) -> Value:
    """The sort is always stable, which is a right answer for every `kind`."""
    np.empty(0).sort(kind=kind, stable=stable)  # NumPy raises its own error for an unknown kind.
    a, axis = with_axis(a, axis)
    if descending:  # NaN stays last and ties keep their order. Negation would wrap the lowest integer around.
        a = -a if a.dtype.kind == "f" else ~a
    return argsort_p(a, axis=axis)


@implements(np.sort)
def sort(
    a: Value, axis: int | None = -1, kind: Any = None, *, stable: bool | None = None, descending: bool = False
) -> Value:
    return take_along_axis(a, argsort(a, axis, kind, stable=stable, descending=descending), axis)


@implements(np.top_k)
def top_k(
    a: Value, k: int, /, *, axis: int | None = -1, mode: str = "largest", sorted: bool = True
) -> tuple[Value, Value]:
    """The values are always sorted, which is a right answer for `sorted=False` too."""
    if mode not in ("largest", "smallest"):
        raise ValueError(f"mode must be 'largest' or 'smallest', not {mode!r}.")
    a, axis = with_axis(a, axis)
    if not 0 <= k <= a.shape[axis]:
        raise ValueError(f"k={k} is out of bounds for an axis of length {a.shape[axis]}.")
    indices = argsort(a, axis, descending=mode == "largest")[along(axis, stop=k)]
    return take_along_axis(a, indices, axis), indices


@implements(np.argpartition)
def argpartition(a: Value, kth: Any, axis: int | None = -1, *, descending: bool = False) -> Value:
    """A full sort, which partitions around every element."""
    a, axis = with_axis(a, axis)
    if a.size and not all(-a.shape[axis] <= each < a.shape[axis] for each in np.ravel(kth)):
        raise ValueError(f"kth={kth} is out of bounds for an axis of length {a.shape[axis]}.")
    return argsort(a, axis, descending=descending)


@implements(np.partition)
def partition(a: Value, kth: Any, axis: int | None = -1, *, descending: bool = False) -> Value:
    return take_along_axis(a, argpartition(a, kth, axis, descending=descending), axis)


@implements(np.searchsorted)
def searchsorted(a: Value, v: Value, side: str = "left", sorter: Value = None) -> Value:
    return searchsorted_p(as_array(a) if sorter is None else take(a, sorter), as_array(v), side=side)


@implements(np.nonzero)
def nonzero(a: Value) -> tuple[Value, ...]:
    """Plain arrays, whose length depends on the values and so cannot be compiled."""
    return np.nonzero(np.asarray(astype(a, bool)))


@implements(np.flatnonzero)
def flatnonzero(a: Value) -> Value:
    return np.flatnonzero(np.asarray(astype(a, bool)))


@implements(np.argwhere)
def argwhere(a: Value) -> Value:
    return np.argwhere(np.asarray(astype(a, bool)))


# How each method of np.quantile moves a position that falls between two elements.
_METHODS: dict[str, Callable[[Value], Value]] = {
    "linear": lambda position: position,
    "lower": np.floor,
    "higher": np.ceil,
    "nearest": np.rint,
    "midpoint": lambda position: (np.floor(position) + np.ceil(position)) / 2,
}


def _quantile(a: Value, q: Value, axis: Axes, method: str, keepdims: bool, *, skip_nan: bool) -> Value:
    if method not in _METHODS:
        raise ValueError(f"quantile on Tensors has the methods {', '.join(_METHODS)}, but not {method!r}.")
    dtype = np.result_type(*map(as_inexact, as_arrays(a, q)))
    (a,), (q,) = as_arrays(a), as_arrays(q)  # Apart, so that positions are computed from q at its full precision.
    ordered = moveaxis(sort(flatten_axes(a, axis)), -1, 0)
    if len(ordered) == 0:
        raise ShapeError(f"There is no median or quantile of no elements: axis={axis} of shape {a.shape}")
    q = require(q, (q >= 0) & (q <= 1), "Quantiles lie between 0 and 1, but got {value}")
    # NaN sorts last.
    last = np.maximum(reductions.count_nonzero(~np.isnan(ordered), 0) - 1, 0) if skip_nan else len(ordered) - 1
    position = _METHODS[method](vector_along(astype(q, np.float64), 0, ordered.ndim) * last)
    if method in ("linear", "midpoint"):
        result = _between(astype(ordered, dtype), position, last)
    else:
        result = take_along_axis(ordered, astype(position, np.intp), 0)
    if not skip_nan:
        result = select(np.isnan(ordered[-1]), ordered[-1], result)
    return reshape(result, q.shape + reduced_shape(a.shape, axis, keepdims))


def _between(rows: Value, position: Value, last: Value) -> Value:
    """The values at fractional positions along the first axis."""
    below = astype(position, np.intp)
    low, high = take_along_axis(rows, below, 0), take_along_axis(rows, np.minimum(below + 1, last), 0)
    fraction = astype(position - below, rows.dtype)
    # Infinities are kept out of the gap where they would turn a well-defined result into NaN.
    gap = select((fraction == 0) & np.isinf(high), 0, high) - select(np.isinf(low), 0, low)
    return low + fraction * gap


def _as_fractions(percentages: Value) -> Value:
    """Lists and numbers stay what they are, so that they do not widen float32."""
    return list(map(_as_fractions, percentages)) if isinstance(percentages, (list, tuple)) else percentages / 100


@implements(np.quantile)
def quantile(a: Value, q: Value, axis: Axes = None, *, method: str = "linear", keepdims: bool = False) -> Value:
    return _quantile(a, q, axis, method, keepdims, skip_nan=False)


@implements(np.percentile)
def percentile(a: Value, q: Value, axis: Axes = None, *, method: str = "linear", keepdims: bool = False) -> Value:
    return quantile(a, _as_fractions(q), axis, method=method, keepdims=keepdims)


@implements(np.median)
def median(a: Value, axis: Axes = None, *, keepdims: bool = False) -> Value:
    return quantile(a, 0.5, axis, keepdims=keepdims)


@implements(np.nanquantile)
def nanquantile(a: Value, q: Value, axis: Axes = None, *, method: str = "linear", keepdims: bool = False) -> Value:
    return _quantile(a, q, axis, method, keepdims, skip_nan=True)


@implements(np.nanpercentile)
def nanpercentile(a: Value, q: Value, axis: Axes = None, *, method: str = "linear", keepdims: bool = False) -> Value:
    return nanquantile(a, _as_fractions(q), axis, method=method, keepdims=keepdims)


@implements(np.nanmedian)
def nanmedian(a: Value, axis: Axes = None, *, keepdims: bool = False) -> Value:
    return nanquantile(a, 0.5, axis, keepdims=keepdims)
