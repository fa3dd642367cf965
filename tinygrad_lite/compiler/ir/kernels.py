"""Kernels: loop nests that run a short sequence of instructions at each point."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from tinygrad_lite.compiler.ir.buffers import Access, Buffer
from tinygrad_lite.compiler.ir.extents import Extent, is_static
from tinygrad_lite.compiler.ir.graph import DType
from tinygrad_lite.ops.primitive import Shape

READS = ("load", "prefetch", "address")
WRITES = ("store", "accumulate")
_ON_MEMORY = frozenset(READS + WRITES)


class Instruction(NamedTuple):
    """One operation on single elements. `operands` are the places of earlier instructions.

    Beside the elementwise primitives there are "literal", "load", "store", "accumulate" (add to memory), "prefetch",
    "address" (where an element is) and "reduced" (the result of the kernel's reduction). Those that touch memory may
    have one more operand: a computed offset.
    """

    operation: str
    dtype: DType
    operands: tuple[int, ...] = ()
    argument: Any = None  # The Access of a load or a store, or the bytes or symbolic extent of a literal.

    @property
    def touches_memory(self) -> bool:
        return self.operation in _ON_MEMORY

    @property
    def computed_offset(self) -> int | None:
        expected = 1 if self.operation in WRITES else 0
        return self.operands[-1] if self.touches_memory and len(self.operands) > expected else None

    @property
    def may_collide(self) -> bool:
        """Whether it may write one element at several points of its kernel, whose order must then be kept."""
        return self.operation == "accumulate" or (self.operation == "store" and self.computed_offset is not None)


class Axis(NamedTuple):
    """A loop of `extent` steps, each of which is `scale` steps along an earlier axis."""

    source: int
    extent: int
    scale: int = 1


UNIT = Axis(0, 1, 0)


@dataclass(frozen=True)
class Kernel:
    """For each point of `shape`: reduce the last of `terms` over `reduced`, then run `body`.

    `reduction` is "add", "maximum" or "minimum", or "dot", which adds up the product of two terms. Strides in the body
    go over `shape`, and those in the terms over `shape + reduced`. Subnormal results are flushed to zero unless it
    `keeps_subnormals`.
    """

    shape: Shape
    body: tuple[Instruction, ...]
    reduction: str | None = None
    reduced: Shape = ()
    terms: tuple[Instruction, ...] = ()
    keeps_subnormals: bool = False

    @property
    def extents(self) -> Shape:
        """Those of all loops, with the reduced ones last."""
        return self.shape + self.reduced

    @property
    def axes(self) -> list[Axis]:
        """All loops as they are, to be rearranged for `with_axes`."""
        return [Axis(source, extent) for source, extent in enumerate(self.extents)]

    @property
    def reads(self) -> list[Buffer]:
        return [each.argument.buffer for each in self.terms + self.body if each.operation in READS]

    @property
    def writes(self) -> list[Buffer]:
        return [each.argument.buffer for each in self.body if each.operation in WRITES]

    @property
    def combination(self) -> str:
        """The operation that makes one result of two partial ones of the reduction."""
        return "add" if self.reduction == "dot" else str(self.reduction)

    @property
    def result(self) -> Access:
        """Where the first write goes."""
        return next(each.argument for each in self.body if each.operation in WRITES)  # type: ignore[no-any-return]

    @property
    def accesses(self) -> list[Access]:
        """Each distinct access."""
        return list(dict.fromkeys(accesses_of(self.terms + self.body)))

    @property
    def arguments(self) -> list[Access | Extent]:
        """What the machine code takes: the address of each access, and then each symbolic extent, stride or literal."""
        accesses, literals = self.accesses, [each.argument for each in self.terms + self.body]
        numbers = [*self.extents, *[stride for access in accesses for stride in access.strides], *literals]
        return [*accesses, *dict.fromkeys([each for each in numbers if type(each) is Extent])]

    def with_axes(self, axes: Sequence[Axis], reduced: Sequence[Axis] | None = None) -> Kernel:
        """The same work with its loops reordered, split or merged. Sources count through `extents`."""
        current, rank = self.axes, len(self.shape)
        if reduced is None:
            reduced = current[rank:]
        if axes == current[:rank] and reduced == current[rank:]:
            return self

        def remap(loops: Sequence[Axis]) -> Callable[[Access], Access]:
            return lambda access: access.with_strides([a.scale and access.strides[a.source] * a.scale for a in loops])

        return replace(
            self,
            shape=tuple([axis.extent for axis in axes]),
            body=map_accesses(self.body, remap(axes)),
            reduced=tuple([axis.extent for axis in reduced]),
            terms=map_accesses(self.terms, remap([*axes, *reduced])),
        )

    def with_accesses(self, function: Callable[[Access], Any]) -> Kernel:
        """The kernel with `function` applied to each Access."""
        return replace(self, body=map_accesses(self.body, function), terms=map_accesses(self.terms, function))

    def without_unit_axes(self) -> Kernel:
        if 1 not in self.extents:
            return self
        axes = [axis for axis in self.axes if axis.extent != 1]
        outer = [axis for axis in axes if axis.source < len(self.shape)]
        return self.with_axes(outer, axes[len(outer) :])

    def from_step(self, axis: int, start: int) -> Kernel:
        """The part of the work that lies at `start` and beyond along an axis of `extents`."""

        def moved(access: Access) -> Access:
            return access._replace(offset=access.offset + start * access.stride(axis))

        extents, rank = list(self.extents), len(self.shape)
        extents[axis] -= start
        return replace(self.with_accesses(moved), shape=tuple(extents[:rank]), reduced=tuple(extents[rank:]))

    def coalesced(self) -> Kernel:
        """The same work with its axes in memory order, and merged wherever every access allows it."""

        def merged(sources: range, accesses: list[Access]) -> list[Axis]:
            extents = self.extents
            axes: list[Axis] = []
            for source in sorted(
                sources, key=lambda axis: [abs(access.strides[axis]) for access in reversed(accesses)]
            ):
                last = axes[-1] if axes else None
                if last and all(a.strides[source] == a.strides[last.source] * last.extent for a in accesses):
                    axes[-1] = last._replace(extent=last.extent * extents[source])
                else:
                    axes.append(Axis(source, extents[source]))
            return axes[::-1]

        rank = len(self.shape)
        outer = merged(range(rank), accesses_of(self.terms + self.body))
        reduced = merged(range(rank, rank + len(self.reduced)), accesses_of(self.terms))
        return self.with_axes(outer or [UNIT], reduced or ([UNIT] if self.reduction else []))

    def __str__(self) -> str:
        def names(code: Iterable[Instruction]) -> str:
            return " ".join(each.operation for each in code if each.operation not in ("literal", "load", "reduced"))

        reduction = f"{self.reduction} over {list(self.reduced)} ({names(self.terms)}), " if self.reduction else ""
        return f"kernel {list(self.shape)}: {reduction.replace(' ()', '')}{names(self.body)}"


def accesses_of(code: Iterable[Instruction]) -> list[Access]:
    """What the loads and stores among some instructions touch."""
    return [each.argument for each in code if each.operation in _ON_MEMORY]


def needed_for(code: Sequence[Instruction], places: Iterable[int]) -> tuple[Instruction, ...]:
    """The instructions at some places, and those that they are computed from."""
    needed = set(places)
    for place in reversed(range(len(code))):
        needed.update(code[place].operands if place in needed else ())
    moved = {old: new for new, old in enumerate(sorted(needed))}
    return tuple([code[old]._replace(operands=tuple(map(moved.__getitem__, code[old].operands))) for old in moved])


def append(code: list[Instruction], instruction: Instruction) -> int:
    """Add an instruction to some code, and return its place, by which later ones take it as an operand."""
    code.append(instruction)
    return len(code) - 1


def literal(value: np.generic) -> Instruction:
    """The instruction for a number that is written into the code."""
    return Instruction("literal", value.dtype, (), value.tobytes())


def integer(value: int) -> Instruction:
    """The literal for an extent or a stride, which may be symbolic."""
    return literal(np.int64(value)) if is_static(value) else Instruction("literal", np.dtype(np.int64), (), value)


def map_accesses(code: Iterable[Instruction], function: Callable[[Access], Any]) -> tuple[Instruction, ...]:
    """The instructions with `function` applied to each Access."""
    return tuple(
        [Instruction(*each[:3], function(each.argument)) if each.operation in _ON_MEMORY else each for each in code]
    )


def reduction(operation: str, shape: Shape, reduced: Shape, terms: Sequence[Instruction], result: Access) -> Kernel:
    """The kernel that only reduces, and stores the result."""
    body = Instruction("reduced", terms[-1].dtype), Instruction("store", terms[-1].dtype, (0,), result)
    return Kernel(shape, body, operation, reduced, tuple(terms))


def matmul(shape: Shape, reduced: Shape, left: Access, right: Access, result: Access) -> Kernel:
    """The kernel of a matmul or a convolution: a sum of products."""
    terms = [Instruction("load", result.buffer.dtype, (), factor) for factor in (left, right)]
    return reduction("dot", shape, reduced, terms, result)


def fill(shape: Shape, target: Access, value: float = 0) -> Kernel:
    """The kernel that puts one number everywhere in an array."""
    dtype = target.buffer.dtype
    return Kernel(shape, (literal(dtype.type(value)), Instruction("store", dtype, (0,), target)))


def copy(shape: Shape, source: Access, target: Access, operation: str = "store") -> Kernel:
    """The kernel that copies an array, or adds it to another."""
    dtype = source.buffer.dtype
    return Kernel(shape, (Instruction("load", dtype, (), source), Instruction(operation, dtype, (0,), target)))
