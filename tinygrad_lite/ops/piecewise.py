"""Elementwise functions that select among their arguments."""

from collections.abc import Sequence

import numpy as np

from tinygrad_lite.ops.arithmetic import absolute, as_inexact, astype, maximum, minimum, positive, where
from tinygrad_lite.ops.checks import require
from tinygrad_lite.ops.primitive import Value, as_array, implements
from tinygrad_lite.ops.shapes import as_arrays


@implements(np.clip)
def clip(a: Value, a_min: Value = None, a_max: Value = None, *, min: Value = None, max: Value = None) -> Value:
    if (a_min is not None or a_max is not None) and (min is not None or max is not None):
        raise ValueError("clip takes its bounds as a_min and a_max, or as min and max, but not both.")
    low, high = min if a_min is None else a_min, max if a_max is None else a_max
    a = as_array(a)
    if a.dtype.kind in "iu":  # A bound that the dtype cannot hold is never reached.
        low = None if type(low) is int and low <= np.iinfo(a.dtype).min else low
        high = None if type(high) is int and high >= np.iinfo(a.dtype).max else high
    # Between 0.0 and -0.0 the second operand wins, and NumPy keeps the sign of `a`.
    raised = positive(a) if low is None else maximum(low, a)
    return raised if high is None else minimum(high, raised)


@implements(np.fabs)
def fabs(x: Value, /) -> Value:
    return absolute(as_inexact(x))


@implements(np.fmax)
def fmax(a: Value, b: Value, /) -> Value:
    return where(np.isnan(b), a, where(np.isnan(a), b, maximum(a, b)))


@implements(np.fmin)
def fmin(a: Value, b: Value, /) -> Value:
    return where(np.isnan(b), a, where(np.isnan(a), b, minimum(a, b)))


@implements(np.nan_to_num)
def nan_to_num(x: Value, copy: bool = True, nan: Value = 0.0, posinf: Value = None, neginf: Value = None) -> Value:
    if not copy:
        raise TypeError("nan_to_num cannot change a Tensor in place. Leave out copy=False and use the result.")
    if x.dtype.kind != "f":
        return x
    largest = float(np.finfo(x.dtype).max)
    result = where(x == np.inf, largest if posinf is None else posinf, x)
    result = where(x == -np.inf, -largest if neginf is None else neginf, result)
    return where(np.isnan(x), nan, result)


@implements(np.select)
def select(condlist: Sequence[Value], choicelist: Sequence[Value], default: Value = 0) -> Value:
    if len(condlist) != len(choicelist) or len(condlist) == 0:
        raise ValueError(f"select needs a choice for each condition, but got {len(choicelist)} for {len(condlist)}.")
    *choices, result = as_arrays(*choicelist, default)
    for condition, choice in reversed(list(zip(condlist, choices, strict=True))):
        result = where(condition, choice, result)
    return result


@implements(np.choose)
def choose(a: Value, choices: Sequence[Value], *, mode: str = "raise") -> Value:
    a = apply_index_mode(as_array(a), len(choices), mode)
    a = require(a, (a >= 0) & (a < len(choices)), f"choose has {len(choices)} choices, but got {{value}}", ValueError)
    return select([a == number for number in range(len(choices))], choices, False)


def apply_index_mode(indices: Value, extent: int, mode: str) -> Value:
    """Indices brought into range as the `mode` of np.take and np.choose says."""
    if mode not in ("raise", "wrap", "clip"):
        raise ValueError(f"mode must be 'raise', 'wrap' or 'clip', not {mode!r}.")
    if mode == "raise":
        return indices
    indices = astype(indices, np.intp)  # As in NumPy. A narrow dtype could not hold the extent.
    return indices % extent if mode == "wrap" else clip(indices, 0, extent - 1)
