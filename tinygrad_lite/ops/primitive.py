"""Primitives, and the one point at which they dispatch on the kind of value they are given."""

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np

from tinygrad_lite.ops.quiet import quietly

# A NumPy array or scalar, a Python number, a Tensor, or the compiler's symbolic array.
type Value = Any
type Shape = tuple[int, ...]
# The multiple results of a primitive, or their cotangents, as its VJPs get them.
type ByPosition = dict[int, Value]
type ArrayType = tuple[Shape, np.dtype[Any]]
# From operands, each a dtype or a Python number, to the dtypes that they are cast to and last that of the result.
type Promotion = Callable[..., Sequence[np.dtype[Any]]]

# The library's primitives, listed so that tests can check that none is left out.
PRIMITIVES: dict[str, Primitive] = {}
# Our implementation of each NumPy function.
OVERRIDES: dict[Callable[..., Any], Callable[..., Any]] = {}
_NUMPY_TYPES = np.ndarray, np.generic

broadcast_shapes = lru_cache(maxsize=1024)(np.broadcast_shapes)


class Operand:
    """A value that handles the primitives applied to it. Among several operands, the highest `_priority` does."""

    __slots__ = ()
    _priority: ClassVar[int]

    def _apply(self, primitive: Primitive, operands: Sequence[Value], options: dict[str, Any]) -> Value:
        raise NotImplementedError

    def _adopt(self, value: Value) -> Value:
        """`value` as the same kind of value as this one."""
        raise NotImplementedError

    def _remember_logits(self, kind: str, logits: Value) -> None:
        """Record that this value is the softmax or sigmoid of `logits`. Only Tensors do."""

    def _is_number(self) -> bool:
        """Whether this stands for a Python float."""
        return False

    def _as_array(self) -> Value:
        """This value with a strong dtype, even if it stands for a Python number."""
        return self

    def _as_number(self) -> Value:
        """This scalar with a weak dtype, as a Python float has."""
        raise NotImplementedError


class Primitive:
    """An operation that is not composed from others: a NumPy `forward`, its VJPs and its shape rule.

    Arrays are passed by position and everything else by keyword. The `name` is only for messages.

    `derivatives` are the VJPs, one for each operand, called as `vjp(g, y, *operands, **options)` with the result `y`
    and its cotangent `g`. They are pure NumPy (no mutation, no branch on values), so they run on arrays, Tensors and
    symbolic arrays alike. The engine undoes broadcasting and promotion. A `joint_vjp` returns all cotangents at once.

    With `multiple_results`, `forward` returns a tuple. Its VJPs get `y` and `g` as dicts by position, and `g` has only
    the results that have a cotangent.

    `shape_rule(*operands, **options)` gives the result's shape and dtype, or a list of such pairs, from those of the
    operands, which must be arrays. It raises where `forward` would for those. Three sorts of primitive need none:
    an "elementwise" `kind` with a `promotion` rule, a "view", and one with a `definition` in terms of other primitives,
    which the compiler traces in its place. Any other without a shape rule is run on example values.
    """

    __slots__ = (
        "definition",
        "differentiable",
        "forward",
        "joint_vjp",
        "kind",
        "multiple_results",
        "name",
        "promotion",
        "shape_rule",
        "vjps",
    )

    def __init__(
        self,
        name: str,
        forward: Callable[..., Value],
        *derivatives: Callable[..., Value] | None,
        joint_vjp: Callable[..., Sequence[Value]] | None = None,
        multiple_results: bool = False,
        shape_rule: Callable[..., ArrayType | list[ArrayType]] | None = None,
        kind: Literal["elementwise", "view", "other"] = "other",
        promotion: Promotion | None = None,
        definition: Callable[..., Value] | None = None,
        listed: bool = True,
    ) -> None:
        self.name = name
        self.forward = forward
        self.vjps = derivatives
        self.joint_vjp = joint_vjp
        self.differentiable = bool(derivatives or joint_vjp)
        self.multiple_results = multiple_results
        self.shape_rule = shape_rule
        if promotion is not None:
            self.shape_rule = partial(_elementwise_type, promotion)
        elif kind == "view":
            self.shape_rule = partial(_view_type, forward)
        self.kind = kind
        self.promotion = promotion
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


def _elementwise_type(promotion: Promotion, *operands: Value, **options: Any) -> ArrayType:
    shape = broadcast_shapes(*[each.shape for each in operands])
    return shape, promotion(*[each.dtype for each in operands], **options)[-1]


def _view_type(forward: Callable[..., Value], x: Value, **options: Any) -> ArrayType:
    """NumPy finds the shape, by viewing an array that takes no memory."""
    return forward(np.ndarray(x.shape, bool, bytes(1), 0, (0,) * x.ndim), **options).shape, x.dtype


class DeferredGradient(NamedTuple):
    """A cotangent in a compact form, such as one row of it and the `location` of that row.

    The engine passes all such terms of one gradient to `assemble(terms, shape)` at once, so that a loop that indexes an
    array, or multiplies by it, pays for the size of the array only once.
    """

    assemble: Callable[[Sequence[DeferredGradient], Shape], Value]
    value: Value
    location: Any


def sum_by_key(terms: Iterable[tuple[Any, Value]]) -> dict[Any, Value]:
    """The sum of the values for each key. The key None is left out."""
    sums: dict[Any, Value] = {}
    for key, term in terms:
        if key is not None:
            sums[key] = sums[key] + term if key in sums else term
    return sums


def implements[Function: Callable[..., Any]](*numpy_functions: Callable[..., Any]) -> Callable[[Function], Function]:
    """Make NumPy's functions call the decorated one when they are given a Tensor or a symbolic array."""

    def register(function: Function) -> Function:
        OVERRIDES.update(dict.fromkeys(numpy_functions, function))
        return function

    return register


def from_ufunc(ufunc: np.ufunc, *vjps: Callable[..., Value] | None, quiet: bool = False) -> Primitive:
    """The primitive that implements a NumPy ufunc.

    `quiet` is for functions with a limited domain: NaN in the branch that `where` discards deserves no warning.
    """
    forward = quietly(ufunc) if quiet else ufunc
    return implements(ufunc)(
        Primitive(ufunc.__name__, forward, *vjps, kind="elementwise", promotion=promotion_of(ufunc))
    )


def promotion_of(ufunc: np.ufunc) -> Promotion:
    """NumPy's own promotion rule for a ufunc."""

    def promotion(*operands: Any) -> Sequence[np.dtype[Any]]:
        kinds = [type(each) if type(each) in (int, float) else np.result_type(each) for each in operands]
        return ufunc.resolve_dtypes((*kinds, None))

    return promotion


def as_array(value: Value) -> Value:
    """`value` as something with a shape and a dtype."""
    if isinstance(value, Operand):
        return value._as_array()
    return value if isinstance(value, _NUMPY_TYPES) else np.asarray(value)


def as_number(value: Value) -> Value:
    """A scalar as a Python float, or a traced one: it keeps its precision, yet does not widen float32 arrays."""
    return value._as_number() if isinstance(value, Operand) else float(value)
