"""Winograd's F(2 × 2, 3 × 3) convolution, for inference: 16 multiplications for four outputs, in place of 36.

A 4 × 4 tile d of the input gives the 2 × 2 outputs Aᵀ [(G g Gᵀ) ⊙ (Bᵀ d B)] A for a filter g. Summed over the channels,
the elementwise product becomes 16 matmuls. The filters are transformed once, as they are prepacked. Larger tiles would
save more, but round worse, and would let a NaN reach outputs whose windows it is not in.
"""

import math
from typing import NamedTuple

import numpy as np

from tinygrad_lite.compiler.ir.buffers import Access, Array, Buffer, Strided, dense, prepacked
from tinygrad_lite.compiler.ir.extents import is_static
from tinygrad_lite.compiler.ir.graph import DType, Node
from tinygrad_lite.compiler.ir.kernels import Instruction, Kernel, append, copy, fill, matmul
from tinygrad_lite.compiler.lower.builder import StepBuilder
from tinygrad_lite.compiler.tuning import TUNING
from tinygrad_lite.ops.primitive import Shape

# Each row of Bᵀ adds or subtracts two of the four elements.
_INPUT_ROWS = ("subtract", 0, 2), ("add", 1, 2), ("subtract", 2, 1), ("subtract", 3, 1)
_CHANNELS_LAST = 0, 1, 3, 4, 2
# Elements between the 16 matrices, which would otherwise compete for the same sets of the cache.
_GAP = 16


class _TransformedFilters(NamedTuple):
    """The step of a `Packing` that makes `(4, 4, groups, channels, outputs)` of the filters."""

    filters: Strided

    def apply(self, flat: Array) -> Array:
        def times_g(g: Array) -> Array:
            ends = g[0] + g[2]
            return np.stack([g[0], (ends + g[1]) / 2, (ends - g[1]) / 2, g[2]], axis=1)

        with np.errstate(all="ignore"):
            taps = np.ascontiguousarray(self.filters.apply(flat).transpose(3, 4, 0, 2, 1))
            return times_g(times_g(taps))


def is_worth_winograd(builder: StepBuilder, node: Node) -> bool:
    """Whether a correlation has prepacked 3 × 3 filters, and enough work to repay the transforms."""
    filters = node.operands[1]
    place, (_, outputs, channels, *taps) = builder.place(filters), filters.shape
    is_plain = taps == [3, 3] and node.options["stride"] == node.options["dilation"] == (1, 1)
    is_plain = is_plain and is_static(place.offset, *filters.shape)
    if not (is_plain and node.dtype == np.float32 and place.buffer.packing and not place.loop_stride):
        return False
    tiles = node.shape[0] * math.prod(extent // 2 for extent in node.shape[3:])
    return min(outputs, channels) >= TUNING.winograd_channels and tiles >= TUNING.winograd_tiles


def lower_winograd(builder: StepBuilder, node: Node) -> Access:
    """Three kernels, over the axes (batch, group, row of tiles, column of tiles, channel)."""
    batch, groups, outputs, *space = node.shape
    (x, filters), channels = node.operands, node.operands[0].shape[2]
    tiles = batch, groups, *[(extent + 1) // 2 for extent in space]
    inputs, products = (_matrices((*tiles, width), node.dtype) for width in (channels, outputs))
    builder.run(_input_transform(_in_whole_tiles(builder, x), (*tiles, channels), inputs))
    place = builder.place(filters)
    step = _TransformedFilters(Strided(filters.shape, place.offset, place.strides))
    weights = prepacked(place.buffer, step, dense((16, groups, channels, outputs), node.dtype))
    by_matrix, by_group, by_channel, by_output = weights.strides
    left = inputs.with_strides([*inputs.strides[:-1], 0, 1])
    right = weights.with_strides([by_matrix, 0, by_group, 0, 0, by_output, by_channel])
    builder.run(matmul((16, *tiles, outputs), (channels,), left, right, products))
    return _output_transform(builder, products, (*tiles, outputs))


def _matrices(shape: Shape, dtype: DType) -> Access:
    """A new array of `(16, *shape)`."""
    one = dense(shape, dtype)
    pitch = one.buffer.size + _GAP
    return Access(Buffer(16 * pitch, dtype), 0, (pitch, *one.strides))


def _in_whole_tiles(builder: StepBuilder, x: Node) -> Access:
    """The input with its channels last, and with zeros that make its height and width even."""
    place, shape = builder.place(x), (*x.shape[:3], *[extent + extent % 2 for extent in x.shape[3:]])
    if shape == x.shape and place.strides[2] == 1:
        return place
    padded = dense(shape, x.dtype, _CHANNELS_LAST)
    padded.buffer.is_zeroed = padded.buffer.has_disjoint_writes = shape != x.shape
    builder.run(copy(x.shape, place, padded))
    return padded


def _input_transform(x: Access, shape: Shape, result: Access) -> Kernel:
    """Bᵀ d B for each tile d."""
    by_image, by_group, by_channel, down, across = x.strides
    corner, dtype = x.with_strides([by_image, by_group, 2 * down, 2 * across, by_channel]), x.buffer.dtype
    code: list[Instruction] = []

    def transformed(line: list[int]) -> list[int]:
        return [append(code, Instruction(name, dtype, (line[a], line[b]))) for name, a, b in _INPUT_ROWS]

    def loaded(offset: int) -> int:
        return append(code, Instruction("load", dtype, (), corner._replace(offset=x.offset + offset)))

    rows = [transformed([loaded(i * down + j * across) for j in range(4)]) for i in range(4)]
    for j in range(4):
        for i, value in enumerate(transformed([row[j] for row in rows])):
            target = Access(result.buffer, (4 * i + j) * result.strides[0], result.strides[1:])
            code.append(Instruction("store", dtype, (value,), target))
    return Kernel(shape, tuple(code))


def _output_transform(builder: StepBuilder, products: Access, shape: Shape) -> Access:
    """Aᵀ m A. Row a of Aᵀ takes m[3a] + m[1] ± m[2], so one loop nest, which can be fused, gives every output."""
    (batch, groups, rows, columns, outputs), dtype = shape, products.buffer.dtype
    (pitch, *strides), signs, code = products.strides, dense((2,), dtype), list[Instruction]()
    for place, sign in enumerate([1, -1]):
        builder.run(fill((), Access(signs.buffer, place, ()), sign))

    def loaded(access: Access) -> int:
        return append(code, Instruction("load", dtype, (), access))

    def combined(line: list[int], sign: int) -> int:
        signed = append(code, Instruction("multiply", dtype, (line[2], sign)))
        both = append(code, Instruction("add", dtype, (line[1], signed)))
        return append(code, Instruction("add", dtype, (line[0], both)))

    def product(i: int, j: int) -> int:
        ends = 12 * pitch * (i == 0), 3 * pitch * (j == 0)
        return loaded(Access(products.buffer, (4 * i + j) * pitch, (*strides, *ends)))

    down, across = (loaded(signs.with_strides([0] * len(shape) + axis)) for axis in ([1, 0], [0, 1]))
    combined([combined([product(i, j) for j in range(3)], across) for i in range(3)], down)
    result = dense((batch, groups, outputs, 2 * rows, 2 * columns), dtype, _CHANNELS_LAST)
    by_image, by_group, _, by_row, by_column = result.strides
    tiled = result.with_strides([by_image, by_group, 2 * by_row, 2 * by_column, 1, by_row, by_column])
    builder.stored((*shape, 2, 2), code, tiled)
    return result
