"""Arrays that start on a cache line, which native code can use where they lie."""

import math
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from tinygrad_lite.ops.primitive import Shape

# A cache line, and the widest vector.
ALIGNMENT = 64


def allocate(shape: Shape, dtype: np.dtype[Any], order: Literal["C", "F"] = "C") -> NDArray[Any]:
    """An empty array that starts on a cache line."""
    memory = np.empty(math.prod(shape) * dtype.itemsize + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % ALIGNMENT, order=order)


def aligned_copy(array: NDArray[Any]) -> NDArray[Any]:
    """A copy that starts on a cache line. A column-major array stays so."""
    copy = allocate(array.shape, array.dtype, "F" if array.flags.fnc else "C")
    copy[...] = array
    return copy
