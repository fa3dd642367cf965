"""The leaves of the trees that enter and leave a loop or a branch."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from tinygrad_lite import trees
from tinygrad_lite.autograd.tensor import Logits, Tensor, as_tensor, wrap
from tinygrad_lite.errors import ShapeError
from tinygrad_lite.ops.primitive import Operand, Value, as_array
from tinygrad_lite.state import read


def map_values(function: Callable[[Value], Value], tree: Any) -> Any:
    """The tree with `function` applied to each leaf that is not None."""
    if isinstance(tree, Tensor):  # The usual case, which need not be taken apart at every iteration.
        return function(tree)
    return trees.map_leaves(lambda leaf: None if leaf is None else function(leaf), tree)


def is_float(value: Value) -> bool:
    """Whether a value is a Python float, or stands for one in a trace."""
    return type(value) is float or (isinstance(value, Operand) and value._is_number())


def as_leaf(value: Value) -> Value:
    """A Tensor. But a Python float stays one, so that it takes on the precision of what it meets."""
    return value if value is None or is_float(value) else snapshot(value)


def snapshot(value: Value) -> Tensor:
    """A Tensor that later assignments to `value` do not change. A region passes values, so eager code must too."""
    if isinstance(value, Tensor):
        return value if value._logits else wrap(read(value), value._node)
    if dataclasses.is_dataclass(value):
        raise TypeError(
            f"Loops and branches pass arrays in lists, tuples and dicts, not in a {type(value).__name__}. "
            "Make it a NamedTuple."
        )
    return as_tensor(value)


def type_of(value: Value) -> str:
    """What compiled code must know of a leaf in advance, as text."""
    if value is None or is_float(value):
        return "None" if value is None else "float"
    return f"{as_array(value).dtype}{list(np.shape(value))}"


def as_predicate(value: Value, role: str) -> Value:
    """A Python bool or, if it is known only at run time, a traced boolean scalar."""
    if callable(value) or value is None:
        raise TypeError(f"{role} must be a boolean, not {type(value).__name__}.")
    array = as_array(read(value) if isinstance(value, Tensor) else value)
    if array.size != 1:
        raise ShapeError(
            f"{role} must be a single boolean, but has shape {array.shape}. Reduce it with .any() or .all(), or "
            "choose element by element with np.where."
        )
    scalar = array.reshape(()).astype(bool)
    return scalar if isinstance(scalar, Operand) else bool(scalar)


def with_logits_as_leaves(tree: Any) -> Any:
    """A region passes only arrays and their nesting, so probabilities cross it in a pair with their logits."""

    def pair(value: Value) -> Any:
        if (logits := getattr(value, "_logits", None)) is None:
            return value
        return {(Logits, logits.kind): (wrap(read(value), value._node), logits.values)}

    return map_values(pair, tree)


def with_logits_attached(tree: Any) -> Any:
    """The inverse of `with_logits_as_leaves`."""

    def is_pair(value: Any) -> bool:
        return type(value) is dict and any(type(key) is tuple and Logits in key for key in value)

    def join(pair: dict[Any, Any]) -> Any:
        [((_, kind), (tensor, logits))] = pair.items()
        tensor._remember_logits(kind, logits)
        return tensor

    leaves, structure = trees.flatten(tree, is_pair)
    return trees.unflatten(structure, [join(each) if is_pair(each) else each for each in leaves])
