"""Buffers, and the strided accesses through which kernels see them."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from tinygrad_lite.compiler.ir.graph import DType, Order
from tinygrad_lite.ops.primitive import Shape


@dataclass(eq=False)
class Buffer:
    """Memory for `size` elements. The caller supplies it if it has a `slot`; else it is part of the arena.

    If it `has_disjoint_writes`, each element is written once, so the order of the writes does not matter.
    One that `is_zeroed` is not reused, and holds zeros wherever no step writes.
    One with several `copies` is private: each shard of a parallel region has its own.
    One that `is_upcoming` is the slot's array for the next batch, if that is known, and else the one for this batch.
    A slot that is written before the program's last check has an `undo_log`, each of whose buffers `is_log`.
    """

    size: int
    dtype: DType
    slot: int | None = None
    has_disjoint_writes: bool = False
    is_zeroed: bool = False
    copies: int = 1
    is_upcoming: bool = False
    undo_log: UndoLog | None = None
    is_log: bool = False

    @property
    def bytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def is_external(self) -> bool:
        """Whether Python may read it once the program has ended or raised."""
        return self.slot is not None or self.is_log


class UndoLog(NamedTuple):
    """The addresses and old values of the elements that a run has overwritten so far, in order, and their number."""

    length: Buffer
    addresses: Buffer
    values: Buffer


class Access(NamedTuple):
    """The element of a buffer at `offset + Σ index · stride`, over the axes of a loop nest or of an array.

    The offset grows by `loop_stride` with each iteration of the innermost `Loop` around it. Of a private buffer, a
    shard uses its own copy unless the access names a `copy`.
    """

    buffer: Buffer
    offset: int
    strides: Shape
    loop_stride: int = 0
    copy: int | None = None

    @property
    def start(self) -> tuple[Buffer, int]:
        return self.buffer, self.offset

    def stride(self, axis: int) -> int:
        """The stride along an axis of a kernel's `extents`. An access in the body has none along the reduced ones."""
        return self.strides[axis] if axis < len(self.strides) else 0

    def with_strides(self, strides: Iterable[int]) -> Access:
        return Access(self.buffer, self.offset, tuple(strides), self.loop_stride, self.copy)


class Slot(NamedTuple):
    """An array that the caller of a program supplies."""

    shape: Shape
    dtype: DType
    order: Order

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def dense(shape: Shape, dtype: DType, axes: Iterable[int] | None = None, slot: int | None = None) -> Access:
    """A new buffer for an array, whose `axes` go from the slowest to the fastest in memory."""
    strides, stride = [0] * len(shape), 1
    for axis in reversed(list(range(len(shape)) if axes is None else axes)):
        strides[axis] = stride
        stride *= shape[axis]
    return Access(Buffer(math.prod(shape), dtype, slot), 0, tuple(strides))
