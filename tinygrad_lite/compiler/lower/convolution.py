"""Lowers a convolution to one kernel that reads its windows where they lie.

Vectors can run along the batch, the outputs, the channels, the groups or the last spatial axis. Each choice wants its
own layout of the operands, so each is priced with the copies that it needs.
"""

import operator

from tinygrad_lite.compiler.ir import costs
from tinygrad_lite.compiler.ir.buffers import Access, dense, rearranged
from tinygrad_lite.compiler.ir.extents import is_static
from tinygrad_lite.compiler.ir.graph import Node
from tinygrad_lite.compiler.ir.kernels import Kernel, copy, matmul
from tinygrad_lite.compiler.ir.layouts import with_fastest
from tinygrad_lite.compiler.lower.builder import StepBuilder
from tinygrad_lite.compiler.lower.winograd import is_worth_winograd, lower_winograd
from tinygrad_lite.compiler.tuning import TUNING
from tinygrad_lite.ops.primitive import Shape

# The fastest axis of the input, the kernel and the result, or None for any.
_LAYOUTS = [(0, None, 0), (None, 1, 2), (2, 2, None), (1, 0, 1), (-1, None, -1), (-1, -1, None)]


def lower_correlation(builder: StepBuilder, node: Node, x: Node, kernel: Node, **options: Shape) -> Access:
    """The layout that the cost model finds cheapest is used."""
    if is_worth_winograd(builder, node):
        return lower_winograd(builder, node)
    places = builder.place(x), builder.place(kernel)
    # In inference the batch is the better SIMD axis only if it fills a vector, and the channels are not last already.
    is_small_batch = x.shape[0] < builder.target.vector_bytes // node.dtype.itemsize
    has_channels_last = 1 in [s for s, n in zip(places[0].strides[1:3], x.shape[1:3], strict=True) if n > 1]
    favors_channels = places[1].buffer.packing is not None and (is_small_batch or has_channels_last)

    def price(layout: tuple[int | None, ...]) -> float:
        kernels, _ = _arranged(node, *places, *layout)
        cycles = sum(costs.cheapest(each.coalesced(), builder.target).cycles for each in kernels)
        later: dict[int | None, float] = {0: 1, 2: 1, -1: TUNING.spatial_layout_cost}
        return cycles * later.get(layout[0], 1 if favors_channels else TUNING.other_layout_cost)

    kernels, result = _arranged(node, *places, *min(_LAYOUTS, key=price))
    builder.steps += kernels
    return result


def _arranged(node: Node, x: Access, kernel: Access, *fastest: int | None) -> tuple[list[Kernel], Access]:
    (x_shape, kernel_shape), copies = [operand.shape for operand in node.operands], list[Kernel]()
    x, kernel = _relaid(x, x_shape, fastest[0], copies), _relaid(kernel, kernel_shape, fastest[1], copies)
    result = dense(node.shape, node.dtype, _order(len(node.shape), fastest[2]))
    by_row, by_group, by_channel, *by_place = x.strides
    by_position, by_tap = ([*map(operator.mul, by_place, node.options[name])] for name in ("stride", "dilation"))
    left = x.with_strides([by_row, by_group, 0, *by_position, by_channel, *by_tap])
    right = kernel.with_strides([0, *kernel.strides[:2], *[0] * len(by_place), *kernel.strides[2:]])
    return [*copies, matmul(node.shape, kernel_shape[2:], left, right, result).without_unit_axes()], result


def _order(rank: int, fastest: int | None) -> list[int]:
    """With the batch fastest, the lines of an image are slowest. Threads then keep their lines from layer to layer."""
    if fastest == 0:
        return [3, 1, 2, *range(4, rank), 0]
    return sorted(range(rank), key=lambda axis: axis == fastest)


def _relaid(array: Access, shape: Shape, axis: int | None, copies: list[Kernel]) -> Access:
    if axis is None or array.strides[axis] == 1 or shape[axis] == 1:
        return array
    order = with_fastest(array.strides, axis) if axis else _order(len(shape), 0)
    if array.buffer.packing and not array.loop_stride and all(shape) and is_static(array.offset, *shape):
        return rearranged(array, shape, order)
    relaid = dense(shape, array.buffer.dtype, order)
    copies.append(copy(shape, array, relaid).without_unit_axes())
    return relaid
