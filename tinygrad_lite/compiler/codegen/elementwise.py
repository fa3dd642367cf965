"""The instructions for each elementwise primitive, with NumPy's results for NaN, infinity and overflow."""

from collections.abc import Callable

import numpy as np

from tinygrad_lite.compiler.codegen.approximations import LARGEST_ANGLE, Approximations
from tinygrad_lite.compiler.codegen.builder import BOOL, INT64, Builder, Index, Register, constant
from tinygrad_lite.compiler.ir.graph import DType
from tinygrad_lite.compiler.ir.operations import LIBRARY

type Emitter = Callable[..., Register]


def emit(builder: Builder, name: str, dtype: DType, *operands: Register) -> Register:
    """One operation on scalars or vectors, or on a mix of the two."""
    lanes = max(operand.lanes for operand in operands)
    operands = tuple(builder.splat(operand, lanes) for operand in operands)
    if name == "cast":
        return _cast(builder, operands[0], dtype)
    if name == "where":
        return builder.select(*operands)
    return _EMITTERS[name, operands[0].dtype.kind](builder, *operands)


def multiply_add(builder: Builder, a: Register, b: Register, total: Register) -> Register:
    """`a * b + total`, in one instruction where the processor has it."""
    if total.dtype.kind != "f":
        return emit(builder, "add", total.dtype, emit(builder, "multiply", total.dtype, a, b), total)
    factors = [builder.splat(factor, total.lanes) for factor in (a, b)]
    return builder.call(f"llvm.fmuladd.{total.suffix}", total, *factors, total)


def _cast(builder: Builder, x: Register, dtype: DType) -> Register:
    source = x.dtype
    if dtype == BOOL and source != BOOL:
        return emit(builder, "not_equal", BOOL, x, constant(0, source))
    if source.kind == "f" and dtype.kind != "f":
        # LLVM leaves the result undefined when it is out of range. Frozen, it is at least one fixed value.
        signed = dtype.kind == "i" or dtype.itemsize < 8
        wide = np.dtype(np.int32 if dtype.itemsize < 4 else np.int64) if dtype.kind == "u" and signed else dtype
        return _cast(builder, _frozen(builder, builder.convert("fptosi" if signed else "fptoui", x, wide)), dtype)
    if dtype.kind == "f" and source.kind != "f":
        return builder.convert("sitofp" if source.kind == "i" else "uitofp", x, dtype)
    if x._replace(dtype=dtype).type == x.type:
        return x._replace(dtype=dtype)
    if dtype.itemsize < source.itemsize:
        return builder.convert("fptrunc" if dtype.kind == "f" else "trunc", x, dtype)
    return builder.convert({"f": "fpext", "i": "sext"}.get(source.kind, "zext"), x, dtype)


def _binary(instruction: str) -> Emitter:
    result = BOOL if "cmp" in instruction else None
    return lambda builder, a, b: builder.value(f"{instruction} {a}, {b.name}", result or a.dtype, a.lanes)


def _intrinsic(name: str, *extra: str) -> Emitter:
    return lambda builder, *x: builder.call(f"llvm.{name}.{x[0].suffix}", x[0], *x, *extra)


def _against(instruction: str, value: float) -> Emitter:
    return lambda builder, x: _binary(instruction)(builder, x, constant(value, x.dtype, x.lanes))


def _of_size(emitter: Emitter) -> Emitter:
    return lambda builder, x: emitter(builder, _intrinsic("fabs")(builder, x))


def _extreme(comparison: str) -> Emitter:
    """NaN wins. Of 0.0 and -0.0 the second does, as in NumPy, so that relu(-0.0) is 0.0."""

    def emitter(builder: Builder, a: Register, b: Register) -> Register:
        if b.name == constant(0, b.dtype, b.lanes).name:  # ReLU takes a single comparison.
            return builder.select(_binary(f"fcmp u{comparison}")(builder, a, b), a, b)
        unless_a_is_nan = builder.select(_binary(f"fcmp o{comparison}")(builder, a, b), a, b)
        return builder.select(_binary("fcmp uno")(builder, a, a), a, unless_a_is_nan)

    return emitter


def _sign(builder: Builder, x: Register) -> Register:
    zero = constant(0, x.dtype, x.lanes)
    for comparison, sign in (("equal", 0), ("greater", 1), ("less", -1))[: 2 if x.dtype.kind == "u" else 3]:
        x = builder.select(emit(builder, comparison, BOOL, x, zero), constant(sign, x.dtype, x.lanes), x)
    return x


def _shift(instruction: str) -> Emitter:
    """LLVM leaves a shift by the whole width undefined; NumPy shifts every bit out."""

    def emitter(builder: Builder, x: Register, distance: Register) -> Register:
        last = constant(8 * x.dtype.itemsize - 1, x.dtype, x.lanes)
        beyond = _against("ashr", 8 * x.dtype.itemsize - 1)(builder, x) if instruction == "ashr" else None
        within = _binary("icmp ule")(builder, distance, last)
        shifted = _binary(instruction)(builder, x, distance)
        return builder.select(within, shifted, beyond or constant(0, x.dtype, x.lanes))

    return emitter


def _approximation(name: str) -> Emitter:
    return lambda builder, x: getattr(Approximations(builder, x), name)(x)


def _library(name: str) -> Emitter:
    def emitter(builder: Builder, *operands: Register) -> Register:
        dtype, lanes = operands[0].dtype, operands[0].lanes
        function = name + ("f" if dtype.itemsize == 4 else "")
        if lanes == 1:
            return builder.call(function, operands[0], *operands)

        def fill(lane: Index, results: list[Register]) -> list[Register]:
            elements = [builder.value(f"extractelement {each}, i64 {lane}", dtype, 1) for each in operands]
            element = emitter(builder, *elements)
            return [builder.value(f"insertelement {results[0]}, {element}, i64 {lane}", dtype, lanes)]

        return builder.loop(0, lanes, fill, [operands[0]])[0]

    return emitter


def _periodic(name: str) -> Emitter:
    """Huge angles need more digits of π than the approximation has, so the C library takes those lanes."""

    def emitter(builder: Builder, x: Register) -> Register:
        near, is_huge = _approximation(name)(builder, x), _of_size(_against("fcmp ogt", LARGEST_ANGLE))(builder, x)
        return _where_rarely(builder, is_huge, lambda: _library(name)(builder, x), near)

    return emitter


def _where_rarely(builder: Builder, condition: Register, rare: Callable[[], Register], usual: Register) -> Register:
    """A selection that computes `rare` only if some lane needs it."""
    needed = _frozen(builder, condition)
    if needed.lanes > 1:
        needed = builder.call(f"llvm.vector.reduce.or.{needed.suffix}", needed._replace(lanes=1), needed)
    count = _cast(builder, needed, INT64)
    return builder.only_if("ne", count.name, 0, lambda: [builder.select(condition, rare(), usual)], [usual])[0]


def _whole_division(builder: Builder, a: Register, b: Register) -> tuple[Register, Register]:
    """The quotient, rounded down, and the remainder. As in NumPy, both are 0 for a divisor of 0."""

    def apply(name: str, *operands: Register) -> Register:
        return emit(builder, name, a.dtype, *operands)

    a, b, zero, one = _frozen(builder, a), _frozen(builder, b), constant(0, a.dtype), constant(1, a.dtype)
    # The processor traps on a divisor of 0, and on the lowest number over −1. For both, a · b is the quotient.
    traps = apply("equal", b, zero)
    if a.dtype.kind == "i":
        traps = apply("bitwise_or", traps, apply("equal", b, constant(-1, a.dtype)))
    divisor = apply("where", traps, one, b)
    quotient = _binary("sdiv" if a.dtype.kind == "i" else "udiv")(builder, a, divisor)
    rest = apply("subtract", a, apply("multiply", quotient, divisor))
    # The processor rounds toward 0, which was upward if the rest and the divisor differ in sign.
    rose = apply("bitwise_and", apply("not_equal", rest, zero), apply("less", apply("bitwise_xor", rest, b), zero))
    quotient = apply("where", traps, apply("multiply", a, b), apply("subtract", quotient, apply("cast", rose)))
    return quotient, apply("where", rose, apply("add", rest, b), rest)


def _frozen(builder: Builder, x: Register) -> Register:
    """`x` with some fixed value in each lane that LLVM leaves undefined."""
    return builder.value(f"freeze {x}", x.dtype, x.lanes)


def _same(builder: Builder, x: Register) -> Register:
    return x


_ORDERINGS = {"less": "lt", "less_equal": "le", "greater": "gt", "greater_equal": "ge"}

# For each name, the emitter for each group of dtype kinds.
_BY_KINDS: dict[str, dict[str, Emitter]] = {
    "add": {"f": _binary("fadd"), "iu": _binary("add"), "b": _binary("or")},
    "subtract": {"f": _binary("fsub"), "iu": _binary("sub")},
    "multiply": {"f": _binary("fmul"), "iu": _binary("mul"), "b": _binary("and")},
    "divide": {"f": _binary("fdiv")},
    "floor_divide": {"iu": lambda *arguments: _whole_division(*arguments)[0]},
    "remainder": {"iu": lambda *arguments: _whole_division(*arguments)[1]},
    "negative": {"f": _against("fmul", -1), "i": _against("mul", -1)},
    "absolute": {"f": _intrinsic("fabs"), "i": _intrinsic("abs", "i1 0"), "ub": _same},
    "sign": {"fiu": _sign},
    "maximum": {"f": _extreme("gt"), "i": _intrinsic("smax"), "u": _intrinsic("umax"), "b": _binary("or")},
    "minimum": {"f": _extreme("lt"), "i": _intrinsic("smin"), "u": _intrinsic("umin"), "b": _binary("and")},
    "equal": {"f": _binary("fcmp oeq"), "iub": _binary("icmp eq")},
    "not_equal": {"f": _binary("fcmp une"), "iub": _binary("icmp ne")},
    "isnan": {"f": _against("fcmp uno", 0)},
    "isinf": {"f": _of_size(_against("fcmp oeq", np.inf))},
    "isfinite": {"f": _of_size(_against("fcmp olt", np.inf))},
    "bitwise_and": {"iub": _binary("and")},
    "bitwise_or": {"iub": _binary("or")},
    "bitwise_xor": {"iub": _binary("xor")},
    "invert": {"i": _against("xor", -1), "b": _against("xor", 1)},
    "left_shift": {"iu": _shift("shl")},
    "right_shift": {"i": _shift("ashr"), "u": _shift("lshr")},
    "sqrt": {"f": _intrinsic("sqrt")},
    **{name: {"f": _intrinsic(name), "iub": _same} for name in ("floor", "ceil", "trunc", "rint")},
    **{name: {"f": _approximation(name)} for name in ("exp", "expm1", "log", "log1p", "tanh")},
    **{name: {"f": _periodic(name)} for name in ("sin", "cos")},
    **{name: {"f": _library(function)} for name, function in LIBRARY.items()},
    **{
        name: {"f": _binary(f"fcmp o{code}"), "i": _binary(f"icmp s{code}"), "ub": _binary(f"icmp u{code}")}
        for name, code in _ORDERINGS.items()
    },
}
_EMITTERS = {
    (name, kind): emitter for name, table in _BY_KINDS.items() for kinds, emitter in table.items() for kind in kinds
}
