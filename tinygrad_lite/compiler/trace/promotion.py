"""Makes NumPy's promotion explicit: the operands of an elementwise op are cast to the dtypes that it computes in."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tinygrad_lite.compiler.ir.graph import DType
from tinygrad_lite.compiler.trace.number import Number, sample
from tinygrad_lite.compiler.trace.symbolic import Recording, Symbolic
from tinygrad_lite.ops import logic
from tinygrad_lite.ops.checks import require
from tinygrad_lite.ops.primitive import Primitive, Value

_COMPARISONS = {logic.equal, logic.not_equal, logic.less, logic.less_equal, logic.greater, logic.greater_equal}


def is_weak(value: Value) -> bool:
    """Whether a value is a Python number, or stands for one."""
    return value.weak if isinstance(value, Symbolic) else type(value) in (int, float)


def promoted(
    recorder: Recording, primitive: Primitive, operands: Sequence[Value], options: dict[str, Any]
) -> tuple[list[Symbolic], DType]:
    """The operands as symbolic arrays in the dtypes that the primitive's promotion rule gives, and the result's."""
    if primitive in _COMPARISONS:
        operands = list(map(_comparable, operands, reversed(operands)))
    dtypes = _resolved(primitive, *map(_kind, operands), **options)
    return list(map(recorder.symbolic, map(_in_range, operands, dtypes), dtypes)), dtypes[-1]


def _kind(value: Value) -> DType | float:
    """All that promotion depends on: a dtype or, for a Python number, a 1 of its type."""
    if type(value) is Symbolic:
        return value.node.dtype
    return type(sample(value))(1) if is_weak(value) else np.asarray(value).dtype


@functools.lru_cache(maxsize=1024, typed=True)
def _resolved(primitive: Primitive, *kinds: DType | float, **options: Any) -> Sequence[DType]:
    assert primitive.promotion is not None
    return primitive.promotion(*kinds, **options)


def _comparable(value: Value, other: Value) -> Value:
    """An operand of a comparison. NumPy compares exactly with a Python integer that the other's dtype cannot hold."""
    if type(sample(value)) is not int or not hasattr(other, "dtype") or other.dtype.kind not in "iu":
        return value
    if type(value) is not int:
        return value._as_number()  # A float holds any traced integer.
    limits = np.iinfo(other.dtype)
    return -math.inf if value < limits.min else math.inf if value > limits.max else value


def _in_range(value: Value, dtype: DType) -> Value:
    """A traced Python number as an array. As in NumPy, an integer must fit the dtype."""
    if type(value) is not Number:
        return value
    array = value._as_array()
    if array.dtype.kind != "i" or dtype.kind not in "iu" or dtype == array.dtype:
        return array
    fits = (array >= np.iinfo(dtype).min) & (array <= np.iinfo(dtype).max)
    return require(array, fits, f"Python integer {{value}} out of bounds for {dtype}", OverflowError)
