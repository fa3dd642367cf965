"""Keeps the temporary arrays of eager code cheap. Large ones miss the cache, and new pages must be faulted in."""

import ctypes
import os
import sys
from collections.abc import Callable

import numpy as np

from tinygrad_lite.ops.primitive import Shape, Value

# In elements. A block's temporaries fit in L2, yet an op on it takes far longer than the call does.
_BLOCK, _SMALLEST_BLOCKED = 1 << 15, 1 << 19

# Parameters of mallopt(3). The largest allocation that can come from the heap is 32 MB.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_KEPT_BYTES, _LARGEST_IN_HEAP = 256 << 20, 32 << 20


def keep_free_memory() -> None:
    """Stop glibc from giving a step's memory back to the system, only for the next step to fault it in again.

    That takes up to a fifth of a step. A threshold that the user has set stays.
    """
    is_set = "MALLOC_TRIM_THRESHOLD_" in os.environ or "trim_threshold" in os.environ.get("GLIBC_TUNABLES", "")
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None) if sys.platform == "linux" else None
    if mallopt and not is_set and mallopt(_M_MMAP_THRESHOLD, _LARGEST_IN_HEAP):
        mallopt(_M_TRIM_THRESHOLD, _KEPT_BYTES)


def blocked(function: Callable[..., Value]) -> Callable[..., Value]:
    """Loop blocking for an elementwise function. On anything but large arrays of one layout, it runs as it is."""

    def run(*arrays: Value) -> Value:
        x = arrays[0]
        if type(x) is not np.ndarray or x.size < _SMALLEST_BLOCKED or not all(_is_dense(a, x.shape) for a in arrays):
            return function(*arrays)
        result = np.empty(x.size, function(*[each.ravel()[:0] for each in arrays]).dtype)
        for start in range(0, x.size, _BLOCK):
            block = slice(start, start + _BLOCK)
            result[block] = function(*[each.ravel()[block] for each in arrays])
        return result.reshape(x.shape)

    return run


def _is_dense(value: Value, shape: Shape) -> bool:
    return type(value) is np.ndarray and value.shape == shape and value.flags.c_contiguous
