"""A traced Python number. Among numbers it follows Python's arithmetic; with an array it promotes as a weak scalar."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from tinygrad_lite.compiler.ir.graph import Node
from tinygrad_lite.compiler.trace.symbolic import Recording, Symbolic, is_called_by_user, needs_value
from tinygrad_lite.ops.arithmetic import astype
from tinygrad_lite.ops.checks import require
from tinygrad_lite.ops.primitive import Value

type Operation = Callable[..., Any]

_TYPES: dict[str, type] = {"b": bool, "i": int, "f": float}
_COMPARISONS = operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge
_DIVISIONS = operator.truediv, operator.floordiv, operator.mod
# On integers these are computed in float64, which is exact up to the limit and cannot wrap around beyond it.
_MAY_OVERFLOW = operator.add, operator.sub, operator.mul, operator.pow, operator.lshift
_INTEGER_LIMIT = 2**53
_ARRAY_ATTRIBUTES = {name for name in dir(Symbolic) if name[0] != "_"} - {*dir(float), "node", "recorder", "weak"}
_ARRAY_ATTRIBUTES |= {"__len__", "__iter__", "__getitem__"}


def _operator(operation: Operation, is_reflected: bool = False) -> Operation:
    """The special method for an operation. The library's own formulas cannot fail, so they pay for no checks."""
    name = f"__{'r' * is_reflected}{operation.__name__.rstrip('_')}__"

    def method(self: Number, *others: Value) -> Value:
        if others and type(others[0]) in (list, tuple):  # Only NumPy takes these for arrays.
            return NotImplemented
        if not all(map(is_number, others)):
            return getattr(Symbolic, name)(self, *others)
        operands = (*others, self) if is_reflected else (self, *others)
        return _Arithmetic(self.recorder, is_called_by_user()).apply(operation, *operands)

    return method


def _operator_and_reflected(operation: Operation) -> tuple[Operation, Operation]:
    return _operator(operation), _operator(operation, is_reflected=True)


class Number(Symbolic):
    """Stands for a Python bool, int or float, as its node's dtype says."""

    __slots__ = ("_is_nonnegative",)
    weak: ClassVar[bool] = True

    def __init__(self, recorder: Recording, node: Node) -> None:
        super().__init__(recorder, node)
        self._is_nonnegative = node.dtype.kind == "b"  # Tracked for integers only.

    def __getattribute__(self, name: str) -> Any:
        if name in _ARRAY_ATTRIBUTES and is_called_by_user():
            raise AttributeError(f"{self._eager_type().__name__!r} object has no attribute {name!r}")
        return object.__getattribute__(self, name)

    def _eager_type(self) -> type:
        return _TYPES[self.node.dtype.kind]

    def _is_number(self) -> bool:
        return self.node.dtype.kind == "f"

    def _as_array(self) -> Symbolic:
        return self.recorder.handle(self.node)

    def __array_function__(
        self, function: Callable[..., Any], types: Any, arguments: tuple[Any, ...], options: dict[str, Any]
    ) -> Any:
        if function in (np.result_type, np.iscomplexobj, np.isrealobj):  # They look at types only.
            return function(*map(sample, arguments), **options)
        return super().__array_function__(function, types, arguments, options)

    __iter__ = __len__ = None  # type: ignore[assignment]
    __hash__ = Symbolic.__hash__
    is_integer = as_integer_ratio = hex = needs_value("A method of float", "Use operators or NumPy's functions.")
    __neg__, __pos__ = _operator(operator.neg), _operator(operator.pos)
    __abs__, __invert__ = _operator(operator.abs), _operator(operator.invert)
    __eq__, __ne__, __lt__, __le__, __gt__, __ge__ = map(_operator, _COMPARISONS)
    __add__, __radd__ = _operator_and_reflected(operator.add)
    __sub__, __rsub__ = _operator_and_reflected(operator.sub)
    __mul__, __rmul__ = _operator_and_reflected(operator.mul)
    __truediv__, __rtruediv__ = _operator_and_reflected(operator.truediv)
    __floordiv__, __rfloordiv__ = _operator_and_reflected(operator.floordiv)
    __mod__, __rmod__ = _operator_and_reflected(operator.mod)
    __divmod__, __rdivmod__ = _operator_and_reflected(divmod)
    __pow__, __rpow__ = _operator_and_reflected(operator.pow)
    __and__, __rand__ = _operator_and_reflected(operator.and_)
    __or__, __ror__ = _operator_and_reflected(operator.or_)
    __xor__, __rxor__ = _operator_and_reflected(operator.xor)
    __lshift__, __rlshift__ = _operator_and_reflected(operator.lshift)
    __rshift__, __rrshift__ = _operator_and_reflected(operator.rshift)
    __iadd__, __isub__, __imul__, __itruediv__ = __add__, __sub__, __mul__, __truediv__
    __ifloordiv__, __imod__, __ipow__ = __floordiv__, __mod__, __pow__
    __iand__, __ior__, __ixor__, __ilshift__, __irshift__ = __and__, __or__, __xor__, __lshift__, __rshift__


def is_number(value: Value) -> bool:
    """Whether a value is a Python bool, int or float, or stands for one."""
    kind = type(value)
    return issubclass(kind, (Number, int, float)) and kind is not np.float64


def sample(value: Value) -> Value:
    """For a traced number, a Python number of its type. Anything else stays as it is."""
    return value._eager_type()(1) if type(value) is Number else value


class _Arithmetic:
    """Records Python's operators. If `is_checked`, the program raises where Python would."""

    def __init__(self, recorder: Recording, is_checked: bool) -> None:
        self._recorder, self._is_checked = recorder, is_checked

    def apply(self, operation: Operation, *operands: Value) -> Value:
        if operation is divmod:
            return self.apply(operator.floordiv, *operands), self.apply(operator.mod, *operands)
        if operation in _COMPARISONS:
            return self._recorder.handle(_compared(operation, *operands).node, weak=True)
        kind = _result_type(operation, *operands)
        if kind is int and operation in _MAY_OVERFLOW:
            result = self._without_overflow(operation, *operands)
        else:
            result = self._computed(operation, *[_converted(each, kind) for each in operands])
        keeps_sign = operation not in (operator.sub, operator.neg, operator.invert) and all(
            map(_is_nonnegative, operands)
        )
        number: Any = self._recorder.handle(result.node, weak=True)
        number._is_nonnegative = kind is bool or (kind is int and (keeps_sign or operation is operator.abs))
        return number

    def _without_overflow(self, operation: Operation, *operands: Value) -> Value:
        a, b = (_converted(each, float) for each in operands)
        result = self._checked(a * 2.0**b, operation, a, b) if operation is operator.lshift else operation(a, b)
        if not all(isinstance(sample(each), bool) for each in operands):
            message = "Compiled code holds Python integers below 2**53, not {value:g}. Use floats, as in 2.0 ** n."
            result = self._required(result, OverflowError, message, abs(result) < _INTEGER_LIMIT)
        return astype(np.rint(result), np.int64)

    def _computed(self, operation: Operation, *operands: Value) -> Value:
        if operation is operator.pow and self._is_checked:
            return self._power(*operands)
        return self._checked(operation(*operands), operation, *operands)

    def _checked(self, result: Value, operation: Operation, *operands: Value) -> Value:
        if operation in _DIVISIONS and self._is_checked:
            return self._required(result, ZeroDivisionError, "division by zero", operands[1] != 0)
        if operation in (operator.lshift, operator.rshift):
            return self._required(result, ValueError, "negative shift count", operands[1] >= 0)
        return result

    def _power(self, base: Value, exponent: Value) -> Value:
        # NumPy takes a square root for 0.5, which differs from Python's power at -0.0 and -inf.
        result = np.where(exponent == 0.5, abs(base), base) ** exponent
        unbounded = ~np.isfinite(base), ~np.isfinite(exponent)
        message = "zero to a negative power"
        result = self._required(result, ZeroDivisionError, message, base != 0, exponent >= 0, *unbounded)
        message = "A negative number to a fractional power is complex, which compiled code cannot hold. Use abs(base)."
        result = self._required(result, ValueError, message, base >= 0, np.floor(exponent) == exponent, *unbounded)
        message = "The power is too large for a float."
        return self._required(result, OverflowError, message, np.isfinite(result), *unbounded)

    def _required(self, result: Value, error: type[Exception], message: str, *conditions: Value) -> Value:
        """`result`, if any of the conditions holds. One that is known to hold already costs nothing at run time."""
        if not self._is_checked or any(each for each in conditions if not isinstance(each, Symbolic)):
            return result
        return require(result, self._recorder.symbolic(functools.reduce(operator.or_, conditions)), message, error)


def _result_type(operation: Operation, *operands: Value) -> type:
    """Python's own answer, or its TypeError. An integer power whose exponent may be negative is taken as a float."""
    if operation is operator.pow and not _is_nonnegative(operands[1]):
        return float
    return type(operation(*[sample(each) if type(each) is Number else _one(each) for each in operands]))


def _one(constant: float) -> float:
    """A stand-in of the same type, on which no operator overflows or divides by zero."""
    return True if type(constant) is bool else 1 if isinstance(constant, int) else 1.0


def _is_nonnegative(value: Value) -> bool:
    return value._is_nonnegative if type(value) is Number else isinstance(value, int) and value >= 0


def _converted(value: Value, kind: type) -> Value:
    """A constant as a plain number of this type, or a traced number as a NumPy scalar of it."""
    return astype(value._as_array(), kind) if type(value) is Number else kind(value)


def _compared(operation: Operation, number: Number, other: Value) -> Value:
    """Python compares a float with an integer exactly, even one that no float equals."""
    left, right = _converted(number, float), _converted(other, float)
    if type(other) is Number or right == other or math.isnan(right):
        return operation(left, right)
    return np.where(left == right, operation(right, other), operation(left, right))
