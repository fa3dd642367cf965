"""Lowers gathers, scatters and updates to loads and stores at computed offsets."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tinygrad_lite.compiler.ir.buffers import Access, Buffer, dense
from tinygrad_lite.compiler.ir.graph import INPUT, Node
from tinygrad_lite.compiler.ir.kernels import Instruction, Kernel, copy, fill, integer
from tinygrad_lite.compiler.ir.layouts import common_shape
from tinygrad_lite.compiler.ir.views import sliced
from tinygrad_lite.compiler.lower.builder import StepBuilder
from tinygrad_lite.compiler.trace import gathers
from tinygrad_lite.compiler.tuning import TUNING
from tinygrad_lite.ops.arithmetic import cast
from tinygrad_lite.ops.checks import require_p
from tinygrad_lite.ops.indexing import Key
from tinygrad_lite.ops.primitive import Shape
from tinygrad_lite.ops.updates import update_set

_INDEX = np.dtype(np.int64)


def lower_gather(builder: StepBuilder, node: Node, x: Node, *indices: Node) -> Access:
    """From a large table, the next batch's rows are prefetched if they are known, and else those a little ahead."""
    table, code = builder.place(x), list[Instruction]()
    if table.buffer.bytes >= TUNING.prefetched_table_bytes and x.primitive is INPUT:
        later = _of_next_batch(builder, indices) or _looking_ahead(builder, node, table, indices)
        if later:
            code.append(Instruction("prefetch", node.dtype, *indexed(code, table, later)))
    return _gathered(builder, node, table, indices, code)


def _of_next_batch(builder: StepBuilder, indices: Sequence[Node]) -> list[Access]:
    upcoming = list(map(_as_given, indices))
    if not set(upcoming) <= set(builder.streamed):
        return []
    return [each._replace(buffer=replace(each.buffer, is_upcoming=True)) for each in _broadcast_all(builder, upcoming)]


def _looking_ahead(builder: StepBuilder, node: Node, table: Access, indices: Sequence[Node]) -> list[Access]:
    """A copy of the indices, shifted by a few places. The rows must be many, and long enough for the SIMD lanes."""
    (index, *others), distance = indices, TUNING.gather_prefetch_rows
    has_long_rows = table.strides[-1] == 1 and node.size >= index.size * builder.target.lanes(node.dtype, node.size)
    if others or index.size < 4 * distance or not has_long_rows:
        return []
    padded = dense(index.shape, index.dtype)._replace(buffer=Buffer(index.size + distance, index.dtype, is_zeroed=True))
    builder.run(copy(index.shape, builder.place(index), padded))
    return [padded._replace(offset=distance)]


def lower_last_written(builder: StepBuilder, node: Node, values: Node, *indices: Node, shape: Shape) -> Access:
    """The scratch array needs no clearing, since only what has just been written is read."""
    scratch = dense(shape, node.dtype)
    _scatter(builder, "store", scratch, shape, values, indices)
    return _gathered(builder, node, scratch, indices, [])


def lower_scatter_add(builder: StepBuilder, node: Node, values: Node, *indices: Node, shape: Shape) -> Access:
    """Zeros, to which the values are added one after another."""
    result = dense(shape, node.dtype)
    builder.run(fill(shape, result))
    _scatter(builder, "accumulate", result, shape, values, indices)
    return result


def lower_update(
    builder: StepBuilder, node: Node, x: Node, values: Node, *indices: Node, key: Key, axes: Shape
) -> Access:
    """A copy of the whole array, and then the write. `passes.in_place` removes the copy if it can."""
    result = builder.copied(x.shape, builder.place(x))
    if values.size:
        view, shape = sliced(result, x.shape, key)
        order = [*axes, *[axis for axis in range(len(view.strides)) if axis not in axes]]
        shape = tuple([shape[axis] for axis in order])
        operation = "store" if node.primitive is update_set else "accumulate"
        _scatter(builder, operation, view.with_strides(view.strides[axis] for axis in order), shape, values, indices)
    return result


def _gathered(
    builder: StepBuilder, node: Node, table: Access, indices: Sequence[Node], code: list[Instruction]
) -> Access:
    code.append(Instruction("load", node.dtype, *indexed(code, table, _broadcast_all(builder, indices))))
    return builder.stored(node.shape, code, dense(node.shape, node.dtype))


def _scatter(
    builder: StepBuilder, operation: str, array: Access, shape: Shape, values: Node, indices: Sequence[Node]
) -> None:
    """Write values to what indices select along the first axes of an array, or to all of it if there are none."""
    loops, code = _index_shape(indices) + shape[len(indices) :], list[Instruction]()
    offset, target = indexed(code, array, _broadcast_all(builder, indices)) if indices else ((), array)
    code.append(Instruction("load", values.dtype, (), builder.broadcast(values, loops)))
    code.append(Instruction(operation, values.dtype, (len(code) - 1, *offset), target))
    builder.run(Kernel(loops, tuple(code)))


def indexed(code: list[Instruction], array: Access, indices: Sequence[Access]) -> tuple[tuple[int], Access]:
    """Append code for the offset that indices select along an array's first axes.

    Returns the place of that offset, and the access to the array in loops over the indices and then its other axes.
    """
    rest = array.strides[len(indices) :]
    code.append(integer(0))
    for index, stride in zip(indices, array.strides, strict=False):
        total = len(code) - 1
        code.append(Instruction("load", index.buffer.dtype, (), index.with_strides(index.strides + (0,) * len(rest))))
        code += [Instruction("cast", _INDEX, (total + 1,)), integer(stride)]
        code += [
            Instruction("multiply", _INDEX, (total + 2, total + 3)),
            Instruction("add", _INDEX, (total, total + 4)),
        ]
    return (len(code) - 1,), array.with_strides((0,) * len(indices[0].strides) + rest)


def _index_shape(indices: Sequence[Node]) -> Shape:
    return common_shape(index.shape for index in indices)


def _broadcast_all(builder: StepBuilder, indices: Sequence[Node]) -> list[Access]:
    return [builder.broadcast(index, _index_shape(indices)) for index in indices]


def _as_given(index: Node) -> Node:
    """Checked indices as they were before any check or widening."""
    index = gathers.unchecked(index)
    while index.primitive in (require_p, cast) and index.operands[0].dtype.kind in "iu":
        index = index.operands[0]
    return index
