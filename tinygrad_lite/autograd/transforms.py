"""Derivatives as functions, with JAX's signatures.

They nest to any order, take and return trees of arrays, leave every `.grad` alone and read Python numbers as float64.
Results are Tensors if a differentiated argument is one, or if the function used a Tensor that requires a gradient;
otherwise they are NumPy arrays.
"""

import contextlib
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tinygrad_lite import trees
from tinygrad_lite.autograd.linearization import Linearization
from tinygrad_lite.autograd.operands import copy_as_array
from tinygrad_lite.errors import ShapeError
from tinygrad_lite.ops.arithmetic import astype
from tinygrad_lite.ops.primitive import Value

type Function = Callable[..., Any]
type Positions = int | Sequence[int]


def grad(fun: Function, argnums: Positions = 0, has_aux: bool = False) -> Function:
    """The gradient of a scalar function with respect to the arguments at `argnums`.

    With `has_aux`, `fun` returns `(value, aux)` and the new function `(gradient, aux)`.

    >>> grad(grad(lambda x: x**3))(2.0)
    array(12.)
    """
    both = value_and_grad(fun, argnums, has_aux)

    def gradient(*arguments: Any, **options: Any) -> Any:
        value, gradients = both(*arguments, **options)
        return (gradients, value[1]) if has_aux else gradients

    return gradient


def value_and_grad(fun: Function, argnums: Positions = 0, has_aux: bool = False) -> Function:
    """Like `grad`, but the new function returns `(value, gradient)`, or `((value, aux), gradient)`."""

    def value_and_gradient(*arguments: Any, **options: Any) -> Any:
        call = _linearize(fun, argnums, has_aux, arguments, options)
        if call.output_structure is not None or call.outputs[0].size != 1:
            found = f"a {call.output_structure[0].__name__}" if call.output_structure else f"shape {call.value.shape}"
            raise TypeError(
                f"A gradient needs a function that returns a scalar, but this one returned {found}. "
                "Sum the result, or use tl.jacobian, or pass has_aux=True if it is (value, aux)."
            )
        gradients = call.pull([np.ones(call.value.shape, call.value.dtype)])
        return (call.value, call.aux) if has_aux else call.value, trees.unflatten(call.input_structure, gradients)

    return value_and_gradient


def vjp(fun: Function, *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`(fun(*primals), pullback)`, then `aux` if any. `pullback(v)` is a tuple with vᵀJ for each primal."""
    call = Linearization(lambda arguments: fun(*arguments), primals, has_aux)

    def pullback(cotangent: Any) -> Any:
        return trees.unflatten(call.input_structure, call.pull(_like(call.value, cotangent, "cotangent")))

    return (call.value, pullback, call.aux) if has_aux else (call.value, pullback)


def jvp(fun: Function, primals: Sequence[Any], tangents: Sequence[Any], has_aux: bool = False) -> tuple[Any, ...]:
    """`(fun(*primals), J · tangents)`, then `aux` if any: the value and its derivative in one direction.

    >>> jvp(np.square, (3.0,), (0.5,))
    (array(9.), array(3.))
    """
    if not isinstance(primals, (tuple, list)) or not isinstance(tangents, (tuple, list)):
        raise TypeError("jvp takes its primals and its tangents as tuples, as in jvp(f, (x,), (v,)).")
    call = Linearization(lambda arguments: fun(*arguments), primals, has_aux)
    directions = _like(trees.unflatten(call.input_structure, call.inputs), tangents, "tangent")
    derivative = trees.unflatten(call.output_structure, call.transposed().pull(directions))
    return (call.value, derivative, call.aux) if has_aux else (call.value, derivative)


def jacobian(fun: Function, argnums: Positions = 0, has_aux: bool = False) -> Function:
    """All first derivatives, of shape `output.shape + input.shape`.

    For trees, each leaf of the output is replaced by a tree like the input. `fun` runs once.
    """

    def derivatives(*arguments: Any, **options: Any) -> Any:
        call = _linearize(fun, argnums, has_aux, arguments, options)
        rows = [trees.unflatten(call.input_structure, blocks) for blocks in _cheapest_blocks(call)]
        result = trees.unflatten(call.output_structure, rows)
        return (result, call.aux) if has_aux else result

    return derivatives


def hessian(fun: Function, argnums: Positions = 0, has_aux: bool = False) -> Function:
    """All second derivatives, of shape `output.shape + input.shape + input.shape`."""
    return jacobian(jacobian(fun, argnums, has_aux), argnums, has_aux)


def _linearize(
    fun: Function, argnums: Positions, has_aux: bool, arguments: tuple[Any, ...], options: dict[str, Any]
) -> Linearization:
    """Record `fun` as a function of the arguments at `argnums` alone."""
    several = isinstance(argnums, Sequence)
    positions = _positions(argnums if isinstance(argnums, Sequence) else [argnums], len(arguments))

    def of_chosen(chosen: Any) -> Any:
        replaced = dict(zip(positions, chosen if several else [chosen], strict=True))
        return fun(*[replaced.get(place, each) for place, each in enumerate(arguments)], **options)

    chosen = tuple([arguments[place] for place in positions])
    return Linearization(of_chosen, chosen if several else chosen[0], has_aux)


def _positions(argnums: Sequence[int], count: int) -> list[int]:
    if not all(-count <= operator.index(place) < count for place in argnums):
        raise TypeError(f"argnums has {list(argnums)}, but the call has {count} positional argument(s).")
    positions = [place % count for place in argnums]
    if len(set(positions)) != len(positions):
        raise ValueError(f"argnums names an argument twice: {list(argnums)}.")
    return positions


def _like(model: Any, tree: Any, role: str) -> list[Value]:
    """The leaves of `tree`, in the order and with the dtypes of those of `model`."""
    if isinstance(model, dict):
        if not isinstance(tree, dict) or tree.keys() != model.keys():
            raise TypeError(f"The {role} must be a dict with the keys {list(model)}.")
        model, tree = list(model.values()), [tree[key] for key in model]
    if isinstance(model, (tuple, list)):
        if not isinstance(tree, (tuple, list)) or len(tree) != len(model):
            raise TypeError(f"The {role} must be a tuple or a list of length {len(model)}.")
        return [each for pair in zip(model, tree, strict=True) for each in _like(*pair, role)]
    value = astype(copy_as_array(tree), model.dtype)
    if value.shape != model.shape:
        raise ShapeError(f"The {role} has shape {value.shape}, but it belongs to a value of shape {model.shape}.")
    return [value]


def _cheapest_blocks(call: Linearization) -> list[list[Value]]:
    """The Jacobian of each output by each input, a row at a time or, if that is far less work, a column at a time."""
    if sum(each.size for each in call.outputs) > 2 * sum(each.size for each in call.inputs) + 2 and call.inputs:
        with contextlib.suppress(NotImplementedError):  # A custom gradient gives rows only.
            columns = _blocks(call.transposed())
            return [
                [_swapped(column[place], each) for column, each in zip(columns, call.inputs, strict=True)]
                for place in range(len(call.outputs))
            ]
    return _blocks(call)


def _blocks(call: Linearization) -> list[list[Value]]:
    blocks = []
    for place, output in enumerate(call.outputs):
        cotangents: list[Value] = [None] * len(call.outputs)
        rows = []
        for element in range(output.size or 1):  # An empty output still needs a row, to cut an empty block from.
            cotangents[place] = np.eye(1, output.size, element, output.dtype).reshape(output.shape)
            rows.append(call.pull(cotangents))
        stacks = [np.stack(each)[: output.size] for each in zip(*rows, strict=True)]
        blocks.append([stack.reshape(output.shape + stack.shape[1:]) for stack in stacks])
    return blocks


def _swapped(block: Value, variable: Value) -> Value:
    """A block of the transposed Jacobian as one of the Jacobian."""
    axes = (*range(variable.ndim, block.ndim), *range(variable.ndim))
    return astype(block.transpose(axes), variable.dtype)
