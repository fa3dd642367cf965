"""Chooses how a kernel's loops use the vector registers: which axis runs along the lanes, and how large a tile is."""

import math
from collections.abc import Set

from tinygrad_lite.compiler.ir import costs
from tinygrad_lite.compiler.ir.buffers import Buffer
from tinygrad_lite.compiler.ir.extents import is_static
from tinygrad_lite.compiler.ir.kernels import UNIT, Kernel, accesses_of
from tinygrad_lite.compiler.ir.target import Target
from tinygrad_lite.compiler.ir.tiled import Tiled
from tinygrad_lite.compiler.passes import packing
from tinygrad_lite.compiler.passes.prefetching import next_panel
from tinygrad_lite.compiler.tuning import TUNING


def tile(kernel: Kernel, target: Target, invariant: Set[Buffer] = frozenset()) -> list[Tiled]:
    """The tiled kernel, with any copies before and after it that pack its operands and unpack its results."""
    kernel = kernel.coalesced()
    cycles, column, inner = costs.cheapest(kernel, target, invariant)
    if (transposing := _as_transpose(kernel, target)) is not None:
        return [transposing._replace(cycles=cycles)]
    kernel = _arranged(kernel, column, inner)
    lane_axis = len(kernel.shape) - 1 if inner is None else len(kernel.extents) - 1
    shaping = _tiled_plainly if kernel.reduction is None else _tiled_along if inner is None else _tiled_across
    before: list[Kernel] = []
    rest: list[Kernel] = []
    if kernel.reduction == "dot" and inner is None:
        kernel, rest = packing.in_panels(kernel, shaping(kernel, target).columns, before)
        lane_axis = len(kernel.shape) - 1
    kernel, after = packing.contiguous(kernel, lane_axis, before)
    earlier, later = (
        [each for step in steps for each in tile(step, target, invariant)] for steps in (before, after + rest)
    )
    return [*earlier, _interleaved(shaping(kernel, target)._replace(cycles=cycles), target), *later]


def _as_transpose(kernel: Kernel, target: Target) -> Tiled | None:
    if [each.operation for each in kernel.body] != ["load", "store"] or kernel.body[0].dtype.itemsize < 4:
        return None
    source, destination = (access.strides for access in accesses_of(kernel.body))
    if 1 not in source or 1 not in destination or source.index(1) == destination.index(1):
        return None
    kernel = _with_last(kernel, source.index(1), destination.index(1))
    side = target.lanes(kernel.body[0].dtype, min(kernel.shape[-2:]) * 2)
    return Tiled(kernel, side, side, "transpose")


def _arranged(kernel: Kernel, column: int, inner: int | None) -> Kernel:
    rows = [axis for axis in reversed(range(len(kernel.shape))) if axis != column]
    if kernel.reduction == "dot":  # The best rows are those that share the vectors loaded along the columns.
        is_prepacked = any(buffer.is_prepacked for buffer in kernel.reads)  # Then other rows are other panels.
        rows = costs.sharing_axes(kernel, column) + ([] if is_prepacked else rows)
    return _with_last(kernel, next(iter(rows), None), column, inner)


def _with_last(kernel: Kernel, row: int | None, column: int, inner: int | None = None) -> Kernel:
    outer, reduced = kernel.axes[: len(kernel.shape)], kernel.axes[len(kernel.shape) :]
    batch = [axis for axis in outer if axis.source not in (row, column)]
    for access in accesses_of(kernel.terms):
        if access.buffer.is_prepacked:  # Each panel of weights is fetched once, and stays in the cache for all rows.
            batch.sort(key=lambda axis: -abs(access.strides[axis.source]))
    reduced.sort(key=lambda axis: axis.source == inner)
    return kernel.with_axes([*batch, UNIT if row is None else outer[row], outer[column]], reduced)


def _tiled_plainly(kernel: Kernel, target: Target) -> Tiled:
    if costs.collides(kernel, len(kernel.shape) - 1):
        return Tiled(kernel, 1, 1, "scalar")
    return Tiled(kernel, 1, _body_lanes(kernel, target))


def _tiled_along(kernel: Kernel, target: Target) -> Tiled:
    dtype, (rows, columns) = kernel.terms[-1].dtype, kernel.shape[-2:]
    lanes = target.lanes(dtype, columns)
    # The last tile of a symbolic extent is masked, and takes as long as a whole one.
    vectors = math.ceil(columns / lanes) if is_static(columns) else 2
    if kernel.reduction != "dot":
        return Tiled(kernel, 1, lanes * costs.even_part(vectors, 4 if costs.is_short(kernel.terms) else 2))
    rows, vectors = costs.matmul_tile(rows, vectors, target.registers)
    # A right operand too large for the cache is taken a panel at a time; else the result is written in order.
    is_large = columns * math.prod(kernel.reduced) * dtype.itemsize > TUNING.first_level_cache_bytes
    tiled = Tiled(kernel, rows, vectors * lanes, columns_outermost=is_large)
    return tiled._replace(lookahead=next_panel(tiled))


def _tiled_across(kernel: Kernel, target: Target) -> Tiled:
    rows = costs.across_tile(kernel.shape[-2], 1, target.registers)[0] if kernel.reduction == "dot" else 1
    return Tiled(kernel, rows, _body_lanes(kernel, target), "across")


def _body_lanes(kernel: Kernel, target: Target) -> int:
    return target.lanes(costs.widest(kernel.body, len(kernel.shape) - 1), kernel.shape[-1])


def _interleaved(tiled: Tiled, target: Target) -> Tiled:
    """Hides the latency of a long dependency chain by interleaving the chains of several vectors."""
    is_long = tiled.cycles >= TUNING.interleave_cycles and costs.latency(tiled.kernel.body) >= TUNING.interleave_latency
    is_short = not is_static(columns := tiled.kernel.shape[-1]) and columns < TUNING.shortest_interleaved
    if tiled.style != "along" or not is_long or is_short:
        return tiled
    count = target.registers // 8
    return tiled._replace(interleave=count, columns=tiled.columns * (1 if tiled.kernel.reduction else count))
