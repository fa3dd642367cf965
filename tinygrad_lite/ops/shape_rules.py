"""Parts that the shape rules of several primitives share."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tinygrad_lite.ops.primitive import ArrayType, Value


def like_first(x: Value, *others: Value, **options: Any) -> ArrayType:
    """The shape rule for a result with the type of the first operand."""
    return x.shape, x.dtype


def common_dtype(*operands: Value) -> np.dtype[Any]:
    """The dtype that arrays are promoted to."""
    return np.result_type(*[each.dtype for each in operands])


def probed_dtype(function: Callable[..., Value], *operands: Value, **options: Any) -> np.dtype[Any]:
    """NumPy's dtype for a result, or its error, found on arrays of at most one element."""
    probes = [np.ones([min(extent, 1) for extent in each.shape], each.dtype) for each in operands]
    return np.asarray(function(*probes, **options)).dtype
