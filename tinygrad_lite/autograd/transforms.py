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
        linearization = _linearize(fun, argnums, has_aux, arguments, options)
        if linearization.output_structure is not None or linearization.outputs[0].size != 1:
            found = (
                f"a {linearization.output_structure[0].__name__}"
                if linearization.output_structure
                else f"shape {linearization.value.shape}"
            )
            raise TypeError(
                f"A gradient needs a function that returns a scalar, but this one returned {found}. "
                "Sum the result, or use tl.jacobian, or pass has_aux=True if it is (value, aux)."
            )
        gradients = linearization.vjp([np.ones(linearization.value.shape, linearization.value.dtype)])
        return (linearization.value, linearization.aux) if has_aux else linearization.value, trees.unflatten(
            linearization.input_structure, gradients
        )

    return value_and_gradient


def vjp(fun: Function, *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`(fun(*primals), pullback)`, then `aux` if any. `pullback(v)` is a tuple with vᵀJ for each primal."""
    linearization = Linearization(lambda arguments: fun(*arguments), primals, has_aux)

    def pullback(cotangent: Any) -> Any:
        return trees.unflatten(
            linearization.input_structure, linearization.vjp(_flatten_like(linearization.value, cotangent, "cotangent"))
        )

    return (linearization.value, pullback, linearization.aux) if has_aux else (linearization.value, pullback)


def jvp(fun: Function, primals: Sequence[Any], tangents: Sequence[Any], has_aux: bool = False) -> tuple[Any, ...]:
    """`(fun(*primals), J · tangents)`, then `aux` if any: the value and its derivative in one direction.

    >>> jvp(np.square, (3.0,), (0.5,))
    (array(9.), array(3.))
    """
    if not isinstance(primals, (tuple, list)) or not isinstance(tangents, (tuple, list)):
        raise TypeError("jvp takes its primals and its tangents as tuples, as in jvp(f, (x,), (v,)).")
    linearization = Linearization(lambda arguments: fun(*arguments), primals, has_aux)
    directions = _flatten_like(
        trees.unflatten(linearization.input_structure, linearization.inputs), tangents, "tangent"
    )
    derivative = trees.unflatten(linearization.output_structure, linearization.transposed().vjp(directions))
    return (linearization.value, derivative, linearization.aux) if has_aux else (linearization.value, derivative)


def jacobian(fun: Function, argnums: Positions = 0, has_aux: bool = False) -> Function:
    """All first derivatives, of shape `output.shape + input.shape`.

    For trees, each leaf of the output is replaced by a tree like the input. `fun` runs once.
    """

    def derivatives(*arguments: Any, **options: Any) -> Any:
        linearization = _linearize(fun, argnums, has_aux, arguments, options)
        rows = [trees.unflatten(linearization.input_structure, blocks) for blocks in _jacobian_blocks(linearization)]
        result = trees.unflatten(linearization.output_structure, rows)
        return (result, linearization.aux) if has_aux else result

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

    def partial_function(chosen: Any) -> Any:
        replaced = dict(zip(positions, chosen if several else [chosen], strict=True))
        return fun(*[replaced.get(index, each) for index, each in enumerate(arguments)], **options)

    chosen = tuple([arguments[index] for index in positions])
    return Linearization(partial_function, chosen if several else chosen[0], has_aux)


def _positions(argnums: Sequence[int], count: int) -> list[int]:
    if not all(-count <= operator.index(index) < count for index in argnums):
        raise TypeError(f"argnums has {list(argnums)}, but the call has {count} positional argument(s).")
    positions = [index % count for index in argnums]
    if len(set(positions)) != len(positions):
        raise ValueError(f"argnums names an argument twice: {list(argnums)}.")
    return positions


def _flatten_like(template: Any, tree: Any, role: str) -> list[Value]:
    """The leaves of `tree`, in the order and with the dtypes of those of `template`."""
    if isinstance(template, dict):
        if not isinstance(tree, dict) or tree.keys() != template.keys():
            raise TypeError(f"The {role} must be a dict with the keys {list(template)}.")
        template, tree = list(template.values()), [tree[key] for key in template]
    if isinstance(template, (tuple, list)):
        if not isinstance(tree, (tuple, list)) or len(tree) != len(template):
            raise TypeError(f"The {role} must be a tuple or a list of length {len(template)}.")
        return [each for pair in zip(template, tree, strict=True) for each in _flatten_like(*pair, role)]
    value = astype(copy_as_array(tree), template.dtype)
    if value.shape != template.shape:
        raise ShapeError(f"The {role} has shape {value.shape}, but it belongs to a value of shape {template.shape}.")
    return [value]


def _jacobian_blocks(linearization: Linearization) -> list[list[Value]]:
    """The Jacobian of each output by each input: in reverse mode or, if that is far less work, in forward mode."""
    if (
        sum(each.size for each in linearization.outputs) > 2 * sum(each.size for each in linearization.inputs) + 2
        and linearization.inputs
    ):
        with contextlib.suppress(NotImplementedError):  # A custom gradient supports reverse mode only.
            columns = _reverse_mode_blocks(linearization.transposed())
            return [
                [
                    _transpose_block(column[index], each)
                    for column, each in zip(columns, linearization.inputs, strict=True)
                ]
                for index in range(len(linearization.outputs))
            ]
    return _reverse_mode_blocks(linearization)


def _reverse_mode_blocks(linearization: Linearization) -> list[list[Value]]:
    blocks = []
    for index, output in enumerate(linearization.outputs):
        cotangents: list[Value] = [None] * len(linearization.outputs)
        rows = []
        for element in range(output.size or 1):  # An empty output still needs a row, to cut an empty block from.
            cotangents[index] = np.eye(1, output.size, element, output.dtype).reshape(output.shape)
            rows.append(linearization.vjp(cotangents))
        stacks = [np.stack(each)[: output.size] for each in zip(*rows, strict=True)]
        blocks.append([stack.reshape(output.shape + stack.shape[1:]) for stack in stacks])
    return blocks


def _transpose_block(block: Value, variable: Value) -> Value:
    """A block of the transposed Jacobian as one of the Jacobian."""
    axes = (*range(variable.ndim, block.ndim), *range(variable.ndim))
    return astype(block.transpose(axes), variable.dtype)
