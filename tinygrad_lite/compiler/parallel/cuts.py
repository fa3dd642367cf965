"""Cuts a kernel into equal parts along one axis, and finds the parts of several kernels that never meet."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from tinygrad_lite.compiler.ir.buffers import Access, Buffer, dense
from tinygrad_lite.compiler.ir.kernels import Instruction, Kernel, reduction


class Cut(NamedTuple):
    """The first `part` of a kernel. From each part to the next, the accesses to a buffer move on by its `shifts`.

    Only in the `straying` buffers may a part touch an element that another does. A cut through a sum leaves a `total`
    to add up the parts' results.
    """

    part: Kernel
    shifts: dict[Buffer, int]
    straying: set[Buffer]
    total: Kernel | None


def cut(kernel: Kernel, axis: int, parts: int) -> Cut | None:
    """The cut along an axis of its `extents`, or None if the parts would differ or write to the same element."""
    extents, rank, total = list(kernel.extents), len(kernel.shape), None
    if extents[axis] % parts or not all(extents):
        return None
    extents[axis] //= parts
    part = replace(kernel, shape=tuple(extents[:rank]), reduced=tuple(extents[rank:]))
    if axis >= rank:
        part, total = _with_total(part, parts)
    shifts: dict[Buffer, int] = {}
    straying: set[Buffer] = set()
    for each in [each for each in part.terms + part.body if each.touches_memory]:
        access = each.argument
        shift = access.stride(axis) * extents[axis]
        if shifts.setdefault(access.buffer, shift) != shift:
            return None
        if each.computed_offset is not None or not _is_confined(access, extents, shift, parts):
            straying.add(access.buffer)
    if not straying.isdisjoint(part.writes):
        return None
    return Cut(part.without_unit_axes(), shifts, straying, total)


def _with_total(part: Kernel, parts: int) -> tuple[Kernel, Kernel]:
    """A kernel that leaves its sums in its strand's own memory, and one that runs the body on those of all strands."""
    dtype, operation = part.terms[-1].dtype, str(part.reduction)
    sums = dense(part.shape, dtype)
    sums.buffer.copies = parts
    code = [Instruction("load", dtype, (), sums._replace(copy=number)) for number in range(parts)]
    total = 0  # The place of the instruction that has combined the sums so far.
    for number in range(1, parts):
        code.append(Instruction(part.combination, dtype, (total, number)))
        total = len(code) - 1
    start = len(code)
    for each in part.body:
        moved = each._replace(operands=tuple([start + operand for operand in each.operands]))
        code.append(Instruction("cast", each.dtype, (total,)) if each.operation == "reduced" else moved)
    stages = reduction(operation, part.shape, part.reduced, part.terms, sums), Kernel(part.shape, tuple(code))
    partial, whole = (replace(stage, keeps_subnormals=part.keeps_subnormals) for stage in stages)
    return partial, whole


def _is_confined(access: Access, extents: Sequence[int], shift: int, parts: int) -> bool:
    """Whether, of every `parts` runs of `shift` elements, an access stays in the first."""
    period = shift * parts
    if access.buffer.copies > 1:
        return access.copy is None
    if shift <= 0 or access.loop_stride % period:
        return False
    reaches = [
        (extent - 1) * stride for extent, stride in zip(extents, access.strides, strict=False) if stride % period
    ]
    lowest = access.offset % period + sum(reach for reach in reaches if reach < 0)
    highest = access.offset % period + sum(reach for reach in reaches if reach > 0)
    return lowest >= 0 and highest < shift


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
        straying, written = cut.straying, cut.part.writes
        if not (self._written.isdisjoint(straying) and self.straying.isdisjoint(written)):
            return False
        self.kernels.append(cut.part)
        self.shifts |= cut.shifts
        self.straying |= straying
        self._written.update(written)
        return True
