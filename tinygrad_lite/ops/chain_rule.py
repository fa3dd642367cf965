"""The multiplication and division that VJP rules are written with.

In both, zero times infinity or NaN is zero, so that a branch not taken adds no NaN to a gradient.
"""

import math

import numpy as np

from tinygrad_lite.ops.primitive import Primitive, Value

_BOOL, _BITS = np.dtype(bool), {np.dtype(np.float32): np.dtype(np.int32), np.dtype(np.float64): np.dtype(np.int64)}


def chain(g: Value, slope: Value) -> Value:
    """g · slope, which is zero wherever either is."""
    return _chain(g, slope) if type(g) is type(slope) is np.ndarray else chain_p(g, slope)  # Most rules come here.


def _chain_exactly(g: Value, slope: Value) -> Value:
    if getattr(slope, "dtype", None) == np.bool_:
        return np.where(slope, g, 0)
    if isinstance(slope, (int, float)) and slope != 0 and math.isfinite(slope):
        return g * slope
    return np.where((g == 0) | (slope == 0), 0, g * slope)


def _chain_over_exactly(g: Value, divisor: Value) -> Value:
    return np.where((g == 0) | np.isinf(divisor), 0, g / divisor)


def _chain(g: Value, slope: Value) -> Value:
    if type(slope) is type(g) is np.ndarray and slope.dtype is _BOOL and (bits := _BITS.get(g.dtype)) is not None:
        return _masked(g.view(bits), slope).view(g.dtype)  # Masking the bits needs no branch or NaN check.
    product = g * slope
    return _chain_exactly(g, slope) if _has_nan(product) else product


def _chain_over(g: Value, divisor: Value) -> Value:
    quotient = g / divisor
    return _chain_over_exactly(g, divisor) if _has_nan(quotient) else quotient


def _masked(g: Value, mask: Value) -> Value:
    if mask.size <= 4096 or np.broadcast_shapes(g.shape, mask.shape) != mask.shape:
        return g * mask
    # A large result takes the layout of the mask, and so of the forward pass, whatever has happened to that of `g`.
    if g.size < mask.size and all(g.strides):  # `g` is broadcast, so it pays to convert its layout first.
        g = np.positive(g, np.empty_like(mask, g.dtype, shape=g.shape))
    return np.multiply(g, mask, np.empty_like(mask, g.dtype))


def _has_nan(x: Value) -> bool:
    """Plain arithmetic is right unless it gives a NaN, which a dot product finds faster than anything else."""
    if type(x) is not np.ndarray:
        return math.isnan(x)
    flat = x.ravel("K")
    return math.isnan(flat.dot(flat))


chain_p = Primitive(
    "chain", _chain, lambda g, y, a, b: chain(g, b), lambda g, y, a, b: chain(g, a), definition=_chain_exactly
)
# chain(g, 1 / divisor), with one pass and one rounding less.
chain_over: Primitive = Primitive(
    "chain_over",
    _chain_over,
    lambda g, y, a, b: chain_over(g, b),
    lambda g, y, a, b: chain(g, -chain_over(y, b)),
    definition=_chain_over_exactly,
)
