"""Buffers, and the strided accesses through which kernels see them."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from tinygrad_lite.compiler.ir.graph import DType, Order
from tinygrad_lite.ops.primitive import Shape

type Array = np.ndarray[Any, Any]
# What an executor binds an array to: a slot, prepacked weights, or None for the arena.
type Binding = int | Packing | None


@dataclass(eq=False)
class Buffer:
    """Memory for `size` elements. The caller supplies it if it has a `slot`; else it is part of the arena.

    If it `has_disjoint_writes`, each element is written once, so the order of the writes does not matter.
    One that `is_zeroed` is not reused, and holds zeros wherever no step writes.
    One with several `copies` is private: each shard of a parallel region has its own.
    One that `is_upcoming` is the slot's array for the next batch, if that is known, and else the one for this batch.
    A slot that is written before the program's last check has an `undo_log`, each of whose buffers `is_log`.
    One with a `packing` holds weights that seldom change: those of its slot, or a prepacked copy of them.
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
    packing: Packing | None = None

    @property
    def bytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def is_prepacked(self) -> bool:
        return bool(self.packing and self.packing.steps)

    @property
    def binding(self) -> Binding:
        return self.packing if self.is_prepacked else self.slot

    @property
    def is_external(self) -> bool:
        """Whether Python may read it once the program has ended or raised."""
        return self.slot is not None or self.is_log


class PackingStep(Protocol):
    """A hashable function of a flat array."""

    def apply(self, flat: Array) -> Array: ...


class Packing(NamedTuple):
    """How to make a buffer from the weights in a slot, which lie in some `order`."""

    slot: int
    order: Order
    steps: tuple[PackingStep, ...] = ()


class Strided(NamedTuple):
    """The step of a `Packing` that takes the elements at `offset + Σ index · stride`."""

    shape: Shape
    offset: int
    strides: Shape

    def apply(self, flat: Array) -> Array:
        strides = [stride * flat.itemsize for stride in self.strides]
        return np.ndarray(self.shape, flat.dtype, flat, self.offset * flat.itemsize, strides)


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


def prepacked(weights: Buffer, step: PackingStep, array: Access) -> Access:
    """A new array, which is to hold what a step makes of some weights before the program runs."""
    assert weights.packing is not None
    array.buffer.slot = weights.slot
    array.buffer.packing = weights.packing._replace(steps=(*weights.packing.steps, step))
    return array


def rearranged(weights: Access, extents: Shape, axes: Sequence[int]) -> Access:
    """A prepacked copy of what an access to weights touches, whose `axes` go from the slowest to the fastest."""
    shape = tuple([extent if stride else 1 for extent, stride in zip(extents, weights.strides, strict=True)])
    used = [axis for axis in axes if shape[axis] > 1]
    step = Strided(tuple([shape[axis] for axis in used]), weights.offset, tuple([weights.strides[a] for a in used]))
    packed = prepacked(weights.buffer, step, dense(shape, weights.buffer.dtype, axes))
    return packed.with_strides(new if old else 0 for new, old in zip(packed.strides, weights.strides, strict=True))
