"""Lowers a check on values. Native code makes the test, and returns to Python only to raise the error."""

from tinygrad_lite.compiler.ir.buffers import Access, dense
from tinygrad_lite.compiler.ir.graph import Node
from tinygrad_lite.compiler.ir.kernels import Instruction, reduction
from tinygrad_lite.compiler.ir.steps import HostCall
from tinygrad_lite.compiler.lower.builder import StepBuilder


def lower_require(builder: StepBuilder, node: Node, x: Node, valid: Node, **options: object) -> Access:
    """The result is `x` itself, where it lies."""
    operands, passed = (builder.place(x), builder.place(valid)), dense((), valid.dtype)
    if valid.size == 1:
        passed = operands[1].with_strides(())
    else:
        builder.run(reduction("minimum", (), valid.shape, [Instruction("load", valid.dtype, (), operands[1])], passed))
    builder.steps.append(HostCall(node, operands, passed=passed))
    return operands[0]
