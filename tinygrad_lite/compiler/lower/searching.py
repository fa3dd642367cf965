"""Lowers `searchsorted` to a branchless binary search. It is unrolled, so each SIMD lane searches for its own value."""

import numpy as np

from tinygrad_lite.compiler.ir.buffers import Access
from tinygrad_lite.compiler.ir.extents import is_static
from tinygrad_lite.compiler.ir.graph import DType, Node
from tinygrad_lite.compiler.ir.kernels import Instruction, append, integer
from tinygrad_lite.compiler.ir.layouts import dense_like
from tinygrad_lite.compiler.lower.builder import StepBuilder

_BOOL, _INDEX = np.dtype(bool), np.dtype(np.int64)


def lower_searchsorted(builder: StepBuilder, node: Node, table: Node, values: Node, side: str) -> Access | None:
    """Each step compares with the middle of the range that is left, and halves that range."""
    if np.float16 in (table.dtype, values.dtype, common := np.result_type(table.dtype, values.dtype)):
        return None
    if not is_static(table.size):
        return None
    elements, wanted, code = builder.place(table), builder.place(values), list[Instruction]()

    def emit(operation: str, dtype: DType, *operands: int) -> int:
        return append(code, Instruction(operation, dtype, operands))

    def goes_before(position: int) -> int:
        offset = emit("multiply", _INDEX, position, stride)
        load = Instruction("load", table.dtype, (offset,), elements.with_strides([0] * len(node.shape)))
        element = emit("cast", common, append(code, load))
        # NaN sorts last, although every comparison with it is false.
        if side == "right":
            return emit("bitwise_or", _BOOL, emit("less_equal", _BOOL, element, value), is_nan)
        is_before_nan = emit("bitwise_and", _BOOL, emit("equal", _BOOL, element, element), is_nan)
        return emit("bitwise_or", _BOOL, emit("less", _BOOL, element, value), is_before_nan)

    value = emit("cast", common, append(code, Instruction("load", values.dtype, (), wanted)))
    is_nan, stride = emit("not_equal", _BOOL, value, value), append(code, integer(elements.strides[0]))
    start, length = append(code, integer(0)), table.size
    while length > 1:
        middle = emit("add", _INDEX, start, append(code, integer(length // 2)))
        start, length = emit("where", _INDEX, goes_before(middle), middle, start), length - length // 2
    if length:
        emit("add", _INDEX, start, emit("cast", _INDEX, goes_before(start)))
    return builder.stored(node.shape, code, dense_like(node.shape, node.dtype, [wanted.strides]))
