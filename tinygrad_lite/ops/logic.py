"""Comparisons and bit operations, whose results are booleans or integers and so have no gradient."""

import numpy as np

from tinygrad_lite.ops.arithmetic import as_inexact, astype, select, stop_gradient
from tinygrad_lite.ops.foreign import refuse_foreign
from tinygrad_lite.ops.primitive import Value, from_ufunc, implements
from tinygrad_lite.ops.shapes import as_arrays

equal = from_ufunc(np.equal)
not_equal = from_ufunc(np.not_equal)
less = from_ufunc(np.less)
less_equal = from_ufunc(np.less_equal)
greater = from_ufunc(np.greater)
greater_equal = from_ufunc(np.greater_equal)
isnan = from_ufunc(np.isnan)
isinf = from_ufunc(np.isinf)
isfinite = from_ufunc(np.isfinite)
signbit = from_ufunc(np.signbit)

bitwise_and = from_ufunc(np.bitwise_and)
bitwise_or = from_ufunc(np.bitwise_or)
bitwise_xor = from_ufunc(np.bitwise_xor)
invert = from_ufunc(np.invert)
left_shift = from_ufunc(np.left_shift)
right_shift = from_ufunc(np.right_shift)


@implements(np.logical_and)
def logical_and(a: Value, b: Value, /) -> Value:
    refuse_foreign(a, b)
    return bitwise_and(astype(a, bool), astype(b, bool))


@implements(np.logical_or)
def logical_or(a: Value, b: Value, /) -> Value:
    refuse_foreign(a, b)
    return bitwise_or(astype(a, bool), astype(b, bool))


@implements(np.logical_xor)
def logical_xor(a: Value, b: Value, /) -> Value:
    refuse_foreign(a, b)
    return bitwise_xor(astype(a, bool), astype(b, bool))


@implements(np.logical_not)
def logical_not(x: Value, /) -> Value:
    return invert(astype(x, bool))


@implements(np.isposinf)
def isposinf(x: Value) -> Value:
    return equal(x, np.inf)


@implements(np.isneginf)
def isneginf(x: Value) -> Value:
    return equal(x, -np.inf)


@implements(np.isclose)
def isclose(a: Value, b: Value, rtol: Value = 1e-5, atol: Value = 1e-8, equal_nan: bool = False) -> Value:
    a, b = [as_inexact(stop_gradient(each)) for each in as_arrays(a, b)]
    finite = select(isfinite(b), b, 0)  # Subtracting infinities would warn.
    close = ((abs(a - finite) <= atol + rtol * abs(finite)) & isfinite(b)) | (a == b)
    return close | (isnan(a) & isnan(b)) if equal_nan else close


@implements(np.allclose)
def allclose(a: Value, b: Value, rtol: Value = 1e-5, atol: Value = 1e-8, equal_nan: bool = False) -> Value:
    return np.all(isclose(a, b, rtol, atol, equal_nan))


@implements(np.array_equal)
def array_equal(a1: Value, a2: Value, equal_nan: bool = False) -> Value:
    if np.shape(a1) != np.shape(a2):
        return False
    return np.all(equal(a1, a2) | (isnan(a1) & isnan(a2)) if equal_nan else equal(a1, a2))
