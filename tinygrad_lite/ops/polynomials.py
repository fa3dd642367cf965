"""Polynomials as vectors of coefficients, the highest power first."""

import numpy as np

from tinygrad_lite.ops.arithmetic import as_inexact
from tinygrad_lite.ops.assembly import vander
from tinygrad_lite.ops.linalg import lstsq
from tinygrad_lite.ops.primitive import Value, implements
from tinygrad_lite.ops.shapes import as_arrays, concatenate, with_rank


@implements(np.polyval)
def polyval(p: Value, x: Value) -> Value:
    p, x = as_arrays(p, x)
    result = np.zeros_like(x)
    for coefficient in p:
        result = result * x + coefficient
    return result


def _pad_to_same_length(a1: Value, a2: Value) -> list[Value]:
    vectors = [with_rank(each, 1) for each in as_arrays(a1, a2)]
    return [np.pad(each, (max(map(len, vectors)) - len(each), 0)) for each in vectors]


@implements(np.polyadd)
def polyadd(a1: Value, a2: Value) -> Value:
    return np.add(*_pad_to_same_length(a1, a2))


@implements(np.polysub)
def polysub(a1: Value, a2: Value) -> Value:
    return np.subtract(*_pad_to_same_length(a1, a2))


@implements(np.polyder)
def polyder(p: Value, m: int = 1) -> Value:
    for _ in _checked_range(m):
        p = p[:-1] * np.arange(len(p) - 1, 0, -1, dtype=p.dtype)
    return p


@implements(np.polyint)
def polyint(p: Value, m: int = 1, k: Value = None) -> Value:
    p, constants = map(as_inexact, as_arrays(p, 0 if k is None else k))
    constants = np.repeat(constants, m) if constants.size == 1 else constants
    if len(constants) < m:
        raise ValueError(f"polyint needs one constant or {m} of them, but got {len(constants)}.")
    for step in _checked_range(m):
        p = concatenate([p / np.arange(len(p), 0, -1, dtype=p.dtype), constants[step : step + 1]])
    return p


def _checked_range(order: int) -> range:
    if order < 0:
        raise ValueError(f"The order of a derivative or an integral cannot be {order}.")
    return range(order)


@implements(np.polyfit)
def polyfit(x: Value, y: Value, deg: int, rcond: Value = None, *, w: Value = None) -> Value:
    x, y, weights = map(as_inexact, as_arrays(x, y, 1 if w is None else w))
    powers = (vander(x, deg + 1).T * weights).T
    scale = np.linalg.norm(powers, axis=0)  # Columns of equal length make the problem better conditioned.
    return (lstsq(powers / scale, (y.T * weights).T, rcond)[0].T / scale).T
