"""Array types of other libraries, which NumPy's protocols (NEP 13 and 18) let take over an operation.

Looking for one among the operands would slow every operation. So whatever is about to convert an unknown operand raises
`ForeignOperandError`, and the operator or the protocol method that started the operation catches it and defers.
"""

from typing import Any

import numpy as np

from tinygrad_lite.ops.primitive import Operand, Value

_ORDINARY = (Operand, np.ndarray, np.generic, float, int)


class ForeignOperandError(TypeError):
    """An operand has its own rules for arithmetic, which converting it would ignore."""


def is_foreign(kind: type, protocol: str = "__array_ufunc__") -> bool:
    """Whether a type implements a protocol or opts out of it. NumPy arrays and data frames count as plain data."""
    if issubclass(kind, _ORDINARY) or not hasattr(kind, protocol):
        return False
    return not any(base.__module__.partition(".")[0] in ("pandas", "polars") for base in kind.__mro__)


def refuse_foreign(*operands: Value) -> None:
    """Raise if any of these must not be converted to an array."""
    for operand in operands:
        if not isinstance(operand, _ORDINARY) and is_foreign(type(operand)):
            raise ForeignOperandError(
                f"{type(operand).__name__} has its own rules for arithmetic, so it is not converted here. "
                "Pass np.asarray(value), or write `x = x + value` for `x += value`."
            )


def defer_to_foreign(ufunc: np.ufunc, *operands: Value) -> Any:
    """Defer an operator as ndarray does: call the ufunc, or return NotImplemented if an operand opts out."""
    opts_out = any(getattr(type(operand), "__array_ufunc__", True) is None for operand in operands)
    return NotImplemented if opts_out else ufunc(*operands)


def is_masked_array(value: object) -> bool:
    """Whether this is an `np.ma.MaskedArray`. Naming that class would import its module, which is slow."""
    return isinstance(value, np.ndarray) and hasattr(value, "mask")
