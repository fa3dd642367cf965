"""Conversion of operands to arrays, and the promotion rules that keep float32 from widening."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tinygrad_lite.ops.arithmetic import astype, cast
from tinygrad_lite.ops.foreign import is_masked_array, refuse_foreign
from tinygrad_lite.ops.primitive import Operand, Value

FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
PYTHON_NUMBERS = frozenset([float, int, bool])
_PLAIN = PYTHON_NUMBERS | {np.ndarray, list, tuple, *np.sctypeDict.values()}


def check_dtype(dtype: np.dtype[Any]) -> None:
    """Refuse what is not a real number."""
    if dtype.kind not in "biuf":
        raise TypeError(f"Tensors hold real numbers or booleans, not {dtype}. Convert the data to a float dtype first.")


def copy_as_array(data: Any, dtype: DTypeLike | None = None, is_operand: bool = False) -> Value:
    """A copy of `data` that nobody else can change. An operand is not converted if it has its own arithmetic."""
    is_usual = type(data) is np.ndarray and data.dtype.isbuiltin == 1 and data.dtype.kind in "biuf"
    if is_usual and (dtype is None or dtype is data.dtype):
        return data.copy("K")
    if isinstance(data, Operand):
        return data if dtype is None else cast(data, dtype=np.dtype(dtype))
    if type(data) not in _PLAIN:
        if is_operand:
            refuse_foreign(data)
        if is_masked_array(data):
            raise TypeError("A Tensor cannot keep the mask of a masked array. Pass array.filled(value) instead.")
        data = np.asarray(data)  # Asked for a copy, PyTorch warns.
        if data.dtype == object:  # So it is for a table whose columns have types that NumPy lacks.
            data = data.tolist()
    array = np.array(data)
    if array.dtype == object and dtype is not None:
        array = array.astype(dtype)
    check_dtype(array.dtype)
    array = array.astype(array.dtype.newbyteorder("=") if dtype is None else dtype, copy=False)
    check_dtype(array.dtype)
    return array


def is_python_data(data: Any) -> bool:
    """Whether `data` is Python numbers, in lists or not, and so has no dtype of its own."""
    while isinstance(data, (list, tuple)) and data:
        data = data[0]
    if isinstance(data, Operand):
        return data._is_number()
    return isinstance(data, (int, float, list, tuple, range)) and not isinstance(data, np.generic)


def narrow_to_float32(values: Sequence[Value], is_weak: Sequence[bool]) -> list[Value] | None:
    """The operands as float32, if only integers and weakly typed ones (scalars and Python lists) would widen it."""
    dtypes = [getattr(value, "dtype", None) for value in values]
    if not any(dtype is not None and dtype == FLOAT32 for dtype in dtypes):
        return None
    if any(dtype is not None and dtype == FLOAT64 and not weak for dtype, weak in zip(dtypes, is_weak, strict=True)):
        return None
    return [
        value if dtype is None or dtype.kind == "b" else astype(value, FLOAT32)
        for value, dtype in zip(values, dtypes, strict=True)
    ]
