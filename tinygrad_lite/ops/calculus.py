"""Differences, integrals, interpolation and convolution of sampled functions."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from tinygrad_lite.errors import ShapeError
from tinygrad_lite.ops import reductions
from tinygrad_lite.ops.arithmetic import as_inexact, select
from tinygrad_lite.ops.indexing import gather
from tinygrad_lite.ops.primitive import Primitive, Value, implements
from tinygrad_lite.ops.shape_rules import common_dtype
from tinygrad_lite.ops.shapes import (
    Axes,
    along,
    as_arrays,
    broadcast_to,
    concatenate,
    moveaxis,
    ravel,
    vector_along,
    with_rank,
)
from tinygrad_lite.ops.sorting import argsort, searchsorted


@implements(np.diff)
def diff(a: Value, n: int = 1, axis: int = -1, prepend: Value = None, append: Value = None) -> Value:
    if n < 0:
        raise ValueError(f"diff needs an order that is not negative, but got {n}.")
    if n == 0:
        return a
    axis, shape = normalize_axis_index(axis, np.ndim(a)), np.shape(a)
    parts = as_arrays(*[part for part in (prepend, a, append) if part is not None])
    parts = [part if part.ndim else broadcast_to(part, (*shape[:axis], 1, *shape[axis + 1 :])) for part in parts]
    a = parts[0] if len(parts) == 1 else concatenate(parts, axis)
    for _ in range(n):
        later, earlier = a[along(axis, 1)], a[along(axis, None, -1)]
        a = later != earlier if a.dtype == bool else later - earlier
    return a


@implements(np.ediff1d)
def ediff1d(ary: Value, to_end: Value = None, to_begin: Value = None) -> Value:
    return concatenate([part for part in (to_begin, diff(ravel(ary)), to_end) if part is not None], None)


@implements(np.trapezoid)
def trapezoid(y: Value, x: Value = None, dx: Value = 1.0, axis: int = -1) -> Value:
    y, steps = as_arrays(y, dx if x is None else x)
    positive_axis = normalize_axis_index(axis, y.ndim)
    if x is not None:
        steps = vector_along(diff(steps), positive_axis, y.ndim) if steps.ndim == 1 else diff(steps, axis=axis)
    return reductions.sum(steps * (y[along(positive_axis, 1)] + y[along(positive_axis, None, -1)]) / 2, axis)


@implements(np.gradient)
def gradient(f: Value, *varargs: Value, axis: Axes = None, edge_order: int = 1) -> Value:
    f, *spacings = map(as_inexact, as_arrays(f, *(varargs or [1.0])))
    axes = range(f.ndim) if axis is None else normalize_axis_tuple(axis, f.ndim)
    if len(spacings) == 1 and spacings[0].ndim == 0:
        spacings *= len(axes)
    if len(spacings) != len(axes):
        raise TypeError(f"gradient needs one spacing, or one for each of {len(axes)} axes, but got {len(spacings)}.")
    if edge_order not in (1, 2):
        raise ValueError(f"edge_order must be 1 or 2, not {edge_order}.")
    slopes = [
        moveaxis(_slopes(moveaxis(f, each, -1), spacing, edge_order), -1, each)
        for each, spacing in zip(axes, spacings, strict=True)
    ]
    return slopes[0] if len(slopes) == 1 else tuple(slopes)


def _slopes(f: Value, spacing: Value, edge_order: int) -> Value:
    """Along the last axis, the slope of the parabola through each point and its neighbours."""
    count = f.shape[-1]
    if count <= edge_order or spacing.shape not in ((), (count,)):
        raise ShapeError(
            f"gradient of order {edge_order} cannot use {count} points with a spacing of shape {spacing.shape}"
        )
    steps = diff(spacing) if spacing.ndim else broadcast_to(spacing, count - 1)
    first_differences = diff(f) / steps
    second_differences = diff(first_differences) / (steps[1:] + steps[:-1])
    first, last = first_differences[..., :1], first_differences[..., -1:]
    if edge_order == 2:
        first, last = first - second_differences[..., :1] * steps[0], last + second_differences[..., -1:] * steps[-1]
    return concatenate([first, first_differences[..., :-1] + second_differences * steps[:-1], last], -1)


@implements(np.interp)
def interp(x: Value, xp: Value, fp: Value, left: Value = None, right: Value = None, period: Value = None) -> Value:
    x, xp, fp = map(as_inexact, as_arrays(x, xp, fp))
    if xp.ndim != 1 or xp.shape != fp.shape or xp.size == 0:
        raise ShapeError(f"interp needs xp and fp as vectors of one length, but got shapes {xp.shape} and {fp.shape}")
    if period is not None:
        return _periodic_interp(x, xp, fp, abs(period))
    # A point on the last knot belongs to the last interval.
    below = np.clip(searchsorted(xp, x, "right") - 1, 0, max(len(xp) - 2, 0))
    above = np.minimum(below + 1, len(xp) - 1)
    x0, x1, f0, f1 = gather(xp, below), gather(xp, above), gather(fp, below), gather(fp, above)
    fraction = (select(np.isinf(x), x0, x) - x0) / select(x1 == x0, 1, x1 - x0)
    inside = select(x1 == x0, f1, f0 + fraction * (f1 - f0))
    beyond = select(x > xp[-1], fp[-1] if right is None else right, inside)
    return select(x < xp[0], fp[0] if left is None else left, beyond)


def _periodic_interp(x: Value, xp: Value, fp: Value, period: Value) -> Value:
    if isinstance(period, (int, float)) and period == 0:
        raise ValueError("interp needs a period other than 0.")
    order = argsort(xp % period)
    xp, fp = gather(xp % period, order), gather(fp, order)
    return interp(x % period, concatenate([xp[-1:] - period, xp, xp[:1] + period]), concatenate([fp[-1:], fp, fp[:1]]))


@implements(np.unwrap)
def unwrap(p: Value, discont: Value = None, axis: int = -1, *, period: Value = 2 * np.pi) -> Value:
    axis = normalize_axis_index(axis, p.ndim)
    jumps = diff(p, axis=axis, prepend=p[along(axis, None, 1)])
    turns = np.sign(jumps) * np.ceil(abs(jumps) / period - 0.5)
    turns = turns if discont is None else select(abs(jumps) < discont, 0, turns)
    is_scalar = np.isscalar(period)
    return p - np.astype(np.cumsum(turns, axis) * period, np.result_type(p, period) if is_scalar else turns.dtype)


def _correlate_valid(signal: Value, kernel: Value) -> Value:
    return np.correlate(signal, kernel, "valid")


# The signal is at least as long as the kernel. As a matmul, this would materialize every window.
correlate_p: Primitive = Primitive(
    "correlate",
    _correlate_valid,
    lambda g, y, signal, kernel: correlate_p(np.pad(g, len(kernel) - 1), kernel[::-1]),
    lambda g, y, signal, kernel: correlate_p(signal, g),
    shape_rule=lambda signal, kernel: ((len(signal) - len(kernel) + 1,), common_dtype(signal, kernel)),
)


@implements(np.correlate)
def correlate(a: Value, v: Value, mode: str = "valid") -> Value:
    a, v = as_arrays(a, v)
    if a.ndim != 1 or v.ndim != 1 or 0 in (a.size, v.size):
        raise ShapeError(f"correlate and convolve need vectors that are not empty, but got {a.shape} and {v.shape}")
    if len(a) < len(v):
        return correlate(v, a, mode)[::-1]
    paddings: dict[str, Any] = {"valid": 0, "same": (len(v) // 2, (len(v) - 1) // 2), "full": len(v) - 1}
    if mode not in paddings:
        raise ValueError(f"mode must be 'valid', 'same' or 'full', not {mode!r}.")
    return correlate_p(np.pad(a, paddings[mode]), v)


@implements(np.convolve)
def convolve(a: Value, v: Value, mode: str = "full") -> Value:
    longer, shorter = sorted([with_rank(each, 1) for each in as_arrays(a, v)], key=len, reverse=True)
    return correlate(longer, shorter[::-1], mode)
