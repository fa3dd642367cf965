"""The dtypes in which a Module takes its inputs."""

import operator
from typing import Any

import numpy as np

from tinygrad_lite.ops.checks import require
from tinygrad_lite.ops.primitive import Operand

_ARRAYS = np.ndarray, Operand, np.generic
_TOO_LARGE = "A Module takes integers as int64, which cannot hold {value}. Convert them with .astype(float) first."


def promote_input(value: Any) -> Any:
    """Integers as int64 and float16 as float32, so that arithmetic on pixels neither wraps around nor overflows.

    Tuples and dicts hold several inputs. A value that needs no promotion is returned as it is.
    """
    if isinstance(value, _ARRAYS):
        return _promote_array(value)
    if isinstance(value, (tuple, dict)):
        return _promote_tree(value)
    if hasattr(value, "to_numpy"):  # A frame or a series.
        array = np.asarray(value)
        return value if (wide := _promote_array(array)) is array else wide
    return value


def _promote_array(array: Any) -> Any:
    dtype = array.dtype
    if dtype.kind == "f":
        return array.astype(np.float32) if dtype.itemsize < 4 else array
    if dtype.kind == "u" and dtype.itemsize == 8:
        return require(array, array < 2**63, _TOO_LARGE).astype(np.int64)
    return array.astype(np.int64) if dtype.kind in "iu" and dtype.itemsize < 8 else array


def _promote_tree(tree: Any) -> Any:
    parts = tree.values() if isinstance(tree, dict) else tree
    wide = list(map(promote_input, parts))
    if all(map(operator.is_, wide, parts)):
        return tree
    if isinstance(tree, dict):
        return dict(zip(tree, wide, strict=True))
    return tree._make(wide) if hasattr(tree, "_make") else tuple(wide)
