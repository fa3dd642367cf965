"""Cumulative sums and products, and `prod`, whose VJP is made of cumulative products."""

import itertools
from collections.abc import Callable
from contextlib import suppress

import numpy as np
from numpy.typing import DTypeLike

from tinygrad_lite.ops.arithmetic import astype
from tinygrad_lite.ops.chain_rule import chain
from tinygrad_lite.ops.gathers import flip
from tinygrad_lite.ops.primitive import ArrayType, Primitive, Value, as_array, implements
from tinygrad_lite.ops.reductions import flatten_axes, masked, reduced_shape
from tinygrad_lite.ops.shape_rules import probed_dtype
from tinygrad_lite.ops.shapes import Axes, along, broadcast_to, concatenate, reshape, with_axis

# Elements that make a call of np.add worth its cost.
_WIDE_SLICE = 256


def _cumsum(x: Value, axis: int) -> Value:
    if x.size <= _WIDE_SLICE * x.shape[axis] or x.dtype.kind != "f":
        return x.cumsum(axis)
    # NumPy adds one element at a time. Adding whole slices gives the same bits, with vector instructions.
    totals = x.swapaxes(0, axis).copy()
    for earlier, later in itertools.pairwise(totals):
        np.add(earlier, later, later)
    return totals.swapaxes(0, axis)


def _cumsum_vjp(g: Value, y: Value, x: Value, axis: int) -> Value:
    backwards = along(axis, step=-1)
    return cumsum_p(g[backwards], axis=axis)[backwards]


def _prefixed(x: Value, value: int, axis: int, count: int = 1) -> Value:
    return concatenate([broadcast_to(x.dtype.type(value), (*x.shape[:axis], count, *x.shape[axis + 1 :])), x], axis)


def _shifted(x: Value, fill: int, axis: int, steps: int = 1) -> Value:
    """`x` moved toward the end of an axis, with `fill` coming in."""
    return _prefixed(x, fill, axis, steps)[along(axis, None, x.shape[axis])]


def _doublings(extent: int) -> list[int]:
    return [2**power for power in range(max(extent - 1, 0).bit_length())]


def _cumprod_vjp(g: Value, y: Value, x: Value, axis: int) -> Value:
    # Dividing y by x would fail at zeros. Instead solve total[i] = g[i] + x[i + 1] * total[i + 1] in log n steps.
    total, factor = flip(g, axis), _shifted(flip(x, axis), 0, axis)
    for steps in _doublings(x.shape[axis]):
        total = total + chain(factor, _shifted(total, 0, axis, steps))
        factor = chain(factor, _shifted(factor, 0, axis, steps))
    return chain(flip(total, axis), _shifted(y, 1, axis))


def _preceding(x: Value) -> Value:
    """For each element, the product of those before it along the last axis."""
    return _shifted(cumprod_p(x, axis=x.ndim - 1), 1, x.ndim - 1)


def _following(x: Value) -> Value:
    return flip(_preceding(flip(x, -1)), -1)


def _others_without_dividing(x: Value) -> Value:
    return chain(_preceding(x), _following(x))


def _others(x: Value) -> Value:
    # Dividing the whole product is far quicker, and right unless it meets a zero, an infinity or a NaN, or leaves the
    # range of normal numbers on its way. All but NaN raise.
    with suppress(FloatingPointError), np.errstate(all="raise"):
        whole = np.multiply.reduce(x, -1, keepdims=True)
        if not np.isnan(whole).any():
            return whole / x
    return _others_without_dividing(x)


def _others_vjp(g: Value, y: Value, x: Value) -> Value:
    def preceding_vjp(g: Value, x: Value) -> Value:
        axis = x.ndim - 1
        advanced = flip(_shifted(flip(chain(g, _following(x)), axis), 0, axis), axis)
        return _cumprod_vjp(advanced, cumprod_p(x, axis=axis), x, axis)

    return preceding_vjp(g, x) + flip(preceding_vjp(flip(g, -1), flip(x, -1)), -1)


def _scanned_type(x: Value, axis: int) -> ArrayType:
    return x.shape, probed_dtype(np.cumsum, x, axis=axis)


cumsum_p = Primitive("cumsum", _cumsum, _cumsum_vjp, shape_rule=_scanned_type)
cumprod_p: Primitive = Primitive("cumprod", np.cumprod, _cumprod_vjp, shape_rule=_scanned_type)
# These two work along the last axis. The first gives, for each element, the product of all others.
product_of_others = Primitive("product_of_others", _others, _others_vjp, definition=_others_without_dividing)
prod_p = Primitive(
    "prod",
    lambda x: np.multiply.reduce(x, -1),
    lambda g, y, x: chain(g[..., None], product_of_others(x)),
    shape_rule=lambda x: (x.shape[:-1], probed_dtype(np.prod, x)),
)


def _in_dtype(function: Callable[[Value], Value], a: Value, dtype: DTypeLike | None) -> Value:
    return function(as_array(a)) if dtype is None else astype(function(astype(a, dtype)), dtype)


@implements(np.prod)
def prod(
    a: Value,
    axis: Axes = None,
    dtype: DTypeLike | None = None,
    *,
    keepdims: bool = False,
    initial: Value = None,
    where: Value = True,
) -> Value:
    a = as_array(a)
    result = _in_dtype(prod_p, flatten_axes(masked(a, where, 1), axis), dtype)
    if keepdims:
        result = reshape(result, reduced_shape(a.shape, axis, keepdims))
    return result if initial is None else result * astype(initial, result.dtype)


@implements(np.cumsum)
def cumsum(a: Value, axis: int | None = None, dtype: DTypeLike | None = None) -> Value:
    a, axis = with_axis(a, axis)
    return _in_dtype(lambda x: cumsum_p(x, axis=axis), a, dtype)


@implements(np.cumprod)
def cumprod(a: Value, axis: int | None = None, dtype: DTypeLike | None = None) -> Value:
    a, axis = with_axis(a, axis)
    return _in_dtype(lambda x: cumprod_p(x, axis=axis), a, dtype)


@implements(np.cumulative_sum)
def cumulative_sum(
    x: Value, /, *, axis: int | None = None, dtype: DTypeLike | None = None, include_initial: bool = False
) -> Value:
    x, axis = _with_stated_axis(x, axis)
    return cumsum(_prefixed(x, 0, axis, int(include_initial)), axis, dtype)


@implements(np.cumulative_prod)
def cumulative_prod(
    x: Value, /, *, axis: int | None = None, dtype: DTypeLike | None = None, include_initial: bool = False
) -> Value:
    x, axis = _with_stated_axis(x, axis)
    return cumprod(_prefixed(x, 1, axis, int(include_initial)), axis, dtype)


def _with_stated_axis(x: Value, axis: int | None) -> tuple[Value, int]:
    if axis is None and x.ndim > 1:
        raise ValueError(f"A cumulative sum or product of shape {x.shape} needs an axis.")
    return with_axis(x, axis)


def accumulate(combine: Callable[[Value, Value], Value], array: Value, axis: int = 0) -> Value:
    """The running results of any associative function, in log n steps."""
    array, axis = with_axis(array, axis)
    for steps in _doublings(array.shape[axis]):
        combined = combine(array[along(axis, None, -steps)], array[along(axis, steps)])
        array = concatenate([array[along(axis, None, steps)], combined], axis)
    return array
