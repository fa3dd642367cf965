"""Sums of squares, for norms and variances. As primitives, their gradients take a single pass over the values."""

import numpy as np

from tinygrad_lite.ops.chain_rule import chain, chain_over
from tinygrad_lite.ops.primitive import Primitive, Shape, Value
from tinygrad_lite.ops.quiet import quietly
from tinygrad_lite.ops.reductions import summed, with_kept_axes


def _mean_square(x: Value, count: Value, axes: Shape, keepdims: bool) -> Value:
    return summed(np.square(x), axes=axes, keepdims=keepdims) / count


def _root_mean_square(x: Value, count: Value, axes: Shape, keepdims: bool) -> Value:
    return np.sqrt(_mean_square(x, count, axes, keepdims))


def _through_mean(g: Value, y: Value, x: Value, count: Value, axes: Shape, keepdims: bool) -> Value:
    return chain(with_kept_axes(chain_over(g, count / 2), x.shape, axes), x)


def _through_root(g: Value, y: Value, x: Value, count: Value, axes: Shape, keepdims: bool) -> Value:
    """At the kink, where the result is 0, so is the gradient."""
    return chain(with_kept_axes(chain_over(chain(g, y != 0), y * count), x.shape, axes), x)


# Σx² / count, and its square root. `count` gets no gradient.
mean_square = Primitive("mean_square", quietly(_mean_square), _through_mean, definition=_mean_square)
root_mean_square = Primitive(
    "root_mean_square", quietly(_root_mean_square), _through_root, definition=_root_mean_square
)
