"""Decompositions of primitives that ONNX lacks into those that it has. The recorder casts each result's dtype."""

import functools
import math
from collections.abc import Callable

import numpy as np

from tinygrad_lite.ops import arithmetic, exponentials, logic, rounding, scans, sorting, trigonometry
from tinygrad_lite.ops.indexing import gather
from tinygrad_lite.ops.primitive import Primitive, Value
from tinygrad_lite.ops.scans import accumulate

type Formulas = dict[Primitive, Callable[..., Value]]


def _log1p(x: Value) -> Value:
    # The quotient undoes the rounding of 1 + x, which would otherwise swallow a small x.
    rounded = 1 + x
    return np.where((rounded == 1) | (x == np.inf), x, np.log(rounded) * (x / (rounded - 1)))


def _logaddexp(a: Value, b: Value) -> Value:
    gap = np.where(a == b, 0, abs(a - b))  # Equal infinities have no difference.
    return np.maximum(a, b) + np.log1p(np.exp(-gap))


def _divmod(a: Value, b: Value) -> tuple[Value, Value]:
    rest = np.fmod(a, b)
    wraps = (rest != 0) & ((rest < 0) ^ (b < 0))
    return np.where(b == 0, a / b, np.rint((a - rest) / b) - wraps), np.where(wraps, rest + b, rest)


def _hypot(a: Value, b: Value) -> Value:
    large, small = np.maximum(abs(a), abs(b)), np.minimum(abs(a), abs(b))
    length = large * np.sqrt(1 + np.where(small == large, 1, small / large) ** 2)  # The plain squares could overflow.
    return np.where(np.isinf(a) | np.isinf(b), np.inf, length)


def _arctan2(y: Value, x: Value) -> Value:
    angle = np.arctan(np.where(abs(y) == abs(x), y != 0, abs(y / x)))
    return np.copysign(np.where(np.signbit(x), math.pi - angle, angle), y)


def _shift_factors(places: Value) -> tuple[Value, Value]:
    """Two powers of two whose product is 2**places. Each fits in 64 bits, also when all bits are shifted out."""
    powers = 2 ** np.arange(33, dtype=np.uint64 if places.dtype == np.uint64 else np.int64)
    places = places.astype(np.int64)
    places = np.where(places < 0, 64, np.minimum(places, 64))
    return gather(powers, places // 2), gather(powers, places - places // 2)


def _searchsorted(ordered: Value, values: Value, side: str) -> Value:
    values = values[..., None]
    # NaN sorts after every number, although each comparison with it is false.
    if side == "left":
        return (~(ordered >= values) & ~np.isnan(ordered)).sum(axis=-1)
    return ((ordered <= values) | np.isnan(values)).sum(axis=-1)


_FOR_ALL: Formulas = {
    arithmetic.square: lambda x: x * x,
    arithmetic.reciprocal: lambda x: 1 / x,
    arithmetic.cbrt: lambda x: np.sign(x) * abs(x) ** (1 / 3),
    exponentials.expm1: lambda x: np.tanh(x / 2) * (np.exp(x) + 1),  # exp(x) - 1 would cancel near zero.
    exponentials.log1p: _log1p,
    exponentials.exp2: lambda x: 2**x,
    exponentials.log2: lambda x: np.log(x) / math.log(2),
    exponentials.log10: lambda x: np.log(x) / math.log(10),
    exponentials.logaddexp: _logaddexp,
    exponentials.logaddexp2: lambda a, b: _logaddexp(a * math.log(2), b * math.log(2)) / math.log(2),
    logic.not_equal: lambda a, b: ~(a == b),
    logic.isnan: lambda x: x != x,
    logic.isinf: lambda x: abs(x) == np.inf,
    logic.isfinite: lambda x: abs(x) < np.inf,
    logic.signbit: lambda x: (x < 0) | (1 / x < 0),
    rounding.copysign: lambda a, b: abs(a) * (1 - 2 * np.signbit(b).astype(a.dtype)),
    rounding.heaviside: lambda x, at_zero: np.where(x == 0, at_zero, np.maximum(np.sign(x), 0)),
    rounding.trunc: lambda x: np.where(x < 0, np.ceil(x), np.floor(x)),
    logic.left_shift: lambda a, b: functools.reduce(np.multiply, _shift_factors(b), a),
    logic.right_shift: lambda a, b: functools.reduce(np.floor_divide, _shift_factors(b), a),
    trigonometry.hypot: _hypot,
    trigonometry.arctan2: _arctan2,
    scans.cumprod_p: lambda x, axis: accumulate(np.multiply, x, axis),
    sorting.searchsorted_p: _searchsorted,
}
FLOAT_DECOMPOSITIONS: Formulas = _FOR_ALL | {
    rounding.remainder: lambda a, b: _divmod(a, b)[1],
    rounding.floor_divide: lambda a, b: _divmod(a, b)[0],
}
INTEGER_DECOMPOSITIONS: Formulas = _FOR_ALL | {
    rounding.fmod: lambda a, b: np.sign(a) * (abs(a) % abs(b)),
    rounding.floor: lambda x: x,
    rounding.ceil: lambda x: x,
}
