"""Cuts a kernel into equal parts along one axis, and finds the parts of several kernels that never meet."""

from dataclasses import replace
from typing import NamedTuple

from tinygrad_lite.compiler import sums
from tinygrad_lite.compiler.kernels import Access, Buffer, Kernel
from tinygrad_lite.ops.primitive import Shape


class Cut(NamedTuple):
    """The first `part` of a kernel. From each part to the next, the accesses to a buffer move on by its `shifts`.

    In the `confined` buffers, no part touches an element that another does. A cut through a sum leaves a `total` to add
    up the parts' results.
    """

    part: Kernel
    shifts: dict[Buffer, int]
    confined: set[Buffer]
    total: Kernel | None


def cut(kernel: Kernel, axis: int, parts: int) -> Cut | None:
    """The cut along an axis of `shape + reduced`, or None if the parts would differ or write to the same element."""
    extents, total = kernel.shape + kernel.reduced, None
    if extents[axis] % parts or not all(extents):
        return None
    if axis >= len(kernel.shape):
        (kernel, total), axis = sums.stages(kernel, axis, extents[axis] // parts), 0
    part = replace(kernel, shape=(*kernel.shape[:axis], kernel.shape[axis] // parts, *kernel.shape[axis + 1 :]))
    shifts: dict[Buffer, int] = {}
    straying: set[Buffer] = set()
    for each in kernel.terms + kernel.body:
        if each.touches_memory:
            access, shift = each.argument, each.argument.strides[axis] * part.shape[axis]
            if shifts.setdefault(access.buffer, shift) != shift:
                return None
            if each.computed_offset is not None or not _is_confined(access, part.shape + part.reduced, shift, parts):
                straying.add(access.buffer)
    if not straying.isdisjoint(kernel.writes):
        return None
    return Cut(part.without_unit_axes(), shifts, shifts.keys() - straying, total)


def _is_confined(access: Access, extents: Shape, shift: int, parts: int) -> bool:
    """Whether, of every `parts` runs of `shift` elements, an access stays in the first."""
    period = shift * parts
    if shift <= 0 or access.drift % period:
        return False
    reaches = [
        (extent - 1) * stride for extent, stride in zip(extents, access.strides, strict=False) if stride % period
    ]
    start = access.offset % period
    return start + sum(min(each, 0) for each in reaches) >= 0 and start + sum(max(each, 0) for each in reaches) < shift


class Strand:
    """The first parts of kernels, in order. Each further strand can run its own parts without waiting for this one."""

    def __init__(self) -> None:
        self.kernels: list[Kernel] = []
        self.shifts: dict[Buffer, int] = {}
        self.straying: set[Buffer] = set()
        self._written: set[Buffer] = set()

    def take(self, cut: Cut | None) -> bool:
        """Add a kernel, unless its parts would need those of other strands."""
        if cut is None or any(self.shifts.get(buffer, shift) != shift for buffer, shift in cut.shifts.items()):
            return False
        straying, written = cut.shifts.keys() - cut.confined, cut.part.writes
        if not (self._written.isdisjoint(straying) and self.straying.isdisjoint(written)):
            return False
        self.kernels.append(cut.part)
        self.shifts |= cut.shifts
        self.straying |= straying
        self._written.update(written)
        return True
