"""Emits a prefix scan. The running totals stay in registers, and the lanes go across the scanned axis."""

from tinygrad_lite.compiler.codegen import elementwise
from tinygrad_lite.compiler.codegen.builder import Builder, Index, Register
from tinygrad_lite.compiler.ir.steps import PrefixScan
from tinygrad_lite.compiler.ir.target import Target

# Several vectors at a time use whole cache lines, and hide the latency of each other's additions.
_VECTORS = 4


def emit_scan(name: str, scan: PrefixScan, target: Target) -> Builder:
    """The function `name(arguments, part, parts)`, whose only argument is the address of the array."""
    builder = Builder(name, ["ptr %arguments", "i64 %part", "i64 %parts"])
    (outer, length, inner), dtype = scan.shape, scan.array.buffer.dtype
    array, width = builder.emit("load ptr, ptr %arguments"), _VECTORS * target.vector_bytes // dtype.itemsize
    whole, rest = divmod(inner, width)

    def strip(start: str, lanes: int) -> None:
        def step(index: Index, totals: list[Register]) -> list[Register]:
            pointer = builder.offset(start, dtype, index, inner)
            total = elementwise.emit(
                builder, scan.operation, dtype, *totals, builder.load(pointer, dtype, lanes, lanes)
            )
            builder.store(pointer, total, lanes)
            return [total]

        builder.loop(1, length, step, [builder.load(start, dtype, lanes, lanes)])

    def block(index: Index, nothing: list[Register]) -> list[Register]:
        start = builder.offset(array, dtype, index, length * inner)

        def whole_strip(index: Index, nothing: list[Register]) -> list[Register]:
            strip(builder.offset(start, dtype, index, width), width)
            return nothing

        builder.loop(0, whole, whole_strip, [])
        if rest:
            strip(builder.offset(start, dtype, whole, width), rest)
        return nothing

    builder.loop(0, outer, block, [])
    return builder
