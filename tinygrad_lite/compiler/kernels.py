"""The steps of a program: kernels, which are loop nests over buffers, and calls back to NumPy."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from tinygrad_lite.compiler.graph import DType, Node, Order
from tinygrad_lite.ops.primitive import Shape

READS = ("load", "prefetch")
WRITES = ("store", "accumulate")
_ON_MEMORY = frozenset(READS + WRITES)


@dataclass(eq=False)
class Buffer:
    """Memory for `size` elements. The caller supplies it if it has a `slot`; else it is part of the arena.

    One that `is_pieced` is written in disjoint pieces, each once, so the order of those writes does not matter.
    One that `is_zeroed` has memory of its own, which holds zeros wherever no step writes.
    One with several `copies` has one for each strand of a `Repeat`.
    One that `is_upcoming` is the slot's array for the next step, if that is known, and else the one for this step.
    """

    size: int
    dtype: DType
    slot: int | None = None
    is_pieced: bool = False
    is_zeroed: bool = False
    copies: int = 1
    is_upcoming: bool = False

    @property
    def bytes(self) -> int:
        return self.size * self.dtype.itemsize


class Access(NamedTuple):
    """The element of a buffer at `offset + Σ index · stride`, over the axes of a loop nest or of an array.

    Within a `Repeat`, the offset grows by `drift` with each repetition. Of a buffer with copies, a strand uses its own
    unless the access names a `copy`.
    """

    buffer: Buffer
    offset: int
    strides: Shape
    drift: int = 0
    copy: int | None = None

    @property
    def start(self) -> tuple[Buffer, int]:
        return self.buffer, self.offset

    def stride(self, axis: int) -> int:
        """The stride along an axis of a kernel's `extents`. An access in the body has none along the reduced ones."""
        return self.strides[axis] if axis < len(self.strides) else 0

    def with_strides(self, strides: Iterable[int]) -> Access:
        return Access(self.buffer, self.offset, tuple(strides), self.drift, self.copy)


class Instruction(NamedTuple):
    """One operation on single elements. `operands` are the places of earlier instructions.

    Beside the elementwise primitives there are "literal", "load", "store", "accumulate" (add to memory), "prefetch"
    and "reduced" (the result of the kernel's reduction). Those that touch memory may have one more operand: a computed
    offset.
    """

    operation: str
    dtype: DType
    operands: tuple[int, ...] = ()
    argument: Any = None  # The Access of a load or a store, or the bytes of a literal.

    @property
    def touches_memory(self) -> bool:
        return self.operation in _ON_MEMORY

    @property
    def computed_offset(self) -> int | None:
        expected = 1 if self.operation in WRITES else 0
        return self.operands[-1] if self.touches_memory and len(self.operands) > expected else None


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
        """Each distinct access, in the order in which the machine code takes their addresses."""
        return list(dict.fromkeys(accesses_of(self.terms + self.body)))

    def with_axes(self, axes: Sequence[Axis], reduced: Sequence[Axis] | None = None) -> Kernel:
        """The same work with its loops reordered, split or merged. Sources count through `extents`."""
        if reduced is None:
            reduced = self.axes[len(self.shape) :]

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


@dataclass(frozen=True, eq=False)
class HostCall:
    """A node that NumPy computes between native steps.

    A check has no `result`. It is called only if native code has found `passed` false, to raise the very error that
    eager code would. It counts as writing the array that it checks, so that readers wait for it.
    """

    node: Node
    operands: tuple[Access, ...]
    result: Access | None = None
    passed: Access | None = None

    @property
    def reads(self) -> list[Buffer]:
        return [access.buffer for access in (*self.operands, self.passed) if access is not None]

    @property
    def writes(self) -> list[Buffer]:
        return [(self.result or self.operands[0]).buffer]

    def __str__(self) -> str:
        return "check" if self.result is None else f"NumPy {list(self.node.shape)}: {self.node.primitive}"


@dataclass(frozen=True, eq=False)
class Repeat:
    """Steps that run `count` times over, in each of `parts` independent strands.

    From one strand to the next, the accesses to a buffer move on by its `shifts`. Only in `straying` buffers, which
    they do not write, may strands meet.
    """

    count: int
    steps: list[Any]
    parts: int = 1
    shifts: dict[Buffer, int] = field(default_factory=dict)
    straying: set[Buffer] = field(default_factory=set)

    @property
    def reads(self) -> list[Buffer]:
        return [buffer for step in self.steps for buffer in step.reads]

    @property
    def writes(self) -> list[Buffer]:
        return [buffer for step in self.steps for buffer in step.writes]


type Step = Kernel | HostCall | Repeat


class Slot(NamedTuple):
    """An array that the caller of a program supplies."""

    shape: Shape
    dtype: DType
    order: Order

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def unnested(steps: Iterable[Any]) -> Iterator[Any]:
    """The steps, with those of each `Repeat` in its place."""
    for step in steps:
        yield from step.steps if isinstance(step, Repeat) else [step]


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


def literal(value: np.generic) -> Instruction:
    """The instruction for a number that is written into the code."""
    return Instruction("literal", value.dtype, (), value.tobytes())


def map_accesses(code: Iterable[Instruction], function: Callable[[Access], Any]) -> tuple[Instruction, ...]:
    """The instructions with `function` applied to each Access."""
    return tuple(
        [Instruction(*each[:3], function(each.argument)) if each.operation in _ON_MEMORY else each for each in code]
    )


def dense(shape: Shape, dtype: DType, axes: Iterable[int] | None = None, slot: int | None = None) -> Access:
    """A new buffer for an array, whose `axes` go from the slowest to the fastest in memory."""
    strides, stride = [0] * len(shape), 1
    for axis in reversed(list(range(len(shape)) if axes is None else axes)):
        strides[axis] = stride
        stride *= shape[axis]
    return Access(Buffer(math.prod(shape), dtype, slot), 0, tuple(strides))


def reduction(operation: str, shape: Shape, reduced: Shape, terms: Sequence[Instruction], result: Access) -> Kernel:
    """The kernel that only reduces, and stores the result."""
    body = Instruction("reduced", terms[-1].dtype), Instruction("store", terms[-1].dtype, (0,), result)
    return Kernel(shape, body, operation, reduced, tuple(terms))


def product(shape: Shape, reduced: Shape, left: Access, right: Access, result: Access) -> Kernel:
    """The kernel that adds up products."""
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
