"""The symbolic array: it looks like a NumPy array, but operations on it add nodes to a graph."""

import functools
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Protocol

import numpy as np

from tinygrad_lite.compiler.graph import DType, Node
from tinygrad_lite.ops import arithmetic
from tinygrad_lite.ops.methods import ArrayMethods
from tinygrad_lite.ops.primitive import Primitive, Shape, Value


class Recording(Protocol):
    """What a symbolic array needs from the recorder that made it."""

    def apply(self, primitive: Primitive, operands: Sequence[Value], options: dict[str, Any]) -> Symbolic: ...

    def symbolic(self, value: Value) -> Symbolic: ...

    def handle(self, node: Node, weak: bool = False) -> Symbolic: ...

    def refuse(self, reason: str) -> NoReturn: ...


def _needs_value(action: str, remedy: str) -> Callable[..., Any]:
    def method(self: Symbolic, *arguments: Any, **options: Any) -> NoReturn:
        self.recorder.refuse(f"{action} needs a value that compiled code only has at run time. {remedy}")

    return method


def _augmented(operation: Callable[[Value, Value], Value]) -> Callable[[Symbolic, Value], Value]:
    def method(self: Symbolic, other: Value) -> Value:
        if self.shape or self.is_callers:  # NumPy's scalars are immutable, so for them `+=` only rebinds a name.
            self.recorder.refuse("Compiled code cannot change an array in place. Write `x = x + y`, not `x += y`.")
        return operation(self, other)

    return method


class Symbolic(ArrayMethods):
    """Stands for a NumPy array or, if `weak`, for a Python float, which takes on the dtype of what it meets."""

    __slots__ = ("__weakref__", "is_callers", "node", "recorder", "weak")
    _priority = 1

    def __init__(self, recorder: Recording, node: Node, weak: bool) -> None:
        self.recorder = recorder
        self.node = node
        self.weak = weak
        self.is_callers = False  # An argument without axes may be an array, which `+=` would change.

    @property
    def shape(self) -> Shape:
        return self.node.shape

    @property
    def dtype(self) -> DType:
        return self.node.dtype

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """To a user's `isinstance` it is what it stands for, so that a trace takes the branch that eager code takes."""
        if sys._getframe(1).f_globals.get("__name__", "").startswith(("tinygrad_lite.", "numpy.", "abc")):
            return Symbolic
        return float if self.weak else np.ndarray if self.shape else self.dtype.type

    def _apply(self, primitive: Primitive, operands: Sequence[Value], options: dict[str, Any]) -> Symbolic:
        return self.recorder.apply(primitive, operands, options)

    def _adopt(self, value: Value) -> Value:
        return value if isinstance(value, ArrayMethods) else self.recorder.symbolic(value)

    def _is_number(self) -> bool:
        return self.weak

    def _as_number(self) -> Symbolic:
        return self.recorder.handle(arithmetic.astype(self, np.float64).node, weak=True)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Value, **options: Any) -> Any:
        if any(getattr(operand, "_priority", 0) > self._priority for operand in operands):
            return NotImplemented
        if "out" in options or method == "at":
            self.recorder.refuse("Compiled code cannot change an array in place. Write `x = x + y`, not `x += y`.")
        result = super().__array_ufunc__(ufunc, method, *operands, **options)
        # NumPy's functions turn Python floats into NumPy scalars; only operators keep them as they are.
        return self.recorder.handle(result.node) if isinstance(result, Symbolic) and result.weak else result

    def _without_rule(self, function: Callable[..., Any], arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        if not isinstance(function, np.ufunc) or function.nout != 1 or function.signature or options:
            self.recorder.refuse(f"np.{function.__name__} cannot be compiled. Call it outside the compiled function.")
        return _foreign(function)(*arguments)

    def __setitem__(self, key: Any, value: Value) -> None:
        self.recorder.refuse("Compiled code cannot change an array in place. Use `x = x.at[index].set(value)`.")

    def __repr__(self) -> str:
        return f"<traced {self.dtype}{list(self.shape)}>"

    def __format__(self, specification: str) -> str:
        return format(self.item(), specification)

    __bool__ = _needs_value("A branch", "Use np.where instead of `if`.")
    __float__ = _needs_value("float(), or a function from math,", "Use NumPy's functions, or return the value.")
    __int__ = __index__ = _needs_value("A Python integer", "Pass an int as an argument, or index a Tensor.")
    item = tolist = _needs_value("Reading an element", "Return the value, and read it outside the compiled function.")
    __array__ = __reduce__ = _needs_value(
        "Converting to a NumPy array, or selecting by a mask,", "Use Tensors, np.stack and np.where instead."
    )
    __iadd__, __isub__ = _augmented(arithmetic.add), _augmented(arithmetic.subtract)
    __imul__, __itruediv__ = _augmented(arithmetic.multiply), _augmented(arithmetic.divide)
    __ipow__, __imatmul__ = _augmented(arithmetic.power), _augmented(operator.matmul)
    __imod__, __ifloordiv__ = _augmented(operator.mod), _augmented(operator.floordiv)
    __iand__, __ior__, __ixor__ = _augmented(operator.and_), _augmented(operator.or_), _augmented(operator.xor)
    __ilshift__, __irshift__ = _augmented(operator.lshift), _augmented(operator.rshift)


@functools.cache
def _foreign(ufunc: np.ufunc) -> Primitive:
    """A primitive for a ufunc that we have no rule for, such as one of SciPy's."""
    return Primitive(f"ufunc {ufunc.__name__}", ufunc, kind="elementwise", listed=False)
