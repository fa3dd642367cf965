"""What makes a Tensor and a symbolic array behave like a NumPy array: operators, methods and NumPy's protocols."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, Concatenate, Self

import numpy as np
from numpy.typing import DTypeLike

from tinygrad_lite import trees
from tinygrad_lite.ops import (
    arithmetic,
    gathers,
    hints,
    indexing,
    logic,
    matrices,
    piecewise,
    products,
    reductions,
    rounding,
    scans,
    shapes,
    sorting,
    statistics,
)
from tinygrad_lite.ops.foreign import ForeignOperandError, defer_to_foreign, is_foreign
from tinygrad_lite.ops.primitive import OVERRIDES, Operand, Primitive, Shape, Value
from tinygrad_lite.ops.signatures import adapt_call
from tinygrad_lite.ops.updates import Updater


def _operator(function: Callable[[Value, Value], Any], is_reflected: bool = False) -> Callable[[Any, Value], Any]:
    def method(self: Any, other: Value) -> Any:
        a, b = (other, self) if is_reflected else (self, other)
        try:
            return function(a, b)
        except ForeignOperandError:
            return defer_to_foreign(_ufunc_of(function), a, b)

    return method


_reflected = functools.partial(_operator, is_reflected=True)
_power, _equal, _not_equal = map(_operator, (arithmetic.power, logic.equal, logic.not_equal))


def _ufunc_of(function: Callable[..., Any]) -> np.ufunc:
    return next(ufunc for ufunc, ours in OVERRIDES.items() if ours is function and isinstance(ufunc, np.ufunc))


def _no_arguments(x: Value) -> Any:
    """The signature of a method such as `x.exp()`."""


def _method[**Arguments](
    function: Callable[..., Any], like: Callable[Concatenate[Any, Arguments], Any]
) -> Callable[Concatenate[Any, Arguments], Any]:
    """`x.name(...)` for NumPy's `name(x, ...)`. Editors and type checkers show the arguments of `like`."""

    def method(self: ArrayMethods, /, *arguments: Any, **options: Any) -> Any:
        return self.__array_function__(function, (), (self, *arguments), options)

    method.__name__ = function.__name__
    method.__doc__ = f"The same as `np.{function.__name__}(self, ...)`."
    return method


class ArrayMethods(Operand):
    """Subclasses supply `shape`, `dtype`, `_apply`, and `_without_rule` for NumPy functions that we do not know."""

    __slots__ = ()
    __pandas_priority__ = 5000  # Above a DataFrame's, so that pandas leaves `table * tensor` to us.

    @property
    def shape(self) -> Shape:
        raise NotImplementedError

    @property
    def dtype(self) -> np.dtype[Any]:
        raise NotImplementedError

    def _without_rule(self, function: Callable[..., Any], arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        raise NotImplementedError

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Value, **options: Any) -> Any:
        if not options and method == "__call__" and (override := OVERRIDES.get(ufunc)) is not None:
            if len(operands) == 1 and type(override) is Primitive:  # There is no other operand to dispatch on.
                return self._apply(override, operands, options)
            try:
                return override(*operands)
            except ForeignOperandError:
                return NotImplemented
        if any(is_foreign(type(operand)) for operand in (*operands, *options.get("out", ()))):
            return NotImplemented
        if method == "at" or "out" in options:
            raise TypeError(
                f"np.{ufunc.__name__} cannot write in place (out=, or `array += tensor`) when given a Tensor. "
                "Write `array = array + tensor`, or use `.at[index].add(value)`."
            )
        if method != "__call__":
            return self.__array_function__(getattr(ufunc, method), (), operands, options)
        if options and ufunc in OVERRIDES:
            raise TypeError(f"np.{ufunc.__name__} does not support {', '.join(options)}= on Tensors.")
        return self.__array_function__(ufunc, (), operands, options)

    def __array_function__(
        self, function: Callable[..., Any], types: Any, arguments: tuple[Any, ...], options: dict[str, Any]
    ) -> Any:
        if len(types) > 1 and _has_foreign(tuple(types)):
            return NotImplemented
        override = OVERRIDES.get(function)
        if override is None:
            return self._without_rule(function, arguments, options)
        if "out" in options and options["out"] is None:
            del options["out"]
        try:
            return override(*arguments, **options)
        except ForeignOperandError:  # It has rules for ufuncs only, so NumPy's other functions convert it.
            arguments, options = trees.map_leaves(_converted, (arguments, options))
            return override(*arguments, **options)
        except TypeError:
            if (call := adapt_call(function, override, arguments, options)) is None:
                raise
        return call()

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def T(self) -> Any:
        """The axes in reverse order."""
        return shapes.transpose_p(self, axes=tuple(range(len(self.shape) - 1, -1, -1)))

    @property
    def mT(self) -> Any:
        """The last two axes swapped."""
        return self.T if self.ndim == 2 else shapes.swapaxes(self, -1, -2)

    @property
    def real(self) -> Self:
        """The same values, since none is complex."""
        return self

    @property
    def at(self) -> Updater:
        """`x.at[index].set(value)` and `x.at[index].add(value)` return an updated copy."""
        return Updater(self)

    def __dir__(self) -> list[str]:
        return [name for name in super().__dir__() if name not in hints.METHODS]

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("A 0-d value has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Self]:
        return (self[row] for row in range(len(self)))

    def __getitem__(self, key: Any) -> Any:
        return indexing.index(self, key)

    def __setitem__(self, key: Any, value: Value) -> None:
        raise TypeError("Elements cannot be assigned. Use `x = x.at[index].set(value)` or `.at[index].add(value)`.")

    def astype(self, dtype: DTypeLike, *, copy: bool = True) -> Any:
        """The same values in another dtype."""
        return arithmetic.cast(self, dtype=np.dtype(dtype)) if copy else arithmetic.astype(self, dtype)

    def reshape(self, *shape: Any, order: str = "C", copy: bool | None = None) -> Any:
        """The same elements in another shape, given as one tuple or as several integers."""
        return shapes.reshape(self, shape[0] if len(shape) == 1 else shape, order)

    def transpose(self, *axes: Any) -> Any:
        """The axes in the given order, or reversed."""
        return shapes.transpose(self, axes[0] if len(axes) == 1 else axes or None)

    def __pow__(self, exponent: Value) -> Any:
        if type(exponent) is int and exponent == 2:
            return arithmetic.square(self)
        return _power(self, exponent)

    def __neg__(self) -> Any:
        return arithmetic.negative(self)

    def __pos__(self) -> Any:
        return arithmetic.positive(self)

    def __abs__(self) -> Any:
        return arithmetic.absolute(self)

    def __invert__(self) -> Any:
        return logic.invert(self)

    def __eq__(self, other: object) -> Any:
        return NotImplemented if other is None or isinstance(other, str) else _equal(self, other)

    def __ne__(self, other: object) -> Any:
        return NotImplemented if other is None or isinstance(other, str) else _not_equal(self, other)

    __hash__ = object.__hash__
    __add__, __radd__ = _operator(arithmetic.add), _reflected(arithmetic.add)
    __sub__, __rsub__ = _operator(arithmetic.subtract), _reflected(arithmetic.subtract)
    __mul__, __rmul__ = _operator(arithmetic.multiply), _reflected(arithmetic.multiply)
    __truediv__, __rtruediv__ = _operator(arithmetic.divide), _reflected(arithmetic.divide)
    __floordiv__, __rfloordiv__ = _operator(rounding.floor_divide), _reflected(rounding.floor_divide)
    __mod__, __rmod__ = _operator(rounding.remainder), _reflected(rounding.remainder)
    __and__, __rand__ = _operator(logic.bitwise_and), _reflected(logic.bitwise_and)
    __or__, __ror__ = _operator(logic.bitwise_or), _reflected(logic.bitwise_or)
    __xor__, __rxor__ = _operator(logic.bitwise_xor), _reflected(logic.bitwise_xor)
    __lshift__, __rlshift__ = _operator(logic.left_shift), _reflected(logic.left_shift)
    __rshift__, __rrshift__ = _operator(logic.right_shift), _reflected(logic.right_shift)
    __divmod__, __rdivmod__ = _operator(rounding.divmod), _reflected(rounding.divmod)
    __matmul__, __rmatmul__ = _operator(products.matmul), _reflected(products.matmul)
    __rpow__ = _reflected(arithmetic.power)
    __lt__, __le__ = _operator(logic.less), _operator(logic.less_equal)
    __gt__, __ge__ = _operator(logic.greater), _operator(logic.greater_equal)

    sum = reductions.sum
    mean = reductions.mean
    max = reductions.max
    min = reductions.min
    any = reductions.any
    all = reductions.all
    ravel = flatten = shapes.ravel
    squeeze = shapes.squeeze
    swapaxes = shapes.swapaxes
    copy = _method(np.copy, _no_arguments)
    exp = _method(np.exp, _no_arguments)
    log = _method(np.log, _no_arguments)
    sqrt = _method(np.sqrt, _no_arguments)
    tanh = _method(np.tanh, _no_arguments)
    abs = _method(np.absolute, _no_arguments)
    sin = _method(np.sin, _no_arguments)
    cos = _method(np.cos, _no_arguments)
    clip = _method(np.clip, piecewise.clip)
    round = _method(np.round, rounding.round)
    prod = _method(np.prod, scans.prod)
    var = _method(np.var, statistics.var)
    std = _method(np.std, statistics.std)
    cumsum = _method(np.cumsum, scans.cumsum)
    cumprod = _method(np.cumprod, scans.cumprod)
    argmax = _method(np.argmax, sorting.argmax)
    argmin = _method(np.argmin, sorting.argmin)
    argsort = _method(np.argsort, sorting.argsort)
    searchsorted = _method(np.searchsorted, sorting.searchsorted)
    nonzero = _method(np.nonzero, sorting.nonzero)
    take = _method(np.take, gathers.take)
    repeat = _method(np.repeat, gathers.repeat)
    diagonal = _method(np.diagonal, matrices.diagonal)
    trace = _method(np.trace, matrices.trace)
    dot = _method(np.dot, products.dot)
    conj = _method(np.conjugate, _no_arguments)


for _name in hints.METHODS:
    setattr(ArrayMethods, _name, hints.missing_method(_name))


@functools.lru_cache(maxsize=64)
def _has_foreign(types: tuple[type, ...]) -> bool:
    return any(is_foreign(kind, "__array_function__") for kind in types)


def _converted(value: Value) -> Value:
    return np.asarray(value) if is_foreign(type(value)) else value
