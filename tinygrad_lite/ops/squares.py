"""Sums of squares, for norms and variances. As primitives, their gradients take a single pass over the values."""

import numpy as np

from tinygrad_lite.ops.arithmetic import astype, divide
from tinygrad_lite.ops.chain_rule import chain, chain_over
from tinygrad_lite.ops.primitive import Primitive, Shape, Value
from tinygrad_lite.ops.reductions import sum_p, with_kept_axes


def _mean_square(x: Value, count: Value, axes: Shape, keepdims: bool) -> Value:
    if x.dtype.char == "e":  # In float16 the sum or the count would overflow.
        return astype(_mean_square(astype(x, np.float32), count, axes, keepdims), x.dtype)
    total = sum_p(np.square(x), axes=axes, keepdims=keepdims)
    return total / count if type(count) is int and count else divide(total, count)


def _root_of_squares(x: Value, count: Value, axes: Shape, keepdims: bool) -> Value:
    return np.sqrt(_mean_square(x, count, axes, keepdims))


def _mean_square_vjp(g: Value, y: Value, x: Value, count: Value, axes: Shape, keepdims: bool) -> Value:
    return chain(with_kept_axes(chain_over(g, count / 2), x.shape, axes), x)


def _root_vjp(g: Value, y: Value, x: Value, count: Value, axes: Shape, keepdims: bool) -> Value:
    """At the kink, where the result is 0, so is the gradient."""
    return chain(with_kept_axes(chain_over(chain(g, y != 0), y * count), x.shape, axes), x)


# Σx² / count.
mean_square = Primitive(
    "mean_square",
    _mean_square,
    _mean_square_vjp,
    lambda g, y, x, count, axes, keepdims: chain(g, -y / count),
    definition=_mean_square,
)
# √(Σx² / count).
root_of_squares = Primitive(
    "root_of_squares",
    _root_of_squares,
    _root_vjp,
    lambda g, y, x, count, axes, keepdims: chain(g, -y / (2 * count)),
    definition=_root_of_squares,
)
