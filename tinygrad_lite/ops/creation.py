"""Shape and dtype queries, and the `*_like` constructors. None of them reads an array's values."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tinygrad_lite.ops.arithmetic import astype
from tinygrad_lite.ops.primitive import Operand, Shape, Value, implements
from tinygrad_lite.ops.shapes import broadcast_to, shape_only


@implements(np.shape)
def shape(a: Value) -> Shape:
    return tuple(a.shape)


@implements(np.ndim)
def ndim(a: Value) -> int:
    return len(a.shape)


@implements(np.size)
def size(a: Value, axis: int | Shape | None = None) -> int:
    return np.size(shape_only(a.shape), axis)


@implements(np.result_type)
def result_type(*arrays_and_dtypes: Any) -> np.dtype[Any]:
    def sample(each: Any) -> Any:
        return 0.0 if each._is_number() else each.dtype

    return np.result_type(*[sample(each) if isinstance(each, Operand) else each for each in arrays_and_dtypes])


@implements(np.full_like)
def full_like(a: Value, fill_value: Value, dtype: DTypeLike | None = None, *, shape: Any = None) -> Value:
    fill = astype(fill_value, a.dtype if dtype is None else dtype)
    filled = broadcast_to(fill, a.shape if shape is None else shape)
    return a._adopt(filled) if isinstance(a, Operand) else filled


@implements(np.zeros_like, np.empty_like)
def zeros_like(a: Value, dtype: DTypeLike | None = None, *, shape: Any = None) -> Value:
    return full_like(a, 0, dtype, shape=shape)


@implements(np.ones_like)
def ones_like(a: Value, dtype: DTypeLike | None = None, *, shape: Any = None) -> Value:
    return full_like(a, 1, dtype, shape=shape)


@implements(np.imag)
def imag(val: Value) -> Value:
    return zeros_like(val)


@implements(np.iscomplexobj)
def iscomplexobj(x: Value) -> bool:
    return False


@implements(np.isrealobj)
def isrealobj(x: Value) -> bool:
    return True


def placeholder(shape: Shape, dtype: np.dtype[Any]) -> np.ndarray[Any, Any]:
    """An array that few operations refuse: indices of 0, floats of 1, and identities where it is square."""
    is_square = len(shape) > 1 and shape[-1] == shape[-2]
    floats = np.eye(shape[-1], dtype=dtype) if is_square else np.ones((), dtype)
    return np.broadcast_to(floats if dtype.kind == "f" else np.zeros((), dtype), shape)
