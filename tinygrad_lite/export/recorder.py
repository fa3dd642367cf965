"""Records a graph in the primitives that ONNX has, and in the same form at every batch size."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tinygrad_lite.compiler.ir.buffers import Array
from tinygrad_lite.compiler.ir.graph import DType, Node, Region
from tinygrad_lite.compiler.trace.recorder import Recorder
from tinygrad_lite.compiler.trace.symbolic import Symbolic
from tinygrad_lite.compiler.trace.tapes import Tape
from tinygrad_lite.export.decompositions import FLOAT_DECOMPOSITIONS, INTEGER_DECOMPOSITIONS
from tinygrad_lite.export.operators import ARITHMETIC, CONSTANT, RULES
from tinygrad_lite.ops.arithmetic import astype, select
from tinygrad_lite.ops.primitive import Primitive, Shape, Value


class ExportRecorder(Recorder):
    """Leaves out the compiler's rewrites and its compact forms of constants, since both depend on shapes and values."""

    def apply(self, primitive: Primitive, operands: Sequence[Value], options: dict[str, Any]) -> Value:
        composed = super().apply(primitive, operands, options)
        if primitive.definition is None or not _has_own_operator(primitive, composed, options):
            return composed
        # The definition has served to find the type, and is dropped as dead code.
        nodes = tuple([self.symbolic(operand, composed.dtype).node for operand in operands])
        return self.handle(self.node(primitive, nodes, options, composed.shape, composed.dtype))

    def tape(self, loop: Region) -> Tape:
        """A file's tapes grow as they need, so the capacity only has to be the same at every batch size."""
        return Tape(None, 2)

    def _operation(
        self, primitive: Primitive, operands: list[Symbolic], options: dict[str, Any], shape: Shape, dtype: DType
    ) -> Node:
        operands = [self.handle(operand.node) for operand in operands]  # Promotion is done, so none may stay weak.
        kept = int(primitive is select)  # Its condition.
        if primitive in ARITHMETIC and any(_is_narrow(operand.dtype) for operand in operands[kept:]):
            widened = [astype(each, np.int64) if _is_narrow(each.dtype) else each for each in operands[kept:]]
            return self.symbolic(primitive(*operands[:kept], *widened, **options), dtype).node
        decompositions = FLOAT_DECOMPOSITIONS if operands[0].dtype.kind == "f" else INTEGER_DECOMPOSITIONS
        if primitive in decompositions:
            return self.symbolic(decompositions[primitive](*operands, **options), dtype).node
        return self.node(primitive, tuple([operand.node for operand in operands]), options, shape, dtype)

    def _constant(self, array: Array) -> Symbolic:
        value = np.array(array, array.dtype.newbyteorder("="))
        if value.dtype.kind not in "biuf":
            self.refuse(f"An exported model holds real numbers and booleans, not {value.dtype}.")
        return self.handle(self.node(CONSTANT, (), {"value": value}, value.shape, value.dtype))


def _has_own_operator(primitive: Primitive, result: Value, options: dict[str, Any]) -> bool:
    """Whether to use ONNX's own operator. Runtimes have these for float32, and a Conv cannot crop."""
    return primitive in RULES and result.dtype == np.float32 and np.min(options.get("padding", 0)) >= 0


def _is_narrow(dtype: DType) -> bool:
    """ONNX has no arithmetic on booleans, and runtimes have little on short integers."""
    return dtype.kind != "f" and dtype.itemsize < 8
