"""Lowers a matmul to one kernel, whose loops go over the batch, the rows, the columns and the inner axis."""

from tinygrad_lite.compiler.ir.buffers import Access, dense
from tinygrad_lite.compiler.ir.graph import Node
from tinygrad_lite.compiler.ir.kernels import matmul
from tinygrad_lite.compiler.lower.builder import StepBuilder


def lower_matmul(builder: StepBuilder, node: Node, a: Node, b: Node) -> Access:
    """The operands are read where they lie. Packing them is left to the tiling pass."""
    *batch, rows, columns = node.shape
    inner, result = a.shape[-1], dense(node.shape, node.dtype)
    left, right = builder.broadcast(a, (*batch, rows, inner)), builder.broadcast(b, (*batch, inner, columns))
    left = left.with_strides((*left.strides[:-1], 0, left.strides[-1]))
    right = right.with_strides((*right.strides[:-2], 0, right.strides[-1], right.strides[-2]))
    builder.run(matmul(node.shape, (inner,), left, right, result))
    return result
