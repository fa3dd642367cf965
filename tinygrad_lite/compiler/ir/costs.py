"""The cost model for one core: rough counts of cycles, by which a kernel's SIMD axis and register tile are chosen."""

import itertools
import math
from collections.abc import Sequence, Set
from typing import NamedTuple

from tinygrad_lite.compiler.ir.buffers import Access, Buffer
from tinygrad_lite.compiler.ir.extents import hint, is_static
from tinygrad_lite.compiler.ir.graph import DType
from tinygrad_lite.compiler.ir.kernels import WRITES, Instruction, Kernel, accesses_of
from tinygrad_lite.compiler.ir.target import Target
from tinygrad_lite.compiler.tuning import TUNING

# Cycles for a vector, where that is not the usual half.
_SLOW = {"literal": 0, "reduced": 0, "divide": 3, "sqrt": 5, "exp": 8, "expm1": 16, "log1p": 16}
_SLOW |= dict.fromkeys(["log", "tanh", "sin", "cos"], 12) | dict.fromkeys(["floor_divide", "remainder"], 40)


class Choice(NamedTuple):
    """The SIMD axis of the body (`column`), and that of the reduction if it is a reduced axis (`inner`)."""

    cycles: float
    column: int
    inner: int | None


def cheapest(
    kernel: Kernel, target: Target, invariant: Set[Buffer] = frozenset(), may_go_across: bool = True
) -> Choice:
    """The best axes for the lanes; ties go to later ones. Packing a loop-`invariant` buffer is free."""
    rank = len(kernel.shape)
    inner = [None, *reversed(range(rank, rank + len(kernel.reduced)))] if may_go_across else [None]
    pairs = itertools.product(inner, reversed(range(rank)))
    choices = [Choice(_cycles(kernel, column, axis, target, invariant), column, axis) for axis, column in pairs]
    return min(choices, key=lambda choice: choice.cycles)


def matmul_tile(rows: int, vectors: int, registers: int) -> tuple[int, int]:
    """Rows and vectors of a tile whose accumulators fit in the registers beside one row of operands."""
    vectors = even_part(vectors, registers // (8 if rows > 1 else 4))
    return even_part(rows, min(12, (registers - vectors - 2) // vectors)), vectors


def across_tile(rows: int, columns: int, registers: int) -> tuple[int, int]:
    """The same for a matmul with its lanes along the reduction, where each result takes a register."""
    rows = even_part(rows, 4 if registers > 16 else 3)
    return rows, even_part(columns, min(8, (registers - rows - 2) // rows))


def even_part(total: int, most: int) -> int:
    """The size of the parts when `total` is divided as evenly as possible into parts of at most `most`."""
    return math.ceil(total / math.ceil(total / most)) if is_static(total) else most


def widest(code: Sequence[Instruction], axis: int) -> DType:
    """The dtype that sets the number of lanes along an axis. A scalar, such as the offset of a row, has no say."""
    pairs = zip(code, variation(code, axis), strict=True)
    vectors = [each.dtype for each, varies in pairs if varies or each.operation in WRITES]
    return max(vectors, key=lambda dtype: dtype.itemsize)


def variation(code: Sequence[Instruction], axis: int) -> list[bool]:
    """For each instruction, whether its value changes along an axis."""
    varies: list[bool] = []
    for each in code:
        moves = each.operation == "reduced" or (each.touches_memory and each.argument.strides[axis] != 0)
        varies.append(moves or any(varies[operand] for operand in each.operands))
    return varies


def is_short(code: Sequence[Instruction]) -> bool:
    """Whether code is cheap enough to compile several times over."""
    return len(code) < TUNING.short_code


def latency(code: Sequence[Instruction]) -> float:
    """Cycles from the first load to the last store."""
    ready: list[float] = []
    for each in code:
        ready.append(max([ready[operand] for operand in each.operands], default=0) + 6 * _SLOW.get(each.operation, 0.5))
    return max(ready)


def collides(kernel: Kernel, axis: int) -> bool:
    """Whether two steps along an axis may write to the same element."""
    writes = [each for each in kernel.body if each.may_collide]
    return any(
        each.argument.strides[axis] == 0
        or (each.computed_offset is not None and variation(kernel.body, axis)[each.computed_offset])
        for each in writes
    )


def footprint(access: Access, extents: Sequence[int]) -> int:
    """How many elements an access would touch if none of them overlapped."""
    return math.prod(extent for extent, stride in zip(extents, access.strides, strict=False) if stride)


def is_worth_transposing(each: Instruction, extents: Sequence[int], axis: int) -> bool:
    """Whether a load or store goes across the layout of its array, and a transposed copy would beat doing so."""
    if each.operation not in ("load", "store") or each.computed_offset is not None or each.dtype.itemsize < 4:
        return False
    strides = each.argument.strides
    is_crosswise = strides[axis] not in (0, 1) and 1 in strides and min(extents[axis], extents[strides.index(1)]) >= 4
    return is_crosswise and footprint(each.argument, extents) >= TUNING.smallest_transposed


def sharing_axes(kernel: Kernel, axis: int) -> list[int]:
    """The axes of a matmul along which the operands that vary with `axis` stay the same, the longest first."""
    varying = [access for access in accesses_of(kernel.terms) if access.strides[axis]]
    sharing = [a for a in reversed(range(len(kernel.shape))) if a != axis and not any(v.strides[a] for v in varying)]
    return sorted(sharing, key=lambda each: -kernel.shape[each])


def _cycles(kernel: Kernel, column: int, inner: int | None, target: Target, invariant: Set[Buffer]) -> float:
    extents = kernel.extents
    points = hint(math.prod(kernel.shape))
    lanes = 1 if collides(kernel, column) else target.lanes(widest(kernel.body, column), extents[column])
    cycles = points * _steps(extents[column], lanes) * _code_cycles(kernel.body, kernel.shape, column, lanes)
    cycles += TUNING.call_cycles
    if kernel.reduction is None:
        return cycles
    axis = column if inner is None else inner
    lanes = target.lanes(kernel.terms[-1].dtype, extents[axis])
    steps = math.prod(extents) * _steps(extents[axis], lanes)
    if inner is not None:
        cycles += points * math.log2(2 * lanes)
    if kernel.reduction != "dot":
        return cycles + steps * _code_cycles(kernel.terms, extents, axis, lanes)
    strided = [access for access in accesses_of(kernel.terms) if access.strides[axis] not in (0, 1)]
    packing = sum(_transposing(a, extents) for a in strided if a.loop_stride or a.buffer not in invariant)
    height = max([kernel.shape[each] for each in sharing_axes(kernel, column)], default=1)
    if inner is None:
        rows, vectors = matmul_tile(height, max(1, math.ceil(hint(extents[column]) / lanes)), target.registers)
    else:
        rows, vectors = across_tile(height, extents[column], target.registers)
    # Two multiplications and two loads fit in a cycle, and an accumulator is busy for four.
    step = max(rows * vectors / 2, (rows + vectors) / 2, 4) + (rows + vectors) / 8
    return cycles + packing + steps * step / (rows * vectors)


def _transposing(access: Access, extents: Sequence[int]) -> float:
    """The cycles for a transposed copy."""
    size = footprint(access, extents)
    is_large_state = access.buffer.slot is not None and size > TUNING.large_state
    return TUNING.transpose_cycles + size * TUNING.transpose_cycles_per_element * (2 if is_large_state else 1)


def _steps(extent: int, lanes: int) -> float:
    """Vector steps for each element of an axis. A symbolic one ends in a masked step."""
    return (math.ceil(extent / lanes) if is_static(extent) else hint(extent) / lanes + 1) / max(hint(extent), 1)


def _code_cycles(code: Sequence[Instruction], extents: Sequence[int], axis: int, lanes: int) -> float:
    varies = variation(code, axis)

    def cycles(each: Instruction) -> float:
        if not each.touches_memory:
            return _SLOW.get(each.operation, 0.5)
        if is_worth_transposing(each, extents, axis):
            return 1 + _transposing(each.argument, extents) * lanes / max(hint(math.prod(extents)), 1)
        offset = each.computed_offset
        is_scattered = each.argument.strides[axis] not in (0, 1) or (offset is not None and varies[offset])
        return 2 * lanes if is_scattered else 1

    return sum(map(cycles, code))
