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
# For each operation, the kinds of dtype that its operands may have.
KINDS = {
    **dict.fromkeys(["add", "multiply", "absolute", "maximum", "minimum", "floor", "ceil", "trunc", "rint"], "fiub"),
    **dict.fromkeys(["equal", "not_equal", "less", "less_equal", "greater", "greater_equal"], "fiub"),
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


def is_native(name: str, operands: Sequence[DType], result: DType, size: int) -> bool:
    """Whether there is code for an operation. If not, NumPy runs it."""
    if np.float16 in (*operands, result):
        return False
    if name in ("cast", "where"):
        return True
    if len(set(operands)) > 1 or (name in LIBRARY and size > TUNING.largest_for_c_library):
        return False
    return operands[0].kind in KINDS.get(name, "")
