"""Lowers cumulative sums and products to prefix scans."""

from tinygrad_lite.compiler.ir.buffers import Access
from tinygrad_lite.compiler.ir.extents import is_static
from tinygrad_lite.compiler.ir.graph import Node
from tinygrad_lite.compiler.ir.kernels import Instruction
from tinygrad_lite.compiler.ir.layouts import dense_like
from tinygrad_lite.compiler.ir.steps import PrefixScan
from tinygrad_lite.compiler.lower.builder import StepBuilder
from tinygrad_lite.ops.scans import cumsum_p


def lower_prefix_scan(builder: StepBuilder, node: Node, x: Node, axis: int) -> Access | None:
    """The scan works in place on a copy in the result's dtype, which fusion leaves to the kernel that computes `x`."""
    if not is_static(*node.shape):
        return None
    source = builder.place(x)
    code = Instruction("load", x.dtype, (), source), Instruction("cast", node.dtype, (0,))
    result = builder.stored(node.shape, code, dense_like(node.shape, node.dtype, [source.strides]))
    length, inner = node.shape[axis], result.strides[axis]
    if length > 1:
        shape = node.size // (length * inner), length, inner
        builder.steps.append(PrefixScan("add" if node.primitive is cumsum_p else "multiply", shape, result))
    return result
