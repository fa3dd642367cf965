"""`while_loop`: a loop whose number of iterations is known only at run time."""

from collections.abc import Callable
from typing import Any

from tinygrad_lite import trees
from tinygrad_lite.autograd.control import leaves
from tinygrad_lite.autograd.control.regions import run_region
from tinygrad_lite.autograd.logits import LOST
from tinygrad_lite.autograd.tensor import Tensor, as_tensor, wrap
from tinygrad_lite.ops.primitive import Value, as_array
from tinygrad_lite.state import Trips, active_tracer, read


class _Promotion(Exception):
    """The body has shown that the carry must start with other types. `args` are the leaves that it returned."""


def while_loop(cond_fun: Callable[[Any], Any], body_fun: Callable[[Any], Any], init: Any) -> Any:
    """Run `carry = body_fun(carry)` as long as `cond_fun(carry)`, and return the last carry.

    `init` may be nested lists, tuples and dicts; the functions get its arrays as Tensors. The body must keep their
    shapes and dtypes. Gradients of any order reach everything that it uses, and need no bound on the iterations.

    >>> while_loop(lambda x: x < 100, lambda x: 2 * x, Tensor(3.0))
    Tensor(192.)
    """
    if not callable(cond_fun) or not callable(body_fun):
        raise TypeError("while_loop takes two functions and then the first carry: tl.while_loop(cond, body, init).")
    given, structure = trees.flatten(init)

    def holds(carry: list[Value]) -> Value:
        return leaves.as_predicate(cond_fun(trees.unflatten(structure, carry)), "The condition of while_loop")

    def advance(carry: list[Value]) -> list[Value]:
        if (following := trees.leaves_like(structure, body_fun(trees.unflatten(structure, carry)))) is None:
            raise TypeError("The carry that while_loop's body returns must be nested as init is, in the same types.")
        return list(map(_carried, following))

    carry = list(map(_carried, given))
    condition, tracer = holds(carry), active_tracer.get()
    if tracer is not None and condition is not False:
        if (last := _traced(holds, advance, condition, carry, given)) is not None:
            return trees.unflatten(structure, last)
        if tracer.is_in_region:  # A dry run needs only types, and on its made-up values the loop might never end.
            return trees.unflatten(structure, advance(carry))
    while condition:
        condition = holds(carry := advance(carry))
    return trees.unflatten(structure, carry)


def _traced(
    holds: Callable[[list[Value]], Value],
    advance: Callable[[list[Value]], list[Value]],
    condition: Value,
    carry: list[Value],
    given: list[Value],
) -> list[Value] | None:
    """The last carry of the loop as a region, whose first carry is the condition. None outside a trace."""
    is_number = [type(each) in (int, float) or getattr(each, "weak", False) for each in given]

    def step(state: tuple[Tensor, list[Value]], _: None) -> tuple[Any, None]:
        following = list(map(_like, state[1], advance(state[1])))
        if any(map(_needs_promotion, state[1], following, is_number)):
            raise _Promotion(*following)
        return (wrap(as_array(holds(following))), following), None

    try:
        result = run_region(step, (wrap(as_array(condition)), carry), None, Trips("while"))
    except _Promotion as promotion:
        carry = list(map(_promoted, carry, promotion.args, is_number))
    else:
        return result and result[0][1]
    return _traced(holds, advance, condition, carry, given)


def _carried(value: Value) -> Value:
    """Only the fact that a carry may hold probabilities can be the same at every iteration, and not their logits."""
    value = leaves.as_leaf(value)
    return _without_logits(value) if getattr(value, "_logits", None) else value


def _without_logits(probabilities: Tensor) -> Tensor:
    result = wrap(read(probabilities), probabilities._node)
    result._remember_logits(LOST, result)
    return result


def _like(before: Value, after: Value) -> Value:
    """A Python float that takes the place of a scalar takes its dtype."""
    is_scalar = isinstance(before, Tensor) and before.shape == () and before.dtype.kind == "f"
    return as_tensor(after, before.dtype) if is_scalar and leaves.is_float(after) else after


def _widens(before: Value, after: Value) -> bool:
    """Whether what began as a Python number has met a scalar whose dtype it should have had all along."""
    if not isinstance(after, Tensor) or after.shape != () or after.dtype.kind != "f":
        return False
    return leaves.is_float(before) or before.dtype.kind != "f" or before.dtype.itemsize < after.dtype.itemsize


def _needs_promotion(before: Value, after: Value, is_number: bool) -> bool:
    gains_logits = isinstance(before, Tensor) and not before._logits and getattr(after, "_logits", None)
    return bool(gains_logits or (is_number and _widens(before, after)))


def _promoted(start: Value, after: Value, is_number: bool) -> Value:
    start = as_tensor(start, after.dtype) if is_number and _widens(start, after) else start
    return _without_logits(start) if isinstance(start, Tensor) and getattr(after, "_logits", None) else start
