"""Arithmetic, casts and selection, element by element."""

import numpy as np
from numpy.typing import DTypeLike

from tinygrad_lite.ops.chain_rule import chain, chain_over
from tinygrad_lite.ops.foreign import refuse_foreign
from tinygrad_lite.ops.primitive import Primitive, Value, as_array, from_ufunc, implements


def _extremum_vjp(g: Value, y: Value, own: Value, other: Value) -> Value:
    """The cotangent of the operand `own` of a maximum or minimum. A tie splits `g` equally."""
    return chain(np.where(own == other, g / 2, g), own == y)


def _power_base_vjp(g: Value, y: Value, base: Value, exponent: Value) -> Value:
    # x ** 0 is flat even at 0, where x ** -1 is infinite.
    return chain(g, chain(exponent, power(base, exponent - 1)))


def _power_exponent_vjp(g: Value, y: Value, base: Value, exponent: Value) -> Value:
    return chain(g, chain(y, np.log(base)))


add = from_ufunc(np.add, lambda g, y, a, b: g, lambda g, y, a, b: g)
subtract = from_ufunc(np.subtract, lambda g, y, a, b: g, lambda g, y, a, b: -g)
multiply = from_ufunc(np.multiply, lambda g, y, a, b: chain(g, b), lambda g, y, a, b: chain(g, a))
divide = from_ufunc(
    np.divide,
    lambda g, y, a, b: chain(g, 1 / b if isinstance(b, (int, float)) and b else np.divide(1, b)),
    lambda g, y, a, b: chain(g, -y / b),
    quiet=True,
)
power: Primitive = from_ufunc(np.power, _power_base_vjp, _power_exponent_vjp, quiet=True)
negative = from_ufunc(np.negative, lambda g, y, x: -g)
square = from_ufunc(np.square, lambda g, y, x: chain(g, x + x))
sqrt = from_ufunc(np.sqrt, lambda g, y, x: chain_over(g, y + y), quiet=True)
cbrt = from_ufunc(np.cbrt, lambda g, y, x: chain_over(g, 3 * y * y))
reciprocal = from_ufunc(np.reciprocal, lambda g, y, x: chain(g, -y * y), quiet=True)
absolute = from_ufunc(np.absolute, lambda g, y, x: chain(g, np.sign(x)))
maximum = from_ufunc(np.maximum, _extremum_vjp, lambda g, y, a, b: _extremum_vjp(g, y, b, a))
minimum = from_ufunc(np.minimum, _extremum_vjp, lambda g, y, a, b: _extremum_vjp(g, y, b, a))

select: Primitive = Primitive(
    "where",
    np.where,
    None,
    lambda g, y, condition, a, b: chain(g, condition),
    lambda g, y, condition, a, b: chain(g, np.logical_not(condition)),
    kind="elementwise",
    promotion=lambda condition, a, b: (np.dtype(bool), *[np.result_type(a, b)] * 3),
)
# `select` as users call it. The branch not taken may hold NaN, so the VJPs of the matmuls that feed it must mask that
# out: see `autograd.discarding`.
discard = Primitive("where", np.where, *select.vjps, definition=select, listed=False)
cast = Primitive(
    "cast",
    lambda x, dtype: x.astype(dtype),
    lambda g, y, x, dtype: g,
    kind="elementwise",
    promotion=lambda x, dtype: (np.result_type(x), dtype),
)
# The identity, with no derivative.
stop_gradient = Primitive("stop_gradient", lambda x: x, definition=lambda x: x)


@implements(np.astype)
def astype(x: Value, dtype: DTypeLike, /, *, copy: bool = True) -> Value:
    """`x` in another dtype. Values never change in place, so `copy` makes no difference."""
    x, dtype = as_array(x), np.dtype(dtype)
    return x if x.dtype == dtype else cast(x, dtype=dtype)


def as_inexact(x: Value) -> Value:
    """`x` itself if it holds floats, else `x` as float64, which is what NumPy's statistics and linalg do."""
    x = as_array(x)
    return x if x.dtype.kind == "f" else astype(x, np.float64)


@implements(np.where)
def where(condition: Value, x: Value = None, y: Value = None, /) -> Value:
    """`x` where `condition` holds and `y` elsewhere. The branch not taken gets a gradient of zero."""
    if x is None and y is None:
        return np.nonzero(condition)
    return discard(astype(condition, bool), x, y)


@implements(np.positive, np.copy, np.conjugate)
def positive(a: Value) -> Value:
    """A new value equal to `a`."""
    return cast(a, dtype=a.dtype)


@implements(np.real)
def real(val: Value) -> Value:
    return positive(val)


@implements(np.float_power)
def float_power(a: Value, b: Value, /) -> Value:
    refuse_foreign(a, b)
    return power(astype(a, np.float64), astype(b, np.float64))
