"""Lowers gathers and scatters to loads and stores at computed offsets."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tinygrad_lite.compiler.ir.buffers import Access, dense
from tinygrad_lite.compiler.ir.graph import INPUT, Node
from tinygrad_lite.compiler.ir.kernels import Instruction, Kernel, fill, literal
from tinygrad_lite.compiler.lower.builder import StepBuilder
from tinygrad_lite.compiler.trace import gathers
from tinygrad_lite.ops.arithmetic import cast
from tinygrad_lite.ops.checks import require_p
from tinygrad_lite.ops.primitive import Shape

_INDEX = np.dtype(np.int64)
# The bytes of a table that no longer fits in a core's own caches.
LARGE_TABLE = 2 * 1024 * 1024


def lower_gather(builder: StepBuilder, node: Node, x: Node, *indices: Node) -> Access:
    """From a large table, the rows of the next batch are prefetched."""
    table, code = builder.place(x), list[Instruction]()
    upcoming = list(map(_as_given, indices))
    if table.buffer.bytes >= LARGE_TABLE and x.primitive is INPUT and set(upcoming) <= set(builder.streamed):
        later = [a._replace(buffer=replace(a.buffer, is_upcoming=True)) for a in _broadcast_all(builder, upcoming)]
        code.append(Instruction("prefetch", node.dtype, *indexed(code, table, later)))
    code.append(Instruction("load", node.dtype, *indexed(code, table, _broadcast_all(builder, indices))))
    return builder.stored(node.shape, code, dense(node.shape, node.dtype))


def lower_scatter_add(builder: StepBuilder, node: Node, values: Node, *indices: Node, shape: Shape) -> Access:
    """Zeros, to which the values are added one after another."""
    result = dense(shape, node.dtype)
    builder.run(fill(shape, result))
    loops = np.broadcast_shapes(*[index.shape for index in indices]) + shape[len(indices) :]
    code: list[Instruction] = []
    offset, target = indexed(code, result, _broadcast_all(builder, indices))
    code.append(Instruction("load", node.dtype, (), builder.broadcast(values, loops)))
    code.append(Instruction("accumulate", node.dtype, (len(code) - 1, *offset), target))
    builder.run(Kernel(loops, tuple(code)))
    return result


def indexed(code: list[Instruction], array: Access, indices: Sequence[Access]) -> tuple[tuple[int], Access]:
    """Append code for the offset that indices select along an array's first axes.

    Returns the place of that offset, and the access to the array in loops over the indices and then its other axes.
    """
    rest = array.strides[len(indices) :]
    code.append(literal(np.int64(0)))
    for index, stride in zip(indices, array.strides, strict=False):
        total = len(code) - 1
        code.append(Instruction("load", index.buffer.dtype, (), index.with_strides(index.strides + (0,) * len(rest))))
        code += [Instruction("cast", _INDEX, (total + 1,)), literal(np.int64(stride))]
        code += [
            Instruction("multiply", _INDEX, (total + 2, total + 3)),
            Instruction("add", _INDEX, (total, total + 4)),
        ]
    return (len(code) - 1,), array.with_strides((0,) * len(indices[0].strides) + rest)


def _broadcast_all(builder: StepBuilder, indices: Sequence[Node]) -> list[Access]:
    shape = np.broadcast_shapes(*[index.shape for index in indices])
    return [builder.broadcast(index, shape) for index in indices]


def _as_given(index: Node) -> Node:
    """Checked indices as they were before any check or widening."""
    index = gathers.unchecked(index)
    while index.primitive in (require_p, cast) and index.operands[0].dtype.kind in "iu":
        index = index.operands[0]
    return index
