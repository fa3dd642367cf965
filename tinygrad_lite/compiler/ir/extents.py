"""Symbolic extents: integers that are known only at run time, as polynomials in a few symbols.

Passes handle them as they do plain integers, and types say `int` for both. The rules are:

- `+`, `-`, `*`, `//` and `%` are exact.
- `==` means equal for all values of the symbols, and so an extent is true unless it is always zero.
- `<` and arithmetic with floats use its *hint*, a typical value, and may only serve heuristics. Where an order
  matters for correctness, ask `is_at_most`.
- Whatever needs a plain integer, such as `range` or `/`, raises `StaticExtentError`.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, NoReturn, cast

# Gives the value of an extent, symbolic or not, in one run of a program.
type Sizes = Callable[[Any], int]
type Monomial = tuple[Symbol | Operation, ...]


class StaticExtentError(TypeError):
    """A symbolic extent is used where only a plain integer will do."""


class Symbol(NamedTuple):
    """An integer of at `least` some value."""

    number: int
    hint: int
    least: int = 0

    def __str__(self) -> str:
        return f"n{self.number}"


class Operation(NamedTuple):
    """A factor that no polynomial expresses: `operator.floordiv` or `min` of two extents."""

    function: Callable[[int, int], int]
    left: int
    right: int

    def __str__(self) -> str:
        return f"{self.function.__name__}({self.left}, {self.right})"


def _on_hints(operation: Callable[[Any, Any], Any]) -> Callable[[Extent, Any], Any]:
    return lambda self, other: operation(self.hint, hint(other))


def _reflected(operation: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda self, other: operation(other, self)


class Extent:
    """The sum of `terms`, each a product of factors with its coefficient. It is never a constant."""

    __slots__ = ("_hash", "hint", "terms")

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms, self._hash = terms, hash(frozenset(terms.items()))
        self.hint: int = self.evaluate(lambda symbol: symbol.hint, hint)

    def evaluate(self, value_of: Callable[[Symbol], int], inner: Sizes) -> int:
        """Its value, given those of its symbols and of the extents within its operations."""

        def factor(each: Symbol | Operation) -> int:
            return value_of(each) if isinstance(each, Symbol) else each.function(inner(each.left), inner(each.right))

        return sum([count * math.prod(map(factor, monomial)) for monomial, count in self.terms.items()])

    def __add__(self, other: Any) -> Any:
        return self.hint + other if isinstance(other, float) else _sum(self, other)

    def __mul__(self, other: Any) -> Any:
        return self.hint * other if isinstance(other, float) else _product(self, other)

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __neg__(self) -> Any:
        return self * -1

    def __abs__(self) -> Any:
        return self if self.hint >= 0 else -self

    def __divmod__(self, other: Any) -> Any:
        return _divmod(self, other)

    def __floordiv__(self, other: Any) -> Any:
        return _divmod(self, other)[0]

    def __mod__(self, other: Any) -> Any:
        return _divmod(self, other)[1]

    __radd__, __rmul__ = __add__, __mul__
    __rdivmod__, __rfloordiv__, __rmod__ = map(_reflected, (__divmod__, __floordiv__, __mod__))
    __lt__, __le__, __gt__, __ge__ = map(_on_hints, (operator.lt, operator.le, operator.gt, operator.ge))

    def __eq__(self, other: object) -> bool:
        return self is other or (type(other) is Extent and self._hash == other._hash and self.terms == other.terms)

    def __hash__(self) -> int:
        return self._hash

    def __index__(self, *other: object) -> NoReturn:
        raise StaticExtentError(f"{self} is known only at run time.")

    __truediv__ = __rtruediv__ = __index__

    def __repr__(self) -> str:
        terms = [[str(count)] * (count != 1 or not each) + list(map(str, each)) for each, count in self.terms.items()]
        text = " + ".join(map("*".join, terms)).replace("+ -", "- ")
        return text if len(terms) == 1 else f"({text})"


def symbolic(symbol: Symbol | Operation) -> int:
    """The extent that is just this factor."""
    return cast(int, Extent({(symbol,): 1}))


def is_static(*extents: object) -> bool:
    """Whether all are known when the program is compiled."""
    return Extent not in map(type, extents)


def hint[Number](extent: Number) -> Number:
    """A typical value of an extent. Anything else stays as it is."""
    return extent.hint if type(extent) is Extent else extent  # type: ignore[attr-defined]


def sizes_for(values: Mapping[Symbol, int]) -> Sizes:
    """The function that evaluates extents for these values of their symbols."""

    known: dict[Extent, int] = {}

    def size(extent: Any) -> int:
        if type(extent) is not Extent:
            return extent  # type: ignore[no-any-return]
        if extent not in known:
            known[extent] = extent.evaluate(values.__getitem__, size)
        return known[extent]

    return size


def minimum(a: int, b: int) -> int:
    """The exact `min`."""
    return min(a, b) if is_static(a, b) else symbolic(Operation(min, a, b))


def is_at_most(a: int, b: int) -> bool:
    """Whether `a <= b` for all values of the symbols. It may be true even if this cannot show it."""
    gap: Any = b - a
    if type(gap) is not Extent:
        return bool(gap >= 0)
    if any(isinstance(factor, Operation) for monomial in gap.terms for factor in monomial):
        return False
    # Counted from its least value each symbol is at least 0, and then so is a polynomial without negative terms.
    shifted = gap.evaluate(lambda symbol: symbolic(symbol) + symbol.least, hint)
    return min(_terms(shifted).values()) >= 0


def _terms(extent: Any) -> Mapping[Monomial, int]:
    return extent.terms if type(extent) is Extent else {(): int(extent)}


def _polynomial(terms: Iterable[tuple[Monomial, int]]) -> Any:
    totals: dict[Monomial, int] = {}
    for monomial, count in terms:
        totals[monomial] = totals.get(monomial, 0) + count
    totals = {monomial: count for monomial, count in totals.items() if count}
    return Extent(totals) if any(totals) else totals.get((), 0)


@functools.lru_cache(maxsize=4096)
def _sum(a: Extent, b: int) -> Any:
    return _polynomial([*a.terms.items(), *_terms(b).items()])


@functools.lru_cache(maxsize=4096)
def _product(a: Extent, b: int) -> Any:
    return _polynomial(
        [(tuple(sorted(x + y, key=str)), m * n) for x, m in a.terms.items() for y, n in _terms(b).items()]
    )


@functools.lru_cache(maxsize=4096)
def _divmod(a: Any, b: Any) -> tuple[int, int]:
    """Terms that are multiples of `b` are divided one by one, so that an exact quotient stays a polynomial."""
    quotient = _polynomial(filter(None, [_divided(term, b) for term in _terms(a).items()]))
    rest = a - quotient * b
    if is_static(rest, b):
        quotient += rest // b
    elif not (is_at_most(0, rest) and is_at_most(rest + 1, b)):
        quotient += symbolic(Operation(operator.floordiv, rest, b))
    return quotient, a - quotient * b


def _divided(term: tuple[Monomial, int], divisor: int) -> tuple[Monomial, int] | None:
    (monomial, count), ((factors, scale), *others) = term, _terms(divisor).items()
    if others or count % scale or any(factors.count(each) > monomial.count(each) for each in factors):
        return None
    left = list(monomial)
    for each in factors:
        left.remove(each)
    return tuple(left), count // scale
