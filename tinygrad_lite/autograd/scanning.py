"""`scan`: a loop that compiled code keeps as a loop."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from tinygrad_lite import trees
from tinygrad_lite.autograd.logits import LOST
from tinygrad_lite.autograd.loop_tracing import Step, trace_loop
from tinygrad_lite.autograd.tensor import Logits, Tensor, as_tensor, wrap
from tinygrad_lite.errors import ShapeError
from tinygrad_lite.ops.primitive import Operand, Value
from tinygrad_lite.state import active_tracer, read

# The first steps may differ from the rest, as when the carry starts as 0.0. After this many, the rest is unrolled too.
_IRREGULAR_STEPS = 3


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
    carry, xs = _map(_carried, init), _map(as_tensor, xs)
    step, length = _checked(f, trees.flatten(carry)[1]), _length(xs, length)
    ys: list[Any] = []
    for done in range(length):
        if done < min(_IRREGULAR_STEPS, length - 1) and active_tracer.get() is not None:
            rest = _rows(xs, slice(length - done) if reverse else slice(done, None))
            if (looped := trace_loop(_on_pairs(step), carry, _paired(rest), length - done, reverse, scan)) is not None:
                stacks = _unpaired(looped[1])
                parts = [_joined(np.stack, ys, reverse), stacks] if ys else [stacks]
                return looped[0], _joined(np.concatenate, parts, reverse)
        carry, y = step(carry, _rows(xs, length - 1 - done if reverse else done))
        ys.append(y)
    return carry, _joined(np.stack, ys, reverse)


def _checked(f: Step, structure: trees.Structure) -> Step:
    def step(carry: Any, x: Any) -> tuple[Any, Any]:
        result = f(carry, x)
        if not isinstance(result, (tuple, list)) or len(result) != 2:
            raise TypeError("The function given to scan must return a pair, (carry, y). Either may be None.")
        following, new_structure = trees.flatten(result[0])
        if new_structure != structure:
            raise TypeError("The carry that scan's function returns must be nested as init is, in the same types.")
        return trees.unflatten(structure, map(_carried, following)), _map(as_tensor, result[1])

    return step


def _on_pairs(step: Step) -> Step:
    def paired_step(carry: Any, x: Any) -> tuple[Any, Any]:
        carry, y = step(carry, _unpaired(x))
        return carry, _paired(y)

    return paired_step


def _paired(tree: Any) -> Any:
    """A traced loop keeps only arrays and their nesting, so probabilities pass it in a pair with their logits."""

    def pair(tensor: Tensor) -> Any:
        note = tensor._logits
        return tensor if note is None else {(Logits, note.kind): (wrap(read(tensor), tensor._node), note.values)}

    return _map(pair, tree)


def _unpaired(tree: Any) -> Any:
    def is_pair(value: Any) -> bool:
        return type(value) is dict and any(type(key) is tuple and Logits in key for key in value)

    def join(pair: dict[Any, Any]) -> Any:
        [((_, kind), (tensor, logits))] = pair.items()
        tensor._remember_logits(kind, logits)
        return tensor

    leaves, structure = trees.flatten(tree, is_pair)
    return trees.unflatten(structure, [join(each) if is_pair(each) else each for each in leaves])


def _carried(value: Value) -> Value:
    """A Python float stays one, so that it takes on the precision of what it meets."""
    if isinstance(value, Tensor):
        return value if value._logits and value._logits.kind != LOST else wrap(read(value), value._node)
    if value is None or type(value) is float or (isinstance(value, Operand) and value._is_number()):
        return value
    return as_tensor(value)


def _length(xs: Any, given: int | None) -> int:
    shapes = [stack.shape for stack in trees.flatten(xs)[0] if stack is not None]
    lengths = {shape[0] if shape else 0 for shape in shapes} | (set() if given is None else {operator.index(given)})
    if len(lengths) != 1 or min(lengths) < 1:
        raise ShapeError(
            f"scan needs one number of steps, at least 1, but xs has the shapes {shapes} and length is {given}. "
            "Each array in xs has a row for each step; a list counts as several arrays."
        )
    return lengths.pop()


def _map(function: Callable[[Value], Value], tree: Any) -> Any:
    if isinstance(tree, Tensor):  # The usual case, which need not be taken apart at every step.
        return function(tree)
    return trees.map_leaves(lambda leaf: None if leaf is None else function(leaf), tree)


def _rows(xs: Any, key: int | slice) -> Any:
    return _map(operator.itemgetter(key), xs)


def _joined(join: Callable[..., Any], parts: list[Any], reverse: bool) -> Any:
    """Trees of one structure as one tree."""
    if len(parts) == 1 and join is np.concatenate:
        return parts[0]
    leaves, structures = zip(*map(trees.flatten, parts[::-1] if reverse else parts), strict=True)
    if len(set(structures)) > 1:
        raise TypeError("The y that scan's function returns must be nested in the same way at every step.")
    columns = zip(*leaves, strict=True)
    return trees.unflatten(structures[0], [None if column[0] is None else join(column) for column in columns])
