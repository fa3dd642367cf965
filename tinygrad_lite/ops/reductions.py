"""Sums, means and extremes over axes."""

import functools
import math
import operator
from collections.abc import Callable

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import DTypeLike

from tinygrad_lite.ops.arithmetic import astype, discard, divide
from tinygrad_lite.ops.chain_rule import chain
from tinygrad_lite.ops.primitive import ArrayType, Primitive, Shape, Value, as_array, implements
from tinygrad_lite.ops.shape_rules import probed_dtype
from tinygrad_lite.ops.shapes import Axes, broadcast_p, broadcast_to, concatenate, reshape_p, transpose_p

# Float32 terms that may be added one after another before rounding reaches the sixth digit.
LONGEST_PLAIN_SUM = 256
_ONES = {np.dtype(kind): np.ones(LONGEST_PLAIN_SUM, kind) for kind in (np.float32, np.float64)}
_reduce: Callable[..., Value] = np.add.reduce


def _sum(x: Value, axes: Shape, keepdims: bool) -> Value:
    if x.ndim > 2 and x.size > LONGEST_PLAIN_SUM and x.flags.c_contiguous and (flat := _as_matrix(x.shape, axes)):
        return _sum(x.reshape(flat[0]), flat[1], False).reshape(reduced_shape(x.shape, axes, keepdims))
    # NumPy starts a loop for each row of a matrix, which takes far longer than a matmul with ones.
    if x.ndim == 2 and len(axes) == 1 and (ones := _ONES.get(x.dtype)) is not None:
        (rows, columns), block = x.shape, LONGEST_PLAIN_SUM
        if x.shape[axes[0]] <= block:
            total = x.dot(ones[:columns]) if axes[0] else ones[:rows].dot(x)
            return total if not keepdims else total[:, None] if axes[0] else total[None]
        if axes == (0,) and x.flags.c_contiguous:
            whole = rows - rows % block
            sums = [ones @ x[:whole].reshape(whole // block, block, columns), _sum(x[whole:], axes, True)]
            return _sum(np.concatenate(sums), axes, keepdims)
    # NumPy adds pairwise only along contiguous memory; along other axes a long float32 sum loses precision.
    if x.size > LONGEST_PLAIN_SUM and x.dtype == np.float32 and _strided_terms(x, axes) > LONGEST_PLAIN_SUM:
        return _reduce(x, axes, np.float64, None, keepdims).astype(np.float32)
    return _reduce(x, axes, None, None, keepdims)


def _as_matrix(shape: Shape, axes: Shape) -> tuple[Shape, Shape] | None:
    """The shape of a matrix and an axis of it that give the same sums, if `axes` are the first or the last ones."""
    rank, count = len(shape), len(axes)
    if 0 < count < rank and axes[-1] == count - 1:
        return (math.prod(shape[:count]), -1), (0,)
    if 0 < count < rank and axes[0] == rank - count:
        return (math.prod(shape[:-count]), -1), (1,)
    return None


def _strided_terms(x: Value, axes: Shape) -> int:
    return math.prod([x.shape[axis] for axis in axes if x.strides[axis] != x.itemsize])


def _max(x: Value, axes: Shape, keepdims: bool) -> Value:
    if x.size < 512 or axes != (x.ndim - 1,) or not x.flags.c_contiguous or x.shape[-1] > x.size // 32:
        return np.maximum.reduce(x, axes, keepdims=keepdims)
    # In many rows, as under a softmax, NumPy finds the position of the maximum far sooner than its value.
    rows = x.reshape(-1, x.shape[-1])
    return rows[np.arange(len(rows)), rows.argmax(1)].reshape(reduced_shape(x.shape, axes, keepdims))


def _min(x: Value, axes: Shape, keepdims: bool) -> Value:
    return np.minimum.reduce(x, axes, keepdims=keepdims)


def with_kept_axes(reduced: Value, shape: Shape, axes: Shape) -> Value:
    """The result of reducing an array of `shape`, in a form that broadcasts against that array."""
    if reduced.ndim in (0, len(shape)):
        return reduced
    return reduced.reshape(_kept_shape(shape, axes))


@functools.lru_cache(maxsize=1024)
def _kept_shape(shape: Shape, axes: Shape) -> Shape:
    return reduced_shape(shape, axes, keepdims=True)


def _sum_vjp(g: Value, y: Value, x: Value, axes: Shape, keepdims: bool) -> Value:
    return broadcast_p(with_kept_axes(g, x.shape, axes), shape=x.shape)


def _divide_by_count(total: Value, terms: Value) -> Value:
    return total / (terms.size // total.size)


def _extremum_vjp(g: Value, y: Value, x: Value, axes: Shape, keepdims: bool) -> Value:
    is_extremum = (x == with_kept_axes(y, x.shape, axes)) | np.isnan(x)
    ties = sum_p(is_extremum.astype(x.dtype), axes=axes, keepdims=True)
    return chain(with_kept_axes(g, x.shape, axes) / ties, is_extremum)


def _reduced_type(ufunc: np.ufunc) -> Callable[..., ArrayType]:
    return lambda x, axes, keepdims: (reduced_shape(x.shape, axes, keepdims), probed_dtype(ufunc.reduce, x, axis=axes))


sum_p: Primitive = Primitive("sum", _sum, _sum_vjp, shape_rule=_reduced_type(np.add))
# Nearly every loss ends in a mean, and as one node it takes half the time.
mean_p = Primitive(
    "mean",
    lambda x, axes, keepdims: _divide_by_count(_sum(x, axes, keepdims), x),
    lambda g, y, x, axes, keepdims: _sum_vjp(_divide_by_count(g, x), y, x, axes, keepdims),
    definition=lambda x, axes, keepdims: _divide_by_count(sum_p(x, axes=axes, keepdims=keepdims), x),
)
max_p = Primitive("max", _max, _extremum_vjp, shape_rule=_reduced_type(np.maximum))
min_p = Primitive("min", _min, _extremum_vjp, shape_rule=_reduced_type(np.minimum))


def as_axes(axis: Axes, rank: int) -> Shape:
    """NumPy's `axis` argument as a sorted tuple of non-negative axes."""
    if axis is None:
        return tuple(range(rank))
    if type(axis) is int and -rank <= axis < rank:
        return (axis % rank,)
    if type(axis) is tuple and len(axis) == 1 and rank:  # Rules pass on the axes that they were given.
        return as_axes(operator.index(axis[0]), rank)
    return () if rank == 0 and axis in (0, -1) else tuple(sorted(normalize_axis_tuple(axis, rank)))


def flatten_axes(a: Value, axis: Axes) -> Value:
    """`a` with the given axes moved to the end and flattened into one."""
    axes = as_axes(axis, a.ndim)
    if axes == (a.ndim - 1,):
        return a
    kept = [each for each in range(a.ndim) if each not in axes]
    shape = (*[a.shape[each] for each in kept], math.prod([a.shape[each] for each in axes]))
    return reshape_p(transpose_p(a, axes=(*kept, *axes)), shape=shape)


def reduced_shape(shape: Shape, axis: Axes, keepdims: bool) -> Shape:
    """The shape that a reduction leaves."""
    axes = as_axes(axis, len(shape))
    return tuple([1 if each in axes else extent for each, extent in enumerate(shape) if keepdims or each not in axes])


def masked(a: Value, where: Value, identity: Value) -> Value:
    """`a` with the reduction's `identity` wherever `where` is False."""
    if where is True:
        return a
    return discard(broadcast_to(astype(where, bool), a.shape), a, astype(identity, a.dtype))


def count(a: Value, axis: Axes, keepdims: bool, where: Value) -> Value:
    """How many elements go into each result of a reduction."""
    if where is True:
        return math.prod([a.shape[reduced] for reduced in as_axes(axis, a.ndim)])
    return count_nonzero(broadcast_to(where, a.shape), axis, keepdims=keepdims)


@implements(np.sum)
def sum(
    a: Value,
    axis: Axes = None,
    dtype: DTypeLike | None = None,
    *,
    keepdims: bool = False,
    initial: Value = None,
    where: Value = True,
) -> Value:
    """The sum over `axis`, by default of all elements."""
    a = as_array(a) if dtype is None else astype(a, dtype)
    total = sum_p(masked(a, where, 0), axes=as_axes(axis, a.ndim), keepdims=keepdims)
    if initial is not None:
        total = total + astype(initial, total.dtype)
    return total if dtype is None else astype(total, dtype)


@implements(np.mean)
def mean(
    a: Value, axis: Axes = None, dtype: DTypeLike | None = None, *, keepdims: bool = False, where: Value = True
) -> Value:
    """The mean over `axis`, by default of all elements."""
    a = as_array(a)
    if dtype is None and where is True and a.dtype.char in "fd" and 0 not in a.shape:
        return mean_p(a, axes=as_axes(axis, a.ndim), keepdims=keepdims)
    if dtype is None and a.dtype.kind != "f":
        dtype = np.float64
    if dtype is None and a.dtype == np.float16:  # The sum would overflow.
        return astype(mean(a, axis, np.float32, keepdims=keepdims, where=where), np.float16)
    total = sum(a, axis, dtype, keepdims=keepdims, where=where)
    return astype(divide(total, count(a, axis, keepdims, where)), total.dtype)


def _extreme(primitive: Primitive, a: Value, axis: Axes, keepdims: bool, initial: Value, where: Value) -> Value:
    a = as_array(a)
    if initial is None:
        if where is not True:
            raise ValueError(f"{primitive.name} needs initial= to use where=, which may leave out every element.")
        return primitive(a, axes=as_axes(axis, a.ndim), keepdims=keepdims)
    rows = flatten_axes(masked(a, where, initial), axis)
    rows = concatenate([rows, broadcast_to(astype(initial, a.dtype), (*rows.shape[:-1], 1))], -1)
    return reshape_p(
        primitive(rows, axes=(rows.ndim - 1,), keepdims=False), shape=reduced_shape(a.shape, axis, keepdims)
    )


@implements(np.max, np.amax)
def max(a: Value, axis: Axes = None, *, keepdims: bool = False, initial: Value = None, where: Value = True) -> Value:
    """The largest value over `axis`. Tied values share the gradient equally."""
    return _extreme(max_p, a, axis, keepdims, initial, where)


@implements(np.min, np.amin)
def min(a: Value, axis: Axes = None, *, keepdims: bool = False, initial: Value = None, where: Value = True) -> Value:
    """The smallest value over `axis`. Tied values share the gradient equally."""
    return _extreme(min_p, a, axis, keepdims, initial, where)


@implements(np.minmax)
def minmax(
    a: Value, axis: Axes = None, *, keepdims: bool = False, initial: Value = None, where: Value = True
) -> tuple[Value, Value]:
    low, high = initial if isinstance(initial, tuple) else (initial, initial)
    return _extreme(min_p, a, axis, keepdims, low, where), _extreme(max_p, a, axis, keepdims, high, where)


@implements(np.count_nonzero)
def count_nonzero(a: Value, axis: Axes = None, *, keepdims: bool = False) -> Value:
    return sum(astype(a, bool), axis, keepdims=keepdims)


@implements(np.any)
def any(a: Value, axis: Axes = None, *, keepdims: bool = False, where: Value = True) -> Value:
    """Whether any element over `axis` is other than zero."""
    return sum(astype(a, bool), axis, keepdims=keepdims, where=where) > 0


@implements(np.all)
def all(a: Value, axis: Axes = None, *, keepdims: bool = False, where: Value = True) -> Value:
    """Whether every element over `axis` is other than zero."""
    return sum(~astype(a, bool), axis, keepdims=keepdims, where=where) == 0
