"""Divides a kernel into equal shards along one axis."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from tinygrad_lite.compiler.ir.buffers import Access, Buffer
from tinygrad_lite.compiler.ir.extents import is_at_most
from tinygrad_lite.compiler.ir.kernels import Kernel
from tinygrad_lite.compiler.ir.layouts import memory_order
from tinygrad_lite.compiler.parallel.reductions import split_reduction


class Shard(NamedTuple):
    """The first shard of a kernel. From each shard to the next, the accesses to a buffer advance by its `strides`.

    Shards overlap only in the `shared` buffers, which are read-only. Those of a reduced axis leave partial results, and
    need a kernel to `combine` them after the join.
    """

    kernel: Kernel
    strides: dict[Buffer, int]
    shared: set[Buffer]
    combine: Kernel | None


def shardings(kernel: Kernel, count: int) -> list[Shard]:
    """Each way to shard a kernel, starting with the slowest axis of its result."""
    axes = [*memory_order(kernel.result.strides), *range(len(kernel.shape), len(kernel.extents))]
    return [each for axis in axes if (each := shard(kernel, axis, count))]


def shard(kernel: Kernel, axis: int, count: int) -> Shard | None:
    """The first of `count` shards along an axis of `extents`, or None if they would differ in size or race."""
    size, rest = divmod(kernel.extents[axis], count)
    if rest or not all(kernel.extents):
        return None
    combine = None
    if axis >= len(kernel.shape):
        (kernel, combine), axis, size = split_reduction(kernel, axis, size, is_private=True), 0, 1
    first = replace(kernel, shape=(*kernel.shape[:axis], size, *kernel.shape[axis + 1 :]))
    strides: dict[Buffer, int] = {}
    shared: set[Buffer] = set()
    for each in [each for each in first.terms + first.body if each.touches_memory]:
        access, stride = each.argument, each.argument.strides[axis] * size
        if strides.setdefault(access.buffer, stride) != stride:
            return None
        if each.computed_offset is not None or not _is_disjoint(access, first.extents, stride, count):
            shared.add(access.buffer)
    return Shard(first.without_unit_axes(), strides, shared, combine) if shared.isdisjoint(first.writes) else None


def _is_disjoint(access: Access, extents: Sequence[int], stride: int, count: int) -> bool:
    """Whether the first shard keeps to its own elements: of every `count` blocks of `stride` elements, the first."""
    period = stride * count
    if access.buffer.copies > 1:
        return access.copy is None
    if stride <= 0 or access.loop_stride % period:
        return False
    reaches = [(extent - 1) * step for extent, step in zip(extents, access.strides, strict=False) if step % period]
    lowest = access.offset % period + sum(reach for reach in reaches if reach < 0)
    highest = access.offset % period + sum(reach for reach in reaches if reach > 0)
    return is_at_most(0, lowest) and is_at_most(highest + 1, stride)
