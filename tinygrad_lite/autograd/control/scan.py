"""`scan`: a loop that compiled code keeps as a loop."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from tinygrad_lite import trees
from tinygrad_lite.autograd.control.leaves import (
    as_leaf,
    map_values,
    snapshot,
    with_logits_as_leaves,
    with_logits_attached,
)
from tinygrad_lite.autograd.control.regions import run_region
from tinygrad_lite.autograd.control.tracing import NotInvariant, Step, dry_run
from tinygrad_lite.autograd.logits import LOST
from tinygrad_lite.autograd.tensor import Tensor, wrap
from tinygrad_lite.errors import ShapeError
from tinygrad_lite.ops.creation import placeholder
from tinygrad_lite.ops.primitive import Value
from tinygrad_lite.state import Trips, active_tracer, read

# The first iterations may differ from the rest, as when the carry starts as 0.0, and are then peeled. If this many
# differ, the whole loop is unrolled.
_MOST_PEELED = 3


def scan(
    f: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
) -> tuple[Any, Any]:
    """Run `carry, y = f(carry, x)` for each row `x` of `xs`, and return the last carry and the stacked `y`s.

    `init`, `xs` and `y` may be nested lists, tuples and dicts, or None; `f` gets their arrays as Tensors. Without `xs`,
    `length` counts the steps. Gradients reach everything that `f` uses. Compiled code holds `f` once, whatever the
    length; `unroll` is accepted for code written for JAX, and changes nothing.

    >>> scan(lambda total, x: (total + x, total), 0.0, Tensor([1.0, 2.0, 3.0]))
    (Tensor(6.), Tensor([0., 1., 3.]))
    """
    carry, xs = map_values(_carried, init), map_values(snapshot, xs)
    step, length = _checked(f, trees.flatten(carry)[1]), _length(xs, length)
    if length == 0:
        return carry, _no_outputs(step, carry, xs)
    ys: list[Any] = []
    for done in range(length):
        if done < min(_MOST_PEELED, length - 1) and active_tracer.get() is not None:
            rest = _rows(xs, slice(-done or None) if reverse else slice(done or None, None))
            if (looped := _traced(step, carry, rest, Trips("scan", length - done, reverse))) is not None:
                parts = [_joined(np.stack, ys, reverse), looped[1]] if ys else [looped[1]]
                return looped[0], _joined(np.concatenate, parts, reverse)
        carry, y = step(carry, _rows(xs, length - 1 - done if reverse else done))
        ys.append(y)
    return carry, _joined(np.stack, ys, reverse)


def _checked(f: Step, structure: trees.Structure) -> Step:
    def step(carry: Any, x: Any) -> tuple[Any, Any]:
        result = f(carry, x)
        if not isinstance(result, (tuple, list)) or len(result) != 2:
            raise TypeError("The function given to scan must return a pair, (carry, y). Either may be None.")
        if (following := trees.leaves_like(structure, result[0])) is None:
            raise TypeError("The carry that scan's function returns must be nested as init is, in the same types.")
        return trees.unflatten(structure, map(_carried, following)), map_values(snapshot, result[1])

    return step


def _traced(step: Step, carry: Any, xs: Any, trips: Trips) -> tuple[Any, Any] | None:
    """The loop as a region. None, with nothing done, if the next iteration has to run on its own."""

    def step_on_leaves(carry: Any, x: Any) -> tuple[Any, Any]:
        carry, y = step(carry, with_logits_attached(x))
        return carry, with_logits_as_leaves(y)

    try:
        result = run_region(step_on_leaves, carry, with_logits_as_leaves(xs), trips)
    except NotInvariant as refusal:
        if refusal.trips is not trips:  # It is that of a while_loop or a cond within.
            raise
        return None
    return result and (result[0], with_logits_attached(result[1]))


def _no_outputs(step: Step, carry: Any, xs: Any) -> Any:
    """Empty stacks, whose shapes and dtypes are those that the step gives for made-up rows."""
    x = map_values(lambda stack: wrap(placeholder(stack.shape[1:], stack.dtype)), xs)
    return map_values(lambda y: wrap(np.zeros((0, *y.shape), y.dtype)), dry_run(lambda: step(carry, x))[1])


def _carried(value: Value) -> Value:
    if isinstance(value, Tensor):
        return value if value._logits and value._logits.kind != LOST else wrap(read(value), value._node)
    return as_leaf(value)


def _length(xs: Any, given: int | None) -> int:
    shapes = [stack.shape for stack in trees.flatten(xs)[0] if stack is not None]
    lengths = {shape[0] if shape else -1 for shape in shapes} | (set() if given is None else {operator.index(given)})
    if len(lengths) != 1 or min(lengths) < 0:
        raise ShapeError(
            f"scan needs one number of steps, but xs has the shapes {shapes} and length is {given}. "
            "Each array in xs has a row for each step; a list counts as several arrays."
        )
    return lengths.pop()


def _rows(xs: Any, key: int | slice) -> Any:
    return map_values(operator.itemgetter(key), xs)


def _joined(join: Callable[..., Any], parts: list[Any], reverse: bool) -> Any:
    """Trees of one structure as one tree."""
    if len(parts) == 1 and join is np.concatenate:
        return parts[0]
    leaves, structures = zip(*map(trees.flatten, parts[::-1] if reverse else parts), strict=True)
    if len(set(structures)) > 1:
        raise TypeError("The y that scan's function returns must be nested in the same way at every step.")
    columns = zip(*leaves, strict=True)
    return trees.unflatten(structures[0], [None if column[0] is None else join(column) for column in columns])
