"""Writes the text of one LLVM function. Plain text is many times quicker to build than llvmlite's IR objects."""

import functools
import itertools
import struct
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tinygrad_lite.compiler.ir.extents import Extent, Operation, Symbol, is_static
from tinygrad_lite.compiler.ir.graph import DType

BOOL, INT32, INT64 = np.dtype(bool), np.dtype(np.int32), np.dtype(np.int64)
# A loop counter: the name of a register, or an extent.
type Index = str | int


class Register(NamedTuple):
    """A scalar or a vector. `name` may also be the text of a constant."""

    name: str
    dtype: DType
    lanes: int = 1

    @property
    def type(self) -> str:
        return vector_type(self.dtype, self.lanes)

    @property
    def suffix(self) -> str:
        """How the names of intrinsics spell this type."""
        element = {"float": "f32", "double": "f64"}.get(scalar := vector_type(self.dtype, 1), scalar)
        return element if self.lanes == 1 else f"v{self.lanes}{element}"

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


@functools.cache
def vector_type(dtype: DType, lanes: int) -> str:
    """LLVM's name for a type. Float16 is only ever moved, so it travels as an integer."""
    element = {"?": "i1", "f": "float", "d": "double"}.get(dtype.char) or f"i{8 * dtype.itemsize}"
    return element if lanes == 1 else f"<{lanes} x {element}>"


def constant(value: Any, dtype: DType, lanes: int = 1) -> Register:
    """The same number in every lane."""
    number = np.array(value, dtype)
    if dtype.char in "fd":
        text = "0x" + struct.pack(">d", float(number)).hex()
    else:
        text = str(int(number) if dtype == BOOL else int(number.view(f"i{dtype.itemsize}")))
    scalar = Register(text, dtype)
    return scalar if lanes == 1 else Register(f"splat ({scalar})", dtype, lanes)


def constants(values: Iterable[int], dtype: DType) -> Register:
    """A vector of integers or booleans."""
    elements = [f"{vector_type(dtype, 1)} {int(value)}" for value in values]
    return Register(f"<{', '.join(elements)}>", dtype, len(elements))


class Builder:
    """Collects the instructions of a function and the declarations that they need."""

    def __init__(self, name: str, parameters: Sequence[str]) -> None:
        self.name, self.parameters = name, parameters
        self.lines = ["entry:"]
        self.declarations: set[str] = set()
        self.block = "entry"
        self._numbers = itertools.count()
        self._sizes: dict[Extent | Symbol | Operation, str] = {}

    def size(self, extent: Index) -> Index:
        """An operand with the value of an extent. A symbol's is the word at its number in `%arguments`."""
        return self._invariant(extent) if isinstance(extent, Extent) else extent

    def _invariant(self, value: Extent | Symbol | Operation) -> str:
        """A register that is computed once, in the entry block."""

        def emit(instruction: str) -> str:
            name = f"%size{next(self._numbers)}"
            self.lines[0] += f"\n  {name} = {instruction}"
            return name

        def combined(operation: str, operands: Iterable[object]) -> str:
            return str(functools.reduce(lambda a, b: emit(f"{operation} nsw i64 {a}, {b}"), operands))

        if value not in self._sizes:
            match value:
                case Symbol():
                    name = emit(f"load i64, ptr {emit(f'getelementptr i64, ptr %arguments, i64 {value.number}')}")
                case Operation(function, left, right) if function is min:
                    self.declarations.add("declare i64 @llvm.smin.i64(i64, i64)")
                    name = emit(f"call i64 @llvm.smin.i64(i64 {self.size(left)}, i64 {self.size(right)})")
                case Operation(_, left, right):  # Only counts are divided here.
                    name = emit(f"udiv i64 {self.size(left)}, {self.size(right)}")
                case Extent():
                    terms = [
                        [*map(self._invariant, each), *[n] * (n != 1 or not each)] for each, n in value.terms.items()
                    ]
                    name = combined("add", [combined("mul", factors) for factors in terms])
            self._sizes[value] = name
        return self._sizes[value]

    def emit(self, instruction: str) -> str:
        """Append an instruction and return the name of its result."""
        name = f"%v{next(self._numbers)}"
        self.lines.append(f"  {name} = {instruction}")
        return name

    def value(self, instruction: str, dtype: DType, lanes: int) -> Register:
        return Register(self.emit(instruction), dtype, lanes)

    def call(self, function: str, result: Register | None, *arguments: object) -> Register:
        """Call an intrinsic or a library function, whose result has the type of `result`."""
        returned = "void" if result is None else result.type
        types = [each.type if isinstance(each, Register) else str(each).rpartition(" ")[0] for each in arguments]
        self.declarations.add(f"declare {returned} @{function}({', '.join(types)})")
        instruction = f"call {returned} @{function}({', '.join(map(str, arguments))})"
        if result is None:
            self.lines.append(f"  {instruction}")
            return Register("poison", BOOL)
        return result._replace(name=self.emit(instruction))

    def convert(self, instruction: str, x: Register, dtype: DType) -> Register:
        return self.value(f"{instruction} {x} to {vector_type(dtype, x.lanes)}", dtype, x.lanes)

    def select(self, condition: Register, a: Register, b: Register) -> Register:
        return a._replace(name=self.emit(f"select {condition}, {a}, {b}"))

    def splat(self, x: Register, lanes: int) -> Register:
        """A scalar in every lane. A vector stays as it is."""
        if x.lanes == lanes:
            return x
        if not x.name.startswith("%"):
            return Register(f"splat ({x})", x.dtype, lanes)
        kind = vector_type(x.dtype, lanes)
        first = self.emit(f"insertelement {kind} poison, {x}, i32 0")
        return self.value(
            f"shufflevector {kind} {first}, {kind} poison, <{lanes} x i32> zeroinitializer", x.dtype, lanes
        )

    def shuffle(self, a: Register, b: Register, picks: Sequence[int]) -> Register:
        """The chosen lanes of `a` followed by `b`."""
        if len(picks) == 1:
            return self.value(f"extractelement {a}, i32 {picks[0]}", a.dtype, 1)
        return self.value(f"shufflevector {a}, {b}, {constants(picks, INT32)}", a.dtype, len(picks))

    def offset(self, pointer: str, dtype: DType, index: Index, stride: int = 1) -> str:
        """The address `index * stride` elements further on."""
        if index == 0 or stride == 0:
            return pointer
        step = stride * dtype.itemsize
        distance = self.emit(f"mul nsw i64 {index}, {self.size(step)}") if isinstance(index, str) else index * step
        return self.emit(f"getelementptr i8, ptr {pointer}, i64 {self.size(distance)}")

    def load(self, pointer: str, dtype: DType, lanes: int, count: int, offsets: Register | None = None) -> Register:
        """The first `count` lanes, from consecutive elements or from those at `offsets`. The rest are zero."""
        zero = constant(0, _in_memory(dtype), lanes)
        if offsets is None and count == lanes:
            loaded = self.value(f"load {zero.type}, ptr {pointer}, align {dtype.itemsize}", zero.dtype, lanes)
        else:
            suffix, address = self._addresses(pointer, zero, offsets)
            function = f"llvm.masked.{'load' if offsets is None else 'gather'}.{suffix}"
            loaded = self.call(function, zero, address, f"i32 {dtype.itemsize}", self.mask(lanes, count), zero)
        return self.value(f"icmp ne {loaded}, {zero.name}", BOOL, lanes) if dtype == BOOL else loaded

    def store(self, pointer: str, x: Register, count: int, offsets: Register | None = None) -> None:
        """Write the first `count` lanes."""
        if x.dtype == BOOL:
            x = self.convert("zext", x, _in_memory(BOOL))
        if offsets is None and count == x.lanes:
            self.lines.append(f"  store {x}, ptr {pointer}, align {x.dtype.itemsize}")
        else:
            suffix, address = self._addresses(pointer, x, offsets)
            function = f"llvm.masked.{'store' if offsets is None else 'scatter'}.{suffix}"
            self.call(function, None, x, address, f"i32 {x.dtype.itemsize}", self.mask(x.lanes, count))

    def mask(self, lanes: int, count: int) -> Register:
        """True in the first `count` lanes."""
        if is_static(count):
            return constants([lane < count for lane in range(lanes)], BOOL)
        limit = self.splat(self.convert("trunc", Register(str(self.size(count)), INT64), INT32), lanes)
        return self.value(f"icmp sgt {limit}, {constants(range(lanes), INT32).name}", BOOL, lanes)

    def prefetch(self, pointer: str) -> Register:
        """Start to fetch a cache line. No address is an error."""
        return self.call("llvm.prefetch.p0", None, f"ptr {pointer}", "i32 0", "i32 3", "i32 1")

    def _addresses(self, pointer: str, x: Register, offsets: Register | None) -> tuple[str, str]:
        if offsets is None:
            return f"{x.suffix}.p0", f"ptr {pointer}"
        pointers = self.emit(f"getelementptr {vector_type(x.dtype, 1)}, ptr {pointer}, {offsets}")
        return f"{x.suffix}.v{x.lanes}p0", f"<{x.lanes} x ptr> {pointers}"

    def loop(
        self,
        start: Index,
        stop: Index,
        body: Callable[[Index, list[Register]], list[Register]],
        carried: list[Register],
    ) -> list[Register]:
        """Run `body(index, carried)`, which returns the next `carried`. A range up to a register is not empty."""
        if not is_static(stop):
            return self.only_if("slt", start, stop, lambda: self.loop(start, self.size(stop), body, carried), carried)
        if start == 0 and stop in (0, 1):
            return body(0, carried) if stop else carried
        before, head = self.block, f"loop{next(self._numbers)}"
        self.lines += [f"  br label %{head}", f"{head}:"]
        self.block, place = head, len(self.lines)
        index = f"%{head}.index"
        current = [each._replace(name=f"%{head}.{number}") for number, each in enumerate(carried)]
        following = body(index, current)
        next_index = self.emit(f"add nuw nsw i64 {index}, 1")
        finished = self.emit(f"icmp eq i64 {next_index}, {stop}")
        self.lines += [f"  br i1 {finished}, label %{head}.end, label %{head}", f"{head}.end:"]
        self.lines[place:place] = [f"  {index} = phi i64 [{start}, %{before}], [{next_index}, %{self.block}]"] + [
            f"  {now.name} = phi {now.type} [{first.name}, %{before}], [{then.name}, %{self.block}]"
            for first, now, then in zip(carried, current, following, strict=True)
        ]
        self.block = f"{head}.end"
        return following

    def only_if(
        self,
        comparison: str,
        a: Index,
        b: Index,
        body: Callable[[], list[Register] | None],
        otherwise: Sequence[Register] = (),
    ) -> list[Register]:
        """Run `body` if a comparison of two counters holds. Returns what it does, or else `otherwise`."""
        condition, head = self.emit(f"icmp {comparison} i64 {self.size(a)}, {self.size(b)}"), f"if{next(self._numbers)}"
        self.lines += [f"  br i1 {condition}, label %{head}, label %{head}.end", f"{head}:"]
        before, self.block = self.block, head
        pairs = zip(body() or (), otherwise, strict=True)
        self.lines += [f"  br label %{head}.end", f"{head}.end:"]
        last, self.block = self.block, f"{head}.end"
        phis = [(new, f"phi {new.type} [{new.name}, %{last}], [{old.name}, %{before}]") for new, old in pairs]
        return [new._replace(name=self.emit(phi)) for new, phi in phis]


def _in_memory(dtype: DType) -> DType:
    return np.dtype(np.uint8) if dtype == BOOL else dtype
