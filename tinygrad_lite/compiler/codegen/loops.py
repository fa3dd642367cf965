"""Emits the loop nest of a tiled kernel.

A short loop runs the body over each tile's sums. So the body, which may be a whole optimizer update, is not repeated in
the code for every accumulator.
"""

import functools
import math
from collections.abc import Callable

from tinygrad_lite.compiler.codegen.builder import BOOL, INT64, Builder, Index, Register, constant
from tinygrad_lite.compiler.codegen.reductions import Reducer
from tinygrad_lite.compiler.codegen.walker import Carried, Cursor, Lanes, Walker, only
from tinygrad_lite.compiler.ir.buffers import Access, Buffer
from tinygrad_lite.compiler.ir.costs import widest
from tinygrad_lite.compiler.ir.extents import is_static, minimum
from tinygrad_lite.compiler.ir.target import Target
from tinygrad_lite.compiler.ir.tiled import Tiled


def emit_kernel(name: str, tiled: Tiled, target: Target) -> list[Builder]:
    """The function `name(arguments, part, parts)` and any that it calls.

    An access's `slot` is the place of its address among the arguments, and a symbol's number that of its value.
    """
    emitter = _Emitter(name, tiled, target)
    return [emitter.builder, *emitter.epilogues.values()]


class _Emitter:
    def __init__(self, name: str, tiled: Tiled, target: Target) -> None:
        self.builder = Builder(name, ["ptr %arguments", "i64 %part", "i64 %parts"])
        self.epilogues: dict[int, Builder] = {}
        self.tiled, self.kernel, self.target = tiled, tiled.kernel, target
        self.row, self.column = len(self.kernel.shape) - 2, len(self.kernel.shape) - 1
        points = math.prod(self.kernel.shape)
        # Inline, the body's constants would take registers from the accumulators.
        self.calls_body = self.kernel.reduction == "dot" and (
            not is_static(points) or points > tiled.rows * tiled.columns
        )
        self.scratch, cursor = self._scratch(), self._arguments()
        inline = self.kernel.terms + (() if self.calls_body else self.kernel.body)
        self.walker = Walker(self.builder, self.scratch, cursor, inline)
        self.ahead = self._lookahead(cursor)
        cursor |= self.ahead
        if self.kernel.reduction:
            self.sums = self.builder.emit(f"alloca [{self.scratch.buffer.bytes} x i8], align 64")
        if tiled.split is not None:
            self.range = self._share(tiled.split)
        if tiled.prefetch is not None:
            self.run_prefetch = self._prefetch()
        last = [self.column, self.row] if tiled.columns_outermost else [self.row, self.column]
        self._tiles(cursor, [*range(self.row), *last], {})

    def _scratch(self) -> Access:
        dtype = self.kernel.terms[-1].dtype if self.kernel.reduction else BOOL
        strides = (*[0] * self.row, self.tiled.columns, 1)
        return Access(Buffer(self.tiled.rows * self.tiled.columns, dtype), 0, strides)

    def _arguments(self) -> Cursor:
        places = {a: self.builder.offset("%arguments", INT64, a.buffer.slot or 0) for a in self.kernel.accesses}
        return {access: self.builder.emit(f"load ptr, ptr {place}") for access, place in places.items()}

    def _lookahead(self, cursor: Cursor) -> Cursor:
        if self.tiled.lookahead is None:
            return {}
        term, offset, strides = self.tiled.lookahead
        operand = self.kernel.terms[term].argument
        start = self.builder.offset(cursor[operand], operand.buffer.dtype, offset)
        return {Access(operand.buffer, offset, strides): start}

    def _share(self, axis: int) -> tuple[str, str]:
        """This thread's range of strips along the split axis."""
        emit, strips = self.builder.emit, self.builder.size(self.tiled.strips(axis))
        start = emit(f"mul i64 %part, {strips}")
        stop = emit(f"add i64 {start}, {strips}")
        return emit(f"udiv i64 {start}, %parts"), emit(f"udiv i64 {stop}, %parts")

    def _prefetch(self) -> Callable[[], None]:
        """A function that emits a call to the next part of the prefetch kernel, whose arguments follow this one's."""
        builder, count = self.builder, len(self.kernel.arguments)
        strips = {axis: self.tiled.strips(axis) for axis in range(len(self.kernel.shape))}
        tiles = builder.size(math.prod(strips.values()))
        function = builder.emit(f"load ptr, ptr {builder.offset('%arguments', INT64, count)}")
        arguments, counter = builder.offset("%arguments", INT64, count + 1), builder.emit("alloca i64")
        first = constant(0, INT64)
        if self.tiled.split is not None:  # Each thread does the parts that go with its own tiles.
            per_strip = math.prod(count for axis, count in strips.items() if axis != self.tiled.split)
            first = builder.value(f"mul i64 {self.range[0]}, {builder.size(per_strip)}", INT64, 1)
        builder.store(counter, first, 1)

        def call() -> None:
            part = builder.load(counter, INT64, 1, 1)
            builder.lines.append(f"  call void {function}(ptr {arguments}, {part}, i64 {tiles})")
            builder.store(counter, builder.value(f"add {part}, 1", INT64, 1), 1)

        return call

    def _tiles(self, cursor: Cursor, axes: list[int], extents: dict[int, int]) -> None:
        """Visit every tile. `axes` are the loops that are yet to be opened, and `extents` what the others have cut."""
        if not axes:
            self._tile(cursor, extents[self.row], extents[self.column])
            return
        axis, builder = axes[0], self.builder
        extent, step = self.kernel.shape[axis], self.tiled.step(axis)

        def visit(cursor: Cursor, count: int) -> None:
            self._tiles(cursor, axes[1:], {**extents, axis: count})

        def whole_strip(index: Index, carried: Carried) -> Carried:
            visit(self.walker.moved(cursor, axis, index, step), step)
            return carried

        if axis != self.tiled.split:
            self.walker.each(cursor, axis, extent, step, visit)
            return
        (start, stop), (whole, rest) = self.range, divmod(extent, step)
        last = builder.call("llvm.umin.i64", Register(stop, INT64), Register(stop, INT64), f"i64 {builder.size(whole)}")
        builder.only_if("ult", start, last.name, lambda: builder.loop(start, last.name, whole_strip, []))
        if rest:  # Only the last thread's range goes beyond the whole strips, and only if there is a remainder.
            builder.only_if("ugt", stop, whole, lambda: visit(self.walker.moved(cursor, axis, whole, step), rest))

    def _tile(self, cursor: Cursor, height: int, width: int) -> None:
        if self.tiled.style == "transpose":
            self._transpose(cursor, height, width)
            return
        if self.tiled.prefetch is not None:
            self.run_prefetch()
        if self.kernel.reduction:
            cursor = {**cursor, self.scratch: self.sums}
            reducer = Reducer(self.walker, self.kernel, self.scratch, self.target, list(self.ahead))
            (reducer.across if self.tiled.style == "across" else reducer.along)(cursor, height, width)
        cursor = only(cursor, self.kernel.body, self.scratch)
        if self.calls_body:
            epilogue = self.epilogues.get(width) or self._epilogue(list(cursor), width)
            arguments = ", ".join(
                [
                    "ptr %arguments",
                    f"i64 {self.builder.size(height)}",
                    *[f"ptr {pointer}" for pointer in cursor.values()],
                ]
            )
            self.builder.lines.append(f"  call void @{epilogue.name}({arguments})")
        else:
            self._body(self.walker, cursor, height, width)

    def _epilogue(self, accesses: list[Access], width: int) -> Builder:
        """A function that runs the body over a tile of any height."""
        cursor = {access: f"%at{place}" for place, access in enumerate(accesses)}
        parameters = ["ptr %arguments", "i64 %height", *[f"ptr {pointer}" for pointer in cursor.values()]]
        builder = self.epilogues[width] = Builder(f"{self.builder.name}.body{len(self.epilogues)}", parameters)
        self._body(Walker(builder, self.scratch, cursor, self.kernel.body), cursor, "%height", width)
        return builder

    def _body(self, walker: Walker, cursor: Cursor, height: Index, width: int) -> None:
        body = self.kernel.body
        is_scalar = self.tiled.style == "scalar"
        lanes = 1 if is_scalar else self.target.lanes(widest(body, self.column), width) * self.tiled.interleave

        def run(cursor: Cursor, count: int) -> None:
            covering = min(lanes, 1 << (count - 1).bit_length()) if is_static(count) else lanes
            walker.evaluate(body, cursor, Lanes(self.column, covering, count))

        def row(index: Index, carried: Carried) -> Carried:
            start = walker.moved(cursor, self.row, index)
            if self.tiled.columns <= lanes:
                run(start, width)
            else:
                walker.each(start, self.column, width, lanes, run)
            return carried

        walker.builder.loop(0, height, row, [])

    def _transpose(self, cursor: Cursor, height: int, width: int) -> None:
        """Interleaving the first half of the vectors with the second, log₂(side) times over, transposes them."""
        (load, store), side = self.kernel.body, self.tiled.rows
        columns = range(width) if is_static(width) else [minimum(column, width - 1) for column in range(side)]
        vectors = [
            self.builder.load(self.walker.within_tile(cursor, load.argument, 0, column), load.dtype, side, height)
            for column in columns
        ] + [Register("poison", load.dtype, side)] * (side - len(columns))
        zipped = [lane // 2 + side * (lane % 2) for lane in range(2 * side)]
        for _ in range(side.bit_length() - 1):
            pairs = zip(vectors[: side // 2], vectors[side // 2 :], strict=True)
            vectors = [self.builder.shuffle(*pair, picks) for pair in pairs for picks in (zipped[:side], zipped[side:])]

        def write(row: int) -> None:
            self.builder.store(self.walker.within_tile(cursor, store.argument, row, 0), vectors[row], width)

        for row in range(height if is_static(height) else side):
            if is_static(height):
                write(row)
            else:
                self.builder.only_if("slt", row, height, functools.partial(write, row))
