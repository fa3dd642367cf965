"""The methods of ufuncs: `np.add.reduce`, `np.maximum.accumulate`, `np.multiply.outer` and the like."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tinygrad_lite.ops import activations, scans
from tinygrad_lite.ops.primitive import Value, implements
from tinygrad_lite.ops.shapes import Axes, as_arrays, reshape


def _from_first_axis(function: Callable[..., Value]) -> Callable[..., Value]:
    def method(array: Value, axis: Axes = 0, **options: Any) -> Value:
        return function(array, axis, **options)

    return method


def _outer(ufunc: np.ufunc, a: Value, b: Value, /) -> Value:
    a, b = as_arrays(a, b)
    return ufunc(reshape(a, a.shape + (1,) * b.ndim), b)


_REDUCTIONS: dict[Callable[..., Any], Callable[..., Value]] = {
    np.add.reduce: np.sum,
    np.multiply.reduce: np.prod,
    np.maximum.reduce: np.max,
    np.minimum.reduce: np.min,
    np.fmax.reduce: np.nanmax,
    np.fmin.reduce: np.nanmin,
    np.logical_and.reduce: np.all,
    np.logical_or.reduce: np.any,
    np.logaddexp.reduce: activations.logsumexp,
    np.add.accumulate: np.cumsum,
    np.multiply.accumulate: np.cumprod,
    np.maximum.accumulate: partial(scans.accumulate, np.maximum),
    np.minimum.accumulate: partial(scans.accumulate, np.minimum),
    np.logaddexp.accumulate: partial(scans.accumulate, np.logaddexp),
}
for _method, _function in _REDUCTIONS.items():
    implements(_method)(_from_first_axis(_function))

for _ufunc in (np.add, np.subtract, np.multiply, np.divide, np.power, np.maximum, np.minimum, np.hypot, np.equal):
    implements(_ufunc.outer)(partial(_outer, _ufunc))
