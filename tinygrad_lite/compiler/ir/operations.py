"""The elementwise operations that a kernel may contain. `codegen.elementwise` has an emitter for each."""

from collections.abc import Sequence

import numpy as np

from tinygrad_lite.compiler.ir.graph import DType
from tinygrad_lite.compiler.tuning import TUNING
from tinygrad_lite.ops.arithmetic import cast, select
from tinygrad_lite.ops.primitive import OVERRIDES

# The operations that call the C library, a lane at a time, and their names there.
LIBRARY = {
    "power": "pow",
    **{name: name for name in ("tan", "sinh", "cosh", "cbrt", "exp2", "log2", "log10", "fmod")},
    **{f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
}
_COMPARISONS = "equal", "not_equal", "less", "less_equal", "greater", "greater_equal"
# For each operation, the kinds of dtype that its operands may have.
KINDS = {
    **dict.fromkeys(["add", "multiply", "absolute", "maximum", "minimum", "floor", "ceil", "trunc", "rint"], "fiub"),
    **dict.fromkeys(_COMPARISONS, "fiub"),
    **dict.fromkeys(["subtract", "sign"], "fiu"),
    **dict.fromkeys(["divide", "sqrt", "isnan", "isinf", "isfinite"], "f"),
    **dict.fromkeys(["exp", "expm1", "log", "log1p", "tanh", "sin", "cos", *LIBRARY], "f"),
    **dict.fromkeys(["floor_divide", "remainder", "left_shift", "right_shift"], "iu"),
    **dict.fromkeys(["bitwise_and", "bitwise_or", "bitwise_xor"], "iub"),
    "negative": "fi",
    "invert": "ib",
}
OPERATIONS = "cast", "where", *KINDS
# The operation for each primitive that has one. All but two are named after the ufunc that the primitive implements.
OPCODES = {cast: "cast", select: "where"} | {OVERRIDES[getattr(np, name)]: name for name in KINDS}


def is_well_typed(name: str, operands: Sequence[DType], result: DType) -> bool:
    """Whether an operation can give a dtype. Operands must agree, but int64 and uint64 can be compared."""
    if name == "cast":
        return len(operands) == 1
    if name == "where":
        return list(operands) == [np.bool_, result, result]
    if name in (*_COMPARISONS, "isnan", "isinf", "isfinite"):
        return result == np.bool_ and (len(set(operands)) == 1 or set(operands) == set(map(np.dtype, ("i8", "u8"))))
    return set(operands) == {result}


def is_native(name: str, operands: Sequence[DType], result: DType, size: int) -> bool:
    """Whether there is code for an operation. If not, NumPy runs it."""
    if np.float16 in (*operands, result):
        return False
    if name in ("cast", "where"):
        return True
    if len(set(operands)) > 1 or (name in LIBRARY and size > TUNING.largest_for_c_library):
        return False
    return operands[0].kind in KINDS.get(name, "")
