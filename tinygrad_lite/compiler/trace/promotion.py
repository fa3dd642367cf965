"""Makes NumPy's promotion explicit: the operands of an elementwise op are cast to the dtypes that it computes in."""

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
_SEQUENCES = list, tuple, range


def is_weak(value: Value) -> bool:
    """Whether a value is a Python number, or stands for one."""
    return value.weak if isinstance(value, Symbolic) else type(value) in (int, float)


def promoted(
    recorder: Recording, primitive: Primitive, operands: Sequence[Value], options: dict[str, Any]
) -> list[Symbolic]:
    """The operands as symbolic arrays, in the dtypes that the primitive's promotion rule gives."""
    assert primitive.promotion is not None
    operands = [np.asarray(each) if issubclass(type(each), _SEQUENCES) else each for each in operands]
    if primitive in _COMPARISONS:
        operands = list(map(_comparable, operands, reversed(operands)))
    samples = [each.dtype if type(each) is Symbolic else sample(each) for each in operands]
    dtypes = primitive.promotion(*samples, **options)[:-1]
    return [recorder.symbolic(_in_range(each, dtype), dtype) for each, dtype in zip(operands, dtypes, strict=True)]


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
