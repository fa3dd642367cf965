"""Run-time assertions that also work in compiled code, where Python's `if` cannot see the values."""

from collections.abc import Callable

import numpy as np

from tinygrad_lite.errors import RangeError
from tinygrad_lite.ops.primitive import Primitive, Value
from tinygrad_lite.ops.shape_rules import like_first


def _require(x: Value, valid: Value, message: str, error: Callable[[str], Exception]) -> Value:
    if not valid.all():
        raise error(message.format(value=np.asarray(x)[~valid].flat[0]))
    return x


require_p = Primitive("require", _require, lambda g, y, x, valid, message, error: g, shape_rule=like_first)


def require(x: Value, valid: Value, message: str, error: Callable[[str], Exception] = RangeError) -> Value:
    """`x`, if `valid` (of the same shape) holds everywhere. Otherwise raise, with the first offender as `{value}`."""
    return require_p(x, valid, message=message, error=error)
