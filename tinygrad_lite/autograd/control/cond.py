"""`cond`: a branch that compiled code keeps as a branch."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tinygrad_lite import trees
from tinygrad_lite.autograd.control import leaves
from tinygrad_lite.autograd.control.regions import run_region
from tinygrad_lite.autograd.logits import LOST
from tinygrad_lite.autograd.tensor import Tensor, as_tensor
from tinygrad_lite.errors import RangeError, TraceError, user_line
from tinygrad_lite.ops.arithmetic import select
from tinygrad_lite.ops.checks import require
from tinygrad_lite.ops.primitive import Operand, Value, as_number
from tinygrad_lite.state import Trips


def cond(pred: Value, true_fun: Callable[..., Any], false_fun: Callable[..., Any], *operands: Any) -> Any:
    """`true_fun(*operands) if pred else false_fun(*operands)`, also where `pred` is known only at run time.

    The functions get the arrays among the operands as Tensors. They must return trees of the same nesting, shapes and
    dtypes. The one that does not run has no effect on values, gradients, state or range checks.

    >>> cond(Tensor(4.0) > 0, np.sqrt, np.negative, Tensor(4.0))
    Tensor(2.)
    """
    if not callable(true_fun) or not callable(false_fun):
        raise TypeError("cond takes two functions: tl.cond(pred, lambda: a, lambda: b). For values, use np.where.")
    predicate = leaves.as_predicate(pred, "The predicate of cond")
    if type(predicate) is bool:
        return _call(true_fun if predicate else false_fun, operands)
    results = []
    for is_taken, function in (predicate, true_fun), (~predicate, false_fun):
        try:
            results.append(_branch(is_taken, function, operands))
        except (IndexError, RangeError) as error:  # A constant is out of range, which matters only if the branch runs.
            require(is_taken, ~is_taken, str(error).replace("{", "{{").replace("}", "}}"), type(error))
            if function is false_fun and not results:
                raise
    if len(results) == 1:
        return results[0]
    first, structure = trees.flatten(results[0])
    if (second := trees.leaves_like(structure, results[1])) is None:
        raise TraceError(f"The branches of cond must return results that are nested alike.\n  at {user_line()}")
    return trees.unflatten(structure, [_merged(predicate, *pair) for pair in zip(first, second, strict=True)])


def run_if(predicate: Value, action: Callable[[], object]) -> None:
    """Within a trace, have the effects of `action` on cells only where a traced boolean is true."""

    def step(carry: None, x: None) -> tuple[None, None]:
        action()
        return None, None

    run_region(step, None, None, Trips("cond", predicate), is_pure=True)


def _call(function: Callable[..., Any], operands: tuple[Any, ...]) -> Any:
    return leaves.map_values(leaves.as_leaf, function(*leaves.map_values(_operand, operands)))


def _operand(value: Any) -> Any:
    is_array = isinstance(value, (np.ndarray, np.generic, Operand)) and not getattr(value, "weak", False)
    return as_tensor(value) if is_array else value


def _branch(is_taken: Value, function: Callable[..., Any], operands: tuple[Any, ...]) -> Any:
    """The result of a function, which is undefined unless it `is_taken`."""

    def step(carry: None, x: None) -> tuple[None, Any]:
        return None, leaves.with_logits_as_leaves(_call(function, operands))

    if (result := run_region(step, None, None, Trips("cond", is_taken))) is None:
        raise TraceError(f"cond was given a traced value outside the function that is traced.\n  at {user_line()}")
    return leaves.with_logits_attached(result[1])


def _merged(predicate: Value, a: Value, b: Value) -> Value:
    types = {leaves.type_of(a), leaves.type_of(b)}
    if len(types) > 1 and types not in ({"float", "float32[]"}, {"float", "float64[]"}):
        raise TraceError(
            f"The branches of cond return {leaves.type_of(a)} and {leaves.type_of(b)}, but compiled code needs one "
            f"shape and dtype. Convert one with .astype(), or use np.zeros_like.\n  at {user_line()}"
        )
    if not isinstance(a, Tensor) and not isinstance(b, Tensor):
        return None if a is None else as_number(select(predicate, a, b))
    result, logits = select(predicate, a, b), [getattr(each, "_logits", None) for each in (a, b)]
    if logits[0] and logits[1] and logits[0].kind == logits[1].kind:
        result._remember_logits(logits[0].kind, select(predicate, logits[0].values, logits[1].values))
    elif any(logits):
        result._remember_logits(LOST, result)
    return result
