"""Exponentials, logarithms and sines as vector arithmetic; LLVM would call the C library a lane at a time.

Each reduces its argument to a short interval, on which a Taylor series converges to the last place.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tinygrad_lite.compiler.codegen.builder import BOOL, INT64, Builder, Register, constant

# log(2) in two parts. The first has so few digits that its product with any exponent is exact.
_LOG2_HIGH, _LOG2_LOW = 0.693359375, -2.1219444005469057e-4
# π in parts. All but the last have 32 bits, so their products are exact for angles up to the largest.
_PI_PARTS = (3.1415926534682512, 1.2154201012607932e-10, 4.044532497422333e-21, 1.69568553207378e-31)
LARGEST_ANGLE = 2.0**20
_DOUBLE = np.dtype(np.float64)


class Approximations:
    """Emits the functions for the type of one register."""

    def __init__(self, builder: Builder, like: Register) -> None:
        self._builder, self._like = builder, like
        self._limits = np.finfo(like.dtype)
        self._integer = np.dtype(f"i{like.dtype.itemsize}")
        self._is_single = like.dtype.itemsize == 4

    def exp(self, x: Register) -> Register:
        exponent, rest = self._split(x)
        # Two factors, because the power of two alone may overflow where the result does not.
        half = self._binary("ashr", exponent, 1)
        scaled = self._binary("fmul", self._binary("fadd", rest, 1), self._power_of_two(half))
        return self._binary("fmul", scaled, self._power_of_two(self._binary("sub", exponent, half)))

    def expm1(self, x: Register) -> Register:
        bound = self._limits.nmant + 2.0  # Beyond this, one of the two terms is lost in rounding.
        near = self._expm1_near_zero(self._clamp(x, -bound, bound))
        return self._intrinsic("copysign", self._where("ogt", x, bound, self.exp(x), near), x)

    def tanh(self, x: Register) -> Register:
        size = self._intrinsic("fabs", x)
        grown = self._expm1_near_zero(self._clamp(self._binary("fadd", size, size), 0, self._limits.nmant + 2.0))
        return self._intrinsic("copysign", self._binary("fdiv", grown, self._binary("fadd", grown, 2)), x)

    def log(self, x: Register) -> Register:
        digits, tiny = self._limits.nmant, float(self._limits.tiny)
        normal = self._where("olt", x, tiny, self._binary("fmul", x, 2.0**digits), x)
        # x = 2ⁿ · m with √½ ≤ m < √2, and log m = 2 atanh s for s = (m − 1) / (m + 1).
        root_half = int(np.array(math.sqrt(0.5), x.dtype).view(self._integer))
        bits = self._builder.convert("bitcast", normal, self._integer)
        whole = self._binary("ashr", self._binary("sub", bits, root_half), digits)
        m = self._builder.convert("bitcast", self._binary("sub", bits, self._binary("shl", whole, digits)), x.dtype)
        n = self._builder.convert("sitofp", whole, x.dtype)
        n = self._where("olt", x, tiny, self._binary("fsub", n, digits), n)
        f = self._binary("fsub", m, 1)
        s = self._binary("fdiv", f, self._binary("fadd", m, 1))
        square = self._binary("fmul", s, s)
        series = self._polynomial(square, [-2 / (2 * k + 3) for k in range(4 if self._is_single else 10)])
        # 2s = f − sf, which keeps the rounding of s out of the leading term.
        correction = self._binary("fmul", s, self._intrinsic("fmuladd", square, series, f))
        small = self._binary("fsub", f, self._intrinsic("fmuladd", n, -_LOG2_LOW, correction))
        result = self._where("ult", x, 0, math.nan, self._intrinsic("fmuladd", n, _LOG2_HIGH, small))
        return self._where("oeq", x, 0, -math.inf, self._where("oeq", x, math.inf, x, result))

    def log1p(self, x: Register) -> Register:
        rounded = self._binary("fadd", x, 1)
        logarithm = self.log(rounded)
        # The first-order term gives back what the addition rounded away.
        lost = self._binary("fdiv", self._binary("fsub", x, self._binary("fsub", rounded, 1)), rounded)
        return self._intrinsic(
            "copysign", self._where("ord", lost, 0, self._binary("fadd", logarithm, lost), logarithm), x
        )

    def sin(self, x: Register, half_turns: float = 0.0) -> Register:
        """sin(x + half_turns · π), for angles up to `LARGEST_ANGLE`."""
        # The reduction cancels most digits near a zero of the sine, so float32 is too short for it.
        wide = self._builder.convert("fpext", x, _DOUBLE) if self._is_single else x
        angle = Approximations(self._builder, wide)._within_quarter_turn(wide, half_turns)
        angle = self._builder.convert("fptrunc", angle, x.dtype) if self._is_single else angle
        square = self._binary("fmul", angle, angle)
        terms = [(-1) ** k / math.factorial(2 * k + 1) for k in range(1, 7 if self._is_single else 11)]
        sine = self._intrinsic("fmuladd", self._binary("fmul", angle, square), self._polynomial(square, terms), angle)
        return self._intrinsic("copysign", sine, angle)  # The sum loses the sign of a zero.

    def cos(self, x: Register) -> Register:
        return self.sin(x, half_turns=0.5)

    def _within_quarter_turn(self, x: Register, half_turns: float) -> Register:
        """The angle between −π/2 and π/2 that has the sine of x + half_turns · π."""
        n, whole = self._rounded(self._intrinsic("fmuladd", x, 1 / math.pi, half_turns), 1)
        n = self._binary("fsub", n, half_turns)
        for part in _PI_PARTS:
            x = self._intrinsic("fmuladd", n, -part, x)
        # Each half turn changes the sign.
        flipped = self._binary("xor", self._builder.convert("bitcast", x, INT64), self._binary("shl", whole, 63))
        return self._builder.convert("bitcast", flipped, x.dtype)

    def _expm1_near_zero(self, x: Register) -> Register:
        exponent, rest = self._split(x)
        scale = self._power_of_two(exponent)
        return self._intrinsic("fmuladd", scale, rest, self._binary("fsub", scale, 1))

    def _split(self, x: Register) -> tuple[Register, Register]:
        """An integer n and a small r such that exp(x) = 2ⁿ · (1 + r)."""
        reach = (self._limits.maxexp + self._limits.nmant + 4) * math.log(2)
        x = self._clamp(x, -reach, reach)
        n, exponent = self._rounded(x, 1 / math.log(2))
        t = self._intrinsic("fmuladd", n, -_LOG2_LOW, self._intrinsic("fmuladd", n, -_LOG2_HIGH, x))
        series = self._polynomial(t, [1 / math.factorial(k) for k in range(2, 8 if self._is_single else 14)])
        return exponent, self._intrinsic("fmuladd", self._binary("fmul", t, t), series, t)

    def _rounded(self, x: Register, factor: float) -> tuple[Register, Register]:
        """The whole number nearest to x · factor, as a float and as an integer."""
        # Adding this number rounds to an integer and leaves it in the low bits.
        shifter = 1.5 * 2.0**self._limits.nmant
        shifted = self._intrinsic("fmuladd", x, factor, shifter)
        bits = self._builder.convert("bitcast", shifted, self._integer)
        whole = self._binary("sub", bits, int(np.array(shifter, x.dtype).view(self._integer)))
        return self._binary("fsub", shifted, shifter), whole

    def _power_of_two(self, exponent: Register) -> Register:
        biased = self._binary("add", exponent, self._limits.maxexp - 1)
        return self._builder.convert("bitcast", self._binary("shl", biased, self._limits.nmant), self._like.dtype)

    def _polynomial(self, x: Register, coefficients: Sequence[float]) -> Register:
        result = self._float(coefficients[-1])
        for coefficient in reversed(coefficients[:-1]):
            result = self._intrinsic("fmuladd", result, x, coefficient)
        return result

    def _clamp(self, x: Register, low: float, high: float) -> Register:
        """NaN stays NaN."""
        x = self._where("olt", x, low, low, x)
        return self._where("ogt", x, high, high, x)

    def _where(self, comparison: str, x: Register, bound: float, then: Any, otherwise: Any) -> Register:
        condition = self._builder.value(f"fcmp {comparison} {x}, {self._float(bound).name}", BOOL, x.lanes)
        return self._builder.select(condition, self._float(then), self._float(otherwise))

    def _binary(self, instruction: str, a: Register, b: Register | float) -> Register:
        b = b if isinstance(b, Register) else constant(b, a.dtype, a.lanes)
        return self._builder.value(f"{instruction} {a}, {b.name}", a.dtype, a.lanes)

    def _intrinsic(self, name: str, *arguments: Register | float) -> Register:
        return self._builder.call(f"llvm.{name}.{self._like.suffix}", self._like, *map(self._float, arguments))

    def _float(self, value: Register | float) -> Register:
        return value if isinstance(value, Register) else constant(value, self._like.dtype, self._like.lanes)
