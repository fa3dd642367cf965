"""Circular and hyperbolic functions, their inverses, and angles."""

import math

import numpy as np

from tinygrad_lite.ops.arithmetic import as_inexact, select
from tinygrad_lite.ops.chain_rule import chain, chain_over
from tinygrad_lite.ops.primitive import Primitive, Value, from_ufunc, implements


def _safe_ratio(side: Value, length: Value) -> Value:
    """side / length, and 0 at the origin."""
    return side / select(length == 0, np.inf, length)


def _over_squared_hypot(side: Value, other: Value) -> Value:
    """side / (side² + other²), without squares that could overflow."""
    length = hypot(side, other)
    return _safe_ratio(_safe_ratio(side, length), length)


sin = from_ufunc(np.sin, lambda g, y, x: chain(g, np.cos(x)), quiet=True)
cos = from_ufunc(np.cos, lambda g, y, x: chain(g, -np.sin(x)), quiet=True)
tan = from_ufunc(np.tan, lambda g, y, x: chain(g, 1 + y * y), quiet=True)
sinh = from_ufunc(np.sinh, lambda g, y, x: chain(g, np.cosh(x)), quiet=True)
cosh = from_ufunc(np.cosh, lambda g, y, x: chain(g, np.sinh(x)), quiet=True)
# 1 - x² is factored because it would cancel near ±1.
arcsin = from_ufunc(np.arcsin, lambda g, y, x: chain_over(g, np.sqrt((1 - x) * (1 + x))), quiet=True)
arccos = from_ufunc(np.arccos, lambda g, y, x: chain_over(-g, np.sqrt((1 - x) * (1 + x))), quiet=True)
arctanh = from_ufunc(np.arctanh, lambda g, y, x: chain_over(g, (1 - x) * (1 + x)), quiet=True)
arctan = from_ufunc(np.arctan, lambda g, y, x: chain_over(g, 1 + x * x))
arcsinh = from_ufunc(np.arcsinh, lambda g, y, x: chain_over(g, np.hypot(x, 1)))
arccosh = from_ufunc(np.arccosh, lambda g, y, x: chain_over(g, np.sqrt(x - 1) * np.sqrt(x + 1)), quiet=True)
hypot: Primitive = from_ufunc(
    np.hypot, lambda g, y, a, b: chain(g, _safe_ratio(a, y)), lambda g, y, a, b: chain(g, _safe_ratio(b, y))
)
arctan2 = from_ufunc(
    np.arctan2,
    lambda g, y, a, b: chain(g, _over_squared_hypot(b, a)),
    lambda g, y, a, b: chain(g, -_over_squared_hypot(a, b)),
)


@implements(np.deg2rad, np.radians)
def deg2rad(x: Value, /) -> Value:
    return x * (math.pi / 180)


@implements(np.rad2deg, np.degrees)
def rad2deg(x: Value, /) -> Value:
    return x * (180 / math.pi)


@implements(np.sinc)
def sinc(x: Value) -> Value:
    angle = as_inexact(x) * math.pi
    # Near 0 the derivatives of the quotient cancel, so the Taylor series takes over.
    near = abs(angle) < 0.5
    square, series = select(near, angle, 0) ** 2, 1
    for order in range(16, 0, -2):
        series = 1 - series * square / (order * (order + 1))
    return select(near, series, sin(angle) / angle)
