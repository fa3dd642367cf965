"""Within one function: walks along the axes of a kernel, and runs its instructions at the current element."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tinygrad_lite.compiler.codegen import elementwise
from tinygrad_lite.compiler.codegen.builder import INT64, Builder, Index, Register, constant, constants
from tinygrad_lite.compiler.ir.buffers import Access
from tinygrad_lite.compiler.ir.extents import is_static
from tinygrad_lite.compiler.ir.kernels import Instruction, accesses_of

# The address of the current element, for each access.
type Cursor = dict[Access, str]
type Carried = list[Register]
type Visitor = Callable[[Cursor, int, Carried], Carried]


class Lanes(NamedTuple):
    """A vector of `width` lanes along an axis, of which the first `used` are real."""

    axis: int
    width: int
    used: int


class Walker:
    """Emits into `builder`. The results of the kernel's reduction are read from `scratch`."""

    def __init__(self, builder: Builder, scratch: Access, cursor: Cursor, code: Sequence[Instruction]) -> None:
        self.builder, self._scratch = builder, scratch
        # What is the same for the whole kernel is loaded once.
        loads = [each.argument for each in code if each.operation == "load" and not each.operands]
        self._fixed = {a: builder.load(cursor[a], a.buffer.dtype, 1, 1) for a in loads if not any(a.strides)}

    def within_tile(self, cursor: Cursor, access: Access, row: int, column: int) -> str:
        """The address at a place of the current tile."""
        by_row, by_column = access.strides[len(self._scratch.strides) - 2 :][:2]
        return self.builder.offset(cursor[access], access.buffer.dtype, row * by_row + column * by_column)

    def moved(self, cursor: Cursor, axis: int, index: Index, step: int = 1) -> Cursor:
        """The addresses `index * step` further along an axis."""
        return {
            access: self.builder.offset(pointer, access.buffer.dtype, index, step * access.strides[axis])
            for access, pointer in cursor.items()
        }

    def strips(self, cursor: Cursor, axis: int, extent: int, step: int, visit: Visitor, carried: Carried) -> Carried:
        """Visit an axis in strips of `step`: a loop over the whole ones, then the remainder."""
        whole, rest = divmod(extent, step)
        carried = self.builder.loop(
            0, whole, lambda index, carried: visit(self.moved(cursor, axis, index, step), step, carried), carried
        )

        def remainder() -> Carried:
            return visit(self.moved(cursor, axis, whole, step), rest, carried)

        if not is_static(rest):
            return self.builder.only_if("slt", 0, rest, remainder, carried)
        return remainder() if rest else carried

    def each(self, cursor: Cursor, axis: int, extent: int, step: int, visit: Callable[[Cursor, int], None]) -> None:
        """`strips`, with nothing to carry."""

        def visitor(cursor: Cursor, count: int, carried: Carried) -> Carried:
            visit(cursor, count)
            return carried

        self.strips(cursor, axis, extent, step, visitor, [])

    def evaluate(self, code: Sequence[Instruction], cursor: Cursor, lanes: Lanes) -> None:
        """Run code on one vector."""
        values: list[Register] = []
        for each in code:
            values.append(self.instruction(each, values, cursor, lanes))

    def instruction(self, each: Instruction, values: list[Register], cursor: Cursor, lanes: Lanes) -> Register:
        """Run one instruction, given the values of those before it."""
        operands = [values[operand] for operand in each.operands]
        if each.operation == "literal" and not is_static(each.argument):
            return Register(str(self.builder.size(each.argument)), each.dtype)
        if each.operation == "literal":
            return constant(np.frombuffer(each.argument, each.dtype)[0], each.dtype)
        if each.operation == "reduced":
            total = self._load(self._scratch, cursor, lanes, None)
            return elementwise.emit(self.builder, "cast", each.dtype, total)
        if not each.touches_memory:
            return elementwise.emit(self.builder, each.operation, each.dtype, *operands)
        offset = None if each.computed_offset is None else operands[-1]
        if each.operation == "load":
            is_fixed = offset is None and each.argument in self._fixed
            return self._fixed[each.argument] if is_fixed else self._load(each.argument, cursor, lanes, offset)
        if each.operation == "prefetch":
            return self.builder.prefetch(self._locate(each.argument, cursor, lanes, offset)[0])
        if each.operation == "address":
            return self._address(each.argument, cursor, lanes, offset)
        value = self.builder.splat(operands[0], lanes.width)
        if each.operation == "accumulate":
            earlier = self._load(each.argument, cursor, lanes, offset)
            value = elementwise.emit(self.builder, "add", each.dtype, earlier, value)
        pointer, offsets = self._locate(each.argument, cursor, lanes, offset)
        self.builder.store(pointer, value, lanes.used, offsets)
        return value

    def _load(self, access: Access, cursor: Cursor, lanes: Lanes, offset: Register | None) -> Register:
        pointer, offsets = self._locate(access, cursor, lanes, offset)
        if offsets is None and access.strides[lanes.axis] == 0:
            return self.builder.load(pointer, access.buffer.dtype, 1, 1)
        return self.builder.load(pointer, access.buffer.dtype, lanes.width, lanes.used, offsets)

    def _address(self, access: Access, cursor: Cursor, lanes: Lanes, offset: Register | None) -> Register:
        start = self.builder.value(f"ptrtoint ptr {cursor[access]} to i64", INT64, 1)
        elements = self._lane_offsets(lanes, access.strides[lanes.axis]) if lanes.width > 1 else constant(0, INT64)
        elements = elements if offset is None else elementwise.emit(self.builder, "add", INT64, elements, offset)
        distances = elementwise.emit(
            self.builder, "multiply", INT64, elements, constant(access.buffer.dtype.itemsize, INT64)
        )
        return elementwise.emit(self.builder, "add", INT64, start, distances)

    def _locate(
        self, access: Access, cursor: Cursor, lanes: Lanes, offset: Register | None
    ) -> tuple[str, Register | None]:
        """An address, and each lane's offset from it unless they are all at it or consecutive."""
        pointer, stride = cursor[access], access.strides[lanes.axis]
        if offset is not None and offset.lanes == 1:
            pointer, offset = self.builder.offset(pointer, access.buffer.dtype, offset.name), None
        if offset is None and (lanes.width == 1 or stride in (0, 1)):
            return pointer, None
        steps = self._lane_offsets(lanes, stride)
        return pointer, steps if offset is None else elementwise.emit(self.builder, "add", INT64, offset, steps)

    def _lane_offsets(self, lanes: Lanes, stride: int) -> Register:
        if is_static(stride):
            return constants([lane * stride for lane in range(lanes.width)], INT64)
        step = Register(str(self.builder.size(stride)), INT64)
        return elementwise.emit(self.builder, "multiply", INT64, constants(range(lanes.width), INT64), step)


def only(cursor: Cursor, code: Sequence[Instruction], *also: Access) -> Cursor:
    """The addresses that some code needs, so that loops need not move the rest."""
    used = {*accesses_of(code), *also}
    return {access: pointer for access, pointer in cursor.items() if access in used}
