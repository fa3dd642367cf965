"""Emits the reduction of one tile. It is kept in registers, and then put in the scratch space for the body."""

import itertools
import math

import numpy as np

from tinygrad_lite.compiler.codegen import elementwise
from tinygrad_lite.compiler.codegen.builder import BOOL, Register, constant
from tinygrad_lite.compiler.codegen.walker import Carried, Cursor, Lanes, Visitor, Walker, only
from tinygrad_lite.compiler.ir.buffers import Access
from tinygrad_lite.compiler.ir.costs import across_tile, even_part, footprint, is_short, variation
from tinygrad_lite.compiler.ir.extents import is_static, minimum
from tinygrad_lite.compiler.ir.graph import DType
from tinygrad_lite.compiler.ir.kernels import Kernel, accesses_of
from tinygrad_lite.compiler.ir.target import Target
from tinygrad_lite.compiler.tuning import TUNING


class Reducer:
    """Reduces with lanes either `along` the columns or `across` the terms. The first prefetches what lies `ahead`.

    The tile at the end of a symbolic extent has as many accumulators as a whole one. Its spare rows repeat the last
    real one, and its spare lanes are masked.
    """

    def __init__(self, walker: Walker, kernel: Kernel, scratch: Access, target: Target, ahead: list[Access]) -> None:
        self.walker, self.builder, self.ahead = walker, walker.builder, ahead
        self.kernel, self.scratch, self.target = kernel, scratch, target
        self.row, self.column = len(kernel.shape) - 2, len(kernel.shape) - 1

    def along(self, cursor: Cursor, height: int, width: int) -> None:
        """Keep one accumulator for each row and vector of the tile."""
        lanes = self.target.lanes(self.scratch.buffer.dtype, width)
        rows, columns = self._rows(height), width if is_static(width) else self.scratch.strides[self.row]
        places = list(itertools.product(range(len(rows)), range(0, columns, lanes)))
        ahead = self._next_rows(cursor, height) | {access: cursor[access] for access in self.ahead}

        def step(cursor: Cursor, _: int, totals: Carried) -> Carried:
            shared: dict[tuple[int, int, int], Register] = {}
            for access in ahead:
                self.builder.prefetch(cursor[access])
            return [
                self._add_term(
                    total, cursor, Lanes(self.column, lanes, minimum(lanes, width - column)), rows[row], column, shared
                )
                for total, (row, column) in zip(totals, places, strict=True)
            ]

        totals = self._over_reduced(
            only(cursor, self.kernel.terms) | ahead, 1, step, [self._identity(lanes)] * len(places)
        )
        for total, (row, column) in zip(totals, places, strict=True):
            self.builder.store(self.walker.within_tile(cursor, self.scratch, row, column), total, lanes)

    def across(self, cursor: Cursor, height: int, width: int) -> None:
        """Keep one accumulator for each row and each of a few columns, and combine its lanes at the end."""
        inner = self.column + len(self.kernel.reduced)
        lanes = self.target.lanes(self.scratch.buffer.dtype, self.kernel.reduced[-1])
        rows = self._rows(height)

        def step(cursor: Cursor, count: int, totals: Carried) -> Carried:
            shared: dict[tuple[int, int, int], Register] = {}
            places = [(row, column) for column in range(len(totals) // len(rows)) for row in rows]
            sums = [
                self._add_term(total, cursor, Lanes(inner, lanes, count), *place, shared)
                for total, place in zip(totals, places, strict=True)
            ]
            if count == lanes:
                return sums
            return [
                self.builder.select(self.builder.mask(lanes, count), *pair) for pair in zip(sums, totals, strict=True)
            ]

        def columns(cursor: Cursor, count: int) -> None:
            totals = self._over_reduced(
                only(cursor, self.kernel.terms), lanes, step, [self._identity(lanes)] * count * len(rows)
            )
            for row in range(len(rows)):
                combined = self._combine_lanes(totals[row :: len(rows)])
                self.builder.store(self.walker.within_tile(cursor, self.scratch, row, 0), combined, count)

        is_dot, unrolls = self.kernel.reduction == "dot", is_short(self.kernel.terms)
        room = across_tile(len(rows), width, self.target.registers)[1] if is_dot else 4 if unrolls else 1
        unroll = even_part(width, min(room, lanes)) if is_static(width) else 1
        self.walker.each(only(cursor, self.kernel.terms, self.scratch), self.column, width, unroll, columns)

    def _rows(self, height: int) -> list[int]:
        """The row that each row of accumulators is for."""
        if is_static(height):
            return list(range(height))
        return [row and minimum(row, height - 1) for row in range(self.scratch.buffer.size // self.scratch.strides[-2])]

    def _next_rows(self, cursor: Cursor, height: int) -> Cursor:
        """The addresses that prefetch the next tile's rows of a large left operand while this tile is computed.

        The hardware prefetcher would pick up several slow streams at once too late.
        """
        kernel = self.kernel
        if kernel.reduction != "dot" or not all(kernel.reduced) or not is_static(*kernel.extents):
            return {}
        length, ahead = kernel.reduced[0], {}
        for access in accesses_of(kernel.terms):
            size = footprint(access, kernel.extents) * access.buffer.dtype.itemsize
            has_consecutive_rows = access.strides[self.row :] == (length, 0, 1)
            if size >= TUNING.prefetched_operand_bytes and has_consecutive_rows:
                sweep = Access(access.buffer, height * length, (*access.strides[:-1], height))
                ahead[sweep] = self.builder.offset(cursor[access], access.buffer.dtype, sweep.offset)
        return ahead

    def _over_reduced(self, cursor: Cursor, lanes: int, step: Visitor, totals: Carried, depth: int = 0) -> Carried:
        axis, extent = self.column + 1 + depth, self.kernel.reduced[depth]
        if depth == len(self.kernel.reduced) - 1:
            return self.walker.strips(cursor, axis, extent, lanes, step, totals)
        return self.walker.strips(
            cursor, axis, extent, 1, lambda at, _, sums: self._over_reduced(at, lanes, step, sums, depth + 1), totals
        )

    def _add_term(
        self,
        total: Register,
        cursor: Cursor,
        lanes: Lanes,
        row: int,
        column: int,
        shared: dict[tuple[int, int, int], Register],
    ) -> Register:
        """Fold in the term at one place of the tile. What does not vary with the row or the column is `shared`."""
        terms = self.kernel.terms
        values: list[Register] = []
        by_row, by_column = variation(terms, self.row), variation(terms, self.column)
        for number, each in enumerate(terms):
            key = number, row * by_row[number], column * by_column[number]
            if key not in shared:
                at = (
                    {each.argument: self.walker.within_tile(cursor, each.argument, row, column)}
                    if each.touches_memory
                    else {}
                )
                value = self.walker.instruction(each, values, at, lanes)
                shared[key] = self.builder.splat(value, lanes.width) if self.kernel.reduction == "dot" else value
            values.append(shared[key])
        if self.kernel.reduction == "dot":
            return elementwise.multiply_add(self.builder, values[0], values[1], total)
        return self._combine(total, values[-1])

    def _combine(self, a: Register, b: Register) -> Register:
        return elementwise.emit(self.builder, self.kernel.combination, a.dtype, a, b)

    def _combine_lanes(self, vectors: list[Register]) -> Register:
        """A vector whose first lanes are the totals of these. Each round combines neighbouring lanes."""
        count = 1 << (len(vectors) - 1).bit_length()
        while len(vectors) > 1 or vectors[0].lanes > count:
            lanes = vectors[0].lanes * min(len(vectors), 2)
            pairs = itertools.zip_longest(vectors[::2], vectors[1::2], fillvalue=vectors[0])
            vectors = [self._combine(*[self.builder.shuffle(*p, range(n, lanes, 2)) for n in (0, 1)]) for p in pairs]
        return vectors[0]

    def _identity(self, lanes: int) -> Register:
        dtype = self.scratch.buffer.dtype
        low, high = _extremes(dtype)
        return constant({"maximum": low, "minimum": high}.get(str(self.kernel.reduction), 0), dtype, lanes)


def _extremes(dtype: DType) -> tuple[float, float]:
    if dtype.kind in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (0, 1) if dtype == BOOL else (-math.inf, math.inf)
