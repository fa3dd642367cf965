"""The symbolic array: it looks like a NumPy array, but operations on it add nodes to a graph."""

import functools
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NoReturn, Protocol

import numpy as np

from tinygrad_lite.compiler.ir.graph import DType, Node, Region, Statement
from tinygrad_lite.ops import arithmetic
from tinygrad_lite.ops.methods import ArrayMethods
from tinygrad_lite.ops.primitive import Primitive, Shape, Value, promotion_of


class Recording(Protocol):
    """What a symbolic array needs from the recorder that made it."""

    region: Region | None

    def body_of(self, region: Region | None) -> list[Statement]: ...

    def apply(self, primitive: Primitive, operands: Sequence[Value], options: dict[str, Any]) -> Value: ...

    def symbolic(self, value: Value, dtype: DType | None = None) -> Symbolic: ...

    def node(
        self, primitive: Primitive, operands: tuple[Node, ...], options: dict[str, Any], shape: Shape, dtype: DType
    ) -> Node: ...

    def handle(self, node: Node, weak: bool = False) -> Symbolic: ...

    def refuse(self, reason: str) -> NoReturn: ...


def is_called_by_user() -> bool:
    """Whether the calling method was invoked from outside this library and NumPy, directly or by a test of type."""
    frame = sys._getframe(2)
    while frame.f_back and frame.f_code.co_name in ("__getattribute__", "__instancecheck__", "isscalar"):
        frame = frame.f_back
    return not frame.f_globals.get("__name__", "").startswith(("tinygrad_lite.", "numpy."))


def needs_value(action: str, remedy: str) -> Callable[..., Any]:
    """A method that raises a TraceError, since it would need a concrete value."""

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
    """Stands for a NumPy array or scalar. Only a `Number` is `weak`: it takes the dtype of the other operand."""

    __slots__ = ("__weakref__", "is_callers", "node", "recorder")
    weak: ClassVar[bool] = False
    _priority = 1

    def __init__(self, recorder: Recording, node: Node) -> None:
        self.recorder = recorder
        self.node = node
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
        return self._eager_type() if is_called_by_user() else type(self)

    def _eager_type(self) -> type:
        return np.ndarray if self.shape or self.is_callers else self.dtype.type

    def detach(self) -> Symbolic:
        """The same values, as for a Tensor without a graph."""
        return self

    def _apply(self, primitive: Primitive, operands: Sequence[Value], options: dict[str, Any]) -> Value:
        return self.recorder.apply(primitive, operands, options)

    def _adopt(self, value: Value) -> Value:
        return value if isinstance(value, ArrayMethods) else self.recorder.symbolic(value)

    def _as_number(self) -> Symbolic:
        return self.recorder.handle(arithmetic.astype(self, np.float64).node, weak=True)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Value, **options: Any) -> Any:
        if any(getattr(operand, "_priority", 0) > self._priority for operand in operands):
            return NotImplemented
        if "out" in options or method == "at":
            self.recorder.refuse("Compiled code cannot change an array in place. Write `x = x + y`, not `x += y`.")
        return super().__array_ufunc__(ufunc, method, *operands, **options)

    def _without_rule(self, function: Callable[..., Any], arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        if not isinstance(function, np.ufunc) or function.nout != 1 or function.signature or options:
            self.recorder.refuse(f"np.{function.__name__} cannot be compiled. Call it outside the compiled function.")
        return _ufunc_primitive(function)(*arguments)

    def __setitem__(self, key: Any, value: Value) -> None:
        self.recorder.refuse("Compiled code cannot change an array in place. Use `x = x.at[index].set(value)`.")

    def __repr__(self) -> str:
        return f"<traced {self.dtype}{list(self.shape)}>"

    def __format__(self, specification: str) -> str:
        return format(self.item(), specification)

    def __hash__(self) -> int:
        if is_called_by_user():  # By identity, it would miss the key that its value equals.
            self.recorder.refuse(
                "A key of a dict, set or cache needs a value that compiled code only has at run time. "
                "Use np.where, or look it up outside the compiled function."
            )
        return id(self)

    __bool__ = needs_value(
        "A branch or a loop condition (`if`, `while`, `and`, `or`, `not`, Python's min and max)",
        "Rewrite it, or choose element by element with np.where:\n"
        "    y = f(x) if p else g(x)   as   y = tl.cond(p, f, g, x)\n"
        "    while p(x): x = f(x)      as   x = tl.while_loop(p, f, x)\n"
        "    p and q, p or q, not p    as   p & q, p | q, ~p",
    )
    __round__ = __trunc__ = needs_value("round() or math.trunc()", "Use np.round or np.trunc.")
    __float__ = needs_value("float(), or a function from math,", "Use NumPy's functions, or return the value.")
    __int__ = __index__ = needs_value(
        "A Python integer",
        "Pass an int as an argument, or index a Tensor. For x[i : i + n], write x[i + np.arange(n)].",
    )
    item = tolist = needs_value("Reading an element", "Return the value, and read it outside the compiled function.")
    __array__ = __reduce__ = needs_value(
        "Converting to a NumPy array, or selecting by a mask,",
        "Use Tensors, np.stack and np.where instead. To index a NumPy array, write tl.Tensor(array)[index].",
    )
    __iadd__, __isub__ = _augmented(arithmetic.add), _augmented(arithmetic.subtract)
    __imul__, __itruediv__ = _augmented(arithmetic.multiply), _augmented(arithmetic.divide)
    __ipow__, __imatmul__ = _augmented(arithmetic.power), _augmented(operator.matmul)
    __imod__, __ifloordiv__ = _augmented(operator.mod), _augmented(operator.floordiv)
    __iand__, __ior__, __ixor__ = _augmented(operator.and_), _augmented(operator.or_), _augmented(operator.xor)
    __ilshift__, __irshift__ = _augmented(operator.lshift), _augmented(operator.rshift)


@functools.cache
def _ufunc_primitive(ufunc: np.ufunc) -> Primitive:
    """A primitive for a ufunc that the library lacks, such as one of SciPy's."""
    return Primitive(f"ufunc {ufunc.__name__}", ufunc, kind="elementwise", promotion=promotion_of(ufunc), listed=False)
