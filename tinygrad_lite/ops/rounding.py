"""Step functions, whose gradient is zero, and the remainders that they leave."""

import numpy as np

from tinygrad_lite.ops.arithmetic import astype, select
from tinygrad_lite.ops.chain_rule import chain
from tinygrad_lite.ops.primitive import Value, from_ufunc, implements


def _zero_vjp(g: Value, y: Value, *operands: Value) -> Value:
    return np.zeros(y.shape, y.dtype)


sign = from_ufunc(np.sign, _zero_vjp)
floor = from_ufunc(np.floor, _zero_vjp)
ceil = from_ufunc(np.ceil, _zero_vjp)
trunc = from_ufunc(np.trunc, _zero_vjp)
rint = from_ufunc(np.rint, _zero_vjp)
floor_divide = from_ufunc(np.floor_divide, _zero_vjp, _zero_vjp, quiet=True)
remainder = from_ufunc(np.remainder, lambda g, y, a, b: g, lambda g, y, a, b: chain(g, -floor_divide(a, b)), quiet=True)
# The quotient is recovered from the remainder, because a / b may round up to the next whole number.
fmod = from_ufunc(np.fmod, lambda g, y, a, b: g, lambda g, y, a, b: chain(g, rint((y - a) / b)), quiet=True)
heaviside = from_ufunc(np.heaviside, _zero_vjp, lambda g, y, x, at_zero: chain(g, np.equal(x, 0)))
copysign = from_ufunc(np.copysign, lambda g, y, a, b: chain(g, sign(a) * sign(y)), _zero_vjp)


@implements(np.round, np.around)
def round(a: Value, decimals: int = 0) -> Value:
    scale = 10.0 ** abs(decimals)
    if decimals < 0:
        return astype(rint(a / scale) * scale, a.dtype)
    if a.dtype.kind != "f":
        return a
    return rint(a * scale) / scale if decimals else rint(a)


@implements(np.fix)
def fix(x: Value) -> Value:
    return trunc(x)


@implements(np.divmod)
def divmod(a: Value, b: Value, /) -> tuple[Value, Value]:
    return floor_divide(a, b), remainder(a, b)


@implements(np.modf)
def modf(x: Value, /) -> tuple[Value, Value]:
    whole = trunc(x * 1.0)
    return select(np.isinf(x), 0, x) - select(np.isinf(x), 0, whole), whole
