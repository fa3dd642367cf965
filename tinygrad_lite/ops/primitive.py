"""Primitives, and the one point at which they dispatch on the kind of value they are given."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np

from tinygrad_lite.ops.quiet import quietly

# A NumPy array or scalar, a Python number, a Tensor, or the compiler's symbolic array.
type Value = Any
type Shape = tuple[int, ...]

PRIMITIVES: dict[str, Primitive] = {}
OVERRIDES: dict[Callable[..., Any], Callable[..., Any]] = {}
_NUMPY_TYPES = np.ndarray, np.generic


class Operand:
    """A value that takes over the primitives applied to it. Among several, the highest `_priority` does."""

    __slots__ = ()
    _priority: ClassVar[int]

    def _apply(self, primitive: Primitive, operands: Sequence[Value], options: dict[str, Any]) -> Value:
        raise NotImplementedError

    def _adopt(self, value: Value) -> Value:
        """`value` as the same kind of value as this one."""
        raise NotImplementedError

    def _remember_logits(self, kind: str, logits: Value) -> None:
        """Note that this value is the softmax or sigmoid of `logits`. Only Tensors keep the note."""

    def _is_number(self) -> bool:
        """Whether this stands for a Python float."""
        return False

    def _as_array(self) -> Value:
        """This value with a firm dtype, even if it stands for a Python number."""
        return self

    def _as_number(self) -> Value:
        """This scalar, promoting as a Python float does."""
        raise NotImplementedError


class Primitive:
    """An operation that is not composed from others: a NumPy `forward` and its derivatives.

    Arrays are passed by position and everything else by keyword. There is one derivative for each operand that has
    one, called as `derivative(g, y, *operands, **options)` with the result `y` and its gradient `g`. It is written in
    pure NumPy (no mutation, no branch on values), so it runs on arrays, Tensors and symbolic arrays alike, and it
    leaves broadcasting and dtypes to the engine. A `joint_vjp` returns the gradients of all operands at once.

    `kind` tells the compiler what it needs to know of `forward`: that it is "elementwise", or only makes a "view".
    A `definition` is the same function in terms of other primitives, which the compiler then uses instead.
    The `name` is only for messages: the compiler's rules belong to the primitive itself.
    """

    __slots__ = ("definition", "differentiable", "forward", "joint_vjp", "kind", "name", "vjps")

    def __init__(
        self,
        name: str,
        forward: Callable[..., Value],
        *derivatives: Callable[..., Value] | None,
        joint_vjp: Callable[..., Sequence[Value]] | None = None,
        kind: Literal["elementwise", "view", "other"] = "other",
        definition: Callable[..., Value] | None = None,
        listed: bool = True,
    ) -> None:
        self.name = name
        self.forward = forward
        self.vjps = derivatives
        self.joint_vjp = joint_vjp
        self.differentiable = bool(derivatives or joint_vjp)
        self.kind = kind
        self.definition = definition
        if listed:
            PRIMITIVES.setdefault(name, self)  # A user's primitive never takes the place of ours.

    def __call__(self, *operands: Value, **options: Any) -> Value:
        handler = None
        for operand in operands:
            if isinstance(operand, Operand) and (handler is None or operand._priority > handler._priority):
                handler = operand
        if handler is not None:
            return handler._apply(self, operands, options)
        return self.forward(*operands, **options) if options else self.forward(*operands)

    def __repr__(self) -> str:
        return self.name


class DeferredGradient(NamedTuple):
    """A share of a gradient that is much smaller than the gradient itself, such as a row and its `location`.

    The engine hands all parts of one gradient to `assemble(parts, shape)` at once, so that a loop that indexes an
    array, or multiplies by it, pays for the size of the array only once.
    """

    assemble: Callable[[Sequence[DeferredGradient], Shape], Value]
    value: Value
    location: Any


def sum_by_key(shares: Iterable[tuple[Any, Value]]) -> dict[Any, Value]:
    """Gradients added up by what they belong to. Those that belong to None are left out."""
    added: dict[Any, Value] = {}
    for key, share in shares:
        if key is not None:
            added[key] = added[key] + share if key in added else share
    return added


def implements[Function: Callable[..., Any]](*numpy_functions: Callable[..., Any]) -> Callable[[Function], Function]:
    """Make NumPy's functions call the decorated one when they are given a Tensor or a symbolic array."""

    def register(function: Function) -> Function:
        OVERRIDES.update(dict.fromkeys(numpy_functions, function))
        return function

    return register


def from_ufunc(ufunc: np.ufunc, *derivatives: Callable[..., Value] | None, quiet: bool = False) -> Primitive:
    """The primitive that stands for a NumPy ufunc.

    `quiet` is for functions with a limited domain: NaN in the branch that `where` discards deserves no warning.
    """
    forward = quietly(ufunc) if quiet else ufunc
    return implements(ufunc)(Primitive(ufunc.__name__, forward, *derivatives, kind="elementwise"))


def as_array(value: Value) -> Value:
    """`value` as something with a shape and a dtype."""
    if isinstance(value, Operand):
        return value._as_array()
    return value if isinstance(value, _NUMPY_TYPES) else np.asarray(value)


def as_number(value: Value) -> Value:
    """A scalar as a Python float, or its traced equal: it keeps its precision, yet does not widen float32 arrays."""
    return value._as_number() if isinstance(value, Operand) else float(value)
